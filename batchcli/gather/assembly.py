"""Packs blocks of gathered rows. Like rendering, it can run on a cluster's workers."""

from collections.abc import Callable, Iterable, Iterator
from typing import Generic, TypeVar

import pyarrow as pa

from batchcli.core.arrays import Ints
from batchcli.core.budget import SHARD_COPIES
from batchcli.core.changes import Changes
from batchcli.core.context import Context
from batchcli.core.plan import Plan
from batchcli.core.record import record
from batchcli.gather.blocks import Block, Cutting
from batchcli.read.scan import row_ids_at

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
    row_ids: Ints | None

    def block(self, block: Block) -> Packed[Result]:
        rows, found = block.plan.batches.rows, Changes()
        return Packed(
            block.plan.epoch,
            len(rows),
            self.pack(block.plan, block.fetch(), row_ids_at(self.row_ids, rows), found),
            found,
        )

    def blocks(
        self, blocks: Iterable[Block], context: Context, spare_bytes: int = 0
    ) -> Iterator[Packed[Result]]:
        most = (context.budget.work + max(spare_bytes, 0)) // (SHARD_COPIES + 1)
        return context.map(self.block, blocks, lambda it: it.size, most)
