"""Finds the files that the INPUT arguments name, in a stable and natural order.

An argument is first expanded to files and folders. Each folder is then listed whole, and `_choose_inputs` decides what
its files stand for. Nothing is opened here but manifests and logs.
"""

import glob
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import filterfalse
from pathlib import Path
from typing import TYPE_CHECKING

from batchcli.core.errors import InputError, IntegrityError
from batchcli.core.messages import counted, flag, listed
from batchcli.core.notes import Reporter
from batchcli.core.paths import StandIn, display_path, is_url, is_web, join_path
from batchcli.formats import FORMAT_OF_SUFFIX, Format
from batchcli.read import lakehouse
from batchcli.read.entry import (
    FOLDER_MARK,
    WILDCARD,
    Entry,
    Partition,
    choose_tables,
    is_in_passed_over_folder,
    is_passed_over,
    natural_key,
    parse_archive_path,
    parse_partition,
    suffix_of,
)
from batchcli.runtime.storage.files import size_of
from batchcli.runtime.storage.origin import STDIN, reading
from batchcli.shards.manifest import MANIFEST_NAME, SHARD_PATH, STAGING_NAME, level_prefix, load_manifest

if TYPE_CHECKING:
    from batchcli.runtime.storage.remote import Status

_UNFINISHED = "a run is writing to this shard folder, or was killed while it did"
_AS_FILES = f"{flag('--input-format files')} makes a row of each file in a local folder"
# With so many other files for each table, those may be the data.
_MANY_SKIPPED = 5
# A shard folder has at most so many levels (split, epoch and rank) besides those of its partitions.
_SHARD_FOLDER_LEVELS = 3

# A file or a folder that an INPUT names or matches, and the entries that it stands for.
_Match = tuple[str, list[Entry]]


def list_inputs(arguments: Sequence[str], reporter: Reporter, format: Format | None = None) -> list[Entry]:
    """Return an entry for each file, shard folder or folder of files that the arguments name, in the order of reading.

    `format` is that of --input-format.
    """
    entries: list[Entry] = []
    for number, argument in enumerate(arguments):
        entries += _list_argument(argument, number, len(arguments) == 1, format, reporter)
    lakehouse.refuse_files_of_tables(entries)
    _check_repeats(entries, reporter)
    return entries


def _list_argument(
    argument: str, number: int, is_only_one: bool, format: Format | None, reporter: Reporter
) -> Iterator[Entry]:
    """Yield the entries of one INPUT, each with that argument and with its partition."""
    shown = display_path(argument)
    if isinstance(argument, StandIn) or is_web(argument):
        yield Entry(argument, argument=shown, argument_number=number)
        return
    matches = (
        _expand_remote(argument, reporter) if is_url(argument) else _expand_local(argument, format, reporter)
    )
    for path, entries in matches:
        # A path that is named alone is the table itself, so only the folders inside it are partitions.
        root_depth = len(Path(path).parts) if is_only_one and argument == path else 0
        for entry in entries:
            partition = _find_partition(entry, root_depth)
            yield replace(entry, partition=partition, argument=shown, argument_number=number)


def _find_partition(entry: Entry, root_depth: int) -> Partition:
    """Return the partition that an entry's folders name, leaving out the first `root_depth` of them."""
    if entry.delta_table or "=" not in entry.path:
        return ()
    names = Path(entry.path).parts[root_depth:]
    return parse_partition(names if entry.shard_folder or entry.is_file_folder else names[:-1])


def _check_repeats(entries: Sequence[Entry], reporter: Reporter) -> None:
    """Refuse a file that folders, globs or links reach twice. One that is typed twice is taken to be meant."""
    first_entries: dict[object, Entry] = {}
    typed_twice: dict[str, None] = {}
    for entry in entries:
        place = entry.path if is_url(entry.path) else os.path.realpath(entry.path)
        first = first_entries.setdefault((place, entry.members), entry)
        if first is entry:
            continue
        if first.argument == entry.argument and first.argument_number != entry.argument_number:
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


# Local paths


