"""Recognises and undoes compression. Python's own decoders check each stream's checksum."""

import bz2
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import pyarrow as pa

from batchcli.errors import InputError
from batchcli.report import listed, reason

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


def _open(stream: Any, codec: str, name: str, opened: ExitStack) -> Any:
    if codec == "zstd":
        return io.BufferedReader(pa.CompressedInputStream(stream, codec))
    if codec != ZIP:
        return {"gzip": gzip, "bz2": bz2, "xz": lzma}[codec].open(stream)
    archive = opened.enter_context(zipfile.ZipFile(stream))
    members = zip_members(archive)
    if len(members) != 1:
        contents = f"several files ({listed(members)})" if members else "no file"
        raise InputError(f"{name}: the zip archive holds {contents}; unpack it, and name the table")
    try:
        return archive.open(members[0])
    except RuntimeError as error:
        raise InputError(f"{name}: can't open the zip archive ({reason(error)}); unpack it first") from error


def decompressed(data: bytes, codec: str, name: str) -> bytes:
    if codec == "none":
        return data
    with decompressing(io.BytesIO(data), codec, name) as stream:
        return stream.read()
