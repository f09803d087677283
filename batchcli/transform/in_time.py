"""The transforms that know about time: --fill previous, and the dates and times behind --categories COL=calendar.

Both come before any figure is fitted, and need none.
"""

from functools import partial

import numpy as np
import pyarrow as pa
from pyarrow import types

from batchcli.core import compute as pc
from batchcli.core import prices, text
from batchcli.core.arrays import Ints, Mask
from batchcli.core.arrow_types import working_type
from batchcli.core.cell_kinds import Notation
from batchcli.core.chunk import Chunk, apply_steps
from batchcli.core.column import Column
from batchcli.core.context import Context
from batchcli.core.dates import DateSpelling, drop_zones, read_instants
from batchcli.core.errors import InputError, OptionError
from batchcli.core.messages import counted, flag, listed, quoted
from batchcli.core.passes import each_chunk, row_ids_at
from batchcli.core.table import Table
from batchcli.transform.figures import nullify_missing, value_type

_WALL_TIME = pa.timestamp("us")


def prepare_columns(table: Table, filled: list[str], dated: list[str], context: Context) -> Table:
    """Return the table with the columns `filled` by their previous values, and the columns `dated` as timestamps."""
    if filled:
        table = _fill_with_previous(table, filled, context)
    times = {
        column.name: _read_wall_times(table, column, context)
        for column in table.columns
        if column.name in dated
    }
    return table.with_columns(times)


# --fill previous


def _fill_with_previous(table: Table, names: list[str], context: Context) -> Table:
    """Fill each missing value with the last one before it in its series. One with none before it stays missing."""
    if table.timeline is None:
        raise OptionError(
            f"{flag('--fit-from')}: the earlier run had {flag('--fill previous')}, which needs {flag('--time')}"
        )
    columns = [column for column in table.columns if column.name in names]
    donors = {}  # for each column, the rows to fill and the rows that their values come from
    unfilled_counts = {}
    for column, missing_bits in zip(columns, _find_missing(table, columns, context), strict=True):
        rows, earlier_rows = _find_previous_rows(
            table, np.unpackbits(missing_bits, count=table.rows).view(np.bool_)
        )
        if leading_count := int(np.count_nonzero(earlier_rows < 0)):
            unfilled_counts[column.name] = leading_count
        if leading_count < len(rows):
            donors[column.name] = rows[earlier_rows >= 0], earlier_rows[earlier_rows >= 0]
    filled_columns = {
        column.name: _fill_from_rows(table, column, *donors[column.name], context)
        for column in columns
        if column.name in donors
    }
    if filled_columns:
        count = sum(len(rows) for rows, _ in donors.values())
        context.note(
            f"filling {counted(count, 'missing value')} in {listed(filled_columns)} with the previous one"
        )
    if unfilled_counts:
        context.note(
            f"{flag('--fill previous')} leaves {counted(sum(unfilled_counts.values()), 'value')} missing in "
            f"{listed(unfilled_counts)}, where a series starts with none"
        )
    return table.with_columns(filled_columns)


def _find_missing(table: Table, columns: list[Column], context: Context) -> list[np.ndarray]:
    """Return for each column a bit for each row, which is set if its value is missing."""
    pieces = list(table.summarise(columns, _mark_missing, context))
    return [
        np.packbits(
            text.as_mask(text.combine([pa.array([], pa.bool_()), *(piece[position] for piece in pieces)]))
        )
        for position in range(len(columns))
    ]


def _mark_missing(arrays: list[pa.Array]) -> list[pa.Array]:
    return [nullify_missing(values).is_null() for values in arrays]


def _find_previous_rows(table: Table, is_missing: Mask) -> tuple[Ints, Ints]:
    """Return the rows that take part and have no value, ascending, and for each the last earlier row with one,
    or -1.
    """
    timeline = table.timeline
    assert timeline
    in_order = timeline.rows_by_series
    missing = np.flatnonzero(is_missing[in_order])
    starts_run = np.diff(missing, prepend=-2) > 1
    before_run = missing[starts_run][np.cumsum(starts_run) - 1] - 1
    series_starts = timeline.bounds[timeline.bounds.searchsorted(missing, "right") - 1]
    earlier_rows = np.where(before_run >= series_starts, in_order[before_run], -1)
    order = np.argsort(in_order[missing])
    return in_order[missing][order], earlier_rows[order]


