"""CSV and TSV shards: UTF-8, LF, a header in each, and quotes only where they are needed."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchcli.core import text
from batchcli.core.arrays import Ints
from batchcli.core.arrow_types import is_bytes, is_json, is_text
from batchcli.core.changes import Change, Changes
from batchcli.core.chunk import Cells, Chunk, Unparsed
from batchcli.core.layout import Layout, Payload
from batchcli.core.record import record
from batchcli.core.values.json_cells import JsonCells
from batchcli.core.values.scalars import scalar_text, unwrapped
from batchcli.formats.delimited.formulas import FORMULA, escape, is_escapable
from batchcli.formats.fast.plain_lines import Lines
from batchcli.formats.output_options import OutputOptions
from batchcli.formats.text.row_text import Joined, RowText
from batchcli.runtime.storage.compression import SUFFIXES, compressed


@record
class _DelimitedCells:
    delimiter: str
    escape_formulas: bool
    one_column: bool
    nested: JsonCells

    def is_verbatim(self, column: Unparsed, lines: Lines) -> bool:
        untouched = lines.dialect.delimiter == self.delimiter and not self.escape_formulas
        return untouched or lines.holds_numerals(column.position, column.type)

    def inside_quotes(self, cells: Cells) -> None:
        return None

    def audit(self, name: str, cells: Cells, row_ids: Ints, changes: Changes) -> None:
        array = unwrapped(cells.array)
        if pa.types.is_nested(array.type):
            self.nested.audit(name, cells, row_ids, changes)
        if not cells.decoder and (is_text(array.type) or is_bytes(array.type)):
            changes.count(Change.EMPTY_STRING, name, pc.equal(pc.binary_length(array), 0).true_count)
        if self._escapes(cells):
            changes.count(Change.FORMULA, name, int(text.matches(scalar_text(array), FORMULA).sum()))

    def encode(self, cells: Cells) -> pa.Array:
        array = cells.decoder.standard(cells.array, cells.type) if cells.decoder else unwrapped(cells.array)
        written = self.nested.nullable(array) if pa.types.is_nested(array.type) else scalar_text(array)
        if self._escapes(cells):
            written = escape(written)
        return self._quoted(text.filled(written, ""))

    def _escapes(self, cells: Cells) -> bool:
        type = cells.type if cells.decoder else unwrapped(cells.array[:0]).type
        return self.escape_formulas and not is_json(cells.type) and is_escapable(type)

    def _quoted(self, cells: pa.Array) -> pa.Array:
        data, offsets = text.bytes_of(cells), text.offsets_of(cells)
        special = (
            (data == ord(self.delimiter)) | (data == ord('"')) | (data == ord("\n")) | (data == ord("\r"))
        )
        needs_quotes = np.diff(np.searchsorted(np.flatnonzero(special), offsets - offsets[0])) > 0
        if self.one_column:
            # Readers skip a blank line.
            needs_quotes |= text.matches(cells, "[ \t]*")
        if not needs_quotes.any():
            return cells
        doubled = pc.replace_substring(cells.filter(pa.array(needs_quotes)), '"', '""')
        return pc.replace_with_mask(cells, pa.array(needs_quotes), text.concat('"', doubled, '"'))


class DelimitedShards:
    def __init__(self, layout: Layout, options: OutputOptions) -> None:
        assert options.compression
        self._codec = options.compression
        self.extension = f".{options.format}{SUFFIXES.get(self._codec, '')}"
        delimiter = "\t" if options.format == "tsv" else ","
        names = layout.names()
        style = _DelimitedCells(
            delimiter, options.escape_formulas, len(names) == 1, JsonCells(options.non_finite)
        )
        self._text = RowText(names, [Joined(range(len(names)))], style, delimiter)
        header = style.encode(Cells(pa.array(names, text.TEXT), pa.string())).to_pylist()
        self._header = f"{delimiter.join(header)}\n".encode()

    def render(self, chunk: Chunk, row_ids: Ints, changes: Changes) -> list[pa.Array]:
        return self._text.render(chunk, row_ids, changes)

    def encode(self, rows: list[pa.Array], row_ids: Ints) -> Payload:
        return compressed([self._header, text.join_all(rows[0], "\n"), b"\n"], self._codec)
