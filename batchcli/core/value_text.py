"""The text of values that do not nest. CSV and JSON share it, and differ only in their quoting."""

import base64
import datetime
from decimal import Decimal

import numpy as np
import orjson
import pyarrow as pa
from pyarrow import types

from batchcli.core import compute as pc
from batchcli.core import text
from batchcli.core.arrays import Ints
from batchcli.core.arrow_types import (
    is_bytes,
    is_text,
    list_parts,
    recast,
    reorder_items,
    tensor_order,
    working_type,
)

NON_FINITE_WORDS = ("NaN", "Infinity", "-Infinity")


def unwrap_values(array: pa.Array) -> pa.Array:
    """Return an array of an extension or dictionary type as the plain values that it stands for."""
    if types.is_decimal(array.type) and array.type.bit_width < 128:
        # Few kernels take the narrow ones.
        return array.cast(pa.decimal128(array.type.precision, array.type.scale))
    if types.is_dictionary(array.type):
        return recast(array, working_type(array.type))
    if not isinstance(array.type, pa.BaseExtensionType):
        return array
    type = array.type
    storage = recast(array.storage, working_type(type.storage_type))
    if type.extension_name == "arrow.uuid":
        return _uuid_text(storage)
    if type.extension_name == "arrow.bool8":
        return storage.cast(pa.bool_())
    if type.extension_name == "arrow.fixed_shape_tensor" and len(type.shape) > 1 and all(type.shape):
        order = tensor_order(type)
        items = list_parts(reorder_items(storage, order.ravel()))[1]
        for size in order.shape[:0:-1]:
            items = pa.FixedSizeListArray.from_arrays(items, size)
        return pa.FixedSizeListArray.from_arrays(items, order.shape[0], mask=array.is_null())
    return unwrap_values(storage)


def is_unquoted_in_json(type: pa.DataType) -> bool:
    numeric = types.is_integer(type) or types.is_floating(type) or types.is_decimal(type)
    return bool(numeric or types.is_boolean(type) or types.is_null(type))


def scalar_text(array: pa.Array) -> pa.Array:
    """Return each value as text. A null stays null."""
    type = array.type
    if is_text(type) or types.is_integer(type) or types.is_boolean(type) or types.is_null(type):
        return array.cast(text.TEXT)
    if types.is_floating(type):
        return _float_text(array)
    if types.is_decimal(type):
        return _decimal_text(array)
    if is_bytes(type) or types.is_fixed_size_binary(type):
        return _base64_text(array.cast(pa.large_binary()))
    return _time_text(array)


def _float_text(array: pa.Array) -> pa.Array:
    """Write the shortest digits that read back as the same float. Unlike Arrow, orjson keeps the `.0` of 1.0."""
    if not len(array):
        return pa.array([], text.TEXT)
    widened = array.cast(pa.float32()) if array.type == pa.float16() else array
    values = widened.to_numpy(zero_copy_only=False)
    # The JSON list is cut before and after each bracket and comma, so every second piece is a number.
    listing = np.frombuffer(orjson.dumps(values, option=orjson.OPT_SERIALIZE_NUMPY), np.uint8)
    punctuation = np.concatenate([[0], np.flatnonzero(listing == ord(",")), [len(listing) - 1]])
    pieces = text.from_offsets(listing, np.stack([punctuation, punctuation + 1], axis=1).ravel())
    written = pieces.take(pa.array(np.arange(1, len(pieces), 2)))
    is_odd = ~np.isfinite(values)
    if not is_odd.any():
        return written
    odd_values = values[is_odd]
    words = text.choose(NON_FINITE_WORDS, np.isinf(odd_values).astype(np.int64) + (odd_values < 0))
    words = text.set_null(words, text.as_mask(array.is_null())[is_odd])
    return pc.replace_with_mask(written, pa.array(is_odd), words)


def _decimal_text(array: pa.Array) -> pa.Array:
    """Write decimals with all their digits, and never with an exponent."""
    written = array.cast(text.TEXT)
    # Arrow turns to exponents for tiny values and for zero, and not always in JSON's syntax.
    scientific = pc.match_substring(written, "E").fill_null(False)
    if not scientific.true_count:
        return written
    distinct = pc.dictionary_encode(written.filter(scientific))
    in_full = pa.array(
        [format(Decimal(number), "f") for number in distinct.dictionary.to_pylist()], text.TEXT
    )
    return pc.replace_with_mask(written, scientific, in_full.take(distinct.indices))


def _base64_text(array: pa.Array) -> pa.Array:
    """Encode each value in base64.

    Each is first padded to whole groups of three bytes, so one call encodes them all.
    """
    raw = text.fill_null(array.view(text.TEXT), "")
    pad_counts = -text.byte_lengths(raw) % 3
    padded = text.concat(raw, text.choose(["", "\0", "\0\0"], pad_counts))
    encoded = np.frombuffer(base64.b64encode(text.bytes_of(padded).data), np.uint8).copy()
    offsets = text.offsets_of(padded) // 3 * 4
    for from_end in (1, 2):
        encoded[offsets[1:][pad_counts >= from_end] - from_end] = ord("=")
    return text.set_null(text.from_offsets(encoded, offsets), text.as_mask(array.is_null()))


def _uuid_text(array: pa.Array) -> pa.Array:
    """Write 16-byte values in the usual form, with dashes."""
    digits = np.frombuffer(text.as_matrix(array).tobytes().hex().encode(), np.uint8).reshape(-1, 32)
    dashed = np.insert(digits, [8, 12, 16, 20], ord("-"), axis=1)
    written = text.from_offsets(dashed.ravel(), np.arange(len(array) + 1, dtype=np.int64) * 36)
    return text.set_null(written, text.as_mask(array.is_null()))


