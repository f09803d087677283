"""A buffer for bytes that moves from memory to a temporary file when it grows."""

import io
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Self

from batchcli.core.context import TempSpace
from batchcli.runtime.storage.files import Pieces
from batchcli.runtime.storage.scratch import spilling

HELD_BYTES = 256 << 10


class Spool:
    """Collects bytes in memory, and in a file under a local `scratch` once they pass `HELD_BYTES`.

    It keeps no file open, so any number of spools may exist at once.
    """

    def __init__(self, scratch: TempSpace, suffix: str = "") -> None:
        self._scratch = scratch
        self._suffix = suffix
        self._path = ""
        # The last bytes, which are not in the file yet.
        self._tail = bytearray()

    @property
    def held_bytes(self) -> int:
        """How many of the bytes are in memory."""
        return len(self._tail)

    def add(self, piece: bytes | memoryview) -> None:
        if len(self._tail) + len(piece) > HELD_BYTES:
            self.on_disk(piece)
        else:
            self._tail += piece

    def extended(self, pieces: Pieces) -> Self:
        """Add the pieces, and return this spool."""
        for piece in pieces:
            self.add(piece)
        return self

    def copy(self) -> "Spool":
        return Spool(self._scratch, self._suffix).extended(self.blocks())

    def on_disk(self, more: bytes | memoryview = b"") -> str:
        """Move all the bytes, followed by `more`, to the spool's file, and return that file's path."""
        if self._tail or more or not self._path:
            self._path = self._path or self._scratch.new_path() + self._suffix
            with spilling(self._path), open(self._path, "ab") as file:
                file.writelines([self._tail, more])
            self._tail = bytearray()
        return self._path

    def open(self) -> io.BufferedIOBase:
        """Open all the bytes for reading."""
        if not self._path:
            return io.BytesIO(self._tail)
        with spilling(self._path):
            return open(self.on_disk(), "rb")

    def blocks(self) -> Iterator[bytes]:
        """Yield all the bytes, a block at a time."""
        with self.open() as file, spilling(self._path):
            while block := file.read(HELD_BYTES):
                yield block

    def clear(self) -> None:
        """Drop all the bytes, and remove the file."""
        if self._path:
            # A command may have moved the file that it was given.
            with suppress(OSError):
                os.unlink(self._path)
        self._path = ""
        self._tail = bytearray()
