"""Turns the INPUT arguments into files: folders and globs are listed in a stable, natural order."""

import glob
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from batchcli.core.errors import InputError, IntegrityError
from batchcli.core.messages import counted, listed
from batchcli.core.notes import Reporter
from batchcli.core.paths import StandIn, display_path, is_url, is_web, join_path
from batchcli.formats import FORMAT_OF_SUFFIX
from batchcli.read import lakehouse
from batchcli.read.archives import in_archive
from batchcli.read.entry import (
    FOLDER_MARK,
    PATTERN,
    Entry,
    choose_tables,
    is_in_passed_over_folder,
    is_passed_over,
    natural,
    partition_of,
    suffix_of,
)
from batchcli.runtime.storage.files import size_of
from batchcli.runtime.storage.origin import STDIN, reading
from batchcli.shards.manifest import MANIFEST_NAME, SHARD_PATH, STAGING_NAME, level_prefix, load_manifest

_UNFINISHED = "a run is writing to this shard folder, or was killed while it did"
_SHARD_FOLDER_LEVELS = 3


def list_inputs(arguments: Sequence[str], reporter: Reporter) -> list[Entry]:
    entries = [
        replace(it, argument=display_path(argument), nth=nth)
        for nth, argument in enumerate(arguments)
        for it in _entries(argument, len(arguments) == 1, reporter)
    ]
    lakehouse.refuse_files_of_tables(entries)
    _check_repeats(entries, reporter)
    return entries


def _check_repeats(entries: Sequence[Entry], reporter: Reporter) -> None:
    """Refuse a file that folders, globs or links reach twice. One that is typed twice is taken to be meant."""
    first_entries: dict[object, Entry] = {}
    typed_twice: dict[str, None] = {}
    for entry in entries:
        place = entry.path if is_url(entry.path) else os.path.realpath(entry.path)
        first = first_entries.setdefault((place, entry.members), entry)
        if first is entry:
            continue
        if first.argument == entry.argument and first.nth != entry.nth:
            typed_twice[entry.argument] = None
            continue
        if first.path != entry.path:
            problem = f"it is the same file as {display_path(first.path)}"
        else:
            problem = f"both {first.argument} and {entry.argument} name it"
        raise InputError(
            f"{display_path(entry.path)}: {problem}, so its rows would be doubled",
            "name it once, or to repeat it on purpose, type the same INPUT twice",
        )
    if typed_twice:
        reporter.warn(f"{listed(typed_twice)}: given more than once, so the rows are repeated")


def _entries(argument: str, is_alone: bool, reporter: Reporter) -> Iterator[Entry]:
    if isinstance(argument, StandIn) or is_web(argument):
        yield Entry(argument)
        return
    for path, found in (_remote if is_url(argument) else _local)(argument, reporter):
        # What is named alone is the table itself, so only the folders inside it are partitions.
        root = len(Path(path).parts) if is_alone and argument == path else 0
        for it in found:
            folders = () if it.delta_table else Path(it.path).parts[root : None if it.shard_folder else -1]
            yield replace(it, partition=partition_of(folders))


def _local(argument: str, reporter: Reporter) -> Iterator[tuple[str, list[Entry]]]:
    if (member := in_archive(argument)) and os.path.isfile(member.path):
        yield argument, [member]
        return
    for path in _matches(argument, reporter):
        yield path, _in_folder(path, reporter) if path != STDIN and os.path.isdir(path) else [Entry(path)]


def _remote(argument: str, reporter: Reporter) -> Iterator[tuple[str, list[Entry]]]:
    from batchcli.runtime.storage import remote

    with reading(display_path(argument)):
        found = {argument: remote.status(argument)}
        if found[argument] is None and (member := in_archive(argument)) and remote.status(member.path):
            yield argument, [member]
            return
        if found[argument] is None and PATTERN.search(display_path(argument)):
            found = {
                url: status
                for url, status in remote.glob(argument).items()
                if not is_passed_over(url.rpartition("/")[2]) and (status or "**" not in argument)
            }
            found = {url: found[url] for url in _skip_work_folders(list(found), argument, reporter)}
            if not found:
                raise InputError(
                    f"{display_path(argument)}: no object has that name, or matches it as a pattern"
                )
        for url in sorted(found, key=natural):
            yield url, [Entry(url, status=found[url])] if found[url] else _in_remote_folder(url, reporter)


