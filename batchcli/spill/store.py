"""Rows kept in memory, and gathered with `take`."""

import threading
from typing import Self

import numpy as np
import pyarrow as pa

from batchcli.core import text
from batchcli.core.arrays import Ints, bounds_of
from batchcli.core.arrow_types import total_row_bytes
from batchcli.core.encoded import EncodedRows
from batchcli.kernel.library import is_available
from batchcli.kernel.take import take_fixed, take_text

_EVEN = 2


class _Fixed:
    """Rows of one width, each copied to its place in one array as it arrives."""

    def __init__(self, rows: int, width: int) -> None:
        self._rows = np.empty((rows, width), np.uint8)

    def put(self, start: int, array: pa.Array) -> None:
        self._rows[start : start + len(array)] = text.as_matrix(array)

    def seal(self) -> Ints | int:
        return self._rows.shape[1]

    def take(self, rows: Ints) -> pa.Array:
        taken = (
            take_fixed(self._rows, rows, text.allocate) if is_available() else self._rows.take(rows, axis=0)
        )
        return text.from_matrix(taken)


class _Text:
    """Encoded text, which stays where it is."""

    def __init__(self, rows: int) -> None:
        self._collector = text.ViewCollector(rows)
        self.put = self._collector.put

    def seal(self) -> Ints | int:
        self._whole = self._collector.whole()
        self._addresses = np.array([it.address if it else 0 for it in self._whole.buffers()[2:]], np.int64)
        return text.view_lengths(self._whole)

    def take(self, rows: Ints) -> pa.Array:
        if not is_available():
            return text.take_views(self._whole, rows).cast(text.TEXT)
        taken = take_text(text.views_of(self._whole), self._addresses, rows, text.allocate)
        return text.from_offsets(taken.data, taken.offsets)


class _Varying:
    """Any other column. Its pieces are joined once, because a chunked array is slow to take from."""

    def __init__(self) -> None:
        self._pieces: dict[int, pa.Array] = {}

    def put(self, start: int, array: pa.Array) -> None:
        self._pieces[start] = array

    def seal(self) -> Ints | int:
        self._whole = text.combine([self._pieces.pop(start) for start in sorted(self._pieces)])
        return total_row_bytes([self._whole])

    def take(self, rows: Ints) -> pa.Array:
        return self._whole.take(pa.array(rows))


class MemoryStore:
    """So many rows, put in any order and by any thread, then sealed, then taken."""

    def __init__(self, rows: int) -> None:
        self.rows = rows
        self.row_bytes: Ints | int = 0  # once it is sealed. One number, where no row is far above the mean
        self.size = 0
        self._columns: list[_Fixed | _Text | _Varying] = []
        self._first_put = threading.Lock()

    @classmethod
    def of(cls, pieces: list[EncodedRows]) -> tuple[Self, Ints]:
        """Also their rows. It empties the list as it goes, so that no row is held twice."""
        rows = np.concatenate([it.rows for it in pieces])
        store, stop = cls(len(rows)), len(rows)
        while pieces:
            piece = pieces.pop()
            store.put(stop := stop - len(piece.rows), piece.arrays)
        store.seal()
        return store, rows

    @property
    def width(self) -> int:
        return len(self._columns)

    def put(self, start: int, encoded: list[pa.Array]) -> None:
        with self._first_put:
            self._columns = self._columns or [self._column_for(it.type) for it in encoded]
        for column, array in zip(self._columns, encoded, strict=True):
            column.put(start, array)

    def _column_for(self, type: pa.DataType) -> _Fixed | _Text | _Varying:
        if pa.types.is_fixed_size_binary(type):
            return _Fixed(self.rows, type.byte_width)
        return _Text(self.rows) if type == text.VIEW else _Varying()

    def seal(self) -> None:
        for column in self._columns:
            self.row_bytes += column.seal()
        # Each value has an offset once it is taken, and each row a number.
        self.row_bytes += 8 * (self.width + 1)
        if isinstance(self.row_bytes, int):
            self.size = self.row_bytes * self.rows
            return
        self.size = int(self.row_bytes.sum())
        if self.row_bytes.max() * self.rows <= _EVEN * self.size:
            self.row_bytes = self.size // self.rows + 1

    def running_bytes(self, places: Ints, bounds: Ints) -> Ints:
        """The bytes of `places[:bound]` for each bound."""
        if isinstance(self.row_bytes, int):
            return bounds * self.row_bytes
        return bounds_of(np.add.reduceat(self.row_bytes[places], bounds[:-1]))

    def take(self, places: Ints) -> list[pa.Array]:
        return [column.take(places) for column in self._columns]
