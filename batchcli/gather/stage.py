"""Decides where rows wait for their turn: in memory if they fit, and else as `beyond_memory` or `stream` has it.

All ways encode and assemble alike, so they give the same bytes.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from itertools import chain
from typing import Any, Self, TypeVar

import numpy as np

from batchcli.core.arrays import Ints, Mask
from batchcli.core.budget import Budget, release_freed_memory
from batchcli.core.context import Context
from batchcli.core.encoded import Assembler, Block, EncodedRows, Unit
from batchcli.core.notes import Changes, Reporter
from batchcli.core.passes import source_bytes
from batchcli.core.plan import Plan, Schedule
from batchcli.core.record import record
from batchcli.core.table import Table, blaming_changes
from batchcli.gather.blocks import Assembled, Assembly, Progress, cut_blocks, extra_assembly_bytes
from batchcli.gather.encoding import ROW_OVERHEAD, EncodingPasses, filter_by_mask, with_encoder
from batchcli.spill.store import MemoryStore

# Encoded rows are seldom less than half their stored size.
_MOST_SHRINKING = 2
# One piece is a poor sample of the rows, so the total that it suggests must be so many times the room to count.
_SURELY_TOO_LARGE = 16
# Once this share of the room is taken, the mean size tells whether the rest will fit, within the margin.
_FAIR_SAMPLE = 1 / 8
_MARGIN = 1.5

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
    return _gather_table(table, schedule, assembler, context)


def check_without_gathering(
    table: Table, schedule: Schedule, assembler: Assembler[Any], context: Context
) -> Iterator[Any]:
    """Encode and plan for a dry run, which raises the errors that a real run would. There is no output to yield."""
    epochs = _Epochs.begin(schedule, table.rows)
    EncodingPasses(with_encoder(table, assembler.encoder), context).check(epochs.wanted)
    deque(epochs.plans, maxlen=0)
    return iter(())


@record
class _Epochs:
    """A schedule's plans, with what its first epoch has shown."""

    plans: Iterator[list[Plan]]
    wanted: Mask | None  # the rows that need encoding, if that is known and is not all of them
    total_rows: int  # if every epoch has as many as the first

    @classmethod
    def begin(cls, schedule: Schedule, table_rows: int) -> Self:
        if schedule.is_replay:
            return cls(schedule.plans, None, table_rows)
        if schedule.plain_batches is not None:
            return cls(schedule.plans, None, table_rows * len(schedule.epochs))
        first = next(schedule.plans)
        wanted = None
        if len(schedule.epochs) == 1:
            is_used = np.zeros(table_rows, np.bool_)
            for plan in first:
                is_used[plan.batches.rows] = True
            wanted = None if is_used.all() else is_used
        total_rows = len(schedule.epochs) * sum(len(plan.batches.rows) for plan in first)
        return cls(_put_back([first], schedule.plans), wanted, total_rows)


def _put_back(first: list[list[Plan]], later: Iterator[list[Plan]]) -> Iterator[list[Plan]]:
    """Yield the only epoch in `first`, and then the later ones. It is popped, so that it is freed after its use."""
    yield first.pop()
    yield from later


class _WritingProgress:
    """Counts the rows, or the bytes of their files, that are written over all epochs.

    Beyond memory, each epoch's spilling takes over the bar in between.
    """

    def __init__(self, total: int, unit: str, reporter: Reporter) -> None:
        self._total = total
        self._unit = unit
        self._reporter = reporter
        self._done = 0
        self._epoch: int | None = None

    def __call__(self, epoch: int, work: int) -> None:
        if epoch != self._epoch:
            self._epoch = epoch
            self._reporter.begin("writing", self._total, self._unit)
            self._reporter.advance(self._done)
        self._reporter.advance(work)
        self._done += work


