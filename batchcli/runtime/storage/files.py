"""The few operations that work alike on a path and on a URL."""

import errno
import io
import os
import shutil
import stat
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

from batchcli.core.paths import is_url

# A file's bytes, in pieces.
Payload: TypeAlias = Sequence[bytes | memoryview]
# The same, where they may be made only as they are asked for.
Pieces: TypeAlias = Iterable[bytes | memoryview]


def size_of(path: str) -> int | None:
    """None where there is no regular file."""
    if is_url(path):
        from batchcli.runtime.storage import remote

        return None if (found := remote.status(path)) is None else found.size
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status.st_size if stat.S_ISREG(status.st_mode) else None


def read(path: str, start: int = 0, size: int | None = None) -> bytes:
    if is_url(path):
        from batchcli.runtime.storage import remote

        return remote.read(path, start or None, None if size is None else start + size)
    with open(path, "rb") as file:
        file.seek(start)
        return file.read(size)


def open_for_reading(path: str) -> io.BufferedIOBase:
    """Open a file that can be read in pieces, and in any order."""
    if not is_url(path):
        return open(path, "rb")
    from batchcli.runtime.storage import remote

    status = remote.status(path)
    if status is None:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
    return remote.RemoteFile(path, status)


def write_private(path: str, pieces: Iterable[Any]) -> None:
    """A new file that only this user can read, written piece by piece."""
    if is_url(path):
        from batchcli.runtime.storage import remote

        remote.write_pieces(path, iter(pieces))
        return
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.writelines(pieces)


def remove_tree(folder: str) -> None:
    """As far as it can: this runs while cleaning up after other errors."""
    if is_url(folder):
        from batchcli.runtime.storage import remote

        with suppress(OSError):
            remote.remove_tree(folder)
    else:
        shutil.rmtree(folder, ignore_errors=True)


def absolute(path: str) -> str:
    return path if is_url(path) or os.path.isabs(path) else os.path.join(os.getcwd(), path)


def sync_file(descriptor: int) -> None:
    if sys.platform == "darwin":
        import fcntl

        # There, fsync stops at the drive's cache. Some file systems refuse to go further.
        with suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    os.fsync(descriptor)


def sync_folder(folder: str | os.PathLike[str]) -> None:
    """Makes its entries last. Windows has no way to, and no need."""
    if sys.platform != "win32":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            sync_file(descriptor)
        finally:
            os.close(descriptor)
