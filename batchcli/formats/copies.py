"""A folder as the output: each row's files are copied, or linked, to their own relative paths under it.

Columns that the paths do not tell go into a metadata.jsonl, as Hugging Face lays folders out.
"""

import errno
import os
import posixpath
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from functools import partial
from json import dumps
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from batchcli.core import prices, text
from batchcli.core.arrays import Ints
from batchcli.core.chunk import Chunk
from batchcli.core.context import Context
from batchcli.core.errors import InputError, OutputError
from batchcli.core.json_cells import JsonCells
from batchcli.core.messages import flag, quoted
from batchcli.core.notes import Changes
from batchcli.core.record import record
from batchcli.core.table import Table
from batchcli.formats.carried import (
    BLOCK_BYTES,
    WHOLE_FILE,
    CarriedFile,
    get_sizes,
    holds_files,
    unpack_files,
)
from batchcli.formats.output_options import OutputOptions
from batchcli.formats.shard import FolderEncoder
from batchcli.formats.tar import encode_members
from batchcli.runtime.storage.origin import reading
from batchcli.runtime.storage.tree import METADATA_NAME, TreeChecksum

_WRITE_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
# A path that is absolute, climbs out of its folder, or can't be a path on some system.
_UNSAFE_PATH = re.compile(r"\A[/\\]|\A[A-Za-z]:[/\\]|(?:\A|[/\\])\.\.(?:[/\\]|\Z)|\0|/\Z")
# The most that a name in the metadata can grow by, when a file is numbered.
_KEY_BYTES = 64


class _CopiedRow(NamedTuple):
    row_id: int
    files: list[CarriedFile | None]
    members: str  # of its JSON object in the metadata, each after a comma


class CopyEncoder(FolderEncoder):
    """The encoded rows are the members of the metadata's JSON object, and then each column of files."""

    extension = ""
    largest_held_file = BLOCK_BYTES

    def __init__(self, table: Table, options: OutputOptions, context: Context) -> None:
        columns = table.layout.columns
        self._names = table.layout.names()
        self._file_positions = [position for position, column in enumerate(columns) if holds_files(column)]
        if not self._file_positions:
            raise OutputError(
                f"{options.output_file} is a folder, and the input has no files to copy there",
                f"name a file, write shards there with {flag('-o')}, or name a column of paths with {flag('--embed')}",
            )
        context.budget.reserve(prices.copied_names(table.rows * len(self._file_positions)))
        self._style = JsonCells(options.non_finite)
        self.may_refuse = self._style.may_refuse
        self._makes_links = options.link
        main_position, *further_positions = self._file_positions
        # Hugging Face finds a row's further files under keys that end in _file_name.
        self._keys = ["file_name"]
        self._keys += [
            "" if columns[further_position].is_in_path else f"{self._names[further_position]}_file_name"
            for further_position in further_positions
        ]
        # No metadata file is needed if the main file's path tells every other column.
        self._has_metadata = not all(
            column.is_in_path for column in columns if column is not columns[main_position]
        )
        self._json_positions = [
            position
            for position, column in enumerate(columns)
            if position not in self._file_positions and column.name not in self._keys
            if not (column.is_in_path and column.name == "path")
        ]

    def encode(self, chunk: Chunk, row_ids: Ints, changes: Changes) -> list[pa.Array]:
        columns = chunk.cells()
        positions = self._json_positions if self._has_metadata else []
        names = [self._names[position] for position in positions]
        members = encode_members(
            names, [columns[position] for position in positions], self._style, row_ids, changes
        )
        json_bodies = text.concat(*members) if members else pa.repeat(text.literal(""), chunk.rows)
        return [json_bodies, *(columns[position].values() for position in self._file_positions)]

    def part(self, rows: list[pa.Array], row_ids: Ints) -> list[_CopiedRow]:
        columns = zip(row_ids.tolist(), rows[0].to_pylist(), *map(unpack_files, rows[1:]), strict=True)
        return [_CopiedRow(row_id, row_files, members) for row_id, members, *row_files in columns]

    def most_row_bytes(self, rows: list[pa.Array]) -> Ints:
        """Return the most bytes that each row takes: its files, and its line of metadata."""
        sizes = sum(map(get_sizes, rows[1:]), np.zeros(len(rows[0]), np.int64))
        if self._has_metadata:
            sizes += text.byte_lengths(rows[0])
            for key, array in zip(self._keys, rows[1:], strict=True):
                lengths = [len(dumps([key, file and file.path])) for file in unpack_files(array)]
                sizes += np.array(lengths, np.int64) + _KEY_BYTES
        return np.maximum(sizes, 1)

    def most_overhead(self, cap: int) -> int:
        return 0

    def write_folder(
        self,
        path: str,
        place: str | None,
        parts: Iterable[list[_CopiedRow]],
        has_checksum: bool,
        context: Context | None,
    ) -> TreeChecksum:
        """Write the files and their metadata at `place`, which will become `path`, and return the folder's checksum."""
        folder_checksum = TreeChecksum(has_checksum)
        copy_part = partial(_copy_part, _CopyTarget(path, place, has_checksum), self._makes_links)
        named_parts = self._name_copies(parts)

        def copy_all() -> Iterator[bytes]:
            """Copy the files, and yield their lines of metadata."""
            for checksum, lines in (
                context.map(copy_part, named_parts) if context else map(copy_part, named_parts)
            ):
                folder_checksum.update(checksum)
                yield lines

        if not self._has_metadata:
            # Run the copying to its end, and discard the lines.
            deque(copy_all(), maxlen=0)
            return folder_checksum
        metadata_checksum = TreeChecksum(has_checksum)
        lines = copy_all()
        metadata_checksum.add(
            METADATA_NAME, _write_blocks(f"{place}/{METADATA_NAME}", lines) if place else lines
        )
        folder_checksum.update(metadata_checksum)
        return folder_checksum

    def _name_copies(self, parts: Iterable[list[_CopiedRow]]) -> Iterator["_NamedPart"]:
        """Give each file its path in the folder. A file that comes again is numbered, as in 1~2.jpg."""
        uses = Counter[object]()
        for part in parts:
            copies = []
            lines = []
            for row in part:
                paths = _choose_paths(row, uses)
                copies += [(path, file) for path, file in zip(paths, row.files, strict=True) if path and file]
                if self._has_metadata:
                    names = {key: path for key, path in zip(self._keys, paths, strict=True) if key}
                    opening = dumps(names, ensure_ascii=False, separators=(",", ":")).removesuffix("}")
                    lines.append(f"{opening}{row.members}}}\n")
            yield _NamedPart(copies, "".join(lines).encode())


