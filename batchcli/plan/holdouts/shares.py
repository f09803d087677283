"""Whole numbers of rows for shares."""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from batchcli.core.arrays import Ints


def apportioned(count: int, shares: Sequence[Fraction]) -> list[int]:
    """The largest remainders get the odd rows, and between equals, the earlier."""
    total = sum(shares)
    exact = [count * share / total for share in shares]
    sizes = list(map(math.floor, exact))
    for at in sorted(range(len(sizes)), key=lambda at: sizes[at] - exact[at])[: count - sum(sizes)]:
        sizes[at] += 1
    return sizes


def class_counts(class_sizes: Ints, split_sizes: Ints, tie_order: Ints) -> Ints:
    """How many rows of each class (a row) go to each split (a column): within one of its share, with exact totals.

    Giving each split's odd rows to the classes that have the most left to place always works out (Gale-Ryser).
    """
    counts, remainders = np.divmod(class_sizes[:, None] * split_sizes, int(split_sizes.sum()))
    unplaced = class_sizes - counts.sum(axis=1)
    # The largest split goes first, so that it gets the classes that have a single row.
    for split in np.argsort(-split_sizes, kind="stable"):
        ranking = np.lexsort((tie_order, -remainders[:, split], counts[:, split] > 0, -unplaced))
        chosen = ranking[: split_sizes[split] - counts[:, split].sum()]
        counts[chosen, split] += 1
        unplaced[chosen] -= 1
    table: Ints = counts
    return table
