"""Detects a text table's delimiter, padding and quoting, and the title lines above it.

Each candidate dialect reads the same sample, and the one whose rows agree best on their width wins.
"""

import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from batchcli.options.input import InputOptions
from batchcli.read.delimited.chunker import read_records
from batchcli.read.delimited.dialect import Dialect
from batchcli.read.delimited.header import Verdict, fitted_names, judge, shape_of
from batchcli.read.delimited.sample import Row, sample_rows

# Between equally good readings, the delimiter that is rarer in text wins.
_DELIMITERS = "\t;|, "
_QUOTED = re.compile('"[^"]*"')


@dataclass(frozen=True)
class Reading:
    dialect: Dialect
    rows: Sequence[Row]  # the table's, from its first
    titles: int  # how many rows lie above them

    @property
    def skipped_lines(self) -> int:
        return self.rows[0].line - 1 if self.titles else 0

    @property
    def width(self) -> int:
        """The header's, or the rows' where a known habit makes the two differ."""
        body = [row.cells for row in self.rows[1:]]
        header = without_comment_mark(self.rows[0].cells, self.dialect.delimiter)
        return len(fitted_names(header, body, self.rows[0].text.startswith('"'))[0])

    @property
    def agreement(self) -> float:
        width = self.width
        fitting = [not self.rows[0].is_misquoted]
        fitting += [len(row.cells) == width and not row.is_misquoted for row in self.rows[1:]]
        return sum(fitting) / len(fitting)

    @property
    def numbers(self) -> float:
        cells = [cell for row in self.rows[1:20] or self.rows for cell in row.cells[:100]]
        return sum(shape_of(cell) == "number" for cell in cells) / len(cells)

    def rank(self) -> tuple[float, bool, float]:
        return self.agreement, not self.titles and self.width == len(self.rows[0].cells), self.numbers


def detect(sample: bytes, is_whole: bool, usual: str, options: InputOptions) -> tuple[Dialect, int]:
    """The dialect, and how many lines come before the table. `usual` is the delimiter that the name suggests."""

    def read(delimiter: str) -> Reading | None:
        return _read(sample, is_whole, delimiter, options)

    given = options.delimiter_character
    if given:
        readings = [read(given)]
    else:
        present = [it for it in _DELIMITERS[:-1] if it.encode() in sample]
        readings = [it for it in map(read, present) if it and _is_plausible(it, usual, options)]
        # Spaces are in all prose, so they are the last resort.
        if not any(it and it.agreement > 0.9 for it in readings) and b" " in sample:
            readings += [it for it in [read(" ")] if it and _is_plausible(it, usual, options)]
    found = [it for it in readings if it]
    # With nothing to separate, the table has one column.
    fallback = given or (";" if options.decimal == usual else usual)
    best = max(found, key=Reading.rank) if found else read(fallback)
    return (best.dialect, best.skipped_lines) if best else (Dialect(fallback), 0)


def _is_plausible(reading: Reading, usual: str, options: InputOptions) -> bool:
    delimiter, rows = reading.dialect.delimiter, reading.rows
    if reading.width == 1:
        return False
    if delimiter == usual:
        return True
    if usual == "\t":
        # A one-column TSV may well be full of commas.
        return reading.agreement == 1 and reading.numbers > 0
    if delimiter == " ":
        is_aligned = all(re.search(r'\S[ \t]{2,}\S|" "', row.text) for row in rows[:20])
        return reading.agreement > 0.9 and (reading.numbers >= 0.3 or (is_aligned and len(rows) > 1))
    return 2 * sum(len(row.cells) > 1 for row in rows) > len(rows)


