"""`data_iter`: one epoch of batches from features and labels, with no dataset or loader to set up."""

import logging
import random
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from batchcli.api.data.checks import check_switch, whole_number
from batchcli.api.data.nesting import copy_leaf, map_leaves
from batchcli.api.data.samplers import RandomSampler
from batchcli.api.data.seeding import draw_and_log_seed, resolve_seed
from batchcli.api.keywords import WrongTypeError
from batchcli.api.loader.gathering import Cutter, cut_in_blocks, cut_side_by_side, make_cutter
from batchcli.core.arrays import Ints
from batchcli.core.options import refuse
from batchcli.core.plan import Batches


def data_iter(
    batch_size: int,
    features: Any,
    labels: Any,
    *,
    shuffle: bool = True,
    seed: int | None = None,
    drop_last: bool = False,
    rng: str = "native",
    epoch: int = 0,
) -> Generator[tuple[Any, Any], None, None]:
    """Yield one epoch of shuffled `(features, labels)` batches, each of the kind that it was given as.

    With `rng="python"` and no seed, the order is the one that `random.shuffle` would give at this point.

    >>> list(data_iter(2, ["a", "b", "c"], [1, 2, 3], shuffle=False))
    [(['a', 'b'], [1, 2]), (['c'], [3])]
    """
    draw_order = partial(draw_shuffle, resolve_seed(seed, None, rng), rng, whole_number("epoch", epoch))
    return iterate_pairs(batch_size, features, labels, shuffle, drop_last, draw_order)


def iterate_pairs(
    batch_size: int,
    features: Any,
    labels: Any,
    shuffle: bool,
    drop_last: bool,
    draw_order: Callable[[int], Ints],
) -> Generator[tuple[Any, Any], None, None]:
    """Check the arguments now, and return a generator that calls `draw_order` with the row count when it starts."""
    batch_size = whole_number("batch_size", batch_size, 1)
    check_switch("shuffle", shuffle)
    check_switch("drop_last", drop_last)
    count = _count_rows("features", features)
    label_count = _count_rows("labels", labels)
    refuse(count != label_count, f"features has {count:,} rows, but labels has {label_count:,}")

    def generate_pairs() -> Generator[tuple[Any, Any], None, None]:
        order = draw_order(count) if shuffle and count else np.arange(count)
        batches = Batches.of_size(order, batch_size)
        if drop_last:
            batches = batches.without_short_last(batch_size)
        cut = partial(cut_side_by_side, [_make_cutter(features), _make_cutter(labels)])
        yield from cut_in_blocks(cut, batches, (features, labels))

    return generate_pairs()


def _count_rows(name: str, column: Any) -> int:
    # A sparse matrix has a shape and no len.
    if getattr(column, "shape", None):
        return int(column.shape[0])
    has_rows = isinstance(column, Sequence) or hasattr(column, "to_pylist")
    if not has_rows or isinstance(column, Mapping | str | bytes):
        raise WrongTypeError(
            f"{name} must be an array, a tensor, a table or a list, not a {type(column).__name__}"
        )
    return len(column)


def draw_shuffle(seed: int | None, rng: str, epoch: int, count: int) -> Ints:
    if seed is None and rng == "python":
        order = list(range(count))
        random.shuffle(order)
        return np.array(order)
    if seed is None:
        # `data_iter` is called once an epoch, so a warning each time would be too much.
        seed = draw_and_log_seed("data_iter", logging.INFO)
    return RandomSampler(range(count), seed=seed, rng=rng)._draw_with_seed(seed, epoch)


def _make_cutter(column: Any) -> Cutter:
    if not isinstance(column, Sequence):
        return make_cutter(column)
    kind = tuple if isinstance(column, tuple) else list

    def cut(block: Batches) -> Iterable[Any]:
        items = map_leaves(copy_leaf, [column[row] for row in block.rows.tolist()])
        return [kind(items[start:stop]) for start, stop in pairwise(block.bounds.tolist())]

    return cut
