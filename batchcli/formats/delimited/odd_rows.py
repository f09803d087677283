"""Rows that are read as data, but look like something else: a repeated header, and a last row of totals."""

import codecs
import re
from dataclasses import dataclass, replace

from batchcli.core.cells.stats import ColumnStats
from batchcli.core.messages import counted
from batchcli.core.record import record
from batchcli.formats.reader import Note
from batchcli.formats.text.records import Records

_WORDS = "(?:grand |sub-?)?totals?|totale|totaal|sum|summe|gesamt|razem|Итого|Всего|合计|合計|总计|総計|합계"
_TOTAL = re.compile(rf'[\s",;|]*+(?:{_WORDS}):?"? *+[\t ,;|:]\W*\d'.encode(), re.IGNORECASE)
_EMPTY_BYTES = b' \t\r\n",;|\x1a'
_LAST_RECORDS = 10


def is_total(line: bytes) -> bool:
    return bool(_TOTAL.match(line[:1000]))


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

    def notes(self) -> list[Note]:
        notes = []
        if self.repeats:
            more = f", as on {counted(self.repeats - 1, 'later line')}," if self.repeats > 1 else ""
            message = f"the header repeats here{more} and is read as a row; if files were joined, name them one by one"
            notes.append(Note(message, self.repeat_line))
        if self.total_line:
            notes.append(
                Note(
                    "the last row looks like a total, and is read as a row; remove it if it is one",
                    self.total_line,
                )
            )
        return notes

    def explaining(self, stats: ColumnStats) -> ColumnStats:
        """So that no second note blames the cells of these lines."""
        lines = (self.repeat_line, self.total_line)
        examples = {
            kind: replace(it, is_explained=True) if it.line in lines else it
            for kind, it in stats.examples.items()
        }
        return replace(stats, examples=examples) if any(lines) else stats
