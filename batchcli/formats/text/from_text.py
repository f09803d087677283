"""The way back from the text in CSV and JSONL shards to the types in their manifest."""

import base64
import json
import re
import uuid
from collections.abc import Sequence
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
    """A JSON number, before its type says how many of its digits count."""


parse_json = json.JSONDecoder(parse_float=_Digits).decode


def from_cells(cells: pa.Array, type: pa.DataType) -> pa.Array:
    """A CSV shard's cells, in the working form of their type."""
    type = working_type(type)
    if is_json(type):
        return pa.ExtensionArray.from_storage(type, cells)
    if types.is_nested(getattr(type, "storage_type", type)):
        return from_json([it and parse_json(it) for it in cells.to_pylist()], type)
    return _scalars(cells, type)


def from_json(values: Sequence[Any], type: pa.DataType) -> pa.Array:
    """Values from `parse_json`, as a working type."""
    if types.is_dictionary(type):
        return recast(from_json(values, working_type(type)), type)
    if is_json(type):
        documents = [None if it is None else _dump(it) for it in values]
        return pa.ExtensionArray.from_storage(type, pa.array(documents, text.TEXT))
    if isinstance(type, pa.FixedShapeTensorType):
        flat = [it and np.array(it, object).ravel().tolist() for it in values]
        storage = reorder_items(from_json(flat, type.storage_type), np.argsort(tensor_order(type).ravel()))
        return pa.ExtensionArray.from_storage(type, storage)
    if types.is_nested(storage_type := getattr(type, "storage_type", type)):
        nested = _nested(values, working_type(storage_type))
        return (
            nested
            if storage_type == type
            else pa.ExtensionArray.from_storage(type, recast(nested, storage_type))
        )
    cells = [it if it is None or isinstance(it, str) else json.dumps(it) for it in values]
    return _scalars(pa.array(cells, text.TEXT), type)


def _dump(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{_dump(key)}:{_dump(it)}" for key, it in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_dump, value)) + "]"
    return value if isinstance(value, _Digits) else json.dumps(value, ensure_ascii=False)


def _nested(values: Sequence[Any], type: pa.DataType) -> pa.Array:
    nulls = pa.array([it is None for it in values], pa.bool_())
    if types.is_struct(type):
        children = [from_json([it and it[field.name] for it in values], field.type) for field in type]
        return (
            pa.StructArray.from_arrays(children, fields=list(type), mask=nulls)
            if children
            else pa.array(values, type)
        )
    if types.is_fixed_size_list(type):
        items = list(chain.from_iterable(it or [None] * type.list_size for it in values))
        return pa.FixedSizeListArray.from_arrays(from_json(items, type.value_type), type=type, mask=nulls)
    items = list(chain.from_iterable(it or () for it in values))
    if types.is_map(type):
        items = [{type.key_field.name: key, type.item_field.name: value} for key, value in items]
    bounds = pa.array(np.cumsum([0, *(len(it or ()) for it in values)], dtype=np.int64))
    return recast(
        pa.LargeListArray.from_arrays(bounds, from_json(items, type.field(0).type), mask=nulls), type
    )


def _scalars(cells: pa.Array, type: pa.DataType) -> pa.Array:
    if isinstance(type, pa.BaseExtensionType):
        if type.extension_name == "arrow.uuid":
            storage = pa.array([it and uuid.UUID(it).bytes for it in cells.to_pylist()], type.storage_type)
        else:
            storage = _scalars(
                cells, pa.bool_() if type.extension_name == "arrow.bool8" else working_type(type.storage_type)
            )
        return pa.ExtensionArray.from_storage(type, recast(storage, type.storage_type))
    if types.is_null(type):
        return pa.nulls(len(cells))
    if is_bytes(type) or types.is_fixed_size_binary(type):
        return pa.array([None if it is None else base64.b64decode(it) for it in cells.to_pylist()], type)
    if types.is_interval(type):
        return pa.array([it and _interval(it) for it in cells.to_pylist()], type)
    if types.is_temporal(type):
        return _ticks(cells, type).cast(pa.int32() if type.bit_width == 32 else pa.int64()).view(type)
    return (
        cells if is_text(type) else (cells.cast(pa.float32()) if type == pa.float16() else cells).cast(type)
    )


def _ticks(cells: pa.Array, type: pa.DataType) -> pa.Array:
    if types.is_duration(type):
        return pc.replace_substring_regex(cells, "[PTS.]", "").cast(pa.int64())
    if types.is_time(type):
        # Hours on their own, since NumPy has no 24:00.
        hours = pc.utf8_slice_codeunits(cells, 0, 2).cast(pa.int64())
        rest = _ticks(
            text.concat("1970-01-01T00", pc.utf8_slice_codeunits(cells, 2)), pa.timestamp(type.unit)
        )
        return pc.add(rest, pc.multiply(hours, int(np.timedelta64(1, "h") / np.timedelta64(1, type.unit))))
    unit = type.unit if types.is_timestamp(type) else "D" if type == pa.date32() else "ms"
    moments = np.array(pc.ascii_rtrim(text.fill_null(cells, "1970"), "Z").to_pylist(), f"datetime64[{unit}]")
    return pa.array(moments.view(np.int64), mask=text.as_mask(cells.is_null()))


def _interval(written: str) -> tuple[int, int, int]:
    months, days, nanoseconds = map(int, re.findall("-?[0-9]+", written.replace(".", "")))
    return months, days, nanoseconds
