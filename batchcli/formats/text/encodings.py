"""Reads a text input as UTF-8, from the encoding that its byte order mark or --encoding names.

An encoding is never guessed, because a few words read plausibly in many code pages.
"""

import codecs
import io
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property

from batchcli.core.record import record
from batchcli.runtime.storage.compression import BlockFile
from batchcli.runtime.storage.origin import Origin

UTF8 = "utf-8"
_MARKS = {
    codecs.BOM_UTF8: UTF8,
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_SAMPLE_BYTES = 1 << 15
_KEEP_BAD_BYTES = "batchcli-keep"


def _as_surrogates(error: UnicodeError) -> tuple[str, int]:
    """A bad byte becomes a lone surrogate, which is still bad in UTF-8, so its record gets the blame."""
    assert isinstance(error, UnicodeDecodeError)
    return "".join(chr(0xDC00 + byte) for byte in error.object[error.start : error.end]), error.end


codecs.register_error(_KEEP_BAD_BYTES, _as_surrogates)


def readable(data: bytes, encoding: str) -> str:
    """Bytes from `EncodedText.open`, with each byte XX that was bad in the input as U+DCXX."""
    return data.decode(errors="surrogateescape" if encoding == UTF8 else "surrogatepass")


def transcoded(blocks: Iterable[bytes], encoding: str) -> Iterator[bytes]:
    """In UTF-8. No block of the result is empty."""
    return (it.encode(errors="surrogatepass") for it in codecs.iterdecode(blocks, encoding, _KEEP_BAD_BYTES))


def is_valid_utf8(data: bytes) -> bool:
    return len(data.decode(errors="ignore").encode()) == len(data)


def sample_non_ascii_lines(stream: io.BufferedIOBase) -> list[bytes]:
    """Return the first lines that are not ASCII, each from shortly before its first byte above 127."""
    lines: list[bytes] = []
    while sum(map(len, lines)) < _SAMPLE_BYTES and (block := stream.read(1 << 16) + stream.readline(1 << 20)):
        if not block.isascii():
            lines += re.findall(rb"[\t -~]{0,20}[\x80-\xff][^\r\n]*", block)
    return lines


@record
class EncodedText:
    """A text input and its encoding."""

    origin: Origin
    encoding: str
    is_marked: bool = False  # whether a byte order mark names the encoding
    is_assumed: bool = False  # whether it is taken for UTF-8 because nothing names an encoding
    is_converted: bool = False  # whether `origin` holds the text in UTF-8 already, as a stream's head does

    @property
    def _needs_converting(self) -> bool:
        return self.encoding != UTF8 and not self.is_converted

    @property
    def is_seekable(self) -> bool:
        return not self._needs_converting and not self.origin.layers

    @cached_property
    def non_ascii_lines(self) -> list[bytes]:
        with self.origin.open() as stream:
            return sample_non_ascii_lines(stream)

    @cached_property
    def has_shown_utf8(self) -> bool:
        """Whether at least half of its first lines that are not ASCII are valid UTF-8.

        A line in another encoding seldom is, so a bad byte in such a file is damage.
        """
        valid_count = sum(map(is_valid_utf8, self.non_ascii_lines))
        return 0 < len(self.non_ascii_lines) <= 2 * valid_count

    @cached_property
    def _mark_bytes(self) -> int:
        with self._transcoded() as stream:
            return 3 * (stream.read(3) == codecs.BOM_UTF8)

    @property
    def size(self) -> int:
        """Of the text, if it is seekable."""
        return self.origin.size - self._mark_bytes

    @contextmanager
    def open(self, skip_bytes: int = 0) -> Iterator[io.BufferedIOBase]:
        """The text in UTF-8, without a byte order mark."""
        skip_bytes += self._mark_bytes
        with self._transcoded() as stream:
            if self.is_seekable:
                stream.seek(skip_bytes)
            else:
                while skip_bytes and (skipped := stream.read(min(skip_bytes, 1 << 20))):
                    skip_bytes -= len(skipped)
            yield stream

    @contextmanager
    def _transcoded(self) -> Iterator[io.BufferedIOBase]:
        with self.origin.open() as stream:
            if self._needs_converting:
                blocks = iter(lambda: stream.read(1 << 18), b"")
                yield io.BufferedReader(BlockFile(transcoded(blocks, self.encoding)))
            else:
                yield stream

    def head(self, size: int, skip_bytes: int = 0) -> bytes:
        with self.open(skip_bytes) as stream:
            return stream.read(size)


def open_as_text(origin: Origin, given_encoding: str | None) -> EncodedText:
    """Choose the encoding: that of a byte order mark, else the given one, else UTF-8.

    The mark comes first so that marked files can be read together with files that need --encoding.
    """
    head = origin.head(4)
    for mark, name in _MARKS.items():
        if head.startswith(mark):
            return EncodedText(origin, name, is_marked=True)
    if not given_encoding:
        return EncodedText(origin, UTF8, is_assumed=True)
    name = codecs.lookup(given_encoding).name.removesuffix("-sig")
    if name in ("utf-16", "utf-32"):
        # With no mark, the zero bytes of the first character show the byte order.
        name += "-be" if head.startswith(b"\0") else "-le"
    return EncodedText(origin, name)
