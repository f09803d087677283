"""The options that say when two rows count as the same, and which rows to leave out. A part of `OrderOptions`."""

import re
from fractions import Fraction
from typing import NamedTuple

from batchcli.core.messages import flag_of, quoted
from batchcli.core.options import LEAKS, Options, Takes, option, refuse
from batchcli.core.record import record

DEFAULT_SIMILARITY = Fraction(8, 10)
# Below this, ordinary texts in one language start to count as similar.
_LEAST_SIMILARITY = Fraction(3, 10)
DEFAULT_PASSAGE_WORDS = 13
_MOST_PASSAGE_WORDS = 1000


class Near(NamedTuple):
    column: str  # as it was typed, perhaps as COL:OTHER
    threshold: Fraction


class Overlap(NamedTuple):
    column: str  # as it was typed, perhaps as COL:OTHER
    words: int


def parse_near(name: str, value: str) -> Near:
    column, equals, typed = value.rpartition("=")
    if not equals:
        return Near(value, DEFAULT_SIMILARITY)
    is_number = re.fullmatch(r"[01]?\.[0-9]{1,6}|1", typed)
    refuse(
        not (column and is_number and _LEAST_SIMILARITY <= Fraction(typed) <= 1),
        f"{flag_of(name)} takes COL or COL=SIMILARITY, from 0.3 to 1, not {quoted(value)}",
    )
    return Near(column, Fraction(typed))


def parse_overlap(name: str, value: str) -> Overlap:
    column, equals, typed = value.rpartition("=")
    if not equals:
        return Overlap(value, DEFAULT_PASSAGE_WORDS)
    refuse(
        not (column and re.fullmatch("[0-9]{1,4}", typed) and 1 <= int(typed) <= _MOST_PASSAGE_WORDS),
        f"{flag_of(name)} takes COL or COL=WORDS, from 1 to {_MOST_PASSAGE_WORDS}, not {quoted(value)}",
    )
    return Overlap(column, int(typed))


@record
class LeakOptions(Options):
    """When rows count as the same, within the input or between two tables."""

    not_in: tuple[str, ...] = option(
        "FILE",
        "Leave out the rows that match a row of this table: by --match, --near, --overlap or the shared columns.",
        (),
        is_path=True,
        heading=LEAKS,
    )
    match: tuple[str, ...] = option(
        "COLS",
        "Rows of two tables match if they are equal in these columns. COL:OTHER names the other table's column too.",
        (),
        takes=Takes.INTEGER,
        heading=LEAKS,
    )
    near: str | None = option(
        "COL[=0.8]",
        "Texts count as equal if so much of their 5-character pieces is shared. A holdout keeps them together.",
        takes=Takes.INTEGER | Takes.MAPPING,
        heading=LEAKS,
        parse=parse_near,
    )
    overlap: str | None = option(
        "COL[=13]",
        "Rows of two tables match if their texts share a run of so many words.",
        takes=Takes.INTEGER | Takes.MAPPING,
        heading=LEAKS,
        parse=parse_overlap,
    )

    @property
    def near_rule(self) -> Near | None:
        return None if self.near is None else parse_near("near", self.near)

    @property
    def overlap_rule(self) -> Overlap | None:
        return None if self.overlap is None else parse_overlap("overlap", self.overlap)
