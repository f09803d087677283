"""Sources of rows, and passes over some of their columns, on threads or on a cluster."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Protocol, TypeVar

import numpy as np
import pyarrow as pa

from batchcli.core import prices, text
from batchcli.core.arrays import Ints, mask_of
from batchcli.core.arrow_types import working_type
from batchcli.core.chunk import Cells, Chunk, LazyChunk, stored_columns
from batchcli.core.column import Column
from batchcli.core.context import Context

_LARGEST_SECTION = 256 << 20
_SECTIONS_PER_SLOT = 4
# A cell that a transform adds is copied far less often than one that is read.
_CELL_BYTES, _ADDED_SHARE = 8, 4


class RowSource(Protocol):
    """Rows that can be read any number of times, a span at a time."""

    rows: int

    def chunks(self, columns: Sequence[Column], span: range, context: Context) -> Iterator[LazyChunk]:
        """Yield the rows in `span` of these columns, in the columns' types, which may be wider than those stored."""

    def block_sizes(self) -> Iterator[tuple[int, int]]:
        """Yield the row count and the rough size in bytes of each block that can be read on its own."""


class SelectedRows:
    """The rows of another source at some positions, which never descend. A position may repeat."""

    def __init__(self, source: RowSource, positions: Ints) -> None:
        self._source = source
        self._positions = positions
        self.rows = len(positions)

    def block_sizes(self) -> Iterator[tuple[int, int]]:
        start = 0
        for rows, size in self._source.block_sizes():
            first, stop = self._positions.searchsorted([start, start + rows])
            yield int(stop - first), size
            start += rows

    def chunks(self, columns: Sequence[Column], span: range, context: Context) -> Iterator[LazyChunk]:
        if not span:
            return
        positions = self._positions[span.start : span.stop]
        start = int(positions[0])
        for lazy in self._source.chunks(columns, range(start, positions[-1] + 1), context):
            first, stop = positions.searchsorted([start, start + lazy.rows])
            yield from _take_rows(lazy, positions[first:stop] - start)
            start += lazy.rows


def _take_rows(lazy: LazyChunk, positions: Ints) -> Iterator[LazyChunk]:
    """Yield the rows of a chunk at these positions, in pieces that are no longer than the chunk."""
    if not len(positions):
        return
    mask = mask_of(positions, 0, lazy.rows)
    if np.count_nonzero(mask) == len(positions):
        yield lazy.select(mask)
        return
    cells = lazy.load().cells()
    for piece in np.split(positions, range(lazy.rows, len(positions), lazy.rows)):
        yield LazyChunk(len(piece), lazy.size, partial(_take_cells, cells, piece))


def _take_cells(columns: Sequence[Cells], rows: Ints) -> Chunk:
    return Chunk(len(rows), [replace(cells, array=cells.array.take(pa.array(rows))) for cells in columns])


Result = TypeVar("Result")


def source_bytes(source: RowSource) -> int:
    """Return the rough size of all rows as they are stored."""
    return sum(size for _, size in source.block_sizes())


def section_bytes(total: int, context: Context) -> int:
    """Return how much of `total` bytes one task of a cluster takes, so that all workers stay busy to the end."""
    assert context.cluster
    return min(_LARGEST_SECTION, total // (_SECTIONS_PER_SLOT * context.cluster.slots) + 1)


def _cut_sections(source: RowSource, most_bytes: int) -> list[range]:
    sections = []
    start = stop = size = 0
    for block_rows, block_size in source.block_sizes():
        if size + block_size > most_bytes and stop > start:
            sections.append(range(start, stop))
            start = stop
            size = 0
        stop += block_rows
        size += block_size
    return [*sections, range(start, stop)] if stop > start else sections


def cluster_sections(source: RowSource, context: Context) -> list[range]:
    """Cut a source into spans of rows, one for each task of the cluster."""
    return _cut_sections(source, section_bytes(source_bytes(source), context))


def positioned_chunks(
    source: RowSource, columns: Sequence[Column], span: range, context: Context
) -> Iterator[tuple[int, LazyChunk]]:
    """Yield each chunk of the stored columns behind `columns`, with the position of its first row."""
    stored = stored_columns(columns)
    added_count = len(columns) - len(stored)
    start = span.start
    for lazy in source.chunks(stored, span, context):
        pieces = _split_chunk(lazy, _CELL_BYTES * added_count, context) if added_count > 1 else [lazy]
        for piece in pieces:
            yield start, piece
            start += piece.rows


def _split_chunk(lazy: LazyChunk, added_bytes: int, context: Context) -> Iterator[LazyChunk]:
    """Yield a chunk in pieces that still fit a task's memory once transforms have added so much to each row."""
    lazy = replace(lazy, size=lazy.size + added_bytes * lazy.rows // _ADDED_SHARE)
    count = min(-(-lazy.size // context.chunk_size(1, 2)), lazy.rows)
    if count < 2:
        yield lazy
        return
    chunk = lazy.load()
    loaded = LazyChunk(lazy.rows, lazy.size // count, lambda: chunk)
    piece_of_row = np.arange(lazy.rows) * count // lazy.rows
    for piece in range(count):
        yield loaded.select(piece_of_row == piece)


def each_chunk(
    source: RowSource, columns: Sequence[Column], task: Callable[[int, Chunk], Result], context: Context
) -> Iterator[Result]:
    """Yield `task(first_position, chunk)` for each chunk of the stored columns, in order, computed by the workers."""
    map_span = partial(_map_span, source, columns, task)
    if not context.cluster:
        return map_span(range(source.rows), context)
    sections = cluster_sections(source, context)
    return chain.from_iterable(
        context.spread(lambda span, on_worker: list(map_span(span, on_worker)), sections)
    )


def _map_span(
    source: RowSource,
    columns: Sequence[Column],
    task: Callable[[int, Chunk], Result],
    span: range,
    context: Context,
) -> Iterator[Result]:
    """Load each chunk of `span` on the threads, and yield the results of `task(first_row, chunk)` in order."""

    def run_task(positioned: tuple[int, LazyChunk]) -> Result:
        start, lazy = positioned
        return task(start, lazy.load())

    chunks = positioned_chunks(source, columns, span, context)
    return context.map(run_task, chunks, lambda positioned: positioned[1].size)


def read_values(
    source: RowSource,
    columns: Sequence[Column],
    context: Context,
    what: str,
    reduce_chunk: Callable[[list[pa.Array]], list[pa.Array]] = list,
) -> list[pa.Array]:
    """Read whole columns into memory, and reserve room for them. `what` names them in a refusal.

    `reduce_chunk` may turn each chunk's values into smaller ones, such as their lengths, before they are kept.
    """
    empty = reduce_chunk([pa.nulls(0, working_type(column.type)) for column in columns])
    chunks = []
    size = 0
    for arrays in each_chunk(source, columns, lambda _, chunk: reduce_chunk(chunk.values()), context):
        size += sum(array.nbytes for array in arrays)
        price = prices.whole_columns(what, size)
        # What does not fit is still counted, so that the refusal can name a limit that will do.
        if context.budget.fits(price.size):
            context.budget.check(price)
            chunks.append(arrays)
    context.budget.reserve(prices.whole_columns(what, size))
    return [text.combine(pieces) for pieces in zip(*chunks, strict=True)] if chunks else empty


def row_ids_at(row_ids: Ints | None, positions: Ints) -> Ints:
    """Return the numbers in the input of the rows at these positions. `row_ids` is None where the two are equal."""
    return positions.astype(np.int64, copy=False) if row_ids is None else row_ids[positions]
