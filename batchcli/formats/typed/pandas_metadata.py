"""The parts of pandas' metadata that are data: an index kept only there, and nullable types."""

import json
import re
from collections.abc import Sequence

import pyarrow as pa

from batchcli.core.column import Column

KEY = b"pandas"
UNNAMED_INDEX = "__index_level_0__"


def range_index(schema: pa.Schema, rows: int) -> tuple[str, range] | None:
    """A RangeIndex is data if it is named, or is not 0, 1, 2..."""
    try:
        (index,) = json.loads(schema.metadata[KEY])["index_columns"]
        name, values = index["name"], range(index["start"], index["stop"], index["step"])
        if len(values) != rows or (name is None and values == range(rows)) or name in schema.names:
            return None
    except (KeyError, TypeError, ValueError, OverflowError):
        return None
    return UNNAMED_INDEX if name is None else str(name), values


def for_shards(metadata: dict[bytes, bytes], columns: Sequence[Column]) -> dict[bytes, bytes]:
    """pandas' entry without the index, which would mislabel shuffled rows.

    Only its nullable integers and booleans stay: without them, pandas would read those as floats and objects.
    """
    types = {column.name: str(column.type) for column in columns}
    try:
        kept = [
            it
            for it in json.loads(metadata[KEY])["columns"]
            if re.fullmatch(r"U?Int\d+|boolean", it["numpy_type"])
            and types.get(it["field_name"]) == it["pandas_type"]
        ]
    except (KeyError, TypeError, ValueError):
        return {}
    return (
        {KEY: json.dumps({"index_columns": [], "column_indexes": [], "columns": kept}).encode()}
        if kept
        else {}
    )
