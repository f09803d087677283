"""A lock for object stores, which have no locks of their own: an object that its holder keeps rewriting."""

import errno
import json
import os
import secrets
import socket
import threading
import time
from contextlib import suppress
from typing import Any, Self

from batchcli.runtime.storage import remote
from batchcli.runtime.storage.lock import Locked

LEASE_SECONDS = 120
_RENEWALS = 8


class Lease:
    """Holds the lock object at a URL for the length of a `with` block, or raises `Locked`."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._token = secrets.token_hex(16)
        self._renewed_at = 0.0
        # It is false where two runs that start at the same moment could both have taken the lock.
        self.is_exclusive = True
        # It is true after a release that could not remove the lock object.
        self.is_left_behind = False
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._renew, name="batchcli-lease", daemon=True)

    def __enter__(self) -> Self:
        if is_held(self._url):
            raise Locked
        # An expired lock that we may not remove has to be written over.
        self.is_exclusive = not remote.status(self._url) or self._remove()
        try:
            self._write(only_if_new=self.is_exclusive)
        except OSError as error:
            if error.errno == errno.ENOSYS:
                self.is_exclusive = False
                self._write()
            # A write may land though its answer is an error, and the library's retry then finds it there.
            elif not self.is_ours():
                if isinstance(error, FileExistsError):
                    raise Locked from None
                raise
        self._renewer.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._released.set()
        self._renewer.join()
        self.is_left_behind = True
        with suppress(OSError):
            self.is_left_behind = self.is_ours() and not self._remove()

    def is_ours(self) -> bool:
        """Whether the lock object is still this run's. A run that was suspended for long may have lost it."""
        return bool(_read_holder(self._url).get("token") == self._token)

    def renew_if_due(self) -> bool:
        """Renew the lease if its last renewal is old. Return False if another run has taken it."""
        if time.time() - self._renewed_at > LEASE_SECONDS / 2:
            if not self.is_ours():
                return False
            self._write()
        return True

    def _renew(self) -> None:
        """Rewrite the lock object at intervals, until the lease is released."""
        while not self._released.wait(LEASE_SECONDS / _RENEWALS):
            with suppress(OSError):
                if self.is_ours():
                    self._write()

    def _write(self, only_if_new: bool = False) -> None:
        now = time.time()
        holder = {"token": self._token, "system": _system(), "process": os.getpid(), "time": now}
        remote.write(self._url, json.dumps(holder).encode(), only_if_new)
        self._renewed_at = now

    def _remove(self) -> bool:
        """Remove the lock object, and return whether it is gone. A store may deny that and still report success."""
        folder, _, name = self._url.rpartition("/")
        with suppress(OSError):
            remote.remove(folder, [name])
        return not remote.status(self._url)


def is_held(url: str) -> bool:
    """Whether a living run holds the lock at this URL.

    A holder's death shows at once on its own system. Elsewhere, it shows when the lease runs out.
    """
    holder = _read_holder(url)
    renewed_at = holder.get("time")
    if not isinstance(renewed_at, float) or time.time() - renewed_at > LEASE_SECONDS:
        return False
    process = holder.get("process")
    is_on_this_system = os.name == "posix" and holder.get("system") == _system()
    if is_on_this_system and isinstance(process, int) and process > 0:
        return _is_alive(process)
    return True


def _is_alive(process: int) -> bool:
    try:
        os.kill(process, 0)
    except (ProcessLookupError, OverflowError):
        return False
    except PermissionError:
        pass
    return True


def _read_holder(url: str) -> dict[str, Any]:
    """Return the fields of a lock object, or none if it is missing or unreadable."""
    with suppress(FileNotFoundError, ValueError, RecursionError):
        holder = json.loads(remote.read(url))
        return holder if isinstance(holder, dict) else {}
    return {}


def _system() -> str:
    """Return a name for the space of our process ids. Containers may share a host name, but not that space."""
    with suppress(OSError):
        return f"{socket.gethostname()} {os.readlink('/proc/self/ns/pid')}"
    return socket.gethostname()
