"""Holdouts: which rows belong to which split. That depends on the seed, and never on the epoch or the sampler.

This module sizes the splits, has a rule of `HOLDOUTS` fill them, and notes where they miss their aim. It also has the
rules that cut at random and in file order.
"""

from dataclasses import replace
from fractions import Fraction

import numpy as np

from batchcli.core.arrays import Ints, bounds_of, mask_of, sort_by_code
from batchcli.core.errors import InputError, OptionError
from batchcli.core.messages import counted, flag, listed, listed_lazily
from batchcli.core.notes import Reporter
from batchcli.plan.foreign import Twister, torch_permutation, torch_split_sizes
from batchcli.plan.keys import Categories, Keys
from batchcli.plan.options import OrderOptions
from batchcli.plan.rng import Purpose, Rng
from batchcli.plan.shares import apportion, class_counts


def hold_out(keys: Keys, options: OrderOptions, reporter: Reporter) -> dict[str, Ints]:
    """Return each split's rows: in the order of the keys, or under --rng torch, in that of random_split."""
    rule = options.holdout_rule
    names = options.split_names
    # Only the keys that this way of splitting goes by are passed on.
    keys = replace(
        keys,
        classes=keys.classes if options.stratify is not None and "stratify" in rule.heeds else None,
        label_sets=keys.label_sets if "stratify" in rule.heeds else None,
        groups=keys.groups if "group" in rule.heeds else None,
    )
    is_like_torch = (
        options.rng == "torch"
        and rule.is_random
        and not (keys.classes or keys.label_sets or keys.groups or options.folds)
    )
    if options.rng != "native" and rule.is_random and not is_like_torch:
        reporter.note(
            f"{flag('--rng', options.rng)} has no such holdout to reproduce, so rows are assigned to splits natively"
        )
    sizes = np.array(_size_splits(keys.rows, options, is_like_torch), np.int64)
    if not keys.rows:
        return dict.fromkeys(names, np.empty(0, np.int64))
    if is_like_torch:
        order = torch_permutation(Twister.like_torch(options.seed or 0), keys.rows)
        members = np.split(order, np.cumsum(sizes)[:-1])
    else:
        members, sizes = _apply_rule(keys, sizes, options)
    splits = dict(zip(names, members, strict=True))
    if options.cuts_each_series:
        from batchcli.plan.series import report_series_splits

        report_series_splits(splits, keys, options, reporter)
    elif keys.times:
        from batchcli.plan.times import report_time_splits

        report_time_splits(splits, keys.times, options, reporter)
    else:
        _report_misses(splits, sizes, keys, reporter)
    return splits


def _size_splits(count: int, options: OrderOptions, is_like_torch: bool) -> list[int]:
    """Return how many of `count` rows each split, or each fold, should have."""
    # These cuts go by a time, or by each series' own length, so no sizes are known beforehand.
    if options.split_at is not None or options.cuts_each_series:
        return []
    if options.folds and options.time is not None:
        from batchcli.plan.times import size_time_folds

        return size_time_folds(count, options.folds, options.fold or 0)
    if options.folds:
        if 0 < count < options.folds:
            raise OptionError(
                f"{flag('--folds', options.folds)} needs at least as many rows, but the input has {count:,}"
            )
        return apportion(count, [Fraction(1)] * options.folds)
    # A size is a count of rows or a share. The shares divide the rows that the counts leave.
    wanted_sizes = [split.size for split in options.split_sizes]
    shares = [size for size in wanted_sizes if isinstance(size, Fraction)]
    rows_to_share = count - sum(size for size in wanted_sizes if isinstance(size, int))
    if rows_to_share < 0 or (rows_to_share and not shares):
        raise OptionError(
            f"{flag('--splits')}: the row counts add up to {count - rows_to_share:,}, "
            f"but the input has {counted(count, 'row')}",
            "give shares such as .8, or NAME=rest",
        )
    if is_like_torch and shares:
        share_sizes = iter(torch_split_sizes(rows_to_share, [float(share / sum(shares)) for share in shares]))
    else:
        share_sizes = iter(apportion(rows_to_share, shares))
    return [size if isinstance(size, int) else next(share_sizes) for size in wanted_sizes]


