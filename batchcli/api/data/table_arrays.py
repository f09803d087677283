"""Arrow columns as NumPy or pandas values, with none rounded and none retyped without a note."""

import importlib
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from batchcli.core.arrow_types import is_list, is_number, list_parts
from batchcli.core.column import Column
from batchcli.core.errors import OutputError
from batchcli.core.messages import listed, quoted
from batchcli.core.values.dtypes import numpy_type
from batchcli.core.values.scalars import unwrapped
from batchcli.formats.typed.matrix import Matrix, item_type, measure, slots_needed

Warn = Callable[[str], None]
Columns = dict[str, pa.Array]

_RENDERED_BYTES = 1 << 20


def holds_numbers(type: pa.DataType) -> bool:
    is_opaque = isinstance(type, pa.BaseExtensionType) and not isinstance(type, pa.FixedShapeTensorType)
    return is_number(item_type(type)) and not is_opaque


def matrix(columns: Columns, rows: int, is_labels: bool, warn: Warn) -> tuple[Any, list[str]]:
    """The columns side by side, as in an npz shard, and their names. Raises OutputError where they can't be."""
    if len(columns) == 1 and (block := _block(*columns.values())) is not None:
        return block, list(columns)
    described = [Column(pa.field(name, it.type)) for name, it in columns.items()]
    for name, values in columns.items():
        if not holds_numbers(values.type):
            raise OutputError(f"column {quoted(name)} is {str(values.type).removeprefix('large_')}")
        if is_list(values.type) and len(np.unique(np.diff(list_parts(values.drop_null())[0]))) > 1:
            raise OutputError(f"column {quoted(name)} has lists of different lengths")
    slots = measure(list(columns), [slots_needed(list(columns.values()))], ())
    layout = Matrix(described, slots)
    array = np.empty((rows, len(layout.names)), layout.dtype)
    # In pieces that stay in the cache while one column after another is written across them.
    step = max(1024, _RENDERED_BYTES // max(array[:1].nbytes, 1))
    try:
        for start in range(0, rows if array.size else 0, step):
            row_ids = np.arange(start, min(start + step, rows))
            piece = [it.slice(start, step) for it in columns.values()]
            array[start : start + step] = layout.gathered(layout.encode(piece, row_ids))
    except OutputError as error:
        raise OutputError(error.problem) from None
    if retyped := [name for name, it in columns.items() if _changes_kind(item_type(it.type), array.dtype)]:
        gaps = ", with NaN where one is missing" if any(slots[it].has_nulls for it in retyped) else ""
        warn(f"the values of {listed(retyped)} are given as {array.dtype}{gaps}; none is rounded")
    return array[:, 0] if is_labels and layout.is_flat else array, layout.names


def is_block(type: pa.DataType) -> bool:
    """Whether each row is an array of numbers with two or more dimensions, such as an image."""
    depth = 0
    if isinstance(type, pa.FixedShapeTensorType):
        type, depth = type.value_type, len(type.shape)
    while types.is_fixed_size_list(type):
        type, depth = type.value_type, depth + 1
    return depth > 1 and is_number(type)


def _block(values: pa.Array) -> Any:
    if not is_block(values.type):
        return None
    values, shape = unwrapped(values), [len(values)]
    while types.is_fixed_size_list(values.type) and not values.null_count:
        shape.append(values.type.list_size)
        values = list_parts(values)[1]
    return None if values.null_count else values.to_numpy(zero_copy_only=False, writable=True).reshape(shape)


def _changes_kind(type: pa.DataType, dtype: np.dtype[Any]) -> bool:
    return not types.is_null(type) and numpy_type(type).kind.replace("u", "i") != dtype.kind.replace("u", "i")


def column_array(name: str, values: pa.Array, warn: Warn) -> Any:
    """Numbers where an array can hold them, and otherwise Python objects."""
    try:
        return matrix({name: values}, len(values), True, warn)[0]
    except OutputError:
        return objects(values)


def objects(values: pa.Array) -> Any:
    """A list of numbers becomes an array, unless it has gaps."""
    if is_list(values.type) and is_number(values.type.value_type):
        bounds, items = list_parts(values)
        if not values.null_count and not items.null_count and len(values):
            flat = items.to_numpy(zero_copy_only=False, writable=True)
            return np.fromiter(np.split(flat, bounds[1:-1]), object)
    return np.fromiter(values.to_pylist(), object, len(values))


def framed(columns: Columns, rows: int, is_labels: bool, output: str) -> Any:
    """A table, or a column if it is the only label."""
    is_flat = is_labels and len(columns) == 1
    if output == "arrow":
        if not columns:
            return pa.table({"": pa.nulls(rows)}).select([])
        return next(iter(columns.values())) if is_flat else pa.table(columns)
    pandas = importlib.import_module("pandas")
    series = {name: _series(pandas, values).rename(name) for name, values in columns.items()}
    return next(iter(series.values())) if is_flat else pandas.DataFrame(series, index=pandas.RangeIndex(rows))


def _series(pandas: Any, values: pa.Array) -> Any:
    # pandas would turn integers into floats beside a missing one, also inside a list or a struct.
    if types.is_nested(values.type) or isinstance(values.type, pa.BaseExtensionType):
        return pandas.Series(pandas.arrays.ArrowExtensionArray(values))
    if values.null_count and (types.is_integer(values.type) or types.is_boolean(values.type)):
        name = "boolean" if types.is_boolean(values.type) else str(values.type).title().replace("Ui", "UI")
        return values.to_pandas(types_mapper=lambda _: pandas.api.types.pandas_dtype(name))
    return values.to_pandas().copy()


def as_sample(parts: list[Any]) -> Any:
    """The features alone, or in a tuple with what follows them."""
    return tuple(parts) if len(parts) > 1 else parts[0]
