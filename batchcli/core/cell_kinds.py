"""The kinds of cell in a text file, the one type that holds a column of them without loss, and their values."""

from dataclasses import dataclass
from enum import IntFlag, auto
from functools import cache

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from batchcli.core import compute as pc
from batchcli.core import text
from batchcli.core.arrays import Ints, Mask
from batchcli.core.arrow_types import is_text, working_type

CellKinds = NDArray[np.uint32]


class Kind(IntFlag):
    """What a cell looks like. Each cell has one of the first eleven kinds, and any of the marks that follow them."""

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
    """Whether a cell spells a missing value, as NA and null do."""
    return word.strip(SPACES).lower() in MISSING_WORDS


@dataclass(frozen=True)
class Notation:
    """How a file writes its values: with a decimal point, or with a decimal comma."""

    decimal: str = "."

    def with_points(self, cells: pa.Array) -> pa.Array:
        """Return the cells with commas and points swapped if the decimal mark is a comma, and else unchanged."""
        if self.decimal == ".":
            return cells
        swap = np.arange(256, dtype=np.uint8)
        swap[[ord(","), ord(".")]] = ord("."), ord(",")
        offsets = text.offsets_of(cells)
        swapped = text.from_offsets(swap[text.bytes_of(cells)], offsets - offsets[0])
        return text.set_null(swapped, text.as_mask(cells.is_null()))

    def is_missing(self, bare: pa.Array) -> Mask:
        """Return which cells spell a missing value. Their surrounding spaces must have been trimmed."""
        return text.as_mask(pc.is_in(pc.ascii_lower(bare), pa.array(MISSING_WORDS, text.TEXT)))


def classify(cells: pa.Array, notation: Notation, likely: Kind = Kind.INTEGER) -> CellKinds:
    """Return the `Kind` of each cell. `likely` makes no difference but to speed: that form is tried first."""
    kinds = _classify_forms(cells, notation, likely)
    may_be_long = (kinds & np.uint32(Kind.FLOAT) != 0) & (text.byte_lengths(cells) > MOST_PLAIN_DIGITS + 1)
    if may_be_long.any():
        floats = notation.with_points(cells.filter(text.from_numpy(may_be_long)))
        may_be_long[may_be_long] = text.matches(floats, rf"[{SPACES}]*[+-]?{LONG_FLOAT}\.?[{SPACES}]*")
        _mark(kinds, Kind.LONG, may_be_long)
    return kinds


def _classify_forms(cells: pa.Array, notation: Notation, likely: Kind) -> CellKinds:
    """Try the common forms in turn, each on only the cells that no earlier form has matched."""
    kinds = np.full(len(cells), Kind.EMPTY, np.uint32)
    positions = np.flatnonzero(text.as_mask(cells.is_valid()))
    unmatched = notation.with_points(cells.drop_null())
    if likely == Kind.INTEGER and len(unmatched):
        found, digit_kinds = _classify_bare_digits(unmatched)
        kinds[positions[found]] = digit_kinds
        positions = positions[~found]
        unmatched = unmatched.filter(text.from_numpy(~found))
    for kind in sorted(_PLAIN_FORMS, key=lambda kind: not kind & likely):
        if not len(unmatched):
            return kinds
        found = (
            _are_booleans(unmatched) if kind == Kind.BOOLEAN else text.matches(unmatched, _PLAIN_FORMS[kind])
        )
        kinds[positions[found]] = kind
        positions = positions[~found]
        unmatched = unmatched.filter(text.from_numpy(~found))
    if len(unmatched):
        kinds[positions] = _classify_unusual(unmatched, notation)
    return kinds


