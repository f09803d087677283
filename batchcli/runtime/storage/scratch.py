"""A run's private folder for spill files and copies. It is made only when one is needed."""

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
# Local folders of this process that are safe to remove at any moment, should it have to end without unwinding.
DISPOSABLE: set[str] = set()


class Scratch:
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
        """For a file or a folder that does not exist yet."""
        with self._making, spilling(self.parent):
            self._folder = self._folder or self._make()
        return join_path(self._folder, unique_name())

    def new_folder(self) -> str:
        folder = self.new_path()
        if not is_url(folder):
            with spilling(self.parent):
                os.mkdir(folder, 0o700)
        return folder

    def _make(self) -> str:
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
        if is_url(self.parent):
            from batchcli.runtime.storage import lease, remote

            for folder in (
                join_path(self.parent, it) for it in remote.folders(self.parent) if _NAME.fullmatch(it)
            ):
                if not lease.is_held(join_path(folder, _LOCK)):
                    files.remove_tree(folder)
            return
        for path in (Path(self.parent, it) for it in os.listdir(self.parent) if _NAME.fullmatch(it)):
            with suppress(OSError, Locked):
                status = path.lstat()
                is_ours = stat.S_ISDIR(status.st_mode) and status.st_uid == getattr(os, "getuid", int)()
                if is_ours and (any(path.iterdir()) or time.time() - status.st_mtime > _GRACE_SECONDS):
                    with locked(path / _LOCK, for_certain=True):
                        _empty(str(path))
                    path.rmdir()


def _empty(folder: str) -> None:
    with suppress(OSError):
        for path in [] if is_url(folder) else Path(folder).iterdir():
            if path.name != _LOCK:
                files.remove_tree(str(path)) if path.is_dir() else path.unlink()


def unique_name() -> str:
    return os.urandom(8).hex()


def _default_parent() -> str:
    if chosen := next(filter(None, map(os.environ.get, ("TMPDIR", "TEMP", "TMP"))), None):
        return chosen
    if os.name != "posix":
        import tempfile

        return tempfile.gettempdir()
    # Spilling to RAM would defeat the limit.
    return "/var/tmp" if is_in_memory("/tmp") and os.access("/var/tmp", os.W_OK) else "/tmp"


@contextmanager
def spilling(place: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        parent = re.sub(f".{_NAME.pattern}.*", "", place)
        raise OutputError(
            f"{display_path(parent)}: can't keep temporary files there: {reason(error)}; "
            f"{flag('--temp-dir')} names another place"
        ) from error
