"""An external sort of rows whose positions in the output are known.

Rows are scattered to sorted files that each fit in memory, and read back in windows that do. Every window reads from
every file, which alone would take time and an index that grow as the square of the data. So where the files are many,
the output is first cut into a few sections, and each section's rows are sorted into files of their own.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Self, TypeVar

import numpy as np

from batchcli.core.arrays import Ints, cut_by_size, sort_by_code
from batchcli.core.budget import Budget
from batchcli.core.context import Context
from batchcli.core.encoded import EncodedRows
from batchcli.core.messages import format_bytes
from batchcli.core.record import record
from batchcli.spill.files import SpillFile, read_rows
from batchcli.spill.inverse_plan import InversePlan
from batchcli.spill.store import MemoryStore
from batchcli.spill.window import Stop, Window

_GOOD_FRAME_BYTES = 256 << 10
# A window reads about one frame too many of each file.
_FRAMES_PER_WINDOW = 3
_FRAME_INDEX_BYTES = 80
_SECTIONS = 16
# What sorting takes for each position.
_SORTING_BYTES = 56

Result = TypeVar("Result")


@record
class Sorter:
    """It holds no thread or open file, so a cluster's workers can use it."""

    folder: str
    data_bytes: int  # an estimate
    piece: int  # the size of a file, and the most for a window
    ahead: int  # how many files are written, or windows read, beside the one at hand
    most_files: int  # for a window to read from
    sections: int
    least_frame_bytes: int

    @classmethod
    def of(cls, folder: str, data_bytes: int, budget: Budget, slots: int = 1) -> Self:
        """With sections enough to keep so many slots of a cluster busy."""
        tuning, sections = budget.tuning, max(_SECTIONS, 2 * slots)
        good = max(
            tuning.spill_bytes,
            math.isqrt(data_bytes * _GOOD_FRAME_BYTES * _FRAMES_PER_WINDOW) * (data_bytes > 1 << 30),
        )
        ahead = max(1, min(budget.threads // 2, budget.room // good - 3))
        # An eighth of the room is the index's.
        piece = min(good, budget.room * 7 // 8 // (ahead + 2))
        entries = budget.room // 8 // (_FRAME_INDEX_BYTES * _FRAMES_PER_WINDOW)
        most_files = min(piece // (_FRAMES_PER_WINDOW * tuning.least_frame_bytes), math.isqrt(entries))
        if sections * data_bytes // piece > entries:
            # Both the entries and the pieces grow with the room.
            enough = math.isqrt(budget.room**2 * sections * data_bytes // piece // entries)
            budget.require(
                max(enough, budget.room), f"the index of {format_bytes(data_bytes)} of spill files"
            )
        return cls(
            folder, data_bytes, piece, ahead, max(most_files, sections), sections, tuning.least_frame_bytes
        )

    def beside(self, room: int, largest: int) -> Self:
        """For reading back in less room, with windows that may have to be as large as `largest`."""
        ahead = max(1, min(self.ahead, room // max(largest, self.piece) - 2))
        return replace(self, piece=max(1, min(self.piece, room // (ahead + 2))), ahead=ahead)

    def rounds_for(self, window: Window) -> int:
        """How often all that was scattered must be cut into sections."""
        return max(self._rounds(self.data_bytes), self._rounds(window.size))

    def _rounds(self, size: int) -> int:
        return 1 + self._rounds(size // self.sections) if size > self.most_files * self.piece else 0

    def _frame_bytes(self, size: int, rounds: int, share: float) -> int:
        """For a file with this share of so many bytes."""
        window = size // self.sections if rounds else self.piece
        return max(self.least_frame_bytes, min(int(window * share) // _FRAMES_PER_WINDOW, self.piece // 8))

    def scatter(
        self, encoded: Iterable[EncodedRows], inverse: InversePlan, source_rows: int, context: Context
    ) -> list[SpillFile]:
        """`encoded` has just the rows that `inverse` wants."""

        def write(pieces: list[EncodedRows]) -> SpillFile:
            own = inverse.between(int(pieces[0].rows[0]), int(pieces[-1].rows[-1]) + 1)
            frame_bytes = self._frame_bytes(
                self.data_bytes, self._rounds(self.data_bytes), len(own.span) / source_rows
            )
            return SpillFile.write(self.folder, pieces, *own.in_output_order(), frame_bytes)

        return list(context.map(write, self._filled(encoded, inverse), ahead=self.ahead))

    def _filled(self, encoded: Iterable[EncodedRows], inverse: InversePlan) -> Iterator[list[EncodedRows]]:
        pieces, size = list[EncodedRows](), 0
        for piece in encoded:
            repeats = len(inverse.between(int(piece.rows[0]), int(piece.rows[-1]) + 1).repeated_rows)
            own = piece.size + _SORTING_BYTES * (len(piece.rows) + repeats)
            if pieces and size + own > self.piece:
                yield pieces
                pieces, size = [], 0
            pieces.append(piece)
            size += own
        if pieces:
            yield pieces

    def read_back(
        self,
        whole: Window,
        rounds: int,
        stop_at: Stop,
        task: Callable[[range, MemoryStore, Ints], Result],
        context: Context,
        may_drop: bool = True,
    ) -> Iterator[Result]:
        """`task` gets each window's positions and what it loads. With `may_drop`, the files shrink on the way."""
        if not rounds:

            def loaded(window: Window) -> tuple[Window, list[Result]]:
                return window, [task(window.positions, *window.load())]

            step, dropped = len(whole.positions) // self.sections, whole.positions.start
            for window, result in context.map(loaded, whole.cut(self.piece, stop_at), ahead=self.ahead):
                # Shrinking every file is slow, so it is done a section at a time.
                if may_drop and window.positions.stop >= min(dropped + step, whole.positions.stop):
                    whole.drop_before(dropped := window.positions.stop)
                yield result.pop()
            return
        for section in whole.cut(whole.size // self.sections + 1, stop_at):
            resorted = self._resorted(section, rounds - 1, context)
            if may_drop:
                section.drop_before(section.positions.stop)
            yield from self.read_back(resorted, rounds - 1, stop_at, task, context)

    def _resorted(self, section: Window, rounds: int, context: Context) -> Window:
        """The same rows in files of their own, which are fewer."""
        sizes = np.array([0, *(it.size for it in section.files)])
        running = np.cumsum(sizes * section.size // sizes.sum())

        def write(files: Sequence[SpillFile]) -> list[SpillFile]:
            pieces = list(read_rows(files, section.positions))
            if not pieces:
                return []
            positions = np.concatenate([it.rows for it in pieces])
            order, share = sort_by_code(positions), len(positions) / len(section.positions)
            frame_bytes = self._frame_bytes(int(running[-1]), rounds, share)
            return [SpillFile.write(self.folder, pieces, positions[order], order, frame_bytes)]

        cuts = cut_by_size(running, self.piece)
        groups = (section.files[it] for it in map(slice, cuts, cuts[1:]))
        written = context.map(write, groups, ahead=self.ahead)
        return Window(section.positions, [it for files in written for it in files])
