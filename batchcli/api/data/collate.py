"""Turns a list of samples into one batch."""

import sys
from collections.abc import Mapping, MutableSequence, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from batchcli.api.data.checks import SampleError, check_exact
from batchcli.api.data.nesting import (
    NUMERIC_KINDS,
    copied,
    holds_tensor,
    is_namedtuple,
    is_tensor,
    like_mapping,
    mapped,
)
from batchcli.api.data.outputs import as_tensors
from batchcli.api.keywords import WrongTypeError
from batchcli.core.errors import OptionError

_NUMPY_SCALARS = (np.number, np.bool_)


def default_collate(batch: Sequence[Any]) -> Any:
    """Stacks samples along a new first axis, field by field. The first sample's type decides how.

    The result holds NumPy arrays, or tensors throughout if the samples hold any tensor.

    >>> default_collate([(1, "a"), (2, "b")])
    [array([1, 2]), ('a', 'b')]
    """
    return _in_one_library(_collated(batch))


def default_convert(data: Any) -> Any:
    """A sample that is a batch already, with nothing left in common with the dataset.

    >>> default_convert((1, {"a": "b"}))
    [1, {'a': 'b'}]
    """
    return _in_one_library(mapped(copied, data, list))


def _in_one_library(batch: Any) -> Any:
    return as_tensors(batch) if "torch" in sys.modules and holds_tensor(batch) else batch


def _collated(samples: Sequence[Any]) -> Any:
    first = samples[0]
    if isinstance(first, str | bytes):
        return samples
    if isinstance(first, np.ndarray):
        return _stacked(samples)
    if isinstance(first, (int, float, *_NUMPY_SCALARS)):
        numbers = _numbers(samples, types := set(map(type, samples)))
        if len(types) > 1:
            check_exact(samples, numbers, "give the samples one type, or pass a collate_fn")
        return numbers
    if is_tensor(first):
        return sys.modules["torch"].stack(list(samples))
    if isinstance(first, Mapping):
        return like_mapping(first, {key: _collated([it[key] for it in samples]) for key in first})
    if not isinstance(first, Sequence):
        raise _unfit(type(first).__name__)
    if len(lengths := set(map(len, samples))) > 1:
        raise _unequal(f"sequences of {min(lengths)} and {max(lengths)} items")
    fields = [_collated(it) for it in zip(*samples, strict=True)]
    if is_namedtuple(first):
        return type(first)(*fields)
    if isinstance(first, MutableSequence):
        with suppress(TypeError):
            return type(first)(fields)  # type: ignore[call-arg]
    return fields


def _stacked(samples: Sequence[Any]) -> Any:
    if hasattr(samples[0], "mask") and any(map(np.ma.is_masked, samples)):
        raise _unfit("masked arrays, whose hidden values would show")
    try:
        stacked = np.array(samples, order="C")
    except ValueError:
        shapes = list(dict.fromkeys(map(np.shape, samples)))
        raise _unequal(f"arrays of shapes {shapes[0]} and {shapes[-1]}") from None
    if stacked.dtype.kind not in NUMERIC_KINDS:
        raise _unfit(f"an array of {stacked.dtype}")
    return stacked


def _numbers(samples: Sequence[Any], types: set[type]) -> Any:
    first = samples[0]
    if isinstance(first, _NUMPY_SCALARS) or not all(issubclass(it, int | float) for it in types):
        return _stacked(samples)
    if types == {bool}:
        return np.array(samples, np.bool_)
    if any(issubclass(it, float) for it in types):
        return np.array(samples, np.float64 if isinstance(first, float) else np.float32)
    try:
        return np.array(samples, np.int64)
    except OverflowError:
        raise OptionError(f"{max(samples, key=abs)} does not fit in int64; pass a collate_fn") from None


def _unfit(what: str) -> Exception:
    return WrongTypeError(
        f"default_collate stacks numbers, their arrays, text, mappings and sequences, not {what}; pass a collate_fn"
    )


def _unequal(what: str) -> Exception:
    return SampleError(
        f"a batch has {what}, but stacking needs equal sizes; pass a collate_fn that pads them"
    )
