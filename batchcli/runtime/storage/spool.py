"""Bytes that wait their turn: in memory while they are few, and else in a temporary file."""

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
    """It keeps no file open, so any number may wait. `scratch` is local."""

    def __init__(self, scratch: TempSpace, suffix: str = "") -> None:
        self._scratch, self._suffix = scratch, suffix
        self._tail, self._path = bytearray(), ""

    @property
    def held_bytes(self) -> int:
        return len(self._tail)

    def add(self, piece: bytes | memoryview) -> None:
        if len(self._tail) + len(piece) > HELD_BYTES:
            self.on_disk(piece)
        else:
            self._tail += piece

    def extended(self, pieces: Pieces) -> Self:
        for piece in pieces:
            self.add(piece)
        return self

    def copy(self) -> "Spool":
        return Spool(self._scratch, self._suffix).extended(self.blocks())

    def on_disk(self, more: bytes | memoryview = b"") -> str:
        """The path of a file that has all of it."""
        if self._tail or more or not self._path:
            self._path = self._path or self._scratch.new_path() + self._suffix
            with spilling(self._path), open(self._path, "ab") as file:
                file.writelines([self._tail, more])
            self._tail = bytearray()
        return self._path

    def open(self) -> io.BufferedIOBase:
        if not self._path:
            return io.BytesIO(self._tail)
        with spilling(self._path):
            return open(self.on_disk(), "rb")

    def blocks(self) -> Iterator[bytes]:
        with self.open() as file, spilling(self._path):
            yield from iter(lambda: file.read(HELD_BYTES), b"")

    def clear(self) -> None:
        if self._path:
            # A command may have moved the file that it was given.
            with suppress(OSError):
                os.unlink(self._path)
        self._tail, self._path = bytearray(), ""
