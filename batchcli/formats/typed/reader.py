"""What all inputs with typed columns share: working types, categories, pandas' index, and --types."""

import json
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from batchcli.core import compute as pc
from batchcli.core import prices, text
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
from batchcli.core.errors import BatchcliError, InputError, OptionError
from batchcli.core.forced_types import describe_misfit, forced_column, read_as, split_date_type
from batchcli.core.messages import flag, quoted, reason
from batchcli.formats.input_options import InputOptions
from batchcli.formats.reader import (
    DEEPEST_NESTING,
    MOST_COLUMNS,
    Note,
    Reader,
    check_width,
    forced_types,
    reserve_columns,
)
from batchcli.formats.typed.schema_metadata import describe_fields, drop_column_metadata, find_range_index
from batchcli.runtime.storage.origin import Origin

# All shards share an unordered dictionary up to this size. Of a larger one, each shard gets only its own values.
_SHARED_DICTIONARY_BYTES = 16 << 10

# The position in the file of a batch's first row, and the batch.
Placed: TypeAlias = tuple[int, pa.RecordBatch]


class TypedReader(Reader):
    """A reader whose rows come as Arrow record batches. A subclass gives `batches` and `block_sizes`.

    The columns are those of `schema`, and then pandas' RangeIndex, if that is data.
    """

    has_valid_utf8 = False  # whether the subclass has checked its text already
    # The memory that a column takes for each file, and for each thread.
    kept_column_bytes = 2000
    working_column_bytes = 2000

    def __init__(self, name: str, schema: pa.Schema, rows: int, options: InputOptions) -> None:
        super().__init__(name)
        self.options = options
        # By stored name, the columns that mean another type than they are stored in, as a Delta log may say.
        self.logical_fields: dict[str, pa.Field] = {}
        self.declare(schema, rows)

    @abstractmethod
    def batches(self, positions: Sequence[int], span: range, context: Context) -> Iterator[Placed]:
        """Yield the columns at these positions of `schema`, in order, from the start of `span` or from earlier."""

    def declare(self, schema: pa.Schema, rows: int) -> None:
        """Set the schema and the row count. A subclass that learns them only from its scan calls this again."""
        check_width(self.name, len(schema))
        self._array_count = sum(map(self._count_arrays, schema))
        self.schema = schema
        self.stored_schema = drop_column_metadata(schema)
        self.rows = rows
        written_names = schema.names
        self._index: range | None = None
        if index := find_range_index(schema, rows):
            index_name, self._index = index
            written_names = [*written_names, index_name]
        self._names, self._renaming_note = self.name_columns(written_names, self.options)
        self.names = self._names
        self._types = forced_types(self._names, self.options)
        if self._types:
            self._skip_needless_parsing()

    def _count_arrays(self, field: pa.Field) -> int:
        """Count the arrays of a column, with those nested in it. Refuse unions, and nesting beyond the limit."""
        level = [field.type]
        count = 0
        for _ in range(DEEPEST_NESTING + 1):
            if any(map(pa.types.is_union, level)):
                raise InputError(
                    f"{self.name}: column {quoted(field.name)} is a union, which no shard format keeps"
                )
            count += len(level)
            level = [inner for type in level for inner in inner_types(type)]
            if not level:
                return count
        raise InputError(
            f"{self.name}: column {quoted(field.name)} nests deeper than the limit of {DEEPEST_NESTING}"
        )

    def _skip_needless_parsing(self) -> None:
        """Amounts, dates and JSON are parsed from text, so --types has less to do for a column that is not text."""
        for name, field in zip(self._names, self.schema, strict=False):
            wanted = self._types.get(name)
            date_type, _ = split_date_type(wanted)
            if date_type and pa.types.is_temporal(field.type):
                self._types[name] = date_type
            if wanted not in ("amount", "json") or is_text(working_type(field.type)):
                continue
            if wanted == "json":
                del self._types[name]
            elif not is_json(field.type):
                self._types[name] = "float"

    def scan(self, context: Context) -> None:
        """Describe the columns from the schema and from --types.

        Only dictionary columns are read, for their categories.
        """
        width = min(self._array_count, MOST_COLUMNS)
        reserve_columns(self.name, width, context.budget, self.kept_column_bytes, self.working_column_bytes)
        self.chunk_size = context.tuning.chunk_size(len(self.schema))
        if self._renaming_note:
            self.notes.append(Note(self._renaming_note))
        fields = [self.logical_fields.get(field.name, field) for field in self.schema]
        columns = describe_fields(pa.schema(fields, self.schema.metadata))
        if self._index is not None:
            columns.append(Column(pa.field("", pa.int64())))
        for position, (column, name) in enumerate(zip(columns, self._names, strict=True)):
            column = replace(column, field=column.field.with_name(name))
            if name in self._types:
                column = forced_column(name, self._types[name])
            elif position == len(self.schema) or name.startswith("__index_level_"):
                note = (
                    f"column {quoted(name)} is the index that pandas saved; {flag('--exclude')} leaves it out"
                )
                column = replace(column, note=note)
            self.columns.append(column)
        self._find_categories(context)

    def _find_categories(self, context: Context) -> None:
        """Give each dictionary column one dictionary for all shards, so that a category keeps its code and rank."""
        categories = {
            position: pa.nulls(0, working_type(column.type))
            for position, column in enumerate(self.columns)
            if pa.types.is_dictionary(column.type)
        }
        if not categories:
            return
        for _, batch in self.batches(list(categories), range(self.rows), context):
            for position, array in zip(categories, batch.columns, strict=True):
                known_categories = categories[position]
                if self.columns[position].type.ordered or known_categories.nbytes <= _SHARED_DICTIONARY_BYTES:
                    values = recast(getattr(array, "dictionary", array), known_categories.type).drop_null()
                    categories[position] = pc.unique(pa.concat_arrays([known_categories, values]))
        for position, values in categories.items():
            self.columns[position] = with_categories(self.columns[position], values)

    def step_bytes(self, width: int, context: Context) -> int:
        """Return how many bytes a chunk of so many columns should have."""
        return context.chunk_size(width, 4)

    def positions_of(self, columns: Sequence[Column]) -> list[int]:
        position_of = {name: position for position, name in enumerate(self._names)}
        return [position_of[column.name] for column in columns]

    def chunks(self, columns: Sequence[Column], span: range, context: Context) -> Iterator[LazyChunk]:
        """Yield lazy chunks of these columns for the rows in `span`.

        Refuse a file whose row count is not as it says.
        """
        positions = self.positions_of(columns)
        # If only pandas' index is wanted, the first stored column gives the batches their lengths.
        stored_positions = [position for position in positions if position < len(self.schema)] or [0]
        step_bytes = self.step_bytes(len(columns), context)
        next_row = span.start
        for first_row, batch in self.batches(stored_positions, span, context):
            batch_in_span = batch[max(next_row - first_row, 0) : max(span.stop - first_row, 0)]
            for start, stop, size in _cut_by_decoded_size(batch_in_span, step_bytes):
                chunk_batch = batch_in_span[start:stop]
                yield LazyChunk(
                    len(chunk_batch),
                    size,
                    partial(self.make_chunk, chunk_batch, columns, positions, next_row),
                )
                next_row += len(chunk_batch)
            if first_row + len(batch) > self.rows:
                raise self._wrong_row_count(first_row + len(batch))
            # At the end of the file, the loop goes on, to find any rows that the file does not list.
            if next_row == span.stop < self.rows:
                return
        if next_row != span.stop:
            raise self._wrong_row_count(next_row)

    def _wrong_row_count(self, found: int) -> InputError:
        return InputError(
            f"{self.name}: the file is damaged: it lists {self.rows:,} rows but holds {found:,}"
        )

    def make_chunk(
        self, batch: pa.RecordBatch, columns: Sequence[Column], positions: list[int], first_row: int
    ) -> Chunk:
        """Convert a batch of the stored columns at `positions` to the types of `columns`."""
        stored = iter(batch.columns)
        stored_count = len(self.schema)
        arrays = [
            next(stored) if position < stored_count else self._index_values(first_row, len(batch))
            for position in positions
        ]
        if self.logical_fields:
            arrays = list(map(self._to_logical_type, arrays, positions))
        pairs = zip(arrays, columns, strict=True)
        return Chunk(len(batch), [self._to_cells(array, column, first_row) for array, column in pairs])

    def _index_values(self, first_row: int, count: int) -> pa.Array:
        assert self._index is not None
        rows = np.arange(first_row, first_row + count, dtype=np.int64)
        return pa.array(self._index.start + self._index.step * rows)

    def _to_logical_type(self, array: pa.Array, position: int) -> pa.Array:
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

    def _to_cells(self, array: pa.Array, column: Column, first_row: int) -> Cells:
        """Convert an array to the working form of its column's type, and check its text."""
        try:
            if column.name in self._types:
                array = self._apply_forced_type(
                    recast(array, working_type(array.type)), column.name, first_row
                )
            array = recast(array, working_type(column.type))
        except pa.ArrowInvalid as error:
            problem = f"does not fit {column.type} without loss ({reason(error)})"
            raise InputError(f"{self.name}: column {quoted(column.name)} {problem}") from error
        if not self.has_valid_utf8:
            try:
                for strings in find_leaves(array, is_text):
                    strings.validate(full=True)
            except pa.ArrowInvalid as error:
                problem = "is declared as text but is not valid UTF-8"
                raise InputError(f"{self.name}: column {quoted(column.name)} {problem}") from error
        return Cells(array, column.type)

    def _apply_forced_type(self, array: pa.Array, name: str, first_row: int) -> pa.Array:
        """Convert an array to the type that --types gives it, by the rules for the cells of a text file."""
        type = self._types[name]
        if pa.types.is_timestamp(array.type) and type == ("timestamptz" if array.type.tz else "timestamp"):
            return array
        if is_json(array.type):
            array = _unquote_json_strings(array)
        if pa.types.is_nested(array.type):
            raise OptionError(
                f"{flag('--types')}: column {quoted(name)} holds {array.type}, which can't be read as {type}"
            )
        cells = array.cast(text.TEXT)
        if type == "text":
            return cells
        notation = Notation(self.options.decimal or ".") if is_text(array.type) else Notation()
        values, is_misfit = read_as(cells, type, notation)
        if is_misfit.any():
            row = int(is_misfit.argmax())
            cause = describe_misfit(cells[row].as_py(), name, type)
            raise InputError(f"{self.name}, row {first_row + row}: {cause}")
        return values


