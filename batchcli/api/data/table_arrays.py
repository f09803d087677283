"""Arrow columns as NumPy or pandas values, with none rounded and none retyped without a note."""

import importlib
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from batchcli.api.data.storage import Columns, InMemory, Storage
from batchcli.core.arrow_types import is_list, is_number, list_parts, numpy_type
from batchcli.core.column import Column
from batchcli.core.errors import OutputError
from batchcli.core.messages import listed, quoted
from batchcli.core.value_text import unwrap_values
from batchcli.formats.typed.matrix import Matrix, item_type, measure, slots_needed

Warn = Callable[[str], None]

# A matrix is filled in pieces of this size, which stay in the cache while each column is written across them.
_PIECE_BYTES = 1 << 20


def _holds_numbers(type: pa.DataType) -> bool:
    is_opaque = isinstance(type, pa.BaseExtensionType) and not isinstance(type, pa.FixedShapeTensorType)
    return is_number(item_type(type)) and not is_opaque


def to_matrix(
    storage: Storage, names: Sequence[str], is_labels: bool, warn: Warn, window: int = 0
) -> tuple[Any, list[str]]:
    """Return the columns side by side in one array, as an npz shard has them, and the array's column names.

    `window` is the number of rows that each value lists, if the columns are windows.
    Raises OutputError if one array can't hold the columns unchanged.
    """
    fields = list(map(storage.schema.field, names))
    if len(names) == 1 and (tensors := _stack_tensors(storage, fields[0])) is not None:
        return tensors, list(names)
    for field in fields:
        if not _holds_numbers(field.type):
            raise OutputError(f"column {quoted(field.name)} is {str(field.type).removeprefix('large_')}")
    slot_needs_by_piece = [slots_needed(list(piece.values())) for piece in storage.pieces(names)]
    for position, name in enumerate(names):
        widths = {width for piece_needs in slot_needs_by_piece for width in piece_needs[position].widths}
        if len(widths) > 1:
            raise OutputError(f"column {quoted(name)} has lists of different lengths")
    slots = measure(names, slot_needs_by_piece, ())
    layout = Matrix([Column(field, window=window) for field in fields], slots)
    row_shape = layout.row_shape[:-1] if is_labels and layout.is_flat else layout.row_shape
    try:
        encoded_pieces = _encode_pieces(storage, names, layout, row_shape)
        array = storage.array((storage.rows, *row_shape), layout.dtype, encoded_pieces)
    except OutputError as error:
        if isinstance(error.__cause__, OSError):
            raise
        # The error's advice is dropped, since it names options of the command.
        raise OutputError(error.problem) from None
    converted_names = [field.name for field in fields if _changes_kind(item_type(field.type), layout.dtype)]
    if converted_names:
        has_nulls = any(slots[name].has_nulls for name in converted_names)
        remark = ", with NaN where one is missing" if has_nulls else ""
        warn(f"the values of {listed(converted_names)} are given as {layout.dtype}{remark}; none is rounded")
    return array, layout.names


