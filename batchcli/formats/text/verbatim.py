"""--verbatim: each record leaves as the bytes that it came in."""

import pyarrow as pa

from batchcli.core import text
from batchcli.core.arrays import Ints
from batchcli.core.chunk import Chunk
from batchcli.core.context import Context
from batchcli.core.notes import Changes
from batchcli.core.table import Table
from batchcli.formats.output_options import OutputOptions
from batchcli.formats.text.shards import TextEncoder


class VerbatimEncoder(TextEncoder):
    def __init__(self, table: Table, options: OutputOptions, context: Context) -> None:
        super().__init__(None, options, context.tuning)

    def encode(self, chunk: Chunk, row_ids: Ints, changes: Changes) -> list[pa.Array]:
        return [chunk.cells()[0].array.cast(text.VIEW)]