def _unquote_json_strings(array: pa.Array) -> pa.Array:
    """Return JSON values as text: a string as its content, and any other value as it is written."""
    documents = array.storage.to_pylist()
    cells = [json.loads(document) if document and document[0] == '"' else document for document in documents]
    return pa.array(cells, text.TEXT)


def _cut_by_decoded_size(batch: pa.RecordBatch, most_bytes: int) -> Iterator[tuple[int, int, int]]:
    """Yield the start, stop and bytes of consecutive slices of a batch that take about `most_bytes` once decoded."""
    row_bytes = total_row_bytes(batch.columns)
    if isinstance(row_bytes, int):
        step = max(1, most_bytes // row_bytes)
        for start, stop in pairwise([*range(0, len(batch), step), len(batch)]):
            yield start, stop, (stop - start) * row_bytes
    else:
        running = np.append(0, np.cumsum(row_bytes))
        for start, stop in pairwise(cut_by_size(running, most_bytes)):
            yield start, stop, int(running[stop] - running[start])


def place_batches(batches: Iterable[pa.RecordBatch], first_row: int = 0) -> Iterator[Placed]:
    """Pair each of some consecutive batches with the position of its first row."""
    for batch in batches:
        yield first_row, batch
        first_row += len(batch)


def with_categories(column: Column, categories: pa.Array) -> Column:
    """Return a dictionary column with these categories for all shards, unless they are unordered and too many."""
    type = column.type
    is_shared = type.ordered or categories.nbytes <= _SHARED_DICTIONARY_BYTES
    # Row groups may each have a dictionary that fits the index type, while their union does not.
    if len(categories) - 1 > np.iinfo(str(type.index_type)).max:
        type = pa.dictionary(pa.int32(), type.value_type, type.ordered)
    return replace(column, field=column.field.with_type(type), categories=categories if is_shared else None)


class ArrowTable(TypedReader):
    """A table that is in memory whole."""

    def __init__(self, name: str, format: str, table: pa.Table, options: InputOptions) -> None:
        super().__init__(name, table.schema, len(table), options)
        self.format = format
        self._table = table

    def block_sizes(self) -> Iterator[tuple[int, int]]:
        yield self.rows, self._table.nbytes

    def batches(self, positions: Sequence[int], span: range, context: Context) -> Iterator[Placed]:
        return place_batches(self._table.select(positions).to_batches())


class BatchedReader(TypedReader):
    """A file that is a series of batches, each of which must be decoded whole, as in Arrow IPC and ORC."""

    title: str  # the format's name in a message
    batch_word: str  # what the format calls its batches

    def __init__(self, format: str, origin: Origin, options: InputOptions, context: Context) -> None:
        self.format = format
        self.origin = origin
        self._batch_sizes: list[tuple[int, int]] = []
        with open_checked(origin, self.title) as source:
            schema, self.batch_count = self.read_schema(source)
            super().__init__(origin.name, schema, 0, options)
        # Whether pandas' index is a column is known only once the rows are counted.
        self.names = None

    @abstractmethod
    def read_schema(self, source: pa.NativeFile) -> tuple[pa.Schema, int]:
        """Return the schema and the number of batches, which is 0 if the file can only be read from its start."""

    @abstractmethod
    def decode(self, source: pa.NativeFile, first: int) -> Iterator[pa.RecordBatch]:
        """Yield the file's batches, from the batch with the number `first`."""

    def scan(self, context: Context) -> None:
        if self.batch_count:
            self._hold_batch(self.origin.size // self.batch_count, context)
        for batch in self._read_batches(0):
            size = batch.get_total_buffer_size()
            self._hold_batch(size, context)
            self._batch_sizes.append((len(batch), size))
        self.declare(self.schema, sum(rows for rows, _ in self._batch_sizes))
        super().scan(context)

    def _hold_batch(self, size: int, context: Context) -> None:
        context.budget.reserve(prices.record_batches(self.name, size, self.batch_word))

    def block_sizes(self) -> Iterator[tuple[int, int]]:
        if self.batch_count:
            yield from self._batch_sizes
        else:
            yield self.rows, sum(size for _, size in self._batch_sizes)

    def batches(self, positions: Sequence[int], span: range, context: Context) -> Iterator[Placed]:
        bounds = [0, *accumulate(rows for rows, _ in self._batch_sizes)]
        first = sum(stop < span.start for stop in bounds[1:]) if self.batch_count else 0
        return place_batches((batch.select(positions) for batch in self._read_batches(first)), bounds[first])

    def _read_batches(self, first: int) -> Iterator[pa.RecordBatch]:
        with open_checked(self.origin, self.title) as source:
            for batch in self.decode(source, first):
                # A bad offset would crash one of Arrow's kernels.
                batch.validate(full=True)
                yield batch


@contextmanager
def open_checked(origin: Origin, title: str) -> Iterator[pa.NativeFile]:
    """Open a file for Arrow, and report any error in reading it as damage to a file of the format `title`."""
    try:
        with origin.open_for_arrow() as source:
            yield source
    except BatchcliError:
        raise
    except (OSError, ValueError, pa.ArrowException) as error:
        raise InputError(
            f"{origin.name}: the {title} file is cut short or damaged ({reason(error)})"
        ) from error
