"""Checks a shard folder against its manifest, and against its source."""

import hashlib
import os
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from batchcli.commands.call import Call
from batchcli.commands.flow import FileSource, flow
from batchcli.commands.recorded import check_same_inputs, mismatch, remaking
from batchcli.core import compute as pc
from batchcli.core import text
from batchcli.core.context import Context
from batchcli.core.encoded import Assembler
from batchcli.core.errors import IntegrityError
from batchcli.core.json_cells import JsonCells
from batchcli.core.messages import counted, flag, reason
from batchcli.core.notes import Reporter
from batchcli.core.options import refuse
from batchcli.core.paths import display_path, join_path
from batchcli.core.tuning import Tuning
from batchcli.formats.shard import UNREADABLE, ShardDecoder
from batchcli.read.shards.reader import ShardReader
from batchcli.runtime.lending import lend
from batchcli.runtime.options import RunOptions
from batchcli.runtime.storage import files
from batchcli.runtime.storage.files import Pieces
from batchcli.shards.fingerprints import fingerprints
from batchcli.shards.manifest import (
    MANIFEST_NAME,
    Manifest,
    ShardRecord,
    shard_place,
    unlisted_shards,
    visible_files,
)
from batchcli.write.assembler import PutFile
from batchcli.write.folder import FolderSink
from batchcli.write.shards import ShardSink
from batchcli.write.sink import Job


def verify_folder(
    folder: str, source: bool, encoding: str | None, run: RunOptions, reporter: Reporter
) -> Manifest:
    refuse(encoding is not None and not source, f"{flag('--encoding')} needs {flag('--source')}")
    if os.path.isfile(folder):
        from batchcli.commands.verify_files import verify_files

        return verify_files(folder, source, encoding, run, reporter)
    reader = ShardReader(folder, run.tuning)
    inputs = [it.path for it in reader.manifest.inputs if source]
    with lend(run, reporter, [folder, *inputs]) as context:
        problems = list(_problems(folder, reader, context))
        if problems:
            others = f" (and {counted(len(problems) - 1, 'more problem')})" if problems[1:] else ""
            raise IntegrityError(problems[0] + others)
        if source:
            # The run that wrote the folder has already given its notes.
            _compare_with_source(folder, reader, encoding, context.without_notes())
    return reader.manifest


