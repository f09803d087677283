"""The random streams behind the native order.

Only PCG64's raw output is used: NumPy keeps it the same across releases, which it does not promise
for `Generator` methods. Any change of result here breaks every published seed.
"""

from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from batchcli.text import Ints

ORDER_VERSION = 1


class Purpose(IntEnum):
    """The first element of a spawn key, which keeps one seed's random choices independent."""

    SHUFFLE = 0


def raw_keys(seed: int, purpose: Purpose, epoch: int, count: int) -> NDArray[np.uint64]:
    return np.random.PCG64(np.random.SeedSequence(seed, spawn_key=(purpose, epoch))).random_raw(count)


def shuffled(seed: int, epoch: int, count: int) -> Ints:
    """The native order of `count` rows."""
    return stable_argsort(raw_keys(seed, Purpose.SHUFFLE, epoch, count))


def stable_argsort(keys: NDArray[np.uint64]) -> Ints:
    """`np.argsort(keys, kind="stable")`, several times faster for random keys.

    Each key's low bits give way to its position, so a plain in-place sort carries the positions along.
    """
    position_bits = np.uint64((1 << len(keys).bit_length()) - 1)
    packed = keys & ~position_bits
    packed |= np.arange(len(keys), dtype=np.uint64)
    packed.sort()
    ties = np.flatnonzero((packed[1:] ^ packed[:-1]) <= position_bits)
    packed &= position_bits
    order = packed.view(np.int64)
    # Neighbours with equal high bits are settled by their full keys.
    tied = np.concatenate([ties[np.diff(ties, append=-1) != 1] + 1, ties])
    tied.sort()
    order[tied] = order[tied][np.argsort(keys[order[tied]], kind="stable")]
    return order
