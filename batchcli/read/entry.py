"""One file of the input, and what the names of files say: their format, order, partition and split."""

import glob
import os
import re
import shlex
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote

import pyarrow as pa

from batchcli.core.errors import InputError
from batchcli.core.messages import listed
from batchcli.core.notes import Reporter
from batchcli.core.paths import join_path
from batchcli.formats import FORMAT_OF_SUFFIX
from batchcli.runtime.storage.origin import Origin
from batchcli.shards.manifest import MANIFEST_NAME
from batchcli.shards.names import HIVE_NULL

if TYPE_CHECKING:
    from batchcli.runtime.storage.remote import Status

# EMR marks a folder with an empty object beside it, whose name ends so.
FOLDER_MARK = "_$folder$"
WILDCARD = re.compile(r"[*?[]")
# In a folder, files with these suffixes count as tables only if no other file does.
_VAGUE_SUFFIXES = ("", ".json", ".txt", ".data", ".dat", ".geojson")
_NOT_DATA = re.compile(r"readme|licen[cs]e|notice|changelog", re.IGNORECASE)
_COMPRESSION_SUFFIXES = re.compile(r"(\.(gz|gzip|zst|zstd|bz2|xz|zip))+$")
_DIGITS = re.compile("[0-9]+")
SPLIT_NAME = re.compile(
    r"(?<![a-z=])(?:train(?:ing)?|test(?:ing)?|val(?:id(?:ation)?)?|dev|eval)(?![a-z])", re.I
)

# The keys and values of the folders named KEY=VALUE that a file lies in.
Partition = tuple[tuple[str, str | None], ...]


@dataclass(frozen=True)
class Entry:
    """One file of the input, or one shard folder, as the listing found it."""

    path: str
    shard_folder: str | None = None  # the shard folder that `path` is, or is a level of
    is_file_folder: bool = False  # whether `path` is a folder in which each file is a row
    partition: Partition = ()
    status: "Status | None" = None  # the size and version of a URL, if the listing gave them
    argument: str = ""  # the INPUT that led to this file, without credentials
    argument_number: int = 0  # that INPUT's position among them all
    members: str | None = None  # the name or the pattern of the wanted members, if `path` is a zip archive
    delta_table: str | None = None  # the folder of the Delta table that this file belongs to
    # That table's columns, each with the value that it has in a file which does not store it.
    delta_columns: tuple[tuple[pa.Field, object], ...] = ()
    delta_partitions: tuple[str, ...] = ()  # the columns whose values in the log overrule the file's

    @property
    def file(self) -> str:
        """The file that stands for the entry: a shard folder's manifest, or else its own path."""
        return join_path(self.shard_folder, MANIFEST_NAME) if self.shard_folder else self.path

    @property
    def is_listed_by_table(self) -> bool:
        """Whether a manifest or a Delta log has chosen the entry, so that its name does not matter."""
        return bool(self.shard_folder or self.delta_table)


def suffix_of(path: str) -> str:
    """Return the suffix that names a file's format, in lower case. For a.CSV.gz, that is .csv."""
    return os.path.splitext(_COMPRESSION_SUFFIXES.sub("", path.lower()))[1]


def is_passed_over(name: str) -> bool:
    """Whether a listing skips a file or folder. As in Spark, names that start with . or _ do, partitions aside."""
    return name.startswith(".") or name.endswith(FOLDER_MARK) or (name.startswith("_") and "=" not in name)


def is_in_passed_over_folder(path: str, pattern: str) -> bool:
    """Whether a wildcard led into a folder such as `_temporary`. A pattern reaches one only by spelling its start."""
    spelled = [name for name in re.split(r"[/\\]", pattern) if name.startswith((".", "_"))]
    return any(
        is_passed_over(folder) and not any(fnmatchcase(folder, name) or folder == name for name in spelled)
        for folder in re.split(r"[/\\]", path)[:-1]
    )


