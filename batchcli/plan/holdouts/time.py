"""Cuts rows that are in time order, and only between two times."""

from fractions import Fraction
from itertools import pairwise

import numpy as np

from batchcli.core.arrays import Ints
from batchcli.core.errors import OptionError
from batchcli.core.messages import counted, flag
from batchcli.core.options import refuse
from batchcli.plan.columns.times import Moment, Times
from batchcli.plan.holdouts.splits import parse_gap
from batchcli.plan.keys import Keys
from batchcli.plan.options import OrderOptions


def fold_sizes(count: int, folds: int, fold: int) -> list[int]:
    """As scikit-learn's TimeSeriesSplit: the rows before the fold, in it, and after it."""
    if 0 < count <= folds:
        raise OptionError(
            f"{flag('--folds', folds)} with {flag('--time')} needs {counted(folds + 1, 'row')}, "
            f"but the input has {count:,}"
        )
    size = count // (folds + 1)
    return [count - (folds - fold) * size, size, (folds - fold - 1) * size]


def assign_by_time(keys: Keys, sizes: Ints, options: OrderOptions) -> Ints:
    times, splits = keys.times, len(options.split_names)
    assert times
    if options.split_at is None:
        cuts = [_between_times(times, it) for it in np.cumsum(sizes)[:-1].tolist()]
        moments = [times.of_row(min(it, keys.rows - 1)) for it in cuts]
    else:
        moments = [times.named(it.strip()) for it in options.split_at.split(",")]
        refuse(any(a >= b for a, b in pairwise(moments)), f"the times of {flag('--split-at')} must ascend")
        cuts = list(map(times.rows_before, moments))
    split_of, bounds = np.full(keys.rows, -1), [0, *cuts, keys.rows]
    for split in range(splits):
        start, stop = bounds[split : split + 2]
        if options.gap is not None and split < splits - 1:
            stop = _before_gap(times, stop, moments[split], parse_gap(options.gap))
        split_of[start:stop] = split
    return split_of


def _between_times(times: Times, cut: int) -> int:
    """The nearer end of the rows that share the time at `cut`, unless that leaves no row on one side."""
    count = len(times.values)
    if cut == count:
        return cut
    first, stop = (int(times.values.searchsorted(times.values[cut], side)) for side in ("left", "right"))
    is_nearer = cut - first <= stop - cut
    return first if stop == count or (is_nearer and (first or not cut)) else stop


def _before_gap(times: Times, cut: int, moment: Moment, gap: int | Fraction) -> int:
    """A time is left out whole, so that the order of the file does not matter."""
    if isinstance(gap, Fraction):
        return min(cut, times.rows_before(Fraction(moment) - times.span(gap)))
    return times.rows_before(times.of_row(max(cut - gap, 0))) if gap and cut else cut
