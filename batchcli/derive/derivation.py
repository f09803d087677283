"""How derived columns join a table, and where their values wait for the passes that read them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from enum import Enum, auto
from functools import partial

import numpy as np
import pyarrow as pa

from batchcli.core.arrays import Ints
from batchcli.core.arrow_types import recast, working_type
from batchcli.core.chunk import Cells, Chunk, LazyChunk
from batchcli.core.column import Column
from batchcli.core.context import Context
from batchcli.core.errors import InputError
from batchcli.core.messages import listed, quoted, reason
from batchcli.core.passes import RowSource, each_chunk, row_ids_at
from batchcli.core.record import record
from batchcli.core.table import Table
from batchcli.spill.pieces import KeptColumns, Piece, PieceKeeper, hand_over

# How many rows are computed at once where no stored column sets the size of a chunk.
_ROWS_AT_ONCE = 1 << 16
_BYTES_PER_CHEAP_VALUE = 8


class Placement(Enum):
    """Where a derived column goes, unless it takes the place of a column that has its name."""

    LAST = auto()  # after the other columns, and like any of them
    FIRST = auto()  # first in files, but neither a feature nor a label unless an option names it so
    HIDDEN = auto()  # left out of the output unless an option names it
    INSTEAD = auto()  # in the place of the input columns, which are left out unless an option names them


@record
class Derivation:
    """Some columns, and how to compute them. On a cluster, `compute` is pickled."""

    inputs: Sequence[Column]
    outputs: Sequence[Column]
    # From a chunk's values of `inputs` and its rows' numbers in the source, to its values of `outputs`.
    compute: Callable[[list[pa.Array], Ints], list[pa.Array]]
    placement: Placement = Placement.LAST
    is_kept: bool = True  # False where computing the values again costs less than keeping them
    activity: str = "computing columns"  # for the progress bar

    def add_to(self, table: Table, context: Context) -> Table:
        """Return the table with the derived columns. Those that are kept are computed now, and only now."""
        present = {column.name for column in table.columns}
        new_columns = [
            column for column in self.outputs if column.name not in present and not column.is_internal
        ]
        names = [column.name for column in new_columns]
        input_names = [column.name for column in self.inputs if not column.is_internal]
        table = table.with_columns({column.name: column for column in self.outputs})
        table = replace(
            table,
            columns=[*table.columns, *new_columns],
            needed=[*table.needed, *input_names],
            unnumbered=[*table.unnumbered, *(() if self.placement is Placement.LAST else names)],
            hidden=[
                *table.hidden,
                *(names if self.placement in (Placement.HIDDEN, Placement.INSTEAD) else ()),
            ],
        )
        if self.placement is Placement.INSTEAD:
            # The new columns take the place of the first input, and nothing takes that of the other inputs.
            first, *later_names = input_names
            table = replace(
                table, stand_ins={**table.stand_ins, first: names, **dict.fromkeys(later_names, ())}
            )
        return table.apply(self._extend_source, context)

    def _extend_source(self, table: Table, context: Context) -> Table:
        if not self.is_kept:
            return replace(table, source=_ComputedRows(table.source, self, table.row_ids))
        return replace(
            table, source=_KeptRows(table.source, self.outputs, _compute_columns(table, self, context))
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


def _compute_columns(table: Table, derivation: Derivation, context: Context) -> KeptColumns:
    """Compute the columns in one pass, on the workers."""
    keeper = PieceKeeper(listed(column.name for column in derivation.outputs), context)
    compute = partial(_compute_piece, derivation, table.row_ids, keeper.shared_folder)
    computed = each_chunk(table.source, derivation.inputs, compute, context)
    if table.is_stream:
        return KeptColumns(list(computed))
    context.begin(derivation.activity, table.rows, "rows")
    pieces = []
    for piece in computed:
        pieces.append(keeper.keep(piece))
        context.advance(piece.num_rows)
    return KeptColumns(pieces)


def _compute_piece(
    derivation: Derivation, all_ids: Ints | None, shared_folder: str | None, start: int, chunk: Chunk
) -> Piece:
    row_ids = row_ids_at(all_ids, np.arange(start, start + chunk.rows))
    names = [column.name for column in derivation.outputs]
    return hand_over(
        pa.RecordBatch.from_arrays(derivation.compute_chunk(chunk, row_ids), names), shared_folder
    )


class _KeptRows:
    """A source's rows, with columns that have been computed already."""

    def __init__(self, source: RowSource, derived: Sequence[Column], values: KeptColumns) -> None:
        self._source = source
        self._derived = {column.name for column in derived}
        self._values = values
        self.rows = source.rows

    def block_sizes(self) -> Iterator[tuple[int, int]]:
        start = 0
        for rows, size in self._source.block_sizes():
            yield rows, size + self._values.bytes_in(range(start, start + rows))
            start += rows

    def chunks(self, columns: Sequence[Column], span: range, context: Context) -> Iterator[LazyChunk]:
        """Yield the source's chunks, joined with the derived values that were computed earlier and kept."""
        stored = [column for column in columns if column.name not in self._derived]
        if len(stored) == len(columns):
            yield from self._source.chunks(columns, span, context)
            return
        if stored:
            stored_chunks = self._source.chunks(stored, span, context)
        else:
            stored_chunks = map(_without_columns, self._values.piece_sizes(span))
        start = span.start
        for lazy in stored_chunks:
            rows = range(start, start + lazy.rows)
            complete = lazy.then(partial(self._add_derived, columns, rows))
            yield replace(complete, size=lazy.size + self._values.bytes_in(rows))
            start = rows.stop

    def _add_derived(self, columns: Sequence[Column], span: range, chunk: Chunk) -> Chunk:
        return _interleave(columns, chunk, self._values.read(span))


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
        """Yield the source's chunks, joined with derived values that are computed as each chunk is loaded."""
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
