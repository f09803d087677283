"""Turns figures into the steps of columns, be they new or an earlier run's."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Literal, TypeAlias

import numpy as np
import pyarrow as pa
from pyarrow import types

from batchcli.core import compute as pc
from batchcli.core import text
from batchcli.core.arrays import Floats, Ints
from batchcli.core.arrow_types import (
    convert_and_find_changed,
    is_encoded,
    is_json,
    is_text,
    working_type,
)
from batchcli.core.canonical import canonical_text, category_text
from batchcli.core.column import Column, CountedStep
from batchcli.core.errors import InputError, OptionError, OutputError
from batchcli.core.fitted import Fitted
from batchcli.core.messages import counted, flag, listed, quoted
from batchcli.core.notes import Change, Reporter
from batchcli.core.table import Table
from batchcli.core.value_text import as_categories, scalar_text, unwrap_values

Value: TypeAlias = bool | int | float | str


def value_type(type: pa.DataType) -> pa.DataType:
    return type.value_type if is_encoded(type) else type


def holds_numbers(type: pa.DataType) -> bool:
    """An empty column counts."""
    type = value_type(type)
    return bool(
        types.is_integer(type) or types.is_floating(type) or types.is_decimal(type) or types.is_null(type)
    )


def kind_of(type: pa.DataType) -> Literal["integer", "float", "text", "other"]:
    type = value_type(type)
    if types.is_integer(type) or types.is_floating(type):
        return "integer" if types.is_integer(type) else "float"
    return "text" if is_text(type) or is_json(type) else "other"


def present(values: pa.Array) -> pa.Array:
    """With null for every missing value."""
    return values if types.is_null(values.type) else as_categories(unwrap_values(values))


def as_floats(values: pa.Array) -> Floats:
    """With NaN for null."""
    if types.is_decimal(values.type):
        # Through their text, which Arrow rounds correctly.
        values = scalar_text(unwrap_values(values))
    floats: Floats = values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    return floats


def as_filler(value: Value, type: pa.DataType) -> pa.Array | None:
    """None if the type can't hold it. A float may be rounded."""
    with suppress(pa.ArrowException, OverflowError, UnicodeError):
        if not types.is_floating(type):
            return category_text(pa.array([value], pa.uint64() if _is_unsigned(value) else None)).cast(
                working_type(type)
            )
        filler = pa.array([float(value)]).cast(type)
        return filler if np.isfinite(as_floats(filler)).all() else None
    return None


def _is_unsigned(value: Value) -> bool:
    return isinstance(value, int) and value >= 2**63


def filled(column: Column, value: Value) -> Column:
    """Integers become floats where only those can hold the value."""
    type = value_type(column.type)
    if types.is_null(type):
        type = pa.array([value], pa.uint64() if _is_unsigned(value) else None).type
    if (filler := as_filler(value, type)) is None and holds_numbers(type) and not isinstance(value, str):
        return filled(as_float_column(column), value) if type != pa.float64() else _refuse(column, value)
    if filler is None:
        return _refuse(column, value)
    return column.then(type, partial(_fill, filler))


def _refuse(column: Column, value: Value) -> Column:
    raise InputError(
        f"column {quoted(column.name)} is {column.type}, so it can't be filled with {quoted(value)}"
    )


def _fill(filler: pa.Array, values: pa.Array, row_ids: Ints) -> pa.Array:
    if types.is_null(values.type):
        return pa.repeat(filler[0], len(values))
    if types.is_floating(values.type):
        floats = values.to_numpy(zero_copy_only=False)
        return text.from_numpy(np.where(np.isnan(floats), filler.to_numpy(), floats))
    return present(values).fill_null(unwrap_values(filler)[0])


def as_float_column(column: Column) -> Column:
    return column.then(pa.float64(), partial(_exact_floats, column.name), may_refuse=True)


def _exact_floats(name: str, values: pa.Array, row_ids: Ints) -> pa.Array:
    if types.is_integer(values.type):
        changed = convert_and_find_changed(values.fill_null(0).to_numpy(), np.dtype(np.float64))[1]
        for at in np.flatnonzero(changed)[:1].tolist():
            raise OutputError(
                f"column {quoted(name)}, row {row_ids[at]}: {values[at]} would be rounded as a float",
                f"{flag('--fill COL=mode')} or a whole VALUE keeps integers",
            )
    return pa.array(as_floats(values), mask=text.as_mask(values.is_null()))


def _scale(offset: float, divisor: float, values: pa.Array, row_ids: Ints) -> pa.Array:
    with np.errstate(over="ignore"):
        scaled = (as_floats(values) - offset) / divisor
    return (
        pa.array(scaled, mask=text.as_mask(values.is_null()))
        if values.null_count
        else text.from_numpy(scaled)
    )


