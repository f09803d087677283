"""A column: its name and type, what the scan found out about it, and the steps that transform its values."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from batchcli.core.arrays import Ints
from batchcli.core.cell_kinds import Kind
from batchcli.core.cell_stats import ColumnStats, Example
from batchcli.core.messages import quoted
from batchcli.core.notes import Change
from batchcli.core.record import record

# A transform of a chunk's values. It is also given the rows' numbers in the source, for its messages.
Step = Callable[[pa.Array, Ints], pa.Array]

# A file's bytes and its name, as Hugging Face stores them in a table.
STORED_FILE = pa.struct({"bytes": pa.binary(), "path": pa.string()})

_SAVED_INDEX = re.compile(r"column_0|Unnamed: 0(\.\d+)?|__index_level_\d+__")


@record
class CountedStep:
    """A step that changes some values in a way that the user should hear of. `count` finds them in its result."""

    step: Step
    change: Change
    count: Callable[[pa.Array], int]
    # Given the step's input and its result, it returns the changed values as text.
    name_changed: Callable[[pa.Array, pa.Array], list[str]] | None = None

    def __call__(self, values: pa.Array, row_ids: Ints) -> pa.Array:
        return self.step(values, row_ids)


@record
class Column:
    field: pa.Field  # as the input declares it, or as its text was understood
    stats: ColumnStats | None = None  # for a column read from text
    categories: pa.Array | None = None  # for a dictionary column whose shards all keep one dictionary
    is_partly_text: bool = False  # typed in some inputs and read from text in others, or replayed as text
    is_forced: bool = False  # whether --types gave it its type
    written_as: str | None = None  # amount, json or a type of date, for text that is yet to be parsed as that
    is_respelled: bool = False  # whether JSON gave it integers among floats
    has_long_floats: bool = False  # whether its text has numbers with more digits than a float holds
    is_int96: bool = False  # whether its nanoseconds come from the timestamps that Spark writes
    hub_feature: Any = None  # its Hugging Face feature, such as an Image or a ClassLabel, as in JSON
    pandas_type: dict[str, Any] | None = None  # its entry in pandas' metadata, if it has a nullable type
    window: int = (
        0  # if each value lists that many consecutive rows, which an array gives an axis of their own
    )
    is_complete: bool = False  # whether a pass has shown that no value or item is null
    is_reference: bool = (
        False  # whether its values point to files that batchcli listed; see formats/carried.py
    )
    is_in_path: bool = False  # whether the path of a row's main file tells its value, so that a copy keeps it
    compared_by: "Column | None" = (
        None  # the column that stands in for it as a key, such as its files' digests
    )
    note: str | None = None  # a note to give if the column is used
    refusal: str | None = None  # an error to raise if the column is used
    steps: tuple[Step, ...] = ()  # the transforms that make its values, in order
    stored: "Column | None" = None  # the column that the steps start from, if they need one
    may_refuse: bool = False  # whether a step can fail on a value

    @property
    def name(self) -> str:
        name: str = self.field.name
        return name

    @property
    def type(self) -> pa.DataType:
        return self.field.type

    @property
    def is_internal(self) -> bool:
        """Whether the column passes facts between stages, and no option can name it. Its name starts with a NUL."""
        return self.name.startswith("\0")

    def as_written(self) -> "Column":
        """Return the column as an output holds it, with the files themselves in place of references."""
        return replace(self, field=self.field.with_type(STORED_FILE)) if self.is_reference else self

    def with_nulls(self, count: int) -> "Column":
        """Return the column as it is after `count` rows with no value have been added to the scanned ones."""
        empty = ColumnStats(count, Counter({Kind.EMPTY: count}), {Kind.EMPTY: Example("", 0, "")})
        return replace(self, field=self.field.with_nullable(True), stats=self.stats and self.stats + empty)

    def then(self, type: pa.DataType, step: Step, may_refuse: bool = False) -> "Column":
        """Return the column that results from one more step, whose values have this type."""
        stored = self.stored if self.steps else self
        return Column(
            pa.field(self.name, type),
            steps=(*self.steps, step),
            stored=stored,
            may_refuse=may_refuse or self.may_refuse,
        )


# A pseudo-column with each row's text as the file has it, line end included. No real column has this name.
RECORD = Column(pa.field("\0record", pa.large_string()))
# Pseudo-columns with a little of the text on each side of a passage. They are empty at the ends of its file.
TEXT_BEFORE = Column(pa.field("\0text before", pa.large_string()))
TEXT_AFTER = Column(pa.field("\0text after", pa.large_string()))


def common_window(windows: Iterable[int]) -> int:
    """Return the `window` of some columns if all have the same, or else 0. Only then do they share an axis of time."""
    distinct = set(windows)
    return distinct.pop() if len(distinct) == 1 else 0


def positional_name(position: int) -> str:
    """Return the name that a column gets if the file gives it none."""
    return f"column_{position}"


def find_saved_indexes(columns: Sequence[Column]) -> list[str]:
    """Return the names of the columns that hold the row numbers which pandas or R saved beside a table's own columns.

    In CSV, that is an unnamed first column, which pandas reads back as "Unnamed: 0". An index of dates or names says
    something about its row, and so is not returned.
    """
    named = [column for column in columns if not re.fullmatch(r"column_\d+", column.name)]
    indexes = [
        column.name
        for column in columns
        if _SAVED_INDEX.fullmatch(column.name) and pa.types.is_integer(column.type)
    ]
    return indexes if any(column.name not in indexes for column in named) else []


def unique_names(written: Sequence[str]) -> tuple[list[str], str | None]:
    """Give each column a distinct name, by numbering repeats as a, a_1, a_2. Also return a note if any changed."""
    used_names = set(written)
    use_counts: Counter[str] = Counter()
    names = []
    renamings = []
    for position, original in enumerate(written):
        base = original if original.strip() else positional_name(position)
        name = base
        # A name that is made up for a blank header gives way to a column that really has that name.
        if use_counts[base] or (base != original and base in used_names):
            use_counts[base] = max(use_counts[base], 1)
            while f"{base}_{use_counts[base]}" in used_names:
                use_counts[base] += 1
            name = f"{base}_{use_counts[base]}"
            renamings.append(f"{quoted(base)} as {quoted(name)}")
        use_counts[base] += 1
        used_names.add(name)
        names.append(name)
    if not renamings:
        return names, None
    more = f" and {len(renamings) - 3:,} more" if len(renamings) > 3 else ""
    return names, f"column names are repeated; reading the later {', '.join(renamings[:3])}{more}"
