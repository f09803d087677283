"""A stretch of the output, and the frames of the spill files that hold its rows."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import numpy as np

from batchcli.core.arrays import Ints, bounds_of
from batchcli.core.record import record
from batchcli.spill.files import FIRST, LAST, SIZE, SpillFile, read_rows
from batchcli.spill.store import MemoryStore

# In memory, a row also has its views, its place and its size.
_ROW_BYTES = 48

# Where a window may end, given where it starts and how far it has room to reach. It must go beyond its start.
Stop = Callable[[int, int], int]


@record
class Window:
    positions: range
    files: Sequence[SpillFile]

    @cached_property
    def _index(self) -> tuple[Ints, Ints]:
        """Some positions, and the bytes before each. A frame counts at its middle."""
        start, stop = self.positions.start, self.positions.stop
        middles = np.concatenate([(it.frames[FIRST] + it.frames[LAST]) // 2 for it in self.files])
        order = np.argsort(middles)
        marks = np.append(start, middles[order].clip(start, stop - 1) + 1)
        running = bounds_of(np.concatenate([it.frames[SIZE] for it in self.files])[order])
        return marks, running + _ROW_BYTES * (marks - start)

    @property
    def size(self) -> int:
        return sum(it.size for it in self.files) + _ROW_BYTES * len(self.positions)

    @property
    def frame_count(self) -> int:
        return sum(it.frames.shape[1] for it in self.files)

    def bytes_before(self, positions: Ints) -> Ints:
        marks, running = self._index
        return running[marks.searchsorted(positions, "right") - 1]

    def part(self, positions: range) -> "Window":
        files = (it.overlapping(positions) for it in self.files)
        return Window(positions, [it for it in files if it.frames.size])

    def cut(self, size: int, stop_at: Stop) -> Iterator["Window"]:
        """By the frames' sizes, so that long rows make short windows wherever they gather."""
        (marks, running), start, end = self._index, self.positions.start, self.positions.stop
        while start < end:
            beyond = running.searchsorted(running[marks.searchsorted(start, "right") - 1] + size, "right")
            reach = max(int(marks[beyond]) - 1, start + 1) if beyond < len(marks) else end
            yield self.part(range(start, start := end if reach == end else stop_at(start, reach)))

    def load(self) -> tuple[MemoryStore, Ints]:
        """Its rows, and where the store has the one of each position."""
        store, places, filled = MemoryStore(len(self.positions)), np.full(len(self.positions), -1), 0
        for piece in read_rows(self.files, self.positions):
            store.put(filled, piece.arrays)
            places[piece.rows - self.positions.start] = np.arange(filled, filled := filled + len(piece.rows))
        if filled != store.rows or places.min() < 0:
            raise AssertionError(f"{filled} spilled rows were read back for {store.rows} positions")
        store.seal()
        return store, places

    def drop_before(self, position: int) -> None:
        """Frees the disk of the rows before it."""
        for file in self.files:
            file.drop_before(position)
