"""Recognises an input's compression and format, by its first bytes and else by its name."""

import re
from dataclasses import replace

from batchcli.core.context import Context
from batchcli.core.errors import InputError
from batchcli.core.messages import flag
from batchcli.formats import FORMAT_OF_SUFFIX, FORMATS, Format
from batchcli.formats.input_options import InputOptions
from batchcli.formats.reader import Note, Reader
from batchcli.formats.recognition import choose_text_format
from batchcli.formats.text.encodings import (
    EncodedText,
    UnknownEncodingError,
    is_valid_utf8,
    open_as_text,
    suggest_encoding,
)
from batchcli.read.archives import opened_archive
from batchcli.read.entry import suffix_of
from batchcli.read.locator import Locator
from batchcli.runtime.storage.compression import ZIP, codec_of, zip_members
from batchcli.runtime.storage.origin import Origin

MOST_LAYERS = 3
_HEAD_BYTES = 1 << 16
_NOT_TABLES = {
    rb"\x80[\x02-\x05]": "a pickle, which batchcli never loads; save the table as Parquet or CSV",
    rb"(?s).{257}ustar": "a tar archive; unpack it, and name the folder",
    rb"SQLite format 3\0": "an SQLite database; export the table as CSV",
    rb"\x89HDF": "an HDF5 file; save the table as Parquet or .npy",
    rb"(?i)\s*<(?:!doctype html|html|\?xml)": "HTML or XML; a download link may have led to a page, not the file",
    rb"version https://git-lfs": "a Git LFS pointer; run 'git lfs pull' to get the file",
    rb"(?s)<stata_dta>|[\x66-\x73][\x01\x02]\x01\0": "a Stata file; export the table as CSV",
    rb"\$FL[23]@\(#\)|(?s:.{40})ASCII SPSS PORT FILE": "an SPSS file; export the table as CSV",
    rb"\0{12}\xc2\xea\x81\x60|HEADER RECORD\*{3}": "a SAS file; export the table as CSV",
}
_CONLL = "CoNLL, whose blank lines end sentences; convert it to JSON Lines with one sentence a line"
_TIME_SERIES = "a .ts or .tsf file of time series; convert it to JSON Lines with one series a line"
# Text formats that would pass for delimited text, and lose their structure. Each has its suffixes and a pattern.
_MISLEADING_TEXT = {
    _CONLL: (
        ".conll .conllu .conllx .conllup .iob .iob2",
        rb"\s*-DOCSTART-\s|# (?:sent_id|newdoc id|global\.columns) =",
    ),
    _TIME_SERIES: (".ts .tsf", rb"(?i)(?:[#%][^\n]*\n|\s)*+@problemName\s"),
}


def open_file(origin: Origin, options: InputOptions, locator: Locator, context: Context) -> Reader:
    origin, suffix, in_zip = _unwrap(origin, locator)
    head = origin.head(512)
    if not head:
        raise InputError(f"{origin.name}: the input is empty")
    certain = options.named_format or in_zip or _by_magic(head)
    for description in (it for magic, it in _NOT_TABLES.items() if not certain and re.match(magic, head)):
        raise InputError(f"{origin.name}: it is {description}")
    format = certain or FORMAT_OF_SUFFIX.get(suffix)
    if not format or format.is_text or (format.may_be_text and not certain):
        source = open_as_text(origin, options.encoding)
        return _open_text(source, format, suffix, options, context)
    reader: Reader = format.load("reader")(format.name, locator.unpacked(origin), options, context)
    return reader


def is_line_by_line(head: bytes, path: str, options: InputOptions) -> bool:
    """Whether these first bytes, and the name, leave it possible."""
    is_binary = codec_of(head) or _by_magic(head) or any(re.match(it, head) for it in _NOT_TABLES)
    named = _by_name(path, options)
    return not is_binary and (not named or named.is_line_by_line)


