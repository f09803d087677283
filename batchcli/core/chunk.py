"""The chunks of rows in which every reader hands out their cells."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np
import pyarrow as pa

from batchcli.core import text
from batchcli.core.arrays import Ints, Mask
from batchcli.core.arrow_types import recast, working_type
from batchcli.core.cells.decoder import TextDecoder
from batchcli.core.cells.kinds import Kind, Notation
from batchcli.core.changes import Changes
from batchcli.core.column import Column, CountedStep, Step
from batchcli.core.record import record


@record
class Cells:
    """A chunk's share of one column: values in their working type, or with a `decoder`, text as typed."""

    array: pa.Array
    type: pa.DataType
    decoder: TextDecoder | None = None

    def values(self) -> pa.Array:
        return self.decoder.values(self.array, self.type) if self.decoder else self.array


@record
class Unparsed:
    """Stands for the cells at one position of a chunk's raw rows."""

    position: int
    type: pa.DataType
    decoder: TextDecoder | None

    def holding(self, array: pa.Array) -> Cells:
        return Cells(array, self.type, self.decoder)


class RawRows(Protocol):
    """Rows that a fast path has checked, but not split into cells."""

    def select(self, mask: Mask) -> "RawRows": ...

    def parse(self, positions: Collection[int]) -> dict[int, pa.Array]:
        """The cells at these positions."""

    def numbers(self, types: Mapping[int, pa.DataType]) -> dict[int, pa.Array]:
        """The values at those of these positions to which it has a shorter way."""


@record
class Chunk:
    rows: int
    columns: Sequence[Cells | Unparsed]
    raw: RawRows | None = None

    def cells(self) -> list[Cells]:
        positions = {column.position for column in self.columns if isinstance(column, Unparsed)}
        parsed = self.raw.parse(positions) if self.raw and positions else {}
        return [it.holding(parsed[it.position]) if isinstance(it, Unparsed) else it for it in self.columns]

    def values(self) -> list[pa.Array]:
        types = {it.position: it.type for it in self.columns if isinstance(it, Unparsed) and it.decoder}
        numbers = self.raw.numbers(types) if self.raw else {}
        columns = [
            Cells(numbers[it.position], it.type)
            if isinstance(it, Unparsed) and it.position in numbers
            else it
            for it in self.columns
        ]
        cells = replace(self, columns=columns).cells()
        decoded = iter(convert([it for it in cells if it.decoder], Cells.values))
        return [next(decoded) if it.decoder else it.array for it in cells]

    def select(self, mask: Mask) -> "Chunk":
        columns = [it if isinstance(it, Unparsed) else filtered(it, mask) for it in self.columns]
        return Chunk(int(mask.sum()), columns, self.raw and self.raw.select(mask))


@record
class LazyChunk:
    """A chunk whose costly part is left to the worker that loads it."""

    rows: int
    size: int  # roughly, in bytes
    load: Callable[[], Chunk]

    def then(self, change: Callable[[Chunk], Chunk]) -> "LazyChunk":
        return replace(self, load=lambda: change(self.load()))

    def select(self, mask: Mask) -> "LazyChunk":
        if mask.all():
            return self
        return replace(self.then(lambda chunk: chunk.select(mask)), rows=int(mask.sum()))


def within(span: range, placed: Iterable[tuple[int, LazyChunk]]) -> Iterator[LazyChunk]:
    """The rows in `span`, of consecutive chunks that each come with their first row's position."""
    for start, lazy in placed:
        if start < span.start or start + lazy.rows > span.stop:
            positions = np.arange(start, start + lazy.rows)
            lazy = lazy.select((positions >= span.start) & (positions < span.stop))
        if lazy.rows:
            yield lazy


def null_cells(column: Column, rows: int) -> Cells:
    if column.stats:
        return Cells(pa.nulls(rows, text.TEXT), column.type, TextDecoder(Kind.EMPTY, Notation()))
    return Cells(pa.nulls(rows, working_type(column.type)), column.type)


def filtered(cells: Cells, mask: Mask) -> Cells:
    return replace(cells, array=cells.array.filter(pa.array(mask)))


def convert(columns: Sequence[Cells], conversion: Callable[[Cells], pa.Array]) -> list[pa.Array]:
    """Converts each column. Short ones of one sort go in one call, which keeps wide tables fast."""
    if not columns or len(columns[0].array) > 4096:
        return list(map(conversion, columns))
    rows = len(columns[0].array)
    groups: defaultdict[Hashable, list[int]] = defaultdict(list)
    for at, cells in enumerate(columns):
        groups[str(cells.type), cells.decoder].append(at)
    converted = {}
    for group in groups.values():
        whole = conversion(
            replace(columns[group[0]], array=text.combined([columns[at].array for at in group]))
        )
        converted.update({at: whole.slice(nth * rows, rows) for nth, at in enumerate(group)})
    return [converted[at] for at in range(len(columns))]


def stored_for(columns: Sequence[Column]) -> list[Column]:
    """What must be read to make these columns."""
    needed = (it.stored if it.steps else it for it in columns)
    return list({it.name: it for it in needed if it}.values())


def transformed(
    chunk: Chunk, columns: Sequence[Column], row_ids: Ints, changes: Changes | None = None
) -> Chunk:
    """A chunk of the columns that `stored_for` gives, as one of `columns`."""
    if not any(it.steps for it in columns):
        return chunk
    found = {it.name: cells for it, cells in zip(stored_for(columns), chunk.columns, strict=True)}
    inputs = {it.stored.name: found[it.stored.name] for it in columns if it.stored}
    values = dict(zip(inputs, replace(chunk, columns=list(inputs.values())).values(), strict=True))

    # One-hot columns share all their steps but the last.
    done: dict[tuple[str, tuple[Step, ...]], pa.Array] = {}

    def made(column: Column) -> Cells:
        name = column.stored.name if column.stored else column.name
        array = values[name] if column.stored else pa.nulls(chunk.rows)
        for at, step in enumerate(column.steps, 1):
            if (key := (name, column.steps[:at])) not in done:
                done[key] = step(array, row_ids)
                if changes and isinstance(step, CountedStep):
                    changes.count(step.change, name, step.count(done[key]))
            array = done[key]
        return Cells(recast(array, working_type(column.type)), column.type)

    return replace(chunk, columns=[made(it) if it.steps else found[it.name] for it in columns])
