"""Where an input's bytes are. They can be read again, even when they came through a pipe."""

import io
import os
import stat
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import IO

import numpy as np
import pyarrow as pa
import xxhash

from batchcli.errors import InputError
from batchcli.executors import Workers
from batchcli.read.compression import decompressing
from batchcli.report import reason

STDIN = "-"
# A longer pipe is copied to a temporary file.
PIPE_BYTES_IN_MEMORY = 64 << 20
# Part of the manifest's format: changing it changes every fingerprint.
_FINGERPRINT_BLOCK = 16 << 20


@dataclass(frozen=True)
class Origin:
    path: str  # as the user gave it
    content: str | bytes  # a regular file's path, or the bytes themselves
    size: int
    modified: int | None = None
    layers: tuple[str, ...] = ()  # of compression, outermost first

    @property
    def name(self) -> str:
        """What messages call it."""
        return "stdin" if self.path == STDIN else self.path

    @contextmanager
    def open(self) -> Iterator[io.BufferedIOBase]:
        """The bytes, decompressed."""
        with reading(self.name), ExitStack() as streams:
            stream: io.BufferedIOBase = streams.enter_context(self._open_stored())
            for codec in self.layers:
                stream = streams.enter_context(decompressing(stream, codec, self.name))
            yield stream

    def _open_stored(self) -> io.BufferedIOBase:
        return io.BytesIO(self.content) if isinstance(self.content, bytes) else open(self.content, "rb")

    def unpacked(self, cleanup: ExitStack) -> "Origin":
        """The same input without compression, for formats that are not read from start to end."""
        if not self.layers:
            return self
        with self.open() as stream:
            return _drain(self.path, stream, cleanup)

    def open_for_arrow(self) -> pa.NativeFile:
        """Arrow's threads must not read through a Python file: that can abort or hang the process."""
        if isinstance(self.content, bytes):
            return pa.BufferReader(self.content)
        return pa.OSFile(os.fsencode(self.content))

    def head(self, size: int) -> bytes:
        with self.open() as file:
            return file.read(size)

    def fingerprint(self, workers: Workers) -> str:
        """A hash of the blocks' hashes, so that many workers can compute it."""
        digests = workers.map(self._digest_block, range(0, self.size, _FINGERPRINT_BLOCK))
        return xxhash.xxh3_128_hexdigest(b"".join(digests))

    def _digest_block(self, start: int) -> bytes:
        digest = xxhash.xxh3_128()
        buffer = np.empty(1 << 18, np.uint8).data
        with reading(self.name), self._open_stored() as file:
            file.seek(start)
            for _ in range(_FINGERPRINT_BLOCK // len(buffer)):
                digest.update(buffer[: file.readinto(buffer)])
        return digest.digest()

    def check_unchanged(self) -> None:
        if self.modified is None:
            return
        with reading(self.name):
            now = os.stat(self.path)
        if (now.st_size, now.st_mtime_ns) != (self.size, self.modified):
            raise InputError(f"{self.name}: the file changed while it was read; run again once it is whole")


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


def locate(path: str, cleanup: ExitStack) -> Origin:
    if path == STDIN:
        if sys.stdin is None:
            raise InputError("stdin is closed")
        with reading("stdin"):
            return _drain(path, sys.stdin.buffer, cleanup)
    with reading(path), open(path, "rb") as file:
        status = os.fstat(file.fileno())
        if stat.S_ISREG(status.st_mode) and status.st_size:
            return Origin(path, path, status.st_size, status.st_mtime_ns)
        return _drain(path, file, cleanup)


def _drain(path: str, pipe: IO[bytes] | io.BufferedIOBase, cleanup: ExitStack) -> Origin:
    head = bytearray()
    # In small reads, because Python runs signal handlers only between them.
    while len(head) <= PIPE_BYTES_IN_MEMORY and (block := _read_some(pipe)):
        head += block
    if len(head) <= PIPE_BYTES_IN_MEMORY:
        return Origin(path, bytes(head), len(head))
    try:
        folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="batchcli-"))
        with open(os.path.join(folder, "input"), "wb") as copy:
            copy.write(head)
            while block := _read_some(pipe):
                copy.write(block)
            return Origin(path, copy.name, copy.tell())
    except OSError as error:
        raise InputError(
            f"can't copy {path} to {tempfile.gettempdir()}: {reason(error)}; set TMPDIR to another folder"
        ) from error


def _read_some(pipe: IO[bytes] | io.BufferedIOBase) -> bytes:
    block: bytes = getattr(pipe, "read1", pipe.read)(1 << 20)
    return block
