"""Rows cut into batches: what every sampler returns."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from batchcli.text import Ints


@dataclass(frozen=True)
class Batches:
    """Batch i is `rows[bounds[i]:bounds[i + 1]]`. A row may appear twice, or not at all."""

    rows: Ints
    bounds: Ints

    @classmethod
    def of_size(cls, rows: Ints, size: int, drop_last: bool = False) -> Self:
        kept = len(rows) - len(rows) % size if drop_last else len(rows)
        return cls(rows[:kept], np.append(np.arange(0, kept, size, dtype=np.int64), kept))

    def __len__(self) -> int:
        return len(self.bounds) - 1

    @property
    def sizes(self) -> Ints:
        return np.diff(self.bounds)

    def between(self, start: int, stop: int) -> "Batches":
        bounds = self.bounds[start : stop + 1]
        return Batches(self.rows[bounds[0] : bounds[-1]], bounds - bounds[0])
