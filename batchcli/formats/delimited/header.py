"""Judges a sample of a file's first rows: which are titles above the table, and whether the next is a header."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from enum import Enum, auto
from functools import cached_property, lru_cache
from itertools import pairwise, takewhile

import pyarrow as pa

from batchcli.core.record import record
from batchcli.formats.text.records import Dialect, Records

_MOST_SAMPLE_ROWS = 200
_MOST_SAMPLE_CELLS = 100_000
_MOST_TITLES = 30
_LONGEST_NAME_WORDS = 3
_YEARS = range(1800, 2101)
# The scripts that have no spaces between their words.
UNSPACED = "[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]"
_SHAPES = re.compile(
    r"(?P<missing>|na|n/a|nan|null|none|#n/a|[-?.*]+)"
    r"|(?P<number>[-+]?[$€£¥]?(?:\d[\d.,]*|[.,]\d+|inf)(?:e[-+]?\d+)?%?)"
    r"|(?P<date>\d{1,4}[-/:]\d{1,2}(?:[-/:]\d[\d:.+ tz-]*)?)"
    r"|(?P<boolean>true|false)",
    re.IGNORECASE | re.ASCII,
)


@record
class SampleRow:
    """One of a file's first rows, as Python strings."""

    line: int
    text: str  # as it is written, with any padding
    cells: list[str]
    is_misquoted: bool

    @cached_property
    def filled_count(self) -> int:
        """The number of cells that are not blank."""
        return sum(bool(cell.strip()) for cell in self.cells)


def sample_rows(records: Records, dialect: Dialect) -> list[SampleRow]:
    """Return the first rows of a block that are neither blank nor comments. Of a very wide table, take fewer."""
    records = records.drop_comments(dialect).slice(0, 4 * _MOST_SAMPLE_ROWS)
    records = records.select(~records.are_blank(dialect)).slice(0, _MOST_SAMPLE_ROWS)
    written_and_tidy = zip(_to_strings(records), _to_strings(records.tidy(dialect)), strict=True)
    rows: list[SampleRow] = []
    cell_count = 0
    for position, (written, tidy) in enumerate(written_and_tidy):
        cells = _split_cells(tidy, dialect.standard)
        if dialect.delimiter == " " and cells[0] == "#" and len(cells) > 1:
            # Between spaces, the comment mark before a header would count as a name.
            cells = [f"# {cells[1]}", *cells[2:]]
        rows.append(SampleRow(int(records.lines[position]), written, cells, position in records.faults))
        cell_count += len(cells)
        if cell_count > _MOST_SAMPLE_CELLS and len(rows) > 5:
            break
    return rows


def _to_strings(records: Records) -> list[str]:
    as_bytes = records.text.view(pa.large_binary()).to_pylist()
    return [record.decode(errors="replace").rstrip("\r\n") for record in as_bytes]


def _split_cells(record: str, dialect: Dialect) -> list[str]:
    if not dialect.quoting or '"' not in record:
        return record.split(dialect.delimiter)
    try:
        return next(csv.reader([record], delimiter=dialect.delimiter))
    except csv.Error:
        # A cell is beyond the csv module's size limit. Only the number of cells matters then.
        outside_quotes = "".join(record.split('"')[::2])
        return outside_quotes.split(dialect.delimiter)


@lru_cache(maxsize=8192)
def guess_shape(cell: str) -> str:
    """Return what a cell looks like: "missing", "number", "date", "boolean" or "word"."""
    match = _SHAPES.fullmatch(cell.strip())
    return str(match.lastgroup) if match else "word"


def _usual_shape(cells: Sequence[str]) -> str:
    """Return the shape that most of the cells with a value have, or else "word"."""
    counts = Counter(map(guess_shape, cells))
    del counts["missing"]
    return next((shape for shape, count in counts.items() if 2 * count > counts.total()), "word")


def is_sentence(line: str) -> bool:
    """Whether a line is too long to be a column's name."""
    return len(line.split()) > _LONGEST_NAME_WORDS or bool(re.search(f"[。，！？]|{UNSPACED}{{8}}", line))


