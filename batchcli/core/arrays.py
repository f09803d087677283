"""NumPy arrays of positions, bounds and flags."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Bytes: TypeAlias = NDArray[np.uint8]
Ints: TypeAlias = NDArray[np.int64]
Mask: TypeAlias = NDArray[np.bool_]
Floats: TypeAlias = NDArray[np.float64]


def bounds_of(sizes: Ints) -> Ints:
    bounds = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=bounds[1:])
    return bounds


def positions_within(sizes: Ints) -> Ints:
    """0, 1, 2, ... anew for each of the sizes."""
    bounds = bounds_of(sizes)
    positions: Ints = np.arange(bounds[-1]) - np.repeat(bounds[:-1], sizes)
    return positions


def index_type(count: int) -> type[np.signedinteger[Any]]:
    """The narrowest that can number so many."""
    return np.int32 if count < 2**31 else np.int64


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


def cuts_by(running: Ints, most: int, most_items: int | None = None) -> list[int]:
    """Bounds of the longest stretches whose share of a running total is within `most`, or that are one item."""
    cuts = [0]
    while (start := cuts[-1]) < len(running) - 1:
        stop = max(start + 1, int(running.searchsorted(running[start] + most, "right")) - 1)
        cuts.append(min(stop, start + most_items) if most_items else stop)
    return cuts


def mask_of(rows: Ints, start: int, stop: int) -> Mask:
    """For each position from `start` up to `stop`, whether it is among `rows`, which ascend."""
    mask = np.zeros(stop - start, np.bool_)
    mask[rows[rows.searchsorted(start) : rows.searchsorted(stop)] - start] = True
    return mask
