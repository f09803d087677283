"""The fast path: datasets that are only arrays, whose batches can be cut from them with no sample made."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from batchcli.api.data.collate import NUMERIC_KINDS
from batchcli.api.data.datasets import Columnar, Subset, TensorDataset, inherits, torch_class
from batchcli.api.data.nesting import holds_tensor, is_tensor
from batchcli.api.loader.cutting import Cutter, cut_array, cutter, in_blocks
from batchcli.core.arrays import Ints
from batchcli.core.plan import Batches

_GETTERS = ("__getitem__", "__getitems__")


@dataclass(frozen=True)
class Gatherer:
    """Gives what `default_collate` would make of a dataset's samples, without making them."""

    cut: Cutter
    columns: list[Any]
    subset: Ints | None = None

    def __len__(self) -> int:
        return len(self.columns[0] if self.subset is None else self.subset)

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
    if inherits(dataset, Subset, *_GETTERS) or inherits(dataset, torch_class("Subset"), *_GETTERS):
        whole = gatherer(dataset.dataset, output)
        rows = None if whole is None else as_rows(dataset.indices)
        if whole is None or rows is None or not whole.covers(rows):
            return None
        return replace(whole, subset=whole._source_rows(rows))
    is_table = isinstance(dataset, Columnar)
    if is_table:
        tree = dataset._columns(output)
    elif inherits(dataset, TensorDataset, *_GETTERS) or inherits(
        dataset, torch_class("TensorDataset"), *_GETTERS
    ):
        tree = tuple(dataset.tensors)
    else:
        tree = dataset
        if not _is_numeric(tree):
            return None
    columns = [] if tree is None else list(_leaves(tree))
    if not columns or not (is_table or all(map(_is_numeric, columns))):
        return None
    return Gatherer(_tree_cutter(tree, output == "torch" or holds_tensor(tree), list), columns)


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
    return (
        is_tensor(column)
        and type(column).__name__ == "Tensor"
        and column.layout == sys.modules["torch"].strided
    )


def _leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, tuple | dict):
        for branch in tree.values() if isinstance(tree, dict) else tree:
            yield from _leaves(branch)
    else:
        yield tree


def _tree_cutter(tree: Any, to_tensors: bool, sequence: type) -> Cutter:
    """Collation leaves text in a `sequence`: a tuple inside a tuple, and otherwise a list."""
    if isinstance(tree, tuple):
        fields = [_tree_cutter(it, to_tensors, tuple) for it in tree]
        return lambda block: map(list, zip(*[it(block) for it in fields], strict=True))
    if isinstance(tree, dict):
        by_position = [_tree_cutter(it, to_tensors, list) for it in tree.values()]
        return lambda block: (
            dict(zip(tree, values, strict=True))
            for values in zip(*[it(block) for it in by_position], strict=True)
        )
    if isinstance(tree, np.ndarray) and tree.dtype.kind not in NUMERIC_KINDS:
        return lambda block: map(sequence, cut_array(tree, block))
    return cutter(tree, to_tensors)
