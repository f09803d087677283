"""Checks the files of a run against the manifest that --manifest has kept of it."""

import hashlib
import os
from collections import deque
from dataclasses import replace

from batchcli.commands.plain import PlainRun
from batchcli.commands.recorded import check_same_inputs, mismatch, remaking
from batchcli.core.errors import IntegrityError
from batchcli.core.messages import flag
from batchcli.core.notes import Reporter
from batchcli.core.paths import is_url
from batchcli.formats.file_names import STDOUT
from batchcli.runtime.options import RunOptions
from batchcli.runtime.storage import files
from batchcli.runtime.storage.origin import reading
from batchcli.shards.manifest import FileRecord, Manifest, read_manifest

_BLOCK = 8 << 20


def verify_files(
    path: str, source: bool, encoding: str | None, run: RunOptions, reporter: Reporter
) -> Manifest:
    with reading(path):
        is_manifest = files.read(path, 0, 64).lstrip().lstrip(b"{").lstrip().startswith(b'"format_version"')
    manifest = read_manifest(path) if is_manifest else None
    if manifest is None or manifest.files is None:
        raise IntegrityError(
            f"{path} is a file, not a shard folder",
            f"verify takes the folder of {flag('-o')} or the file of {flag('--manifest')}, "
            "and 'batchcli inspect' checks that a table can be read",
        )
    on_disk = [it for it in manifest.files if it.path != STDOUT]
    if manifest.files and not (on_disk or source):
        raise IntegrityError(
            f"{path}: that run wrote to stdout, so only {flag('--source')} has anything to check"
        )
    for listed in on_disk:
        _check(
            listed.path if is_url(listed.path) else os.path.join(os.path.dirname(path), listed.path), listed
        )
    if source:
        _compare_with_source(path, manifest, encoding, run)
    return manifest


def _check(path: str, listed: FileRecord) -> None:
    digest = hashlib.sha256()
    with reading(path):
        if (size := files.size_of(path)) is None:
            raise IntegrityError(
                f"{path}: the file is missing; the manifest and its files must move together"
            )
        for start in range(0, size if size == listed.bytes else 0, _BLOCK):
            digest.update(files.read(path, start, min(_BLOCK, size - start)))
    if (size, digest.hexdigest()) != (listed.bytes, listed.sha256):
        raise IntegrityError(f"{path}: its size or its SHA-256 checksum differs from the manifest's")


def _compare_with_source(path: str, manifest: Manifest, encoding: str | None, run: RunOptions) -> None:
    with remaking(path, manifest, encoding) as call:
        again = PlainRun(call, run, Reporter(), wants_manifest=True)
        deque(again.output(keeps_files=False), maxlen=0)
    check_same_inputs(path, manifest, again.manifest.inputs)
    if _without_paths(again.manifest) != _without_paths(manifest):
        difference = f"{path}: the source gives other bytes, as another release of pyarrow may"
        raise mismatch(path, manifest, call, difference)


def _without_paths(manifest: Manifest) -> list[FileRecord]:
    """The stored paths start from the manifest's own folder, which the repeated run does not know."""
    return [replace(file, path="") for file in manifest.files or ()]
