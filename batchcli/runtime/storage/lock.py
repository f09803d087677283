"""A lock that the system releases when its holder dies, however it dies."""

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
    """Holds a lock file, and removes it afterwards. `for_certain` fails on a file system that has no locks."""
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
    """Holds signals back between making something and arranging for its removal."""
    if sys.platform == "win32":
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _acquire(descriptor: int, for_certain: bool) -> None:
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        # Any other error means a file system with no locks, where we can only go on.
        if for_certain or error.errno in (errno.EAGAIN, errno.EACCES):
            raise Locked from error