def choose_tables(paths: Sequence[str]) -> list[str]:
    """Return those of a folder's files that are tables, going by their names."""
    known = [path for path in paths if suffix_of(path) in FORMAT_OF_SUFFIX]
    # An archive beside tables is more likely a backup than a shard.
    if certain := [path for path in known if not FORMAT_OF_SUFFIX[suffix_of(path)].has_samples]:
        return certain
    return known or [
        path
        for path in paths
        if suffix_of(path) in _VAGUE_SUFFIXES and not _NOT_DATA.match(os.path.basename(path))
    ]


def natural_key(path: str) -> str:
    """Return a sort key by which part-2 comes before part-10, on any system and in any locale.

    It is one string, since a list of pieces for each of many files would take much memory.
    """
    # A NUL sorts before any character of a name. The name itself breaks the tie between 1 and 01.
    return "".join(f"{_DIGITS.sub(_mark_number, name)}\0\0{name}\0" for name in Path(path).parts)


def _mark_number(digits: re.Match[str]) -> str:
    """Put a number's length before it, so that it sorts as text does."""
    number = digits[0].lstrip("0")
    return f"\0{chr(len(number) + 1)}{number}"


def parse_partition(folders: Sequence[str]) -> Partition:
    """Return the key and the value of each folder that is named KEY=VALUE, as Hive names them."""
    levels = [name.split("=", 1) for name in folders if "=" in name[1:]]
    return tuple(
        (unquote(key), None if value in ("", HIVE_NULL) else unquote(value)) for key, value in levels
    )


def parse_archive_path(path: str) -> Entry | None:
    """Read a path such as data.zip/train.csv as an archive and its members. A URL's query belongs to the archive."""
    match = re.fullmatch(r"(.*?\.zip)/(.+?)(\?[^/]*=.*)?", path, re.IGNORECASE | re.DOTALL)
    if not match:
        return None
    archive, members, query = match.groups("")
    return Entry(archive + query, members=members)


def check_splits(inputs: Sequence[tuple[Entry, Origin]], only_warns: bool, reporter: Reporter) -> None:
    """Refuse a folder with files of several splits, such as train.csv and test.csv, which would become one table.

    A glob that matches several splits gets only a warning, since the user chose it.
    """
    for argument, files in groupby(inputs, lambda pair: pair[0].argument):
        patterns = _make_split_patterns(
            [origin.path for entry, origin in files if not entry.is_listed_by_table]
        )
        if len(set(map(str.lower, patterns))) < 2:
            continue
        training = [name for name in patterns if name.lower().startswith("train")]
        example = patterns[(training or list(patterns))[0]]
        way_out = f"{shlex.quote(example)} names one"
        if only_warns or WILDCARD.search(argument):
            reporter.warn(f"{argument}: the splits {listed(patterns)} are read as one table; {way_out}")
        else:
            raise InputError(
                f"{argument}: it holds the splits {listed(patterns)}, which would become one table",
                f"{way_out}, and {shlex.join(patterns.values())} names them all",
            )


def _find_common_folder(paths: Sequence[str]) -> str:
    """Return the longest start that all paths share and that ends in a slash. Unlike `commonpath`, it suits URLs."""
    # What the first and the last in sorted order share, all the others share too.
    first, last = min(paths), max(paths)
    folders = (first[: slash.end()] for slash in re.finditer(r"[/\\]", first))
    return max(filter(last.startswith, folders), key=len, default="")


def _make_split_patterns(paths: Sequence[str]) -> dict[str, str]:
    """Return a glob for the files of each split that is named below the paths' common folder."""
    if not paths:
        return {}
    common_folder = _find_common_folder(paths)
    # For each split, the different starts of its paths, up to the end of its name.
    starts_by_split = defaultdict[str, set[str]](set)
    for path in paths:
        if matches := list(SPLIT_NAME.finditer(path, len(common_folder))):
            last = matches[-1]
            starts_by_split[last[0]].add(path[: last.end()])
    anywhere = f"{glob.escape(common_folder)}**/*"
    return {
        name: f"{anywhere}{name}*" if len(starts) > 1 else f"{glob.escape(min(starts))}*"
        for name, starts in starts_by_split.items()
    }