def _problems(folder: str, reader: ShardReader, context: Context) -> Iterator[str]:
    manifest = reader.manifest
    context.begin("checking", len(manifest.shards), "shards")
    check, name = partial(_shard_problem, folder, reader.decoder), display_path(folder)
    for problem in context.map(check, manifest.shards, lambda it: it.bytes, context.budget.room // 16):
        context.advance(1)
        if problem:
            yield problem
    try:
        paths = visible_files(folder)
    except OSError as error:
        raise IntegrityError(f"{name}: can't list it: {reason(error)}") from error
    for path in unlisted_shards(paths, manifest):
        yield f"{join_path(name, path)}: the manifest does not list this shard"
    suffixes = tuple({"".join(Path(shard.path).suffixes) for shard in manifest.shards})
    for path in paths:
        if path.endswith(suffixes) and not Path(path).name.startswith(("batch-", ".", "_")):
            context.note(
                f"{join_path(name, path)} is no shard, but a program that reads the folder may take it for one"
            )


def _shard_problem(folder: str, decoder: ShardDecoder, shard: ShardRecord) -> str | None:
    place, path = shard_place(folder, shard), join_path(display_path(folder), shard.path)
    try:
        if (size := files.size_of(place)) is None:
            return f"{path}: the shard is missing"
        if size != shard.bytes:
            return f"{path}: it has {counted(size, 'byte')}, but the manifest says {shard.bytes:,}"
        data = files.read(place)
        if hashlib.sha256(data).hexdigest() != shard.sha256:
            return f"{path}: its SHA-256 checksum differs from the manifest's"
        rows = len(decoder.contents(data).rows)
    except UNREADABLE as error:
        return f"{path}: can't read it: {reason(error)}"
    return (
        None
        if rows == shard.rows
        else f"{path}: it has {counted(rows, 'row')}, but the manifest says {shard.rows:,}"
    )


def _compare_with_source(folder: str, reader: ShardReader, encoding: str | None, context: Context) -> None:
    """Do the recorded run again, into a sink that compares each shard with the stored one."""
    with remaking(display_path(folder), reader.manifest, encoding) as call:
        deque(
            flow(call, FileSource(call.source, context), ComparingSink(folder, reader, call), context),
            maxlen=0,
        )


class ComparingSink(ShardSink):
    """Compares the shards of a run with those of a finished folder, and writes nothing."""

    def __init__(self, folder: str, reader: ShardReader, call: Call) -> None:
        super().__init__()
        self._folder = folder
        self._reader = reader
        self._mismatch = partial(mismatch, display_path(folder), reader.manifest, call)
        self._listed = {shard.path: shard for shard in reader.manifest.shards}

    def begin(self) -> PutFile:
        inputs = fingerprints(self.job.origins, self.context)
        check_same_inputs(display_path(self._folder), self._reader.manifest, inputs)
        return self._compare

    def write(self, outputs: Iterator[list[ShardRecord]]) -> Iterator[Manifest]:
        (remade,) = super().write(outputs)
        self.manifest = self._reader.manifest
        if _outline(remade) != _outline(self.manifest):
            path = join_path(display_path(self._folder), MANIFEST_NAME)
            raise self._mismatch(f"{path}: its columns or batches are not those that the source gives")
        yield self.manifest

    def _compare(self, path: str, pieces: Pieces) -> None:
        listed = self._listed.get(path)
        if not listed:
            place = join_path(display_path(self._folder), path)
            raise self._mismatch(f"{place}: the source gives this shard, but the folder lacks it")
        data = b"".join(pieces)
        if hashlib.sha256(data).hexdigest() == listed.sha256:
            return
        # Another release of a library may write the same rows as other bytes.
        if difference := _row_difference(shard_place(self._folder, listed), data, self._reader.decoder):
            raise self._mismatch(difference)


class OlderFolderSink(ComparingSink):
    """Lets --resume keep a folder that an older release finished only if this release gives the same rows."""

    was_finished = True

    def __init__(self, folder: str, call: Call, resuming: FolderSink, tuning: Tuning) -> None:
        super().__init__(folder, ShardReader(folder, tuning), call)
        self._resuming = resuming

    def open(self, job: Job, context: Context) -> Assembler[list[ShardRecord]] | None:
        # This refuses other options, changed inputs and missing shards, as for any finished folder.
        self._resuming.open(job, context)
        return super().open(job, context)


def _outline(manifest: Manifest) -> object:
    shards = [replace(shard, bytes=0, sha256="") for shard in manifest.shards]
    return (
        [(it.name, it.type) for it in manifest.schema],
        manifest.features,
        manifest.labels,
        manifest.source_rows,
        manifest.label_classes,
        (manifest.duplicate_rows, manifest.sources, manifest.fitted),
        shards,
    )


def _row_difference(place: str, wanted_data: bytes, decoder: ShardDecoder) -> str | None:
    """Describe how a stored shard differs from the one that the source gives. Equal rows give None."""
    path = display_path(place)
    found, wanted = decoder.contents(files.read(place)), decoder.contents(wanted_data)
    if found.heading != wanted.heading or len(found.rows) != len(wanted.rows):
        return f"{path}: its columns or its row count are not those that the source gives"
    # As JSON, since a NaN does not equal itself.
    as_json = JsonCells("string").nullable
    pair = as_json(found.rows), as_json(wanted.rows)
    differs = text.as_mask(pc.not_equal(*pair))
    if differs.any():
        return f"{path}: row {np.argmax(differs)} differs from its row in the source"
    return None
