"""Small NumPy routines on row positions, masks and bounds.

"Bounds" divide items into consecutive groups: group i is `items[bounds[i]:bounds[i + 1]]`.
"""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Bytes: TypeAlias = NDArray[np.uint8]
Ints: TypeAlias = NDArray[np.int64]
Mask: TypeAlias = NDArray[np.bool_]
Floats: TypeAlias = NDArray[np.float64]


def bounds_of(sizes: Ints) -> Ints:
    """Return the bounds of consecutive groups with these sizes: [2, 3] gives [0, 2, 5]."""
    bounds = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=bounds[1:])
    return bounds


def positions_within(sizes: Ints) -> Ints:
    """Return each item's position in its group, for groups with these sizes: [2, 3] gives [0, 1, 0, 1, 2]."""
    bounds = bounds_of(sizes)
    positions: Ints = np.arange(bounds[-1]) - np.repeat(bounds[:-1], sizes)
    return positions


def index_type(count: int) -> type[np.signedinteger[Any]]:
    """Return the narrowest integer type that can number `count` items."""
    return np.int32 if count < 2**31 else np.int64


def sort_by_code(codes: Ints, rows: Ints | None = None) -> Ints:
    """Return `rows` (by default, all positions) stably sorted by `codes[row]`. No code may be negative."""
    keys = codes if rows is None else codes[rows]
    position_bits = len(keys).bit_length()
    largest = int(keys.max(initial=0))
    if largest < 1 << 8:
        order = np.argsort(keys.astype(np.uint8), kind="stable")
    elif largest.bit_length() + position_bits < 64:
        # A plain sort of each key with its position in the low bits is much faster than a stable argsort.
        order = keys << position_bits
        order |= np.arange(len(keys))
        order.sort()
        order &= (1 << position_bits) - 1
    else:
        order = np.argsort(keys, kind="stable")
    return order if rows is None else rows[order]


def cut_by_size(running_total: Ints, most: int, most_items: int | None = None) -> list[int]:
    """Return the bounds that cut items into the longest groups whose total size is at most `most`.

    `running_total[i]` is the size of all items before item i. An item that is too large makes a group of its own.
    """
    item_count = len(running_total) - 1
    bounds = [0]
    while bounds[-1] < item_count:
        start = bounds[-1]
        stop = int(running_total.searchsorted(running_total[start] + most, "right")) - 1
        stop = max(stop, start + 1)
        bounds.append(min(stop, start + most_items) if most_items else stop)
    return bounds


def mask_of(rows: Ints, start: int, stop: int) -> Mask:
    """Return, for each position from `start` up to `stop`, whether it is among `rows`, which must ascend."""
    mask = np.zeros(stop - start, np.bool_)
    mask[rows[rows.searchsorted(start) : rows.searchsorted(stop)] - start] = True
    return mask


def link_pairs(roots: Ints, firsts: Ints, seconds: Ints) -> Ints:
    """Merge the groups of each pair of items, and return each item's new root: the lowest item of its group.

    This is a vectorised union-find. `roots` has each item's root so far.
    """
    roots = roots.copy()
    while True:
        low = np.minimum(roots[firsts], roots[seconds])
        high = np.maximum(roots[firsts], roots[seconds])
        is_apart = low != high
        if not is_apart.any():
            return roots
        firsts = low[is_apart]
        seconds = high[is_apart]
        np.minimum.at(roots, seconds, firsts)
        roots = _follow_to_roots(roots)


def _follow_to_roots(parents: Ints) -> Ints:
    """Return the root of each node in a forest, where a root is its own parent."""
    while True:
        grandparents = parents[parents]
        if np.array_equal(parents, grandparents):
            return parents
        parents = grandparents
