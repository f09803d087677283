"""CSV and TSV shards: UTF-8, LF, a header in each, and quotes only where they are needed."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchcli import text
from batchcli.options.output import OutputOptions
from batchcli.read.arrow_types import is_bytes, is_json, is_text
from batchcli.read.chunk import Cells, Chunk, Unparsed
from batchcli.read.compression import SUFFIXES
from batchcli.read.delimited.plain import Lines
from batchcli.read.shards.formulas import FORMULA, escape, is_escapable
from batchcli.record import record
from batchcli.write.changes import Change, Changes
from batchcli.write.compression import compressed
from batchcli.write.json_cells import JsonCells
from batchcli.write.layout import Layout, Payload
from batchcli.write.row_text import Joined, RowText
from batchcli.write.scalars import scalar_text, unwrapped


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

    def audit(self, name: str, cells: Cells, numbers: text.Ints, changes: Changes) -> None:
        array = unwrapped(cells.array)
        if pa.types.is_nested(array.type):
            self.nested.audit(name, cells, numbers, changes)
        if not cells.spelling and (is_text(array.type) or is_bytes(array.type)):
            changes.count(Change.EMPTY_STRING, name, pc.equal(pc.binary_length(array), 0).true_count)
        if self._escapes(cells):
            changes.count(Change.FORMULA, name, int(text.matches(scalar_text(array), FORMULA).sum()))

    def encode(self, cells: Cells) -> pa.Array:
        array = cells.spelling.standard(cells.array, cells.type) if cells.spelling else unwrapped(cells.array)
        written = self.nested.nullable(array) if pa.types.is_nested(array.type) else scalar_text(array)
        if self._escapes(cells):
            written = escape(written)
        return self._quoted(text.filled(written, ""))

    def _escapes(self, cells: Cells) -> bool:
        type = cells.type if cells.spelling else unwrapped(cells.array[:0]).type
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

    def render(self, chunk: Chunk, numbers: text.Ints, changes: Changes) -> list[pa.Array]:
        return self._text.render(chunk, numbers, changes)

    def encode(self, rows: list[pa.Array], numbers: text.Ints) -> Payload:
        return compressed([self._header, text.join_all(rows[0], "\n"), b"\n"], self._codec)
