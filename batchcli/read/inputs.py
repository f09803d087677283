"""Turns the INPUT arguments into files: folders and globs are listed in a stable, natural order."""

import glob
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import unquote

from batchcli.errors import InputError, IntegrityError
from batchcli.manifest import MANIFEST_NAME, STAGING_NAME, load_manifest
from batchcli.options.checks import is_url
from batchcli.read.origin import STDIN
from batchcli.report import Reporter, counted, listed

FORMAT_OF_SUFFIX = {
    **{f".{it}": it for it in ("csv", "tsv", "parquet", "jsonl", "arrow", "npy", "npz", "xlsx")},
    ".tab": "tsv",
    ".pq": "parquet",
    ".parq": "parquet",
    ".ndjson": "jsonl",
    ".xlsm": "xlsx",
    ".xls": "xlsx",
    **dict.fromkeys([".feather", ".arrows", ".ipc"], "arrow"),
}
# In a folder, these are tables only where nothing else is.
_VAGUE_SUFFIXES = ("", ".json", ".txt", ".data", ".dat")
_NOT_DATA = re.compile(r"readme|licen[cs]e|notice|changelog", re.IGNORECASE)
_SHARD_FOLDER_LEVELS = 3
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


@dataclass(frozen=True)
class Entry:
    path: str
    shard_folder: str | None = None  # the shard folder that `path` is, or is a level of
    partition: tuple[tuple[str, str | None], ...] = ()  # from folders named KEY=VALUE


def suffix_of(path: str) -> str:
    """What says the format, under any that say the compression."""
    return os.path.splitext(re.sub(r"(\.(gz|gzip|zst|zstd|bz2|xz|zip))+$", "", path.lower()))[1]


def list_inputs(arguments: Sequence[str], reporter: Reporter) -> list[Entry]:
    entries: list[Entry] = []
    for argument in arguments:
        if is_url(argument) and not os.path.exists(argument):
            raise InputError(
                f"{argument.split('://')[0]}:// inputs are not supported; download the file, or pipe it in"
            )
        for path in _matches(argument):
            found = _in_folder(path, reporter) if path != STDIN and os.path.isdir(path) else [Entry(path)]
            # What is named alone is the table itself, so only the folders inside it are partitions.
            root = len(Path(path).parts) if list(arguments) == [path] else 0
            entries += (
                replace(it, partition=_partition(Path(it.path).parts[root : None if it.shard_folder else -1]))
                for it in found
            )
    times = Counter(os.path.realpath(it.path) for it in entries)
    if repeated := dict.fromkeys(it.path for it in entries if times[os.path.realpath(it.path)] > 1):
        reporter.note(f"{listed(repeated)}: given more than once, so the rows are repeated")
    return entries


def _matches(argument: str) -> list[str]:
    if os.path.lexists(argument) or not re.search(r"[*?[]", argument):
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
    found = sorted(_walk(folder, ()), key=lambda it: _natural(it.path))
    tables = [it for it in found if it.shard_folder or suffix_of(it.path) in FORMAT_OF_SUFFIX] or [
        it
        for it in found
        if suffix_of(it.path) in _VAGUE_SUFFIXES and not _NOT_DATA.match(os.path.basename(it.path))
    ]
    # Spark leaves empty parts behind.
    tables = [
        it for it in tables if it.shard_folder or not os.path.isfile(it.path) or os.path.getsize(it.path)
    ]
    if not tables:
        raise InputError(f"{folder}: the folder holds no table")
    kept = set(tables)
    if others := [os.path.relpath(it.path, folder) for it in found if it not in kept]:
        reporter.note(f"{folder}: skipping {counted(len(others), 'file')} with no table: {listed(others)}")
    return tables


def level_prefix(shard_folder: str, level: str) -> str:
    """How the manifest's paths start for the shards under `level`."""
    relative = Path(os.path.relpath(level, shard_folder)).as_posix()
    return "" if relative == "." else f"{relative}/"


def _lists_shards_in(shard_folder: str, level: str) -> bool:
    prefix = level_prefix(shard_folder, level)
    try:
        return any(it.path.startswith(prefix) for it in load_manifest(Path(shard_folder)).shards)
    except IntegrityError:
        return False


def _walk(folder: str, above: tuple[str, ...]) -> Iterator[Entry]:
    """Like other table readers, passes over names that start with . or _, partition folders aside."""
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
        raise InputError(f"{folder}: a run is writing to this shard folder, or was killed while it did")
    for name in (it for it in names if it[0] != "." and (it[0] != "_" or "=" in it)):
        path = os.path.join(folder, name)
        yield from _walk(path, (*above, real)) if os.path.isdir(path) else [Entry(path)]


def _partition(folders: Sequence[str]) -> tuple[tuple[str, str | None], ...]:
    levels = [name.split("=", 1) for name in folders if "=" in name[1:]]
    return tuple(
        (unquote(key), None if value in ("", _HIVE_NULL) else unquote(value)) for key, value in levels
    )
