"""The random streams behind the native order, and the sorts that turn them into permutations.

Only PCG64's raw output is used: NumPy keeps it the same across releases, which it does not promise
for `Generator` methods. Any change of result here breaks every published seed.
"""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from batchcli.text import Ints

ORDER_VERSION = 1

Words = NDArray[np.uint64]


class Purpose(IntEnum):
    """The first element of a spawn key, which keeps one seed's random choices independent."""

    SHUFFLE = 0
    DRAW = 1
    CLASSES = 2
    BATCHES = 3
    HOLDOUT = 4
    HOLDOUT_CLASSES = 5


@dataclass(frozen=True)
class Chance:
    """The randomness of one epoch."""

    seed: int
    epoch: int = 0

    def words(self, purpose: Purpose, count: int) -> Words:
        sequence = np.random.SeedSequence(self.seed, spawn_key=(int(purpose), self.epoch))
        return np.random.PCG64(sequence).random_raw(count)

    def permutation(self, purpose: Purpose, count: int) -> Ints:
        return stable_argsort(self.words(purpose, count))


def in_order(chance: Chance | None, count: int, purpose: Purpose = Purpose.SHUFFLE) -> Ints:
    """A shuffle, or without `chance`, the order of the source."""
    return np.arange(count, dtype=np.int64) if chance is None else chance.permutation(purpose, count)


def units(words: Words) -> NDArray[np.float64]:
    """Uniform on [0, 1)."""
    return (words >> np.uint64(11)) * 2.0**-53


def stable_argsort(keys: Words) -> Ints:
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


def sorted_by(codes: Ints, rows: Ints | None = None) -> Ints:
    """`rows` (by default, all) in the order of their codes, and otherwise as they were. No code is negative."""
    keys = codes if rows is None else codes[rows]
    position_bits, largest = len(keys).bit_length(), int(keys.max(initial=0))
    if largest < 1 << 8:
        order = np.argsort(keys.astype(np.uint8), kind="stable")
    elif largest.bit_length() + position_bits < 64:
        order = keys << position_bits
        order |= np.arange(len(keys))
        order.sort()
        order &= (1 << position_bits) - 1
    else:
        order = np.argsort(keys, kind="stable")
    return order if rows is None else rows[order]
