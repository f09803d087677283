"""Decides whether a table's first row is a header, and which names it gives."""

import re
from collections import Counter
from collections.abc import Sequence
from enum import Enum, auto
from itertools import pairwise

Cells = Sequence[str]

_SHAPES = re.compile(
    r"(?P<missing>|na|n/a|nan|null|none|\?|#n/a)"
    r"|(?P<number>[-+]?[$€£¥]?(?:\d[\d.,]*|[.,]\d+|inf)(?:e[-+]?\d+)?%?)"
    r"|(?P<date>\d{1,4}[-/:]\d{1,2}(?:[-/:]\d[\d:.+ tz-]*)?)"
    r"|(?P<boolean>true|false)",
    re.IGNORECASE | re.ASCII,
)
_YEARS = range(1800, 2101)


class Verdict(Enum):
    WORDS_ABOVE_VALUES = auto()
    NUMBERS_AS_NAMES = auto()  # 0, 1, 2 or years
    DATA = auto()
    NO_SIGN = auto()

    @property
    def is_clear_header(self) -> bool:
        return self in (Verdict.WORDS_ABOVE_VALUES, Verdict.NUMBERS_AS_NAMES)


def shape_of(cell: str) -> str:
    found = _SHAPES.fullmatch(cell.strip())
    return found.lastgroup or "word" if found else "word"


def judge(first: Cells, body: Sequence[Cells]) -> Verdict:
    body = [row for row in body if len(row) == len(first)]
    shapes = list(map(shape_of, first))
    if not body:
        return Verdict.DATA if set(shapes) - {"missing"} == {"number"} else Verdict.NO_SIGN
    columns = list(zip(*body, strict=True))
    usual = map(_usual_shape, columns)
    typed = [
        (own, below) for own, below in zip(shapes, usual, strict=True) if below != "word" and own != "missing"
    ]
    if any(own != below for own, below in typed):
        return Verdict.WORDS_ABOVE_VALUES
    if _numbers_are_names(first, columns):
        return Verdict.NUMBERS_AS_NAMES
    return Verdict.DATA if typed or _recurs(first, body) else Verdict.NO_SIGN


def _usual_shape(cells: Cells) -> str:
    shapes = Counter(map(shape_of, cells))
    del shapes["missing"]
    return next((shape for shape, count in shapes.items() if 2 * count > shapes.total()), "word")


def _numbers_are_names(first: Cells, columns: Sequence[Cells]) -> bool:
    """Rising whole numbers, unlike the cells below them."""
    numbered = [
        (name.strip(), cells)
        for name, cells in zip(first, columns, strict=True)
        if shape_of(name) == "number"
    ]
    if not numbered or not all(re.fullmatch("[0-9]{1,9}", name) for name, _ in numbered):
        return False
    names = [int(name) for name, _ in numbered]
    if any(left >= right for left, right in pairwise(names)):
        return False
    below = [it.strip() for _, cells in numbered for it in cells if shape_of(it) != "missing"]
    wholes = [int(it) for it in below if re.fullmatch("-?[0-9]{1,18}", it)]
    is_count = names == list(range(len(names))) and all(not it for it in first[: -len(names)])
    if not wholes:
        return is_count or len(names) > 1
    if is_count and len(names) > 2:
        second = [cells[0].strip() for _, cells in numbered]
        return not all(it.isdecimal() for it in second) or any(
            int(b) - int(a) != 1 for a, b in pairwise(second)
        )
    return (
        len(names) > 1
        and all(it in _YEARS for it in names)
        and 2 * sum(it in _YEARS for it in wholes) < len(below)
    )


def _recurs(first: Cells, body: Sequence[Cells]) -> bool:
    """A name does not turn up again and again in its own column. A whole repeated header does not count."""
    rows = [row for row in body if len(first) == 1 or list(row) != list(first)]
    repeats = [sum(row[at] == cell for row in rows) for at, cell in enumerate(first) if cell.strip()]
    is_a_category = any(max(2, len(rows) // 50) <= count < len(rows) for count in repeats)
    return is_a_category or (len(repeats) > 1 and all(repeats))


def fitted_names(header: Cells, body: Sequence[Cells], is_quoted: bool) -> tuple[list[str], bool]:
    """The header at the width of the rows, where a known habit explains the gap; and whether it is R's."""
    names = list(header)
    width, count = Counter(map(len, body)).most_common(1)[0] if body else (len(names), 0)
    if width == len(names) or count < 0.9 * len(body):
        return names, False
    rows = [row for row in body if len(row) == width]
    # Trailing separators, on the header alone or on the rows alone.
    if width < len(names):
        return (names if any(names[width:]) else names[:width]), False
    if not any(any(row[len(names) :]) for row in rows):
        return names + [""] * (width - len(names)), False
    # R gives no name to its row names, which are distinct.
    enough = is_quoted or (len(rows) > 1 and len(names) > 1)
    if width == len(names) + 1 and enough and len({row[0] for row in rows}) == len(rows):
        return ["", *names], True
    return names, False
