"""A shard folder on a file system. Its shards are staged out of sight, and then moved into place."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from pathlib import Path
from typing import Any

from batchcli.core.context import Context
from batchcli.core.errors import IntegrityError, OutputError
from batchcli.core.messages import flag
from batchcli.core.notes import Reporter
from batchcli.runtime.options import RunOptions
from batchcli.runtime.storage import files
from batchcli.runtime.storage.origin import file_identity
from batchcli.shards.destination import IN_USE, NOT_EMPTY, FileStore, StagedDestination, writing_folder
from batchcli.shards.manifest import (
    MANIFEST_NAME,
    SHARD_PATH,
    STAGING_NAME,
    Manifest,
    ShardRecord,
    load_manifest,
    shard_file,
    unlisted_shards,
    visible_files,
)
from batchcli.shards.staging import StagingFolder, StagingStore, hash_path, remove_if_empty


class _ShardStore(StagingStore):
    """Stages each shard under the path that it will have in the folder."""

    def __init__(self, staging: StagingFolder, fsync: bool, folder_name: str) -> None:
        super().__init__(staging, fsync)
        self._folder_name = folder_name

    def _staged_name(self, path: str) -> str:
        return path

    def _writing(self, path: str) -> AbstractContextManager[None]:
        return writing_folder(self._folder_name)


class LocalFolder(StagedDestination):
    def __init__(
        self, path: str, run: RunOptions, inputs: Sequence[str], defaults: Mapping[str, Any]
    ) -> None:
        self._path = Path(path if os.path.lexists(path) else os.path.normpath(path))
        super().__init__(str(self._path), run, defaults)
        self._inputs = inputs
        # Under --resume, an output that is there may be the very one that is asked for.
        self._may_be_finished = run.resume
        with self._writing():
            self._is_new = not self._path.is_dir()
        # A new folder is staged beside its place, so that one rename makes it appear.
        # An existing one may be a mount point, so its shards are staged inside.
        self._staging = StagingFolder(self._place_beside() if self._is_new else self._path / STAGING_NAME)
        self._swap = _Swap(self._path, self._staging, run.fsync)
        self._store = _ShardStore(self._staging, run.fsync, self.name)
        self._journal = self._staging.journal
        self.spill_folder = str(self._staging.spill)

    def _place_beside(self) -> Path:
        folder = Path(os.path.abspath(self._path))
        return folder.parent / f"{STAGING_NAME}-{hash_path(folder.name, 16)}"

    def _check(self) -> Manifest | None:
        """Refuse a folder that must not be written, and return the manifest that would be replaced."""
        with self._writing():
            self._check_writable()
            entries = set(os.listdir(self._path)) if self._path.is_dir() else set()
            # A mount point has a lost+found of its own.
            entries -= {STAGING_NAME, "lost+found"}
            if not entries or (self._may_be_finished and MANIFEST_NAME in entries):
                return None
            if not self._run.overwrite:
                raise OutputError(f"{self._path} {NOT_EMPTY}, or pass {flag('--overwrite')}")
            return self._check_replaceable(MANIFEST_NAME in entries)

    def _check_writable(self) -> None:
        nearest = next(filter(os.path.lexists, (self._path, *self._path.absolute().parents)))
        if not nearest.is_dir():
            raise OutputError(f"{self._path}: can't write shards there: {nearest} is not a folder")
        if not os.access(nearest, os.W_OK | os.X_OK):
            raise OutputError(f"{self._path}: can't write shards there: {nearest} is not writable")

    def _check_replaceable(self, has_manifest: bool) -> Manifest | None:
        """Refuse if --overwrite would leave a stray shard or remove an input. Return the folder's manifest."""
        overwrite = flag("--overwrite")
        try:
            earlier = load_manifest(self._path) if has_manifest else None
            listed = [shard_file(self._path, shard) for shard in earlier.shards] if earlier else []
        except IntegrityError as error:
            raise OutputError(
                f"{error.marked}; {overwrite} can't tell what to replace, so choose another folder"
            ) from error
        if strays := unlisted_shards(visible_files(self.name), earlier):
            raise OutputError(
                f"{self._path / strays[0]} looks like a shard, but no manifest lists it, so {overwrite} leaves it",
                "move it away",
            )
        inputs = set(map(file_identity, self._inputs)) - {None}
        for path in (self._path / MANIFEST_NAME, *listed):
            if file_identity(path) in inputs:
                raise OutputError(
                    f"{path} is an input, and {overwrite} never replaces one; choose another folder"
                )
        return earlier

    def _claim(self, cleanup: ExitStack, reporter: Reporter) -> None:
        with self._writing():
            if not self._staging.path.exists():
                self._check()
            self._staging.claim(cleanup, f"{self._path}: {IN_USE}")
            if self._swap.is_cut_short:
                reporter.note(f"{self._path}: undoing the half-finished swap of an interrupted run")
                self._swap.undo()
            self._staging.tidy()
            self._check()
            cleanup.callback(self._leave)
            if not self._is_new and self._place_beside().is_dir():
                self._adopt(StagingFolder(self._place_beside()), reporter)

    def _adopt(self, beside: StagingFolder, reporter: Reporter) -> None:
        """Take over the shards that a run staged before the folder existed."""
        with ExitStack() as cleanup:
            beside.claim(cleanup, f"{self._path}: {IN_USE}")
            if not self._staging.new.exists():
                with suppress(OSError):
                    beside.new.rename(self._staging.new)
                    os.rename(beside.journal.folder, self._journal.folder)
            if beside.has_files:
                self._note_fresh_start(reporter)
            beside.leave(may_be_resumed=False)

    def _leave(self) -> None:
        with self._writing():
            if self._swap.is_cut_short:
                self._swap.undo()
        self._staging.leave(not self._is_complete and (self._run.resume or not self._has_begun))

    def _read_finished(self) -> Manifest | None:
        return load_manifest(self._path) if (self._path / MANIFEST_NAME).exists() else None

    def _list_sizes(self) -> dict[str, int]:
        return {path: files.size_of(str(self._path / path)) or 0 for path in visible_files(self.name)}

    def _find_intact(self, records: list[ShardRecord], context: Context) -> list[ShardRecord]:
        shards = [record for record in records if SHARD_PATH.fullmatch(record.path)]
        return self._store.find_intact(shards, context)

    def _begin(self, context: Context) -> FileStore:
        self._may_be_finished = False
        self._check()
        self._has_begun = True
        with self._writing():
            self._store.keep_only(self.kept_files)
            self._store.share_with_cluster(context, f"give {flag('-o')} a place that they share")
        return self._store

    def _commit(self, manifest: Manifest | None, context: Context) -> None:
        assert manifest
        self._store.put(MANIFEST_NAME, [manifest.encode()])
        earlier = self._check()
        with self._writing():
            if self._is_new:
                self._rename_into_place(manifest)
            else:
                self._refuse_linked_levels(manifest)
                self._swap.run(earlier, manifest)

    def _rename_into_place(self, manifest: Manifest) -> None:
        self._swap.sync(self._staging.new, manifest)
        self._staging.new.rename(self._path)
        if self._run.fsync:
            # The folders above it may be new too.
            for parent in self._path.absolute().parents:
                with suppress(PermissionError):
                    files.sync_folder(parent)

    def _refuse_linked_levels(self, manifest: Manifest) -> None:
        """Refuse if a link would put the shards of two splits, epochs, ranks or partitions in one folder."""
        level_at: dict[str, str] = {}
        for level in dict.fromkeys(shard.path.rpartition("/")[0] for shard in manifest.shards):
            other = level_at.setdefault(os.path.realpath(self._path / level), level)
            if other != level:
                raise OutputError(
                    f"{self._path / level} and {self._path / other} are one folder, by a link; remove the link"
                )


