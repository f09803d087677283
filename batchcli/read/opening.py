"""Opens an input: recognises its compression and its format, by its first bytes and else by its name."""

import re
from dataclasses import replace
from functools import partial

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
from batchcli.read.entry import Entry, suffix_of
from batchcli.read.locator import Locator, open_archive
from batchcli.runtime.storage.compression import ZIP, codec_of, zip_members
from batchcli.runtime.storage.origin import Origin

# An input may be compressed so many times over, as a.csv.gz.zip is twice.
MOST_LAYERS = 3
_HEAD_BYTES = 1 << 16
# The first bytes of files that users take for tables, each with what to say about it.
_NOT_TABLES = {
    rb"\x80[\x02-\x05]": "a pickle, which batchcli never loads; save the table as Parquet or CSV",
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|fLaC\0|OggS\0|(?s:RIFF.{4})(?:WAVE|WEBP)": "an image or a sound; name its folder",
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


def open_entry(
    entry: Entry, origin: Origin, options: InputOptions, locator: Locator, context: Context
) -> Reader:
    """Return a reader for one entry: a file of a Delta table, a shard folder, a folder of files, or any other file."""
    if entry.delta_table:
        from batchcli.formats.parquet import ParquetFile

        file = ParquetFile("parquet", origin, options, context)
        file.take_types_of([field for field, _ in entry.delta_columns])
        return file
    if options.named_format and options.named_format.is_table_folder:
        raise InputError(f"{entry.argument}: it is not a Delta table, which is a folder with a _delta_log")
    if entry.is_file_folder:
        from batchcli.read.file_folder import DocumentFolder, FileFolder

        kind = DocumentFolder if options.reads_documents and options.input_format else FileFolder
        return kind(entry.path, options, partial(open_file, locator=locator, context=context))
    if options.named_format and options.named_format.is_folder and not options.reads_documents:
        raise InputError(
            f"{entry.argument}: {flag('--input-format files')} reads only local folders, "
            f"and with {flag('--tokenizer')}, text files"
        )
    if entry.shard_folder:
        from batchcli.read.shard_reader import ShardFolderInput

        return ShardFolderInput(entry.shard_folder, entry.path, options, context.tuning)
    return open_file(origin, options, locator, context)


def open_file(origin: Origin, options: InputOptions, locator: Locator, context: Context) -> Reader:
    """Return a reader for a file, in the format that --input-format, its first bytes or else its name says."""
    origin, suffix, zipped_format = _find_compression(origin, locator)
    head = origin.head(512)
    if not head:
        raise InputError(f"{origin.name}: the input is empty")
    format, is_certain = _recognize_file(head, suffix, options.named_format or zipped_format)
    if not is_certain and (description := _describe_non_table(head)):
        raise InputError(f"{origin.name}: it is {description}")
    if not format or format.is_text or format.is_folder or (format.may_be_text and not is_certain):
        return _open_text(open_as_text(origin, options.encoding), format, suffix, options, context)
    reader: Reader = format.load("reader")(format.name, locator.decompress(origin), options, context)
    return reader


def _recognize_file(head: bytes, suffix: str, known_format: Format | None) -> tuple[Format | None, bool]:
    """Return the format that a file's first bytes or else its suffix say, and whether that format is certain."""
    if certain_format := known_format or _find_format_by_magic(head):
        return certain_format, True
    format = FORMAT_OF_SUFFIX.get(suffix)
    if format and format.is_token_file:
        # Token ids may begin with any bytes, so the suffix decides, unless the file looks like text.
        return (None, False) if _looks_like_text(head) else (format, True)
    return format, False


def is_sparse_file(entry: Entry, origin: Origin, options: InputOptions, locator: Locator) -> bool:
    """Whether `open_entry` would read an entry as LIBSVM. This looks only at its name and its first bytes."""
    if entry.delta_table or entry.is_file_folder or entry.shard_folder:
        return False
    origin, suffix, zipped_format = _find_compression(origin, locator)
    named, _ = _recognize_file(origin.head(512), suffix, options.named_format or zipped_format)
    if named and not named.is_sparse:
        return False
    head = open_as_text(origin, options.encoding).head(_HEAD_BYTES)
    format, _ = choose_text_format(head, len(head) < _HEAD_BYTES, named, suffix, options)
    return format.is_sparse


def may_be_line_by_line(head: bytes, path: str, options: InputOptions) -> bool:
    """Whether a stream may be text that can be read as its lines arrive, going by its first bytes and its name."""
    if codec_of(head) or _find_format_by_magic(head) or _describe_non_table(head):
        return False
    named = _find_format_by_name(path, options)
    if not named and options.joins_tokens and suffix_of(path) in (".txt", ".md"):
        return False
    return not named or named.is_line_by_line


def open_stream_head(
    source: EncodedText, options: InputOptions, may_be_one_document: bool, context: Context
) -> Reader:
    """Open the first lines of a stream for which `may_be_line_by_line` holds."""
    path = source.origin.path
    suffix = suffix_of(path)
    if suffix == ".json" and not may_be_one_document:
        suffix = ""
    return _open_text(source, _find_format_by_name(path, options), suffix, options, context)


def _looks_like_text(head: bytes) -> bool:
    """Whether a file's first bytes have a byte order mark or no control character. Token ids have many of those."""
    has_mark = re.match(rb"\xff\xfe|\xfe\xff", head)
    return bool(has_mark) or not re.search(rb"[\x00-\x08\x0e-\x19]", head)


def _find_format_by_magic(head: bytes) -> Format | None:
    for format in FORMATS.values():
        if format.magic and re.match(format.magic, head):
            return format
    return None


def _find_format_by_name(path: str, options: InputOptions) -> Format | None:
    return options.named_format or FORMAT_OF_SUFFIX.get(suffix_of(path))


def _describe_non_table(head: bytes) -> str | None:
    """Say what kind of file starts with these bytes, if it is a known kind that can't be read."""
    for magic, description in _NOT_TABLES.items():
        if re.match(magic, head):
            return description
    return None


def _find_compression(origin: Origin, locator: Locator) -> tuple[Origin, str, Format | None]:
    """Return the input with its layers of compression, and the suffix of the file inside them.

    The third result is the input's format if that is one whose files are zip archives, as npz and xlsx files are.
    """
    suffix = suffix_of(origin.path)
    for _ in range(MOST_LAYERS + 1):
        codec = codec_of(origin.head(16))
        if codec is None:
            return origin, suffix, None
        if codec == ZIP:
            origin = locator.decompress(origin)
            with open_archive(origin) as archive:
                members = zip_members(archive)
            for format in FORMATS.values():
                if format.matches_zip and format.matches_zip(members, origin.path):
                    return origin, suffix, format
            if members:
                suffix = suffix_of(members[0])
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
    if is_guess and format.has_passages:
        message = f"reading it as running text; {flag('--input-format lines')} makes each line a document"
        reader.notes.append(Note(message))
    elif is_guess:
        reader.notes.append(Note.guess(f"reading it as {format.name}", flag("--input-format")))
    if is_guess and format.name == "lines" and options.reads_documents:
        message = f"each line is one document, without its line break; {flag('--input-format files')} keeps files whole"
        reader.notes.append(Note(message))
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
    """Refuse a text format that would pass for delimited text, going by its suffix or its first bytes."""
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
