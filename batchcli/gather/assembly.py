"""Hands blocks to the assembler, on whichever worker gathers them."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any, Generic, TypeVar

from batchcli.core.arrays import Ints
from batchcli.core.budget import SHARD_COPIES
from batchcli.core.context import Context
from batchcli.core.encoded import Assembler, Block, PartAssembler, Rows
from batchcli.core.notes import Changes
from batchcli.core.passes import row_ids_at
from batchcli.core.plan import Plan
from batchcli.core.record import record

Output = TypeVar("Output")
# It hears of rows of an epoch as they are assembled.
Progress = Callable[[int, int], None]


@record
class Assembled(Generic[Output]):
    epoch: int
    rows: int  # that no `Progress` has heard of
    output: Output
    changes: Changes


@record
class Assembly(Generic[Output]):
    assembler: Assembler[Output]
    row_ids: Ints | None

    def blocks(
        self, blocks: Iterable[Block], context: Context, progress: Progress | None, spare_bytes: int = 0
    ) -> Iterator[Assembled[Output]]:
        """Workers assemble whole units. Of a larger one they make the parts, and this thread joins them."""
        most = (context.budget.work + max(spare_bytes, 0)) // (SHARD_COPIES + 1)
        done = context.map(self._at_work, blocks, lambda it: it.size, most)
        for it in done:
            if isinstance(it, Assembled):
                yield it
            else:
                yield from self._in_parts(it, done, progress)

    def _at_work(self, block: Block) -> "Assembled[Output] | _Part":
        plan, span, changes = block.plan, block.rows, Changes()
        rows = Rows(block.take(), row_ids_at(self.row_ids, plan.batches.rows[span.start : span.stop]))
        edges = plan.edges_around(span, self.assembler.unit.batches)
        if plan.batches.bounds[edges.stop] - plan.batches.bounds[edges.start] > len(span):
            assert isinstance(self.assembler, PartAssembler)
            return _Part(plan, edges, len(span), self.assembler.part(plan, span, rows, changes), changes)
        output = self.assembler.assemble(plan.between(edges.start, edges.stop), *rows, changes)
        return Assembled(plan.epoch, len(span), output, changes)

    def _in_parts(
        self, first: "_Part", later: Iterator[object], progress: Progress | None
    ) -> Iterator[Assembled[Output]]:
        unit = first.plan.between(first.edges.start, first.edges.stop)
        unreported, changes = 0, Changes()

        def parts() -> Iterator[Any]:
            nonlocal unreported
            left = len(unit.batches.rows)
            for part in chain([first], later):
                assert isinstance(part, _Part)
                changes.add(part.changes)
                if progress:
                    progress(unit.epoch, part.rows)
                else:
                    unreported += part.rows
                yield part.made
                if not (left := left - part.rows):
                    return

        assert isinstance(self.assembler, PartAssembler)
        for output in self.assembler.assemble_parts(unit, parts()):
            yield Assembled(unit.epoch, unreported, output, changes)
            unreported, changes = 0, Changes()


@record
class _Part:
    plan: Plan
    edges: range  # the batches of its unit
    rows: int
    made: Any
    changes: Changes
