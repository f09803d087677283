"""The options that say what to read and how, and the parsers of their values."""

import codecs
import re
from collections.abc import Collection
from dataclasses import replace
from datetime import UTC, datetime
from functools import lru_cache
from typing import NamedTuple, Self

from batchcli.core.errors import OptionError
from batchcli.core.messages import flag, flag_of, quoted
from batchcli.core.options import (
    COLUMNS,
    Options,
    Takes,
    check_choice,
    check_column_name,
    option,
    refuse,
    split_commas,
)
from batchcli.core.record import record
from batchcli.formats import FORMATS, Format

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
# One ASCII character, or a few signs. A word is more likely a misspelt name than a delimiter.
_DELIMITER = r'(?![\0\r\n"])[\0-\x7f]|[^\w\0\r\n"\ud800-\udfff]{1,8}'

# Each is a column as it was typed, and what an option says about that column.
Pairs = tuple[tuple[str, str], ...]


def _parse_pairs(name: str, lists: tuple[str, ...], form: str) -> Pairs:
    """Split entries such as COL=TYPE. An entry with a single = is taken whole, since a name may hold a comma."""
    pairs = []
    for typed in lists:
        for entry in typed.split(",") if typed.count("=") > 1 else [typed]:
            column, equals, value = entry.rpartition("=")
            refuse(not equals, f"{flag_of(name)} takes {form}, not {quoted(entry)}")
            pairs.append((column, value))
    return tuple(pairs)


@lru_cache
def _parse_column_types(name: str, lists: tuple[str, ...]) -> Pairs:
    pairs = []
    for column, typed in _parse_pairs(name, lists, "COL=TYPE"):
        word = typed.strip().lower()
        type = _TYPE_ALIASES.get(word, word)
        check_choice(f"a type in {flag_of(name)}", type, COLUMN_TYPES)
        pairs.append((column, type))
    return tuple(pairs)


@lru_cache
def _parse_renamings(name: str, lists: tuple[str, ...]) -> Pairs:
    pairs = _parse_pairs(name, lists, "OLD=NEW")
    for old, new in pairs:
        is_name = new.strip() and new.isprintable()
        refuse(not is_name, f"{flag_of(name)}: {quoted(old)} needs a new name, not {quoted(new)}")
    return pairs


@lru_cache
def _parse_date_formats(name: str, entries: tuple[str, ...]) -> tuple[str, Pairs]:
    """Return the format for all columns, which may be empty, and the entries that name a column."""
    general = ""
    named = []
    for entry in entries:
        column, _, format = entry.rpartition("=")
        _check_date_format(name, format)
        if column:
            named.append((column, format))
        else:
            general = format
    return general, tuple(named)


def _check_date_format(name: str, format: str) -> None:
    """Refuse a format that has no year, or that can't read a time which it has written itself."""
    problem = (
        f"{flag_of(name)} takes a format of strptime with a year, such as %d/%m/%Y, not {quoted(format)}"
    )
    refuse(not re.search("%[YyGcx]", format), problem)
    try:
        datetime.strptime(datetime(2001, 2, 3, tzinfo=UTC).strftime(format), format)
    except (ValueError, re.error):
        raise OptionError(problem) from None
    refuse(
        "%M" in format and not re.search("%[HI]", format),
        f"{flag_of(name)}: in {quoted(format)}, %M is the minute; the month is %m",
    )


@lru_cache
def _parse_delimiter(name: str, typed: str) -> str:
    delimiter = DELIMITER_NAMES.get(typed.lower(), typed)
    refuse(
        not re.fullmatch(_DELIMITER, delimiter),
        f"{flag_of(name)} must be tab, space, one ASCII character or a few signs such as ::, not {quoted(typed)}",
    )
    return delimiter


def _check_encoding(name: str, encoding: str) -> None:
    try:
        # Decoding rejects the codecs that do not turn bytes into text, such as hex.
        b"\0\0\0\0".decode(encoding or "utf-8", "ignore")
        codecs.getincrementaldecoder(encoding or "utf-8")
    except (LookupError, ValueError):
        raise OptionError(f"{flag_of(name)}: {quoted(encoding)} is not a known text encoding") from None


def _check_comment_mark(name: str, mark: str) -> None:
    is_mark = re.fullmatch("[!#-~]{1,8}", mark)
    refuse(not is_mark, f"{flag_of(name)} must be a mark such as # or //, not {quoted(mark)}")


