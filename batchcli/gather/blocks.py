"""Cuts a plan into blocks: one task's share of gathering and packing."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import pyarrow as pa

from batchcli.core.arrays import Ints, bounds_of, cuts_by
from batchcli.core.budget import SHARD_COPIES, Budget
from batchcli.core.messages import in_bytes
from batchcli.core.plan import Plan
from batchcli.core.record import record
from batchcli.gather.store import MemoryStore

# Small enough to stay in the processor's cache while it is packed.
BLOCK_BYTES = 2 << 20
# A block pays a fixed cost for each column and each buffer, so it grows with both.
_BLOCK_BYTES_PER_COLUMN = 16 << 10
_MOST_BLOCKS = 1000
# Shards count as finished a block at a time, and Ctrl-C waits for the blocks at work.
_MOST_SHARDS = 32


@record
class Block:
    plan: Plan
    size: int
    store: MemoryStore
    places: Ints

    def fetch(self) -> list[pa.Array]:
        """Its rows, in plan order."""
        return self.store.take(self.places)


@record
class Cutting:
    """A unit is what must be packed in one piece: a shard, or the line of one batch."""

    batches_per_unit: int
    to_shards: bool
    batch_bytes: int = 0  # what a batch takes besides its rows
    is_padded: bool = False

    def blocks(self, plan: Plan, store: MemoryStore, places: Ints, budget: Budget) -> Iterator[Block]:
        """`places` says where the store has each of the plan's rows."""
        if not len(plan.batches):
            return
        edges = plan.edges(self.batches_per_unit)
        bounds = plan.batches.bounds[edges]
        if self.is_padded and not isinstance(store.row_bytes, int):
            running = bounds_of(np.maximum.reduceat(store.row_bytes[places], bounds[:-1]) * np.diff(bounds))
        else:
            running = store.running_bytes(places, bounds)
        running += edges * self.batch_bytes
        self.check_unit(int(np.diff(running).max()), store.size, budget)
        wanted = max(BLOCK_BYTES, _BLOCK_BYTES_PER_COLUMN * store.width, store.size // _MOST_BLOCKS)
        cuts = cuts_by(running, min(wanted, 2 * budget.chunk_bytes), _MOST_SHARDS if self.to_shards else None)
        for start, stop in pairwise(cuts):
            piece = plan.between(int(edges[start]), int(edges[stop]))
            yield Block(
                piece, int(running[stop] - running[start]), store, places[bounds[start] : bounds[stop]]
            )

    def check_unit(self, size: int, beside: int, budget: Budget) -> None:
        if SHARD_COPIES * size > budget.work and not budget.fits(beside + SHARD_COPIES * size - budget.work):
            # Enough for it to pass through spill files too.
            budget.require(
                max(beside, 3 * size) + SHARD_COPIES * size,
                f"a {'shard' if self.to_shards else 'batch'} of {in_bytes(size)}, which is packed whole,",
                "lower -b" + " or --batches-per-shard" * self.to_shards,
            )
