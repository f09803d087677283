"""The `output` and `pin_memory` arguments: a collated batch in another library's types."""

import importlib
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from batchcli.api.data.nesting import NUMERIC_KINDS, is_namedtuple, is_tensor, like_mapping, mapped
from batchcli.core.errors import OptionError, OutputError
from batchcli.core.names import positional_name

FRAME_OUTPUTS = ("pandas", "arrow")
OUTPUTS = ("numpy", "torch", *FRAME_OUTPUTS)

Finish = Callable[[Any], Any]


def import_torch() -> Any:
    try:
        return importlib.import_module("torch")
    except ImportError as error:
        raise OptionError('output="torch" needs PyTorch: pip install torch') from error


def converter(output: str | None) -> Finish | None:
    if output in FRAME_OUTPUTS:
        return partial(_as_frames, importlib.import_module("pandas") if output == "pandas" else None)
    if output == "numpy":
        return partial(mapped, _array)
    return as_tensors if output == "torch" else None


def as_tensors(batch: Any) -> Any:
    return mapped(_tensor, batch)


def _tensor(leaf: Any) -> Any:
    if not isinstance(leaf, np.ndarray | np.generic) or leaf.dtype.kind not in NUMERIC_KINDS:
        return leaf
    # torch takes no other byte order, no negative stride and nothing read-only.
    array = np.asarray(leaf, leaf.dtype.newbyteorder("="), order="C")
    return sys.modules["torch"].from_numpy(array if array.flags.writeable else array.copy())


def _array(leaf: Any) -> Any:
    return leaf.numpy(force=True) if is_tensor(leaf) else leaf


def _as_frames(pandas: Any, batch: Any) -> Any:
    """A vector becomes a column, and a matrix or a mapping of vectors a table: Arrow's, if `pandas` is None."""
    batch = _array(batch)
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
        columns = {key: _array(it) for key, it in batch.items()}
        if all(map(_is_column, columns.values())) and len(set(map(len, columns.values()))) == 1:
            if pandas:
                return pandas.DataFrame(columns)
            return pa.table({str(key): pa.array(it) for key, it in columns.items()})
        return like_mapping(batch, {key: _as_frames(pandas, it) for key, it in columns.items()})
    if isinstance(batch, list | tuple):
        fields = [_as_frames(pandas, it) for it in batch]
        return type(batch)(*fields) if is_namedtuple(batch) else type(batch)(fields)
    return batch


def _is_column(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and all(isinstance(it, str | bytes | None) for it in value)
    return isinstance(value, np.ndarray) and value.ndim == 1


def pinner() -> Finish | None:
    """What puts a batch in pinned memory, or None if torch has no accelerator that can use it."""
    try:
        torch = import_torch()
    except OptionError:
        return None
    if hasattr(torch, "accelerator"):
        if not torch.accelerator.is_available() or torch.accelerator.current_accelerator().type == "mps":
            return None
        select = partial(torch.accelerator.set_device_index, torch.accelerator.current_device_index())
    elif torch.cuda.is_available():
        select = partial(torch.cuda.set_device, torch.cuda.current_device())
    else:
        return None

    def pin(batch: Any) -> Any:
        # Another thread starts on device 0, and would claim memory there for a context.
        select()
        if hasattr(batch, "pin_memory"):
            return batch.pin_memory()
        return mapped(lambda it: it.pin_memory() if hasattr(it, "pin_memory") else it, as_tensors(batch))

    return pin
