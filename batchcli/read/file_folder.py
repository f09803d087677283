"""A folder of images, audio or other files as a table, with a row for each file.

Only names and sizes are read. Files that share a stem are one row, the parent folder's name is the label, and the
columns of any metadata file are joined as Hugging Face lays them out.
"""

import os
import posixpath
import stat
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from batchcli.core import compute as pc
from batchcli.core import prices, text
from batchcli.core.arrays import Ints, bounds_of, cut_by_size
from batchcli.core.column import Column
from batchcli.core.context import Context
from batchcli.core.errors import InputError
from batchcli.core.messages import counted, flag, listed, quoted
from batchcli.core.passes import read_values
from batchcli.formats import FORMAT_OF_SUFFIX
from batchcli.formats.carried import (
    ANNOTATION_SUFFIXES,
    KIND_OF_SUFFIX,
    REFERENCE,
    CarriedFile,
    ListedFiles,
    choose_kind,
    fingerprint_references,
    get_paths,
    get_sizes,
    make_file_column,
    pack_references,
    rank_suffix,
    suffix_in,
    unpack_files,
)
from batchcli.formats.input_options import InputOptions
from batchcli.formats.reader import Note, Reader
from batchcli.formats.typed.reader import Placed
from batchcli.read import lakehouse
from batchcli.read.entry import SPLIT_NAME, Entry, choose_tables, is_passed_over, suffix_of
from batchcli.read.union import Union
from batchcli.runtime.storage.origin import Origin, reading, version_of
from batchcli.shards.manifest import MANIFEST_NAME

METADATA_NAMES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
# What macOS and Windows leave behind is passed over, as hidden files are.
_CLUTTER = ("__MACOSX", "Thumbs.db", "desktop.ini")
_ROWS_AT_ONCE = 1 << 13
_MOST_COMPANION_SUFFIXES = 64
_SNIFFED_BYTES = 8 << 10
# The key of the main file among the files of a row. The others go by their suffixes, which never hold a slash.
_MAIN = "/"

# Opens a table that lies in the folder.
OpenTable = Callable[[Origin, InputOptions], Reader]


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in _CLUTTER


def is_media_folder(folder: str) -> bool:
    """Whether a folder should be read as a set of images, audio or video, and not as the tables in it.

    It must hold no table but its metadata, and more media files than files that may or may not be tables.
    """
    media_count = 0
    possible_table_count = 0
    for parent, folders, names in os.walk(folder):
        if MANIFEST_NAME in names or lakehouse.identify_folder(parent):
            return False
        folders[:] = [name for name in folders if not _is_hidden(name)]
        non_media_names = [name for name in names if suffix_in(name) not in KIND_OF_SUFFIX]
        media_count += len(names) - len(non_media_names)
        possible_tables = [
            name for name in non_media_names if not is_passed_over(name) and name not in METADATA_NAMES
        ]
        media_names = set(names).difference(non_media_names) if possible_tables else set()
        media_stems = {name.rpartition(".")[0] for name in media_names}
        for name in choose_tables(possible_tables):
            format = FORMAT_OF_SUFFIX.get(suffix_of(name))
            if format and not format.has_samples:
                return False
            # A file that shares its stem with a media file is that file's annotation.
            if name.rpartition(".")[0] not in media_stems:
                possible_table_count += 1
        # os.walk skips linked folders, but a class's folder may be a link, so look one level into each.
        links = [os.path.join(parent, name) for name in folders if os.path.islink(os.path.join(parent, name))]
        linked_names = chain.from_iterable(next(os.walk(link), ("", [], []))[2] for link in links)
        for name in linked_names:
            if suffix_of(name) in FORMAT_OF_SUFFIX and name not in METADATA_NAMES:
                return False
            media_count += suffix_in(name) in KIND_OF_SUFFIX
    return media_count > possible_table_count


