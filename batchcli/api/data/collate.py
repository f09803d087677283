"""Turns a list of samples into one batch, and a batch into the types that `output` and `pin_memory` ask for."""

import importlib
import sys
from collections.abc import Callable, Mapping, MutableSequence, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from batchcli.api.data.checks import SampleError, check_exact
from batchcli.api.data.nesting import (
    NUMERIC_KINDS,
    copy_leaf,
    holds_tensor,
    is_namedtuple,
    is_tensor,
    map_leaves,
    rebuild_mapping,
)
from batchcli.api.keywords import WrongTypeError
from batchcli.core.column import positional_name
from batchcli.core.errors import OptionError, OutputError

FRAME_OUTPUTS = ("pandas", "arrow")
OUTPUTS = ("numpy", "torch", *FRAME_OUTPUTS)
_NUMPY_SCALARS = (np.number, np.bool_)

# The last step on a batch before the caller gets it.
Finish = Callable[[Any], Any]


def default_collate(batch: Sequence[Any]) -> Any:
    """Stack samples along a new first axis, field by field. The first sample's type decides how.

    The result holds NumPy arrays, or tensors throughout if the samples hold any tensor.

    >>> default_collate([(1, "a"), (2, "b")])
    [array([1, 2]), ('a', 'b')]
    """
    return _unify_library(_collate(batch))


def default_convert(data: Any) -> Any:
    """Copy a sample that is a batch already, so that it shares nothing with the dataset.

    >>> default_convert((1, {"a": "b"}))
    [1, {'a': 'b'}]
    """
    return _unify_library(map_leaves(copy_leaf, data, list))


def _unify_library(batch: Any) -> Any:
    """Turn all arrays into tensors if the batch holds any tensor."""
    return as_tensors(batch) if "torch" in sys.modules and holds_tensor(batch) else batch


def _collate(samples: Sequence[Any]) -> Any:
    """Stack samples into a batch by the type of the first. Mappings and sequences are collated field by field."""
    first = samples[0]
    if isinstance(first, str | bytes):
        return samples
    if isinstance(first, np.ndarray):
        return _stack_arrays(samples)
    if isinstance(first, (int, float, *_NUMPY_SCALARS)):
        types = set(map(type, samples))
        numbers = _stack_numbers(samples, types)
        if len(types) > 1:
            check_exact(samples, numbers, "give the samples one type, or pass a collate_fn")
        return numbers
    if is_tensor(first):
        return sys.modules["torch"].stack(list(samples))
    if isinstance(first, Mapping):
        return rebuild_mapping(first, {key: _collate([sample[key] for sample in samples]) for key in first})
    if not isinstance(first, Sequence):
        raise _unstackable_error(type(first).__name__)
    lengths = set(map(len, samples))
    if len(lengths) > 1:
        raise _unequal_sizes_error(f"sequences of {min(lengths)} and {max(lengths)} items")
    fields = [_collate(field) for field in zip(*samples, strict=True)]
    if is_namedtuple(first):
        return type(first)(*fields)
    if isinstance(first, MutableSequence):
        with suppress(TypeError):
            return type(first)(fields)  # type: ignore[call-arg]
    return fields


def _stack_arrays(samples: Sequence[Any]) -> Any:
    if hasattr(samples[0], "mask") and any(map(np.ma.is_masked, samples)):
        raise _unstackable_error("masked arrays, whose hidden values would show")
    try:
        stacked = np.array(samples, order="C")
    except ValueError:
        shapes = list(dict.fromkeys(map(np.shape, samples)))
        raise _unequal_sizes_error(f"arrays of shapes {shapes[0]} and {shapes[-1]}") from None
    if stacked.dtype.kind not in NUMERIC_KINDS:
        raise _unstackable_error(f"an array of {stacked.dtype}")
    return stacked


def _stack_numbers(samples: Sequence[Any], types: set[type]) -> Any:
    first = samples[0]
    if isinstance(first, _NUMPY_SCALARS) or not all(issubclass(kind, int | float) for kind in types):
        return _stack_arrays(samples)
    if types == {bool}:
        return np.array(samples, np.bool_)
    if any(issubclass(kind, float) for kind in types):
        return np.array(samples, np.float64 if isinstance(first, float) else np.float32)
    try:
        return np.array(samples, np.int64)
    except OverflowError:
        raise OptionError(f"{max(samples, key=abs)} does not fit in int64; pass a collate_fn") from None


