"""--window: finds where the windows of each split start, and refuses or notes the rows that don't suit them.

Everything here counts rows in the order of `Timeline.places_by_series`: one series after another, each in time order.
"""

import numpy as np

from batchcli.core.arrays import Ints, positions_within
from batchcli.core.errors import InputError, OptionError
from batchcli.core.messages import counted, flag, listed_lazily, quoted
from batchcli.core.notes import Reporter
from batchcli.core.record import record
from batchcli.core.split_roles import is_evaluation_name, training_split
from batchcli.core.timeline import Timeline
from batchcli.plan.options import OrderOptions
from batchcli.plan.parsing import parse_step
from batchcli.plan.selection import Selection

# Rows that are this many steps apart have a hole between them. A month, a day on which the clocks change, and the
# reading of a sensor that is a little late all stay below it.
_HOLE_STEPS = 1.5


@record
class WindowShape:
    """How many rows a window's history has, and how many rows after it are its labels."""

    history: int
    horizon: int

    @property
    def lead(self) -> int:
        """How many rows come before the first label row. With no horizon, that row is the last of the history."""
        return self.history if self.horizon else self.history - 1

    @property
    def label_rows(self) -> int:
        return max(self.horizon, 1)

    @property
    def rows(self) -> int:
        return self.history + self.horizon


@record
class _Runs:
    """The longest spans of rows that share a series and a split, and have no hole."""

    starts: Ints
    stops: Ints
    splits: Ints  # -1 for rows in no split
    earliest: Ints  # the first row that a history may reach back to


