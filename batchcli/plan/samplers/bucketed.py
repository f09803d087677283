"""Every row once, with like lengths together."""

from collections.abc import Iterator

import numpy as np

from batchcli.core.arrays import Ints, positions_within, sort_by_code
from batchcli.core.plan import Batches
from batchcli.plan.caps import Caps
from batchcli.plan.rng import Purpose, Rng, in_order
from batchcli.plan.samplers.base import Sampling

# In tokens. A smaller saving is not worth one more batch.
_LEAST_SAVING = 64
_MOST_EXTRA_CUTS = 64


class BucketedSampling(Sampling):
    def batches(self, orders: Iterator[Ints], shuffle: Rng | None) -> tuple[Batches, int]:
        rows, size = self.only_fitting(next(orders)), self.caps.rows
        # The rows to drop are chosen before sorting, or they would always be the longest.
        kept = len(rows) - (
            len(rows) % size if self.options.drop_last and size and self.caps.is_by_rows else 0
        )
        return _bucketed(rows[:kept], self.caps, shuffle), len(rows)


def _bucketed(rows: Ints, caps: Caps, rng: Rng | None) -> Batches:
    """`rows` by length, with ties in their given order. With chance, the batches are then shuffled."""
    assert caps.lengths is not None
    rows = sort_by_code(caps.lengths, rows)
    if caps.count or not caps.is_by_rows:
        batches = caps.cut(rows)
        batches = _with_less_padding(batches, caps) if caps.padded and caps.tokens else batches
        order = in_order(rng, len(batches), Purpose.BATCHES)
        if caps.count:
            order = sort_by_code(batches.sizes[0] - batches.sizes, order)
        elif caps.partitions is not None:
            order = sort_by_code(caps.partitions[batches.rows[batches.bounds[:-1]]], order)
        return batches.take(order)
    assert caps.rows is not None
    batches, full = Batches.of_size(rows, caps.rows), len(rows) // caps.rows
    return batches.take(np.append(in_order(rng, full, Purpose.BATCHES), np.arange(full, len(batches))))


def _with_less_padding(batches: Batches, caps: Caps) -> Batches:
    """Few, large batches span unlike lengths. While a tenth of all is padding, the cut that saves most is made."""
    assert caps.lengths is not None
    lengths = caps.lengths[batches.rows]
    for _ in range(_MOST_EXTRA_CUTS):
        if 10 * lengths.sum() > 9 * caps.tokens_in(batches).sum() or not len(batches):
            break
        longest = np.repeat(lengths[batches.bounds[1:] - 1], batches.sizes)
        savings = (positions_within(batches.sizes) + 1) * (longest - lengths)
        if savings.max() < _LEAST_SAVING:
            break
        batches = Batches(batches.rows, np.sort(np.append(batches.bounds, savings.argmax() + 1)))
    return batches
