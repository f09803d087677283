"""The orders of torch, Python, NumPy and scikit-learn, bit for bit, for --rng.

Their random streams run on from epoch to epoch, so a function that serves many epochs returns an iterator. The
Fisher-Yates shuffles of torch and Python are vectorised over blocks of the Mersenne Twister's words.
"""

import itertools
import math
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchcli.core.arrays import Floats, Ints, index_type
from batchcli.plan.rng import Words, search_sorted, stable_argsort, to_indices, to_sort_keys

# From this many rows on, torch's randperm draws 64 bits a step and runs inside out.
TORCH_LARGE = 214_748_364


class Twister:
    """A Mersenne Twister in a given state."""

    def __init__(self, key: Any, position: int) -> None:
        self._bits = np.random.MT19937(0)
        self._bits.state = {
            "bit_generator": "MT19937",
            "state": {"key": np.array(key, np.uint32), "pos": position},
        }

    @classmethod
    def like_torch(cls, seed: int) -> "Twister":
        """Return the state of `torch.Generator().manual_seed(seed)`."""
        state: Any = np.random.RandomState(seed % 2**32).get_state()
        return cls(state[1], state[2])

    @classmethod
    def like_python(cls, seed: int) -> "Twister":
        """Return the state of `random.Random(seed)`."""
        *key, position = random.Random(seed).getstate()[1]
        return cls(key, position)

    def words(self, count: int) -> Words:
        """Draw numbers of 32 bits."""
        return self._bits.random_raw(count)

    def double_words(self, count: int) -> Words:
        """Draw numbers of 64 bits."""
        pairs = self.words(2 * count)
        return pairs[::2] << np.uint64(32) | pairs[1::2]

    def uniform(self, count: int) -> Floats:
        """Draw floats on [0, 1), as torch does."""
        return (self.double_words(count) & np.uint64(2**53 - 1)) * 2.0**-53

    def skip(self, words: int) -> None:
        self._bits.random_raw(words, output=False)


def library_shuffles(rng: str, seed: int, count: int, first_epoch: int) -> Iterator[Ints]:
    """Yield each epoch's shuffle of `count` rows, as the library that `rng` names makes it."""
    if rng == "torch":
        return _loader_shuffles(seed, count, first_epoch)
    if rng == "python":
        twister = Twister.like_python(seed)
        orders = (python_permutation(twister, count) for _ in itertools.count())
    else:
        source = np.random.default_rng(seed) if rng == "numpy" else np.random.RandomState(seed)
        orders = (source.permutation(count).astype(np.int64, copy=False) for _ in itertools.count())
    return itertools.islice(orders, first_epoch, None)


def _loader_shuffles(seed: int, count: int, first_epoch: int) -> Iterator[Ints]:
    """Yield the shuffles of torch's DataLoader.

    In each epoch it first draws its workers' seed, and its sampler ends with a second permutation that is never used.
    """
    twister = Twister.like_torch(seed)
    seed_words = 2
    permutation_words = max(count - 1, 0) if count < TORCH_LARGE else 2 * count
    twister.skip(first_epoch * (seed_words + 2 * permutation_words))
    while True:
        twister.skip(seed_words)
        yield torch_permutation(twister, count)
        twister.skip(permutation_words)


def distributed_shuffles(seed: int, count: int, first_epoch: int) -> Iterator[Ints]:
    """Yield the shuffles of torch's DistributedSampler."""
    for epoch in itertools.count(first_epoch):
        yield torch_permutation(Twister.like_torch(seed + epoch), count)


def torch_epochs(seed: int, first_epoch: int, draw_epoch: Callable[[Twister], Ints]) -> Iterator[Ints]:
    """Yield what `draw_epoch` draws from one torch generator, epoch after epoch."""
    twister = Twister.like_torch(seed)
    return itertools.islice((draw_epoch(twister) for _ in itertools.count()), first_epoch, None)