def _check_decimal_mark(name: str, mark: str) -> None:
    refuse(mark not in DECIMAL_MARKS, f"{flag_of(name)} must be '.' or ',', not {quoted(mark)}")


def _check_rejects_path(name: str, path: str) -> None:
    refuse(path in ("", "-"), f"{flag_of(name)} needs a file: stdout carries only batches")


def _parse_list_separators(name: str, entries: tuple[str, ...]) -> Pairs:
    """Parse each COL=CHAR. The sign may be a comma, so the option is repeated for several columns."""
    pairs = []
    for entry in entries:
        column, _, separator = entry.partition("=")
        refuse(
            not (column and separator),
            f"{flag_of(name)} takes COL=CHAR, such as 'genres=|', not {quoted(entry)}",
        )
        pairs.append((column, separator))
    return tuple(pairs)


# The options that say how a file becomes a table, and none of its columns' roles but which to leave out.
TABLE_READING = (
    *("exclude", "union", "rename", "input_format", "delimiter", "encoding", "header", "names", "skip_rows"),
    *(
        "quoting",
        "comment",
        "records",
        "decimal",
        "sheet",
        "types",
        "list_sep",
        "date_format",
        "na_values",
        "trim",
    ),
)


class DenseNeed(NamedTuple):
    """Why a job needs a column for each feature of a LIBSVM input, and what to do if the features are too many."""

    cause: str
    way_out: str

    @classmethod
    def of_option(cls, option: str) -> Self:
        return cls(option, f"leave out {option}")


_NEED_OF_A_TABLE = DenseNeed(
    "any output but LIBSVM", f"{flag('--format libsvm')} copies the lines, with any number of features"
)


