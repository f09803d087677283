"""Gathers without spilling, for plans that take rows in the order of the source."""

from collections.abc import Iterable, Iterator, Sequence
from functools import reduce

import numpy as np

from batchcli.core import text
from batchcli.core.arrays import Mask, mask_of
from batchcli.core.budget import Budget
from batchcli.core.encoded import Block, EncodedRows, Unit
from batchcli.core.plan import Plan
from batchcli.gather.blocks import check_unit, cut_blocks
from batchcli.gather.in_memory import ROW_OVERHEAD
from batchcli.gather.store import MemoryStore

_STEP_ROWS = 1 << 20


def is_in_order(plan: Plan) -> bool:
    rows = plan.batches.rows
    steps = (rows[at : at + _STEP_ROWS + 1] for at in range(0, len(rows), _STEP_ROWS))
    return all((it[:-1] <= it[1:]).all() for it in steps)


class InOrder:
    """One pass over the source, for several plans at once. Each has rows."""

    def __init__(self, plans: Sequence[Plan], unit: Unit, budget: Budget) -> None:
        self._plans, self._unit, self._budget = plans, unit, budget
        self._done = [0] * len(plans)  # batches
        self.span = range(
            min(it.batches.rows[0] for it in plans), max(it.batches.rows[-1] for it in plans) + 1
        )

    def wanted(self, start: int, stop: int) -> Mask:
        return reduce(np.logical_or, (mask_of(it.batches.rows, start, stop) for it in self._plans))

    def blocks(self, encoded: Iterable[EncodedRows]) -> Iterator[Block]:
        step, pieces, size, carried_over = (
            min(self._budget.tuning.in_order_bytes, self._budget.room // 8),
            list[EncodedRows](),
            0,
            0,
        )
        for piece in encoded:
            pieces.append(piece)
            # Doubling keeps the copying linear while a large shard fills.
            if (size := size + piece.size + ROW_OVERHEAD * len(piece.rows)) >= max(step, 2 * carried_over):
                self._check_room(size, int(piece.rows[-1]))
                yield from self._complete_units(pieces)
                size = carried_over = sum(it.size + ROW_OVERHEAD * len(it.rows) for it in pieces)
        if pieces:
            yield from self._complete_units(pieces)

    def _check_room(self, size: int, last_row: int) -> None:
        """Units that are still filling must not outgrow the limit unnoticed."""
        if 6 * size <= self._budget.room:
            return
        held = wanted = 0
        for plan, done in zip(self._plans, self._done, strict=True):
            filling = plan.between(done, done + self._unit.batches).batches.rows
            held += int(plan.batches.rows.searchsorted(last_row, "right") - plan.batches.bounds[done])
            wanted += len(filling)
        check_unit(self._unit, size * wanted // held, 3 * size * wanted // held, self._budget)

    def _complete_units(self, pieces: list[EncodedRows]) -> Iterator[Block]:
        """Leaves in `pieces` the rows that later units need."""
        are_views = [it.type == text.VIEW for it in pieces[0].arrays]
        store, rows = MemoryStore.of(pieces)
        later = np.zeros(len(rows), np.bool_)
        for nth, plan in enumerate(self._plans):
            arrived = int(plan.batches.rows.searchsorted(rows[-1], "right"))
            stop = plan.edge_before(arrived, self._unit.batches)
            if stop > self._done[nth]:
                whole, self._done[nth] = plan.between(self._done[nth], stop), stop
                yield from cut_blocks(
                    whole, self._unit, store, rows.searchsorted(whole.batches.rows), self._budget
                )
            later[rows.searchsorted(plan.batches.rows[plan.batches.bounds[self._done[nth]] : arrived])] = True
        if later.any():
            pieces.append(EncodedRows(rows[later], text.viewed(store.take(np.flatnonzero(later)), are_views)))
