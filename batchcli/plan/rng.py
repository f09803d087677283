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

_BLOCK = 1 << 16

Words = NDArray[np.uint64]
# Each call goes through the same keys from the start, and yields each block with its first position.
KeyBlocks = Callable[[], Iterator[tuple[int, Words]]]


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
    CLASS_CAP = 9


@record
class Rng:
    """The randomness of one epoch."""

    seed: int
    epoch: int = 0

    def stream(self, purpose: Purpose) -> np.random.PCG64:
        return np.random.PCG64(np.random.SeedSequence(self.seed, spawn_key=(int(purpose), self.epoch)))

    def words(self, purpose: Purpose, count: int) -> Words:
        """Return the first `count` 64-bit words of a purpose's stream."""
        return self.stream(purpose).random_raw(count)

    def permutation(self, purpose: Purpose, count: int) -> Ints:
        """Return the stable argsort of `count` words, using little more memory than the result."""

        def draw_blocks() -> Iterator[tuple[int, Words]]:
            stream = self.stream(purpose)
            for start in range(0, count, _BLOCK):
                yield start, stream.random_raw(min(_BLOCK, count - start))

        return _argsort_blocks(draw_blocks, count)


def permute(rng: Rng | None, purpose: Purpose, count: int) -> Ints:
    """Return a random permutation of `count` items, or 0, 1, 2... if there is no `rng`."""
    return np.arange(count, dtype=np.int64) if rng is None else rng.permutation(purpose, count)


def to_uniform(words: Words) -> Floats:
    """Turn random words into floats that are uniform on [0, 1)."""
    return (words >> np.uint64(11)) * 2.0**-53


def to_indices(words: Words, count: int) -> Ints:
    """Turn random words into whole numbers below `count`."""
    return (words % np.uint64(count)).astype(np.int64)


def stable_argsort(keys: Words) -> Ints:
    """Return `np.argsort(keys, kind="stable")`, several times faster for random keys."""

    def slice_blocks() -> Iterator[tuple[int, Words]]:
        for start in range(0, len(keys), _BLOCK):
            yield start, keys[start : start + _BLOCK]

    return _argsort_blocks(slice_blocks, len(keys))


def _argsort_blocks(blocks: KeyBlocks, count: int) -> Ints:
    """Replace each key's low bits by its position, so that a plain in-place sort carries the positions along."""
    position_mask = np.uint64((1 << count.bit_length()) - 1)
    order = np.empty(count, np.int64)
    packed = order.view(np.uint64)
    for start, keys in blocks():
        stop = start + len(keys)
        np.bitwise_or(keys & ~position_mask, np.arange(start, stop, dtype=np.uint64), out=packed[start:stop])
    packed.sort()
    ties = _find_ties(packed, position_mask)
    packed &= position_mask
    if len(ties):
        _break_ties(order, ties, blocks)
    return order


def _find_ties(packed: Words, position_mask: np.uint64) -> Ints:
    """Return the places in the sorted keys whose high bits equal those of the next place."""
    ties = [np.empty(0, np.int64)]
    for start in range(0, len(packed), _BLOCK):
        block = packed[start : start + _BLOCK + 1]
        ties.append(start + np.flatnonzero((block[1:] ^ block[:-1]) <= position_mask))
    return np.concatenate(ties)


def _break_ties(order: Ints, ties: Ints, blocks: KeyBlocks) -> None:
    """Reorder the tied places of `order` by their full keys."""
    last_of_each_run = ties[np.diff(ties, append=-1) != 1] + 1
    places = np.sort(np.concatenate([last_of_each_run, ties]))
    rows = np.sort(order[places])
    full_keys = []
    for start, keys in blocks():
        first, stop = rows.searchsorted([start, start + len(keys)])
        full_keys.append(keys[rows[first:stop] - start])
    order[places] = rows[np.argsort(np.concatenate(full_keys), kind="stable")]


def narrow_in_place(rows: Ints) -> Ints:
    """Return row numbers as int32 if they fit, and free the other half of `rows`, which must own its memory."""
    count = len(rows)
    if count >= 2**31:
        return rows
    halves = rows.view(np.int32)
    for start in range(0, count, _BLOCK):
        stop = min(start + _BLOCK, count)
        halves[start:stop] = rows[start:stop].astype(np.int32)
    del halves
    rows.resize((count + 1) // 2, refcheck=False)
    narrow: Any = rows.view(np.int32)[:count]
    return narrow  # type: ignore[no-any-return]


def search_sorted(running: Floats, points: Floats, side: Literal["left", "right"]) -> Ints:
    """Return `running.searchsorted(points, side)`. The points are sorted first, or each would miss the cache."""
    order = stable_argsort(to_sort_keys(points))
    found = np.empty(len(points), np.int64)
    found[order] = running.searchsorted(points[order], side)
    return found


def to_sort_keys(values: Floats) -> Words:
    """Return integers that sort as the floats do."""
    bits = values.view(np.int64)
    return (bits ^ ((bits >> 63) | np.int64(-(2**63)))).view(np.uint64)
