"""Lines that hold no value are rows of nulls inside a file, and not rows at its end."""

from dataclasses import dataclass

import numpy as np

from batchcli.core.messages import counted
from batchcli.formats.delimited.scanner import ScannedBlock
from batchcli.formats.reader import Note


@dataclass
class EmptyRows:
    """A running count, block by block."""

    width: int
    count: int = 0
    first_line: int = 0
    trailing: int = 0  # how many of them no other record has followed so far
    trailing_line: int = 0

    def add(self, block: ScannedBlock) -> None:
        rows, empty, lines = block.extent.rows, block.empty_rows, block.empty_lines
        is_trailing = empty == np.arange(rows - len(empty), rows)
        if block.rejected:
            is_trailing &= lines > block.rejected[-1].fault.line
        if block.rejected or is_trailing.sum() < rows:
            self.trailing = 0
        if is_trailing.any() and not self.trailing:
            self.trailing_line = int(lines[is_trailing][0])
        if len(empty) and not self.count:
            self.first_line = int(lines[0])
        self.count += len(empty)
        self.trailing += int(is_trailing.sum())

    def notes(self) -> list[Note]:
        what = "blank line" if self.width == 1 else "line of bare separators"
        plural, notes = what.replace("line", "lines"), []
        if inside := self.count - self.trailing:
            notes.append(Note(f"reading {counted(inside, what, plural)} as null", self.first_line))
        if self.trailing:
            notes.append(
                Note(f"ignoring {counted(self.trailing, what, plural)} at the end", self.trailing_line)
            )
        return notes
