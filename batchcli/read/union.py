"""Makes one table of several inputs. Columns are matched by name, and get a type that holds their values in all."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import compress

import pyarrow as pa
from pyarrow import types

from batchcli.core import compute as pc
from batchcli.core.arrow_types import is_list, is_text, working_type
from batchcli.core.cell_kinds import BLANK, Kind, infer_type
from batchcli.core.chunk import LazyChunk
from batchcli.core.column import Column
from batchcli.core.column_finder import ColumnFinder
from batchcli.core.context import Context
from batchcli.core.errors import InputError
from batchcli.core.forced_types import split_date_type
from batchcli.core.messages import flag, listed, quoted
from batchcli.formats import DEFAULT_FORMAT
from batchcli.formats.input_options import InputOptions
from batchcli.formats.reader import Note, Reader
from batchcli.formats.typed.reader import with_categories
from batchcli.read.class_labels import match_class_labels
from batchcli.read.entry import Entry
from batchcli.read.wrappers import WithCleanValues, WithConstants, WithJsonText, WithNullColumns

# Arrow can find a common type for any two types of one of these families.
_TYPE_FAMILIES = (
    types.is_integer,
    types.is_decimal,
    types.is_timestamp,
    types.is_date,
    types.is_time,
    types.is_duration,
)

# A column, and the name of a file that has it so.
_Sighting = tuple[Column, str]


class Union(Reader):
    """The rows of several inputs, one input after another."""

    def __init__(self, files: Sequence[tuple[Entry, Reader]], options: InputOptions) -> None:
        self.entries = [entry for entry, _ in files]
        self.readers = [reader for _, reader in files]
        first = self.readers[0]
        has_several = len(files) > 1 or first.file_count > 1
        super().__init__(f"{first.name} and the other inputs" if has_several else first.name)
        self._options = options
        # For each column in which the files differ: the error for using that column.
        self._refusals: dict[str, str] = {}
        may_exclude_from_others = options.exclude and has_several
        if not (options.union or may_exclude_from_others or self._has_constants(self.entries[0])):
            # No other file can add a column, so the names are known before the scan.
            self.names = first.names

    def _has_constants(self, entry: Entry) -> bool:
        return bool(entry.partition or entry.delta_columns or self._options.source_column)

    def scan(self, context: Context) -> None:
        self._scan_files(context)
        self._wrap_files(context)
        _check_decimal_marks(self.readers)
        columns_of = _list_real_columns(self.readers)
        if not self._options.union:
            self._check_names(columns_of)
        self.columns = self._merge_columns(columns_of)
        if self._options.union:
            self._add_lacking_columns()
        self._note_widened_columns(columns_of)
        self._add_up_files()
        is_all_text = all(reader.encoding for reader in self.readers)
        if is_all_text and any(column.has_long_floats for column in self.columns):
            from batchcli.read.long_floats import keep_numbers_apart

            self.columns = keep_numbers_apart(self, context)

    def _scan_files(self, context: Context) -> None:
        """Scan each file. On a cluster, a file is one task unless its scan makes tasks of its own."""
        are_sent = [bool(context.cluster) and not reader.shares_its_scan for reader in self.readers]
        returned = context.spread(_scan_file, compress(self.readers, are_sent))
        self.readers = [
            next(returned) if is_sent else _scan_file(reader, context)
            for reader, is_sent in zip(self.readers, are_sent, strict=True)
        ]
        for kind in dict.fromkeys(type(reader) for reader in self.readers):
            kind.unify_columns([reader for reader in self.readers if type(reader) is kind], context)

    def _wrap_files(self, context: Context) -> None:
        """Give each scanned file the columns and the conversions that the options or the other files call for."""
        options = self._options
        readers = [
            WithConstants(reader, entry, options) if self._has_constants(entry) else reader
            for entry, reader in zip(self.entries, self.readers, strict=True)
        ]
        written_as = {column.written_as for reader in readers for column in reader.columns}
        if "amount" in written_as:
            from batchcli.read.amounts import read_amounts

            readers = read_amounts(readers, options, context)
        if any(split_date_type(type)[0] for type in written_as):
            from batchcli.read.date_columns import read_date_columns

            readers = read_date_columns(readers, context)
        if "json" in written_as:
            readers = _agree_on_json_text(readers)
        readers = match_class_labels(readers)
        if options.na_values or options.trim:
            readers = [WithCleanValues(reader, options) for reader in readers]
        self.readers = readers

    def _refuse(self, name: str, problem: str) -> None:
        """Refuse a column in which the files differ. If options may leave it out, only its use is an error."""
        options = self._options
        is_join_key = options.on is not None and ColumnFinder([name]).has(options.on)
        if options.is_verbatim or is_join_key or not (options.features or options.exclude):
            raise InputError(problem)
        self._refusals.setdefault(name, problem)

    def _check_names(self, columns_of: Mapping[Reader, Sequence[Column]]) -> None:
        """Refuse each column that the first file has and another lacks, or the reverse."""
        first = self.readers[0]
        wanted = dict.fromkeys(column.name for column in columns_of[first])
        for reader, columns in columns_of.items():
            found = dict.fromkeys(column.name for column in columns)
            if unshared := wanted.keys() ^ found.keys():
                difference = _describe_difference(wanted, found)
                for name in unshared:
                    self._refuse(
                        name, f"{reader.name}: its columns differ from those of {first.name}: {difference}"
                    )

    def _merge_columns(self, columns_of: Mapping[Reader, Sequence[Column]]) -> list[Column]:
        """Return one column for each name, in a type that holds its values in every file."""
        # The text files are merged among themselves, and so are the typed files. The two meet only at the end.
        in_text_files: dict[str, _Sighting] = {}
        in_typed_files: dict[str, _Sighting] = {}
        first_columns: dict[str, Column] = {}
        for reader, columns in columns_of.items():
            for column in columns:
                first_columns.setdefault(column.name, column)
                # Only a column that was parsed from text has `stats`.
                self._add_sighting(in_text_files if column.stats else in_typed_files, column, reader.name)
        merged_columns = []
        for name, first_column in first_columns.items():
            column, _ = in_text_files[name] if first_column.stats else in_typed_files[name]
            if name in in_text_files and name in in_typed_files:
                if common_column := _merge_typed_with_text(in_typed_files[name][0], in_text_files[name][0]):
                    column = common_column
                else:
                    self._refuse(name, _describe_conflict(in_typed_files[name], in_text_files[name]))
            if name in self._refusals:
                column = replace(column, refusal=self._refusals[name])
            merged_columns.append(column)
        return merged_columns

    def _add_sighting(self, merged: dict[str, _Sighting], column: Column, file_name: str) -> None:
        """Widen the entry of `merged` for this column's name, so that it also holds this column."""
        if column.name not in merged:
            merged[column.name] = column, file_name
            return
        earlier, first_file = merged[column.name]
        if column is earlier and not column.stats:
            # Files that share a scan share its columns too.
            return
        if wider := _merge_alike(earlier, column, adds_fields=self._options.union):
            merged[column.name] = wider, first_file
        else:
            self._refuse(column.name, _describe_conflict((earlier, first_file), (column, file_name)))

    def _add_lacking_columns(self) -> None:
        """For --union, give each file nulls for the columns that it lacks. The source column stays last."""
        columns = sorted(self.columns, key=lambda column: column.name == self._options.source_column)
        by_name = {column.name: column for column in columns}
        for position, reader in enumerate(self.readers):
            own = {column.name for column in reader.columns}
            if lacking := [name for name in by_name if name not in own]:
                reader.notes.append(Note(f"there is no {listed(lacking)}; that is read as null"))
                for name in lacking:
                    by_name[name] = by_name[name].with_nulls(reader.rows)
                self.readers[position] = WithNullColumns(reader, lacking)
        self.columns = list(by_name.values())

    def _note_widened_columns(self, columns_of: Mapping[Reader, Sequence[Column]]) -> None:
        """Give a typed file a note for each column that is read in another type than its own."""
        merged_types = {column.name: column.type for column in self.columns if not column.refusal}
        for reader, columns in columns_of.items():
            for column in columns:
                type = merged_types.get(column.name, column.type)
                if not column.stats and column.type not in (type, pa.null()):
                    change = f"reading column {quoted(column.name)} as {type}, not {column.type}"
                    message = f"{change}, to match the other inputs"
                    if types.is_nested(type) and common_type(column.type, type) is None:
                        message += "; the fields that it lacks are null"
                    reader.notes.append(Note(message))

    def _add_up_files(self) -> None:
        """Take over the files' rows, bad records and renamed columns, and their format and schema if all agree."""
        for reader in self.readers:
            self.rejected += (bad_record.after(self.rows) for bad_record in reader.rejected)
            self.rows += reader.rows
            self.renamed |= reader.renamed
        formats = {reader.format for reader in self.readers}
        self.format = formats.pop() if len(formats) == 1 else DEFAULT_FORMAT.name
        self.stored_schema = _find_shared_schema(self.readers)

    def block_sizes(self) -> Iterator[tuple[int, int]]:
        for reader in self.readers:
            yield from reader.block_sizes()

    def chunks(self, columns: Sequence[Column], span: range, context: Context) -> Iterator[LazyChunk]:
        start = 0
        for reader in self.readers:
            own_span = range(max(span.start - start, 0), min(span.stop - start, reader.rows))
            if own_span:
                yield from reader.chunks(columns, own_span, context)
            start += reader.rows


