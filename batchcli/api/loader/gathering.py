"""The fast path: batches cut straight from whole columns, with one `take` for many batches and no sample made."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from batchcli.api.data.collate import as_tensors
from batchcli.api.data.datasets import BatchMaker, Columnar, Subset, TensorDataset, inherits, is_stock
from batchcli.api.data.nesting import NUMERIC_KINDS, holds_tensor, is_tensor, view_as_array
from batchcli.api.data.storage import is_lazy
from batchcli.core.arrays import Ints
from batchcli.core.arrow_types import working_type
from batchcli.core.plan import Batches

# A block of batches is small enough to stay in the cache. This is also the most of a column that a batch keeps alive.
_BLOCK_BYTES = 256 << 10

# Given a block of batches, a cutter returns one column's share of each batch.
Cutter = Callable[[Batches], Iterable[Any]]


@dataclass(frozen=True)
class Gatherer:
    """Gives the batches that `default_collate` would make of a dataset's samples, without making the samples."""

    cut: Cutter
    columns: list[Any]
    subset: Ints | None = None  # the dataset's rows among those of the columns, or None for all

    def __len__(self) -> int:
        first = self.columns[0] if self.subset is None else self.subset
        return int(first.shape[0] if is_lazy(first) else len(first))

    def covers(self, rows: Any) -> bool:
        """Tell whether these keys are all rows of the dataset. Other keys are for the dataset to find or refuse."""
        is_integers = rows.ndim == 1 and rows.dtype.kind == "i"
        return is_integers and (not len(rows) or (-len(self) <= rows.min() and rows.max() < len(self)))

    def gather_batches(self, batches: Batches) -> Iterator[Any]:
        return cut_in_blocks(
            self.cut, replace(batches, rows=self.find_source_rows(batches.rows)), self.columns
        )

    def gather_batch(self, rows: Ints) -> Any:
        (batch,) = self.cut(Batches(self.find_source_rows(rows), np.array([0, len(rows)])))
        return batch

    def find_source_rows(self, rows: Ints) -> Ints:
        return rows if self.subset is None else self.subset[rows]


def make_gatherer(dataset: Any, output: str | None) -> Gatherer | None:
    """Return a gatherer if the dataset's own type says that its samples are rows of arrays, and otherwise None."""
    if _fetches_like(dataset, Subset):
        parent_gatherer = make_gatherer(dataset.dataset, output)
        rows = None if parent_gatherer is None else keys_to_array(dataset.indices)
        if parent_gatherer is None or rows is None or not parent_gatherer.covers(rows):
            return None
        return replace(parent_gatherer, subset=parent_gatherer.find_source_rows(rows))
    is_table = inherits(dataset, Columnar)
    if is_table:
        nested_columns = dataset._get_columns(output)
        output = output or ("torch" if dataset._gives_tensors else None)
    elif _fetches_like(dataset, TensorDataset):
        nested_columns = tuple(dataset.tensors)
    else:
        nested_columns = dataset if _is_numeric(dataset) else None
    columns = [] if nested_columns is None else list(_list_leaves(nested_columns))
    if not columns or not (is_table or all(map(_is_numeric, columns))):
        return None
    cut_batches = _make_tree_cutter(nested_columns, output == "torch" or holds_tensor(nested_columns), list)
    return Gatherer(cut_batches, columns, dataset._indices if is_table else None)


def _fetches_like(dataset: Any, our_class: type) -> bool:
    return is_stock(dataset, our_class, "__getitem__", "__getitems__")


def keys_to_array(keys: Any) -> Any:
    """Return a range, an array, a tensor or a list of integers as an array. Return None for any other keys."""
    if isinstance(keys, range):
        return np.arange(keys.start, keys.stop, keys.step)
    if is_tensor(keys):
        return keys.numpy(force=True)
    if isinstance(keys, np.ndarray):
        return keys
    is_integers = isinstance(keys, list | tuple) and {int, np.int64, np.int32}.issuperset(map(type, keys))
    return np.array(keys) if is_integers else None


def _is_numeric(column: Any) -> bool:
    if type(column) in (np.ndarray, np.memmap):
        return column.ndim > 0 and column.dtype.kind in NUMERIC_KINDS and column.dtype.isnative
    is_plain_tensor = is_tensor(column) and type(column).__name__ == "Tensor"
    return is_plain_tensor and column.layout == sys.modules["torch"].strided


def _list_leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, tuple | dict):
        for branch in tree.values() if isinstance(tree, dict) else tree:
            yield from _list_leaves(branch)
    else:
        yield tree


def cut_side_by_side(cutters: list[Cutter], block: Batches) -> Iterator[tuple[Any, ...]]:
    return zip(*[cut(block) for cut in cutters], strict=True)


