"""Moves staged shards into a folder that already exists, in steps that can be undone after a kill.

The old manifest leaves first and the new one arrives last, so a folder with a manifest is always whole.
While the new manifest is still in `new/`, the swap has not happened, and `undo` restores the old output.
"""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from batchcli.core.record import record
from batchcli.runtime.storage.files import sync_folder
from batchcli.shards.manifest import MANIFEST_NAME, Manifest, load_manifest, shard_file


@record
class Swap:
    folder: Path
    new: Path
    old: Path
    fsync: bool

    def run(self, earlier: Manifest | None, staged: Manifest) -> None:
        self.sync(self.new, staged)
        self.old.mkdir()
        if earlier:
            _move(self.folder / MANIFEST_NAME, self.old / MANIFEST_NAME)
            for folder in (self.old, self.old.parent, self.folder):
                self.sync(folder)
            self._move_out(earlier, self.old)
            self.sync(self.old, earlier)
        for shard in staged.shards:
            _move(self.new / shard.path, shard_file(self.folder, shard))
        self.sync(self.folder, staged)
        _move(self.new / MANIFEST_NAME, self.folder / MANIFEST_NAME)
        self.sync(self.folder)
        self.sync(self.new)

    def sync(self, folder: Path, manifest: Manifest | None = None) -> None:
        """Under --fsync, each step is on the disk before the next begins."""
        if self.fsync:
            for level in (*_levels(it.path for it in (manifest.shards if manifest else ())), Path()):
                with suppress(FileNotFoundError):
                    sync_folder(folder / level)

    @property
    def is_cut_short(self) -> bool:
        return self.old.is_dir() and (self.new / MANIFEST_NAME).exists()

    def undo(self) -> None:
        """May itself be cut short, and run again."""
        self._move_out(load_manifest(self.new), self.new)
        if (self.old / MANIFEST_NAME).exists():
            for shard in load_manifest(self.old).shards:
                if _is_there(self.old / shard.path):
                    _move(self.old / shard.path, shard_file(self.folder, shard))
            _move(self.old / MANIFEST_NAME, self.folder / MANIFEST_NAME)
        (self.new / MANIFEST_NAME).unlink()

    def _move_out(self, manifest: Manifest, target: Path) -> None:
        for shard in manifest.shards:
            path = shard_file(self.folder, shard)
            if _is_there(path) and not _is_there(target / shard.path):
                _move(path, target / shard.path)
        self._prune(shard.path for shard in manifest.shards)

    def _prune(self, paths: Iterable[str]) -> None:
        for level in _levels(paths):
            with suppress(OSError):
                (self.folder / level).rmdir()


def _levels(paths: Iterable[str]) -> list[Path]:
    """The folders above them, the deepest first."""
    parents = {path.rpartition("/")[0] for path in paths}
    return sorted({level for it in parents for level in Path(it, "shard").parents[:-1]}, reverse=True)


def _is_there(path: Path) -> bool:
    return path.is_file() or path.is_symlink()


def _move(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    source.rename(target)
