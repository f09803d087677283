"""What each cell of a text file looks like, and the one type that holds a column of them without loss."""

from dataclasses import dataclass
from enum import IntFlag, auto
from functools import cache

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from batchcli.core import compute as pc
from batchcli.core import text
from batchcli.core.arrays import Mask

CellKinds = NDArray[np.uint32]


class Kind(IntFlag):
    """A cell is one of the first eleven, and may have any of the marks that follow them."""

    EMPTY = auto()
    MISSING = auto()  # NA and the like
    INTEGER = auto()
    FLOAT = auto()
    INFINITE = auto()
    BOOLEAN = auto()
    CODE = auto()  # 12E3: no program writes a float this way, so it is one only among floats
    FOREIGN = auto()  # 1,5: a number with the other decimal mark
    GROUPED = auto()  # 1,234,567 or 1,234.5
    TWO_WAYS = auto()  # 1,234: either of those
    WORD = auto()

    NEGATIVE = auto()  # integers only
    PADDED = auto()  # spaces around it
    LOOSE = auto()  # +1, .5 or 5., which JSON does not allow
    ZEROS = auto()  # 007
    PHONE = auto()  # +14155550123: a number only among negative numbers or floats
    INEXACT = auto()  # an integer that float64 would round
    UNSIGNED = auto()  # fits uint64 but not int64
    HUGE = auto()  # fits neither
    LONG = auto()  # a float that matches LONG_FLOAT


NO_KIND = Kind(0)
BLANK = Kind.EMPTY | Kind.MISSING | Kind.PADDED
SEPARATED = Kind.FOREIGN | Kind.GROUPED | Kind.TWO_WAYS
SPACES = " \t\xa0"

# Any float holds an integer of so many digits.
MOST_PLAIN_DIGITS = 15
_NATURAL = f"(?:0|[1-9][0-9]{{0,{MOST_PLAIN_DIGITS - 1}}})"
_EXPONENT = "[eE][+-]?[0-9]{1,2}"
# Nearly every cell has one of these forms. Each is valid JSON as it stands, and fits its type.
_PLAIN_FORMS = {
    Kind.INTEGER: _NATURAL,
    Kind.INTEGER | Kind.NEGATIVE: f"-{_NATURAL}",
    Kind.FLOAT: rf"-?(?:{_NATURAL}\.[0-9]+(?:{_EXPONENT})?|[0-9]{_EXPONENT})",
    Kind.BOOLEAN: "(?:[Tt][Rr][Uu][Ee]|[Ff][Aa][Ll][Ss][Ee])",
}
# The magnitude of a number that may share its float with another. It has 18 significant digits, which no float is
# printed with, or 16 of which 9 are before the point, as times and amounts have. An exponent shows a printed float.
LONG_FLOAT = r"(?:[0.]*[1-9](?:\.?[0-9]){17,}|0*[1-9][0-9]{8}(?:\.?[0-9]){7,})"
INFINITY = "[+-]?(?i:inf|infinity)"
_NUMBER = r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"
_LEADING_GROUP = "[+-]?[1-9][0-9]{0,2}"
GROUPED = rf"{_LEADING_GROUP}(?:,[0-9]{{3}})+(?:\.[0-9]+)?"
_FOREIGN = rf"(?:[+-]?[0-9]*|{_LEADING_GROUP}(?:\.[0-9]{{3}})+),[0-9]+(?:[eE][+-]?[0-9]+)?"
MISSING_WORDS = ("", "na", "n/a", "nan", "-nan", "null", "none", "?", "#n/a", "#na", "<na>", "\\n")


def is_missing_word(word: str) -> bool:
    return word.strip(SPACES).lower() in MISSING_WORDS