class _Swap:
    """Moves staged shards into a folder that already exists, in steps that can be undone after a kill.

    The old manifest leaves first and the new one arrives last, so a folder with a manifest is always whole.
    While the new manifest is still staged, the swap has not happened, and `undo` restores the old output.
    """

    def __init__(self, folder: Path, staging: StagingFolder, fsync: bool) -> None:
        self._folder = folder
        self._new = staging.new
        self._old = staging.old
        self._fsync = fsync

    def run(self, earlier: Manifest | None, staged: Manifest) -> None:
        self.sync(self._new, staged)
        self._old.mkdir()
        if earlier:
            _move(self._folder / MANIFEST_NAME, self._old / MANIFEST_NAME)
            for folder in (self._old, self._old.parent, self._folder):
                self.sync(folder)
            self._move_out(earlier, self._old)
            self.sync(self._old, earlier)
        for shard in staged.shards:
            _move(self._new / shard.path, shard_file(self._folder, shard))
        self.sync(self._folder, staged)
        _move(self._new / MANIFEST_NAME, self._folder / MANIFEST_NAME)
        self.sync(self._folder)
        self.sync(self._new)

    def sync(self, folder: Path, manifest: Manifest | None = None) -> None:
        """Under --fsync, wait until the entries of a folder, and of the manifest's levels in it, are on the disk."""
        if not self._fsync:
            return
        levels = _list_levels(manifest.shards) if manifest else []
        for level in (*levels, Path()):
            with suppress(FileNotFoundError):
                files.sync_folder(folder / level)

    @property
    def is_cut_short(self) -> bool:
        return self._old.is_dir() and (self._new / MANIFEST_NAME).exists()

    def undo(self) -> None:
        """Restore the old output. This may itself be cut short, and run again."""
        self._move_out(load_manifest(self._new), self._new)
        if (self._old / MANIFEST_NAME).exists():
            for shard in load_manifest(self._old).shards:
                if _is_file_or_link(self._old / shard.path):
                    _move(self._old / shard.path, shard_file(self._folder, shard))
            _move(self._old / MANIFEST_NAME, self._folder / MANIFEST_NAME)
        (self._new / MANIFEST_NAME).unlink()

    def _move_out(self, manifest: Manifest, target: Path) -> None:
        """Move a manifest's shards from the folder to `target`, and remove the levels that this leaves empty."""
        for shard in manifest.shards:
            path = shard_file(self._folder, shard)
            if _is_file_or_link(path) and not _is_file_or_link(target / shard.path):
                _move(path, target / shard.path)
        for level in _list_levels(manifest.shards):
            remove_if_empty(self._folder / level)


def _list_levels(shards: Iterable[ShardRecord]) -> list[Path]:
    """Return the subfolders that lead to these shards, the deepest first."""
    parents = {shard.path.rpartition("/")[0] for shard in shards}
    levels = {level for parent in parents for level in Path(parent, "shard").parents[:-1]}
    return sorted(levels, reverse=True)


def _is_file_or_link(path: Path) -> bool:
    return path.is_file() or path.is_symlink()


def _move(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    source.rename(target)