def _is_sentence_or_path(cell: str) -> bool:
    return bool(re.search(r"^(?:/|https?:)|\w ?[.!。]$|(?:[a-z]+ ){3}", cell[:200]))


def _is_integer(cell: str) -> bool:
    return bool(re.fullmatch("-?[0-9]{1,18}", cell.strip()))


class Verdict(Enum):
    """What a table's first row looks like, compared with the rows below it."""

    WORDS_ABOVE_VALUES = auto()
    NUMBERS_AS_NAMES = auto()  # such as 0, 1, 2, or years
    DATA = auto()
    NO_SIGN = auto()

    @property
    def is_clear_header(self) -> bool:
        return self in (Verdict.WORDS_ABOVE_VALUES, Verdict.NUMBERS_AS_NAMES)


@record
class Header:
    """A table's first row, taken as its header, with the rows below it as evidence."""

    names: list[
        str
    ]  # as many as the rows have cells, where a known habit of some writer explains a difference
    body: list[list[str]]  # the cells of the rows that have one for each name
    has_row_names: bool = False  # whether the rows start with a cell that the header leaves unnamed, as in R

    @classmethod
    def of(cls, rows: Sequence[SampleRow]) -> "Header":
        """Take the first row as the names, and the later rows of the same width as the body.

        If nine in ten of the later rows share another width, the names are fitted to that where possible.
        """
        names = _strip_comment_mark(rows[0].cells)
        rows_below = [row.cells for row in rows[1:]]
        if rows_below:
            usual_width, usual_count = Counter(map(len, rows_below)).most_common(1)[0]
            if usual_width != len(names) and usual_count >= 0.9 * len(rows_below):
                body = [cells for cells in rows_below if len(cells) == usual_width]
                if header := cls._fit_to_width(names, rows[0].text, body):
                    return header
        return cls(names, [cells for cells in rows_below if len(cells) == len(names)])

    @classmethod
    def _fit_to_width(cls, names: list[str], written: str, body: list[list[str]]) -> "Header | None":
        """Return the header at the width of its rows, if trailing separators or R's row names explain the gap."""
        width = len(body[0])
        if width < len(names) and not any(names[width:]):
            return cls(names[:width], body)
        if width > len(names) and not any(any(cells[len(names) :]) for cells in body):
            return cls(names + [""] * (width - len(names)), body)
        is_aligned = re.match(r"\S+  ", written)
        is_like_r = written.startswith('"') or (len(body) > 1 and len(names) > 1 and not is_aligned)
        has_distinct_first_cells = len({cells[0] for cells in body}) == len(body)
        if width == len(names) + 1 and is_like_r and has_distinct_first_cells:
            return cls(["", *names], body, has_row_names=True)
        return None

    @cached_property
    def typed_shapes(self) -> list[tuple[str, str]]:
        """For each named column of numbers, dates or booleans, the shape of its name and the shape of its cells."""
        column_shapes = map(_usual_shape, zip(*self.body, strict=True))
        pairs = zip(map(guess_shape, self.names), column_shapes, strict=False)
        return [(name, cells) for name, cells in pairs if cells != "word" and name != "missing"]

    @property
    def verdict(self) -> Verdict:
        if not self.body:
            shapes = set(map(guess_shape, self.names)) - {"missing"}
            return Verdict.DATA if shapes == {"number"} else Verdict.NO_SIGN
        unlike_count = sum(name != cells for name, cells in self.typed_shapes)
        # One odd cell does not make a header of a row of numbers, unless they run in order as wavelengths do.
        if unlike_count and (2 * unlike_count >= len(self.typed_shapes) or self._numbers_are_ordered()):
            return Verdict.WORDS_ABOVE_VALUES
        if self._is_pandas_default() or self._numbers_are_names():
            return Verdict.NUMBERS_AS_NAMES
        return Verdict.DATA if self.typed_shapes or self._names_recur() else Verdict.NO_SIGN

    @property
    def looks_like_content(self) -> bool:
        """Whether some name is a sentence, a path or a number."""
        return any(guess_shape(name) == "number" or _is_sentence_or_path(name) for name in self.names)

    def find_name_like_its_cells(self) -> str | None:
        """Return the first name that is a sentence or a path, above cells that mostly are too."""
        for position, name in enumerate(self.names):
            cells = [row[position] for row in self.body]
            if _is_sentence_or_path(name) and 2 * sum(map(_is_sentence_or_path, cells)) > len(cells):
                return name
        return None

    @property
    def is_word_above_sentences(self) -> bool:
        """Whether the only name is one word in lower case, above cells that mostly are sentences."""
        if len(self.names) > 1 or not re.fullmatch("[a-z0-9_]+", self.names[0].strip()):
            return False
        return 2 * sum(is_sentence(row[0]) for row in self.body) > len(self.body)

    def _numbers_are_ordered(self) -> bool:
        """Whether the names that are numbers rise from left to right, or are whole numbers that fall."""
        numbers = [name.strip().replace(",", ".") for name in self.names if guess_shape(name) == "number"]
        if not all(re.fullmatch(r"-?\d{1,15}(?:\.\d+)?", number) for number in numbers):
            return False
        steps = [float(right) - float(left) for left, right in pairwise(numbers)]
        if all(step > 0 for step in steps):
            return True
        return all(step < 0 for step in steps) and all(map(str.isdecimal, numbers))

    def _is_pandas_default(self) -> bool:
        """Whether the names are 0, 1, 2, ..., and the rows below make it unlikely that those are values."""
        has_index = self.names[0] == "" and len(self.names) > 1
        first = 1 if has_index else 0
        names = [name.strip() for name in self.names[first:]]
        if names != list(map(str, range(len(names)))):
            return False
        if has_index:
            return True
        # Above a column that has no integer, an integer is hardly a value.
        if any(not any(map(_is_integer, column)) for column in zip(*self.body, strict=True)):
            return True
        next_row = self.body[0]
        next_row_counts_up = all(map(_is_integer, next_row)) and all(
            int(right) - int(left) == 1 for left, right in pairwise(next_row)
        )
        return len(names) > 2 and not next_row_counts_up

    def _numbers_are_names(self) -> bool:
        """Whether the names are rising integers unlike the cells below them: years, or equal steps above floats."""
        positions = [position for position, name in enumerate(self.names) if guess_shape(name) == "number"]
        if len(positions) < 2 or not all(_is_integer(self.names[position]) for position in positions):
            return False
        numbers = [int(self.names[position]) for position in positions]
        steps = {right - left for left, right in pairwise(numbers)}
        if min(steps) <= 0:
            return False
        cells = (row[position] for row in self.body for position in positions)
        values_below = [cell for cell in cells if guess_shape(cell) != "missing"]
        integers_below = [int(value) for value in values_below if _is_integer(value)]
        if all(name in _YEARS for name in numbers):
            # Years are names, unless half or more of the values below them are years too.
            return 2 * sum(integer in _YEARS for integer in integers_below) < max(len(values_below), 1)
        return not integers_below and len(steps) == 1 and len(self.names) > 2

    def _names_recur(self) -> bool:
        """Whether the names turn up again in their own columns, as values do. A whole repeated header is ignored."""
        rows = [row for row in self.body if len(self.names) == 1 or row != self.names]
        repeat_counts = [
            sum(row[position] == name for row in rows)
            for position, name in enumerate(self.names)
            if name.strip()
        ]
        is_a_category = any(max(2, len(rows) // 50) <= count < len(rows) for count in repeat_counts)
        return is_a_category or (len(repeat_counts) > 1 and all(repeat_counts))


def _strip_comment_mark(names: list[str]) -> list[str]:
    """Remove the # that np.savetxt puts before its header. In "# of rooms", the mark is a word, and stays."""
    return [re.sub(r"^# +(?!of\b)(?=\S)", "", names[0]), *names[1:]]


def count_titles(rows: Sequence[SampleRow], delimiter: str) -> int:
    """Return how many of the first rows are titles or comments above the table.

    Without good evidence, a short row is not a title. The scan then reports it as a ragged row.
    """
    # The table's width is taken from the later half of the rows, which titles are unlikely to reach.
    width = Counter(len(row.cells) for row in rows[len(rows) // 2 :]).most_common(1)[0][0]
    comment_count = len(list(takewhile(lambda row: _is_comment(row, width), rows[:-1])))
    if comment_count:
        last_comment = comment_count - 1
        if _has_clear_header(rows[last_comment:]) and not _has_clear_header(rows[comment_count:]):
            # The last comment is the header.
            return last_comment
    start = _find_first_full_row(rows, comment_count, width)
    if start + 2 < len(rows) and _is_above_header(rows[start], rows[start + 1 :]):
        start += 1
    return start if _are_titles(rows[comment_count:start], rows[start:], delimiter) else comment_count


def _has_clear_header(rows: Sequence[SampleRow]) -> bool:
    return Header.of(rows).verdict.is_clear_header


def _is_comment(row: SampleRow, width: int) -> bool:
    if not row.text.startswith(("#", "%", "//")):
        return False
    return len(row.cells) != width or bool(re.match("[#%/]+ |##", row.text))


def _find_first_full_row(rows: Sequence[SampleRow], start: int, width: int) -> int:
    """Return the first position from `start` whose row is as wide as the table and well filled, or else `start`."""
    few_cells = max(1, max(row.filled_count for row in rows) / 4)
    for position, row in enumerate(rows[start:], start):
        # Trailing separators may make a row wider.
        has_width = len(row.cells) >= width and not any(row.cells[width:])
        if has_width and row.filled_count > few_cells:
            return position
    return start


def _is_above_header(row: SampleRow, below: Sequence[SampleRow]) -> bool:
    """Whether a row as wide as the table is a title: a real header follows, after a blank line or merged cells."""
    header = Header.of(below)
    names = header.names
    are_distinct_words = len(set(names)) == len(names) and all(guess_shape(name) == "word" for name in names)
    if not (are_distinct_words and header.typed_shapes):
        return False
    has_blank_line_below = below[0].line > row.line + 1
    if has_blank_line_below:
        return True
    has_gaps = any(not cell.strip() for cell in row.cells[1:])
    return has_gaps and (len(header.typed_shapes) > 1 or 2 * row.filled_count <= len(row.cells))


def _are_titles(candidates: Sequence[SampleRow], table: Sequence[SampleRow], delimiter: str) -> bool:
    """Whether the rows above a table's first full row are titles, and not rows of the table."""
    below = table[1:]
    if not candidates or not below or len(candidates) > _MOST_TITLES:
        return False
    if any(row.filled_count > 1 and guess_shape(row.cells[0]) == "number" for row in candidates):
        return False
    verdict = Header.of(table).verdict
    if verdict.is_clear_header:
        return True
    is_mostly_sparse = 2 * sum(row.filled_count > 1 for row in below) < len(below)
    return not is_mostly_sparse and all(
        _is_prose_title(row, table[0], verdict, delimiter) for row in candidates
    )


def _is_prose_title(row: SampleRow, first: SampleRow, verdict: Verdict, delimiter: str) -> bool:
    """Whether a row is one cell of prose, above a table whose `first` row is no clear header."""
    if row.filled_count > 1 or (len(row.cells) > 1 and verdict is Verdict.DATA):
        return False
    if re.fullmatch(r"-?\d+,\d+", first.text):
        # The table may be one column of numbers with decimal commas.
        return False
    is_before_blank_line = first.line > row.line + 1
    is_much_narrower = len(row.cells) == 1 and len(first.cells) > 2 and delimiter in ",\t"
    has_several_words = bool(re.search(r"\S[ :]", row.cells[0].strip()))
    return not row.filled_count or is_before_blank_line or is_much_narrower or has_several_words