@dataclass(frozen=True)
class Notation:
    """How a file writes its values."""

    decimal: str = "."

    def with_points(self, cells: pa.Array) -> pa.Array:
        """Where the decimal mark is a comma, commas and points change places."""
        if self.decimal == ".":
            return cells
        swap = np.arange(256, dtype=np.uint8)
        swap[[ord(","), ord(".")]] = ord("."), ord(",")
        offsets = text.offsets_of(cells)
        swapped = text.from_offsets(swap[text.bytes_of(cells)], offsets - offsets[0])
        return text.nulled(swapped, text.as_mask(cells.is_null()))

    def is_missing(self, bare: pa.Array) -> Mask:
        return text.as_mask(pc.is_in(pc.ascii_lower(bare), pa.array(MISSING_WORDS, text.TEXT)))


def classify(cells: pa.Array, notation: Notation, likely: Kind = Kind.INTEGER) -> CellKinds:
    """Each cell's kind. `likely` only decides which form is tried first."""
    kinds = _classify_forms(cells, notation, likely)
    may_be_long = (kinds & np.uint32(Kind.FLOAT) != 0) & (text.lengths(cells) > MOST_PLAIN_DIGITS + 1)
    if may_be_long.any():
        floats = notation.with_points(cells.filter(text.from_numpy(may_be_long)))
        may_be_long[may_be_long] = text.matches(floats, rf"[{SPACES}]*[+-]?{LONG_FLOAT}\.?[{SPACES}]*")
        _mark(kinds, Kind.LONG, may_be_long)
    return kinds


def _classify_forms(cells: pa.Array, notation: Notation, likely: Kind) -> CellKinds:
    kinds = np.full(len(cells), Kind.EMPTY, np.uint32)
    pending = np.flatnonzero(text.as_mask(cells.is_valid()))
    rest = notation.with_points(cells.drop_null())
    if likely == Kind.INTEGER and len(rest):
        # Bare digits need no pattern, which costs more for each cell than it does for each byte.
        offsets, sizes = text.offsets_of(rest), text.lengths(rest)
        found = text.as_mask(pc.ascii_is_decimal(rest)) & (sizes <= MOST_PLAIN_DIGITS)
        has_zeros = (text.bytes_of(rest)[offsets[:-1][found] - offsets[0]] == ord("0")) & (sizes[found] > 1)
        kinds[pending[found]] = np.where(has_zeros, int(Kind.INTEGER | Kind.ZEROS), int(Kind.INTEGER))
        pending, rest = pending[~found], rest.filter(text.from_numpy(~found))
    for kind in sorted(_PLAIN_FORMS, key=lambda kind: not kind & likely):
        if not len(rest):
            return kinds
        found = _are_booleans(rest) if kind == Kind.BOOLEAN else text.matches(rest, _PLAIN_FORMS[kind])
        kinds[pending[found]] = kind
        pending, rest = pending[~found], rest.filter(text.from_numpy(~found))
    if len(rest):
        kinds[pending] = _classify_unusual(rest, notation)
    return kinds


def _are_booleans(cells: pa.Array) -> Mask:
    return text.as_mask(pc.is_in(pc.ascii_lower(cells), pa.array(["true", "false"], text.TEXT)))


def _classify_unusual(cells: pa.Array, notation: Notation) -> CellKinds:
    bare = pc.utf8_trim(cells, SPACES)
    kinds = np.full(len(cells), Kind.WORD, np.uint32)
    kinds[_are_booleans(bare)] = Kind.BOOLEAN
    kinds[text.matches(bare, INFINITY)] = Kind.INFINITE
    if pc.match_substring(bare, ",").true_count:
        foreign, grouped = text.matches(bare, _FOREIGN), text.matches(bare, GROUPED)
        kinds[foreign], kinds[grouped], kinds[foreign & grouped] = Kind.FOREIGN, Kind.GROUPED, Kind.TWO_WAYS
    numeric = text.matches(bare, _NUMBER)
    if numeric.any():
        kinds[numeric] = _classify_numbers(bare.filter(text.from_numpy(numeric)))
    kinds[notation.is_missing(bare)] = Kind.MISSING
    _mark(kinds, Kind.PADDED, text.lengths(bare) < text.lengths(cells))
    return kinds


