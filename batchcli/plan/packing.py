"""--sampler packed: the cutter that fills each batch as near to --max-tokens as it can."""

from bisect import bisect_left, bisect_right
from itertools import pairwise

import numpy as np

from batchcli.core.arrays import Ints, bounds_of, sort_by_code
from batchcli.core.messages import counted, flag
from batchcli.core.plan import Batches
from batchcli.plan.cutting import Cutter
from batchcli.plan.rng import Purpose, Rng

# How many pairs of lengths are tried for the end of a pack, where no single row fills it.
_MOST_PAIRS = 64


class PackedCutter(Cutter):
    def cut(self, rows: Ints, rng: Rng | None) -> Batches:
        """Pack the rows into batches within the cap on tokens, and note how full those are."""
        limits = self.limits
        assert limits.lengths is not None and limits.tokens
        partition_bounds = [0, len(rows)]
        if limits.partitions is not None:
            rows = sort_by_code(limits.partitions, rows)
            partition_bounds = np.flatnonzero(
                np.diff(limits.partitions[rows], prepend=-1, append=-1)
            ).tolist()
        # A pack is known by its opener, the place of the row that started it. No pack spans two partitions.
        openers = np.empty(len(rows), np.int64)
        for start, stop in pairwise(partition_bounds):
            openers[start:stop] = start + _pack(limits.lengths[rows[start:stop]], limits.tokens, limits.rows)
        sizes = np.bincount(openers)
        batches = Batches(rows[sort_by_code(openers)], bounds_of(sizes[sizes > 0]))
        # A mix is shuffled already, and in this order each stretch of it keeps near its shares.
        if rng and not self.options.mix:
            order = rng.permutation(Purpose.BATCHES, len(batches))
            if limits.partitions is not None:
                order = sort_by_code(limits.partition_of_each(batches), order)
            batches = batches.take(order)
        self._report(batches, limits.tokens)
        return batches

    def _report(self, batches: Batches, capacity: int) -> None:
        fill = np.minimum(self.limits.count_tokens(batches), capacity).sum() / (capacity * len(batches))
        self.say(
            "packs",
            f"packing {counted(len(batches.rows), 'row')} makes {counted(len(batches), 'pack')}, "
            f"which fill {fill:.2%} of {flag('--max-tokens', capacity)}",
        )


class _UnpackedRows:
    """The rows that are in no pack yet, by their length."""

    def __init__(self, lengths: Ints) -> None:
        by_length = sort_by_code(lengths)
        bounds = np.flatnonzero(np.diff(lengths[by_length], prepend=-1, append=-1))
        self._lengths: list[int] = lengths[by_length[bounds[:-1]]].tolist()  # ascending, while a row has them
        self._counts = dict(zip(self._lengths, np.diff(bounds).tolist(), strict=True))
        self._stops = dict(zip(self._lengths, bounds[1:].tolist(), strict=True))
        self._rows = by_length.data

    def take(self, length: int) -> int:
        """Remove the earliest row of this length, and return it."""
        count = self._counts[length]
        self._counts[length] = count - 1
        if count == 1:
            del self._lengths[bisect_left(self._lengths, length)]
        row: int = self._rows[self._stops[length] - count]
        return row

    def find_best_fit(self, room: int, may_take_two: bool) -> int | None:
        """Return the longest length that fits the room, or the longer of two lengths that fill it better."""
        lengths = self._lengths
        fitting_count = bisect_right(lengths, room)
        if not fitting_count:
            return None
        best = filled = lengths[fitting_count - 1]
        if filled == room or not may_take_two:
            return best
        half = bisect_right(lengths, room // 2)
        for shorter in reversed(lengths[max(half - _MOST_PAIRS, 0) : half]):
            longer = lengths[bisect_right(lengths, room - shorter) - 1]
            if shorter + longer > filled and (shorter < longer or self._counts[shorter] > 1):
                best = longer
                filled = shorter + longer
                if filled == room:
                    break
        return best


def _pack(lengths: Ints, capacity: int, most_rows: int | None) -> Ints:
    """Return, for each row, the row that opened its pack.

    A pack takes rows as they come while that leaves room for a typical row, and is then closed by best fit. Unlike
    best fit over sorted rows, this mixes lengths, and another order gives other packs. Only long rows, which would
    find no partner late, are taken first.
    """
    unpacked = _UnpackedRows(lengths)
    openers = np.full(len(lengths), -1)
    median_length = int(np.partition(lengths, len(lengths) // 2)[len(lengths) // 2])
    # Rows over a quarter of the capacity come first, from the longest. The rest keep their order.
    queue = sort_by_code(np.where(4 * lengths > capacity, lengths.max() - lengths, lengths.max()))
    # The loop runs once for each row, and memoryviews are much faster to index than arrays.
    opener_of = openers.data
    length_of = lengths.data
    take = unpacked.take

    def close_pack(opener: int, room: int, free_slots: int) -> None:
        """Fill what room a pack has left with the unpacked rows that fit it best."""
        while free_slots:
            length = unpacked.find_best_fit(room, free_slots > 1)
            if length is None:
                return
            opener_of[take(length)] = opener
            room -= length
            free_slots -= 1

    opener = room = free_slots = 0
    for row in queue.data:
        if opener_of[row] >= 0:
            continue
        length = length_of[row]
        if free_slots < 2 or room - length < median_length:
            close_pack(opener, room, free_slots)
            free_slots = 0
            if opener_of[row] >= 0:  # closing the pack took this very row
                continue
            opener = row
            room = capacity
            free_slots = most_rows or len(lengths)
        opener_of[take(length)] = opener
        room -= length
        free_slots -= 1
    return openers
