"""`data_iter`."""

import logging
import random
from collections.abc import Generator, Iterable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from batchcli.api.data.checks import check_switch, whole_number
from batchcli.api.data.nesting import copied, mapped
from batchcli.api.data.samplers import RandomSampler
from batchcli.api.data.seeding import drawn_seed, given_seed
from batchcli.api.keywords import WrongTypeError
from batchcli.api.loader.gatherer import Cutter, cutter, in_blocks, side_by_side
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
    """Yields one epoch of shuffled `(features, labels)` batches, each of the kind that it was given as.

    With `rng="python"` and no seed, the order is the one that `random.shuffle` would give at this point.

    >>> list(data_iter(2, ["a", "b", "c"], [1, 2, 3], shuffle=False))
    [(['a', 'b'], [1, 2]), (['c'], [3])]
    """
    size, epoch = whole_number("batch_size", batch_size, 1), whole_number("epoch", epoch)
    check_switch("shuffle", shuffle)
    check_switch("drop_last", drop_last)
    seed = given_seed(seed, None, rng)
    count, label_count = _rows_in("features", features), _rows_in("labels", labels)
    refuse(count != label_count, f"features has {count:,} rows, but labels has {label_count:,}")

    def pairs() -> Generator[tuple[Any, Any], None, None]:
        order = _shuffled(count, seed, rng, epoch) if shuffle and count else np.arange(count)
        batches = Batches.of_size(order, size)
        batches = batches.without_short_last(size) if drop_last else batches
        cut = partial(side_by_side, [_cutter(features), _cutter(labels)])
        yield from in_blocks(cut, batches, (features, labels))

    return pairs()


def _rows_in(name: str, column: Any) -> int:
    # A sparse matrix has a shape and no len.
    if getattr(column, "shape", None):
        return int(column.shape[0])
    has_rows = isinstance(column, Sequence) or hasattr(column, "to_pylist")
    if not has_rows or isinstance(column, Mapping | str | bytes):
        raise WrongTypeError(
            f"{name} must be an array, a tensor, a table or a list, not a {type(column).__name__}"
        )
    return len(column)


def _shuffled(count: int, seed: int | None, rng: str, epoch: int) -> Ints:
    if seed is None and rng == "python":
        order = list(range(count))
        random.shuffle(order)
        return np.array(order)
    # This is called once an epoch, so a warning would be one too many.
    seed = drawn_seed("data_iter", logging.INFO) if seed is None else seed
    sampler = RandomSampler(range(count), seed=seed, rng=rng)
    sampler.set_epoch(epoch)
    return sampler._rows()


def _cutter(column: Any) -> Cutter:
    if not isinstance(column, Sequence):
        return cutter(column)
    kind = tuple if isinstance(column, tuple) else list

    def cut(block: Batches) -> Iterable[Any]:
        items = mapped(copied, [column[row] for row in block.rows.tolist()])
        return [kind(items[start:stop]) for start, stop in pairwise(block.bounds.tolist())]

    return cut
