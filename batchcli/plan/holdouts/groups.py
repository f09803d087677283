"""Assigns whole groups to splits, so that sizes and class mixes come as near their targets as the groups allow.

A random cut gets close. Moves and swaps of single groups then mend what is left. All sums are in integers,
so that every machine makes the same choices.
"""

import numpy as np

from batchcli.core.arrays import Ints, bounds_of, positions_within, sort_by_code
from batchcli.plan.holdouts.mending import mend
from batchcli.plan.holdouts.shares import class_counts, has_small_class
from batchcli.plan.keys import Categories
from batchcli.plan.rng import Purpose, Rng, units

_TRACKED_CLASSES = 48
_POOL = 4096
_LARGEST_IN_POOL = 64


def assign_groups(groups: Categories, classes: Categories | None, split_sizes: Ints, rng: Rng) -> Ints:
    """Each group's split."""
    rows, splits = len(groups.codes), len(split_sizes)
    # Classes are renumbered from the rarest. A group's stratum is the rarest class in it.
    class_sizes = classes.sizes if classes else np.array([rows])
    rarity = np.argsort(np.argsort(class_sizes, kind="stable"), kind="stable")
    class_of = rarity[classes.codes] if classes else np.zeros(rows, np.int64)
    stratum = np.full(groups.count, len(rarity))
    np.minimum.at(stratum, groups.codes, class_of)
    order = sort_by_code(stratum, rng.permutation(Purpose.HOLDOUT, groups.count))
    stratum_sizes = np.bincount(stratum, minlength=len(rarity))

    weights = np.bincount(groups.codes[class_of == stratum[groups.codes]], minlength=groups.count)[order]
    running, edges = bounds_of(weights), bounds_of(stratum_sizes)
    middles = running[:-1] + weights / 2 - np.repeat(running[edges[:-1]], stratum_sizes)
    # Each stratum's cut starts at a random point, or the largest split would get every small stratum.
    turns = units(rng.words(Purpose.HOLDOUT_CLASSES, len(rarity)))
    places = (
        middles / np.repeat(np.diff(running[edges]), stratum_sizes) + np.repeat(turns, stratum_sizes)
    ) % 1
    split_of = np.empty(groups.count, np.int64)
    split_of[order] = np.searchsorted(np.cumsum(split_sizes)[:-1], places * rows, side="right")

    # The pool takes from each stratum in turn, so that rare classes can be moved.
    pool = order[sort_by_code(positions_within(stratum_sizes))[:_POOL]]
    largest = np.argsort(-groups.sizes, kind="stable")[:_LARGEST_IN_POOL]
    pool = np.append(pool, largest[~np.isin(largest, pool)])
    place_in_pool = np.full(groups.count, len(pool))
    place_in_pool[pool] = np.arange(len(pool))
    tracked = np.maximum(class_of - max(len(rarity) - _TRACKED_CLASSES, 0), 0)
    contents = _counts(place_in_pool[groups.codes], len(pool) + 1, tracked)[:-1]
    found = _counts(split_of[groups.codes], splits, tracked)
    totals = found.sum(axis=0)
    targets = (2 * split_sizes[:, None] * totals + rows) // (2 * rows)
    if has_small_class(totals[:-1], split_sizes):
        targets[:, :-1] = class_counts(totals[:-1], split_sizes, rng).T
    excess = found - targets
    split_of[pool] = mend(split_of[pool], contents, excess, rows // totals)
    return split_of


def _counts(owners: Ints, owner_count: int, classes: Ints) -> Ints:
    """Each owner's rows of each class, and of all."""
    width = int(classes.max()) + 1
    counts = np.bincount(owners * width + classes, minlength=owner_count * width).reshape(owner_count, width)
    return np.column_stack([counts, counts.sum(axis=1)])


def by_row(split_of: Ints, groups: Categories, split_sizes: Ints) -> Ints:
    """From each group's split. One that should have rows first takes the smallest group that another can spare."""
    group_sizes = groups.sizes
    for split in np.flatnonzero((np.bincount(split_of, minlength=len(split_sizes)) == 0) & (split_sizes > 0)):
        spare = np.flatnonzero(np.bincount(split_of)[split_of] > 1)
        split_of[spare[group_sizes[spare].argmin()]] = split
    return split_of[groups.codes]
