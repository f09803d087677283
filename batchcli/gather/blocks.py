"""Cuts a plan into blocks: one task's share of gathering and assembling."""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise

import numpy as np

from batchcli.core.arrays import Ints, bounds_of, cut_by_size
from batchcli.core.budget import SHARD_COPIES, Budget
from batchcli.core.encoded import Block, Unit
from batchcli.core.messages import flag, format_bytes
from batchcli.core.plan import Plan
from batchcli.spill.store import MemoryStore

# A block pays a fixed cost for each buffer of the store, so it grows with that.
_MOST_BLOCKS = 1000
# Shards count as finished a block at a time, and Ctrl-C waits for the blocks at work.
_MOST_SHARDS = 32


def cut_blocks(
    plan: Plan, rows: range, unit: Unit, store: MemoryStore, places: Ints, budget: Budget
) -> Iterator[Block]:
    """For these rows of the plan. `places` says where the store has each."""
    if not rows:
        return
    tuning = budget.tuning
    wanted = max(tuning.block_bytes, tuning.block_bytes_per_column * store.width, store.size // _MOST_BLOCKS)
    wanted = min(wanted, 2 * budget.chunk_bytes)

    def own(span: range) -> Ints:
        return places[span.start - rows.start : span.stop - rows.start]

    def sizes_between(bounds: Ints) -> Ints:
        taken, bounds = own(range(bounds[0], bounds[-1])), bounds - bounds[0]
        if unit.is_padded and not isinstance(store.row_bytes, int):
            sizes: Ints = np.maximum.reduceat(store.row_bytes[taken], bounds[:-1]) * np.diff(bounds)
            return sizes
        return np.diff(store.running_bytes(taken, bounds))

    def in_parts(span: range, size: int) -> Iterator[Block]:
        if unit.grain:
            bounds = plan.bounds_within(span, unit.grain)
        else:
            step = max(1, wanted // int(np.max(store.row_bytes)))
            bounds = np.append(np.arange(span.start, span.stop, step), span.stop)
        running = bounds_of(sizes_between(bounds))
        check_unit(unit, size, int(np.diff(running).max()), store.size, budget)
        for start, stop in pairwise(cut_by_size(running, wanted)):
            part = range(bounds[start], bounds[stop])
            yield Block(plan, part, int(running[stop] - running[start]), partial(store.take, own(part)))

    bounds = plan.bounds_within(rows, unit.batches)
    sizes = sizes_between(bounds) + unit.batches * unit.batch_bytes
    is_parted = sizes > budget.largest_whole if unit.grain < unit.batches else np.zeros(len(sizes), np.bool_)
    edges = plan.edges_around(rows, unit.batches)
    is_parted[0] |= plan.batches.bounds[edges.start] < rows.start
    is_parted[-1] |= plan.batches.bounds[edges.stop] > rows.stop
    largest = int(sizes[~is_parted].max(initial=0))
    check_unit(unit, largest, largest, store.size, budget)
    # A unit that comes in parts shares no block with another.
    running = bounds_of(sizes + is_parted * (wanted + 1))
    for start, stop in pairwise(cut_by_size(running, wanted, _MOST_SHARDS if unit.is_file else None)):
        span, size = range(bounds[start], bounds[stop]), int(sizes[start:stop].sum())
        if is_parted[start]:
            yield from in_parts(span, size)
        else:
            yield Block(plan, span, size, partial(store.take, own(span)))


def _assembly_bytes(unit: Unit, size: int, grain_size: int) -> int:
    """How much of a unit of this size is held at once, where its largest grain has `grain_size`."""
    return max(grain_size, min(size, unit.segment_bytes))


def beyond_work(unit: Unit, size: int, grain_size: int, budget: Budget) -> int:
    """What assembling such a unit takes of the budget's room."""
    held = _assembly_bytes(unit, size, grain_size)
    if size > unit.segment_bytes > grain_size:
        # While one segment is written, the workers are making the parts of the next, which may be few.
        footer = size // unit.segment_bytes * unit.bytes_per_segment
        return footer + min((SHARD_COPIES + 1) * held, max(SHARD_COPIES * size - budget.work, 0))
    return max(SHARD_COPIES * held - budget.work, 0)


def check_unit(unit: Unit, size: int, grain_size: int, beside: int, budget: Budget) -> None:
    if not (extra := beyond_work(unit, size, grain_size, budget)) or budget.fits(beside + extra):
        return
    held = _assembly_bytes(unit, size, grain_size)
    if held > grain_size:
        what, lower = f"a file that is written {format_bytes(held)} at a time", "write smaller files"
        # A refusal may come before all of it has been seen.
        held = unit.segment_bytes
    else:
        what = (
            f"a {'shard' if unit.grain > 1 else 'batch'} of {format_bytes(held)}, which is assembled whole,"
        )
        lower = f"lower {flag('-b')}" + (f" or {flag('--batches-per-shard')}" if unit.is_file else "")
    # Enough for it to pass through spill files too.
    budget.require(max(beside, 3 * held) + max(extra, SHARD_COPIES * held), what, lower)
