"""Hands blocks to the assembler, on whichever worker gathers them."""

from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

from batchcli.core.arrays import Ints
from batchcli.core.budget import SHARD_COPIES
from batchcli.core.changes import Changes
from batchcli.core.context import Context
from batchcli.core.encoded import Assembler, Block
from batchcli.core.passes import row_ids_at
from batchcli.core.record import record

Output = TypeVar("Output")


@record
class Assembled(Generic[Output]):
    epoch: int
    rows: int
    output: Output
    changes: Changes


@record
class Assembly(Generic[Output]):
    assembler: Assembler[Output]
    row_ids: Ints | None

    def block(self, block: Block) -> Assembled[Output]:
        rows, changes = block.plan.batches.rows, Changes()
        output = self.assembler.assemble(block.plan, block.take(), row_ids_at(self.row_ids, rows), changes)
        return Assembled(block.plan.epoch, len(rows), output, changes)

    def blocks(
        self, blocks: Iterable[Block], context: Context, spare_bytes: int = 0
    ) -> Iterator[Assembled[Output]]:
        most = (context.budget.work + max(spare_bytes, 0)) // (SHARD_COPIES + 1)
        return context.map(self.block, blocks, lambda it: it.size, most)
