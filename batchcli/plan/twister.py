"""The Mersenne Twister's words, and the Fisher-Yates shuffles that torch and Python make of them, vectorised."""

import math
import random
from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchcli.core.arrays import Ints
from batchcli.plan.rng import Words

# From here on, torch's randperm draws 64 bits a step and runs inside out.
TORCH_LARGE = 214_748_364


class Twister:
    def __init__(self, key: Any, position: int) -> None:
        self._bits = np.random.MT19937(0)
        self._bits.state = {
            "bit_generator": "MT19937",
            "state": {"key": np.array(key, np.uint32), "pos": position},
        }

    @classmethod
    def like_torch(cls, seed: int) -> "Twister":
        state: Any = np.random.RandomState(seed % 2**32).get_state()
        return cls(state[1], state[2])

    @classmethod
    def like_python(cls, seed: int) -> "Twister":
        *key, position = random.Random(seed).getstate()[1]
        return cls(key, position)

    def words(self, count: int) -> Words:
        """32 bits each."""
        return self._bits.random_raw(count)

    def wides(self, count: int) -> Words:
        pairs = self.words(2 * count)
        return pairs[::2] << np.uint64(32) | pairs[1::2]

    def units(self, count: int) -> NDArray[np.float64]:
        return (self.wides(count) & np.uint64(2**53 - 1)) * 2.0**-53

    def skip(self, words: int) -> None:
        self._bits.random_raw(words, output=False)


def torch_permutation_words(count: int) -> int:
    return max(count - 1, 0) if count < TORCH_LARGE else 2 * count


def torch_permutation(twister: Twister, count: int, large_from: int = TORCH_LARGE) -> Ints:
    order, done = _identity(count), 0
    is_large = count >= large_from
    while done < count - (not is_large):
        spread = done + 1 if is_large else count - done
        steps = np.arange(done, min(done + _block(spread), count - (not is_large)))
        if is_large:
            targets = (twister.wides(len(steps)) % (steps + 1).astype(np.uint64)).astype(np.int64)
        else:
            targets = steps + twister.words(len(steps)).astype(np.uint32) % (count - steps).astype(np.uint32)
        _swap(order, done, targets)
        done += len(steps)
    return order.astype(np.int64)


def python_permutation(twister: Twister, count: int) -> Ints:
    """`random.shuffle` works from the last item down, so it is done here on the mirror image."""
    order, done = _identity(count), 0
    while (left := count - done) > 1:
        bits = left.bit_length()
        # No more words than steps remain at this bit length, so that none is drawn too early.
        words = twister.words(min(_block(left), left - (1 << bits - 1) + 1, left - 1))
        draws = (words >> np.uint64(32 - bits)).astype(np.int64)
        # A draw is kept if it is below what is left, which depends on how many were kept before it.
        kept = draws < left
        while not np.array_equal(kept, again := draws < left - (np.cumsum(kept) - kept)):
            kept = again
        _swap(order, done, count - 1 - draws[kept])
        done += int(kept.sum())
    mirrored: Ints = count - 1 - order[::-1].astype(np.int64)
    return mirrored


def _identity(count: int) -> NDArray[Any]:
    """Half the bytes mean half the cache misses."""
    return np.arange(count, dtype=np.int32 if count < 2**31 else np.int64)


def _block(spread: int) -> int:
    """Few enough steps that few of them meet, when their targets are spread over so many places."""
    return max(64, 4 * math.isqrt(spread))


def _swap(order: NDArray[Any], first: int, targets: Ints) -> None:
    """Swaps positions `first`, `first + 1`, ... with their targets, as if one after another."""
    steps = np.arange(first, first + len(targets))
    bits = len(targets).bit_length()
    ranked = np.sort(targets << bits | steps - first)
    shared = np.flatnonzero(ranked[1:] >> bits == ranked[:-1] >> bits)
    inside = (targets >= first) & (targets < first + len(targets))
    tangled = inside.copy()
    tangled[targets[inside] - first] = True
    tangled[ranked[np.append(shared, shared + 1)] & (1 << bits) - 1] = True

    free, their_targets = steps[~tangled], targets[~tangled]
    order[free], order[their_targets] = order[their_targets], order[free]
    for step, target in zip(steps[tangled].tolist(), targets[tangled].tolist(), strict=True):
        order[step], order[target] = order[target], order[step]
