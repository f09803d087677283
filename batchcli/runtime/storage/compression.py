"""Compression: recognising it, undoing it and doing it. No codec here writes a time or a host into its output."""

import bz2
import gzip
import io
import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import pyarrow as pa

from batchcli.core.errors import InputError
from batchcli.core.messages import listed, quoted, reason

SUFFIXES = {"gzip": ".gz", "zstd": ".zst", "bz2": ".bz2", "xz": ".xz"}
DAMAGE = (OSError, EOFError, lzma.LZMAError, zipfile.BadZipFile, zlib.error, pa.ArrowInvalid)
ZIP = "zip"

_MAGIC = {
    "gzip": rb"\x1f\x8b\x08",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
    "bz2": rb"BZh[1-9](?:1AY&SY|\x17rE8P\x90)",
    "xz": rb"\xfd7zXZ\x00",
    ZIP: rb"PK(?:\x03\x04|\x05\x06)",
}


def codec_of(head: bytes) -> str | None:
    return next((codec for codec, magic in _MAGIC.items() if re.match(magic, head)), None)


def zip_members(archive: zipfile.ZipFile) -> list[str]:
    """Its files, but for those that macOS adds."""
    return [it for it in archive.namelist() if not re.search(r"/$|^__MACOSX/|(^|/)\.DS_Store$", it)]


@contextmanager
def decompressing(stream: Any, codec: str, name: str) -> Iterator[io.BufferedIOBase]:
    with ExitStack() as opened:
        try:
            yield opened.enter_context(_open(stream, codec, name, opened))
        except DAMAGE as error:
            raise InputError(f"{name}: the {codec} data is cut short or damaged ({reason(error)})") from error


class BlockFile(io.RawIOBase):
    """Blocks of bytes as a file. A read returns no more than the next block."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks, self._ready = blocks, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._ready = self._ready or memoryview(next(self._blocks, b""))
        size = min(len(buffer), len(self._ready))
        buffer[:size], self._ready = self._ready[:size], self._ready[size:]
        return size


def decompressed_blocks(blocks: Iterator[bytes], codec: str, name: str) -> Iterator[bytes]:
    """Each leaves as soon as it can."""
    with decompressing(BlockFile(blocks), codec, name) as stream:
        yield from iter(lambda: stream.read1(1 << 20), b"")


class _Streams(io.RawIOBase):
    """Stream after stream. `bz2.open` and `lzma.open` take a damaged later one for the end of the file."""

    def __init__(self, source: Any, start: Callable[[], Any]) -> None:
        self._source, self._start, self._decoder = source, start, start()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            block = b""
            if self._decoder.eof:
                # xz allows NULs between streams.
                block = self._decoder.unused_data.lstrip(b"\0")
                while not block and (more := self._source.read(1 << 16)):
                    block = more.lstrip(b"\0")
                if not block:
                    return 0
                self._decoder = self._start()
            elif self._decoder.needs_input and not (block := self._source.read(1 << 16)):
                raise EOFError("it ends in the middle of a stream")
            if plain := self._decoder.decompress(block, len(buffer)):
                buffer[: len(plain)] = plain
                return len(plain)


def _open(stream: Any, codec: str, name: str, opened: ExitStack) -> Any:
    if codec == "zstd":
        return io.BufferedReader(pa.CompressedInputStream(stream, codec))
    if codec == "gzip":
        return gzip.open(stream)
    if codec != ZIP:
        return io.BufferedReader(
            _Streams(stream, bz2.BZ2Decompressor if codec == "bz2" else lzma.LZMADecompressor)
        )
    archive = opened.enter_context(zipfile.ZipFile(stream))
    members = zip_members(archive)
    if len(members) != 1:
        if not members:
            raise InputError(f"{name}: the zip archive holds no file")
        raise InputError(
            f"{name}: the zip archive holds several files ({listed(members, 10)})",
            f"name the table as if the archive were a folder: {quoted(f'{os.path.basename(name)}/{members[0]}')}",
        )
    try:
        return archive.open(members[0])
    except RuntimeError as error:
        raise InputError(f"{name}: can't open the zip archive ({reason(error)}); unpack it first") from error


def decompressed(data: bytes, codec: str, name: str) -> bytes:
    if codec == "none":
        return data
    with decompressing(io.BytesIO(data), codec, name) as stream:
        return stream.read()


# The defaults of the gzip and zstd commands.
_LEVELS = {"gzip": 6, "zstd": 3}


def compressed(data: bytearray, codec: str) -> bytes:
    if codec in _LEVELS:
        packed: bytes = pa.Codec(codec, _LEVELS[codec]).compress(data, asbytes=True)
        return packed
    return bz2.compress(data) if codec == "bz2" else lzma.compress(data)
