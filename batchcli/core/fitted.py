"""The figures that --fill, --scale and --categories fit, as a manifest keeps them and --fit-from reads them."""

import math
import re
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from batchcli.core.messages import quoted

MOST_ONE_HOT = 1000
CALENDAR_PARTS = ("month", "day", "weekday", "hour")


@dataclass(frozen=True)
class Fitted:
    """One column's figures, in the order in which they are applied: its fill, its scaling, and its categories."""

    column: str
    kind: Literal["integer", "float", "text", "other"]  # of its values, once they are filled
    fill_rule: Literal["mean", "median", "mode", "previous", "value"] | None = None
    fill: bool | int | float | str | None = None
    scale_rule: Literal["standard", "minmax", "series"] | None = None
    # A value becomes (value - offset) / divisor.
    offset: float | None = None
    divisor: float | None = None
    # The offset and the divisor of each series that has training values, by its name. Others get those above.
    by_series: dict[str, list[float]] | None = None
    categories_rule: Literal["onehot", "codes", "calendar"] | None = None
    # As text, in order, or the parts of a calendar. None stands for a missing value.
    categories: list[str | None] | None = None

    @property
    def names(self) -> list[str]:
        """The names of the output's columns that this column becomes."""
        if self.categories_rule == "calendar":
            return [f"{self.column}_{part}" for part in self.categories or ()]
        if self.categories_rule != "onehot":
            return [self.column]
        return [f"{self.column}={category or ''}" for category in self.categories or ()]

    def as_dict(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if value is not None}

    def check(self, schema_names: Collection[str]) -> None:
        """Raise ValueError if figures that were read from a manifest contradict each other or its schema."""
        scaling = (self.scale_rule, self.offset, self.divisor)
        categories = self.categories or []
        numbers = [
            figure for figure in (self.fill, self.offset, self.divisor) if isinstance(figure, int | float)
        ]
        faults = {
            "a figure that is not a finite number": not all(
                abs(number) <= sys.float_info.max for number in numbers
            ),
            "a fill that does not suit it": self.fill is not None and not self._has_suitable_fill(),
            "no fill": self.fill is None and self.fill_rule in ("mean", "median", "value"),
            "half a scaling": scaling.count(None) in (1, 2),
            "a scaling that does not suit it": self.scale_rule
            and (self.kind == "text" or self.categories_rule),
            "a divisor that is not above 0": self.divisor is not None and self.divisor <= 0,
            "figures of a series that are no offset and divisor": not all(
                len(pair) == 2 and pair[1] > 0 and all(map(math.isfinite, pair))
                for pair in (self.by_series or {}).values()
            ),
            "an unknown part of the calendar": self.categories_rule == "calendar"
            and not set(categories) <= set(CALENDAR_PARTS),
            "half a coding": (self.categories_rule is None) != (self.categories is None),
            "a category twice, or an empty one": len({*categories, ""}) <= len(categories),
            "a category that is not Unicode": re.search("[\ud800-\udfff]", "".join(filter(None, categories))),
            "too many one-hot columns": len(self.names) > MOST_ONE_HOT,
            "columns that are not in the schema": not all(name in schema_names for name in self.names),
        }
        for fault, is_present in faults.items():
            if is_present:
                raise ValueError(f"the fitted column {quoted(self.column)} has {fault}")

    def _has_suitable_fill(self) -> bool:
        if not self.fill_rule:
            return False
        if self.kind in ("integer", "float"):
            return type(self.fill) in (int, float)
        return self.kind != "text" or type(self.fill) is str


@dataclass(frozen=True)
class EarlierFit:
    """What another run has decided, for --fit-from to apply. A dataset's `label_classes` gives only the classes."""

    name: str  # where it came from, for messages
    label_classes: Mapping[str, list[Any]]
    figures: Sequence[Fitted] = ()
    # The input's columns that it used, in their order, and their roles.
    columns: Sequence[str] = ()
    features: Sequence[str] = ()
    labels: Sequence[str] = ()
    cast_columns: Collection[str] = ()  # those that its --dtype names, which this input need not have
    named_fills: Sequence[str] = ()  # the columns that its --fill names
