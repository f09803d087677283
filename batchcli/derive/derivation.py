"""How derived columns join a table, and where their values wait for the passes that read them."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from enum import Enum, auto
from functools import partial
from itertools import accumulate
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import xxhash

from batchcli.core import prices, text
from batchcli.core.arrays import Ints
from batchcli.core.arrow_types import recast, working_type
from batchcli.core.chunk import Cells, Chunk, LazyChunk
from batchcli.core.column import Column
from batchcli.core.context import Context
from batchcli.core.errors import InputError, OutputError
from batchcli.core.messages import flag, listed, quoted, reason
from batchcli.core.passes import RowSource, each_chunk, row_ids_at
from batchcli.core.paths import display_path, join_path
from batchcli.core.record import record
from batchcli.core.table import Table
from batchcli.runtime.storage import files
from batchcli.runtime.storage.scratch import spilling, unique_name

# Derived values stay in memory until they take this share of the room. The rest goes to temporary files.
_MEMORY_SHARE = 1 / 8
# How many rows are computed at once where no stored column sets the size of a chunk.
_ROWS_AT_ONCE = 1 << 16
_BYTES_PER_CHEAP_VALUE = 8


class Placement(Enum):
    """Where a derived column goes, unless it takes the place of a column that has its name."""

    LAST = auto()  # after the other columns, and like any of them
    FIRST = auto()  # first in files, but neither a feature nor a label unless an option names it so
    HIDDEN = auto()  # left out of the output unless an option names it


@record
class Derivation:
    """Some columns, and how to compute them. On a cluster, `compute` is pickled."""

    inputs: Sequence[Column]
    outputs: Sequence[Column]
    # From a chunk's values of `inputs` and its rows' numbers in the source, to its values of `outputs`.
    compute: Callable[[list[pa.Array], Ints], list[pa.Array]]
    placement: Placement = Placement.LAST
    is_kept: bool = True  # False where computing the values again costs less than keeping them

    def add_to(self, table: Table, context: Context) -> Table:
        """Return the table with the derived columns. Those that are kept are computed now, and only now."""
        present = {column.name for column in table.columns}
        added = [column for column in self.outputs if column.name not in present]
        names = [column.name for column in added]
        table = table.with_columns({column.name: column for column in self.outputs})
        table = replace(
            table,
            columns=[*table.columns, *added],
            needed=[*table.needed, *(column.name for column in self.inputs)],
            unnumbered=[*table.unnumbered, *(() if self.placement is Placement.LAST else names)],
            hidden=[*table.hidden, *(names if self.placement is Placement.HIDDEN else ())],
        )
        return table.apply(self._extend_source, context)

    def _extend_source(self, table: Table, context: Context) -> Table:
        if not self.is_kept:
            return replace(table, source=_ComputedRows(table.source, self, table.row_ids))
        return replace(
            table, source=_KeptRows(table.source, self.outputs, _compute_pieces(table, self, context))
        )

    def compute_chunk(self, chunk: Chunk, row_ids: Ints) -> list[pa.Array]:
        """Return the outputs in their working types, for a chunk of `inputs`."""
        arrays = []
        for column, values in zip(self.outputs, self.compute(chunk.values(), row_ids), strict=True):
            try:
                arrays.append(recast(values, working_type(column.type)))
            except pa.ArrowInvalid as error:
                raise InputError(
                    f"column {quoted(column.name)} does not fit {column.type} without loss ({reason(error)})"
                ) from error
        return arrays


@record
class _SpilledPiece:
    """The derived values of some consecutive rows, in a temporary file."""

    path: str
    schema: pa.Schema
    num_rows: int
    nbytes: int
    checksum: int

    @classmethod
    def write(cls, batch: pa.RecordBatch, folder: str) -> "_SpilledPiece":
        # A cluster may run a task twice, so each attempt has a name of its own.
        path = join_path(folder, unique_name())
        data = batch.serialize()
        with spilling(path):
            files.write_private(path, [data])
        return cls(path, batch.schema, batch.num_rows, batch.nbytes, xxhash.xxh3_64_intdigest(data))

    def read(self) -> pa.RecordBatch:
        with spilling(self.path):
            data = files.read(self.path)
        if xxhash.xxh3_64_intdigest(data) != self.checksum:
            raise OutputError(
                f"{display_path(self.path)}: the temporary file has changed since it was written",
                f"check that disk, or name another with {flag('--temp-dir')}",
            )
        return pa.ipc.read_record_batch(pa.py_buffer(data), self.schema)


_Piece: TypeAlias = pa.RecordBatch | _SpilledPiece


def _compute_pieces(table: Table, derivation: Derivation, context: Context) -> list[_Piece]:
    """Compute the columns in one pass. A cluster's workers write their pieces to a folder that they share."""
    folder = context.scratch.new_folder() if context.cluster else None
    compute = partial(_compute_piece, derivation, table.row_ids, folder)
    computed = each_chunk(table.source, derivation.inputs, compute, context)
    if table.is_stream:
        return list(computed)
    context.begin("computing columns", table.rows, "rows")
    names = listed(column.name for column in derivation.outputs)
    room = int(context.budget.room * _MEMORY_SHARE * context.tuning.kept_share)
    pieces = []
    for piece in computed:
        if isinstance(piece, pa.RecordBatch):
            room -= piece.nbytes
            if room >= 0 and context.budget.fits(piece.nbytes):
                context.budget.reserve(prices.derived_values(names, piece.nbytes))
            else:
                folder = folder or context.scratch.new_folder()
                piece = _SpilledPiece.write(piece, folder)
        pieces.append(piece)
        context.advance(piece.num_rows)
    return pieces


