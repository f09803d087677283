"""Writes to stdout, which may take only part of what it is given, or be closed by its reader."""

import errno
import select
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from batchcli.core.errors import OutputError
from batchcli.core.messages import reason


def write_lines(stream: BinaryIO, lines: Iterable[memoryview]) -> None:
    _widen_pipe(stream)
    for piece in lines:
        write_all(stream, piece)


def _widen_pipe(stream: BinaryIO) -> None:
    """Enlarge the buffer of a pipe, so that the system switches far less often between writer and reader."""
    if sys.platform == "linux":
        import fcntl

        with suppress(OSError, ValueError):
            fcntl.fcntl(stream.fileno(), fcntl.F_SETPIPE_SZ, 1 << 20)


def write_all(stream: BinaryIO, data: memoryview) -> None:
    with printing():
        while data:
            written: int | None = stream.write(data)
            if written is None:
                # Another process has made the pipe non-blocking, and it is full.
                select.select([], [stream], [])
            else:
                data = data[written:]


@contextmanager
def printing() -> Iterator[None]:
    """Raise BrokenPipeError for a closed pipe on every system, and OutputError for any other failure to write."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        if sys.platform == "win32" and error.errno == errno.EINVAL:
            raise BrokenPipeError(errno.EPIPE, "the reader has closed the pipe") from error
        raise OutputError(f"can't write to stdout: {reason(error)}") from error
