"""Takes rows from the source to the packer: through memory, straight, or through spill files.

The three ways differ only in where rows wait. They render and pack alike, so they give the same bytes.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Generic, TypeVar

import numpy as np
import pyarrow as pa

from batchcli.budget import SHARD_COPIES, Budget, release_freed_memory
from batchcli.executors import Workers
from batchcli.gather.blocks import Block, Cutting
from batchcli.gather.in_order import InOrder, is_in_order
from batchcli.gather.memory import MemoryStore, Rendered
from batchcli.gather.places import Places
from batchcli.gather.runs import Run, Scatter
from batchcli.gather.spill import SpillSizes
from batchcli.gather.windows import Window, Windows
from batchcli.plan.plan import Plan
from batchcli.read.passes import section_bytes, sections, size_of
from batchcli.read.table import Table, blaming_changes, numbers_of
from batchcli.rendering import Rendering, Tally, Wanted
from batchcli.report import Reporter
from batchcli.storage import files
from batchcli.storage.scratch import Scratch, spilling
from batchcli.text import Ints, Mask
from batchcli.urls import joined
from batchcli.write.changes import Changes

Result = TypeVar("Result")
Pack = Callable[[Plan, list[pa.Array], Ints, Changes], Result]


@dataclass(frozen=True)
class Packed(Generic[Result]):
    epoch: int
    rows: int
    result: Result
    changes: Changes


@dataclass(frozen=True)
class Packing(Generic[Result]):
    pack: Pack[Result]
    cutting: Cutting
    numbers: Ints | None

    def block(self, block: Block) -> Packed[Result]:
        rows, found = block.plan.batches.rows, Changes()
        return Packed(
            block.plan.epoch,
            len(rows),
            self.pack(block.plan, block.fetch(), numbers_of(self.numbers, rows), found),
            found,
        )

    def window(self, window: Window, workers: Workers) -> list[Packed[Result]]:
        return list(map(self.block, window.blocks(self.cutting, workers.budget)))


class _TooLarge(Exception):
    """The rendered rows don't all fit in memory."""


