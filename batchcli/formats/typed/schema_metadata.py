"""What other libraries keep in a schema's metadata.

The entries of Hugging Face and pandas describe single columns. Each description travels with its `Column`, and a
transform of that column drops it. Any other entry may describe the whole schema, as Spark's does, so `Table.layout`
keeps it only for the very same columns.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from batchcli.core.column import Column

UNNAMED_INDEX = "__index_level_0__"
_PANDAS = b"pandas"
_HUGGING_FACE = b"huggingface"
# Metadata is free text, so it may be anything but what its key suggests.
_MALFORMED = (KeyError, TypeError, ValueError, OverflowError, RecursionError)


def find_range_index(schema: pa.Schema, rows: int) -> tuple[str, range] | None:
    """Return the name and values of a pandas RangeIndex, if it is data: if it is named, or is not 0, 1, 2..."""
    try:
        (index,) = json.loads(schema.metadata[_PANDAS])["index_columns"]
        name = index["name"]
        values = range(index["start"], index["stop"], index["step"])
        is_default = name is None and values == range(rows)
        if is_default or len(values) != rows or name in schema.names:
            return None
    except _MALFORMED:
        return None
    return UNNAMED_INDEX if name is None else str(name), values


def describe_fields(schema: pa.Schema) -> list[Column]:
    """Return a column for each field, with what Hugging Face and pandas say about it."""
    features = _read_features(schema)
    nullable_types = _read_nullable_types(schema)
    return [
        Column(field, hub_feature=features.get(field.name), pandas_type=nullable_types.get(field.name))
        for field in schema
    ]


def _read_features(schema: pa.Schema) -> dict[str, Any]:
    """Return the Hugging Face feature of each column, by its name."""
    try:
        return dict(json.loads(schema.metadata[_HUGGING_FACE])["info"]["features"])
    except _MALFORMED:
        return {}


def _read_nullable_types(schema: pa.Schema) -> dict[str, dict[str, Any]]:
    """Return pandas' entries for nullable integers and booleans, which it would otherwise read as floats and objects.

    The rest of its metadata is left behind, because the index in it would mislabel shuffled rows.
    """
    try:
        entries = json.loads(schema.metadata[_PANDAS])["columns"]
        return {
            entry["field_name"]: entry
            for entry in entries
            if re.fullmatch(r"U?Int\d+|boolean", entry["numpy_type"])
        }
    except _MALFORMED:
        return {}


def drop_column_metadata(schema: pa.Schema) -> pa.Schema:
    """Return the schema without the entries of Hugging Face and pandas, which describe single columns."""
    metadata = schema.metadata or {}
    return schema.with_metadata(
        {key: metadata[key] for key in metadata if key not in (_PANDAS, _HUGGING_FACE)}
    )


def drop_pandas_metadata(schema: pa.Schema) -> pa.Schema:
    metadata = schema.metadata or {}
    if metadata.pop(_PANDAS, None) is None:
        return schema
    return schema.with_metadata(metadata)


def hub_features(columns: Sequence[Column]) -> dict[str, Any]:
    """Return the Hugging Face feature of each column that has one."""
    return {column.name: column.hub_feature for column in columns if column.hub_feature is not None}


def make_class_label(classes: Sequence[Any], codes_type: pa.DataType) -> Any:
    """Return the Hugging Face feature of a column of codes, or of lists of codes, that stand for these classes."""
    feature = {"names": list(map(str, classes)), "_type": "ClassLabel"}
    return feature if pa.types.is_integer(codes_type) else [feature]


def hub_metadata(features: Mapping[str, Any]) -> dict[bytes, bytes]:
    """Return the entry from which `datasets` takes these features. It infers those of the other columns."""
    return {_HUGGING_FACE: json.dumps({"info": {"features": features}}).encode()} if features else {}


def make_column_metadata(columns: Sequence[Column]) -> dict[bytes, bytes]:
    """Return the metadata for Hugging Face and pandas of a file with these columns."""
    metadata = hub_metadata(hub_features(columns))
    entries = [
        column.pandas_type | {"name": column.name, "field_name": column.name}
        for column in columns
        if column.pandas_type and column.pandas_type.get("pandas_type") == str(column.type)
    ]
    if entries:
        metadata[_PANDAS] = json.dumps(
            {"index_columns": [], "column_indexes": [], "columns": entries}
        ).encode()
    return metadata
