"""Reads cells of text as the user says: --trim, --na-values and --types, with amounts."""

import json
import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from batchcli.core import compute as pc
from batchcli.core import text
from batchcli.core.arrays import Mask
from batchcli.core.arrow_types import cast_where_possible
from batchcli.core.cell_kinds import GROUPED, SPACES, Notation
from batchcli.core.column import Column
from batchcli.core.messages import flag, quoted
from batchcli.core.record import record

TYPES = {
    "text": pa.string(),
    "int": pa.int64(),
    "float": pa.float64(),
    "bool": pa.bool_(),
    "date": pa.date32(),
    "timestamp": pa.timestamp("us"),
    "timestamptz": pa.timestamp("us", "UTC"),
    "amount": pa.string(),
    "json": pa.string(),
}
# A cell of these is only checked. It stays text until its whole column has been seen.
PARSED_LATER = ("amount", "json")
DATE_TYPES = ("date", "timestamp", "timestamptz")
_WANTED = {
    "int": "a whole number within 64 bits",
    "float": "a number",
    "bool": "true or false",
    "date": "a date with no time of day",
    "timestamp": "a time in microseconds with no zone (timestamptz takes zones)",
    "timestamptz": "a time in microseconds with a zone",
    "amount": "an amount such as $1,200.00 or 12.5%",
    "json": "valid JSON",
}
_BOOLEANS = ["false", "true", "0", "1", "no", "yes", "f", "t", "n", "y"]


@record
class Cleanup:
    """What --trim and --na-values do to cells before their type is inferred. It is false if it does nothing."""

    trim: bool
    na_values: Sequence[str]

    def __bool__(self) -> bool:
        return self.trim or bool(self.na_values)

    @property
    def sentinels(self) -> dict[str, bool]:
        """The cells that --na-values makes missing, each with whether it is an integer: -999 also matches -999.0."""
        return {value.strip(): bool(re.fullmatch(r"-?[0-9]+", value.strip())) for value in self.na_values}

    def apply(self, cells: pa.Array) -> pa.Array:
        """Return the cells with the sentinels as nulls, and trimmed if that is asked for."""
        bare = pc.utf8_trim(cells, SPACES)
        is_missing = text.as_mask(pc.is_in(bare, pa.array(list(self.sentinels), text.TEXT)))
        if integers := [value for value, is_integer in self.sentinels.items() if is_integer]:
            is_missing |= text.matches(bare, f"(?:{'|'.join(integers)})[.,]0*")
        if self.trim:
            return text.set_null(bare, is_missing | (text.byte_lengths(bare) == 0))
        return text.set_null(cells, is_missing)


def spelled_date_type(type: str, format: str) -> str:
    """Return the name for one of `DATE_TYPES` whose cells are in this format, or if it is empty, in any spelling.

    Such cells are only checked, like those of `PARSED_LATER`. The plain type takes just ISO 8601.
    """
    return f"{type}:{format}"


def split_date_type(type: str | None) -> tuple[str, str]:
    """Return the type and the format in a name that `spelled_date_type` has made. Any other gives two empty texts."""
    plain, colon, format = (type or "").partition(":")
    return (plain, format) if colon else ("", "")


def scanned_type(type: str) -> pa.DataType:
    """Return the type of the values that `read_as` gives."""
    return TYPES.get(type, pa.string())


