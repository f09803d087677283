"""Many inputs as one table, matched by column name."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import compress

import pyarrow as pa

from batchcli.core.chunk import Cells, Chunk, LazyChunk, null_cells
from batchcli.core.column import Column
from batchcli.core.column_finder import ColumnFinder
from batchcli.core.context import Context
from batchcli.core.errors import InputError
from batchcli.core.json_cells import JsonCells
from batchcli.core.messages import flag, listed, quoted
from batchcli.formats import DEFAULT_FORMAT
from batchcli.formats.input_options import InputOptions
from batchcli.formats.reader import Note, Reader
from batchcli.read.class_labels import match_class_labels
from batchcli.read.cleaned import clean_values
from batchcli.read.constants import Constants
from batchcli.read.entry import Entry
from batchcli.read.widen import widened, with_text
from batchcli.read.wrapper import Wrapper


class Union(Reader):
    def __init__(self, files: Sequence[tuple[Entry, Reader]], options: InputOptions) -> None:
        self.entries, readers = zip(*files, strict=True)
        super().__init__(readers[0].name if len(readers) == 1 else f"{readers[0].name} and the other inputs")
        self.readers: Sequence[Reader] = readers
        self._options = options
        self._refusals: dict[str, str] = {}
        may_exclude_from_others = options.exclude and len(readers) > 1
        if not (options.union or may_exclude_from_others or self._has_constants(self.entries[0])):
            self.names = readers[0].names

    def _has_constants(self, entry: Entry) -> bool:
        return bool(entry.partition or entry.declared or self._options.source_column)

    def scan(self, context: Context) -> None:
        self._scan_all(context)
        first = self.readers[0]
        _check_decimal_marks(self.readers)
        real = {
            column.name
            for reader in self.readers
            for column in reader.columns
            if column.name not in reader.fillers
        }
        columns_of = {
            reader: [column for column in reader.columns if column.name in real] for reader in self.readers
        }
        for reader in self.readers:
            if not self._options.union:
                self._check_names(columns_of[first], reader.name, columns_of[reader])
            self.rejected += (bad_record.after(self.rows) for bad_record in reader.rejected)
            self.rows += reader.rows
        self.columns = [
            replace(column, refusal=self._refusals[column.name]) if column.name in self._refusals else column
            for column in self._merge_columns(columns_of)
        ]
        if self._options.union:
            self._fill_in()
        for reader in self.readers:
            self.renamed |= reader.renamed
        self.format = (
            first.format if all(it.format == first.format for it in self.readers) else DEFAULT_FORMAT.name
        )
        self.stored_schema = _shared_schema(self.readers)
        types = {column.name: column.type for column in self.columns if not column.refusal}
        for reader, columns in columns_of.items():
            for column in columns:
                if not column.stats and column.type not in (types.get(column.name, column.type), pa.null()):
                    reader.notes.append(
                        Note(
                            f"reading column {quoted(column.name)} as {types[column.name]}, "
                            f"not {column.type}, to match the other inputs"
                        )
                    )
        is_all_text = all(reader.encoding for reader in self.readers)
        if is_all_text and any(column.has_long_floats for column in self.columns):
            from batchcli.read.long_floats import keep_numbers_apart

            self.columns = keep_numbers_apart(self, context)

    def _refuse(self, name: str, problem: str) -> None:
        """Refuse a column in which the files differ. If options may leave it out, only its use is an error."""
        options = self._options
        is_join_key = options.on is not None and ColumnFinder([name]).has(options.on)
        if options.is_verbatim or is_join_key or not (options.features or options.exclude):
            raise InputError(problem)
        self._refusals.setdefault(name, problem)

    def _check_names(
        self, first_columns: Sequence[Column], file_name: str, columns: Sequence[Column]
    ) -> None:
        wanted = dict.fromkeys(column.name for column in first_columns)
        found = dict.fromkeys(column.name for column in columns)
        if unshared := wanted.keys() ^ found.keys():
            difference = _describe_difference(wanted, found)
            problem = f"{file_name}: its columns differ from those of {self.readers[0].name}: {difference}"
            for name in unshared:
                self._refuse(name, problem)

    def _merge_columns(self, columns_of: Mapping[Reader, Sequence[Column]]) -> list[Column]:
        """Return one column for each name, in a type that holds its values in every file."""
        # For each column, what the text files say of it and what the others do, each with a file to name.
        merged: dict[str, dict[bool, tuple[Column, str]]] = {}
        for reader, columns in columns_of.items():
            for column in columns:
                views = merged.setdefault(column.name, {})
                is_text = column.stats is not None
                if is_text not in views:
                    views[is_text] = column, reader.name
                    continue
                earlier, first_file = views[is_text]
                if wider := widened(earlier, column):
                    views[is_text] = wider, first_file
                else:
                    self._refuse(column.name, _describe_conflict(views[is_text], (column, reader.name)))
        columns = []
        for name, views in merged.items():
            column, _ = next(iter(views.values()))
            if len(views) == 2:
                if mixed := with_text(views[False][0], views[True][0]):
                    column = mixed
                else:
                    self._refuse(name, _describe_conflict(views[False], views[True]))
            columns.append(column)
        return columns

    def _scan_all(self, context: Context) -> None:
        is_sent = [bool(context.cluster) and not it.shares_its_scan for it in self.readers]
        sent = context.spread(_scanned, compress(self.readers, is_sent))
        self.readers = [
            next(sent) if elsewhere else _scanned(reader, context)
            for reader, elsewhere in zip(self.readers, is_sent, strict=True)
        ]
        for kind in dict.fromkeys(type(it) for it in self.readers):
            kind.unify_columns([it for it in self.readers if type(it) is kind], context)
        self.readers = [
            Constants(reader, entry, self._options) if self._has_constants(entry) else reader
            for entry, reader in zip(self.entries, self.readers, strict=True)
        ]
        written_as = {column.written_as for reader in self.readers for column in reader.columns}
        if "amount" in written_as:
            from batchcli.read.amounts import read_amounts

            self.readers = read_amounts(self.readers, self._options, context)
        if "json" in written_as:
            self.readers = _agree_on_json_text(self.readers)
        self.readers = match_class_labels(self.readers)
        if self._options.na_values or self._options.trim:
            self.readers = [clean_values(reader, self._options) for reader in self.readers]

    def _fill_in(self) -> None:
        """For --union. The source column stays last."""
        columns = sorted(self.columns, key=lambda it: it.name == self._options.source_column)
        by_name, readers = {it.name: it for it in columns}, list(self.readers)
        for at, reader in enumerate(readers):
            own = {it.name for it in reader.columns}
            if lacking := [it for it in by_name if it not in own]:
                reader.notes.append(Note(f"there is no {listed(lacking)}; that is read as null"))
                by_name |= {name: by_name[name].with_nulls(reader.rows) for name in lacking}
                readers[at] = _Lacking(reader, set(lacking))
        self.columns, self.readers = list(by_name.values()), readers

    def block_sizes(self) -> Iterator[tuple[int, int]]:
        return (it for reader in self.readers for it in reader.block_sizes())

    def chunks(self, columns: Sequence[Column], span: range, context: Context) -> Iterator[LazyChunk]:
        start = 0
        for reader in self.readers:
            if own := range(max(span.start - start, 0), min(span.stop - start, reader.rows)):
                yield from reader.chunks(columns, own, context)
            start += reader.rows


class _Lacking(Wrapper):
    def __init__(self, file: Reader, names: set[str]) -> None:
        super().__init__(file)
        self._names = names

    def stored(self, columns: Sequence[Column]) -> list[Column]:
        return [it for it in columns if it.name not in self._names]

    def completed(self, columns: Sequence[Column], chunk: Chunk) -> Chunk:
        own = iter(chunk.columns)
        cells = [null_cells(it, chunk.rows) if it.name in self._names else next(own) for it in columns]
        return replace(chunk, columns=cells)


def _agree_on_json_text(readers: Sequence[Reader]) -> list[Reader]:
    """Where some inputs hold a column as JSON text and others as typed values, give all of it as text to parse."""
    as_text = {
        column.name: column for reader in readers for column in reader.columns if column.written_as == "json"
    }
    agreed: list[Reader] = []
    for reader in readers:
        typed = {
            column.name: column
            for column in reader.columns
            if column.name in as_text and not column.written_as
        }
        agreed.append(_AsJsonText(reader, typed, as_text) if typed else reader)
    return agreed


class _AsJsonText(Wrapper):
    def __init__(self, file: Reader, typed: Mapping[str, Column], as_text: Mapping[str, Column]) -> None:
        super().__init__(file)
        self._typed = typed
        self.columns = [as_text.get(column.name, column) for column in file.columns]

    def stored(self, columns: Sequence[Column]) -> list[Column]:
        return [self._typed.get(column.name, column) for column in columns]

    def completed(self, columns: Sequence[Column], chunk: Chunk) -> Chunk:
        cells = list(chunk.columns)
        for position, column in enumerate(columns):
            if column.name in self._typed:
                (values,) = replace(chunk, columns=[cells[position]]).values()
                cells[position] = Cells(JsonCells("null").nullable(values), column.type)
        return replace(chunk, columns=cells)


def _scanned(reader: Reader, context: Context) -> Reader:
    if not reader.is_scanned:
        reader.scan(context)
    return reader


def _shared_schema(readers: Sequence[Reader]) -> pa.Schema | None:
    """Return the schema that all the files have, if they have one, with the metadata whose keys are in all."""
    first = readers[0].stored_schema
    if first is None:
        return None
    metadata = first.metadata or {}
    for reader in readers[1:]:
        schema = reader.stored_schema
        if schema is None or not schema.equals(first):
            return None
        metadata = {key: value for key, value in metadata.items() if key in (schema.metadata or {})}
    return first.with_metadata(metadata)


def _check_decimal_marks(readers: Sequence[Reader]) -> None:
    """Among files that are written alike, a point may be a thousands separator if the others have commas."""
    with_floats = {
        it.guessed_decimal: it
        for it in readers
        if it.guessed_decimal and any(c.type == pa.float64() for c in it.columns)
    }
    for (delimiter, mark), reader in with_floats.items():
        if mark == "," and (other := with_floats.get((delimiter, "."))):
            raise InputError(
                f"{other.name} has decimal points, but {reader.name} has decimal commas; pass {flag('--decimal')}"
            )


def _describe_difference(wanted: Collection[str], found: Collection[str]) -> str:
    """Say how a file's column names differ from the wanted ones, and what to pass."""
    differences = []
    if lacking := [name for name in wanted if name not in found]:
        differences.append(f"lacks {listed(lacking)}")
    if added := [name for name in found if name not in wanted]:
        differences.append(f"adds {listed(added)}")
    if ("column_0" in wanted) != ("column_0" in found):
        way_out = f"{flag('--header')} or {flag('--no-header')} reads them alike"
    elif len(wanted) == len(found) == 1 and "text" in (*wanted, *found):
        way_out = f"if both are plain text, pass {flag('--input-format lines')}"
    elif lacking and added:
        way_out = f"{flag('--union')} takes them all, and {flag('--rename OLD=NEW')} makes two names one"
    else:
        way_out = f"{flag('--union')} takes them all"
    return f"it {' and '.join(differences)}; {way_out}"


def _describe_conflict(earlier: tuple[Column, str], later: tuple[Column, str]) -> str:
    first, first_file = earlier
    second, second_file = later
    return (
        f"{second_file}: column {quoted(second.name)} is {second.type}, but {first.type} in {first_file}, "
        f"and no type holds both; {flag('--types')} reads them as one"
    )
