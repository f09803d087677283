"""Parquet shards."""

import pyarrow as pa
import pyarrow.parquet as pq

from batchcli.errors import OutputError
from batchcli.options import OutputOptions
from batchcli.report import quoted, reason
from batchcli.write.columnar import ColumnarShards
from batchcli.write.layout import Layout


class ParquetShards(ColumnarShards):
    extension = ".parquet"

    def __init__(self, layout: Layout, options: OutputOptions) -> None:
        super().__init__(layout, options)
        # Floats seldom repeat, and trying a dictionary on them doubles the time.
        leaves = _parquet_leaves(self._schema)
        self._dictionary_paths = [it.path for it in leaves if it.physical_type not in ("FLOAT", "DOUBLE")]

    def _write(self, table: pa.Table, sink: pa.NativeFile) -> None:
        pq.write_table(
            table,
            sink,
            compression=self._codec or "none",
            use_dictionary=self._dictionary_paths,
            write_page_checksum=True,
        )


def _parquet_leaves(schema: pa.Schema) -> list[pq.ColumnSchema]:
    sink = pa.BufferOutputStream()
    try:
        pq.write_metadata(schema, sink)
    except pa.ArrowException as error:
        if len(schema) > 1:
            for field in schema:
                _parquet_leaves(pa.schema([field]))
        raise OutputError(
            f"column {quoted(schema[0].name)}: Parquet can't hold its type ({reason(error)}); use --format arrow"
        ) from error
    return list(pq.read_metadata(pa.BufferReader(sink.getvalue())).schema)
