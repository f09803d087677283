"""Lines among the rows that may be something else: a repeated header, a last row of totals, or a line of nothing."""

import codecs
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from batchcli.core.arrays import Ints
from batchcli.core.cell_stats import ColumnStats
from batchcli.core.messages import counted, flag
from batchcli.core.record import record
from batchcli.formats.reader import Note
from batchcli.formats.text.records import Records
from batchcli.formats.text.rejects import Rejected

_WORDS = "(?:grand |sub-?)?totals?|totale|totaal|sum|summe|gesamt|razem|Итого|Всего|合计|合計|总计|総計|합계"
_TOTAL = re.compile(rf'[\s",;|]*+(?:{_WORDS}):?"? *+[\t ,;|:]\W*\d'.encode(), re.IGNORECASE)
_BYTES_OF_NO_VALUE = b' \t\r\n",;|\x1a'
# How many records at the end of a block are searched for its last row with a value.
_LAST_RECORDS = 10
# A report rounds its rows and their total separately.
_ROUNDING_OF_TOTALS = 1e-3
# A smaller whole number, such as a class or a word's length, can be its column's sum by chance.
_LEAST_TELLING_SUM = 10


def is_total(line: bytes) -> bool:
    """Whether a line starts with a word such as "Total", and then a number."""
    return bool(_TOTAL.match(line[:1000]))


def ends_with_sum(chunks: Iterable[list[pa.Array]]) -> bool:
    """Whether the last row has the sum of two or more values above it, where chance would hardly give that."""
    # Each of these will have one number for each column.
    sums = nonzero_counts = largest = last_values = np.zeros(1)
    for arrays in chunks:
        columns = [array.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False) for array in arrays]
        values = np.nan_to_num(np.stack(columns), posinf=0, neginf=0)
        with np.errstate(over="ignore", invalid="ignore"):
            sums = sums + values.sum(axis=1)
        nonzero_counts = nonzero_counts + np.count_nonzero(values, axis=1)
        largest = np.maximum(largest, np.abs(values).max(axis=1))
        last_values = values[:, -1]
    with np.errstate(over="ignore", invalid="ignore"):
        is_sum = np.isclose(sums - last_values, last_values, rtol=_ROUNDING_OF_TOTALS, atol=0)
    is_sum &= (nonzero_counts > 2) & (last_values != 0)
    # Small scores of both signs cancel out, so that their sum may well be another score.
    is_large = np.abs(last_values) >= _LEAST_TELLING_SUM
    is_unlikely_by_chance = is_large | ((last_values % 1 != 0) & (np.abs(last_values) == largest))
    return bool((is_sum & is_unlikely_by_chance).any() or is_sum.sum() > 1)


@record
class OddLines:
    """The lines of one block that repeat the header, or that are labelled as a total."""

    header_lines: list[int]
    has_values: bool  # whether any of the block's last records holds a value
    total_line: int  # the line of the last record with a value, if it is labelled as a total; otherwise 0


def find_odd_lines(records: Records, header: bytes) -> OddLines:
    """Find the lines of a block that repeat the header, and whether its last row with a value is labelled as a
    total.
    """
    header_lines = []
    if header:
        # Where files were concatenated, each may have begun with a byte order mark.
        positions = records.find_equal(header) + records.find_equal(codecs.BOM_UTF8 + header)
        header_lines = sorted(int(records.lines[position]) for position in positions)
    for position in reversed(range(len(records))[-_LAST_RECORDS:]):
        line = records.bytes_at(position)
        if line.strip(_BYTES_OF_NO_VALUE):
            return OddLines(header_lines, True, int(records.lines[position]) if is_total(line) else 0)
    return OddLines(header_lines, False, 0)


@dataclass
class OddRows:
    """Counts, block by block, the repeats of a file's header, and finds a last row that is labelled as a total."""

    repeat_count: int = 0
    first_repeat_line: int = 0
    total_line: int = 0

    def add(self, block: OddLines) -> None:
        if block.header_lines and not self.repeat_count:
            self.first_repeat_line = block.header_lines[0]
        self.repeat_count += len(block.header_lines)
        if block.has_values:
            self.total_line = block.total_line

    def notes(self, skips_repeats: bool, skips_total: bool) -> list[Note]:
        notes = []
        if self.repeat_count:
            more = f", as on {counted(self.repeat_count - 1, 'later line')}," if self.repeat_count > 1 else ""
            outcome = "skipped" if skips_repeats else "read as a row, since it could be one"
            notes.append(Note(f"the header repeats here{more} and is {outcome}", self.first_repeat_line))
        if skips_total:
            message = (
                f"skipping the last row, which is the total of the others; {flag('--skip-rows 0')} keeps it"
            )
            notes.append(Note(message, self.total_line, is_warning=True))
        elif self.total_line:
            message = "the last row is labelled as a total, but may not be the sum, so it is read as a row"
            notes.append(Note(message, self.total_line))
        return notes

    def mark_explained(self, stats: ColumnStats) -> ColumnStats:
        """Mark a column's example cells that lie on these odd lines, so that no second note blames them."""
        lines = (self.first_repeat_line, self.total_line)
        if not any(lines):
            return stats
        examples = {
            kind: replace(example, is_explained=True) if example.line in lines else example
            for kind, example in stats.examples.items()
        }
        return replace(stats, examples=examples)


@dataclass
class EmptyRows:
    """Counts, block by block, the lines with no value. Inside a file they are rows of nulls, but not at its end."""

    width: int
    count: int = 0
    first_line: int = 0
    trailing_count: int = 0  # how many of them no other record has followed so far
    first_trailing_line: int = 0

    def add(self, rows: int, positions: Ints, lines: Ints, rejected: list[Rejected]) -> None:
        """Take a block of so many `rows`, of which those at `positions`, on these `lines`, are empty."""
        is_trailing = positions == np.arange(rows - len(positions), rows)
        if rejected:
            is_trailing &= lines > rejected[-1].fault.line
        if rejected or is_trailing.sum() < rows:
            self.trailing_count = 0
        if is_trailing.any() and not self.trailing_count:
            self.first_trailing_line = int(lines[is_trailing][0])
        if len(positions) and not self.count:
            self.first_line = int(lines[0])
        self.count += len(positions)
        self.trailing_count += int(is_trailing.sum())

    def notes(self) -> list[Note]:
        notes = []
        if inner_count := self.count - self.trailing_count:
            notes.append(Note(f"reading {self._describe(inner_count)} as null", self.first_line))
        if self.trailing_count:
            message = f"ignoring {self._describe(self.trailing_count)} at the end"
            notes.append(Note(message, self.first_trailing_line))
        return notes

    def _describe(self, count: int) -> str:
        if self.width == 1:
            return counted(count, "blank line")
        return counted(count, "line of bare separators", "lines of bare separators")
