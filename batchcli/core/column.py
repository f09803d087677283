"""A column: as an input has it, or as transforms make it from one."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import pyarrow as pa

from batchcli.core.arrays import Ints
from batchcli.core.cells.kinds import Kind
from batchcli.core.cells.stats import ColumnStats, Example
from batchcli.core.changes import Change
from batchcli.core.record import record

# From values and their rows' ids to other values.
Step = Callable[[pa.Array, Ints], pa.Array]


@record
class CountedStep:
    """A step whose result says how many values it could not keep."""

    step: Step
    change: Change
    count: Callable[[pa.Array], int]

    def __call__(self, values: pa.Array, row_ids: Ints) -> pa.Array:
        return self.step(values, row_ids)


@record
class Column:
    field: pa.Field  # as the input declares it, or as its text was understood
    stats: ColumnStats | None = None  # for a column read from text
    categories: pa.Array | None = None  # for a dictionary column whose shards all keep one dictionary
    is_partly_text: bool = False  # typed in some inputs, and read from text in others
    is_forced: bool = False  # whether --types gave it its type
    written_as: str | None = None  # amount or json, for text that is yet to be parsed as that
    is_respelled: bool = False  # whether JSON gave it integers among floats
    has_long_floats: bool = False  # whether its text has numbers with more digits than a float holds
    is_int96: bool = False  # whether its nanoseconds come from the timestamps that Spark writes
    hub_feature: Any = None  # its Hugging Face feature, such as an Image or a ClassLabel, as in JSON
    pandas_type: dict[str, Any] | None = None  # its entry in pandas' metadata, if it has a nullable type
    note: str | None = None  # worth saying if the column is used
    refusal: str | None = None  # an error if the column is used
    steps: tuple[Step, ...] = ()  # that make its values
    stored: "Column | None" = None  # what the steps start from, unless they need only the row ids
    may_refuse: bool = False  # whether a step can fail on a value

    @property
    def name(self) -> str:
        name: str = self.field.name
        return name

    @property
    def type(self) -> pa.DataType:
        return self.field.type

    def with_nulls(self, count: int) -> "Column":
        """For when rows with no value are added to those that were scanned."""
        empty = ColumnStats(count, Counter({Kind.EMPTY: count}), {Kind.EMPTY: Example("", 0, "")})
        return replace(self, field=self.field.with_nullable(True), stats=self.stats and self.stats + empty)

    def then(self, type: pa.DataType, step: Step, may_refuse: bool = False) -> "Column":
        stored = self.stored if self.steps else self
        return Column(
            pa.field(self.name, type),
            steps=(*self.steps, step),
            stored=stored,
            may_refuse=may_refuse or self.may_refuse,
        )


# A row as a file of JSON Lines or plain text has it, with its line end. No real column has this name.
RECORD = Column(pa.field("\0record", pa.large_string()))
