"""The rows of a table in time, and in their series: what --time and --series say."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from batchcli.core.arrays import Ints, bounds_of, sort_by_code
from batchcli.core.errors import OptionError
from batchcli.core.messages import quoted
from batchcli.core.record import record

if TYPE_CHECKING:
    from batchcli.core.dates import DateSpelling

# Follows the name of a label whose past is a feature of the same windows.
FUTURE_SUFFIX = "_future"
TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
# A plain number, or ticks since 1970. Python compares these types with each other exactly.
Moment: TypeAlias = int | float | Fraction


@record
class Times:
    """The column of --time."""

    name: str
    values: NDArray[Any]
    unit: str | None = None  # of the ticks since 1970, or None for plain numbers
    is_zoned: bool = False
    spelling: "DateSpelling | None" = None  # if the column is text

    def take(self, rows: Ints) -> Self:
        return replace(self, values=self.values[rows])

    def moment_of(self, row: int) -> Moment:
        moment: Moment = self.values[row].item()
        return moment

    def count_before(self, moment: Moment) -> int:
        """Return how many rows are earlier than `moment`. The values must ascend."""
        return bisect_left(range(len(self.values)), moment, key=self.moment_of)

    def to_ticks(self, seconds: Fraction, option: str, other_value: str) -> Fraction:
        """Convert a span that the flag `option` gives. For plain numbers, refuse it and ask for `other_value`."""
        if self.unit is None:
            raise OptionError(
                f"{option}: column {quoted(self.name)} holds plain numbers, which have no unit of time",
                f"give {other_value}",
            )
        return seconds * TICKS_PER_SECOND[self.unit]

    def format(self, row: int) -> str:
        """Return a row's time as text for a message."""
        if self.unit is None:
            return str(self.moment_of(row))
        instant = np.array(self.values[row]).view(f"datetime64[{self.unit}]")
        return str(np.datetime_as_string(instant, "auto", "UTC" if self.is_zoned else "naive"))


@record
class Timeline:
    """The rows that take part in a run, in time order. A row's *place* is its position in that order."""

    rows: Ints  # their positions in the table
    times: Times
    series: Ints | None = None  # the code of each row's series. Without --series, all rows are one series
    series_count: int = 1
    name_of: Callable[[int], object] = str  # takes the code of a series

    @cached_property
    def places_by_series(self) -> Ints:
        """All places, one series after another, and within each in time order."""
        return np.arange(len(self.rows)) if self.series is None else sort_by_code(self.series)

    @property
    def rows_by_series(self) -> Ints:
        """The positions in the table of `places_by_series`."""
        return self.rows if self.series is None else self.rows[self.places_by_series]

    @cached_property
    def bounds(self) -> Ints:
        """Where each series starts in `places_by_series`, and where the last one ends."""
        if self.series is None:
            return np.array([0, len(self.rows)])
        return bounds_of(np.bincount(self.series, minlength=self.series_count))
