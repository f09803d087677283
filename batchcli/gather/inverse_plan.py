"""A plan turned round: for each row of the source, its positions in the output."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from batchcli.core.arrays import Ints, Mask, sorted_by
from batchcli.core.plan import Plan
from batchcli.core.record import record

_STEP = 1 << 18


@record
class InversePlan:
    """Positions count through all of an epoch's plans."""

    first_row: int
    positions: NDArray[Any]  # one for each row, or -1
    repeated_rows: Ints  # ascending
    further_positions: Ints

    @classmethod
    def of(cls, plans: Sequence[Plan], rows: int) -> Self:
        """In steps, so that it takes little more than four bytes a row."""
        steps, total = [], 0
        for own in (it.batches.rows for it in plans):
            steps += [(total + at, own[at : at + _STEP]) for at in range(0, len(own), _STEP)]
            total += len(own)
        positions: NDArray[Any] = np.full(rows, -1, np.int32 if total < 2**31 else np.int64)
        for start, step in steps:
            positions[step] = np.arange(start, start + len(step))
        repeated, further = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
        if (
            sum(int(np.count_nonzero(positions[at : at + _STEP] >= 0)) for at in range(0, rows, _STEP))
            < total
        ):
            for start, step in steps:
                lost = np.flatnonzero(positions[step] != np.arange(start, start + len(step)))
                repeated.append(step[lost])
                further.append(start + lost)
        order = np.argsort(np.concatenate(repeated))
        return cls(0, positions, np.concatenate(repeated)[order], np.concatenate(further)[order])

    @property
    def span(self) -> range:
        return range(self.first_row, self.first_row + len(self.positions))

    def between(self, start: int, stop: int) -> "InversePlan":
        repeats = slice(*self.repeated_rows.searchsorted([start, stop]))
        own = self.positions[start - self.first_row : stop - self.first_row]
        return InversePlan(start, own, self.repeated_rows[repeats], self.further_positions[repeats])

    def wanted(self, start: int, stop: int) -> Mask:
        return self.positions[start - self.first_row : stop - self.first_row] >= 0

    def in_output_order(self) -> tuple[Ints, Ints]:
        """Each position, and which of the wanted rows it takes."""
        is_wanted = self.positions >= 0
        positions = np.append(self.positions[is_wanted], self.further_positions)
        order = sorted_by(positions)
        if not len(self.repeated_rows):
            return positions[order], order
        ranks = np.cumsum(is_wanted) - 1
        return positions[order], np.append(
            np.arange(ranks[-1] + 1), ranks[self.repeated_rows - self.first_row]
        )[order]
