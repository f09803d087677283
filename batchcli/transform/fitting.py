"""--fill, --scale and --categories: surveys the training rows, and computes each column's figures from them."""

import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import partial
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from batchcli.core import compute as pc
from batchcli.core import prices, text
from batchcli.core.arrays import Floats, Ints, Mask
from batchcli.core.arrow_types import is_list, working_type
from batchcli.core.canonical import category_text
from batchcli.core.categories import note_lookalikes, refuse_merged_codes
from batchcli.core.chunk import Chunk, apply_steps
from batchcli.core.column import Column, Step
from batchcli.core.context import Context
from batchcli.core.errors import InputError, OptionError
from batchcli.core.fitted import CALENDAR_PARTS, MOST_ONE_HOT, EarlierFit, Fitted
from batchcli.core.messages import counted, flag, listed, quoted
from batchcli.core.notes import Reporter
from batchcli.core.passes import each_chunk, row_ids_at
from batchcli.core.split_roles import is_training_name
from batchcli.core.table import Table
from batchcli.formats.output_options import OutputOptions
from batchcli.transform.column_rules import ColumnRules, assign_rules, refuse_false_categories
from batchcli.transform.figures import (
    Value,
    apply_figures,
    as_floats,
    fill_column,
    holds_numbers,
    kind_of,
    nullify_missing,
)
from batchcli.transform.labels import LabelScreen

# Every float is a whole number of units of 2^-_UNIT_BITS.
_UNIT_BITS = 1074 + 54
# A float's 54 bits are three limbs of so many bits. A float sums `_SUMMED_AT_ONCE` of their products exactly.
_LIMB_BITS = 18
_SUMMED_AT_ONCE = 1 << 14
_EPSILON = sys.float_info.epsilon
# The summary gives the number of categories for so many columns.
_MOST_NAMED = 5


@dataclass(frozen=True)
class _Moments:
    """The count, sum and sum of squares of some floats, with no rounding at all.

    So no figure depends on the order of the rows, or on where chunks end.
    """

    count: int = 0
    total: int = 0  # in units
    squares: int = 0  # in units squared
    least: float = math.inf
    most: float = -math.inf

    @classmethod
    def of(cls, values: Floats) -> "_Moments":
        """Return the moments of finite values."""
        steps = (values[start : start + _SUMMED_AT_ONCE] for start in range(0, len(values), _SUMMED_AT_ONCE))
        return sum(map(cls._of_few, steps), cls())

    @classmethod
    def repeating(cls, value: float, count: int) -> Self:
        """Return the moments of `count` copies of a value."""
        units = int(Fraction(value) * 2**_UNIT_BITS)
        return cls(count, count * units, count * units**2, value, value) if count else cls()

    @classmethod
    def _of_few(cls, values: Floats) -> Self:
        """Split each mantissa into three small integers, which floats can sum exactly for each exponent."""
        mantissas, exponents = np.frexp(values)
        limbs = []
        for _ in range(3):
            mantissas *= 2**_LIMB_BITS
            limbs.append(np.trunc(mantissas))
            mantissas -= limbs[-1]
        high, middle, low = limbs
        limbs_of_squares = [
            high * high,
            2 * high * middle,
            2 * high * low + middle * middle,
            2 * middle * low,
            low * low,
        ]
        total = _sum_limbs(limbs, exponents, power=1)
        squares = _sum_limbs(limbs_of_squares, exponents, power=2)
        return cls(len(values), total, squares, float(values.min()), float(values.max()))

    def __add__(self, other: "_Moments") -> "_Moments":
        return _Moments(
            self.count + other.count,
            self.total + other.total,
            self.squares + other.squares,
            min(self.least, other.least),
            max(self.most, other.most),
        )

    @property
    def mean(self) -> float:
        return self.total / (self.count << _UNIT_BITS)

    @property
    def deviation(self) -> float:
        """The standard deviation of these values as a whole population."""
        return math.isqrt(self.count * self.squares - self.total**2) / (self.count << _UNIT_BITS)


