"""torch's collation, for the samples that need any."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.data._utils import collate

from batchcli.api.data.whole_batches import WholeBatch
from batchcli.api.loader.worker import WorkerInfo


def default_collate(batch: Sequence[Any]) -> Any:
    """Stacks samples into tensors, by torch's rules.

    >>> default_collate([(1, "a"), (2, "b")])
    [tensor([1, 2]), ('a', 'b')]
    """
    if isinstance(batch, WholeBatch):
        # Whoever has looked at the samples may have changed them.
        return default_collate(batch.data) if "data" in vars(batch) else batch.batch
    rules = collate.default_collate_fn_map
    if (
        isinstance(torch.utils.data.get_worker_info(), WorkerInfo)
        and rules[torch.Tensor] is collate.collate_tensor_fn
    ):
        # In a worker, torch stacks into shared memory, which ours have no use for and containers have little of.
        rules = rules | {torch.Tensor: _stacked}
    return collate.collate(batch, collate_fn_map=rules)


def _stacked(batch: Any, *, collate_fn_map: object = None) -> torch.Tensor:
    return torch.stack(batch)
