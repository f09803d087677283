"""WebDataset shards: tar archives in which adjacent members that share a key are one sample.

batchcli writes a row as its files, KEY.cls with its label's code, and KEY.json with its other columns. The key is the
row's number in the source, so a member's name is always short and has no dot of its own.
"""

import io
import json
import os
import re
import tarfile
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby, islice
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa

from batchcli.core import compute as pc
from batchcli.core import prices, text
from batchcli.core.arrays import Ints
from batchcli.core.arrow_types import working_type
from batchcli.core.chunk import Cells, Chunk
from batchcli.core.column import Column
from batchcli.core.context import Context
from batchcli.core.errors import InputError
from batchcli.core.json_cells import JsonCells, json_strings
from batchcli.core.messages import listed, quoted, reason
from batchcli.core.notes import Changes
from batchcli.core.passes import read_values
from batchcli.core.table import Table
from batchcli.formats import FORMAT_OF_SUFFIX, FORMATS
from batchcli.formats.carried import (
    BLOCK_BYTES,
    REFERENCE,
    TEMPORARY,
    CarriedFile,
    ListedFiles,
    choose_kind,
    find_references,
    get_paths,
    get_sizes,
    holds_files,
    is_stored_file,
    make_file_column,
    pack_references,
    rank_suffix,
    suffix_in,
    unpack_files,
)
from batchcli.formats.input_options import InputOptions
from batchcli.formats.output_options import OutputOptions
from batchcli.formats.shard import FileWriter, ShardDecoder, ShardEncoder, StoredRows
from batchcli.formats.text.encodings import open_as_text
from batchcli.formats.text.from_text import from_json, parse_json
from batchcli.runtime.storage import files
from batchcli.runtime.storage.files import Payload, Pieces
from batchcli.runtime.storage.origin import Origin, reading
from batchcli.runtime.storage.scratch import spilling

_BLOCK = 512
_END = bytes(2 * _BLOCK)
# A ustar header is a name, these fields of mode, owner and group, a size, the time, a checksum, and the rest.
_MODE_AND_OWNERS = b"0000644\0" + 2 * b"0000000\0"
_TIME = b"00000000000\0"
_REST = (b"0" + bytes(100) + b"ustar\x0000").ljust(_BLOCK - 156, b"\0")
_FIXED_CHECKSUM = sum(_MODE_AND_OWNERS + _TIME + 8 * b" " + _REST)
_PLAIN_SUFFIX = re.compile("[a-z0-9_]{1,20}")
_MOST_MEMBER_KINDS = 64
_SAMPLES_AT_ONCE = 1 << 13
_UNPACK = "unpack it, and name the folder"


def find_class_label(names: Sequence[str], types: Sequence[pa.DataType], labels: Sequence[str]) -> int | None:
    """Return the position of the column that becomes KEY.cls: the only label, if it holds integers."""
    if len(labels) != 1:
        return None
    position = names.index(labels[0])
    return position if pa.types.is_integer(types[position]) else None


def encode_members(
    names: Sequence[str], columns: Sequence[Cells], style: JsonCells, row_ids: Ints, changes: Changes
) -> list[pa.Array]:
    """Return, for each column, the text `,"name":value` of each row."""
    members = []
    for name, key, cells in zip(names, json_strings(names), columns, strict=True):
        style.audit(name, cells, row_ids, changes)
        members.append(text.concat(f",{key}:", style.encode(cells)))
    return members


# Writing


class _Sample(NamedTuple):
    row_id: int
    # Each suffix with its bytes, or with a file too large to hold.
    members: list[tuple[str, bytes | CarriedFile]]


