"""Takes rows from the source to the packer: through memory if they fit, and else as `beyond_memory` does.

The ways differ only in where rows wait. They render and pack alike, so they give the same bytes.
"""

from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from itertools import chain
from typing import Generic, TypeVar

import numpy as np

from batchcli.core.arrays import Mask
from batchcli.core.changes import Changes
from batchcli.core.context import Context
from batchcli.core.messages import Reporter
from batchcli.core.plan import Plan
from batchcli.core.table import section_bytes, sections, size_of
from batchcli.gather.assembly import Packed, Packing
from batchcli.gather.blocks import Block
from batchcli.gather.encoding import Encoding, Tally, Wanted
from batchcli.gather.store import EncodedRows, MemoryStore
from batchcli.read.scan import Table, blaming_changes
from batchcli.runtime.storage.scratch import Scratch

Result = TypeVar("Result")


class _TooLarge(Exception):
    """The rendered rows don't all fit in memory."""


class Gathering(Generic[Result]):
    def __init__(
        self,
        table: Table,
        encoding: Encoding,
        packing: Packing[Result],
        context: Context,
        scratch: Scratch,
        reporter: Reporter,
    ) -> None:
        self._table, self._rendering, self._packing = table, encoding, packing
        self._context, self._budget, self._scratch, self._reporter = (
            context,
            context.budget,
            scratch,
            reporter,
        )
        self._size = size_of(table.source)
        self._reported = Changes()

    def check(self, wanted: Mask | None) -> None:
        """Renders and keeps nothing, which raises and notes what a real run would."""
        self._reporter.begin("encoding", self._table.rows, "rows")
        tally = Tally(self._reporter)
        if self._context.cluster:
            spans = sections(self._table.source, section_bytes(self._size, self._context))
            items = ((it, None if wanted is None else wanted[it.start : it.stop]) for it in spans)
            for span, found in zip(
                spans, self._context.spread(partial(_check, self._rendering), items), strict=True
            ):
                tally.changes.add(found)
                self._reporter.advance(len(span))
        else:
            tally.changes = _check(
                self._rendering, (range(self._table.rows), wanted), self._context, self._reporter
            )
        self._end_pass(tally)

    def packed(
        self,
        wanted: Mask | None,
        epochs: Callable[[], Iterator[list[Plan]]],
        may_refuse: bool,
        has_epochs: bool,
    ) -> Iterator[Packed[Result]]:
        """`wanted` are the rows that any epoch needs, where that is known and is not all.

        `may_refuse` says that rendering can fail on a value. That comes before any line, whatever the memory.
        """
        with blaming_changes(self._table.origins):
            try:
                store = self._stored(wanted)
            except _TooLarge:
                store = None
            if store:
                yield from self._from_memory(store, wanted, epochs())
                return
            from batchcli.gather.beyond_memory import BeyondMemory

            self._budget.forget()
            way = BeyondMemory(
                self._table,
                self._rendering,
                self._packing,
                self._context,
                self._scratch,
                self._reporter,
                self._end_pass,
            )
            for plans in epochs():
                if plans := [it for it in plans if len(it.batches)]:
                    is_straight = way.goes_straight(plans)
                    if may_refuse and (has_epochs or (is_straight and not self._packing.cutting.to_shards)):
                        self.check(wanted)
                    may_refuse = False
                    yield from way.straight(plans) if is_straight else way.spilled(plans)
                # The next epoch is planned in this one's room.
                del plans

    def _stored(self, wanted: Mask | None) -> MemoryStore:
        count = self._table.rows if wanted is None else int(wanted.sum())
        room, size, done = self._budget.kept_room, 0, 0
        if self._context.cluster or self._size * count > 2 * room * self._table.rows:
            raise _TooLarge
        store, tally = MemoryStore(count), Tally(self._reporter)
        places = None if wanted is None else np.cumsum(wanted) - 1

        def keep(piece: EncodedRows) -> None:
            if piece.size * count > 16 * room * len(piece.rows):
                # Before a store of fixed-size rows asks the system for all their room.
                raise _TooLarge
            store.put(int(piece.rows[0] if places is None else places[piece.rows[0]]), piece.encoded)

        self._reporter.begin("encoding", self._table.rows, "rows")
        self._budget.begin_last_pass()
        with closing(
            self._rendering.rows(range(self._table.rows), _by_mask(wanted), self._context, tally, keep)
        ) as pieces:
            for piece in pieces:
                size, done = size + piece.size + 24 * len(piece.rows), done + len(piece.rows)
                # Once a fair sample is in, its mean tells whether the rest will fit.
                if size > room or (8 * size > room and 2 * size * count > 3 * room * done):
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

        every_block = chain.from_iterable(map(blocks, chain.from_iterable(epochs)))
        return self._packing.blocks(every_block, self._context, self._budget.room - store.size)

    def _end_pass(self, tally: Tally) -> None:
        self._table.check_unchanged()
        tally.changes.report(self._reporter, self._reported)
        self._reported.add(tally.changes)


def _by_mask(wanted: Mask | None, first_row: int = 0) -> Wanted | None:
    return None if wanted is None else lambda start, stop: wanted[start - first_row : stop - first_row]


def _check(
    encoding: Encoding, part: tuple[range, Mask | None], context: Context, reporter: Reporter | None = None
) -> Changes:
    (span, wanted), tally = part, Tally(reporter or Reporter())
    for _ in encoding.rows(span, _by_mask(wanted, span.start), context, tally):
        pass
    return tally.changes
