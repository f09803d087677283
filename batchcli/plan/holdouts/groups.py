"""Assigns whole groups to splits, so that sizes and class mixes come as near their targets as the groups allow.

A random cut gets close. Moves and swaps of single groups then mend what is left. All sums are in integers,
so that every machine makes the same choices.
"""

import numpy as np

from batchcli.core.arrays import Ints, bounds_of, positions_within, sorted_by
from batchcli.plan.keys import Categories
from batchcli.plan.rng import Purpose, Rng, units

_TRACKED_CLASSES = 48
_POOL = 4096
_LARGEST_IN_POOL = 64
_CANDIDATES = 192
_MOST_ROUNDS = 200
_IDLE_ROUNDS = 4


def assign_groups(groups: Categories, classes: Categories | None, split_sizes: Ints, rng: Rng) -> Ints:
    """Each group's split."""
    rows, splits = len(groups.codes), len(split_sizes)
    # Classes are renumbered from the rarest. A group's stratum is the rarest class in it.
    class_sizes = classes.sizes if classes else np.array([rows])
    rarity = np.argsort(np.argsort(class_sizes, kind="stable"), kind="stable")
    class_of = rarity[classes.codes] if classes else np.zeros(rows, np.int64)
    stratum = np.full(groups.count, len(rarity))
    np.minimum.at(stratum, groups.codes, class_of)
    order = sorted_by(stratum, rng.permutation(Purpose.HOLDOUT, groups.count))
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
    pool = order[sorted_by(positions_within(stratum_sizes))[:_POOL]]
    largest = np.argsort(-groups.sizes, kind="stable")[:_LARGEST_IN_POOL]
    pool = np.append(pool, largest[~np.isin(largest, pool)])
    place_in_pool = np.full(groups.count, len(pool))
    place_in_pool[pool] = np.arange(len(pool))
    tracked = np.maximum(class_of - max(len(rarity) - _TRACKED_CLASSES, 0), 0)
    contents = _counts(place_in_pool[groups.codes], len(pool) + 1, tracked)[:-1]
    found = _counts(split_of[groups.codes], splits, tracked)
    totals = found.sum(axis=0)
    excess = found - (2 * split_sizes[:, None] * totals + rows) // (2 * rows)
    split_of[pool] = _mend(split_of[pool], contents, excess, rows // totals)
    return split_of


def _counts(owners: Ints, owner_count: int, classes: Ints) -> Ints:
    """Each owner's rows of each class, and of all."""
    width = int(classes.max()) + 1
    counts = np.bincount(owners * width + classes, minlength=owner_count * width).reshape(owner_count, width)
    return np.column_stack([counts, counts.sum(axis=1)])


def _mend(split_of: Ints, contents: Ints, excess: Ints, importance: Ints) -> Ints:
    """Lowers the sum of squared excesses, in which a row of a rare class counts for more."""
    splits, idle = len(excess), 0
    nothing = np.zeros((1, contents.shape[1]), np.int64)
    for round in range(_MOST_ROUNDS):
        idle += 1
        for giver in range(splits):
            distances = ((excess - excess[giver]) ** 2 * importance).sum(axis=1)
            taker = (
                int(distances.argmax())
                if round % 2 == 0
                else (giver + 1 + round // 2 % (splits - 1)) % splits
            )
            if not distances[taker]:
                continue
            sides = [
                np.roll(np.flatnonzero(split_of == it), -round * _CANDIDATES)[:_CANDIDATES]
                for it in (giver, taker)
            ]
            # The last candidate on each side is no group at all, which makes the swap a move.
            given, taken = (np.vstack([contents[it], nothing]) for it in sides)
            gap = excess[taker] - excess[giver]
            change = (given * (given + gap) @ importance)[:, None] + taken * (taken - gap) @ importance
            change -= 2 * (given * importance) @ taken.T
            best = np.unravel_index(change.argmin(), change.shape)
            if change[best] < 0:
                idle, moved = 0, given[best[0]] - taken[best[1]]
                excess[giver] -= moved
                excess[taker] += moved
                split_of[sides[0][best[0] : best[0] + 1]], split_of[sides[1][best[1] : best[1] + 1]] = (
                    taker,
                    giver,
                )
        if idle >= _IDLE_ROUNDS or splits == 1:
            break
    return split_of


def by_row(split_of: Ints, groups: Categories, split_sizes: Ints) -> Ints:
    """From each group's split. One that should have rows first takes the smallest group that another can spare."""
    group_sizes = groups.sizes
    for split in np.flatnonzero((np.bincount(split_of, minlength=len(split_sizes)) == 0) & (split_sizes > 0)):
        spare = np.flatnonzero(np.bincount(split_of)[split_of] > 1)
        split_of[spare[group_sizes[spare].argmin()]] = split
    return split_of[groups.codes]
