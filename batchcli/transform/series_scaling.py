"""--scale series: the mean and the standard deviation of each series' own training rows."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from batchcli.core import prices
from batchcli.core.arrays import Floats, bounds_of
from batchcli.core.column import Column
from batchcli.core.context import Context
from batchcli.core.errors import InputError
from batchcli.core.fitted import Fitted
from batchcli.core.messages import flag, quoted
from batchcli.core.table import Table
from batchcli.transform.figures import as_floats


def fit_each_series(
    table: Table, figures: Sequence[Fitted], filled_columns: Mapping[str, Column], context: Context
) -> list[Fitted]:
    """Return the figures with each series' own scaling added, for the columns in `filled_columns`.

    Each pass over the table reads as many columns as fit in half the free memory.
    """
    timeline = table.timeline
    assert timeline
    series_names = [str(timeline.name_of(code)) for code in range(timeline.series_count)]
    columns = list(filled_columns.values())
    columns_per_pass = max(1, min(len(columns), context.budget.room // 2 // (8 * table.rows + 1)))
    context.budget.check(prices.values_by_series(columns[0].name, table.rows, columns_per_pass))
    scalings_by_column = {}
    for start in range(0, len(columns), columns_per_pass):
        group = columns[start : start + columns_per_pass]
        for column, values in zip(group, _read_floats(table, group, context), strict=True):
            context.budget.reserve(prices.series_figures(column.name, len(series_names)))
            scalings_by_column[column.name] = _compute_scalings(table, column.name, values, series_names)
    return [replace(fitted, by_series=scalings_by_column.get(fitted.column)) for fitted in figures]


def _read_floats(table: Table, columns: Sequence[Column], context: Context) -> Floats:
    """Return a row of floats for each column."""
    floats = np.empty((len(columns), table.rows))
    done = 0
    context.begin("fitting", table.rows, "rows")
    for piece in table.summarise(columns, _stack_floats, context):
        floats[:, done : done + piece.shape[1]] = piece
        done += piece.shape[1]
        context.advance(piece.shape[1])
    return floats


def _stack_floats(arrays: list[pa.Array]) -> Floats:
    return np.stack(list(map(as_floats, arrays)))


def _compute_scalings(
    table: Table, column: str, values: Floats, names: Sequence[str]
) -> dict[str, list[float]]:
    """Return the offset and the divisor of each series that has a finite training value.

    Each series is summed in time order, so no figure depends on the order of the file or on where chunks end.
    """
    timeline = table.timeline
    assert timeline
    rows = timeline.rows_by_series
    is_used = np.isfinite(values)
    if table.training is not None:
        is_used &= table.training
    is_used = is_used[rows]
    counts = np.add.reduceat(is_used, timeline.bounds[:-1], dtype=np.int64)
    fitted_series = np.flatnonzero(counts)
    counts = counts[fitted_series]
    starts = bounds_of(counts)[:-1]
    values = values[rows[is_used]]
    with np.errstate(over="ignore", invalid="ignore"):
        # `values` is a copy by now, so it is centred and squared in place to save memory.
        means = np.add.reduceat(values, starts) / counts
        values -= np.repeat(means, counts)
        deviations = np.sqrt(np.add.reduceat(np.square(values, out=values), starts) / counts)
    if not np.isfinite(deviations).all():
        raise InputError(f"{flag('--scale')}: the variance of {quoted(column)} is beyond a float's range")
    # As in scikit-learn, a series that varies only by rounding is only shifted.
    divisors = np.where(deviations <= counts * sys.float_info.epsilon * np.abs(means), 1.0, deviations)
    pairs = np.column_stack([means, divisors]).tolist()
    return {names[code]: pair for code, pair in zip(fitted_series.tolist(), pairs, strict=True)}
