"""Numbers as accountants write them: $1,200.00, 1.200,00 €, (5.00), 12.5%."""

import numpy as np
import pyarrow as pa

from batchcli.core import compute as pc
from batchcli.core import text
from batchcli.core.arrays import Mask
from batchcli.core.record import record

_SYMBOLS = "$¢£¥֏؋৳฿៛₠-₿￥"
# No cell has this in it unless it is meant as an amount. "ABC 123" and "555 123 456" may be codes.
SIGN_OF_AN_AMOUNT = f"[{_SYMBOLS}%]|[0-9][ \xa0\u202f'’][0-9]{{3}}[.,][0-9]"
_SPACE = "[ \xa0\u202f]?"
_CURRENCY = rf"[A-Z]{{0,3}}[{_SYMBOLS}]|[A-Z]{{3}}|kr\.?|zł|Kč|Ft|lei|Fr\.|Rs\.?|Rp|руб\.?|元|円|원"
_SIGN = "[-+−(]?"
_PARTS = (
    f"^(?P<first>{_SIGN}){_SPACE}(?P<before>(?:{_CURRENCY})?){_SPACE}(?P<second>{_SIGN})"
    "(?P<digits>[0-9.,](?:[0-9.,'’ \xa0\u202f]{0,60}[0-9.,])?)(?P<exponent>(?:[eE][+-]?[0-9]{1,2})?)"
    f"(?P<third>[-)]?){_SPACE}(?P<after>(?:{_CURRENCY}|%)?)(?P<last>\\)?)$"
)
_SIGNS, _NEGATIVE = ["", "+"], ["-", "−", "()"]


def _written_with(mark: str) -> str:
    other = "," if mark == "." else "."
    groups = [f"[1-9][0-9]{{0,2}}(?:[{it}][0-9]{{3}})+" for it in (other, "'’", " \xa0\u202f")]
    lakhs = f"[1-9][0-9]?(?:[{other}][0-9]{{2}})+[{other}][0-9]{{3}}"
    return f"(?:{'|'.join(groups)}|{lakhs}|[0-9]+)(?:[{mark}][0-9]*)?|[{mark}][0-9]+"


@record
class Amounts:
    """Cells taken apart. A null, or a cell that is no amount, fits neither decimal mark."""

    digits: pa.Array
    exponents: pa.Array
    units: pa.Array  # a currency, % or nothing
    is_negative: Mask
    fits: dict[str, Mask]  # by decimal mark

    @classmethod
    def of(cls, cells: pa.Array) -> "Amounts":
        found = pc.extract_regex(cells, _PARTS)
        part = {it.name: own.cast(text.TEXT) for it, own in zip(found.type, found.flatten(), strict=True)}
        signs = text.concat(part["first"], part["second"], part["third"], part["last"])
        is_sound = text.as_mask(pc.is_in(signs, pa.array(_SIGNS + _NEGATIVE, text.TEXT)))
        is_sound &= (text.lengths(part["before"]) == 0) | (text.lengths(part["after"]) == 0)
        units = text.concat(part["before"], part["after"])
        is_sound &= (text.lengths(part["exponent"]) == 0) | (text.lengths(units) == 0)
        return cls(
            part["digits"],
            part["exponent"],
            units,
            text.as_mask(pc.is_in(signs, pa.array(_NEGATIVE, text.TEXT))),
            {mark: is_sound & text.matches(part["digits"], _written_with(mark)) for mark in ".,"},
        )

    @property
    def is_valid(self) -> Mask:
        return self.fits["."] | self.fits[","]

    @property
    def is_ambiguous(self) -> Mask:
        """1,200 and 1.200"""
        return self.fits["."] & self.fits[","] & text.matches(self.digits, ".*[.,].*")

    def values(self, mark: str | None) -> pa.Array:
        """`mark` is for the cells that fit either. A percentage moves the point, so 0.7% is 0.007 exactly."""
        has_comma = self.fits[","] & (~self.fits["."] | (mark == ","))
        with_point, with_comma = (pc.replace_substring_regex(self.digits, f"[^0-9{it}]", "") for it in ".,")
        numerals = text.concat(
            text.chosen(["", "-"], self.is_negative),
            pc.if_else(text.from_numpy(has_comma), pc.replace_substring(with_comma, ",", "."), with_point),
            self.exponents,
            text.chosen(["", "e-2"], text.matches(self.units, "%")),
        )
        return text.nulled(numerals, np.logical_not(self.is_valid)).cast(pa.float64())