def _sum_limbs(limbs: list[Floats], exponents: NDArray[Any], power: int) -> int:
    """Return the exact sum, in units to this power, of numbers given as limbs from the highest to the lowest."""
    lowest_exponent = int(exponents.min())
    bins = (exponents - lowest_exponent).astype(np.intp)
    total = 0
    for limb in limbs:
        sums_by_exponent = enumerate(np.bincount(bins, limb).tolist())
        total <<= _LIMB_BITS
        total += sum(int(value) << (power * exponent) for exponent, value in sums_by_exponent if value)
    return total << (power * (lowest_exponent + _UNIT_BITS - 3 * _LIMB_BITS))


@dataclass
class _Survey:
    """What a pass has found in one column."""

    missing: int = 0  # among all rows. Every other field is about the training rows
    missing_in_training: int = 0
    infinite: int = 0
    has_clock: bool = False  # whether any time is not midnight
    moments: _Moments = field(default_factory=_Moments)
    numbers: list[Floats] = field(default_factory=list)  # the finite ones, until they give the median
    median: float | None = None
    tallies: list[tuple[pa.Array, Ints]] = field(default_factory=list)  # distinct values, and their counts

    def add(self, other: "_Survey") -> None:
        self.missing += other.missing
        self.missing_in_training += other.missing_in_training
        self.infinite += other.infinite
        self.has_clock |= other.has_clock
        self.moments += other.moments
        self.numbers += other.numbers
        self.tallies += other.tallies

    def tally(self) -> tuple[pa.Array, Ints]:
        """Merge the tallies into one, and return its distinct values and their counts."""
        values, counts = zip(*self.tallies, strict=True)
        encoded = pc.dictionary_encode(text.combine(values))
        totals = np.bincount(encoded.indices.to_numpy(), np.concatenate(counts), len(encoded.dictionary))
        self.tallies = [(encoded.dictionary, totals.astype(np.int64))]
        return self.tallies[0]


def _survey_columns(table: Table, rules: Sequence[ColumnRules], context: Context) -> list[_Survey]:
    """Pass over the table, and return for each column what its rules need to know."""
    # Each survey starts as that of no values, and then takes in one chunk after another.
    surveys = {
        rule.name: _survey_values(rule, pa.nulls(0, working_type(rule.column.type)), None) for rule in rules
    }
    for group in _group_into_passes(rules, _count_training_rows(table), context):
        context.begin("fitting", table.rows, "rows")
        survey_chunk = partial(_survey_chunk, group, table.training, table.row_ids)
        for rows, chunk_surveys in each_chunk(
            table.source, [rule.column for rule in group], survey_chunk, context
        ):
            for rule, chunk_survey in zip(group, chunk_surveys, strict=True):
                surveys[rule.name].add(chunk_survey)
                _merge_tallies(rule, surveys[rule.name], context)
            context.advance(rows)
        for survey in (surveys[rule.name] for rule in group if rule.fill == "median"):
            survey.median = _median(np.concatenate(survey.numbers))
            survey.numbers = []
    return list(surveys.values())


def _count_training_rows(table: Table) -> int:
    return table.rows if table.training is None else int(table.training.sum())


