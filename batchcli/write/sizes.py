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
from batchcli.formats import FORMATS
from batchcli.formats.output_options import OutputOptions
from batchcli.write.lines import BatchLines
from batchcli.write.parts import FileParts


def measure(output: OutputOptions, table: Table, context: Context) -> Sizes:
    """Measure each row, and what a batch takes besides its rows. For JSON lines and text, the sizes are exact."""
    if output.writes_lines:
        lines = BatchLines(table.layout, output, None, context.tuning)
        return Sizes(_measure_rows(table, lines.measure_rows, context), lines.measure_overhead)
    assert table.byte_cap
    parts = FileParts(table, output, context)
    overhead = parts.format.most_overhead(table.byte_cap)
    if parts.byte_cap and overhead >= parts.byte_cap:
        raise OutputError(
            f"{flag('--max-bytes', parts.byte_cap)} leaves no room for a row: the headers of a "
            f"{output.format} file with these columns can take {counted(overhead, 'byte')}"
        )
    sizes = _measure_rows(table, partial(_measure_in_file, parts), context)
    is_exact = FORMATS[output.format or ""].is_text and output.compression == "none"
    return Sizes(sizes, lambda numbering: overhead, is_exact)


def _measure_rows(table: Table, measure_chunk: Callable[[Chunk, Ints], Ints], context: Context) -> Ints:
    """Pass over the table, and collect the sizes that `measure_chunk` gives for each chunk and its row ids."""
    columns = table.encoded_columns

    def measure_stored(start: int, chunk: Chunk) -> Ints:
        row_ids = row_ids_at(table.row_ids, np.arange(start, start + chunk.rows))
        return measure_chunk(apply_steps(chunk, columns, row_ids), row_ids)

    context.begin("measuring", table.rows, "rows")
    sizes = np.empty(table.rows, np.int64)
    done = 0
    for chunk_sizes in each_chunk(table.source, columns, measure_stored, context):
        sizes[done : done + len(chunk_sizes)] = chunk_sizes
        done += len(chunk_sizes)
        context.advance(len(chunk_sizes))
    return sizes


def _measure_in_file(parts: FileParts, chunk: Chunk, row_ids: Ints) -> Ints:
    return parts.format.most_row_bytes(parts.encoder.encode(chunk, row_ids, Changes()))
