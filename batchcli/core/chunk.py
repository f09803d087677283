"""Chunks: the consecutive rows, a few megabytes at a time, in which every source hands out its columns."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np
import pyarrow as pa

from batchcli.core import text
from batchcli.core.arrays import Ints, Mask
from batchcli.core.arrow_types import recast, working_type
from batchcli.core.cell_kinds import Kind, Notation, TextDecoder
from batchcli.core.column import Column, CountedStep, Step
from batchcli.core.notes import Changes
from batchcli.core.record import record

_SHORT_COLUMN_ROWS = 4096


@record
class Cells:
    """One column of a chunk. `array` has values in their working type or, with a `decoder`, text as the file has it."""

    array: pa.Array
    type: pa.DataType
    decoder: TextDecoder | None = None

    def values(self) -> pa.Array:
        """Return the values in their working type."""
        return self.decoder.values(self.array, self.type) if self.decoder else self.array


@record
class Unparsed:
    """One column of a chunk whose cells are still inside the chunk's raw rows, at this position."""

    position: int
    type: pa.DataType
    decoder: TextDecoder | None

    def holding(self, array: pa.Array) -> Cells:
        """Return the column once its cells have been parsed."""
        return Cells(array, self.type, self.decoder)


class RawRows(Protocol):
    """Rows of text that the kernel has checked, but not yet split into cells."""

    def select(self, mask: Mask) -> "RawRows": ...

    def parse(self, positions: Collection[int]) -> dict[int, pa.Array]:
        """Return the cells of the columns at these positions."""

    def numbers(self, types: Mapping[int, pa.DataType]) -> dict[int, pa.Array]:
        """Return the values of those of these columns that can be parsed straight to numbers."""


@record
class Chunk:
    """Some columns of consecutive rows."""

    rows: int
    columns: Sequence[Cells | Unparsed]
    raw: RawRows | None = None  # where the `Unparsed` columns are

    def cells(self) -> list[Cells]:
        """Return every column as cells, parsing those that are still in the raw rows."""
        positions = {column.position for column in self.columns if isinstance(column, Unparsed)}
        parsed = self.raw.parse(positions) if self.raw and positions else {}
        return [
            column.holding(parsed[column.position]) if isinstance(column, Unparsed) else column
            for column in self.columns
        ]

    def values(self) -> list[pa.Array]:
        """Return the values of every column, in their working types."""
        columns = self._with_parsed_numbers().cells()
        decoded = iter(convert_columns([cells for cells in columns if cells.decoder], Cells.values))
        return [next(decoded) if cells.decoder else cells.array for cells in columns]

    def _with_parsed_numbers(self) -> "Chunk":
        """Parse whichever columns the raw rows can give as numbers, without making their text first."""
        if not self.raw:
            return self
        unparsed = [column for column in self.columns if isinstance(column, Unparsed)]
        numbers = self.raw.numbers({column.position: column.type for column in unparsed if column.decoder})
        columns = list(self.columns)
        for index, column in enumerate(columns):
            if isinstance(column, Unparsed) and column.position in numbers:
                columns[index] = Cells(numbers[column.position], column.type)
        return replace(self, columns=columns)

    def select(self, mask: Mask) -> "Chunk":
        """Return the rows for which the mask is true."""
        columns = [
            column if isinstance(column, Unparsed) else _filter_cells(column, mask) for column in self.columns
        ]
        return Chunk(int(mask.sum()), columns, self.raw.select(mask) if self.raw else None)


@record
class LazyChunk:
    """A chunk that is not yet read or parsed, so that a worker thread can do that by calling `load`."""

    rows: int
    size: int  # roughly, in bytes
    load: Callable[[], Chunk]

    def then(self, change: Callable[[Chunk], Chunk]) -> "LazyChunk":
        """Return a lazy chunk that also applies `change` when it is loaded. The row count must stay the same."""
        return replace(self, load=lambda: change(self.load()))

    def select(self, mask: Mask) -> "LazyChunk":
        """Return a lazy chunk of the rows for which the mask is true."""
        if mask.all():
            return self
        return replace(self.then(lambda chunk: chunk.select(mask)), rows=int(mask.sum()))


