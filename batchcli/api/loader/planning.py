"""A pass as arrays, where no code but ours, or torch's own, has a say in its keys."""

from typing import Any

import numpy as np
from xxhash import xxh3_64_hexdigest

from batchcli.api.data.batch_samplers import PlannedBatchSampler
from batchcli.api.data.datasets import inherits, is_stock
from batchcli.api.data.distributed import DistributedSampler
from batchcli.api.data.samplers import (
    BatchSampler,
    RowSampler,
    SequentialSampler,
    SubsetRandomSampler,
    batch_count,
)
from batchcli.api.loader.gatherer import as_rows
from batchcli.core.arrays import Ints
from batchcli.core.plan import Batches
from batchcli.core.record import record


@record
class Pass:
    batches: Batches  # this rank's
    samples: Ints  # the epoch's rows that all ranks have had, after 0, 1, 2... batches each
    order: (
        str | None
    )  # stands for the epoch's order, where that is the same at any batch size and number of ranks
    is_batched: bool = True


def planned(source: Any, first_sample: int, order: str | None) -> Pass | None:
    """The next one, from so many rows into the epoch."""
    if inherits(source, PlannedBatchSampler, "__iter__"):
        plan, ranks = source._plan(first_sample, order), source._options.world_size or 1
        bounds = plan.batches.bounds
        return Pass(
            source._of_rank(plan), first_sample + np.append(bounds[:-1:ranks], bounds[-1]), source._order
        )
    if is_distributed(source):
        return _dealt(source, first_sample, 1, False, False)
    if not is_batch_sampler(source):
        return None
    if is_distributed(source.sampler):
        return _dealt(source.sampler, first_sample, source.batch_size, source.drop_last, True)
    if (rows := rows_of(source.sampler)) is None:
        return None
    batches = cut(rows[first_sample:], source.batch_size, source.drop_last)
    return Pass(
        batches, first_sample + batches.bounds, xxh3_64_hexdigest(np.ascontiguousarray(rows, "<i8").data)
    )


def is_batch_sampler(source: Any) -> bool:
    return is_stock(source, BatchSampler, "__iter__") or getattr(source, "_cuts_plainly", False)


def is_distributed(sampler: Any) -> bool:
    return is_stock(sampler, DistributedSampler, "__iter__")


def rows_of(sampler: Any, is_whole_pass: bool = False) -> Ints | None:
    """With `is_whole_pass`, the sampler moves on as if it had been iterated over."""
    if is_stock(sampler, SequentialSampler, "__iter__"):
        return np.arange(len(sampler.data_source))
    keys = None
    if inherits(sampler, SubsetRandomSampler, "__iter__"):
        keys = as_rows(sampler.indices)
        if keys is None or keys.ndim != 1 or keys.dtype.kind != "i":
            return None
    elif not inherits(sampler, RowSampler, "__iter__"):
        return None
    rows: Ints = sampler._pass() if is_whole_pass else sampler._rows()
    return rows if keys is None else keys[rows]


def cut(rows: Ints, size: int, drop_last: bool) -> Batches:
    batches = Batches.of_size(rows, min(size, len(rows) + 1))
    return batches.without_short_last(size) if drop_last else batches


def _dealt(sampler: Any, first_sample: int, size: int, drop_last: bool, is_batched: bool) -> Pass:
    ranks, whole = (
        sampler.num_replicas,
        DistributedSampler(sampler.dataset, 1, 0, sampler.shuffle, sampler.seed),
    )
    whole.set_epoch(sampler.epoch)
    if first_sample:
        rest = whole._rows()[first_sample:]
        rows = np.resize(rest, ranks * batch_count(len(rest), ranks, sampler.drop_last))[
            sampler.rank :: ranks
        ]
    else:
        rows = sampler._rows() if isinstance(sampler, DistributedSampler) else np.fromiter(sampler, np.int64)
    batches = cut(rows, size, drop_last)
    samples = np.minimum(first_sample + ranks * batches.bounds, len(whole))
    return Pass(batches, samples, f"{whole.seed} {whole.epoch}" if whole.shuffle else None, is_batched)