def _scan_file(reader: Reader, context: Context) -> Reader:
    """Scan a file unless it has been, and return its reader. A cluster's worker returns a copy."""
    if not reader.is_scanned:
        reader.scan(context)
    return reader


def _list_real_columns(readers: Sequence[Reader]) -> dict[Reader, list[Column]]:
    """Return each file's columns, without those that are only the work of trailing separators in every file."""
    real = {
        column.name for reader in readers for column in reader.columns if column.name not in reader.fillers
    }
    return {reader: [column for column in reader.columns if column.name in real] for reader in readers}


def _agree_on_json_text(readers: Sequence[Reader]) -> list[Reader]:
    """Where some inputs hold a column as JSON text and others as typed values, give all of it as text to parse."""
    as_text = {
        column.name: column for reader in readers for column in reader.columns if column.written_as == "json"
    }
    agreed = []
    for reader in readers:
        has_typed = any(column.name in as_text and not column.written_as for column in reader.columns)
        agreed.append(WithJsonText(reader, as_text) if has_typed else reader)
    return agreed


def _find_shared_schema(readers: Sequence[Reader]) -> pa.Schema | None:
    """Return the schema that all the files have, if they have one, with the metadata whose keys are in all."""
    first = readers[0].stored_schema
    if first is None:
        return None
    metadata = first.metadata or {}
    for reader in readers[1:]:
        schema = reader.stored_schema
        if schema is None or not schema.equals(first):
            return None
        keys = schema.metadata or {}
        metadata = {key: value for key, value in metadata.items() if key in keys}
    return first.with_metadata(metadata)


