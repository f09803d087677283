"""Blocks of JSON Lines that hold nothing new go to Arrow's parser."""

import json

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from batchcli.core import text
from batchcli.formats.json.block import SURROGATE_OR_HUGE, JsonBlock
from batchcli.formats.json.shapes import Shape
from batchcli.formats.text.extents import Extent
from batchcli.formats.text.records import Records, owned_copy

# What Arrow's parser would read differently: long integers, -0 and the above.
_NOT_FOR_ARROW = rf"[^.0-9][0-9]{{16}}|-0[,\]}}\s]|{SURROGATE_OR_HUGE}"


def _is_simple(shape: Shape) -> bool:
    """Scalars, or lists of them: Arrow would fill in a nested object's missing keys."""
    if shape.kinds == {list} and shape.items:
        return _is_simple(shape.items)
    is_numeric = bool(shape.kinds) and shape.kinds <= {int, float}
    return is_numeric or shape.kinds == {bool} or (shape.kinds == {str} and shape.has_words)


def parsed_by_arrow(records: Records, head: JsonBlock, raw: Records) -> JsonBlock | None:
    """The fast path, for a block with nothing that the head did not have."""
    schema = pa.schema({key: shape.column_type for key, shape in head.shapes.items()})
    if not all(map(_is_simple, head.shapes.values())) or any("json" in str(it) for it in schema.types):
        return None
    data, starts, stops = records.layout()
    if (data[starts] != ord("{")).any() or (data[stops - 1] != ord("}")).any():
        return None
    if pc.match_substring_regex(records.text, _NOT_FOR_ARROW).true_count:
        return None
    try:
        table = pyarrow.json.read_json(
            owned_copy(data),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
            pyarrow.json.ParseOptions(schema, newlines_in_values=True, unexpected_field_behavior="error"),
        )
    except pa.ArrowException:
        return None
    if len(table) != len(records):
        return None
    arrays = {key: text.combined(table[key].chunks) for key in head.shapes}
    for key, array in arrays.items():
        if array.null_count and key not in head.absent:
            # Arrow can't tell a null from an absent key.
            spelled = pc.match_substring(
                records.text.filter(array.is_null()), json.dumps(key, ensure_ascii=False)
            )
            if spelled.false_count:
                return None
    shapes = {key: shape.seen_in(arrays[key]) for key, shape in head.shapes.items()}
    return JsonBlock(Extent.of(raw, len(records)), shapes, arrays, head.absent, [])
