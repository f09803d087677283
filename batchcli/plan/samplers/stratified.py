"""Every row once, with each class's share in every batch."""

import math
from collections.abc import Iterator

import numpy as np

from batchcli.core.arrays import Ints, bounds_of, positions_within, sort_by_code
from batchcli.core.plan import Batches
from batchcli.plan.caps import equal_bounds
from batchcli.plan.keys import Categories, Keys
from batchcli.plan.notes import Say
from batchcli.plan.options import OrderOptions
from batchcli.plan.rng import Purpose, Rng, in_order
from batchcli.plan.samplers.base import Sampling


class StratifiedSampling(Sampling):
    def __init__(self, keys: Keys, options: OrderOptions, say: Say) -> None:
        self.mixed_classes = keys.classes
        super().__init__(keys, options, say)

    def batches(self, orders: Iterator[Ints], shuffle: Rng | None) -> tuple[Batches, int]:
        assert self.keys.classes
        if self.caps.count:
            return _dealt(self.keys.classes, self.caps.count, shuffle), self.keys.rows
        assert self.caps.rows
        return _stratified(self.keys.classes, self.caps.rows, shuffle), self.keys.rows


def _dealt(classes: Categories, count: int, rng: Rng | None) -> Batches:
    """Class by class, round `count` batches."""
    order = in_order(rng, len(classes.codes))
    bounds, batch_of = equal_bounds(len(order), count), np.empty(len(order), np.int64)
    batch_of[sort_by_code(classes.codes[order])] = np.arange(len(order)) % count
    return Batches(order[sort_by_code(batch_of)], bounds)


def _stratified(classes: Categories, size: int, rng: Rng | None) -> Batches:
    """Each batch has each class's share of it, rounded up or down.

    The short last batch takes its share first. The other rows are dealt, class by class, round the full batches.
    """
    count, sizes = len(classes.codes), classes.sizes
    full, short = divmod(count, size)
    offset = count // 2 if rng is None else int(rng.words(Purpose.CLASSES, 1)[0]) % count
    in_short = np.diff((bounds_of(sizes) * short + offset) // count)
    is_dealt = positions_within(sizes) < np.repeat(sizes - in_short, sizes)
    batch_of_slot = np.full(count, full)
    batch_of_slot[is_dealt] = np.tile(_dealing_order(full, rng), size if full else 0)
    if rng is None:
        # Each class's rows stay in the order of the source.
        class_of_slot = np.repeat(np.arange(classes.count), sizes)
        batch_of_slot = np.sort(class_of_slot * (full + 1) + batch_of_slot) % (full + 1)

    order = in_order(rng, count)
    batch_of = np.empty(count, np.int64)
    batch_of[sort_by_code(classes.codes[order])] = batch_of_slot
    return Batches.of_size(order[sort_by_code(batch_of)], size)


def _dealing_order(batches: int, rng: Rng | None) -> Ints:
    """Without chance, golden-ratio steps spread a rare class over the epoch."""
    if rng is not None:
        return rng.permutation(Purpose.BATCHES, batches)
    step = max(1, batches * 618 // 1000)
    while math.gcd(step, batches) > 1:
        step += 1
    return np.arange(batches, dtype=np.int64) * step % max(batches, 1)