class TarEncoder(ShardEncoder):
    """The encoded rows are the members of the JSON object, the label's code, and then each column of files."""

    extension = ".tar"
    largest_held_file = BLOCK_BYTES

    def __init__(self, table: Table, options: OutputOptions, context: Context) -> None:
        layout = table.layout
        self._names = layout.names()
        self._style = JsonCells(options.non_finite)
        self.may_refuse = self._style.may_refuse
        self._file_positions = [
            position for position, column in enumerate(layout.columns) if holds_files(column)
        ]
        types = [column.type for column in layout.columns]
        self._label = find_class_label(self._names, types, layout.names(layout.labels))
        self._json_positions = [
            position for position in range(len(types)) if position not in self._file_positions
        ]
        self._class_names = None
        if self._label is not None:
            label = self._names[self._label]
            if label in table.label_classes:
                self._class_names = pa.array(table.label_classes[label])
            elif label in ("label", "cls"):
                # A reader gives KEY.cls one of these names by itself.
                self._json_positions.remove(self._label)
        for column in find_references(table.columns):
            _note_mixed_suffixes(table, column, context)

    def encode(self, chunk: Chunk, row_ids: Ints, changes: Changes) -> list[pa.Array]:
        """Return each row's JSON members as one text, its label's code as text, and then each column of files."""
        columns = chunk.cells()
        codes = pa.nulls(chunk.rows, text.TEXT)
        if self._label is not None:
            class_numbers = columns[self._label].values()
            codes = class_numbers.cast(text.TEXT)
            if self._class_names is not None:
                class_names = self._class_names.take(class_numbers)
                columns[self._label] = Cells(
                    class_names.cast(working_type(class_names.type)), class_names.type
                )
        keys = [self._names[position] for position in self._json_positions]
        values = [columns[position] for position in self._json_positions]
        json_members = encode_members(keys, values, self._style, row_ids, changes)
        path_column = values[keys.index("path")].values() if "path" in keys else None
        file_columns = [columns[position].values() for position in self._file_positions]
        for position, array in zip(self._file_positions, file_columns, strict=True):
            json_members.append(self._encode_path(self._names[position], array, path_column))
        json_bodies = text.concat(*json_members) if json_members else pa.repeat(text.literal(""), chunk.rows)
        return [json_bodies, codes, *file_columns]

    def _encode_path(self, name: str, array: pa.Array, path_column: pa.Array | None) -> pa.Array:
        """Return the JSON member with each file's path, which is left out where the column `path` says the same."""
        has_no_file = (
            array.is_null() if array.type == REFERENCE else pc.struct_field(array, "bytes").is_null()
        )
        paths = text.set_null(text.fill_null(get_paths(array), ""), text.as_mask(has_no_file))
        (key,) = json_strings([name])
        members = text.concat(f",{key}:", self._style.encode(Cells(paths, text.TEXT)))
        if path_column is None or path_column.type != text.TEXT:
            return members
        return pc.if_else(pc.equal(paths, path_column).fill_null(False), text.literal(""), members)

    def part(self, rows: list[pa.Array], row_ids: Ints) -> list[_Sample]:
        """Turn encoded rows into samples, each with its files, its KEY.cls if it has a code, and its KEY.json."""
        records, codes = (array.cast(pa.large_binary()).to_pylist() for array in rows[:2])
        file_columns = list(map(unpack_files, rows[2:]))
        names = [self._names[position] for position in self._file_positions]
        samples = []
        for row_id, record, code, *row_files in zip(
            row_ids.tolist(), records, codes, *file_columns, strict=True
        ):
            members = _name_members(names, row_files)
            if code is not None:
                members.append(("cls", code))
            # Each JSON member was encoded with a comma before it, which the first must lose.
            members.append(("json", b"{%b}" % record[1:]))
            samples.append(_Sample(row_id, members))
        return samples

    def writer(self, context: Context | None = None) -> FileWriter:
        return _TarWriter()

    def most_row_bytes(self, rows: list[pa.Array]) -> Ints:
        """Return the most bytes that each row takes in the archive, with its members' headers and padding."""

        def measure_members(sizes: Ints, is_present: Any) -> Ints:
            measured: Ints = (_BLOCK + sizes + -sizes % _BLOCK) * is_present
            return measured

        records, codes, *file_columns = rows
        total = measure_members(np.maximum(text.byte_lengths(records), 1) + 1, True)
        total += 2 * _BLOCK * text.as_mask(codes.is_valid())
        for array in file_columns:
            total += measure_members(get_sizes(array), text.as_mask(array.is_valid()))
        return total

    def most_overhead(self, cap: int) -> int:
        return len(_END)


