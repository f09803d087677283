"""--time-unit: timestamps in another unit, at any depth."""

from functools import partial

import pyarrow as pa
from pyarrow import types

from batchcli.core.arrays import Ints
from batchcli.core.arrow_types import is_list, recast, working_type
from batchcli.core.context import Context
from batchcli.core.errors import OutputError
from batchcli.core.messages import flag, listed, quoted
from batchcli.core.table import Table
from batchcli.formats.output_options import OutputOptions


def with_time_unit(table: Table, options: OutputOptions, context: Context) -> Table:
    if not (unit := options.time_unit):
        if options.format == "parquet" and (names := [it.name for it in table.columns if it.is_int96]):
            context.note(
                f"the INT96 timestamps of {listed(names)} are written in nanoseconds, which Spark refuses; "
                f"{flag('--time-unit us')} writes microseconds"
            )
        return table
    retyped = ((it, _in_unit(it.type, unit)) for it in table.columns)
    return table.with_columns(
        {
            it.name: it.then(type, partial(_converted, it.name, unit, type), True)
            for it, type in retyped
            if type != it.type
        }
    )


def _in_unit(type: pa.DataType, unit: str) -> pa.DataType:
    def inner(field: pa.Field) -> pa.Field:
        return field.with_type(_in_unit(field.type, unit))

    if types.is_timestamp(type):
        return pa.timestamp(unit, type.tz)
    if "timestamp[" not in str(type):
        return type
    if types.is_dictionary(type):
        return _in_unit(type.value_type, unit)
    if types.is_map(type):
        return pa.map_(inner(type.key_field), inner(type.item_field), type.keys_sorted)
    if types.is_struct(type):
        return pa.struct(map(inner, type))
    if is_list(type) or types.is_fixed_size_list(type):
        return pa.list_(inner(type.value_field), getattr(type, "list_size", -1))
    return type


def _converted(name: str, unit: str, type: pa.DataType, values: pa.Array, row_ids: Ints) -> pa.Array:
    try:
        return recast(values, working_type(type))
    except pa.ArrowInvalid:
        # Halving finds the row. `take` drops what a slice would share with its neighbours.
        for half in (
            (range(len(values) // 2), range(len(values) // 2, len(values))) if len(values) > 1 else ()
        ):
            _converted(name, unit, type, values.take(pa.array(half)), row_ids[half.start : half.stop])
        raise OutputError(
            f"column {quoted(name)}, row {row_ids[0]}: {flag('--time-unit', unit)} can't hold its timestamp",
            "leave the option out to keep every digit",
        ) from None
