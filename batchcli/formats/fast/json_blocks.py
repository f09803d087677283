"""Blocks of JSON records that hold nothing new go to the kernel's parser."""

import re
from collections.abc import Mapping
from dataclasses import replace

import pyarrow as pa

from batchcli.core import text
from batchcli.formats.fast.buffers import as_array, as_texts
from batchcli.formats.json.block import JsonBlock
from batchcli.formats.json.shapes import Shape
from batchcli.formats.text.extents import Extent
from batchcli.formats.text.records import Records
from batchcli.kernel.library import is_available
from batchcli.kernel.parse import Field, Parsed, Type, parse_json
from batchcli.kernel.scan import is_utf8

_TYPES = {
    pa.null().id: Type.NULLS,
    pa.bool_().id: Type.BOOLEANS,
    pa.int64().id: Type.INTEGERS,
    pa.float64().id: Type.FLOATS,
    pa.string().id: Type.STRINGS,
    pa.list_(pa.null()).id: Type.LISTS,
    pa.struct([]).id: Type.STRUCTS,
}


class JsonParser:
    """It expects the values of a file's head: any other makes it decline the block."""

    def __init__(self, head: Mapping[str, Shape]) -> None:
        self._shapes, self._types = head, [it.column_type for it in head.values()]
        fields = list(map(_field, head, head.values(), self._types))
        self._fields = [it for it in fields if it] if all(fields) else []

    def block(self, records: Records, raw: Records) -> JsonBlock | None:
        """`records` are those of `raw` that are not blank."""
        if not (self._fields and len(records) and is_available() and is_utf8(text.bytes_of(raw.text))):
            return None
        if (columns := parse_json(as_texts(records.text), self._fields, text.allocate)) is None:
            return None
        parsed = dict(zip(self._shapes, columns, strict=True))
        return JsonBlock(
            Extent.of(raw, len(records)),
            {key: _seen_in(parsed[key], it) for key, it in self._shapes.items()},
            dict(zip(parsed, map(as_array, columns, self._types), strict=True)),
            frozenset(key for key, it in parsed.items() if it.is_ever_absent),
            [],
        )


def _field(key: str, shape: Shape, type: pa.DataType) -> Field | None:
    # Strings that are all NA and the like may yet turn out to be missing numbers.
    is_unsettled = shape.kinds == {str} and not shape.has_words
    if type.id not in _TYPES or is_unsettled or re.search(r'["\\\x00-\x1f]', key):
        return None
    inner = _inner_shapes(shape)
    children = [_field(name, it, type.field(at).type) for at, (name, it) in enumerate(inner.items())]
    return Field(_TYPES[type.id], 0, key.encode(), [it for it in children if it]) if all(children) else None


def _inner_shapes(shape: Shape) -> dict[str, Shape]:
    return {"": shape.items} if shape.items else shape.fields or {}


def _seen_in(parsed: Parsed, shape: Shape) -> Shape:
    """The head's shape, with this block's integers."""
    if shape.items:
        return replace(shape, items=_seen_in(parsed.children[0], shape.items))
    if shape.fields:
        return replace(
            shape,
            fields=dict(
                zip(shape.fields, map(_seen_in, parsed.children, shape.fields.values()), strict=True)
            ),
        )
    if shape.kinds - {str} == {int}:
        return replace(shape, least=int(parsed.values.min(initial=0)), most=int(parsed.values.max(initial=0)))
    return replace(shape, kinds=shape.kinds | {int}) if parsed.has_integers else shape
