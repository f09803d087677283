"""The Input options."""

import codecs
from dataclasses import dataclass

from batchcli.core.errors import OptionError
from batchcli.core.messages import quoted
from batchcli.core.options import check_choice, check_range, check_text

INPUT_FORMATS = ("csv", "tsv", "parquet", "jsonl", "json", "arrow", "npy", "npz", "xlsx")
QUOTINGS = ("standard", "none")
DECIMAL_MARKS = (".", ",")
# A space stands for any run of spaces and tabs.
DELIMITER_NAMES = {
    "tab": "\t",
    "\\t": "\t",
    "space": " ",
    "whitespace": " ",
    "comma": ",",
    "semicolon": ";",
    "pipe": "|",
}
COLUMN_TYPES = ("text", "int", "float", "bool", "date", "timestamp", "timestamptz")
_TYPE_ALIASES = {
    **dict.fromkeys(["str", "string"], "text"),
    **dict.fromkeys(["integer", "int64"], "int"),
    **dict.fromkeys(["float64", "double"], "float"),
    "boolean": "bool",
    "datetime": "timestamp",
}


@dataclass(frozen=True)
class InputOptions:
    """What to read, and which columns to use."""

    inputs: tuple[str, ...]
    label: tuple[str, ...] = ()
    features: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    labels_file: str | None = None
    on: str | None = None
    input_format: str | None = None
    delimiter: str | None = None
    encoding: str | None = None
    header: bool | None = None
    names: tuple[str, ...] = ()
    skip_rows: int | None = None
    quoting: str | None = None
    decimal: str | None = None
    sheet: str | None = None
    types: tuple[str, ...] = ()
    na_values: tuple[str, ...] = ()
    trim: bool | None = None
    rejects: str | None = None

    def __post_init__(self) -> None:
        check_text(self)
        if not self.inputs:
            raise OptionError("give an input: a file, a folder, a glob, or - for standard input")
        if [*self.inputs, self.labels_file].count("-") > 1:
            raise OptionError("standard input (-) can be read only once")
        if self.on is not None and self.labels_file is None:
            raise OptionError("--on needs --labels-file: it names the key by which the two are matched")
        if self.rejects in ("", "-"):
            raise OptionError("--rejects needs a file: stdout carries only batches")
        check_choice("--input-format", self.input_format, INPUT_FORMATS)
        check_choice("--quoting", self.quoting, QUOTINGS)
        check_range("--skip-rows", self.skip_rows, 0)
        if self.decimal not in (None, *DECIMAL_MARKS):
            raise OptionError(f"--decimal must be '.' or ',', not {quoted(self.decimal)}")
        mark = self.delimiter_character
        if mark is not None and not (len(mark) == 1 and mark.isascii() and mark not in '"\r\n\0'):
            raise OptionError(f"--delimiter must be tab, space or one ASCII character, not {quoted(mark)}")
        try:
            b"\0\0\0\0".decode(self.encoding or "utf-8", "ignore")
            codecs.getincrementaldecoder(self.encoding or "utf-8")
        except (LookupError, ValueError):
            raise OptionError(f"--encoding: {quoted(self.encoding)} is not a known text encoding") from None
        self.column_types()

    @property
    def delimiter_character(self) -> str | None:
        if self.delimiter is None:
            return {"tsv": "\t"}.get(self.input_format or "")
        return DELIMITER_NAMES.get(self.delimiter.lower(), self.delimiter)

    def column_types(self) -> list[tuple[str, str]]:
        """Each column that `types` mentions, as it was typed, with one of COLUMN_TYPES."""
        pairs = []
        for entries in self.types:
            # A column's name may hold a comma.
            for entry in entries.split(",") if entries.count("=") > 1 else [entries]:
                column, equals, name = entry.rpartition("=")
                if not equals:
                    raise OptionError(f"--types takes COL=TYPE, not {quoted(entry)}")
                name = _TYPE_ALIASES.get(name.strip().lower(), name.strip().lower())
                check_choice("a type in --types", name, COLUMN_TYPES)
                pairs.append((column, name))
        return pairs
