"""Gathers rows that don't fit in memory: straight from the source if the plan ascends, else through spill files."""

import time
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import accumulate, chain
from typing import Generic, Self, TypeVar

import numpy as np

from batchcli.core import text
from batchcli.core.arrays import Ints, Mask, mask_of
from batchcli.core.budget import Budget, release_freed_memory
from batchcli.core.context import Context
from batchcli.core.encoded import Block, EncodedRows, Unit
from batchcli.core.messages import flag
from batchcli.core.notes import Changes, Reporter
from batchcli.core.passes import section_bytes, source_bytes
from batchcli.core.paths import join_path
from batchcli.core.plan import Plan, Schedule
from batchcli.gather.blocks import (
    Assembled,
    Assembly,
    Progress,
    cut_blocks,
    extra_assembly_bytes,
    require_room_for_unit,
)
from batchcli.gather.encoding import ROW_OVERHEAD, EncodedTable, EncodingPasses
from batchcli.runtime.storage import files
from batchcli.runtime.storage.scratch import spilling
from batchcli.spill.files import SpilledSpan, SpillFile
from batchcli.spill.sorter import InversePlan, Sorter
from batchcli.spill.store import MemoryStore

# Checking that the inputs are unchanged takes at most one part in so many of the time.
_CHECKING_SHARE = 20
# A straight pass looks at each plan for each chunk, so with more plans than this, spilling is faster.
_MOST_STRAIGHT_PLANS = 128
# How many of a plan's rows are compared at once, to see whether they ascend.
_COMPARED_ROWS = 1 << 20

Output = TypeVar("Output")