def _classify_numbers(numbers: pa.Array) -> CellKinds:
    magnitudes = pc.ascii_ltrim(numbers, "+-")
    whole = text.as_mask(pc.ascii_is_decimal(magnitudes))
    kinds = np.empty(len(numbers), np.uint32)
    kinds[whole] = _classify_integers(numbers.filter(text.from_numpy(whole)))
    kinds[~whole] = _classify_floats(magnitudes.filter(text.from_numpy(~whole)))
    _mark(kinds, Kind.LOOSE, text.matches(numbers, r"\+.*|-?\..*|.*\.(?:[eE].*)?"))
    _mark(kinds, Kind.ZEROS, text.matches(magnitudes, "0[0-9].*"))
    return kinds


def _classify_integers(numbers: pa.Array) -> CellKinds:
    negative = text.as_mask(pc.starts_with(numbers, "-"))
    digits = pc.ascii_lpad(pc.ascii_ltrim(numbers, "+-0"), 20, "0")
    # Digit strings of one length compare as their numbers do.
    huge = (text.lengths(digits) > 20) | text.as_mask(pc.greater(digits, text.literal(str(2**64 - 1))))
    sizes = pc.if_else(text.from_numpy(huge), text.literal("0"), digits).cast(pa.uint64()).to_numpy()
    lowest_bit = np.maximum(sizes & (~sizes + np.uint64(1)), np.uint64(1))

    kinds = np.full(len(numbers), Kind.INTEGER, np.uint32)
    _mark(kinds, Kind.NEGATIVE, negative)
    _mark(kinds, Kind.HUGE, huge | (negative & (sizes > 2**63)))
    _mark(kinds, Kind.UNSIGNED, ~negative & (sizes >= 2**63))
    _mark(kinds, Kind.INEXACT, sizes // lowest_bit >= 2**53)
    _mark(kinds, Kind.PHONE, text.matches(numbers, r"\+[0-9]{8,}"))
    return kinds


def _classify_floats(magnitudes: pa.Array) -> CellKinds:
    values = magnitudes.cast(pa.float64()).to_numpy()
    kinds = np.full(len(magnitudes), Kind.FLOAT, np.uint32)
    kinds[text.matches(magnitudes, "[0-9]{2,}[eE][0-9]+")] = Kind.CODE
    out_of_range = np.isinf(values) | ((values == 0) & text.matches(magnitudes, "[0.]*[1-9].*"))
    kinds[out_of_range] = Kind.WORD
    # A long id is no safer for a .0 after it.
    whole = text.matches(magnitudes, r"[0-9]{16,20}\.0*")
    if whole.any():
        digits = pc.replace_substring_regex(magnitudes.filter(text.from_numpy(whole)), r"\..*", "")
        kinds[whole] |= _classify_integers(digits) & np.uint32(Kind.INEXACT)
    return kinds


def _mark(kinds: CellKinds, mark: Kind, where: Mask) -> None:
    kinds[where] |= np.uint32(mark)


@cache
def obstacles(kinds: Kind) -> Kind:
    """The kinds that force a column holding all of `kinds` to be text."""
    found = kinds & (Kind.WORD | SEPARATED | Kind.ZEROS | Kind.HUGE)
    if kinds & (Kind.INTEGER | Kind.FLOAT | Kind.INFINITE | Kind.CODE):
        found |= kinds & Kind.BOOLEAN
    if kinds & (Kind.FLOAT | Kind.INFINITE):
        return found | kinds & Kind.INEXACT
    return found | kinds & (Kind.CODE | (Kind.UNSIGNED if kinds & Kind.NEGATIVE else Kind.PHONE))


def type_of(kinds: Kind) -> pa.DataType:
    if obstacles(kinds):
        return pa.string()
    if kinds & (Kind.FLOAT | Kind.INFINITE):
        return pa.float64()
    if kinds & Kind.INTEGER:
        return pa.uint64() if kinds & Kind.UNSIGNED else pa.int64()
    if kinds & Kind.BOOLEAN:
        return pa.bool_()
    return pa.string() if kinds & Kind.MISSING else pa.null()
