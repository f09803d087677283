"""Detects a text table's delimiter, padding, quoting and decimal mark.

Each candidate dialect reads the same sample, and the dialect whose rows agree best on their width wins.
"""

import io
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from batchcli.core.cell_kinds import Kind, kinds_forcing_text
from batchcli.core.cell_stats import ColumnStats
from batchcli.core.messages import flag, quoted
from batchcli.core.record import record
from batchcli.formats.delimited.header import (
    Header,
    SampleRow,
    Verdict,
    count_titles,
    guess_shape,
    sample_rows,
)
from batchcli.formats.input_options import InputOptions
from batchcli.formats.text.chunker import read_records
from batchcli.formats.text.records import ALIGNED, Dialect

# Between equally good readings, the first of these wins. It is the rarest in text.
_DELIMITERS = "\t;|,"
_LONG_DELIMITERS = ("::", "||", "|~|", "~|~")
_QUOTED = re.compile('"[^"]*"')


@record
class Reading:
    """A file's first rows as one candidate dialect reads them."""

    dialect: Dialect
    rows: Sequence[SampleRow]  # from the table's first row, which may be a header
    title_count: int  # how many rows lie above the table

    @cached_property
    def width(self) -> int:
        return len(Header.of(self.rows).names)

    @cached_property
    def agreement(self) -> float:
        """The share of the rows that have the table's width and are properly quoted."""
        fits = [not self.rows[0].is_misquoted]
        fits += [len(row.cells) == self.width and not row.is_misquoted for row in self.rows[1:]]
        return sum(fits) / len(fits)

    @property
    def misquoted_count(self) -> int:
        return sum(row.is_misquoted for row in self.rows)

    @property
    def numeric_share(self) -> float:
        """The share of the first cells that look like numbers."""
        cells = [cell for row in self.rows[1:20] or self.rows for cell in row.cells[:100]]
        return sum(guess_shape(cell) == "number" for cell in cells) / len(cells)

    @property
    def is_aligned(self) -> bool:
        """Whether each of the first rows has a wide gap between two cells, or a space between two quoted cells."""
        return len(self.rows) > 1 and all(re.search(r'\S[ \t]{2,}\S|" "', row.text) for row in self.rows[:20])

    def score(self) -> tuple[float, bool, float]:
        """Return a key by which a better reading sorts after a worse one."""
        starts_cleanly = not self.title_count and self.width == len(self.rows[0].cells)
        return self.agreement, starts_cleanly, self.numeric_share


@record
class _Head:
    """The first bytes of a file, on which the dialects are tried."""

    data: bytes
    is_whole: bool  # whether they are the whole file
    options: InputOptions

    def read(self, dialect: Dialect) -> Reading | None:
        """Return the rows as this dialect reads them, or None if there are none."""
        for records in read_records(io.BytesIO(self.data), "", dialect, len(self.data) + 2):
            if not self.is_whole and len(records) > 1:
                # The last record is cut short.
                records = records.slice(0, -1)
            if rows := sample_rows(records, dialect):
                title_count = count_titles(rows, dialect.delimiter) if self.options.skip_rows is None else 0
                return Reading(dialect, rows[title_count:], title_count)
        return None

    def read_with(self, delimiter: str) -> Reading | None:
        """Return the best reading with this delimiter: with or without padding, and with or without quoting."""
        is_padded = bool(self.options.trim) and delimiter != " "
        reading = self.read(replace(_dialect_from_options(delimiter, self.options), padded=is_padded))
        if reading is None:
            return None
        if self.options.trim is None and delimiter != " ":
            reading = self._try_padding(reading)
        if self.options.quoting is None and reading.dialect.may_not_quote:
            reading = self._try_literal_quotes(reading)
        return reading

    def _try_padding(self, reading: Reading) -> Reading:
        """Return the reading that ignores spaces around cells, if the file is padded, and else the given one."""
        delimiter = reading.dialect.delimiter.encode()
        if b" " + delimiter not in self.data and delimiter + b" " not in self.data:
            return reading
        padded = self.read(replace(reading.dialect, padded=True))
        if (
            not padded
            or padded.agreement < reading.agreement
            or padded.misquoted_count > reading.misquoted_count
        ):
            return reading
        return padded if _is_padded(padded) else reading

    def _try_literal_quotes(self, reading: Reading) -> Reading:
        """Return the reading without quoting, if quotes spoil or join lines that are otherwise perfect rows."""
        if not reading.misquoted_count and not any("\n" in row.text for row in reading.rows):
            return reading
        literal = self.read(replace(reading.dialect, quoting=False))
        if literal and literal.agreement == 1 and literal.title_count <= reading.title_count:
            return literal
        return reading

    def read_by_whitespace(self) -> Reading | None:
        """Return the reading with spaces between cells, if those cells are numbers or aligned, and so not prose."""
        reading = self.read_with(" ")
        if reading is None or reading.width == 1:
            return None
        if reading.is_aligned and reading.agreement < 1:
            aligned = self.read(replace(ALIGNED, comment=self.options.comment))
            if aligned and aligned.agreement == 1:
                return aligned
        is_numeric = reading.numeric_share >= (0.3 if reading.agreement > 0.9 else 0.6)
        return reading if reading.agreement > 0.5 and (is_numeric or reading.is_aligned) else None


