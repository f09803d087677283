"""One file of the input, as the listing found it."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote

import pyarrow as pa

from batchcli.core.paths import join_path
from batchcli.formats import FORMAT_OF_SUFFIX
from batchcli.shards.manifest import MANIFEST_NAME
from batchcli.shards.names import HIVE_NULL

if TYPE_CHECKING:
    from batchcli.runtime.storage.remote import Status

FOLDER_MARK = "_$folder$"
PATTERN = re.compile(r"[*?[]")
# In a folder, these are tables only where nothing else is.
_VAGUE_SUFFIXES = ("", ".json", ".txt", ".data", ".dat", ".geojson")
_NOT_DATA = re.compile(r"readme|licen[cs]e|notice|changelog", re.IGNORECASE)


@dataclass(frozen=True)
class Entry:
    path: str
    shard_folder: str | None = None  # the shard folder that `path` is, or is a level of
    partition: tuple[tuple[str, str | None], ...] = ()  # from folders named KEY=VALUE
    status: "Status | None" = None  # of a URL, where a listing has given it
    argument: str = ""  # the INPUT that led to it, less any credentials
    nth: int = 0  # that INPUT's place among them all
    members: str | None = None  # a name or a pattern, where `path` is a zip archive
    delta_table: str | None = None  # the folder of the one that it belongs to
    # That table's columns, each with its value for a file that does not store it.
    declared: tuple[tuple[pa.Field, object], ...] = ()
    delta_partitions: tuple[str, ...] = ()  # the columns whose values in the log overrule the file's

    @property
    def file(self) -> str:
        """The file that stands for it."""
        return join_path(self.shard_folder, MANIFEST_NAME) if self.shard_folder else self.path


def suffix_of(path: str) -> str:
    """What says the format, under any that say the compression."""
    return os.path.splitext(re.sub(r"(\.(gz|gzip|zst|zstd|bz2|xz|zip))+$", "", path.lower()))[1]


def is_passed_over(name: str) -> bool:
    """Like other table readers, we pass over names that start with . or _, partition folders aside.

    EMR marks a folder with an empty object beside it.
    """
    return name.startswith(".") or name.endswith(FOLDER_MARK) or (name.startswith("_") and "=" not in name)


def is_in_passed_over_folder(path: str, pattern: str) -> bool:
    """Whether a wildcard led into a folder such as `_temporary`. A pattern reaches one only by spelling its start."""
    spelled = [name for name in re.split(r"[/\\]", pattern) if name.startswith((".", "_"))]
    return any(
        is_passed_over(folder) and not any(fnmatchcase(folder, name) or folder == name for name in spelled)
        for folder in re.split(r"[/\\]", path)[:-1]
    )


def choose_tables(paths: Sequence[str]) -> list[str]:
    """Return the files of a folder that its names show to be tables."""
    certain = [path for path in paths if suffix_of(path) in FORMAT_OF_SUFFIX]
    return certain or [
        path
        for path in paths
        if suffix_of(path) in _VAGUE_SUFFIXES and not _NOT_DATA.match(os.path.basename(path))
    ]


def natural(path: str) -> list[tuple[list[str | int], str]]:
    """part-2 comes before part-10, on any system and in any locale."""
    return [
        ([int(it) if at % 2 else it for at, it in enumerate(re.split("([0-9]+)", name))], name)
        for name in Path(path).parts
    ]


def partition_of(folders: Sequence[str]) -> tuple[tuple[str, str | None], ...]:
    levels = [name.split("=", 1) for name in folders if "=" in name[1:]]
    return tuple(
        (unquote(key), None if value in ("", HIVE_NULL) else unquote(value)) for key, value in levels
    )
