"""Cuts a plan into blocks, each one task's share of the work, and has the workers gather and assemble them."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, pairwise
from typing import Any, Generic, TypeVar

import numpy as np

from batchcli.core import prices
from batchcli.core.arrays import Ints, Mask, bounds_of, cut_by_size
from batchcli.core.budget import Budget
from batchcli.core.context import Context
from batchcli.core.encoded import Assembler, Block, PartAssembler, Rows, Unit
from batchcli.core.messages import flag, format_bytes
from batchcli.core.notes import Changes
from batchcli.core.passes import row_ids_at
from batchcli.core.plan import Plan
from batchcli.core.prices import SHARD_COPIES
from batchcli.core.record import record
from batchcli.spill.store import MemoryStore

# A block pays a fixed cost for each buffer of the store, so it grows with that.
_MOST_BLOCKS = 1000
# Shards count as finished a block at a time, and Ctrl-C waits for the blocks at work.
_MOST_SHARDS = 32
# However small a carried file is, the objects that describe it take this much while it is written.
_LEAST_FILE_BYTES = 2 << 10


def cut_blocks(
    plan: Plan, rows: range, unit: Unit, store: MemoryStore, places: Ints, budget: Budget
) -> Iterator[Block]:
    """Yield the blocks for these rows of a plan. `places` says where the store has each of them."""
    if rows:
        yield from _BlockCutter(plan, rows, unit, store, places, budget).cut()


@record
class _BlockCutter:
    """Groups small units into one block, and cuts a unit that is too large into several."""

    plan: Plan
    rows: range
    unit: Unit
    store: MemoryStore
    places: Ints
    budget: Budget

    def cut(self) -> Iterator[Block]:
        """Yield blocks of whole units, each of about the block size.

        A unit that is too large comes in several blocks.
        """
        unit = self.unit
        bounds = self.plan.bounds_within(self.rows, unit.batches)
        sizes = self._sizes_between(bounds) + unit.batches * unit.batch_bytes
        is_in_parts = self._find_units_in_parts(sizes)
        largest_whole = int(sizes[~is_in_parts].max(initial=0))
        require_room_for_unit(unit, largest_whole, largest_whole, self.store.size, self.budget)
        # A unit that comes in parts is made to look too large to share a block with another.
        block_bytes = self._block_bytes()
        running_total = bounds_of(sizes + is_in_parts * (block_bytes + 1))
        for start, stop in pairwise(
            cut_by_size(running_total, block_bytes, _MOST_SHARDS if unit.is_file else None)
        ):
            span = range(bounds[start], bounds[stop])
            size = int(sizes[start:stop].sum())
            if is_in_parts[start]:
                yield from self._cut_unit(span, size)
            else:
                yield self._block(span, size)

    def _block_bytes(self) -> int:
        """Return the size that a block should have."""
        tuning = self.budget.tuning
        for_width = tuning.block_bytes_per_column * self.store.width
        return min(
            max(tuning.block_bytes, for_width, self.store.size // _MOST_BLOCKS), 2 * self.budget.chunk_bytes
        )

    def _find_units_in_parts(self, sizes: Ints) -> Mask:
        """Return which units must be made in parts: the large ones, and those that reach beyond the rows at hand."""
        can_be_cut = self.unit.grain < self.unit.batches
        is_in_parts = (sizes > self.budget.largest_whole) & can_be_cut
        batches = self.plan.edges_around(self.rows, self.unit.batches)
        is_in_parts[0] |= self.plan.batches.bounds[batches.start] < self.rows.start
        is_in_parts[-1] |= self.plan.batches.bounds[batches.stop] > self.rows.stop
        return is_in_parts

    def _cut_unit(self, span: range, size: int) -> Iterator[Block]:
        """Yield the rows in `span`, which belong to one large unit and take `size` bytes, as several blocks."""
        block_bytes = self._block_bytes()
        if self.unit.grain:
            bounds = self.plan.bounds_within(span, self.unit.grain)
        else:
            is_light = self.unit.file_bytes is None
            step = max(1, block_bytes // int(np.max(self.store.row_bytes))) if is_light else 1
            bounds = np.append(np.arange(span.start, span.stop, step), span.stop)
        sizes = self._sizes_between(bounds)
        # The store may hold only a few of the unit's rows, but the writer collects a segment from all of them.
        batches = self.plan.edges_around(span, self.unit.batches)
        unit_rows = int(self.plan.batches.bounds[batches.stop] - self.plan.batches.bounds[batches.start])
        size = size * unit_rows // len(span)
        require_room_for_unit(self.unit, size, int(sizes.max()), self.store.size, self.budget)
        for start, stop in pairwise(cut_by_size(bounds_of(sizes), block_bytes)):
            yield self._block(range(bounds[start], bounds[stop]), int(sizes[start:stop].sum()))

    def _block(self, span: range, size: int) -> Block:
        return Block(self.plan, span, size, partial(self.store.take, self._places_of(span)))

    def _places_of(self, span: range) -> Ints:
        return self.places[span.start - self.rows.start : span.stop - self.rows.start]

    def _sizes_between(self, bounds: Ints) -> Ints:
        """Return the bytes of each group of the plan's rows. Padding makes each row as large as its group's largest."""
        places = self._places_of(range(bounds[0], bounds[-1]))
        rows = self.plan.batches.rows[bounds[0] : bounds[-1]]
        bounds = bounds - bounds[0]
        sizes = self._stored_sizes(places, bounds)
        if self.unit.file_bytes is None:
            return sizes
        held = self.unit.file_bytes[rows].clip(_LEAST_FILE_BYTES, self.unit.most_held)
        with_files: Ints = sizes + np.diff(bounds_of(held)[bounds])
        return with_files

    def _stored_sizes(self, places: Ints, bounds: Ints) -> Ints:
        if self.unit.is_padded and not isinstance(self.store.row_bytes, int):
            sizes: Ints = np.maximum.reduceat(self.store.row_bytes[places], bounds[:-1]) * np.diff(bounds)
            return sizes
        return np.diff(self.store.running_bytes(places, bounds))


def _assembly_bytes(unit: Unit, size: int, grain_size: int) -> int:
    """Return how much of a unit of `size` bytes is held at once.

    Its largest piece that can't be cut has `grain_size`.
    """
    return max(grain_size, min(size, unit.segment_bytes))


def extra_assembly_bytes(unit: Unit, size: int, grain_size: int, budget: Budget) -> int:
    """Return the memory that assembling such a unit needs beyond what the budget sets aside for tasks."""
    held = _assembly_bytes(unit, size, grain_size)
    if size > unit.segment_bytes > grain_size:
        # While one segment is written, the workers are making the parts of the next, which may be few.
        footer = size // unit.segment_bytes * unit.bytes_per_segment
        return footer + min((SHARD_COPIES + 1) * held, max(SHARD_COPIES * size - budget.work, 0))
    return max(SHARD_COPIES * held - budget.work, 0)


def require_room_for_unit(unit: Unit, size: int, grain_size: int, stored_bytes: int, budget: Budget) -> None:
    """Refuse a unit that can't be assembled within the memory limit while `stored_bytes` of rows are held too."""
    extra = extra_assembly_bytes(unit, size, grain_size, budget)
    if not extra or budget.fits(stored_bytes + extra):
        return
    held = _assembly_bytes(unit, size, grain_size)
    if held > grain_size:
        what = "the buffers for writing so large a file"
        way_out = "write smaller files"
        # The refusal may come before all of the file has been seen.
        held = unit.segment_bytes
    else:
        what = (
            f"a {'shard' if unit.grain > 1 else 'batch'} of {format_bytes(held)}, which is assembled whole,"
        )
        way_out = f"lower {flag('-b')}" + (f" or {flag('--batches-per-shard')}" if unit.is_file else "")
    budget.check(prices.whole_unit(what, way_out, held, stored_bytes, extra))


