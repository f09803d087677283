"""A plan turned round: for each row of the source, its positions in the output."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from batchcli.core.arrays import Ints, Mask, index_type, sort_by_code
from batchcli.core.record import record

_STEP = 1 << 16


@record
class InversePlan:
    """Positions count through several orders of rows, such as all of an epoch's plans."""

    first_row: int
    positions: NDArray[Any]  # one for each row, or -1
    repeated_rows: NDArray[Any]  # ascending
    further_positions: NDArray[Any]

    @classmethod
    def of(cls, orders: Sequence[Ints], rows: int) -> Self:
        """In steps, so that it takes little more than four bytes a row."""
        steps, total = [], 0
        for order in orders:
            steps += [(total + at, order[at : at + _STEP]) for at in range(0, len(order), _STEP)]
            total += len(order)
        dtype = index_type(max(rows, total))
        positions = np.full(rows, -1, dtype)
        for start, step in steps:
            positions[step] = np.arange(start, start + len(step))
        seen = sum(int(np.count_nonzero(positions[at : at + _STEP] >= 0)) for at in range(0, rows, _STEP))
        repeated, further, done = np.empty(total - seen, dtype), np.empty(total - seen, dtype), 0
        for start, step in steps if seen < total else ():
            lost = np.flatnonzero(positions[step] != np.arange(start, start + len(step)))
            own = slice(done, done := done + len(lost))
            repeated[own], further[own] = step[lost], start + lost
        further = further[np.argsort(repeated)]
        repeated.sort()
        return cls(0, positions, repeated, further)

    @property
    def span(self) -> range:
        return range(self.first_row, self.first_row + len(self.positions))

    def between(self, start: int, stop: int) -> "InversePlan":
        repeats = slice(*self.repeated_rows.searchsorted(np.array([start, stop], self.repeated_rows.dtype)))
        own = self.positions[start - self.first_row : stop - self.first_row]
        return InversePlan(start, own, self.repeated_rows[repeats], self.further_positions[repeats])

    def wanted(self, start: int, stop: int) -> Mask:
        return self.positions[start - self.first_row : stop - self.first_row] >= 0

    def in_output_order(self) -> tuple[Ints, Ints]:
        """Each position, and which of the wanted rows it takes."""
        is_wanted = self.positions >= 0
        positions = np.concatenate([self.positions[is_wanted], self.further_positions], dtype=np.int64)
        order = sort_by_code(positions)
        if not len(self.repeated_rows):
            return positions[order], order
        ranks = np.cumsum(is_wanted) - 1
        return positions[order], np.append(
            np.arange(ranks[-1] + 1), ranks[self.repeated_rows - self.first_row]
        )[order]
