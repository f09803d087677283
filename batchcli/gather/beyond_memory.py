"""Gathers one epoch of rows that don't fit in memory: straight from the source, or through spill files."""

import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Generic, TypeVar

from batchcli.core.budget import Budget, release_freed_memory
from batchcli.core.changes import Changes
from batchcli.core.context import Context
from batchcli.core.messages import Reporter
from batchcli.core.plan import Plan
from batchcli.core.record import record
from batchcli.core.table import section_bytes, sections, size_of
from batchcli.core.urls import joined
from batchcli.gather.assembly import Packed, Packing
from batchcli.gather.blocks import Block
from batchcli.gather.encoding import Encoding, Tally
from batchcli.gather.in_order import InOrder, is_in_order
from batchcli.gather.inverse_plan import InversePlan
from batchcli.gather.spill_files import Scatter, SpillFile
from batchcli.gather.spill_sizes import SpillSizes
from batchcli.gather.windows import Window, Windows
from batchcli.read.scan import Table
from batchcli.runtime.storage import files
from batchcli.runtime.storage.scratch import Scratch, spilling

# Checking that the inputs are unchanged takes at most one part in so many of the time.
_CHECKING_SHARE = 20

Result = TypeVar("Result")


@record
class BeyondMemory(Generic[Result]):
    table: Table
    encoding: Encoding
    packing: Packing[Result]
    context: Context
    scratch: Scratch
    reporter: Reporter
    end_pass: Callable[[Tally], None]

    def goes_straight(self, plans: list[Plan]) -> bool:
        return not self.context.cluster and all(map(is_in_order, plans))

    def straight(self, plans: list[Plan]) -> Iterator[Packed[Result]]:
        """Shards of several plans can come from one pass over the source. Lines must come in order."""
        cutting, budget, tally = self.packing.cutting, self.context.budget, Tally()
        unit_rows = max(cutting.batches_per_unit * len(it.batches.rows) // len(it.batches) for it in plans)
        unit_bytes = size_of(self.table.source) * unit_rows // self.table.rows + 1
        at_once = max(1, budget.room // 64 // unit_bytes) if cutting.to_shards else 1
        for start in range(0, len(plans), at_once):
            way = InOrder(plans[start : start + at_once], cutting, budget)
            blocks = way.blocks(self.encoding.rows(way.span, way.wanted, self.context, tally))
            packed = self.packing.blocks(blocks, self.context)
            yield from self._vouched_for(packed) if cutting.to_shards else packed
        self.end_pass(tally)

    def _vouched_for(self, packed: Iterator[Packed[Result]]) -> Iterator[Packed[Result]]:
        """A shard counts as finished, and may be kept by --resume, only if its inputs were unchanged after it."""
        waiting, due = [], 0.0
        for it in packed:
            waiting.append(it)
            if (start := time.monotonic()) >= due:
                self.table.check_unchanged()
                due = start + _CHECKING_SHARE * (time.monotonic() - start)
                yield from waiting
                waiting = []
        self.table.check_unchanged()
        yield from waiting

    def spilled(self, plans: list[Plan]) -> Iterator[Packed[Result]]:
        cluster, cutting, rows = self.context.cluster, self.packing.cutting, self.table.rows
        budget = Budget(cluster.task_memory) if cluster else self.context.budget
        sizes = SpillSizes.of(
            size_of(self.table.source) * sum(len(it.batches.rows) for it in plans) // rows, budget
        )
        folder = self.scratch.new_folder()
        if cluster:
            with spilling(folder):
                files.write_private(joined(folder, "probe"), [b"?"])
            cluster.check_sees({joined(folder, "probe"): 1}, "give --temp-dir a place that they share")
        release_freed_memory()
        runs = self._scattered(sizes.scatter(folder, rows), InversePlan.of(plans, rows))
        release_freed_memory()
        windows = Windows(plans, runs, cutting.batches_per_unit)
        size, ahead = sizes.windows(windows.largest_unit(), cutting, budget)
        if cluster:
            size = min(size, section_bytes(sum(int(it.frames["size"].sum()) for it in runs), self.context))
            yield from chain.from_iterable(
                self.context.spread(partial(_pack, self.packing), windows.of_size(size))
            )
        else:
            yield from self.packing.blocks(self._read_back(windows.of_size(size), ahead), self.context)
        files.remove_tree(folder)

    def _scattered(self, scatter: Scatter, places: InversePlan) -> list[SpillFile]:
        self.reporter.begin("spilling", self.table.rows, "rows")
        tally, runs, source = Tally(self.reporter), [], self.table.source
        if self.context.cluster:
            spans = sections(source, section_bytes(size_of(source), self.context))
            parts = [
                it
                for it in (places.between(span.start, span.stop) for span in spans)
                if it.positions.max() >= 0
            ]
            results = self.context.spread(partial(_scatter, self.encoding, scatter), parts)
            for part, (own, found) in zip(parts, results, strict=True):
                runs += own
                tally.changes.add(found)
                self.reporter.advance(len(part.span))
        else:
            runs, tally.changes = _scatter(self.encoding, scatter, places, self.context, self.reporter)
        self.end_pass(tally)
        return runs

    def _read_back(self, windows: Iterable[Window], ahead: int) -> Iterator[Block]:
        def load(window: Window) -> tuple[Window, list[Block]]:
            return window, window.blocks(self.packing.cutting, self.context.budget)

        for window, blocks in self.context.map(load, windows, ahead=ahead):
            for run in window.runs:
                run.drop_before(window.positions.stop)
            blocks.reverse()
            while blocks:
                yield blocks.pop()


def _scatter(
    encoding: Encoding,
    scatter: Scatter,
    places: InversePlan,
    context: Context,
    reporter: Reporter | None = None,
) -> tuple[list[SpillFile], Changes]:
    tally = Tally(reporter or Reporter())
    return scatter.runs(
        encoding.rows(places.span, places.wanted, context, tally), places, context
    ), tally.changes


def _pack(packing: Packing[Result], window: Window, context: Context) -> list[Packed[Result]]:
    return list(map(packing.block, window.blocks(packing.cutting, context.budget)))
