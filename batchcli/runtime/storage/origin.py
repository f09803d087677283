"""Where an input's bytes are, so that they can be read again and again."""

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
from batchcli.runtime.storage.compression import decompressing

STDIN = "-"


@record
class Origin:
    path: str  # as the user gave it, less any credentials
    content: str | bytes  # a regular file's absolute path or its URL, or the bytes themselves
    size: int
    version: str | None = None  # changes with the content. Our own copies need none
    layers: tuple[str, ...] = ()  # of compression, outermost first

    @property
    def name(self) -> str:
        """What messages call it."""
        return "stdin" if self.path == STDIN else self.path

    @property
    def is_remote(self) -> bool:
        return isinstance(self.content, str) and is_url(self.content)

    @contextmanager
    def open(self) -> Iterator[io.BufferedIOBase]:
        """The bytes, decompressed."""
        with reading(self.name), ExitStack() as streams:
            stream: io.BufferedIOBase = streams.enter_context(self.open_stored())
            for codec in self.layers:
                stream = streams.enter_context(decompressing(stream, codec, self.name))
            yield stream

    def open_stored(self, reads_ahead: bool = True) -> io.BufferedIOBase:
        if isinstance(self.content, bytes):
            return io.BytesIO(self.content)
        if self.is_remote:
            from batchcli.runtime.storage.remote import RemoteFile, Status

            return RemoteFile(self.content, Status(self.size, self.version or ""), reads_ahead)
        return open(self.content, "rb")

    def open_for_arrow(self) -> pa.NativeFile:
        """If it `is_remote`, Arrow's own threads must not read it: through a Python file, they can abort or hang."""
        if isinstance(self.content, bytes):
            return pa.BufferReader(self.content)
        if self.is_remote:
            return pa.PythonFile(self.open_stored(reads_ahead=False), "r")
        return pa.OSFile(os.fsencode(self.content))

    def head(self, size: int) -> bytes:
        with self.open() as file:
            return file.read(size)

    def check_unchanged(self) -> None:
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
            raise changed(self.name)


def changed(name: str) -> InputError:
    return InputError(f"{name}: the file changed while it was read; run again once it is whole")


def version_of(status: os.stat_result) -> str:
    return f"{status.st_mtime_ns} {status.st_ino}"


@contextmanager
def reading(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{name}: can't read it: {reason(error)}") from error


def identity(path: str | os.PathLike[str]) -> tuple[int, int] | None:
    """What is the same for all names of one regular file, a redirected stdin included."""
    try:
        status = os.fstat(sys.stdin.fileno()) if path == STDIN else os.stat(path)
    except (OSError, ValueError, AttributeError):
        return None
    return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else None


def check_all_unchanged(origins: Iterable[Origin]) -> None:
    for origin in origins:
        origin.check_unchanged()
