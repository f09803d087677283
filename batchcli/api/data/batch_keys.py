"""The keys of batches: planned as arrays where that is possible, and otherwise recognised by a digest."""

import hashlib
import operator
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from typing import Any

import numpy as np

from batchcli.api.data.batch_samplers import PlannedBatchSampler
from batchcli.api.data.datasets import inherits
from batchcli.api.data.sampler_bases import RowSampler
from batchcli.api.data.samplers import (
    BatchSampler,
    DistributedSampler,
    SequentialSampler,
    SubsetRandomSampler,
)
from batchcli.api.loader.columns import as_rows
from batchcli.api.loader.fetching import PlannedRows
from batchcli.core.plan import Batches


def each_batch(plan: Batches) -> Iterator[PlannedRows]:
    return (PlannedRows(plan.rows[start:stop]) for start, stop in pairwise(plan.bounds.tolist()))


def planned(source: Any) -> Batches | None:
    """The next pass as arrays, if no code but ours has a say in it."""
    if inherits(source, PlannedBatchSampler, "__iter__"):
        batches: Batches = source._batches()
        return batches
    if not inherits(source, BatchSampler, "__iter__"):
        return None
    sampler = source.sampler
    if inherits(sampler, SequentialSampler, "__iter__"):
        rows = np.arange(len(sampler.data_source))
    elif inherits(sampler, RowSampler, "__iter__") or inherits(sampler, DistributedSampler, "__iter__"):
        rows = sampler._rows()
    elif inherits(sampler, SubsetRandomSampler, "__iter__"):
        keys = as_rows(sampler.indices)
        if keys is None or keys.ndim != 1 or keys.dtype.kind != "i":
            return None
        rows = keys[sampler._rows()]
    else:
        return None
    batches = Batches.of_size(rows, min(source.batch_size, len(rows) + 1))
    return batches.without_short_last(source.batch_size) if source.drop_last else batches


def digest(keys: Any) -> str:
    return hashlib.sha256(repr(_comparable(keys)).encode()).hexdigest()[:16]


def _comparable(key: Any) -> object:
    """Without anything that differs between processes, such as an object's address."""
    key = key.tolist() if hasattr(key, "tolist") else key
    if isinstance(key, list | tuple):
        return list(map(_comparable, key))
    with suppress(TypeError):
        return operator.index(key)
    return key if isinstance(key, str | bytes | float) else type(key).__name__
