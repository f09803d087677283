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
    """Never imports torch: if nobody has, nothing is a tensor."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_namedtuple(value: object) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def like_mapping(model: Mapping[Any, Any], items: dict[Any, Any]) -> Any:
    """`items` in the type of `model`, where that can be built."""
    if type(model) is dict:
        return items
    try:
        if not isinstance(model, MutableMapping):
            return type(model)(items)  # type: ignore[call-arg]
        # A copy keeps what a constructor would not take, such as a default factory. That of a wrapper
        # may share its inner dict with the sample, which the update would then overwrite.
        result = copy.copy(model) if isinstance(model, dict) else copy.deepcopy(model)
        result.update(items)
    except TypeError:
        return items
    return result


def mapped(change: Callable[[Any], Any], tree: Any, sequence: type | None = None) -> Any:
    """New containers, with each array or object changed. Plain tuples become `sequence`, if one is given."""
    if type(tree) in _SCALARS:
        return tree
    if isinstance(tree, list | tuple):
        is_flat = _SCALARS.issuperset(map(type, tree))
        items = list(tree) if is_flat else [mapped(change, it, sequence) for it in tree]
        if is_namedtuple(tree):
            return type(tree)(*items)
        return items if isinstance(tree, list) else (sequence or tuple)(items)
    if isinstance(tree, Mapping):
        return like_mapping(tree, {key: mapped(change, it, sequence) for key, it in tree.items()})
    return change(tree)


def holds_tensor(tree: Any) -> bool:
    if isinstance(tree, list | tuple):
        return not _SCALARS.issuperset(map(type, tree)) and any(map(holds_tensor, tree))
    return any(map(holds_tensor, tree.values())) if isinstance(tree, Mapping) else is_tensor(tree)


def copied(leaf: Any) -> Any:
    pandas = sys.modules.get("pandas")
    is_pandas = pandas is not None and isinstance(leaf, pandas.DataFrame | pandas.Series)
    if is_pandas or isinstance(leaf, np.ndarray | np.void | bytearray | set):
        return leaf.copy()
    return leaf.clone() if is_tensor(leaf) else leaf


def viewed_as_array(tensor: Any) -> Any:
    """A tensor's memory as an array, or None if an array can't stand for it."""
    if type(tensor) is not sys.modules["torch"].Tensor or tensor.requires_grad:
        return None
    try:
        return tensor.numpy()
    except (TypeError, RuntimeError):
        return None


def unstacked(batch: Any, count: int) -> list[Any]:
    """The samples that collate to this batch. A tuple or a mapping holds columns, and anything else is one."""
    if isinstance(batch, Mapping):
        columns = {key: unstacked(it, count) for key, it in batch.items()}
        return [like_mapping(batch, {key: it[at] for key, it in columns.items()}) for at in range(count)]
    if isinstance(batch, tuple):
        samples = zip(*(unstacked(it, count) for it in batch), strict=True)
        return [type(batch)(*it) for it in samples] if is_namedtuple(batch) else list(samples)
    if not hasattr(batch, "__len__") or getattr(batch, "ndim", None) == 0 or len(batch) != count:
        raise OutputError(
            f"transform must return an array of the batch's {count:,} rows, or a tuple or a dict of those"
        )
    return list(batch)
