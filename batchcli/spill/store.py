"""Keeps encoded rows in memory, so that they can be taken in any order."""

import threading
from typing import Self

import numpy as np
import pyarrow as pa

from batchcli.core import text
from batchcli.core.arrays import Ints, Mask, bounds_of, sort_by_code
from batchcli.core.arrow_types import total_row_bytes
from batchcli.core.encoded import EncodedRows
from batchcli.core.record import record
from batchcli.kernel.library import is_available
from batchcli.kernel.take import take_fixed, take_text

# Rows count as having one size unless the largest is more than so many times their mean.
_MOST_TIMES_THE_MEAN = 2


class _FixedWidthColumn:
    """Stores values of one width, each copied to its place in one array as it arrives."""

    def __init__(self, rows: int, width: int) -> None:
        self._rows = np.empty((rows, width), np.uint8)

    def put(self, start: int, array: pa.Array) -> None:
        self._rows[start : start + len(array)] = text.as_matrix(array)

    def seal(self) -> Ints | int:
        """Finish the column, and return the bytes of each row, or one number if all take the same."""
        return self._rows.shape[1]

    def take(self, rows: Ints) -> pa.Array:
        # A view keeps all the rows alive, so it stands in only for a copy of most of them.
        if (
            2 * len(rows) > len(self._rows)
            and rows[-1] - rows[0] == len(rows) - 1
            and (np.diff(rows) == 1).all()
        ):
            return text.from_matrix(self._rows[rows[0] : rows[-1] + 1])
        taken = (
            take_fixed(self._rows, rows, text.allocate) if is_available() else self._rows.take(rows, axis=0)
        )
        return text.from_matrix(taken)


class _TextColumn:
    """Stores encoded text as views, so that its bytes stay where they are."""

    def __init__(self, rows: int) -> None:
        self._collector = text.ViewCollector(rows)
        self.put = self._collector.put

    def seal(self) -> Ints | int:
        self._whole = self._collector.whole()
        self._addresses = np.array(
            [buffer.address if buffer else 0 for buffer in self._whole.buffers()[2:]], np.int64
        )
        return text.view_lengths(self._whole)

    def take(self, rows: Ints) -> pa.Array:
        if not is_available():
            return text.take_views(self._whole, rows).cast(text.TEXT)
        taken = take_text(text.views_of(self._whole), self._addresses, rows, text.allocate)
        return text.from_offsets(taken.data, taken.offsets)


class _ArrowColumn:
    """Stores values of any other type. Its pieces are joined once, because a chunked array is slow to take from."""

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
    """A fixed number of encoded rows. They are put in, in any order and by any thread, then sealed, and then taken."""

    def __init__(self, rows: int) -> None:
        self.rows = rows
        self.row_bytes: Ints | int = 0  # of each row, or their mean if none is far above it. Set by `seal`
        self.size = 0
        self._columns: list[_FixedWidthColumn | _TextColumn | _ArrowColumn] = []
        self._first_put = threading.Lock()

    @classmethod
    def of(cls, pieces: list[EncodedRows]) -> tuple[Self, Ints]:
        """Return a sealed store of these pieces, and each row's position in the source.

        The list is emptied on the way, so that no row is held twice.
        """
        rows = np.concatenate([piece.rows for piece in pieces])
        store = cls(len(rows))
        start = len(rows)
        while pieces:
            piece = pieces.pop()
            start -= len(piece.rows)
            store.put(start, piece.arrays)
        store.seal()
        return store, rows

    @property
    def width(self) -> int:
        """The number of arrays that each row is encoded in."""
        return len(self._columns)

    def put(self, start: int, encoded: list[pa.Array]) -> None:
        """Store some rows at consecutive places from `start` on."""
        with self._first_put:
            if not self._columns:
                self._columns = [self._column_for(array.type) for array in encoded]
        for column, array in zip(self._columns, encoded, strict=True):
            column.put(start, array)

    def _column_for(self, type: pa.DataType) -> _FixedWidthColumn | _TextColumn | _ArrowColumn:
        if pa.types.is_fixed_size_binary(type):
            return _FixedWidthColumn(self.rows, type.byte_width)
        return _TextColumn(self.rows) if type == text.VIEW else _ArrowColumn()

    def seal(self) -> None:
        """Finish the store once every row has been put in, and work out its sizes."""
        for column in self._columns:
            self.row_bytes += column.seal()
        # Each value has an offset once it is taken, and each row a number.
        self.row_bytes += 8 * (self.width + 1)
        if isinstance(self.row_bytes, int):
            self.size = self.row_bytes * self.rows
            return
        self.size = int(self.row_bytes.sum())
        if self.row_bytes.max() * self.rows <= _MOST_TIMES_THE_MEAN * self.size:
            self.row_bytes = self.size // self.rows + 1

    def running_bytes(self, places: Ints, bounds: Ints) -> Ints:
        """Return, for each bound, the total size of the rows at `places[:bound]`."""
        if isinstance(self.row_bytes, int):
            return bounds * self.row_bytes
        return bounds_of(np.add.reduceat(self.row_bytes[places], bounds[:-1]))

    def take(self, places: Ints) -> list[pa.Array]:
        """Return the rows at these places, in this order."""
        return [column.take(places) for column in self._columns]


