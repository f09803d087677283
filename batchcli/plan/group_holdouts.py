"""Assigns whole groups, or rows with several labels, to splits, so that sizes and class mixes come near their targets.

A random cut gets close. Moves and swaps of single groups then reduce what is left. All sums are in integers, so that
every machine makes the same choices.
"""

from fractions import Fraction

import numpy as np

from batchcli.core.arrays import Ints, bounds_of, positions_within, sort_by_code
from batchcli.plan.keys import Categories, LabelSets
from batchcli.plan.rng import Purpose, Rng, to_uniform
from batchcli.plan.shares import apportion, class_counts, has_small_class

# Beyond this many classes, the rarest are counted together.
_TRACKED_CLASSES = 48
# Only a pool of groups may be swapped: so many from all strata, and the largest groups.
_POOL_SIZE = 4096
_LARGEST_IN_POOL = 64
# How many of a split's groups are considered for one swap.
_CANDIDATES = 192
_MOST_ROUNDS = 200
_MOST_IDLE_ROUNDS = 4
# A swap can mend only a few of many labels, and only some candidates have those, so labels get more rounds.
_PATIENCE_FOR_LABELS = 6
# Only the commonest labels are swapped for. The sorting alone shares out a rare one well.
_TRACKED_LABELS = 128
_SORTED_LABELS = 4
_UNMOVABLE = 1 << 48
# With many splits of few groups each, most turns change nothing, so turns are screened many at a time.
_MANY_SPLITS = 32
_FEW_GROUPS = 40
_MOST_SCREENED = 64


