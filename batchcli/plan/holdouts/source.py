"""Cuts in the order of the source."""

import numpy as np

from batchcli.core.arrays import Ints
from batchcli.plan.holdouts.groups import by_row
from batchcli.plan.keys import Keys
from batchcli.plan.options import OrderOptions


def assign_in_order(keys: Keys, sizes: Ints, options: OrderOptions) -> Ints:
    if not keys.groups:
        return np.repeat(np.arange(len(sizes)), sizes)
    # Each group goes to the split in which its middle row lies.
    middles = 2 * np.cumsum(keys.groups.sizes) - keys.groups.sizes
    return by_row(np.searchsorted(2 * np.cumsum(sizes), middles, side="right"), keys.groups, sizes)
