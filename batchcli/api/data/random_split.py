"""`random_split`."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from batchcli.api.data.checks import whole_number
from batchcli.api.data.datasets import Subset
from batchcli.api.data.seeding import TorchDraws, drawn_seed, given_seed, is_torch_generator
from batchcli.core.arrays import sorted_by
from batchcli.core.options import refuse
from batchcli.plan.foreign import torch_split_sizes
from batchcli.plan.holdouts.random import assign_at_random
from batchcli.plan.keys import Keys
from batchcli.plan.rng import Rng
from batchcli.plan.twister import Twister, torch_permutation


def random_split(
    dataset: Any,
    lengths: Sequence[float],
    generator: Any = None,
    *,
    seed: int | None = None,
    rng: str = "native",
) -> list[Subset[Any]]:
    """Disjoint subsets of these lengths, or of these shares if they add up to 1.

    A seed picks the rows that `--splits` picks for the same lengths.

    >>> [len(it) for it in random_split(range(10), [0.8, 0.2], seed=0)]
    [8, 2]
    """
    seed, count = given_seed(seed, generator, rng), len(dataset)
    refuse(rng not in ("native", "torch"), f"rng={rng!r} has no such split to reproduce")
    sizes = np.array(_sizes(count, lengths), np.int64)
    seed = drawn_seed("random_split") if seed is None else seed
    if is_torch_generator(generator):
        order = TorchDraws(generator).permutation(count)
    elif rng == "torch":
        order = torch_permutation(Twister.like_torch(seed), count)
    else:
        order = sorted_by(assign_at_random(Keys(count), sizes, Rng(seed)))
    return [Subset(dataset, rows.tolist()) for rows in np.split(order, np.cumsum(sizes)[:-1])]


def _sizes(count: int, lengths: Sequence[float]) -> list[int]:
    total = sum(lengths)
    if not math.isclose(total, 1):
        refuse(total != count, f"the lengths add up to {total}, which is neither 1 nor the {count:,} samples")
        return [whole_number("a length", it) for it in lengths]
    refuse(not all(0 <= it <= 1 for it in lengths), f"each share must be from 0 to 1, not {list(lengths)}")
    sizes = torch_split_sizes(count, lengths)
    for at in (at for at, size in enumerate(sizes) if not size):
        warnings.warn(f"split {at} is empty: {count:,} samples are too few for its share", stacklevel=3)
    return sizes
