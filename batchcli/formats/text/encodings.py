"""Reads a text input as UTF-8, from the encoding that its byte order mark or --encoding names.

An encoding is never guessed, because a few words read plausibly in many code pages. An error only suggests one.
"""

import codecs
import io
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial

import pyarrow as pa

from batchcli.core import text
from batchcli.core.errors import InputError
from batchcli.core.messages import flag, quoted
from batchcli.core.record import record
from batchcli.formats.text.records import Fault, Records
from batchcli.runtime.storage.compression import BlockFile
from batchcli.runtime.storage.origin import Origin

UTF8 = "utf-8"
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: UTF8,
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_SAMPLE_BYTES = 1 << 15
_HEAD_BYTES = 1 << 16
# How much of a line a message shows before the first character that is not ASCII.
_CONTEXT_CHARACTERS = 20
_KEEP_BAD_BYTES = "batchcli-keep"


class UnknownEncodingError(InputError):
    """A file is not UTF-8, and nothing names its encoding."""


def _keep_bad_bytes(error: UnicodeError) -> tuple[str, int]:
    """Decode each bad byte as a lone surrogate. That is still invalid in UTF-8, so the scan finds its record."""
    assert isinstance(error, UnicodeDecodeError)
    return "".join(chr(0xDC00 + byte) for byte in error.object[error.start : error.end]), error.end


codecs.register_error(_KEEP_BAD_BYTES, _keep_bad_bytes)


def convert_to_utf8(blocks: Iterable[bytes], encoding: str) -> Iterator[bytes]:
    """Convert blocks of text from `encoding` to UTF-8. No block of the result is empty."""
    decoded = codecs.iterdecode(blocks, encoding, _KEEP_BAD_BYTES)
    return (block.encode(errors="surrogatepass") for block in decoded)


def decode_with_bad_bytes(data: bytes, encoding: str) -> str:
    """Decode bytes from `EncodedText.open`. A byte XX that was invalid in the file's `encoding` becomes U+DCXX."""
    return data.decode(errors="surrogateescape" if encoding == UTF8 else "surrogatepass")


def is_valid_utf8(data: bytes) -> bool:
    return len(data.decode(errors="ignore").encode()) == len(data)


@record
class EncodedText:
    """A text input and its encoding."""

    origin: Origin
    encoding: str
    is_marked: bool = False  # whether a byte order mark names the encoding
    is_assumed: bool = False  # whether the text is taken for UTF-8 because nothing names an encoding
    is_converted: bool = False  # whether `origin` holds the text in UTF-8 already, as a stream's head does

    @property
    def _needs_converting(self) -> bool:
        return self.encoding != UTF8 and not self.is_converted

    @property
    def is_seekable(self) -> bool:
        """Whether the text can be read from any offset without reading what comes before."""
        return not self._needs_converting and not self.origin.layers

    @property
    def size(self) -> int:
        """The number of bytes in the text, which is known only if `is_seekable`."""
        return self.origin.size - self._mark_bytes

    @cached_property
    def _mark_bytes(self) -> int:
        with self._open_as_utf8() as stream:
            return 3 if stream.read(3) == codecs.BOM_UTF8 else 0

    @cached_property
    def non_ascii_lines(self) -> list[bytes]:
        """The first lines that are not ASCII, each from shortly before its first byte above 127."""
        lines: list[bytes] = []
        with self.origin.open() as stream:
            while sum(map(len, lines)) < _SAMPLE_BYTES:
                block = stream.read(1 << 16) + stream.readline(1 << 20)
                if not block:
                    break
                if not block.isascii():
                    lines += re.findall(rb"[\t -~]{0,20}[\x80-\xff][^\r\n]*", block)
        return lines

    @cached_property
    def has_shown_utf8(self) -> bool:
        """Whether at least half of the first lines that are not ASCII are valid UTF-8.

        A line in another encoding is seldom valid UTF-8, so a bad byte in such a file is damage.
        """
        valid_count = sum(map(is_valid_utf8, self.non_ascii_lines))
        return 0 < len(self.non_ascii_lines) <= 2 * valid_count

    @contextmanager
    def open(self, skip_bytes: int = 0) -> Iterator[io.BufferedIOBase]:
        """Open the text as UTF-8 without a byte order mark, at an offset of `skip_bytes`."""
        skip_bytes += self._mark_bytes
        with self._open_as_utf8() as stream:
            if self.is_seekable:
                stream.seek(skip_bytes)
            else:
                _read_past(stream, skip_bytes)
            yield stream

    @contextmanager
    def _open_as_utf8(self) -> Iterator[io.BufferedIOBase]:
        with self.origin.open() as stream:
            if self._needs_converting:
                blocks = iter(partial(stream.read, 1 << 18), b"")
                yield io.BufferedReader(BlockFile(convert_to_utf8(blocks, self.encoding)))
            else:
                yield stream

    def head(self, size: int, skip_bytes: int = 0) -> bytes:
        """Return up to `size` bytes of the text in UTF-8, from an offset of `skip_bytes`."""
        with self.open(skip_bytes) as stream:
            return stream.read(size)


