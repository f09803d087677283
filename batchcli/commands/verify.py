"""`verify`: checks a shard folder, or the files of --manifest, against their manifest and their source."""

import os
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from batchcli.commands.comparison import FileComparison, FolderComparison
from batchcli.commands.flow import FileSource
from batchcli.commands.output import write_output
from batchcli.commands.recorded import repeating
from batchcli.core.context import Context
from batchcli.core.errors import IntegrityError
from batchcli.core.messages import counted, flag, reason
from batchcli.core.notes import HeldNotes, Reporter
from batchcli.core.options import refuse
from batchcli.core.paths import display_path, join_path
from batchcli.formats.file_names import STDOUT
from batchcli.formats.shard import UNREADABLE
from batchcli.read.shard_reader import ShardReader
from batchcli.runtime.options import RunOptions
from batchcli.runtime.resources import create_context
from batchcli.runtime.storage import files
from batchcli.runtime.storage.tree import compute_tree_checksum
from batchcli.shards.checksums import compute_sha256, read_blocks
from batchcli.shards.manifest import (
    FileRecord,
    Manifest,
    ShardRecord,
    file_place,
    is_manifest_file,
    read_manifest,
    shard_place,
    unlisted_shards,
    visible_files,
)


def verify_output(
    path: str, checks_source: bool, encoding: str | None, run: RunOptions, reporter: Reporter
) -> Manifest:
    """Return the manifest at `path`, a shard folder or a file of --manifest, or raise an error if a check fails."""
    refuse(encoding is not None and not checks_source, f"{flag('--encoding')} needs {flag('--source')}")
    shard_reader = None if os.path.isfile(path) else ShardReader(path, run.tuning)
    manifest = shard_reader.manifest if shard_reader else _read_manifest_file(path)
    file_records = (
        manifest.shards if shard_reader else [file for file in manifest.files or () if file.path != STDOUT]
    )
    if manifest.files and not (file_records or checks_source):
        raise IntegrityError(
            f"{path}: that run wrote to stdout, so only {flag('--source')} has anything to check"
        )
    with create_context(run, reporter, [path, *(record.path for record in file_records[:1])]) as context:
        problems = list(_check_files(path, file_records, shard_reader, context))
        if shard_reader:
            problems += _check_for_strays(path, manifest, context)
    if problems:
        more_problems = f" (and {counted(len(problems) - 1, 'more problem')})" if problems[1:] else ""
        raise IntegrityError(problems[0] + more_problems)
    if checks_source:
        # The run that wrote the output has already given its notes.
        without_notes = HeldNotes(reporter)
        with repeating(display_path(path), manifest, encoding) as call:
            comparison = (
                FolderComparison(path, shard_reader, call)
                if shard_reader
                else FileComparison(path, manifest, call)
            )
            write_output(
                call, FileSource(call.source, without_notes), run, without_notes, destination=comparison
            )
    return manifest


def _read_manifest_file(path: str) -> Manifest:
    if is_manifest_file(path):
        manifest = read_manifest(path)
        if manifest.files is not None:
            return manifest
    raise IntegrityError(
        f"{path} is a file, not a shard folder",
        f"verify takes the folder of {flag('-o')} or the file of {flag('--manifest')}, "
        "and 'batchcli inspect' checks that a table can be read",
    )


def _check_files(
    path: str, records: Sequence[ShardRecord | FileRecord], reader: ShardReader | None, context: Context
) -> Iterator[str]:
    """Yield a problem for each listed file that is not as the manifest says."""
    context.begin("checking", len(records), "shards" if reader else "files")
    check = partial(_check_file, path, reader, context.chunk_size(1))
    for problem in context.map(check, records, lambda record: record.bytes, context.budget.room // 16):
        context.advance(1)
        if problem:
            yield problem


def _check_file(
    path: str, reader: ShardReader | None, piece_bytes: int, record: ShardRecord | FileRecord
) -> str | None:
    """Check the size and the checksum of a listed file, and the row count of a shard. Return what is wrong."""
    if isinstance(record, ShardRecord):
        place = shard_place(path, record)
        missing = "the shard is missing"
    else:
        place = file_place(os.path.dirname(path), record.path)
        missing = "the file is missing; the manifest and its files must move together"
    name = display_path(place)
    try:
        if isinstance(record, FileRecord) and os.path.isdir(place):
            return _check_copies(place, record)
        size = files.size_of(place)
        if size is None:
            return f"{name}: {missing}"
        if size != record.bytes:
            return f"{name}: it has {counted(size, 'byte')}, but the manifest says {record.bytes:,}"
        if compute_sha256(read_blocks(place)) != record.sha256:
            return f"{name}: its SHA-256 checksum differs from the manifest's"
        rows = record.rows
        if reader:
            with files.open_for_reading(place) as file:
                rows = reader.count_rows(file, piece_bytes)
    except UNREADABLE as error:
        return f"{name}: can't read it: {reason(error)}"
    if rows != record.rows:
        return f"{name}: it has {counted(rows, 'row')}, but the manifest says {record.rows:,}"
    return None


def _check_copies(folder: str, record: FileRecord) -> str | None:
    """Check the total size and the checksum of a folder of copied files. Return what is wrong."""
    found = compute_tree_checksum(folder)
    if found.size != record.bytes:
        return (
            f"{folder}: its files have {counted(found.size, 'byte')}, but the manifest says {record.bytes:,}"
        )
    if found.sha256 != record.sha256:
        return f"{folder}: the names or the bytes of its files differ from those that were written"
    return None


def _check_for_strays(folder: str, manifest: Manifest, reporter: Reporter) -> Iterator[str]:
    """Yield a problem for each shard that the manifest does not list, and note other files in the shards' format."""
    name = display_path(folder)
    try:
        paths = visible_files(folder)
    except OSError as error:
        raise IntegrityError(f"{name}: can't list it: {reason(error)}") from error
    for path in unlisted_shards(paths, manifest):
        yield f"{join_path(name, path)}: the manifest does not list this shard"
    suffixes = tuple({"".join(Path(shard.path).suffixes) for shard in manifest.shards})
    for path in paths:
        if path.endswith(suffixes) and not Path(path).name.startswith(("batch-", ".", "_")):
            reporter.note(
                f"{join_path(name, path)} is no shard, but a program that reads the folder may take it for one"
            )
