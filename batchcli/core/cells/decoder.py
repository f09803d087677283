"""Turns a text file's cells into values, once their column's type is known."""

from dataclasses import dataclass

import pyarrow as pa

from batchcli.core import compute as pc
from batchcli.core import text
from batchcli.core.arrow_types import is_text, working_type
from batchcli.core.cells.kinds import BLANK, INFINITY, SPACES, Kind, Notation


@dataclass(frozen=True)
class TextDecoder:
    """The kinds of cell in a column. A step below runs only if some cell needs it."""

    kinds: Kind
    notation: Notation

    def numerals(self, cells: pa.Array, type: pa.DataType) -> pa.Array:
        """Numbers or booleans with their own digits, in JSON's syntax. Infinities become `[-]Infinity`."""
        cells = self.notation.with_points(cells)
        if self.kinds & Kind.PADDED:
            cells = pc.utf8_trim(cells, SPACES)
        if self.kinds & Kind.MISSING:
            cells = text.nulled(cells, self.notation.is_missing(cells))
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
            cells = text.concat(cells, text.chosen(["", ".0"], text.as_mask(whole)))
        return cells

    def standard(self, cells: pa.Array, type: pa.DataType) -> pa.Array:
        """The cells as they were typed, but with decimal points."""
        has_fractions = pa.types.is_floating(type) or pa.types.is_decimal(type)
        return self.notation.with_points(cells) if has_fractions else cells

    def values(self, cells: pa.Array, type: pa.DataType) -> pa.Array:
        if is_text(type):
            return cells
        if not self.kinds & ~BLANK:
            return pa.nulls(len(cells), working_type(type))
        return self.numerals(cells, type).cast(type)


# It calls for no step, so the text of its cells is copied as it stands.
COPIED = TextDecoder(Kind.WORD, Notation())
