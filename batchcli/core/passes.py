"""Passes over some columns of a table, by threads or by a cluster."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Protocol, TypeVar

import numpy as np
import pyarrow as pa

from batchcli.core import text
from batchcli.core.arrays import Ints, mask_of
from batchcli.core.arrow_types import working_type
from batchcli.core.chunk import Cells, Chunk, LazyChunk, stored_for
from batchcli.core.column import Column
from batchcli.core.context import Context

_LARGEST_SECTION = 256 << 20
_SECTIONS_PER_SLOT = 4
# A whole column is joined from its pieces, and then hashed or converted.
_COLUMN_COPIES = 3
# A cell that a transform adds is copied far less often than one that is read.
_CELL_BYTES, _ADDED_SHARE = 8, 4


class RowSource(Protocol):
    rows: int

    def chunks(self, columns: Sequence[Column], span: range, context: Context) -> Iterator[LazyChunk]:
        """The rows in `span` of these columns, as their types, which may be wider than those stored."""

    def block_sizes(self) -> Iterator[tuple[int, int]]:
        """The rows and rough bytes of each block that can be read without those before it."""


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


def bytes_in(source: RowSource) -> int:
    return sum(size for _, size in source.block_sizes())


def section_bytes(total: int, context: Context) -> int:
    """The size of a cluster's task: enough of them to keep all workers busy to the end."""
    assert context.cluster
    return min(_LARGEST_SECTION, total // (_SECTIONS_PER_SLOT * context.cluster.slots) + 1)


def _sections(source: RowSource, most_bytes: int) -> list[range]:
    cuts, rows, size = [0], 0, 0
    for own_rows, own_size in source.block_sizes():
        if size + own_size > most_bytes and rows > cuts[-1]:
            cuts.append(rows)
            size = 0
        rows, size = rows + own_rows, size + own_size
    return list(filter(None, map(range, cuts, [*cuts[1:], rows])))


def cluster_sections(source: RowSource, context: Context) -> list[range]:
    return _sections(source, section_bytes(bytes_in(source), context))


def placed(
    source: RowSource, columns: Sequence[Column], span: range, context: Context
) -> Iterator[tuple[int, LazyChunk]]:
    """Each chunk of what is stored for these columns, with its first row's position."""
    start, stored = span.start, stored_for(columns)
    added_bytes = _CELL_BYTES * (len(columns) - len(stored))
    for lazy in source.chunks(stored, span, context):
        for piece in _in_pieces(lazy, added_bytes, context) if len(columns) > len(stored) + 1 else [lazy]:
            yield start, piece
            start += piece.rows


def _in_pieces(lazy: LazyChunk, added_bytes: int, context: Context) -> Iterator[LazyChunk]:
    """Where transforms add so much to each row, a chunk may outgrow a task's room."""
    lazy = replace(lazy, size=lazy.size + added_bytes * lazy.rows // _ADDED_SHARE)
    count = min(-(-lazy.size // context.chunk_size(1, 2)), lazy.rows)
    if count < 2:
        yield lazy
        return
    chunk, piece_of = lazy.load(), np.arange(lazy.rows) * count // lazy.rows
    loaded = LazyChunk(lazy.rows, lazy.size // count, lambda: chunk)
    yield from (loaded.select(piece_of == nth) for nth in range(count))


def each_chunk(
    source: RowSource, columns: Sequence[Column], task: Callable[[int, Chunk], Result], context: Context
) -> Iterator[Result]:
    """`task` gets a chunk and its first row's position. On a cluster, only its results come back."""
    over = partial(_over, source, columns, task)
    if not context.cluster:
        return over(range(source.rows), context)
    spans = cluster_sections(source, context)
    return (
        it for results in context.spread(lambda span, own: list(over(span, own)), spans) for it in results
    )


def _over(
    source: RowSource,
    columns: Sequence[Column],
    task: Callable[[int, Chunk], Result],
    span: range,
    context: Context,
) -> Iterator[Result]:
    chunks = placed(source, columns, span, context)
    return context.map(lambda it: task(it[0], it[1].load()), chunks, lambda it: it[1].size)


def read_values(
    source: RowSource,
    columns: Sequence[Column],
    context: Context,
    what: str,
    reduced: Callable[[list[pa.Array]], list[pa.Array]] = list,
) -> list[pa.Array]:
    """Whole columns in their working types, or what `reduced` makes of each chunk of them. They count as held."""
    chunks, size = [reduced([pa.nulls(0, working_type(column.type)) for column in columns])], 0
    for arrays in each_chunk(source, columns, lambda _, chunk: reduced(chunk.values()), context):
        size += _COLUMN_COPIES * sum(it.nbytes for it in arrays)
        # What does not fit is still counted, so that the refusal can name a limit that will do.
        if context.budget.fits(size):
            context.budget.require(size, what)
            chunks.append(arrays)
    context.budget.hold(size, what)
    return [text.combined(pieces) for pieces in zip(*chunks[1:] or chunks, strict=True)]


def row_ids_at(row_ids: Ints | None, positions: Ints) -> Ints:
    return positions.astype(np.int64, copy=False) if row_ids is None else row_ids[positions]
