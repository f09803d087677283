"""Reads dates and times as people write them. Each cell is respelled as ISO 8601, which Arrow then parses."""

import re
from collections.abc import Mapping
from dataclasses import field, replace
from datetime import datetime
from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from batchcli.core import compute as pc
from batchcli.core import text
from batchcli.core.arrays import Mask
from batchcli.core.arrow_types import cast_where_possible
from batchcli.core.errors import InputError
from batchcli.core.messages import flag, quoted
from batchcli.core.notes import Reporter
from batchcli.core.record import record

_ISO_CLOCK = "[T ](?:[01][0-9]|2[0-3])(?::[0-5][0-9](?::[0-5][0-9](?:[.,][0-9]{1,9})?)?)?"
_ISO_MONTH = "[0-9]{4}-(?:0[1-9]|1[0-2])"
_ISO_DATE = f"{_ISO_MONTH}-(?:0[1-9]|[12][0-9]|3[01])"
_ISO_ZONE = "(?:Z|[+-][0-9]{2}(?::?[0-9]{2})?)"
_ISO_TIME = f"{_ISO_DATE}(?:{_ISO_CLOCK}{_ISO_ZONE}?)?"
_COMPACT_TIME = "[0-9]{8}T[0-9]{6}.*"

# Any cell in upper case matches this: a day, and perhaps a time of day.
_DAY_AND_CLOCK = (
    "(?s)^(?P<day>.*?)(?:(?:T|:|[ ,_]+(?:AT )?)(?P<hour>[0-9]{1,2})(?P<rest>:[0-9]{2}(?::[0-9]{2}(?:[.,][0-9]+)?)?)"
    f" ?(?P<half>(?:[AP]M)?) ?(?P<utc>(?:UTC|GMT)?)(?P<offset>{_ISO_ZONE}?))?$"
)
_DAY_AND_MONTH_IN_DIGITS = re.compile(r"[0-9]{1,2}([-/. ]) ?[0-9]{1,2}\1 ?[0-9]{4}")
_WEEKDAY = r"^(?:MON|TUES?|WED(?:NES)?|THU(?:RS?)?|FRI|SAT(?:UR)?|SUN)(?:DAY)?\b"
# The spellings that can mean only one day, once each separator is a space. With two digits, a year has no century.
_DAY_FORMATS = [
    format.replace("%b", month)
    for format in (
        "%Y %m %d",
        "%d %b %Y",
        "%b %d %Y",
        "%Y %b %d",
        "%Y %m",
        "%m %Y",
        "%Y %b",
        "%b %Y",
        "%Y M %m",
    )
    for month in (("%b", "%B") if "%b" in format else ("",))
]
# A format that ends so is applied to the day alone, since a table has far fewer days than times.
_PLAIN_CLOCK_FORMAT = "[ T]%H:%M(?::%S)?$"
_CLOCK_DIRECTIVE = "%[HIMSfpzZXc]"
_MOST_REMEMBERED_DAYS = 1 << 16


def read_instants(cells: pa.Array, unit: str) -> tuple[pa.Array, Mask]:
    """Read ISO 8601 dates and times as ticks of `unit` since 1970, and return also which of them have a zone.

    Any other cell becomes null. Digits finer than microseconds are cut if that is the unit.
    """
    cells = _expand_iso(pc.ascii_upper(pc.ascii_trim_whitespace(cells)))
    is_zoned = text.matches(cells, _ISO_DATE + _ISO_CLOCK + _ISO_ZONE)
    is_local = text.matches(cells, f"{_ISO_DATE}(?:{_ISO_CLOCK})?")
    cells = text.rewrite(cells, ".*,.*", ",", ".")
    if unit == "us":
        cells = text.rewrite(cells, r".*\.[0-9]{7}.*", r"(\.[0-9]{6})[0-9]+", r"\1")
    local = cast_where_possible(text.set_null(cells, ~is_local), pa.timestamp(unit))
    zoned = cast_where_possible(text.set_null(cells, ~is_zoned), pa.timestamp(unit, "UTC"))
    return pc.coalesce(local.cast(pa.int64()), zoned.cast(pa.int64())), is_zoned


def _expand_iso(cells: pa.Array) -> pa.Array:
    """Give a month its first day, and a time such as 20240630T120000 its separators."""
    cells = text.rewrite(cells, _ISO_MONTH, "$", "-01")
    return text.rewrite(cells, _COMPACT_TIME, r"^(....)(..)(..T..)(..)", r"\1-\2-\3:\4:")


def needs_nanoseconds(cells: pa.Array) -> Mask:
    """Return which times have a digit that microseconds can't hold."""
    return text.matches(cells, ".*:[0-9]{2}[.,][0-9]{6}[0-9]*[1-9].*|.*T[0-9]{6}[.,][0-9]{6}[0-9]*[1-9].*")


def drop_zones(iso_cells: pa.Array) -> pa.Array:
    """Return ISO 8601 times without their zones, and so as the clock on the wall showed them."""
    return text.rewrite(iso_cells, _ISO_DATE + _ISO_CLOCK + _ISO_ZONE, f"{_ISO_ZONE}$", "")