def _encode_pieces(
    storage: Storage, names: Sequence[str], layout: Matrix, row_shape: tuple[int, ...]
) -> Iterator[Any]:
    """Yield the matrix's rows, a cache-sized piece at a time."""
    if not layout.names:
        return
    step = max(1024, _PIECE_BYTES // layout.row_bytes)
    first_row = 0
    for piece in storage.pieces(names):
        for start in range(0, len(piece[names[0]]), step):
            arrays = [column.slice(start, step) for column in piece.values()]
            row_ids = np.arange(first_row, first_row + len(arrays[0]))
            first_row += len(row_ids)
            yield layout.to_numpy(layout.encode(arrays, row_ids)).reshape(len(row_ids), *row_shape)


def _is_tensor_type(type: pa.DataType) -> bool:
    """Tell whether each row is an array of numbers with two or more dimensions, such as an image."""
    dimensions = 0
    if isinstance(type, pa.FixedShapeTensorType):
        dimensions = len(type.shape)
        type = type.value_type
    while types.is_fixed_size_list(type):
        dimensions += 1
        type = type.value_type
    return dimensions > 1 and is_number(type)


def _stack_tensors(storage: Storage, field: pa.Field) -> Any:
    """Return a column of tensors as one array. Return None for any other column, or if a value is missing."""
    if not _is_tensor_type(field.type):
        return None
    if any(_reshape_tensors(piece[field.name]) is None for piece in storage.pieces([field.name])):
        return None
    empty = _reshape_tensors(pa.nulls(0, field.type))
    pieces = (_reshape_tensors(piece[field.name]) for piece in storage.pieces([field.name]))
    return storage.array((storage.rows, *empty.shape[1:]), empty.dtype, pieces)


def _reshape_tensors(values: pa.Array) -> Any:
    shape = [len(values)]
    values = unwrap_values(values)
    while types.is_fixed_size_list(values.type) and not values.null_count:
        shape.append(values.type.list_size)
        values = list_parts(values)[1]
    return None if values.null_count else values.to_numpy(zero_copy_only=False, writable=True).reshape(shape)


def _changes_kind(type: pa.DataType, dtype: np.dtype[Any]) -> bool:
    return not types.is_null(type) and numpy_type(type).kind.replace("u", "i") != dtype.kind.replace("u", "i")


def to_array(storage: Storage, name: str, warn: Warn) -> Any:
    """Return one column as an array of numbers if that can hold it, and otherwise of Python objects."""
    try:
        return to_matrix(storage, [name], True, warn)[0]
    except OutputError:
        return _to_object_array(storage, name)


def _to_object_array(storage: Storage, name: str) -> Any:
    """Return an object for each row. A list of numbers becomes an array, unless the column has missing values."""
    type = storage.schema.field(name).type
    if is_list(type) and is_number(type.value_type):
        pieces = (piece[name] for piece in storage.pieces([name]))
        if not any(lists.null_count or list_parts(lists)[1].null_count for lists in pieces):
            return storage.objects(name, _lists_to_arrays)
    return storage.objects(name, _values_to_objects)


def _lists_to_arrays(values: pa.Array) -> Any:
    bounds, items = list_parts(values)
    flat = items.to_numpy(zero_copy_only=False, writable=True)
    return np.fromiter((flat[start:stop] for start, stop in pairwise(bounds.tolist())), object, len(values))


def _values_to_objects(values: pa.Array) -> Any:
    return np.fromiter(values.to_pylist(), object, len(values))


def convert_table(
    storage: Storage, names: Sequence[str], is_labels: bool, warn: Warn
) -> tuple[Any, list[str]]:
    """Return a whole table's features or labels, and their names. The values decide between an array and a dict."""
    try:
        return to_matrix(storage, names, is_labels, warn)
    except OutputError as error:
        if isinstance(error.__cause__, OSError):
            raise
        # A lone label needs no name, and nor does a lone column of sequences.
        if len(names) == 1 and (is_labels or _holds_numbers(storage.schema.field(names[0]).type)):
            return _to_object_array(storage, names[0]), list(names)
        warn(
            f"{error}, so the {'labels' if is_labels else 'features'} are a dict by column and not one array; "
            f"{'encode_labels or dtype' if is_labels else 'features, exclude or dtype'} can change that"
        )
    return {name: to_array(storage, name, warn) for name in names}, list(names)


def convert_batch(
    columns: Columns, rows: int, is_labels: bool, padded: Collection[str], warn: Warn, window: int = 0
) -> Any:
    """Return one batch's features or labels as an array or a dict. The schema decides, so all batches are alike.

    Raises OutputError for numbers that one array can't hold unchanged.
    """
    if len(columns) == 1:
        (column,) = columns.values()
        is_array = _holds_numbers(column.type) or _is_tensor_type(column.type)
    else:
        is_array = all(_holds_numbers(column.type) and name not in padded for name, column in columns.items())
    if is_array:
        return to_matrix(store_columns(columns, rows), list(columns), is_labels, warn, window)[0]
    arrays = convert_batch_to_dict(columns, rows, padded, warn)
    return next(iter(arrays.values())) if is_labels and len(arrays) == 1 else arrays


def convert_batch_to_dict(columns: Columns, rows: int, padded: Collection[str], warn: Warn) -> dict[str, Any]:
    """Return an array for each of a batch's columns, or a list for a column of text or of unpadded lists."""
    storage = store_columns(columns, rows)
    arrays = {}
    for name, column in columns.items():
        is_ragged = is_list(column.type) and name not in padded
        array = _to_object_array(storage, name) if is_ragged else to_array(storage, name, warn)
        arrays[name] = array.tolist() if array.dtype == np.object_ else array
    return arrays


def store_columns(columns: Columns, rows: int) -> InMemory:
    batch = pa.record_batch(columns) if columns else pa.record_batch({"": pa.nulls(rows)}).select([])
    return InMemory(batch.schema, [batch])


def to_frame(columns: Columns, rows: int, is_labels: bool, output: str) -> Any:
    """Return the columns as a pandas or Arrow table, or a lone label as a single column."""
    is_flat = is_labels and len(columns) == 1
    if output == "arrow":
        if not columns:
            return pa.table({"": pa.nulls(rows)}).select([])
        return next(iter(columns.values())) if is_flat else pa.table(columns)
    pandas = importlib.import_module("pandas")
    series = {name: _to_series(pandas, values).rename(name) for name, values in columns.items()}
    return next(iter(series.values())) if is_flat else pandas.DataFrame(series, index=pandas.RangeIndex(rows))


def _to_series(pandas: Any, values: pa.Array) -> Any:
    # pandas would turn integers into floats beside a missing one, also inside a list or a struct.
    if types.is_nested(values.type) or isinstance(values.type, pa.BaseExtensionType):
        return pandas.Series(pandas.arrays.ArrowExtensionArray(values))
    if values.null_count and (types.is_integer(values.type) or types.is_boolean(values.type)):
        name = "boolean" if types.is_boolean(values.type) else str(values.type).title().replace("Ui", "UI")
        return values.to_pandas(types_mapper=lambda _: pandas.api.types.pandas_dtype(name))
    return values.to_pandas().copy()


def join_parts(parts: list[Any]) -> Any:
    """Return the features alone, or in a tuple with the labels and lengths that follow them."""
    return tuple(parts) if len(parts) > 1 else parts[0]
