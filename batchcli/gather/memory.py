"""Rows kept in memory, and gathered with `take`."""

import threading
from collections.abc import Iterator
from functools import partial

import numpy as np
import pyarrow as pa

from batchcli import text
from batchcli.gather.store import Block
from batchcli.plan.plan import Plan

# Small enough to stay in the processor's cache while it is packed.
BLOCK_BYTES = 2 << 20
# A block pays a fixed cost for each column and each buffer, so it grows with both.
_BLOCK_BYTES_PER_COLUMN = 16 << 10
_MOST_BLOCKS = 1000


class _Fixed:
    """Rows of one width, each copied to its place in one array as it arrives."""

    def __init__(self, rows: int, width: int) -> None:
        self._rows = np.empty((rows, width), np.uint8)

    def put(self, start: int, array: pa.Array) -> None:
        self._rows[start : start + len(array)] = text.as_matrix(array)

    def seal(self) -> int:
        return self._rows.nbytes

    def take(self, rows: text.Ints) -> pa.Array:
        return text.from_matrix(self._rows.take(rows, axis=0))


class _Text:
    """Rendered text, which stays where it is."""

    def __init__(self, rows: int) -> None:
        self._collector = text.ViewCollector(rows)
        self.put = self._collector.put

    def seal(self) -> int:
        self._whole = self._collector.whole()
        return int(self._whole.get_total_buffer_size())

    def take(self, rows: text.Ints) -> pa.Array:
        return text.take_views(self._whole, rows).cast(text.TEXT)


class _Varying:
    """Any other column. Its pieces are joined once, because a chunked array is slow to take from."""

    def __init__(self) -> None:
        self._pieces: dict[int, pa.Array] = {}

    def put(self, start: int, array: pa.Array) -> None:
        self._pieces[start] = array

    def seal(self) -> int:
        self._whole = text.combined([self._pieces.pop(start) for start in sorted(self._pieces)])
        return int(self._whole.get_total_buffer_size())

    def take(self, rows: text.Ints) -> pa.Array:
        return self._whole.take(pa.array(rows))


class MemoryStore:
    def __init__(self, rows: int, wanted: text.Mask | None = None) -> None:
        """With `wanted`, only those rows are put, and kept."""
        self._rows = rows if wanted is None else int(wanted.sum())
        self._places = None if wanted is None else np.cumsum(wanted) - 1
        self._columns: list[_Fixed | _Text | _Varying] = []
        self._rows_per_block = 1.0
        self._first_put = threading.Lock()

    def put(self, start: int, carried: list[pa.Array]) -> None:
        with self._first_put:
            self._columns = self._columns or [self._column_for(it.type) for it in carried]
        for column, array in zip(self._columns, carried, strict=True):
            column.put(start if self._places is None else int(self._places[start]), array)

    def _column_for(self, type: pa.DataType) -> _Fixed | _Text | _Varying:
        if pa.types.is_fixed_size_binary(type):
            return _Fixed(self._rows, type.byte_width)
        return _Text(self._rows) if type == text.VIEW else _Varying()

    def seal(self) -> None:
        size = sum(column.seal() for column in self._columns)
        wanted = max(BLOCK_BYTES, _BLOCK_BYTES_PER_COLUMN * len(self._columns), size // _MOST_BLOCKS)
        # A row's number takes room too, even where its cells take none.
        self._rows_per_block = wanted / (size / max(self._rows, 1) + 8)

    def blocks(self, plan: Plan, together: int) -> Iterator[Block]:
        if not len(plan.batches):
            return
        rows_together = together * len(plan.batches.rows) / len(plan.batches)
        for piece in plan.cut(together * max(1, int(self._rows_per_block / rows_together))):
            yield Block(piece, partial(self._take, piece.batches.rows))

    def _take(self, rows: text.Ints) -> list[pa.Array]:
        places = rows if self._places is None else self._places[rows]
        return [column.take(places) for column in self._columns]