def _group_into_passes(
    rules: Sequence[ColumnRules], rows: int, context: Context
) -> Iterator[Sequence[ColumnRules]]:
    """Yield the rules of each pass. A median needs all its column's values, so a pass takes as many as have room."""
    medians = [rule for rule in rules if rule.fill == "median"]
    rules_without_median = [rule for rule in rules if rule.fill != "median"]
    column_bytes = prices.medians("", rows).size
    at_once = max(1, min(len(medians), context.budget.room // 2 // column_bytes))
    if medians:
        context.budget.check(prices.medians(medians[0].name, rows, at_once + 1))
    yield rules_without_median + medians[:at_once]
    for start in range(at_once, len(medians), at_once):
        yield medians[start : start + at_once]


def _survey_chunk(
    rules: Sequence[ColumnRules], training: Mask | None, all_ids: Ints | None, start: int, chunk: Chunk
) -> tuple[int, list[_Survey]]:
    """Return a chunk's row count, and a survey of each of its columns."""
    is_training = None if training is None else text.from_numpy(training[start : start + chunk.rows])
    row_ids = row_ids_at(all_ids, np.arange(start, start + chunk.rows))
    columns = zip(rules, apply_steps(chunk, [rule.column for rule in rules], row_ids).values(), strict=True)
    return chunk.rows, [_survey_values(rule, values, is_training) for rule, values in columns]


def _survey_values(rules: ColumnRules, values: pa.Array, is_training: pa.Array | None) -> _Survey:
    """Gather what a column's rules need from one chunk. All but the count of missing values is of training rows."""
    values = nullify_missing(values)
    survey = _Survey(missing=values.null_count)
    if is_training is not None:
        values = values.filter(is_training)
    if is_list(values.type):
        # The items of a list are its categories. A missing list or item has none, so it gets no column.
        values = nullify_missing(values.flatten()).drop_null()
    survey.missing_in_training = values.null_count
    if rules.scale or rules.fill in ("mean", "median"):
        floats = as_floats(values)
        finite = floats[np.isfinite(floats)]
        survey.infinite = len(values) - values.null_count - len(finite)
        if rules.fill == "median":
            survey.numbers = [finite]
        if rules.scale or rules.fill == "mean":
            survey.moments = _Moments.of(finite)
    if rules.categories == "calendar":
        survey.has_clock = bool(pc.not_equal(values, pc.floor_temporal(values)).true_count)
    if rules.categories in ("onehot", "codes") or rules.fill == "mode":
        countable = values.cast(pa.float64()) if values.type == pa.null() else values
        counts = pc.value_counts(countable.drop_null())
        survey.tallies = [(counts.field("values"), counts.field("counts").to_numpy())]
    return survey


def _merge_tallies(rules: ColumnRules, survey: _Survey, context: Context) -> None:
    """Merge a column's tallies once the new ones outnumber the merged one, which keeps the time linear."""
    sizes = [len(values) for values, _ in survey.tallies]
    if not sizes or sum(sizes[1:]) <= sizes[0]:
        return
    values, _ = survey.tally()
    _check_one_hot(rules, len(values))
    context.budget.reserve(prices.distinct_values(rules.name, len(values), values.nbytes))


def _check_one_hot(rules: ColumnRules, count: int) -> None:
    if rules.categories == "onehot" and count > MOST_ONE_HOT:
        raise OptionError(
            f"{flag('--categories')}: {quoted(rules.name)} would become over {MOST_ONE_HOT:,} one-hot columns",
            f"give it {flag('--categories COL=codes')}, or leave it out with {flag('--exclude')}",
        )


def _median(numbers: Floats) -> float | None:
    """Return the median, reordering the numbers in place."""
    if not len(numbers):
        return None
    middles = [(len(numbers) - 1) // 2, len(numbers) // 2]
    numbers.partition(middles)
    return _Moments.of(numbers[middles]).mean


def fit_features(table: Table, options: OutputOptions, context: Context) -> Table:
    """Return the table filled, scaled and coded by figures from its training rows."""
    rules = assign_rules(table, options, context)
    if not rules:
        return table
    needs_figures = any(
        rule.fill not in (None, "previous", "value") or rule.scale or rule.categories for rule in rules
    )
    if needs_figures and table.training_split:
        _check_training(table, table.training_split)
    refuse_merged_codes(table.source, [rule.column for rule in rules if rule.categories], context)
    for rule in rules:
        if rule.has_bare_categories:
            refuse_false_categories(table, rule.column, context)
    if table.is_stream:
        # A stream is filled only with values that the user typed, and any column may yet have a missing value.
        figures = [_compute_figures(rule, _Survey(missing=1)) for rule in rules]
        return apply_figures(table, figures, {}, context)
    table, rules = _apply_rules_in_time(table, rules, context)
    surveys = _survey_columns(table, rules, context)
    figures = list(map(_compute_figures, rules, surveys))
    series_columns = {
        rule.name: _fill_if_needed(rule.column, fitted.fill, survey)
        for rule, fitted, survey in zip(rules, figures, surveys, strict=True)
        if rule.scale == "series"
    }
    if series_columns and table.rows:
        from batchcli.transform.series_scaling import fit_each_series

        figures = fit_each_series(table, figures, series_columns, context)
    _refuse_unseen_labels(table, figures, context)
    _report_figures(table, figures, context)
    _report_gaps(list(zip(figures, surveys, strict=True)), _count_training_rows(table), context)
    missing_counts = {rule.name: survey.missing for rule, survey in zip(rules, surveys, strict=True)}
    return apply_figures(table, figures, missing_counts, context)


def _apply_rules_in_time(
    table: Table, rules: list[ColumnRules], context: Context
) -> tuple[Table, list[ColumnRules]]:
    """Fill by previous values and read the dates of a calendar, so that the figures come from the results."""
    names_to_fill = [rule.name for rule in rules if rule.fill == "previous"]
    dated = [rule.name for rule in rules if rule.categories == "calendar"]
    if not (names_to_fill or dated):
        return table, rules
    from batchcli.transform.in_time import prepare_columns

    table = prepare_columns(table, names_to_fill, dated, context)
    by_name = {column.name: column for column in table.columns}
    return table, [replace(rule, column=by_name[rule.name]) for rule in rules]


def _check_training(table: Table, split: str) -> None:
    """Refuse to fit on a split that is not named as the training split, or that is empty."""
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


def _compute_figures(rules: ColumnRules, survey: _Survey) -> Fitted:
    """Return a column's fill, and its scaling or categories as they are once it has been filled."""
    fill = _compute_fill(rules, survey)
    column = _fill_if_needed(rules.column, fill, survey)
    fill_steps = column.steps[len(rules.column.steps) :]
    figures = Fitted(rules.name, kind_of(column.type), rules.fill, fill)
    # If the training rows have missing values, this holds the one value that those become, which may be null.
    filled_missing = _run_steps(
        pa.nulls(min(survey.missing_in_training, 1), working_type(rules.column.type)), fill_steps
    )
    if rules.scale:
        moments = survey.moments
        for value in as_floats(filled_missing.drop_null()).tolist():
            moments += _Moments.repeating(value, survey.missing_in_training)
        offset, divisor = _compute_scaling(rules, moments)
        figures = replace(figures, scale_rule=rules.scale, offset=offset, divisor=divisor)
    if rules.categories == "calendar":
        parts: list[str | None] = [part for part in CALENDAR_PARTS if part != "hour" or survey.has_clock]
        figures = replace(figures, categories_rule="calendar", categories=parts)
    elif rules.categories:
        distinct, _ = survey.tally()
        values = nullify_missing(filled_missing.flatten() if is_list(filled_missing.type) else filled_missing)
        if len(distinct):
            values = pa.concat_arrays([nullify_missing(_run_steps(distinct, fill_steps)), values])
        categories = category_text(values.drop_null().unique().sort()).to_pylist()
        if filled_missing.null_count and rules.categories == "onehot":
            categories.append(None)
        _check_one_hot(rules, len(categories))
        figures = replace(figures, categories_rule=rules.categories, categories=categories)
    return figures


def _fill_if_needed(column: Column, fill: Value | None, survey: _Survey) -> Column:
    return fill_column(column, fill) if fill is not None and survey.missing else column


def _run_steps(values: pa.Array, steps: Sequence[Step]) -> pa.Array:
    for step in steps:
        values = step(values, np.zeros(len(values), np.int64))
    return values


def _compute_fill(rules: ColumnRules, survey: _Survey) -> Value | None:
    """Return the value that fills a column. If its training rows have none, numbers get 0 and others stay missing."""
    is_number = holds_numbers(rules.column.type)
    if rules.fill == "mean":
        return survey.moments.mean if survey.moments.count else 0.0
    if rules.fill == "median":
        return survey.median or 0.0
    if rules.fill != "mode":
        return rules.value
    values, counts = survey.tally()
    if pa.types.is_floating(values.type):
        counts = counts * np.isfinite(as_floats(values))
    if not counts.any():
        return 0.0 if is_number else None
    # Of equally common values, the least is taken.
    mode = values.filter(text.from_numpy(counts == counts.max())).sort()[:1]
    is_plain = kind_of(mode.type) != "other" or pa.types.is_boolean(mode.type)
    value: Value = (mode if is_plain else category_text(mode))[0].as_py()
    return value


def _compute_scaling(rules: ColumnRules, moments: _Moments) -> tuple[float, float]:
    """Return the offset and the divisor. As in scikit-learn, a column that varies only by rounding is only shifted."""
    if not moments.count:
        return 0.0, 1.0
    if rules.scale != "minmax":
        is_constant = moments.deviation <= moments.count * _EPSILON * abs(moments.mean)
        return moments.mean, 1.0 if is_constant else moments.deviation
    span = moments.most - moments.least
    if math.isinf(span):
        raise InputError(f"{flag('--scale')}: the range of {quoted(rules.name)} is beyond a float's")
    return moments.least, span if span >= 10 * _EPSILON else 1.0


def _report_figures(table: Table, figures: Sequence[Fitted], reporter: Reporter) -> None:
    """Say what was fitted, and on which rows."""
    for fitted in figures:
        if fitted.categories and fitted.kind == "text":
            note_lookalikes(fitted.column, pa.array(fitted.categories, text.TEXT), reporter)
    column_counts = {
        "filling": sum(fitted.fill_rule not in (None, "previous", "value") for fitted in figures),
        "scaling": sum(fitted.scale_rule is not None for fitted in figures),
        "categories": sum(fitted.categories_rule is not None for fitted in figures),
    }
    if steps := [f"{step} for {counted(count, 'column')}" for step, count in column_counts.items() if count]:
        rows = _count_training_rows(table)
        source = f"all {counted(rows, 'row')}" if rows == table.rows else counted(rows, "training row")
        reporter.note(f"fitted on {source}: {', '.join(steps)}{_describe_category_counts(figures)}")


def _describe_category_counts(figures: Sequence[Fitted]) -> str:
    """Return how many categories the first few coded columns have, in brackets. An embedding needs that number."""
    coded = [fitted for fitted in figures if fitted.categories_rule in ("codes", "onehot")]
    if not coded:
        return ""
    counts = [
        f"{len(fitted.categories or ()):,} in {quoted(fitted.column)}" for fitted in coded[:_MOST_NAMED]
    ]
    if len(coded) > _MOST_NAMED:
        counts.append(f"and {counted(len(coded) - _MOST_NAMED, 'more column')}")
    return f" ({', '.join(counts)})"


def _report_gaps(columns: Sequence[tuple[Fitted, _Survey]], training_rows: int, reporter: Reporter) -> None:
    """Name the columns that have no values, infinite ones, or missing ones that stay missing."""
    empty = []
    infinite = {}
    unfilled = []
    for fitted, survey in columns:
        if survey.missing_in_training == training_rows and fitted.fill_rule not in ("previous", "value"):
            empty.append(fitted.column)
        if survey.infinite:
            infinite[fitted.column] = survey.infinite
        if survey.missing and fitted.scale_rule and fitted.fill is None and fitted.fill_rule != "previous":
            unfilled.append(fitted.column)
    if empty:
        reporter.note(
            f"the training rows have no value in {listed(empty)}, so a number is filled with 0 and not scaled, "
            "and nothing else is filled"
        )
    if infinite:
        reporter.note(
            f"the figures leave out {counted(sum(infinite.values()), 'infinite value')} in {listed(infinite)}; "
            "such values stay infinite"
        )
    if unfilled:
        reporter.note(f"missing values in {listed(unfilled)} stay missing; {flag('--fill')} replaces them")
