"""The gather stage: through memory if the rows fit, and else as `beyond_memory` does.

The ways differ only in where rows wait. They encode and assemble alike, so they give the same bytes.
"""

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import TypeVar

import numpy as np

from batchcli.core.arrays import Mask
from batchcli.core.budget import release_freed_memory
from batchcli.core.context import Context
from batchcli.core.encoded import Assembler
from batchcli.core.notes import Changes
from batchcli.core.plan import Plan, Schedule
from batchcli.core.table import Table, blaming_changes
from batchcli.gather.assembly import Assembled, Assembly, Progress
from batchcli.gather.encode import EncodedTable, encode
from batchcli.gather.in_memory import InMemory
from batchcli.gather.passes import Passes

Output = TypeVar("Output")


def gather(
    table: Table,
    schedule: Schedule,
    assembler: Assembler[Output],
    reopen: Callable[[Table], Assembler[Output]],
    context: Context,
) -> Iterator[Output]:
    """Yield the assembler's output in the schedule's order. `reopen` is for a stream whose columns change type."""
    if schedule.is_stream:
        from batchcli.gather.stream import gather_stream

        return gather_stream(table, schedule, assembler, reopen, context)
    return _gather_table(encode(table, assembler.encoder), schedule, assembler, context)


def _gather_table(
    table: EncodedTable, schedule: Schedule, assembler: Assembler[Output], context: Context
) -> Iterator[Output]:
    wanted, epochs, epoch_rows = _begun(schedule, table.source.rows)
    changes, done, writing = Changes(), 0, None

    def progress(epoch: int, rows: int) -> None:
        nonlocal done, writing
        # Beyond memory, each epoch's spilling comes between.
        if writing != (writing := epoch):
            context.begin("writing", epoch_rows * len(schedule.epochs), "rows")
            context.advance(done)
        context.advance(rows)
        done += rows

    passes, assembly = Passes(table, context), Assembly(assembler, table.row_ids)
    with blaming_changes(table.check_unchanged):
        for it in _assembled(passes, wanted, epochs, assembly, schedule, progress):
            yield it.output
            changes.add(it.changes)
            progress(it.epoch, it.rows)
    changes.report(context)


def rehearse(
    table: Table, schedule: Schedule, assembler: Assembler[Output], context: Context
) -> Iterator[Output]:
    """Encode and plan for a dry run, which raises what a real run would, but assemble nothing."""
    wanted, epochs, _ = _begun(schedule, table.rows)
    Passes(encode(table, assembler.encoder), context).check(wanted)
    deque(epochs, maxlen=0)
    return iter(())


def _begun(schedule: Schedule, rows: int) -> tuple[Mask | None, Iterator[list[Plan]], int]:
    """The rows that need encoding, where that is known and is not all; the epochs; and the first one's length."""
    if schedule.plain_batches is not None:
        return None, schedule.plans, rows
    first, wanted = [next(schedule.plans)], None
    if len(schedule.epochs) == 1:
        wanted = np.zeros(rows, np.bool_)
        for plan in first[0]:
            wanted[plan.batches.rows] = True
    return (
        None if wanted is None or wanted.all() else wanted,
        _put_back(first, schedule.plans),
        sum(len(it.batches.rows) for it in first[0]),
    )


def _put_back(first: list[list[Plan]], later: Iterator[list[Plan]]) -> Iterator[list[Plan]]:
    """Empties `first`, so that its plans are freed with their epoch."""
    yield first.pop()
    yield from later


def _assembled(
    passes: Passes,
    wanted: Mask | None,
    epochs: Iterator[list[Plan]],
    assembly: Assembly[Output],
    schedule: Schedule,
    progress: Progress,
) -> Iterator[Assembled[Output]]:
    context, unit = passes.context, assembly.assembler.unit
    has_epochs = len(schedule.epochs) > 1
    kept = None if schedule.is_replay else InMemory.of(passes, wanted)
    first = [next(epochs, [])]
    if kept and kept.crowds_out(unit, context.budget, first[0]):
        kept = None
        release_freed_memory()
    epochs = _put_back(first, epochs)
    if kept:
        blocks = chain.from_iterable(
            map(partial(kept.blocks, unit, context.budget), chain.from_iterable(epochs))
        )
        yield from assembly.blocks(blocks, context, progress, context.budget.room - kept.store.size)
        return
    from batchcli.gather.beyond_memory import BeyondMemory

    context.budget.forget()
    way, may_refuse = (
        BeyondMemory(passes, assembly, progress),
        passes.table.may_refuse and not schedule.is_replay,
    )
    for plans in epochs:
        if plans := [it for it in plans if len(it.batches)]:
            is_straight = way.goes_straight(plans)
            # A value is refused before any line is written, whatever the memory.
            if may_refuse and (has_epochs or (is_straight and not unit.is_file)):
                passes.check(wanted)
            may_refuse = False
            yield from way.straight(plans) if is_straight else way.spilled(plans)
        # The next epoch is planned in this one's room.
        del plans