def _note_mixed_suffixes(table: Table, column: Column, context: Context) -> None:
    """Say if one column's files get several keys, since a reader that expects one key fails on the others."""
    suffixes = sorted(set().union(*table.summarise([column], _list_member_suffixes, context)))
    if len(suffixes) > 1:
        context.note(
            f"the files in {quoted(column.name)} have the suffixes {listed(suffixes)}; webdataset takes any of them "
            f"as {quoted(';'.join(suffixes))}, but Hugging Face's datasets needs one suffix, or Parquet"
        )


def _list_member_suffixes(arrays: list[pa.Array]) -> set[str]:
    return {suffix_in(path) for path in get_paths(arrays[0]).to_pylist() if path}


def _name_members(
    columns: Sequence[str], row_files: Sequence[CarriedFile | None]
) -> list[tuple[str, bytes | CarriedFile]]:
    """Pair a row's files with their members' suffixes.

    Where a file's own suffix is taken, its column's name precedes it.
    """
    members: dict[str, bytes | CarriedFile] = {}
    for column, file in zip(columns, row_files, strict=True):
        if file is None:
            continue
        suffix = file.suffix
        if not _PLAIN_SUFFIX.fullmatch(suffix):
            suffix = "bin"
        if suffix in members or suffix in ("json", "cls"):
            word = column if _PLAIN_SUFFIX.fullmatch(column) else f"file{len(members)}"
            suffix = f"{word}.{suffix}"
        members[suffix] = file.read() if file.size <= BLOCK_BYTES else file
    return list(members.items())


def _make_header(name: bytes, size: int) -> bytes:
    """Return the 512-byte tar header of a member."""
    # From 8 GiB on, a size is binary, as GNU tar writes it.
    size_field = b"%011o\0" % size if size < 8**11 else b"\x80" + size.to_bytes(11)
    checksum = b"%06o\0 " % (_FIXED_CHECKSUM + sum(name) + sum(size_field))
    return b"".join((name.ljust(100, b"\0"), _MODE_AND_OWNERS, size_field, _TIME, checksum, _REST))


class _TarWriter(FileWriter):
    """Gives each sample a key. A row that comes again gets a new one, since readers would merge the two."""

    def __init__(self) -> None:
        self._uses = Counter[int]()

    def add(self, part: list[_Sample]) -> Pieces:
        pieces: list[bytes] = []
        for row_id, members in part:
            self._uses[row_id] += 1
            uses = self._uses[row_id]
            key = f"{row_id:06}" if uses == 1 else f"{row_id:06}-{uses}"
            for suffix, content in members:
                size = len(content) if isinstance(content, bytes) else content.size
                pieces.append(_make_header(f"{key}.{suffix}".encode(), size))
                if isinstance(content, bytes):
                    pieces.append(content)
                else:
                    yield b"".join(pieces)
                    pieces = []
                    yield from content.read_blocks()
                pieces.append(bytes(-size % _BLOCK))
        yield b"".join(pieces)

    def flush(self) -> Payload:
        return []

    def close(self) -> Payload:
        return [_END]


# Reading


class _Member(NamedTuple):
    name: str
    key: str  # the name up to the first dot after its last slash
    suffix: str  # all that follows that dot, in lower case
    start: int
    size: int


def _list_samples(file: IO[bytes] | io.BufferedIOBase) -> Iterator[list[_Member]]:
    """Yield the members of each sample. A sample ends where the key changes or a suffix comes again."""
    for _, members in groupby(_list_members(file), lambda member: member.key):
        sample: list[_Member] = []
        for member in members:
            if any(earlier.suffix == member.suffix for earlier in sample):
                yield sample
                sample = []
            sample.append(member)
        yield sample