Output = TypeVar("Output")
# Is called with an epoch and an amount of its work, as that is done.
Progress = Callable[[int, int], None]


@record
class Assembled(Generic[Output]):
    """The assembler's output for a block or a unit, and what is still to be reported about it."""

    epoch: int
    work: int  # that has not yet been reported as progress; see `Unit.measure_progress`
    output: Output
    changes: Changes


@record
class Assembly(Generic[Output]):
    """An assembler, with the source's row numbers that it needs."""

    assembler: Assembler[Output]
    row_ids: Ints | None

    def assemble(
        self, blocks: Iterable[Block], context: Context, progress: Progress | None, spare_bytes: int = 0
    ) -> Iterator[Assembled[Output]]:
        """Yield the blocks' output in order. Workers assemble whole units, and this thread joins larger ones.

        `spare_bytes` is memory that the blocks in flight may use besides that for tasks.
        """
        most_bytes = (context.budget.work + max(spare_bytes, 0)) // (SHARD_COPIES + 1)
        results = context.map(self._assemble_block, blocks, lambda block: block.size, most_bytes)
        for result in results:
            if isinstance(result, Assembled):
                yield result
            else:
                yield from self._join_parts(result, results, progress)

    def _assemble_block(self, block: Block) -> "Assembled[Output] | _UnitPart":
        plan = block.plan
        span = block.rows
        changes = Changes()
        rows = Rows(block.take(), row_ids_at(self.row_ids, plan.batches.rows[span.start : span.stop]))
        batches = plan.edges_around(span, self.assembler.unit.batches)
        rows_in_units = plan.batches.bounds[batches.stop] - plan.batches.bounds[batches.start]
        work = self.assembler.unit.measure_progress(plan, span)
        if rows_in_units > len(span):
            assert isinstance(self.assembler, PartAssembler)
            content = self.assembler.part(plan, span, rows, changes)
            return _UnitPart(plan, batches, len(span), work, content, changes)
        output = self.assembler.assemble(plan.between(batches.start, batches.stop), *rows, changes)
        return Assembled(plan.epoch, work, output, changes)

    def _join_parts(
        self, first: "_UnitPart", later: Iterator[object], progress: Progress | None
    ) -> Iterator[Assembled[Output]]:
        """Assemble the unit that starts with `first`, taking just its other parts from `later`."""
        unit = first.plan.between(first.batches.start, first.batches.stop)
        unreported_work = 0
        changes = Changes()

        def take_parts() -> Iterator[Any]:
            nonlocal unreported_work
            rows_left = len(unit.batches.rows)
            for part in chain([first], later):
                assert isinstance(part, _UnitPart)
                changes.add(part.changes)
                if progress:
                    progress(unit.epoch, part.work)
                else:
                    unreported_work += part.work
                yield part.content
                rows_left -= part.rows
                if not rows_left:
                    return

        assert isinstance(self.assembler, PartAssembler)
        for output in self.assembler.assemble_parts(unit, take_parts()):
            yield Assembled(unit.epoch, unreported_work, output, changes)
            unreported_work = 0
            changes = Changes()


@record
class _UnitPart:
    """What a worker has made of some rows of a unit that is too large for one block."""

    plan: Plan
    batches: range  # those of the whole unit
    rows: int
    work: int
    content: Any
    changes: Changes