def _check_decimal_marks(readers: Sequence[Reader]) -> None:
    """Refuse files with one delimiter but both decimal marks, since the points may then separate thousands."""
    with_floats = {
        reader.guessed_decimal: reader
        for reader in readers
        if reader.guessed_decimal and any(column.type == pa.float64() for column in reader.columns)
    }
    for (delimiter, mark), reader in with_floats.items():
        other = with_floats.get((delimiter, "."))
        if mark == "," and other:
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


def _describe_conflict(earlier: _Sighting, later: _Sighting) -> str:
    """Say that a column's types in two files do not go together, and name the option that helps with these two."""
    first, first_file = earlier
    second, second_file = later
    conflict = (
        f"{second_file}: column {quoted(second.name)} is {second.type}, but {first.type} in {first_file}"
    )
    pair = (first.type, second.type)
    if not any(types.is_nested(getattr(type, "storage_type", type)) for type in pair):
        way_out = f"{flag('--types')} reads them as one"
    elif any(map(is_text, pair)):
        way_out = f"if the text is JSON, pass {flag('--types', f'{second.name}=json')}"
    elif _merge_alike(first, second, adds_fields=True):
        return f"{conflict}; {flag('--union')} takes all the fields, with nulls for those that a file lacks"
    else:
        way_out = f"{flag('--exclude')} leaves it out"
    return f"{conflict}, and no type holds both; {way_out}"


# One column out of the same column in two inputs


def _merge_alike(first: Column, second: Column, adds_fields: bool) -> Column | None:
    """Merge two columns that are both read from text, or both typed. Return None if no type holds both."""
    merged = replace(
        first,
        note=first.note or second.note,
        refusal=first.refusal or second.refusal,
        has_long_floats=first.has_long_floats or second.has_long_floats,
        is_reference=_are_references(first, second),
        is_int96=first.is_int96 or second.is_int96,
        is_respelled=first.is_respelled or second.is_respelled,
    )
    if first.stats and second.stats:
        stats = first.stats + second.stats
        type = first.type if first.is_forced else infer_type(stats.kinds)
        return replace(merged, field=first.field.with_type(type), stats=stats)
    if types.is_dictionary(first.type) and first.type == second.type:
        return _add_categories(merged, second.categories)
    # The fields of a reference to a file are not data, so they must not join those of another struct.
    has_references = first.is_reference or second.is_reference
    type = common_type(first.type, second.type, adds_fields and not has_references)
    if type is None:
        return None
    categories = None
    if types.is_dictionary(type):
        categories = second.categories if types.is_null(first.type) else first.categories
    field = first.field.with_type(type).with_nullable(first.field.nullable or second.field.nullable)
    return replace(merged, field=field, categories=categories)


