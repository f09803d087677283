"""A run's private folder for spill files and copies, and the removal of folders that killed runs left."""

import os
import re
import stat
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Self

from batchcli.core.errors import OutputError
from batchcli.core.messages import flag, reason
from batchcli.core.paths import display_path, is_url, join_path
from batchcli.runtime.machine import is_in_memory
from batchcli.runtime.storage import files
from batchcli.runtime.storage.lock import Locked, locked

_PREFIX = "batchcli-spill-"
_NAME = re.compile(f"{_PREFIX}[0-9a-f]{{16}}")
_LOCK = "lock"
# A folder with no lock yet may be one that another run has only just made.
_GRACE_SECONDS = 60
# The local folders of this process. It removes them directly if it must exit without unwinding its stack.
DISPOSABLE: set[str] = set()


class Scratch:
    """Names temporary files in a folder under `parent`, which is made on first use and removed on exit."""

    def __init__(self, parent: str | None) -> None:
        self.parent = files.absolute(parent or _default_parent())
        self._folder: str | None = None
        self._cleanup = ExitStack()
        self._making = threading.Lock()

    def __enter__(self) -> Self:
        with suppress(OSError):
            self._remove_abandoned()
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def new_path(self) -> str:
        """Return a path for a file or a folder that does not exist yet."""
        with self._making, spilling(self.parent):
            self._folder = self._folder or self._make()
        return join_path(self._folder, unique_name())

    def new_folder(self) -> str:
        """Make an empty folder, and return its path."""
        folder = self.new_path()
        if not is_url(folder):
            with spilling(self.parent):
                os.mkdir(folder, 0o700)
        return folder

    def _make(self) -> str:
        """Make and lock the run's folder, arrange for its removal, and return its path."""
        folder = join_path(self.parent, _PREFIX + unique_name())
        self._cleanup.callback(files.remove_tree, folder)
        if is_url(folder):
            from batchcli.runtime.storage.lease import Lease

            self._cleanup.enter_context(Lease(join_path(folder, _LOCK)))
        else:
            os.makedirs(self.parent, exist_ok=True)
            os.mkdir(folder, 0o700)
            DISPOSABLE.add(folder)
            self._cleanup.callback(DISPOSABLE.discard, folder)
            try:
                self._cleanup.enter_context(locked(Path(folder, _LOCK)))
            except Locked:
                # Another run took it for abandoned, in the instant before we locked it.
                return self._make()
        # The lock goes last, so that a kill during the cleanup leaves something that the next run removes.
        self._cleanup.callback(_empty, folder)
        return folder

    def _remove_abandoned(self) -> None:
        """Remove the folders under `parent` whose runs have died."""
        if not is_url(self.parent):
            for name in filter(_NAME.fullmatch, os.listdir(self.parent)):
                with suppress(OSError, Locked):
                    _remove_if_abandoned(Path(self.parent, name))
            return
        from batchcli.runtime.storage import lease, remote

        for name in filter(_NAME.fullmatch, remote.list_folders(self.parent)):
            folder = join_path(self.parent, name)
            if not lease.is_held(join_path(folder, _LOCK)):
                files.remove_tree(folder)


def _remove_if_abandoned(folder: Path) -> None:
    """Remove a local folder of this user's, or raise `Locked` if its run is alive."""
    status = folder.lstat()
    user = os.getuid() if hasattr(os, "getuid") else 0
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != user:
        return
    is_just_made = not any(folder.iterdir()) and time.time() - status.st_mtime <= _GRACE_SECONDS
    if is_just_made:
        return
    with locked(folder / _LOCK, for_certain=True):
        _empty(str(folder))
    folder.rmdir()


def _empty(folder: str) -> None:
    """Remove everything in a local folder but its lock."""
    if is_url(folder):
        return
    with suppress(OSError):
        for path in Path(folder).iterdir():
            if path.is_dir():
                files.remove_tree(str(path))
            elif path.name != _LOCK:
                path.unlink()


def unique_name() -> str:
    return os.urandom(8).hex()


def _default_parent() -> str:
    """Return the folder for temporary files when --temp-dir names none."""
    for variable in ("TMPDIR", "TEMP", "TMP"):
        if os.environ.get(variable):
            return os.environ[variable]
    if os.name != "posix":
        import tempfile

        return tempfile.gettempdir()
    # Spilling to RAM would defeat the memory limit.
    return "/var/tmp" if is_in_memory("/tmp") and os.access("/var/tmp", os.W_OK) else "/tmp"


@contextmanager
def spilling(place: str) -> Iterator[None]:
    """Turn an OSError in the block into an error that names the temporary folder and --temp-dir."""
    try:
        yield
    except OSError as error:
        parent = re.sub(f".{_NAME.pattern}.*", "", place)
        raise OutputError(
            f"{display_path(parent)}: can't keep temporary files there: {reason(error)}; "
            f"{flag('--temp-dir')} names another place"
        ) from error