def _expand_local(argument: str, format: Format | None, reporter: Reporter) -> Iterator[_Match]:
    members = parse_archive_path(argument)
    if members and os.path.isfile(members.path):
        yield argument, [members]
        return
    for path in _glob_local(argument, reporter):
        if path == STDIN or not os.path.isdir(path):
            yield path, [Entry(path)]
        elif root := _find_local_shard_folder(path):
            yield path, [Entry(path, shard_folder=root)]
        elif format.is_folder if format else _is_media_folder(path):
            yield path, [Entry(path, is_file_folder=True)]
        else:
            yield path, _choose_inputs(path, list(_walk_local(path)), reporter)


def _is_media_folder(folder: str) -> bool:
    from batchcli.read.file_folder import is_media_folder

    return is_media_folder(folder)


def _glob_local(argument: str, reporter: Reporter) -> list[str]:
    """Return the local files and folders that an INPUT names, or matches as a pattern."""
    if os.path.lexists(argument) or not WILDCARD.search(argument):
        return [argument]
    paths = sorted(glob.glob(argument, recursive=True), key=natural_key)
    paths = [
        path for path in paths if os.path.basename(path) != "_SUCCESS" and not path.endswith(FOLDER_MARK)
    ]
    if "**" in argument:
        paths = [path for path in paths if not os.path.isdir(path)]
    paths = _skip_work_folders(paths, argument, reporter)
    if not paths:
        raise InputError(f"{argument}: no file has that name, or matches it as a pattern")
    return paths


def _find_local_shard_folder(folder: str) -> str | None:
    """Return the shard folder of which this folder is a split, an epoch, a rank or a partition, if there is one."""
    for depth in _possible_depths(folder):
        above = os.path.normpath(os.path.join(folder, *[os.pardir] * depth))
        if os.path.exists(os.path.join(above, MANIFEST_NAME)) and _lists_shards_in(above, folder):
            return above
    return None


def _walk_local(folder: str, ancestors: tuple[str, ...] = ()) -> Iterator[Entry]:
    """Yield every file under a folder. Inside a shard folder or a lakehouse table, only what that lists counts.

    `ancestors` are the real paths of the folders that led here, by which a loop of links is noticed.
    """
    if os.path.exists(os.path.join(folder, MANIFEST_NAME)):
        yield Entry(folder, shard_folder=folder)
        return
    real_path = os.path.realpath(folder)
    if real_path in ancestors:
        return
    try:
        names = os.listdir(folder)
    except OSError as error:
        raise InputError(f"{folder}: can't list it: {error.strerror}") from error
    if kind := lakehouse.identify_folder(folder):
        yield from lakehouse.list_live_files(folder, kind)
        return
    if STAGING_NAME in names and any(name.startswith("batch-") for name in names):
        raise InputError(f"{folder}: {_UNFINISHED}")
    for name in filterfalse(is_passed_over, names):
        path = os.path.join(folder, name)
        if os.path.isdir(path):
            yield from _walk_local(path, (*ancestors, real_path))
        else:
            yield Entry(path)


# Object stores


def _expand_remote(argument: str, reporter: Reporter) -> Iterator[_Match]:
    from batchcli.runtime.storage import remote

    with reading(display_path(argument)):
        statuses = {argument: remote.status(argument)}
        if statuses[argument] is None:
            members = parse_archive_path(argument)
            if members and remote.status(members.path):
                yield argument, [members]
                return
            if WILDCARD.search(display_path(argument)):
                statuses = _glob_remote(argument, reporter)
        for url in sorted(statuses, key=natural_key):
            status = statuses[url]
            yield url, [Entry(url, status=status)] if status else _list_remote_folder(url, reporter)


def _glob_remote(pattern: str, reporter: Reporter) -> "dict[str, Status | None]":
    """Return the URLs that match a pattern, each with its status. A folder has none."""
    from batchcli.runtime.storage import remote

    statuses = {
        url: status
        for url, status in remote.glob(pattern).items()
        if not is_passed_over(url.rpartition("/")[2]) and (status or "**" not in pattern)
    }
    urls = _skip_work_folders(list(statuses), pattern, reporter)
    if not urls:
        raise InputError(f"{display_path(pattern)}: no object has that name, or matches it as a pattern")
    return {url: statuses[url] for url in urls}


