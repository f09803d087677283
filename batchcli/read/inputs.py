"""Turns the INPUT arguments into files: folders and globs are listed in a stable, natural order."""

import glob
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote

from batchcli.core.errors import InputError, IntegrityError
from batchcli.core.messages import counted, listed
from batchcli.core.notes import Reporter
from batchcli.core.urls import is_url, is_web, joined, shown
from batchcli.formats import FORMAT_OF_SUFFIX
from batchcli.runtime.storage.files import size_of
from batchcli.runtime.storage.origin import STDIN, reading
from batchcli.shards.manifest import MANIFEST_NAME, SHARD_PATH, STAGING_NAME, level_prefix, load_manifest

if TYPE_CHECKING:
    from batchcli.runtime.storage.remote import Status

# In a folder, these are tables only where nothing else is.
_VAGUE_SUFFIXES = ("", ".json", ".txt", ".data", ".dat")
_NOT_DATA = re.compile(r"readme|licen[cs]e|notice|changelog", re.IGNORECASE)
_PATTERN = re.compile(r"[*?[]")
_UNFINISHED = "a run is writing to this shard folder, or was killed while it did"
_SHARD_FOLDER_LEVELS = 3
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


@dataclass(frozen=True)
class Entry:
    path: str
    shard_folder: str | None = None  # the shard folder that `path` is, or is a level of
    partition: tuple[tuple[str, str | None], ...] = ()  # from folders named KEY=VALUE
    status: "Status | None" = None  # of a URL, where a listing has given it

    @property
    def file(self) -> str:
        """The file that stands for it."""
        return joined(self.shard_folder, MANIFEST_NAME) if self.shard_folder else self.path


def suffix_of(path: str) -> str:
    """What says the format, under any that say the compression."""
    return os.path.splitext(re.sub(r"(\.(gz|gzip|zst|zstd|bz2|xz|zip))+$", "", path.lower()))[1]


def list_inputs(arguments: Sequence[str], reporter: Reporter) -> list[Entry]:
    entries: list[Entry] = []
    for argument in arguments:
        if is_web(argument):
            entries.append(Entry(argument))
            continue
        for path, found in (_remote if is_url(argument) else _local)(argument, reporter):
            # What is named alone is the table itself, so only the folders inside it are partitions.
            root = len(Path(path).parts) if list(arguments) == [path] else 0
            entries += (
                replace(it, partition=_partition(Path(it.path).parts[root : None if it.shard_folder else -1]))
                for it in found
            )
    places = [it.path if is_url(it.path) else os.path.realpath(it.path) for it in entries]
    times = Counter(places)
    if repeated := dict.fromkeys(
        shown(it.path) for it, at in zip(entries, places, strict=True) if times[at] > 1
    ):
        reporter.note(f"{listed(repeated)}: given more than once, so the rows are repeated")
    return entries


def _local(argument: str, reporter: Reporter) -> Iterator[tuple[str, list[Entry]]]:
    for path in _matches(argument):
        yield path, _in_folder(path, reporter) if path != STDIN and os.path.isdir(path) else [Entry(path)]


def _remote(argument: str, reporter: Reporter) -> Iterator[tuple[str, list[Entry]]]:
    from batchcli.runtime.storage import remote

    with reading(shown(argument)):
        found = {argument: remote.status(argument)}
        if found[argument] is None and _PATTERN.search(shown(argument)):
            found = {
                url: status
                for url, status in remote.matches(argument).items()
                if not _is_passed_over(url.rpartition("/")[2]) and (status or "**" not in argument)
            }
            if not found:
                raise InputError(f"{shown(argument)}: no object has that name, or matches it as a pattern")
        for url in sorted(found, key=_natural):
            yield url, [Entry(url, status=found[url])] if found[url] else _in_remote_folder(url, reporter)


