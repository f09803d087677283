"""The Input options."""

import codecs
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Self

from batchcli.core.errors import OptionError
from batchcli.core.messages import flag, quoted
from batchcli.core.options import COLUMNS, Options, Takes, check_choice, items, option, refuse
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
COLUMN_TYPES = ("text", "int", "float", "bool", "date", "timestamp", "timestamptz", "amount", "json")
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

    heading = "Reading"

    inputs: tuple[str, ...]
    label: tuple[str, ...] = option(
        "COLS", "Label columns. None is ever guessed.", (), short="-l", takes=Takes.INTEGER, heading=COLUMNS
    )
    features: tuple[str, ...] = option(
        "COLS",
        "Feature columns, in this order. Default: every column but the labels.",
        (),
        takes=Takes.INTEGER,
        heading=COLUMNS,
    )
    exclude: tuple[str, ...] = option(
        "COLS", "Columns to leave out.", (), takes=Takes.INTEGER | Takes.SET, heading=COLUMNS
    )
    labels_file: str | None = option(
        "FILE",
        "Take labels from a second table: all its columns, unless --label names some.",
        is_path=True,
        needs_all_rows=True,
        heading=COLUMNS,
    )
    on: str | None = option(
        "KEY",
        "Match labels to rows by this column. Default: by position.",
        takes=Takes.INTEGER,
        heading=COLUMNS,
    )
    unmatched: str = option(
        "RULE",
        "Rows for which --on finds no label, or whose label --fit-from does not know: "
        "error (the default), null or drop.",
        "error",
        choices=("error", "null", "drop"),
        heading=COLUMNS,
    )
    keep_key: bool = option(None, "Keep the column of --on among the features.", False, heading=COLUMNS)
    labels_header: bool | None = option(
        None, "Whether the labels file has a header. Default: detected.", heading=COLUMNS
    )
    union: bool = option(None, "Take inputs whose columns differ. What one lacks is null.", False)
    rename: tuple[str, ...] = option(
        "OLD=NEW",
        "Rename a column in each input that has it. Other options use NEW.",
        (),
        takes=Takes.MAPPING,
        heading=COLUMNS,
    )
    source_column: str | None = option(
        "NAME", "Add a column with each row's INPUT, as it was typed.", heading=COLUMNS
    )
    input_format: str | None = option(
        "NAME", f"{', '.join(FORMATS)}. Default: detected.", choices=list(FORMATS)
    )
    delimiter: str | None = option(
        "CHAR",
        "A character, several such as ::, tab, or space for any run of whitespace. Default: detected.",
        short="-d",
    )
    encoding: str | None = option(
        "NAME", "Such as cp1252 or gb18030. Default: what a byte order mark says, else utf-8."
    )
    header: bool | None = option(None, "Whether the first row names the columns. Default: detected.")
    names: tuple[str, ...] = option("NAMES", "Names for the columns, in order.", (), takes=Takes.INTEGER)
    skip_rows: int | None = option(
        "N", "Lines to skip above the table. Default: titles and comments are detected."
    )
    quoting: str | None = option(
        "RULE",
        'standard (""), backslash (\\"), or none where a quote is just a character. Default: detected.',
        choices=("standard", "backslash", "none"),
    )
    comment: str | None = option("CHAR", "Pass over the lines that start with this, anywhere in the file.")
    records: str | None = option(
        "KEY", "The list of records inside one JSON object. Default: the only one, or as pandas wrote it."
    )
    decimal: str | None = option("MARK", "The decimal mark: . or ,. Default: detected.")
    sheet: str | None = option(
        "NAME",
        "A workbook's sheet, or arrays of an npz file. Default: the first sheet; all arrays.",
        takes=Takes.INTEGER,
    )
    types: tuple[str, ...] = option(
        "COL=TYPE",
        f"Read columns as {', '.join(COLUMN_TYPES)}.",
        (),
        takes=Takes.TYPE | Takes.MAPPING,
        heading=COLUMNS,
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
    # These follow from the Output options: rows will leave as their records, and as no batches or shards.
    is_verbatim: bool = False
    is_plain: bool = False
    # Columns of `types` and `rename` that came along with --fit-from, and that this input need not have.
    optional_columns: tuple[str, ...] = ()
    derived_names: tuple[str, ...] = ()  # columns that options may name, though the input does not have them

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
        refuse(self.keep_key and self.on is None, f"{flag('--keep-key')} needs {flag('--on')}")
        refuse(
            self.labels_header is not None and self.labels_file is None,
            f"{flag('--labels-header')} needs {flag('--labels-file')}",
        )
        if (column := self.source_column) is not None and not (column.strip() and column.isprintable()):
            raise OptionError(f"{flag('--source-column')} needs a name, not {quoted(column)}")
        if (mark := self.comment) is not None and not re.fullmatch("[!#-~]{1,8}", mark):
            raise OptionError(f"{flag('--comment')} must be a mark such as # or //, not {quoted(mark)}")
        if self.rejects in ("", "-"):
            raise OptionError(f"{flag('--rejects')} needs a file: stdout carries only batches")
        if self.decimal not in (None, *DECIMAL_MARKS):
            raise OptionError(f"{flag('--decimal')} must be '.' or ',', not {quoted(self.decimal)}")
        mark = self.delimiter_character
        # A word is more likely a misspelt name than a delimiter.
        if mark is not None and not re.fullmatch(
            r'(?![\0\r\n"])[\0-\x7f]|[^\w\0\r\n"\ud800-\udfff]{1,8}', mark
        ):
            raise OptionError(
                f"{flag('--delimiter')} must be tab, space, one ASCII character or a few signs such as ::, "
                f"not {quoted(mark)}"
            )
        try:
            b"\0\0\0\0".decode(self.encoding or "utf-8", "ignore")
            codecs.getincrementaldecoder(self.encoding or "utf-8")
        except (LookupError, ValueError):
            raise OptionError(
                f"{flag('--encoding')}: {quoted(self.encoding)} is not a known text encoding"
            ) from None
        self.column_types()
        self.renamings()

    @property
    def delimiter_character(self) -> str | None:
        if self.delimiter is None:
            return {"tsv": "\t"}.get(self.input_format or "")
        return DELIMITER_NAMES.get(self.delimiter.lower(), self.delimiter)

    def column_types(self) -> list[tuple[str, str]]:
        """Each column that `types` mentions, as it was typed, with one of COLUMN_TYPES."""
        pairs = [
            (column, it.strip().lower()) for column, it in _pairs(self.types, flag("--types"), "COL=TYPE")
        ]
        for _, name in pairs:
            check_choice(f"a type in {flag('--types')}", _TYPE_ALIASES.get(name, name), COLUMN_TYPES)
        return [(column, _TYPE_ALIASES.get(name, name)) for column, name in pairs]

    def names_any_of(self, cells: Collection[str]) -> bool:
        """Whether an option names one of these cells as a column, which shows that they are a header."""
        pairs = [*self.column_types(), *self.renamings()]
        named = [
            *items(self.label),
            *items(self.features),
            *items(self.exclude),
            *(name for name, _ in pairs),
        ]
        words = {
            name.strip().casefold() for name in [*named, self.on or ""] if not name.lstrip("-").isdigit()
        }
        return any(cell.strip().casefold() in words for cell in cells if cell.strip())

    def by_name_only(self) -> Self:
        """Without the entries that name a column by its position."""

        def named(pairs: list[tuple[str, str]]) -> tuple[str, ...]:
            return tuple(f"{name}={it}" for name, it in pairs if not re.fullmatch(r"\s*-?\d+\s*", name))

        return replace(self, types=named(self.column_types()), rename=named(self.renamings()))

    def renamings(self) -> list[tuple[str, str]]:
        pairs = _pairs(self.rename, flag("--rename"), "OLD=NEW")
        for old, new in pairs:
            if not (new.strip() and new.isprintable()):
                raise OptionError(f"{flag('--rename')}: {quoted(old)} needs a new name, not {quoted(new)}")
        return pairs


def _pairs(lists: tuple[str, ...], option: str, form: str) -> list[tuple[str, str]]:
    # A column's name may hold a comma.
    entries = [entry for it in lists for entry in (it.split(",") if it.count("=") > 1 else [it])]
    for entry in (it for it in entries if "=" not in it):
        raise OptionError(f"{option} takes {form}, not {quoted(entry)}")
    return [(column, value) for column, _, value in (it.rpartition("=") for it in entries)]
