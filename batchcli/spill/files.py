"""Spill files, and the spans of the output that are read back from them.

A spill file holds some rows, sorted by their positions in the output. It is cut into frames, so that any span of the
output can be read from it without the rest. The last frame comes first in the file, so that the file can shrink as it
is read, and the output takes the disk space that it frees.
"""

import os
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import Self

import numpy as np
import pyarrow as pa
import xxhash

from batchcli.core import text
from batchcli.core.arrays import Ints, bounds_of, cut_by_size
from batchcli.core.encoded import EncodedRows
from batchcli.core.errors import OutputError
from batchcli.core.messages import flag
from batchcli.core.paths import display_path, is_url, join_path
from batchcli.core.record import record
from batchcli.runtime.storage import files
from batchcli.runtime.storage.scratch import spilling, unique_name
from batchcli.spill.store import MemoryStore

# What is known of each frame. FIRST and LAST are the positions in the output of its first and last rows.
FIRST, LAST, OFFSET, SIZE, CHECKSUM = FIELDS = range(5)
_TAKEN_BYTES = 2 << 20


@record
class SpillFile:
    """One spill file, and the index of its frames."""

    path: str
    frames: Ints  # a row for each of the `FIELDS`, and a column for each frame
    schema: pa.Schema  # of a frame
    are_views: list[bool]  # for each array, whether it was `text.VIEW` before it was written

    @classmethod
    def write(
        cls, folder: str, pieces: list[EncodedRows], positions: Ints, order: Ints, frame_bytes: int
    ) -> Self:
        """Write a new file, in which the row at `positions[i]` of the output is row `order[i]` of the pieces.

        The positions must ascend. The list of pieces is emptied.
        """
        are_views = [array.type == text.VIEW for array in pieces[0].arrays]
        store, _ = MemoryStore.of(pieces)
        frame_bounds = cut_by_size(store.running_bytes(order, np.arange(len(order) + 1)), frame_bytes)
        frame_count = len(frame_bounds) - 1
        frames = np.zeros((len(FIELDS), frame_count), np.int64)

        def take_rows(start: int, stop: int) -> pa.RecordBatch:
            arrays = [text.from_numpy(positions[start:stop]), *store.take(order[start:stop])]
            return pa.RecordBatch.from_arrays(arrays, [""] * len(arrays))

        def serialize_last_to_first() -> Iterator[pa.Buffer]:
            """Yield each frame's bytes, and fill in its entry in `frames`.

            The first frame goes last, so that the file can be truncated as its frames are read.
            """
            # Small frames are taken together, because each call costs the threads a handover of the GIL.
            frames_at_once = max(1, _TAKEN_BYTES // frame_bytes)
            offset = 0
            for first_frame in reversed(range(0, frame_count, frames_at_once)):
                frame_numbers = range(first_frame, min(first_frame + frames_at_once, frame_count))
                batch = take_rows(frame_bounds[first_frame], frame_bounds[frame_numbers.stop])
                for number in reversed(frame_numbers):
                    start, stop = frame_bounds[number : number + 2]
                    frame = batch.slice(start - frame_bounds[first_frame], stop - start).serialize()
                    frames[:, number] = (
                        positions[start],
                        positions[stop - 1],
                        offset,
                        len(frame),
                        _checksum(frame),
                    )
                    offset += len(frame)
                    yield frame

        # A cluster may run a task twice, so each attempt has a name of its own.
        path = join_path(folder, unique_name())
        with spilling(path):
            files.write_private(path, serialize_last_to_first())
        return cls(path, frames, take_rows(0, 0).schema, are_views)

    @property
    def size(self) -> int:
        return int(self.frames[SIZE].sum())

    def overlapping(self, positions: range) -> Self:
        """Return the file as if it had only the frames that overlap these positions."""
        start = self.frames[LAST].searchsorted(positions.start)
        return replace(self, frames=self.frames[:, start : self.frames[FIRST].searchsorted(positions.stop)])

    def read(self, positions: range) -> Iterator[pa.RecordBatch]:
        """Yield the rows at these positions, which every frame must overlap. Each batch starts with the positions."""
        start = int(self.frames[OFFSET, -1])
        with spilling(self.path):
            data = memoryview(files.read(self.path, start, self.size))
        for first, last, offset, size, checksum in self.frames.T.tolist():
            frame = data[offset - start : offset - start + size]
            if _checksum(frame) != checksum:
                raise OutputError(
                    f"{display_path(self.path)}: the spill file has changed since it was written",
                    f"check that disk, or name another with {flag('--temp-dir')}",
                )
            batch = pa.ipc.read_record_batch(pa.py_buffer(frame), self.schema)
            if first < positions.start or last >= positions.stop:
                frame_positions = memoryview(batch.column(0).buffers()[1]).cast("q")[: len(batch)]
                batch = batch[
                    bisect_left(frame_positions, positions.start) : bisect_left(
                        frame_positions, positions.stop
                    )
                ]
            yield batch

    def drop_before(self, position: int) -> None:
        """Truncate the file to free the frames that end before this position, which must never be read again."""
        finished = self.frames[LAST].searchsorted(position)
        if finished and not is_url(self.path):
            with spilling(self.path):
                os.truncate(self.path, int(self.frames[OFFSET, finished - 1]))


def read_rows(spilled: Sequence[SpillFile], positions: range) -> Iterator[EncodedRows]:
    """Yield the files' rows at these positions, in pieces that are not empty. Their `rows` are those positions."""
    bounds = cut_by_size(np.cumsum([0, *(file.size for file in spilled)]), _TAKEN_BYTES)
    for start, stop in pairwise(bounds):
        # This makes a copy, which lets go of the frames' rows that lie outside the positions.
        batch = pa.concat_batches([frame for file in spilled[start:stop] for frame in file.read(positions)])
        if len(batch):
            found_positions, *arrays = batch.columns
            yield EncodedRows(found_positions.to_numpy(), text.cast_to_views(arrays, spilled[0].are_views))


def _checksum(frame: pa.Buffer | memoryview) -> int:
    return xxhash.xxh3_64_intdigest(frame) >> 1


# In memory, a row also has its views, its place and its size.
_ROW_BYTES = 48

# Returns where a span may end, given its start and the furthest position that fits. It must be beyond the start.
ChooseStop = Callable[[int, int], int]


@record
class SpilledSpan:
    """Consecutive positions of the output, and the frames of the spill files that hold their rows."""

    positions: range
    files: Sequence[SpillFile]

    @cached_property
    def _size_index(self) -> tuple[Ints, Ints]:
        """Some ascending positions, and the estimated bytes before each. A frame's bytes count at its middle."""
        start = self.positions.start
        middles = np.concatenate([(file.frames[FIRST] + file.frames[LAST]) // 2 for file in self.files])
        frame_sizes = np.concatenate([file.frames[SIZE] for file in self.files])
        order = np.argsort(middles)
        marks = np.append(start, middles[order].clip(start, self.positions.stop - 1) + 1)
        return marks, bounds_of(frame_sizes[order]) + _ROW_BYTES * (marks - start)

    @property
    def size(self) -> int:
        """The memory that loading the span takes, in bytes."""
        return sum(file.size for file in self.files) + _ROW_BYTES * len(self.positions)

    @property
    def frame_count(self) -> int:
        return sum(file.frames.shape[1] for file in self.files)

    def bytes_before(self, positions: Ints) -> Ints:
        """Estimate, for each position, the size of the span's rows before it."""
        marks, sizes = self._size_index
        return sizes[marks.searchsorted(positions, "right") - 1]

    def part(self, positions: range) -> "SpilledSpan":
        """Return the span of just these positions."""
        overlapping = (file.overlapping(positions) for file in self.files)
        return SpilledSpan(positions, [file for file in overlapping if file.frames.size])

    def cut(self, size: int, choose_stop: ChooseStop) -> Iterator["SpilledSpan"]:
        """Yield consecutive parts of about `size` bytes each, so that they are short where the rows are long."""
        marks, sizes = self._size_index
        start = self.positions.start
        end = self.positions.stop
        while start < end:
            size_before = sizes[marks.searchsorted(start, "right") - 1]
            too_far = sizes.searchsorted(size_before + size, "right")
            furthest = max(int(marks[too_far]) - 1, start + 1) if too_far < len(marks) else end
            stop = end if furthest == end else choose_stop(start, furthest)
            yield self.part(range(start, stop))
            start = stop

    def load(self) -> tuple[MemoryStore, Ints]:
        """Read the span's rows. Return a store of them, and the place in that store of each position's row."""
        store = MemoryStore(len(self.positions))
        places = np.full(len(self.positions), -1)
        count = 0
        for piece in read_rows(self.files, self.positions):
            store.put(count, piece.arrays)
            places[piece.rows - self.positions.start] = np.arange(count, count + len(piece.rows))
            count += len(piece.rows)
        if count != store.rows or places.min() < 0:
            raise AssertionError(f"{count} spilled rows were read back for {store.rows} positions")
        store.seal()
        return store, places

    def drop_before(self, position: int) -> None:
        """Free the disk space of the rows before this position."""
        for file in self.files:
            file.drop_before(position)