def _list_remote_folder(url: str, reporter: Reporter) -> list[Entry]:
    from batchcli.runtime.storage import remote

    statuses = remote.list_files(url)
    folder = url.rstrip("/")
    if not statuses:
        raise InputError(f"{display_path(folder)}: there is no such object or folder")
    may_be_level = MANIFEST_NAME not in statuses and any(map(SHARD_PATH.fullmatch, statuses))
    if may_be_level and (root := _find_remote_shard_folder(folder)):
        return [Entry(folder, shard_folder=root)]
    return _choose_inputs(folder, list(_walk_remote(folder, statuses)), reporter)


def _find_remote_shard_folder(folder: str) -> str | None:
    """Return the shard folder of which this folder is a split, an epoch, a rank or a partition, if there is one."""
    for depth in _possible_depths(folder):
        above = folder.rsplit("/", depth)[0]
        if not above.endswith((":", "/")) and _lists_shards_in(above, folder):
            return above
    return None


def _walk_remote(folder: str, statuses: "Mapping[str, Status]") -> Iterator[Entry]:
    """Yield the entries that `_walk_local` would, given the status of each object by its path within the folder."""
    shard_prefixes = [
        path.removesuffix(MANIFEST_NAME) for path in statuses if path.rpartition("/")[2] == MANIFEST_NAME
    ]
    for prefix in shard_prefixes:
        url = join_path(folder, prefix).rstrip("/")
        yield Entry(url, shard_folder=url)
    tables = lakehouse.find_tables(statuses)
    for prefix, kind in tables.items():
        inside = [path.removeprefix(prefix) for path in statuses if path.startswith(prefix)]
        yield from lakehouse.list_live_files(join_path(folder, prefix).rstrip("/"), kind, inside)
    for path, status in statuses.items():
        if path.startswith((*shard_prefixes, *tables)):
            continue
        names = path.split("/")
        if STAGING_NAME in names:
            raise InputError(f"{display_path(folder)}: {_UNFINISHED}")
        if not any(map(is_passed_over, names)):
            yield Entry(join_path(folder, path), status=status)


# Rules for both


def _choose_inputs(folder: str, files: Sequence[Entry], reporter: Reporter) -> list[Entry]:
    """Decide what all the files of a folder stand for, and return the entries to read, in natural order."""
    # The sort is stable, so a Delta table's files keep the order of its log.
    files = sorted(files, key=lambda entry: natural_key(entry.delta_table or entry.path))
    tables = _keep_tables(files)
    if not tables:
        raise InputError(f"{display_path(folder)}: the folder holds no table", _AS_FILES if files else "")
    kept = {entry.path for entry in tables}
    if skipped := [os.path.relpath(entry.path, folder) for entry in files if entry.path not in kept]:
        message = f"skipping {counted(len(skipped), 'file')} with no table: {listed(skipped)}"
        other_way = f"; {_AS_FILES}" if len(skipped) > _MANY_SKIPPED * len(tables) else ""
        reporter.note(f"{display_path(folder)}: {message}{other_way}")
    return tables


def _keep_tables(files: Sequence[Entry]) -> list[Entry]:
    """Return the entries of a folder that are tables. Empty files are not, since Spark leaves such parts behind."""
    if any(entry.is_listed_by_table for entry in files):
        chosen = {entry.path for entry in files if suffix_of(entry.path) in FORMAT_OF_SUFFIX}
    else:
        chosen = set(choose_tables([entry.path for entry in files]))
    return [
        entry
        for entry in files
        if entry.is_listed_by_table or (entry.path in chosen and not _is_empty(entry))
    ]


def _is_empty(entry: Entry) -> bool:
    size = entry.status.size if entry.status else size_of(entry.path)
    return size == 0


def _skip_work_folders(paths: Sequence[str], pattern: str, reporter: Reporter) -> list[str]:
    """Leave out the matches in folders such as Spark's `_temporary`, which hold copies of the rows."""
    kept = []
    skipped = []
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


def _possible_depths(level: str) -> range:
    """Return how many levels deep a folder may lie inside a shard folder."""
    return range(1, _SHARD_FOLDER_LEVELS + level.count("=") + 1)


def _lists_shards_in(shard_folder: str, level: str) -> bool:
    """Whether a folder has a manifest that lists shards under `level`."""
    prefix = level_prefix(shard_folder, level)
    try:
        return any(shard.path.startswith(prefix) for shard in load_manifest(shard_folder).shards)
    except IntegrityError:
        return False
