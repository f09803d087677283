"""The encode stage. Rows are encoded as they are read, so that a shuffle costs one random access a row, not a cell."""

from collections.abc import Callable, Generator, Sequence

import numpy as np
import pyarrow as pa

from batchcli.core.arrays import Ints, Mask
from batchcli.core.chunk import Chunk, LazyChunk, apply_steps
from batchcli.core.column import Column
from batchcli.core.context import Context
from batchcli.core.encoded import EncodedRows, Encoder
from batchcli.core.notes import Changes
from batchcli.core.passes import RowSource, positioned_chunks, row_ids_at
from batchcli.core.record import record
from batchcli.core.table import Table

# Which of the rows from one position up to another are needed.
RowFilter = Callable[[int, int], Mask]


@record
class EncodedTable:
    """It encodes its rows on each pass. It holds no thread or open file, so a cluster's workers can make one too."""

    source: RowSource
    columns: Sequence[Column]
    row_ids: Ints | None
    encoder: Encoder
    check_unchanged: Callable[[], None]

    @property
    def may_refuse(self) -> bool:
        return self.encoder.may_refuse or any(it.may_refuse for it in self.columns)

    def encode(self, chunk: Chunk, row_ids: Ints, changes: Changes) -> list[pa.Array]:
        """For a chunk of the stored columns."""
        return self.encoder.encode(apply_steps(chunk, self.columns, row_ids, changes), row_ids, changes)

    def rows(
        self,
        span: range,
        wanted: RowFilter | None,
        changes: Changes,
        context: Context,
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
            encoded = EncodedRows(rows, self.encode(lazy.load(), row_ids_at(self.row_ids, rows), found))
            if keep:
                keep(encoded)
            return count, encoded, found

        chunks = positioned_chunks(self.source, self.columns, span, context)
        for count, encoded, found in context.map(task, chunks, lambda it: it[1].size):
            changes.add(found)
            context.advance(count)
            if encoded:
                yield encoded


def encode(table: Table, encoder: Encoder) -> EncodedTable:
    return EncodedTable(
        table.source, table.encoded_columns, table.row_ids, encoder, table.provenance.check_unchanged
    )
