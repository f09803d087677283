"""A fast path: small Parquet files that have one schema share one reader, since each reader has a high cost.

It has no rules of its own. The schema is interpreted once, by `ParquetFile`'s code. Files that give any reason to name
one of them, such as an error or a note, are each read by a `ParquetFile` of their own.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from copy import copy
from functools import partial
from itertools import accumulate, chain
from typing import NamedTuple, Self

import pyarrow as pa
import pyarrow.parquet as pq

from batchcli.core.chunk import LazyChunk, clip_to_span
from batchcli.core.column import Column
from batchcli.core.context import Context
from batchcli.core.errors import BatchcliError, InputError
from batchcli.formats.parquet import (
    SUDDEN_ROW_BYTES,
    ParquetFile,
    list_leaves,
    measure_row_groups,
    open_parquet,
)
from batchcli.formats.typed.reader import Placed
from batchcli.formats.typed.schema_metadata import drop_pandas_metadata, find_range_index
from batchcli.runtime.storage.origin import Origin, reading

# However few its rows, a decoded file takes some memory for each column until the task has joined it to the others.
_MOST_FILES_IN_A_TASK = 128
_MOST_ARRAYS_IN_A_TASK = 4096
# A task gives up if its files decode to so many times the size that their footers suggest.
_MOST_GROWTH = 4


class _SmallFile(NamedTuple):
    origin: Origin
    rows: int
    size: int  # the rough bytes of its decoded rows


class _Layout(NamedTuple):
    """All that two files must have in common for one reader to serve both."""

    leaves: pq.ParquetSchema
    schema: pa.Schema  # without pandas' metadata, which has each file's own row count

    def matches(self, other: Self) -> bool:
        return bool(
            self.leaves.equals(other.leaves) and self.schema.equals(other.schema, check_metadata=True)
        )


class SmallParquetFiles(ParquetFile):
    """An open Parquet file, together with as many of the files after it as are small and have its layout.

    It is a `FileRun`.
    """

    def __init__(self, first: ParquetFile, following: Iterable[Origin], context: Context) -> None:
        vars(self).update(vars(first))
        self.notes = []
        self.columns = []
        self._take_files(list(self._find_alike(chain([self._origin], following), context)))

    def _take_files(self, files: Sequence[_SmallFile]) -> None:
        self._files = files
        self._starts = list(accumulate((file.rows for file in files), initial=0))
        self.rows = self._starts[-1]
        self.file_count = len(files)

    def _find_alike(self, origins: Iterable[Origin], context: Context) -> Iterator[_SmallFile]:
        """Yield the files until one is large, damaged, or unlike the first.

        This thread reads all the footers. The steps are so short that several threads would only wait for the GIL.
        """
        # Each file has its own dictionaries, which take a pass over all the files to merge.
        if any("dictionary<" in str(type) for type in self.schema.types):
            return
        most_bytes = min(context.chunk_size(1), SUDDEN_ROW_BYTES)
        first_layout = None
        for origin in origins:
            found = self._read_footer(origin, most_bytes)
            if found is None:
                return
            file, layout = found
            first_layout = first_layout or layout
            if not layout.matches(first_layout):
                return
            yield file

    def _read_footer(self, origin: Origin, most_bytes: int) -> tuple[_SmallFile, _Layout] | None:
        """Return a file's totals and its layout, or None if it is large, is damaged, or has a pandas index."""
        if origin.size > most_bytes or origin.is_remote:
            return None
        try:
            with open_parquet(_load(origin), self._int96_unit) as file:
                groups = measure_row_groups(file.metadata)
                leaves = list_leaves(file.metadata)
                schema = file.schema_arrow
        except InputError:
            return None
        rows = sum(group_rows for group_rows, _ in groups)
        size = sum(group_size for _, group_size in groups)
        if size > most_bytes or find_range_index(schema, rows):
            return None
        return _SmallFile(origin, rows, size), _Layout(leaves, drop_pandas_metadata(schema))

    def part(self, start: int, stop: int) -> Self:
        part = copy(self)
        part._take_files(self._files[start:stop])
        part.name = self._files[start].origin.name
        part.notes = []
        return part

    def _choose_int96_unit(self, context: Context) -> None:
        super()._choose_int96_unit(context)
        if self._int96_unit != "ns":
            raise InputError(f"{self.name}: each file must choose its own unit of time")

    def block_sizes(self) -> Iterator[tuple[int, int]]:
        return ((file.rows, file.size) for file in self._files)

    def batches(self, positions: Sequence[int], span: range, context: Context) -> Iterator[Placed]:
        tasks = self._divide(span, context)
        batches = context.map(partial(self._read_together, positions, context), tasks)
        return zip((self._starts[task.start] for task in tasks), batches, strict=True)

    def chunks(self, columns: Sequence[Column], span: range, context: Context) -> Iterator[LazyChunk]:
        tasks = self._divide(span, context)
        load = partial(self._load_chunk, columns, context)
        # A single task is not worth handing to another thread.
        chunks = context.map(load, tasks) if len(tasks) > 1 else map(load, tasks)
        for task, lazy in zip(tasks, chunks, strict=True):
            if lazy:
                yield from clip_to_span(span, [(self._starts[task.start], lazy)])
            else:
                yield from self._read_apart(task, columns, span, context)

    def _divide(self, span: range, context: Context) -> list[range]:
        """Return the positions of the files that hold these rows, in one range for each task."""
        if not span:
            return []
        start = bisect_right(self._starts, span.start) - 1
        stop = bisect_left(self._starts, span.stop)
        most_files = min(_MOST_FILES_IN_A_TASK, max(_MOST_ARRAYS_IN_A_TASK // self._array_count, 1))
        most_bytes = context.chunk_size(1)
        tasks = []
        size = 0
        for position in range(start, stop):
            size += self._files[position].size
            if position - start == most_files or (size > most_bytes and position > start):
                tasks.append(range(start, position))
                start = position
                size = self._files[position].size
        return [*tasks, range(start, stop)]

    def _load_chunk(self, columns: Sequence[Column], context: Context, task: range) -> LazyChunk | None:
        """Return all rows of a task's files, already converted, or None if anything is amiss with one of them."""
        positions = self.positions_of(columns)
        with suppress(BatchcliError, pa.ArrowException):
            batch = self._read_together(positions or [0], context, task)
            chunk = self.make_chunk(batch, columns, positions, self._starts[task.start])
            return LazyChunk(chunk.rows, batch.nbytes, lambda: chunk)
        return None

    def _read_together(self, positions: Sequence[int], context: Context, task: range) -> pa.RecordBatch:
        """Decode these columns of a task's files into one batch. Raise an error if they take too much memory."""
        leaves, order = self._choose_leaves(positions)
        is_nested = any(pa.types.is_nested(self.schema[position].type) for position in positions)
        bytes_left = _MOST_GROWTH * context.chunk_size(1)
        batches = []
        for file in self._files[task.start : task.stop]:
            # No text is longer than its whole file, but a list may be, since runs of items are stored as counts.
            longest_row = SUDDEN_ROW_BYTES if is_nested else max(file.size, 1)
            batch_rows = max(context.budget.room // (2 * context.threads * longest_row), 1)
            rows = 0
            for batch in self._decode(file, leaves, batch_rows):
                batches.append(batch)
                rows += len(batch)
                bytes_left -= batch.get_total_buffer_size()
                if bytes_left < 0:
                    raise InputError(f"{file.origin.name}: it is too large to be read with other files")
            if rows != file.rows:
                raise self._wrong_row_count(rows)
        if not batches:
            return pa.RecordBatch.from_pylist([], self.schema).select(positions)
        return pa.concat_batches(batches).select(order)

    def _decode(self, file: _SmallFile, leaves: list[int], batch_rows: int) -> Iterator[pa.RecordBatch]:
        """Yield these leaves of a file, at most `batch_rows` rows at a time."""
        with open_parquet(_load(file.origin), self._int96_unit) as opened:
            if file.rows <= batch_rows:
                # One call is quicker than a loop.
                yield from opened.read_all(leaves, use_threads=False).to_batches()
            else:
                groups = range(opened.num_row_groups)
                yield from opened.iter_batches(batch_rows, groups, leaves, use_threads=False)

    def _read_apart(
        self, task: range, columns: Sequence[Column], span: range, context: Context
    ) -> Iterator[LazyChunk]:
        """Yield the rows in `span` of a task's files, each read by a reader of its own."""
        for position in task:
            start, stop = self._starts[position : position + 2]
            own_span = range(max(span.start, start) - start, min(span.stop, stop) - start)
            if own_span:
                reader = ParquetFile(self.format, self._files[position].origin, self.options, context)
                if self.logical_fields:
                    reader.take_types_of(list(self.logical_fields.values()))
                yield from reader.chunks(columns, own_span, context)


def _load(origin: Origin) -> Origin:
    """Return a small file as a copy in memory, so that Arrow need not read each column with a call of its own."""
    with reading(origin.name), origin.open_for_arrow() as file:
        content = file.read(origin.size)
    if not content.startswith(b"PAR1"):
        raise InputError(f"{origin.name}: it is not a Parquet file")
    return Origin(origin.path, content, len(content))