def assign_groups(groups: Categories, classes: Categories | None, split_sizes: Ints, rng: Rng) -> Ints:
    """Return each group's split, so that the splits come near their sizes and each class has its share of each."""
    rows = len(groups.codes)
    # The classes are renumbered from the rarest. A group's stratum is the rarest class in it.
    class_sizes = classes.sizes if classes else np.array([rows])
    rank_of_class = np.argsort(np.argsort(class_sizes, kind="stable"), kind="stable")
    class_of_row = rank_of_class[classes.codes] if classes else np.zeros(rows, np.int64)
    stratum_of_group = np.full(groups.count, len(rank_of_class))
    np.minimum.at(stratum_of_group, groups.codes, class_of_row)
    order = sort_by_code(stratum_of_group, rng.permutation(Purpose.HOLDOUT, groups.count))
    stratum_sizes = np.bincount(stratum_of_group, minlength=len(rank_of_class))

    # Each stratum is first cut into splits by the rows of its own class.
    is_of_stratum = class_of_row == stratum_of_group[groups.codes]
    rows_in_stratum = np.bincount(groups.codes[is_of_stratum], minlength=groups.count)
    split_of_group = np.empty(groups.count, np.int64)
    split_of_group[order] = _cut_strata(rows_in_stratum[order], stratum_sizes, split_sizes, rng)

    # Swaps among a pool of groups then bring the splits nearer their targets. All other groups share one last place.
    pool = _choose_pool(groups.sizes, order, stratum_sizes)
    place_in_pool = np.full(groups.count, len(pool))
    place_in_pool[pool] = np.arange(len(pool))
    tracked_class = np.maximum(class_of_row - max(len(rank_of_class) - _TRACKED_CLASSES, 0), 0)
    pool_counts = _tabulate(place_in_pool[groups.codes], len(pool) + 1, tracked_class)[:-1]
    split_counts = _tabulate(split_of_group[groups.codes], len(split_sizes), tracked_class)
    totals = split_counts.sum(axis=0)
    excess = split_counts - _compute_targets(totals, split_sizes, rng)
    split_of_group[pool] = _Swapper(split_of_group[pool], pool_counts, excess, rows // totals).improve()
    return split_of_group


def assign_label_sets(label_sets: LabelSets, group_of_row: Ints, split_sizes: Ints, rng: Rng) -> Ints:
    """Return each group's split, so that each label has its share of each split. A row may be a group of its own.

    The groups are sorted by their rarest labels and dealt out evenly, so that alike ones go to all splits in turn.
    """
    group_sizes = np.bincount(group_of_row)
    group_count = len(group_sizes)
    label_sizes = label_sets.labels.sizes
    label_count = len(label_sizes)
    # The labels are renumbered from the rarest. A pair is one row together with one of its labels.
    rank_of_label = np.argsort(np.argsort(label_sizes, kind="stable"), kind="stable")
    group_of_pair = group_of_row[label_sets.rows]
    label_of_pair = rank_of_label[label_sets.labels.codes]
    rarest_labels = _list_rarest_labels(group_of_pair, label_of_pair, group_count, label_count)
    shuffled = rng.permutation(Purpose.HOLDOUT, group_count)
    order = shuffled[np.lexsort(rarest_labels[shuffled].T[::-1])]
    split_of_group = np.empty(group_count, np.int64)
    split_of_group[order] = _deal_evenly(group_count, split_sizes, rng)

    # Swaps among a pool of groups then even out the commonest labels. All other groups share one last place.
    pool = _choose_pool(group_sizes, order, np.bincount(rarest_labels[:, 0]))
    place_in_pool = np.full(group_count, len(pool))
    place_in_pool[pool] = np.arange(len(pool))
    first_tracked = max(label_count - _TRACKED_LABELS, 0)
    is_tracked = label_of_pair >= first_tracked
    tracked_count = label_count - first_tracked

    def tabulate(owner_of_group: Ints, owner_count: int) -> Ints:
        """Count the rows of each tracked label for each split or place in the pool. A last column counts all rows."""
        cells = (
            owner_of_group[group_of_pair[is_tracked]] * tracked_count
            + label_of_pair[is_tracked]
            - first_tracked
        )
        counts = np.bincount(cells, minlength=owner_count * tracked_count).reshape(owner_count, tracked_count)
        return np.column_stack([counts, np.bincount(owner_of_group[group_of_row], minlength=owner_count)])

    counts = tabulate(split_of_group, len(split_sizes))
    totals = counts.sum(axis=0)
    rows = len(group_of_row)
    targets = (2 * split_sizes[:, None] * totals + rows) // (2 * rows)  # each split's share, rounded
    excess = counts - targets
    importance = rows // totals
    # Single rows fill each split exactly, and this weight keeps it so.
    importance[-1] = _UNMOVABLE if group_count == rows else max(tracked_count, 1)
    swapper = _Swapper(split_of_group[pool], tabulate(place_in_pool, len(pool) + 1)[:-1], excess, importance)
    split_of_group[pool] = swapper.improve(_PATIENCE_FOR_LABELS)
    return split_of_group


def _list_rarest_labels(group_of_pair: Ints, label_of_pair: Ints, group_count: int, label_count: int) -> Ints:
    """Return a row for each group with its lowest few labels in order, filled up with `label_count`."""
    pairs = np.unique(group_of_pair * (label_count + 1) + label_of_pair)
    groups, labels = np.divmod(pairs, label_count + 1)
    places = positions_within(np.bincount(groups, minlength=group_count))
    is_sorted_by = places < _SORTED_LABELS
    rarest = np.full((group_count, _SORTED_LABELS), label_count)
    rarest[groups[is_sorted_by], places[is_sorted_by]] = labels[is_sorted_by]
    return rarest


def _deal_evenly(count: int, split_sizes: Ints, rng: Rng) -> Ints:
    """Return a split for each of `count` turns, so that every stretch of turns has about the splits' shares."""
    turns = np.array(apportion(count, [Fraction(int(size)) for size in split_sizes]), np.int64)
    offsets = to_uniform(rng.words(Purpose.HOLDOUT_CLASSES, len(turns)))
    times = (positions_within(turns) + np.repeat(offsets, turns)) / np.repeat(turns, turns)
    return np.repeat(np.arange(len(turns)), turns)[np.argsort(times, kind="stable")]


def _cut_strata(weights: Ints, stratum_sizes: Ints, split_sizes: Ints, rng: Rng) -> Ints:
    """Return a split for each group, by where its middle lies in its stratum. The groups are sorted by stratum."""
    running = bounds_of(weights)
    stratum_bounds = running[bounds_of(stratum_sizes)]
    middles = running[:-1] + weights / 2 - np.repeat(stratum_bounds[:-1], stratum_sizes)
    # Each stratum's cut starts at a random point, or the largest split would get every small stratum.
    offsets = to_uniform(rng.words(Purpose.HOLDOUT_CLASSES, len(stratum_sizes)))
    places = (
        middles / np.repeat(np.diff(stratum_bounds), stratum_sizes) + np.repeat(offsets, stratum_sizes)
    ) % 1
    splits: Ints = np.searchsorted(np.cumsum(split_sizes)[:-1], places * int(split_sizes.sum()), side="right")
    return splits


def _choose_pool(group_sizes: Ints, order: Ints, stratum_sizes: Ints) -> Ints:
    """Return the groups that may be swapped. They come from each stratum in turn, so rare classes are among them."""
    pool = order[sort_by_code(positions_within(stratum_sizes))[:_POOL_SIZE]]
    largest = np.argsort(-group_sizes, kind="stable")[:_LARGEST_IN_POOL]
    return np.append(pool, largest[~np.isin(largest, pool)])


def _tabulate(owner_of_row: Ints, owner_count: int, class_of_row: Ints) -> Ints:
    """Return a matrix of how many rows each owner has of each class. A last column has its rows of all classes."""
    width = int(class_of_row.max()) + 1
    counts = np.bincount(owner_of_row * width + class_of_row, minlength=owner_count * width)
    counts = counts.reshape(owner_count, width)
    return np.column_stack([counts, counts.sum(axis=1)])


def _compute_targets(totals: Ints, split_sizes: Ints, rng: Rng) -> Ints:
    """Return how many rows each split should have, of each class and of all, given the `totals` of those."""
    rows = int(totals[-1])
    targets: Ints = (2 * split_sizes[:, None] * totals + rows) // (2 * rows)
    if has_small_class(totals[:-1], split_sizes):
        targets[:, :-1] = class_counts(totals[:-1], split_sizes, rng).T
    return targets


class _Swapper:
    """Swaps single groups between splits, to lower the weighted sum of the splits' squared excesses.

    In each round, each split in turn (the giver) makes its best swap with one other split (the taker).
    """

    def __init__(self, split_of_group: Ints, contents: Ints, excess: Ints, importance: Ints) -> None:
        """`contents` has each group's rows of each class, and `excess` each split's rows above its target.

        `importance` weights the classes, so that a row of a rare class counts for more.
        """
        self._split_of_group = split_of_group
        self._excess = excess
        self._importance = importance
        self._split_count = len(excess)
        # Group -1 is an empty one, and a swap with it is a move.
        self._contents = np.vstack([contents, np.zeros_like(contents[:1])])
        self._members = self._list_members()

    def improve(self, patience: int = 1) -> Ints:
        """Swap until several rounds in a row change nothing, and return each group's split.

        `patience` multiplies the limits on the rounds.
        """
        idle_rounds = 0
        for round in range(patience * _MOST_ROUNDS):
            idle_rounds = 0 if self._play_round(round) else idle_rounds + 1
            if idle_rounds >= patience * _MOST_IDLE_ROUNDS or self._split_count == 1:
                break
        return self._split_of_group

    def _play_round(self, round: int) -> bool:
        """Give each split its turn, and return whether anything changed."""
        has_changed = False
        next_giver = 0
        screened = 1
        while next_giver < self._split_count:
            givers = np.arange(next_giver, min(next_giver + screened, self._split_count))
            takers = self._choose_takers(givers, round)
            may_gain = (self._excess[givers] != self._excess[takers]).any(axis=1)
            if self._members is not None:
                changes = self._score_swaps(self._members[givers], self._members[takers], givers, takers)
                may_gain &= changes.min((1, 2)) < 0
                screened = max(screened // 2, 4) if may_gain.any() else min(2 * screened, _MOST_SCREENED)
            if not may_gain.any():
                next_giver += len(givers)
                continue
            # A swap changes the excesses, so the turns after the first useful one are screened again.
            turn = int(may_gain.argmax())
            has_changed |= self._make_best_swap(int(givers[turn]), int(takers[turn]), round)
            next_giver += turn + 1
        return has_changed

    def _choose_takers(self, givers: Ints, round: int) -> Ints:
        """Return each giver's partner: in odd rounds each other split in turn, and in even ones the most unlike."""
        if round % 2:
            return (givers + 1 + round // 2 % (self._split_count - 1)) % self._split_count
        weighted = self._excess * self._importance
        # This is the squared distance between two splits' excesses, less a term that depends only on the giver.
        distances = (weighted * self._excess).sum(axis=1) - 2 * self._excess[givers] @ weighted.T
        takers: Ints = distances.argmax(axis=1)
        return takers

    def _score_swaps(self, given_groups: Ints, taken_groups: Ints, givers: Ints, takers: Ints) -> Ints:
        """For each giver and its taker, return a matrix of what swapping each two groups would add to the sum."""
        given_counts = self._contents[given_groups]
        taken_counts = self._contents[taken_groups]
        gap = (self._excess[takers] - self._excess[givers])[:, None]
        of_giving = given_counts * (given_counts + gap) @ self._importance
        of_taking = taken_counts * (taken_counts - gap) @ self._importance
        changes: Ints = of_giving[:, :, None] + of_taking[:, None]
        changes -= 2 * (given_counts * self._importance) @ taken_counts.transpose(0, 2, 1)
        return changes

    def _make_best_swap(self, giver: int, taker: int, round: int) -> bool:
        """Make the swap between two splits that lowers the sum most. Return False if none lowers it."""
        giver_groups = self._list_candidates(giver, round)
        taker_groups = self._list_candidates(taker, round)
        changes = self._score_swaps(
            giver_groups[None], taker_groups[None], np.array([giver]), np.array([taker])
        )[0]
        best = np.unravel_index(changes.argmin(), changes.shape)
        if changes[best] >= 0:
            return False
        given_group = giver_groups[best[0]]
        taken_group = taker_groups[best[1]]
        moved_rows = self._contents[given_group] - self._contents[taken_group]
        self._excess[giver] -= moved_rows
        self._excess[taker] += moved_rows
        if given_group >= 0:
            self._split_of_group[given_group] = taker
        if taken_group >= 0:
            self._split_of_group[taken_group] = giver
        self._update_members(giver)
        self._update_members(taker)
        return True

    def _list_candidates(self, split: int, round: int) -> Ints:
        """Return some of a split's groups, others in each round, and the empty group."""
        groups = np.flatnonzero(self._split_of_group == split)
        return np.append(np.roll(groups, -round * _CANDIDATES)[:_CANDIDATES], -1)

    def _list_members(self) -> Ints | None:
        """Return a row of groups for each split, filled up with -1, or None where screening would not pay."""
        sizes = np.bincount(self._split_of_group, minlength=self._split_count)
        if self._split_count < _MANY_SPLITS or sizes.max() > _FEW_GROUPS:
            return None
        members = np.full((self._split_count, sizes.max() + 1), -1)
        groups = sort_by_code(self._split_of_group)
        members[self._split_of_group[groups], positions_within(sizes)] = groups
        return members

    def _update_members(self, split: int) -> None:
        if self._members is None:
            return
        groups = np.flatnonzero(self._split_of_group == split)
        if len(groups) < self._members.shape[1]:
            self._members[split] = -1
            self._members[split, : len(groups)] = groups
        else:
            self._members = self._list_members()
