"""The operations on files that work alike on a path and on a URL."""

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
# A file's bytes, in pieces that may be made only when they are asked for.
Pieces: TypeAlias = Iterable[bytes | memoryview]


def size_of(path: str) -> int | None:
    """Return a file's size in bytes, or None if the path is not a regular file."""
    if is_url(path):
        from batchcli.runtime.storage import remote

        found = remote.status(path)
        return None if found is None else found.size
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status.st_size if stat.S_ISREG(status.st_mode) else None


def read(path: str, start: int = 0, size: int | None = None) -> bytes:
    """Return `size` bytes of a file from the offset `start`, or all the bytes to its end."""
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
    """Create a file that only this user can read, and write the pieces to it one at a time."""
    if is_url(path):
        from batchcli.runtime.storage import remote

        remote.write_pieces(path, iter(pieces))
        return
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.writelines(pieces)


def remove_tree(folder: str) -> None:
    """Remove a folder with all that it holds. Errors are ignored, because this cleans up after other errors."""
    if is_url(folder):
        from batchcli.runtime.storage import remote

        with suppress(OSError):
            remote.remove_tree(folder)
    else:
        shutil.rmtree(folder, ignore_errors=True)


def absolute(path: str) -> str:
    """Return a path that does not depend on the current folder."""
    return path if is_url(path) or os.path.isabs(path) else os.path.join(os.getcwd(), path)


def sync_file(descriptor: int) -> None:
    """Wait until an open file's bytes are on the disk."""
    if sys.platform == "darwin":
        import fcntl

        # On macOS, fsync stops at the drive's cache. Some file systems refuse to go further.
        with suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    os.fsync(descriptor)


def sync_folder(folder: str | os.PathLike[str]) -> None:
    """Wait until a folder's entries are on the disk. Windows has no way to do that, and no need."""
    if sys.platform != "win32":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            sync_file(descriptor)
        finally:
            os.close(descriptor)