def open_stream_head(
    source: EncodedText, options: InputOptions, may_be_one_document: bool, context: Context
) -> Reader:
    """Open the first lines of a stream for which `is_line_by_line` holds."""
    suffix = suffix_of(source.origin.path)
    if suffix == ".json" and not may_be_one_document:
        suffix = ""
    named = _by_name(source.origin.path, options)
    return _open_text(source, named, suffix, options, context)


def _by_magic(head: bytes) -> Format | None:
    return next((it for it in FORMATS.values() if it.magic and re.match(it.magic, head)), None)


def _by_name(path: str, options: InputOptions) -> Format | None:
    return options.named_format or FORMAT_OF_SUFFIX.get(suffix_of(path))


def _unwrap(origin: Origin, locator: Locator) -> tuple[Origin, str, Format | None]:
    """The input under its compression, its suffix, and its format if it is one that lives in a zip archive."""
    suffix = suffix_of(origin.path)
    for _ in range(MOST_LAYERS + 1):
        codec = codec_of(origin.head(16))
        if codec is None:
            return origin, suffix, None
        if codec == ZIP:
            origin = locator.unpacked(origin)
            with opened_archive(origin) as archive:
                members = zip_members(archive)
            for format in (
                it for it in FORMATS.values() if it.matches_zip and it.matches_zip(members, origin.path)
            ):
                return origin, suffix, format
            suffix = suffix_of(members[0]) if members else suffix
        origin = replace(origin, layers=(*origin.layers, codec))
    raise InputError(f"{origin.name}: it is compressed more than the limit of {MOST_LAYERS} times over")


def _open_text(
    source: EncodedText, named: Format | None, suffix: str, options: InputOptions, context: Context
) -> Reader:
    """Choose among the text formats and open the reader. `named` is what the name or an option says."""
    head = source.head(_HEAD_BYTES)
    _check_is_text(source, head)
    if not options.input_format:
        _refuse_misleading_text(source.origin.name, head, suffix)
    format, is_guess = choose_text_format(head, len(head) < _HEAD_BYTES, named, suffix, options)
    reader: Reader = format.load("reader")(format.name, source, options, context)
    reader.encoding = source.encoding
    if is_guess:
        reader.notes.append(Note.guess(f"reading it as {format.name}", flag("--input-format")))
    if _looks_like_utf8_instead(source):
        message = (
            f"it is valid UTF-8, but is read as {source.encoding}, as {flag('--encoding')} says; "
            "to read files in several encodings together, convert them to UTF-8 first"
        )
        reader.notes.append(Note(message, is_warning=True))
    return reader


def _check_is_text(source: EncodedText, head: bytes) -> None:
    """Refuse binary data, and UTF-16 or UTF-32 with no byte order mark, whose zero bytes are valid UTF-8."""
    control_count = len(re.findall(rb"[\x00-\x08\x0e-\x19]", head)) if b"\0" in head[:4096] else 0
    if control_count <= len(head) / 20:
        return
    problem = f"{source.origin.name}, line 1: it is neither {source.encoding.upper()} text nor a known format"
    if source.is_assumed:
        raise UnknownEncodingError(problem, f"if it is text, {suggest_encoding(head, head)}")
    raise InputError(problem, "" if source.is_marked else f"{flag('--encoding')} names another encoding")


def _refuse_misleading_text(name: str, head: bytes, suffix: str) -> None:
    for description, (suffixes, pattern) in _MISLEADING_TEXT.items():
        if suffix in suffixes.split() or re.match(pattern, head):
            raise InputError(f"{name}: it is {description}")


def _looks_like_utf8_instead(source: EncodedText) -> bool:
    """Whether a file that is read in a code page starts with UTF-8 that is not just ASCII."""
    if source.encoding.startswith("utf-") or source.is_converted:
        return False
    head = source.origin.head(_HEAD_BYTES)
    if len(head) == _HEAD_BYTES:
        head = head.rpartition(b"\n")[0]
    return not head.isascii() and is_valid_utf8(head)
