"""The rows of a table in time, and in their series: what --time and --series say."""

from bisect import bisect_left
from dataclasses import replace
from fractions import Fraction
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from batchcli.core.arrays import Ints
from batchcli.core.record import record

if TYPE_CHECKING:
    from batchcli.core.dates import DateSpelling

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

    def format(self, row: int) -> str:
        """Return a row's time as text for a message."""
        if self.unit is None:
            return str(self.moment_of(row))
        instant = np.array(self.values[row]).view(f"datetime64[{self.unit}]")
        return str(np.datetime_as_string(instant, "auto", "UTC" if self.is_zoned else "naive"))
