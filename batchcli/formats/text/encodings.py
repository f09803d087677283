"""Finds a text input's encoding, and reads it as UTF-8."""

import codecs
import io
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
_HEAD_BYTES = 1 << 16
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


@record
class EncodedText:
    origin: Origin
    encoding: str
    is_settled: bool = True  # false while nothing but ASCII has been seen

    @property
    def is_seekable(self) -> bool:
        return self.encoding == UTF8 and not self.origin.layers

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
            blocks = iter(lambda: stream.read(1 << 18), b"")
            yield (
                stream
                if self.encoding == UTF8
                else io.BufferedReader(BlockFile(transcoded(blocks, self.encoding)))
            )

    def head(self, size: int, skip_bytes: int = 0) -> bytes:
        with self.open(skip_bytes) as stream:
            return stream.read(size)


def as_text(origin: Origin, encoding: str | None) -> EncodedText:
    head = origin.head(_HEAD_BYTES)
    marked = next((name for mark, name in _MARKS.items() if head.startswith(mark)), None)
    if not marked and b"\0" in head:
        from batchcli.formats.text.legacy_encodings import utf16_by_nuls

        marked = utf16_by_nuls(head)
    if encoding:
        name = codecs.lookup(encoding).name.removesuffix("-sig")
        if name in ("utf-16", "utf-32"):
            name = marked if marked and marked.startswith(name) else f"{name}-le"
        return EncodedText(origin, name)
    if marked:
        return EncodedText(origin, marked)
    try:
        # The last character may be cut in two.
        head[
            : max(head.rfind(b"\n"), head.rfind(b"\r"), 0) or None if len(head) == _HEAD_BYTES else None
        ].decode()
    except UnicodeDecodeError:
        return settled(origin)
    return EncodedText(origin, UTF8, is_settled=False)


def settled(origin: Origin) -> EncodedText:
    """For a file with a byte that is not UTF-8."""
    from batchcli.formats.text.legacy_encodings import guess_encoding

    with origin.open() as stream:
        return EncodedText(origin, guess_encoding(stream) or UTF8)