class _Level(NamedTuple):
    """One folder of the walk."""

    prefix: str  # its path within the input, with a final slash unless it is the input itself
    place: str  # its real path, with a final slash
    names: list[str]  # of the files in it, sorted
    links: set[str]  # the names of those that are links


class _Walk:
    """Lists a folder in the order of torchvision's ImageFolder, and follows only the links that stay inside."""

    def __init__(self, folder: str, other_root: str | None) -> None:
        self._folder = folder
        self._roots = [os.path.join(os.path.realpath(root), "") for root in (folder, other_root) if root]

    def list_levels(self) -> Iterator[_Level]:
        """Yield the listing of each folder, depth first and in order of name.

        Links are followed, but a loop is refused.
        """
        # Each folder that is still to be listed comes with the real paths of those that led to it.
        folders_to_list: list[tuple[str, tuple[str, ...]]] = [("", (self._roots[0],))]
        while folders_to_list:
            prefix, real_ancestors = folders_to_list.pop()
            level, folders = self._list_level(prefix, real_ancestors[-1])
            yield level
            for name in sorted(folders, reverse=True):
                real_path = os.path.join(self._follow(level, name), "")
                if any(ancestor.startswith(real_path) for ancestor in real_ancestors) and name in level.links:
                    raise InputError(f"{self.display(prefix + name)}: the link makes a loop; remove it")
                folders_to_list.append((f"{prefix}{name}/", (*real_ancestors, real_path)))

    def _list_level(self, prefix: str, place: str) -> tuple[_Level, list[str]]:
        """Return a folder's files, and the names of the folders in it."""
        names: list[str] = []
        folders: list[str] = []
        links = set()
        with reading(self.display(prefix)), os.scandir(place) as entries:
            for entry in entries:
                name = entry.name
                if _is_hidden(name):
                    continue
                if entry.is_symlink():
                    links.add(name)
                    # This names a link that leads nowhere, or to itself.
                    with reading(f"the link {self.display(prefix + name)}"):
                        entry.stat()
                (folders if entry.is_dir() else names).append(name)
        return _Level(prefix, place, sorted(names), links), folders

    def _follow(self, level: _Level, name: str) -> str:
        """Return the real path of a file or a folder. Refuse a link that leads out of the input."""
        if name not in level.links:
            return level.place + name
        place = os.path.realpath(level.place + name)
        if not os.path.join(place, "").startswith(tuple(self._roots)):
            raise InputError(
                f"{self.display(level.prefix + name)}: the link leads out of the folder, to {place}",
                f"{flag('--embed-root DIR')} lets links lead into DIR",
            )
        return place

    def describe_file(self, level: _Level, name: str) -> CarriedFile | None:
        """Return the reference to a file, or None if it is something else, such as a pipe."""
        path = level.prefix + name
        place = self._follow(level, name)
        try:
            place.encode()
            path.encode()
            status = os.stat(place)
        except UnicodeEncodeError:
            raise InputError(f"{self.display(path)}: its name is not valid UTF-8; rename it") from None
        except OSError as error:
            raise InputError(f"{self.display(path)}: can't read it: {error.strerror}") from error
        return (
            CarriedFile(path, status.st_size, place, status.st_mtime_ns)
            if stat.S_ISREG(status.st_mode)
            else None
        )

    def display(self, path: str) -> str:
        return os.path.join(self._folder, path)


