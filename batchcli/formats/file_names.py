"""The PATH of --output-file: the fields in it, such as {split}, and the format and compression that it names."""

import os
from string import Formatter

from batchcli.core.errors import OptionError
from batchcli.core.messages import flag, quoted
from batchcli.core.record import record
from batchcli.formats import FOLDER_FORMAT, FORMAT_OF_SUFFIX, FORMATS

STDOUT = "-"
FIELDS = ("split", "epoch", "rank", "batch", "partition", "fold")
_CODEC_OF_SUFFIX = {
    ".gz": "gzip",
    ".gzip": "gzip",
    ".zst": "zstd",
    ".zstd": "zstd",
    ".bz2": "bz2",
    ".xz": "xz",
}
# A vague suffix says too little about an input, but is enough to choose an output.
_FORMAT_OF_ANY_SUFFIX = FORMAT_OF_SUFFIX | {
    format.vague_suffix: format for format in FORMATS.values() if format.vague_suffix
}


def fields_in(path: str) -> set[str]:
    """Return the names of the fields in a path. Refuse an unknown field, a format spec and a stray brace."""
    try:
        fields = [
            (name, spec or conversion)
            for _, name, spec, conversion in Formatter().parse(path)
            if name is not None
        ]
    except ValueError:
        raise _bad_field(path) from None
    if any(name not in FIELDS or modifier for name, modifier in fields):
        raise _bad_field(path)
    return {name for name, _ in fields}


def _bad_field(path: str) -> OptionError:
    known = ", ".join(f"{{{name}}}" for name in FIELDS)
    return OptionError(
        f"{flag('--output-file')}: in {quoted(path)}, a field must be one of {known}",
        "for a brace in the name itself, write {{ or }}",
    )


def without_final_slash(path: str) -> str:
    """Return the name of the folders that a path with a final slash stands for."""
    return path.rstrip(f"/{os.sep}") or path


def fill_field(path: str, field: str, value: object) -> str:
    """Return a path with one of its fields filled in, and the others left as they are."""
    filled = ""
    for literal, name, *_ in Formatter().parse(path):
        filled += literal.replace("{", "{{").replace("}", "}}")
        if name is not None:
            filled += str(value) if name == field else f"{{{name}}}"
    return filled


def fixed_folder(path: str) -> str:
    """Return the deepest folder that holds all the files of a path, whatever its fields become."""
    fixed_start = ""
    for literal, field, *_ in Formatter().parse(path):
        fixed_start += literal
        if field:
            break
    return os.path.dirname(fixed_start) or os.curdir


@record
class FileEnding:
    """What the end of an output file's name says."""

    suffix: str  # under any suffix of compression; empty if it has a field in it
    format: str | None  # that the suffix names, if batchcli can write it
    codec: str | None


def parse_ending(path: str) -> FileEnding:
    """Return the suffix, the output format and the codec that a name such as data.csv.gz asks for."""
    if path.endswith(("/", os.sep)):
        return FileEnding("", FOLDER_FORMAT.name, None)
    stem, suffix = os.path.splitext(path.lower())
    codec = _CODEC_OF_SUFFIX.get(suffix)
    if codec:
        _, suffix = os.path.splitext(stem)
    format = _FORMAT_OF_ANY_SUFFIX.get(suffix)
    return FileEnding(
        "" if "{" in suffix else suffix, format.name if format and format.encoder else None, codec
    )


def is_named_like_a_file(path: str) -> bool:
    """Whether a path ends in the suffix of a table or of a compressed file."""
    ending = parse_ending(path)
    return ending.codec is not None or ending.suffix in _FORMAT_OF_ANY_SUFFIX