@record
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
        "error (the default), null or drop. drop also leaves out rows whose label is missing.",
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
        parse=_parse_renamings,
    )
    source_column: str | None = option(
        "NAME",
        "Add a column with each row's INPUT, as it was typed.",
        heading=COLUMNS,
        parse=check_column_name,
    )
    embed: tuple[str, ...] = option(
        "COLS",
        "Carry the files that these columns name, by paths from the table's folder.",
        (),
        takes=Takes.INTEGER,
        heading=COLUMNS,
    )
    embed_root: str | None = option(
        "DIR",
        "Let the paths of --embed, and the links in a folder of files, lead into this folder too.",
        is_path=True,
        heading=COLUMNS,
    )
    input_format: str | None = option(
        "NAME", f"{', '.join(FORMATS)}. Default: detected.", choices=list(FORMATS)
    )
    delimiter: str | None = option(
        "CHAR",
        "A character, several such as ::, tab, or space for any run of whitespace. Default: detected.",
        short="-d",
        parse=_parse_delimiter,
    )
    encoding: str | None = option(
        "NAME",
        "Such as cp1252 or gb18030. Default: what a byte order mark says, else utf-8.",
        parse=_check_encoding,
    )
    header: bool | None = option(None, "Whether the first row names the columns. Default: detected.")
    names: tuple[str, ...] = option("NAMES", "Names for the columns, in order.", (), takes=Takes.INTEGER)
    skip_rows: int | None = option(
        "N",
        "Lines to skip above the table. Default: titles and comments are detected. 0 also keeps a last row of totals.",
    )
    quoting: str | None = option(
        "RULE",
        'standard (""), backslash (\\"), or none where a quote is just a character. Default: detected.',
        choices=("standard", "backslash", "none"),
    )
    comment: str | None = option(
        "CHAR", "Pass over the lines that start with this, anywhere in the file.", parse=_check_comment_mark
    )
    records: str | None = option(
        "KEY", "The list of records inside one JSON object. Default: the only one, or as pandas wrote it."
    )
    decimal: str | None = option(
        "MARK", "The decimal mark: . or ,. Default: detected.", parse=_check_decimal_mark
    )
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
        parse=_parse_column_types,
    )
    date_format: tuple[str, ...] = option(
        "[COL=]FORMAT",
        "How dates are spelled, as for strptime: %d/%m/%Y. Default: any spelling that can mean only one thing.",
        (),
        takes=Takes.MAPPING,
        parse=_parse_date_formats,
    )
    list_sep: tuple[str, ...] = option(
        "COL=CHAR",
        "Read a column's cells as lists, whose items this sign separates: genres=| for Action|Comedy.",
        (),
        takes=Takes.MAPPING,
        heading=COLUMNS,
        parse=_parse_list_separators,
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
        "FILE",
        "Set malformed records aside in this file, as JSON lines, and go on.",
        is_path=True,
        parse=_check_rejects_path,
    )
    # The fields below have no flag. They follow from the other options of the call.
    is_verbatim: bool = False  # whether each record is copied to the output as it is
    only_used: tuple[str, ...] | None = None  # if not None, no other column's values are needed
    compares_rows: bool = False  # whether whole rows of LIBSVM are compared too, which needs no dense columns
    dense_need: DenseNeed = _NEED_OF_A_TABLE  # why `only_used` is None
    is_plain: bool = False  # whether the output is plain files, and neither JSON batches nor shards
    makes_windows: bool = False
    labels_have_past: bool = (
        False  # whether a label may be a feature too, since a window has only its earlier values
    )
    # Columns of `types`, `date_format` and `rename` that were named for another table, so this input need not
    # have them.
    optional_columns: tuple[str, ...] = ()
    row_tokens: int | None = None  # the length of the rows that a bare file of token ids is cut into
    reads_documents: bool = False  # whether each file of a folder is a text for the tokeniser
    joins_tokens: bool = False  # whether the rows' tokens are written end to end, so prose is running text
    has_several_files: bool = False
    derived_names: tuple[str, ...] = ()  # columns that options may name, though the input does not have them

    @property
    def named_format(self) -> Format | None:
        """The format that --input-format names."""
        return FORMATS.get(self.input_format or "")

    @property
    def delimiter_character(self) -> str | None:
        """The delimiter that the options name, or None if it has to be detected."""
        if self.delimiter is None:
            # Files that are called CSV have all sorts of delimiters, so only another format names its own.
            format = self.named_format
            return format.delimiter if format and format.delimiter not in ("", ",") else None
        return _parse_delimiter("delimiter", self.delimiter)

    def find_dense_need(self) -> DenseNeed | None:
        """Return why a LIBSVM input needs a column for each feature, or None if its rows can stay sparse."""
        if self.only_used is None:
            return self.dense_need
        for name in self.only_used:
            if name.strip().lower() not in ("label", "qid"):
                return DenseNeed(f"naming the column {quoted(name)}", "name only 'label' and 'qid'")
        changing_options = list(filter(self.is_given, ("na_values", "types", "list_sep", "rename")))
        if self.compares_rows and changing_options:
            return DenseNeed.of_option(flag_of(changing_options[0]))
        return None

    def column_types(self) -> Pairs:
        """Return each column that --types mentions, with one of COLUMN_TYPES. Those of --list-sep are text."""
        lists = tuple((column, "text") for column, _ in self.list_separators())
        return (*_parse_column_types("types", self.types), *lists)

    def list_separators(self) -> Pairs:
        """Return each column that --list-sep mentions, with the sign between its items."""
        return _parse_list_separators("list_sep", self.list_sep)

    def date_formats(self) -> tuple[str, Pairs]:
        """Return the format of --date-format for all columns, which may be empty, and those for single columns."""
        return _parse_date_formats("date_format", self.date_format)

    def renamings(self) -> Pairs:
        """Return each column that --rename mentions, with its new name."""
        return _parse_renamings("rename", self.rename)

    def names_any_of(self, cells: Collection[str]) -> bool:
        """Whether an option names one of these cells as a column, which shows that they are a header."""
        columns = split_commas([*self.label, *self.features, *self.exclude])
        columns += [column for column, _ in self.column_types() + self.renamings()]
        columns.append(self.on or "")
        names = {column.strip().casefold() for column in columns if not column.lstrip("-").isdigit()}
        return any(cell.strip().casefold() in names for cell in cells if cell.strip())

    def by_name_only(self) -> Self:
        """Return a copy without the entries of --types and --rename that give a column by its position."""

        def keep_named(pairs: Pairs) -> tuple[str, ...]:
            return tuple(
                f"{column}={value}" for column, value in pairs if not re.fullmatch(r"\s*-?\d+\s*", column)
            )

        return replace(self, types=keep_named(self.column_types()), rename=keep_named(self.renamings()))
