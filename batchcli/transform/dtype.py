"""--dtype: casts numbers, and refuses any cast that would change an integer or overflow."""

from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import types

from batchcli.core import text
from batchcli.core.arrays import Ints, Mask
from batchcli.core.arrow_types import (
    convert_and_find_changed,
    is_list,
    is_number,
    is_vector,
    list_parts,
    numpy_type,
    with_items,
)
from batchcli.core.column_finder import ColumnFinder
from batchcli.core.context import Context
from batchcli.core.errors import OptionError, OutputError
from batchcli.core.forced_types import cast_where_possible
from batchcli.core.messages import flag, listed, quoted
from batchcli.core.table import Table
from batchcli.core.value_text import scalar_text, unwrap_values
from batchcli.formats.output_options import OutputOptions


def with_dtypes(table: Table, options: OutputOptions, context: Context) -> Table:
    by_name = {column.name: column for column in table.columns}
    general, named = options.dtypes()
    wanted = dict.fromkeys(table.features, general) if general else {}
    finder = ColumnFinder(list(by_name))
    optional = options.earlier_fit.cast_columns if options.earlier_fit else ()
    chosen = {
        finder.one(flag("--dtype"), column): dtype
        for column, dtype in named
        if column in by_name or column not in optional
    }
    changed, passed_over = {}, []
    for name, dtype in (wanted | chosen).items():
        column, target = by_name[name], pa.type_for_alias(dtype)
        if (type := _cast_type(column.type, target)) is not None:
            changed[name] = column.then(type, partial(cast, target, name), may_refuse=True)
        elif name in chosen:
            raise OptionError(
                f"{flag('--dtype')}: column {quoted(name)} is {column.type}, not numbers; "
                f"{flag('--types')} reads text as numbers"
            )
        else:
            passed_over.append(name)
    if passed_over:
        context.note(f"{flag('--dtype')} leaves {listed(passed_over)} unchanged: it casts only numbers")
    return table.with_columns(changed)


def with_floats_for_npz(table: Table, options: OutputOptions, context: Context) -> Table:
    return round_long_floats(table) if options.format == "npz" else table


def round_long_floats(table: Table) -> Table:
    """Round the columns that are decimal only to keep their numbers apart, since no array holds decimals."""
    rounded = {
        column.name: column.then(pa.float64(), partial(cast, pa.float64(), column.name))
        for column in table.columns
        if (column.stored or column).has_long_floats and types.is_decimal(column.type)
    }
    return table.with_columns(rounded)


def _cast_type(type: pa.DataType, target: pa.DataType) -> pa.DataType | None:
    """What a column of numbers, or of lists of them, becomes. None for any other."""
    if types.is_dictionary(type):
        return _cast_type(type.value_type, target)
    if isinstance(type, pa.FixedShapeTensorType):
        return pa.fixed_shape_tensor(target, type.shape, type.dim_names, type.permutation)
    if is_list(type) or types.is_fixed_size_list(type):
        item = _cast_type(type.value_type, target)
        return None if item is None else pa.list_(item, getattr(type, "list_size", -1))
    return target if is_number(type) or types.is_decimal(type) else None


def cast(target: pa.DataType, name: str, array: pa.Array, row_ids: Ints) -> pa.Array:
    if isinstance(array.type, pa.FixedShapeTensorType):
        type = _cast_type(array.type, target)
        storage = cast(target, name, array.storage, row_ids)
        return pa.ExtensionArray.from_storage(type, storage)
    if is_vector(array.type):
        bounds, items = list_parts(array)
        return with_items(array, cast(target, name, items, np.repeat(row_ids, np.diff(bounds))))
    if types.is_null(array.type):
        return pa.nulls(len(array), target)
    valid = text.as_mask(array.is_valid())
    source = array.drop_null()
    dtype = numpy_type(target)
    if types.is_decimal(array.type):
        converted, changed = _from_decimals(source, dtype)
    else:
        converted, changed = convert_and_find_changed(source.to_numpy(zero_copy_only=False), dtype)
    if changed.any():
        at = changed.argmax()
        raise OutputError(
            f"column {quoted(name)}, row {row_ids[valid][at]}: {dtype} can't hold {source[int(at)].as_py()}; "
            f"choose a wider {flag('--dtype')}, for this column as COL=TYPE"
        )
    values = np.zeros(len(array), converted.dtype)
    values[valid] = converted
    return pa.array(values, mask=~valid if array.null_count else None)


def _from_decimals(decimals: pa.Array, dtype: np.dtype[Any]) -> tuple[NDArray[Any], Mask]:
    """Through their text, which Arrow rounds correctly. With no scale, they count as integers."""
    digits = scalar_text(unwrap_values(decimals))
    if dtype.kind == "f" and decimals.type.scale > 0:
        return convert_and_find_changed(digits.cast(pa.float64()).to_numpy(), dtype)
    digits = text.rewrite(digits, r"-?[0-9]+\.0*", r"\..*", "")
    wholes = cast_where_possible(digits, pa.uint64() if dtype.kind == "u" else pa.int64())
    converted, changed = convert_and_find_changed(wholes.fill_null(0).to_numpy(), dtype)
    return converted, changed | text.as_mask(wholes.is_null())
