"""Decides whether a table's first row is a header, and which names it gives."""

import re
from collections import Counter
from collections.abc import Sequence
from enum import Enum, auto
from functools import cached_property, lru_cache
from itertools import pairwise

from batchcli.core.record import record
from batchcli.formats.delimited.sample import Row

RowCells = Sequence[str]

_SHAPES = re.compile(
    r"(?P<missing>|na|n/a|nan|null|none|#n/a|[-?.*]+)"
    r"|(?P<number>[-+]?[$€£¥]?(?:\d[\d.,]*|[.,]\d+|inf)(?:e[-+]?\d+)?%?)"
    r"|(?P<date>\d{1,4}[-/:]\d{1,2}(?:[-/:]\d[\d:.+ tz-]*)?)"
    r"|(?P<boolean>true|false)",
    re.IGNORECASE | re.ASCII,
)
_YEARS = range(1800, 2101)
_LONGEST_NAME_WORDS = 3
# Scripts that have no spaces between their words.
UNSPACED = "[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]"


class Verdict(Enum):
    WORDS_ABOVE_VALUES = auto()
    NUMBERS_AS_NAMES = auto()  # 0, 1, 2 or years
    DATA = auto()
    NO_SIGN = auto()

    @property
    def is_clear_header(self) -> bool:
        return self in (Verdict.WORDS_ABOVE_VALUES, Verdict.NUMBERS_AS_NAMES)


@lru_cache(maxsize=8192)
def shape_of(cell: str) -> str:
    found = _SHAPES.fullmatch(cell.strip())
    return found.lastgroup or "word" if found else "word"


@record
class Header:
    """A table's first row, taken as its header."""

    names: list[str]  # at the width of the rows, where a known habit explains the gap
    body: list[RowCells]  # the rows of that width
    has_row_names: bool = False

    @classmethod
    def of(cls, rows: Sequence[Row]) -> "Header":
        first, names = rows[0], _without_comment_mark(rows[0].cells)
        width, count = Counter(len(it.cells) for it in rows[1:]).most_common(1)[0] if rows[1:] else (0, 0)
        body: list[RowCells] = [it.cells for it in rows[1:] if len(it.cells) == width]
        if count and width != len(names) and count >= 0.9 * (len(rows) - 1):
            # Trailing separators, on the header alone or on the rows alone.
            if width < len(names) and not any(names[width:]):
                return cls(names[:width], body)
            if width > len(names) and not any(any(row[len(names) :]) for row in body):
                return cls(names + [""] * (width - len(names)), body)
            # R gives no name to its row names, which are distinct.
            is_like_r = first.text.startswith('"') or (
                len(body) > 1 and len(names) > 1 and not re.match(r"\S+  ", first.text)
            )
            if width == len(names) + 1 and is_like_r and len({row[0] for row in body}) == len(body):
                return cls(["", *names], body, has_row_names=True)
        return cls(names, [it.cells for it in rows[1:] if len(it.cells) == len(names)])

    @cached_property
    def typed(self) -> list[tuple[str, str]]:
        """For each column of numbers, dates or booleans, the shape of its name and of its cells."""
        pairs = zip(map(shape_of, self.names), map(_usual_shape, zip(*self.body, strict=True)), strict=False)
        return [(own, below) for own, below in pairs if below != "word" and own != "missing"]

    @property
    def verdict(self) -> Verdict:
        if not self.body:
            return (
                Verdict.DATA
                if set(map(shape_of, self.names)) - {"missing"} == {"number"}
                else Verdict.NO_SIGN
            )
        typed = self.typed
        unlike = sum(own != below for own, below in typed)
        # One odd cell does not make a header of a row of numbers, unless they run in order as wavelengths do.
        if unlike and (2 * unlike >= len(typed) or self._numbers_are_ordered()):
            return Verdict.WORDS_ABOVE_VALUES
        if self._is_pandas_default() or self._numbers_are_names():
            return Verdict.NUMBERS_AS_NAMES
        return Verdict.DATA if typed or self._recurs() else Verdict.NO_SIGN

    @property
    def looks_like_content(self) -> bool:
        """Whether a name is a sentence, a path or a number."""
        return any(shape_of(name) == "number" or _is_sentence_or_path(name) for name in self.names)

    def name_like_its_cells(self) -> str | None:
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
        numbers = [it.strip().replace(",", ".") for it in self.names if shape_of(it) == "number"]
        if not all(re.fullmatch(r"-?\d{1,15}(?:\.\d+)?", it) for it in numbers):
            return False
        steps = [float(right) - float(left) for left, right in pairwise(numbers)]
        return all(it > 0 for it in steps) or (
            all(it < 0 for it in steps) and all(map(str.isdecimal, numbers))
        )

    def _is_pandas_default(self) -> bool:
        """0, 1, 2, ..., unless the rows below could have begun so."""
        has_index = self.names[0] == "" and len(self.names) > 1
        names, below = self.names[has_index:], [row[has_index:] for row in self.body]
        if [it.strip() for it in names] != list(map(str, range(len(names)))):
            return False
        if has_index or any(not any(map(_is_whole, column)) for column in zip(*below, strict=True)):
            return True
        counts_on = all(map(_is_whole, below[0])) and all(int(b) - int(a) == 1 for a, b in pairwise(below[0]))
        return len(names) > 2 and not counts_on

    def _numbers_are_names(self) -> bool:
        """Rising whole numbers that are unlike the cells below them: years, or even steps above floats."""
        numbered = [at for at, name in enumerate(self.names) if shape_of(name) == "number"]
        if len(numbered) < 2 or not all(_is_whole(self.names[at]) for at in numbered):
            return False
        names = [int(self.names[at]) for at in numbered]
        steps = {right - left for left, right in pairwise(names)}
        below = [row[at] for row in self.body for at in numbered if shape_of(row[at]) != "missing"]
        wholes = [int(it) for it in below if _is_whole(it)]
        if min(steps) <= 0:
            return False
        if all(it in _YEARS for it in names):
            return 2 * sum(it in _YEARS for it in wholes) < max(len(below), 1)
        return not wholes and len(steps) == 1 and len(self.names) > 2

    def _recurs(self) -> bool:
        """A name does not turn up again and again in its own column. A whole repeated header does not count."""
        rows = [row for row in self.body if len(self.names) == 1 or list(row) != self.names]
        repeats = [sum(row[at] == name for row in rows) for at, name in enumerate(self.names) if name.strip()]
        is_a_category = any(max(2, len(rows) // 50) <= count < len(rows) for count in repeats)
        return is_a_category or (len(repeats) > 1 and all(repeats))


def is_sentence(line: str) -> bool:
    """Whether a line is too long to be a column's name."""
    return len(line.split()) > _LONGEST_NAME_WORDS or bool(re.search(f"[。，！？]|{UNSPACED}{{8}}", line))


def _is_sentence_or_path(cell: str) -> bool:
    return bool(re.search(r"^(?:/|https?:)|\w ?[.!。]$|(?:[a-z]+ ){3}", cell[:200]))


def _is_whole(cell: str) -> bool:
    return bool(re.fullmatch("-?[0-9]{1,18}", cell.strip()))


def _usual_shape(cells: RowCells) -> str:
    shapes = Counter(map(shape_of, cells))
    del shapes["missing"]
    return next((shape for shape, count in shapes.items() if 2 * count > shapes.total()), "word")


def _without_comment_mark(names: list[str]) -> list[str]:
    """np.savetxt writes its header as a comment. In "# of rooms", the mark is a word."""
    return [re.sub(r"^# +(?!of\b)(?=\S)", "", names[0]), *names[1:]]
