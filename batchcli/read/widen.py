"""One column out of the same column in two inputs: in a type that holds both without loss, or an error."""

from dataclasses import replace

import pyarrow as pa
from pyarrow import types

from batchcli.core import compute as pc
from batchcli.core.arrow_types import is_list, is_text, working_type
from batchcli.core.cell_kinds import BLANK, Kind, infer_type
from batchcli.core.column import Column
from batchcli.formats.typed.reader import with_categories


def widened(first: Column, second: Column) -> Column | None:
    """For two columns read from text, or two that are not."""
    merged = replace(
        first,
        note=first.note or second.note,
        refusal=first.refusal or second.refusal,
        has_long_floats=first.has_long_floats or second.has_long_floats,
        is_int96=first.is_int96 or second.is_int96,
        is_respelled=first.is_respelled or second.is_respelled,
    )
    if first.stats and second.stats:
        stats = first.stats + second.stats
        type = first.type if first.is_forced else infer_type(stats.kinds)
        return replace(merged, field=first.field.with_type(type), stats=stats)
    if types.is_dictionary(first.type) and first.type == second.type:
        if first.categories is None or second.categories is None:
            return replace(
                merged,
                field=first.field.with_type(pa.dictionary(pa.int32(), first.type.value_type)),
                categories=None,
            )
        return with_categories(merged, pc.unique(pa.concat_arrays([first.categories, second.categories])))
    type = common_type(first.type, second.type)
    if type is None:
        return None
    field = first.field.with_type(type).with_nullable(first.field.nullable or second.field.nullable)
    return replace(
        merged,
        field=field,
        categories=(second if types.is_null(first.type) else first).categories
        if types.is_dictionary(type)
        else None,
    )


def with_text(typed: Column, from_text: Column) -> Column | None:
    """For a column that is typed in some inputs and read from text in others."""
    assert from_text.stats
    kinds = from_text.stats.kinds
    type = typed.type.value_type if types.is_dictionary(typed.type) else typed.type
    # Text keeps whatever was typed, and a column of NA fits among any values.
    if not is_text(type) and (kinds & ~BLANK or types.is_null(type)):
        type = common_type(type, from_text.type)
        is_rounded = type is not None and types.is_floating(type) and kinds & Kind.INEXACT
        if type is None or is_rounded or (kinds & Kind.UNSIGNED and type == pa.int64()):
            return None
    return Column(
        pa.field(typed.name, type),
        is_partly_text=True,
        is_forced=typed.is_forced,
        note=typed.note,
        refusal=from_text.refusal,
    )


def common_type(first: pa.DataType, second: pa.DataType) -> pa.DataType | None:
    """Where a value may still not fit, as a large integer among floats, reading it is an error."""
    if first == second or types.is_null(second):
        return first
    if types.is_null(first):
        return second
    first, second = (it.value_type if types.is_dictionary(it) else it for it in (first, second))
    if working_type(first) == working_type(second):
        return first
    pair = (first, second)
    if all(is_list(it) or types.is_fixed_size_list(it) for it in pair):
        item = common_type(first.value_type, second.value_type)
        return None if item is None else pa.list_(item)
    if all(map(types.is_struct, pair)) and {it.name for it in first} == {it.name for it in second}:
        fields = {it.name: common_type(it.type, second.field(it.name).type) for it in first}
        return None if any(it is None for it in fields.values()) else pa.struct(fields)
    if all(types.is_integer(it) or types.is_floating(it) for it in pair) and any(
        map(types.is_floating, pair)
    ):
        return max(pair, key=lambda it: it.bit_width) if all(map(types.is_floating, pair)) else pa.float64()
    families = (
        types.is_integer,
        types.is_decimal,
        types.is_timestamp,
        types.is_date,
        types.is_time,
        types.is_duration,
    )
    if not any(all(map(is_in_family, pair)) for is_in_family in families):
        return None
    try:
        return pa.unify_schemas([pa.schema({"": it}) for it in pair], promote_options="permissive").types[0]
    except pa.ArrowException:
        return None