def _group_by_stem(names: Sequence[str], takes_all: bool) -> tuple[list[dict[str, str]], list[str]]:
    """Return the names of each row's files, and the names that belong to no row.

    A row is an image, a sound or a video, with all the files that share its stem. With `takes_all`, any other file is
    a row too, and takes along the annotations that share its stem.
    """
    by_stem = defaultdict[str, list[str]](list)
    for name in names:
        by_stem[name.rpartition(".")[0] or name].append(name)
    rows = []
    left_out = []
    for group in by_stem.values():
        if len(group) > 1:
            group.sort(key=lambda name: rank_suffix(suffix_in(name)))
        main_suffix = suffix_in(group[0])
        is_media = main_suffix in KIND_OF_SUFFIX
        if not (is_media or takes_all):
            left_out += group
            continue
        row = {_MAIN: group[0]}
        rows.append(row)
        for name in group[1:]:
            suffix = suffix_in(name)
            annotates = suffix in ANNOTATION_SUFFIXES and main_suffix not in ANNOTATION_SUFFIXES
            # 1.jpg and 1.JPG are two samples.
            is_new_suffix = suffix not in (main_suffix, "") and suffix not in row
            if (is_media or annotates) and is_new_suffix:
                row[suffix] = name
            elif takes_all or suffix in KIND_OF_SUFFIX:
                rows.append({_MAIN: name})
            else:
                left_out.append(name)
    rows.sort(key=lambda row: row[_MAIN])
    return rows, left_out


def _looks_like_text(file: CarriedFile) -> bool:
    """Whether a file is no image or sound, and starts with a byte order mark or has no NUL in its first bytes."""
    if file.suffix in KIND_OF_SUFFIX:
        return False
    head = next(file.read_blocks(_SNIFFED_BYTES), b"")
    return b"\0" not in head or head.startswith((b"\xff\xfe", b"\xfe\xff"))


