"""Columns, and the chunks of rows in which every reader hands out their cells."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from batchcli.core import text
from batchcli.core.arrays import Mask
from batchcli.core.budget import Budget
from batchcli.core.cells.decoder import TextDecoder
from batchcli.core.cells.stats import ColumnStats
from batchcli.core.record import record
from batchcli.formats.fast.plain_lines import Lines

CHUNK_BYTES = 2 << 20
# Some costs are paid once for each column of a chunk, so wide tables get larger chunks.
CHUNK_BYTES_PER_COLUMN = 2 << 10


def chunk_bytes(width: int, budget: Budget | None = None) -> int:
    wanted = max(CHUNK_BYTES, CHUNK_BYTES_PER_COLUMN * width)
    return min(wanted, budget.chunk_bytes) if budget else wanted


@record
class Column:
    field: pa.Field  # as the input declares it, or as its text was understood
    stats: ColumnStats | None = None  # for a column read from text
    categories: pa.Array | None = None  # for a dictionary column whose shards all keep one dictionary
    is_partly_text: bool = False  # typed in some inputs, and read from text in others
    is_forced: bool = False  # whether --types gave it its type
    note: str | None = None  # worth saying if the column is used
    refusal: str | None = None  # an error if the column is used

    @property
    def name(self) -> str:
        name: str = self.field.name
        return name

    @property
    def type(self) -> pa.DataType:
        return self.field.type


@record
class Cells:
    """A chunk's share of one column: values in their working type, or with a `spelling`, text as typed."""

    array: pa.Array
    type: pa.DataType
    decoder: TextDecoder | None = None

    def values(self) -> pa.Array:
        return self.decoder.values(self.array, self.type) if self.decoder else self.array


@record
class Unparsed:
    """Stands for the cells at one position of a chunk's lines."""

    position: int
    type: pa.DataType
    decoder: TextDecoder | None

    def holding(self, array: pa.Array) -> Cells:
        return Cells(array, self.type, self.decoder)


@record
class Chunk:
    rows: int
    columns: Sequence[Cells | Unparsed]
    lines: Lines | None = None

    def cells(self, mask: Mask | None = None) -> list[Cells]:
        """Each column's cells, of all rows or of those in `mask`."""
        positions = {column.position for column in self.columns if isinstance(column, Unparsed)}
        parsed = self.lines.parse(positions, mask) if self.lines and positions else {}
        return [
            column.holding(parsed[column.position])
            if isinstance(column, Unparsed)
            else filtered(column, mask)
            for column in self.columns
        ]

    def values(self) -> list[pa.Array]:
        types = {it.position: it.type for it in self.columns if isinstance(it, Unparsed)}
        if self.lines and (numbers := self.lines.numbers(types)):
            return [numbers[it.position] if isinstance(it, Unparsed) else it.values() for it in self.columns]
        cells = self.cells()
        spelled = iter(convert([it for it in cells if it.decoder], Cells.values))
        return [next(spelled) if it.decoder else it.array for it in cells]

    def select(self, mask: Mask) -> "Chunk":
        columns = [it if isinstance(it, Unparsed) else filtered(it, mask) for it in self.columns]
        return Chunk(int(mask.sum()), columns, self.lines and self.lines.select(mask))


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


def filtered(cells: Cells, mask: Mask | None) -> Cells:
    return cells if mask is None else replace(cells, array=cells.array.filter(pa.array(mask)))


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
