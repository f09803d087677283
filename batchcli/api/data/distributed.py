"""`DistributedSampler`."""

import sys
from collections.abc import Iterator, Sized
from functools import cache
from typing import Any

import numpy as np

from batchcli.api.data.checks import whole_number
from batchcli.api.data.samplers import RowSampler, batch_count
from batchcli.core.arrays import Ints
from batchcli.core.errors import OptionError
from batchcli.plan.foreign import distributed_shuffles


class DistributedSampler(RowSampler):
    """One rank's share of the rows, in torch's order. Ranks get equally many, by repeating or dropping a few.

    >>> list(DistributedSampler(range(6), num_replicas=2, rank=1, shuffle=False))
    [1, 3, 5]
    """

    def __init__(
        self,
        dataset: Sized,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        if type(self) is DistributedSampler and "torch.utils.data" in sys.modules:
            self.__class__ = _known_to_torch()
        super().__init__(whole_number("seed", seed, -(2**63), 2**64 - 1) % 2**64, None, "torch")
        if num_replicas is None or rank is None:
            group: Any = sys.modules.get("torch.distributed")
            if not (group and group.is_available() and group.is_initialized()):
                raise OptionError("give num_replicas and rank, or initialise torch.distributed first")
            num_replicas = group.get_world_size() if num_replicas is None else num_replicas
            rank = group.get_rank() if rank is None else rank
        self.num_replicas = whole_number("num_replicas", num_replicas, 1)
        self.rank = whole_number("rank", rank, 0, self.num_replicas - 1)
        self.dataset, self.shuffle, self.drop_last = dataset, shuffle, drop_last
        self.num_samples = batch_count(len(dataset), self.num_replicas, drop_last)
        self.total_size = self.num_samples * self.num_replicas

    @property
    def epoch(self) -> int:
        return self._epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self.set_epoch(epoch)

    def __len__(self) -> int:
        return self.num_samples

    def __iter__(self) -> Iterator[int]:
        """As in torch, a pass alone does not change the epoch."""
        rows: list[int] = self._rows().tolist()
        return iter(rows)

    def _rows(self) -> Ints:
        order = np.arange(len(self.dataset))
        if self.shuffle:
            order = next(distributed_shuffles(self.seed, len(order), self._epoch))
        return np.resize(order, self.total_size)[self.rank :: self.num_replicas]


@cache
def _known_to_torch() -> Any:
    """Lightning shards again whatever is not an instance of torch's class."""

    def reduce(self: Any) -> tuple[Any, ...]:
        return DistributedSampler, (self.dataset, self.num_replicas, self.rank), self.__getstate__()

    theirs = sys.modules["torch.utils.data"].DistributedSampler
    return type(
        "DistributedSampler", (DistributedSampler, theirs), {"__reduce__": reduce, "__module__": __name__}
    )
