"""Spill files. Each holds a stretch of the source, sorted into the order of the output.

It is cut into frames, so that any stretch of the output can be read from it without the rest. The last frame
comes first in the file, so that the file can shrink as it is read, and the shards take the room that it frees.
"""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from batchcli.core import text
from batchcli.core.arrays import Ints, cuts_by
from batchcli.core.context import Context
from batchcli.core.encoded import EncodedRows
from batchcli.core.errors import OutputError
from batchcli.core.messages import flag
from batchcli.core.record import record
from batchcli.core.urls import is_url, joined, shown
from batchcli.gather.inverse_plan import InversePlan
from batchcli.gather.store import MemoryStore
from batchcli.runtime.storage import files
from batchcli.runtime.storage.scratch import spilling, unique_name

# `first` and `last` are positions in the output.
FRAME = np.dtype([("first", "i8"), ("last", "i8"), ("offset", "i8"), ("size", "i8"), ("checksum", "u8")])
# What sorting takes for each position.
_INDEX_BYTES = 56
_ALONE = pa.ipc.IpcWriteOptions(use_threads=False, allow_64bit=True)


@record
class SpillFile:
    path: str
    frames: NDArray[Any]
    are_views: list[bool]

    def overlapping(self, positions: range) -> "SpillFile":
        start = self.frames["last"].searchsorted(positions.start)
        return replace(self, frames=self.frames[start : self.frames["first"].searchsorted(positions.stop)])

    def read(self, positions: range) -> tuple[Ints, list[pa.Array]]:
        """Its rows at these positions, which all of its frames overlap."""
        start = int(self.frames["offset"][-1])
        with spilling(self.path):
            data = memoryview(files.read(self.path, start, int(self.frames["size"].sum())))
        batches = []
        for first, last, offset, size, checksum in self.frames.tolist():
            frame = data[offset - start : offset - start + size]
            if xxhash.xxh3_64_intdigest(frame) != checksum:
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
        return found.to_numpy(), text.viewed(arrays, self.are_views)

    def drop_before(self, position: int) -> None:
        """No later read may go below it."""
        if not is_url(self.path) and len(done := self.frames[: self.frames["last"].searchsorted(position)]):
            with spilling(self.path):
                os.truncate(self.path, int(done["offset"][-1]))


@record
class Scatter:
    folder: str
    file_bytes: int
    # A file's frames take this share of it, for each row of the source that it spans.
    frame_bytes_per_row: float
    least_frame_bytes: int
    ahead: int

    def spills(
        self, encoded_rows: Iterable[EncodedRows], inverse: InversePlan, context: Context
    ) -> list[SpillFile]:
        """`encoded_rows` are just those that `inverse` wants."""
        return list(
            context.map(
                lambda it: self._write(it, inverse), self._filled(encoded_rows, inverse), ahead=self.ahead
            )
        )

    def _filled(
        self, encoded_rows: Iterable[EncodedRows], inverse: InversePlan
    ) -> Iterator[list[EncodedRows]]:
        pieces, size = list[EncodedRows](), 0
        for piece in encoded_rows:
            repeats = len(inverse.between(int(piece.rows[0]), int(piece.rows[-1]) + 1).repeated_rows)
            own = piece.size + _INDEX_BYTES * (len(piece.rows) + repeats)
            if pieces and size + own > self.file_bytes:
                yield pieces
                pieces, size = [], 0
            pieces.append(piece)
            size += own
        if pieces:
            yield pieces

    def _write(self, pieces: list[EncodedRows], inverse: InversePlan) -> SpillFile:
        are_views = [it.type == text.VIEW for it in pieces[0].arrays]
        own = inverse.between(int(pieces[0].rows[0]), int(pieces[-1].rows[-1]) + 1)
        store = MemoryStore.of(pieces)[0]
        positions, order = own.in_output_order()
        frame_bytes = max(
            self.least_frame_bytes, min(int(self.frame_bytes_per_row * len(own.span)), self.file_bytes // 8)
        )
        cuts = cuts_by(store.running_bytes(order, np.arange(len(order) + 1)), frame_bytes)
        frames = np.zeros(len(cuts) - 1, FRAME)

        def encoded() -> Iterator[pa.Buffer]:
            offset = 0
            for nth, (start, stop) in reversed(list(enumerate(pairwise(cuts)))):
                frame = _encoded([pa.array(positions[start:stop]), *store.take(order[start:stop])])
                checksum = xxhash.xxh3_64_intdigest(frame)
                frames[nth] = positions[start], positions[stop - 1], offset, len(frame), checksum
                offset += len(frame)
                yield frame

        # A cluster may run a task twice, so each attempt has a name of its own.
        path = joined(self.folder, unique_name())
        with spilling(path):
            files.write_private(path, encoded())
        return SpillFile(path, frames, are_views)


def _encoded(arrays: list[pa.Array]) -> pa.Buffer:
    batch = pa.RecordBatch.from_arrays(arrays, [""] * len(arrays))
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema, options=_ALONE) as writer:
        writer.write_batch(batch)
    return sink.getvalue()