def _apply_rule(keys: Keys, sizes: Ints, options: OrderOptions) -> tuple[list[Ints], Ints]:
    """Return each split's rows, and the sizes that were aimed at. Folds become a training and a validation split."""
    needed = np.count_nonzero(sizes)
    if keys.groups and keys.groups.count < needed and not options.is_hashed:
        raise InputError(
            f"{flag('--group')}: {counted(keys.groups.count, 'group')} can't fill {needed} splits or folds"
        )
    split_of_row = options.holdout_rule.load()(keys, sizes, options)
    if options.fold is not None and not keys.times:
        split_of_row = (split_of_row == options.fold).astype(np.int64)
        sizes = np.array([keys.rows - sizes[options.fold], sizes[options.fold]])
    # The rows that are in no split, with -1, come first and are passed over.
    split_of_row += 1
    bounds = bounds_of(np.bincount(split_of_row, minlength=len(options.split_names) + 1))
    return np.split(sort_by_code(split_of_row), bounds[1:-1])[1:], sizes


def assign_by_seed(keys: Keys, sizes: Ints, options: OrderOptions) -> Ints:
    return assign_at_random(keys, sizes, Rng(options.seed or 0))


def assign_at_random(keys: Keys, sizes: Ints, rng: Rng) -> Ints:
    """Return a random split for each row, keeping any groups whole and any class mix alike in all splits."""
    classes = keys.classes
    if keys.label_sets:
        from batchcli.plan.group_holdouts import assign_label_sets

        if keys.groups:
            return _spread_to_rows(
                assign_label_sets(keys.label_sets, keys.groups.codes, sizes, rng), keys.groups, sizes
            )
        return assign_label_sets(keys.label_sets, np.arange(keys.rows), sizes, rng)
    if keys.groups:
        from batchcli.plan.group_holdouts import assign_groups

        return _spread_to_rows(assign_groups(keys.groups, classes, sizes, rng), keys.groups, sizes)
    split_of_row = np.empty(keys.rows, np.int64)
    splits = np.arange(len(sizes))
    order = rng.permutation(Purpose.HOLDOUT, keys.rows)
    if classes:
        counts = class_counts(classes.sizes, sizes, rng)
        split_of_row[sort_by_code(classes.codes, order)] = np.repeat(
            np.tile(splits, classes.count), counts.ravel()
        )
    else:
        split_of_row[order] = np.repeat(splits, sizes)
    return split_of_row


def assign_in_order(keys: Keys, sizes: Ints, options: OrderOptions) -> Ints:
    """Return each row's split, cutting in file order. A group goes to the split in which its middle row would lie."""
    if not keys.groups:
        return np.repeat(np.arange(len(sizes)), sizes)
    doubled_middles = 2 * np.cumsum(keys.groups.sizes) - keys.groups.sizes
    split_of_group = np.searchsorted(2 * np.cumsum(sizes), doubled_middles, side="right")
    return _spread_to_rows(split_of_group, keys.groups, sizes)


def _spread_to_rows(split_of_group: Ints, groups: Categories, sizes: Ints) -> Ints:
    """Return each row's split. A split that has no group first takes the smallest that another split can spare."""
    group_sizes = groups.sizes
    is_wrongly_empty = (np.bincount(split_of_group, minlength=len(sizes)) == 0) & (sizes > 0)
    for split in np.flatnonzero(is_wrongly_empty):
        spare = np.flatnonzero(np.bincount(split_of_group)[split_of_group] > 1)
        split_of_group[spare[group_sizes[spare].argmin()]] = split
    return split_of_group[groups.codes]


def _report_misses(splits: dict[str, Ints], sizes: Ints, keys: Keys, reporter: Reporter) -> None:
    """Note the splits that are empty, that miss their size by over half a percent of all rows, or that lack a class."""
    total = int(sizes.sum())
    if empty := [name for name, rows in splits.items() if not len(rows)]:
        reporter.note(f"no rows fall to {listed(empty)}: the input is too small for that share")
    largest_miss = max(abs(len(rows) - size) for rows, size in zip(splits.values(), sizes, strict=True))
    if keys.groups and 200 * largest_miss > total:
        shares = ", ".join(f"{name} {len(rows) / total:.1%}" for name, rows in splits.items())
        reporter.note(f"keeping each {flag('--group')} whole moves the shares to {shares}")
    for name, rows in splits.items():
        if keys.label_sets:
            # A pair is one row together with one of its labels. These are the pairs of this split's rows.
            pairs = np.flatnonzero(mask_of(np.sort(rows), 0, keys.rows)[keys.label_sets.rows])
            _report_absent_classes(name, pairs, keys.label_sets.labels, reporter)
        elif keys.classes:
            _report_absent_classes(name, rows, keys.classes, reporter)


def _report_absent_classes(split: str, rows: Ints, classes: Categories, reporter: Reporter) -> None:
    absent = np.flatnonzero(np.bincount(classes.codes[rows], minlength=classes.count) == 0)
    if not len(absent) or not len(rows):
        return
    names = listed_lazily(absent.tolist(), classes.name_of)
    reporter.note(f"split {split} has no row of class {names}: too few rows or groups to reach every split")
