"""Cuts by each row's hash, so that no row's split depends on any other row."""

from fractions import Fraction
from itertools import accumulate

import numpy as np

from batchcli.core.arrays import Ints
from batchcli.plan.holdouts.splits import parse_splits
from batchcli.plan.keys import Keys
from batchcli.plan.options import OrderOptions


def assign_by_hash(keys: Keys, sizes: Ints, options: OrderOptions) -> Ints:
    assert keys.hashes is not None
    shares = [1] * options.folds if options.folds else [it.size for it in parse_splits(options.splits or "")]
    total = sum(shares)
    starts = [Fraction(it, 1) * 2**64 // total for it in accumulate(shares[:-1])]
    return np.searchsorted(np.array(starts, np.uint64), keys.hashes, side="right")