def clip_to_span(span: range, chunks: Iterable[tuple[int, LazyChunk]]) -> Iterator[LazyChunk]:
    """Yield the parts of the chunks that lie in `span`. Each chunk comes with the position of its first row."""
    for start, lazy in chunks:
        if start < span.start or start + lazy.rows > span.stop:
            positions = np.arange(start, start + lazy.rows)
            lazy = lazy.select((positions >= span.start) & (positions < span.stop))
        if lazy.rows:
            yield lazy


def null_cells(column: Column, rows: int) -> Cells:
    """Return cells of this column that are all null."""
    if column.stats:
        return Cells(pa.nulls(rows, text.TEXT), column.type, TextDecoder(Kind.EMPTY, Notation()))
    return Cells(pa.nulls(rows, working_type(column.type)), column.type)


def _filter_cells(cells: Cells, mask: Mask) -> Cells:
    return replace(cells, array=cells.array.filter(pa.array(mask)))


def convert_columns(columns: Sequence[Cells], conversion: Callable[[Cells], pa.Array]) -> list[pa.Array]:
    """Apply a conversion to each column. Short columns of one kind go in one call, which keeps wide tables fast."""
    if not columns or len(columns[0].array) > _SHORT_COLUMN_ROWS:
        return list(map(conversion, columns))
    rows = len(columns[0].array)
    positions_by_kind: defaultdict[Hashable, list[int]] = defaultdict(list)
    for position, cells in enumerate(columns):
        positions_by_kind[str(cells.type), cells.decoder].append(position)
    converted = {}
    for positions in positions_by_kind.values():
        end_to_end = text.combine([columns[position].array for position in positions])
        result = conversion(replace(columns[positions[0]], array=end_to_end))
        for number, position in enumerate(positions):
            converted[position] = result.slice(number * rows, rows)
    return [converted[position] for position in range(len(columns))]


def stored_columns(columns: Sequence[Column]) -> list[Column]:
    """Return the columns that must be read from the source to make these, which may have steps."""
    needed = (column.stored if column.steps else column for column in columns)
    return list({column.name: column for column in needed if column}.values())


def apply_steps(
    chunk: Chunk, columns: Sequence[Column], row_ids: Ints, changes: Changes | None = None
) -> Chunk:
    """Turn a chunk of `stored_columns(columns)` into a chunk of `columns`, by running each column's steps."""
    if not any(column.steps for column in columns):
        return chunk
    stored_names = [column.name for column in stored_columns(columns)]
    stored_cells = dict(zip(stored_names, chunk.columns, strict=True))
    inputs = {column.stored.name: stored_cells[column.stored.name] for column in columns if column.stored}
    input_values = dict(zip(inputs, replace(chunk, columns=list(inputs.values())).values(), strict=True))
    # The one-hot columns of one input share all their steps but the last, so each result is remembered.
    results: dict[tuple[str, tuple[Step, ...]], pa.Array] = {}

    def run_steps(column: Column) -> Cells:
        """Compute one column, and add to `changes` what each of its counted steps has changed."""
        name = column.stored.name if column.stored else column.name
        array = input_values[name] if column.stored else pa.nulls(chunk.rows)
        for count, step in enumerate(column.steps, 1):
            key = name, column.steps[:count]
            if key not in results:
                results[key] = step(array, row_ids)
                if changes and isinstance(step, CountedStep):
                    amount = step.count(results[key])
                    changes.count(step.change, name, amount)
                    if amount and step.name_changed:
                        changes.add_examples(step.change, name, step.name_changed(array, results[key]))
            array = results[key]
        return Cells(recast(array, working_type(column.type)), column.type)

    cells = [run_steps(column) if column.steps else stored_cells[column.name] for column in columns]
    return replace(chunk, columns=cells)
