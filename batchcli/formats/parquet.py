"""Parquet."""

import io
import os
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from batchcli.core import compute as pc
from batchcli.core.arrow_types import find_leaves, is_bytes, is_text
from batchcli.core.budget import Budget
from batchcli.core.context import Context
from batchcli.core.errors import InputError, OutputError
from batchcli.core.messages import flag, format_bytes, quoted, reason
from batchcli.core.table import Table
from batchcli.formats.file_names import fields_in
from batchcli.formats.input_options import InputOptions
from batchcli.formats.output_options import OutputOptions
from batchcli.formats.reader import Note
from batchcli.formats.typed.reader import Placed, TypedReader, place_batches
from batchcli.formats.typed.segments import TableWriter
from batchcli.formats.typed.shards import TypedDecoder, TypedEncoder, as_arrow_file, nesting_depth
from batchcli.runtime.storage.origin import Origin, reading

_MOST_PAGE_BYTES = 3 << 20
_SUDDEN_ROW_BYTES = 1 << 20
_LARGEST_REMOTE_READ = 4 << 20
_MOST_READERS = 8
_ORDINARY_FOOTER, _FOOTER_COPIES = 512 << 10, 24
# What the writer takes for a column, and then for each row group of it.
_WRITER_BYTES, _ENTRY_BYTES = 7000, 1200
_SAMPLE = 256
_ROW_GROUP_BYTES = 64
# A dictionary page ends at about 1 MB, so it has fewer entries than this can number.
_DICTIONARY_INDEX_BITS = 20
_WRITE_VALUES, _WRITE_BYTES = 1 << 14, 2 << 20


