"""Equal class counts in every batch."""

import math

import numpy as np

from batchcli.core.arrays import Ints, bounds_of, positions_within, sorted_by
from batchcli.core.errors import OptionError
from batchcli.core.messages import counted, flag
from batchcli.plan.keys import Categories, Keys
from batchcli.plan.options import OrderOptions
from batchcli.plan.rng import Purpose, Rng
from batchcli.plan.samplers.base import Sampling

# An epoch longer than both of these is a mistake, such as a column of ids for classes.
_LONGEST_EPOCH = 10_000_000
_MOST_PASSES = 100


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
    sizes = classes.sizes
    turns = -(-draws // classes.count)
    passes = -(-turns // sizes)
    pass_sizes = np.repeat(sizes, passes)
    pass_of = np.repeat(np.arange(len(pass_sizes)), pass_sizes)
    slots = np.repeat(np.repeat(bounds_of(sizes)[:-1], passes), pass_sizes) + positions_within(pass_sizes)
    shuffles = sorted_by(classes.codes)[
        slots[sorted_by(pass_of, rng.permutation(Purpose.SHUFFLE, len(slots)))]
    ]
    # The order of the turns is drawn anew wherever a round of them ends with a batch.
    period = size // math.gcd(size, classes.count)
    orders = rng.words(Purpose.CLASSES, -(-turns // period) * classes.count).reshape(-1, classes.count)
    starts = bounds_of(passes * sizes)[np.argsort(orders, axis=1, kind="stable")]
    rounds = np.arange(turns)
    rows: Ints = shuffles[(rounds[:, None] + starts[rounds // period]).ravel()[:draws]]
    return rows
