"""Equal class counts in every batch."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchcli.core.arrays import Ints, bounds_of, index_type, sort_by_code
from batchcli.core.errors import OptionError
from batchcli.core.messages import counted, flag
from batchcli.plan.keys import Categories, Keys
from batchcli.plan.options import OrderOptions
from batchcli.plan.rng import Purpose, Rng, stable_argsort
from batchcli.plan.samplers.base import Sampling

# An epoch longer than both of these is a mistake, such as a column of ids for classes.
_LONGEST_EPOCH = 10_000_000
_MOST_PASSES = 100
_STEP = 1 << 15


class BalancedSampling(Sampling):
    @staticmethod
    def most_draws(keys: Keys, options: OrderOptions) -> int | None:
        return _to_see_all(keys) if options.num_samples is None and options.with_replacement else None

    def count_draws(self) -> int:
        assert self.keys.classes
        sizes, wanted = self.keys.classes.sizes, self.options.num_samples
        if not self.options.with_replacement:
            most = len(sizes) * int(sizes.min())
            if (wanted or 0) > most:
                raise OptionError(
                    f"{flag('--no-replacement')} can't balance {wanted:,} rows: the smallest class has "
                    f"{sizes.min():,}, which allows {most:,}; lower {flag('--num-samples')}, or let rows repeat"
                )
            return wanted or most
        if draws := wanted or _to_see_all(self.keys):
            return draws
        raise OptionError(
            f"balancing {counted(len(sizes), 'class', 'classes')} takes {len(sizes) * int(sizes.max()):,} draws to "
            f"see every row; check the class column, or set the epoch's length with {flag('--num-samples')}"
        )

    def draw(self, rng: Rng) -> Ints:
        assert self.keys.classes
        return _balanced_rows(self.keys.classes, self.draws, self.caps.rows or 1, rng)


def _to_see_all(keys: Keys) -> int | None:
    """Each class is drawn as often as the largest. None if that is absurdly often."""
    assert keys.classes
    draws = keys.classes.count * int(keys.classes.sizes.max(initial=0))
    return draws if draws <= max(_LONGEST_EPOCH, _MOST_PASSES * keys.rows) else None


def _balanced_rows(classes: Categories, draws: int, size: int, rng: Rng) -> Ints:
    """The classes take turns, so each batch of `size` is balanced. Each class goes through shuffle after shuffle."""
    sizes, count = classes.sizes, classes.count
    turns = -(-draws // count)
    bounds = bounds_of(-(-turns // sizes) * sizes)
    shuffles = _shuffles(classes, bounds, rng.stream(Purpose.SHUFFLE))
    # The order of the turns is drawn anew wherever a round of them ends with a batch.
    period = size // math.gcd(size, count)
    step, stream = period * max(1, _STEP // (period * count)), rng.stream(Purpose.CLASSES)
    rows = np.empty((turns, count), np.int64)
    for start in range(0, turns, step):
        rounds = np.arange(min(step, turns - start))
        orders = stream.random_raw(-(-len(rounds) // period) * count).reshape(-1, count)
        starts = bounds[np.argsort(orders, axis=1, kind="stable")]
        rows[start : start + step] = shuffles[start + rounds[:, None] + starts[rounds // period]]
    return rows.ravel()[:draws]


def _shuffles(classes: Categories, bounds: Ints, stream: np.random.BitGenerator) -> NDArray[Any]:
    """Between each class's `bounds`, shuffle after shuffle of its rows. In steps, to take little more than that."""
    sizes, dtype = classes.sizes, index_type(len(classes.codes))
    by_class, firsts = sort_by_code(classes.codes).astype(dtype), bounds_of(sizes)
    shuffles, start = np.empty(bounds[-1], dtype), 0
    while start < len(shuffles):
        slots = np.arange(start, min(start + _STEP, len(shuffles)))
        own = bounds.searchsorted(slots, "right") - 1
        within = (slots - bounds[own]) % sizes[own]
        if len(ends := np.flatnonzero(within == sizes[own] - 1)):
            words = stream.random_raw(ends[-1] + 1)
            order = sort_by_code(slots - within - start, stable_argsort(words))
            shuffled = by_class[(firsts[own] + within)[order]]
        else:
            shuffled = by_class[firsts[own[0]] :][stable_argsort(stream.random_raw(sizes[own[0]]))]
        shuffles[start : (start := start + len(shuffled))] = shuffled
    return shuffles