def as_categories(values: pa.Array) -> pa.Array:
    """Return classes, groups or labels as a CSV file would give them: NaN and empty text are null, and -0.0 is 0.0."""
    if types.is_floating(values.type):
        floats = values.cast(pa.float32()) if values.type == pa.float16() else values
        return pa.array(floats.to_numpy(zero_copy_only=False) + 0, from_pandas=True)
    if is_text(values.type) or types.is_null(values.type):
        words = values.cast(text.TEXT)
        return text.set_null(words, text.byte_lengths(words) == 0)
    return values


_FRACTION_DIGITS = {"s": 0, "ms": 3, "us": 6, "ns": 9}
_DAY = 86_400
_DAYS_FROM_YEAR_1 = datetime.date(1970, 1, 1).toordinal() - 1
_DAYS_TO_YEAR_10000 = datetime.date.max.toordinal() - _DAYS_FROM_YEAR_1
_DAYS_IN_400_YEARS = 146_097


def _time_text(array: pa.Array) -> pa.Array:
    """Write timestamps, dates, durations, intervals or times of day in ISO 8601, at their full precision."""
    type = array.type
    if types.is_timestamp(type):
        return _timestamp_text(array)
    if types.is_date(type):
        ticks_per_day = 1 if type == pa.date32() else _DAY * 1000
        return _date_text(_tick_counts(array) // ticks_per_day, array.is_valid())
    if types.is_duration(type):
        return _duration_text(array)
    if types.is_interval(type):
        return pa.array(
            [None if parts is None else _interval_text(*parts) for parts in _interval_parts(array)], text.TEXT
        )
    # The hour is written apart, because Arrow gives a placeholder for 24:00:00, which databases allow.
    hours, rest = np.divmod(_tick_counts(array), 3600 * 10 ** _FRACTION_DIGITS[type.unit])
    hour_text = pc.ascii_lpad(pa.array(hours, mask=text.as_mask(array.is_null())).cast(text.TEXT), 2, "0")
    return text.concat(hour_text, pc.utf8_slice_codeunits(_clock_text(rest, type.unit), 2))


def _clock_text(ticks: Ints, unit: str) -> pa.Array:
    """Write ticks since midnight as HH:MM:SS, with the fraction that the unit has."""
    is_fine = unit in ("us", "ns")
    clock = pa.array(ticks, pa.time64(unit)) if is_fine else pa.array(ticks.astype(np.int32), pa.time32(unit))
    return clock.cast(text.TEXT)


def _tick_counts(array: pa.Array) -> Ints:
    """Return the integers that a temporal array stores, with 0 for a null."""
    stored = array.view(pa.int32() if array.type.bit_width == 32 else pa.int64())
    ticks: Ints = stored.cast(pa.int64()).fill_null(0).to_numpy()
    return ticks


def _timestamp_text(array: pa.Array) -> pa.Array:
    """Write timestamps. One with a time zone is written in UTC, so that no zone database is needed."""
    unit = array.type.unit
    days, ticks = np.divmod(_tick_counts(array), _DAY * 10 ** _FRACTION_DIGITS[unit])
    zone = "Z" if array.type.tz else ""
    return text.concat(_date_text(days, array.is_valid()), "T", _clock_text(ticks, unit), zone)


def _date_text(days: Ints, is_valid: pa.Array) -> pa.Array:
    """Write days since 1970 as dates. Arrow gives a placeholder for a far-off date, so those are written apart."""
    is_far = (days < -_DAYS_FROM_YEAR_1) | (days >= _DAYS_TO_YEAR_10000)
    near_dates = pa.array(
        np.where(is_far, 0, days).astype(np.int32), pa.date32(), mask=~text.as_mask(is_valid)
    )
    written = near_dates.cast(text.TEXT)
    if not is_far.any():
        return written
    far_dates = pa.array(map(_far_date_text, days[is_far].tolist()), text.TEXT)
    return pc.replace_with_mask(written, pa.array(is_far), far_dates)


def _far_date_text(days: int) -> str:
    """Write a date outside the years 1 to 9999, using the fact that the calendar repeats every 400 years."""
    cycles, day = divmod(days + _DAYS_FROM_YEAR_1, _DAYS_IN_400_YEARS)
    date = datetime.date.fromordinal(day + 1)
    year = date.year + 400 * cycles
    return f"{year:+07d}-{date.month:02d}-{date.day:02d}"


def _duration_text(array: pa.Array) -> pa.Array:
    """Write durations as ISO 8601 seconds, such as PT1.500S."""
    digits = _FRACTION_DIGITS[array.type.unit]
    ticks = array.view(pa.int64())
    size = pc.ascii_lpad(pc.ascii_ltrim(ticks.cast(text.TEXT), "-"), digits + 1, "0")
    if digits:
        size = pc.binary_replace_slice(size, -digits, -digits, ".")
    return text.concat(text.choose(["PT", "-PT"], _tick_counts(ticks) < 0), size, "S")


def _interval_parts(array: pa.Array) -> list[tuple[int, int, int] | None]:
    """Return each interval's months, days and nanoseconds."""
    layout = np.dtype([("months", "i4"), ("days", "i4"), ("nanoseconds", "i8")])
    intervals = np.frombuffer(array.buffers()[1] or b"", layout, len(array), array.offset * layout.itemsize)
    validity = array.is_valid().to_pylist()
    return [parts if is_valid else None for parts, is_valid in zip(intervals.tolist(), validity, strict=True)]


def _interval_text(months: int, days: int, nanoseconds: int) -> str:
    seconds, fraction = divmod(abs(nanoseconds), 10**9)
    return f"P{months}M{days}DT{'-' * (nanoseconds < 0)}{seconds}.{fraction:09d}S"
