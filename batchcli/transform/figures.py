"""Applies fitted figures, new or from an earlier run, by adding steps to columns: filling, scaling and coding."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Literal, TypeAlias

import numpy as np
import pyarrow as pa
from pyarrow import types

from batchcli.core import compute as pc
from batchcli.core import text
from batchcli.core.arrays import Floats, Ints, index_type
from batchcli.core.arrow_types import (
    convert_and_find_changed,
    is_encoded,
    is_json,
    is_list,
    is_text,
    list_parts,
    with_items,
    working_type,
)
from batchcli.core.canonical import canonical_text, category_text
from batchcli.core.categories import CodeBook
from batchcli.core.column import Column, CountedStep, Step
from batchcli.core.errors import InputError, OptionError, OutputError
from batchcli.core.fitted import Fitted
from batchcli.core.messages import counted, flag, listed, quoted
from batchcli.core.notes import Change, Reporter
from batchcli.core.table import Table
from batchcli.core.value_text import as_categories, scalar_text, unwrap_values

Value: TypeAlias = bool | int | float | str


def value_type(type: pa.DataType) -> pa.DataType:
    """Return the type of the values of a dictionary or run-end encoded type. Any other type stays."""
    return type.value_type if is_encoded(type) else type


def holds_numbers(type: pa.DataType) -> bool:
    """Whether a column of this type can be averaged and scaled. A column with only nulls counts."""
    type = value_type(type)
    return bool(
        types.is_integer(type) or types.is_floating(type) or types.is_decimal(type) or types.is_null(type)
    )


def kind_of(type: pa.DataType) -> Literal["integer", "float", "text", "other"]:
    """Return the broad kind of a type, as `Fitted.kind` records it."""
    type = value_type(type)
    if types.is_integer(type) or types.is_floating(type):
        return "integer" if types.is_integer(type) else "float"
    return "text" if is_text(type) or is_json(type) else "other"


def nullify_missing(values: pa.Array) -> pa.Array:
    """Return the values with a null for each NaN and each empty text."""
    return values if types.is_null(values.type) else as_categories(unwrap_values(values))


def as_floats(values: pa.Array) -> Floats:
    """Convert numbers to float64, with NaN for null."""
    if types.is_decimal(values.type):
        # Through their text, which Arrow rounds correctly.
        values = scalar_text(unwrap_values(values))
    floats: Floats = values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    return floats


def as_filler(value: Value, type: pa.DataType) -> pa.Array | None:
    """Return an array of this type with just this value, or None if the type can't hold it. A float may be rounded."""
    with suppress(pa.ArrowException, OverflowError, UnicodeError):
        if not types.is_floating(type):
            return category_text(_as_array(value)).cast(working_type(type))
        filler = pa.array([float(value)]).cast(type)
        return filler if np.isfinite(as_floats(filler)).all() else None
    return None


def _as_array(value: Value) -> pa.Array:
    is_unsigned = isinstance(value, int) and value >= 2**63
    return pa.array([value], pa.uint64() if is_unsigned else None)


def fill_column(column: Column, value: Value) -> Column:
    """Return the column with its missing values replaced. Its numbers become float64 if only that holds the value."""
    type = value_type(column.type)
    if types.is_null(type):
        type = _as_array(value).type
    filler = as_filler(value, type)
    if filler is not None:
        return column.then(type, partial(_fill, filler))
    if holds_numbers(type) and type != pa.float64() and not isinstance(value, str):
        return fill_column(as_float_column(column), value)
    raise InputError(
        f"column {quoted(column.name)} is {column.type}, so it can't be filled with {quoted(value)}"
    )


def _fill(filler: pa.Array, values: pa.Array, row_ids: Ints) -> pa.Array:
    if types.is_null(values.type):
        return pa.repeat(filler[0], len(values))
    if types.is_floating(values.type):
        floats = values.to_numpy(zero_copy_only=False)
        return text.from_numpy(np.where(np.isnan(floats), filler.to_numpy(), floats))
    return nullify_missing(values).fill_null(unwrap_values(filler)[0])


def as_float_column(column: Column) -> Column:
    """Return the column as float64. An integer that this would round is refused when it is read."""
    return column.then(pa.float64(), partial(_to_exact_floats, column.name), may_refuse=True)


def _to_exact_floats(name: str, values: pa.Array, row_ids: Ints) -> pa.Array:
    if types.is_integer(values.type):
        _, changed = convert_and_find_changed(values.fill_null(0).to_numpy(), np.dtype(np.float64))
        if changed.any():
            first = int(changed.argmax())
            raise OutputError(
                f"column {quoted(name)}, row {row_ids[first]}: {values[first]} would be rounded as a float",
                f"{flag('--fill COL=mode')} or a whole VALUE keeps integers",
            )
    return pa.array(as_floats(values), mask=text.as_mask(values.is_null()))


