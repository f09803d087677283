"""Packs blocks of gathered rows. Like rendering, it can run on a cluster's workers."""

from collections.abc import Callable, Iterable, Iterator
from typing import Generic, TypeVar

import pyarrow as pa

from batchcli.budget import SHARD_COPIES
from batchcli.executors import Workers
from batchcli.gather.blocks import Block, Cutting
from batchcli.plan.plan import Plan
from batchcli.read.table import numbers_of
from batchcli.record import record
from batchcli.text import Ints
from batchcli.write.changes import Changes

Result = TypeVar("Result")
Pack = Callable[[Plan, list[pa.Array], Ints, Changes], Result]


@record
class Packed(Generic[Result]):
    epoch: int
    rows: int
    result: Result
    changes: Changes


@record
class Packing(Generic[Result]):
    pack: Pack[Result]
    cutting: Cutting
    numbers: Ints | None

    def block(self, block: Block) -> Packed[Result]:
        rows, found = block.plan.batches.rows, Changes()
        return Packed(
            block.plan.epoch,
            len(rows),
            self.pack(block.plan, block.fetch(), numbers_of(self.numbers, rows), found),
            found,
        )

    def blocks(
        self, blocks: Iterable[Block], workers: Workers, spare_bytes: int = 0
    ) -> Iterator[Packed[Result]]:
        most = (workers.budget.work + max(spare_bytes, 0)) // (SHARD_COPIES + 1)
        return workers.map(self.block, blocks, lambda it: it.size, most)