def torch_random_rows(twister: Twister, count: int, draws: int, replacement: bool) -> Ints:
    """Return one epoch of torch's RandomSampler."""
    if replacement:
        return to_indices(twister.words(draws) if count < 2**28 else twister.double_words(draws), count)
    return np.concatenate([torch_permutation(twister, count) for _ in range(draws // count + 1)])[:draws]


def torch_weighted_rows(twister: Twister, weights: Floats, draws: int, replacement: bool) -> Ints:
    """Return one epoch of torch's WeightedRandomSampler."""
    if replacement and draws > 1:
        running = np.cumsum(weights if weights.max() < 1e290 else weights / weights.max())
        return search_sorted(running / running[-1], twister.uniform(draws), "left")
    with np.errstate(divide="ignore", over="ignore", invalid="ignore"):
        scores = np.where(weights > 0, weights / -np.log1p(-twister.uniform(len(weights))), -1)
    return stable_argsort(to_sort_keys(-scores))[:draws]


def torch_split_sizes(count: int, shares: Sequence[float]) -> list[int]:
    """Return the sizes that torch's random_split gives: shares are floored, and odd rows dealt from the first on."""
    sizes = [math.floor(count * share) for share in shares]
    for odd_row in range(count - sum(sizes)):
        sizes[odd_row % len(sizes)] += 1
    return sizes


def torch_permutation(twister: Twister, count: int, large_from: int = TORCH_LARGE) -> Ints:
    """Return `torch.randperm(count)`."""
    # int32 takes half the bytes, and so has half the cache misses.
    order: NDArray[Any] = np.arange(count, dtype=index_type(count))
    is_large = count >= large_from
    step_count = count if is_large else count - 1
    done = 0
    while done < step_count:
        block = _block_size(done + 1 if is_large else count - done)
        steps = np.arange(done, min(done + block, step_count))
        if is_large:
            targets = (twister.double_words(len(steps)) % (steps + 1).astype(np.uint64)).astype(np.int64)
        else:
            targets = steps + twister.words(len(steps)).astype(np.uint32) % (count - steps).astype(np.uint32)
        _swap_in_turn(order, done, targets)
        done += len(steps)
    return order.astype(np.int64)


def python_permutation(twister: Twister, count: int) -> Ints:
    """Return what `random.shuffle` makes of 0, 1, 2... It works from the last item down, so this mirrors it."""
    order: NDArray[Any] = np.arange(count, dtype=index_type(count))
    done = 0
    while count - done > 1:
        draws = _draw_below(twister, count - done)
        _swap_in_turn(order, done, count - 1 - draws)
        done += len(draws)
    mirrored: Ints = count - 1 - order[::-1].astype(np.int64)
    return mirrored


def _draw_below(twister: Twister, limit: int) -> Ints:
    """Return Python's next few draws below `limit`, `limit` - 1, and so on. It rejects a word that is too large."""
    bits = limit.bit_length()
    # Taking no more words than there are steps left at this bit length ensures that none is drawn too early.
    steps_at_this_length = limit - (1 << bits - 1) + 1
    words = twister.words(min(_block_size(limit), steps_at_this_length, limit - 1))
    draws: Ints = (words >> np.uint64(32 - bits)).astype(np.int64)
    # A draw's limit depends on how many were kept before it, so the test is repeated until nothing changes.
    is_kept = draws < limit
    while True:
        kept_before: Ints = np.cumsum(is_kept) - is_kept
        is_still_kept = draws < limit - kept_before
        if np.array_equal(is_kept, is_still_kept):
            return draws[is_kept]
        is_kept = is_still_kept


def _block_size(spread: int) -> int:
    """Return a number of swaps of which few collide, when their targets are spread over so many places."""
    return max(64, 4 * math.isqrt(spread))


def _swap_in_turn(order: NDArray[Any], first: int, targets: Ints) -> None:
    """Swap positions `first`, `first + 1`, ... with their targets, as if one after another.

    Swaps that touch no place of another swap are made all at once, and the few others one by one.
    """
    steps = np.arange(first, first + len(targets))
    step_bits = len(targets).bit_length()
    by_target = np.sort(targets << step_bits | steps - first)
    repeats = np.flatnonzero(by_target[1:] >> step_bits == by_target[:-1] >> step_bits)
    targets_a_step = (targets >= first) & (targets < first + len(targets))
    collides = targets_a_step.copy()
    collides[targets[targets_a_step] - first] = True
    collides[by_target[np.append(repeats, repeats + 1)] & (1 << step_bits) - 1] = True

    free_steps = steps[~collides]
    free_targets = targets[~collides]
    order[free_steps], order[free_targets] = order[free_targets], order[free_steps]
    for step, target in zip(steps[collides].tolist(), targets[collides].tolist(), strict=True):
        order[step], order[target] = order[target], order[step]
