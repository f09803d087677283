"""Has the kernel parse the blocks of JSON records that hold nothing which the file's first records did not."""

import re
from collections.abc import Mapping
from dataclasses import replace

import pyarrow as pa

from batchcli.core import text
from batchcli.formats.fast.buffers import as_array, as_texts
from batchcli.formats.json.shapes import JsonBlock, Shape
from batchcli.formats.text.records import Records
from batchcli.formats.text.scanning import Extent
from batchcli.kernel.library import is_available
from batchcli.kernel.parse import Field, Parsed, Type, parse_json
from batchcli.kernel.scan import is_utf8

_KERNEL_TYPES = {
    pa.null().id: Type.NULLS,
    pa.bool_().id: Type.BOOLEANS,
    pa.int64().id: Type.INTEGERS,
    pa.float64().id: Type.FLOATS,
    pa.string().id: Type.STRINGS,
    pa.list_(pa.null()).id: Type.LISTS,
    pa.struct([]).id: Type.STRUCTS,
}


class KernelJsonParser:
    """Parses records that have the shapes of a file's first records. Any other value makes it decline the block."""

    def __init__(self, shapes: Mapping[str, Shape]) -> None:
        self._shapes = shapes
        self._types = [shape.column_type for shape in shapes.values()]
        self._fields = _make_fields(shapes, self._types)

    def parse(self, records: Records, block: Records) -> JsonBlock | None:
        """Parse the `records` of a `block` that are not blank, or return None if the kernel declines."""
        if not (self._fields and len(records) and is_available() and is_utf8(text.bytes_of(block.text))):
            return None
        columns = parse_json(as_texts(records.text), self._fields, text.allocate)
        if columns is None:
            return None
        by_key = dict(zip(self._shapes, columns, strict=True))
        return JsonBlock(
            extent=Extent.of(block, len(records)),
            shapes={key: _update_shape(shape, by_key[key]) for key, shape in self._shapes.items()},
            arrays=dict(zip(by_key, map(as_array, columns, self._types), strict=True)),
            absent_keys=frozenset(key for key, column in by_key.items() if column.is_ever_absent),
            rejected=[],
        )


def _make_fields(shapes: Mapping[str, Shape], types: list[pa.DataType]) -> list[Field] | None:
    """Describe to the kernel the values under each key, or return None if it can't parse those of some key."""
    fields = []
    for (key, shape), type in zip(shapes.items(), types, strict=True):
        # Strings that are all NA and the like may yet turn out to be missing numbers.
        may_be_missing_numbers = shape.kinds == {str} and not shape.has_words
        needs_escapes = re.search(r'["\\\x00-\x1f]', key)
        if type.id not in _KERNEL_TYPES or may_be_missing_numbers or needs_escapes:
            return None
        inner = {"": shape.items} if shape.items else shape.fields or {}
        children = _make_fields(inner, [type.field(index).type for index in range(len(inner))])
        if children is None:
            return None
        fields.append(Field(_KERNEL_TYPES[type.id], 0, key.encode(), children))
    return fields


def _update_shape(shape: Shape, column: Parsed) -> Shape:
    """Return the expected shape with what a parsed column adds: its range of integers, or integers among floats."""
    if shape.items:
        return replace(shape, items=_update_shape(shape.items, column.children[0]))
    if shape.fields:
        members = map(_update_shape, shape.fields.values(), column.children)
        return replace(shape, fields=dict(zip(shape.fields, members, strict=True)))
    if shape.kinds - {str} == {int}:
        return replace(shape, least=int(column.values.min(initial=0)), most=int(column.values.max(initial=0)))
    return replace(shape, kinds=shape.kinds | {int}) if column.has_integers else shape
