"""Converts the text in CSV and JSONL shards back to the types that their manifest lists."""

import base64
import json
import re
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from batchcli.core import compute as pc
from batchcli.core import text
from batchcli.core.arrow_types import (
    is_bytes,
    is_json,
    is_text,
    recast,
    reorder_items,
    tensor_order,
    working_type,
)


class _Digits(str):
    """A JSON number with a fraction, kept as text until its column's type says how many of its digits count."""


parse_json = json.JSONDecoder(parse_float=_Digits).decode


def from_cells(cells: pa.Array, type: pa.DataType) -> pa.Array:
    """Convert the cells of a CSV shard to the working form of `type`."""
    type = working_type(type)
    if is_json(type):
        return pa.ExtensionArray.from_storage(type, cells)
    if types.is_nested(getattr(type, "storage_type", type)):
        return from_json(_convert_each(parse_json, cells.to_pylist()), type)
    return _parse_scalars(cells, type)


def from_json(values: Sequence[Any], type: pa.DataType) -> pa.Array:
    """Convert values that `parse_json` gave to an array of a working type."""
    if types.is_dictionary(type):
        return recast(from_json(values, working_type(type)), type)
    if is_json(type):
        return pa.ExtensionArray.from_storage(type, pa.array(_convert_each(_dump_json, values), text.TEXT))
    if isinstance(type, pa.FixedShapeTensorType):
        flat = _convert_each(lambda tensor: np.array(tensor, object).ravel().tolist(), values)
        storage = reorder_items(from_json(flat, type.storage_type), np.argsort(tensor_order(type).ravel()))
        return pa.ExtensionArray.from_storage(type, storage)
    storage_type = getattr(type, "storage_type", type)
    if types.is_nested(storage_type):
        nested = _build_nested(values, working_type(storage_type))
        if storage_type == type:
            return nested
        return pa.ExtensionArray.from_storage(type, recast(nested, storage_type))
    cells = [value if value is None or isinstance(value, str) else json.dumps(value) for value in values]
    return _parse_scalars(pa.array(cells, text.TEXT), type)


def _convert_each(convert: Callable[[Any], Any], values: Sequence[Any]) -> list[Any]:
    """Apply `convert` to each value that is not None."""
    return [None if value is None else convert(value) for value in values]


def _dump_json(value: Any) -> str:
    """Return a value from `parse_json` as compact JSON, in which numbers keep their digits."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{_dump_json(key)}:{_dump_json(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_dump_json, value)) + "]"
    return value if isinstance(value, _Digits) else json.dumps(value, ensure_ascii=False)


def _build_nested(values: Sequence[Any], type: pa.DataType) -> pa.Array:
    """Return an array of structs, lists or maps, from Python's dicts or lists."""
    nulls = pa.array([value is None for value in values], pa.bool_())
    if types.is_struct(type):
        if not type.num_fields:
            return pa.array(values, type)
        children = [
            from_json([None if value is None else value[field.name] for value in values], field.type)
            for field in type
        ]
        return pa.StructArray.from_arrays(children, fields=list(type), mask=nulls)
    if types.is_fixed_size_list(type):
        items = list(chain.from_iterable(value or [None] * type.list_size for value in values))
        return pa.FixedSizeListArray.from_arrays(from_json(items, type.value_type), type=type, mask=nulls)
    items = list(chain.from_iterable(value or () for value in values))
    if types.is_map(type):
        items = [{type.key_field.name: key, type.item_field.name: item} for key, item in items]
    bounds = pa.array(np.cumsum([0, *(len(value or ()) for value in values)], dtype=np.int64))
    lists = pa.LargeListArray.from_arrays(bounds, from_json(items, type.field(0).type), mask=nulls)
    return recast(lists, type)


def _parse_scalars(cells: pa.Array, type: pa.DataType) -> pa.Array:
    """Parse text as a type that is not nested."""
    if isinstance(type, pa.BaseExtensionType):
        return pa.ExtensionArray.from_storage(type, recast(_parse_storage(cells, type), type.storage_type))
    if types.is_null(type):
        return pa.nulls(len(cells))
    if is_text(type):
        return cells
    if is_bytes(type) or types.is_fixed_size_binary(type):
        return pa.array(_convert_each(base64.b64decode, cells.to_pylist()), type)
    if types.is_interval(type):
        return pa.array(_convert_each(_parse_interval, cells.to_pylist()), type)
    if types.is_temporal(type):
        return _parse_ticks(cells, type).cast(pa.int32() if type.bit_width == 32 else pa.int64()).view(type)
    if type == pa.float16():
        cells = cells.cast(pa.float32())
    return cells.cast(type)


def _parse_storage(cells: pa.Array, type: pa.BaseExtensionType) -> pa.Array:
    """Parse text as the values that an extension type stores."""
    if type.extension_name == "arrow.uuid":
        from uuid import UUID

        return pa.array(_convert_each(lambda cell: UUID(cell).bytes, cells.to_pylist()), type.storage_type)
    if type.extension_name == "arrow.bool8":
        return _parse_scalars(cells, pa.bool_())
    return _parse_scalars(cells, working_type(type.storage_type))


def _parse_ticks(cells: pa.Array, type: pa.DataType) -> pa.Array:
    """Parse durations, times, dates or timestamps in ISO 8601 as integer counts of the type's unit."""
    if types.is_duration(type):
        return pc.replace_substring_regex(cells, "[PTS.]", "").cast(pa.int64())
    if types.is_time(type):
        # The hours are parsed apart, since NumPy has no 24:00.
        hours = pc.utf8_slice_codeunits(cells, 0, 2).cast(pa.int64())
        within_first_hour = text.concat("1970-01-01T00", pc.utf8_slice_codeunits(cells, 2))
        ticks_per_hour = int(np.timedelta64(1, "h") / np.timedelta64(1, type.unit))
        ticks = _parse_ticks(within_first_hour, pa.timestamp(type.unit))
        return pc.add(ticks, pc.multiply(hours, ticks_per_hour))
    if types.is_timestamp(type):
        unit = type.unit
    else:
        unit = "D" if type == pa.date32() else "ms"
    moments = np.array(pc.ascii_rtrim(text.fill_null(cells, "1970"), "Z").to_pylist(), f"datetime64[{unit}]")
    return pa.array(moments.view(np.int64), mask=text.as_mask(cells.is_null()))


def _parse_interval(cell: str) -> tuple[int, int, int]:
    months, days, nanoseconds = map(int, re.findall("-?[0-9]+", cell.replace(".", "")))
    return months, days, nanoseconds