def _read_past(stream: io.BufferedIOBase, size: int) -> None:
    while size:
        skipped = stream.read(min(size, 1 << 20))
        if not skipped:
            return
        size -= len(skipped)


def open_as_text(origin: Origin, given_encoding: str | None) -> EncodedText:
    """Choose the encoding: that of a byte order mark, else the given one, else UTF-8.

    The mark comes first so that marked files can be read together with files that need --encoding.
    """
    head = origin.head(4)
    for mark, name in _BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return EncodedText(origin, name, is_marked=True)
    if not given_encoding:
        return EncodedText(origin, UTF8, is_assumed=True)
    name = codecs.lookup(given_encoding).name.removesuffix("-sig")
    if name in ("utf-16", "utf-32"):
        # With no mark, the zero bytes of the first character show the byte order.
        name += "-be" if head.startswith(b"\0") else "-le"
    return EncodedText(origin, name)


def find_undecodable(records: Records, encoding: str) -> dict[int, Fault]:
    """Return a fault, by position, for each record that was not valid in the file's encoding."""
    if text.bytes_of(records.text).max(initial=0) < 0x80:
        return {}
    try:
        text.check_utf8(records.text)
    except pa.ArrowInvalid:
        as_bytes = records.text.view(pa.large_binary()).to_pylist()
        faults = map(partial(_find_bad_byte, encoding), as_bytes, records.lines.tolist())
        return {position: fault for position, fault in enumerate(faults) if fault}
    return {}


def _find_bad_byte(encoding: str, record: bytes, line: int) -> Fault | None:
    try:
        record.decode()
    except UnicodeDecodeError as error:
        line += len(record[: error.start + 1].splitlines()) - 1
        byte = ord(decode_with_bad_bytes(record[error.start : error.start + 3], encoding)[0]) & 0xFF
        return Fault(line, f"byte 0x{byte:02x} is not valid {encoding.upper()}", is_bad_byte=True)
    return None


def require_decodable(source: EncodedText, record: bytes, line: int) -> None:
    """Refuse a bad byte in a header, or in other text that --rejects can't set aside."""
    if fault := _find_bad_byte(source.encoding, record, line):
        check_encoding(source, fault, record)
        raise InputError(f"{source.origin.name}, line {fault.line}: {fault.cause}")


def check_encoding(source: EncodedText, fault: Fault, record: bytes) -> None:
    """Stop at a bad byte which shows that the whole file is in another encoding than UTF-8.

    Such a record is not malformed, so --rejects must not set it aside.
    """
    if not (fault.is_bad_byte and source.is_assumed) or source.has_shown_utf8:
        return
    head = source.origin.head(_HEAD_BYTES)
    if b"\0" in head:
        suggestion = suggest_encoding(head, head)
    else:
        # The first line hints at the language. A stream's first rows may all have been ASCII.
        first_line = head.partition(b"\n")[0][:200]
        sample = b"\n".join([first_line, *(source.non_ascii_lines or [record])])
        suggestion = suggest_encoding(sample, record)
    raise UnknownEncodingError(f"{source.origin.name}, line {fault.line}: {fault.cause}", suggestion)


def suggest_encoding(sample: bytes, record: bytes) -> str:
    """Return a request for --encoding, with chardet's guess for the sample and the record as it would then read."""
    import chardet

    request = f"pass the file's {flag('--encoding')}"
    guess = chardet.detect(sample, prefer_superset=True)["encoding"]
    encoding = codecs.lookup(guess).name if guess else UTF8
    if encoding in (UTF8, "ascii"):
        return request
    lines = record.decode(encoding, errors="replace").splitlines()
    is_wide = b"\0" in record
    if is_wide:
        # Lines of UTF-16 can't be told apart before they are decoded, so the record is the file's start.
        lines = lines[:1]
    line = next((line for line in lines if not line.isascii()), lines[0])
    first_foreign = re.search(r"[^\0-\x7f]", line)
    if first_foreign and first_foreign.start() > _CONTEXT_CHARACTERS:
        line = "..." + line[first_foreign.start() - _CONTEXT_CHARACTERS :]
    which = "the first line" if is_wide else "the line"
    return f"{request}. With {flag('--encoding', encoding)}, {which} reads {quoted(line)}"
