"""Samples and batches as trees: containers, with arrays and other values as leaves."""

import copy
import sys
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np

from batchcli.core.errors import OutputError

NUMERIC_KINDS = "biufc"
_SCALARS = frozenset({int, float, bool, str, bytes, type(None)})


def is_tensor(value: object) -> bool:
    """Tell without importing torch: if nobody has imported it, nothing is a tensor."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_namedtuple(value: object) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def rebuild_mapping(model: Mapping[Any, Any], items: dict[Any, Any]) -> Any:
    """Return `items` as a mapping of the model's type, or as they are if that type can't be built."""
    if type(model) is dict:
        return items
    try:
        if not isinstance(model, MutableMapping):
            return type(model)(items)  # type: ignore[call-arg]
        # A copy keeps what a constructor would not take, such as a default factory. A wrapper's shallow copy
        # may share its inner dict with the sample, which the update would then overwrite.
        result = copy.copy(model) if isinstance(model, dict) else copy.deepcopy(model)
        result.update(items)
    except TypeError:
        return items
    return result


def map_leaves(change: Callable[[Any], Any], tree: Any, tuple_type: type = tuple) -> Any:
    """Return a tree of new containers, with `change` applied to each array or object.

    Python's scalars stay as they are, and plain tuples become `tuple_type`.
    """
    if type(tree) in _SCALARS:
        return tree
    if isinstance(tree, list | tuple):
        is_flat = _SCALARS.issuperset(map(type, tree))
        items = list(tree) if is_flat else [map_leaves(change, branch, tuple_type) for branch in tree]
        if is_namedtuple(tree):
            return type(tree)(*items)
        return items if isinstance(tree, list) else tuple_type(items)
    if isinstance(tree, Mapping):
        branches = {key: map_leaves(change, branch, tuple_type) for key, branch in tree.items()}
        return rebuild_mapping(tree, branches)
    return change(tree)


def holds_tensor(tree: Any) -> bool:
    if isinstance(tree, list | tuple):
        return not _SCALARS.issuperset(map(type, tree)) and any(map(holds_tensor, tree))
    return any(map(holds_tensor, tree.values())) if isinstance(tree, Mapping) else is_tensor(tree)


def copy_leaf(leaf: Any) -> Any:
    """Return a copy of an array, a tensor, a frame, a bytearray or a set, and any other value as it is."""
    pandas = sys.modules.get("pandas")
    is_pandas = pandas is not None and isinstance(leaf, pandas.DataFrame | pandas.Series)
    if is_pandas or isinstance(leaf, np.ndarray | np.void | bytearray | set):
        return leaf.copy()
    return leaf.clone() if is_tensor(leaf) else leaf


def view_as_array(tensor: Any) -> Any:
    """Return a tensor's memory as an array, or None if an array can't stand for the tensor."""
    if type(tensor) is not sys.modules["torch"].Tensor or tensor.requires_grad:
        return None
    try:
        return tensor.numpy()
    except (TypeError, RuntimeError):
        return None


def split_into_samples(batch: Any, count: int) -> list[Any]:
    """Return the `count` samples that collate to this batch. A tuple or a mapping holds columns."""
    if isinstance(batch, Mapping):
        columns = {key: split_into_samples(column, count) for key, column in batch.items()}
        samples = ({key: column[row] for key, column in columns.items()} for row in range(count))
        return [rebuild_mapping(batch, sample) for sample in samples]
    if isinstance(batch, tuple):
        rows = zip(*(split_into_samples(column, count) for column in batch), strict=True)
        return [type(batch)(*row) for row in rows] if is_namedtuple(batch) else list(rows)
    if not hasattr(batch, "__len__") or getattr(batch, "ndim", None) == 0 or len(batch) != count:
        raise OutputError(
            f"transform must return an array of the batch's {count:,} rows, or a tuple or a dict of those"
        )
    return list(batch)
