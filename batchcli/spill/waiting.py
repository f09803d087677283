"""The encoded rows that have arrived and not yet left."""

import numpy as np
import pyarrow as pa

from batchcli.core import text
from batchcli.core.arrays import Ints, Mask, sort_by_code
from batchcli.core.record import record


@record
class _Piece:
    rows: Ints  # ascending
    encoded: list[pa.Array]
    is_waiting: Mask

    def waiting(self) -> tuple[Ints, list[pa.Array]]:
        return self.rows[self.is_waiting], [it.filter(pa.array(self.is_waiting)) for it in self.encoded]


class WaitingRows:
    """Pieces merge as they come to be alike in size, and drop the rows that have left.

    So there are few pieces, and each row is copied only a few times, however small the arrivals are.
    """

    def __init__(self) -> None:
        self._pieces: list[_Piece] = []

    @property
    def size(self) -> int:
        return sum(it.nbytes for piece in self._pieces for it in piece.encoded) + sum(
            it.rows.nbytes for it in self._pieces
        )

    def add(self, rows: Ints, encoded: list[pa.Array]) -> None:
        encoded = [it.cast(text.TEXT) if it.type == text.VIEW else it for it in encoded]
        pieces = self._pieces = [it for it in self._pieces if it.is_waiting.any()]
        pieces.append(_Piece(rows, encoded, np.ones(len(rows), np.bool_)))
        while len(pieces) > 1 and 2 * len(pieces[-1].rows) >= len(pieces[-2].rows):
            (later_rows, later), (rows, earlier) = pieces.pop().waiting(), pieces.pop().waiting()
            rows = np.append(rows, later_rows)
            encoded = [pa.concat_arrays(pair) for pair in zip(earlier, later, strict=True)]
            pieces.append(_Piece(rows, encoded, np.ones(len(rows), np.bool_)))

    def remove(self, rows: Ints) -> list[pa.Array]:
        """Those rows, in that order."""
        owners = np.searchsorted([it.rows[0] for it in self._pieces], rows, "right") - 1
        taken = []
        for nth, piece in enumerate(self._pieces):
            places = piece.rows.searchsorted(rows[owners == nth])
            piece.is_waiting[places] = False
            taken.append([it.take(pa.array(places)) for it in piece.encoded])
        order = np.empty(len(rows), np.int64)
        order[sort_by_code(owners)] = np.arange(len(rows))
        if len(taken) == 1:
            return taken[0]
        return [pa.concat_arrays(column).take(pa.array(order)) for column in zip(*taken, strict=True)]
