"""--max-bytes: what each row will take as it is written, found by a pass that encodes it."""

from collections.abc import Callable
from functools import partial

import numpy as np

from batchcli.core import text
from batchcli.core.arrays import Ints
from batchcli.core.changes import Changes
from batchcli.core.chunk import Chunk, transformed
from batchcli.core.context import Context
from batchcli.core.passes import each_chunk, row_ids_at
from batchcli.core.plan import Sizes
from batchcli.core.sizes import total_row_bytes
from batchcli.core.table import Table
from batchcli.formats.output_options import OutputOptions
from batchcli.formats.text.shards import TextEncoder
from batchcli.write.lines import BatchLines
from batchcli.write.parts import FileParts


class Scale:
    def __init__(self, table: Table, output: OutputOptions, context: Context) -> None:
        self._columns = table.encoded_columns
        self._measure: Callable[[Chunk, Ints], Ints] = _in_arrow
        self.overhead: Callable[[dict[str, object]], int] = partial(_constant, 0)
        if output.writes_lines:
            lines = BatchLines(table.layout, output, None, context.tuning)
            self._measure, self.overhead = lines.row_bytes, lines.overhead
        elif isinstance((parts := FileParts.of(table, output, context)).format, TextEncoder):
            self._measure = partial(_in_text, parts)
            self.overhead = partial(_constant, len(parts.format.header))

    def row_bytes(self, chunk: Chunk, row_ids: Ints) -> Ints:
        """For a chunk of the stored columns."""
        return self._measure(transformed(chunk, self._columns, row_ids), row_ids)


def measure(table: Table, output: OutputOptions, context: Context) -> Sizes:
    scale, all_ids, sizes, done = (
        Scale(table, output, context),
        table.row_ids,
        np.empty(table.rows, np.int64),
        0,
    )

    def task(start: int, chunk: Chunk) -> Ints:
        return scale.row_bytes(chunk, row_ids_at(all_ids, np.arange(start, start + chunk.rows)))

    context.begin("measuring", table.rows, "rows")
    for own in each_chunk(table.source, table.encoded_columns, task, context):
        sizes[done : (done := done + len(own))] = own
        context.advance(len(own))
    return Sizes(sizes, scale.overhead)


def _constant(size: int, head: dict[str, object]) -> int:
    return size


def _in_text(parts: FileParts, chunk: Chunk, row_ids: Ints) -> Ints:
    (rows,) = parts.encoder.encode(chunk, row_ids, Changes())
    return text.view_lengths(rows) if rows.type == text.VIEW else text.lengths(rows)


def _in_arrow(chunk: Chunk, row_ids: Ints) -> Ints:
    # That count starts at 1, so that no row is free.
    sizes: Ints = np.maximum(np.broadcast_to(total_row_bytes(chunk.values()), chunk.rows) - 1, 1)
    return sizes