def _in_remote_folder(folder: str, reporter: Reporter) -> list[Entry]:
    from batchcli.runtime.storage import remote

    statuses, folder = remote.listing(folder), folder.rstrip("/")
    if not statuses:
        raise InputError(f"{shown(folder)}: there is no such object or folder")
    if any(map(SHARD_PATH.fullmatch, statuses)) and MANIFEST_NAME not in statuses:
        for above in (folder.rsplit("/", depth)[0] for depth in range(1, _SHARD_FOLDER_LEVELS + 1)):
            if not above.endswith((":", "/")) and _lists_shards_in(above, folder):
                return [Entry(folder, shard_folder=above)]
    inner = [it.removesuffix(MANIFEST_NAME) for it in statuses if it.rpartition("/")[2] == MANIFEST_NAME]
    found = [Entry(url, shard_folder=url) for url in (joined(folder, it).rstrip("/") for it in inner)]
    for name, status in statuses.items():
        if name.startswith(tuple(inner)):
            continue
        if STAGING_NAME in name.split("/"):
            raise InputError(f"{shown(folder)}: {_UNFINISHED}")
        if not any(map(_is_passed_over, name.split("/"))):
            found.append(Entry(joined(folder, name), status=status))
    return _tables_among(found, folder, reporter)


def _is_passed_over(name: str) -> bool:
    """Like other table readers, we pass over names that start with . or _, partition folders aside."""
    return name.startswith(".") or (name.startswith("_") and "=" not in name)


def _matches(argument: str) -> list[str]:
    if os.path.lexists(argument) or not _PATTERN.search(argument):
        return [argument]
    found = sorted(glob.glob(argument, recursive=True), key=_natural)
    found = [it for it in found if os.path.basename(it) != "_SUCCESS"]
    if "**" in argument:
        found = [it for it in found if not os.path.isdir(it)]
    if not found:
        raise InputError(f"{argument}: no file has that name, or matches it as a pattern")
    return found


def _natural(path: str) -> list[tuple[list[str | int], str]]:
    """part-2 comes before part-10, on any system and in any locale."""
    return [
        ([int(it) if at % 2 else it for at, it in enumerate(re.split("([0-9]+)", name))], name)
        for name in Path(path).parts
    ]


def _in_folder(folder: str, reporter: Reporter) -> list[Entry]:
    for depth in range(1, _SHARD_FOLDER_LEVELS + 1):
        above = os.path.normpath(os.path.join(folder, *[os.pardir] * depth))
        if os.path.exists(os.path.join(above, MANIFEST_NAME)) and _lists_shards_in(above, folder):
            return [Entry(folder, shard_folder=above)]
    return _tables_among(list(_walk(folder, ())), folder, reporter)


def _tables_among(found: list[Entry], folder: str, reporter: Reporter) -> list[Entry]:
    found.sort(key=lambda it: _natural(it.path))
    tables = [it for it in found if it.shard_folder or suffix_of(it.path) in FORMAT_OF_SUFFIX] or [
        it
        for it in found
        if suffix_of(it.path) in _VAGUE_SUFFIXES and not _NOT_DATA.match(os.path.basename(it.path))
    ]
    # Spark leaves empty parts behind.
    tables = [
        it for it in tables if it.shard_folder or (it.status.size if it.status else size_of(it.path)) != 0
    ]
    if not tables:
        raise InputError(f"{shown(folder)}: the folder holds no table")
    kept = set(tables)
    if others := [os.path.relpath(it.path, folder) for it in found if it not in kept]:
        reporter.note(
            f"{shown(folder)}: skipping {counted(len(others), 'file')} with no table: {listed(others)}"
        )
    return tables


def _lists_shards_in(shard_folder: str, level: str) -> bool:
    prefix = level_prefix(shard_folder, level)
    try:
        return any(it.path.startswith(prefix) for it in load_manifest(shard_folder).shards)
    except IntegrityError:
        return False


def _walk(folder: str, above: tuple[str, ...]) -> Iterator[Entry]:
    if os.path.exists(os.path.join(folder, MANIFEST_NAME)):
        yield Entry(folder, shard_folder=folder)
        return
    real = os.path.realpath(folder)
    if real in above:
        return
    try:
        names = os.listdir(folder)
    except OSError as error:
        raise InputError(f"{folder}: can't list it: {error.strerror}") from error
    if STAGING_NAME in names and any(it.startswith("batch-") for it in names):
        raise InputError(f"{folder}: {_UNFINISHED}")
    for name in (it for it in names if not _is_passed_over(it)):
        path = os.path.join(folder, name)
        yield from _walk(path, (*above, real)) if os.path.isdir(path) else [Entry(path)]


def _partition(folders: Sequence[str]) -> tuple[tuple[str, str | None], ...]:
    levels = [name.split("=", 1) for name in folders if "=" in name[1:]]
    return tuple(
        (unquote(key), None if value in ("", _HIVE_NULL) else unquote(value)) for key, value in levels
    )