class BeyondMemory(Generic[Output]):
    """Gathers one epoch after another, reading the source again for each."""

    def __init__(self, passes: EncodingPasses, assembly: Assembly[Output], progress: Progress) -> None:
        self._passes = passes
        self._table = passes.table
        self._context = passes.context
        self._assembly = assembly
        self._unit = assembly.assembler.unit
        self._progress = progress

    def assemble(
        self, epochs: Iterator[list[Plan]], schedule: Schedule, wanted: Mask | None
    ) -> Iterator[Assembled[Output]]:
        """Yield the output of each epoch's plans. `wanted` has the rows that any of them takes, if that is known."""
        may_refuse = self._table.may_refuse and not schedule.is_replay
        for plans in epochs:
            plans = [plan for plan in plans if len(plan.batches)]
            if not plans:
                continue
            is_straight = self._can_go_straight(plans)
            # A bad value must be refused before any line is printed, as it is when the rows fit in memory.
            shows_output_early = len(schedule.epochs) > 1 or (is_straight and not self._unit.is_file)
            if may_refuse and shows_output_early:
                self._passes.check(wanted)
            may_refuse = False
            yield from self._assemble_straight(plans) if is_straight else self._assemble_spilled(plans)
            # The next epoch is planned in this one's room.
            del plans

    def _can_go_straight(self, plans: list[Plan]) -> bool:
        return not self._context.cluster and len(plans) <= _MOST_STRAIGHT_PLANS and all(map(_ascends, plans))

    def _assemble_straight(self, plans: list[Plan]) -> Iterator[Assembled[Output]]:
        """Assemble rows as they are read.

        One pass can feed the files of several plans, but lines must come in order.
        """
        unit = self._unit
        changes = Changes()
        at_once = len(plans) if unit.is_file else 1
        # The progress that counts is that of the output.
        unreported = replace(self._context, reporter=Reporter())
        while plans:
            straight = _StraightPass(plans[:at_once], unit, self._context.budget)
            blocks = straight.cut_blocks(
                self._table.rows(straight.span, straight.wanted, changes, unreported)
            )
            assembled = self._assembly.assemble(blocks, self._context, self._progress)
            yield from self._hold_until_inputs_checked(assembled) if unit.is_file else assembled
            plans = straight.postponed + plans[at_once:]
            at_once = len(straight.plans)
        self._passes.end(changes)

    def _hold_until_inputs_checked(
        self, assembled: Iterator[Assembled[Output]]
    ) -> Iterator[Assembled[Output]]:
        """Let a file count as finished, so that --resume may keep it, only if the inputs were unchanged after it."""
        waiting = []
        next_check = 0.0
        for output in assembled:
            waiting.append(output)
            start = time.monotonic()
            if start >= next_check:
                self._table.check_unchanged()
                next_check = start + _CHECKING_SHARE * (time.monotonic() - start)
                yield from waiting
                waiting = []
        self._table.check_unchanged()
        yield from waiting

    def _assemble_spilled(self, plans: list[Plan]) -> Iterator[Assembled[Output]]:
        """Sort the rows on disk into the order of the plans, and assemble them as they are read back."""
        context = self._context
        cluster = context.cluster
        source = self._table.source
        budget = Budget(cluster.task_memory, context.tuning) if cluster else context.budget
        sequence = _PlanSequence(plans, self._unit)
        folder = context.scratch.new_folder()
        data_bytes = source_bytes(source) * len(sequence.positions) // source.rows
        sorter = Sorter.of(folder, data_bytes, budget, cluster.slots if cluster else 1)
        if cluster:
            # A one-byte file shows whether the workers can see the spill folder.
            probe = join_path(folder, "probe")
            with spilling(folder):
                files.write_private(probe, [b"?"])
            cluster.check_sees({probe: 1}, f"give {flag('--temp-dir')} a place that they share")
        release_freed_memory()
        inverse = InversePlan.of([plan.batches.rows for plan in plans], source.rows)
        spilled = SpilledSpan(sequence.positions, self._scatter(sorter, inverse))
        freed_bytes = inverse.positions.nbytes
        del inverse
        release_freed_memory()
        with budget.release_temporarily("plan", freed_bytes):
            yield from self._read_back(spilled, sorter, sequence, budget)
        files.remove_tree(folder)

    def _scatter(self, sorter: Sorter, inverse: InversePlan) -> list[SpillFile]:
        def share_of(span: range) -> InversePlan | None:
            part = inverse.between(span.start, span.stop)
            return part if part.positions.max() >= 0 else None

        written = self._passes.run("spilling", share_of, partial(_scatter_span, self._table, sorter))
        return list(chain.from_iterable(written))

    def _read_back(
        self, spilled: SpilledSpan, sorter: Sorter, sequence: "_PlanSequence", budget: Budget
    ) -> Iterator[Assembled[Output]]:
        """Read the spilled rows back in the order of the output, and assemble them, here or on the cluster."""
        context = self._context
        unit = self._unit
        rounds = sorter.rounds_for(spilled)
        unit_size = sequence.largest(unit.batches, spilled)
        grain_size = sequence.largest(unit.grain, spilled)
        require_room_for_unit(unit, unit_size, grain_size, 3 * grain_size, budget)
        room = budget.room * 7 // 8 - extra_assembly_bytes(unit, unit_size, grain_size, budget)
        sorter = sorter.for_reading_in(room, grain_size)
        if not context.cluster:
            blocks = _read_blocks(sorter, spilled, rounds, sequence, context, may_drop=True)
            yield from self._assembly.assemble(blocks, context, self._progress)
            return
        if rounds:
            task_bytes = spilled.size // sorter.sections
        else:
            task_bytes = min(sorter.file_bytes, section_bytes(spilled.size, context))
        spans = spilled.cut(task_bytes, sequence.stop_between_units)
        shares = ((span, sequence.part(span.positions)) for span in spans)
        assemble_share = partial(_assemble_on_cluster, self._assembly, sorter, rounds)
        yield from chain.from_iterable(context.spread(assemble_share, shares))


def _ascends(plan: Plan) -> bool:
    """Whether a plan takes its rows in the order of the source."""
    rows = plan.batches.rows
    steps = (rows[start : start + _COMPARED_ROWS + 1] for start in range(0, len(rows), _COMPARED_ROWS))
    return all((step[:-1] <= step[1:]).all() for step in steps)


def _scatter_span(
    table: EncodedTable, sorter: Sorter, inverse: InversePlan, changes: Changes, context: Context
) -> list[SpillFile]:
    """Encode the rows that `inverse` covers and wants, and write them to spill files."""
    encoded = table.rows(inverse.span, inverse.wanted, changes, context)
    return sorter.scatter(encoded, inverse, table.source.rows, context)


def _read_blocks(
    sorter: Sorter,
    span: SpilledSpan,
    rounds: int,
    sequence: "_PlanSequence",
    context: Context,
    may_drop: bool,
) -> Iterator[Block]:
    """Yield the blocks of a spilled span in order, keeping no reference to those that have been yielded."""
    cut_window = partial(sequence.cut_blocks, context.budget)
    for blocks in sorter.read_back(span, rounds, sequence.choose_stop, cut_window, context, may_drop):
        blocks.reverse()
        while blocks:
            yield blocks.pop()


