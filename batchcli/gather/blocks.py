"""Cuts a plan into blocks: one task's share of gathering and assembling."""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise

import numpy as np

from batchcli.core.arrays import Ints, bounds_of, cuts_by
from batchcli.core.budget import SHARD_COPIES, Budget
from batchcli.core.encoded import Block, Unit
from batchcli.core.messages import flag, in_bytes
from batchcli.core.plan import Plan
from batchcli.gather.store import MemoryStore

# A block pays a fixed cost for each buffer of the store, so it grows with that.
_MOST_BLOCKS = 1000
# Shards count as finished a block at a time, and Ctrl-C waits for the blocks at work.
_MOST_SHARDS = 32


def cut_blocks(plan: Plan, unit: Unit, store: MemoryStore, places: Ints, budget: Budget) -> Iterator[Block]:
    """`places` says where the store has each of the plan's rows."""
    if not len(plan.batches):
        return
    edges, tuning = plan.edges(unit.batches), budget.tuning
    bounds = plan.batches.bounds[edges]
    if unit.is_padded and not isinstance(store.row_bytes, int):
        running = bounds_of(np.maximum.reduceat(store.row_bytes[places], bounds[:-1]) * np.diff(bounds))
    else:
        running = store.running_bytes(places, bounds)
    running += edges * unit.batch_bytes
    check_unit(unit, int(np.diff(running).max()), store.size, budget)
    wanted = max(tuning.block_bytes, tuning.block_bytes_per_column * store.width, store.size // _MOST_BLOCKS)
    cuts = cuts_by(running, min(wanted, 2 * budget.chunk_bytes), _MOST_SHARDS if unit.is_file else None)
    for start, stop in pairwise(cuts):
        take = partial(store.take, places[bounds[start] : bounds[stop]])
        yield Block(
            plan.between(int(edges[start]), int(edges[stop])), int(running[stop] - running[start]), take
        )


def check_unit(unit: Unit, size: int, beside: int, budget: Budget) -> None:
    if SHARD_COPIES * size > budget.work and not budget.fits(beside + SHARD_COPIES * size - budget.work):
        # Enough for it to pass through spill files too.
        budget.require(
            max(beside, 3 * size) + SHARD_COPIES * size,
            f"a {'shard' if unit.is_file else 'batch'} of {in_bytes(size)}, which is assembled whole,",
            f"lower {flag('-b')} or {flag('--batches-per-shard')}" if unit.is_file else f"lower {flag('-b')}",
        )
