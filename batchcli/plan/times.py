"""--time: reads the column of times, and cuts the rows into splits only between two different times."""

import re
from fractions import Fraction
from itertools import pairwise

import numpy as np
import pyarrow as pa
from pyarrow import types

from batchcli.core import compute as pc
from batchcli.core import text
from batchcli.core.arrays import Ints
from batchcli.core.arrow_types import is_text
from batchcli.core.cell_kinds import Notation
from batchcli.core.chunk import Chunk
from batchcli.core.column import Column
from batchcli.core.context import Context
from batchcli.core.dates import DateSpelling, needs_nanoseconds, read_instants
from batchcli.core.errors import InputError, OptionError
from batchcli.core.forced_types import read_as
from batchcli.core.messages import counted, flag, listed, quoted
from batchcli.core.notes import Reporter
from batchcli.core.passes import each_chunk
from batchcli.core.table import Table
from batchcli.core.timeline import TICKS_PER_SECOND, Moment, Times
from batchcli.core.value_text import as_categories
from batchcli.plan.key_columns import KeyColumn
from batchcli.plan.keys import Keys
from batchcli.plan.options import OrderOptions

_NUMBER = re.compile(r"[+-]?(?:[0-9]{1,30}\.?[0-9]{0,30}|\.[0-9]{1,30})(?:[eE][+-]?[0-9]{1,2})?")
_BLOCK = 1 << 16


def read_times(column: KeyColumn, date_format: str, reporter: Reporter) -> Times:
    """Return the times in a column of dates, timestamps, numbers, or text that spells one of those."""
    values = as_categories(column.values)
    column.refuse_rows(text.as_mask(values.is_null()), "has no place in time")
    if is_text(values.type):
        # Without --date-format, the first cell decides whether the text is read as numbers or as dates.
        _, is_not_number = read_as(values[:1], "float", Notation())
        if not (date_format or is_not_number.any()):
            return _parse_numbers(column, values)
        return _parse_instants(column, values, date_format, reporter)
    if date_format and types.is_integer(values.type):
        return _parse_instants(column, values.cast(text.TEXT), date_format, reporter)
    if date_format and column.is_number:
        raise OptionError(
            f"{flag('--date-format')}: column {quoted(column.name)} has been read as numbers",
            f"pass {flag('--types', f'{column.name}=text')}",
        )
    if types.is_date(values.type):
        values = values.cast(pa.timestamp("ms"))
    if types.is_timestamp(values.type):
        return Times(column.name, values.cast(pa.int64()).to_numpy(), values.type.unit, bool(values.type.tz))
    if not column.is_number:
        column.refuse_type("time")
    if not types.is_integer(values.type):
        if values.type != pa.float64():
            # Going through the text makes a float32 equal the time that a user would type for it.
            values = values.cast(text.TEXT).cast(pa.float64())
        column.refuse_rows(np.isinf(values.to_numpy()), "has no place in time")
    return Times(column.name, values.to_numpy())


def refuse_year_months(table: Table, column: Column, context: Context) -> None:
    """Refuse times of a text file such as 2015.9 and 2015.10, which as numbers put October before September."""
    is_float = types.is_floating(column.type)
    may_be_misread = is_text(column.type) or (is_float and not column.is_forced)
    if column.stats is None or not may_be_misread or table.provenance.date_formats.get(column.name):
        return
    spellings: set[str] = set()
    for cells in each_chunk(table.source, [column], _list_spellings, context):
        if not text.matches(cells, r"\s*[0-9]{4}\.[0-9]{1,2}\s*").all():
            return
        spellings.update(cell.strip() for cell in cells.to_pylist())
    # No program writes decimal fractions both with a final zero and with one digit.
    months = [cell for cell in spellings if len(cell) == len("2015.9") and not cell.endswith("0")]
    octobers = [cell for cell in spellings if cell.endswith(".10")]
    if months and octobers:
        as_text = flag("--types", f"{column.name}=text")
        raise InputError(
            f"{flag('--time')}: column {quoted(column.name)} has {min(months)} and {min(octobers)}, "
            "which may be months or decimal numbers",
            f"{as_text} with {flag('--date-format', quoted('%Y.%m'))} reads them as months, "
            f"and {flag('--types', f'{column.name}=float')} as numbers",
        )


def _list_spellings(start: int, chunk: Chunk) -> pa.Array:
    """Return the distinct cells of a chunk's only column, as the file has them."""
    (cells,) = chunk.cells()
    return pc.unique(cells.array).drop_null().cast(text.TEXT)


