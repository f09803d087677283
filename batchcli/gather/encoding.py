"""Reads rows and renders them. It holds no thread or open file, so a cluster's workers can run it too."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field

import numpy as np

from batchcli.core.arrays import Ints, Mask
from batchcli.core.changes import Changes
from batchcli.core.chunk import Column, LazyChunk
from batchcli.core.context import Context
from batchcli.core.layout import Encoder
from batchcli.core.messages import Reporter
from batchcli.core.record import record
from batchcli.core.table import placed
from batchcli.formats.reader import Rows
from batchcli.gather.store import EncodedRows
from batchcli.read.scan import row_ids_at
from batchcli.transform.collation import Steps

# Which of the rows from one position up to another are needed.
Wanted = Callable[[int, int], Mask]


@dataclass
class Tally:
    """What a pass has come across, and who hears of its progress."""

    reporter: Reporter = field(default_factory=Reporter)
    changes: Changes = field(default_factory=Changes)


@record
class Encoding:
    source: Rows
    columns: Sequence[Column]
    row_ids: Ints | None
    steps: Steps
    encoder: Encoder

    def rows(
        self,
        span: range,
        wanted: Wanted | None,
        context: Context,
        tally: Tally,
        keep: Callable[[EncodedRows], None] | None = None,
    ) -> Generator[EncodedRows, None, None]:
        """`keep` gets each piece early, on the worker that made it."""

        def task(chunk: tuple[int, LazyChunk]) -> tuple[int, EncodedRows | None, Changes]:
            start, lazy = chunk
            count, found = lazy.rows, Changes()
            rows = np.arange(start, start + count, dtype=np.int64)
            if wanted and not (mask := wanted(start, start + count)).all():
                lazy, rows = lazy.select(mask), rows[mask]
            if not lazy.rows:
                return count, None, found
            row_ids = row_ids_at(self.row_ids, rows)
            rendered = EncodedRows(
                rows, self.encoder.render(self.steps.apply(lazy.load(), row_ids), row_ids, found)
            )
            if keep:
                keep(rendered)
            return count, rendered, found

        chunks = placed(self.source, self.columns, span, context)
        for count, rendered, found in context.map(task, chunks, lambda it: it[1].size):
            tally.changes.add(found)
            tally.reporter.advance(count)
            if rendered:
                yield rendered
