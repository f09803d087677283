"""Sizes the splits, has a rule fill them, and says where they miss their aim."""

from dataclasses import replace
from fractions import Fraction
from typing import TYPE_CHECKING

import numpy as np

from batchcli.core.arrays import Ints, bounds_of, sort_by_code
from batchcli.core.errors import InputError, OptionError
from batchcli.core.messages import counted, flag, listed, quoted
from batchcli.core.notes import Reporter
from batchcli.plan.foreign import torch_split_sizes
from batchcli.plan.holdouts.shares import apportioned
from batchcli.plan.holdouts.splits import parse_splits
from batchcli.plan.keys import Keys
from batchcli.plan.options import OrderOptions
from batchcli.plan.twister import Twister, torch_permutation

if TYPE_CHECKING:
    from batchcli.plan.columns.times import Times


def holdout(keys: Keys, options: OrderOptions, reporter: Reporter) -> dict[str, Ints]:
    """Each split's rows: in the order of the keys, or under --rng torch, of random_split."""
    rule, names = options.holdout_rule, options.split_names
    keys = replace(
        keys,
        classes=keys.classes if options.stratify is not None and "stratify" in rule.heeds else None,
        groups=keys.groups if "group" in rule.heeds else None,
    )
    as_torch = (
        options.rng == "torch" and rule.is_random and not (keys.classes or keys.groups or options.folds)
    )
    if options.rng != "native" and rule.is_random and not as_torch:
        reporter.note(
            f"{flag('--rng', options.rng)} has no such holdout to reproduce, so rows are assigned to splits natively"
        )
    sizes = np.array(_sizes(keys.rows, options, as_torch), np.int64)
    if not keys.rows:
        return dict.fromkeys(names, np.empty(0, np.int64))
    if keys.groups and keys.groups.count < np.count_nonzero(sizes) and not options.is_hashed:
        groups = counted(keys.groups.count, "group")
        raise InputError(f"{flag('--group')}: {groups} can't fill {np.count_nonzero(sizes)} splits or folds")
    if as_torch:
        order = torch_permutation(Twister.like_torch(options.seed or 0), keys.rows)
        members = np.split(order, np.cumsum(sizes)[:-1])
    else:
        split_of = rule.load()(keys, sizes, options)
        if options.fold is not None and not keys.times:
            split_of = (split_of == options.fold).astype(np.int64)
            sizes = np.array([keys.rows - sizes[options.fold], sizes[options.fold]])
        split_of += 1
        bounds = bounds_of(np.bincount(split_of, minlength=len(names) + 1))
        members = np.split(sort_by_code(split_of), bounds[1:-1])[1:]
    splits = dict(zip(names, members, strict=True))
    if keys.times:
        _report_times(splits, sizes, keys.times, options, reporter)
    else:
        _report(splits, sizes, keys, reporter)
    return splits


def _sizes(count: int, options: OrderOptions, as_torch: bool) -> list[int]:
    if options.split_at is not None:
        return []
    if options.folds and options.time is not None:
        from batchcli.plan.holdouts.time import fold_sizes

        return fold_sizes(count, options.folds, options.fold or 0)
    if options.folds:
        if 0 < count < options.folds:
            raise OptionError(
                f"{flag('--folds', options.folds)} needs at least as many rows, but the input has {count:,}"
            )
        return apportioned(count, [Fraction(1)] * options.folds)
    wanted = [it.size for it in parse_splits(options.splits or "")]
    shares = [it for it in wanted if isinstance(it, Fraction)]
    left = count - sum(it for it in wanted if isinstance(it, int))
    if left < 0 or (left and not shares):
        raise OptionError(
            f"{flag('--splits')}: the row counts add up to {count - left:,}, "
            f"but the input has {counted(count, 'row')}; "
            "give shares such as .8, or NAME=rest"
        )
    if as_torch and shares:
        shared = iter(torch_split_sizes(left, [float(it / sum(shares)) for it in shares]))
    else:
        shared = iter(apportioned(left, shares))
    return [it if isinstance(it, int) else next(shared) for it in wanted]


def _report_times(
    splits: dict[str, Ints], sizes: Ints, times: "Times", options: OrderOptions, reporter: Reporter
) -> None:
    """Always, since the spans are what to check of a holdout in time."""
    if options.split_at is not None and "=" in (options.splits or ""):
        reporter.note(
            f"{flag('--split-at')} makes the cuts, so the sizes in {flag('--splits')} have no effect"
        )
    if options.split_at is not None and times.assumes_utc(options.split_at):
        reporter.note(f"the times have zones, so one without a zone in {flag('--split-at')} is read as UTC")
    spans = (
        f"{name} {times.shown(rows[0])} to {times.shown(rows[-1])}"
        for name, rows in splits.items()
        if len(rows)
    )
    reporter.note(f"cutting by {quoted(times.name)}: {'; '.join(spans) or 'no rows are left'}")
    if empty := [name for name, rows in splits.items() if not len(rows)]:
        reporter.note(
            f"no rows fall to {listed(empty)}: the times run from {times.shown(0)} to {times.shown(-1)}, "
            + (f"{flag('--gap')} comes off before each cut, " if options.gap else "")
            + "and one time is never on both sides of a cut"
        )
    last = max((int(rows[-1]) + 1 for rows in splits.values() if len(rows)), default=0)
    later = len(times.values) - last if options.folds else 0
    if gaps := len(times.values) - later - sum(map(len, splits.values())):
        reporter.note(f"{flag('--gap')} leaves out {counted(gaps, 'row')}")
    if later:
        reporter.note(f"{flag('--fold', options.fold)} leaves out the {counted(later, 'row')} after it")


def _report(splits: dict[str, Ints], sizes: Ints, keys: Keys, reporter: Reporter) -> None:
    count, classes = int(sizes.sum()), keys.classes
    if empty := [name for name, rows in splits.items() if not len(rows)]:
        reporter.note(f"no rows fall to {listed(empty)}: the input is too small for that share")
    misses = (abs(len(rows) - size) for rows, size in zip(splits.values(), sizes, strict=True))
    if keys.groups and 200 * max(misses) > count:
        shares = ", ".join(f"{name} {len(rows) / count:.1%}" for name, rows in splits.items())
        reporter.note(f"keeping each {flag('--group')} whole moves the shares to {shares}")
    for name, rows in splits.items() if classes else ():
        assert classes
        absent = np.flatnonzero(np.bincount(classes.codes[rows], minlength=classes.count) == 0)
        if len(absent) and len(rows):
            more = f" and {len(absent) - 5:,} more" if len(absent) > 5 else ""
            names = listed(classes.name_of(it) for it in absent[:5].tolist())
            reporter.note(
                f"split {name} has no row of class {names}{more}: too few rows or groups to reach every split"
            )