def _make_tree_cutter(tree: Any, to_tensors: bool, text_type: type) -> Cutter:
    """Return a cutter for nested columns. Collation leaves text in a tuple inside a tuple, and else in a list."""
    if isinstance(tree, tuple):
        fields = [_make_tree_cutter(branch, to_tensors, tuple) for branch in tree]
        return lambda block: map(list, cut_side_by_side(fields, block))
    if isinstance(tree, dict):
        fields = [_make_tree_cutter(branch, to_tensors, list) for branch in tree.values()]
        return lambda block: (
            dict(zip(tree, batch, strict=True)) for batch in cut_side_by_side(fields, block)
        )
    if isinstance(tree, BatchMaker):
        return _cut_batch_by_batch(
            lambda rows: _imitate_collation(tree.make_batch(rows), to_tensors), len(tree)
        )
    if (isinstance(tree, np.ndarray) or is_lazy(tree)) and tree.dtype.kind not in NUMERIC_KINDS:
        return lambda block: map(text_type, _cut_array(tree, block))
    return make_cutter(tree, to_tensors)


def _imitate_collation(batch: Any, to_tensors: bool) -> Any:
    batch = list(batch) if type(batch) is tuple else batch
    return as_tensors(batch) if to_tensors else batch


def make_cutter(column: Any, to_tensors: bool = False) -> Cutter:
    """Return a cutter whose batches are of the column's own kind, and share no memory with it or with each other."""
    if is_tensor(column):
        array = view_as_array(column)
        if array is not None:
            return make_cutter(array, to_tensors=True)
        return _cut_batch_by_batch(column.__getitem__, len(column))
    if type(column) in (np.ndarray, np.memmap) or is_lazy(column):
        cut = partial(_cut_array, column if is_lazy(column) else np.asarray(column))
        if to_tensors:
            return lambda block: map(sys.modules["torch"].from_numpy, cut(block))
        return cut
    if isinstance(column, pa.Table | pa.RecordBatch | pa.Array | pa.ChunkedArray):
        return _cut_batch_by_batch(_make_arrow_take(column), len(column))
    return _cut_batch_by_batch(
        column.take if hasattr(column, "iloc") else column.__getitem__, column.shape[0]
    )


def _make_arrow_take(column: Any) -> Callable[[Ints], Any]:
    """Return a function that takes rows from an Arrow table or array, and keeps its type."""
    if isinstance(column, pa.Table | pa.ChunkedArray):
        # Each `take` would otherwise join the chunks anew.
        combined = column.combine_chunks()
        column = pa.chunked_array([combined]) if isinstance(combined, pa.Array) else combined
    try:
        column.take(np.zeros(min(len(column), 1), np.int64))
    except pa.ArrowNotImplementedError:
        # The view types that polars exports have no `take`.
        if hasattr(column, "schema"):
            original_type = column.schema
            takeable_type = pa.schema(field.with_type(working_type(field.type)) for field in original_type)
        else:
            original_type = column.type
            takeable_type = working_type(original_type)
        takeable_column = column.cast(takeable_type)
        return lambda rows: takeable_column.take(rows).cast(original_type)
    take: Callable[[Ints], Any] = column.take
    return take


def _cut_batch_by_batch(take: Callable[[Ints], Any], count: int) -> Cutter:
    # The remainder is a new array, which a pandas index may keep. It also has no negative row, which Arrow refuses.
    # Unlike a generator, `map` goes on after a batch has raised.
    return lambda block: map(lambda rows: take(rows % count), block.each())  # noqa: C417


def _cut_array(array: Any, block: Batches) -> Iterable[Any]:
    """Gather the rows of a block of batches from an array in one step, and return an array for each batch."""
    if is_lazy(array):
        block_rows = array.take(block.rows % array.shape[0])
        if len(block) > 1 and (block_rows.nbytes > _BLOCK_BYTES or block_rows.dtype == object):
            # Each batch is a copy, since a view would keep the whole large block in memory.
            return (block_rows[start:stop].copy() for start, stop in pairwise(block.bounds.tolist()))
    elif array.flags.c_contiguous and array.flags.aligned:
        # `take` is faster than indexing, but would first copy the whole of any other array.
        block_rows = array.take(block.rows, 0)
    else:
        block_rows = np.ascontiguousarray(array[block.rows])
    if len(block) == 1:
        return [block_rows]
    sizes = block.sizes
    if (sizes == sizes[0]).all():
        # Iterating over an array makes views faster than slicing does.
        views: Iterable[Any] = block_rows.reshape(len(block), sizes[0], *array.shape[1:])
        return views
    return [block_rows[start:stop] for start, stop in pairwise(block.bounds.tolist())]


def cut_in_blocks(cut: Cutter, batches: Batches, columns: Sequence[Any]) -> Iterator[Any]:
    """Yield each batch, gathering as many at once as suits the widest column."""
    arrays = [column for column in columns if hasattr(column, "shape")]
    row_bytes = max([8, *(getattr(array, "nbytes", 0) // max(array.shape[0], 1) for array in arrays)])
    block_rows = min(
        (array.block_rows for array in arrays if is_lazy(array)), default=_BLOCK_BYTES // row_bytes
    )
    step = max(1, block_rows // int(batches.sizes.max(initial=1)))
    blocks = (batches.between(start, start + step) for start in range(0, len(batches), step))
    return chain.from_iterable(map(cut, blocks))