def find_windows(
    timeline: Timeline, selection: Selection, shape: WindowShape, options: OrderOptions, reporter: Reporter
) -> dict[str | None, Ints]:
    """Return the first row of each window, by split. A window belongs to the split that has all its label rows."""
    runs = _find_runs(timeline, selection, _find_holes(timeline, options, reporter))
    first_labels = np.maximum(runs.starts, runs.earliest + shape.lead)
    spare_rows = runs.stops - shape.label_rows - first_labels
    counts = np.maximum(spare_rows // options.stride + 1, 0)
    starts = {}
    for number, split in enumerate(selection.splits):
        split_runs = np.flatnonzero(runs.splits == number)
        if not counts[split_runs].any():
            lengths = (runs.stops - runs.starts)[split_runs]
            _refuse_empty_split(split, lengths, spare_rows[split_runs], shape, options, reporter)
        starts[split] = np.repeat(first_labels[split_runs] - shape.lead, counts[split_runs])
        starts[split] += options.stride * positions_within(counts[split_runs])
    _note_short_series(timeline, shape, reporter)
    return starts


def _find_runs(timeline: Timeline, selection: Selection, rows_after_holes: Ints) -> _Runs:
    """Divide the rows, in order by series, wherever a series starts, a hole ends, or the split changes."""
    split_of_place = np.full(len(timeline.rows), -1, np.int32)
    for number, places in enumerate(selection.splits.values()):
        split_of_place[slice(None) if places is None else places] = number
    splits = split_of_place[timeline.places_by_series]
    breaks = np.union1d(timeline.bounds[:-1], rows_after_holes)
    starts = np.union1d(breaks, np.flatnonzero(np.diff(splits)) + 1)
    starts = starts[starts < len(splits)]
    stops = np.append(starts, len(splits))[1:]
    return _Runs(
        starts, stops, splits[starts].astype(np.int64), breaks[breaks.searchsorted(starts, "right") - 1]
    )


def _find_holes(timeline: Timeline, options: OrderOptions, reporter: Reporter) -> Ints:
    """Return the rows that follow a hole under --step. Refuse two rows of one time, and note uneven steps."""
    times = timeline.times.values[timeline.places_by_series]
    # Unsigned numbers hold any difference between integers that ascend.
    steps = np.diff(times if times.dtype.kind == "f" else times.astype(np.uint64)).astype(np.float64)
    steps[timeline.bounds[1:-1] - 1] = np.nan
    if (steps == 0).any():
        raise _describe_repeated_time(timeline, int((steps == 0).argmax()))
    if np.isnan(steps).all():
        return np.empty(0, np.int64)
    step = np.nanmedian(steps) if options.step is None else _read_step(timeline, options.step)
    is_long = steps >= step * _HOLE_STEPS
    is_short = steps <= step / _HOLE_STEPS
    if options.step is None:
        if uneven := _describe_steps(timeline, np.flatnonzero(is_long | is_short), "uneven step"):
            reporter.note(
                f"{uneven}; each row counts as one step, and with {flag('--step')} no window spans a hole"
            )
        return np.empty(0, np.int64)
    if holes := _describe_steps(timeline, np.flatnonzero(is_long), "hole"):
        reporter.note(f"{holes}; no window spans one")
    if short := _describe_steps(timeline, np.flatnonzero(is_short), "step"):
        reporter.note(
            f"{short}, well below {flag('--step', options.step)}; each row still counts as one step"
        )
    return np.flatnonzero(is_long) + 1


def _read_step(timeline: Timeline, typed: str) -> float:
    """Return the value of --step in the unit of the times."""
    times = timeline.times
    step = parse_step("step", typed)
    if step.is_seconds:
        return float(times.to_ticks(step.size, flag("--step"), "a plain number"))
    if times.unit is not None:
        raise OptionError(
            f"{flag('--step')}: column {quoted(times.name)} holds times", "give a unit, as in 1h or 1d"
        )
    return float(step.size)


def _name_series(timeline: Timeline, row: int) -> str:
    """Return the words that say which series a row is in, if there are several."""
    if timeline.series is None:
        return ""
    return f" in the series {quoted(timeline.name_of(int(timeline.series[timeline.places_by_series[row]])))}"


def _describe_steps(timeline: Timeline, rows: Ints, noun: str) -> str:
    """Count the steps that follow these rows, and show the first. Return an empty text if there are none."""
    if not len(rows):
        return ""
    times = timeline.times
    before, after = map(times.format, timeline.places_by_series[rows[0] : rows[0] + 2].tolist())
    return (
        f"{quoted(times.name)} has {counted(len(rows), noun)}, "
        f"such as from {before} to {after}{_name_series(timeline, rows[0])}"
    )


def _describe_repeated_time(timeline: Timeline, row: int) -> InputError:
    times = timeline.times
    time = times.format(int(timeline.places_by_series[row]))
    which = "the columns" if timeline.series is None else "all the columns"
    return InputError(
        f"{flag('--window')}: two rows{_name_series(timeline, row)} have the time {time} in {quoted(times.name)}",
        f"give {flag('--series')} {which} that tell such rows apart, or leave out repeats with {flag('--dedupe-by')}",
    )


def _refuse_empty_split(
    split: str | None,
    lengths: Ints,
    spare_rows: Ints,
    shape: WindowShape,
    options: OrderOptions,
    reporter: Reporter,
) -> None:
    """Refuse a split that has no window. For the rest that row counts leave over, as in unused=rest, only note it."""
    if options.only not in (None, split):
        return
    problem = _describe_shortfall(split, lengths, spare_rows, shape, options)
    counted_splits = [name for name, size in options.split_sizes if isinstance(size, int)]
    is_left_over = bool(counted_splits) and split not in counted_splits
    is_used = split in (options.only, training_split(options.split_names)) or is_evaluation_name(split or "")
    if is_used or not is_left_over:
        raise InputError(problem, f"lower {flag('--window')} or {flag('--horizon')}")
    reporter.note(problem)


def _describe_shortfall(
    split: str | None, lengths: Ints, spare_rows: Ints, shape: WindowShape, options: OrderOptions
) -> str:
    """Say how many rows are needed by the run of a split that comes closest to having a window."""
    length = 0
    needed = shape.rows if split == training_split(options.split_names) else shape.label_rows
    if len(lengths):
        length = int(lengths[spare_rows.argmax()])
        needed = length - int(spare_rows.max())
    rows = counted(needed, "row")
    if options.series:
        rows += " of one series"
    if options.step:
        rows += " with no hole"
    where = "the input" if split is None else f"the split {quoted(split)}"
    return f"no window fits in {where}: it would need {rows}, and has {length:,}"


def _note_short_series(timeline: Timeline, shape: WindowShape, reporter: Reporter) -> None:
    if timeline.series is None:
        return
    if short := np.flatnonzero(np.diff(timeline.bounds) < shape.rows).tolist():
        reporter.note(
            f"leaving out {counted(len(short), 'series', 'series')} with fewer than the {shape.rows:,} rows "
            f"of one sample: {listed_lazily(short, timeline.name_of)}"
        )
