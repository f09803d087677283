"""Arrow types and layouts: telling them apart, converting between them, and measuring their rows.

Arrow can't `take` from views, overflows 32-bit offsets at 2 GiB, and carries a whole dictionary along with a few
rows. So rows travel in a "working type", which has large offsets and no encoding, and get their own type back last.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import types

from batchcli.core import compute as pc
from batchcli.core import text
from batchcli.core.arrays import Ints, Mask, bounds_of

# The type of a column whose values no other one type holds as they are.
JSON = pa.json_(text.TEXT)
# What an array takes in memory besides its values.
ARRAY_BYTES = 1000
_OFFSET_BYTES = 8


def is_json(type: pa.DataType) -> bool:
    return isinstance(type, pa.JsonType)


def is_text(type: pa.DataType) -> bool:
    return bool(types.is_string(type) or types.is_large_string(type) or types.is_string_view(type))


def is_bytes(type: pa.DataType) -> bool:
    return bool(types.is_binary(type) or types.is_large_binary(type) or types.is_binary_view(type))


def is_list(type: pa.DataType) -> bool:
    """Whether the type is a list of varying length, in any of Arrow's layouts."""
    return bool(types.is_list(type) or types.is_large_list(type) or _is_list_view(type))


def _is_list_view(type: pa.DataType) -> bool:
    return bool(types.is_list_view(type) or types.is_large_list_view(type))


def is_encoded(type: pa.DataType) -> bool:
    """Whether the type is a dictionary or a run-end encoding of another type."""
    return bool(types.is_dictionary(type) or types.is_run_end_encoded(type))


def working_type(type: pa.DataType) -> pa.DataType:
    """Return the layout in which values of this type travel: large offsets, and no encoding, at any depth."""
    # This comes first, since a wide table asks for each column of each chunk.
    if types.is_primitive(type):
        return type

    def inner(field: pa.Field) -> pa.Field:
        # Only a whole column's categories are kept aside, so a nested ranking travels with its values.
        is_ranked = types.is_dictionary(field.type) and field.type.ordered
        return field if is_ranked else field.with_type(working_type(field.type))

    if is_text(type):
        return text.TEXT
    if is_json(type):
        return JSON
    if is_bytes(type):
        return pa.large_binary()
    if is_encoded(type):
        return working_type(type.value_type)
    if is_list(type):
        return pa.large_list(inner(type.value_field))
    if types.is_fixed_size_list(type):
        return pa.list_(inner(type.value_field), type.list_size)
    if types.is_map(type):
        return pa.map_(inner(type.key_field), inner(type.item_field), type.keys_sorted)
    if types.is_struct(type):
        return pa.struct(map(inner, type))
    return type


def recast(array: pa.Array, type: pa.DataType) -> pa.Array:
    """Return the same values as another type or layout. Arrow's `cast` knows only some of these pairs."""
    if array.type == type:
        return array
    if types.is_null(array.type):
        return pa.nulls(len(array), type)
    if types.is_dictionary(array.type):
        return recast(recast(array.dictionary, working_type(array.type)).take(array.indices), type)
    if is_json(type) and is_json(array.type):
        return pa.ExtensionArray.from_storage(type, recast(array.storage, type.storage_type))
    if types.is_run_end_encoded(array.type):
        return recast(pc.run_end_decode(array), type)
    if types.is_dictionary(type):
        encoded = pc.dictionary_encode(array)
        return as_dictionary(encoded.indices, encoded.dictionary, type)
    if types.is_run_end_encoded(type):
        return pc.run_end_encode(recast(array, type.value_type), run_end_type=type.run_end_type)
    nulls = array.is_null() if array.null_count else None
    if types.is_struct(type):
        children = [
            recast(child, field.type) for child, field in zip(_children_for(array, type), type, strict=True)
        ]
        if not children:
            return array
        return pa.StructArray.from_arrays(children, fields=list(type), mask=nulls)
    if types.is_fixed_size_list(type):
        items = recast(list_parts(array)[1], type.value_type)
        return pa.FixedSizeListArray.from_arrays(items, type=type, mask=nulls)
    if is_list(type) or types.is_map(type):
        bounds, items = list_parts(array)
        if types.is_map(type):
            # Writers have different names for a map's keys and values, so those are matched by position.
            items = pa.StructArray.from_arrays(items.flatten(), type.field(0).type.names)
        return _make_list(bounds, recast(items, type.field(0).type), type, nulls)
    return array.cast(type)


