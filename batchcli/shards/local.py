"""A shard folder on a file system: staged out of sight, then moved into place."""

import hashlib
import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from itertools import compress
from pathlib import Path

from batchcli.core.context import Context
from batchcli.core.errors import IntegrityError, OutputError
from batchcli.core.messages import flag
from batchcli.core.notes import Reporter
from batchcli.core.record import record
from batchcli.runtime.options import RunOptions
from batchcli.runtime.storage import files
from batchcli.runtime.storage.files import Pieces
from batchcli.runtime.storage.lock import Locked, locked, uninterrupted
from batchcli.runtime.storage.origin import identity
from batchcli.runtime.storage.scratch import unique_name
from batchcli.shards.folder import IN_USE, NOT_EMPTY, ShardFolder, note_fresh_start, writing
from batchcli.shards.journal import Journal
from batchcli.shards.manifest import (
    MANIFEST_NAME,
    STAGING_NAME,
    Manifest,
    ShardRecord,
    load_manifest,
    shard_file,
    unlisted_shards,
    visible_files,
)
from batchcli.shards.swap import Swap

_OLD, _NEW, _JOURNAL, _PARTIAL, _SPILL = "old", "new", "journal", "partial", "spill"


@record
class _Writer:
    name: str
    root: str
    fsync: bool
    # A cluster may run a task twice, or after its client has gone. So it writes here, and then renames.
    partial: str | None

    def __call__(self, path: str, pieces: Pieces) -> None:
        target = os.path.join(self.root, path)
        with writing(self.name):
            with open(
                os.path.join(self.partial, unique_name()) if self.partial else self._placed(path), "xb"
            ) as file:
                file.writelines(pieces)
                if self.fsync:
                    file.flush()
                    files.sync_file(file.fileno())
            if self.partial:
                self._placed(path)
                os.replace(file.name, target)

    def _placed(self, path: str) -> str:
        """Makes the levels above a shard, but never the root, which a cleanup may have removed."""
        place = self.root
        for level in path.split("/")[:-1]:
            with suppress(FileExistsError):
                os.mkdir(place := os.path.join(place, level))
        return os.path.join(self.root, path)


