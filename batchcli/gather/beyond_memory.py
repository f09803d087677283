"""Gathers one epoch of rows that don't fit in memory: straight from the source, or through spill files."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Generic, TypeVar

from batchcli.core.budget import Budget, release_freed_memory
from batchcli.core.changes import Changes
from batchcli.core.context import Context
from batchcli.core.encoded import Block
from batchcli.core.messages import flag
from batchcli.core.notes import Reporter
from batchcli.core.passes import bytes_in, section_bytes
from batchcli.core.plan import Plan
from batchcli.core.urls import joined
from batchcli.gather.assembly import Assembled, Assembly
from batchcli.gather.encode import EncodedTable
from batchcli.gather.in_order import InOrder, is_in_order
from batchcli.gather.inverse_plan import InversePlan
from batchcli.gather.passes import Passes
from batchcli.gather.spill_files import Scatter, SpillFile
from batchcli.gather.spill_sizes import SpillSizes
from batchcli.gather.windows import Window, Windows
from batchcli.runtime.storage import files
from batchcli.runtime.storage.scratch import spilling

# Checking that the inputs are unchanged takes at most one part in so many of the time.
_CHECKING_SHARE = 20

Output = TypeVar("Output")


class BeyondMemory(Generic[Output]):
    def __init__(self, passes: Passes, assembly: Assembly[Output]) -> None:
        self._passes, self._table, self._context = passes, passes.table, passes.context
        self._assembly, self._unit = assembly, assembly.assembler.unit

    def goes_straight(self, plans: list[Plan]) -> bool:
        return not self._context.cluster and all(map(is_in_order, plans))

    def straight(self, plans: list[Plan]) -> Iterator[Assembled[Output]]:
        """Shards of several plans can come from one pass over the source. Lines must come in order."""
        unit, source, context, changes = self._unit, self._table.source, self._context, Changes()
        unit_rows = max(unit.batches * len(it.batches.rows) // len(it.batches) for it in plans)
        unit_bytes = bytes_in(source) * unit_rows // source.rows + 1
        at_once = max(1, context.budget.room // 64 // unit_bytes) if unit.is_file else 1
        # The progress that counts is that of the output.
        unseen = replace(context, reporter=Reporter())
        for start in range(0, len(plans), at_once):
            way = InOrder(plans[start : start + at_once], unit, context.budget)
            blocks = way.blocks(self._table.rows(way.span, way.wanted, changes, unseen))
            assembled = self._assembly.blocks(blocks, context)
            yield from self._vouched_for(assembled) if unit.is_file else assembled
        self._passes.end(changes)

    def _vouched_for(self, assembled: Iterator[Assembled[Output]]) -> Iterator[Assembled[Output]]:
        """A shard counts as finished, and may be kept by --resume, only if its inputs were unchanged after it."""
        waiting, due = [], 0.0
        for it in assembled:
            waiting.append(it)
            if (start := time.monotonic()) >= due:
                self._table.check_unchanged()
                due = start + _CHECKING_SHARE * (time.monotonic() - start)
                yield from waiting
                waiting = []
        self._table.check_unchanged()
        yield from waiting

    def spilled(self, plans: list[Plan]) -> Iterator[Assembled[Output]]:
        context, cluster, source = self._context, self._context.cluster, self._table.source
        budget = Budget(cluster.task_memory, context.tuning) if cluster else context.budget
        sizes = SpillSizes.of(
            bytes_in(source) * sum(len(it.batches.rows) for it in plans) // source.rows, budget
        )
        folder = context.scratch.new_folder()
        if cluster:
            with spilling(folder):
                files.write_private(joined(folder, "probe"), [b"?"])
            cluster.check_sees(
                {joined(folder, "probe"): 1}, f"give {flag('--temp-dir')} a place that they share"
            )
        release_freed_memory()
        spills = self._scattered(
            sizes.scatter(folder, source.rows, budget), InversePlan.of(plans, source.rows)
        )
        release_freed_memory()
        windows = Windows(plans, spills, self._unit.batches)
        size, ahead = sizes.windows(windows.largest_unit(), self._unit, budget)
        if cluster:
            size = min(size, section_bytes(sum(int(it.frames["size"].sum()) for it in spills), context))
            yield from chain.from_iterable(
                context.spread(partial(_assemble, self._assembly), windows.of_size(size))
            )
        else:
            yield from self._assembly.blocks(self._read_back(windows.of_size(size), ahead), context)
        files.remove_tree(folder)

    def _scattered(self, scatter: Scatter, inverse: InversePlan) -> list[SpillFile]:
        def share_of(span: range) -> InversePlan | None:
            own = inverse.between(span.start, span.stop)
            return own if own.positions.max() >= 0 else None

        return list(
            chain.from_iterable(
                self._passes.run("spilling", share_of, partial(_scatter, self._table, scatter))
            )
        )

    def _read_back(self, windows: Iterable[Window], ahead: int) -> Iterator[Block]:
        def load(window: Window) -> tuple[Window, list[Block]]:
            return window, window.blocks(self._unit, self._context.budget)

        for window, blocks in self._context.map(load, windows, ahead=ahead):
            for spill in window.spills:
                spill.drop_before(window.positions.stop)
            blocks.reverse()
            while blocks:
                yield blocks.pop()


def _scatter(
    table: EncodedTable, scatter: Scatter, inverse: InversePlan, changes: Changes, context: Context
) -> list[SpillFile]:
    return scatter.spills(table.rows(inverse.span, inverse.wanted, changes, context), inverse, context)


def _assemble(assembly: Assembly[Output], window: Window, context: Context) -> list[Assembled[Output]]:
    return list(map(assembly.block, window.blocks(assembly.assembler.unit, context.budget)))