def _read(sample: bytes, is_whole: bool, delimiter: str, options: InputOptions) -> Reading | None:
    def readings(dialect: Dialect) -> Iterator[Reading]:
        for records in read_records(io.BytesIO(sample), "", dialect, len(sample) + 2):
            rows = sample_rows(records if is_whole or len(records) == 1 else records.between(0, -1), dialect)
            if rows:
                titles = 0 if options.skip_rows is not None else _count_titles(rows, delimiter)
                yield Reading(dialect, rows[titles:], titles)

    dialect = Dialect(delimiter, options.quoting != "none", bool(options.trim) and delimiter != " ")
    best = next(readings(dialect), None)
    if (
        best
        and options.trim is None
        and delimiter != " "
        and re.search(b" \\%b|\\%b " % ((delimiter.encode(),) * 2), sample)
    ):
        best = next((it for it in readings(replace(dialect, padded=True)) if _is_padded(it)), best)
    if best and options.quoting is None and delimiter == "\t" and b'"' in sample:
        literal = next(readings(replace(best.dialect, quoting=False)), best)
        is_suspect = any(row.is_misquoted or "\n" in row.text for row in best.rows)
        if is_suspect and literal.agreement == 1 and literal.titles <= best.titles:
            return literal
    return best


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


def _count_titles(rows: Sequence[Row], delimiter: str) -> int:
    """Rows above the table count as titles only on evidence: otherwise they are ragged, and an error."""
    width = Counter(len(row.cells) for row in rows[len(rows) // 2 :]).most_common(1)[0][0]
    comments = len(list(takewhile(lambda row: _is_comment(row, width), rows[:-1])))
    # np.savetxt writes its header as a comment.
    if (
        comments
        and _verdict(rows[comments - 1 :], delimiter).is_clear_header
        and not _verdict(rows[comments:], delimiter).is_clear_header
    ):
        return comments - 1
    filled = max(row.filled for row in rows)
    is_full = (
        len(row.cells) >= min(width, 2) and _fits(row, width) and row.filled > max(1, filled / 4)
        for row in rows
    )
    start = next((at for at, full in enumerate(is_full) if full and at >= comments), comments)
    if start + 2 < len(rows) and _groups_names(rows[start], rows[start + 1 :], delimiter):
        return start + 1
    if start in (comments, len(rows) - 1):
        return comments
    verdict = _verdict(rows[start:], delimiter)
    if verdict.is_clear_header or all(
        _is_title(row, rows[start], verdict, delimiter) for row in rows[comments:start]
    ):
        return start
    return comments


def _groups_names(row: Row, below: Sequence[Row], delimiter: str) -> bool:
    """Merged cells above the real header leave gaps between their words."""
    cells = [it.strip() for it in below[0].cells]
    has_gaps = "" in (it.strip() for it in row.cells[1:]) and len(row.cells) == len(cells)
    is_names = len(set(cells)) == len(cells) and all(shape_of(it) == "word" for it in cells)
    return has_gaps and is_names and _verdict(below, delimiter).is_clear_header


def _fits(row: Row, width: int) -> bool:
    """As wide as the table, but for trailing separators."""
    return len(row.cells) == width or (len(row.cells) > width > row.filled - 1 and not any(row.cells[width:]))


def _is_comment(row: Row, width: int) -> bool:
    return row.text.startswith(("#", "%", "//")) and (
        len(row.cells) != width or bool(re.match("[#%/]+ |##", row.text))
    )


def _verdict(rows: Sequence[Row], delimiter: str) -> Verdict:
    first = without_comment_mark(rows[0].cells, delimiter)
    body = [row.cells for row in rows[1:]]
    return judge(fitted_names(first, body, False)[0], body)


def without_comment_mark(header: list[str], delimiter: str) -> list[str]:
    return header[1:] if delimiter == " " and header[0] == "#" else header


def _is_title(row: Row, first: Row, verdict: Verdict, delimiter: str) -> bool:
    """One cell of prose, above a table whose own first row gives no sign."""
    if row.filled > 1 or (len(row.cells) > 1 and verdict is Verdict.DATA):
        return False
    if re.fullmatch(r"-?\d+,\d+", first.text):
        # It may be one number with a decimal comma.
        return False
    stands_apart = first.line > row.line + 1 or (
        len(row.cells) == 1 < len(first.cells) - 1 and delimiter in ",\t"
    )
    return not row.filled or stands_apart or bool(re.search(r"\S[ :]", row.cells[0].strip()))
