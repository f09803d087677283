"""Writes CSV and TSV files: UTF-8, LF, a header in each file, and quotes only where they are needed."""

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
from batchcli.formats import FORMATS
from batchcli.formats.fast.row_text import create_row_text
from batchcli.formats.output_options import OutputOptions
from batchcli.formats.text.records import CR, LF, QUOTE
from batchcli.formats.text.row_text import RowTemplate
from batchcli.formats.text.shards import TextEncoder

# The cells that --escape-formulas prefixes with an apostrophe. A cell that already starts with apostrophes gets one
# more, so that the escape can be undone.
_FORMULA = "(?s)'*[-=+@\t\r].*"


def may_be_formula(type: pa.DataType) -> bool:
    """Whether --escape-formulas applies to a type: to text, and to bytes, whose base64 may start with a plus."""
    return bool(is_text(type) or is_bytes(type) or pa.types.is_fixed_size_binary(type))


def unescape_formulas(cells: pa.Array) -> pa.Array:
    """Remove the apostrophes that --escape-formulas added."""
    return text.rewrite(cells, f"'{_FORMULA}", "^'", "")


@record
class _DelimitedCells:
    """The `CellStyle` of CSV and TSV. Lists and structs are written as JSON."""

    delimiter: str
    escape_formulas: bool
    is_one_column: bool
    nested: JsonCells

    @property
    def may_refuse(self) -> bool:
        return self.nested.may_refuse

    @property
    def words(self) -> list[str]:
        return ['""' if self.is_one_column else "", *NON_FINITE_WORDS]

    def is_plain(self, type: pa.DataType) -> bool:
        return not (type.num_fields or (self.escape_formulas and may_be_formula(working_type(type))))

    def audit(self, name: str, cells: Cells, row_ids: Ints, changes: Changes) -> None:
        array = unwrap_values(cells.array)
        if pa.types.is_nested(array.type):
            self.nested.audit(name, cells, row_ids, changes)
        if not cells.decoder and (is_text(array.type) or is_bytes(array.type)):
            changes.count(Change.EMPTY_STRING, name, pc.equal(pc.binary_length(array), 0).true_count)
        if self._escapes_formulas_in(cells):
            changes.count(Change.FORMULA, name, int(text.matches(scalar_text(array), _FORMULA).sum()))

    def encode(self, cells: Cells) -> pa.Array:
        if cells.decoder:
            array = cells.decoder.standard(cells.array, cells.type)
        else:
            array = unwrap_values(cells.array)
        written = self.nested.nullable(array) if pa.types.is_nested(array.type) else scalar_text(array)
        if self._escapes_formulas_in(cells):
            written = text.rewrite(written, _FORMULA, "^", "'")
        return self._quote_where_needed(text.fill_null(written, ""))

    def _escapes_formulas_in(self, cells: Cells) -> bool:
        if not self.escape_formulas or is_json(cells.type):
            return False
        return may_be_formula(cells.type if cells.decoder else unwrap_values(cells.array[:0]).type)

    def _quote_where_needed(self, cells: pa.Array) -> pa.Array:
        """Put quotes around each cell that has a delimiter, a quote or a line break, and double the quotes
        within it.
        """
        data = text.bytes_of(cells)
        offsets = text.offsets_of(cells)
        is_special = (data == ord(self.delimiter)) | (data == QUOTE) | (data == LF) | (data == CR)
        specials_before_cell = np.searchsorted(np.flatnonzero(is_special), offsets - offsets[0])
        needs_quotes = np.diff(specials_before_cell) > 0
        if self.is_one_column:
            # Without quotes, a blank cell would be a blank line, which readers skip.
            needs_quotes |= text.matches(cells, "[ \t]*")
        if not needs_quotes.any():
            return cells
        mask = pa.array(needs_quotes)
        doubled = pc.replace_substring(cells.filter(mask), '"', '""')
        return pc.replace_with_mask(cells, mask, text.concat('"', doubled, '"'))


class DelimitedEncoder(TextEncoder):
    def __init__(self, table: Table, options: OutputOptions, context: Context) -> None:
        delimiter = FORMATS[options.format or ""].delimiter
        names = table.layout.names()
        style = _DelimitedCells(
            delimiter, options.escape_formulas, len(names) == 1, JsonCells(options.non_finite)
        )
        template = RowTemplate(range(len(names)), end="\n")
        row_text = create_row_text(names, [template], style, delimiter, context.tuning)
        super().__init__(row_text, options, context.tuning)
        # Names that are plain words need no quotes, which spares the import of Arrow's kernels.
        if not all(map(str.isidentifier, names)):
            names = style.encode(Cells(pa.array(names, text.TEXT), pa.string())).to_pylist()
        self.header = f"{delimiter.join(names)}\n".encode()
        if not table.collation:
            self.as_typed = [column.name for column in table.columns if column.stats or column.is_partly_text]
