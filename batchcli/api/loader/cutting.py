"""Batches straight from whole columns: one `take` for a block of many batches, which is then cut up."""

import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from batchcli.api.data.nesting import is_tensor, viewed_as_array
from batchcli.core.arrays import Ints
from batchcli.core.arrow_types import working_type
from batchcli.core.plan import Batches

# Small enough to stay in the cache. It is also the most that a small batch keeps alive of each column.
BLOCK_BYTES = 256 << 10

# A column's share of each batch in a block.
Cutter = Callable[[Batches], Iterable[Any]]


def cutter(column: Any, to_tensors: bool = False) -> Cutter:
    """The batches are of the column's own kind, and share no memory with it or with each other."""
    if is_tensor(column):
        array = viewed_as_array(column)
        if array is not None:
            return cutter(array, to_tensors=True)
        return _one_by_one(column.__getitem__, len(column))
    if type(column) in (np.ndarray, np.memmap):
        arrays = partial(cut_array, np.asarray(column))
        if to_tensors:
            return lambda block: map(sys.modules["torch"].from_numpy, arrays(block))
        return arrays
    if isinstance(column, pa.Table | pa.RecordBatch | pa.Array | pa.ChunkedArray):
        return _one_by_one(_arrow_take(column), len(column))
    return _one_by_one(column.take if hasattr(column, "iloc") else column.__getitem__, column.shape[0])


def _arrow_take(column: Any) -> Callable[[Ints], Any]:
    if isinstance(column, pa.Table | pa.ChunkedArray):
        # Each `take` would otherwise join the chunks anew.
        whole = column.combine_chunks()
        column = pa.chunked_array([whole]) if isinstance(whole, pa.Array) else whole
    try:
        column.take(np.zeros(min(len(column), 1), np.int64))
    except pa.ArrowNotImplementedError:
        # Views, as polars exports, have no `take`.
        if hasattr(column, "schema"):
            own, plain = column.schema, pa.schema(it.with_type(working_type(it.type)) for it in column.schema)
        else:
            own, plain = column.type, working_type(column.type)
        column = column.cast(plain)
        return lambda rows: column.take(rows).cast(own)
    take: Callable[[Ints], Any] = column.take
    return take


def _one_by_one(take: Callable[[Ints], Any], count: int) -> Cutter:
    # The remainder is a new array, which a pandas index may keep, and has no negative row, which Arrow refuses.
    return lambda block: (
        take(block.rows[start:stop] % count) for start, stop in pairwise(block.bounds.tolist())
    )


def cut_array(array: Any, block: Batches) -> Iterable[Any]:
    # `take` is the faster, but first copies the whole of an array that is not contiguous.
    is_plain = array.flags.c_contiguous and array.flags.aligned
    taken = array.take(block.rows, 0) if is_plain else np.ascontiguousarray(array[block.rows])
    if len(block) == 1:
        return [taken]
    sizes = block.sizes
    if (sizes == sizes[0]).all():
        # Iterating over an array makes views faster than slicing does.
        views: Iterable[Any] = taken.reshape(len(block), sizes[0], *array.shape[1:])
        return views
    return [taken[start:stop] for start, stop in pairwise(block.bounds.tolist())]


def in_blocks(cut: Cutter, batches: Batches, columns: Iterable[Any]) -> Iterator[Any]:
    row_bytes = max(
        (getattr(it, "nbytes", 0) // max(it.shape[0], 1) for it in columns if hasattr(it, "shape")), default=0
    )
    step = max(1, BLOCK_BYTES // max(row_bytes, 8) // int(batches.sizes.max(initial=1)))
    return chain.from_iterable(cut(batches.between(at, at + step)) for at in range(0, len(batches), step))
