"""Writes a Parquet or Arrow file in segments of bounded size: its row groups, or its record batches."""

import io
from collections.abc import Callable
from itertools import pairwise
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from batchcli.core import text
from batchcli.core.arrays import Ints, bounds_of, cut_by_size
from batchcli.core.arrow_types import ARRAY_BYTES, total_row_bytes
from batchcli.core.budget import release_freed_memory
from batchcli.core.encoded import Rows
from batchcli.formats.shard import FileWriter
from batchcli.runtime.storage.files import Payload


class TableWriter(Protocol):
    def write_table(self, table: pa.Table) -> None: ...

    def close(self) -> None: ...


class _Collected(io.RawIOBase):
    def __init__(self) -> None:
        self.pieces: list[bytes] = []

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self.pieces.append(bytes(data))
        return len(data)

    def drained(self) -> Payload:
        pieces, self.pieces = self.pieces, []
        return pieces


class SegmentWriter(FileWriter):
    def __init__(
        self,
        as_table: Callable[[list[pa.Array]], pa.Table],
        open_file: Callable[[pa.NativeFile, pa.Table, int], TableWriter],
        segment_bytes: int,
    ) -> None:
        self._as_table, self._open_file, self._segment_bytes = as_table, open_file, segment_bytes
        self._waiting: list[list[pa.Array]] = []
        self._waiting_bytes = 0
        self._file: TableWriter | None = None
        self._sink = _Collected()

    def add(self, part: Rows) -> Payload:
        sizes: Ints = np.broadcast_to(total_row_bytes(part.arrays), len(part.row_ids))
        if self._waiting_bytes + (size := int(sizes.sum())) <= self._segment_bytes:
            self._waiting.append(part.arrays)
            self._waiting_bytes += size
            if (
                self._waiting[1:]
                and len(self._waiting) * len(part.arrays) * ARRAY_BYTES > self._segment_bytes
            ):
                # In a wide table, the arrays themselves would outweigh their values.
                self._waiting = [[text.combine(it) for it in zip(*self._waiting, strict=True)]]
            return []
        # The rows that wait count as one.
        running = bounds_of(np.append(self._waiting_bytes, sizes))
        for start, stop in pairwise(cut_by_size(running, self._segment_bytes)):
            if start and self._waiting:
                self._write_waiting()
            if stop > 1:
                self._waiting.append([it[max(start - 1, 0) : stop - 1] for it in part.arrays])
            self._waiting_bytes = int(running[stop] - running[start])
        return self._sink.drained()

    def flush(self) -> Payload:
        if self._waiting:
            self._write_waiting()
        return self._sink.drained()

    def close(self) -> Payload:
        if self._file:
            pieces = self.flush()
            self._file.close()
            return [*pieces, *self._sink.drained()]
        # A file of one segment needs no Python between Arrow and its bytes.
        rows, size = self._segment()
        sink, table = pa.BufferOutputStream(), self._as_table(rows)
        del rows
        file = self._open_file(sink, table, size)
        file.write_table(table)
        file.close()
        return [memoryview(sink.getvalue())]

    def _segment(self) -> tuple[list[pa.Array], int]:
        """Takes the rows that wait, and their size."""
        rows, size = [text.combine(it) for it in zip(*self._waiting, strict=True)], self._waiting_bytes
        self._waiting, self._waiting_bytes = [], 0
        return rows, size

    def _write_waiting(self) -> None:
        # Each step copies the segment, and the allocators would keep every copy.
        rows, size = self._segment()
        release_freed_memory()
        table = self._as_table(rows)
        del rows
        release_freed_memory()
        self._file = self._file or self._open_file(pa.PythonFile(self._sink, "w"), table, size)
        self._file.write_table(table)
        del table
        release_freed_memory()
