"""Copies rows into the order of a plan, and cells between columns and rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchcli.kernel.abi import PADDING, Allocate, Bytes, Ints, Texts, allocate
from batchcli.kernel.library import run

_VIEW_BYTES = 16
LONGEST_VIEWED = 2**31 - 1


def make_views(texts: Texts) -> Bytes:
    """Return Arrow's string views of the texts, with the texts' own buffer as buffer 0."""
    assert texts.offsets[-1] <= LONGEST_VIEWED
    views = allocate(_VIEW_BYTES * len(texts))
    run("make_views", texts.struct, views)
    return views


def take_text(views: NDArray[Any], addresses: Ints, rows: Ints, allocate: Allocate = allocate) -> Texts:
    """Copy the strings at `rows` out of Arrow string views that have no nulls.

    `addresses` locate the views' buffers.
    """
    rows = _check_rows(rows, views.nbytes // _VIEW_BYTES)
    taken = np.empty((len(rows), _VIEW_BYTES), np.uint8)
    offsets = np.empty(len(rows) + 1, np.int64)
    run("take_views", views, rows, len(rows), taken, offsets)
    data = allocate(int(offsets[-1]) + PADDING)
    run("copy_views", taken, len(rows), addresses, data)
    return Texts(data, offsets)


def take_fixed(matrix: Bytes, rows: Ints, allocate: Allocate = allocate) -> Bytes:
    """Return `matrix[rows]`, for a matrix of bytes."""
    rows = _check_rows(rows, len(matrix))
    width = matrix.shape[1]
    taken = allocate(len(rows) * width)
    run("take_fixed", matrix, width, rows, len(rows), taken)
    return taken.reshape(len(rows), width)


def move_cells(moves: Sequence[tuple[NDArray[Any], NDArray[Any]]]) -> None:
    """Do `target[:] = source` for each pair of source and target. All are vectors of one length, with any strides."""
    count = len(moves[0][0])
    assert all(
        source.shape == target.shape == (count,) and source.itemsize == target.itemsize
        for source, target in moves
    )
    structs = [
        (source.ctypes.data, *source.strides, target.ctypes.data, *target.strides, source.itemsize)
        for source, target in moves
    ]
    run("move_cells", np.array(structs, np.int64), len(moves), count)


def _check_rows(rows: Ints, count: int) -> Ints:
    """Return the row numbers as contiguous int64, and raise an IndexError if one is not below `count`."""
    rows = np.ascontiguousarray(rows, np.int64)
    # As an unsigned number, a negative row is too large as well.
    if len(rows) and rows.view(np.uint64).max() >= count:
        raise IndexError(f"a row is not among the {count} that there are")
    return rows
