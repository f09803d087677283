"""Arrow's arrays as the kernel's buffers, and back. Nothing large is copied."""

import numpy as np
import pyarrow as pa
from pyarrow import types

from batchcli.core import text
from batchcli.core.arrays import Bytes
from batchcli.kernel.abi import Texts
from batchcli.kernel.parse import Parsed
from batchcli.kernel.render import Source, Values
from batchcli.kernel.take import make_views


def _bytes(buffer: pa.Buffer | None) -> Bytes:
    return np.frombuffer(buffer or b"", np.uint8)


def as_texts(array: pa.Array) -> Texts:
    return Texts(_bytes(array.buffers()[2]), text.offsets_of(array))


def as_views(texts: Texts) -> pa.Array:
    buffers = make_views(texts), texts.data
    return pa.Array.from_buffers(text.VIEW, len(texts), [None, *map(pa.py_buffer, buffers)])


def as_values(array: pa.Array, text_source: Source = Source.TEXT) -> Values | None:
    """None for a type that the kernel can't write."""
    type, start, count = array.type, array.offset, len(array)
    validity = _bytes(array.buffers()[0]) if array.null_count else None
    if types.is_integer(type) or types.is_float64(type) or types.is_float32(type):
        kind = "f" if types.is_floating(type) else "i" if types.is_signed_integer(type) else "u"
        values = _bytes(array.buffers()[1])[start * type.byte_width : (start + count) * type.byte_width]
        # Arrow's files may hold their values at any address.
        numbers = np.require(
            values.view(f"{kind}{type.byte_width}"), None if kind == "f" else f"{kind}8", "A"
        )
        source = {"f8": Source.DOUBLE, "f4": Source.SINGLE, "i8": Source.SIGNED, "u8": Source.UNSIGNED}
        return Values(source[f"{kind}{numbers.itemsize}"], numbers, None, validity, start)
    if types.is_boolean(type):
        return Values(Source.BOOLEAN, _bytes(array.buffers()[1]), None, validity, start)
    if types.is_large_string(type):
        texts = as_texts(array)
        return Values(text_source, texts.data, texts.offsets, validity, start)
    if types.is_large_list(type):
        offsets = text.offsets_of(array)
    elif types.is_fixed_size_list(type):
        offsets = np.arange(start, start + count + 1, dtype=np.int64) * type.list_size
    else:
        return None
    items = as_values(array.values[int(offsets[0]) : int(offsets[-1])])
    return items and Values(Source.LIST, None, offsets - offsets[0], validity, start, items)


def as_array(parsed: Parsed, type: pa.DataType) -> pa.Array:
    """Text and lists may have offsets of either width."""
    if types.is_null(type):
        return pa.nulls(parsed.length)
    values: list[np.ndarray] = [parsed.values]
    if types.is_boolean(type):
        values = [np.packbits(parsed.values != 0, bitorder="little")]
    elif types.is_struct(type):
        values = []
    elif types.is_string(type) or types.is_list(type):
        values = [parsed.values.astype(np.int32)]
    if types.is_string(type) or types.is_large_string(type):
        values.append(parsed.text)
    buffers = [None if it is None else pa.py_buffer(it) for it in (parsed.validity, *values)]
    children = [as_array(it, type.field(at).type) for at, it in enumerate(parsed.children)]
    return pa.Array.from_buffers(type, parsed.length, buffers, children=children or None)
