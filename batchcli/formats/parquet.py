"""Reads and writes Parquet."""

import io
import os
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from copy import copy
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from batchcli.core import prices
from batchcli.core.arrays import Ints
from batchcli.core.arrow_types import find_leaves, is_bytes, is_text
from batchcli.core.budget import Budget
from batchcli.core.context import Context
from batchcli.core.errors import InputError, OutputError
from batchcli.core.messages import flag, quoted, reason
from batchcli.core.table import Table
from batchcli.formats.file_names import fields_in
from batchcli.formats.input_options import InputOptions
from batchcli.formats.output_options import OutputOptions
from batchcli.formats.reader import Note
from batchcli.formats.row_groups import RowGroupWriter
from batchcli.formats.shard import FileWriter
from batchcli.formats.typed.reader import Placed, TypedReader, place_batches
from batchcli.formats.typed.shards import (
    TableWriter,
    TypedDecoder,
    TypedEncoder,
    as_arrow_file,
    nesting_depth,
)
from batchcli.runtime.storage.origin import Origin, reading

# The most memory that a decoded page of one column takes.
_MOST_PAGE_BYTES = 3 << 20
# Each read leaves room for its rows to be this large, however small the rows before it were.
SUDDEN_ROW_BYTES = 1 << 20
_LARGEST_REMOTE_READ = 4 << 20
_MOST_READERS_OF_A_GROUP = 8
_ORDINARY_FOOTER_BYTES = 512 << 10

# The memory that the writer keeps for each row group of each column.
_FOOTER_ENTRY_BYTES = 1200
_SAMPLE_VALUES = 256
_ROW_GROUP_BYTES = 64
# A dictionary page ends at about 1 MB, so it has fewer entries than this can number.
_DICTIONARY_INDEX_BITS = 20
# The most that the writer is given at a time.
_WRITE_VALUES = 1 << 14
_WRITE_BYTES = 2 << 20


