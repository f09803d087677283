"""Dates, times and durations in ISO 8601, at their full precision."""

import datetime

import numpy as np
import pyarrow as pa

from batchcli.core import compute as pc
from batchcli.core import text
from batchcli.core.arrays import Ints

_FRACTION_DIGITS = {"s": 0, "ms": 3, "us": 6, "ns": 9}
_DAY = 86_400
_DAYS_FROM_YEAR_1 = datetime.date(1970, 1, 1).toordinal() - 1
_DAYS_TO_YEAR_10000 = datetime.date.max.toordinal() - _DAYS_FROM_YEAR_1
_DAYS_IN_400_YEARS = 146_097


def time_text(array: pa.Array) -> pa.Array:
    type = array.type
    if pa.types.is_timestamp(type):
        return _timestamps(array)
    if pa.types.is_date(type):
        ticks = array.view(pa.int32() if type == pa.date32() else pa.int64()).cast(pa.int64())
        days = _numbers(ticks) // (1 if type == pa.date32() else _DAY * 1000)
        return _dates(days, array.is_valid())
    if pa.types.is_duration(type):
        return _durations(array)
    if pa.types.is_interval(type):
        return pa.array([it and _interval(*it) for it in _interval_parts(array)], text.TEXT)
    # Arrow writes a placeholder for 24:00:00, which databases allow.
    ticks = array.view(pa.int32() if type.bit_width == 32 else pa.int64()).cast(pa.int64())
    hours, rest = np.divmod(_numbers(ticks), 3600 * 10 ** _FRACTION_DIGITS[type.unit])
    hour_text = pc.ascii_lpad(pa.array(hours, mask=text.as_mask(array.is_null())).cast(text.TEXT), 2, "0")
    return text.concat(hour_text, pc.utf8_slice_codeunits(_clock(rest, type.unit), 2))


def _clock(ticks: Ints, unit: str) -> pa.Array:
    is_fine = unit in ("us", "ns")
    clock = pa.array(ticks, pa.time64(unit)) if is_fine else pa.array(ticks.astype(np.int32), pa.time32(unit))
    return clock.cast(text.TEXT)


def _numbers(ticks: pa.Array) -> Ints:
    numbers: Ints = ticks.fill_null(0).to_numpy()
    return numbers


def _timestamps(array: pa.Array) -> pa.Array:
    """An instant with a time zone is written in UTC, so the result needs no zone database."""
    unit = array.type.unit
    days, ticks = np.divmod(_numbers(array.view(pa.int64())), _DAY * 10 ** _FRACTION_DIGITS[unit])
    return text.concat(_dates(days, array.is_valid()), "T", _clock(ticks, unit), "Z" if array.type.tz else "")


def _dates(days: Ints, valid: pa.Array) -> pa.Array:
    # Arrow writes a placeholder for a far-off date.
    far = (days < -_DAYS_FROM_YEAR_1) | (days >= _DAYS_TO_YEAR_10000)
    near = pa.array(np.where(far, 0, days).astype(np.int32), pa.date32(), mask=~text.as_mask(valid))
    written = near.cast(text.TEXT)
    if not far.any():
        return written
    return pc.replace_with_mask(
        written, pa.array(far), pa.array(map(_far_date, days[far].tolist()), text.TEXT)
    )


def _far_date(days: int) -> str:
    """The calendar repeats every 400 years."""
    cycles, day = divmod(days + _DAYS_FROM_YEAR_1, _DAYS_IN_400_YEARS)
    date = datetime.date.fromordinal(day + 1)
    year = date.year + 400 * cycles
    return f"{year:+07d}-{date.month:02d}-{date.day:02d}"


def _durations(array: pa.Array) -> pa.Array:
    digits = _FRACTION_DIGITS[array.type.unit]
    ticks = array.view(pa.int64())
    size = pc.ascii_lpad(pc.ascii_ltrim(ticks.cast(text.TEXT), "-"), digits + 1, "0")
    if digits:
        size = pc.binary_replace_slice(size, -digits, -digits, ".")
    return text.concat(text.chosen(["PT", "-PT"], _numbers(ticks) < 0), size, "S")


def _interval_parts(array: pa.Array) -> list[tuple[int, int, int] | None]:
    layout = np.dtype([("months", "i4"), ("days", "i4"), ("nanoseconds", "i8")])
    parts = np.frombuffer(array.buffers()[1] or b"", layout, len(array), array.offset * layout.itemsize)
    return [
        it if valid else None for it, valid in zip(parts.tolist(), array.is_valid().to_pylist(), strict=True)
    ]


def _interval(months: int, days: int, nanoseconds: int) -> str:
    seconds, fraction = divmod(abs(nanoseconds), 10**9)
    return f"P{months}M{days}DT{'-' * (nanoseconds < 0)}{seconds}.{fraction:09d}S"
