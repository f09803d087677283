"""Finds the records that were not valid in their encoding, or that a dialect cannot cut."""

import codecs
import re
from functools import partial

import numpy as np
import pyarrow as pa

from batchcli.core import text
from batchcli.core.errors import InputError
from batchcli.core.messages import flag, quoted
from batchcli.formats.text.dialect import FILLER, STAND_IN
from batchcli.formats.text.encodings import UTF8, EncodedText, readable
from batchcli.formats.text.records import Fault, Records

# How much of a line is shown before its first character that is not ASCII.
_CONTEXT_CHARACTERS = 20
_HEAD_BYTES = 1 << 16


class UnknownEncodingError(InputError):
    """A file is not UTF-8, and nothing names its encoding."""


def check_encoding(source: EncodedText, fault: Fault, record: bytes) -> None:
    """Stop at a bad byte which shows that the whole file is in another encoding than UTF-8.

    Such a record is not malformed, so --rejects must not set it aside.
    """
    if fault.is_bad_byte and source.is_assumed and not source.has_shown_utf8:
        head = source.origin.head(_HEAD_BYTES)
        if b"\0" in head:
            suggestion = suggest_encoding(head, head)
        else:
            # The first line hints at the language. A stream's first rows may all have been ASCII.
            first_line = head.partition(b"\n")[0][:200]
            suggestion = suggest_encoding(
                b"\n".join([first_line, *(source.non_ascii_lines or [record])]), record
            )
        raise UnknownEncodingError(f"{source.origin.name}, line {fault.line}: {fault.cause}", suggestion)


def require_decodable(source: EncodedText, record: bytes, line: int) -> None:
    """Refuse a bad byte in a header, or in other text that --rejects can't set aside."""
    if fault := _encoding_fault(source.encoding, record, line):
        check_encoding(source, fault, record)
        raise InputError(f"{source.origin.name}, line {fault.line}: {fault.cause}")


def suggest_encoding(sample: bytes, record: bytes) -> str:
    """Ask for --encoding, with chardet's guess for the sample and the record as it would then read."""
    import chardet

    request = f"pass the file's {flag('--encoding')}"
    guess = chardet.detect(sample, prefer_superset=True)["encoding"]
    if guess is None or (encoding := codecs.lookup(guess).name) in (UTF8, "ascii"):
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


def undecodable(records: Records, encoding: str) -> dict[int, Fault]:
    """The records that were not valid in their encoding, and so are not valid UTF-8 now."""
    data = text.bytes_of(records.text)
    if data.max(initial=0) < 0x80:
        return {}
    try:
        text.check_utf8(records.text)
    except pa.ArrowInvalid:
        raw = records.text.view(pa.large_binary()).to_pylist()
        faults = map(partial(_encoding_fault, encoding), raw, records.lines.tolist())
        return {at: fault for at, fault in enumerate(faults) if fault}
    return {}


def _encoding_fault(encoding: str, record: bytes, line: int) -> Fault | None:
    try:
        record.decode()
    except UnicodeDecodeError as error:
        line += len(record[: error.start + 1].splitlines()) - 1
        byte = ord(readable(record[error.start : error.start + 3], encoding)[0]) & 0xFF
        return Fault(line, f"byte 0x{byte:02x} is not valid {encoding.upper()}", is_bad_byte=True)
    return None


def holding_stand_ins(records: Records) -> dict[int, Fault]:
    """With a delimiter of several characters, those that hold a byte which is to stand for it."""
    data, starts, _ = records.layout()
    found = (
        np.searchsorted(starts, text.true_positions((data == STAND_IN) | (data == FILLER)), side="right") - 1
    )
    cause = "the control characters 0x1e and 0x1f can't be read beside a delimiter of several characters"
    return {at: Fault(int(records.lines[at]), cause) for at in np.unique(found).tolist()}
