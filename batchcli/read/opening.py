"""Recognises an input's compression and format, by its first bytes and else by its name."""

import re
import zipfile
from dataclasses import replace

from batchcli.core.budget import Budget
from batchcli.core.errors import InputError
from batchcli.core.messages import reason
from batchcli.formats.input_options import InputOptions
from batchcli.formats.reader import Part
from batchcli.formats.text.encodings import as_text
from batchcli.read.inputs import FORMAT_OF_SUFFIX, suffix_of
from batchcli.read.locator import Locator
from batchcli.runtime.storage.compression import DAMAGE, ZIP, codec_of, zip_members
from batchcli.runtime.storage.origin import Origin

_MOST_LAYERS = 3
_MAGIC = {
    "parquet": rb"PAR1[\x15\x19]",
    "arrow": rb"ARROW1\0\0|FEA1\0|\xff\xff\xff\xff",
    "npy": rb"\x93NUMPY",
    "xlsx": rb"\xd0\xcf\x11\xe0",
}
_NOT_TABLES = {
    rb"\x80[\x02-\x05]": "a pickle, which batchcli never loads; save the table as Parquet or CSV",
    rb"(?s).{257}ustar": "a tar archive; unpack it, and name the folder",
    rb"SQLite format 3\0": "an SQLite database; export the table as CSV",
    rb"\x89HDF": "an HDF5 file; save the table as Parquet or .npy",
    rb"(?i)\s*<(?:!doctype html|html|\?xml)": "HTML or XML; a download link may have led to a page, not the file",
    rb"version https://git-lfs": "a Git LFS pointer; run 'git lfs pull' to get the file",
}


def open_file(origin: Origin, options: InputOptions, locator: Locator, budget: Budget) -> Part:
    origin, suffix, format = _unwrap(origin, locator)
    head = origin.head(512)
    if not head:
        raise InputError(f"{origin.name}: the input is empty")
    by_content = format or next((it for it, magic in _MAGIC.items() if re.match(magic, head)), None)
    format = options.input_format or by_content or FORMAT_OF_SUFFIX.get(suffix)
    if not (options.input_format or by_content):
        for description in (it for magic, it in _NOT_TABLES.items() if re.match(magic, head)):
            raise InputError(f"{origin.name}: it is {description}")
    # The readers are imported late, because each one's library would slow every start.
    match format:
        case "parquet":
            from batchcli.formats.parquet import ParquetFile

            return ParquetFile(locator.unpacked(origin), options)
        case "arrow":
            from batchcli.formats.arrow import open_arrow

            return open_arrow(locator.unpacked(origin), options, budget)
        case "npy" | "npz":
            from batchcli.formats.npy import open_npy, open_npz

            return (open_npy if format == "npy" else open_npz)(locator.unpacked(origin), options, budget)
        case "xlsx" if by_content or options.input_format:
            from batchcli.formats.excel import open_workbook

            return open_workbook(locator.unpacked(origin), options, budget)
    return _open_text(origin, format, suffix, options)


def is_line_by_line(head: bytes, path: str, options: InputOptions) -> bool:
    """Whether these first bytes, and the name, leave it possible."""
    is_binary = codec_of(head) or any(re.match(it, head) for it in (*_MAGIC.values(), *_NOT_TABLES))
    return not is_binary and (options.input_format or FORMAT_OF_SUFFIX.get(suffix_of(path))) in (
        None,
        "csv",
        "tsv",
        "jsonl",
    )


def open_text(origin: Origin, options: InputOptions, may_be_one_document: bool) -> Part:
    """For the first lines of a stream, which `is_line_by_line`."""
    suffix = suffix_of(origin.path)
    format = options.input_format or FORMAT_OF_SUFFIX.get(suffix)
    return _open_text(
        origin, format, "" if suffix == ".json" and not may_be_one_document else suffix, options
    )


def _unwrap(origin: Origin, locator: Locator) -> tuple[Origin, str, str | None]:
    """The input under its compression, its suffix, and its format if it is one that lives in a zip archive."""
    suffix = suffix_of(origin.path)
    for _ in range(_MOST_LAYERS + 1):
        codec = codec_of(origin.head(16))
        if codec is None:
            return origin, suffix, None
        if codec == ZIP:
            origin = locator.unpacked(origin)
            members = _members(origin)
            if any(it.startswith("xl/workbook.") for it in members):
                return origin, suffix, "xlsx"
            if (
                members
                and all(it.endswith(".npy") for it in members)
                and (members[1:] or not origin.path.endswith(".zip"))
            ):
                return origin, suffix, "npz"
            suffix = suffix_of(members[0]) if members else suffix
        origin = replace(origin, layers=(*origin.layers, codec))
    raise InputError(f"{origin.name}: it is compressed more than the limit of {_MOST_LAYERS} times over")


def _members(origin: Origin) -> list[str]:
    with origin.open() as file:
        try:
            with zipfile.ZipFile(file) as archive:
                return zip_members(archive)
        except (*DAMAGE, ValueError, NotImplementedError) as error:
            raise InputError(
                f"{origin.name}: the zip archive is cut short or damaged ({reason(error)})"
            ) from error


def _open_text(origin: Origin, format: str | None, suffix: str, options: InputOptions) -> Part:
    source = as_text(origin, options.encoding)
    head = source.head(1 << 16)
    if b"\0" in head[:4096] and len(re.findall(rb"[\x00-\x08\x0e-\x19]", head)) > len(head) / 20:
        raise InputError(
            f"{origin.name}: it is neither text nor a known format; if it is text, name its --encoding"
        )
    if not options.input_format:
        if re.match(rb'\s*(?:\[\s*[{\]]|\{[ \t]*[\r\n]\s*")', head) and format not in ("csv", "tsv"):
            format = "json"
        elif re.match(rb'\s*\{\s*(?:"(?:[^"\\]|\\.)*"\s*:|\}\s*[\r\n])', head) and format != "jsonl":
            is_one_line = b"\n" not in (head.strip() if suffix == ".json" else head)
            format = (
                "json"
                if is_one_line
                else "jsonl"
                if format is None or head.splitlines()[0].endswith(b"}")
                else format
            )
        elif format is None and re.match(rb'\s*\[\s*[-0-9"][^\r\n]*,[^\r\n]*\]\s*\[', head):
            # Lists are no records, and that is worth an error. As CSV, they would be cut at their commas.
            format = "jsonl"
        elif suffix == ".json" or (format is None and re.match(rb"\s*\[\s*\[", head)):
            format = "json"
    if format in ("json", "jsonl"):
        from batchcli.formats.json.reader import JsonFile

        return JsonFile(source, format, options)
    from batchcli.formats.delimited.reader import DelimitedFile

    return DelimitedFile(source, "\t" if format == "tsv" else ",", options)