@record
class _WaitingPiece:
    ids: Ints  # ascending
    arrays: list[pa.Array]
    is_waiting: Mask

    @classmethod
    def of(cls, ids: Ints, arrays: list[pa.Array]) -> Self:
        return cls(ids, arrays, np.ones(len(ids), np.bool_))

    def merge(self, later: "_WaitingPiece") -> "_WaitingPiece":
        """Return one piece with the rows of both that are still waiting."""
        is_waiting = np.append(self.is_waiting, later.is_waiting)
        ids = np.append(self.ids, later.ids)[is_waiting]
        arrays = []
        for first, second in zip(self.arrays, later.arrays, strict=True):
            waiting_values = [
                first.filter(pa.array(self.is_waiting)),
                second.filter(pa.array(later.is_waiting)),
            ]
            arrays.append(pa.concat_arrays(waiting_values))
        return _WaitingPiece.of(ids, arrays)


class WaitingRows:
    """The rows of a stream that have arrived and not yet left, found by their ids.

    Pieces merge as they come to be alike in size, and then drop the rows that have left. So there are few pieces, and
    each row is copied only a few times, however small the arrivals are.
    """

    def __init__(self) -> None:
        self._pieces: list[_WaitingPiece] = []

    @property
    def size(self) -> int:
        """The bytes that are held, including those of rows that have left but not yet been dropped."""
        return sum(piece.ids.nbytes + sum(array.nbytes for array in piece.arrays) for piece in self._pieces)

    def add(self, ids: Ints, arrays: list[pa.Array]) -> None:
        """Add rows whose ids ascend, and are above all earlier ones."""
        arrays = [array.cast(text.TEXT) if array.type == text.VIEW else array for array in arrays]
        pieces = [piece for piece in self._pieces if piece.is_waiting.any()]
        pieces.append(_WaitingPiece.of(ids, arrays))
        self._pieces = pieces
        while len(pieces) > 1 and 2 * len(pieces[-1].ids) >= len(pieces[-2].ids):
            later = pieces.pop()
            pieces[-1] = pieces[-1].merge(later)

    def remove(self, ids: Ints) -> list[pa.Array]:
        """Return the rows with these ids, in this order, and stop keeping them."""
        piece_of_row = np.searchsorted([piece.ids[0] for piece in self._pieces], ids, "right") - 1
        arrays_by_piece = []
        for number, piece in enumerate(self._pieces):
            places = piece.ids.searchsorted(ids[piece_of_row == number])
            piece.is_waiting[places] = False
            arrays_by_piece.append([array.take(pa.array(places)) for array in piece.arrays])
        if len(arrays_by_piece) == 1:
            return arrays_by_piece[0]
        # The rows were taken piece by piece. This order puts them back in the order of `ids`.
        order = np.empty(len(ids), np.int64)
        order[sort_by_code(piece_of_row)] = np.arange(len(ids))
        return [
            pa.concat_arrays(column).take(pa.array(order)) for column in zip(*arrays_by_piece, strict=True)
        ]
