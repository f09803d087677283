"""Checks a shard folder against its manifest, and against its source."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow.compute as pc

from batchcli import text
from batchcli.errors import InputError, IntegrityError, OptionError
from batchcli.executors import Workers, threads
from batchcli.job import Job
from batchcli.manifest import MANIFEST_NAME, Manifest, ShardRecord, load_manifest, shard_file, unlisted_shards
from batchcli.options.input import InputOptions
from batchcli.options.order import OrderOptions
from batchcli.options.output import OutputOptions
from batchcli.plan.streams import ORDER_VERSION
from batchcli.read.shards.contents import UNREADABLE, shard_contents
from batchcli.read.table import Files, scan
from batchcli.report import Reporter, counted, reason
from batchcli.write.json_cells import JsonCells
from batchcli.write.layout import Payload

Group = TypeVar("Group", InputOptions, OrderOptions, OutputOptions)


def verify_folder(folder: Path, source: bool, num_workers: int | None, reporter: Reporter) -> Manifest:
    manifest = load_manifest(folder)
    with threads(num_workers) as workers:
        problems = list(_problems(folder, manifest, workers, reporter))
        if problems:
            others = f" (and {counted(len(problems) - 1, 'more problem')})" if problems[1:] else ""
            raise IntegrityError(problems[0] + others)
        if source:
            _compare_with_source(folder, manifest, workers, reporter)
    return manifest


def _problems(folder: Path, manifest: Manifest, workers: Workers, reporter: Reporter) -> Iterator[str]:
    reporter.begin("checking", len(manifest.shards), "shards")
    for problem in workers.map(partial(_shard_problem, folder, manifest), manifest.shards):
        reporter.advance(1)
        if problem:
            yield problem
    for path in unlisted_shards(folder, manifest):
        yield f"{path}: the manifest does not list this shard"
    suffixes = {"".join(Path(shard.path).suffixes) for shard in manifest.shards}
    for path in sorted(folder.rglob("[!._]*")):
        if path.name.endswith(tuple(suffixes)) and not path.name.startswith("batch-"):
            reporter.note(f"{path} is no shard, but a program that reads the folder may take it for one")


def _shard_problem(folder: Path, manifest: Manifest, shard: ShardRecord) -> str | None:
    path = shard_file(folder, shard)
    try:
        if not path.is_file():
            return f"{path}: the shard is missing"
        if (size := path.stat().st_size) != shard.bytes:
            return f"{path}: it has {counted(size, 'byte')}, but the manifest says {shard.bytes:,}"
        data = path.read_bytes()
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


def _compare_with_source(folder: Path, manifest: Manifest, workers: Workers, reporter: Reporter) -> None:
    """Does the run again, and compares each shard that it would write with the one that is there."""
    source, order, output = _recorded_call(folder, manifest)
    listed = {shard.path: shard for shard in manifest.shards}

    def compare(wanted: ShardRecord, payload: Payload) -> None:
        if wanted.path not in listed:
            raise IntegrityError(
                f"{folder / wanted.path}: the source gives this shard, but the folder lacks it"
            )
        # Another release of a library may write the same rows as other bytes.
        if wanted.sha256 != listed[wanted.path].sha256:
            _compare_rows(shard_file(folder, wanted), b"".join(payload), manifest)

    with ExitStack() as cleanup:
        try:
            table = scan(
                Files.of(source, Reporter()), source, order.keys, workers, _ProgressOnly(reporter), cleanup
            )
        except (InputError, OptionError) as error:
            raise IntegrityError(
                f"{error}; --source needs the unchanged inputs, at the paths that split was given"
            ) from error
        found = table.fingerprints(workers)
        for changed in (it for it in (*manifest.inputs, *found) if (it in found) != (it in manifest.inputs)):
            raise IntegrityError(f"{changed.path}: the input has changed since {folder} was written")
        redone = Job(table, order, output, workers, _ProgressOnly(reporter)).shards(compare)
    if _outline(redone) != _outline(manifest):
        raise IntegrityError(
            f"{folder / MANIFEST_NAME}: its columns or batches are not those that the source gives"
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


def _recorded_call(folder: Path, manifest: Manifest) -> tuple[InputOptions, OrderOptions, OutputOptions]:
    values: dict[str, Any] = {
        name: tuple(it) if isinstance(it, list) else it for name, it in manifest.options.items()
    }
    values |= {"output": str(folder), "rejects": os.devnull if values.get("rejects") else None}

    def group(kind: type[Group]) -> Group:
        return kind(**{it.name: values.pop(it.name) for it in fields(kind) if it.name in values})

    try:
        call = group(InputOptions), group(OrderOptions), group(OutputOptions)
    except (OptionError, TypeError) as error:
        raise IntegrityError(
            f"{folder / MANIFEST_NAME}: the manifest's options are damaged: {error}"
        ) from error
    if values or manifest.order_version > ORDER_VERSION:
        raise IntegrityError(f"{folder}: a newer batchcli wrote it; upgrade to check it against its source")
    return call


def _compare_rows(path: Path, wanted_data: bytes, manifest: Manifest) -> None:
    found, wanted = shard_contents(path.read_bytes(), manifest), shard_contents(wanted_data, manifest)
    if found.heading != wanted.heading or len(found.rows) != len(wanted.rows):
        raise IntegrityError(f"{path}: its columns or its row count are not those that the source gives")
    # As JSON, since a NaN does not equal itself.
    as_json = JsonCells("string").nullable
    pair = as_json(found.rows), as_json(wanted.rows)
    differs = text.as_mask(pc.not_equal(*pair))
    if differs.any():
        raise IntegrityError(f"{path}: row {np.argmax(differs)} differs from its row in the source")
