"""--dtype: casts numbers, and refuses any cast that would change an integer or overflow."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import types

from batchcli.core import text
from batchcli.core.arrays import Ints, Mask
from batchcli.core.arrow_types import is_list, list_parts, with_items
from batchcli.core.cells.overrides import cast_where_possible
from batchcli.core.errors import OutputError
from batchcli.core.messages import quoted
from batchcli.core.values.scalars import scalar_text, unwrapped


def is_vector(type: pa.DataType) -> bool:
    type = getattr(type, "storage_type", type)
    return not types.is_primitive(type) and bool(is_list(type) or types.is_fixed_size_list(type))


def is_number(type: pa.DataType) -> bool:
    return bool(
        types.is_integer(type) or types.is_floating(type) or types.is_boolean(type) or types.is_null(type)
    )


def numpy_type(type: pa.DataType) -> np.dtype[Any]:
    """Arrow's own `to_pandas_dtype` imports pandas in some releases."""
    dtype: np.dtype[Any] = pa.array([], type).to_numpy(zero_copy_only=False).dtype
    return dtype


def cast_type(type: pa.DataType, target: pa.DataType) -> pa.DataType | None:
    """What a column of numbers, or of lists of them, becomes. None for any other."""
    if types.is_dictionary(type):
        return cast_type(type.value_type, target)
    if isinstance(type, pa.FixedShapeTensorType):
        return pa.fixed_shape_tensor(target, type.shape, type.dim_names, type.permutation)
    if is_list(type) or types.is_fixed_size_list(type):
        item = cast_type(type.value_type, target)
        return None if item is None else pa.list_(item, getattr(type, "list_size", -1))
    return target if is_number(type) or types.is_decimal(type) else None


def cast(array: pa.Array, target: pa.DataType, name: str, row_ids: Ints) -> pa.Array:
    """`numbers` are the rows that the values belong to."""
    if isinstance(array.type, pa.FixedShapeTensorType):
        type = cast_type(array.type, target)
        storage = cast(array.storage, target, name, row_ids)
        return pa.ExtensionArray.from_storage(type, storage)
    if is_vector(array.type):
        bounds, items = list_parts(array)
        return with_items(array, cast(items, target, name, np.repeat(row_ids, np.diff(bounds))))
    if types.is_null(array.type):
        return pa.nulls(len(array), target)
    valid = text.as_mask(array.is_valid())
    source = array.drop_null()
    dtype = numpy_type(target)
    if types.is_decimal(array.type):
        converted, changed = _from_decimals(source, dtype)
    else:
        converted, changed = converted_exactly(source.to_numpy(zero_copy_only=False), dtype)
    if changed.any():
        at = changed.argmax()
        raise OutputError(
            f"column {quoted(name)}, row {row_ids[valid][at]}: {dtype} can't hold {source[int(at)].as_py()}; "
            "choose a wider --dtype, for this column as COL=TYPE"
        )
    values = np.zeros(len(array), converted.dtype)
    values[valid] = converted
    return pa.array(values, mask=~valid if array.null_count else None)


def _from_decimals(decimals: pa.Array, dtype: np.dtype[Any]) -> tuple[NDArray[Any], Mask]:
    """Through their text, which Arrow rounds correctly. With no scale, they count as integers."""
    digits = scalar_text(unwrapped(decimals))
    if dtype.kind == "f" and decimals.type.scale > 0:
        return converted_exactly(digits.cast(pa.float64()).to_numpy(), dtype)
    digits = text.rewrite(digits, r"-?[0-9]+\.0*", r"\..*", "")
    wholes = cast_where_possible(digits, pa.uint64() if dtype.kind == "u" else pa.int64())
    converted, changed = converted_exactly(wholes.fill_null(0).to_numpy(), dtype)
    return converted, changed | text.as_mask(wholes.is_null())


def converted_exactly(original: NDArray[Any], dtype: np.dtype[Any]) -> tuple[NDArray[Any], Mask]:
    """The values as `dtype`, and which of them changed. A float that is merely rounded does not count."""
    with np.errstate(all="ignore"):
        converted = original.astype(dtype)
        if original.dtype.kind == "f" and dtype.kind == "f":
            return converted, np.isinf(converted) & np.isfinite(original)
        changed = (converted.astype(original.dtype) != original) | ((converted < 0) != (original < 0))
        # A float just beyond an integer's range may saturate, and so come back as itself.
        for floats, integers in ((original, converted), (converted, original)):
            if floats.dtype.kind == "f" and integers.dtype.kind in "iu":
                changed |= ~np.isfinite(floats) | (floats >= np.float64(np.iinfo(integers.dtype).max + 1))
        return converted, changed
