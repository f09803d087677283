"""Every row once, in batches that are as full as can be."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from batchcli.core.arrays import Ints, bounds_of, sort_by_code
from batchcli.core.messages import counted, flag
from batchcli.core.plan import Batches
from batchcli.plan.notes import Notice
from batchcli.plan.rng import Purpose, Rng, in_order
from batchcli.plan.samplers.base import Sampling

# How many pairs of lengths are tried for the end of a pack, where no one row fills it.
_MOST_PAIRS = 64


class PackedSampling(Sampling):
    def batches(self, orders: Iterator[Ints], shuffle: Rng | None) -> tuple[Batches, int]:
        rows, caps = self.only_fitting(next(orders)), self.caps
        assert caps.lengths is not None and caps.tokens
        edges = [0, len(rows)] if len(rows) else []
        if caps.partitions is not None:
            rows = sort_by_code(caps.partitions, rows)
            edges = np.flatnonzero(np.diff(caps.partitions[rows], prepend=-1, append=-1)).tolist()
        openers = np.empty(len(rows), np.int64)
        for start, stop in pairwise(edges):
            openers[start:stop] = start + _pack(caps.lengths[rows[start:stop]], caps.tokens, caps.rows)
        sizes = np.bincount(openers)
        batches = Batches(rows[sort_by_code(openers)], bounds_of(sizes[sizes > 0]))
        # A mix is shuffled already, and in this order each stretch keeps near its shares.
        if shuffle and not self.options.mix:
            order = in_order(shuffle, len(batches), Purpose.BATCHES)
            if caps.partitions is not None:
                order = sort_by_code(caps.partitions[batches.rows[batches.bounds[:-1]]], order)
            batches = batches.take(order)
        if len(batches):
            fill = np.minimum(caps.tokens_in(batches), caps.tokens).sum() / (caps.tokens * len(batches))
            self.say(
                Notice.PACKS,
                f"packing {counted(len(rows), 'row')} makes {counted(len(batches), 'pack')}, "
                f"which fill {fill:.2%} of {flag('--max-tokens', caps.tokens)}",
            )
        return batches, len(rows)


class _Pool:
    """The rows that are in no pack yet. Of each length, the earliest goes first."""

    def __init__(self, lengths: Ints) -> None:
        by_length = sort_by_code(lengths)
        starts = np.flatnonzero(np.diff(lengths[by_length], prepend=-1, append=-1))
        self.lengths: list[int] = lengths[by_length[starts[:-1]]].tolist()
        self.left = dict(zip(self.lengths, np.diff(starts).tolist(), strict=True))
        self._stops = dict(zip(self.lengths, starts[1:].tolist(), strict=True))
        self._rows = by_length.data

    def take(self, length: int) -> int:
        left = self.left[length]
        self.left[length] = left - 1
        if left == 1:
            del self.lengths[bisect_left(self.lengths, length)]
        row: int = self._rows[self._stops[length] - left]
        return row

    def best_fit(self, room: int, may_take_two: bool) -> int | None:
        """The longest that fits, or the first of a pair that fills the room better."""
        lengths = self.lengths
        if not (fitting := bisect_right(lengths, room)):
            return None
        best = filled = lengths[fitting - 1]
        half = bisect_right(lengths, room // 2)
        for first in reversed(
            lengths[max(half - _MOST_PAIRS, 0) : half] if may_take_two and best < room else ()
        ):
            second = lengths[bisect_right(lengths, room - first) - 1]
            if first + second > filled and (first < second or self.left[first] > 1):
                best, filled = second, first + second
                if filled == room:
                    break
        return best


def _pack(lengths: Ints, cap: int, most_rows: int | None) -> Ints:
    """For each row, the one that opened its pack.

    A pack takes rows as they come while that leaves room for a typical one, and is then closed by best fit. Unlike
    best fit over sorted rows, this mixes lengths, and makes other packs of another order. Only long rows, which
    would find no partner late, are taken first.
    """
    pool, openers = _Pool(lengths), np.full(len(lengths), -1)
    typical = int(np.partition(lengths, len(lengths) // 2)[len(lengths) // 2])
    queue = sort_by_code(np.where(4 * lengths > cap, lengths.max() - lengths, lengths.max()))
    opener_of, length_of, take = openers.data, lengths.data, pool.take
    opener = room = slots = 0

    def close(room: int, slots: int) -> None:
        while slots and (length := pool.best_fit(room, slots > 1)) is not None:
            opener_of[take(length)], room, slots = opener, room - length, slots - 1

    for row in queue.data:
        if opener_of[row] >= 0:
            continue
        length = length_of[row]
        if slots < 2 or room - length < typical:
            close(room, slots)
            slots = 0
            if opener_of[row] >= 0:
                continue
            opener, room, slots = row, cap, most_rows or len(lengths)
        opener_of[take(length)], room, slots = opener, room - length, slots - 1
    return openers
