"""A lock for object stores, which have none: an object that its holder keeps rewriting."""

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
    def __init__(self, url: str) -> None:
        self._url, self._token = url, secrets.token_hex(16)
        self._renewed_at = 0.0
        self.is_exclusive, self.is_left_behind = True, False
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._renew, name="batchcli-lease", daemon=True)

    def __enter__(self) -> Self:
        if is_held(self._url):
            raise Locked
        # An old one that we may not remove has to be written over.
        self.is_exclusive = not remote.status(self._url) or self._remove()
        try:
            self._write(only_if_new=self.is_exclusive)
        except OSError as error:
            if error.errno == errno.ENOSYS:
                self.is_exclusive = False
                self._write()
            # A write may land though its answer is an error, and the library's retry then finds it there.
            elif not self.is_ours():
                raise Locked if isinstance(error, FileExistsError) else error from None
        self._renewer.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._released.set()
        self._renewer.join()
        self.is_left_behind = True
        with suppress(OSError):
            self.is_left_behind = self.is_ours() and not self._remove()

    def is_ours(self) -> bool:
        """A run that was suspended for long may have lost it."""
        return bool(_holder(self._url).get("token") == self._token)

    def is_safe(self) -> bool:
        """Whether no other run can have taken over. It asks the store only if the last renewal is old."""
        if time.time() - self._renewed_at > LEASE_SECONDS / 2:
            if not self.is_ours():
                return False
            self._write()
        return True

    def _renew(self) -> None:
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
        """Whether it is gone. A store may deny that, and still answer that all went well."""
        folder, _, name = self._url.rpartition("/")
        with suppress(OSError):
            remote.remove(folder, [name])
        return not remote.status(self._url)


def is_held(url: str) -> bool:
    """On the holder's own system, its death shows at once. Elsewhere, the lease has to run out."""
    holder = _holder(url)
    if not isinstance(renewed := holder.get("time"), float) or time.time() - renewed > LEASE_SECONDS:
        return False
    process = holder.get("process")
    if os.name == "posix" and holder.get("system") == _system() and isinstance(process, int) and process > 0:
        try:
            os.kill(process, 0)
        except (ProcessLookupError, OverflowError):
            return False
        except PermissionError:
            pass
    return True


def _holder(url: str) -> dict[str, Any]:
    with suppress(FileNotFoundError, ValueError, RecursionError):
        holder = json.loads(remote.read(url))
        return holder if isinstance(holder, dict) else {}
    return {}


def _system() -> str:
    """What shares our process numbers. Containers may share a host name, but not that."""
    with suppress(OSError):
        return f"{socket.gethostname()} {os.readlink('/proc/self/ns/pid')}"
    return socket.gethostname()
