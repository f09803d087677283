"""A shard folder that appears whole or not at all."""

import hashlib
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from batchcli.errors import IntegrityError, OutputError
from batchcli.manifest import (
    MANIFEST_NAME,
    STAGING_NAME,
    Manifest,
    load_manifest,
    shard_file,
    unlisted_shards,
)
from batchcli.read.origin import identity
from batchcli.report import Reporter, reason
from batchcli.write.layout import Payload
from batchcli.write.lock import Locked, locked
from batchcli.write.swap import Swap


class ShardFolder:
    def __init__(self, path: str, overwrite: bool, inputs: Sequence[str]) -> None:
        self._path = Path(path if os.path.lexists(path) else os.path.normpath(path))
        self._overwrite = overwrite
        self._inputs = inputs
        with self._writing():
            self._is_new = not self._path.is_dir()
        # Beside a new folder, so that one rename makes it appear. An existing one may be a mount point.
        self._staging = _staging_beside(self._path) if self._is_new else self._path / STAGING_NAME
        self._swap = Swap(self._path, self._staging / "new", self._staging / "old")

    def check(self) -> Manifest | None:
        """Refuses a folder that must not be written, and returns the manifest that would be replaced."""
        with self._writing():
            nearest = next(it for it in (self._path, *self._path.absolute().parents) if os.path.lexists(it))
            if not nearest.is_dir():
                raise OutputError(f"{self._path}: can't write shards there: {nearest} is not a folder")
            if not os.access(nearest, os.W_OK | os.X_OK):
                raise OutputError(f"{self._path}: can't write shards there: {nearest} is not writable")
            # A mount point has a lost+found of its own.
            entries = (
                set(os.listdir(self._path)) - {STAGING_NAME, "lost+found"} if self._path.is_dir() else set()
            )
            if entries and not self._overwrite:
                raise OutputError(f"{self._path} is not empty; choose another folder, or pass --overwrite")
            return self._replaceable(MANIFEST_NAME in entries) if entries else None

    def _replaceable(self, has_manifest: bool) -> Manifest | None:
        try:
            earlier = load_manifest(self._path) if has_manifest else None
            listed = [shard_file(self._path, shard) for shard in earlier.shards] if earlier else []
        except IntegrityError as error:
            raise OutputError(
                f"{error}; --overwrite can't tell what to replace, so choose another folder"
            ) from error
        for stray in unlisted_shards(self._path, earlier):
            raise OutputError(
                f"{stray} looks like a shard, but no manifest lists it, so --overwrite leaves it; move it away"
            )
        inputs = set(map(identity, self._inputs)) - {None}
        for path in (self._path / MANIFEST_NAME, *listed):
            if identity(path) in inputs:
                raise OutputError(
                    f"{path} is an input, and --overwrite never replaces one; choose another folder"
                )
        return earlier

    @contextmanager
    def staged(self, reporter: Reporter) -> Iterator[None]:
        """Shards may be written inside this. Unless `commit` is reached, everything is left as it was."""
        with ExitStack() as cleanup:
            with self._writing():
                if not self._swap.is_cut_short:
                    self.check()
                self._claim(self._staging, cleanup)
                if self._swap.is_cut_short:
                    reporter.note(f"{self._path}: undoing the half-finished swap of an interrupted run")
                self._clear()
                cleanup.callback(self._clear)
                if not self._is_new and _staging_beside(self._path).is_dir():
                    with ExitStack() as stale:
                        self._claim(_staging_beside(self._path), stale)
                        shutil.rmtree(_staging_beside(self._path) / "new", ignore_errors=True)
                self.check()
                self._swap.new.mkdir()
            yield

    def _claim(self, staging: Path, cleanup: ExitStack) -> None:
        missing = [it for it in staging.absolute().parents if not it.exists()]
        for folder in (*reversed(missing), staging):
            folder.mkdir(exist_ok=True)
            cleanup.callback(_remove_if_empty, folder)
        if staging.is_symlink():
            raise OutputError(f"{staging} is a link, where batchcli keeps its unfinished shards; remove it")
        try:
            cleanup.enter_context(locked(staging / "lock"))
        except Locked:
            raise OutputError(f"{self._path}: another batchcli run is writing to this folder") from None

    def _clear(self) -> None:
        with self._writing():
            if self._swap.is_cut_short:
                self._swap.undo()
        for leftovers in (self._swap.old, self._swap.new):
            shutil.rmtree(leftovers, ignore_errors=True)

    def write(self, path: str, payload: Payload) -> None:
        with self._writing():
            target = self._swap.new / path
            if "/" in path:
                target.parent.mkdir(parents=True, exist_ok=True)
            with target.open("xb") as file:
                file.writelines(payload)

    def commit(self, manifest: Manifest) -> None:
        self.write(MANIFEST_NAME, [manifest.encode()])
        earlier = self.check()
        with self._writing():
            if self._is_new:
                self._swap.new.rename(self._path)
            else:
                self._swap.run(earlier, manifest)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OutputError(f"{self._path}: can't write shards there: {reason(error)}") from error


def _staging_beside(folder: Path) -> Path:
    folder = Path(os.path.abspath(folder))
    # A hash, since the folder's own name may already be as long as a name can be.
    return folder.parent / f"{STAGING_NAME}-{hashlib.sha256(os.fsencode(folder.name)).hexdigest()[:16]}"


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
