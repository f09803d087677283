"""What --trim, --na-values and --types do to cells of text."""

import json
import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from batchcli.core import compute as pc
from batchcli.core import text
from batchcli.core.arrays import Mask
from batchcli.core.cells.amounts import Amounts
from batchcli.core.cells.kinds import GROUPED, SPACES, Notation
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
_WANTED = {
    "int": "a whole number within 64 bits",
    "float": "a number",
    "bool": "true or false",
    "date": "an ISO 8601 date",
    "timestamp": "an ISO 8601 time in microseconds with no zone (timestamptz takes zones)",
    "timestamptz": "an ISO 8601 time in microseconds with a zone",
    "amount": "an amount such as $1,200.00 or 12.5%",
    "json": "valid JSON",
}
_BOOLEANS = ["false", "true", "0", "1", "no", "yes", "f", "t", "n", "y"]


@record
class Cleanup:
    trim: bool
    na_values: Sequence[str]

    def __bool__(self) -> bool:
        return self.trim or bool(self.na_values)

    @property
    def sentinels(self) -> dict[str, bool]:
        """Each with whether it is a whole number: -999 is written -999.0 among floats."""
        return {it.strip(): bool(re.fullmatch(r"-?[0-9]+", it.strip())) for it in self.na_values}

    def apply(self, cells: pa.Array) -> pa.Array:
        bare, sentinels = pc.utf8_trim(cells, SPACES), self.sentinels
        missing = text.as_mask(pc.is_in(bare, pa.array(list(sentinels), text.TEXT)))
        if wholes := [it for it in sentinels if sentinels[it]]:
            missing |= text.matches(bare, f"(?:{'|'.join(wholes)})[.,]0*")
        return (
            text.nulled(bare, missing | (text.lengths(bare) == 0))
            if self.trim
            else text.nulled(cells, missing)
        )


def read_as(cells: pa.Array, type: str, notation: Notation) -> tuple[pa.Array, Mask]:
    """The cells as one of TYPES other than text, and which of them are not that. Those become null."""
    bare = pc.utf8_trim(cells, SPACES)
    bare = text.nulled(bare, notation.is_missing(bare))
    given = text.as_mask(bare.is_valid())
    if type == "bool":
        found = pc.index_in(pc.ascii_lower(bare), pa.array(_BOOLEANS, text.TEXT))
        values = pc.bit_wise_and(found, 1).cast(pa.bool_())
    elif type == "amount":
        values = text.nulled(bare, ~Amounts.of(bare).is_valid)
    elif type == "json":
        values = text.nulled(bare, np.array([not _is_json(it) for it in bare.to_pylist()], np.bool_))
    else:
        values = cast_where_possible(
            _numerals(bare, type, notation) if type in ("int", "float") else bare, TYPES[type]
        )
    return values, given & text.as_mask(values.is_null())


def _is_json(cell: str | None) -> bool:
    try:
        json.loads(cell or "null")
    except (ValueError, RecursionError):
        return False
    return True


def forced_column(name: str, type: str) -> Column:
    return Column(
        pa.field(name, TYPES[type]), is_forced=True, written_as=type if type in PARSED_LATER else None
    )


def misfit(cell: object, column: str, type: str) -> str:
    return f"column {quoted(column)}: {quoted(cell)} is not {_WANTED[type]}, as {flag('--types')} says it is"


def _numerals(cells: pa.Array, type: str, notation: Notation) -> pa.Array:
    """Arrow's own cast would take 0x10 for 16 and 1e999 for infinity, so those become null."""
    cells = notation.with_points(cells)
    grouped = pa.array(text.matches(cells, GROUPED))
    if grouped.true_count:
        cells = pc.if_else(grouped, pc.replace_substring(cells, ",", ""), cells)
    if type == "int":
        cells = text.rewrite(cells, r"\+[0-9]+|[+-]?[0-9]+\.0*", r"^\+?(-?[0-9]+).*", r"\1")
        return text.nulled(cells, ~text.matches(cells, "-?[0-9]+"))
    long = text.matches(cells, r".*[eE][+-]?[0-9]{3,}|[+-]?[0-9]{300,}.*")
    sizes = np.abs(
        cast_where_possible(text.nulled(cells, ~long), pa.float64()).to_numpy(zero_copy_only=False)
    )
    return text.nulled(cells, np.isinf(sizes) | ((sizes == 0) & text.matches(cells, "[-+0.]*[1-9].*")))


def cast_where_possible(cells: pa.Array, type: pa.DataType) -> pa.Array:
    """Null where it is not. Arrow fails a whole array for one cell, so that cell is found by halving."""
    try:
        return cells.cast(type)
    except pa.ArrowInvalid:
        if len(cells) == 1:
            return pa.nulls(1, type)
    middle = len(cells) // 2
    return pa.concat_arrays([cast_where_possible(half, type) for half in (cells[:middle], cells[middle:])])