def _in_remote_folder(folder: str, reporter: Reporter) -> list[Entry]:
    from batchcli.runtime.storage import remote

    statuses, folder = remote.list_files(folder), folder.rstrip("/")
    if not statuses:
        raise InputError(f"{display_path(folder)}: there is no such object or folder")
    if any(map(SHARD_PATH.fullmatch, statuses)) and MANIFEST_NAME not in statuses:
        for above in (
            folder.rsplit("/", depth)[0] for depth in range(1, _SHARD_FOLDER_LEVELS + folder.count("=") + 1)
        ):
            if not above.endswith((":", "/")) and _lists_shards_in(above, folder):
                return [Entry(folder, shard_folder=above)]
    inner = [it.removesuffix(MANIFEST_NAME) for it in statuses if it.rpartition("/")[2] == MANIFEST_NAME]
    found = [Entry(url, shard_folder=url) for url in (join_path(folder, it).rstrip("/") for it in inner)]
    for start, kind in lakehouse.tables_among(statuses).items():
        inner.append(start)
        within = [it.removeprefix(start) for it in statuses if it.startswith(start)]
        found += lakehouse.live_files(join_path(folder, start).rstrip("/"), kind, within)
    for name, status in statuses.items():
        if name.startswith(tuple(inner)):
            continue
        if STAGING_NAME in name.split("/"):
            raise InputError(f"{display_path(folder)}: {_UNFINISHED}")
        if not any(map(is_passed_over, name.split("/"))):
            found.append(Entry(join_path(folder, name), status=status))
    return _tables_among(found, folder, reporter)


def _matches(argument: str, reporter: Reporter) -> list[str]:
    """Return the local files and folders that an INPUT names, or matches as a pattern."""
    if os.path.lexists(argument) or not PATTERN.search(argument):
        return [argument]
    found = sorted(glob.glob(argument, recursive=True), key=natural)
    found = [
        path for path in found if os.path.basename(path) != "_SUCCESS" and not path.endswith(FOLDER_MARK)
    ]
    if "**" in argument:
        found = [path for path in found if not os.path.isdir(path)]
    found = _skip_work_folders(found, argument, reporter)
    if not found:
        raise InputError(f"{argument}: no file has that name, or matches it as a pattern")
    return found


def _skip_work_folders(paths: Sequence[str], pattern: str, reporter: Reporter) -> list[str]:
    """Leave out the matches in folders such as Spark's `_temporary`, which hold copies of the rows."""
    kept, skipped = [], []
    for path in paths:
        end = "/" if not is_url(path) and os.path.isdir(path) else ""
        if is_in_passed_over_folder(path + end, pattern):
            skipped.append(display_path(path))
        else:
            kept.append(path)
    if skipped:
        reporter.note(
            f"{display_path(pattern)}: a wildcard does not enter a folder that starts with . or _, "
            f"so this skips {listed(skipped, 3)}"
        )
    return kept


def _in_folder(folder: str, reporter: Reporter) -> list[Entry]:
    for depth in range(1, _SHARD_FOLDER_LEVELS + folder.count("=") + 1):
        above = os.path.normpath(os.path.join(folder, *[os.pardir] * depth))
        if os.path.exists(os.path.join(above, MANIFEST_NAME)) and _lists_shards_in(above, folder):
            return [Entry(folder, shard_folder=above)]
    return _tables_among(list(_walk(folder, ())), folder, reporter)


def _tables_among(found: list[Entry], folder: str, reporter: Reporter) -> list[Entry]:
    # A Delta table's files keep the order of its log.
    found.sort(key=lambda it: natural(it.delta_table or it.path))
    wholes = {entry.path for entry in found if entry.shard_folder or entry.delta_table}
    if wholes:
        chosen = {entry.path for entry in found if suffix_of(entry.path) in FORMAT_OF_SUFFIX}
    else:
        chosen = set(choose_tables([entry.path for entry in found]))
    # Spark leaves empty parts behind.
    tables = [
        entry for entry in found if entry.path in wholes or (entry.path in chosen and _size(entry) != 0)
    ]
    if not tables:
        raise InputError(f"{display_path(folder)}: the folder holds no table")
    kept = {it.path for it in tables}
    if others := [os.path.relpath(it.path, folder) for it in found if it.path not in kept]:
        reporter.note(
            f"{display_path(folder)}: skipping {counted(len(others), 'file')} with no table: {listed(others)}"
        )
    return tables


def _size(entry: Entry) -> int | None:
    return entry.status.size if entry.status else size_of(entry.path)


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
    if kind := lakehouse.kind_of(folder):
        yield from lakehouse.live_files(folder, kind)
        return
    if STAGING_NAME in names and any(it.startswith("batch-") for it in names):
        raise InputError(f"{folder}: {_UNFINISHED}")
    for name in (it for it in names if not is_passed_over(it)):
        path = os.path.join(folder, name)
        yield from _walk(path, (*above, real)) if os.path.isdir(path) else [Entry(path)]