def _codes(categories: pa.Array, keeps_missing: bool, values: pa.Array, row_ids: Ints) -> pa.Array:
    """Return each value's position among the categories, or -1."""
    found = pc.dictionary_encode(as_categories(unwrap_values(values)), null_encoding="encode")
    names = category_text(found.dictionary)
    codes = pc.index_in(names, categories).fill_null(-1).cast(pa.int64())
    return (pc.if_else(names.is_null(), None, codes) if keeps_missing else codes).take(found.indices)


def _count_unseen(codes: pa.Array) -> int:
    count: int = pc.less(codes, 0).true_count
    return count


def _null_if_unseen(codes: pa.Array, row_ids: Ints) -> pa.Array:
    return pc.if_else(pc.less(codes, 0), None, codes)


def was_text(figures: Iterable[Fitted]) -> dict[str, bool]:
    """Return whether each column whose cells are matched by their spelling was text when it was fitted."""
    spelled = {}
    for fitted in figures:
        categories = set(fitted.categories or ())
        is_number_or_boolean = fitted.kind != "other" or categories <= {"true", "false", None}
        if fitted.kind == "text" or (categories and is_number_or_boolean):
            spelled[fitted.column] = fitted.kind == "text"
    return spelled


def match_earlier_spelling(columns: Iterable[Column], was_text: Mapping[str, bool]) -> list[Column]:
    """Read columns as text or as numbers, as an earlier run did, whatever type their present cells suggest."""
    matched = []
    for column in columns:
        if column.name in was_text and not column.is_forced:
            is_guessed = column.stats and not (column.is_partly_text or is_text(column.type))
            if was_text[column.name] and is_guessed and not types.is_temporal(column.type):
                column = replace(column, field=column.field.with_type(pa.string()))
            elif not was_text[column.name] and is_text(column.type):
                column = column.then(pa.string(), _as_if_typed)
        matched.append(column)
    return matched


def _as_if_typed(values: pa.Array, row_ids: Ints) -> pa.Array:
    return canonical_text(values)


def _one_hot(code: int, codes: pa.Array, row_ids: Ints) -> pa.Array:
    return text.from_numpy((codes.to_numpy() == code).view(np.int8))


def _scale_and_code(column: Column, figures: Fitted, is_label: bool) -> list[Column]:
    """Return the columns that the figures make of a column that has been filled."""
    if figures.offset is not None and figures.divisor is not None:
        column = column.then(pa.float64(), partial(_scale, figures.offset, figures.divisor))
    if figures.categories is None:
        return [column]
    is_one_hot = figures.categories_rule == "onehot"
    code = partial(_codes, pa.array(figures.categories, text.TEXT), not is_one_hot)
    if is_label and not is_one_hot:
        # Only --unmatched null lets an unseen label come this far.
        return [column.then(pa.int64(), code).then(pa.int64(), _null_if_unseen)]
    change = Change.UNSEEN_ONE_HOT if is_one_hot else Change.UNSEEN_CODE
    column = column.then(pa.int64(), CountedStep(code, change, _count_unseen))
    if not is_one_hot:
        return [column]
    return [
        replace(column.then(pa.int8(), partial(_one_hot, code)), field=pa.field(name, pa.int8(), False))
        for code, name in enumerate(figures.names)
    ]


def with_figures(
    table: Table, figures: Sequence[Fitted], missing: Mapping[str, int], reporter: Reporter
) -> Table:
    """A column is filled unless it is known to have no `missing` values."""
    by_name, made = {it.name: it for it in table.columns}, dict[str, list[Column]]()
    counts, retyped = dict[str, int](), list[str]()
    for own in figures:
        column = by_name[name := own.column]
        if own.fill is not None and missing.get(name, 1):
            column, counts[name] = filled(column, own.fill), missing.get(name, 0)
        if kind_of(by_name[name].type) in ("integer", "other") and kind_of(column.type) == "float":
            retyped += [] if own.scale_rule or own.categories_rule else [name]
        made[name] = _scale_and_code(column, own, name in table.labels)
    if counts := {name: it for name, it in counts.items() if it}:
        reporter.note(f"filling {counted(sum(counts.values()), 'missing value')} in {listed(counts)}")
    if retyped:
        reporter.note(f"the values of {listed(retyped)} become floats, to hold what fills them")
    columns = [it for column in table.columns for it in made.get(column.name, [column])]
    names = set[str]()
    for name in (it.name for it in columns):
        if name in names:
            raise OptionError(
                f"{flag('--categories')}: two columns would be named {quoted(name)}",
                f"{flag('--rename')} one",
            )
        names.add(name)
    features, labels = (
        [it.name for name in role for it in made.get(name, [by_name[name]])]
        for role in (table.features, table.labels)
    )
    if not columns:
        raise InputError(f"{flag('--categories')} leaves no columns, since there are no training rows")
    return replace(table, columns=columns, features=features, labels=labels, fitted=figures)
