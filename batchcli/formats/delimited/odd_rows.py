"""Lines among the rows that may be something else: a repeated header, and a last row of totals."""

import codecs
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from batchcli.core.cell_stats import ColumnStats
from batchcli.core.messages import counted
from batchcli.core.record import record
from batchcli.formats.reader import Note
from batchcli.formats.text.records import Records

_WORDS = "(?:grand |sub-?)?totals?|totale|totaal|sum|summe|gesamt|razem|Итого|Всего|合计|合計|总计|総計|합계"
_TOTAL = re.compile(rf'[\s",;|]*+(?:{_WORDS}):?"? *+[\t ,;|:]\W*\d'.encode(), re.IGNORECASE)
_EMPTY_BYTES = b' \t\r\n",;|\x1a'
_LAST_RECORDS = 10
# A report rounds its rows and their total apart.
_ROUNDING_OF_TOTALS = 1e-3


def is_total(line: bytes) -> bool:
    return bool(_TOTAL.match(line[:1000]))


def ends_with_sum(chunks: Iterable[list[pa.Array]]) -> bool:
    """Whether the last value of some column of numbers is the sum of two or more values above it."""
    sums = counts = last_values = np.zeros(1)
    for arrays in chunks:
        columns = [array.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False) for array in arrays]
        values = np.nan_to_num(np.stack(columns), posinf=0, neginf=0)
        with np.errstate(over="ignore", invalid="ignore"):
            sums = sums + values.sum(axis=1)
        counts = counts + np.count_nonzero(values, axis=1)
        last_values = values[:, -1]
    with np.errstate(over="ignore", invalid="ignore"):
        is_sum = np.isclose(sums - last_values, last_values, rtol=_ROUNDING_OF_TOTALS, atol=0)
    return bool((is_sum & (counts > 2) & (last_values != 0)).any())


@record
class Sighting:
    """In one block."""

    header_lines: list[int]
    has_values: bool
    total_line: int  # 0 unless its last record with any values is one

    @classmethod
    def among(cls, records: Records, header: bytes) -> "Sighting":
        # Each file that was joined may have begun with a byte order mark.
        forms = (header, codecs.BOM_UTF8 + header) if header else ()
        repeats = sorted(int(records.lines[at]) for it in forms for at in records.equal_to(it))
        for at in range(len(records) - 1, max(len(records) - _LAST_RECORDS, 0) - 1, -1):
            if (line := records.raw(at)).strip(_EMPTY_BYTES):
                return cls(repeats, True, int(records.lines[at]) if is_total(line) else 0)
        return cls(repeats, False, 0)


@dataclass
class OddRows:
    """A running count, block by block."""

    repeats: int = 0
    repeat_line: int = 0
    total_line: int = 0

    def add(self, block: Sighting) -> None:
        self.repeats += len(block.header_lines)
        self.repeat_line = self.repeat_line or min(block.header_lines, default=0)
        self.total_line = block.total_line if block.has_values else self.total_line

    def notes(self, skips_repeats: bool, skips_total: bool) -> list[Note]:
        notes = []
        if self.repeats:
            more = f", as on {counted(self.repeats - 1, 'later line')}," if self.repeats > 1 else ""
            outcome = "skipped" if skips_repeats else "read as a row, since it could be one"
            notes.append(Note(f"the header repeats here{more} and is {outcome}", self.repeat_line))
        if skips_total:
            notes.append(
                Note("skipping the last row, which is the total of the rows above it", self.total_line)
            )
        elif self.total_line:
            message = (
                "the last row is labelled as a total, but is no sum of the others, so it is read as a row"
            )
            notes.append(Note(message, self.total_line))
        return notes

    def explaining(self, stats: ColumnStats) -> ColumnStats:
        """So that no second note blames the cells of these lines."""
        lines = (self.repeat_line, self.total_line)
        examples = {
            kind: replace(it, is_explained=True) if it.line in lines else it
            for kind, it in stats.examples.items()
        }
        return replace(stats, examples=examples) if any(lines) else stats