def read_as(cells: pa.Array, type: str, notation: Notation) -> tuple[pa.Array, Mask]:
    """Read cells as one of `TYPES` other than text. Return the values, and which cells did not fit and became null."""
    bare = pc.utf8_trim(cells, SPACES)
    bare = text.set_null(bare, notation.is_missing(bare))
    if type == "bool":
        # In the list, each word for false is followed by its word for true.
        positions = pc.index_in(pc.ascii_lower(bare), pa.array(_BOOLEANS, text.TEXT))
        values = pc.bit_wise_and(positions, 1).cast(pa.bool_())
    elif type == "amount":
        values = text.set_null(bare, ~Amounts.of(bare).is_valid)
    elif type == "json":
        values = text.set_null(bare, np.array([not _is_json(cell) for cell in bare.to_pylist()], np.bool_))
    elif type in ("int", "float"):
        values = cast_where_possible(_clean_numerals(bare, type, notation), TYPES[type])
    elif type in DATE_TYPES:
        values = cast_where_possible(bare, TYPES[type])
    else:
        from batchcli.core.dates import DateSpelling, read_dates

        plain, format = split_date_type(type)
        values = text.set_null(
            bare, text.as_mask(read_dates(bare, TYPES[plain], DateSpelling(format)).is_null())
        )
    return values, text.as_mask(bare.is_valid()) & text.as_mask(values.is_null())


def _is_json(cell: str | None) -> bool:
    try:
        json.loads(cell or "null")
    except (ValueError, RecursionError):
        return False
    return True


def forced_column(name: str, type: str) -> Column:
    """Return a column with one of the types of --types."""
    is_parsed_later = type in PARSED_LATER or type not in TYPES
    field = pa.field(name, scanned_type(type))
    return Column(field, is_forced=True, written_as=type if is_parsed_later else None)


def describe_misfit(cell: object, column: str, type: str) -> str:
    """Return the message for a cell that can't be read as the type that --types names."""
    place = f"column {quoted(column)}: {quoted(cell)}"
    plain, format = split_date_type(type)
    if plain:
        from batchcli.core.dates import DateSpelling, read_instants

        spelling = DateSpelling(format)
        ticks, _ = read_instants(spelling.to_iso(pa.array([str(cell)], text.TEXT)), "us")
        if ticks.null_count:
            return f"{place} {spelling.describe_misfit(str(cell))}"
    return f"{place} is not {_WANTED[plain or type]}, as {flag('--types')} says it is"


def _clean_numerals(cells: pa.Array, type: str, notation: Notation) -> pa.Array:
    """Respell numbers for Arrow's cast. That would take 0x10 for 16 and 1e999 for infinity, so those become null."""
    cells = notation.with_points(cells)
    is_grouped = pa.array(text.matches(cells, GROUPED))
    if is_grouped.true_count:
        cells = pc.if_else(is_grouped, pc.replace_substring(cells, ",", ""), cells)
    if type == "int":
        cells = text.rewrite(cells, r"\+[0-9]+|[+-]?[0-9]+\.0*", r"^\+?(-?[0-9]+).*", r"\1")
        return text.set_null(cells, ~text.matches(cells, "-?[0-9]+"))
    may_be_out_of_range = text.matches(cells, r".*[eE][+-]?[0-9]{3,}|[+-]?[0-9]{300,}.*")
    suspects = cast_where_possible(text.set_null(cells, ~may_be_out_of_range), pa.float64())
    floats = suspects.to_numpy(zero_copy_only=False)
    has_underflowed = (floats == 0) & text.matches(cells, "[-+0.]*[1-9].*")
    return text.set_null(cells, np.isinf(floats) | has_underflowed)


_SYMBOLS = "$¢£¥֏؋৳฿៛₠-₿￥"
# No cell has this in it unless it is meant as an amount. "ABC 123" and "555 123 456" may be codes.
SIGN_OF_AN_AMOUNT = f"[{_SYMBOLS}%]|[0-9][ \xa0\u202f'’][0-9]{{3}}[.,][0-9]"
_SPACE = "[ \xa0\u202f]?"
_CURRENCY = rf"[A-Z]{{0,3}}[{_SYMBOLS}]|[A-Z]{{3}}|kr\.?|zł|Kč|Ft|lei|Fr\.|Rs\.?|Rp|руб\.?|元|円|원"
_SIGN = "[-+−(]?"
_AMOUNT_PARTS = (
    f"^(?P<first>{_SIGN}){_SPACE}(?P<before>(?:{_CURRENCY})?){_SPACE}(?P<second>{_SIGN})"
    "(?P<digits>[0-9.,](?:[0-9.,'’ \xa0\u202f]{0,60}[0-9.,])?)(?P<exponent>(?:[eE][+-]?[0-9]{1,2})?)"
    f"(?P<third>[-)]?){_SPACE}(?P<after>(?:{_CURRENCY}|%)?)(?P<last>\\)?)$"
)
_POSITIVE = ["", "+"]
_NEGATIVE = ["-", "−", "()"]


