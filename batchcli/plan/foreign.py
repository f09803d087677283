"""Other libraries' orders, bit for bit. Their streams run on from epoch to epoch, so each is a generator."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from batchcli.core.arrays import Floats, Ints
from batchcli.plan.rng import locate, ordered_bits, stable_argsort
from batchcli.plan.twister import Twister, python_permutation, torch_permutation, torch_permutation_words


def shuffles(rng: str, seed: int, count: int, first_epoch: int) -> Iterator[Ints]:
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
    """A DataLoader draws its workers' seed first, and its sampler a second permutation that is never used."""
    twister, words = Twister.like_torch(seed), torch_permutation_words(count)
    twister.skip(first_epoch * (2 + 2 * words))
    while True:
        twister.skip(2)
        yield torch_permutation(twister, count)
        twister.skip(words)


def distributed_shuffles(seed: int, count: int, first_epoch: int) -> Iterator[Ints]:
    return (
        torch_permutation(Twister.like_torch(seed + epoch), count) for epoch in itertools.count(first_epoch)
    )


def torch_random_rows(twister: Twister, count: int, draws: int, replacement: bool) -> Ints:
    """One pass of RandomSampler."""
    if replacement:
        words = twister.words(draws) if count < 2**28 else twister.wides(draws)
        return (words % np.uint64(count)).astype(np.int64)
    return np.concatenate([torch_permutation(twister, count) for _ in range(draws // count + 1)])[:draws]


def torch_weighted_rows(twister: Twister, weights: Floats, draws: int, replacement: bool) -> Ints:
    """One pass of WeightedRandomSampler."""
    if replacement and draws > 1:
        running = np.cumsum(weights if weights.max() < 1e290 else weights / weights.max())
        return locate(running / running[-1], twister.units(draws), "left")
    with np.errstate(divide="ignore", over="ignore", invalid="ignore"):
        scores = np.where(weights > 0, weights / -np.log1p(-twister.units(len(weights))), -1)
    return stable_argsort(ordered_bits(-scores))[:draws]


def torch_split_sizes(count: int, shares: Sequence[float]) -> list[int]:
    """As random_split: each share is floored, and the rows left over are dealt from the first split on."""
    sizes = [math.floor(count * share) for share in shares]
    for nth in range(count - sum(sizes)):
        sizes[nth % len(sizes)] += 1
    return sizes


def torch_passes(seed: int, first_epoch: int, one_pass: Callable[[Twister], Ints]) -> Iterator[Ints]:
    return itertools.islice(map(one_pass, itertools.repeat(Twister.like_torch(seed))), first_epoch, None)