def _classify_bare_digits(cells: pa.Array) -> tuple[Mask, Ints]:
    """Return which cells are a few digits and nothing else, and the kinds of those. This is faster than a pattern."""
    offsets = text.offsets_of(cells)
    lengths = text.byte_lengths(cells)
    found = text.as_mask(pc.ascii_is_decimal(cells)) & (lengths <= MOST_PLAIN_DIGITS)
    first_digits = text.bytes_of(cells)[offsets[:-1][found] - offsets[0]]
    has_leading_zero = (first_digits == ord("0")) & (lengths[found] > 1)
    return found, np.where(has_leading_zero, int(Kind.INTEGER | Kind.ZEROS), int(Kind.INTEGER))


def _are_booleans(cells: pa.Array) -> Mask:
    return text.as_mask(pc.is_in(pc.ascii_lower(cells), pa.array(["true", "false"], text.TEXT)))


def _classify_unusual(cells: pa.Array, notation: Notation) -> CellKinds:
    """Return the kinds of cells that have none of the plain forms."""
    bare = pc.utf8_trim(cells, SPACES)
    kinds = np.full(len(cells), Kind.WORD, np.uint32)
    kinds[_are_booleans(bare)] = Kind.BOOLEAN
    kinds[text.matches(bare, INFINITY)] = Kind.INFINITE
    if pc.match_substring(bare, ",").true_count:
        is_foreign = text.matches(bare, _FOREIGN)
        is_grouped = text.matches(bare, GROUPED)
        kinds[is_foreign] = Kind.FOREIGN
        kinds[is_grouped] = Kind.GROUPED
        kinds[is_foreign & is_grouped] = Kind.TWO_WAYS
    numeric = text.matches(bare, _NUMBER)
    if numeric.any():
        kinds[numeric] = _classify_numbers(bare.filter(text.from_numpy(numeric)))
    kinds[notation.is_missing(bare)] = Kind.MISSING
    _mark(kinds, Kind.PADDED, text.byte_lengths(bare) < text.byte_lengths(cells))
    return kinds


def _classify_numbers(numbers: pa.Array) -> CellKinds:
    """Return the kinds of cells that are known to be numbers of some spelling."""
    magnitudes = pc.ascii_ltrim(numbers, "+-")
    whole = text.as_mask(pc.ascii_is_decimal(magnitudes))
    kinds = np.empty(len(numbers), np.uint32)
    kinds[whole] = _classify_integers(numbers.filter(text.from_numpy(whole)))
    kinds[~whole] = _classify_floats(magnitudes.filter(text.from_numpy(~whole)))
    _mark(kinds, Kind.LOOSE, text.matches(numbers, r"\+.*|-?\..*|.*\.(?:[eE].*)?"))
    _mark(kinds, Kind.ZEROS, text.matches(magnitudes, "0[0-9].*"))
    return kinds