def _fill_from_rows(table: Table, column: Column, rows: Ints, donors: Ints, context: Context) -> Column:
    """Return the column in which each of `rows` has the value of its donor."""
    distinct, choices = np.unique(donors, return_inverse=True)
    take_donors = partial(_take_rows, column, distinct, table.row_ids)
    values = text.combine(list(each_chunk(table.source, [column], take_donors, context)))
    context.budget.reserve(prices.previous_values(column.name, len(rows), values.nbytes))
    step = partial(_replace_rows, row_ids_at(table.row_ids, rows), choices, values)
    return column.then(value_type(column.type), step)


def _take_rows(column: Column, rows: Ints, all_ids: Ints | None, start: int, chunk: Chunk) -> pa.Array:
    """Return a chunk's values in those of the ascending `rows` that it has."""
    row_ids = row_ids_at(all_ids, np.arange(start, start + chunk.rows))
    (values,) = apply_steps(chunk, [column], row_ids).values()
    first, stop = rows.searchsorted([start, start + chunk.rows])
    return values.take(text.from_numpy(rows[first:stop] - start))


def _replace_rows(
    filled_ids: Ints, choices: Ints, fillers: pa.Array, values: pa.Array, row_ids: Ints
) -> pa.Array:
    """Give the row with the number `filled_ids[i]` the value `fillers[choices[i]]`."""
    places = np.minimum(filled_ids.searchsorted(row_ids), len(filled_ids) - 1)
    is_filled = filled_ids[places] == row_ids
    chunk_fillers = fillers.take(text.from_numpy(choices[places[is_filled]]))
    picks = np.where(is_filled, len(values) + np.cumsum(is_filled) - 1, np.arange(len(values)))
    return pa.concat_arrays([values, chunk_fillers]).take(text.from_numpy(picks))


# --categories COL=calendar


def _read_wall_times(table: Table, column: Column, context: Context) -> Column:
    """Return a column of dates or times as the timestamps that a clock on the wall showed, with no zone."""
    if types.is_temporal(working_type(column.type)) or types.is_null(column.type):
        return column.then(_WALL_TIME, _drop_zone)
    place = f"{flag('--categories')}: column {quoted(column.name)}"
    format = table.provenance.date_formats.get(column.name, "")
    spelling = DateSpelling(format)
    for chunk_spelling in table.summarise([column], partial(_find_spelling, format), context):
        spelling |= chunk_spelling
    spelling.check(place)
    if not (table.timeline and table.timeline.times.name == column.name):
        spelling.report(f"column {quoted(column.name)}", context)
    return column.then(
        _WALL_TIME, partial(_parse_wall_times, spelling, place, table.is_stream), may_refuse=True
    )


def _drop_zone(values: pa.Array, row_ids: Ints) -> pa.Array:
    if getattr(values.type, "tz", None):
        values = pc.local_timestamp(values)
    return values.cast(_WALL_TIME, safe=False)


def _as_cells(values: pa.Array) -> pa.Array:
    """Return the values as text, with a null for each cell that is empty or spells a missing value."""
    cells = pc.utf8_trim_whitespace(values.cast(text.TEXT))
    return text.set_null(cells, Notation().is_missing(cells) | (text.byte_lengths(cells) == 0))


def _find_spelling(format: str, arrays: list[pa.Array]) -> DateSpelling:
    return DateSpelling.of(pc.unique(_as_cells(arrays[0])), format)


def _parse_wall_times(
    spelling: DateSpelling, place: str, is_stream: bool, values: pa.Array, row_ids: Ints
) -> pa.Array:
    """Parse text as local clock times, ignoring any zones. `place` names the column in an error."""
    cells = _as_cells(values)
    distinct = pc.dictionary_encode(cells)
    if is_stream:
        spelling.check_later(distinct.dictionary, place)
    ticks, _ = read_instants(drop_zones(spelling.to_iso(distinct.dictionary)), "us")
    times = ticks.cast(_WALL_TIME).take(distinct.indices)
    if times.null_count > cells.null_count:
        row = int((text.as_mask(times.is_null()) & text.as_mask(cells.is_valid())).argmax())
        cell = cells[row].as_py()
        raise InputError(f"{place}, row {row_ids[row]}: {quoted(cell)} {spelling.describe_misfit(cell)}")
    return times