def _gather_table(
    table: Table, schedule: Schedule, assembler: Assembler[Output], context: Context
) -> Iterator[Output]:
    epochs = _Epochs.begin(schedule, table.rows)
    file_bytes = assembler.unit.file_bytes
    if file_bytes is None:
        progress = _WritingProgress(epochs.total_rows, "rows", context)
    else:
        sizes = file_bytes if epochs.wanted is None else file_bytes[epochs.wanted]
        progress = _WritingProgress(int(sizes.sum()) * epochs.total_rows // max(len(sizes), 1), "B", context)
    passes = EncodingPasses(with_encoder(table, assembler.encoder), context)
    changes = Changes()
    with blaming_changes(table.check_unchanged):
        for assembled in _assemble(passes, schedule, epochs, Assembly(assembler, table.row_ids), progress):
            yield assembled.output
            changes.add(assembled.changes)
            progress(assembled.epoch, assembled.work)
    changes.report(context)


def _assemble(
    passes: EncodingPasses,
    schedule: Schedule,
    epochs: _Epochs,
    assembly: Assembly[Output],
    progress: Progress,
) -> Iterator[Assembled[Output]]:
    """Assemble all epochs from rows in memory if they fit there, and else from the source or from spill files."""
    context = passes.context
    budget = context.budget
    unit = assembly.assembler.unit
    kept = None if schedule.is_replay else _RowsInMemory.encode(passes, epochs.wanted)
    first = [next(epochs.plans, [])]
    if kept and kept.would_crowd_out_a_file(unit, budget, first[0]):
        kept = None
        release_freed_memory()
    plans_by_epoch = _put_back(first, epochs.plans)
    if kept:
        blocks = chain.from_iterable(
            map(partial(kept.cut_blocks, unit, budget), chain.from_iterable(plans_by_epoch))
        )
        yield from assembly.assemble(blocks, context, progress, budget.room - kept.store.size)
        return
    from batchcli.gather.beyond_memory import BeyondMemory

    budget.forget()
    yield from BeyondMemory(passes, assembly, progress).assemble(plans_by_epoch, schedule, epochs.wanted)


class _TooLarge(Exception):
    """The encoded rows will not all fit in memory."""


@record
class _RowsInMemory:
    """A table's encoded rows, all in one store."""

    store: MemoryStore
    places: Ints | None  # where the store has each row of the table, unless it has them all

    @classmethod
    def encode(cls, passes: EncodingPasses, wanted: Mask | None) -> Self | None:
        """Encode the wanted rows into memory. Give up, and return None, as soon as it is clear that they won't fit."""
        table = passes.table
        context = passes.context
        table_rows = table.source.rows
        wanted_count = table_rows if wanted is None else int(wanted.sum())
        room = context.budget.kept_room
        if context.cluster or source_bytes(table.source) * wanted_count > _MOST_SHRINKING * room * table_rows:
            return None
        store = MemoryStore(wanted_count)
        store_position_of_row = None if wanted is None else np.cumsum(wanted) - 1

        def keep(piece: EncodedRows) -> None:
            # This comes first, because a store of fixed-size rows asks the system for all their room at once.
            if piece.size * wanted_count > _SURELY_TOO_LARGE * room * len(piece.rows):
                raise _TooLarge
            store.put(
                int(piece.rows[0] if store_position_of_row is None else store_position_of_row[piece.rows[0]]),
                piece.arrays,
            )

        context.begin("encoding", table_rows, "rows")
        context.budget.begin_last_pass()
        changes = Changes()
        try:
            with closing(
                table.rows(range(table_rows), filter_by_mask(wanted), changes, context, keep)
            ) as pieces:
                _watch_size(pieces, wanted_count, room)
        except _TooLarge:
            return None
        passes.end(changes)
        context.budget.forget()
        store.seal()
        return cls(store, store_position_of_row)

    def would_crowd_out_a_file(self, unit: Unit, budget: Budget, plans: list[Plan]) -> bool:
        """Whether the largest file has room to be written only if these rows wait on disk instead."""
        is_written_in_segments = unit.segment_bytes and not unit.grain
        if not (is_written_in_segments and self.store.size):
            return False
        batches_per_file = unit.batches
        rows_by_file = (np.diff(plan.batches.bounds[plan.edges(batches_per_file)]) for plan in plans)
        most_rows = int(max((rows.max(initial=0) for rows in rows_by_file), default=0))
        file_bytes = self.store.size * most_rows // self.store.rows
        extra = extra_assembly_bytes(unit, file_bytes, grain_size=0, budget=budget)
        return extra > 0 and budget.fits(extra) and not budget.fits(self.store.size + extra)

    def cut_blocks(self, unit: Unit, budget: Budget, plan: Plan) -> Iterator[Block]:
        rows = plan.batches.rows
        places = rows if self.places is None else self.places[rows]
        return cut_blocks(plan, range(len(rows)), unit, self.store, places, budget)


def _watch_size(pieces: Iterator[EncodedRows], count: int, room: int) -> None:
    """Consume the pieces of `count` rows, and raise `_TooLarge` once they exceed the room or clearly will."""
    size = 0
    done = 0
    for piece in pieces:
        size += piece.size + ROW_OVERHEAD * len(piece.rows)
        done += len(piece.rows)
        will_exceed = size > _FAIR_SAMPLE * room and size * count > _MARGIN * room * done
        if size > room or will_exceed:
            raise _TooLarge