class LocalFolder(ShardFolder):
    way_to_replace = f"choose another folder, or pass {flag('--overwrite')}"

    def __init__(self, path: str, run: RunOptions, inputs: Sequence[str]) -> None:
        self._path = Path(path if os.path.lexists(path) else os.path.normpath(path))
        self.name, self._run, self._inputs = str(self._path), run, inputs
        # Under --resume, an output that is there may be the very one that is asked for.
        self._may_be_finished = run.resume
        self._has_begun = self._is_committed = False
        with self._writing():
            self._is_new = not self._path.is_dir()
        # Beside a new folder, so that one rename makes it appear. An existing one may be a mount point.
        self._staging = _staging_beside(self._path) if self._is_new else self._path / STAGING_NAME
        self._swap = Swap(self._path, self._staging / _NEW, self._staging / _OLD, run.fsync)
        self.journal, self.spill_folder = Journal(str(self._staging / _JOURNAL)), str(self._staging / _SPILL)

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
            if self._may_be_finished and MANIFEST_NAME in entries:
                return None
            if entries and not self._run.overwrite:
                raise OutputError(f"{self._path} {NOT_EMPTY}, or pass {flag('--overwrite')}")
            return self._replaceable(MANIFEST_NAME in entries) if entries else None

    def _replaceable(self, has_manifest: bool) -> Manifest | None:
        try:
            earlier = load_manifest(self._path) if has_manifest else None
            listed = [shard_file(self._path, shard) for shard in earlier.shards] if earlier else []
        except IntegrityError as error:
            raise OutputError(
                f"{error.marked}; {flag('--overwrite')} can't tell what to replace, so choose another folder"
            ) from error
        for stray in unlisted_shards(visible_files(self.name), earlier):
            raise OutputError(
                f"{self._path / stray} looks like a shard, but no manifest lists it, so {flag('--overwrite')} leaves "
                f"it; move it away"
            )
        inputs = set(map(identity, self._inputs)) - {None}
        for path in (self._path / MANIFEST_NAME, *listed):
            if identity(path) in inputs:
                raise OutputError(
                    f"{path} is an input, and {flag('--overwrite')} never replaces one; choose another folder"
                )
        return earlier

    @contextmanager
    def staged(self, reporter: Reporter) -> Iterator[None]:
        with ExitStack() as cleanup:
            with self._writing():
                if not (self._swap.is_cut_short or self._staging.exists()):
                    self.check()
                self._claim(self._staging, cleanup)
                if self._swap.is_cut_short:
                    reporter.note(f"{self._path}: undoing the half-finished swap of an interrupted run")
                self._tidy()
                self.check()
                cleanup.callback(self._leave)
                if not self._is_new and _staging_beside(self._path).is_dir():
                    self._adopt(_staging_beside(self._path), reporter)
            yield

    def _adopt(self, staging: Path, reporter: Reporter) -> None:
        """For what a run staged before the folder was there."""
        with ExitStack() as cleanup:
            self._claim(staging, cleanup)
            with suppress(OSError):
                for name in (_NEW, _JOURNAL) if not self._swap.new.exists() else ():
                    (staging / name).rename(self._staging / name)
            if _has_files(staging / _NEW):
                note_fresh_start(self.name, reporter)
            _discard(staging)

    def _claim(self, staging: Path, cleanup: ExitStack) -> None:
        missing = [it for it in staging.absolute().parents if not it.exists()]
        with uninterrupted():
            for folder in (*reversed(missing), staging):
                folder.mkdir(exist_ok=True)
                cleanup.callback(_remove_if_empty, folder)
            if staging.is_symlink():
                raise OutputError(
                    f"{staging} is a link, where batchcli keeps its unfinished shards; remove it"
                )
            try:
                cleanup.enter_context(locked(staging / "lock"))
            except Locked:
                raise OutputError(f"{self._path}: {IN_USE}") from None

    def _tidy(self) -> None:
        """Leaves only what a resumed run needs."""
        with self._writing():
            if self._swap.is_cut_short:
                self._swap.undo()
        for name in (_OLD, _PARTIAL, _SPILL):
            files.remove_tree(str(self._staging / name))

    def _leave(self) -> None:
        self._tidy()
        is_ours_to_discard = self._has_begun and not self._run.resume
        if self._is_committed or is_ours_to_discard or not _has_files(self._swap.new):
            _discard(self._staging)

    def sizes(self) -> dict[str, int]:
        return {path: files.size_of(str(self._path / path)) or 0 for path in visible_files(self.name)}

    def finished(self) -> Manifest | None:
        return load_manifest(self._path) if (self._path / MANIFEST_NAME).exists() else None

    def intact(self, shards: list[ShardRecord], context: Context) -> list[ShardRecord]:
        return list(compress(shards, context.spread(partial(_is_intact, self._swap.new.absolute()), shards)))

    def begin(self, kept: Collection[str], context: Context) -> _Writer:
        self._may_be_finished = False
        self.check()
        self._has_begun = True
        new, own = self._swap.new.absolute(), self._staging.absolute() / _PARTIAL / unique_name()
        with self._writing():
            if not kept:
                files.remove_tree(str(new))
            new.mkdir(exist_ok=True)
            for path in visible_files(str(new)):
                if path not in kept:
                    (new / path).unlink()
                elif self._run.fsync:
                    with (new / path).open("ab") as file:
                        files.sync_file(file.fileno())
            if context.cluster:
                own.mkdir(parents=True)
                (own / "probe").write_bytes(b"?")
                context.cluster.check_sees(
                    {str(own / "probe"): 1}, f"give {flag('-o')} a place that they share"
                )
        self._writer = _Writer(self.name, str(new), self._run.fsync, str(own) if context.cluster else None)
        return self._writer

    def commit(self, manifest: Manifest) -> None:
        self._writer(MANIFEST_NAME, [manifest.encode()])
        earlier = self.check()
        with self._writing():
            if not self._is_new:
                self._refuse_linked_levels(manifest)
            if self._is_new:
                self._swap.sync(self._swap.new, manifest)
                self._swap.new.rename(self._path)
                # The folders above it may be new too.
                for parent in self._path.absolute().parents if self._run.fsync else ():
                    with suppress(PermissionError):
                        files.sync_folder(parent)
            else:
                self._swap.run(earlier, manifest)
        self._is_committed = True

    def _refuse_linked_levels(self, manifest: Manifest) -> None:
        """Refuse if a link would put the shards of two splits, epochs, ranks or partitions in one folder."""
        level_at: dict[str, str] = {}
        for level in dict.fromkeys(shard.path.rpartition("/")[0] for shard in manifest.shards):
            other = level_at.setdefault(os.path.realpath(self._path / level), level)
            if other != level:
                raise OutputError(
                    f"{self._path / level} and {self._path / other} are one folder, by a link; remove the link"
                )

    def settle(self) -> None:
        self._is_committed = True

    def _writing(self) -> AbstractContextManager[None]:
        return writing(self.name)


def _is_intact(root: Path, shard: ShardRecord, context: Context) -> bool:
    with suppress(OSError), (root / shard.path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() == shard.sha256
    return False


def _has_files(folder: Path) -> bool:
    return any(names for _, _, names in os.walk(folder))


def _discard(staging: Path) -> None:
    for name in (_JOURNAL, _NEW, _PARTIAL, _SPILL):
        files.remove_tree(str(staging / name))


def _staging_beside(folder: Path) -> Path:
    folder = Path(os.path.abspath(folder))
    # A hash, since the folder's own name may already be as long as a name can be.
    return folder.parent / f"{STAGING_NAME}-{hashlib.sha256(os.fsencode(folder.name)).hexdigest()[:16]}"


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
