"""Passes that encode a table's rows, on threads or on a cluster.

Rows are encoded as they are read, before they are shuffled, so that a shuffle costs one random access for each row,
and not one for each cell.
"""

from collections import deque
from collections.abc import Callable, Generator, Sequence
from functools import partial
from typing import TypeVar

import numpy as np
import pyarrow as pa

from batchcli.core.arrays import Ints, Mask
from batchcli.core.chunk import Chunk, LazyChunk, apply_steps
from batchcli.core.column import Column
from batchcli.core.context import Context
from batchcli.core.encoded import EncodedRows, Encoder
from batchcli.core.notes import Changes
from batchcli.core.passes import RowSource, cluster_sections, positioned_chunks, row_ids_at
from batchcli.core.record import record
from batchcli.core.table import Table

# What a row in a store takes besides its bytes: its view and its position.
ROW_OVERHEAD = 24
# Returns which of the rows from one position up to another are needed.
RowFilter = Callable[[int, int], Mask]


@record
class EncodedTable:
    """A table with the encoder of its output. It holds no thread or open file, so it can be sent to a cluster."""

    source: RowSource
    columns: Sequence[Column]
    row_ids: Ints | None
    encoder: Encoder
    check_unchanged: Callable[[], None]

    @property
    def may_refuse(self) -> bool:
        """Whether some value could make a transform or the encoder raise an error."""
        return self.encoder.may_refuse or any(column.may_refuse for column in self.columns)

    def encode(self, chunk: Chunk, row_ids: Ints, changes: Changes) -> list[pa.Array]:
        """Transform and encode a chunk of the stored columns."""
        return self.encoder.encode(apply_steps(chunk, self.columns, row_ids, changes), row_ids, changes)

    def rows(
        self,
        span: range,
        wanted: RowFilter | None,
        changes: Changes,
        context: Context,
        keep: Callable[[EncodedRows], None] | None = None,
    ) -> Generator[EncodedRows, None, None]:
        """Yield the wanted rows of `span`, encoded, in order.

        `keep` is called with each piece on the worker that made it.
        """

        def encode_chunk(positioned: tuple[int, LazyChunk]) -> tuple[int, EncodedRows | None, Changes]:
            start, chunk = positioned
            read_count = chunk.rows
            chunk_changes = Changes()
            positions = np.arange(start, start + read_count, dtype=np.int64)
            mask = wanted(start, start + read_count) if wanted else None
            if mask is not None and not mask.all():
                chunk = chunk.select(mask)
                positions = positions[mask]
            if not chunk.rows:
                return read_count, None, chunk_changes
            encoded = EncodedRows(
                positions, self.encode(chunk.load(), row_ids_at(self.row_ids, positions), chunk_changes)
            )
            if keep:
                keep(encoded)
            return read_count, encoded, chunk_changes

        chunks = positioned_chunks(self.source, self.columns, span, context)
        for read_count, encoded, chunk_changes in context.map(
            encode_chunk, chunks, lambda positioned: positioned[1].size
        ):
            changes.add(chunk_changes)
            context.advance(read_count)
            if encoded:
                yield encoded


def with_encoder(table: Table, encoder: Encoder) -> EncodedTable:
    return EncodedTable(
        table.source, table.encoded_columns, table.row_ids, encoder, table.provenance.check_unchanged
    )


Share = TypeVar("Share")
Result = TypeVar("Result")


class EncodingPasses:
    """Runs passes over an encoded table, and reports each kind of changed value once, however many passes there are."""

    def __init__(self, table: EncodedTable, context: Context) -> None:
        self.table = table
        self.context = context
        self._reported = Changes()

    def run(
        self,
        stage: str,
        share_of: Callable[[range], Share | None],
        task: Callable[[Share, Changes, Context], Result],
    ) -> list[Result]:
        """Run a task on the whole table, or on a cluster, on each section of it, and return the results.

        `share_of` gives the task's argument for a span of rows, or None if the span needs no work.
        """
        context = self.context
        source = self.table.source
        context.begin(stage, source.rows, "rows")
        spans = cluster_sections(source, context) if context.cluster else [range(source.rows)]
        shares = {span: share_of(span) for span in spans}
        shares_with_work = {span: share for span, share in shares.items() if share is not None}
        changes = Changes()
        if context.cluster:
            results = []
            outcomes = context.spread(partial(_run_counting_changes, task), shares_with_work.values())
            for span, (result, section_changes) in zip(shares_with_work, outcomes, strict=True):
                results.append(result)
                changes.add(section_changes)
                context.advance(len(span))
        else:
            results = [task(share, changes, context) for share in shares_with_work.values()]
        self.end(changes)
        return results

    def check(self, wanted: Mask | None) -> None:
        """Encode the wanted rows and keep nothing, which raises the errors and gives the notes that a real run
        would.
        """
        self.run(
            "encoding",
            lambda span: (span, None if wanted is None else wanted[span.start : span.stop]),
            partial(_encode_and_discard, self.table),
        )

    def end(self, changes: Changes) -> None:
        """Finish a pass: make sure that the inputs are unchanged, and report the changes that are new."""
        self.table.check_unchanged()
        changes.report(self.context, self._reported)
        self._reported.add(changes)


def filter_by_mask(wanted: Mask | None, first_row: int = 0) -> RowFilter | None:
    """Return the filter for a mask that starts at `first_row`, or None if every row is wanted."""
    return None if wanted is None else lambda start, stop: wanted[start - first_row : stop - first_row]


def _run_counting_changes(
    task: Callable[[Share, Changes, Context], Result], share: Share, context: Context
) -> tuple[Result, Changes]:
    changes = Changes()
    return task(share, changes, context), changes


def _encode_and_discard(
    table: EncodedTable, share: tuple[range, Mask | None], changes: Changes, context: Context
) -> None:
    span, wanted = share
    deque(table.rows(span, filter_by_mask(wanted, span.start), changes, context), maxlen=0)
