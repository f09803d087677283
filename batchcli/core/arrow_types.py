"""Working types: the few Arrow layouts that every kernel takes, and the way back to the input's types.

Arrow can't `take` from views, overflows 32-bit offsets at 2 GiB, and carries a whole dictionary along with
a few rows. So rows travel with large offsets and no encodings.
"""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
from pyarrow import types

from batchcli.core import compute as pc
from batchcli.core import text
from batchcli.core.arrays import Ints

# Values that no other type holds as they are.
JSON = pa.json_(text.TEXT)


def is_json(type: pa.DataType) -> bool:
    return isinstance(type, pa.JsonType)


def is_text(type: pa.DataType) -> bool:
    return bool(types.is_string(type) or types.is_large_string(type) or types.is_string_view(type))


def is_bytes(type: pa.DataType) -> bool:
    return bool(types.is_binary(type) or types.is_large_binary(type) or types.is_binary_view(type))


def is_list(type: pa.DataType) -> bool:
    """A list of any length and layout."""
    return bool(types.is_list(type) or types.is_large_list(type) or _is_list_view(type))


def _is_list_view(type: pa.DataType) -> bool:
    return bool(types.is_list_view(type) or types.is_large_list_view(type))


def is_encoded(type: pa.DataType) -> bool:
    return bool(types.is_dictionary(type) or types.is_run_end_encoded(type))


def working_type(type: pa.DataType) -> pa.DataType:
    # First, since a wide table asks for each column of each chunk.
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
    """The same values in another layout. Arrow's `cast` knows only some of these pairs."""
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
        return _make_list(bounds, recast(items, type.field(0).type), type, nulls)
    return array.cast(type)


def _children_for(array: pa.StructArray, type: pa.StructType) -> list[pa.Array]:
    """Return a struct's children in the order of another type's fields, with nulls for a field that it lacks."""
    names = [field.name for field in array.type]
    if names == [field.name for field in type]:
        return [array.field(position) for position in range(len(names))]
    return [array.field(field.name) if field.name in names else pa.nulls(len(array)) for field in type]


def as_dictionary(indices: pa.Array, values: pa.Array, type: pa.DataType) -> pa.Array:
    values = recast(values, type.value_type)
    return pa.DictionaryArray.from_arrays(indices.cast(type.index_type), values, ordered=type.ordered)


def list_parts(array: pa.Array) -> tuple[Ints, pa.Array]:
    """Any list or map array as bounds from 0, and the items between them."""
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
    is_large = types.is_large_list(type) or types.is_large_list_view(type)
    layout = [bounds[:-1], np.diff(bounds)] if _is_list_view(type) else [bounds]
    buffers = [pa.array(part).cast(pa.int64() if is_large else pa.int32()).buffers()[1] for part in layout]
    validity = None if nulls is None else pc.invert(nulls).buffers()[1]
    return pa.Array.from_buffers(type, len(bounds) - 1, [validity, *buffers], children=[items])


def leaves(array: pa.Array, wanted: Callable[[pa.DataType], bool]) -> list[pa.Array]:
    """The innermost arrays of a wanted type, at any depth of nesting."""
    if wanted(array.type):
        return [array]
    if types.is_primitive(array.type):
        return []
    if isinstance(array.type, pa.BaseExtensionType):
        return leaves(array.storage, wanted)
    if types.is_struct(array.type):
        return [leaf for child in array.flatten() for leaf in leaves(child, wanted)]
    if is_list(array.type) or types.is_fixed_size_list(array.type) or types.is_map(array.type):
        return leaves(list_parts(present(array))[1], wanted)
    return []


def present(array: pa.Array) -> pa.Array:
    """`drop_null`, which fails on some extension types."""
    return array.filter(array.is_valid()) if array.null_count else array


def inner_types(type: pa.DataType) -> list[pa.DataType]:
    if isinstance(type, pa.BaseExtensionType):
        return [type.storage_type]
    return [type.value_type] if is_encoded(type) else [type.field(at).type for at in range(type.num_fields)]


def tensor_order(type: pa.DataType) -> Ints:
    """Where each element of a tensor is stored, in the shape in which it is seen."""
    stored = np.arange(type.storage_type.list_size, dtype=np.int64).reshape(type.shape)
    return stored.transpose(type.permutation) if type.permutation else stored


def reordered(lists: pa.Array, order: Ints) -> pa.Array:
    """Fixed-size lists with the items of each taken in `order`."""
    bounds, items = list_parts(lists)
    taken = items.take(pa.array((bounds[:-1, None] + order).ravel()))
    return pa.FixedSizeListArray.from_arrays(taken, type=lists.type, mask=lists.is_null())


def with_items(lists: pa.Array, items: pa.Array) -> pa.Array:
    """The same lists, with other values for the items that `list_parts` gives."""
    if types.is_fixed_size_list(lists.type):
        return pa.FixedSizeListArray.from_arrays(items, lists.type.list_size, mask=lists.is_null())
    return pa.LargeListArray.from_arrays(pa.array(list_parts(lists)[0]), items, mask=lists.is_null())


def is_vector(type: pa.DataType) -> bool:
    type = getattr(type, "storage_type", type)
    return not types.is_primitive(type) and bool(is_list(type) or types.is_fixed_size_list(type))


def is_number(type: pa.DataType) -> bool:
    return bool(
        types.is_integer(type) or types.is_floating(type) or types.is_boolean(type) or types.is_null(type)
    )
