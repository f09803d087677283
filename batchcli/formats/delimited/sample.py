"""The first rows of a text file as Python strings, for the rules that detect its layout."""

import csv
from functools import cached_property

import pyarrow as pa

from batchcli.core.record import record
from batchcli.formats.text.dialect import Dialect
from batchcli.formats.text.records import Records

MOST_ROWS = 200
_MOST_CELLS = 100_000


@record
class Row:
    line: int
    text: str  # with its padding
    cells: list[str]
    is_misquoted: bool

    @cached_property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


def sample_rows(records: Records, dialect: Dialect) -> list[Row]:
    """The rows that are not blank. Very wide ones are sampled more thinly."""
    records = records.without_comments(dialect).between(0, 4 * MOST_ROWS)
    records = records.select(~records.blank(dialect)).between(0, MOST_ROWS)
    rows: list[Row] = []
    cell_count = 0
    for at, (raw, tidy) in enumerate(zip(_strings(records), _strings(records.tidied(dialect)), strict=True)):
        cells = _split(tidy, dialect.standard)
        # Between spaces, a header's comment mark would count as a name.
        is_marked = dialect.delimiter == " " and cells[0] == "#" and len(cells) > 1
        cells = [f"# {cells[1]}", *cells[2:]] if is_marked else cells
        rows.append(Row(int(records.lines[at]), raw, cells, at in records.faults))
        cell_count += len(rows[-1].cells)
        if cell_count > _MOST_CELLS and len(rows) > 5:
            break
    return rows


def _strings(records: Records) -> list[str]:
    return [
        it.decode(errors="replace").rstrip("\r\n") for it in records.text.view(pa.large_binary()).to_pylist()
    ]


def _split(record: str, dialect: Dialect) -> list[str]:
    if not dialect.quoting or '"' not in record:
        return record.split(dialect.delimiter)
    try:
        return next(csv.reader([record], delimiter=dialect.delimiter))
    except csv.Error:
        # A cell beyond the csv module's size limit: only the number of cells matters then.
        return "".join(record.split('"')[::2]).split(dialect.delimiter)