class Gathering(Generic[Result]):
    def __init__(
        self,
        table: Table,
        rendering: Rendering,
        packing: Packing[Result],
        workers: Workers,
        scratch: Scratch,
        reporter: Reporter,
    ) -> None:
        self._table, self._rendering, self._packing = table, rendering, packing
        self._workers, self._budget, self._scratch, self._reporter = (
            workers,
            workers.budget,
            scratch,
            reporter,
        )
        self._size = size_of(table.source)
        self._reported = Changes()

    def check(self, wanted: Mask | None) -> None:
        """Renders and keeps nothing, which raises and notes what a real run would."""
        self._reporter.begin("encoding", self._table.rows, "rows")
        tally = Tally(self._reporter)
        if self._workers.cluster:
            spans = sections(self._table.source, section_bytes(self._size, self._workers))
            items = ((it, None if wanted is None else wanted[it.start : it.stop]) for it in spans)
            for span, found in zip(
                spans, self._workers.spread(partial(_check, self._rendering), items), strict=True
            ):
                tally.changes.add(found)
                self._reporter.advance(len(span))
        else:
            tally.changes = _check(
                self._rendering, (range(self._table.rows), wanted), self._workers, self._reporter
            )
        self._end_pass(tally)

    def packed(
        self, wanted: Mask | None, epochs: Callable[[], Iterator[list[Plan]]]
    ) -> Iterator[Packed[Result]]:
        """`wanted` are the rows that any epoch needs, where that is known and is not all."""
        with blaming_changes(self._table.origins):
            try:
                store = self._stored(wanted)
            except _TooLarge:
                store = None
            if store:
                yield from self._from_memory(store, wanted, epochs())
                return
            self._budget.forget()
            for plans in epochs():
                if plans := [it for it in plans if len(it.batches)]:
                    passes = self._passes(plans)
                    yield from self._straight(passes) if passes else self._spilled(plans)
                # The next epoch is planned in this one's room.
                del plans

    def _stored(self, wanted: Mask | None) -> MemoryStore:
        count = self._table.rows if wanted is None else int(wanted.sum())
        room, size = self._budget.kept_room, 0
        if self._workers.cluster or self._size * count > 2 * room * self._table.rows:
            raise _TooLarge
        store, tally = MemoryStore(count), Tally(self._reporter)
        places = None if wanted is None else np.cumsum(wanted) - 1

        def keep(piece: Rendered) -> None:
            if piece.size * count > 16 * room * len(piece.rows):
                # Before a store of fixed-size rows asks the system for all their room.
                raise _TooLarge
            store.put(int(piece.rows[0] if places is None else places[piece.rows[0]]), piece.carried)

        self._reporter.begin("encoding", self._table.rows, "rows")
        self._budget.begin_last_pass()
        with closing(
            self._rendering.rows(range(self._table.rows), _by_mask(wanted), self._workers, tally, keep)
        ) as pieces:
            for piece in pieces:
                if (size := size + piece.size + 24 * len(piece.rows)) > room:
                    raise _TooLarge
        self._end_pass(tally)
        self._budget.forget()
        store.seal()
        return store

    def _from_memory(
        self, store: MemoryStore, wanted: Mask | None, epochs: Iterator[list[Plan]]
    ) -> Iterator[Packed[Result]]:
        places = None if wanted is None else np.cumsum(wanted) - 1

        def blocks(plan: Plan) -> Iterator[Block]:
            rows = plan.batches.rows
            return self._packing.cutting.blocks(
                plan, store, rows if places is None else places[rows], self._budget
            )

        return self._pack(
            chain.from_iterable(map(blocks, chain.from_iterable(epochs))), self._budget.room - store.size
        )

    def _pack(self, blocks: Iterable[Block], spare_bytes: int = 0) -> Iterator[Packed[Result]]:
        most = (self._budget.work + max(spare_bytes, 0)) // (SHARD_COPIES + 1)
        return self._workers.map(self._packing.block, blocks, lambda it: it.size, most)

    def _passes(self, plans: list[Plan]) -> list[list[Plan]] | None:
        """The plans to serve in each pass over the source, if they need no spill files."""
        if self._workers.cluster or not all(map(is_in_order, plans)):
            return None
        cutting = self._packing.cutting
        unit_rows = max(cutting.batches_per_unit * len(it.batches.rows) // len(it.batches) for it in plans)
        at_once = (
            self._budget.room // 64 * self._table.rows // max(self._size * unit_rows, 1)
            if cutting.to_shards
            else 1
        )
        return [plans[at : at + max(at_once, 1)] for at in range(0, len(plans), max(at_once, 1))]

    def _straight(self, passes: list[list[Plan]]) -> Iterator[Packed[Result]]:
        tally = Tally()
        for plans in passes:
            way = InOrder(plans, self._packing.cutting, self._budget)
            yield from self._pack(
                way.blocks(self._rendering.rows(way.span, way.wanted, self._workers, tally))
            )
        self._end_pass(tally)

    def _spilled(self, plans: list[Plan]) -> Iterator[Packed[Result]]:
        cluster, cutting, rows = self._workers.cluster, self._packing.cutting, self._table.rows
        budget = Budget(cluster.task_memory) if cluster else self._budget
        sizes = SpillSizes.of(self._size * sum(len(it.batches.rows) for it in plans) // rows, budget)
        folder = self._scratch.new_folder()
        if cluster:
            with spilling(folder):
                files.write_private(joined(folder, "probe"), [b"?"])
            cluster.check_sees({joined(folder, "probe"): 1}, "give --temp-dir a place that they share")
        release_freed_memory()
        runs = self._scattered(sizes.scatter(folder, rows), Places.of(plans, rows))
        release_freed_memory()
        windows = Windows(plans, runs, cutting.batches_per_unit)
        size, ahead = sizes.windows(windows.largest_unit(), cutting, budget)
        if cluster:
            size = min(size, section_bytes(sum(int(it.frames["size"].sum()) for it in runs), self._workers))
            yield from chain.from_iterable(self._workers.spread(self._packing.window, windows.of_size(size)))
        else:
            loaded = self._workers.map(
                lambda it: it.blocks(cutting, budget), windows.of_size(size), ahead=ahead
            )
            yield from self._pack(chain.from_iterable(loaded))
        files.remove_tree(folder)

    def _scattered(self, scatter: Scatter, places: Places) -> list[Run]:
        self._reporter.begin("spilling", self._table.rows, "rows")
        tally, runs = Tally(self._reporter), []
        if self._workers.cluster:
            spans = sections(self._table.source, section_bytes(self._size, self._workers))
            parts = [
                it
                for it in (places.between(span.start, span.stop) for span in spans)
                if it.positions.max() >= 0
            ]
            results = self._workers.spread(partial(_scatter, self._rendering, scatter), parts)
            for part, (own, found) in zip(parts, results, strict=True):
                runs += own
                tally.changes.add(found)
                self._reporter.advance(len(part.span))
        else:
            runs, tally.changes = _scatter(self._rendering, scatter, places, self._workers, self._reporter)
        self._end_pass(tally)
        return runs

    def _end_pass(self, tally: Tally) -> None:
        self._table.check_unchanged()
        tally.changes.report(self._reporter, self._reported)
        self._reported.add(tally.changes)


def _by_mask(wanted: Mask | None, first_row: int = 0) -> Wanted | None:
    return None if wanted is None else lambda start, stop: wanted[start - first_row : stop - first_row]


def _check(
    rendering: Rendering, part: tuple[range, Mask | None], workers: Workers, reporter: Reporter | None = None
) -> Changes:
    (span, wanted), tally = part, Tally(reporter or Reporter())
    for _ in rendering.rows(span, _by_mask(wanted, span.start), workers, tally):
        pass
    return tally.changes


def _scatter(
    rendering: Rendering, scatter: Scatter, places: Places, workers: Workers, reporter: Reporter | None = None
) -> tuple[list[Run], Changes]:
    tally = Tally(reporter or Reporter())
    return scatter.runs(
        rendering.rows(places.span, places.wanted, workers, tally), places, workers
    ), tally.changes
