"""Converts Arrow's arrays to the kernel's buffers, and back, without copying anything large."""

import numpy as np
import pyarrow as pa
from pyarrow import types

from batchcli.core import text
from batchcli.core.arrays import Bytes
from batchcli.kernel.abi import Texts
from batchcli.kernel.parse import Parsed
from batchcli.kernel.render import Values, ValueSource
from batchcli.kernel.take import make_views

_SOURCE_OF_DTYPE = {
    "f8": ValueSource.DOUBLE,
    "f4": ValueSource.SINGLE,
    "i8": ValueSource.SIGNED,
    "u8": ValueSource.UNSIGNED,
}


def _as_bytes(buffer: pa.Buffer | None) -> Bytes:
    return np.frombuffer(buffer or b"", np.uint8)


def as_texts(array: pa.Array) -> Texts:
    """Return an array of large strings as the kernel takes it."""
    return Texts(_as_bytes(array.buffers()[2]), text.offsets_of(array))


def as_views(texts: Texts) -> pa.Array:
    """Return the kernel's texts as an array of string views."""
    buffers = [None, pa.py_buffer(make_views(texts)), pa.py_buffer(texts.data)]
    return pa.Array.from_buffers(text.VIEW, len(texts), buffers)


def as_values(array: pa.Array, text_source: ValueSource = ValueSource.TEXT) -> Values | None:
    """Return an array as the kernel needs it to write it as text, or None if the kernel can't write its type.

    `text_source` says whether strings are values, which need quoting, or are encoded already.
    """
    type = array.type
    start = array.offset
    validity = _as_bytes(array.buffers()[0]) if array.null_count else None
    if types.is_integer(type) or types.is_float64(type) or types.is_float32(type):
        numbers = _as_numbers(array)
        return Values(_SOURCE_OF_DTYPE[numbers.dtype.str[1:]], numbers, None, validity, start)
    if types.is_boolean(type):
        return Values(ValueSource.BOOLEAN, _as_bytes(array.buffers()[1]), None, validity, start)
    if types.is_large_string(type):
        texts = as_texts(array)
        return Values(text_source, texts.data, texts.offsets, validity, start)
    if types.is_large_list(type):
        offsets = text.offsets_of(array)
    elif types.is_fixed_size_list(type):
        offsets = np.arange(start, start + len(array) + 1, dtype=np.int64) * type.list_size
    else:
        return None
    items = as_values(array.values[int(offsets[0]) : int(offsets[-1])])
    if items is None:
        return None
    return Values(ValueSource.LIST, None, offsets - offsets[0], validity, start, items)


def _as_numbers(array: pa.Array) -> np.ndarray:
    """Return an array's floats as they are, or its integers in 64 bits."""
    type = array.type
    width = type.byte_width
    data = _as_bytes(array.buffers()[1])[array.offset * width : (array.offset + len(array)) * width]
    # Arrow's files may hold their values at any address, and the kernel needs them aligned ("A").
    if types.is_floating(type):
        return np.require(data.view(f"f{width}"), None, "A")
    kind = "i" if types.is_signed_integer(type) else "u"
    return np.require(data.view(f"{kind}{width}"), f"{kind}8", "A")


def as_array(parsed: Parsed, type: pa.DataType) -> pa.Array:
    """Return a column that the kernel has parsed as an array of `type`, whose offsets may have 32 or 64 bits."""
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
    buffers = [None if buffer is None else pa.py_buffer(buffer) for buffer in (parsed.validity, *values)]
    children = [as_array(child, type.field(index).type) for index, child in enumerate(parsed.children)]
    return pa.Array.from_buffers(type, parsed.length, buffers, children=children or None)
