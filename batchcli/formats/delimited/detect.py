"""Detects a text table's delimiter, padding and quoting.

Each candidate dialect reads the same sample, and the one whose rows agree best on their width wins.
"""

import io
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from batchcli.core.record import record
from batchcli.formats.delimited.header import Header, Verdict, shape_of
from batchcli.formats.delimited.sample import Row, sample_rows
from batchcli.formats.delimited.titles import count_titles
from batchcli.formats.input_options import InputOptions
from batchcli.formats.text.chunker import read_records
from batchcli.formats.text.dialect import ALIGNED, Dialect

# Between equally good readings, the delimiter that is rarer in text wins.
_DELIMITERS = "\t;|,"
_LONG_DELIMITERS = ("::", "||", "|~|", "~|~")
_QUOTED = re.compile('"[^"]*"')


@record
class Reading:
    dialect: Dialect
    rows: Sequence[Row]  # the table's, from its first
    titles: int  # how many rows lie above them

    @cached_property
    def width(self) -> int:
        return len(Header.of(self.rows).names)

    @cached_property
    def agreement(self) -> float:
        fitting = [not self.rows[0].is_misquoted]
        fitting += [len(row.cells) == self.width and not row.is_misquoted for row in self.rows[1:]]
        return sum(fitting) / len(fitting)

    @property
    def misquoted(self) -> int:
        return sum(row.is_misquoted for row in self.rows)

    @property
    def numbers(self) -> float:
        cells = [cell for row in self.rows[1:20] or self.rows for cell in row.cells[:100]]
        return sum(shape_of(cell) == "number" for cell in cells) / len(cells)

    @property
    def is_aligned(self) -> bool:
        return len(self.rows) > 1 and all(re.search(r'\S[ \t]{2,}\S|" "', row.text) for row in self.rows[:20])

    def rank(self) -> tuple[float, bool, float]:
        return self.agreement, not self.titles and self.width == len(self.rows[0].cells), self.numbers


@record
class _Sample:
    data: bytes
    is_whole: bool
    options: InputOptions

    def read(self, dialect: Dialect) -> Reading | None:
        for records in read_records(io.BytesIO(self.data), "", dialect, len(self.data) + 2):
            if rows := sample_rows(
                records if self.is_whole or len(records) == 1 else records.between(0, -1), dialect
            ):
                titles = 0 if self.options.skip_rows is not None else count_titles(rows, dialect.delimiter)
                return Reading(dialect, rows[titles:], titles)
        return None

    def best_with(self, delimiter: str) -> Reading | None:
        """Settles padding and quoting for one delimiter."""
        options, mark = self.options, delimiter.encode()
        best = self.read(replace(_given(delimiter, options), padded=bool(options.trim) and delimiter != " "))
        if (
            best
            and options.trim is None
            and delimiter != " "
            and (b" " + mark in self.data or mark + b" " in self.data)
        ):
            padded = self.read(replace(best.dialect, padded=True))
            if (
                padded
                and padded.agreement >= best.agreement
                and padded.misquoted <= best.misquoted
                and _is_padded(padded)
            ):
                best = padded
        if (
            best
            and options.quoting is None
            and best.dialect.may_not_quote
            and (best.misquoted or any("\n" in it.text for it in best.rows))
        ):
            literal = self.read(replace(best.dialect, quoting=False))
            if literal and literal.agreement == 1 and literal.titles <= best.titles:
                return literal
        return best

    def by_whitespace(self) -> Reading | None:
        """Spaces are in all prose, so they separate cells only where those are numbers or aligned."""
        best = self.best_with(" ")
        if best is None or best.width == 1:
            return None
        if (
            best.is_aligned
            and best.agreement < 1
            and (wide := self.read(replace(ALIGNED, comment=self.options.comment)))
            and wide.agreement == 1
        ):
            return wide
        is_numeric = best.numbers >= (0.3 if best.agreement > 0.9 else 0.6) and best.agreement > 0.5
        return best if is_numeric or (best.is_aligned and best.agreement > 0.5) else None