def detect_dialect(data: bytes, is_whole: bool, usual: str, options: InputOptions) -> tuple[Dialect, int]:
    """Return the dialect of a file that starts with `data`, and how many lines come before its table.

    `usual` is the delimiter that the file's name suggests.
    """
    reading = find_best_reading(data, is_whole, usual, options)
    if reading is None:
        return _dialect_from_options(_default_delimiter(usual, options), options), 0
    lines_above = reading.rows[0].line - 1 if reading.title_count else 0
    return reading.dialect, lines_above


def find_best_reading(data: bytes, is_whole: bool, usual: str, options: InputOptions) -> Reading | None:
    """Return the likeliest reading of a file's first bytes that the options allow, or None if there are no rows."""
    head = _Head(data, is_whole, options)
    if not options.delimiter_character:
        short = _try_short_delimiters(head, usual)
        if best := _try_long_delimiters(head, short) or short:
            return best
    return head.read_with(_default_delimiter(usual, options))


def _default_delimiter(usual: str, options: InputOptions) -> str:
    """Return the delimiter that an option names, or else one under which the table has a single column."""
    return options.delimiter_character or (";" if options.decimal == usual else usual)


def _dialect_from_options(delimiter: str, options: InputOptions) -> Dialect:
    return Dialect(
        delimiter,
        quoting=options.quoting != "none",
        backslashes=options.quoting == "backslash",
        comment=options.comment,
    )


def _try_short_delimiters(head: _Head, usual: str) -> Reading | None:
    """Return the best reading with a delimiter of one character or with whitespace, if any is plausible."""
    readings = (head.read_with(delimiter) for delimiter in _DELIMITERS if delimiter.encode() in head.data)
    plausible_readings = (reading for reading in readings if reading and _is_plausible(reading, usual))
    best = max(plausible_readings, key=Reading.score, default=None)
    if best and best.agreement > 0.9:
        # A tab may be just one of the blanks between aligned columns.
        may_be_blanks = best.dialect.delimiter == "\t" and usual != "\t" and best.is_aligned
        if not may_be_blanks:
            return best
    by_whitespace = head.read_by_whitespace() if b" " in head.data else None
    if by_whitespace is None or (usual == "\t" and by_whitespace.agreement < 1):
        return best
    if best is None or (by_whitespace.agreement, by_whitespace.numeric_share) > (
        best.agreement,
        best.numeric_share,
    ):
        return by_whitespace
    return best


def _is_plausible(reading: Reading, usual: str) -> bool:
    """Whether a reading may be right.

    A delimiter other than the `usual` one for the file's name needs more evidence.
    """
    if reading.width == 1:
        return False
    if reading.dialect.delimiter == usual:
        return True
    if usual == "\t":
        # A TSV of one column may well be full of commas.
        return reading.agreement == 1 and reading.numeric_share > 0
    return 2 * sum(len(row.cells) > 1 for row in reading.rows) > len(reading.rows)


