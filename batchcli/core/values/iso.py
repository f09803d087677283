"""Reads dates and times that are written in ISO 8601."""

import numpy as np
import pyarrow as pa

from batchcli.core import compute as pc
from batchcli.core import text
from batchcli.core.arrays import Mask
from batchcli.core.cells.overrides import cast_where_possible

_CLOCK = "[T ](?:[01][0-9]|2[0-3])(?::[0-5][0-9](?::[0-5][0-9](?:[.,][0-9]{1,9})?)?)?"
_MONTH = "[0-9]{4}-(?:0[1-9]|1[0-2])"
_DATE = f"{_MONTH}-(?:0[1-9]|[12][0-9]|3[01])"
_ZONE = "(?:Z|[+-][0-9]{2}(?::?[0-9]{2})?)"


def read_instants(cells: pa.Array, unit: str) -> tuple[pa.Array, Mask]:
    """Each cell's ticks since 1970, or null if it is no such time; and which have a zone. Finer digits are cut."""
    cells = pc.ascii_upper(pc.ascii_trim_whitespace(cells))
    cells = text.rewrite(cells, _MONTH, "$", "-01")
    cells = text.rewrite(cells, "[0-9]{8}T[0-9]{6}.*", r"^(....)(..)(..T..)(..)", r"\1-\2-\3:\4:")
    is_zoned = text.matches(cells, _DATE + _CLOCK + _ZONE)
    is_local = text.matches(cells, f"{_DATE}(?:{_CLOCK})?")
    cells = text.nulled(cells, ~(is_zoned | is_local))
    cells = text.rewrite(cells, ".*,.*", ",", ".")
    if unit == "us":
        cells = text.rewrite(cells, r".*\.[0-9]{7}.*", r"(\.[0-9]{6})[0-9]+", r"\1")
    local, zoned = (
        cast_where_possible(text.nulled(cells, other), pa.timestamp(unit, zone)).cast(pa.int64())
        for other, zone in ((is_zoned, None), (np.logical_not(is_zoned), "UTC"))
    )
    return pc.coalesce(local, zoned), is_zoned
