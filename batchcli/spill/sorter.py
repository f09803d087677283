"""An external sort of rows whose positions in the output are known.

Rows are scattered to sorted files that each fit in memory, and read back in windows of the output that do. Every
window reads from every file, which alone would take time and an index that grow as the square of the data. So where
the files are many, the output is first cut into a few sections, and each section's rows are sorted into files of their
own. Each such round of sorting again divides the number of files by the number of sections.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from batchcli.core import prices
from batchcli.core.arrays import Ints, Mask, cut_by_size, index_type, sort_by_code
from batchcli.core.budget import Budget
from batchcli.core.context import Context
from batchcli.core.encoded import EncodedRows
from batchcli.core.record import record
from batchcli.spill.files import ChooseStop, SpilledSpan, SpillFile, read_rows
from batchcli.spill.store import MemoryStore

_STEP = 1 << 16


@record
class InversePlan:
    """A plan turned round: for each row of the source from `first_row` on, its positions in the output."""

    first_row: int
    positions: NDArray[Any]  # one position of each row, or -1 if the output does not have it
    # A row that the output has several times is listed here once for each further position, in ascending order.
    repeated_rows: NDArray[Any]
    further_positions: NDArray[Any]

    @classmethod
    def of(cls, orders: Sequence[Ints], rows: int) -> Self:
        """Invert several orders of rows, laid end to end. It works in slices, to take little over four bytes a row."""
        slices = []  # each has its first position in the output, and its rows
        output_length = 0
        for order in orders:
            slices += [
                (output_length + start, order[start : start + _STEP]) for start in range(0, len(order), _STEP)
            ]
            output_length += len(order)
        dtype = index_type(max(rows, output_length))
        positions = np.full(rows, -1, dtype)
        for start, slice_rows in slices:
            positions[slice_rows] = np.arange(start, start + len(slice_rows))

        distinct_count = sum(
            int(np.count_nonzero(positions[start : start + _STEP] >= 0)) for start in range(0, rows, _STEP)
        )
        # A repeated row has kept just one of its positions above. The overwritten ones are collected here.
        repeated_rows = np.empty(output_length - distinct_count, dtype)
        further_positions = np.empty(output_length - distinct_count, dtype)
        repeat_count = 0
        for start, slice_rows in slices if distinct_count < output_length else ():
            overwritten = np.flatnonzero(positions[slice_rows] != np.arange(start, start + len(slice_rows)))
            repeated_rows[repeat_count : repeat_count + len(overwritten)] = slice_rows[overwritten]
            further_positions[repeat_count : repeat_count + len(overwritten)] = start + overwritten
            repeat_count += len(overwritten)
        further_positions = further_positions[np.argsort(repeated_rows)]
        repeated_rows.sort()
        return cls(0, positions, repeated_rows, further_positions)

    @property
    def span(self) -> range:
        """The rows of the source that it covers."""
        return range(self.first_row, self.first_row + len(self.positions))

    def between(self, start: int, stop: int) -> "InversePlan":
        """Return the part for the source's rows from `start` up to `stop`."""
        repeats = slice(*self.repeated_rows.searchsorted(np.array([start, stop], self.repeated_rows.dtype)))
        positions = self.positions[start - self.first_row : stop - self.first_row]
        return InversePlan(start, positions, self.repeated_rows[repeats], self.further_positions[repeats])

    def wanted(self, start: int, stop: int) -> Mask:
        """Return which of the source's rows from `start` up to `stop` are in the output."""
        return self.positions[start - self.first_row : stop - self.first_row] >= 0

    def in_output_order(self) -> tuple[Ints, Ints]:
        """Return all positions in ascending order, and for each, which of the wanted rows goes there."""
        is_wanted = self.positions >= 0
        positions = np.concatenate([self.positions[is_wanted], self.further_positions], dtype=np.int64)
        order = sort_by_code(positions)
        if not len(self.repeated_rows):
            return positions[order], order
        number_among_wanted = np.cumsum(is_wanted) - 1
        first_uses = np.arange(number_among_wanted[-1] + 1)
        further_uses = number_among_wanted[self.repeated_rows - self.first_row]
        return positions[order], np.append(first_uses, further_uses)[order]