def _scale(offset: float | Floats, divisor: float | Floats, values: pa.Array, row_ids: Ints) -> pa.Array:
    with np.errstate(over="ignore"):
        scaled = (as_floats(values) - offset) / divisor
    return (
        pa.array(scaled, mask=text.as_mask(values.is_null()))
        if values.null_count
        else text.from_numpy(scaled)
    )


def _scale_by_series(
    scalings: Floats, series_of_row: Ints, all_ids: Ints | None, values: pa.Array, row_ids: Ints
) -> pa.Array:
    """`scalings` has an offset and a divisor for each series."""
    rows = row_ids if all_ids is None else all_ids.searchsorted(row_ids)
    offsets, divisors = scalings[series_of_row[rows]].T
    return _scale(offsets, divisors, values, row_ids)


def _make_series_steps(table: Table, figures: Sequence[Fitted], reporter: Reporter) -> dict[str, Step]:
    """Return the step of each column that is scaled by series. A series with no figures gets those of all series."""
    series_figures = [fitted for fitted in figures if fitted.scale_rule == "series"]
    if not series_figures:
        return {}
    timeline = table.timeline
    if timeline is None or timeline.series is None:
        raise OptionError(
            f"{flag('--fit-from')}: the earlier run had {flag('--scale series')}, "
            f"which needs {flag('--time')} and {flag('--series')}"
        )
    series_names = [str(timeline.name_of(code)) for code in range(timeline.series_count)]
    series_of_row = np.zeros(table.rows, index_type(len(series_names)))
    series_of_row[timeline.rows] = timeline.series
    steps: dict[str, Step] = {}
    unfitted_series: dict[str, None] = {}
    for fitted in series_figures:
        scaling_of_series = fitted.by_series or {}
        unfitted_series |= dict.fromkeys(name for name in series_names if name not in scaling_of_series)
        scalings = np.array(
            [scaling_of_series.get(name, (fitted.offset, fitted.divisor)) for name in series_names]
        ).reshape(-1, 2)
        steps[fitted.column] = partial(_scale_by_series, scalings, series_of_row, table.row_ids)
    if unfitted_series:
        reporter.note(
            f"{counted(len(unfitted_series), 'series has', 'series have')} no training values, so the figures of all "
            f"series together scale {listed(unfitted_series)}"
        )
    return steps


def _calendar_part(part: str, times: pa.Array, row_ids: Ints) -> pa.Array:
    return getattr(pc, "day_of_week" if part == "weekday" else part)(times).cast(pa.int8())


def _category_codes(categories: CodeBook, keeps_missing: bool, values: pa.Array, row_ids: Ints) -> pa.Array:
    """Return each value's position among the categories, or -1."""
    encoded = pc.dictionary_encode(as_categories(unwrap_values(values)), null_encoding="encode")
    names = category_text(encoded.dictionary)
    codes = categories.look_up(names).fill_null(-1)
    return (pc.if_else(names.is_null(), None, codes) if keeps_missing else codes).take(encoded.indices)


def _count_unseen(codes: pa.Array) -> int:
    count: int = pc.less(codes, 0).true_count
    return count


def _name_unseen(values: pa.Array, codes: pa.Array) -> list[str]:
    """Return the distinct values, or items of lists, that got the code -1."""
    if is_list(codes.type):
        values = list_parts(values)[1]
        codes = list_parts(codes)[1]
    unseen = as_categories(unwrap_values(values)).filter(pc.less(codes, 0))
    names: list[str] = category_text(pc.unique(unseen)).drop_null().to_pylist()
    return names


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
    """Respell text as the number or boolean that it reads as, so that 1.0 matches the category 1."""
    return canonical_text(values)


def _one_hot(code: int, codes: pa.Array, row_ids: Ints) -> pa.Array:
    return text.from_numpy((codes.to_numpy() == code).view(np.int8))


def _code_items(categories: CodeBook, lists: pa.Array, row_ids: Ints) -> pa.Array:
    """Return lists of each item's position among the categories: -1 for an unknown one, and null for a missing one."""
    return with_items(lists, _category_codes(categories, True, list_parts(lists)[1], row_ids))


def _count_unseen_items(codes: pa.Array) -> int:
    return _count_unseen(codes.flatten())


def _has_item(code: int, codes: pa.Array, row_ids: Ints) -> pa.Array:
    """Return 1 for each list that holds this code, and else 0."""
    bounds, items = list_parts(codes)
    places = np.flatnonzero(text.as_mask(pc.equal(items, code)))
    has_item = np.zeros(len(codes), np.int8)
    has_item[bounds.searchsorted(places, "right") - 1] = 1
    return text.from_numpy(has_item * text.as_mask(codes.is_valid()))