def _are_references(*columns: Column) -> bool:
    """Whether columns point to files.

    One that only has the type of references, in some input, must never be followed.
    """
    flags = [column.is_reference for column in columns if not types.is_null(column.type)]
    return bool(flags) and all(flags)


def _add_categories(column: Column, categories: pa.Array | None) -> Column:
    """Add another file's categories to a dictionary column. None stands for more than are worth listing."""
    if column.categories is None or categories is None:
        type = pa.dictionary(pa.int32(), column.type.value_type)
        return replace(column, field=column.field.with_type(type), categories=None)
    return with_categories(column, pc.unique(pa.concat_arrays([column.categories, categories])))


def _merge_typed_with_text(typed: Column, from_text: Column) -> Column | None:
    """Merge a column that is typed in some inputs and text in others. Return None if no type holds both."""
    assert from_text.stats
    kinds = from_text.stats.kinds
    type = _without_dictionary(typed.type)
    # Text keeps whatever was typed, and a column of NA fits among any values.
    if not is_text(type) and (kinds & ~BLANK or types.is_null(type)):
        type = common_type(type, from_text.type)
        if type is None:
            return None
        would_round = types.is_floating(type) and kinds & Kind.INEXACT
        would_overflow = type == pa.int64() and kinds & Kind.UNSIGNED
        if would_round or would_overflow:
            return None
    return Column(
        pa.field(typed.name, type),
        is_partly_text=True,
        is_forced=typed.is_forced,
        note=typed.note,
        refusal=from_text.refusal,
    )


def common_type(first: pa.DataType, second: pa.DataType, adds_fields: bool = False) -> pa.DataType | None:
    """Return a type for the values of both types, or None if there is none.

    A value may still not fit, as a very large integer among floats does not. Reading such a value is an error.
    Structs are matched by their fields' names, at any depth. With `adds_fields`, those names may differ.
    """
    if first == second or types.is_null(second):
        return first
    if types.is_null(first):
        return second
    first = _without_dictionary(first)
    second = _without_dictionary(second)
    if working_type(first) == working_type(second):
        return first
    pair = (first, second)
    if all(is_list(type) or types.is_fixed_size_list(type) for type in pair):
        item = common_type(first.value_type, second.value_type, adds_fields)
        return None if item is None else pa.list_(item)
    if all(map(types.is_map, pair)):
        key = common_type(first.key_type, second.key_type)
        item = common_type(first.item_type, second.item_type, adds_fields)
        return None if key is None or item is None else pa.map_(key, item)
    if all(map(types.is_struct, pair)):
        return _common_struct(first, second, adds_fields)
    return _common_scalar_type(first, second)


def _without_dictionary(type: pa.DataType) -> pa.DataType:
    return type.value_type if types.is_dictionary(type) else type


def _common_struct(first: pa.StructType, second: pa.StructType, adds_fields: bool) -> pa.StructType | None:
    """Return a struct with the fields of the first one, and then those that only the second one has."""
    has_repeated_names = any(len(set(struct.names)) < struct.num_fields for struct in (first, second))
    if has_repeated_names or (set(first.names) != set(second.names) and not adds_fields):
        return None
    members = {field.name: field.type for field in first}
    for field in second:
        members[field.name] = common_type(members.get(field.name, pa.null()), field.type, adds_fields)
    return None if any(type is None for type in members.values()) else pa.struct(members)


def _common_scalar_type(first: pa.DataType, second: pa.DataType) -> pa.DataType | None:
    pair = (first, second)
    if all(map(types.is_floating, pair)):
        return max(pair, key=lambda type: type.bit_width)
    if any(map(types.is_floating, pair)) and any(map(types.is_integer, pair)):
        return pa.float64()
    if not any(is_in_family(first) and is_in_family(second) for is_in_family in _TYPE_FAMILIES):
        return None
    try:
        schemas = [pa.schema({"": type}) for type in pair]
        return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except pa.ArrowException:
        return None
