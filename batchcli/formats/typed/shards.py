"""What Parquet and Arrow files share when batchcli writes them: they keep the input's types.

A row's fixed-width cells travel packed side by side, and a file is written in segments of bounded size, which
become its row groups or its record batches.
"""

import io
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from batchcli.core import compute as pc
from batchcli.core import prices, text
from batchcli.core.arrays import Ints, bounds_of, cut_by_size
from batchcli.core.arrow_types import (
    ARRAY_BYTES,
    as_dictionary,
    inner_types,
    is_bytes,
    is_text,
    list_parts,
    recast,
    total_row_bytes,
    working_type,
)
from batchcli.core.budget import release_freed_memory
from batchcli.core.chunk import Chunk
from batchcli.core.column import Column
from batchcli.core.context import Context
from batchcli.core.encoded import Rows
from batchcli.core.errors import OutputError
from batchcli.core.messages import flag, quoted
from batchcli.core.notes import Changes
from batchcli.core.table import Table
from batchcli.formats import FORMATS
from batchcli.formats.carried import find_references, get_sizes, read_contents, store_files
from batchcli.formats.output_options import OutputOptions
from batchcli.formats.shard import FileWriter, ShardDecoder, ShardEncoder, StoredRows
from batchcli.formats.typed.schema_metadata import make_column_metadata
from batchcli.kernel.library import is_available
from batchcli.kernel.take import move_cells
from batchcli.runtime.storage.files import Payload

# Arrow can't store deeper nesting, in a shard or in a spill file.
_DEEPEST = 63
# Segments are cut by the rows' size in memory, up to ten times their size in a file, and may be only half full.
_SEGMENT_SLACK = 20
# A reader that wants one image must read its whole segment.
_SMALLER_WITH_FILES = 4


class TableWriter(Protocol):
    """One of Arrow's writers of a file."""

    def write_table(self, table: pa.Table) -> None: ...

    def close(self) -> None: ...


def _check_nesting(columns: Sequence[Column], options: OutputOptions) -> None:
    """Refuse a column that nests more deeply than the output's format allows."""
    for column in columns:
        if column.type.num_fields and nesting_depth(column.type) > _DEEPEST:
            raise OutputError(
                f"column {quoted(column.name)} nests too deeply for {options.format} files, "
                f"whose limit is {_DEEPEST}",
                f"use {flag('--format jsonl')}",
            )