def _code_lists(column: Column, figures: Fitted) -> list[Column]:
    """Return a column of 0 and 1 for each category that the column's lists may hold."""
    code = partial(_code_items, CodeBook(pa.array(figures.categories, text.TEXT)))
    coded = column.then(
        pa.list_(pa.int64()), CountedStep(code, Change.UNSEEN_ONE_HOT, _count_unseen_items, _name_unseen)
    )
    return [
        replace(coded.then(pa.int8(), partial(_has_item, code)), field=pa.field(name, pa.int8(), False))
        for code, name in enumerate(figures.names)
    ]


def _scale_and_code(
    column: Column, figures: Fitted, is_label: bool, series_step: Step | None
) -> list[Column]:
    """Return the columns that the figures make of a column that has been filled."""
    if series_step:
        column = column.then(pa.float64(), series_step)
    elif figures.offset is not None and figures.divisor is not None:
        column = column.then(pa.float64(), partial(_scale, figures.offset, figures.divisor))
    if figures.categories is None:
        return [column]
    if figures.categories_rule == "calendar":
        return [
            replace(
                column.then(pa.int8(), partial(_calendar_part, part or "")), field=pa.field(name, pa.int8())
            )
            for part, name in zip(figures.categories, figures.names, strict=True)
        ]
    if is_list(column.type):
        return _code_lists(column, figures)
    is_one_hot = figures.categories_rule == "onehot"
    to_codes = partial(_category_codes, CodeBook(pa.array(figures.categories, text.TEXT)), not is_one_hot)
    if is_label and not is_one_hot:
        # Only --unmatched null lets an unseen label come this far.
        return [column.then(pa.int64(), to_codes).then(pa.int64(), _null_if_unseen)]
    change = Change.UNSEEN_ONE_HOT if is_one_hot else Change.UNSEEN_CODE
    column = column.then(pa.int64(), CountedStep(to_codes, change, _count_unseen, _name_unseen))
    if not is_one_hot:
        return [column]
    return [
        replace(
            column.then(pa.int8(), partial(_one_hot, number)), field=pa.field(name, pa.int8(), nullable=False)
        )
        for number, name in enumerate(figures.names)
    ]


def apply_figures(
    table: Table, figures: Sequence[Fitted], missing: Mapping[str, int], reporter: Reporter
) -> Table:
    """Return the table with these figures applied.

    `missing` has the count of missing values of each column, if known. A column with none is not filled.
    """
    by_name = {column.name: column for column in table.columns}
    filled_columns = {
        fitted.column: fill_column(by_name[fitted.column], fitted.fill)
        for fitted in figures
        if fitted.fill is not None and missing.get(fitted.column, 1)
    }
    _report_filling(figures, by_name, filled_columns, missing, reporter)
    outputs_by_name = {name: [column] for name, column in by_name.items()}
    series_steps = _make_series_steps(table, figures, reporter)
    for fitted in figures:
        column = filled_columns.get(fitted.column, by_name[fitted.column])
        outputs_by_name[fitted.column] = _scale_and_code(
            column, fitted, fitted.column in table.labels, series_steps.get(fitted.column)
        )
    columns = list(chain.from_iterable(outputs_by_name.values()))
    if not columns:
        raise InputError(f"{flag('--categories')} leaves no columns, since there are no training rows")
    for name, count in Counter(column.name for column in columns).items():
        if count > 1:
            raise OptionError(
                f"{flag('--categories')}: two columns would be named {quoted(name)}",
                f"{flag('--rename')} one",
            )
    features = [column.name for name in table.features for column in outputs_by_name[name]]
    labels = [column.name for name in table.labels for column in outputs_by_name[name]]
    return replace(table, columns=columns, features=features, labels=labels, fitted=figures)


def _report_filling(
    figures: Sequence[Fitted],
    before: Mapping[str, Column],
    filled: Mapping[str, Column],
    missing: Mapping[str, int],
    reporter: Reporter,
) -> None:
    """Note how many values are filled, and which columns become floats because of their fill."""
    if counts := {name: missing[name] for name in filled if name in missing}:
        reporter.note(f"filling {counted(sum(counts.values()), 'missing value')} in {listed(counts)}")
    retyped_names = []
    for fitted in figures:
        name = fitted.column
        is_only_filled = name in filled and not (fitted.scale_rule or fitted.categories_rule)
        if (
            is_only_filled
            and kind_of(filled[name].type) == "float"
            and kind_of(before[name].type) in ("integer", "other")
        ):
            retyped_names.append(name)
    if retyped_names:
        reporter.note(f"the values of {listed(retyped_names)} become floats, to hold what fills them")