def _assemble_on_cluster(
    assembly: Assembly[Output],
    sorter: Sorter,
    rounds: int,
    share: tuple[SpilledSpan, "_PlanSequence"],
    context: Context,
) -> list[Assembled[Output]]:
    """Assemble one task's share. It may run twice, and other tasks read the same files, so those must not shrink."""
    span, sequence = share
    if not rounds and span.size <= 2 * sorter.file_bytes:
        # The span was cut to fit, and its size counts the frames at its edges in full.
        sorter = replace(sorter, file_bytes=span.size)
    blocks = _read_blocks(sorter, span, rounds, sequence, context, may_drop=False)
    return list(assembly.assemble(blocks, context, None))


class _StraightPass:
    """One pass over the source that feeds several ascending plans, none of which is empty.

    Rows wait in memory until their unit is complete. If too many wait, half of the plans are `postponed`.
    """

    def __init__(self, plans: Sequence[Plan], unit: Unit, budget: Budget) -> None:
        self.plans = plans
        self.postponed: list[Plan] = []  # what is left of the plans that had no room
        first_row = min(plan.batches.rows[0] for plan in plans)
        last_row = max(plan.batches.rows[-1] for plan in plans)
        self.span = range(first_row, last_row + 1)
        self._unit = unit
        self._budget = budget
        self._rows_done = [0] * len(plans)  # how many of each plan's rows have been put in blocks

    def wanted(self, start: int, stop: int) -> Mask:
        """Return which of the source's rows from `start` up to `stop` some plan takes."""
        return reduce(np.logical_or, (mask_of(plan.batches.rows, start, stop) for plan in self.plans))

    def cut_blocks(self, encoded: Iterable[EncodedRows]) -> Iterator[Block]:
        """Collect the encoded rows in steps, and after each step yield the blocks that they complete."""
        budget = self._budget
        step_bytes = min(budget.tuning.in_order_bytes, budget.room // 8)
        # Incomplete units may take so much. Beyond that they are made in parts, for one plan at a time.
        most_waiting = min(max(step_bytes, budget.largest_whole), budget.room // 12)
        pieces: list[EncodedRows] = []
        size = carried_over = 0
        for piece in encoded:
            pieces.append(piece)
            size += _held_bytes(piece)
            # Waiting until the size has doubled keeps the copying linear while a large unit fills.
            if size < max(step_bytes, 2 * carried_over):
                continue
            is_full = carried_over > most_waiting // 2
            if is_full and len(self.plans) > 1:
                self._postpone_half()
            elif len(self.plans) == 1 and 6 * size > budget.room:
                self._require_room(size, int(piece.rows[-1]))
            yield from self._flush(pieces, is_full)
            size = carried_over = sum(map(_held_bytes, pieces))
        if pieces:
            yield from self._flush(pieces, is_memory_full=False)

    def _postpone_half(self) -> None:
        """Move what is left of the second half of the plans to `postponed`, for a later pass."""
        half = len(self.plans) // 2
        unfinished = [
            plan.around(range(done, len(plan.batches.rows)), self._unit.batches)
            for plan, done in zip(self.plans[half:], self._rows_done[half:], strict=True)
            if done < len(plan.batches.rows)
        ]
        self.postponed = unfinished + self.postponed
        self.plans = self.plans[:half]
        self._rows_done = self._rows_done[:half]

    def _require_room(self, size: int, last_row: int) -> None:
        """Refuse a piece of the only plan that can't be cut, as soon as its first rows show that it won't fit."""
        (plan,) = self.plans
        (done,) = self._rows_done
        held_rows = int(plan.batches.rows.searchsorted(last_row, "right")) - done
        if self._unit.grain and held_rows:
            grain_rows = len(plan.around(range(done, done + 1), self._unit.grain).batches.rows)
            grain_size = size * grain_rows // held_rows
            require_room_for_unit(self._unit, grain_size, grain_size, 3 * grain_size, self._budget)

    def _flush(self, waiting: list[EncodedRows], is_memory_full: bool) -> Iterator[Block]:
        """Yield the blocks that the waiting rows complete.

        This changes `waiting` in place: afterwards it holds just the rows that later blocks need.
        """
        unit = self._unit
        are_views = [array.type == text.VIEW for array in waiting[0].arrays]
        store, source_rows = MemoryStore.of(waiting)
        is_needed_later = np.zeros(len(source_rows), np.bool_)
        for plan_number, plan in enumerate(self.plans):
            rows_done = self._rows_done[plan_number]
            rows_arrived = int(plan.batches.rows.searchsorted(source_rows[-1], "right"))
            stop = _start_of_unit(plan, rows_arrived, unit.batches)
            # A unit is made in parts if that has already begun, or if it is incomplete and can wait no longer.
            is_made_in_parts = stop < rows_done or (is_memory_full and stop == rows_done)
            if len(self.plans) == 1 and is_made_in_parts:
                stop = _start_of_unit(plan, rows_arrived, unit.grain) if unit.grain else rows_arrived
            store_positions = source_rows.searchsorted(plan.batches.rows[rows_done:rows_arrived])
            yield from cut_blocks(plan, range(rows_done, stop), unit, store, store_positions, self._budget)
            is_needed_later[store_positions[stop - rows_done :]] = True
            self._rows_done[plan_number] = stop
        if is_needed_later.any():
            arrays = text.cast_to_views(store.take(np.flatnonzero(is_needed_later)), are_views)
            waiting.append(EncodedRows(source_rows[is_needed_later], arrays))


def _held_bytes(piece: EncodedRows) -> int:
    return piece.size + ROW_OVERHEAD * len(piece.rows)


def _start_of_unit(plan: Plan, row: int, batches_each: int) -> int:
    """Return the first row of the unit of so many batches that holds this row of a plan."""
    return int(plan.batches.bounds[plan.edge_before(row, batches_each)])


class _PlanSequence:
    """An epoch's plans laid end to end, so that each of their rows has one position in the output."""

    def __init__(self, plans: Sequence[Plan], unit: Unit, first_position: int = 0) -> None:
        self._plans = plans
        self._unit = unit
        self._starts = list(accumulate((len(plan.batches.rows) for plan in plans), initial=first_position))
        self.positions = range(first_position, self._starts[-1])

    def part(self, positions: range) -> Self:
        """Return the sequence of just these positions, which must hold whole units."""
        plans = [plan.around(rows, self._unit.batches) for plan, rows in self._plans_at(positions)]
        return type(self)(plans, self._unit, positions.start)

    def stop_between_units(self, start: int, furthest: int) -> int:
        """Return the last boundary between units up to `furthest`, or the next one if none is after `start`."""
        before, after = self._boundaries_around(furthest, self._unit.batches)
        return before if before > start else after

    def choose_stop(self, start: int, furthest: int) -> int:
        """Return where a window should end: between units if that fits, and else wherever a unit may be cut."""
        between_units = self.stop_between_units(start, furthest)
        if between_units <= furthest or not self._unit.grain:
            return min(between_units, furthest)
        before, after = self._boundaries_around(furthest, self._unit.grain)
        return before if before > start else after

    def largest(self, batches_each: int, spilled: SpilledSpan) -> int:
        """Estimate the bytes of the largest group of so many batches. Groups smaller than a frame count as 0."""
        mean_row_bytes = spilled.size // len(spilled.positions)
        frame_count = spilled.frame_count
        largest = 0
        for plan, start in zip(self._plans, self._starts, strict=False):
            if batches_each and plan.pieces(batches_each) <= frame_count:
                bounds = start + plan.batches.bounds[plan.edges(batches_each)]
                by_frames = int(np.diff(spilled.bytes_before(bounds)).max())
                by_rows = mean_row_bytes * int(np.diff(bounds).max())
                largest = max(largest, by_frames, by_rows)
        return largest

    def cut_blocks(self, budget: Budget, positions: range, store: MemoryStore, places: Ints) -> list[Block]:
        """Return the blocks at these positions. `places` says where the store has each position's row."""
        blocks: list[Block] = []
        for plan, rows in self._plans_at(positions):
            blocks += cut_blocks(plan, rows, self._unit, store, places[: len(rows)], budget)
            places = places[len(rows) :]
        return blocks

    def _plans_at(self, positions: range) -> Iterator[tuple[Plan, range]]:
        """Yield each plan that has some of these positions, with the range of its own rows that they are."""
        first = bisect_right(self._starts, positions.start) - 1
        for number in range(first, bisect_left(self._starts, positions.stop)):
            start, stop = self._starts[number : number + 2]
            yield (
                self._plans[number],
                range(max(positions.start - start, 0), min(positions.stop, stop) - start),
            )

    def _boundaries_around(self, position: int, batches_each: int) -> tuple[int, int]:
        """Return where the group of so many batches that holds this position starts and ends."""
        number = bisect_right(self._starts, position) - 1
        plan = self._plans[number]
        start = self._starts[number]
        batches = plan.edges_around(range(position - start, position - start + 1), batches_each)
        return start + int(plan.batches.bounds[batches.start]), start + int(plan.batches.bounds[batches.stop])
