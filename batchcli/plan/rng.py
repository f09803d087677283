"""The random streams behind the native order, and the sorts that turn them into permutations.

Only PCG64's raw output is used: NumPy keeps it the same across releases, which it does not promise
for `Generator` methods. Any change of result here breaks every published seed.
"""

from collections.abc import Callable, Iterator
from enum import IntEnum
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from batchcli.core.arrays import Floats, Ints
from batchcli.core.record import record

_STEP = 1 << 16

Words = NDArray[np.uint64]


class Purpose(IntEnum):
    """The first element of a spawn key, which keeps one seed's random choices independent."""

    SHUFFLE = 0
    DRAW = 1
    CLASSES = 2
    BATCHES = 3
    HOLDOUT = 4
    HOLDOUT_CLASSES = 5
    BUFFER = 6
    MIX = 7  # in place of the epoch, its key has the input's number
    HOLDOUT_ROUNDING = 8


@record
class Rng:
    """The randomness of one epoch."""

    seed: int
    epoch: int = 0

    def stream(self, purpose: Purpose) -> np.random.PCG64:
        return np.random.PCG64(np.random.SeedSequence(self.seed, spawn_key=(int(purpose), self.epoch)))

    def words(self, purpose: Purpose, count: int) -> Words:
        return self.stream(purpose).random_raw(count)

    def permutation(self, purpose: Purpose, count: int) -> Ints:
        """The stable argsort of so many words, in little more than the room of the result."""

        def steps() -> Iterator[tuple[int, Words]]:
            stream = self.stream(purpose)
            return ((at, stream.random_raw(min(_STEP, count - at))) for at in range(0, count, _STEP))

        return _stable_argsort(steps, count)


def in_order(rng: Rng | None, count: int, purpose: Purpose = Purpose.SHUFFLE) -> Ints:
    """A shuffle, or without `chance`, the order of the source."""
    return np.arange(count, dtype=np.int64) if rng is None else rng.permutation(purpose, count)


def units(words: Words) -> NDArray[np.float64]:
    """Uniform on [0, 1)."""
    return (words >> np.uint64(11)) * 2.0**-53


def stable_argsort(keys: Words) -> Ints:
    """`np.argsort(keys, kind="stable")`, several times faster for random keys."""
    return _stable_argsort(
        lambda: ((at, keys[at : at + _STEP]) for at in range(0, len(keys), _STEP)), len(keys)
    )


def _stable_argsort(steps: Callable[[], Iterator[tuple[int, Words]]], count: int) -> Ints:
    """Each key's low bits give way to its position, so a plain in-place sort carries the positions along."""
    position_bits = np.uint64((1 << count.bit_length()) - 1)
    order = np.empty(count, np.int64)
    packed = order.view(np.uint64)
    for at, keys in steps():
        np.bitwise_or(
            keys & ~position_bits,
            np.arange(at, at + len(keys), dtype=np.uint64),
            out=packed[at : at + len(keys)],
        )
    packed.sort()
    found = [np.empty(0, np.int64)]
    for at in range(0, count, _STEP):
        step = packed[at : at + _STEP + 1]
        found.append(at + np.flatnonzero((step[1:] ^ step[:-1]) <= position_bits))
    packed &= position_bits
    if len(ties := np.concatenate(found)):
        # Neighbours with equal high bits are settled by their full keys.
        tied = np.sort(np.concatenate([ties[np.diff(ties, append=-1) != 1] + 1, ties]))
        rows = np.sort(order[tied])
        full = [keys[rows[slice(*rows.searchsorted([at, at + len(keys)]))] - at] for at, keys in steps()]
        order[tied] = rows[np.argsort(np.concatenate(full), kind="stable")]
    return order


def narrowed(rows: Ints) -> Ints:
    """Row numbers in half the room, where they fit. It takes over `rows`, which must own its memory."""
    count = len(rows)
    if count >= 2**31:
        return rows
    halves = rows.view(np.int32)
    for at in range(0, count, _STEP):
        halves[at : min(at + _STEP, count)] = rows[at : at + _STEP].astype(np.int32)
    del halves
    rows.resize((count + 1) // 2, refcheck=False)
    narrow: Any = rows.view(np.int32)[:count]
    return narrow  # type: ignore[no-any-return]


def locate(running: Floats, points: Floats, side: Literal["left", "right"]) -> Ints:
    """`searchsorted`, on sorted points: random ones would miss the cache at every step."""
    order = stable_argsort(ordered_bits(points))
    found = np.empty(len(points), np.int64)
    found[order] = running.searchsorted(points[order], side)
    return found


def ordered_bits(values: Floats) -> Words:
    """Integers that sort as the floats do."""
    bits = values.view(np.int64)
    return (bits ^ ((bits >> 63) | np.int64(-(2**63)))).view(np.uint64)
