"""What Parquet and Arrow shards share: they keep the input's types."""

import io
from abc import abstractmethod
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import pyarrow as pa

from batchcli.core import compute as pc
from batchcli.core.arrays import Ints, bounds_of
from batchcli.core.arrow_types import (
    ARRAY_BYTES,
    as_dictionary,
    inner_types,
    is_bytes,
    is_text,
    list_parts,
    recast,
    working_type,
)
from batchcli.core.chunk import Chunk
from batchcli.core.column import Column
from batchcli.core.context import Context
from batchcli.core.errors import OutputError
from batchcli.core.messages import flag, quoted
from batchcli.core.notes import Changes
from batchcli.core.table import Table
from batchcli.formats.output_options import OutputOptions
from batchcli.formats.shard import (
    FileWriter,
    ShardDecoder,
    ShardEncoder,
    StoredRows,
)
from batchcli.formats.typed.packed_rows import PackedRows, is_packable
from batchcli.formats.typed.schema_metadata import describe_columns
from batchcli.formats.typed.segments import SegmentWriter, TableWriter

# Arrow can't store more, in a shard or in a spill file.
_DEEPEST = 63
# Segments are cut by the rows' size in memory, up to ten times their size in a file, and may be only half full.
_SEGMENT_SLACK = 20


class TypedEncoder(ShardEncoder):
    def __init__(self, table: Table, options: OutputOptions, context: Context) -> None:
        layout, self.extension = table.layout, f".{options.format}"
        self._columns, self.segment_bytes = layout.columns, context.tuning.segment_bytes
        metadata = layout.metadata | describe_columns(layout.columns)
        self._schema = pa.schema([column.field for column in layout.columns], metadata or None)
        self._codec = None if options.compression == "none" else options.compression
        for column in (
            it for it in layout.columns if it.type.num_fields and nesting_depth(it.type) > _DEEPEST
        ):
            raise OutputError(
                f"column {quoted(column.name)} nests too deeply for {options.format} files, whose limit is {_DEEPEST}",
                f"use {flag('--format jsonl')}",
            )
        types = [working_type(column.type) for column in layout.columns]
        self._packed = [at for at, type in enumerate(types) if is_packable(type)]
        self._packer = PackedRows([types[at] for at in self._packed]) if self._packed else None
        self._loose = [at for at, type in enumerate(types) if not is_packable(type)]
        # Each block in flight has an array for each of these.
        in_flight, what = (2 * context.budget.threads + 4) * ARRAY_BYTES, f"writing {len(types):,} columns"
        context.budget.hold_columns("gathered", len(self._loose), in_flight, what)

    @abstractmethod
    def open(self, sink: pa.NativeFile, first: pa.Table, size: int) -> TableWriter:
        """For a file that will start with these rows, of `size` bytes."""

    def encode(self, chunk: Chunk, row_ids: Ints, changes: Changes) -> list[pa.Array]:
        values = chunk.values()
        packed = [self._packer.pack([values[at] for at in self._packed])] if self._packer else []
        return [*packed, *(values[at] for at in self._loose)]

    def writer(self, context: Context | None = None) -> FileWriter:
        return SegmentWriter(self.table, self.open, self.segment_bytes)

    def table(self, rows: list[pa.Array]) -> pa.Table:
        """Make a table of encoded rows. A file with no rows has no arrays."""
        if not rows:
            return pa.Table.from_batches([], self._schema)
        arrays = list(map(_restored, self._unpack(rows), self._columns))
        return pa.Table.from_batches([pa.RecordBatch.from_arrays(arrays, schema=self._schema)])

    def _unpack(self, rows: list[pa.Array]) -> list[pa.Array]:
        """Return an array for each column."""
        if not self._packer:
            return rows
        arrays = dict(zip(self._packed + self._loose, self._packer.unpack(rows[0]) + rows[1:], strict=True))
        return [arrays[position] for position in range(len(arrays))]

    @abstractmethod
    def slot_bits(self, type: pa.DataType, column_type: pa.DataType) -> int:
        """Return the most bits that a value takes within such a column, besides its text or its children."""

    @abstractmethod
    def segment_overhead(self) -> int:
        """Return the most that the headers and padding of one row group or record batch take."""

    def most_row_bytes(self, rows: list[pa.Array]) -> Ints:
        bits = np.zeros(len(rows[0]), np.int64)
        for array, column in zip(self._unpack(rows), self._columns, strict=True):
            bits += _most_bits(array, partial(self.slot_bits, column_type=column.type))
        return np.maximum((bits + 7) // 8, 1)

    def most_overhead(self, cap: int) -> int:
        empty_file = sum(map(len, self.writer().close()))
        shared = [column.categories for column in self._columns if column.categories is not None]
        dictionaries = sum(categories.nbytes + 16 * len(categories) for categories in shared)
        segments = 1 + _SEGMENT_SLACK * cap // self.segment_bytes
        # Snappy can grow noise by a byte in 65, and the other codecs and Parquet's page headers by far less.
        growth = cap // 50 if self._codec else cap // 500
        return empty_file + segments * (self.segment_overhead() + dictionaries) + growth


def _most_bits(array: pa.Array, slot_bits: Callable[[pa.DataType], int]) -> Ints | int:
    """Return the most bits that each value takes in a file, with everything nested in it."""
    type = array.type
    if isinstance(type, pa.BaseExtensionType):
        return _most_bits(recast(array.storage, working_type(type.storage_type)), slot_bits)
    if pa.types.is_dictionary(type):
        return _most_bits(recast(array, working_type(type)), slot_bits)
    if pa.types.is_struct(type):
        return slot_bits(type) + sum(_most_bits(child, slot_bits) for child in array.flatten())
    if pa.types.is_nested(type):
        bounds, items = list_parts(array)
        item_bits = _most_bits(items, slot_bits)
        running = bounds * item_bits if isinstance(item_bits, int) else bounds_of(item_bits)[bounds]
        return slot_bits(type) + np.diff(running)
    if is_text(type) or is_bytes(type):
        lengths: Ints = pc.binary_length(array).fill_null(0).to_numpy()
        return slot_bits(type) + 8 * lengths
    return slot_bits(type)


def nesting_depth(type: pa.DataType) -> int:
    return max((1 + nesting_depth(it) for it in inner_types(type)), default=0)


def _restored(array: pa.Array, column: Column) -> pa.Array:
    if column.categories is None:
        return recast(array, column.type)
    return as_dictionary(
        pc.index_in(array, column.categories, skip_nulls=True), column.categories, column.type
    )


class TypedDecoder(ShardDecoder):
    """Its stored rows are the columns of the schema, in whatever layout the file has them."""

    @abstractmethod
    def _read_batches(self, source: pa.NativeFile, piece_bytes: int) -> Iterator[pa.RecordBatch]: ...

    def read_pieces(self, file: io.BufferedIOBase, piece_bytes: int) -> Iterator[StoredRows]:
        for batch in self._read_batches(as_arrow_file(file), piece_bytes):
            yield batch.select(self.schema.names).columns


def as_arrow_file(file: io.BufferedIOBase) -> pa.NativeFile:
    """Wrap a Python file for Arrow's readers, which are faster on bytes in memory if they get those themselves."""
    return pa.BufferReader(file.getvalue()) if isinstance(file, io.BytesIO) else pa.PythonFile(file, "r")
