"""The fast path: batches cut straight from whole columns, with one `take` for many batches and no sample made."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from batchcli.api.data.datasets import Columnar, Subset, Taken, TensorDataset, is_stock
from batchcli.api.data.nesting import NUMERIC_KINDS, holds_tensor, is_tensor, viewed_as_array
from batchcli.api.data.outputs import as_tensors
from batchcli.api.data.storage import is_lazy
from batchcli.core.arrays import Ints
from batchcli.core.arrow_types import working_type
from batchcli.core.plan import Batches

# Small enough to stay in the cache. It is also the most that a small batch keeps alive of each column.
_BLOCK_BYTES = 256 << 10
_FETCHING = ("__getitem__", "__getitems__")

# A column's share of each batch in a block.
Cutter = Callable[[Batches], Iterable[Any]]


@dataclass(frozen=True)
class Gatherer:
    """Gives what `default_collate` would make of a dataset's samples, without making them."""

    cut: Cutter
    columns: list[Any]
    subset: Ints | None = None

    def __len__(self) -> int:
        first = self.columns[0] if self.subset is None else self.subset
        return int(first.shape[0] if is_lazy(first) else len(first))

    def covers(self, rows: Any) -> bool:
        """Any other key is left to the dataset, to find or to refuse."""
        is_integers = rows.ndim == 1 and rows.dtype.kind == "i"
        return is_integers and (not len(rows) or (-len(self) <= rows.min() and rows.max() < len(self)))

    def batches(self, batches: Batches) -> Iterator[Any]:
        return in_blocks(self.cut, replace(batches, rows=self._source_rows(batches.rows)), self.columns)

    def batch(self, rows: Ints) -> Any:
        (batch,) = self.cut(Batches(self._source_rows(rows), np.array([0, len(rows)])))
        return batch

    def _source_rows(self, rows: Ints) -> Ints:
        return rows if self.subset is None else self.subset[rows]


def gatherer(dataset: Any, output: str | None) -> Gatherer | None:
    """None for a dataset that has code of its own between its arrays and its samples."""
    if is_stock(dataset, Subset, *_FETCHING):
        whole = gatherer(dataset.dataset, output)
        rows = None if whole is None else as_rows(dataset.indices)
        if whole is None or rows is None or not whole.covers(rows):
            return None
        return replace(whole, subset=whole._source_rows(rows))
    is_table = isinstance(dataset, Columnar)
    if is_table:
        tree = dataset._columns(output)
        output = output or ("torch" if dataset._gives_tensors else None)
    elif is_stock(dataset, TensorDataset, *_FETCHING):
        tree = tuple(dataset.tensors)
    else:
        tree = dataset if _is_numeric(dataset) else None
    columns = [] if tree is None else list(_leaves(tree))
    if not columns or not (is_table or all(map(_is_numeric, columns))):
        return None
    cut = _tree_cutter(tree, output == "torch" or holds_tensor(tree), list)
    return Gatherer(cut, columns, dataset._indices if is_table else None)


def as_rows(keys: Any) -> Any:
    """Keys as an array, which `Gatherer.covers` accepts only if they are integers."""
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


def _leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, tuple | dict):
        for branch in tree.values() if isinstance(tree, dict) else tree:
            yield from _leaves(branch)
    else:
        yield tree


def side_by_side(cutters: list[Cutter], block: Batches) -> Iterator[tuple[Any, ...]]:
    return zip(*[cut(block) for cut in cutters], strict=True)


def _tree_cutter(tree: Any, to_tensors: bool, sequence: type) -> Cutter:
    """Collation leaves text in a `sequence`: a tuple inside a tuple, and otherwise a list."""
    if isinstance(tree, tuple):
        fields = [_tree_cutter(it, to_tensors, tuple) for it in tree]
        return lambda block: map(list, side_by_side(fields, block))
    if isinstance(tree, dict):
        fields = [_tree_cutter(it, to_tensors, list) for it in tree.values()]
        return lambda block: (dict(zip(tree, it, strict=True)) for it in side_by_side(fields, block))
    if isinstance(tree, Taken):
        return _one_by_one(lambda rows: _as_collated(tree.batch(rows), to_tensors), len(tree))
    if (isinstance(tree, np.ndarray) or is_lazy(tree)) and tree.dtype.kind not in NUMERIC_KINDS:
        return lambda block: map(sequence, _cut_array(tree, block))
    return cutter(tree, to_tensors)


def _as_collated(batch: Any, to_tensors: bool) -> Any:
    batch = list(batch) if type(batch) is tuple else batch
    return as_tensors(batch) if to_tensors else batch


def cutter(column: Any, to_tensors: bool = False) -> Cutter:
    """The batches are of the column's own kind, and share no memory with it or with each other."""
    if is_tensor(column):
        array = viewed_as_array(column)
        if array is not None:
            return cutter(array, to_tensors=True)
        return _one_by_one(column.__getitem__, len(column))
    if type(column) in (np.ndarray, np.memmap) or is_lazy(column):
        arrays = partial(_cut_array, column if is_lazy(column) else np.asarray(column))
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
    return lambda block: (take(rows % count) for rows in block.each())


def _cut_array(array: Any, block: Batches) -> Iterable[Any]:
    if is_lazy(array):
        # The block is too large for a batch to keep it alive.
        window = array.take(block.rows % array.shape[0])
        return (window[start:stop].copy() for start, stop in pairwise(block.bounds.tolist()))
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


def in_blocks(cut: Cutter, batches: Batches, columns: Sequence[Any]) -> Iterator[Any]:
    widths = (getattr(it, "nbytes", 0) // max(it.shape[0], 1) for it in columns if hasattr(it, "shape"))
    rows = min((it.block_rows for it in columns if is_lazy(it)), default=_BLOCK_BYTES // max([8, *widths]))
    step = max(1, rows // int(batches.sizes.max(initial=1)))
    return chain.from_iterable(cut(batches.between(at, at + step)) for at in range(0, len(batches), step))
