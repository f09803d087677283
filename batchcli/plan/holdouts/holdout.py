"""Which rows belong to which split. This depends on the seed, and never on the epoch or the sampler."""

from fractions import Fraction

import numpy as np

from batchcli.core.arrays import Ints, bounds_of, sorted_by
from batchcli.core.errors import InputError, OptionError
from batchcli.core.messages import Reporter, counted, listed
from batchcli.plan.foreign import torch_split_sizes
from batchcli.plan.holdouts.groups import assign_groups, cut_in_order, fill_empty_splits
from batchcli.plan.holdouts.shares import apportioned, class_counts
from batchcli.plan.holdouts.splits import parse_splits
from batchcli.plan.keys import Categories, Keys
from batchcli.plan.options import OrderOptions
from batchcli.plan.rng import Purpose, Rng, in_order
from batchcli.plan.twister import Twister, torch_permutation


def holdout(keys: Keys, options: OrderOptions, reporter: Reporter) -> dict[str, Ints]:
    """Each split's rows: in the order of the source, or under --rng torch, of random_split."""
    is_random = options.split_order == "random"
    classes = keys.classes if options.stratify is not None and is_random else None
    as_torch = options.rng == "torch" and is_random and not (classes or keys.groups or options.folds)
    if options.rng != "native" and is_random and not as_torch:
        reporter.note(
            f"--rng {options.rng} has no such holdout to reproduce, so rows are assigned to splits natively"
        )
    sizes = np.array(_sizes(keys.rows, options, as_torch), np.int64)
    seed = options.seed or 0
    if as_torch:
        members = np.split(torch_permutation(Twister.like_torch(seed), keys.rows), np.cumsum(sizes)[:-1])
    else:
        split_of = assign(keys.rows, sizes, classes, keys.groups, Rng(seed) if is_random else None)
        if options.fold is not None:
            split_of = (split_of == options.fold).astype(np.int64)
            sizes = np.array([keys.rows - sizes[options.fold], sizes[options.fold]])
        members = np.split(sorted_by(split_of), bounds_of(np.bincount(split_of, minlength=len(sizes)))[1:-1])
    splits = dict(zip(options.split_names, members, strict=True))
    if keys.rows:
        _report(splits, sizes, classes, reporter)
    return splits


def _sizes(count: int, options: OrderOptions, as_torch: bool) -> list[int]:
    if options.folds:
        if 0 < count < options.folds:
            raise OptionError(
                f"--folds {options.folds} needs at least as many rows, but the input has {count:,}"
            )
        return apportioned(count, [Fraction(1)] * options.folds)
    wanted = [it.size for it in parse_splits(options.splits or "")]
    shares = [it for it in wanted if isinstance(it, Fraction)]
    left = count - sum(it for it in wanted if isinstance(it, int))
    if left < 0 or (left and not shares):
        raise OptionError(
            f"--splits: the row counts add up to {count - left:,}, but the input has {counted(count, 'row')}; "
            "give shares such as .8, or NAME=rest"
        )
    if as_torch and shares:
        shared = iter(torch_split_sizes(left, [float(it / sum(shares)) for it in shares]))
    else:
        shared = iter(apportioned(left, shares))
    return [it if isinstance(it, int) else next(shared) for it in wanted]


def assign(
    count: int, sizes: Ints, classes: Categories | None, groups: Categories | None, rng: Rng | None
) -> Ints:
    """Each row's split, as a position in `sizes`."""
    split_of = np.empty(count, np.int64)
    if not count:
        return split_of
    if groups:
        if groups.count < np.count_nonzero(sizes):
            raise InputError(
                f"--group: {counted(groups.count, 'group')} can't fill {np.count_nonzero(sizes)} splits or folds"
            )
        by_group = assign_groups(groups, classes, sizes, rng) if rng else cut_in_order(groups.sizes, sizes)
        fill_empty_splits(by_group, groups.sizes, sizes)
        return by_group[groups.codes]
    order, splits = in_order(rng, count, Purpose.HOLDOUT), np.arange(len(sizes))
    if classes:
        counts = class_counts(classes.sizes, sizes, in_order(rng, classes.count, Purpose.HOLDOUT_CLASSES))
        split_of[sorted_by(classes.codes, order)] = np.repeat(np.tile(splits, classes.count), counts.ravel())
    else:
        split_of[order] = np.repeat(splits, sizes)
    return split_of


def _report(splits: dict[str, Ints], sizes: Ints, classes: Categories | None, reporter: Reporter) -> None:
    count = int(sizes.sum())
    if empty := [name for name, rows in splits.items() if not len(rows)]:
        reporter.note(f"no rows fall to {listed(empty)}: the input is too small for that share")
    if any(200 * abs(len(rows) - size) > count for rows, size in zip(splits.values(), sizes, strict=True)):
        shares = ", ".join(f"{name} {len(rows) / count:.1%}" for name, rows in splits.items())
        reporter.note(f"keeping each --group whole moves the shares to {shares}")
    for name, rows in splits.items() if classes else ():
        assert classes
        absent = np.flatnonzero(np.bincount(classes.codes[rows], minlength=classes.count) == 0)
        if len(absent) and len(rows):
            more = f" and {len(absent) - 5:,} more" if len(absent) > 5 else ""
            names = listed(classes.name_of(it) for it in absent[:5].tolist())
            reporter.note(
                f"split {name} has no row of class {names}{more}: too few rows or groups to reach every split"
            )
