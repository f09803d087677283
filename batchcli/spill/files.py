"""Spill files. Each holds some rows, sorted by their positions in the output.

It is cut into frames, so that any stretch of the output can be read from it without the rest. The last frame
comes first in the file, so that the file can shrink as it is read, and the shards take the room that it frees.
"""

import os
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Self

import numpy as np
import pyarrow as pa
import xxhash

from batchcli.core import text
from batchcli.core.arrays import Ints, cuts_by
from batchcli.core.encoded import EncodedRows
from batchcli.core.errors import OutputError
from batchcli.core.messages import flag
from batchcli.core.record import record
from batchcli.core.urls import is_url, joined, shown
from batchcli.runtime.storage import files
from batchcli.runtime.storage.scratch import spilling, unique_name
from batchcli.spill.store import MemoryStore

# What is known of a frame. The first two are positions in the output.
FIRST, LAST, OFFSET, SIZE, CHECKSUM = FIELDS = range(5)
_ALONE = pa.ipc.IpcWriteOptions(use_threads=False, allow_64bit=True)


@record
class SpillFile:
    path: str
    frames: Ints  # a row for each of the `FIELDS`
    are_views: list[bool]

    @classmethod
    def write(
        cls, folder: str, pieces: list[EncodedRows], positions: Ints, order: Ints, frame_bytes: int
    ) -> Self:
        """`order` says which of the rows in `pieces` each of the ascending `positions` takes. It empties the list."""
        are_views = [it.type == text.VIEW for it in pieces[0].arrays]
        store = MemoryStore.of(pieces)[0]
        cuts = cuts_by(store.running_bytes(order, np.arange(len(order) + 1)), frame_bytes)
        frames = np.zeros((len(FIELDS), len(cuts) - 1), np.int64)

        def encoded() -> Iterator[pa.Buffer]:
            offset = 0
            for nth, (start, stop) in reversed(list(enumerate(pairwise(cuts)))):
                frame = _encoded([text.from_numpy(positions[start:stop]), *store.take(order[start:stop])])
                frames[:, nth] = positions[start], positions[stop - 1], offset, len(frame), _checksum(frame)
                offset += len(frame)
                yield frame

        # A cluster may run a task twice, so each attempt has a name of its own.
        path = joined(folder, unique_name())
        with spilling(path):
            files.write_private(path, encoded())
        return cls(path, frames, are_views)

    @property
    def size(self) -> int:
        return int(self.frames[SIZE].sum())

    def overlapping(self, positions: range) -> Self:
        start = self.frames[LAST].searchsorted(positions.start)
        return replace(self, frames=self.frames[:, start : self.frames[FIRST].searchsorted(positions.stop)])

    def read(self, positions: range) -> EncodedRows:
        """Its rows at these positions, which all of its frames overlap."""
        start = int(self.frames[OFFSET, -1])
        with spilling(self.path):
            data = memoryview(files.read(self.path, start, self.size))
        batches = []
        for first, last, offset, size, checksum in self.frames.T.tolist():
            frame = data[offset - start : offset - start + size]
            if _checksum(frame) != checksum:
                raise OutputError(
                    f"{shown(self.path)}: the spill file has changed since it was written; "
                    f"check that disk, or name another with {flag('--temp-dir')}"
                )
            batch = pa.ipc.open_stream(pa.py_buffer(frame)).read_next_batch()
            if first < positions.start or last >= positions.stop:
                batch = batch[
                    slice(*batch.column(0).to_numpy().searchsorted([positions.start, positions.stop]))
                ]
            batches.append(batch)
        # A copy, which lets go of the rows at the edges that other windows want.
        found, *arrays = pa.concat_batches(batches).columns
        return EncodedRows(found.to_numpy(), text.viewed(arrays, self.are_views))

    def drop_before(self, position: int) -> None:
        """No later read may go below it."""
        if not is_url(self.path) and (done := self.frames[LAST].searchsorted(position)):
            with spilling(self.path):
                os.truncate(self.path, int(self.frames[OFFSET, done - 1]))


def _checksum(frame: pa.Buffer | memoryview) -> int:
    return xxhash.xxh3_64_intdigest(frame) >> 1


def _encoded(arrays: list[pa.Array]) -> pa.Buffer:
    batch = pa.RecordBatch.from_arrays(arrays, [""] * len(arrays))
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema, options=_ALONE) as writer:
        writer.write_batch(batch)
    return sink.getvalue()
