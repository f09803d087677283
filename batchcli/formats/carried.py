"""Columns of files, such as images. A row carries a reference to its file, whose bytes are read as they are written.

A reference says where the bytes lie, in a file of their own or inside an archive, and how that file looked when it was
listed. In Parquet and Arrow, the column becomes the `struct<bytes, path>` that Hugging Face uses.
"""

import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from batchcli.core import text
from batchcli.core.arrays import Ints
from batchcli.core.arrow_types import is_bytes, is_text, working_type
from batchcli.core.column import STORED_FILE, Column
from batchcli.core.context import Context
from batchcli.core.errors import InputError
from batchcli.core.messages import format_bytes, reason
from batchcli.formats.input_options import InputOptions
from batchcli.formats.typed.reader import ArrowTable, Placed, place_batches
from batchcli.runtime.storage.origin import changed_input_error

# Where files share a stem, the earlier kind is the sample: a video's picture is its thumbnail.
_SUFFIXES_OF_KIND = {
    "video": "mp4 m4v mkv mov avi webm mpg mpeg wmv flv ogv 3gp",
    "audio": "wav flac mp3 ogg oga opus m4a aac aif aiff au wma sph caf amr",
    "image": "jpg jpeg jpe jfif png webp bmp gif tif tiff ppm pgm pbm pnm jp2 avif heic heif jxl tga exr",
}
KIND_OF_SUFFIX = {suffix: kind for kind, suffixes in _SUFFIXES_OF_KIND.items() for suffix in suffixes.split()}
ANY_KIND = "file"
# Files with these suffixes usually describe another file.
ANNOTATION_SUFFIXES = ("txt", "json", "xml", "cls", "yaml", "yml", "lab", "srt", "vtt", "caption")
_RANK_OF_SUFFIX = {suffix: rank for rank, suffix in enumerate([*KIND_OF_SUFFIX, None, *ANNOTATION_SUFFIXES])}
_SUFFIX_OF_MAGIC = {
    b"\xff\xd8\xff": "jpg",
    b"\x89PNG": "png",
    b"GIF8": "gif",
    b"fLaC": "flac",
    b"OggS": "ogg",
}

# A file up to this size is read in one piece, and a larger one in blocks of this size.
BLOCK_BYTES = 1 << 20
# The value of `CarriedFile.start` for a file of its own, and of `modified` for an archive that this run has copied.
WHOLE_FILE = -1
TEMPORARY = -1
_LARGEST_CELL = 2**31 - 2**20
# Work on the files themselves is shared among threads in batches of this many.
_BATCH_ROWS = 4096
# Windows would translate line ends, and a pipe that has taken a file's place would never open.
_READ_FLAGS = os.O_RDONLY | getattr(os, "O_BINARY", 0) | getattr(os, "O_NONBLOCK", 0)

REFERENCE = pa.struct(
    {
        "path": text.TEXT,
        "size": pa.int64(),
        "place": text.TEXT,
        "modified": pa.int64(),
        "start": pa.int64(),
        "is_member_name": pa.bool_(),
        "content": pa.large_binary(),
    }
)


