"""Arrow IPC shards, also known as Feather."""

import numpy as np
import pyarrow as pa

from batchcli.text import Ints
from batchcli.write.columnar import ColumnarShards
from batchcli.write.layout import Payload


class ArrowShards(ColumnarShards):
    extension = ".arrow"

    def encode(self, rows: list[pa.Array], numbers: Ints) -> Payload:
        # A slice's file would hold bits of its neighbours, which depend on the block size.
        own_rows = pa.array(np.arange(len(numbers)))
        return super().encode([it.take(own_rows) for it in rows], numbers)

    def _write(self, table: pa.Table, sink: pa.NativeFile) -> None:
        options = pa.ipc.IpcWriteOptions(compression=self._codec, use_threads=False, unify_dictionaries=True)
        with pa.ipc.new_file(sink, table.schema, options=options) as writer:
            writer.write_table(table)