def _classify_integers(numbers: pa.Array) -> CellKinds:
    """Return the kinds of whole numbers, marked by which types can hold them."""
    is_negative = text.as_mask(pc.starts_with(numbers, "-"))
    # Strings of digits of one length compare as their numbers do.
    digits = pc.ascii_lpad(pc.ascii_ltrim(numbers, "+-0"), 20, "0")
    is_huge = (text.byte_lengths(digits) > 20) | text.as_mask(
        pc.greater(digits, text.literal(str(2**64 - 1)))
    )
    magnitudes = pc.if_else(text.from_numpy(is_huge), text.literal("0"), digits).cast(pa.uint64()).to_numpy()
    # A float64 holds an integer exactly if it has at most 53 bits once its trailing zero bits are removed.
    lowest_set_bit = np.maximum(magnitudes & (~magnitudes + np.uint64(1)), np.uint64(1))

    kinds = np.full(len(numbers), Kind.INTEGER, np.uint32)
    _mark(kinds, Kind.NEGATIVE, is_negative)
    _mark(kinds, Kind.HUGE, is_huge | (is_negative & (magnitudes > 2**63)))
    _mark(kinds, Kind.UNSIGNED, ~is_negative & (magnitudes >= 2**63))
    _mark(kinds, Kind.INEXACT, magnitudes // lowest_set_bit >= 2**53)
    _mark(kinds, Kind.PHONE, text.matches(numbers, r"\+[0-9]{8,}"))
    return kinds


def _classify_floats(magnitudes: pa.Array) -> CellKinds:
    """Return the kinds of numbers with a point or an exponent, given without their signs."""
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
    """Add a mark to the kinds of the cells for which `where` is true."""
    kinds[where] |= np.uint32(mark)


@cache
def kinds_forcing_text(kinds: Kind) -> Kind:
    """Return those of a column's kinds that keep it from being numbers or booleans."""
    culprits = Kind.WORD | SEPARATED | Kind.ZEROS | Kind.HUGE
    if kinds & (Kind.INTEGER | Kind.FLOAT | Kind.INFINITE | Kind.CODE):
        culprits |= Kind.BOOLEAN
    if kinds & (Kind.FLOAT | Kind.INFINITE):
        culprits |= Kind.INEXACT
    elif kinds & Kind.NEGATIVE:
        culprits |= Kind.CODE | Kind.UNSIGNED
    else:
        culprits |= Kind.CODE | Kind.PHONE
    return kinds & culprits


def infer_type(kinds: Kind) -> pa.DataType:
    """Return the narrowest type that holds cells of all these kinds without changing any."""
    if kinds_forcing_text(kinds):
        return pa.string()
    if kinds & (Kind.FLOAT | Kind.INFINITE):
        return pa.float64()
    if kinds & Kind.INTEGER:
        return pa.uint64() if kinds & Kind.UNSIGNED else pa.int64()
    if kinds & Kind.BOOLEAN:
        return pa.bool_()
    return pa.string() if kinds & Kind.MISSING else pa.null()


@dataclass(frozen=True)
class TextDecoder:
    """Turns a column's cells from text into values. `kinds` says which steps of that its cells need."""

    kinds: Kind
    notation: Notation

    def numerals(self, cells: pa.Array, type: pa.DataType) -> pa.Array:
        """Respell numbers or booleans in JSON's syntax, keeping their digits. An infinity becomes `[-]Infinity`."""
        cells = self.notation.with_points(cells)
        if self.kinds & Kind.PADDED:
            cells = pc.utf8_trim(cells, SPACES)
        if self.kinds & Kind.MISSING:
            cells = text.set_null(cells, self.notation.is_missing(cells))
        if pa.types.is_boolean(type):
            return pc.ascii_lower(cells)
        if self.kinds & Kind.INFINITE:
            cells = text.rewrite(cells, INFINITY, r"^\+?(-?).*", r"\1Infinity")
        if self.kinds & Kind.LOOSE:
            cells = pc.ascii_ltrim(cells, "+")
            cells = text.rewrite(cells, r"-?\..*", r"\.", "0.")
            cells = text.rewrite(cells, r".*\.(?:[eE].*)?", r"\.", ".0")
        if pa.types.is_floating(type) and self.kinds & Kind.INTEGER:
            whole = pc.ascii_is_decimal(pc.ascii_ltrim(cells, "-"))
            cells = text.concat(cells, text.choose(["", ".0"], text.as_mask(whole)))
        return cells

    def standard(self, cells: pa.Array, type: pa.DataType) -> pa.Array:
        """Return the cells as they were typed, except that numbers have a decimal point."""
        has_fractions = pa.types.is_floating(type) or pa.types.is_decimal(type)
        return self.notation.with_points(cells) if has_fractions else cells

    def values(self, cells: pa.Array, type: pa.DataType) -> pa.Array:
        """Return the cells as values of this type."""
        if is_text(type):
            return cells
        if not self.kinds & ~BLANK:
            return pa.nulls(len(cells), working_type(type))
        return self.numerals(cells, type).cast(type)


# A decoder that changes nothing, for text that is copied as it stands.
COPIED = TextDecoder(Kind.WORD, Notation())
