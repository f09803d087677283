"""Gathers rows that fit in memory."""

from collections.abc import Iterator
from contextlib import closing
from typing import Self

import numpy as np

from batchcli.core.arrays import Ints, Mask
from batchcli.core.budget import Budget
from batchcli.core.encoded import Block, EncodedRows, Unit
from batchcli.core.notes import Changes
from batchcli.core.passes import source_bytes
from batchcli.core.plan import Plan
from batchcli.core.record import record
from batchcli.gather.blocks import beyond_work, cut_blocks
from batchcli.gather.passes import Passes, by_mask
from batchcli.spill.store import MemoryStore

# What a row takes besides its bytes: its view and its position.
ROW_OVERHEAD = 24
# Encoded rows are seldom less than half their stored size.
_MOST_SHRINKING = 2
# One piece is a poor sample, so it must be far off to count.
_SURELY_TOO_LARGE = 16
# Once this share of the room is taken, the mean tells whether the rest will fit, within the margin.
_FAIR_SAMPLE, _MARGIN = 1 / 8, 1.5


class _TooLarge(Exception):
    """The encoded rows don't all fit."""


@record
class InMemory:
    store: MemoryStore
    places: Ints | None  # of each row of the table in the store, unless that has them all

    @classmethod
    def of(cls, passes: Passes, wanted: Mask | None) -> Self | None:
        """None if they don't fit."""
        table, context = passes.table, passes.context
        count = table.source.rows if wanted is None else int(wanted.sum())
        room, size, done, changes = context.budget.kept_room, 0, 0, Changes()
        if context.cluster or source_bytes(table.source) * count > _MOST_SHRINKING * room * table.source.rows:
            return None
        store, places = MemoryStore(count), None if wanted is None else np.cumsum(wanted) - 1

        def keep(piece: EncodedRows) -> None:
            if piece.size * count > _SURELY_TOO_LARGE * room * len(piece.rows):
                # Before a store of fixed-size rows asks the system for all their room.
                raise _TooLarge
            store.put(int(piece.rows[0] if places is None else places[piece.rows[0]]), piece.arrays)

        context.begin("encoding", table.source.rows, "rows")
        context.budget.begin_last_pass()
        try:
            with closing(
                table.rows(range(table.source.rows), by_mask(wanted), changes, context, keep)
            ) as pieces:
                for piece in pieces:
                    size, done = size + piece.size + ROW_OVERHEAD * len(piece.rows), done + len(piece.rows)
                    if size > room or (size > _FAIR_SAMPLE * room and size * count > _MARGIN * room * done):
                        return None
        except _TooLarge:
            return None
        passes.end(changes)
        context.budget.forget()
        store.seal()
        return cls(store, places)

    def crowds_out(self, unit: Unit, budget: Budget, plans: list[Plan]) -> bool:
        """Whether the largest file has room to be written only if the table's rows wait elsewhere."""
        if unit.grain or not unit.segment_bytes or not self.store.size:
            return False
        sizes = (np.diff(it.batches.bounds[it.edges(unit.batches)]).max(initial=0) for it in plans)
        extra = beyond_work(unit, self.store.size * int(max(sizes, default=0)) // self.store.rows, 0, budget)
        return extra > 0 and budget.fits(extra) and not budget.fits(self.store.size + extra)

    def blocks(self, unit: Unit, budget: Budget, plan: Plan) -> Iterator[Block]:
        rows = plan.batches.rows
        places = rows if self.places is None else self.places[rows]
        return cut_blocks(plan, range(len(rows)), unit, self.store, places, budget)