def _choose_paths(row: _CopiedRow, uses: Counter[object]) -> list[str | None]:
    """Return the path of each of a row's files. `uses` counts how often the folder has got each file before."""
    paths: list[str | None] = []
    for file in row.files:
        if file is None:
            paths.append(None)
            continue
        path = _find_own_path(file, row.row_id) or _make_numbered_path(file, row.row_id, paths)
        source = (path, file.place or row.row_id, file.start)
        uses[source] += 1
        if uses[source] > 1:
            stem, suffix = posixpath.splitext(path)
            path = f"{stem}~{uses[source]}{suffix}"
        paths.append(path)
    return paths


def _find_own_path(file: CarriedFile, row_id: int) -> str | None:
    """Return a file's relative path, or None if it has no name but that of an archive's member."""
    if file.is_member_name or not file.path:
        return None
    if _UNSAFE_PATH.search(file.path):
        raise InputError(f"row {row_id}: the path {quoted(file.path)} does not stay inside a folder")
    return posixpath.normpath(file.path)


def _make_numbered_path(file: CarriedFile, row_id: int, earlier_paths: list[str | None]) -> str:
    """Name a file for its row, and for its place in that row if an earlier file has the same suffix."""
    suffix = f".{file.suffix}" if file.suffix.isalnum() else ""
    is_taken = any(path and path.endswith(suffix) for path in earlier_paths)
    return f"{row_id:06}.{len(earlier_paths)}{suffix}" if is_taken else f"{row_id:06}{suffix}"


@record
class _CopyTarget:
    path: str  # that it will have
    place: str | None  # where it is made meanwhile, or None if only its checksum is wanted
    has_checksum: bool


class _NamedPart(NamedTuple):
    copies: list[tuple[str, CarriedFile]]  # each file with its path in the folder
    lines: bytes  # of the metadata


def _copy_part(folder: _CopyTarget, makes_links: bool, part: _NamedPart) -> tuple[TreeChecksum, bytes]:
    """Copy or link a part's files into the folder, and return their checksum and their lines of metadata.

    If the folder has no `place`, nothing is written, and only the checksum is computed.
    """
    checksum = TreeChecksum(folder.has_checksum)
    if folder.place is None:
        for path, file in part.copies:
            checksum.add(path, file.read_blocks())
        return checksum, part.lines
    final_place = os.path.join(os.path.realpath(folder.path), "")
    made_folders = {""}
    for path, file in part.copies:
        if file.place.startswith(final_place):
            raise OutputError(
                f"{folder.path} holds the input {file.place}, so it is never replaced; choose another name"
            )
        target = f"{folder.place}/{path}"
        try:
            parent = path.rpartition("/")[0]
            if parent not in made_folders:
                os.makedirs(f"{folder.place}/{parent}", exist_ok=True)
                made_folders.add(parent)
            if makes_links:
                _link(file, target)
                checksum.add_unread(path, file.size, file.read_blocks())
            else:
                checksum.add(path, _write_blocks(target, file.read_blocks()))
                modified_ns = max(file.modified, 0)
                os.utime(target, ns=(modified_ns, modified_ns))
        except FileExistsError:
            raise OutputError(f"two different files would be named {folder.path}/{path}") from None
    return checksum, part.lines


def _write_blocks(target: str, blocks: Iterable[bytes]) -> Iterator[bytes]:
    """Write a new file, and yield each block once it has been written."""
    descriptor = os.open(target, _WRITE_FLAGS, 0o666)
    try:
        for block in blocks:
            written = 0
            while written < len(block):
                written += os.write(descriptor, memoryview(block)[written:])
            yield block
    finally:
        os.close(descriptor)


def _link(file: CarriedFile, target: str) -> None:
    without_links = f"leave out {flag('--link')} to copy the files"
    if file.content is not None or file.start != WHOLE_FILE:
        raise OutputError(
            f"{quoted(file.path)} lies inside another file, so it can't be linked to", without_links
        )
    with reading(file.place):
        file.check_status(os.stat(file.place))
    try:
        os.link(file.place, target)
    except OSError as error:
        if error.errno not in (errno.EXDEV, errno.EPERM, errno.EMLINK):
            raise
        raise OutputError(
            f"can't link to {file.place} from there: {error.strerror}", without_links
        ) from error
