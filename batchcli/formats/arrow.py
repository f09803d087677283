"""Arrow IPC files and streams, and Feather."""

import warnings
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from batchcli.core import text
from batchcli.core.context import Context
from batchcli.core.errors import OutputError
from batchcli.core.messages import flag, reason
from batchcli.formats.input_options import InputOptions
from batchcli.formats.typed.batched import BatchedReader, opened
from batchcli.formats.typed.reader import ArrowTable, TypedReader
from batchcli.formats.typed.segments import TableWriter
from batchcli.formats.typed.shards import TypedDecoder, TypedEncoder
from batchcli.runtime.storage.origin import Origin

_IN_PYTHON = pa.ipc.IpcReadOptions(use_threads=False)


def open_arrow(format: str, origin: Origin, options: InputOptions, context: Context) -> TypedReader:
    head = origin.head(6)
    if not head.startswith(b"FEA1"):
        return (ArrowFile if head == b"ARROW1" else ArrowStreams)(format, origin, options, context)
    import pyarrow.feather

    what = f"{origin.name}, which must be read whole,"
    context.budget.hold(origin.size, what, "save it in smaller record batches, or as Parquet")
    with opened(origin, "Arrow") as source, warnings.catch_warnings(action="ignore"):
        table = pyarrow.feather.read_table(source, use_threads=False)
        table.validate(full=True)
    return ArrowTable(origin.name, format, table, options)


class ArrowFile(BatchedReader):
    title, batch_word = "Arrow", "record batches"

    def outline(self, source: pa.NativeFile) -> tuple[pa.Schema, int]:
        file = pa.ipc.open_file(source)
        return file.schema, file.num_record_batches

    def decode(self, source: pa.NativeFile, first: int) -> Iterator[pa.RecordBatch]:
        return map(pa.ipc.open_file(source, options=_IN_PYTHON).get_batch, range(first, self.batch_count))


class ArrowStreams(ArrowFile):
    def outline(self, source: pa.NativeFile) -> tuple[pa.Schema, int]:
        return pa.ipc.open_stream(source).schema, 0

    def decode(self, source: pa.NativeFile, first: int) -> Iterator[pa.RecordBatch]:
        while source.tell() < self.origin.size:
            reader = pa.ipc.open_stream(source, options=_IN_PYTHON)
            if reader.schema != self.schema:
                raise ValueError("a later stream in it has other columns")
            yield from reader


class ArrowEncoder(TypedEncoder):
    def table(self, rows: list[pa.Array]) -> pa.Table:
        # A slice's file would hold bits of its neighbours, which depend on the block size.
        return super().table([it.take(text.from_numpy(np.arange(len(it)))) for it in rows])

    def open(self, sink: pa.NativeFile, first: pa.Table, size: int) -> TableWriter:
        options = pa.ipc.IpcWriteOptions(
            compression=self._codec, use_threads=False, emit_dictionary_deltas=True
        )
        return _ArrowWriter(pa.ipc.new_file(sink, first.schema, options=options))


class _ArrowWriter:
    """An Arrow file has one dictionary for a column, to which a later record batch may only add."""

    def __init__(self, file: pa.ipc.RecordBatchFileWriter) -> None:
        self._file, self.close = file, file.close
        self._last_row: pa.Table | None = None

    def write_table(self, table: pa.Table) -> None:
        if self._last_row:
            try:
                table = pa.concat_tables([self._last_row, table]).unify_dictionaries()[1:]
            except pa.ArrowException as error:
                raise OutputError(
                    f"one Arrow file can't hold these categories ({reason(error)}); use {flag('--format parquet')}"
                ) from error
        self._file.write_table(table)
        if table:
            self._last_row = table[-1:]


class ArrowDecoder(TypedDecoder):
    def _read(self, source: pa.NativeFile) -> pa.Table:
        table = pa.ipc.open_file(source).read_all()
        table.validate(full=True)
        return table
