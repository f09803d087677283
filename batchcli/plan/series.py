"""--series in a holdout: row counts and gaps that apply to each series by itself."""

from fractions import Fraction

import numpy as np

from batchcli.core.arrays import Ints, bounds_of, sort_by_code
from batchcli.core.errors import OptionError
from batchcli.core.messages import counted, flag, listed_lazily, quoted
from batchcli.core.notes import Reporter
from batchcli.core.split_roles import training_split
from batchcli.plan.keys import Categories, Keys
from batchcli.plan.options import OrderOptions


def assign_within_series(keys: Keys, sizes: Ints, options: OrderOptions) -> Ints:
    """Return each row's split, or -1 in a --gap. The rows are in time order, and each series is cut by row counts.

    A series that would be left with no training row goes to the training split whole.
    """
    series = keys.series
    assert series
    names = options.split_names
    training = names.index(training_split(names) or "")
    counts = _count_rows_by_split(series, options)
    is_short = (counts < 0).any(axis=1)
    counts[is_short] = 0
    counts[is_short, training] = series.sizes[is_short]
    split_of_row = np.empty(keys.rows, np.int64)
    split_of_row[sort_by_code(series.codes)] = np.repeat(
        np.tile(np.arange(len(names)), series.count), counts.ravel()
    )
    if options.gap is not None:
        leave_gaps(split_of_row, keys, options)
    is_trained = np.bincount(series.codes[split_of_row == training], minlength=series.count) > 0
    split_of_row[~is_trained[series.codes]] = training
    return split_of_row


def _count_rows_by_split(series: Categories, options: OrderOptions) -> Ints:
    """Return a row of counts for each series, with a negative one if the series is too short."""
    wanted_sizes = [split.size for split in options.split_sizes]
    fixed = [size if isinstance(size, int) else 0 for size in wanted_sizes]
    remaining_rows = series.sizes - min(sum(fixed), len(series.codes) + 1)
    counts = np.tile(np.array(fixed, np.int64), (series.count, 1))
    rest = next((split for split, size in enumerate(wanted_sizes) if isinstance(size, Fraction)), None)
    if rest is not None:
        counts[:, rest] = remaining_rows
    elif (remaining_rows > 0).any():
        longer = int(remaining_rows.argmax())
        raise OptionError(
            f"{flag('--splits')}: the row counts add up to {sum(fixed):,}, "
            f"but the series {quoted(series.name_of(longer))} has {counted(int(series.sizes[longer]), 'row')}",
            "give one split as NAME=rest",
        )
    counts[remaining_rows < 0] = -1
    return counts


def leave_gaps(split_of_row: Ints, keys: Keys, options: OrderOptions) -> None:
    """Set the split to -1 for the rows within --gap of a later split of their own series. A time is left out whole."""
    assert keys.series and keys.times
    gap = options.gap_size
    sizes = keys.series.sizes
    starts = bounds_of(sizes)[:-1]
    places = sort_by_code(keys.series.codes)
    splits = split_of_row[places]
    times = keys.times.values[places]
    for split in range(len(options.split_names) - 1 if gap else 0):
        # The rows after a fold, with -1, come after every cut.
        rows_before_cut = np.add.reduceat((splits >= 0) & (splits <= split), starts, dtype=np.int64)
        has_later_split = np.add.reduceat(splits > split, starts, dtype=np.int64) > 0
        if isinstance(gap, int):
            gap_starts = times[starts + np.maximum(rows_before_cut - min(gap, len(times)), 0)]
        else:
            ticks = min(int(keys.times.to_ticks(gap, flag("--gap"), "a row count")), 2**62)
            gap_starts = times[starts + np.minimum(rows_before_cut, sizes - 1)] - ticks
        is_in_gap = (
            (splits == split) & np.repeat(has_later_split, sizes) & (times >= np.repeat(gap_starts, sizes))
        )
        split_of_row[places[is_in_gap]] = -1


def report_series_splits(
    splits: dict[str, Ints], keys: Keys, options: OrderOptions, reporter: Reporter
) -> None:
    """Note how many series were cut, which were too short, and any rows in gaps."""
    series = keys.series
    assert series and keys.times
    reporter.note(f"cutting each of {counted(series.count, 'series', 'series')} by {quoted(keys.times.name)}")
    training = training_split(options.split_names) or ""
    training_rows = np.bincount(series.codes[splits[training]], minlength=series.count)
    uncut_series = np.flatnonzero(training_rows == series.sizes).tolist()
    if uncut_series and any(isinstance(size, int) for name, size in options.split_sizes if name != training):
        reporter.note(
            f"{counted(len(uncut_series), 'series is', 'series are')} too short to cut, and all in {training}: "
            f"{listed_lazily(uncut_series, series.name_of)}"
        )
    if rows_in_gaps := keys.rows - sum(map(len, splits.values())):
        reporter.note(f"{flag('--gap')} leaves out {counted(rows_in_gaps, 'row')}")
    if tied_count := _count_cuts_within_a_time(splits, keys):
        reporter.note(
            f"in {counted(tied_count, 'series', 'series')}, a cut falls between rows of one time; "
            "of those, the later in the file count as later"
        )


def _count_cuts_within_a_time(splits: dict[str, Ints], keys: Keys) -> int:
    """Return how many series have rows of one time in two splits."""
    assert keys.series and keys.times
    split_of_row = np.full(keys.rows, -1, np.int32)
    for number, rows in enumerate(splits.values()):
        split_of_row[rows] = number
    places = sort_by_code(keys.series.codes)
    cuts = np.flatnonzero(np.diff(split_of_row[places]))
    before = places[cuts]
    after = places[cuts + 1]
    codes = keys.series.codes
    is_tied = (codes[before] == codes[after]) & (keys.times.values[before] == keys.times.values[after])
    return len(np.unique(codes[before[is_tied]]))