class _Readings(NamedTuple):
    """The ISO 8601 text of a cell if its day comes first, and if its month does. None where that is no date."""

    day_first: str | None
    month_first: str | None
    separator: str = ""  # between the day and the month, if both are digits


def _parse(written: str, format: str) -> datetime | None:
    try:
        return datetime.strptime(written, format)
    except ValueError:
        return None


def _parse_day(written: str, *formats: str) -> str | None:
    """Return the ISO 8601 date that the first fitting format gives."""
    found = next(filter(None, (_parse(written, format) for format in formats)), None)
    return found.date().isoformat() if found else None


@lru_cache(_MOST_REMEMBERED_DAYS)
def _read_day(written: str, format: str) -> _Readings:
    """Read the part of a cell before its time of day, in upper case. Without a format, any clear spelling will do."""
    if format:
        day = _parse_day(written, format)
        return _Readings(day, day)
    written = re.sub(_WEEKDAY, "", written).strip(" ,.")
    words = " ".join(
        re.findall(r"[0-9]+|[A-Z]+|[^-/., 年月日]", re.sub(r"(?<=[0-9])(?:ST|ND|RD|TH)\b", "", written))
    )
    if match := _DAY_AND_MONTH_IN_DIGITS.fullmatch(written):
        return _Readings(_parse_day(words, "%d %m %Y"), _parse_day(words, "%m %d %Y"), match[1])
    if quarter := re.search(r"\bQ ([1-4])\b", words):
        year = words.replace(quarter[0], "").strip()
        day = _parse_day(f"{year} {3 * int(quarter[1]) - 2}", "%Y %m")
    elif re.fullmatch("[0-9]{4} W [0-9]{2}", words):
        day = _parse_day(f"{words} 1", "%G W %V %u")
    elif re.fullmatch("[0-9]{8}", words):
        day = _parse_day(words, "%Y%m%d") if words.startswith(("19", "20")) else None
    else:
        day = _parse_day(re.sub(r"\bSEPT\b", "SEP", words).replace(" OF ", " "), *_DAY_FORMATS)
    return _Readings(day, day)


def _split_cells(cells: pa.Array) -> tuple[pa.Array, pa.Array]:
    """Return each cell's day as it is written, and its time of day in ISO 8601: empty if it has none, null if wrong."""
    # An hour without minutes gets them: 3 PM becomes 3:00PM.
    cells = text.rewrite(cells, ".* [0-9]{1,2} ?[AP]M", "([0-9]) ?([AP]M)$", r"\1:00\2")
    day, hour, after_hour, am_or_pm, utc, offset = (
        part.cast(text.TEXT) for part in pc.extract_regex(cells, _DAY_AND_CLOCK).flatten()
    )
    has_clock = text.byte_lengths(hour) > 0
    hours = text.concat("0", hour).cast(pa.int64()).fill_null(0).to_numpy()
    is_twelve_hour = text.byte_lengths(am_or_pm) > 0
    is_wrong = hours > np.where(is_twelve_hour, 12, 23)
    hours = np.where(is_twelve_hour, hours % 12 + 12 * text.matches(am_or_pm, "PM"), hours)
    hour = text.choose(
        [*(f"T{hour:02}" for hour in range(24)), ""], np.where(has_clock & ~is_wrong, hours, 24)
    )
    is_utc = (text.byte_lengths(utc) > 0) & (text.byte_lengths(offset) == 0)
    clock = text.concat(hour, after_hour, offset, text.choose(["", "Z"], is_utc))
    return day, text.set_null(clock, is_wrong)


