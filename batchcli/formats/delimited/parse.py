"""Splits records into cells. Every cell is read as text: Arrow's own guesses change values."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.csv

from batchcli.core import text
from batchcli.core.arrays import Bytes
from batchcli.core.messages import counted, flag, quoted
from batchcli.formats.text.dialect import Dialect
from batchcli.formats.text.records import Fault, Records, owned_copy

_FIRST_BYTE_OF_BOM = 0xEF
# Arrow takes 4 kB for each column that it converts, so a wide table is read in several passes.
_MOST_AT_ONCE, _MOST_PASSES = 4000, 8


def parse_cells(records: Records, dialect: Dialect, width: int) -> list[pa.Array]:
    """One array a column, with null for an empty cell. Raises `pa.ArrowInvalid` on a ragged record."""
    if not len(records):
        return [pa.nulls(0, text.TEXT)] * width
    data, dialect = text.bytes_of(records.text), dialect.standard
    # Arrow would strip U+FEFF from the start of the first cell, so an empty record goes before it.
    guarded = int(data[0] == _FIRST_BYTE_OF_BOM)
    if guarded:
        data = np.append(np.frombuffer(f"{dialect.delimiter * (width - 1)}\n".encode(), np.uint8), data)
    names = list(map(str, range(width)))
    step, cells = max(_MOST_AT_ONCE, -(-width // _MOST_PASSES)), list[pa.Array]()
    for start in range(0, width, step):
        table = _read(data, dialect, names, names[start : start + step])
        if len(table) != len(records) + guarded:
            raise AssertionError(f"{len(records)} records were parsed as {len(table) - guarded} rows")
        cells += (text.combine(column.chunks)[guarded:] for column in table.columns)
    return cells


def _read(data: Bytes, dialect: Dialect, names: list[str], wanted: list[str]) -> pa.Table:
    return pyarrow.csv.read_csv(
        owned_copy(data),
        # One block, because Arrow loses the LF of a quoted CRLF that straddles two.
        pyarrow.csv.ReadOptions(column_names=names, block_size=len(data) + 1, use_threads=False),
        pyarrow.csv.ParseOptions(
            delimiter=dialect.delimiter,
            quote_char='"' if dialect.quoting else False,
            # The parser keeps quoted line breaks either way. This only spares a search for where to cut blocks.
            newlines_in_values=False,
            ignore_empty_lines=False,
        ),
        pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(wanted, text.TEXT),
            include_columns=wanted,
            null_values=[""],
            strings_can_be_null=True,
            check_utf8=False,
        ),
    )


def ragged(records: Records, dialect: Dialect, width: int) -> dict[int, Fault]:
    counts = records.cell_counts(dialect)
    return {
        int(at): Fault(
            int(records.lines[at]),
            f"{counted(int(counts[at]), 'cell')}, but the table has {counted(width, 'column')}",
            _way_out(records.raw(int(at)), width),
        )
        for at in np.flatnonzero(counts != width)
    }


def _way_out(record: bytes, width: int) -> str:
    if mark := re.match(rb"#|%|//", record):
        return f"{flag('--comment', quoted(mark[0].decode()))} passes over such lines"
    return f"{flag('--input-format lines')} reads each line as text" if width == 1 else ""
