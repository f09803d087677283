"""Reads rows and renders them. It holds no thread or open file, so a cluster's workers can run it too."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field

import numpy as np

from batchcli.executors import Workers
from batchcli.gather.memory import Rendered
from batchcli.read.chunk import Column, Unread
from batchcli.read.part import Rows
from batchcli.read.passes import placed
from batchcli.read.table import numbers_of
from batchcli.record import record
from batchcli.report import Reporter
from batchcli.text import Ints, Mask
from batchcli.write.changes import Changes
from batchcli.write.collation import Steps
from batchcli.write.layout import Renderer

# Which of the rows from one position up to another are needed.
Wanted = Callable[[int, int], Mask]


@dataclass
class Tally:
    """What a pass has come across, and who hears of its progress."""

    reporter: Reporter = field(default_factory=Reporter)
    changes: Changes = field(default_factory=Changes)


@record
class Rendering:
    source: Rows
    columns: Sequence[Column]
    numbers: Ints | None
    steps: Steps
    renderer: Renderer

    def rows(
        self,
        span: range,
        wanted: Wanted | None,
        workers: Workers,
        tally: Tally,
        keep: Callable[[Rendered], None] | None = None,
    ) -> Generator[Rendered, None, None]:
        """`keep` gets each piece early, on the worker that made it."""

        def task(chunk: tuple[int, Unread]) -> tuple[int, Rendered | None, Changes]:
            start, unread = chunk
            count, found = unread.rows, Changes()
            rows = np.arange(start, start + count, dtype=np.int64)
            if wanted and not (mask := wanted(start, start + count)).all():
                unread, rows = unread.select(mask), rows[mask]
            if not unread.rows:
                return count, None, found
            numbers = numbers_of(self.numbers, rows)
            rendered = Rendered(
                rows, self.renderer.render(self.steps.apply(unread.load(), numbers), numbers, found)
            )
            if keep:
                keep(rendered)
            return count, rendered, found

        chunks = placed(self.source, self.columns, span, workers)
        for count, rendered, found in workers.map(task, chunks, lambda it: it[1].size):
            tally.changes.add(found)
            tally.reporter.advance(count)
            if rendered:
                yield rendered
