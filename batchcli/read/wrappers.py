"""Readers that wrap a scanned file, to add columns to it or to change the values of its own."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Container, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from batchcli.core import compute as pc
from batchcli.core import text
from batchcli.core.arrow_types import is_text, recast, working_type
from batchcli.core.cell_kinds import Notation, TextDecoder, infer_type
from batchcli.core.cell_stats import Profiler, TableStats
from batchcli.core.chunk import Cells, Chunk, LazyChunk, null_cells
from batchcli.core.column import RECORD, Column
from batchcli.core.context import Context
from batchcli.core.errors import InputError, OptionError
from batchcli.core.forced_types import Cleanup, describe_misfit, forced_column, read_as
from batchcli.core.json_cells import JsonCells
from batchcli.core.messages import flag, listed, quoted
from batchcli.core.notes import Reporter
from batchcli.core.options import split_commas
from batchcli.core.value_text import unwrap_values
from batchcli.formats.input_options import InputOptions
from batchcli.formats.reader import Follower, Note, Reader, forced_types
from batchcli.formats.text.chunker import Arrivals
from batchcli.formats.text.rejects import Rejected
from batchcli.read.entry import Entry

# The types whose values --na-values can name, besides text.
_COMPARED_TYPES = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_temporal)


class Wrapper(Reader):
    """A scanned file that gives other columns than those it stores."""

    def __init__(self, file: Reader) -> None:
        super().__init__(file.name)
        # Every finding of a scan starts as the file's own.
        vars(self).update({name: getattr(file, name) for name in [*vars(self), "format"]})
        self._file = file

    def stored_columns(self, columns: Sequence[Column]) -> list[Column]:
        """Return the columns that must be read from the file to give these."""
        return list(columns)

    @abstractmethod
    def convert(self, columns: Sequence[Column], chunk: Chunk) -> Chunk:
        """Turn a chunk of `stored_columns(columns)` into a chunk of `columns`."""

    def dialect(self) -> dict[str, object] | None:
        return self._file.dialect()

    def scan(self, context: Context) -> None:
        """Do nothing, since the file has been scanned."""

    def block_sizes(self) -> Iterator[tuple[int, int]]:
        return self._file.block_sizes()

    def chunks(self, columns: Sequence[Column], span: range, context: Context) -> Iterator[LazyChunk]:
        for lazy in self._file.chunks(self._columns_to_read(columns), span, context):
            yield lazy.then(partial(self.convert, columns))

    def stream_parser(self, columns: Sequence[Column], reporter: Reporter) -> Follower:
        stored = self._columns_to_read(columns)
        return _WrappedFollower(self, self._file.stream_parser(stored, reporter), stored, columns)

    def _columns_to_read(self, columns: Sequence[Column]) -> list[Column]:
        """Return the stored columns. If none is needed, one is read all the same, to count the rows."""
        return self.stored_columns(columns) or self._file.columns[:1]


class _WrappedFollower:
    """Follows a stream with the file's own parser, and converts each chunk as the wrapper says."""

    def __init__(
        self, wrapper: Wrapper, parser: Follower, stored: Sequence[Column], columns: Sequence[Column]
    ) -> None:
        self._wrapper = wrapper
        self._parser = parser
        self._stored = stored
        self.columns = list(columns)

    def follow(self, arrivals: Arrivals) -> Iterator[Chunk | Rejected]:
        for found in self._parser.follow(arrivals):
            # The parser replaces a column when one that has held only nulls gets a type.
            pairs = zip(self._stored, self._parser.columns, strict=True)
            retyped = {current.name: current for original, current in pairs if current is not original}
            self.columns = [retyped.get(column.name, column) for column in self.columns]
            yield found if isinstance(found, Rejected) else self._wrapper.convert(self.columns, found)


def change_values(
    chunk: Chunk,
    columns: Sequence[Column],
    changed: Container[str],
    change: Callable[[pa.Array, str], pa.Array],
) -> Chunk:
    """Return a chunk of `columns` in which each one named in `changed` has the values `change(values, name)`."""
    cells = list(chunk.columns)
    for position, column in enumerate(columns):
        if column.name in changed:
            (values,) = replace(chunk, columns=[cells[position]]).values()
            cells[position] = Cells(change(values, column.name), column.type)
    return replace(chunk, columns=cells)


