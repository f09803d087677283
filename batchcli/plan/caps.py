"""Batches under a cap on rows, tokens or bytes, or of a given count."""

from functools import partial
from typing import Self

import numpy as np

from batchcli.core.arrays import Ints, Mask, bounds_of, sort_by_code
from batchcli.core.errors import InputError
from batchcli.core.messages import counted, flag
from batchcli.core.plan import Batches
from batchcli.core.record import record
from batchcli.plan.byte_cap import ByteCap, Narrowing
from batchcli.plan.keys import Categories, Keys
from batchcli.plan.options import OrderOptions
from batchcli.plan.rng import Rng, in_order


@record
class Caps:
    rows: int | None = None
    tokens: int | None = None
    padded: bool = False  # whether each row counts as the batch's longest
    lengths: Ints | None = None  # of every row; needed with `tokens`
    count: int | None = None  # of the batches, which are then equal
    partitions: Ints | None = None  # of every row
    bytes: ByteCap | None = None

    @classmethod
    def of(cls, options: OrderOptions, keys: Keys) -> Self:
        bytes = ByteCap.of(options, keys.sizes) if keys.sizes else None
        is_padded = options.budget == "padded"
        return cls(
            options.row_cap,
            options.max_tokens,
            is_padded,
            keys.lengths,
            options.num_batches,
            keys.partitions,
            bytes,
        )

    @property
    def is_by_rows(self) -> bool:
        return self.tokens is None and self.bytes is None and self.partitions is None

    def cut(self, rows: Ints) -> Batches:
        if self.count:
            return Batches(rows, equal_bounds(len(rows), self.count))
        if self.is_by_rows and self.rows:
            return Batches.of_size(rows, self.rows)
        return packed(
            Batches.of_size(rows if self.partitions is None else sort_by_code(self.partitions, rows), 1), self
        )

    def tokens_in(self, batches: Batches) -> Ints:
        assert self.lengths is not None
        lengths, starts = self.lengths[batches.rows], batches.bounds[:-1]
        if not len(batches):
            return starts
        return (
            np.maximum.reduceat(lengths, starts) * batches.sizes
            if self.padded
            else np.add.reduceat(lengths, starts)
        )

    def exceeded_by(self, batches: Batches) -> Mask:
        exceeded = batches.sizes > (self.rows or len(batches.rows))
        if self.bytes:
            exceeded |= self.bytes.most_in(batches, self.tokens) > self.bytes.most
        return exceeded if self.tokens is None else exceeded | (self.tokens_in(batches) > self.tokens)


def equal_bounds(rows: int, count: int) -> Ints:
    """The larger batches come first."""
    if rows < count:
        raise InputError(
            f"{counted(rows, 'row')} can't make {flag('--num-batches', count)}: a batch is never empty"
        )
    return bounds_of((rows + count - 1 - np.arange(count)) // count)


def by_group(groups: Categories, rng: Rng | None) -> Batches:
    """Each group as a batch of its own, with its rows in the order of the source."""
    order = in_order(rng, groups.count)
    place = np.empty(groups.count, np.int64)
    place[order] = np.arange(groups.count)
    return Batches(sort_by_code(place[groups.codes]), bounds_of(groups.sizes[order]))


def packed(units: Batches, caps: Caps) -> Batches:
    """Fills each batch with whole units, in order. One that exceeds a cap by itself stays alone.

    The units of a partition must follow each other.
    """
    limit = np.full(len(units), len(units))
    if caps.rows is not None:
        limit = _reach(units.bounds, min(caps.rows, len(units.rows)))
    if caps.partitions is not None:
        codes = caps.partitions[units.rows[units.bounds[:-1]]]
        limit = np.minimum(limit, np.searchsorted(codes, codes, side="right"))
    narrowings: list[Narrowing] = []
    if caps.tokens is not None and len(units):
        assert caps.lengths is not None
        lengths = caps.lengths[units.rows]
        # The sum is never above the padded count, so it narrows the search for that too.
        limit = np.minimum(limit, _reach(bounds_of(lengths)[units.bounds], caps.tokens))
        if caps.padded:
            longest = np.maximum.reduceat(lengths, units.bounds[:-1])
            narrowings.append(partial(_padded_stop, units.bounds, longest, caps.tokens))
    if caps.bytes:
        narrowings.append(caps.bytes.narrowing(units, None if caps.tokens is None else caps.tokens_in))
    following, cuts = np.maximum(limit, np.arange(1, len(units) + 1)).data, [0]
    while (start := cuts[-1]) < len(units):
        stop = following[start]
        for narrowed in narrowings:
            stop = max(start + 1, narrowed(len(cuts) - 1, start, stop))
        cuts.append(stop)
    return Batches(units.rows, units.bounds[cuts])


def _reach(running: Ints, cap: int) -> Ints:
    """For a batch that starts at each unit, the first unit that no longer fits."""
    return np.searchsorted(running, running[:-1] + cap, side="right") - 1


def _padded_stop(bounds: Ints, longest: Ints, cap: int, nth: int, start: int, stop: int) -> int:
    costs = np.maximum.accumulate(longest[start:stop]) * (bounds[start + 1 : stop + 1] - bounds[start])
    return start + int(costs.searchsorted(cap, "right"))
