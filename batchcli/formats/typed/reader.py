"""What all inputs with typed columns share: working types, categories, pandas' index and --types."""

import json
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from batchcli.core import compute as pc
from batchcli.core import text
from batchcli.core.arrays import cut_by_size
from batchcli.core.arrow_types import (
    find_leaves,
    inner_types,
    is_json,
    is_text,
    recast,
    total_row_bytes,
    working_type,
)
from batchcli.core.cell_kinds import Notation
from batchcli.core.chunk import Cells, Chunk, LazyChunk
from batchcli.core.column import Column
from batchcli.core.context import Context
from batchcli.core.errors import InputError, OptionError
from batchcli.core.forced_types import describe_misfit, forced_column, read_as
from batchcli.core.messages import flag, quoted, reason
from batchcli.formats.input_options import InputOptions
from batchcli.formats.reader import (
    DEEPEST_NESTING,
    MOST_COLUMNS,
    Note,
    Reader,
    check_width,
    forced_types,
    hold_columns,
)
from batchcli.formats.typed.schema_metadata import described_columns, range_index, without_column_descriptions

# An unordered dictionary larger than this is cut down to each shard's own values.
_SHARED_DICTIONARY_BYTES = 16 << 10

# A batch, after its first row's position.
Placed: TypeAlias = tuple[int, pa.RecordBatch]


class TypedReader(Reader):
    has_valid_utf8 = False  # to be UTF-8
    kept_column_bytes = 2000
    working_column_bytes = 2000

    def __init__(self, name: str, schema: pa.Schema, rows: int, options: InputOptions) -> None:
        super().__init__(name)
        self.options = options
        # By stored name, the columns that mean another type than they are stored in, as a Delta log may say.
        self.logical_fields: dict[str, pa.Field] = {}
        self.declare(schema, rows)

    def declare(self, schema: pa.Schema, rows: int) -> None:
        check_width(self.name, len(schema))
        self.width = sum(map(self._checked_parts, schema))
        self.schema = schema
        self.stored_schema = without_column_descriptions(schema)
        self.rows = rows
        index = range_index(schema, rows)
        self._index = index[1] if index else None
        self._names, self._renamed = self.name_columns(
            schema.names + ([index[0]] if index else []), self.options
        )
        self.names = self._names
        self._types = forced_types(self._names, self.options)
        for name, field in zip(self._names, schema, strict=False):
            # They need no parsing.
            if (
                self._types.get(name) == "amount"
                and not is_text(working_type(field.type))
                and not is_json(field.type)
            ):
                self._types[name] = "float"
            elif self._types.get(name) == "json" and not is_text(working_type(field.type)):
                del self._types[name]

    @abstractmethod
    def batches(self, positions: Sequence[int], span: range, context: Context) -> Iterator[Placed]:
        """The stored columns at these positions of `schema`, in order, from the start of `span` or earlier."""

    def _checked_parts(self, field: pa.Field) -> int:
        """How many arrays a column has, with those nested in it."""
        level, count = [field.type], 0
        for _ in range(DEEPEST_NESTING + 1):
            if any(map(pa.types.is_union, level)):
                raise InputError(
                    f"{self.name}: column {quoted(field.name)} is a union, which no shard format keeps"
                )
            count += len(level)
            if not (level := [inner for type in level for inner in inner_types(type)]):
                return count
        raise InputError(
            f"{self.name}: column {quoted(field.name)} nests deeper than the limit of {DEEPEST_NESTING}"
        )

    def scan(self, context: Context) -> None:
        hold_columns(
            self.name,
            min(self.width, MOST_COLUMNS),
            context.budget,
            self.kept_column_bytes,
            self.working_column_bytes,
        )
        self.chunk_size = context.tuning.chunk_size(len(self.schema))
        if self._renamed:
            self.notes.append(Note(self._renamed))
        logical = [self.logical_fields.get(field.name, field) for field in self.schema]
        columns = described_columns(pa.schema(logical, self.schema.metadata))
        if self._index is not None:
            columns.append(Column(pa.field("", pa.int64())))
        for at, (column, name) in enumerate(zip(columns, self._names, strict=True)):
            column = replace(column, field=column.field.with_name(name))
            if at == len(self.schema) or name.startswith("__index_level_"):
                column = replace(
                    column,
                    note=f"column {quoted(name)} is the index that pandas saved; {flag('--exclude')} leaves it out",
                )
            if name in self._types:
                column = forced_column(name, self._types[name])
            self.columns.append(column)
        self._find_categories(context)

    def _find_categories(self, context: Context) -> None:
        """One dictionary for all shards, so that a category keeps its code and its rank."""
        found = {
            at: pa.nulls(0, working_type(column.type))
            for at, column in enumerate(self.columns)
            if pa.types.is_dictionary(column.type)
        }
        for _, batch in self.batches(list(found), range(self.rows), context) if found else ():
            for at, array in zip(found, batch.columns, strict=True):
                if self.columns[at].type.ordered or found[at].nbytes <= _SHARED_DICTIONARY_BYTES:
                    values = recast(getattr(array, "dictionary", array), found[at].type).drop_null()
                    found[at] = pc.unique(pa.concat_arrays([found[at], values]))
        for at, categories in found.items():
            self.columns[at] = with_categories(self.columns[at], categories)

    def step_bytes(self, width: int, context: Context) -> int:
        return context.chunk_size(width, 4)

    def chunks(self, columns: Sequence[Column], span: range, context: Context) -> Iterator[LazyChunk]:
        positions, done = self.positions_of(columns), span.start
        step_bytes = self.step_bytes(len(columns), context)
        for first, batch in self.batches(
            [at for at in positions if at < len(self.schema)] or [0], span, context
        ):
            end = first + len(batch)
            for start, stop, size in _steps(
                batch[max(done - first, 0) : max(span.stop - first, 0)], step_bytes
            ):
                piece = batch[done - first : done - first + stop - start]
                yield LazyChunk(len(piece), size, partial(self.make_chunk, piece, columns, positions, done))
                done += len(piece)
            if end > self.rows:
                done = end
                break
            if done == span.stop < self.rows:
                break
        if done != span.stop:
            raise InputError(
                f"{self.name}: the file is damaged: it lists {self.rows:,} rows but holds {done:,}"
            )

    def positions_of(self, columns: Sequence[Column]) -> list[int]:
        position_of = {name: at for at, name in enumerate(self._names)}
        return [position_of[column.name] for column in columns]

    def make_chunk(
        self, batch: pa.RecordBatch, columns: Sequence[Column], positions: list[int], start: int
    ) -> Chunk:
        stored = iter(batch.columns)
        arrays = [
            next(stored) if at < len(self.schema) else self._index_values(start, len(batch))
            for at in positions
        ]
        if self.logical_fields:
            arrays = list(map(self._as_logical, arrays, positions))
        return Chunk(len(batch), [self._cells(*pair, start) for pair in zip(arrays, columns, strict=True)])

    def _as_logical(self, array: pa.Array, position: int) -> pa.Array:
        field = self.logical_fields.get(self.schema[position].name) if position < len(self.schema) else None
        if field is None:
            return array
        try:
            return recast(array, working_type(field.type))
        except (pa.ArrowException, TypeError, AttributeError) as error:
            raise InputError(
                f"{self.name}: column {quoted(field.name)} is declared as {field.type}, "
                f"but what is stored, {array.type}, can't be read as that ({reason(error)})"
            ) from error

    def _index_values(self, start: int, count: int) -> pa.Array:
        assert self._index is not None
        return pa.array(
            self._index.start + self._index.step * np.arange(start, start + count, dtype=np.int64)
        )

    def _cells(self, array: pa.Array, column: Column, first_row: int) -> Cells:
        place = f"{self.name}: column {quoted(column.name)}"
        try:
            if column.name in self._types:
                array = self._retyped(recast(array, working_type(array.type)), column.name, first_row)
            array = recast(array, working_type(column.type))
        except pa.ArrowInvalid as error:
            raise InputError(f"{place} does not fit {column.type} without loss ({reason(error)})") from error
        try:
            for strings in () if self.has_valid_utf8 else find_leaves(array, is_text):
                strings.validate(full=True)
        except pa.ArrowInvalid as error:
            raise InputError(f"{place} is declared as text but is not valid UTF-8") from error
        return Cells(array, column.type)

    def _retyped(self, array: pa.Array, name: str, first_row: int) -> pa.Array:
        type = self._types[name]
        if pa.types.is_timestamp(array.type) and type == ("timestamptz" if array.type.tz else "timestamp"):
            return array
        if is_json(array.type):
            documents = array.storage.to_pylist()
            array = pa.array([json.loads(it) if it and it[0] == '"' else it for it in documents], text.TEXT)
        if pa.types.is_nested(array.type):
            raise OptionError(
                f"{flag('--types')}: column {quoted(name)} holds {array.type}, which can't be read as {type}"
            )
        cells = array.cast(text.TEXT)
        if type == "text":
            return cells
        values, wrong = read_as(
            cells, type, Notation(self.options.decimal or ".") if is_text(array.type) else Notation()
        )
        if wrong.any():
            at = int(wrong.argmax())
            raise InputError(
                f"{self.name}, row {first_row + at}: {describe_misfit(cells[at].as_py(), name, type)}"
            )
        return values