class ParquetFile(TypedReader):
    # Nearly all of it is Arrow's reader.
    kept_column_bytes = 1000
    working_column_bytes = 7000

    def __init__(self, format: str, origin: Origin, options: InputOptions, context: Context) -> None:
        self.format, self._int96_unit = format, "ns"
        self._origin, self._options = origin, options
        self._hold_footer(context.budget)
        with self._open() as file:
            self._footer = file.metadata
            groups = [self._footer.row_group(at) for at in range(self._footer.num_row_groups)]
            # Some writers leave the footer's own row count at 0.
            super().__init__(origin.name, _schema_of(file), sum(group.num_rows for group in groups), options)
        # Encoded pages can be far smaller than the values in them.
        least = 8 * self._footer.num_columns
        self._groups = [(it.num_rows, max(it.total_byte_size, least * it.num_rows, 1)) for it in groups]

    def take_types_of(self, delta_fields: Sequence[pa.Field]) -> None:
        """Read the columns in the types that a Delta table's log gives them. Its timestamps are in microseconds."""
        self.logical_fields = {field.name: field for field in delta_fields}
        self._int96_unit = "us"

    def _hold_footer(self, budget: Budget) -> None:
        """It has an entry for each column of each row group, and each pass parses it anew."""
        if self._origin.size < _ORDINARY_FOOTER:
            return
        with reading(self._origin.name), self._origin.open_stored(reads_ahead=False) as file:
            file.seek(-8, os.SEEK_END)
            size, magic = struct.unpack("<I4s", file.read(8))
        if magic == b"PAR1" and _ORDINARY_FOOTER < size < self._origin.size:
            what = f"{self._origin.name}: its footer of {format_bytes(size)}"
            budget.hold_once(
                f"footer of {self._origin.name}", _FOOTER_COPIES * size, what, later=_FOOTER_COPIES * size
            )

    def scan(self, context: Context) -> None:
        self._check_pages_fit(context.budget)
        if self._int96_unit == "ns" and any(
            column.physical_type == "INT96" for column in self._footer.schema
        ):
            self._choose_int96_unit(context)
        for column in self._footer.schema:
            if column.logical_type.type == "INTERVAL":
                message = (
                    "Arrow has no such interval, so it is read as its 12 bytes: months, days and milliseconds"
                )
                self.notes.append(Note(f"column {quoted(column.path)}: {message}"))
        super().scan(context)
        if (
            any(stored := [it.physical_type == "INT96" for it in self._footer.schema])
            and self._int96_unit == "ns"
        ):
            owners = np.repeat(np.arange(len(self.schema)), [_leaf_count(it.type) for it in self.schema])
            for at in np.unique(owners[stored]).tolist():
                self.columns[at] = replace(self.columns[at], is_int96=not self.columns[at].is_forced)

    def _check_pages_fit(self, budget: Budget) -> None:
        """The reader holds a page of every column, stored and decoded, and its dictionary."""
        width = self._footer.num_columns
        if not self._groups or width * _MOST_PAGE_BYTES <= budget.work // 4:
            return
        group = self._footer.row_group(max(range(len(self._groups)), key=lambda at: self._groups[at][1]))
        size = sum(min(3 * group.column(at).total_uncompressed_size, _MOST_PAGE_BYTES) for at in range(width))
        budget.hold_once("pages", size, f"{self.name}: a page of each column")

    def block_sizes(self) -> Iterator[tuple[int, int]]:
        """A row group can't be entered midway, but decoding its start again is less than the rest of the work."""
        for rows, size in self._groups:
            count = (
                min(_MOST_READERS, size // self.chunk_size + 1) if len(self._groups) < _MOST_READERS else 1
            )
            yield from (
                (own, size // count) for own in np.diff(np.arange(count + 1) * rows // count).tolist()
            )

    def batches(self, positions: Sequence[int], span: range, context: Context) -> Iterator[Placed]:
        starts = np.cumsum([0, *(rows for rows, _ in self._groups)])
        first = int(starts[:-1].searchsorted(span.start, "right")) - 1 if span.start else 0
        # By leaf number, because a name may be repeated, or be the path of another column's field.
        owners = np.repeat(np.arange(len(self.schema)), [_leaf_count(it.type) for it in self.schema])
        stored = sorted(set(positions))
        order, find_leaves = (
            np.searchsorted(stored, positions).tolist(),
            np.flatnonzero(np.isin(owners, stored)).tolist(),
        )
        wanted_bytes = context.chunk_size(len(positions), 2)
        row_bytes = max((size // rows + 1 for rows, size in self._groups if rows), default=1)
        batch_rows = max(1, wanted_bytes // row_bytes)
        is_even = all(pa.types.is_primitive(self.schema[at].type) for at in stored)
        with self._open(
            min(_LARGEST_REMOTE_READ, context.budget.work // (4 * max(len(find_leaves), 1)))
        ) as file:
            batches = file.reader.iter_batches(
                batch_rows if is_even else 1,
                range(first, file.num_row_groups),
                column_indices=find_leaves,
                use_threads=context.threads > 1 and not self._origin.is_remote,
            )
            if not is_even:
                batches = _feeling_the_way(batches, file.reader, batch_rows, wanted_bytes, context.budget)
            yield from place_batches((batch.select(order) for batch in batches), int(starts[first]))

    def _choose_int96_unit(self, context: Context) -> None:
        """Nanoseconds reach only from 1677 to 2262, and Arrow wraps other dates round without a word."""
        positions = [at for at, field in enumerate(self.schema) if "timestamp" in str(field.type)]
        coarse = ParquetFile(self.format, self._origin, self._options, context)
        coarse._int96_unit = "us"
        wraps, finer = False, set()
        both = (it.batches(positions, range(self.rows), context) for it in (self, coarse))
        for (_, in_nanos), (_, in_micros) in zip(*both, strict=True):
            for name, *pair in zip(in_nanos.schema.names, in_nanos.columns, in_micros.columns, strict=True):
                for fine, rough in zip(*(find_leaves(it, pa.types.is_timestamp) for it in pair), strict=True):
                    if fine.type != rough.type:
                        nanos, micros = (it.drop_null().cast(pa.int64()).to_numpy() for it in (fine, rough))
                        wraps |= bool((nanos // 1000 != micros).any())
                        finer |= {name} if (nanos != micros * 1000).any() else set()
        if wraps:
            self._int96_unit = "us"
            with self._open() as file:
                self.schema = _schema_of(file)
            for name in sorted(finer):
                cause = "the file has dates that nanoseconds can't reach"
                self.notes.append(
                    Note(f"column {quoted(name)} is read in microseconds, and loses digits: {cause}")
                )

    @contextmanager
    def _open(self, remote_read: int = 0) -> Iterator[pq.ParquetFile]:
        try:
            with self._origin.open_for_arrow() as source:
                yield pq.ParquetFile(
                    source,
                    # The defaults hold a whole row group in memory, and ignore the pages' checksums.
                    pre_buffer=False,
                    buffer_size=max(1 << 16, remote_read * self._origin.is_remote),
                    page_checksum_verification=True,
                    coerce_int96_timestamp_unit=self._int96_unit,
                )
        except MemoryError:
            raise
        except (OSError, UnicodeDecodeError, pa.ArrowException) as error:
            if isinstance(error, OSError) and error.errno:
                problem = f"can't read it: {reason(error)}"
            elif "magic bytes" in str(error) or "file size is" in str(error):
                problem = "the Parquet file is cut short: its footer is missing; copy or write it again"
            else:
                problem = (
                    f"the Parquet file is damaged, or uses something that Arrow can't read ({reason(error)})"
                )
            raise InputError(f"{self._origin.name}: {problem}") from error


def _feeling_the_way(
    batches: Iterator[pa.RecordBatch], reader: Any, most_rows: int, wanted_bytes: int, budget: Budget
) -> Iterator[pa.RecordBatch]:
    """The footer does not say how long text and lists are, or where the long ones lie.

    So each read is sized by the one before, and stays short enough to bear a run of far longer rows.
    """
    most_rows = min(most_rows, max(1, budget.room // _SUDDEN_ROW_BYTES))
    pending, size = [], 0
    for batch in batches:
        own = batch.get_total_buffer_size()
        reader.set_batch_size(
            max(1, min(most_rows, 16 * len(batch), len(batch) * wanted_bytes // max(own, 1)))
        )
        pending.append(batch)
        # Differing dictionaries can't always be joined.
        if (size := size + own) >= wanted_bytes // 2 or "dictionary<" in str(batch.schema.types):
            yield pending[0] if len(pending) == 1 else pa.concat_batches(pending)
            pending, size = [], 0
    if pending:
        yield pa.concat_batches(pending)


def _schema_of(file: pq.ParquetFile) -> pa.Schema:
    """As a cluster's workers will see it: on the way there, the entries of a map lose their name."""
    schema = file.schema_arrow
    return pa.ipc.read_schema(schema.serialize()) if any(it.num_fields for it in schema.types) else schema


def _leaf_count(type: pa.DataType) -> int:
    if isinstance(type, pa.BaseExtensionType):
        return _leaf_count(type.storage_type)
    return sum(_leaf_count(type.field(at).type) for at in range(type.num_fields)) if type.num_fields else 1


class ParquetEncoder(TypedEncoder):
    def __init__(self, table: Table, options: OutputOptions, context: Context) -> None:
        super().__init__(table, options, context)
        width = sum(map(_leaf_count, self._schema.types))
        writers = context.budget.threads if options.output or fields_in(options.file or "") else 1
        context.budget.hold_columns(
            "written", width, writers * _WRITER_BYTES, f"writing {width:,} columns as Parquet"
        )
        self.bytes_per_segment = _ENTRY_BYTES * width
        # Floats seldom repeat and are seldom filtered on, so they get neither a dictionary nor statistics.
        find_leaves = _parquet_leaves(self._schema)
        self._exact_leaves = [it.path for it in find_leaves if it.physical_type not in ("FLOAT", "DOUBLE")]
        self._leaves = [it.path for it in find_leaves]
        # Statistics repeat a column's least and greatest text, which would leave no close bound on the size.
        unbounded = {
            leaf.path for leaf in find_leaves if table.byte_cap and leaf.physical_type == "BYTE_ARRAY"
        }
        self._leaves_with_statistics = [path for path in self._exact_leaves if path not in unbounded]
        self._row_group_bytes = _ROW_GROUP_BYTES + sum(map(_column_chunk_bytes, find_leaves))
        self._floats = [at for at, it in enumerate(self._schema) if pa.types.is_floating(it.type)]
        self._integers = [at for at, it in enumerate(self._schema) if pa.types.is_integer(it.type)]

    def open(self, sink: pa.NativeFile, first: pa.Table, size: int) -> TableWriter:
        identifiers = {self._schema[at].name for at in self._integers if _is_distinct(first.column(at))}
        file: TableWriter = pq.ParquetWriter(
            sink,
            first.schema,
            compression=self._codecs(first),
            use_dictionary=[path for path in self._exact_leaves if path not in identifiers],
            write_statistics=self._leaves_with_statistics,
            write_batch_size=_values_at_once(len(first), size),
            write_page_checksum=True,
        )
        return file

    def slot_bits(self, type: pa.DataType, column_type: pa.DataType) -> int:
        depth = nesting_depth(column_type)
        # Definition and repetition levels, each with a bit for the headers of its runs.
        levels = (2 * depth + 1).bit_length() + 1 + (depth.bit_length() + 1 if depth else 0)
        if pa.types.is_nested(type) or pa.types.is_null(type):
            # An empty or missing list still has levels in each of its leaves.
            return levels * _leaf_count(type)
        if pa.types.is_boolean(type):
            return levels + 2
        if type in (pa.float32(), pa.float64()):
            return levels + int(type.bit_width)
        width = 32 if is_text(type) or is_bytes(type) else max(int(type.bit_width), 32)
        return levels + width + _DICTIONARY_INDEX_BITS

    def segment_overhead(self) -> int:
        return self._row_group_bytes

    def _codecs(self, table: pa.Table) -> str | dict[str, str]:
        """Snappy finds nothing in noisy floats, so a long column whose start it can't shrink is stored as it is."""
        if self._codec != "snappy" or len(table) <= 4 * _SAMPLE:
            return self._codec or "none"
        noisy = {self._schema[at].name: "none" for at in self._floats if _is_noise(table.column(at).chunk(0))}
        return dict.fromkeys(self._leaves, "snappy") | noisy


def _column_chunk_bytes(leaf: pq.ColumnSchema) -> int:
    """Return the most that a leaf's page headers and footer entry take in a row group, with their statistics."""
    return int(400 + len(leaf.path.encode()) + 8 * leaf.length + 20 * leaf.max_definition_level)


def _values_at_once(rows: int, size: int) -> int:
    """A page ends only between such runs of values, and the writer holds several copies of a page."""
    return min(_WRITE_VALUES, rows * _WRITE_BYTES // size + 1) if size > _WRITE_BYTES else _WRITE_VALUES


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
        return list(pq.read_metadata(pa.BufferReader(sink.getvalue())).schema)
    except MemoryError:
        raise
    except (OSError, pa.ArrowException) as error:
        if len(schema) > 1:
            for field in schema:
                _parquet_leaves(pa.schema([field]))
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