def _list_members(file: IO[bytes] | io.BufferedIOBase) -> Iterator[_Member]:
    """Yield the files of an archive, without the hidden ones. Raise ValueError if the archive is damaged."""
    try:
        with tarfile.open(fileobj=file, mode="r:") as archive:
            while info := archive.next():
                # The archive would keep a list of all that it has read.
                archive.members.clear()  # type: ignore[attr-defined]
                folder, slash, name = info.name.rpartition("/")
                if info.isdir() or name.startswith(".") or re.match(r"__\w+__(/|$)", info.name):
                    continue
                if not info.isreg() or info.issparse():
                    raise ValueError(f"its member {quoted(info.name)} is a link or a special file")
                stem, _, suffix = name.partition(".")
                yield _Member(info.name, folder + slash + stem, suffix.lower(), info.offset_data, info.size)
            end = archive.offset
    except tarfile.TarError as error:
        raise ValueError(reason(error)) from error
    # Python's reader takes a header that is damaged or missing for the end.
    file.seek(end)
    rest = file.read(BLOCK_BYTES)
    if len(rest) < _BLOCK or rest.strip(b"\0"):
        raise ValueError(f"it is cut short or damaged at byte {end:,}")


def _read_member(file: IO[bytes] | io.BufferedIOBase, member: _Member) -> bytes:
    """Return a member's bytes, and leave the file's position as it was, since the listing goes on from there."""
    position = file.tell()
    file.seek(member.start)
    content = file.read(member.size)
    file.seek(position)
    return content