class CarriedFile(NamedTuple):
    """One value of a column of references."""

    path: str  # the name that the file keeps in the output; empty if it has none
    size: int
    place: str = ""  # the absolute path of the file, or of the archive that holds it
    modified: int = TEMPORARY  # the time of `place` when it was listed, in nanoseconds
    start: int = WHOLE_FILE  # where the bytes begin in an archive
    # Whether `path` is the name of an archive's member, which is not to be trusted.
    is_member_name: bool = False
    content: bytes | None = None  # the bytes themselves, if they came in a table

    @property
    def suffix(self) -> str:
        """The suffix of the name, or else the one that the first bytes suggest."""
        if self.path or not self.content:
            return suffix_in(self.path)
        if self.content.startswith(b"RIFF"):
            return "webp" if self.content[8:12] == b"WEBP" else "wav"
        return next(
            (suffix for magic, suffix in _SUFFIX_OF_MAGIC.items() if self.content.startswith(magic)), ""
        )

    def read(self) -> bytes:
        return b"".join(self.read_blocks(_LARGEST_CELL))

    def read_blocks(self, block_bytes: int = BLOCK_BYTES) -> Iterator[bytes]:
        """Yield the file's bytes, and raise an error if the file is no longer as it was listed."""
        if self.content is not None:
            yield self.content
            return
        try:
            descriptor = os.open(self.place, _READ_FLAGS)
            try:
                if self.start > 0:
                    os.lseek(descriptor, self.start, os.SEEK_SET)
                left = self.size
                while left:
                    block = os.read(descriptor, min(left, block_bytes))
                    if not block:
                        raise changed_input_error(self.place)
                    left -= len(block)
                    yield block
                self.check_status(os.fstat(descriptor))
            finally:
                os.close(descriptor)
        except OSError as error:
            raise InputError(f"{self.place}: can't read it: {reason(error)}") from error

    def check_status(self, status: os.stat_result) -> None:
        """Raise an error unless this status of `place` is the one that it had when it was listed."""
        has_other_size = self.start == WHOLE_FILE and status.st_size != self.size
        if has_other_size or self.modified not in (status.st_mtime_ns, TEMPORARY):
            raise changed_input_error(self.place)


# Names


def suffix_in(name: str) -> str:
    """Return the suffix of a file's name, in lower case and without its dot."""
    _, dot, suffix = name.rpartition(".")
    return suffix.lower() if dot and "/" not in suffix else ""


def rank_suffix(suffix: str) -> tuple[int, str]:
    """Return a sort key by which the main file comes first among files that share a stem."""
    return _RANK_OF_SUFFIX.get(suffix, _RANK_OF_SUFFIX[None]), suffix


def choose_kind(suffixes: Iterable[str]) -> str:
    """Return image, audio or video if all these suffixes are of that kind, and else file."""
    kinds = {KIND_OF_SUFFIX.get(suffix, ANY_KIND) for suffix in suffixes}
    return kinds.pop() if len(kinds) == 1 else ANY_KIND


def make_file_column(name: str, kind: str) -> Column:
    """Return a column of references, which `datasets` will decode as this kind of file."""
    feature = None if kind == ANY_KIND else {"_type": kind.title()}
    return Column(pa.field(name, REFERENCE), hub_feature=feature, is_reference=True)


# Arrays of files


def holds_files(column: Column) -> bool:
    """Whether a column has references, or files that a table stores as Hugging Face does."""
    return column.is_reference or is_stored_file(column.type)


def is_stored_file(type: pa.DataType) -> bool:
    if not pa.types.is_struct(type) or sorted(type.names) != ["bytes", "path"]:
        return False
    path_type = type.field("path").type
    return is_bytes(type.field("bytes").type) and (is_text(path_type) or pa.types.is_null(path_type))


def pack_references(files: Sequence[CarriedFile | None]) -> pa.Array:
    return pa.array(files, REFERENCE)


def unpack_files(array: pa.Array) -> list[CarriedFile | None]:
    """Return the file of each row of a column for which `holds_files` is true. A row with no file gives None."""
    if array.type == REFERENCE:
        rows = zip(*(field.to_pylist() for field in array.flatten()), strict=True)
        return [None if row[1] is None else CarriedFile._make(row) for row in rows]
    paths = get_paths(array).to_pylist()
    contents = _get_field(array, "bytes").to_pylist()
    for path, content in zip(paths, contents, strict=True):
        if path and content is None:
            raise InputError(f"the table has the path {path} of a file, but not its bytes")
    return [
        None if content is None else CarriedFile(path or "", len(content), content=content)
        for path, content in zip(paths, contents, strict=True)
    ]


def _get_field(array: pa.Array, name: str) -> pa.Array:
    return array.flatten()[array.type.get_field_index(name)]


