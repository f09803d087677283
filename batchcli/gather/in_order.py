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
from batchcli.spill.store import MemoryStore

_STEP_ROWS = 1 << 20


def is_in_order(plan: Plan) -> bool:
    rows = plan.batches.rows
    steps = (rows[at : at + _STEP_ROWS + 1] for at in range(0, len(rows), _STEP_ROWS))
    return all((it[:-1] <= it[1:]).all() for it in steps)


class InOrder:
    """One pass over the source, for as many plans as have room for the units that are filling. Each has rows."""

    def __init__(self, plans: Sequence[Plan], unit: Unit, budget: Budget) -> None:
        self.plans, self._unit, self._budget = plans, unit, budget
        self.postponed: list[Plan] = []  # what is left of those that had no room
        self._done = [0] * len(plans)  # rows
        self.span = range(
            min(it.batches.rows[0] for it in plans), max(it.batches.rows[-1] for it in plans) + 1
        )

    def wanted(self, start: int, stop: int) -> Mask:
        return reduce(np.logical_or, (mask_of(it.batches.rows, start, stop) for it in self.plans))

    def blocks(self, encoded: Iterable[EncodedRows]) -> Iterator[Block]:
        step = min(self._budget.tuning.in_order_bytes, self._budget.room // 8)
        # Units that are still filling may take so much. Beyond it, they come in parts, of one plan at a time.
        most = min(max(step, self._budget.largest_whole), self._budget.room // 12)
        pieces, size, carried_over = list[EncodedRows](), 0, 0
        for piece in encoded:
            pieces.append(piece)
            # Doubling keeps the copying linear while a large shard fills.
            if (size := size + _held(piece)) >= max(step, 2 * carried_over):
                is_full = carried_over > most // 2
                if is_full and len(self.plans) > 1:
                    self._postpone_half()
                elif len(self.plans) == 1 and 6 * size > self._budget.room:
                    self._check_room(size, int(piece.rows[-1]))
                yield from self._arrived(pieces, is_full)
                size = carried_over = sum(map(_held, pieces))
        if pieces:
            yield from self._arrived(pieces, False)

    def _postpone_half(self) -> None:
        half = len(self.plans) // 2
        self.postponed[:0] = (
            plan.around(range(done, len(plan.batches.rows)), self._unit.batches)
            for plan, done in zip(self.plans[half:], self._done[half:], strict=True)
            if done < len(plan.batches.rows)
        )
        self.plans, self._done = self.plans[:half], self._done[:half]

    def _check_room(self, size: int, last_row: int) -> None:
        """What can't be cut must not outgrow the limit unnoticed while it fills."""
        (plan,), (done,) = self.plans, self._done
        held = int(plan.batches.rows.searchsorted(last_row, "right")) - done
        if self._unit.grain and held:
            whole = size * len(plan.around(range(done, done + 1), self._unit.grain).batches.rows) // held
            check_unit(self._unit, whole, whole, 3 * whole, self._budget)

    def _arrived(self, pieces: list[EncodedRows], is_full: bool) -> Iterator[Block]:
        """Leaves in `pieces` the rows that later blocks need."""
        are_views, unit = [it.type == text.VIEW for it in pieces[0].arrays], self._unit
        store, rows = MemoryStore.of(pieces)
        later = np.zeros(len(rows), np.bool_)
        for nth, plan in enumerate(self.plans):
            own, done = plan.batches.rows, self._done[nth]
            arrived = int(own.searchsorted(rows[-1], "right"))
            stop = _edge_before(plan, arrived, unit.batches)
            if len(self.plans) == 1 and (stop < done or (is_full and stop == done)):
                stop = _edge_before(plan, arrived, unit.grain) if unit.grain else arrived
            places = rows.searchsorted(own[done:arrived])
            yield from cut_blocks(plan, range(done, stop), unit, store, places, self._budget)
            later[places[stop - done :]], self._done[nth] = True, stop
        if later.any():
            pieces.append(
                EncodedRows(rows[later], text.cast_to_views(store.take(np.flatnonzero(later)), are_views))
            )


def _held(piece: EncodedRows) -> int:
    return piece.size + ROW_OVERHEAD * len(piece.rows)


def _edge_before(plan: Plan, row: int, batches: int) -> int:
    return int(plan.batches.bounds[plan.edge_before(row, batches)])
