"""Spill files. Each holds some rows, sorted by their positions in the output.

It is cut into frames, so that any stretch of the output can be read from it without the rest. The last frame
comes first in the file, so that the file can shrink as it is read, and the shards take the room that it frees.
"""

import os
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Self

import numpy as np
import pyarrow as pa
import xxhash

from batchcli.core import text
from batchcli.core.arrays import Ints, cut_by_size
from batchcli.core.encoded import EncodedRows
from batchcli.core.errors import OutputError
from batchcli.core.messages import flag
from batchcli.core.paths import display_path, is_url, join_path
from batchcli.core.record import record
from batchcli.runtime.storage import files
from batchcli.runtime.storage.scratch import spilling, unique_name
from batchcli.spill.store import MemoryStore

# What is known of a frame. The first two are positions in the output.
FIRST, LAST, OFFSET, SIZE, CHECKSUM = FIELDS = range(5)
_TAKEN_BYTES = 2 << 20


@record
class SpillFile:
    path: str
    frames: Ints  # a row for each of the `FIELDS`
    schema: pa.Schema  # of a frame
    are_views: list[bool]

    @classmethod
    def write(
        cls, folder: str, pieces: list[EncodedRows], positions: Ints, order: Ints, frame_bytes: int
    ) -> Self:
        """`order` says which of the rows in `pieces` each of the ascending `positions` takes. It empties the list."""
        are_views = [it.type == text.VIEW for it in pieces[0].arrays]
        store = MemoryStore.of(pieces)[0]
        cuts = cut_by_size(store.running_bytes(order, np.arange(len(order) + 1)), frame_bytes)
        frames = np.zeros((len(FIELDS), len(cuts) - 1), np.int64)

        def taken(start: int, stop: int) -> pa.RecordBatch:
            arrays = [text.from_numpy(positions[start:stop]), *store.take(order[start:stop])]
            return pa.RecordBatch.from_arrays(arrays, [""] * len(arrays))

        def encoded() -> Iterator[pa.Buffer]:
            # Small frames are taken together: each call costs the threads a handover of the GIL.
            offset, together = 0, max(1, _TAKEN_BYTES // frame_bytes)
            for first in reversed(range(0, len(cuts) - 1, together)):
                own = cuts[first : first + together + 1]
                batch = taken(own[0], own[-1])
                for nth, (start, stop) in reversed(list(enumerate(pairwise(own), first))):
                    frame = batch.slice(start - own[0], stop - start).serialize()
                    frames[:, nth] = (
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
            files.write_private(path, encoded())
        return cls(path, frames, taken(0, 0).schema, are_views)

    @property
    def size(self) -> int:
        return int(self.frames[SIZE].sum())

    def overlapping(self, positions: range) -> Self:
        start = self.frames[LAST].searchsorted(positions.start)
        return replace(self, frames=self.frames[:, start : self.frames[FIRST].searchsorted(positions.stop)])

    def read(self, positions: range) -> Iterator[pa.RecordBatch]:
        """Its rows at these positions, which all of its frames overlap."""
        start = int(self.frames[OFFSET, -1])
        with spilling(self.path):
            data = memoryview(files.read(self.path, start, self.size))
        for first, last, offset, size, checksum in self.frames.T.tolist():
            frame = data[offset - start : offset - start + size]
            if _checksum(frame) != checksum:
                raise OutputError(
                    f"{display_path(self.path)}: the spill file has changed since it was written; "
                    f"check that disk, or name another with {flag('--temp-dir')}"
                )
            batch = pa.ipc.read_record_batch(pa.py_buffer(frame), self.schema)
            if first < positions.start or last >= positions.stop:
                own = memoryview(batch.column(0).buffers()[1]).cast("q")[: len(batch)]
                batch = batch[bisect_left(own, positions.start) : bisect_left(own, positions.stop)]
            yield batch

    def drop_before(self, position: int) -> None:
        """No later read may go below it."""
        if not is_url(self.path) and (done := self.frames[LAST].searchsorted(position)):
            with spilling(self.path):
                os.truncate(self.path, int(self.frames[OFFSET, done - 1]))


def read_rows(spilled: Sequence[SpillFile], positions: range) -> Iterator[EncodedRows]:
    """The files' rows at these positions, in pieces that are not empty."""
    cuts = cut_by_size(np.cumsum([0, *(it.size for it in spilled)]), _TAKEN_BYTES)
    for start, stop in pairwise(cuts):
        # A copy, which lets go of the rows at the edges that other windows want.
        batch = pa.concat_batches([it for file in spilled[start:stop] for it in file.read(positions)])
        if len(batch):
            found, *arrays = batch.columns
            yield EncodedRows(found.to_numpy(), text.cast_to_views(arrays, spilled[0].are_views))


def _checksum(frame: pa.Buffer | memoryview) -> int:
    return xxhash.xxh3_64_intdigest(frame) >> 1
