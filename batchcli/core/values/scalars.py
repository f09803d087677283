"""The text of values that do not nest. CSV and JSON share it, and differ only in quoting."""

import base64
from decimal import Decimal

import numpy as np
import orjson
import pyarrow as pa
from pyarrow import types

from batchcli.core import compute as pc
from batchcli.core import text
from batchcli.core.arrow_types import (
    is_bytes,
    is_text,
    list_parts,
    recast,
    reordered,
    tensor_order,
    working_type,
)
from batchcli.core.values.times import time_text

NON_FINITE_WORDS = ("NaN", "Infinity", "-Infinity")


def unwrapped(array: pa.Array) -> pa.Array:
    """An extension or encoded array as the plain values that it stands for."""
    if types.is_decimal(array.type) and array.type.bit_width < 128:
        # Few kernels take the narrow ones.
        return array.cast(pa.decimal128(array.type.precision, array.type.scale))
    if types.is_dictionary(array.type):
        return recast(array, working_type(array.type))
    if not isinstance(array.type, pa.BaseExtensionType):
        return array
    type, storage = array.type, recast(array.storage, working_type(array.type.storage_type))
    if type.extension_name == "arrow.uuid":
        return _uuids(storage)
    if type.extension_name == "arrow.bool8":
        return storage.cast(pa.bool_())
    if type.extension_name == "arrow.fixed_shape_tensor" and len(type.shape) > 1 and all(type.shape):
        order = tensor_order(type)
        items = list_parts(reordered(storage, order.ravel()))[1]
        for size in order.shape[:0:-1]:
            items = pa.FixedSizeListArray.from_arrays(items, size)
        return pa.FixedSizeListArray.from_arrays(items, order.shape[0], mask=array.is_null())
    return unwrapped(storage)


def is_bare(type: pa.DataType) -> bool:
    """Whether JSON writes the type without quotes."""
    numeric = types.is_integer(type) or types.is_floating(type) or types.is_decimal(type)
    return bool(numeric or types.is_boolean(type) or types.is_null(type))


def scalar_text(array: pa.Array) -> pa.Array:
    """Each value as text, with null for null."""
    type = array.type
    if is_text(type) or types.is_integer(type) or types.is_boolean(type) or types.is_null(type):
        return array.cast(text.TEXT)
    if types.is_floating(type):
        return _floats(array)
    if types.is_decimal(type):
        return _decimals(array)
    if is_bytes(type) or types.is_fixed_size_binary(type):
        return _base64(array.cast(pa.large_binary()))
    return time_text(array)


def _floats(array: pa.Array) -> pa.Array:
    """The shortest digits that read back as the same value. Unlike Arrow, orjson keeps the `.0` of 1.0."""
    if not len(array):
        return pa.array([], text.TEXT)
    values = (array.cast(pa.float32()) if array.type == pa.float16() else array).to_numpy(
        zero_copy_only=False
    )
    listing = np.frombuffer(orjson.dumps(values, option=orjson.OPT_SERIALIZE_NUMPY), np.uint8)
    punctuation = np.concatenate([[0], np.flatnonzero(listing == ord(",")), [len(listing) - 1]])
    pieces = text.from_offsets(listing, np.stack([punctuation, punctuation + 1], axis=1).ravel())
    written = pieces.take(pa.array(np.arange(1, len(pieces), 2)))
    odd = ~np.isfinite(values)
    if not odd.any():
        return written
    words = text.chosen(NON_FINITE_WORDS, np.isinf(values[odd]).astype(np.int64) + (values[odd] < 0))
    return pc.replace_with_mask(
        written, pa.array(odd), text.nulled(words, text.as_mask(array.is_null())[odd])
    )


def _decimals(array: pa.Array) -> pa.Array:
    written = array.cast(text.TEXT)
    # Arrow turns to exponents for tiny values and for zero, and not always in JSON's syntax.
    scientific = pc.match_substring(written, "E").fill_null(False)
    if not scientific.true_count:
        return written
    distinct = pc.dictionary_encode(written.filter(scientific))
    in_full = pa.array([format(Decimal(it), "f") for it in distinct.dictionary.to_pylist()], text.TEXT)
    return pc.replace_with_mask(written, scientific, in_full.take(distinct.indices))


def _base64(array: pa.Array) -> pa.Array:
    """Each value is padded to whole groups of three bytes, so that one call encodes them all."""
    raw = text.filled(array.view(text.TEXT), "")
    missing = -text.lengths(raw) % 3
    padded = text.concat(raw, text.chosen(["", "\0", "\0\0"], missing))
    encoded = np.frombuffer(base64.b64encode(text.bytes_of(padded).data), np.uint8).copy()
    offsets = text.offsets_of(padded) // 3 * 4
    for back in (1, 2):
        encoded[offsets[1:][missing >= back] - back] = ord("=")
    return text.nulled(text.from_offsets(encoded, offsets), text.as_mask(array.is_null()))


def _uuids(array: pa.Array) -> pa.Array:
    digits = np.frombuffer(text.as_matrix(array).tobytes().hex().encode(), np.uint8).reshape(-1, 32)
    dashed = np.insert(digits, [8, 12, 16, 20], ord("-"), axis=1)
    written = text.from_offsets(dashed.ravel(), np.arange(len(array) + 1, dtype=np.int64) * 36)
    return text.nulled(written, text.as_mask(array.is_null()))


def as_categories(values: pa.Array) -> pa.Array:
    """Classes, groups or labels as a CSV file would give them: NaN and empty text are missing, and -0.0 is 0.0."""
    if types.is_floating(values.type):
        floats = values.cast(pa.float32()) if values.type == pa.float16() else values
        return pa.array(floats.to_numpy(zero_copy_only=False) + 0, from_pandas=True)
    if is_text(values.type) or types.is_null(values.type):
        words = values.cast(text.TEXT)
        return text.nulled(words, text.lengths(words) == 0)
    return values
