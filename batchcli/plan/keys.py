"""The key columns, as the arrays that planning needs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from batchcli.core.arrays import Ints
from batchcli.core.plan import Sizes
from batchcli.core.record import record

if TYPE_CHECKING:
    from batchcli.plan.columns.times import Times


@record
class Categories:
    """Classes or groups, numbered in order of first appearance, so that no type's sort order matters."""

    codes: Ints
    count: int
    name_of: Callable[[int], object]

    @property
    def sizes(self) -> Ints:
        return np.bincount(self.codes, minlength=self.count)

    def take(self, rows: Ints) -> "Categories":
        codes = self.codes[rows]
        is_present = np.bincount(codes, minlength=self.count) > 0
        present = np.flatnonzero(is_present)
        return Categories(
            (np.cumsum(is_present) - 1)[codes], len(present), lambda it: self.name_of(int(present[it]))
        )


@record
class Sources:
    """The inputs of --mix."""

    codes: Ints
    names: Sequence[str]


@record
class Keys:
    rows: int
    classes: Categories | None = None
    groups: Categories | None = None
    weights: NDArray[np.float64] | None = None
    lengths: Ints | None = None
    row_ids: Ints | None = None  # the source row numbers for messages, where they are not 0, 1, 2...
    partitions: Ints | None = None
    sizes: Sizes | None = None
    times: "Times | None" = None  # they ascend
    hashes: NDArray[np.uint64] | None = None
    sources: Sources | None = None

    def take(self, rows: Ints) -> "Keys":
        """For a split, so without what only a holdout needs."""
        return Keys(
            len(rows),
            self.classes and self.classes.take(rows),
            self.groups and self.groups.take(rows),
            None if self.weights is None else self.weights[rows],
            None if self.lengths is None else self.lengths[rows],
            rows if self.row_ids is None else self.row_ids[rows],
            None if self.partitions is None else self.partitions[rows],
            self.sizes and replace(self.sizes, rows=self.sizes.rows[rows]),
            sources=self.sources and replace(self.sources, codes=self.sources.codes[rows]),
        )

    def row_id(self, row: int) -> int:
        return row if self.row_ids is None else int(self.row_ids[row])
