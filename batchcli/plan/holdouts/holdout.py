"""Sizes the splits, has a rule fill them, and says where they miss their aim."""

from dataclasses import replace
from fractions import Fraction

import numpy as np

from batchcli.core.arrays import Ints, bounds_of, sorted_by
from batchcli.core.errors import InputError, OptionError
from batchcli.core.messages import counted, flag, listed
from batchcli.core.notes import Reporter
from batchcli.plan.foreign import torch_split_sizes
from batchcli.plan.holdouts import HOLDOUTS
from batchcli.plan.holdouts.shares import apportioned
from batchcli.plan.holdouts.splits import parse_splits
from batchcli.plan.keys import Categories, Keys
from batchcli.plan.options import OrderOptions
from batchcli.plan.rng import Rng
from batchcli.plan.twister import Twister, torch_permutation


def holdout(keys: Keys, options: OrderOptions, reporter: Reporter) -> dict[str, Ints]:
    """Each split's rows: in the order of the source, or under --rng torch, of random_split."""
    rule, seed = HOLDOUTS[options.split_order], options.seed or 0
    keys = replace(keys, classes=keys.classes if options.stratify is not None and rule.stratifies else None)
    as_torch = (
        options.rng == "torch" and rule.is_random and not (keys.classes or keys.groups or options.folds)
    )
    if options.rng != "native" and rule.is_random and not as_torch:
        reporter.note(
            f"{flag('--rng', options.rng)} has no such holdout to reproduce, so rows are assigned to splits natively"
        )
    sizes = np.array(_sizes(keys.rows, options, as_torch), np.int64)
    if not keys.rows:
        return dict.fromkeys(options.split_names, np.empty(0, np.int64))
    if keys.groups and keys.groups.count < np.count_nonzero(sizes):
        groups = counted(keys.groups.count, "group")
        raise InputError(f"{flag('--group')}: {groups} can't fill {np.count_nonzero(sizes)} splits or folds")
    if as_torch:
        members = np.split(torch_permutation(Twister.like_torch(seed), keys.rows), np.cumsum(sizes)[:-1])
    else:
        split_of = rule.load()(keys, sizes, Rng(seed))
        if options.fold is not None:
            split_of = (split_of == options.fold).astype(np.int64)
            sizes = np.array([keys.rows - sizes[options.fold], sizes[options.fold]])
        members = np.split(sorted_by(split_of), bounds_of(np.bincount(split_of, minlength=len(sizes)))[1:-1])
    splits = dict(zip(options.split_names, members, strict=True))
    _report(splits, sizes, keys.classes, reporter)
    return splits


def _sizes(count: int, options: OrderOptions, as_torch: bool) -> list[int]:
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


def _report(splits: dict[str, Ints], sizes: Ints, classes: Categories | None, reporter: Reporter) -> None:
    count = int(sizes.sum())
    if empty := [name for name, rows in splits.items() if not len(rows)]:
        reporter.note(f"no rows fall to {listed(empty)}: the input is too small for that share")
    if any(200 * abs(len(rows) - size) > count for rows, size in zip(splits.values(), sizes, strict=True)):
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