def _amount_pattern(mark: str) -> str:
    """Return the pattern of a number that has this decimal mark, and any usual grouping of its digits."""
    other = "," if mark == "." else "."
    groups = [f"[1-9][0-9]{{0,2}}(?:[{separator}][0-9]{{3}})+" for separator in (other, "'’", " \xa0\u202f")]
    lakhs = f"[1-9][0-9]?(?:[{other}][0-9]{{2}})+[{other}][0-9]{{3}}"
    return f"(?:{'|'.join(groups)}|{lakhs}|[0-9]+)(?:[{mark}][0-9]*)?|[{mark}][0-9]+"


@record
class Amounts:
    """Cells such as $1,200.00, 1.200,00 €, (5.00) and 12.5%, taken apart.

    A null, or a cell that is no amount, fits neither decimal mark.
    """

    digits: pa.Array
    exponents: pa.Array
    units: pa.Array  # a currency, % or nothing
    is_negative: Mask
    fits: dict[str, Mask]  # by decimal mark

    @classmethod
    def of(cls, cells: pa.Array) -> "Amounts":
        """Take cells such as -$1,200.50 apart into sign, unit, digits and exponent."""
        matches = pc.extract_regex(cells, _AMOUNT_PARTS)
        part = {
            field.name: values.cast(text.TEXT)
            for field, values in zip(matches.type, matches.flatten(), strict=True)
        }
        signs = text.concat(part["first"], part["second"], part["third"], part["last"])
        units = text.concat(part["before"], part["after"])
        has_one_sign = text.as_mask(pc.is_in(signs, pa.array(_POSITIVE + _NEGATIVE, text.TEXT)))
        has_one_unit = (text.byte_lengths(part["before"]) == 0) | (text.byte_lengths(part["after"]) == 0)
        has_unit_and_exponent = (text.byte_lengths(part["exponent"]) > 0) & (text.byte_lengths(units) > 0)
        is_well_formed = has_one_sign & has_one_unit & ~has_unit_and_exponent
        return cls(
            part["digits"],
            part["exponent"],
            units,
            text.as_mask(pc.is_in(signs, pa.array(_NEGATIVE, text.TEXT))),
            {mark: is_well_formed & text.matches(part["digits"], _amount_pattern(mark)) for mark in ".,"},
        )

    @property
    def is_valid(self) -> Mask:
        return self.fits["."] | self.fits[","]

    @property
    def is_ambiguous(self) -> Mask:
        """Which cells have a different value with each decimal mark, as 1,200 and 1.200 do."""
        return self.fits["."] & self.fits[","] & text.matches(self.digits, ".*[.,].*")

    def values(self, mark: str | None) -> pa.Array:
        """Return the amounts as floats. `mark` is the decimal mark of the cells that would fit either."""
        has_decimal_comma = self.fits[","] & (~self.fits["."] | (mark == ","))
        read_with_point = pc.replace_substring_regex(self.digits, "[^0-9.]", "")
        read_with_comma = pc.replace_substring(
            pc.replace_substring_regex(self.digits, "[^0-9,]", ""), ",", "."
        )
        numerals = text.concat(
            text.choose(["", "-"], self.is_negative),
            pc.if_else(text.from_numpy(has_decimal_comma), read_with_comma, read_with_point),
            self.exponents,
            # Moving the point, unlike dividing by 100, makes 0.7% exactly 0.007.
            text.choose(["", "e-2"], text.matches(self.units, "%")),
        )
        return text.set_null(numerals, np.logical_not(self.is_valid)).cast(pa.float64())
