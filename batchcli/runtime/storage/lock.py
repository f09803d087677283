"""A file lock that the system releases when its holder dies, and a guard against signals while one is set up."""

import errno
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


class Locked(Exception):
    """A living process holds the lock."""


@contextmanager
def locked(path: Path, for_certain: bool = False) -> Iterator[None]:
    """Hold a lock file during the block and remove it afterwards, or raise `Locked`.

    On a file system that has no locks the block runs without one, unless `for_certain` is set.
    """
    # Windows can't unlink an open file, but deletes one opened with O_TEMPORARY when it is closed.
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | getattr(os, "O_TEMPORARY", 0), 0o600)
    try:
        _acquire(descriptor, for_certain)
        # The last holder may have removed the file between our opening it and locking it.
        if not (path.exists() and os.path.samestat(os.fstat(descriptor), path.stat())):
            raise Locked
        try:
            yield
        finally:
            with suppress(OSError):
                path.unlink()
    finally:
        os.close(descriptor)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold signals back during the block, so that something can be made and its removal arranged as one step."""
    if sys.platform == "win32":
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _acquire(descriptor: int, for_certain: bool) -> None:
    """Lock an open file without waiting, or raise `Locked`."""
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        # Any error but these two means that the file system has no locks.
        if for_certain or error.errno in (errno.EAGAIN, errno.EACCES):
            raise Locked from error
