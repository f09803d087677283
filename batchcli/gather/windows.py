"""Reads spilled rows back, a window at a time: a stretch of the output that fits in memory."""

from collections.abc import Iterator, Sequence

import numpy as np

from batchcli.core.arrays import bounds_of
from batchcli.core.budget import Budget
from batchcli.core.encoded import Block, Unit
from batchcli.core.plan import Plan
from batchcli.core.record import record
from batchcli.gather.blocks import cut_blocks
from batchcli.gather.spill_files import SpillFile
from batchcli.gather.store import MemoryStore

# In memory, a row also has its views, its place and its size.
_ROW_BYTES = 48


@record
class Window:
    plans: Sequence[Plan]
    positions: range
    spills: Sequence[SpillFile]

    def blocks(self, unit: Unit, budget: Budget) -> list[Block]:
        store, places, filled = MemoryStore(len(self.positions)), np.full(len(self.positions), -1), 0
        for spill in self.spills:
            positions, encoded = spill.read(self.positions)
            if len(positions):
                store.put(filled, encoded)
                places[positions - self.positions.start] = np.arange(
                    filled, filled := filled + len(positions)
                )
        if filled != store.rows or places.min() < 0:
            raise AssertionError(f"{filled} spilled rows were read back for {store.rows} positions")
        store.seal()
        blocks: list[Block] = []
        for plan in self.plans:
            blocks += cut_blocks(plan, unit, store, places[: len(plan.batches.rows)], budget)
            places = places[len(plan.batches.rows) :]
        return blocks


class Windows:
    """Cuts by the frames' sizes, so that long rows make short windows wherever they gather."""

    def __init__(self, plans: Sequence[Plan], spills: Sequence[SpillFile], batches_per_unit: int) -> None:
        self._plans, self._spills, self._batches_per_unit = plans, spills, batches_per_unit
        middles = np.concatenate([(it.frames["first"] + it.frames["last"]) // 2 for it in spills])
        order = np.argsort(middles)
        self._positions = np.append(0, middles[order] + 1)
        self._running = bounds_of(np.concatenate([it.frames["size"] for it in spills])[order])
        self._running += _ROW_BYTES * self._positions

    def _bytes_before(self, position: int) -> int:
        return int(self._running[self._positions.searchsorted(position, "right") - 1])

    def largest_unit(self) -> int:
        """As far as frames can tell. Small units are not worth telling apart."""
        largest, start, mean = 0, 0, int(self._running[-1] // self._positions[-1])
        for plan in self._plans:
            if plan.pieces(self._batches_per_unit) < len(self._positions):
                bounds = start + plan.batches.bounds[plan.edges(self._batches_per_unit)]
                running = self._running[self._positions.searchsorted(bounds, "right") - 1]
                largest = max(largest, int(np.diff(running).max()), mean * int(np.diff(bounds).max()))
            start += len(plan.batches.rows)
        return largest

    def of_size(self, size: int) -> Iterator[Window]:
        pieces, first, offset = list[Plan](), 0, 0
        for plan in self._plans:
            done = 0
            while done < len(plan.batches):
                beyond = self._running.searchsorted(self._bytes_before(first) + size, "right")
                reach = self._positions[beyond] - 1 if beyond < len(self._running) else 2**62
                stop = plan.edge_before(max(int(reach) - offset, 0), self._batches_per_unit)
                if stop <= done and not pieces:
                    unit = self._batches_per_unit
                    stop = min(done + unit - (plan.first + done) % unit, len(plan.batches))
                if stop > done:
                    pieces.append(plan.between(done, stop))
                    done = stop
                if done < len(plan.batches):
                    yield self._window(pieces, first)
                    pieces, first = [], offset + int(plan.batches.bounds[done])
            offset += len(plan.batches.rows)
        if pieces:
            yield self._window(pieces, first)

    def _window(self, plans: list[Plan], first: int) -> Window:
        positions = range(first, first + sum(len(it.batches.rows) for it in plans))
        spills = (it.overlapping(positions) for it in self._spills)
        return Window(plans, positions, [it for it in spills if len(it.frames)])
