"""Rows kept in memory, and gathered with `take`."""

from collections.abc import Iterable, Iterator
from functools import partial

import pyarrow as pa

from batchcli import text
from batchcli.executors import Workers
from batchcli.gather.store import Block
from batchcli.plan.schedule import Plan

# Small enough to stay in the processor's cache while it is packed.
BLOCK_BYTES = 2 << 20
# A block pays a fixed cost for each column and each buffer, so it grows with both.
_BLOCK_BYTES_PER_COLUMN = 16 << 10
_MOST_BLOCKS = 1000


class MemoryStore:
    def __init__(self, rendered: Iterable[list[pa.Array]], workers: Workers) -> None:
        pieces = [list(column) for column in zip(*rendered, strict=True)]
        # Chunked arrays are slow to take from. Each column's pieces are freed once it is whole.
        self._columns = list(workers.map(text.combined, (pieces.pop(0) for _ in range(len(pieces)))))

    def blocks(self, plan: Plan, together: int) -> Iterator[Block]:
        if not len(plan.batches):
            return
        rows_together = together * len(plan.batches.rows) / len(plan.batches)
        for piece in plan.cut(together * max(1, int(self._rows_per_block() / rows_together))):
            yield Block(piece, partial(self._take, piece.batches.rows))

    def _rows_per_block(self) -> float:
        rows = len(self._columns[0]) if self._columns else 1
        size: int = sum(column.get_total_buffer_size() for column in self._columns)
        wanted = max(BLOCK_BYTES, _BLOCK_BYTES_PER_COLUMN * len(self._columns), size // _MOST_BLOCKS)
        # A row's number takes room too, even where its cells take none.
        return wanted / (size / rows + 8)

    def _take(self, rows: text.Ints) -> list[pa.Array]:
        positions = pa.array(rows)
        return [
            text.take_views(column, rows).cast(text.TEXT)
            if column.type == text.VIEW
            else column.take(positions)
            for column in self._columns
        ]
