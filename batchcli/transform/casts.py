"""--dtype and --time-unit. A cast that would change an integer or a timestamp, or would overflow, is refused."""

from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import types

from batchcli.core import text
from batchcli.core.arrays import Ints, Mask
from batchcli.core.arrow_types import (
    cast_where_possible,
    convert_and_find_changed,
    is_list,
    is_number,
    is_vector,
    list_parts,
    numpy_type,
    recast,
    with_items,
    working_type,
)
from batchcli.core.column_finder import ColumnFinder
from batchcli.core.context import Context
from batchcli.core.errors import OptionError, OutputError
from batchcli.core.messages import flag, listed, quoted
from batchcli.core.table import Table
from batchcli.core.value_text import scalar_text, unwrap_values
from batchcli.formats import FORMATS
from batchcli.formats.output_options import OutputOptions


def cast_to_dtypes(table: Table, options: OutputOptions, context: Context) -> Table:
    """Cast the numeric features to the bare type of --dtype, and each column that it names to that column's type."""
    by_name = {column.name: column for column in table.columns}
    bare_dtype, entries = options.dtypes()
    finder = ColumnFinder(list(by_name))
    # This input may lack a column whose type was inherited through --fit-from.
    optional_names = options.earlier_fit.cast_columns if options.earlier_fit else ()
    named_dtypes = {
        finder.one(flag("--dtype"), column): dtype
        for column, dtype in entries
        if column in by_name or column not in optional_names
    }
    default_dtypes = dict.fromkeys(table.features, bare_dtype) if bare_dtype else {}
    cast_columns = {}
    not_numbers = []
    for name, dtype in (default_dtypes | named_dtypes).items():
        column = by_name[name]
        target = pa.type_for_alias(dtype)
        type = _cast_type(column.type, target)
        if type is not None:
            cast_columns[name] = column.then(type, partial(cast_numbers, target, name), may_refuse=True)
        elif name in named_dtypes:
            raise OptionError(
                f"{flag('--dtype')}: column {quoted(name)} is {column.type}, not numbers",
                f"{flag('--types')} reads text as numbers",
            )
        else:
            not_numbers.append(name)
    if not_numbers:
        context.note(f"{flag('--dtype')} leaves {listed(not_numbers)} unchanged: it casts only numbers")
    return table.with_columns(cast_columns)


def round_floats_for_array(table: Table, options: OutputOptions, context: Context) -> Table:
    """Apply `round_long_floats` if the output is an array."""
    return round_long_floats(table) if options.is_one_array else table


def round_long_floats(table: Table) -> Table:
    """Round the columns that are decimal only to keep their numbers apart, since no array holds decimals."""
    rounded = {
        column.name: column.then(pa.float64(), partial(cast_numbers, pa.float64(), column.name))
        for column in table.columns
        if (column.stored or column).has_long_floats and types.is_decimal(column.type)
    }
    return table.with_columns(rounded)


def _cast_type(type: pa.DataType, target: pa.DataType) -> pa.DataType | None:
    """Return the type that a column of numbers, or of lists of them, has after the cast, or None for any other."""
    if types.is_dictionary(type):
        return _cast_type(type.value_type, target)
    if isinstance(type, pa.FixedShapeTensorType):
        return pa.fixed_shape_tensor(target, type.shape, type.dim_names, type.permutation)
    if is_list(type) or types.is_fixed_size_list(type):
        item = _cast_type(type.value_type, target)
        return None if item is None else pa.list_(item, getattr(type, "list_size", -1))
    return target if is_number(type) or types.is_decimal(type) else None