class ParquetFile(TypedReader):
    """Parquet stores a column for each leaf: a field that has no fields within it, at any depth."""

    kept_column_bytes = 1000
    # Nearly all of this is Arrow's reader.
    working_column_bytes = 7000

    def __init__(self, format: str, origin: Origin, options: InputOptions, context: Context) -> None:
        self.format = format
        self._origin = origin
        self._int96_unit = "ns"
        self._hold_footer(context.budget)
        # A parsed footer is large, and there may be many files, so only a few facts are kept from it.
        with self._open() as file:
            footer = file.metadata
            self._group_sizes = measure_row_groups(footer)
            # Some writers leave the footer's own row count at 0.
            rows = sum(group_rows for group_rows, _ in self._group_sizes)
            super().__init__(origin.name, _read_schema(file), rows, options)
            leaves = list(list_leaves(footer))
            self._int96_leaves = [
                number for number, leaf in enumerate(leaves) if leaf.physical_type == "INT96"
            ]
            self._interval_paths = [leaf.path for leaf in leaves if leaf.logical_type.type == "INTERVAL"]
            self._page_bytes = self._measure_pages(footer)

    def take_types_of(self, delta_fields: Sequence[pa.Field]) -> None:
        """Read the columns in the types that a Delta table's log gives them. Its timestamps are in microseconds."""
        self.logical_fields = {field.name: field for field in delta_fields}
        self._int96_unit = "us"

    def _open(self, remote_read_bytes: int = 0) -> AbstractContextManager[pq.ParquetReader]:
        return open_parquet(self._origin, self._int96_unit, remote_read_bytes)

    def _hold_footer(self, budget: Budget) -> None:
        """Reserve memory for a large footer. It has an entry for each column of each row group."""
        origin = self._origin
        if origin.size < _ORDINARY_FOOTER_BYTES:
            return
        with reading(origin.name), origin.open_stored(reads_ahead=False) as file:
            file.seek(-8, os.SEEK_END)
            size, magic = struct.unpack("<I4s", file.read(8))
        if magic == b"PAR1" and _ORDINARY_FOOTER_BYTES < size < origin.size:
            budget.reserve(prices.parquet_footer(origin.name, size))

    def scan(self, context: Context) -> None:
        """Describe the columns, after choosing the unit for any INT96 timestamps.

        Note intervals that Arrow can't read.
        """
        if len(self._leaf_positions()) * _MOST_PAGE_BYTES > context.budget.work // 4:
            context.budget.reserve(prices.parquet_pages(self.name, self._page_bytes))
        if self._int96_leaves and self._int96_unit == "ns":
            self._choose_int96_unit(context)
        for path in self._interval_paths:
            message = (
                "Arrow has no such interval, so it is read as its 12 bytes: months, days and milliseconds"
            )
            self.notes.append(Note(f"column {quoted(path)}: {message}"))
        super().scan(context)
        if self._int96_leaves and self._int96_unit == "ns":
            for position in np.unique(self._leaf_positions()[self._int96_leaves]).tolist():
                column = self.columns[position]
                self.columns[position] = replace(column, is_int96=not column.is_forced)

    def _measure_pages(self, footer: pq.FileMetaData) -> int:
        """Return what the reader holds of all columns at once: of each, a page stored and decoded, and a dictionary."""
        if not self._group_sizes:
            return 0
        largest = footer.row_group(int(np.argmax([size for _, size in self._group_sizes])))
        leaf_sizes = (largest.column(leaf).total_uncompressed_size for leaf in range(footer.num_columns))
        return sum(min(3 * leaf_size, _MOST_PAGE_BYTES) for leaf_size in leaf_sizes)

    def _leaf_positions(self) -> Ints:
        """Return for each leaf the position of the column that it is part of."""
        return np.repeat(np.arange(len(self.schema)), [_count_leaves(field.type) for field in self.schema])

    def _choose_leaves(self, positions: Sequence[int]) -> tuple[list[int], list[int]]:
        """Return the leaves to read for these columns, and where each column is among those that Arrow then gives."""
        # Arrow gives each column once, in the file's order.
        distinct = sorted(set(positions))
        # Leaves are picked by number, because a name may be repeated, or be the path of another column's field.
        leaves = np.flatnonzero(np.isin(self._leaf_positions(), distinct)).tolist()
        return leaves, np.searchsorted(distinct, positions).tolist()

    def _choose_int96_unit(self, context: Context) -> None:
        """Read the old INT96 timestamps in microseconds, if some are beyond the range of nanoseconds.

        Nanoseconds reach only from 1677 to 2262, and Arrow silently wraps other dates around.
        """
        has_wrapped = False
        with_nanoseconds = set()
        for name, nanoseconds, microseconds in self._read_int96_both_ways(context):
            if (nanoseconds // 1000 != microseconds).any():
                has_wrapped = True
            if (nanoseconds != microseconds * 1000).any():
                with_nanoseconds.add(name)
        if not has_wrapped:
            return
        self._int96_unit = "us"
        with self._open() as file:
            self.schema = _read_schema(file)
        cause = "the file has dates that nanoseconds can't reach"
        for name in sorted(with_nanoseconds):
            self.notes.append(
                Note(f"column {quoted(name)} is read in microseconds, and loses digits: {cause}")
            )

    def _read_int96_both_ways(self, context: Context) -> Iterator[tuple[str, Ints, Ints]]:
        """Yield, for each batch of each INT96 leaf, its column's name and its values in nano- and in microseconds."""
        positions = [position for position, field in enumerate(self.schema) if "timestamp" in str(field.type)]
        microsecond_file = copy(self)
        microsecond_file._int96_unit = "us"
        nano_batches = self.batches(positions, range(self.rows), context)
        micro_batches = microsecond_file.batches(positions, range(self.rows), context)
        for (_, nano_batch), (_, micro_batch) in zip(nano_batches, micro_batches, strict=True):
            for index, name in enumerate(nano_batch.schema.names):
                nano_leaves = find_leaves(nano_batch.column(index), pa.types.is_timestamp)
                micro_leaves = find_leaves(micro_batch.column(index), pa.types.is_timestamp)
                for nano_leaf, micro_leaf in zip(nano_leaves, micro_leaves, strict=True):
                    # Only an INT96 leaf changes its type with the unit that is asked for.
                    if nano_leaf.type != micro_leaf.type:
                        yield name, _to_ticks(nano_leaf), _to_ticks(micro_leaf)

    def block_sizes(self) -> Iterator[tuple[int, int]]:
        # A row group can't be entered midway. But where groups are few, it pays to divide them all the same,
        # since decoding a group's start again is less than the rest of the work.
        divides_groups = len(self._group_sizes) < _MOST_READERS_OF_A_GROUP
        for rows, size in self._group_sizes:
            count = min(_MOST_READERS_OF_A_GROUP, size // self.chunk_size + 1) if divides_groups else 1
            for block_rows in np.diff(np.arange(count + 1) * rows // count).tolist():
                yield block_rows, size // count

    def batches(self, positions: Sequence[int], span: range, context: Context) -> Iterator[Placed]:
        """Yield batches of these columns, each with its first row's number, from the row group in which `span`
        starts.
        """
        group_starts = np.cumsum([0, *(rows for rows, _ in self._group_sizes)])
        first_group = int(group_starts[:-1].searchsorted(span.start, "right")) - 1 if span.start else 0
        leaves, order = self._choose_leaves(positions)
        wanted_bytes = context.chunk_size(len(positions), 2)
        row_bytes = max((size // rows + 1 for rows, size in self._group_sizes if rows), default=1)
        batch_rows = max(1, wanted_bytes // row_bytes)
        has_fixed_width = all(_has_fixed_width(self.schema[position].type) for position in positions)
        remote_read_bytes = min(_LARGEST_REMOTE_READ, context.budget.work // (4 * max(len(leaves), 1)))
        with self._open(remote_read_bytes) as file:
            batches = file.iter_batches(
                # Text and lists may be of any length, so their reads start at one row and adapt from there.
                batch_rows if has_fixed_width else 1,
                range(first_group, file.num_row_groups),
                column_indices=leaves,
                use_threads=context.threads > 1 and not self._origin.is_remote,
            )
            if not has_fixed_width:
                batches = _adapt_batch_size(batches, file, batch_rows, wanted_bytes, context.budget)
            yield from place_batches(
                (batch.select(order) for batch in batches), int(group_starts[first_group])
            )


@contextmanager
def open_parquet(origin: Origin, int96_unit: str, remote_read_bytes: int = 0) -> Iterator[pq.ParquetReader]:
    """Open a file with Arrow, and report any error in reading it as an `InputError`."""
    try:
        with origin.open_for_arrow() as source:
            # `pq.ParquetFile` wraps this reader, and would index the paths of all leaves each time.
            file = pq.ParquetReader()
            file.open(
                source,
                # The defaults hold a whole row group in memory, and ignore the pages' checksums.
                pre_buffer=False,
                buffer_size=max(1 << 16, remote_read_bytes if origin.is_remote else 0),
                page_checksum_verification=True,
                coerce_int96_timestamp_unit=int96_unit,
                arrow_extensions_enabled=True,
            )
            yield file
    except MemoryError:
        raise
    except (OSError, UnicodeDecodeError, pa.ArrowException) as error:
        raise InputError(f"{origin.name}: {_describe_read_error(error)}") from error


def list_leaves(footer: pq.FileMetaData) -> pq.ParquetSchema:
    """Return `footer.schema`, without the reference cycle by which that would keep the footer in memory."""
    return pq.ParquetSchema(footer)


def measure_row_groups(footer: pq.FileMetaData) -> list[tuple[int, int]]:
    """Return the rows and the rough decoded bytes of each row group."""
    # Encoded pages can be far smaller than the values in them.
    least_row_bytes = 8 * footer.num_columns
    groups = map(footer.row_group, range(footer.num_row_groups))
    return [
        (group.num_rows, max(group.total_byte_size, least_row_bytes * group.num_rows, 1)) for group in groups
    ]


def _adapt_batch_size(
    batches: Iterator[pa.RecordBatch],
    reader: pq.ParquetReader,
    most_rows: int,
    wanted_bytes: int,
    budget: Budget,
) -> Iterator[pa.RecordBatch]:
    """Yield batches of about `wanted_bytes`, setting the size of each of the reader's reads from the read before.

    The footer does not say how long text and lists are, or where the long ones lie. So each read stays short enough
    to bear a run of far longer rows, and short reads are joined.
    """
    most_rows = min(most_rows, max(1, budget.room // SUDDEN_ROW_BYTES))
    pending = []
    pending_bytes = 0
    for batch in batches:
        has_dictionaries = "dictionary<" in str(batch.schema.types)
        # Each read brings a whole dictionary, however few its rows, so a shorter read would save none of that.
        size = batch.get_total_buffer_size() - (_measure_dictionaries(batch) if has_dictionaries else 0)
        fitting_rows = len(batch) * wanted_bytes // max(size, 1)
        reader.set_batch_size(max(1, min(most_rows, 16 * len(batch), fitting_rows)))
        pending.append(batch)
        pending_bytes += size
        # Batches with different dictionaries can't always be joined.
        if pending_bytes >= wanted_bytes // 2 or has_dictionaries:
            yield pending[0] if len(pending) == 1 else pa.concat_batches(pending)
            pending = []
            pending_bytes = 0
    if pending:
        yield pa.concat_batches(pending)


def _has_fixed_width(type: pa.DataType) -> bool:
    """Whether each row takes the same room once it is read. A row of a dictionary column is just an index."""
    return bool(pa.types.is_primitive(type) or pa.types.is_dictionary(type))


def _measure_dictionaries(batch: pa.RecordBatch) -> int:
    """Return the bytes of a batch's dictionaries, at any depth of nesting."""
    leaves = (leaf for column in batch.columns for leaf in find_leaves(column, pa.types.is_dictionary))
    return sum(leaf.dictionary.get_total_buffer_size() for leaf in leaves)


def _describe_read_error(error: Exception) -> str:
    if isinstance(error, OSError) and error.errno:
        return f"can't read it: {reason(error)}"
    if "magic bytes" in str(error) or "file size is" in str(error):
        return "the Parquet file is cut short: its footer is missing; copy or write it again"
    return f"the Parquet file is damaged, or uses something that Arrow can't read ({reason(error)})"


def _read_schema(file: pq.ParquetReader) -> pa.Schema:
    """Return the schema as a cluster's workers will see it. On the way there, the entries of a map lose their name."""
    schema = file.schema_arrow
    return pa.ipc.read_schema(schema.serialize()) if any(type.num_fields for type in schema.types) else schema


def _count_leaves(type: pa.DataType) -> int:
    if isinstance(type, pa.BaseExtensionType):
        return _count_leaves(type.storage_type)
    if not type.num_fields:
        return 1
    return sum(_count_leaves(type.field(index).type) for index in range(type.num_fields))


def _to_ticks(timestamps: pa.Array) -> Ints:
    ticks: Ints = timestamps.drop_null().cast(pa.int64()).to_numpy()
    return ticks


class ParquetEncoder(TypedEncoder):
    def __init__(self, table: Table, options: OutputOptions, context: Context) -> None:
        super().__init__(table, options, context)
        types = self._schema.types
        leaf_count = sum(map(_count_leaves, types))
        # A folder of shards, or a name with fields in it, means several files, which are written at once.
        writer_count = context.budget.threads if options.output or fields_in(options.file or "") else 1
        context.budget.reserve(prices.parquet_writers(leaf_count, writer_count))
        self.bytes_per_segment = _FOOTER_ENTRY_BYTES * leaf_count

        leaves = _find_parquet_leaves(self._schema)
        self._paths = [leaf.path for leaf in leaves]
        # Floats seldom repeat and are seldom filtered on, so they get neither a dictionary nor statistics.
        # Nor do the bytes of carried files.
        file_content_paths = {f"{column.name}.bytes" for column in self._columns if column.is_reference}
        indexed_leaves = [
            leaf
            for leaf in leaves
            if leaf.physical_type not in ("FLOAT", "DOUBLE") and leaf.path not in file_content_paths
        ]
        self._dictionary_paths = [leaf.path for leaf in indexed_leaves]
        # Statistics repeat a column's least and greatest text, which would leave no close bound for --max-bytes.
        self._statistics_paths = [
            leaf.path
            for leaf in indexed_leaves
            if not (table.byte_cap and leaf.physical_type == "BYTE_ARRAY")
        ]
        self._row_group_bytes = _ROW_GROUP_BYTES + sum(map(_column_chunk_bytes, leaves))
        self._float_positions = [
            position for position, type in enumerate(types) if pa.types.is_floating(type)
        ]
        self._integer_positions = [
            position for position, type in enumerate(types) if pa.types.is_integer(type)
        ]

    def writer(self, context: Context | None = None) -> FileWriter:
        return RowGroupWriter(self, context)

    def make_opener(self, first: pa.Table, size: int) -> Callable[[pa.NativeFile], TableWriter]:
        ids = {
            self._schema[position].name
            for position in self._integer_positions
            if _looks_like_ids(first.column(position))
        }
        return partial(
            pq.ParquetWriter,
            schema=first.schema,
            compression=self._choose_codecs(first),
            use_dictionary=[path for path in self._dictionary_paths if path not in ids],
            write_statistics=self._statistics_paths,
            write_batch_size=_choose_write_batch_size(len(first), size),
            write_page_checksum=True,
            # A page index holds offsets, which `RowGroupWriter` does not move when it joins the segments.
            write_page_index=False,
        )

    def slot_bits(self, type: pa.DataType, column_type: pa.DataType) -> int:
        """Return the most bits that one value takes in a Parquet page, with its levels and its dictionary index."""
        depth = nesting_depth(column_type)
        # Definition and repetition levels, each with a bit for the headers of its runs.
        levels = (2 * depth + 1).bit_length() + 1 + (depth.bit_length() + 1 if depth else 0)
        if pa.types.is_nested(type) or pa.types.is_null(type):
            # An empty or missing list still has levels in each of its leaves.
            return levels * _count_leaves(type)
        if pa.types.is_boolean(type):
            return levels + 2
        if type in (pa.float32(), pa.float64()):
            return levels + int(type.bit_width)
        width = 32 if is_text(type) or is_bytes(type) else max(int(type.bit_width), 32)
        return levels + width + _DICTIONARY_INDEX_BITS

    def segment_overhead(self) -> int:
        return self._row_group_bytes

    def _choose_codecs(self, table: pa.Table) -> str | dict[str, str]:
        """Return the codec, or one for each leaf: a long column of floats that Snappy can't shrink gets none."""
        if self._codec != "snappy" or len(table) <= 4 * _SAMPLE_VALUES:
            return self._codec or "none"
        codecs = dict.fromkeys(self._paths, "snappy")
        for position in self._float_positions:
            if _is_noise(table.column(position).chunk(0)):
                codecs[self._schema[position].name] = "none"
        return codecs


def _column_chunk_bytes(leaf: pq.ColumnSchema) -> int:
    """Return the most that a leaf's page headers and footer entry take in a row group, with their statistics."""
    return int(400 + len(leaf.path.encode()) + 8 * leaf.length + 20 * leaf.max_definition_level)


def _choose_write_batch_size(rows: int, size: int) -> int:
    """Return how many values the writer should take at a time, for so many rows of `size` bytes in all.

    A page ends only between such runs of values, and the writer holds several copies of a page.
    """
    if size <= _WRITE_BYTES:
        return _WRITE_VALUES
    return min(_WRITE_VALUES, rows * _WRITE_BYTES // size + 1)


def _is_noise(floats: pa.Array) -> bool:
    """Whether Snappy saves almost nothing on the first values."""
    width = floats.type.byte_width
    sample = floats.buffers()[1][floats.offset * width : (floats.offset + 2 * _SAMPLE_VALUES) * width]
    return len(pa.compress(sample, "snappy")) >= 0.98 * len(sample)


def _looks_like_ids(column: pa.ChunkedArray) -> bool:
    """Whether a long column's first values all differ. A dictionary of such values costs time and room."""
    is_long = len(column) > 4 * _SAMPLE_VALUES
    return is_long and len(set(column[:_SAMPLE_VALUES].to_pylist())) == _SAMPLE_VALUES


def _find_parquet_leaves(schema: pa.Schema) -> list[pq.ColumnSchema]:
    """Return the leaves that Parquet makes of a schema. Refuse a column that it can't write and read back."""
    sink = pa.BufferOutputStream()
    try:
        pq.write_metadata(schema, sink)
        return list(pq.read_metadata(pa.BufferReader(sink.getvalue())).schema)
    except MemoryError:
        raise
    except (OSError, pa.ArrowException) as error:
        if len(schema) > 1:
            # Arrow's error names no column, so each is tried alone.
            for field in schema:
                _find_parquet_leaves(pa.schema([field]))
        cause = "it nests too deeply for Parquet's readers" if "deeply" in str(error) else reason(error)
        raise OutputError(
            f"column {quoted(schema[0].name)}: Parquet can't hold its type ({cause}); "
            f"use {flag('--format arrow')}"
        ) from error


class ParquetDecoder(TypedDecoder):
    def read_heading(self, file: io.BufferedIOBase) -> object:
        return pq.read_schema(as_arrow_file(file))

    def _read_batches(self, source: pa.NativeFile, piece_bytes: int) -> Iterator[pa.RecordBatch]:
        # The defaults hold a whole row group in memory, and ignore the pages' checksums.
        file = pq.ParquetFile(source, pre_buffer=False, buffer_size=1 << 16, page_checksum_verification=True)
        for number in range(file.num_row_groups):
            group = file.metadata.row_group(number)
            # Encoded pages can be far smaller than the values in them, but a row group was written from a segment.
            size = max(group.total_byte_size, self.tuning.segment_bytes)
            rows = max(min(group.num_rows * piece_bytes // size, group.num_rows), 1)
            yield from file.iter_batches(rows, [number], use_threads=False)