class WithConstants(Wrapper):
    """Adds the columns that have one value in a whole file: Hive's and Delta's partitions, and --source-column."""

    def __init__(self, file: Reader, entry: Entry, options: InputOptions) -> None:
        super().__init__(file)
        # For each added column, its one cell, and the decoder of that cell if it is text to be parsed.
        self._constants: dict[str, tuple[pa.Array, TextDecoder | None]] = {}
        by_name = self._add_partitions(entry, options)
        name = options.source_column
        if name is not None:
            if name in by_name:
                raise OptionError(
                    f"{flag('--source-column')}: {self.name} has a column {quoted(name)} already"
                )
            by_name[name] = self._add_constant(name, entry.argument, pa.string(), None)
        self.columns = list(by_name.values())

    def _add_partitions(self, entry: Entry, options: InputOptions) -> dict[str, Column]:
        """Return the file's columns by name, with those that only its folders or its Delta log give."""
        value_of_key = dict(entry.partition) | {field.name: value for field, value in entry.delta_columns}
        delta_types = {field.name: field.type for field, _ in entry.delta_columns}
        # A position in --rename counts the file's own columns, so only names apply here.
        renamings = self.renamed_columns(list(value_of_key), options.by_name_only())
        name_of = {key: renamings.get(key, key) for key in value_of_key}

        by_name = {column.name: column for column in self.columns}
        for key in entry.delta_partitions:
            by_name.pop(name_of.get(key, key), None)
        key_of_new_column = {name: key for key, name in name_of.items() if name not in by_name}
        type_of = forced_types([*by_name, *key_of_new_column], options)
        for name, key in key_of_new_column.items():
            by_name[name] = self._add_constant(
                name, value_of_key[key], delta_types.get(key), type_of.get(name)
            )

        if entry.delta_columns:
            return {name_of[key]: by_name[name_of[key]] for key in delta_types}
        if key_of_new_column:
            self.notes.append(
                Note(
                    f"adding {listed(key_of_new_column)} from the folder names; {flag('--exclude')} leaves columns out"
                )
            )
        return by_name

    def _add_constant(self, name: str, value: object, type: pa.DataType | None, forced: str | None) -> Column:
        """Remember a column's one value, and return the column. `forced` is its entry in --types, if it has one.

        Without a `type`, the value is typed as a text file's cells are.
        """
        if isinstance(value, str):
            value = value.encode(errors="backslashreplace").decode()
        cell = pa.array([value], text.TEXT if type is None else type)
        if forced and forced != "text":
            typed_cell, is_misfit = read_as(cell.cast(text.TEXT), forced, Notation())
            if is_misfit.any():
                raise InputError(f"{self.name}: {describe_misfit(value, name, forced)}")
            self._constants[name] = typed_cell, None
            return forced_column(name, forced)
        stats = None
        decoder = None
        if type is None:
            profiler = Profiler.after(TableStats.empty(1), self.name, Notation())
            (stats,) = profiler.profile([cell], np.ones(1, np.int64)).stats()
            decoder = TextDecoder(stats.kinds, Notation())
            type = infer_type(stats.kinds)
        self._constants[name] = cell, decoder
        return Column(pa.field(name, pa.string() if forced else type), stats, is_forced=bool(forced))

    def stored_columns(self, columns: Sequence[Column]) -> list[Column]:
        return [column for column in columns if column.name not in self._constants]

    def convert(self, columns: Sequence[Column], chunk: Chunk) -> Chunk:
        stored = iter(chunk.columns)
        cells = [
            self._repeat_constant(column, chunk.rows) if column.name in self._constants else next(stored)
            for column in columns
        ]
        return replace(chunk, columns=cells)

    def _repeat_constant(self, column: Column, rows: int) -> Cells:
        cell, decoder = self._constants[column.name]
        if not decoder:
            cell = recast(cell, working_type(column.type))
        return Cells(cell.take(pa.array(np.zeros(rows, np.int8))), column.type, decoder)