def _compute_piece(
    derivation: Derivation, all_ids: Ints | None, folder: str | None, start: int, chunk: Chunk
) -> _Piece:
    row_ids = row_ids_at(all_ids, np.arange(start, start + chunk.rows))
    names = [column.name for column in derivation.outputs]
    batch = pa.RecordBatch.from_arrays(derivation.compute_chunk(chunk, row_ids), names)
    return batch if folder is None else _SpilledPiece.write(batch, folder)


class _KeptRows:
    """A source's rows, with columns that have been computed already."""

    def __init__(self, source: RowSource, derived: Sequence[Column], pieces: Sequence[_Piece]) -> None:
        self._source = source
        self._derived = {column.name for column in derived}
        self._pieces = pieces
        self._starts = list(accumulate((piece.num_rows for piece in pieces), initial=0))
        self.rows = source.rows

    def block_sizes(self) -> Iterator[tuple[int, int]]:
        start = 0
        for rows, size in self._source.block_sizes():
            yield rows, size + self._bytes_in(range(start, start + rows))
            start += rows

    def chunks(self, columns: Sequence[Column], span: range, context: Context) -> Iterator[LazyChunk]:
        stored = [column for column in columns if column.name not in self._derived]
        if len(stored) == len(columns):
            yield from self._source.chunks(columns, span, context)
            return
        if stored:
            stored_chunks = self._source.chunks(stored, span, context)
        else:
            stored_chunks = (_without_columns(len(rows)) for _, rows in self._overlaps(span))
        start = span.start
        for lazy in stored_chunks:
            rows = range(start, start + lazy.rows)
            complete = lazy.then(partial(self._add_derived, columns, rows))
            yield replace(complete, size=lazy.size + self._bytes_in(rows))
            start = rows.stop

    def _overlaps(self, span: range) -> Iterator[tuple[_Piece, range]]:
        """Yield each piece that has some of these rows, with their positions in that piece."""
        for number in range(bisect_right(self._starts, span.start) - 1, bisect_left(self._starts, span.stop)):
            start, stop = self._starts[number : number + 2]
            if rows := range(max(span.start, start) - start, min(span.stop, stop) - start):
                yield self._pieces[number], rows

    def _bytes_in(self, span: range) -> int:
        return sum(piece.nbytes * len(rows) // piece.num_rows for piece, rows in self._overlaps(span))

    def _add_derived(self, columns: Sequence[Column], span: range, chunk: Chunk) -> Chunk:
        batches = []
        for piece, rows in self._overlaps(span):
            batch = piece.read() if isinstance(piece, _SpilledPiece) else piece
            batches.append(batch.slice(rows.start, len(rows)))
        derived = {name: text.combine([batch[name] for batch in batches]) for name in self._derived}
        return _interleave(columns, chunk, derived)


class _ComputedRows:
    """A source's rows, with columns that are computed anew in each pass."""

    def __init__(self, source: RowSource, derivation: Derivation, row_ids: Ints | None) -> None:
        self._source = source
        self._derivation = derivation
        self._row_ids = row_ids
        self._derived = [column.name for column in derivation.outputs]
        self.rows = source.rows

    def block_sizes(self) -> Iterator[tuple[int, int]]:
        return self._source.block_sizes()

    def chunks(self, columns: Sequence[Column], span: range, context: Context) -> Iterator[LazyChunk]:
        stored = [column for column in columns if column.name not in self._derived]
        if len(stored) == len(columns):
            yield from self._source.chunks(columns, span, context)
            return
        if stored or self._derivation.inputs:
            stored_chunks = self._source.chunks([*stored, *self._derivation.inputs], span, context)
        else:
            starts = range(0, len(span), _ROWS_AT_ONCE)
            stored_chunks = (_without_columns(min(_ROWS_AT_ONCE, len(span) - start)) for start in starts)
        start = span.start
        for lazy in stored_chunks:
            complete = lazy.then(partial(self._add_derived, columns, len(stored), start))
            yield replace(complete, size=lazy.size + _BYTES_PER_CHEAP_VALUE * lazy.rows)
            start += lazy.rows

    def _add_derived(self, columns: Sequence[Column], stored_count: int, start: int, chunk: Chunk) -> Chunk:
        """The chunk has the stored ones among `columns`, and after them the derivation's inputs."""
        row_ids = row_ids_at(self._row_ids, np.arange(start, start + chunk.rows))
        inputs = replace(chunk, columns=chunk.columns[stored_count:])
        derived = dict(zip(self._derived, self._derivation.compute_chunk(inputs, row_ids), strict=True))
        return _interleave(columns, chunk, derived)


def _without_columns(rows: int) -> LazyChunk:
    return LazyChunk(rows, 0, partial(Chunk, rows, []))


def _interleave(columns: Sequence[Column], stored: Chunk, derived: dict[str, pa.Array]) -> Chunk:
    """Return a chunk of `columns`, taking each from `derived` if it is there, and else the next one of `stored`."""
    stored_cells = iter(stored.columns)
    cells = [
        Cells(derived[column.name], column.type) if column.name in derived else next(stored_cells)
        for column in columns
    ]
    return replace(stored, columns=cells)