class TarFile(ListedFiles):
    """Reads any WebDataset shard. KEY.json gives columns, KEY.cls a label, and each other member a column of files."""

    def __init__(self, format: str, origin: Origin, options: InputOptions, context: Context) -> None:
        super().__init__(origin.name, format, options)
        self._origin = origin
        # What the listing finds. The main file of each sample has the key None.
        self._references: dict[str | None, list[pa.Array]] = {}
        self._piece_rows: list[int] = []
        self._main_suffixes: set[str] = set()
        self._suffix_of_column: dict[str, str] = {}
        self._records: list[bytes] = []
        self._codes: list[int | None] = []
        self._suffixes_of_key: dict[str, str] = {}

    @property
    def shares_its_scan(self) -> bool:
        """The archive is listed here, and not by a cluster's worker, whose temporary files would not last."""
        return True

    def scan(self, context: Context) -> None:
        """List the archive's samples, and make columns of them. The files are referred to, and not yet read."""
        self._place, self._modified = self._keep_on_disk(context)
        with reading(self.name), open(self._place, "rb") as file:
            try:
                samples = _list_samples(file)
                while rows := [
                    self._add_sample(file, sample) for sample in islice(samples, _SAMPLES_AT_ONCE)
                ]:
                    self._keep_rows(rows, context)
            except ValueError as error:
                raise InputError(f"{self.name}: can't read this tar archive: {reason(error)}") from error
        if not self._records:
            raise InputError(f"{self.name}: the tar archive holds no file")
        context.advance(self._origin.size)
        self.set_columns(self._make_columns(context))
        self._references = {}
        self._records = []
        self._codes = []
        self._suffixes_of_key = {}
        super().scan(context)

    def _keep_on_disk(self, context: Context) -> tuple[str, int]:
        """Return the path and the time of a local file that holds the archive, so that references can point into it."""
        origin = self._origin
        if isinstance(origin.content, str) and not origin.is_remote:
            with reading(self.name):
                modified = TEMPORARY if origin.version is None else os.stat(origin.content).st_mtime_ns
            return origin.content, modified
        place = context.scratch.new_path()
        with spilling(place), origin.open() as file:
            files.write_private(place, iter(lambda: file.read(BLOCK_BYTES), b""))
        return place, TEMPORARY

    def _add_sample(self, file: IO[bytes], sample: list[_Member]) -> dict[str | None, CarriedFile]:
        """Append a sample's KEY.json to `_records` and its KEY.cls to `_codes`, and return its files by column."""
        self._check_adjacent(sample)
        record: dict[str, Any] | None = None
        code = None
        file_members = []
        for member in sample:
            value = _parse_member(_read_member(file, member)) if member.suffix in ("json", "cls") else None
            if member.suffix == "json" and isinstance(value, dict):
                record = value
            elif member.suffix == "cls" and type(value) is int and abs(value) < 2**63:
                code = value
            elif member.suffix == "cls":
                raise ValueError(f"its member {quoted(member.name)} does not hold the number of a class")
            else:
                file_members.append(member)
        format = FORMAT_OF_SUFFIX.get(f".{suffix_in(sample[0].name)}")
        if len(sample) == 1 and format and (format.is_text or format.is_read_by_spark):
            raise InputError(f"{self.name}: it is a tar archive of tables, such as {sample[0].name}", _UNPACK)
        record = record or {}
        row = self._describe_files(file_members, record)
        self._records.append(json.dumps(record).encode() + b"\n")
        self._codes.append(code)
        return row

    def _check_adjacent(self, sample: list[_Member]) -> None:
        """Refuse a sample whose members lie apart. A key may come again with the same members, as in joined shards."""
        suffixes = [member.suffix for member in sample]
        earlier_suffixes = self._suffixes_of_key.setdefault(sample[0].key, "/".join(suffixes))
        if set(earlier_suffixes.split("/")).isdisjoint(suffixes):
            raise InputError(
                f"{self.name}: {quoted(sample[0].name)} is not next to the other members of its sample",
                _UNPACK,
            )

    def _describe_files(
        self, members: list[_Member], record: dict[str, Any]
    ) -> dict[str | None, CarriedFile]:
        """Return a sample's files by their column. The record gives up the keys that only hold those files' paths."""
        # A member such as KEY.mask.png is named for its column.
        members.sort(key=lambda member: (member.suffix.count("."), rank_suffix(suffix_in(member.name))))
        row: dict[str | None, CarriedFile] = {}
        for member in members:
            suffix = suffix_in(member.name)
            is_main_file = not row
            if is_main_file:
                column = None
                self._main_suffixes.add(suffix)
                path = _take_main_path(record, member.name, suffix)
            else:
                inner_name = member.suffix.rpartition(".")[0]
                column = inner_name if _names_file(record.get(inner_name), suffix) else member.suffix
                self._suffix_of_column[column] = suffix
                path = _take_path(record, column, suffix)
            row[column] = CarriedFile(
                path or member.name,
                member.size,
                self._place,
                self._modified,
                member.start,
                is_member_name=not path,
            )
        return row

    def _keep_rows(self, rows: Sequence[dict[str | None, CarriedFile]], context: Context) -> None:
        """Append these samples' files to `_references`. A column that is new gets nulls for the earlier samples."""
        for column in set().union(*rows).difference(self._references):
            self._references[column] = [pa.nulls(count, REFERENCE) for count in self._piece_rows]
        if len(self._references) > _MOST_MEMBER_KINDS:
            raise InputError(
                f"{self.name}: it is no WebDataset shard, as its members' names have over {_MOST_MEMBER_KINDS} "
                f"different endings: {listed(sorted(self._suffix_of_column), 3)}",
                _UNPACK,
            )
        self._piece_rows.append(len(rows))
        size = sum(map(len, self._records[-len(rows) :]))
        for column, pieces in self._references.items():
            pieces.append(pack_references([row.get(column) for row in rows]))
            size += pieces[-1].nbytes
        context.budget.reserve(prices.listed_files(self.name, size))

    def _make_columns(self, context: Context) -> list[tuple[Column, pa.Array]]:
        """Return each column with its values: those from KEY.json with `path` first, KEY.cls, and then the files."""
        file_columns = self._make_file_columns()
        file_column_names = {column.name for column, _ in file_columns}
        # A sample that lacks one of the files has a null in place of its path. Such nulls make no column.
        columns = [
            (column, values)
            for column, values in self._parse_records(context)
            if not (column.name in file_column_names and values.null_count == len(values))
        ]
        columns.sort(key=lambda pair: pair[0].name != "path")
        names = [column.name for column, _ in columns]
        if any(code is not None for code in self._codes):
            name = "cls" if "label" in names else "label"
            position = names.index(name) if name in names else len(names)
            columns.insert(position, (Column(pa.field(name, pa.int64())), pa.array(self._codes, pa.int64())))
        return columns + file_columns

    def _make_file_columns(self) -> list[tuple[Column, pa.Array]]:
        """Return each column of files with its references. The main files come first, named for their kind."""
        file_columns = []
        for name in sorted(self._references, key=lambda name: name or ""):
            kind = choose_kind(self._main_suffixes if name is None else [self._suffix_of_column[name]])
            references = pa.chunked_array(self._references[name])
            file_columns.append((make_file_column(name or kind, kind), references))
        return file_columns

    def _parse_records(self, context: Context) -> list[tuple[Column, pa.Array]]:
        """Read the JSON members as one file of JSON Lines, so that their columns get their types by its rules."""
        if all(record == b"{}\n" for record in self._records):
            return []
        content = b"".join(self._records)
        lines = open_as_text(Origin(f"the JSON members of {self.name}", content, len(content)), "utf-8")
        local_context = Context(context.budget, context.scratch)
        reader = FORMATS["jsonl"].load("reader")("jsonl", lines, InputOptions((self.name,)), local_context)
        reader.scan(local_context)
        values = read_values(reader, reader.columns, local_context, lines.origin.name)
        return [(Column(column.field), array) for column, array in zip(reader.columns, values, strict=True)]


