"""Turns a text file's cells into values, once their column's type is known."""

from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from batchcli import text
from batchcli.read.kinds import INFINITY, SPACES, Kind, Notation


@dataclass(frozen=True)
class Spelling:
    """The kinds of cell in a column. A step below runs only if some cell needs it."""

    kinds: Kind
    notation: Notation

    def numerals(self, cells: pa.Array, type: pa.DataType) -> pa.Array:
        """Numbers or booleans with their own digits, in JSON's syntax. Infinities become `[-]Infinity`."""
        if self.kinds & Kind.PADDED:
            cells = pc.ascii_trim(cells, SPACES)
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

    def values(self, cells: pa.Array, type: pa.DataType) -> pa.Array:
        if pa.types.is_string(type):
            return cells
        if pa.types.is_null(type):
            return pa.nulls(len(cells))
        return self.numerals(cells, type).cast(type)