class WithNullColumns(Wrapper):
    """Gives nulls for the columns that a file lacks, and that --union takes from the other files."""

    def __init__(self, file: Reader, lacking: Collection[str]) -> None:
        super().__init__(file)
        self._lacking = set(lacking)

    def stored_columns(self, columns: Sequence[Column]) -> list[Column]:
        return [column for column in columns if column.name not in self._lacking]

    def convert(self, columns: Sequence[Column], chunk: Chunk) -> Chunk:
        stored = iter(chunk.columns)
        cells = [
            null_cells(column, chunk.rows) if column.name in self._lacking else next(stored)
            for column in columns
        ]
        return replace(chunk, columns=cells)


class WithJsonText(Wrapper):
    """Gives typed columns as JSON text, because other files hold them so. `as_text` has those files' columns."""

    def __init__(self, file: Reader, as_text: Mapping[str, Column]) -> None:
        super().__init__(file)
        self._typed = {
            column.name: column for column in file.columns if column.name in as_text and not column.written_as
        }
        self.columns = [as_text.get(column.name, column) for column in file.columns]

    def stored_columns(self, columns: Sequence[Column]) -> list[Column]:
        return [self._typed.get(column.name, column) for column in columns]

    def convert(self, columns: Sequence[Column], chunk: Chunk) -> Chunk:
        return change_values(
            chunk, columns, self._typed, lambda values, _: JsonCells("null").nullable(values)
        )


class WithCleanValues(Wrapper):
    """Applies --na-values and --trim to typed values. A delimited file cleans its own cells as it parses them."""

    def __init__(self, file: Reader, options: InputOptions) -> None:
        super().__init__(file)
        self._cleanup = Cleanup(bool(options.trim), split_commas(options.na_values))
        self._sentinels_by_type: dict[pa.DataType, list[pa.Scalar]] = {}
        self.columns = [
            self._describe_cleaned(column) if self._applies_to(column) else column for column in file.columns
        ]

    def _applies_to(self, column: Column) -> bool:
        if column.name == RECORD.name or column.stats:
            return False
        type = working_type(column.type)
        return is_text(type) or bool(self._find_sentinels(type))

    def _describe_cleaned(self, column: Column) -> Column:
        """Return a column as it is after cleaning: it may hold nulls, and its categories are clean too."""
        categories = column.categories
        if categories is not None:
            categories = pc.unique(self._clean(categories).drop_null())
        return replace(column, field=column.field.with_nullable(True), categories=categories)

    def _find_sentinels(self, type: pa.DataType) -> list[pa.Scalar]:
        """Return those of --na-values that are numbers or times of this type."""
        if not any(is_kind(type) for is_kind in _COMPARED_TYPES):
            return []
        if type not in self._sentinels_by_type:
            sentinels = []
            for sentinel in self._cleanup.sentinels:
                with suppress(pa.ArrowException):
                    sentinels.append(pa.scalar(sentinel).cast(type))
            self._sentinels_by_type[type] = sentinels
        return self._sentinels_by_type[type]

    def _clean(self, values: pa.Array) -> pa.Array:
        if is_text(values.type):
            return self._cleanup.apply(values)
        for sentinel in self._find_sentinels(values.type):
            is_sentinel = pc.equal(_make_comparable(values), _make_comparable(pa.repeat(sentinel, 1))[0])
            values = pc.if_else(is_sentinel, None, values)
        return values

    def convert(self, columns: Sequence[Column], chunk: Chunk) -> Chunk:
        cleaned = {column.name for column in columns if self._applies_to(column)}
        return change_values(chunk, columns, cleaned, lambda values, _: self._clean(values))


def _make_comparable(values: pa.Array) -> pa.Array:
    """Widen the narrowest floats and decimals, which Arrow can't compare."""
    return values.cast(pa.float32()) if values.type == pa.float16() else unwrap_values(values)