def detect(data: bytes, is_whole: bool, usual: str, options: InputOptions) -> tuple[Dialect, int]:
    """The dialect, and how many lines come before the table. `usual` is the delimiter that the name suggests."""
    if best := best_reading(data, is_whole, usual, options):
        return best.dialect, best.rows[0].line - 1 if best.titles else 0
    return _given(_fallback(usual, options), options), 0


def best_reading(data: bytes, is_whole: bool, usual: str, options: InputOptions) -> Reading | None:
    sample = _Sample(data, is_whole, options)
    best = None if options.delimiter_character else _or_longer(_best(sample, usual), sample)
    return best or sample.best_with(_fallback(usual, options))


def _fallback(usual: str, options: InputOptions) -> str:
    """With nothing to separate, the table has one column."""
    return options.delimiter_character or (";" if options.decimal == usual else usual)


def _given(delimiter: str, options: InputOptions) -> Dialect:
    return Dialect(
        delimiter,
        options.quoting != "none",
        backslashes=options.quoting == "backslash",
        comment=options.comment,
    )


def _or_longer(best: Reading | None, sample: _Sample) -> Reading | None:
    """`std::map` is text, so a delimiter of several characters must fit every row, and explain more."""
    for delimiter in (it for it in _LONG_DELIMITERS if it.encode() in sample.data):
        long = sample.best_with(delimiter)
        if not long or long.agreement < 1 or long.width == 1 or long.titles > (best.titles if best else 0):
            continue
        has_header = Header.of(long.rows).verdict.is_clear_header
        if best is None or best.agreement < 1:
            is_better = long.width > 2 or has_header
        elif best.dialect.delimiter not in delimiter:
            is_better = long.width > best.width and long.numbers > best.numbers == 0
        else:
            # All its pipes must be within the longer delimiter. In rows of data, `||` may be an empty cell.
            is_within = not any("|" in cell for row in long.rows for cell in row.cells)
            is_data = Header.of(long.rows).verdict is Verdict.DATA or not all(long.rows[0].cells)
            is_better = is_within and not (
                delimiter == "||" and (is_data or sample.options.names or sample.options.header is False)
            )
        if is_better:
            return long
    return best


def _best(sample: _Sample, usual: str) -> Reading | None:
    readings = (sample.best_with(it) for it in _DELIMITERS if it.encode() in sample.data)
    best = max((it for it in readings if it and _is_plausible(it, usual)), key=Reading.rank, default=None)
    # A tab may be just one of the blanks between aligned columns.
    may_be_blanks = (
        best is None or best.agreement <= 0.9 or (best.dialect.delimiter == "\t" != usual and best.is_aligned)
    )
    if may_be_blanks and b" " in sample.data and (spaced := sample.by_whitespace()):
        is_better = best is None or (spaced.agreement, spaced.numbers) > (best.agreement, best.numbers)
        return spaced if is_better and (usual != "\t" or spaced.agreement == 1) else best
    return best


def _is_plausible(reading: Reading, usual: str) -> bool:
    if reading.width == 1:
        return False
    if reading.dialect.delimiter == usual:
        return True
    if usual == "\t":
        # A one-column TSV may well be full of commas.
        return reading.agreement == 1 and reading.numbers > 0
    return 2 * sum(len(row.cells) > 1 for row in reading.rows) > len(reading.rows)


def _is_padded(reading: Reading) -> bool:
    """Either every delimiter has a space beside it or a quote after it, or the delimiters line up."""
    mark = re.escape(reading.dialect.delimiter)
    lines = [_QUOTED.sub(lambda it: '"' * len(it[0]), row.text) for row in reading.rows]
    if not any(re.search(f" {mark}|{mark} ", line) for line in lines):
        return False
    if not any(re.search(f'(?<=[^ {mark}]){mark}(?=[^ "{mark}])', line) for line in lines):
        return True
    positions = {tuple(it.start() for it in re.finditer(mark, line)) for line in lines}
    return (
        len(positions) == 1
        and len(lines) > 2
        and any(re.search(f"\\S +{mark}|^ +\\S", line) for line in lines)
    )
