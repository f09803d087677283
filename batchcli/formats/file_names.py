"""The PATH of --output-file: its fields, and the format that it names."""

import os
from string import Formatter

from batchcli.core.errors import OptionError
from batchcli.core.messages import flag, quoted
from batchcli.formats import FORMAT_OF_SUFFIX

STDOUT = "-"
FIELDS = ("split", "epoch", "rank", "batch", "partition")
_CODECS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2", ".xz": "xz"}


def fields_in(path: str) -> set[str]:
    known = ", ".join(f"{{{it}}}" for it in FIELDS)
    try:
        parts = [it[1:] for it in Formatter().parse(path) if it[1] is not None]
    except ValueError:
        parts = [(None, None, None)]
    if any(name not in FIELDS or any(rest) for name, *rest in parts):
        raise OptionError(
            f"{flag('--output-file')}: in {quoted(path)}, a field must be one of {known}",
            "write a brace twice to mean it",
        )
    return {str(name) for name, *_ in parts}


def fixed_folder(path: str) -> str:
    """The deepest folder that holds all of its files."""
    start = ""
    for literal, field, *_ in Formatter().parse(path):
        start += literal
        if field:
            break
    return os.path.dirname(start) or os.curdir


def named_by(path: str) -> tuple[str, str | None, str | None]:
    """Its suffix, less any that says the compression; the format that this names; and that compression."""
    stem, suffix = os.path.splitext(path.lower())
    if codec := _CODECS.get(suffix):
        suffix = os.path.splitext(stem)[1]
    format = FORMAT_OF_SUFFIX.get(suffix)
    name = "lines" if suffix == ".txt" else format.name if format and format.encoder else None
    return "" if "{" in suffix else suffix, name, codec


def is_named_like_a_file(path: str) -> bool:
    """Whether a path ends in the suffix of a table or of a compressed file."""
    suffix, format, codec = named_by(path)
    return bool(format or codec or suffix in FORMAT_OF_SUFFIX or suffix == ".json")