def _parse_numbers(column: KeyColumn, cells: pa.Array) -> Times:
    parsed, is_wrong = read_as(cells, "float", Notation())
    numbers = parsed.to_numpy(zero_copy_only=False)
    column.refuse_rows(is_wrong | ~np.isfinite(numbers), "is not a number, as the first time is")
    return Times(column.name, numbers)


def _parse_instants(column: KeyColumn, cells: pa.Array, date_format: str, reporter: Reporter) -> Times:
    """Parse each distinct cell once, since many series share their times."""
    encoded = pc.dictionary_encode(cells)
    distinct_cells = encoded.dictionary
    codes = encoded.indices.to_numpy()
    blocks = [slice(start, start + _BLOCK) for start in range(0, len(distinct_cells), _BLOCK)]
    spelling = DateSpelling(date_format)
    for block in blocks:
        spelling |= DateSpelling.of(distinct_cells[block], date_format)
    unit = _choose_unit(distinct_cells)
    ticks = np.zeros(len(distinct_cells), np.int64)
    is_zoned = np.zeros(len(distinct_cells), np.bool_)
    is_wrong = np.zeros(len(distinct_cells), np.bool_)
    spelling.check(f"{flag('--time')}: column {quoted(column.name)}")
    for block in blocks:
        parsed, is_zoned[block] = read_instants(spelling.to_iso(distinct_cells[block]), unit)
        ticks[block] = parsed.fill_null(0).to_numpy()
        is_wrong[block] = text.as_mask(parsed.is_null())
    if is_wrong.any():
        column.refuse_rows(
            is_wrong[codes], spelling.describe_misfit(distinct_cells[int(is_wrong.argmax())].as_py())
        )
    column.refuse_rows(
        (is_zoned != is_zoned[:1])[codes], "can't be compared with the first time, since only one has a zone"
    )
    spelling.report(f"column {quoted(column.name)}", reporter)
    return Times(column.name, ticks[codes], unit, bool(is_zoned.any()), spelling)


def _choose_unit(cells: pa.Array) -> str:
    """Return ns only if some time needs it, because nanoseconds reach only from 1677 to 2262."""
    return "ns" if needs_nanoseconds(cells).any() else "us"


def _respell_as_iso(typed: str, times: Times) -> pa.Array:
    """Read one time of --split-at as the column is spelled, or else in any spelling that can mean only one thing."""
    cell = pa.array([typed.encode(errors="replace")], text.TEXT)
    spelling = times.spelling or DateSpelling()
    if spelling.format:
        respelled = spelling.to_iso(cell)
        if not respelled.null_count:
            return respelled
    cell_spelling = DateSpelling.of(cell)
    if cell_spelling.either_way:
        cell_spelling = DateSpelling("", spelling.day_first, spelling.month_first, cell_spelling.either_way)
        cell_spelling.check(flag("--split-at"), "write it with the year first")
    return cell_spelling.to_iso(cell)


def _parse_moment(typed: str, times: Times) -> Moment:
    """Parse one time of --split-at, into the unit of the column."""
    column_holds = f"{flag('--split-at')}: column {quoted(times.name)} holds"
    if times.unit is None:
        if not _NUMBER.fullmatch(typed):
            raise OptionError(f"{column_holds} numbers, and {quoted(typed)} is not a number")
        return float(typed) if times.values.dtype.kind == "f" else Fraction(typed)
    cell = _respell_as_iso(typed, times)
    unit = _choose_unit(cell)
    ticks, is_zoned = read_instants(cell, unit)
    if ticks.null_count:
        raise OptionError(f"{column_holds} times, and {quoted(typed)} is not one such as 2024-06-30T12:00")
    if is_zoned[0] and not times.is_zoned:
        raise OptionError(f"{column_holds} times with no zone, but {quoted(typed)} has one")
    return Fraction(ticks[0].as_py() * TICKS_PER_SECOND[times.unit], TICKS_PER_SECOND[unit])


def size_time_folds(count: int, folds: int, fold: int) -> list[int]:
    """Return how many rows are before a fold, in it and after it, as in scikit-learn's TimeSeriesSplit."""
    if 0 < count <= folds:
        raise OptionError(
            f"{flag('--folds', folds)} with {flag('--time')} needs {counted(folds + 1, 'row')}, "
            f"but the input has {count:,}"
        )
    size = count // (folds + 1)
    return [count - (folds - fold) * size, size, (folds - fold - 1) * size]