class FileFolder(ListedFiles):
    """Reads a folder of files. The scan lists it."""

    holds_documents = False

    def __init__(self, folder: str, options: InputOptions, open_table: OpenTable) -> None:
        super().__init__(folder, "files", options)
        self._open_table: OpenTable | None = open_table
        self._walk = _Walk(folder, options.embed_root)
        # What the listing finds.
        self._references: dict[str, list[pa.Array]] = {_MAIN: []}  # in pieces, by their key in a row
        self._suffixes: set[str] = set()  # of the main files
        self._row_counts: dict[str, int] = {}  # by the prefix of each folder that has rows
        self._metadata: list[CarriedFile] = []
        self._left_out: list[str] = []

    @property
    def shares_its_scan(self) -> bool:
        """The folder is listed here, and not by a cluster's worker."""
        return True

    def scan(self, context: Context) -> None:
        """List the folder, and make its table: a row for each file, with its path, labels and metadata."""
        context = replace(context, cluster=None)
        self._list_files(context)
        if not self._row_counts:
            raise InputError(
                f"{self.name}: the folder holds no {'text ' if self.holds_documents else ''}file"
            )
        files = {key: pa.chunked_array(pieces, REFERENCE) for key, pieces in self._references.items()}
        self._references = {}
        every_piece = chain([pack_references(self._metadata)], *(column.chunks for column in files.values()))
        self.listings = [(self.name, *fingerprint_references(every_piece))]
        paths = pa.chunked_array(map(get_paths, files[_MAIN].chunks), text.TEXT)
        columns = [(Column(pa.field("path", pa.string()), is_in_path=True), paths), *self._make_labels()]
        columns += self._describe_file_columns(files)
        if self._metadata:
            columns = self._join_metadata(columns, paths, context)
        self._open_table = None
        self._note_findings(files)
        self.set_columns(columns)
        super().scan(context)

    # Listing

    def _list_files(self, context: Context) -> None:
        context.begin("listing", None, "files")
        rows: list[dict[str, CarriedFile]] = []
        for level in self._walk.list_levels():
            context.budget.check(prices.folder_names(self._walk.display(level.prefix), len(level.names)))
            for row in self._list_rows(level):
                rows.append(row)
                self._row_counts[level.prefix] = self._row_counts.get(level.prefix, 0) + 1
                if len(rows) == _ROWS_AT_ONCE:
                    self._keep_rows(rows, context)
                    rows = []
        self._keep_rows(rows, context)

    def _list_rows(self, level: _Level) -> Iterator[dict[str, CarriedFile]]:
        """Yield the files of each row in one folder. Its other files are added to `_metadata` or `_left_out`."""
        names = [name for name in level.names if name not in METADATA_NAMES]
        for name in sorted(set(METADATA_NAMES).intersection(level.names)):
            if metadata_file := self._walk.describe_file(level, name):
                self._metadata.append(metadata_file)
        names_by_row, left_out = self._group_names(names)
        for file_names in names_by_row:
            row = {}
            for key, name in file_names.items():
                if file := self._walk.describe_file(level, name):
                    row[key] = file
            if _MAIN in row and self._is_wanted(row[_MAIN]):
                yield row
            else:
                left_out += file_names.values()
        self._left_out += (level.prefix + name for name in sorted(left_out))

    def _group_names(self, names: Sequence[str]) -> tuple[list[dict[str, str]], list[str]]:
        return _group_by_stem(names, takes_all=self.options.input_format is not None)

    def _is_wanted(self, file: CarriedFile) -> bool:
        return True

    def _keep_rows(self, rows: Sequence[dict[str, CarriedFile]], context: Context) -> None:
        """Add rows to the columns of references. A column that is new has no file in the earlier rows."""
        earlier_counts = list(map(len, self._references[_MAIN]))
        for key in set().union(*rows).difference(self._references):
            self._references[key] = [pa.nulls(count, REFERENCE) for count in earlier_counts]
        if len(self._references) > _MOST_COMPANION_SUFFIXES:
            raise InputError(
                f"{self.name}: files with over {_MOST_COMPANION_SUFFIXES} different suffixes share their stems with "
                f"other files, and each suffix would be a column: {listed(sorted(self._references.keys() - {_MAIN}))}"
            )
        for key, pieces in self._references.items():
            pieces.append(pack_references([row.get(key) for row in rows]))
            context.budget.reserve(prices.listed_files(self.name, pieces[-1].nbytes))
        self._suffixes.update(suffix_in(row[_MAIN].path) for row in rows)
        context.advance(len(rows))

    # Columns

    def _describe_file_columns(self, files: dict[str, pa.ChunkedArray]) -> list[tuple[Column, pa.Array]]:
        kind = choose_kind(self._suffixes)
        columns = [(make_file_column(kind, kind), files[_MAIN])]
        for suffix in sorted(files.keys() - {_MAIN}):
            column = make_file_column(suffix, choose_kind([suffix]))
            columns.append((replace(column, is_in_path=True), files[suffix]))
        return columns

    def _make_labels(self) -> list[tuple[Column, pa.Array]]:
        """Return the column of the parent folders' names, if the files lie in two or more folders at one depth."""
        prefix_at_depth = {prefix.count("/"): prefix for prefix in self._row_counts}
        if len(prefix_at_depth) > 1 and not (self._metadata or self.holds_documents):
            shallow, deep = (
                self._walk.display(prefix_at_depth[pick(prefix_at_depth)]) for pick in (min, max)
            )
            self.notes.append(
                Note(f"there is no 'label', as the files lie at several depths: in {shallow} and {deep}")
            )
        if len(prefix_at_depth) > 1 or len(self._row_counts) < 2:
            return []
        names = [prefix.split("/")[-2] for prefix in self._row_counts]
        folder_of_row = np.repeat(np.arange(len(names)), list(self._row_counts.values()))
        return [(Column(pa.field("label", pa.string()), is_in_path=True), text.choose(names, folder_of_row))]

    def _note_findings(self, files: dict[str, pa.ChunkedArray]) -> None:
        """Add notes on the files that were left out or taken along, and warn if several splits are read as one."""
        if self._left_out:
            if self.holds_documents:
                objection = "not text"
            elif self.options.input_format:
                objection = "not regular"
            else:
                objection = "not an image, audio or video"
            count = counted(len(self._left_out), "file that is", "files that are")
            self.notes.append(Note(f"leaving out {count} {objection}: {listed(self._left_out, 3)}"))
            self._left_out = []
        for suffix in sorted(files.keys() - {_MAIN}):
            count = counted(len(files[suffix]) - files[suffix].null_count, f".{suffix} file")
            self.notes.append(Note(f"taking {count} along, each in the row of the file with the same stem"))
        top_folders = dict.fromkeys(prefix.partition("/")[0] for prefix in self._row_counts)
        splits = [name for name in top_folders if SPLIT_NAME.fullmatch(name)]
        if len(splits) > 1:
            example = next((name for name in splits if name.lower().startswith("train")), splits[0])
            message = (
                f"the splits {listed(splits)} are read as one table; {self._walk.display(example)} names one"
            )
            self.notes.append(Note(message, is_warning=True))

    # Metadata

    def _join_metadata(
        self, columns: list[tuple[Column, pa.Array]], paths: pa.ChunkedArray, context: Context
    ) -> list[tuple[Column, pa.Array]]:
        """Add the columns of the metadata files. A file has a row for each record that names it, and at least one."""
        metadata = self._scan_metadata(context)
        values = read_values(metadata, metadata.columns, context, f"the metadata of {self.name}")
        metadata_columns = {
            column.name: (column, array) for column, array in zip(metadata.columns, values, strict=True)
        }
        _, file_names = metadata_columns.pop("file_name")
        file_of_record = self._find_named_files(metadata, file_names.to_pylist(), paths)
        record_counts = np.bincount(file_of_record, minlength=len(paths))
        self._note_record_counts(record_counts, paths)
        file_of_row = np.repeat(np.arange(len(paths)), np.maximum(record_counts, 1))
        has_record = record_counts[file_of_row] > 0
        record_of_row = np.zeros(len(file_of_row), np.int64)
        record_of_row[has_record] = np.argsort(file_of_record, kind="stable")
        record_indices = pa.array(record_of_row, mask=~has_record)
        # A label in the metadata overrules the folders' names.
        file_columns = [
            pair for pair in columns if not (pair[0].name == "label" and "label" in metadata_columns)
        ]
        if len(file_of_row) > len(paths):
            file_columns = [(column, array.take(file_of_row)) for column, array in file_columns]
        return file_columns + [
            (
                Column(column.field.with_nullable(True), hub_feature=column.hub_feature),
                array.take(record_indices),
            )
            for column, array in metadata_columns.values()
        ]

    def _scan_metadata(self, context: Context) -> Union:
        """Scan the folder's metadata files as one table, each of which must have a column `file_name`."""
        assert self._open_table
        user_options = self.options
        text_types = [f"{name}=text" for name, type in user_options.column_types() if type == "text"]
        options = InputOptions(
            user_options.inputs,
            union=True,
            header=True,
            types=("file_name=text", *text_types),
            encoding=user_options.encoding,
            delimiter=user_options.delimiter,
            decimal=user_options.decimal,
        )
        readers = []
        for file in self._metadata:
            name = self._walk.display(file.path)
            with reading(name):
                origin = Origin(name, file.place, file.size, version_of(os.stat(file.place)))
            readers.append((Entry(name), self._open_table(origin, options)))
        metadata = Union(readers, options)
        metadata.scan(context)
        for _, reader in readers:
            if all(column.name != "file_name" for column in reader.columns):
                raise InputError(
                    f"{reader.name}: it has no column 'file_name' to say which file each row describes",
                    f"to read it as the table, name it as the input, with {flag('--embed COL')} for a column of paths",
                )
        return metadata

    def _find_named_files(
        self, metadata: Union, file_names: list[str | None], paths: pa.ChunkedArray
    ) -> Ints:
        """Return the position among `paths` of the file that each record of the metadata names."""
        record_counts = [reader.rows for reader in metadata.readers]
        metadata_path_of_record = [
            file.path for file, count in zip(self._metadata, record_counts, strict=True) for _ in range(count)
        ]
        named_paths = [
            posixpath.normpath(posixpath.join(posixpath.dirname(metadata_path), name or ""))
            for metadata_path, name in zip(metadata_path_of_record, file_names, strict=True)
        ]
        positions: Ints = (
            pc.index_in(pa.array(named_paths, text.TEXT), paths).fill_null(-1).to_numpy().astype(np.int64)
        )
        if (positions < 0).any():
            # The names may have been written on another system, with other slashes or other codes for accents.
            by_plain_name = {_normalise(path): position for position, path in enumerate(paths.to_pylist())}
            for record in np.flatnonzero(positions < 0):
                positions[record] = by_plain_name.get(_normalise(named_paths[record]), -1)
        missing = np.flatnonzero(positions < 0)
        if len(missing):
            more_missing = f", and {len(missing) - 1:,} more like it" if len(missing) > 1 else ""
            metadata_name = self._walk.display(metadata_path_of_record[missing[0]])
            raise InputError(
                f"{metadata_name}: it names {quoted(file_names[missing[0]] or '')}, "
                f"which is missing from the folder's files{more_missing}"
            )
        return positions

    def _note_record_counts(self, record_counts: Ints, paths: pa.ChunkedArray) -> None:
        if unnamed := paths.filter(record_counts == 0).to_pylist():
            count = counted(len(unnamed), "file")
            self.notes.append(
                Note(f"the metadata's columns are null for {count} that it omits: {listed(unnamed, 3)}")
            )
        if repeated := paths.filter(record_counts > 1).to_pylist():
            message = (
                f"the metadata gives several rows to {listed(repeated, 3)}; "
                f"{flag('--group path')} keeps a file's rows in one split"
            )
            self.notes.append(Note(message, is_warning=True))


