"""Counts the title and comment rows above a table. Without evidence they are ragged rows, and an error."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import takewhile

from batchcli.formats.delimited.header import Header, Verdict, shape_of
from batchcli.formats.delimited.sample import Row

_MOST_TITLES = 30


def count_titles(rows: Sequence[Row], delimiter: str) -> int:
    width = Counter(len(row.cells) for row in rows[len(rows) // 2 :]).most_common(1)[0][0]
    comments = len(list(takewhile(lambda row: _is_comment(row, width), rows[:-1])))
    if comments and _has_clear_header(rows[comments - 1 :]) and not _has_clear_header(rows[comments:]):
        # The last comment is the header.
        return comments - 1
    fullest = max(row.filled for row in rows)
    is_full = [_fits(row, width) and row.filled > max(1, fullest / 4) for row in rows]
    start = next((at for at in range(comments, len(rows)) if is_full[at]), comments)
    if start + 2 < len(rows) and _is_above_header(rows[start], rows[start + 1 :]):
        start += 1
    titles, below = rows[comments:start], rows[start + 1 :]
    # A row that starts with a number belongs to a table, and so do sparse rows where most are sparse.
    if (
        not titles
        or not below
        or len(titles) > _MOST_TITLES
        or any(it.filled > 1 and shape_of(it.cells[0]) == "number" for it in titles)
    ):
        return comments
    if 2 * sum(row.filled > 1 for row in below) < len(below) and not _has_clear_header(rows[start:]):
        return comments
    verdict = Header.of(rows[start:]).verdict
    is_titled = verdict.is_clear_header or all(
        _is_title(row, rows[start], verdict, delimiter) for row in titles
    )
    return start if is_titled else comments


def _has_clear_header(rows: Sequence[Row]) -> bool:
    return Header.of(rows).verdict.is_clear_header


def _fits(row: Row, width: int) -> bool:
    """As wide as the table, but for trailing separators."""
    return len(row.cells) >= width and not any(row.cells[width:])


def _is_comment(row: Row, width: int) -> bool:
    is_marked = row.text.startswith(("#", "%", "//"))
    return is_marked and (len(row.cells) != width or bool(re.match("[#%/]+ |##", row.text)))


def _is_above_header(row: Row, below: Sequence[Row]) -> bool:
    """A row as wide as the table is no header if a real one follows it, after a blank line or merged cells."""
    header = Header.of(below)
    is_names = len(set(header.names)) == len(header.names) and all(
        shape_of(it) == "word" for it in header.names
    )
    if not (is_names and header.typed):
        return False
    has_gaps = any(not it.strip() for it in row.cells[1:]) and (
        len(header.typed) > 1 or 2 * row.filled <= len(row.cells)
    )
    return has_gaps or below[0].line > row.line + 1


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
