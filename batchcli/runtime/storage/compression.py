"""Recognises, undoes and applies compression. No codec here writes a time or a host name into its output."""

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
# The errors by which the libraries report a damaged file.
DAMAGE = (OSError, EOFError, lzma.LZMAError, zipfile.BadZipFile, zlib.error, pa.ArrowInvalid)
ZIP = "zip"
_READ_BYTES = 1 << 16

_MAGIC = {
    "gzip": rb"\x1f\x8b\x08",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
    "bz2": rb"BZh[1-9](?:1AY&SY|\x17rE8P\x90)",
    "xz": rb"\xfd7zXZ\x00",
    ZIP: rb"PK(?:\x03\x04|\x05\x06)",
}


def codec_of(head: bytes) -> str | None:
    """Return the codec whose signature starts these bytes, or None if they are not compressed."""
    return next((codec for codec, magic in _MAGIC.items() if re.match(magic, head)), None)


def zip_members(archive: zipfile.ZipFile) -> list[str]:
    """Return the names of the files in an archive, without folders and without the files that macOS adds."""
    return [name for name in archive.namelist() if not re.search(r"/$|^__MACOSX/|(^|/)\.DS_Store$", name)]


@contextmanager
def open_decompressed(stream: Any, codec: str, name: str) -> Iterator[io.BufferedIOBase]:
    """Yield a stream of the decompressed bytes. Damage becomes an error about the file called `name`."""
    with ExitStack() as opened:
        try:
            yield opened.enter_context(_open(stream, codec, name, opened))
        except DAMAGE as error:
            raise InputError(f"{name}: the {codec} data is cut short or damaged ({reason(error)})") from error


class BlockFile(io.RawIOBase):
    """A readable file whose bytes come from an iterator. One read returns at most one block."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks = blocks
        self._unread = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._unread:
            self._unread = memoryview(next(self._blocks, b""))
        size = min(len(buffer), len(self._unread))
        buffer[:size] = self._unread[:size]
        self._unread = self._unread[size:]
        return size


def decompress_blocks(blocks: Iterator[bytes], codec: str, name: str) -> Iterator[bytes]:
    """Yield the decompressed bytes of the blocks, each part as soon as it can be decoded."""
    with open_decompressed(BlockFile(blocks), codec, name) as stream:
        while block := stream.read1(1 << 20):
            yield block


class _JoinedStreams(io.RawIOBase):
    """Decompresses a bz2 or xz file that may hold several streams, one after another.

    `bz2.open` and `lzma.open` would take a damaged later stream for the end of the file.
    """

    def __init__(self, source: Any, new_decoder: Callable[[], Any]) -> None:
        self._source = source
        self._new_decoder = new_decoder
        self._decoder = new_decoder()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            block = b""
            if self._decoder.eof:
                block = self._read_start_of_next_stream()
                if not block:
                    return 0
                self._decoder = self._new_decoder()
            elif self._decoder.needs_input:
                block = self._source.read(_READ_BYTES)
                if not block:
                    raise EOFError("it ends in the middle of a stream")
            if plain := self._decoder.decompress(block, len(buffer)):
                buffer[: len(plain)] = plain
                return len(plain)

    def _read_start_of_next_stream(self) -> bytes:
        """Return the first bytes after the NULs that xz allows between streams, or nothing at the end of the file."""
        block: bytes = self._decoder.unused_data.lstrip(b"\0")
        while not block:
            more = self._source.read(_READ_BYTES)
            if not more:
                break
            block = more.lstrip(b"\0")
        return block


def _open(stream: Any, codec: str, name: str, cleanup: ExitStack) -> Any:
    """Return a file that decompresses the stream. Whatever else must be closed is added to `cleanup`."""
    if codec == "zstd":
        return io.BufferedReader(pa.CompressedInputStream(stream, codec))
    if codec == "gzip":
        return gzip.open(stream)
    if codec == "bz2":
        return io.BufferedReader(_JoinedStreams(stream, bz2.BZ2Decompressor))
    if codec == "xz":
        return io.BufferedReader(_JoinedStreams(stream, lzma.LZMADecompressor))
    return _open_only_member(cleanup.enter_context(zipfile.ZipFile(stream)), name)


def _open_only_member(archive: zipfile.ZipFile, name: str) -> Any:
    """Open the one file in a zip archive, and refuse an archive with none or several."""
    members = zip_members(archive)
    if not members:
        raise InputError(f"{name}: the zip archive holds no file")
    if len(members) > 1:
        example = f"{os.path.basename(name)}/{members[0]}"
        raise InputError(
            f"{name}: the zip archive holds several files ({listed(members, 10)})",
            f"name the table as if the archive were a folder: {quoted(example)}",
        )
    try:
        return archive.open(members[0])
    except RuntimeError as error:
        raise InputError(f"{name}: can't open the zip archive ({reason(error)}); unpack it first") from error


def decompress(data: bytes, codec: str, name: str) -> bytes:
    """Return the decompressed bytes. Damage becomes an error about the file called `name`."""
    if codec == "none":
        return data
    with open_decompressed(io.BytesIO(data), codec, name) as stream:
        return stream.read()


# The defaults of the gzip and zstd commands.
_LEVELS = {"gzip": 6, "zstd": 3}


def compress(data: bytearray, codec: str) -> bytes:
    """Return the bytes as one complete compressed stream."""
    if codec in _LEVELS:
        packed: bytes = pa.Codec(codec, _LEVELS[codec]).compress(data, asbytes=True)
        return packed
    return bz2.compress(data) if codec == "bz2" else lzma.compress(data)
