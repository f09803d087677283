"""Classes and groups that several columns make together."""

from collections.abc import Callable

import numpy as np

from batchcli.core import compute as pc
from batchcli.core import text
from batchcli.core.arrays import Ints
from batchcli.plan.keys import Categories


def numbered(numbers: Ints, name_of: Callable[[int], object]) -> Categories:
    """`name_of` takes one of the `numbers`."""
    encoded = pc.dictionary_encode(text.from_numpy(numbers))
    distinct = encoded.dictionary.to_numpy()
    codes = encoded.indices.to_numpy().astype(np.int64)
    return Categories(codes, len(distinct), lambda it: name_of(int(distinct[it])))


def crossed(first: Categories, second: Categories) -> Categories:
    """A class for each pair that occurs."""
    count, names = second.count, (first.name_of, second.name_of)
    return numbered(
        first.codes * count + second.codes, lambda it: f"{names[0](it // count)}, {names[1](it % count)}"
    )


def linked(first: Categories, second: Categories) -> Categories:
    """Groups of the first that share one of the second become one, and so on along any chain."""
    roots, one_of = np.arange(first.count), np.full(second.count, first.count)
    np.minimum.at(one_of, second.codes, first.codes)
    low, high = one_of[second.codes], first.codes
    while (apart := low != high).any():
        low, high = np.minimum(low, high)[apart], np.maximum(low, high)[apart]
        np.minimum.at(roots, high, low)
        while not np.array_equal(roots, higher_up := roots[roots]):
            roots = higher_up
        low, high = roots[low], roots[high]
    return numbered(roots[first.codes], first.name_of)
