"""Rows cut into batches: what every sampler returns."""

from typing import Self

import numpy as np

from batchcli.record import record
from batchcli.text import Ints


def bounds_of(sizes: Ints) -> Ints:
    bounds = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=bounds[1:])
    return bounds


def positions_within(sizes: Ints) -> Ints:
    """0, 1, 2, ... anew for each of the sizes."""
    bounds = bounds_of(sizes)
    positions: Ints = np.arange(bounds[-1]) - np.repeat(bounds[:-1], sizes)
    return positions


@record
class Batches:
    """Batch i is `rows[bounds[i]:bounds[i + 1]]`. A row may appear twice, or not at all."""

    rows: Ints
    bounds: Ints

    @classmethod
    def of_size(cls, rows: Ints, size: int) -> Self:
        return cls(rows, np.append(np.arange(0, len(rows), size, dtype=np.int64), len(rows)))

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __add__(self, later: "Batches") -> "Batches":
        return Batches(
            np.append(self.rows, later.rows), np.append(self.bounds, later.bounds[1:] + len(self.rows))
        )

    @property
    def sizes(self) -> Ints:
        return np.diff(self.bounds)

    def between(self, start: int, stop: int) -> "Batches":
        bounds = self.bounds[min(start, len(self)) : stop + 1]
        return Batches(self.rows[bounds[0] : bounds[-1]], bounds - bounds[0])

    def take(self, batches: Ints) -> "Batches":
        sizes = self.sizes[batches]
        return Batches(
            self.rows[np.repeat(self.bounds[batches], sizes) + positions_within(sizes)], bounds_of(sizes)
        )

    def without_short_last(self, size: int) -> "Batches":
        return self.between(0, len(self) - 1) if len(self) and self.sizes[-1] < size else self
