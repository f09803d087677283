"""Gathers one epoch of rows that don't fit in memory: straight from the source, or through spill files."""

import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Generic, TypeVar

from batchcli.core.budget import Budget, release_freed_memory
from batchcli.core.context import Context
from batchcli.core.encoded import Block
from batchcli.core.messages import flag
from batchcli.core.notes import Changes, Reporter
from batchcli.core.passes import section_bytes, source_bytes
from batchcli.core.paths import join_path
from batchcli.core.plan import Plan
from batchcli.gather.assembly import Assembled, Assembly, Progress
from batchcli.gather.blocks import beyond_work, check_unit
from batchcli.gather.encode import EncodedTable
from batchcli.gather.in_order import InOrder, is_in_order
from batchcli.gather.passes import Passes
from batchcli.gather.windows import LaidOut
from batchcli.runtime.storage import files
from batchcli.runtime.storage.scratch import spilling
from batchcli.spill.files import SpillFile
from batchcli.spill.inverse_plan import InversePlan
from batchcli.spill.sorter import Sorter
from batchcli.spill.window import Window

# Checking that the inputs are unchanged takes at most one part in so many of the time.
_CHECKING_SHARE = 20
# Each plan is looked at for each chunk, and many would need many passes.
_MOST_PLANS = 128

Output = TypeVar("Output")


class BeyondMemory(Generic[Output]):
    def __init__(self, passes: Passes, assembly: Assembly[Output], progress: Progress) -> None:
        self._passes, self._table, self._context = passes, passes.table, passes.context
        self._assembly, self._unit, self._progress = assembly, assembly.assembler.unit, progress

    def goes_straight(self, plans: list[Plan]) -> bool:
        return not self._context.cluster and len(plans) <= _MOST_PLANS and all(map(is_in_order, plans))

    def straight(self, plans: list[Plan]) -> Iterator[Assembled[Output]]:
        """Shards of several plans can come from one pass over the source. Lines must come in order."""
        unit, context, changes = self._unit, self._context, Changes()
        at_once = len(plans) if unit.is_file else 1
        # The progress that counts is that of the output.
        unseen = replace(context, reporter=Reporter())
        while plans:
            way = InOrder(plans[:at_once], unit, context.budget)
            blocks = way.blocks(self._table.rows(way.span, way.wanted, changes, unseen))
            assembled = self._assembly.blocks(blocks, context, self._progress)
            yield from self._vouched_for(assembled) if unit.is_file else assembled
            plans, at_once = way.postponed + plans[at_once:], len(way.plans)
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
        context, cluster, source, unit = self._context, self._context.cluster, self._table.source, self._unit
        budget = Budget(cluster.task_memory, context.tuning) if cluster else context.budget
        laid_out, folder = LaidOut(plans, unit), context.scratch.new_folder()
        data_bytes = source_bytes(source) * len(laid_out.positions) // source.rows
        sorter = Sorter.of(folder, data_bytes, budget, cluster.slots if cluster else 1)
        if cluster:
            with spilling(folder):
                files.write_private(join_path(folder, "probe"), [b"?"])
            cluster.check_sees(
                {join_path(folder, "probe"): 1}, f"give {flag('--temp-dir')} a place that they share"
            )
        release_freed_memory()
        inverse = InversePlan.of([it.batches.rows for it in plans], source.rows)
        whole = Window(laid_out.positions, self._scattered(sorter, inverse))
        freed = inverse.positions.nbytes
        del inverse
        release_freed_memory()
        with budget.lending("plan", freed):
            yield from self._gathered(whole, sorter, laid_out, budget)
        files.remove_tree(folder)

    def _gathered(
        self, whole: Window, sorter: Sorter, laid_out: LaidOut, budget: Budget
    ) -> Iterator[Assembled[Output]]:
        context, unit = self._context, self._unit
        rounds = sorter.rounds_for(whole)
        size, grain_size = (laid_out.largest(it, whole) for it in (unit.batches, unit.grain))
        check_unit(unit, size, grain_size, 3 * grain_size, budget)
        room = budget.room * 7 // 8 - beyond_work(unit, size, grain_size, budget)
        sorter = sorter.beside(room, grain_size)
        if context.cluster:
            size = (
                whole.size // sorter.sections
                if rounds
                else min(sorter.piece, section_bytes(whole.size, context))
            )
            tasks = ((it, laid_out.part(it.positions)) for it in whole.cut(size, laid_out.stop_between_units))
            yield from chain.from_iterable(
                context.spread(partial(_task, self._assembly, sorter, rounds), tasks)
            )
        else:
            blocks = _read_back(sorter, whole, rounds, laid_out, context, may_drop=True)
            yield from self._assembly.blocks(blocks, context, self._progress)

    def _scattered(self, sorter: Sorter, inverse: InversePlan) -> list[SpillFile]:
        def share_of(span: range) -> InversePlan | None:
            own = inverse.between(span.start, span.stop)
            return own if own.positions.max() >= 0 else None

        written = self._passes.run("spilling", share_of, partial(_scatter, self._table, sorter))
        return list(chain.from_iterable(written))


def _scatter(
    table: EncodedTable, sorter: Sorter, inverse: InversePlan, changes: Changes, context: Context
) -> list[SpillFile]:
    encoded = table.rows(inverse.span, inverse.wanted, changes, context)
    return sorter.scatter(encoded, inverse, table.source.rows, context)


def _read_back(
    sorter: Sorter, window: Window, rounds: int, laid_out: LaidOut, context: Context, may_drop: bool
) -> Iterator[Block]:
    cut = partial(laid_out.blocks, context.budget)
    for blocks in sorter.read_back(window, rounds, laid_out.stop, cut, context, may_drop):
        blocks.reverse()
        while blocks:
            yield blocks.pop()


def _task(
    assembly: Assembly[Output], sorter: Sorter, rounds: int, share: tuple[Window, LaidOut], context: Context
) -> list[Assembled[Output]]:
    """A cluster's task. It may run twice, and others read the same files, so it leaves them as they are."""
    window, laid_out = share
    if not rounds and window.size <= 2 * sorter.piece:
        # It was cut to fit, and its size counts the frames at its edges in full.
        sorter = replace(sorter, piece=window.size)
    return list(assembly.blocks(_read_back(sorter, window, rounds, laid_out, context, False), context, None))