class TypedEncoder(ShardEncoder):
    """The encoded rows are one array with all the fixed-width columns, if any, and then each other column."""

    def __init__(self, table: Table, options: OutputOptions, context: Context) -> None:
        columns = [column.as_written() for column in table.layout.columns]
        self.extension = FORMATS[options.format or ""].extension
        self.segment_bytes = context.tuning.segment_bytes
        self.carries_files = bool(find_references(columns))
        if self.carries_files:
            self.segment_bytes //= _SMALLER_WITH_FILES
        self._columns = columns
        self._codec = None if options.compression == "none" else options.compression
        metadata = table.layout.metadata | make_column_metadata(columns)
        self._schema = pa.schema([column.field for column in columns], metadata or None)
        _check_nesting(columns, options)
        types = [working_type(column.type) for column in columns]
        self._packed = [position for position, type in enumerate(types) if _is_packable(type)]
        self._unpacked = [position for position, type in enumerate(types) if not _is_packable(type)]
        self._packer = _RowPacker([types[position] for position in self._packed]) if self._packed else None
        # Each block in flight has an array for each column that is not packed.
        bytes_per_column = (2 * context.budget.threads + 4) * ARRAY_BYTES
        context.budget.reserve(
            prices.wide_table(
                "gathered", len(self._unpacked), bytes_per_column, f"writing {len(types):,} columns"
            )
        )

    @abstractmethod
    def make_opener(self, first: pa.Table, size: int) -> Callable[[pa.NativeFile], TableWriter]:
        """Return what opens a file whose first segment is the table `first`, which takes `size` bytes in memory."""

    @abstractmethod
    def slot_bits(self, type: pa.DataType, column_type: pa.DataType) -> int:
        """Return the most bits that a value takes within such a column, besides its text or its children."""

    @abstractmethod
    def segment_overhead(self) -> int:
        """Return the most that the headers and padding of one row group or record batch take."""

    def encode(self, chunk: Chunk, row_ids: Ints, changes: Changes) -> list[pa.Array]:
        values = chunk.values()
        unpacked = [values[position] for position in self._unpacked]
        if not self._packer:
            return unpacked
        return [self._packer.pack([values[position] for position in self._packed]), *unpacked]

    def part(self, rows: list[pa.Array], row_ids: Ints) -> Rows:
        """Read the files that the rows refer to."""
        first = len(rows) - len(self._unpacked)
        arrays = rows[:first]
        for array, position in zip(rows[first:], self._unpacked, strict=True):
            is_reference = self._columns[position].is_reference
            arrays.append(store_files(array, read_contents(array)) if is_reference else array)
        return Rows(arrays, row_ids)

    def make_table(self, rows: list[pa.Array]) -> pa.Table:
        """Make a table of encoded rows. A file with no rows has no arrays."""
        if not rows:
            return pa.Table.from_batches([], self._schema)
        arrays = list(map(_restore_type, self._unpack(rows), self._columns))
        return pa.Table.from_batches([pa.RecordBatch.from_arrays(arrays, schema=self._schema)])

    def _unpack(self, rows: list[pa.Array]) -> list[pa.Array]:
        """Return an array for each column of encoded rows."""
        if not self._packer:
            return rows
        arrays = dict(
            zip(self._packed + self._unpacked, self._packer.unpack(rows[0]) + rows[1:], strict=True)
        )
        return [arrays[position] for position in range(len(arrays))]

    def most_row_bytes(self, rows: list[pa.Array]) -> Ints:
        bits = np.zeros(len(rows[0]), np.int64)
        for array, column in zip(self._unpack(rows), self._columns, strict=True):
            if column.is_reference:
                bits += 8 * get_sizes(array)
                array = store_files(array, pa.nulls(len(array), pa.large_binary()))
            bits += _most_bits(array, partial(self.slot_bits, column_type=column.type))
        return np.maximum((bits + 7) // 8, 1)

    def most_overhead(self, cap: int) -> int:
        """Return the most bytes, besides the rows' own, that a file of at most `cap` bytes can need."""
        empty_file_bytes = sum(map(len, self.writer().close()))
        shared_categories = [column.categories for column in self._columns if column.categories is not None]
        dictionary_bytes = sum(categories.nbytes + 16 * len(categories) for categories in shared_categories)
        segment_count = 1 + _SEGMENT_SLACK * cap // self.segment_bytes
        # Snappy can grow noise by a byte in 65, and the other codecs and Parquet's page headers by far less.
        growth = cap // 50 if self._codec else cap // 500
        return empty_file_bytes + segment_count * (self.segment_overhead() + dictionary_bytes) + growth


def nesting_depth(type: pa.DataType) -> int:
    return max((1 + nesting_depth(inner) for inner in inner_types(type)), default=0)


def _restore_type(array: pa.Array, column: Column) -> pa.Array:
    """Convert an array from its working type to its column's own, with the dictionary that all shards share."""
    if column.categories is None:
        return recast(array, column.type)
    codes = pc.index_in(array, column.categories, skip_nulls=True)
    return as_dictionary(codes, column.categories, column.type)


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
        running_bits = bounds * item_bits if isinstance(item_bits, int) else bounds_of(item_bits)[bounds]
        return slot_bits(type) + np.diff(running_bits)
    if is_text(type) or is_bytes(type):
        lengths: Ints = pc.binary_length(array).fill_null(0).to_numpy()
        return slot_bits(type) + 8 * lengths
    return slot_bits(type)


def _is_packable(type: pa.DataType) -> bool:
    """Whether each value of a type takes the same whole number of bytes."""
    if pa.types.is_boolean(type) or pa.types.is_null(type):
        return False
    return bool(pa.types.is_primitive(type) or pa.types.is_fixed_size_binary(type))


class _RowPacker:
    """Packs fixed-width columns into one value for each row, so that gathering a row costs one random access.

    A packed row is its cells' bytes, grouped by width, and then one validity bit for each cell.
    """

    def __init__(self, types: Sequence[pa.DataType]) -> None:
        self._types = types
        # The columns of each width, widest first, under the NumPy type in which they are copied.
        self._groups: dict[str, list[int]] = {}
        for column in sorted(range(len(types)), key=lambda column: -types[column].byte_width):
            width = types[column].byte_width
            # Only the bytes matter, and NumPy copies integers fastest.
            dtype = f"u{width}" if width in (1, 2, 4, 8) else f"V{width}"
            self._groups.setdefault(dtype, []).append(column)
        cell_fields = [(dtype, dtype, (len(columns),)) for dtype, columns in self._groups.items()]
        validity_bytes = -(-len(types) // 8)
        self._row_dtype = np.dtype([*cell_fields, ("valid", "u1", (validity_bytes,))], align=True)

    def pack(self, arrays: Sequence[pa.Array]) -> pa.Array:
        """Return one array in which each value is a row: the bytes of its cells, and their validity bits."""
        count = len(arrays[0])
        rows = np.empty(count, self._row_dtype)
        validity = np.full((*self._row_dtype["valid"].shape, count), 0xFF, np.uint8)
        copies = []
        for dtype, columns in self._groups.items():
            for column, target in zip(columns, rows[dtype].T, strict=True):
                array = arrays[column]
                values = np.frombuffer(array.buffers()[1], dtype, count, array.offset * array.type.byte_width)
                if array.null_count:
                    is_null = text.as_mask(array.is_null())
                    # Every bit starts as 1, so this clears the column's bit in the rows where it is null.
                    validity[column // 8] ^= is_null.view(np.uint8) << column % 8
                    # What lies under a null is arbitrary, and an Arrow file would show it.
                    values = np.where(is_null, np.zeros(1, dtype), values)
                copies.append((values, target))
        _copy_all([*copies, *zip(validity, rows["valid"].T, strict=True)])
        return text.from_matrix(rows.view(np.uint8).reshape(count, -1))

    def unpack(self, packed: pa.Array) -> list[pa.Array]:
        """Return the columns that `pack` was given."""
        rows = text.as_matrix(packed).ravel().view(self._row_dtype)
        validity = _transpose(rows["valid"])
        always_valid = np.bitwise_and.reduce(validity, axis=1).tolist()
        arrays = {}
        for dtype, columns in self._groups.items():
            for column, values in zip(columns, _transpose(rows[dtype]).view(np.uint8), strict=True):
                bit = 1 << column % 8
                bitmap = None
                if not always_valid[column // 8] & bit:
                    bitmap = pa.py_buffer(np.packbits(validity[column // 8] & bit, bitorder="little"))
                arrays[column] = pa.Array.from_buffers(
                    self._types[column], len(rows), [bitmap, pa.py_buffer(values)]
                )
        return [arrays[column] for column in range(len(arrays))]


def _transpose(cells: NDArray[Any]) -> NDArray[Any]:
    """Return a contiguous copy of a matrix with its rows and columns exchanged."""
    columns = np.empty(cells.shape[::-1], cells.dtype)
    _copy_all(list(zip(cells.T, columns, strict=True)))
    return columns


def _copy_all(copies: Sequence[tuple[NDArray[Any], NDArray[Any]]]) -> None:
    """Copy the first array of each pair into the second."""
    if is_available():
        move_cells(copies)
    else:
        for source, target in copies:
            target[:] = source


def write_in_memory(open: Callable[[pa.NativeFile], TableWriter], table: pa.Table) -> memoryview:
    """Return a whole file that holds this table."""
    sink = pa.BufferOutputStream()
    file = open(sink)
    file.write_table(table)
    file.close()
    return memoryview(sink.getvalue())


class SegmentWriter(FileWriter):
    """Collects encoded rows, and writes them whenever they fill a segment."""

    def __init__(self, encoder: TypedEncoder) -> None:
        self._encoder = encoder
        self._waiting: list[list[pa.Array]] = []
        self._waiting_bytes = 0
        self._has_segments = False

    @abstractmethod
    def _write_segment(self) -> Payload:
        """Take the rows that wait, and return whatever bytes of the file are ready."""

    @abstractmethod
    def _end_file(self) -> Payload:
        """Return the bytes that follow the last segment."""

    def add(self, part: Rows) -> Payload:
        """Add rows to those that wait, and return the bytes of the segments that they complete."""
        row_bytes: Ints = np.broadcast_to(total_row_bytes(part.arrays), len(part.row_ids))
        size = int(row_bytes.sum())
        if self._waiting_bytes + size <= self._encoder.segment_bytes:
            self._add_to_segment(part.arrays, size)
            return []
        # The rows that wait are item 0, since they can't be divided. Row n of the part is item n + 1.
        running_bytes = bounds_of(np.append(self._waiting_bytes, row_bytes))
        output: list[bytes | memoryview] = []
        for start, stop in pairwise(cut_by_size(running_bytes, self._encoder.segment_bytes)):
            if start and self._waiting:
                output += self._write_segment()
            if stop > 1:
                self._waiting.append([array[max(start - 1, 0) : stop - 1] for array in part.arrays])
            self._waiting_bytes = int(running_bytes[stop] - running_bytes[start])
        return output

    def _add_to_segment(self, arrays: list[pa.Array], size: int) -> None:
        self._waiting.append(arrays)
        self._waiting_bytes += size
        # In a wide table, the many small arrays themselves would outweigh their values.
        overhead = len(self._waiting) * len(arrays) * ARRAY_BYTES
        if len(self._waiting) > 1 and overhead > self._encoder.segment_bytes:
            self._waiting = [self._combine_waiting()]

    def flush(self) -> Payload:
        return self._write_segment() if self._waiting else []

    def close(self) -> Payload:
        if self._has_segments:
            return [*self.flush(), *self._end_file()]
        rows, size = self._take_waiting()
        table = self._encoder.make_table(rows)
        del rows
        return [write_in_memory(self._encoder.make_opener(table, size), table)]

    def _combine_waiting(self) -> list[pa.Array]:
        return [text.combine(arrays) for arrays in zip(*self._waiting, strict=True)]

    def _take_waiting(self) -> tuple[list[pa.Array], int]:
        """Remove the rows that wait, and return them with their size."""
        taken = self._combine_waiting(), self._waiting_bytes
        self._waiting = []
        self._waiting_bytes = 0
        self._has_segments = True
        return taken

    def _take_table(self) -> tuple[pa.Table, int]:
        """Remove the rows that wait, and return them as a table, with their size."""
        rows, size = self._take_waiting()
        self._release_memory()
        table = self._encoder.make_table(rows)
        del rows
        self._release_memory()
        return table, size

    def _release_memory(self) -> None:
        """Each step copies the segment, and the allocators would keep every copy.

        Segments of files are so small and so many that getting the memory back would take most of the time.
        """
        if not self._encoder.carries_files:
            release_freed_memory()


class TypedDecoder(ShardDecoder):
    """Reads Parquet or Arrow shards back. The stored rows are the schema's columns, in the file's own layout."""

    @abstractmethod
    def _read_batches(self, source: pa.NativeFile, piece_bytes: int) -> Iterator[pa.RecordBatch]:
        """Yield a shard's rows in batches of about this size."""

    def read_pieces(self, file: io.BufferedIOBase, piece_bytes: int) -> Iterator[StoredRows]:
        for batch in self._read_batches(as_arrow_file(file), piece_bytes):
            yield batch.select(self.schema.names).columns


def as_arrow_file(file: io.BufferedIOBase) -> pa.NativeFile:
    """Wrap a Python file for Arrow's readers, which are faster on bytes in memory if they get those themselves."""
    return pa.BufferReader(file.getvalue()) if isinstance(file, io.BytesIO) else pa.PythonFile(file, "r")
