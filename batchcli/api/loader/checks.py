"""Checks on a loader's arguments that need more than one line."""

import multiprocessing
import os
from collections.abc import Sized
from multiprocessing.context import BaseContext
from typing import Any

import pyarrow as pa

from batchcli.api.data.batch_samplers import PlannedBatchSampler
from batchcli.api.keywords import WrongTypeError
from batchcli.api.notes import LOGGER
from batchcli.core.options import refuse


def catch_mix_ups(dataset: Any, sampler: Any, batch_size: int | None, collate_fn: Any) -> None:
    """These would give batches of the wrong shape, or an error that does not say why."""
    refuse(hasattr(dataset, "iloc") and hasattr(dataset, "columns"), "wrap a DataFrame in a TableDataset")
    refuse(isinstance(dataset, pa.Table | pa.RecordBatch), "wrap an Arrow table in a TableDataset")
    refuse(isinstance(dataset, str | os.PathLike), "wrap a path in a TableDataset or a ShardDataset")
    if batch_size is not None and collate_fn is None:
        refuse(isinstance(sampler, PlannedBatchSampler), f"give a {type(sampler).__name__} as batch_sampler")
        refuse(
            hasattr(dataset, "_as_frames"), "a ShardDataset's items are batches already: pass batch_size=None"
        )


def note_unreached_rows(dataset: Any, batch_sampler: Any) -> None:
    is_known = isinstance(batch_sampler, PlannedBatchSampler) and isinstance(dataset, Sized)
    if is_known and (rows := batch_sampler._keys.rows) < len(dataset):
        LOGGER.warning(
            "the %s was made for %d rows, so the rest of the dataset's %d are left out",
            type(batch_sampler).__name__,
            rows,
            len(dataset),
        )


def context_of(context: object) -> BaseContext | None:
    if isinstance(context, str):
        methods = multiprocessing.get_all_start_methods()
        refuse(
            context not in methods,
            f"multiprocessing_context must be one of {', '.join(methods)}, not {context!r}",
        )
        return multiprocessing.get_context(context)
    if context is None or isinstance(context, BaseContext):
        return context
    raise WrongTypeError(
        f"multiprocessing_context must be a context or a start method's name, not {context!r}"
    )