def _children_for(array: pa.StructArray, type: pa.StructType) -> list[pa.Array]:
    """Return a struct's children in the order of another type's fields, with nulls for a field that it lacks."""
    names = [field.name for field in array.type]
    if names == [field.name for field in type]:
        return [array.field(position) for position in range(len(names))]
    return [array.field(field.name) if field.name in names else pa.nulls(len(array)) for field in type]


def as_dictionary(indices: pa.Array, values: pa.Array, type: pa.DataType) -> pa.Array:
    """Build an array of a dictionary type from its indices and values."""
    values = recast(values, type.value_type)
    return pa.DictionaryArray.from_arrays(indices.cast(type.index_type), values, ordered=type.ordered)


def list_parts(array: pa.Array) -> tuple[Ints, pa.Array]:
    """Return the bounds, from 0, and the items of any array of lists or maps."""
    if types.is_fixed_size_list(array.type):
        size = array.type.list_size
        return np.arange(len(array) + 1) * size, array.values.slice(array.offset * size, len(array) * size)
    if not len(array):
        return np.zeros(1, np.int64), array.values[:0]
    if _is_list_view(array.type):
        sizes = pc.list_value_length(array).fill_null(0).to_numpy()
        return np.append(0, np.cumsum(sizes, dtype=np.int64)), array.flatten()
    bounds = array.offsets.to_numpy().astype(np.int64)
    return bounds - bounds[0], array.values[bounds[0] : bounds[-1]]


def _make_list(bounds: Ints, items: pa.Array, type: pa.DataType, nulls: pa.Array | None) -> pa.Array:
    """Build an array of any list or map type from the parts that `list_parts` gives."""
    is_large = types.is_large_list(type) or types.is_large_list_view(type)
    layout = [bounds[:-1], np.diff(bounds)] if _is_list_view(type) else [bounds]
    buffers = [pa.array(part).cast(pa.int64() if is_large else pa.int32()).buffers()[1] for part in layout]
    validity = None if nulls is None else pc.invert(nulls).buffers()[1]
    return pa.Array.from_buffers(type, len(bounds) - 1, [validity, *buffers], children=[items])


def find_leaves(array: pa.Array, wanted: Callable[[pa.DataType], bool]) -> list[pa.Array]:
    """Return the innermost arrays whose type is `wanted`, at any depth of nesting."""
    if wanted(array.type):
        return [array]
    if types.is_primitive(array.type):
        return []
    if isinstance(array.type, pa.BaseExtensionType):
        return find_leaves(array.storage, wanted)
    if types.is_struct(array.type):
        return [leaf for child in array.flatten() for leaf in find_leaves(child, wanted)]
    if is_list(array.type) or types.is_fixed_size_list(array.type) or types.is_map(array.type):
        return find_leaves(list_parts(drop_nulls(array))[1], wanted)
    return []


def drop_nulls(array: pa.Array) -> pa.Array:
    """Return the values that are not null. Arrow's `drop_null` fails on some extension types."""
    return array.filter(array.is_valid()) if array.null_count else array


def inner_types(type: pa.DataType) -> list[pa.DataType]:
    """Return the types directly inside a nested, encoded or extension type."""
    if isinstance(type, pa.BaseExtensionType):
        return [type.storage_type]
    return (
        [type.value_type]
        if is_encoded(type)
        else [type.field(number).type for number in range(type.num_fields)]
    )


def tensor_order(type: pa.DataType) -> Ints:
    """Return, in a tensor's logical shape, the position at which each of its elements is stored."""
    stored = np.arange(type.storage_type.list_size, dtype=np.int64).reshape(type.shape)
    return stored.transpose(type.permutation) if type.permutation else stored


def reorder_items(lists: pa.Array, order: Ints) -> pa.Array:
    """Return fixed-size lists with the items of each taken in `order`."""
    bounds, items = list_parts(lists)
    reordered_items = items.take(pa.array((bounds[:-1, None] + order).ravel()))
    return pa.FixedSizeListArray.from_arrays(reordered_items, type=lists.type, mask=lists.is_null())


def with_items(lists: pa.Array, items: pa.Array) -> pa.Array:
    """Return the same lists with other items, which correspond to those that `list_parts` gives."""
    if types.is_fixed_size_list(lists.type):
        return pa.FixedSizeListArray.from_arrays(items, lists.type.list_size, mask=lists.is_null())
    return pa.LargeListArray.from_arrays(pa.array(list_parts(lists)[0]), items, mask=lists.is_null())


