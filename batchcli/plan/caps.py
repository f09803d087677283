"""Batches under a cap on rows or tokens."""

from typing import Self

import numpy as np

from batchcli.core.arrays import Ints, Mask, bounds_of, sorted_by
from batchcli.core.plan import Batches
from batchcli.core.record import record
from batchcli.plan.keys import Categories
from batchcli.plan.options import OrderOptions
from batchcli.plan.rng import Rng, in_order


@record
class Caps:
    rows: int | None = None
    tokens: int | None = None
    padded: bool = False  # whether each row counts as the batch's longest
    lengths: Ints | None = None  # of every row; needed with `tokens`

    @classmethod
    def of(cls, options: OrderOptions, lengths: Ints | None) -> Self:
        return cls(options.row_cap, options.max_tokens, options.budget == "padded", lengths)

    def cut(self, rows: Ints) -> Batches:
        if self.tokens is None and self.rows:
            return Batches.of_size(rows, self.rows)
        return packed(Batches.of_size(rows, 1), self)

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
        return exceeded if self.tokens is None else exceeded | (self.tokens_in(batches) > self.tokens)


def by_group(groups: Categories, rng: Rng | None) -> Batches:
    """Each group as a batch of its own, with its rows in the order of the source."""
    order = in_order(rng, groups.count)
    place = np.empty(groups.count, np.int64)
    place[order] = np.arange(groups.count)
    return Batches(sorted_by(place[groups.codes]), bounds_of(groups.sizes[order]))


def packed(units: Batches, caps: Caps) -> Batches:
    """Fills each batch with whole units, in order. One that exceeds a cap by itself stays alone."""
    limit = np.full(len(units), len(units))
    if caps.rows is not None:
        limit = _reach(units.bounds, min(caps.rows, len(units.rows)))
    if caps.tokens is not None and len(units):
        assert caps.lengths is not None
        lengths = caps.lengths[units.rows]
        # The sum is never above the padded count, so it narrows the search for that too.
        limit = np.minimum(limit, _reach(bounds_of(lengths)[units.bounds], caps.tokens))
        if caps.padded:
            cuts = _padded_cuts(
                units.bounds, np.maximum.reduceat(lengths, units.bounds[:-1]), limit, caps.tokens
            )
            return Batches(units.rows, units.bounds[cuts])
    following, cuts = np.maximum(limit, np.arange(1, len(units) + 1)).data, [0]
    while cuts[-1] < len(units):
        cuts.append(following[cuts[-1]])
    return Batches(units.rows, units.bounds[cuts])


def _reach(running: Ints, cap: int) -> Ints:
    """For a batch that starts at each unit, the first unit that no longer fits."""
    return np.searchsorted(running, running[:-1] + cap, side="right") - 1


def _padded_cuts(bounds: Ints, longest: Ints, limit: Ints, cap: int) -> list[int]:
    cuts = [0]
    while (start := cuts[-1]) < len(longest):
        stop = limit[start]
        costs = np.maximum.accumulate(longest[start:stop]) * (bounds[start + 1 : stop + 1] - bounds[start])
        cuts.append(start + max(1, int(costs.searchsorted(cap, "right"))))
    return cuts
