"""Cuts at random, keeping groups whole and the class mix alike."""

import numpy as np

from batchcli.core.arrays import Ints, sort_by_code
from batchcli.plan.holdouts.groups import assign_groups, by_row
from batchcli.plan.holdouts.shares import class_counts
from batchcli.plan.keys import Keys
from batchcli.plan.options import OrderOptions
from batchcli.plan.rng import Purpose, Rng


def assign_by_seed(keys: Keys, sizes: Ints, options: OrderOptions) -> Ints:
    return assign_at_random(keys, sizes, Rng(options.seed or 0))


def assign_at_random(keys: Keys, sizes: Ints, rng: Rng) -> Ints:
    classes = keys.classes
    if keys.groups:
        return by_row(assign_groups(keys.groups, classes, sizes, rng), keys.groups, sizes)
    split_of, splits = np.empty(keys.rows, np.int64), np.arange(len(sizes))
    order = rng.permutation(Purpose.HOLDOUT, keys.rows)
    if classes:
        counts = class_counts(classes.sizes, sizes, rng)
        split_of[sort_by_code(classes.codes, order)] = np.repeat(
            np.tile(splits, classes.count), counts.ravel()
        )
    else:
        split_of[order] = np.repeat(splits, sizes)
    return split_of
