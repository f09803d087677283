"""Describes where an input's bytes are, so that they can be read any number of times."""

import io
import os
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import pyarrow as pa

from batchcli.core.errors import InputError
from batchcli.core.messages import reason
from batchcli.core.paths import is_url
from batchcli.core.record import record
from batchcli.runtime.storage.compression import open_decompressed
from batchcli.runtime.storage.read_ahead import LocalFile

STDIN = "-"


@record
class Origin:
    """The bytes of one input: a local file, an object behind a URL, or a copy in memory."""

    path: str  # as the user gave it, without credentials
    content: str | bytes  # a regular file's absolute path or its URL, or the bytes themselves
    size: int
    version: str | None = None  # changes with the content; None for a copy that this run made
    layers: tuple[str, ...] = ()  # the compression codecs, outermost first

    @property
    def name(self) -> str:
        """The input's name in messages."""
        return "stdin" if self.path == STDIN else self.path

    @property
    def is_remote(self) -> bool:
        return isinstance(self.content, str) and is_url(self.content)

    @contextmanager
    def open(self) -> Iterator[io.BufferedIOBase]:
        """Open the input for reading, with all its compression undone."""
        with reading(self.name), ExitStack() as streams:
            stream: io.BufferedIOBase = streams.enter_context(self.open_stored())
            for codec in self.layers:
                stream = streams.enter_context(open_decompressed(stream, codec, self.name))
            yield stream

    def open_stored(self, reads_ahead: bool = True) -> io.BufferedIOBase:
        """Open the bytes as they are stored. `reads_ahead` lets a remote file fetch more than is asked for."""
        if isinstance(self.content, bytes):
            return io.BytesIO(self.content)
        if self.is_remote:
            from batchcli.runtime.storage.remote import RemoteFile, Status

            return RemoteFile(self.content, Status(self.size, self.version or ""), reads_ahead)
        return LocalFile(self.content)

    def open_for_arrow(self) -> pa.NativeFile:
        """Open the stored bytes as an Arrow file.

        A remote one must be read without Arrow's threads, which can abort or hang on a Python file.
        """
        if isinstance(self.content, bytes):
            return pa.BufferReader(self.content)
        if self.is_remote:
            return pa.PythonFile(self.open_stored(reads_ahead=False), "r")
        return pa.OSFile(os.fsencode(self.content))

    def head(self, size: int) -> bytes:
        """Return the first `size` bytes after decompression."""
        with self.open() as file:
            return file.read(size)

    def check_unchanged(self) -> None:
        """Raise an error if the file's size or version differs from when the run found it."""
        if self.version is None or isinstance(self.content, bytes):
            return
        with reading(self.name):
            if self.is_remote:
                from batchcli.runtime.storage import remote

                is_same = remote.status(self.content) == remote.Status(self.size, self.version)
            else:
                status = os.stat(self.content)
                is_same = (status.st_size, version_of(status)) == (self.size, self.version)
        if not is_same:
            raise changed_input_error(self.name)


def changed_input_error(name: str) -> InputError:
    """Return the error for an input that changed during the run."""
    return InputError(f"{name}: the file changed while it was read; run again once it is whole")


def version_of(status: os.stat_result) -> str:
    """Return a text that changes whenever the file is written to or replaced."""
    return f"{status.st_mtime_ns} {status.st_ino}"


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Turn an OSError in the block into an `InputError` that names the input."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{name}: can't read it: {reason(error)}") from error


def file_identity(path: str | os.PathLike[str]) -> tuple[int, int] | None:
    """Return the device and inode of a regular file or a redirected stdin, or None for anything else."""
    try:
        status = os.fstat(sys.stdin.fileno()) if path == STDIN else os.stat(path)
    except (OSError, ValueError, AttributeError):
        return None
    return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else None


def check_all_unchanged(origins: Iterable[Origin]) -> None:
    for origin in origins:
        origin.check_unchanged()