_GOOD_FRAME_BYTES = 256 << 10
# A window reads about one frame too many of each file.
_FRAMES_PER_WINDOW = 3
_FRAME_INDEX_BYTES = 80
_SECTIONS = 16
_LARGE_DATA_BYTES = 1 << 30
# What sorting takes for each position.
_SORTING_BYTES = 56

Result = TypeVar("Result")


@record
class Sorter:
    """The sizes of one external sort, and its steps. It holds no thread or open file, so a cluster can use it."""

    folder: str
    data_bytes: int  # an estimate
    file_bytes: int  # the size of a spill file, which is also the most that a window may have
    ahead: int  # how many files are written, or windows read, beside the one at hand
    most_files: int  # that a window may read from
    sections: int
    least_frame_bytes: int

    @classmethod
    def of(cls, folder: str, data_bytes: int, budget: Budget, slots: int = 1) -> Self:
        """Choose sizes that fit the budget, with enough sections to keep so many slots of a cluster busy."""
        tuning = budget.tuning
        sections = max(_SECTIONS, 2 * slots)
        ideal_file_bytes = tuning.spill_bytes
        if data_bytes > _LARGE_DATA_BYTES:
            # Larger files keep the frames large, since there are as many frames as files times windows.
            ideal_file_bytes = max(
                ideal_file_bytes, math.isqrt(data_bytes * _GOOD_FRAME_BYTES * _FRAMES_PER_WINDOW)
            )
        ahead = max(1, min(budget.threads // 2, budget.room // ideal_file_bytes - 3))
        # An eighth of the room is for the index of the frames.
        file_bytes = min(ideal_file_bytes, budget.room * 7 // 8 // (ahead + 2))
        index_entries = budget.room // 8 // (_FRAME_INDEX_BYTES * _FRAMES_PER_WINDOW)
        most_files = min(
            file_bytes // (_FRAMES_PER_WINDOW * tuning.least_frame_bytes), math.isqrt(index_entries)
        )
        if sections * data_bytes // file_bytes > index_entries:
            # Both the number of entries and the size of a file grow with the room.
            needed_room = math.isqrt(budget.room**2 * sections * data_bytes // file_bytes // index_entries)
            budget.check(prices.spill_index(data_bytes, max(needed_room, budget.room)))
        return cls(
            folder,
            data_bytes,
            file_bytes,
            ahead,
            max(most_files, sections),
            sections,
            tuning.least_frame_bytes,
        )

    def for_reading_in(self, room: int, largest: int) -> Self:
        """Return a sorter that reads back within `room` bytes, though a window may have to be as large as `largest`."""
        ahead = max(1, min(self.ahead, room // max(largest, self.file_bytes) - 2))
        return replace(self, file_bytes=max(1, min(self.file_bytes, room // (ahead + 2))), ahead=ahead)

    def rounds_for(self, scattered: SpilledSpan) -> int:
        """Return how many times the scattered rows must be cut into sections and sorted again."""
        return max(self._rounds(self.data_bytes), self._rounds(scattered.size))

    def _rounds(self, size: int) -> int:
        """Return how often `size` bytes must be divided into sections until they fit in `most_files` files."""
        return 1 + self._rounds(size // self.sections) if size > self.most_files * self.file_bytes else 0

    def _frame_bytes(self, size: int, rounds: int, share: float) -> int:
        """Return the size of a frame, in a file that has this share of `size` bytes, with so many rounds to come."""
        window_bytes = size // self.sections if rounds else self.file_bytes
        wanted = int(window_bytes * share) // _FRAMES_PER_WINDOW
        return max(self.least_frame_bytes, min(wanted, self.file_bytes // 8))

    def scatter(
        self, encoded: Iterable[EncodedRows], inverse: InversePlan, source_rows: int, context: Context
    ) -> list[SpillFile]:
        """Write rows to spill files, each sorted by position in the output. `encoded` has just the wanted rows."""

        def write(pieces: list[EncodedRows]) -> SpillFile:
            part = inverse.between(int(pieces[0].rows[0]), int(pieces[-1].rows[-1]) + 1)
            share = len(part.span) / source_rows
            frame_bytes = self._frame_bytes(self.data_bytes, self._rounds(self.data_bytes), share)
            return SpillFile.write(self.folder, pieces, *part.in_output_order(), frame_bytes)

        return list(context.map(write, self._group_into_files(encoded, inverse), ahead=self.ahead))

    def _group_into_files(
        self, encoded: Iterable[EncodedRows], inverse: InversePlan
    ) -> Iterator[list[EncodedRows]]:
        """Group consecutive chunks of rows, so that sorting a group into one file takes at most `file_bytes` of memory.

        A chunk that is larger than that is a group by itself.
        """
        group: list[EncodedRows] = []
        group_bytes = 0
        for chunk in encoded:
            chunk_plan = inverse.between(int(chunk.rows[0]), int(chunk.rows[-1]) + 1)
            # A row that the output has several times is sorted once for each of its positions.
            position_count = len(chunk.rows) + len(chunk_plan.repeated_rows)
            chunk_bytes = chunk.size + _SORTING_BYTES * position_count
            if group and group_bytes + chunk_bytes > self.file_bytes:
                yield group
                group = []
                group_bytes = 0
            group.append(chunk)
            group_bytes += chunk_bytes
        if group:
            yield group

    def read_back(
        self,
        whole: SpilledSpan,
        rounds: int,
        choose_stop: ChooseStop,
        task: Callable[[range, MemoryStore, Ints], Result],
        context: Context,
        may_drop: bool = True,
    ) -> Iterator[Result]:
        """Yield `task(positions, store, places)` for each window, in order.

        With `may_drop`, the files shrink meanwhile.
        """
        if not rounds:
            yield from self._read_windows(whole, choose_stop, task, context, may_drop)
            return
        for section in whole.cut(whole.size // self.sections + 1, choose_stop):
            resorted = self._sort_again(section, rounds - 1, context)
            if may_drop:
                section.drop_before(section.positions.stop)
            yield from self.read_back(resorted, rounds - 1, choose_stop, task, context)

    def _read_windows(
        self,
        whole: SpilledSpan,
        choose_stop: ChooseStop,
        task: Callable[[range, MemoryStore, Ints], Result],
        context: Context,
        may_drop: bool,
    ) -> Iterator[Result]:
        """Load the rows one window at a time, and yield the task's result for each. See `read_back`."""

        def run_task(window: SpilledSpan) -> tuple[int, list[Result]]:
            # The result is popped from a list, so that nothing here keeps it alive once it has been yielded.
            return window.positions.stop, [task(window.positions, *window.load())]

        # Truncating every file is slow, so it is done only once for each section.
        section_rows = len(whole.positions) // self.sections
        dropped_up_to = whole.positions.start
        for stop, result in context.map(run_task, whole.cut(self.file_bytes, choose_stop), ahead=self.ahead):
            if may_drop and stop >= min(dropped_up_to + section_rows, whole.positions.stop):
                whole.drop_before(stop)
                dropped_up_to = stop
            yield result.pop()

    def _sort_again(self, section: SpilledSpan, rounds: int, context: Context) -> SpilledSpan:
        """Return the section with its rows in files of their own, which are fewer."""
        file_sizes = np.array([0, *(file.size for file in section.files)])
        # The section's bytes are taken to be spread over the files in proportion to the files' sizes.
        running_total = np.cumsum(file_sizes * section.size // file_sizes.sum())

        def merge_files(files: Sequence[SpillFile]) -> SpillFile | None:
            pieces = list(read_rows(files, section.positions))
            if not pieces:
                return None
            positions = np.concatenate([piece.rows for piece in pieces])
            order = sort_by_code(positions)
            frame_bytes = self._frame_bytes(
                int(running_total[-1]), rounds, len(positions) / len(section.positions)
            )
            return SpillFile.write(self.folder, pieces, positions[order], order, frame_bytes)

        groups = (
            section.files[start:stop] for start, stop in pairwise(cut_by_size(running_total, self.file_bytes))
        )
        merged = context.map(merge_files, groups, ahead=self.ahead)
        return SpilledSpan(section.positions, [file for file in merged if file])
