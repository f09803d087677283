"""Checks a shard folder against its manifest, and against its source."""

import hashlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.compute as pc

from batchcli.commands.call import recorded_call
from batchcli.commands.flow import Job
from batchcli.core import text
from batchcli.core.context import Context
from batchcli.core.errors import InputError, IntegrityError, OptionError
from batchcli.core.layout import Payload
from batchcli.core.messages import Reporter, counted, reason
from batchcli.core.urls import joined, shown
from batchcli.core.values.json_cells import JsonCells
from batchcli.formats.text.shards import UNREADABLE, shard_contents
from batchcli.plan.rng import ORDER_VERSION
from batchcli.read.locator import Locator
from batchcli.read.scan import Files, scan
from batchcli.runtime.lending import resources
from batchcli.runtime.options import RunOptions
from batchcli.runtime.storage import files
from batchcli.runtime.storage.scratch import Scratch
from batchcli.shards.manifest import (
    MANIFEST_NAME,
    Manifest,
    ShardRecord,
    load_manifest,
    shard_place,
    unlisted_shards,
    visible_files,
)


def verify_folder(folder: str, source: bool, run: RunOptions, reporter: Reporter) -> Manifest:
    manifest = load_manifest(folder)
    inputs = [it.path for it in manifest.inputs if source]
    with resources(run, [folder, *inputs]) as (context, scratch):
        problems = list(_problems(folder, manifest, context, reporter))
        if problems:
            others = f" (and {counted(len(problems) - 1, 'more problem')})" if problems[1:] else ""
            raise IntegrityError(problems[0] + others)
        if source:
            _compare_with_source(folder, manifest, context, scratch, reporter)
    return manifest


def _problems(folder: str, manifest: Manifest, context: Context, reporter: Reporter) -> Iterator[str]:
    reporter.begin("checking", len(manifest.shards), "shards")
    check, name = partial(_shard_problem, folder, manifest), shown(folder)
    for problem in context.map(check, manifest.shards, lambda it: it.bytes, context.budget.room // 16):
        reporter.advance(1)
        if problem:
            yield problem
    try:
        paths = visible_files(folder)
    except OSError as error:
        raise IntegrityError(f"{name}: can't list it: {reason(error)}") from error
    for path in unlisted_shards(paths, manifest):
        yield f"{joined(name, path)}: the manifest does not list this shard"
    suffixes = tuple({"".join(Path(shard.path).suffixes) for shard in manifest.shards})
    for path in paths:
        if path.endswith(suffixes) and not Path(path).name.startswith(("batch-", ".", "_")):
            reporter.note(
                f"{joined(name, path)} is no shard, but a program that reads the folder may take it for one"
            )


def _shard_problem(folder: str, manifest: Manifest, shard: ShardRecord) -> str | None:
    place, path = shard_place(folder, shard), joined(shown(folder), shard.path)
    try:
        if (size := files.size_of(place)) is None:
            return f"{path}: the shard is missing"
        if size != shard.bytes:
            return f"{path}: it has {counted(size, 'byte')}, but the manifest says {shard.bytes:,}"
        data = files.read(place)
        if hashlib.sha256(data).hexdigest() != shard.sha256:
            return f"{path}: its SHA-256 checksum differs from the manifest's"
        rows = len(shard_contents(data, manifest).rows)
    except UNREADABLE as error:
        return f"{path}: can't read it: {reason(error)}"
    return (
        None
        if rows == shard.rows
        else f"{path}: it has {counted(rows, 'row')}, but the manifest says {shard.rows:,}"
    )


class _ProgressOnly(Reporter):
    """The run that wrote the folder has already given its notes."""

    def __init__(self, reporter: Reporter) -> None:
        self.begin, self.advance = reporter.begin, reporter.advance  # type: ignore[method-assign]


def _compare_with_source(
    folder: str, manifest: Manifest, context: Context, scratch: Scratch, reporter: Reporter
) -> None:
    """Does the run again, and compares each shard that it would write with the one that is there."""
    name, quiet = shown(folder), _ProgressOnly(reporter)
    call = recorded_call(name, manifest)
    if call.unknown or manifest.order_version > ORDER_VERSION:
        raise IntegrityError(f"{name}: a newer batchcli wrote it; upgrade to check it against its source")
    source, order, output = call.source, call.order, call.output
    listed = {shard.path: shard for shard in manifest.shards}

    def compare(wanted: ShardRecord, payload: Payload) -> None:
        if wanted.path not in listed:
            raise IntegrityError(
                f"{joined(name, wanted.path)}: the source gives this shard, but the folder lacks it"
            )
        # Another release of a library may write the same rows as other bytes.
        if wanted.sha256 != listed[wanted.path].sha256:
            _compare_rows(shard_place(folder, wanted), b"".join(payload), manifest)

    try:
        table = scan(
            Files.of(source, Reporter()), source, order.keys, context, quiet, Locator(scratch, context)
        )
    except (InputError, OptionError) as error:
        raise IntegrityError(
            f"{error}; --source needs the unchanged inputs, at the paths that split was given"
        ) from error
    job = Job(table, order, output, context, scratch, quiet, {})
    for changed in set(job.inputs) ^ set(manifest.inputs):
        raise IntegrityError(f"{changed.path}: the input has changed since {name} was written")
    redone = job.shards(compare)
    if _outline(redone) != _outline(manifest):
        raise IntegrityError(
            f"{joined(name, MANIFEST_NAME)}: its columns or batches are not those that the source gives"
        )


def _outline(manifest: Manifest) -> object:
    shards = [vars(shard) | {"bytes": None, "sha256": None} for shard in manifest.shards]
    return (
        [(it.name, it.type) for it in manifest.schema],
        manifest.features,
        manifest.labels,
        manifest.source_rows,
        manifest.label_classes,
        shards,
    )


def _compare_rows(place: str, wanted_data: bytes, manifest: Manifest) -> None:
    path = shown(place)
    found, wanted = shard_contents(files.read(place), manifest), shard_contents(wanted_data, manifest)
    if found.heading != wanted.heading or len(found.rows) != len(wanted.rows):
        raise IntegrityError(f"{path}: its columns or its row count are not those that the source gives")
    # As JSON, since a NaN does not equal itself.
    as_json = JsonCells("string").nullable
    pair = as_json(found.rows), as_json(wanted.rows)
    differs = text.as_mask(pc.not_equal(*pair))
    if differs.any():
        raise IntegrityError(f"{path}: row {np.argmax(differs)} differs from its row in the source")