def cast_numbers(target: pa.DataType, name: str, array: pa.Array, row_ids: Ints) -> pa.Array:
    """Cast the numbers of the column `name`, or those in its lists. Refuse a value that `target` can't hold."""
    if isinstance(array.type, pa.FixedShapeTensorType):
        storage = cast_numbers(target, name, array.storage, row_ids)
        return pa.ExtensionArray.from_storage(_cast_type(array.type, target), storage)
    if is_vector(array.type):
        bounds, items = list_parts(array)
        return with_items(array, cast_numbers(target, name, items, np.repeat(row_ids, np.diff(bounds))))
    if types.is_null(array.type):
        return pa.nulls(len(array), target)
    is_valid = text.as_mask(array.is_valid())
    numbers = array.drop_null()
    dtype = numpy_type(target)
    if types.is_decimal(array.type):
        converted, is_changed = _convert_decimals(numbers, dtype)
    else:
        converted, is_changed = convert_and_find_changed(numbers.to_numpy(zero_copy_only=False), dtype)
    if is_changed.any():
        first = int(is_changed.argmax())
        raise OutputError(
            f"column {quoted(name)}, row {row_ids[is_valid][first]}: {dtype} can't hold {numbers[first].as_py()}",
            f"choose a wider {flag('--dtype')}, for this column as COL=TYPE",
        )
    values = np.zeros(len(array), converted.dtype)
    values[is_valid] = converted
    return pa.array(values, mask=~is_valid if array.null_count else None)


def _convert_decimals(decimals: pa.Array, dtype: np.dtype[Any]) -> tuple[NDArray[Any], Mask]:
    """Convert decimals through their text, which Arrow rounds correctly. Also return which of them changed.

    Decimals with no fraction count as integers, which must not be rounded.
    """
    digits = scalar_text(unwrap_values(decimals))
    if dtype.kind == "f" and decimals.type.scale > 0:
        return convert_and_find_changed(digits.cast(pa.float64()).to_numpy(), dtype)
    digits = text.rewrite(digits, r"-?[0-9]+\.0*", r"\..*", "")
    wholes = cast_where_possible(digits, pa.uint64() if dtype.kind == "u" else pa.int64())
    converted, changed = convert_and_find_changed(wholes.fill_null(0).to_numpy(), dtype)
    return converted, changed | text.as_mask(wholes.is_null())


def cast_to_time_unit(table: Table, options: OutputOptions, context: Context) -> Table:
    """Store every timestamp, at any depth, in the unit of --time-unit."""
    unit = options.time_unit
    if not unit:
        from_spark = [column.name for column in table.columns if column.is_int96]
        if from_spark and FORMATS[options.format or ""].is_read_by_spark:
            context.note(
                f"the INT96 timestamps of {listed(from_spark)} are written in nanoseconds, which Spark refuses; "
                f"{flag('--time-unit us')} writes microseconds"
            )
        return table
    cast_columns = {}
    for column in table.columns:
        type = _type_in_unit(column.type, unit)
        if type != column.type:
            convert = partial(_convert_timestamps, column.name, unit, type)
            cast_columns[column.name] = column.then(type, convert, may_refuse=True)
    return table.with_columns(cast_columns)


def _type_in_unit(type: pa.DataType, unit: str) -> pa.DataType:
    """Return the type with each timestamp in it, at any depth, in this unit."""

    def inner(field: pa.Field) -> pa.Field:
        return field.with_type(_type_in_unit(field.type, unit))

    if types.is_timestamp(type):
        return pa.timestamp(unit, type.tz)
    if "timestamp[" not in str(type):
        return type
    if types.is_dictionary(type):
        return _type_in_unit(type.value_type, unit)
    if types.is_map(type):
        return pa.map_(inner(type.key_field), inner(type.item_field), type.keys_sorted)
    if types.is_struct(type):
        return pa.struct(map(inner, type))
    if is_list(type) or types.is_fixed_size_list(type):
        return pa.list_(inner(type.value_field), getattr(type, "list_size", -1))
    return type


def _convert_timestamps(name: str, unit: str, type: pa.DataType, values: pa.Array, row_ids: Ints) -> pa.Array:
    """Convert a column to `type`. If that would change a timestamp, find its row by halving, and refuse it."""
    try:
        return recast(values, working_type(type))
    except pa.ArrowInvalid:
        if len(values) > 1:
            for half in np.array_split(np.arange(len(values)), 2):
                # Unlike a slice, `take` drops the items that belong to the other rows.
                _convert_timestamps(name, unit, type, values.take(pa.array(half)), row_ids[half])
        raise OutputError(
            f"column {quoted(name)}, row {row_ids[0]}: {flag('--time-unit', unit)} can't hold its timestamp",
            "leave the option out to keep every digit",
        ) from None