def _unstackable_error(what: str) -> Exception:
    return WrongTypeError(
        f"default_collate stacks numbers, their arrays, text, mappings and sequences, not {what}; pass a collate_fn"
    )


def _unequal_sizes_error(what: str) -> Exception:
    return SampleError(
        f"a batch has {what}, but stacking needs equal sizes; pass a collate_fn that pads them"
    )


def import_torch() -> Any:
    try:
        return importlib.import_module("torch")
    except ImportError as error:
        raise OptionError('output="torch" needs PyTorch: pip install torch') from error


def choose_converter(output: str | None) -> Finish | None:
    """Return the function that turns a collated batch into the types that `output` names."""
    if output in FRAME_OUTPUTS:
        return partial(_to_frames, importlib.import_module("pandas") if output == "pandas" else None)
    if output == "numpy":
        return partial(map_leaves, _to_array)
    return as_tensors if output == "torch" else None


def as_tensors(batch: Any) -> Any:
    return map_leaves(_to_tensor, batch)


def _to_tensor(leaf: Any) -> Any:
    if not isinstance(leaf, np.ndarray | np.generic) or leaf.dtype.kind not in NUMERIC_KINDS:
        return leaf
    # torch takes no other byte order, no negative stride and nothing read-only.
    array = np.asarray(leaf, leaf.dtype.newbyteorder("="), order="C")
    return sys.modules["torch"].from_numpy(array if array.flags.writeable else array.copy())


def _to_array(leaf: Any) -> Any:
    return leaf.numpy(force=True) if is_tensor(leaf) else leaf


def _to_frames(pandas: Any, batch: Any) -> Any:
    """Turn vectors into columns, and matrices or mappings of vectors into tables: Arrow's, if `pandas` is None."""
    batch = _to_array(batch)
    if _is_column(batch):
        return pandas.Series(batch) if pandas else pa.array(batch)
    if isinstance(batch, np.ndarray) and batch.ndim == 2:
        names = list(map(positional_name, range(batch.shape[1])))
        return pandas.DataFrame(batch, columns=names) if pandas else pa.table(list(batch.T), names)
    if isinstance(batch, np.ndarray) and batch.ndim > 2:
        if pandas:
            raise OutputError(f'a DataFrame can\'t hold a batch of shape {batch.shape}; use output="arrow"')
        return pa.FixedShapeTensorArray.from_numpy_ndarray(np.ascontiguousarray(batch))
    if isinstance(batch, Mapping):
        columns = {key: _to_array(column) for key, column in batch.items()}
        if all(map(_is_column, columns.values())) and len(set(map(len, columns.values()))) == 1:
            if pandas:
                return pandas.DataFrame(columns)
            return pa.table({str(key): pa.array(column) for key, column in columns.items()})
        return rebuild_mapping(batch, {key: _to_frames(pandas, column) for key, column in columns.items()})
    if isinstance(batch, list | tuple):
        fields = [_to_frames(pandas, field) for field in batch]
        return type(batch)(*fields) if is_namedtuple(batch) else type(batch)(fields)
    return batch


def _is_column(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and all(isinstance(item, str | bytes | None) for item in value)
    return isinstance(value, np.ndarray) and value.ndim == 1


def choose_pinner() -> Finish | None:
    """Return a function that pins a batch in memory, or None if torch has no accelerator that can use it."""
    try:
        torch = import_torch()
    except OptionError:
        return None
    if hasattr(torch, "accelerator"):
        if not torch.accelerator.is_available() or torch.accelerator.current_accelerator().type == "mps":
            return None
        select_device = partial(torch.accelerator.set_device_index, torch.accelerator.current_device_index())
    elif torch.cuda.is_available():
        select_device = partial(torch.cuda.set_device, torch.cuda.current_device())
    else:
        return None

    def pin(batch: Any) -> Any:
        # Another thread starts on device 0, and would claim memory there for a context.
        select_device()
        if hasattr(batch, "pin_memory"):
            return batch.pin_memory()
        return map_leaves(
            lambda leaf: leaf.pin_memory() if hasattr(leaf, "pin_memory") else leaf, as_tensors(batch)
        )

    return pin