def _parse_member(content: bytes) -> Any:
    """Return the JSON value that a member holds, or None if it holds none."""
    try:
        return json.loads(content)
    except (ValueError, RecursionError):
        return None


def _names_file(value: object, suffix: str) -> bool:
    """Whether a value in a sample's record can be the path of its member with this suffix."""
    return isinstance(value, str) and (not value or suffix in (suffix_in(value), "bin"))


def _take_path(record: dict[str, Any], key: str, suffix: str) -> str | None:
    """Remove and return the path of a member with this suffix, if the record has one under the key."""
    return record.pop(key) if _names_file(record.get(key), suffix) else None


def _take_main_path(record: dict[str, Any], member_name: str, suffix: str) -> str | None:
    """Return the path that a record has for its sample's main file, or None.

    A key such as "image" or "file" is removed from the record, but "path" stays, as it is a column too. A record
    with none of these gets the member's name as its "path".
    """
    path = _take_path(record, choose_kind([suffix]), suffix) or _take_path(record, "file", suffix)
    if path is None and _names_file(record.get("path"), suffix):
        path = record["path"]
    elif path is None and "path" not in record:
        record["path"] = member_name
    return path


class TarDecoder(ShardDecoder):
    """Reads the shards that `TarEncoder` wrote. The stored rows are the schema's columns, with the files' bytes."""

    def read_heading(self, file: io.BufferedIOBase) -> object:
        return None

    def read_pieces(self, file: io.BufferedIOBase, piece_bytes: int) -> Iterator[StoredRows]:
        """Yield the shard's rows, about `piece_bytes` of the archive at a time."""
        samples: list[list[bytes | None]] = []
        size = 0
        for sample in _list_samples(file):
            contents = {member.suffix: _read_member(file, member) for member in sample}
            samples.append([contents.pop("json"), contents.pop("cls", None), *contents.values()])
            size += sum(_BLOCK + member.size for member in sample)
            if size >= piece_bytes:
                yield self._decode(samples)
                samples = []
                size = 0
        if samples:
            yield self._decode(samples)

    def _decode(self, samples: Sequence[Any]) -> StoredRows:
        """Make columns of samples, each of which is its JSON, its code, and then its files in the schema's order."""
        label_position = find_class_label(self.schema.names, self.schema.types, self.manifest.labels)
        records = [parse_json(sample[0].decode()) for sample in samples]
        # Each column of files takes the next file of every sample that has a path for it.
        remaining_files = [iter(sample[2:]) for sample in samples]
        arrays = []
        for position, field in enumerate(self.schema):
            type = working_type(field.type)
            if position == label_position:
                arrays.append(pa.array([sample[1] and int(sample[1]) for sample in samples], type))
            elif is_stored_file(type):
                paths = [record.get(field.name, record.get("path")) for record in records]
                stored_files = [
                    None if path is None else {"bytes": next(contents), "path": path or None}
                    for path, contents in zip(paths, remaining_files, strict=True)
                ]
                arrays.append(pa.array(stored_files, type))
            else:
                arrays.append(from_json([record[field.name] for record in records], type))
        return arrays
