"""Parquet shards."""

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from batchcli.errors import OutputError
from batchcli.options.output import OutputOptions
from batchcli.report import quoted, reason
from batchcli.write.columnar import ColumnarShards
from batchcli.write.layout import Layout

_SAMPLE = 256


class ParquetShards(ColumnarShards):
    extension = ".parquet"

    def __init__(self, layout: Layout, options: OutputOptions) -> None:
        super().__init__(layout, options)
        # Floats seldom repeat and are seldom filtered on, so they get neither a dictionary nor statistics.
        leaves = _parquet_leaves(self._schema)
        self._exact_leaves = [it.path for it in leaves if it.physical_type not in ("FLOAT", "DOUBLE")]
        self._leaves = [it.path for it in leaves]
        self._floats = [at for at, it in enumerate(self._schema) if pa.types.is_floating(it.type)]
        self._integers = [at for at, it in enumerate(self._schema) if pa.types.is_integer(it.type)]

    def _write(self, table: pa.Table, sink: pa.NativeFile) -> None:
        identifiers = {self._schema[at].name for at in self._integers if _is_distinct(table.column(at))}
        pq.write_table(
            table,
            sink,
            compression=self._codecs(table),
            use_dictionary=[path for path in self._exact_leaves if path not in identifiers],
            write_statistics=self._exact_leaves,
            write_batch_size=1 << 14,
            write_page_checksum=True,
        )

    def _codecs(self, table: pa.Table) -> str | dict[str, str]:
        """Snappy finds nothing in noisy floats, so a long column whose start it can't shrink is stored as it is."""
        if self._codec != "snappy" or len(table) <= 4 * _SAMPLE:
            return self._codec or "none"
        noisy = {self._schema[at].name: "none" for at in self._floats if _is_noise(table.column(at).chunk(0))}
        return dict.fromkeys(self._leaves, "snappy") | noisy


def _is_noise(floats: pa.Array) -> bool:
    width = floats.type.byte_width
    sample = floats.buffers()[1][floats.offset * width : (floats.offset + 2 * _SAMPLE) * width]
    return len(pa.compress(sample, "snappy")) >= 0.98 * len(sample)


def _is_distinct(column: pa.ChunkedArray) -> bool:
    """Whether the first values all differ, as ids do. A dictionary of those costs time and room."""
    return len(column) > 4 * _SAMPLE and len(pc.unique(column[:_SAMPLE])) == _SAMPLE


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
