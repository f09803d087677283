"""The column of --time."""

import re
from bisect import bisect_left
from dataclasses import replace
from fractions import Fraction
from typing import Any, Self, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import types

from batchcli.core import text
from batchcli.core.arrays import Ints
from batchcli.core.arrow_types import is_text
from batchcli.core.cell_kinds import Notation
from batchcli.core.errors import OptionError
from batchcli.core.forced_types import read_as, read_instants
from batchcli.core.messages import flag, quoted
from batchcli.core.options import refuse
from batchcli.core.record import record
from batchcli.core.value_text import as_categories
from batchcli.plan.columns.key import Key

# A number, or ticks since 1970. Python compares these exactly.
Moment: TypeAlias = int | float | Fraction

_TICKS = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_NUMBER = re.compile(r"[+-]?(?:[0-9]{1,30}\.?[0-9]{0,30}|\.[0-9]{1,30})(?:[eE][+-]?[0-9]{1,2})?")
_STEP = 1 << 16


@record
class Times:
    name: str
    values: NDArray[Any]
    unit: str | None = None  # None for plain numbers
    is_zoned: bool = False

    def take(self, rows: Ints) -> Self:
        return replace(self, values=self.values[rows])

    def of_row(self, row: int) -> Moment:
        moment: Moment = self.values[row].item()
        return moment

    def rows_before(self, moment: Moment) -> int:
        """Once they ascend."""
        return bisect_left(range(len(self.values)), moment, key=self.of_row)

    def shown(self, row: int) -> str:
        if self.unit is None:
            return str(self.of_row(row))
        instant = np.array(self.values[row]).view(f"datetime64[{self.unit}]")
        return str(np.datetime_as_string(instant, "auto", "UTC" if self.is_zoned else "naive"))

    def named(self, written: str) -> Moment:
        """A time of --split-at."""
        start = f"{flag('--split-at')}: column {quoted(self.name)} holds"
        if self.unit is None:
            refuse(not _NUMBER.fullmatch(written), f"{start} numbers, and {quoted(written)} is none")
            return float(written) if self.values.dtype.kind == "f" else Fraction(written)
        cell = pa.array([written.encode(errors="replace")], text.TEXT)
        ticks, is_zoned = read_instants(cell, unit := _unit_for(cell))
        if ticks.null_count:
            raise OptionError(f"{start} times, and {quoted(written)} is not one such as 2024-06-30T12:00")
        refuse(
            is_zoned[0] and not self.is_zoned, f"{start} times with no zone, but {quoted(written)} has one"
        )
        return Fraction(ticks[0].as_py() * _TICKS[self.unit], _TICKS[unit])

    def assumes_utc(self, split_at: str) -> bool:
        return self.is_zoned and not read_instants(pa.array(split_at.split(","), text.TEXT), "us")[1].all()

    def span(self, seconds: Fraction) -> Fraction:
        if self.unit is None:
            raise OptionError(
                f"{flag('--gap')}: column {quoted(self.name)} holds plain numbers, which have no unit of time; "
                "give a row count"
            )
        return seconds * _TICKS[self.unit]


def read_times(key: Key) -> Times:
    values = as_categories(key.values)
    key.refuse(text.as_mask(values.is_null()), "has no place in time")
    type = values.type
    if is_text(type):
        return _from_text(key, values)
    if types.is_date(type):
        values = values.cast(pa.timestamp("ms"))
    if types.is_timestamp(values.type):
        return Times(key.name, values.cast(pa.int64()).to_numpy(), values.type.unit, bool(values.type.tz))
    if not key.is_number:
        key.refuse_type("time")
    if not types.is_integer(type):
        # Through their text, so that a float32 equals the time that a user would type for it.
        values = values if type == pa.float64() else values.cast(text.TEXT).cast(pa.float64())
        key.refuse(np.isinf(values.to_numpy()), "has no place in time")
    return Times(key.name, values.to_numpy())


def _from_text(key: Key, cells: pa.Array) -> Times:
    if not read_as(cells[:1], "float", Notation())[1].any():
        numbers, wrong = read_as(cells, "float", Notation())
        numbers = numbers.to_numpy(zero_copy_only=False)
        key.refuse(wrong | ~np.isfinite(numbers), "is not a number, as the first time is")
        return Times(key.name, numbers)
    unit, ticks, is_zoned = _unit_for(cells), np.zeros(len(cells), np.int64), np.zeros(len(cells), np.bool_)
    wrong = np.zeros(len(cells), np.bool_)
    for own in (slice(at, at + _STEP) for at in range(0, len(cells), _STEP)):
        found, is_zoned[own] = read_instants(cells[own], unit)
        ticks[own], wrong[own] = found.fill_null(0).to_numpy(), text.as_mask(found.is_null())
    key.refuse(
        wrong, "is not an ISO 8601 time such as 2024-06-30 or 2024-06-30T12:00:00Z, so its order is unknown"
    )
    key.refuse(is_zoned != is_zoned[:1], "can't be compared with the first time, since only one has a zone")
    return Times(key.name, ticks, unit, bool(is_zoned.any()))


def _unit_for(cells: pa.Array) -> str:
    """Nanoseconds reach only from 1677 to 2262."""
    return "ns" if text.matches(cells, ".*[.,][0-9]{6}[0-9]*[1-9].*").any() else "us"
