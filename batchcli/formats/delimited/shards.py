"""CSV and TSV shards: UTF-8, LF, a header in each, and quotes only where they are needed."""

import numpy as np
import pyarrow as pa

from batchcli.core import compute as pc
from batchcli.core import text
from batchcli.core.arrays import Ints
from batchcli.core.arrow_types import is_bytes, is_json, is_text, working_type
from batchcli.core.chunk import Cells
from batchcli.core.context import Context
from batchcli.core.json_cells import JsonCells
from batchcli.core.notes import Change, Changes
from batchcli.core.record import record
from batchcli.core.table import Table
from batchcli.core.value_text import NON_FINITE_WORDS, scalar_text, unwrap_values
from batchcli.formats.delimited import DELIMITERS
from batchcli.formats.delimited.formulas import FORMULA, escape, is_escapable
from batchcli.formats.fast.row_text import row_text
from batchcli.formats.output_options import OutputOptions
from batchcli.formats.text.row_text import Joined
from batchcli.formats.text.shards import TextEncoder


@record
class _DelimitedCells:
    delimiter: str
    escape_formulas: bool
    one_column: bool
    nested: JsonCells

    @property
    def may_refuse(self) -> bool:
        return self.nested.may_refuse

    @property
    def words(self) -> list[str]:
        return ['""' if self.one_column else "", *NON_FINITE_WORDS]

    def is_plain(self, type: pa.DataType) -> bool:
        return not (type.num_fields or (self.escape_formulas and is_escapable(working_type(type))))

    def audit(self, name: str, cells: Cells, row_ids: Ints, changes: Changes) -> None:
        array = unwrap_values(cells.array)
        if pa.types.is_nested(array.type):
            self.nested.audit(name, cells, row_ids, changes)
        if not cells.decoder and (is_text(array.type) or is_bytes(array.type)):
            changes.count(Change.EMPTY_STRING, name, pc.equal(pc.binary_length(array), 0).true_count)
        if self._escapes(cells):
            changes.count(Change.FORMULA, name, int(text.matches(scalar_text(array), FORMULA).sum()))

    def encode(self, cells: Cells) -> pa.Array:
        array = (
            cells.decoder.standard(cells.array, cells.type) if cells.decoder else unwrap_values(cells.array)
        )
        written = self.nested.nullable(array) if pa.types.is_nested(array.type) else scalar_text(array)
        if self._escapes(cells):
            written = escape(written)
        return self._quoted(text.fill_null(written, ""))

    def _escapes(self, cells: Cells) -> bool:
        type = cells.type if cells.decoder else unwrap_values(cells.array[:0]).type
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


class DelimitedEncoder(TextEncoder):
    def __init__(self, table: Table, options: OutputOptions, context: Context) -> None:
        delimiter, names = DELIMITERS[options.format or ""], table.layout.names()
        style = _DelimitedCells(
            delimiter, options.escape_formulas, len(names) == 1, JsonCells(options.non_finite)
        )
        super().__init__(
            row_text(names, [Joined(range(len(names)), end="\n")], style, delimiter, context.tuning),
            options,
            context.tuning,
        )
        # Plain words need no quotes, and so spare the import of Arrow's kernels.
        is_plain = all(map(str.isidentifier, names))
        header = (
            names if is_plain else style.encode(Cells(pa.array(names, text.TEXT), pa.string())).to_pylist()
        )
        self.header = f"{delimiter.join(header)}\n".encode()
        if not table.collation:
            self.as_typed = [it.name for it in table.columns if it.stats or it.is_partly_text]