def _steps(batch: pa.RecordBatch, most_bytes: int) -> Iterator[tuple[int, int, int]]:
    """Cuts it by the bytes that its rows will take once they are decoded."""
    sizes = total_row_bytes(batch.columns)
    if isinstance(sizes, int):
        step = max(1, most_bytes // sizes)
        cuts = [*range(0, len(batch), step), len(batch)]
        return ((start, stop, (stop - start) * sizes) for start, stop in pairwise(cuts))
    running = np.append(0, np.cumsum(sizes))
    return (
        (start, stop, int(running[stop] - running[start]))
        for start, stop in pairwise(cut_by_size(running, most_bytes))
    )


class ArrowTable(TypedReader):
    """A table that is read whole."""

    def __init__(self, name: str, format: str, table: pa.Table, options: InputOptions) -> None:
        super().__init__(name, table.schema, len(table), options)
        self.format = format
        self._table = table

    def block_sizes(self) -> Iterator[tuple[int, int]]:
        yield self.rows, self._table.nbytes

    def batches(self, positions: Sequence[int], span: range, context: Context) -> Iterator[Placed]:
        return place_batches(self._table.select(positions).to_batches())


def place_batches(batches: Iterable[pa.RecordBatch], start: int = 0) -> Iterator[Placed]:
    for batch in batches:
        yield start, batch
        start += len(batch)


def with_categories(column: Column, categories: pa.Array) -> Column:
    type = column.type
    shared = type.ordered or categories.nbytes <= _SHARED_DICTIONARY_BYTES
    # Row groups may each have a dictionary that fits the index type, while their union does not.
    if len(categories) - 1 > np.iinfo(str(type.index_type)).max:
        type = pa.dictionary(pa.int32(), type.value_type, type.ordered)
    return replace(column, field=column.field.with_type(type), categories=categories if shared else None)
