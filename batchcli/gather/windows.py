"""An epoch's plans laid end to end, so that a window of spilled rows can be cut into their blocks."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Self

import numpy as np

from batchcli.core.arrays import Ints
from batchcli.core.budget import Budget
from batchcli.core.encoded import Block, Unit
from batchcli.core.plan import Plan
from batchcli.gather.blocks import cut_blocks
from batchcli.spill.store import MemoryStore
from batchcli.spill.window import Window


class LaidOut:
    def __init__(self, plans: Sequence[Plan], unit: Unit, first_position: int = 0) -> None:
        self._plans, self._unit = plans, unit
        self._starts = list(accumulate((len(it.batches.rows) for it in plans), initial=first_position))
        self.positions = range(first_position, self._starts[-1])

    def _spans(self, positions: range) -> Iterator[tuple[Plan, range]]:
        """The plans at these positions, each with those of its rows."""
        for nth in range(
            bisect_right(self._starts, positions.start) - 1, bisect_left(self._starts, positions.stop)
        ):
            start, stop = self._starts[nth : nth + 2]
            yield self._plans[nth], range(max(positions.start - start, 0), min(positions.stop, stop) - start)

    def part(self, positions: range) -> Self:
        """For positions that hold whole units."""
        plans = [plan.around(rows, self._unit.batches) for plan, rows in self._spans(positions)]
        return type(self)(plans, self._unit, positions.start)

    def _edges_around(self, position: int, batches: int) -> tuple[int, int]:
        nth = bisect_right(self._starts, position) - 1
        plan, start = self._plans[nth], self._starts[nth]
        edges = plan.edges_around(range(position - start, position - start + 1), batches)
        return start + int(plan.batches.bounds[edges.start]), start + int(plan.batches.bounds[edges.stop])

    def stop_between_units(self, start: int, reach: int) -> int:
        before, after = self._edges_around(reach, self._unit.batches)
        return before if before > start else after

    def stop(self, start: int, reach: int) -> int:
        """Between units if it can, and else wherever one may be cut."""
        if (between := self.stop_between_units(start, reach)) <= reach or not self._unit.grain:
            return min(between, reach)
        before, after = self._edges_around(reach, self._unit.grain)
        return before if before > start else after

    def largest(self, batches: int, window: Window) -> int:
        """The most bytes in so many batches, as far as frames can tell. Small ones are not worth telling apart."""
        largest, mean, frames = 0, window.size // len(window.positions), window.frame_count
        for plan, start in zip(self._plans, self._starts, strict=False):
            if batches and plan.pieces(batches) <= frames:
                bounds = start + plan.batches.bounds[plan.edges(batches)]
                sizes = np.diff(window.bytes_before(bounds))
                largest = max(largest, int(sizes.max()), mean * int(np.diff(bounds).max()))
        return largest

    def blocks(self, budget: Budget, positions: range, store: MemoryStore, places: Ints) -> list[Block]:
        blocks: list[Block] = []
        for plan, rows in self._spans(positions):
            blocks += cut_blocks(plan, rows, self._unit, store, places[: len(rows)], budget)
            places = places[len(rows) :]
        return blocks
