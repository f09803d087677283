"""The Input options."""

import codecs
from dataclasses import dataclass

from batchcli.core.errors import OptionError
from batchcli.core.messages import flag, quoted
from batchcli.core.options import Options, Takes, check_choice, option, refuse
from batchcli.formats import FORMATS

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
class InputOptions(Options):
    """What to read, and which columns to use."""

    heading = "Input options"

    inputs: tuple[str, ...]
    label: tuple[str, ...] = option(
        "COLS", "Label columns. None is ever guessed.", (), short="-l", takes=Takes.INTEGER
    )
    features: tuple[str, ...] = option(
        "COLS",
        "Feature columns, in this order. Default: every column but the labels.",
        (),
        takes=Takes.INTEGER,
    )
    exclude: tuple[str, ...] = option("COLS", "Columns to leave out.", (), takes=Takes.INTEGER | Takes.SET)
    labels_file: str | None = option(
        "FILE",
        "Take labels from a second table: all its columns, unless --label names some.",
        is_path=True,
        needs_all_rows=True,
    )
    on: str | None = option(
        "KEY", "Match labels to rows by this column. Default: by position.", takes=Takes.INTEGER
    )
    input_format: str | None = option(
        "NAME", f"{', '.join(FORMATS)}. Default: detected.", choices=list(FORMATS)
    )
    delimiter: str | None = option(
        "CHAR", "One character, tab, or space for any run of whitespace. Default: detected.", short="-d"
    )
    encoding: str | None = option("NAME", "Such as utf-8, gb18030 or cp1252. Default: detected.")
    header: bool | None = option(None, "Whether the first row names the columns. Default: detected.")
    names: tuple[str, ...] = option("NAMES", "Names for the columns, in order.", (), takes=Takes.INTEGER)
    skip_rows: int | None = option(
        "N", "Lines to skip above the table. Default: titles and comments are detected."
    )
    quoting: str | None = option(
        "RULE",
        "standard, or none where a quote is just a character. Default: standard; detected in TSV.",
        choices=("standard", "none"),
    )
    decimal: str | None = option("MARK", "The decimal mark: . or ,. Default: detected.")
    sheet: str | None = option(
        "NAME",
        "A workbook's sheet, or arrays of an npz file. Default: the first sheet; all arrays.",
        takes=Takes.INTEGER,
    )
    types: tuple[str, ...] = option(
        "COL=TYPE", f"Read columns as {', '.join(COLUMN_TYPES)}.", (), takes=Takes.TYPE | Takes.MAPPING
    )
    na_values: tuple[str, ...] = option(
        "CELLS",
        "More cells to read as null, in any column: -999,unknown.",
        (),
        takes=Takes.NUMBER | Takes.SET,
    )
    trim: bool | None = option(
        None, "Strip the spaces around text. Default: only if the whole file is padded."
    )
    rejects: str | None = option(
        "FILE", "Set malformed records aside in this file, as JSON lines, and go on.", is_path=True
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        refuse(not all(isinstance(it, str) for it in self.inputs), "an input must be a path")
        if not self.inputs:
            raise OptionError("give an input: a file, a folder, a glob, or - for standard input")
        if [*self.inputs, self.labels_file].count("-") > 1:
            raise OptionError("standard input (-) can be read only once")
        if self.on is not None and self.labels_file is None:
            raise OptionError(
                f"{flag('--on')} needs {flag('--labels-file')}: it names the key by which the two are matched"
            )
        if self.rejects in ("", "-"):
            raise OptionError(f"{flag('--rejects')} needs a file: stdout carries only batches")
        if self.decimal not in (None, *DECIMAL_MARKS):
            raise OptionError(f"{flag('--decimal')} must be '.' or ',', not {quoted(self.decimal)}")
        mark = self.delimiter_character
        if mark is not None and not (len(mark) == 1 and mark.isascii() and mark not in '"\r\n\0'):
            raise OptionError(
                f"{flag('--delimiter')} must be tab, space or one ASCII character, not {quoted(mark)}"
            )
        try:
            b"\0\0\0\0".decode(self.encoding or "utf-8", "ignore")
            codecs.getincrementaldecoder(self.encoding or "utf-8")
        except (LookupError, ValueError):
            raise OptionError(
                f"{flag('--encoding')}: {quoted(self.encoding)} is not a known text encoding"
            ) from None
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
                    raise OptionError(f"{flag('--types')} takes COL=TYPE, not {quoted(entry)}")
                name = _TYPE_ALIASES.get(name.strip().lower(), name.strip().lower())
                check_choice(f"a type in {flag('--types')}", name, COLUMN_TYPES)
                pairs.append((column, name))
        return pairs