def assign_by_time(keys: Keys, sizes: Ints, options: OrderOptions) -> Ints:
    """Return each row's split, or -1 for a row in a --gap or after the fold. The rows are in time order."""
    times = keys.times
    assert times
    if options.split_at is None:
        cuts = [_move_between_times(times, cut) for cut in np.cumsum(sizes)[:-1].tolist()]
        moments = [times.moment_of(min(cut, keys.rows - 1)) for cut in cuts]
    else:
        moments = [_parse_moment(typed, times) for typed in options.split_times]
        if any(earlier >= later for earlier, later in pairwise(moments)):
            raise OptionError(f"the times of {flag('--split-at')} must ascend")
        cuts = [times.count_before(moment) for moment in moments]
    bounds = [0, *cuts, keys.rows]
    split_of_row = np.full(keys.rows, -1)
    split_count = len(options.split_names)
    has_gap_in_each_series = keys.series is not None and isinstance(options.gap_size, int)
    for split in range(split_count):
        stop = bounds[split + 1]
        if options.gap is not None and split < split_count - 1 and not has_gap_in_each_series:
            stop = _find_gap_start(times, stop, moments[split], options.gap_size)
        split_of_row[bounds[split] : stop] = split
    if has_gap_in_each_series and options.gap is not None:
        from batchcli.plan.series import leave_gaps

        leave_gaps(split_of_row, keys, options)
    return split_of_row


def _move_between_times(times: Times, cut: int) -> int:
    """Move a cut to the nearer end of the rows that share its time, unless that leaves no row on one side."""
    count = len(times.values)
    if cut == count:
        return cut
    start = int(times.values.searchsorted(times.values[cut], "left"))
    stop = int(times.values.searchsorted(times.values[cut], "right"))
    if stop == count:
        return start
    if start == 0 and cut > 0:
        return stop
    return start if cut - start <= stop - cut else stop


def _find_gap_start(times: Times, cut: int, moment: Moment, gap: int | Fraction) -> int:
    """Return the first row of the gap before a cut. A time is left out whole, so the file's order does not matter."""
    if isinstance(gap, int):
        return times.count_before(times.moment_of(max(cut - gap, 0))) if gap and cut else cut
    return min(cut, times.count_before(Fraction(moment) - times.to_ticks(gap, flag("--gap"), "a row count")))


def report_time_splits(
    splits: dict[str, Ints], times: Times, options: OrderOptions, reporter: Reporter
) -> None:
    """Note each split's span of time, which is what a user has to check, and any rows that are left out."""
    if options.split_at is not None:
        _report_split_at(times, options, reporter)
    nonempty_splits = {name: rows for name, rows in splits.items() if len(rows)}
    spans = [
        f"{name} {times.format(rows[0])} to {times.format(rows[-1])}"
        for name, rows in nonempty_splits.items()
    ]
    reporter.note(f"cutting by {quoted(times.name)}: {'; '.join(spans) or 'no rows are left'}")
    if empty_names := [name for name in splits if name not in nonempty_splits]:
        gap_reason = f"{flag('--gap')} comes off before each cut, " if options.gap else ""
        reporter.note(
            f"no rows fall to {listed(empty_names)}: the times run from {times.format(0)} to {times.format(-1)}, "
            f"{gap_reason}and one time is never on both sides of a cut"
        )
    end = max((int(rows[-1]) + 1 for rows in nonempty_splits.values()), default=0)
    rows_after_fold = len(times.values) - end if options.folds else 0
    if rows_in_gaps := len(times.values) - rows_after_fold - sum(map(len, splits.values())):
        reporter.note(f"{flag('--gap')} leaves out {counted(rows_in_gaps, 'row')}")
    if rows_after_fold:
        reporter.note(
            f"{flag('--fold', options.fold)} leaves out the {counted(rows_after_fold, 'row')} after it"
        )


def _report_split_at(times: Times, options: OrderOptions, reporter: Reporter) -> None:
    """Note where --split-at may surprise: it overrides the sizes of --splits, and a time without a zone is UTC."""
    if "=" in (options.splits or ""):
        reporter.note(
            f"{flag('--split-at')} makes the cuts, so the sizes in {flag('--splits')} have no effect"
        )
    if times.is_zoned:
        _, is_zoned = read_instants(
            text.combine([_respell_as_iso(typed, times) for typed in options.split_times]), "us"
        )
        if not is_zoned.all():
            reporter.note(
                f"the times have zones, so one without a zone in {flag('--split-at')} is read as UTC"
            )
