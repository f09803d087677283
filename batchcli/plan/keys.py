"""The key columns, as the NumPy arrays that planning goes by."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from batchcli.core.arrays import Floats, Ints
from batchcli.core.plan import Sizes
from batchcli.core.record import record
from batchcli.core.timeline import Times


@record
class Categories:
    """Each row's class or group. They are numbered in order of first appearance, so no type's sort order matters."""

    codes: Ints
    count: int
    name_of: Callable[[int], object]  # takes a code, for messages

    @property
    def sizes(self) -> Ints:
        """The number of rows with each code."""
        return np.bincount(self.codes, minlength=self.count)

    def take(self, rows: Ints) -> "Categories":
        """Return the categories of these rows, renumbered so that every code occurs."""
        codes = self.codes[rows]
        is_present = np.bincount(codes, minlength=self.count) > 0
        old_codes = np.flatnonzero(is_present)
        new_codes = np.cumsum(is_present) - 1
        return Categories(new_codes[codes], len(old_codes), lambda code: self.name_of(int(old_codes[code])))


@record
class LabelSets:
    """The labels of rows that may have several.

    Each pair of a row and a label stands once, in the order of the rows.
    """

    rows: Ints
    labels: Categories  # with a code for each pair


@record
class Sources:
    """Which input of --mix each row comes from."""

    codes: Ints
    names: Sequence[str]


@record
class Keys:
    """Everything that planning knows about some rows. Each array has an item for each row."""

    rows: int
    classes: Categories | None = None
    label_sets: LabelSets | None = None  # for a holdout, if --stratify names a column of lists
    groups: Categories | None = None
    weights: Floats | None = None
    lengths: Ints | None = None
    row_ids: Ints | None = None  # the source row numbers for messages, where they are not 0, 1, 2...
    partitions: Ints | None = None
    sizes: Sizes | None = None
    times: Times | None = None  # they ascend
    series: Categories | None = None
    hashes: NDArray[np.uint64] | None = None
    sources: Sources | None = None
    epochs: Ints | None = (
        None  # the epoch of each sample, if they were drawn before they were formed; they ascend
    )

    def take(self, rows: Ints) -> "Keys":
        """Return the keys of one split's rows, without the times, series and hashes that only a holdout needs."""
        return Keys(
            len(rows),
            classes=None if self.classes is None else self.classes.take(rows),
            groups=None if self.groups is None else self.groups.take(rows),
            weights=None if self.weights is None else self.weights[rows],
            lengths=None if self.lengths is None else self.lengths[rows],
            row_ids=rows if self.row_ids is None else self.row_ids[rows],
            partitions=None if self.partitions is None else self.partitions[rows],
            sizes=None if self.sizes is None else replace(self.sizes, rows=self.sizes.rows[rows]),
            sources=None if self.sources is None else replace(self.sources, codes=self.sources.codes[rows]),
            epochs=None if self.epochs is None else self.epochs[rows],
        )

    def row_id(self, row: int) -> int:
        """Return a row's number in the source."""
        return row if self.row_ids is None else int(self.row_ids[row])
