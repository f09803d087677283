"""--fill, --scale and --categories: from what the training rows hold to each column's figures."""

import math
import sys
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from batchcli.core import text
from batchcli.core.arrow_types import working_type
from batchcli.core.canonical import category_text
from batchcli.core.categories import note_lookalikes, refuse_merged_codes
from batchcli.core.column import Column
from batchcli.core.context import Context
from batchcli.core.errors import InputError, OptionError
from batchcli.core.fitted import EarlierFit, Fitted
from batchcli.core.messages import counted, flag, listed, quoted
from batchcli.core.notes import Reporter
from batchcli.core.split_roles import is_training_name
from batchcli.core.table import Table
from batchcli.formats.output_options import OutputOptions
from batchcli.transform.features.moments import Moments
from batchcli.transform.features.rules import Rules, refuse_false_categories, rules_for
from batchcli.transform.features.steps import (
    Value,
    as_floats,
    filled,
    holds_numbers,
    kind_of,
    present,
    with_figures,
)
from batchcli.transform.features.survey import Survey, check_one_hot, survey
from batchcli.transform.labels import LabelScreen

_EPSILON = sys.float_info.epsilon


def with_fitted(table: Table, options: OutputOptions, context: Context) -> Table:
    if not (rules := rules_for(table, options, context)):
        return table
    is_fitted = any(it.fill not in (None, "value") or it.scale or it.categories for it in rules)
    if is_fitted and table.training_split:
        _check_training(table, table.training_split)
    refuse_merged_codes(table.source, [rule.column for rule in rules if rule.categories], context)
    for rule in rules:
        if rule.has_bare_categories:
            refuse_false_categories(table, rule.column, context)
    # A stream has only VALUEs, and any row may yet lack one.
    surveys = [Survey(missing=1)] * len(rules) if table.is_stream else survey(table, rules, context)
    figures = list(map(_figures, rules, surveys))
    if table.is_stream:
        return with_figures(table, figures, {}, context)
    _refuse_unseen_labels(table, figures, context)
    _report(table, list(zip(figures, surveys, strict=True)), context)
    return with_figures(
        table, figures, {it.name: own.missing for it, own in zip(rules, surveys, strict=True)}, context
    )


def _check_training(table: Table, split: str) -> None:
    if not is_training_name(split):
        raise OptionError(
            "no split is named train, so it is not known which rows the figures may come from",
            f"rename the training split in {flag('--splits')}",
        )
    if table.rows and table.training is not None and not table.training.any():
        raise InputError(f"there is nothing to fit on, as the split {quoted(split)} has no rows")


def _refuse_unseen_labels(table: Table, figures: Sequence[Fitted], context: Context) -> None:
    """Refuse --categories for a label if a held-out row has a class that no training row has."""
    if table.training is None:
        return
    training_split = EarlierFit("the training split", {}, figures, labels=table.labels)
    try:
        LabelScreen(table, training_split, "error")(table, context)
    except InputError as error:
        raise InputError(error.problem, f"{flag('--encode-labels')} codes the classes of all rows") from None


def _figures(rules: Rules, found: Survey) -> Fitted:
    fill, column = _fill(rules, found), rules.column
    if fill is not None and found.missing:
        column = filled(column, fill)
    figures = Fitted(rules.name, kind_of(column.type), rules.fill, fill)
    # What a missing value of the training rows has become, once.
    gap = _passed(pa.nulls(min(found.missing_in_training, 1), working_type(rules.column.type)), column)
    if rules.scale:
        moments = found.moments
        for value in as_floats(gap.drop_null()).tolist():
            moments += Moments.repeating(value, found.missing_in_training)
        offset, divisor = _scaling(rules, moments)
        figures = replace(figures, scale_rule=rules.scale, offset=offset, divisor=divisor)
    if rules.categories:
        values = found.tally()[0]
        values = (
            pa.concat_arrays([present(_passed(values, column)), present(gap)])
            if len(values)
            else present(gap)
        )
        categories = category_text(values.drop_null().unique().sort()).to_pylist()
        if gap.null_count and rules.categories == "onehot":
            categories.append(None)
        check_one_hot(rules, len(categories))
        figures = replace(figures, categories_rule=rules.categories, categories=categories)
    return figures


def _passed(values: pa.Array, column: Column) -> pa.Array:
    """Through the column's steps."""
    for step in column.steps:
        values = step(values, np.zeros(len(values), np.int64))
    return values


def _fill(rules: Rules, found: Survey) -> Value | None:
    """Where the training rows have no value, numbers get 0, and others stay missing."""
    is_number = holds_numbers(rules.column.type)
    if rules.fill == "mean":
        return found.moments.mean if found.moments.count else 0.0
    if rules.fill == "median":
        return found.median or 0.0
    if rules.fill != "mode":
        return rules.value
    values, counts = found.tally()
    if pa.types.is_floating(values.type):
        counts = counts * np.isfinite(as_floats(values))
    if not counts.any():
        return 0.0 if is_number else None
    # Of equally common values, the least.
    mode = values.filter(text.from_numpy(counts == counts.max())).sort()[:1]
    is_plain = kind_of(mode.type) != "other" or pa.types.is_boolean(mode.type)
    value: Value = (mode if is_plain else category_text(mode))[0].as_py()
    return value


def _scaling(rules: Rules, moments: Moments) -> tuple[float, float]:
    """As in scikit-learn, a column that varies by no more than rounding counts as constant, and is only shifted."""
    if not moments.count:
        return 0.0, 1.0
    if rules.scale == "standard":
        mean, deviation = moments.mean, moments.deviation
        return mean, deviation if deviation > moments.count * _EPSILON * abs(mean) else 1.0
    if math.isinf(span := moments.most - moments.least):
        raise InputError(f"{flag('--scale')}: the range of {quoted(rules.name)} is beyond a float's")
    return moments.least, span if span >= 10 * _EPSILON else 1.0


def _report(table: Table, found: list[tuple[Fitted, Survey]], reporter: Reporter) -> None:
    for figures, _ in found:
        if figures.categories and figures.kind == "text":
            note_lookalikes(figures.column, pa.array(figures.categories, text.TEXT), reporter)
    rows = table.rows if table.training is None else int(table.training.sum())
    steps = {
        "filling": [it.column for it, _ in found if it.fill_rule not in (None, "value")],
        "scaling": [it.column for it, _ in found if it.scale_rule],
        "categories": [it.column for it, _ in found if it.categories_rule],
    }
    if fitted := [f"{step} for {counted(len(names), 'column')}" for step, names in steps.items() if names]:
        source = f"all {counted(rows, 'row')}" if rows == table.rows else counted(rows, "training row")
        reporter.note(f"fitted on {source}: {', '.join(fitted)}")
    if empty := [
        it.column for it, own in found if own.missing_in_training == rows and it.fill_rule != "value"
    ]:
        reporter.note(
            f"the training rows have no value in {listed(empty)}, so a number is filled with 0 and not scaled, "
            "and nothing else is filled"
        )
    if infinite := {it.column: own.infinite for it, own in found if own.infinite}:
        reporter.note(
            f"the figures leave out {counted(sum(infinite.values()), 'infinite value')} in {listed(infinite)}; "
            "such values stay infinite"
        )
    if gaps := [it.column for it, own in found if own.missing and it.scale_rule and it.fill is None]:
        reporter.note(f"missing values in {listed(gaps)} stay missing; {flag('--fill')} replaces them")
