"""--max-bytes: the most that each row can take as it is written, found by a pass that encodes it."""

from collections.abc import Callable
from functools import partial

import numpy as np

from batchcli.core.arrays import Ints
from batchcli.core.chunk import Chunk, apply_steps
from batchcli.core.context import Context
from batchcli.core.errors import OutputError
from batchcli.core.messages import counted, flag
from batchcli.core.notes import Changes
from batchcli.core.passes import each_chunk, row_ids_at
from batchcli.core.plan import Sizes
from batchcli.core.table import Table
from batchcli.formats.output_options import OutputOptions
from batchcli.write.lines import BatchLines
from batchcli.write.parts import FileParts


class Scale:
    """Measures rows, and what a batch takes besides them. For JSON lines and plain text, the sizes are exact."""

    def __init__(self, table: Table, output: OutputOptions, context: Context) -> None:
        assert table.byte_cap
        self._columns = table.encoded_columns
        self._measure: Callable[[Chunk, Ints], Ints]
        self.overhead: Callable[[dict[str, object]], int]
        if output.writes_lines:
            lines = BatchLines(table.layout, output, None, context.tuning)
            self._measure = lines.row_bytes
            self.overhead = lines.overhead
        else:
            parts = FileParts.of(table, output, context)
            self._measure = partial(_measure_in_file, parts)
            overhead = parts.format.most_overhead(table.byte_cap)
            if parts.byte_cap and overhead >= parts.byte_cap:
                raise OutputError(
                    f"{flag('--max-bytes', parts.byte_cap)} leaves no room for a row: the headers of a "
                    f"{output.format} file with these columns can take {counted(overhead, 'byte')}"
                )
            self.overhead = partial(_constant, overhead)

    def row_bytes(self, chunk: Chunk, row_ids: Ints) -> Ints:
        """For a chunk of the stored columns."""
        return self._measure(apply_steps(chunk, self._columns, row_ids), row_ids)


def measure(output: OutputOptions, table: Table, context: Context) -> Sizes:
    scale = Scale(table, output, context)
    all_ids = table.row_ids
    sizes = np.empty(table.rows, np.int64)

    def measure_chunk(start: int, chunk: Chunk) -> Ints:
        return scale.row_bytes(chunk, row_ids_at(all_ids, np.arange(start, start + chunk.rows)))

    context.begin("measuring", table.rows, "rows")
    done = 0
    for chunk_sizes in each_chunk(table.source, table.encoded_columns, measure_chunk, context):
        sizes[done : done + len(chunk_sizes)] = chunk_sizes
        done += len(chunk_sizes)
        context.advance(len(chunk_sizes))
    return Sizes(sizes, scale.overhead)


def _constant(size: int, head: dict[str, object]) -> int:
    return size


def _measure_in_file(parts: FileParts, chunk: Chunk, row_ids: Ints) -> Ints:
    return parts.format.most_row_bytes(parts.encoder.encode(chunk, row_ids, Changes()))
