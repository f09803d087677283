"""What --fill, --scale and --categories do to one column, as a manifest keeps it."""

import re
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from batchcli.core.messages import quoted

MOST_ONE_HOT = 1000


@dataclass(frozen=True)
class Fitted:
    column: str
    kind: Literal["integer", "float", "text", "other"]  # of its values, once they are filled
    fill_rule: Literal["mean", "median", "mode", "value"] | None = None
    fill: bool | int | float | str | None = None
    scale_rule: Literal["standard", "minmax"] | None = None
    # A value becomes (value - offset) / divisor.
    offset: float | None = None
    divisor: float | None = None
    categories_rule: Literal["onehot", "codes"] | None = None
    categories: list[str | None] | None = None  # as text, in order. None stands for a missing value

    @property
    def names(self) -> list[str]:
        """Of the columns that it makes."""
        if self.categories_rule != "onehot":
            return [self.column]
        return [f"{self.column}={it or ''}" for it in self.categories or ()]

    def as_dict(self) -> dict[str, Any]:
        return {key: it for key, it in vars(self).items() if it is not None}

    def check(self, names: Collection[str]) -> None:
        """For figures from a manifest, whose schema has these names."""
        scaling, categories = (self.scale_rule, self.offset, self.divisor), self.categories or []
        numbers = [it for it in (self.fill, self.offset, self.divisor) if isinstance(it, int | float)]
        is_number, is_text = self.kind in ("integer", "float"), self.kind == "text"
        faults = {
            "a figure that is not a finite number": not all(abs(it) <= sys.float_info.max for it in numbers),
            "a fill that does not suit it": self.fill is not None
            and (
                not self.fill_rule
                or (
                    type(self.fill) not in (int, float)
                    if is_number
                    else is_text and type(self.fill) is not str
                )
            ),
            "no fill": self.fill is None and self.fill_rule in ("mean", "median", "value"),
            "half a scaling": scaling.count(None) in (1, 2),
            "a scaling that does not suit it": self.scale_rule and (is_text or self.categories_rule),
            "a divisor that is not above 0": self.divisor is not None and self.divisor <= 0,
            "half a coding": (self.categories_rule is None) != (self.categories is None),
            "a category twice, or an empty one": len({*categories, ""}) <= len(categories),
            "a category that is not Unicode": re.search("[\ud800-\udfff]", "".join(filter(None, categories))),
            "too many one-hot columns": len(self.names) > MOST_ONE_HOT,
            "columns that are not in the schema": not all(it in names for it in self.names),
        }
        for fault in filter(faults.__getitem__, faults):
            raise ValueError(f"the fitted column {quoted(self.column)} has {fault}")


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