@record
class DateSpelling:
    """How the dates of one column are written: as --date-format says, or as its cells show.

    Each mapping has the first cell of its kind for each separator. So 13-01-2020 says nothing about 01/02/2020, which a
    spreadsheet may have written the other way round.
    """

    format: str = ""
    day_first: Mapping[str, str] = field(default_factory=dict)
    month_first: Mapping[str, str] = field(default_factory=dict)
    either_way: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, cells: pa.Array, format: str = "") -> Self:
        """Return what some cells show about the order of day and month."""
        if format:
            return cls(format)
        day_first: dict[str, str] = {}
        month_first: dict[str, str] = {}
        either_way: dict[str, str] = {}
        cells = cells.filter(text.from_numpy(text.matches(cells, "(?s)[^0-9]*[0-9]{1,2}[-/. ].*")))
        days, _ = _split_cells(_tidy(cells))
        for day in pc.unique(days).to_pylist():
            readings = _read_day(day, "")
            if readings.day_first == readings.month_first:
                continue
            if readings.day_first and readings.month_first:
                either_way.setdefault(readings.separator, day)
            else:
                (day_first if readings.day_first else month_first).setdefault(readings.separator, day)
        return cls("", day_first, month_first, either_way)

    def __or__(self, later: "DateSpelling") -> "DateSpelling":
        return DateSpelling(
            self.format or later.format,
            {**later.day_first, **self.day_first},
            {**later.month_first, **self.month_first},
            {**later.either_way, **self.either_way},
        )

    def check(self, place: str, way_out: str = "") -> None:
        """Refuse dates whose day and month could be either way round, or that are written both ways."""
        for separator, day in self.day_first.items():
            if other := self.month_first.get(separator):
                raise InputError(
                    f"{place} has dates with the day first, as in {quoted(day)}, "
                    f"and with the month first, as in {quoted(other)}"
                )
        for separator, day in self.either_way.items():
            if separator not in self.day_first and separator not in self.month_first:
                readings = _read_day(day, "")
                raise InputError(
                    f"{place}: {quoted(day)} could be {_in_words(readings.day_first)} "
                    f"or {_in_words(readings.month_first)}",
                    way_out
                    or f"pass {flag('--date-format', quoted(separator.join(['%d', '%m', '%Y'])))} "
                    f"or {flag('--date-format', quoted(separator.join(['%m', '%d', '%Y'])))}",
                )

    def check_later(self, cells: pa.Array, place: str) -> None:
        """Refuse a stream's later cells if its first rows do not decide their order, or decide it the other way."""
        later = self.of(cells, self.format)
        (self | later).check(place)
        (self | replace(later, day_first={}, month_first={})).check(place)

    def report(self, place: str, reporter: Reporter) -> None:
        """Say which order was found, if some date could have been read the other way."""
        for separator in self.either_way:
            first = "day" if separator in self.day_first else "month"
            example = self.day_first.get(separator) or self.month_first[separator]
            reporter.note(f"{place}: reading dates with the {first} first, as {quoted(example)} shows")

    def to_iso(self, cells: pa.Array) -> pa.Array:
        """Respell the cells as ISO 8601. One that is no date becomes null, or stays text that is not ISO 8601."""
        cells = _tidy(cells)
        if self.format:
            return self._apply_format(cells)
        cells = _expand_iso(cells)
        is_other = text.as_mask(cells.is_valid()) & ~text.matches(cells, _ISO_TIME)
        if not is_other.any():
            return cells
        other_mask = text.from_numpy(is_other)
        return pc.replace_with_mask(cells, other_mask, self._respell(cells.filter(other_mask), ""))

    def _apply_format(self, cells: pa.Array) -> pa.Array:
        day_format = re.sub(_PLAIN_CLOCK_FORMAT, "", self.format)
        if not re.search(_CLOCK_DIRECTIVE, day_format):
            return self._respell(cells, day_format)
        distinct = pc.dictionary_encode(cells)
        times = [_parse(cell, self.format) for cell in distinct.dictionary.to_pylist()]
        return pa.array([time.isoformat() if time else None for time in times], text.TEXT).take(
            distinct.indices
        )

    def _respell(self, cells: pa.Array, day_format: str) -> pa.Array:
        days, clocks = _split_cells(cells)
        distinct = pc.dictionary_encode(days)
        iso_days = [self._choose(_read_day(day, day_format)) for day in distinct.dictionary.to_pylist()]
        return text.concat(pa.array(iso_days, text.TEXT).take(distinct.indices), clocks)

    def _choose(self, readings: _Readings) -> str | None:
        if readings.separator in self.month_first:
            return readings.month_first
        return readings.day_first or readings.month_first

    def describe_misfit(self, cell: str) -> str:
        """Say why a cell can't be read, in words that follow the cell in a message."""
        if self.format:
            return f"is not a date in the spelling of {flag('--date-format', quoted(self.format))}"
        if re.match(r"\s*[0-9]{1,2}([-/. ])(?:[0-9]{1,2}|[A-Za-z]{3,9})\1[0-9]{2}(?![0-9])", cell):
            return (
                "does not show which part is the year, or its century; "
                f"pass a format such as {flag('--date-format', quoted('%d/%m/%y'))}"
            )
        if re.fullmatch(r"\s*[0-9]{5}(?:\.[0-9]+)?\s*", cell):
            return "may be a spreadsheet's count of days, from 1900 or from 1904; format the column as dates there"
        return (
            "is not a date or time such as 2024-06-30, 30/6/2024 12:00 or 30 Jun 2024; "
            f"{flag('--date-format')} reads other spellings"
        )


def _tidy(cells: pa.Array) -> pa.Array:
    return pc.ascii_upper(pc.utf8_trim_whitespace(cells.cast(text.TEXT)))


def _in_words(iso_day: str | None) -> str:
    day = datetime.fromisoformat(iso_day or "")
    return f"{day.day} {day:%B} {day.year}"


def read_dates(cells: pa.Array, type: pa.DataType, spelling: DateSpelling) -> pa.Array:
    """Read cells as dates, or as timestamps in microseconds. A cell that this type can't hold exactly becomes null."""
    distinct = pc.dictionary_encode(cells)
    iso_cells = spelling.to_iso(distinct.dictionary)
    ticks, is_zoned = read_instants(iso_cells, "us")
    is_misfit = (is_zoned != bool(getattr(type, "tz", None))) | needs_nanoseconds(iso_cells)
    if pa.types.is_date(type):
        is_misfit |= ticks.fill_null(0).to_numpy() % (86_400 * 10**6) != 0
    times = pc.if_else(text.from_numpy(is_misfit), None, ticks).cast(pa.timestamp("us"))
    return times.cast(type).take(distinct.indices)
