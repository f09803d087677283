"""Moves and swaps of single groups between splits, which lower the sum of their squared excesses.

In each round, each split in turn makes its best swap with one other. A row of a rare class counts for more.
"""

import numpy as np

from batchcli.core.arrays import Ints, positions_within, sort_by_code

_CANDIDATES = 192
_MOST_ROUNDS = 200
_IDLE_ROUNDS = 4
# With so many splits, each has few groups, and most turns change nothing.
_MANY_SPLITS, _FEW_GROUPS = 32, 40
_MOST_SCREENED = 64


def mend(split_of: Ints, contents: Ints, excess: Ints, importance: Ints) -> Ints:
    """`contents` has each group's rows of each class, and `excess` each split's above its target."""
    mending, idle = _Mending(split_of, contents, excess, importance), 0
    for round in range(_MOST_ROUNDS):
        idle = 0 if mending.round(round) else idle + 1
        if idle >= _IDLE_ROUNDS or len(excess) == 1:
            break
    return split_of


class _Mending:
    def __init__(self, split_of: Ints, contents: Ints, excess: Ints, importance: Ints) -> None:
        self._split_of, self._excess, self._importance, self._splits = (
            split_of,
            excess,
            importance,
            len(excess),
        )
        # The last is no group at all, which makes a swap a move.
        self._contents = np.vstack([contents, np.zeros_like(contents[:1])])
        self._members = self._all_members()

    def round(self, round: int) -> bool:
        """Whether it changed anything. Turns are tried many at a time, up to the first that does."""
        giver, count, has_changed = 0, 1, False
        while giver < self._splits:
            givers = np.arange(giver, min(giver + count, self._splits))
            takers = self._takers(givers, round)
            gains = (self._excess[givers] != self._excess[takers]).any(axis=1)
            if self._members is not None:
                gains &= (
                    self._changes(self._members[givers], self._members[takers], givers, takers).min((1, 2))
                    < 0
                )
                count = max(count // 2, 4) if gains.any() else min(2 * count, _MOST_SCREENED)
            at = int(gains.argmax()) if gains.any() else len(givers) - 1
            has_changed |= bool(gains[at]) and self._swap(int(givers[at]), int(takers[at]), round)
            giver += at + 1
        return has_changed

    def _takers(self, givers: Ints, round: int) -> Ints:
        """In even rounds the furthest split, and in odd ones each other in turn."""
        if round % 2:
            return (givers + 1 + round // 2 % (self._splits - 1)) % self._splits
        weighted = self._excess * self._importance
        takers: Ints = ((weighted * self._excess).sum(axis=1) - 2 * self._excess[givers] @ weighted.T).argmax(
            axis=1
        )
        return takers

    def _changes(self, given_groups: Ints, taken_groups: Ints, givers: Ints, takers: Ints) -> Ints:
        """For each pair of splits, what each swap would add to the sum."""
        given, taken, importance = (
            self._contents[given_groups],
            self._contents[taken_groups],
            self._importance,
        )
        gap = (self._excess[takers] - self._excess[givers])[:, None]
        changes: Ints = (given * (given + gap) @ importance)[:, :, None] + (
            taken * (taken - gap) @ importance
        )[:, None]
        changes -= 2 * (given * importance) @ taken.transpose(0, 2, 1)
        return changes

    def _swap(self, giver: int, taker: int, round: int) -> bool:
        groups = (np.flatnonzero(self._split_of == it) for it in (giver, taker))
        sides = [np.append(np.roll(it, -round * _CANDIDATES)[:_CANDIDATES], -1) for it in groups]
        changes = self._changes(sides[0][None], sides[1][None], np.array([giver]), np.array([taker]))[0]
        best = np.unravel_index(changes.argmin(), changes.shape)
        if changes[best] >= 0:
            return False
        given, taken = sides[0][best[0]], sides[1][best[1]]
        self._excess[giver] -= self._contents[given] - self._contents[taken]
        self._excess[taker] += self._contents[given] - self._contents[taken]
        for group, split in ((given, taker), (taken, giver)):
            if group >= 0:
                self._split_of[group] = split
        for split in (giver, taker):
            self._list_members(split)
        return True

    def _all_members(self) -> Ints | None:
        """A row of groups for each split, filled up with -1. None where that would not pay."""
        sizes = np.bincount(self._split_of, minlength=self._splits)
        if self._splits < _MANY_SPLITS or sizes.max() > _FEW_GROUPS:
            return None
        members, groups = np.full((self._splits, sizes.max() + 1), -1), sort_by_code(self._split_of)
        members[self._split_of[groups], positions_within(sizes)] = groups
        return members

    def _list_members(self, split: int) -> None:
        if self._members is None:
            return
        own = np.flatnonzero(self._split_of == split)
        if len(own) < self._members.shape[1]:
            self._members[split] = -1
            self._members[split, : len(own)] = own
        else:
            self._members = self._all_members()