def is_vector(type: pa.DataType) -> bool:
    """Whether each value is a list of any kind, or a tensor."""
    type = getattr(type, "storage_type", type)
    return not types.is_primitive(type) and bool(is_list(type) or types.is_fixed_size_list(type))


def is_number(type: pa.DataType) -> bool:
    """Whether a NumPy array of numbers can hold the type. Booleans and a column of nulls count."""
    return bool(
        types.is_integer(type) or types.is_floating(type) or types.is_boolean(type) or types.is_null(type)
    )


def total_row_bytes(arrays: Iterable[pa.Array]) -> Ints | int:
    """Return the bytes that each row takes in all these arrays, or one number if all rows take the same."""
    total: Ints | int = 1
    for array in arrays:
        total = total + _row_bytes(array)
    return total


def _row_bytes(array: pa.Array) -> Ints | int:
    """Return the bytes that each value takes once decoded, or one number if all take the same."""
    type = array.type
    if isinstance(type, pa.BaseExtensionType):
        return _row_bytes(array.storage)
    if types.is_dictionary(type):
        sizes = _row_bytes(array.dictionary)
        if isinstance(sizes, int):
            return sizes
        # A null index points past the dictionary, at a size of 0.
        return np.append(sizes, 0)[_to_int64(array.indices, len(sizes))]
    if types.is_run_end_encoded(type):
        return int(np.max(_row_bytes(array.values), initial=0))
    if types.is_struct(type):
        return total_row_bytes(array.flatten())
    if types.is_nested(type):
        return _list_bytes(array)
    if types.is_string_view(type) or types.is_binary_view(type):
        return text.view_lengths(array) + _OFFSET_BYTES
    if type in (pa.string(), pa.binary(), pa.large_string(), pa.large_binary()):
        return _to_int64(pc.binary_length(array), 0) + _OFFSET_BYTES
    return 0 if types.is_null(type) else -(-int(type.bit_width) // 8)


def _list_bytes(array: pa.Array) -> Ints | int:
    if types.is_map(array.type):
        array = array.view(pa.list_(array.type.field(0)))
    item_counts = _to_int64(pc.list_value_length(array), 0)
    item_bytes = _row_bytes(array.flatten())
    if isinstance(item_bytes, int):
        return item_counts * max(item_bytes, 1) + _OFFSET_BYTES
    bytes_before_row = bounds_of(item_bytes)[bounds_of(item_counts)]
    return np.diff(bytes_before_row) + _OFFSET_BYTES


def _to_int64(numbers: pa.Array, for_null: int) -> Ints:
    wide = numbers.cast(pa.int64())
    integers: Ints = (wide.fill_null(for_null) if wide.null_count else wide).to_numpy()
    return integers


def held_bytes(arrays: Sequence[pa.Array]) -> int:
    """Return the memory that the arrays keep alive. A buffer that several of them share counts once."""
    return int(pa.table(list(arrays), [""] * len(arrays)).get_total_buffer_size()) if arrays else 0


def numpy_type(type: pa.DataType) -> np.dtype[Any]:
    """Return the NumPy type of an Arrow type. Arrow's `to_pandas_dtype` imports pandas in some releases."""
    dtype: np.dtype[Any] = pa.array([], type).to_numpy(zero_copy_only=False).dtype
    return dtype


def convert_and_find_changed(original: NDArray[Any], dtype: np.dtype[Any]) -> tuple[NDArray[Any], Mask]:
    """Return the values as `dtype`, and which of them that changed. A float that is merely rounded does not count."""
    with np.errstate(all="ignore"):
        converted = original.astype(dtype)
        if original.dtype.kind == "f" and dtype.kind == "f":
            return converted, np.isinf(converted) & np.isfinite(original)
        changed = converted.astype(original.dtype) != original
        changed |= (converted < 0) != (original < 0)
        # A float just beyond an integer's range may saturate, and so come back as itself.
        for floats, integers in ((original, converted), (converted, original)):
            if floats.dtype.kind == "f" and integers.dtype.kind in "iu":
                changed |= ~np.isfinite(floats) | (floats >= np.float64(np.iinfo(integers.dtype).max + 1))
        return converted, changed


def cast_where_possible(cells: pa.Array, type: pa.DataType) -> pa.Array:
    """Cast each cell, or make it null. Arrow fails a whole array for one bad cell, so that is found by halving."""
    try:
        return cells.cast(type)
    except pa.ArrowInvalid:
        if len(cells) == 1:
            return pa.nulls(1, type)
    middle = len(cells) // 2
    return pa.concat_arrays([cast_where_possible(half, type) for half in (cells[:middle], cells[middle:])])