def _try_long_delimiters(head: _Head, short: Reading | None) -> Reading | None:
    """Return a reading with a delimiter of several characters, if it fits every row and is better than `short`.

    The bar is high because such delimiters also occur in text, as in `std::map`.
    """
    most_titles = short.title_count if short else 0
    for delimiter in _LONG_DELIMITERS:
        long = head.read_with(delimiter) if delimiter.encode() in head.data else None
        if not long or long.agreement < 1 or long.width == 1 or long.title_count > most_titles:
            continue
        if _is_long_better(long, short, head.options):
            return long
    return None


def _is_long_better(long: Reading, short: Reading | None, options: InputOptions) -> bool:
    """Whether a delimiter of several characters explains the rows better than the best short delimiter does."""
    verdict = Header.of(long.rows).verdict
    if short is None or short.agreement < 1:
        return long.width > 2 or verdict.is_clear_header
    if short.dialect.delimiter not in long.dialect.delimiter:
        return long.width > short.width and short.numeric_share == 0 and long.numeric_share > 0
    # The short delimiter is a pipe. Every pipe must be part of the long delimiter.
    if any("|" in cell for row in long.rows for cell in row.cells):
        return False
    # In a row of data, `||` may be an empty cell between two pipes.
    starts_with_data = verdict is Verdict.DATA or not all(long.rows[0].cells)
    has_no_header = starts_with_data or bool(options.names) or options.header is False
    return not (long.dialect.delimiter == "||" and has_no_header)


def _is_padded(reading: Reading) -> bool:
    """Whether every delimiter has a space beside it or a quote after it, or else the delimiters line up."""
    delimiter = re.escape(reading.dialect.delimiter)
    # What lies within quotes is blotted out, and keeps its length.
    lines = [_QUOTED.sub(lambda cell: '"' * len(cell[0]), row.text) for row in reading.rows]
    if not any(re.search(f" {delimiter}|{delimiter} ", line) for line in lines):
        return False
    unpadded_delimiter = f'(?<=[^ {delimiter}]){delimiter}(?=[^ "{delimiter}])'
    if not any(re.search(unpadded_delimiter, line) for line in lines):
        return True
    delimiter_offsets = {tuple(match.start() for match in re.finditer(delimiter, line)) for line in lines}
    is_lined_up = len(delimiter_offsets) == 1 and len(lines) > 2
    return is_lined_up and any(re.search(f"\\S +{delimiter}|^ +\\S", line) for line in lines)


def uses_other_decimal_mark(columns: Sequence[ColumnStats], is_likely: bool) -> bool:
    """Whether some column of numbers surely uses the decimal mark that the scan did not assume.

    Unless that mark `is_likely` in this file, most of the column must have it: a few cells such as 8,20 are lists.
    """
    for column in columns:
        if not column.kinds & Kind.FOREIGN:
            continue
        counts = column.counts
        is_numbers = column.is_separated or counts[Kind.FOREIGN] > 2 * counts[Kind.WORD] > 0
        if is_numbers and (is_likely or counts[Kind.FOREIGN] >= counts[Kind.INTEGER]):
            return True
    return False


def confirms_decimal_mark(columns: Sequence[ColumnStats]) -> bool:
    """Whether some column of numbers uses the decimal mark that the scan assumed."""
    return any(
        column.kinds & (Kind.FLOAT | Kind.GROUPED) and not column.kinds & Kind.WORD for column in columns
    )


def describe_ambiguous_commas(names: Sequence[str], columns: Sequence[ColumnStats]) -> dict[str, str]:
    """Return an error message for each column of numbers such as 1,234, if no column shows the decimal mark."""
    if confirms_decimal_mark(columns):
        return {}
    messages = {}
    for name, column in zip(names, columns, strict=True):
        if kinds_forcing_text(column.kinds) == Kind.TWO_WAYS:
            first = column.first(Kind.TWO_WAYS)
            messages[name] = (
                f"{first.file}, line {first.line}: the comma of {quoted(first.cell)} in column {quoted(name)} may be "
                f"a decimal mark or a thousands separator; pass {flag('--decimal ,')} or {flag('--decimal .')}"
            )
    return messages