def _normalise(path: str) -> str:
    return unicodedata.normalize("NFC", posixpath.normpath(path.replace("\\", "/")))


class DocumentFolder(FileFolder):
    """A folder for --tokenizer. Each text file is a row, whose column `text` is read anew in each pass."""

    holds_documents = True

    def _group_names(self, names: Sequence[str]) -> tuple[list[dict[str, str]], list[str]]:
        return [{_MAIN: name} for name in names], []

    def _is_wanted(self, file: CarriedFile) -> bool:
        return _looks_like_text(file)

    def _describe_file_columns(self, files: dict[str, pa.ChunkedArray]) -> list[tuple[Column, pa.Array]]:
        return [(Column(pa.field("text", pa.large_string())), files[_MAIN])]

    def block_sizes(self) -> Iterator[tuple[int, int]]:
        yield self.rows, self.listings[0][1]

    def batches(self, positions: Sequence[int], span: range, context: Context) -> Iterator[Placed]:
        """Yield the rows with each file's reference replaced by its text, about a chunk of text at a time."""
        for first_row, batch in super().batches(positions, span, context):
            if REFERENCE not in batch.schema.types:
                yield first_row, batch
                continue
            position = batch.schema.types.index(REFERENCE)
            byte_offsets = bounds_of(get_sizes(batch[position]))
            for start, stop in pairwise(cut_by_size(byte_offsets, context.chunk_size(1))):
                rows = batch[start:stop]
                texts = [self._read_text(file, context) for file in unpack_files(rows[position]) if file]
                yield first_row + start, rows.set_column(position, "text", pa.array(texts, text.TEXT))

    def _read_text(self, file: CarriedFile, context: Context) -> str:
        name = self._walk.display(file.path)
        context.budget.check(prices.whole_document(name, file.size))
        content = file.read()
        is_marked = content.startswith((b"\xff\xfe", b"\xfe\xff"))
        encoding = "utf-16" if is_marked else self.options.encoding or "utf-8"
        try:
            return content.decode(encoding).removeprefix("\ufeff")
        except UnicodeDecodeError as error:
            raise InputError(
                f"{name}: byte {error.start:,} is not valid {encoding}",
                f"{flag('--encoding')} names another encoding",
            ) from error
