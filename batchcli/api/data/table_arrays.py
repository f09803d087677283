"""Arrow columns as NumPy or pandas values, with none rounded and none retyped without a note."""

import importlib
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from batchcli.api.data.storage import Columns, InMemory, Storage
from batchcli.core.arrow_types import is_list, is_number, list_parts
from batchcli.core.column import Column
from batchcli.core.errors import OutputError
from batchcli.core.messages import listed, quoted
from batchcli.core.values.dtypes import numpy_type
from batchcli.core.values.scalars import unwrapped
from batchcli.formats.typed.matrix import Matrix, item_type, measure, slots_needed

Warn = Callable[[str], None]

_RENDERED_BYTES = 1 << 20


def holds_numbers(type: pa.DataType) -> bool:
    is_opaque = isinstance(type, pa.BaseExtensionType) and not isinstance(type, pa.FixedShapeTensorType)
    return is_number(item_type(type)) and not is_opaque


def matrix(storage: Storage, names: Sequence[str], is_labels: bool, warn: Warn) -> tuple[Any, list[str]]:
    """The columns side by side, as in an npz shard, and their names. Raises OutputError where they can't be."""
    fields, rows, pieces = (
        list(map(storage.schema.field, names)),
        storage.rows,
        partial(storage.pieces, names),
    )
    if (
        len(names) == 1
        and is_block(fields[0].type)
        and all(_block(*it.values()) is not None for it in pieces())
    ):
        model = _block(pa.nulls(0, fields[0].type))
        blocks = (_block(*it.values()) for it in pieces())
        return storage.array((rows, *model.shape[1:]), model.dtype, blocks), list(names)
    for field in (it for it in fields if not holds_numbers(it.type)):
        raise OutputError(f"column {quoted(field.name)} is {str(field.type).removeprefix('large_')}")
    needs = [slots_needed(list(it.values())) for it in pieces()]
    for at, name in enumerate(names):
        if len({width for own in needs for width in own[at][0]}) > 1:
            raise OutputError(f"column {quoted(name)} has lists of different lengths")
    slots = measure(names, needs, ())
    layout = Matrix(list(map(Column, fields)), slots)
    shape = (rows,) if is_labels and layout.is_flat else (rows, len(layout.names))

    def rendered() -> Iterator[Any]:
        # In pieces that stay in the cache while one column after another is written across them.
        step, done = max(1024, _RENDERED_BYTES // max(len(layout.names) * layout.dtype.itemsize, 1)), 0
        for piece in pieces() if layout.names else ():
            for start in range(0, len(piece[names[0]]), step):
                arrays = [it.slice(start, step) for it in piece.values()]
                row_ids = np.arange(done, done := done + len(arrays[0]))
                yield layout.gathered(layout.encode(arrays, row_ids)).reshape(len(row_ids), *shape[1:])

    try:
        array = storage.array(shape, layout.dtype, rendered())
    except OutputError as error:
        if isinstance(error.__cause__, OSError):
            raise
        raise OutputError(error.problem) from None
    if retyped := [it.name for it in fields if _changes_kind(item_type(it.type), layout.dtype)]:
        gaps = ", with NaN where one is missing" if any(slots[it].has_nulls for it in retyped) else ""
        warn(f"the values of {listed(retyped)} are given as {layout.dtype}{gaps}; none is rounded")
    return array, layout.names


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


def column_array(storage: Storage, name: str, warn: Warn) -> Any:
    """Numbers where an array can hold them, and otherwise Python objects."""
    try:
        return matrix(storage, [name], True, warn)[0]
    except OutputError:
        return objects(storage, name)


def objects(storage: Storage, name: str) -> Any:
    """A list of numbers becomes an array, unless the column has gaps."""
    type = storage.schema.field(name).type
    is_whole = (
        is_list(type)
        and is_number(type.value_type)
        and not any(
            it[name].null_count or list_parts(it[name])[1].null_count for it in storage.pieces([name])
        )
    )
    return storage.objects(name, _as_arrays if is_whole else _as_objects)


def _as_arrays(values: pa.Array) -> Any:
    bounds, items = list_parts(values)
    flat = items.to_numpy(zero_copy_only=False, writable=True)
    return np.fromiter((flat[start:stop] for start, stop in pairwise(bounds.tolist())), object, len(values))


def _as_objects(values: pa.Array) -> Any:
    return np.fromiter(values.to_pylist(), object, len(values))


def table_part(storage: Storage, names: Sequence[str], is_labels: bool, warn: Warn) -> tuple[Any, list[str]]:
    """The features or the labels of a whole table, whose values decide between an array and a dict."""
    try:
        return matrix(storage, names, is_labels, warn)
    except OutputError as error:
        if isinstance(error.__cause__, OSError):
            raise
        # A lone label needs no name, and nor does a lone column of sequences.
        if not names[1:] and (is_labels or holds_numbers(storage.schema.field(names[0]).type)):
            return objects(storage, names[0]), list(names)
        warn(
            f"{error}, so the {'labels' if is_labels else 'features'} are a dict by column and not one array; "
            f"{'encode_labels or dtype' if is_labels else 'features, exclude or dtype'} can change that"
        )
    return {it: column_array(storage, it, warn) for it in names}, list(names)


def batch_part(columns: Columns, rows: int, is_labels: bool, padded: Collection[str], warn: Warn) -> Any:
    """The same of one batch. The schema alone decides, so that all batches are alike. Raises OutputError."""
    storage = held(columns, rows)
    if len(columns) == 1:
        is_array = all(holds_numbers(it.type) or is_block(it.type) for it in columns.values())
    else:
        is_array = all(holds_numbers(it.type) and name not in padded for name, it in columns.items())
    if is_array:
        return matrix(storage, list(columns), is_labels, warn)[0]
    arrays = {}
    for name, it in columns.items():
        is_ragged = is_list(it.type) and name not in padded
        array = objects(storage, name) if is_ragged else column_array(storage, name, warn)
        arrays[name] = array.tolist() if array.dtype == np.object_ else array
    return next(iter(arrays.values())) if is_labels and len(arrays) == 1 else arrays


def held(columns: Columns, rows: int) -> InMemory:
    batch = pa.record_batch(columns) if columns else pa.record_batch({"": pa.nulls(rows)}).select([])
    return InMemory(batch.schema, [batch])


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