def get_paths(array: pa.Array) -> pa.Array:
    return _get_field(array, "path").cast(text.TEXT)


def get_sizes(array: pa.Array) -> Ints:
    """Return the size of each row's file, which is 0 where it has none."""
    if array.type != REFERENCE:
        return text.byte_lengths(text.fill_null(_get_field(array, "bytes").view(text.TEXT), ""))
    sizes = _get_field(array, "size")
    found: Ints = (sizes.fill_null(0) if sizes.null_count else sizes).to_numpy()
    return found


def read_contents(references: pa.Array) -> pa.Array:
    """Return the bytes of each row's file."""
    files = unpack_files(references)
    for file in files:
        if file and file.size > _LARGEST_CELL:
            raise InputError(
                f"{file.place}: {format_bytes(file.size)} is more than a table's cell can hold",
                "a tar or a copy takes files of any size",
            )
    return pa.array([file.read() if file else None for file in files], pa.large_binary())


def store_files(references: pa.Array, contents: pa.Array) -> pa.Array:
    """Return the files as Parquet and Arrow hold them, in the working type."""
    nulls = references.is_null() if references.null_count else None
    fields = list(working_type(STORED_FILE))
    return pa.StructArray.from_arrays([contents, get_paths(references)], fields=fields, mask=nulls)


def read_temporary_files(references: pa.Array) -> pa.Array:
    """Return references that outlast the run, because those into a temporary archive hold their bytes."""
    if TEMPORARY not in _get_field(references, "modified").to_pylist():
        return references
    return pack_references(
        [
            file._replace(content=file.read()) if file and file.modified == TEMPORARY else file
            for file in unpack_files(references)
        ]
    )


def fingerprint_references(arrays: Iterable[pa.Array]) -> tuple[int, str]:
    """Return the files' total size, and a fingerprint that needs no file to be read.

    That is a hash of the names and the sizes, a +, and a hash of the times, which a copy of the files need not keep.
    """
    names, sizes, times = (xxhash.xxh3_64() for _ in range(3))
    total = 0
    for references in arrays:
        present = references.drop_null()
        if not len(present):
            continue
        names.update(text.bytes_of(text.concat(get_paths(present), "\0")).data)
        sizes.update(get_sizes(present).tobytes())
        times.update(_get_field(present, "modified").to_numpy().tobytes())
        total += int(np.sum(get_sizes(present)))
    return total, f"{names.hexdigest()}{sizes.hexdigest()}+{times.hexdigest()}"


class ListedFiles(ArrowTable):
    """A table in memory that has a row for each file of a folder or an archive."""

    has_valid_utf8 = True

    def __init__(self, name: str, format: str, options: InputOptions) -> None:
        super().__init__(name, format, pa.table({}), options)
        self.names = None
        self._described: list[Column] = []

    def set_columns(self, columns: Sequence[tuple[Column, pa.Array | pa.ChunkedArray]]) -> None:
        """Give the table its columns and their values, once the files have been listed."""
        self._described = [column for column, _ in columns]
        self._table = pa.table([values for _, values in columns], [column.name for column in self._described])
        schema = pa.schema(column.field for column in self._described)
        self.declare(schema, len(self._table))
        self.stored_schema = None

    def scan(self, context: Context) -> None:
        super().scan(context)
        self.columns = [
            replace(
                column,
                is_reference=described.is_reference,
                is_in_path=described.is_in_path,
                hub_feature=None if column.is_forced else described.hub_feature,
            )
            for column, described in zip(self.columns, self._described, strict=True)
        ]

    def batches(self, positions: Sequence[int], span: range, context: Context) -> Iterator[Placed]:
        rows = self._table.select(positions).slice(span.start, len(span))
        return place_batches(rows.to_batches(_BATCH_ROWS), span.start)


def find_references(columns: Collection[Column]) -> list[Column]:
    return [column for column in columns if column.is_reference]
