"""Reads Arrow IPC files and streams, and Feather, and writes IPC files."""

import io
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from batchcli.core import prices, text
from batchcli.core.arrow_types import is_bytes, is_text
from batchcli.core.context import Context
from batchcli.core.errors import OutputError
from batchcli.core.messages import flag, reason
from batchcli.formats.input_options import InputOptions
from batchcli.formats.shard import FileWriter
from batchcli.formats.typed.reader import ArrowTable, BatchedReader, TypedReader, open_checked
from batchcli.formats.typed.shards import (
    SegmentWriter,
    TableWriter,
    TypedDecoder,
    TypedEncoder,
    as_arrow_file,
)
from batchcli.runtime.storage.files import Payload
from batchcli.runtime.storage.origin import Origin

_READ_OPTIONS = pa.ipc.IpcReadOptions(use_threads=False)
# The header of a record batch or a dictionary, with its entry in the footer.
_MESSAGE_BYTES = 192


def open_arrow(format: str, origin: Origin, options: InputOptions, context: Context) -> TypedReader:
    """Open an IPC file, a series of IPC streams, or a file of the first Feather format."""
    head = origin.head(6)
    if head == b"ARROW1":
        return ArrowFile(format, origin, options, context)
    if not head.startswith(b"FEA1"):
        return ArrowStreams(format, origin, options, context)
    import pyarrow.feather

    context.budget.reserve(prices.whole_file(origin.name, origin.size))
    with open_checked(origin, "Arrow") as source, warnings.catch_warnings(action="ignore"):
        table = pyarrow.feather.read_table(source, use_threads=False)
        table.validate(full=True)
    return ArrowTable(origin.name, format, table, options)


class ArrowFile(BatchedReader):
    title = "Arrow"
    batch_word = "record batches"

    def read_schema(self, source: pa.NativeFile) -> tuple[pa.Schema, int]:
        file = pa.ipc.open_file(source)
        return file.schema, file.num_record_batches

    def decode(self, source: pa.NativeFile, first: int) -> Iterator[pa.RecordBatch]:
        file = pa.ipc.open_file(source, options=_READ_OPTIONS)
        return map(file.get_batch, range(first, self.batch_count))


class ArrowStreams(ArrowFile):
    """One IPC stream, or several that have been concatenated."""

    def read_schema(self, source: pa.NativeFile) -> tuple[pa.Schema, int]:
        return pa.ipc.open_stream(source).schema, 0

    def decode(self, source: pa.NativeFile, first: int) -> Iterator[pa.RecordBatch]:
        while source.tell() < self.origin.size:
            stream = pa.ipc.open_stream(source, options=_READ_OPTIONS)
            if stream.schema != self.schema:
                raise ValueError("a later stream in it has other columns")
            yield from stream


class ArrowEncoder(TypedEncoder):
    def make_table(self, rows: list[pa.Array]) -> pa.Table:
        # The arrays are copied, because the file of a slice holds bits of its neighbours, which vary with block sizes.
        copies = [array.take(text.from_numpy(np.arange(len(array)))) for array in rows]
        return super().make_table(copies)

    def writer(self, context: Context | None = None) -> FileWriter:
        return _RecordBatchWriter(self)

    def make_opener(self, first: pa.Table, size: int) -> Callable[[pa.NativeFile], TableWriter]:
        schema = first.schema
        options = pa.ipc.IpcWriteOptions(
            compression=self._codec, use_threads=False, emit_dictionary_deltas=True
        )
        return lambda sink: _ArrowWriter(pa.ipc.new_file(sink, schema, options=options))

    def slot_bits(self, type: pa.DataType, column_type: pa.DataType) -> int:
        # Rows are measured in their working types, which hide indices, run ends and views.
        hidden = 192 if re.search("dictionary<|run_end_encoded<|_view", str(column_type)) else 0
        if pa.types.is_struct(type) or pa.types.is_null(type):
            return 1 + hidden
        has_offsets = pa.types.is_nested(type) or is_text(type) or is_bytes(type)
        return 1 + hidden + (64 if has_offsets else int(type.bit_width))

    def segment_overhead(self) -> int:
        # A buffer has an entry and padding, and when it is compressed, a length and a frame.
        buffer_bytes = 72 if self._codec else 32
        return _MESSAGE_BYTES + sum(_header_bytes(type, buffer_bytes) for type in self._schema.types)


def _header_bytes(type: pa.DataType, buffer_bytes: int) -> int:
    """Return the most that an array takes in a record batch besides its values."""
    node_bytes = 16 + 3 * buffer_bytes
    if isinstance(type, pa.BaseExtensionType):
        return _header_bytes(type.storage_type, buffer_bytes)
    if pa.types.is_dictionary(type):
        return node_bytes + _MESSAGE_BYTES + _header_bytes(type.value_type, buffer_bytes)
    return node_bytes + sum(
        _header_bytes(type.field(index).type, buffer_bytes) for index in range(type.num_fields)
    )


class _CollectingSink(io.RawIOBase):
    """A file that keeps what is written to it until that is taken."""

    def __init__(self) -> None:
        self._pieces: list[bytes] = []

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._pieces.append(bytes(data))
        return len(data)

    def take(self) -> Payload:
        pieces = self._pieces
        self._pieces = []
        return pieces


class _RecordBatchWriter(SegmentWriter):
    """Writes each segment as a record batch of one IPC file."""

    def __init__(self, encoder: TypedEncoder) -> None:
        super().__init__(encoder)
        self._file: TableWriter | None = None
        self._sink = _CollectingSink()

    def _write_segment(self) -> Payload:
        table, size = self._take_table()
        if self._file is None:
            self._file = self._encoder.make_opener(table, size)(pa.PythonFile(self._sink, "w"))
        self._file.write_table(table)
        del table
        self._release_memory()
        return self._sink.take()

    def _end_file(self) -> Payload:
        assert self._file
        self._file.close()
        return self._sink.take()


class _ArrowWriter:
    """Writes tables to an IPC file, which has one dictionary for a column that later batches may only extend."""

    def __init__(self, file: pa.ipc.RecordBatchFileWriter) -> None:
        self._file = file
        self._last_row: pa.Table | None = None

    def close(self) -> None:
        self._file.close()

    def write_table(self, table: pa.Table) -> None:
        if self._last_row:
            try:
                # The last row carries the dictionaries so far, which this puts first.
                table = pa.concat_tables([self._last_row, table]).unify_dictionaries()[1:]
            except pa.ArrowException as error:
                raise OutputError(
                    f"one Arrow file can't hold these categories ({reason(error)}); use {flag('--format parquet')}"
                ) from error
        self._file.write_table(table)
        if table:
            self._last_row = table[-1:]


class ArrowDecoder(TypedDecoder):
    def read_heading(self, file: io.BufferedIOBase) -> object:
        return pa.ipc.open_file(as_arrow_file(file)).schema

    def _read_batches(self, source: pa.NativeFile, piece_bytes: int) -> Iterator[pa.RecordBatch]:
        """Read each record batch whole, since it has at most the size of a segment, and yield slices of it."""
        file = pa.ipc.open_file(source, options=_READ_OPTIONS)
        for number in range(file.num_record_batches):
            batch = file.get_batch(number)
            batch.validate(full=True)
            rows = max(len(batch) * piece_bytes // max(batch.nbytes, 1), 1)
            for start in range(0, len(batch), rows):
                yield batch.slice(start, min(rows, len(batch) - start))
