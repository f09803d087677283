"""The random and weighted samplers, in the native order."""

from typing import Literal

import numpy as np

from batchcli.core.arrays import Floats, Ints
from batchcli.plan.rng import Purpose, Rng, Words, narrowed, stable_argsort, units


def random_rows(count: int, draws: int, replacement: bool, rng: Rng) -> Ints:
    """Without replacement: the start of the epoch's shuffle, and of further ones if that is not enough."""
    if replacement:
        return (rng.words(Purpose.DRAW, draws) % np.uint64(count)).astype(np.int64)
    passes = -(-draws // count)
    if passes == 1:
        return narrowed(rng.permutation(Purpose.SHUFFLE, count))[:draws]
    words = rng.words(Purpose.SHUFFLE, passes * count)
    return np.argsort(words.reshape(passes, count), axis=1, kind="stable").ravel()[:draws]


def weighted_rows(weights: Floats, draws: int, replacement: bool, rng: Rng) -> Ints:
    candidates = np.flatnonzero(weights)
    if replacement:
        # Scaled, so that huge weights do not overflow their sum.
        running = np.cumsum(weights[candidates] / weights.max())
        found = locate(running, units(rng.words(Purpose.DRAW, draws)) * running[-1], "right")
        return candidates[np.minimum(found, len(candidates) - 1)]
    # Each row runs an exponential race at the speed of its weight.
    with np.errstate(divide="ignore"):
        times = np.log(-np.log1p(-units(rng.words(Purpose.DRAW, len(candidates))))) - np.log(
            weights[candidates]
        )
    return candidates[stable_argsort(ordered_bits(times))[:draws]]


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
