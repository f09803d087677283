"""The hidden local folder in which files wait until all of them are whole."""

import hashlib
import os
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from itertools import compress
from pathlib import Path

from batchcli.core.context import Context
from batchcli.core.errors import OutputError
from batchcli.runtime.storage import files
from batchcli.runtime.storage.files import Pieces
from batchcli.runtime.storage.lock import Locked, locked, uninterrupted
from batchcli.runtime.storage.scratch import unique_name
from batchcli.shards.checksums import compute_sha256, read_blocks
from batchcli.shards.destination import FileStore, ResumeJournal
from batchcli.shards.manifest import STAGING_NAME, ShardRecord, visible_files


class StagingFolder:
    """Holds the new files, the old ones while they are replaced, the journal, and a cluster's temporary files."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.new = path / "new"
        self.old = path / "old"
        self.attempts = path / "partial"
        self.spill = path / "spill"
        self.journal = ResumeJournal(str(path / "journal"))

    def claim(self, cleanup: ExitStack, in_use: str) -> None:
        """Make and lock the folder until `cleanup` ends. `in_use` is the error if another run has the lock."""
        with uninterrupted():
            make_folders(self.path.absolute(), cleanup)
            if self.path.is_symlink():
                raise OutputError(
                    f"{self.path} is a link, where batchcli keeps its unfinished files; remove it"
                )
            try:
                cleanup.enter_context(locked(self.path / "lock"))
            except Locked:
                raise OutputError(in_use) from None

    @property
    def has_files(self) -> bool:
        return any(names for _, _, names in os.walk(self.new))

    def tidy(self) -> None:
        """Remove all that a resumed run does not need."""
        for folder in (self.old, self.attempts, self.spill):
            files.remove_tree(str(folder))

    def leave(self, may_be_resumed: bool) -> None:
        """Empty the folder at the end of a run, unless a later run could keep some of its files."""
        self.tidy()
        if may_be_resumed and self.has_files and os.path.isdir(self.journal.folder):
            return
        self.journal.remove()
        files.remove_tree(str(self.new))


class StagingStore(FileStore):
    """Writes files into a staging folder, on any worker."""

    def __init__(self, staging: StagingFolder, fsync: bool) -> None:
        self._root = str(staging.new.absolute())
        self._attempts = str(staging.attempts.absolute() / unique_name())
        self._fsync = fsync
        self._is_on_cluster = False

    @abstractmethod
    def _staged_name(self, path: str) -> str:
        """Return the relative path under which a file waits."""

    @abstractmethod
    def _writing(self, path: str) -> AbstractContextManager[None]: ...

    def locate(self, path: str) -> str:
        """Return where the file with this final path waits."""
        return os.path.join(self._root, self._staged_name(path))

    def find_intact(self, records: list[ShardRecord], context: Context) -> list[ShardRecord]:
        """Return the records whose staged files have the recorded checksum."""
        return list(compress(records, context.spread(partial(_is_intact, self), records)))

    def keep_only(self, kept: Iterable[ShardRecord]) -> None:
        """Remove every other staged file."""
        kept_names = {self._staged_name(record.path) for record in kept}
        if not kept_names:
            files.remove_tree(self._root)
        Path(self._root).mkdir(exist_ok=True)
        for name in visible_files(self._root):
            place = os.path.join(self._root, name)
            if "/" in name and name.partition("/")[0] in kept_names:
                # The file is part of a folder of copies that is kept.
                continue
            if name not in kept_names:
                os.unlink(place)
            elif self._fsync:
                self._write(place, "ab", [], True)

    def share_with_cluster(self, context: Context, way_out: str) -> None:
        """If there is a cluster, refuse unless all its workers see the staging folder."""
        if not context.cluster:
            return
        self._is_on_cluster = True
        os.makedirs(self._attempts)
        probe = Path(self._attempts, "probe")
        probe.write_bytes(b"?")
        context.cluster.check_sees({str(probe): 1}, way_out)

    def put(self, path: str, pieces: Pieces) -> None:
        with self._writing(path):
            if not self._is_on_cluster:
                self._write(self._make_room(path), "xb", pieces, self._fsync)
                return
            # A cluster may run a task twice, or after its client has gone, so each attempt has a file of its own.
            attempt = os.path.join(self._attempts, unique_name())
            self._write(attempt, "xb", pieces, self._fsync)
            os.replace(attempt, self._make_room(path))

    @contextmanager
    def make_folder(self, path: str) -> Iterator[str]:
        from batchcli.runtime.storage.tree import sync_tree

        with self._writing(path):
            attempt = os.path.join(self._attempts, unique_name())
            os.makedirs(attempt)
            yield attempt
            if self._fsync:
                sync_tree(attempt)
            # A cluster may run a task twice.
            files.remove_tree(self.locate(path))
            os.replace(attempt, self._make_room(path))

    def append(self, path: str, pieces: Pieces, is_last: bool) -> None:
        with self._writing(path):
            self._write(self._make_room(path), "ab", pieces, self._fsync and is_last)

    def _make_room(self, path: str) -> str:
        """Make the folders above a staged file and return its place. The root is never made: a cleanup may have run."""
        *levels, name = self._staged_name(path).split("/")
        folder = self._root
        for level in levels:
            folder = os.path.join(folder, level)
            with suppress(FileExistsError):
                os.mkdir(folder)
        return os.path.join(folder, name)

    @staticmethod
    def _write(place: str, mode: str, pieces: Pieces, fsync: bool) -> None:
        with open(place, mode) as file:
            file.writelines(pieces)
            if fsync:
                file.flush()
                files.sync_file(file.fileno())


def _is_intact(store: StagingStore, record: ShardRecord, context: Context) -> bool:
    place = store.locate(record.path)
    try:
        if os.path.isdir(place):
            from batchcli.runtime.storage.tree import compute_tree_checksum

            return compute_tree_checksum(place).sha256 == record.sha256
        return os.path.isfile(place) and compute_sha256(read_blocks(place)) == record.sha256
    except OSError:
        return False


def hash_path(path: str, digits: int) -> str:
    """Return a short name that stands for a path, which may itself be as long as a name can be."""
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:digits]


def make_folders(folder: Path, undo: ExitStack) -> None:
    """Make a folder and its parents. `undo` removes the new ones, and a staging folder, if they are empty then."""
    missing_parents = [parent for parent in folder.parents if not parent.exists()]
    for level in reversed([folder, *missing_parents]):
        if not level.is_dir() or level.name.startswith(STAGING_NAME):
            level.mkdir(exist_ok=True)
            undo.callback(remove_if_empty, level)


def remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
