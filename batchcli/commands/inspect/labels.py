"""Counts the class mix of labels, and samples rows to show how the mix changes from start to end."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from batchcli.commands.inspect.facts import ClassFacts, Json, LabelFacts, RangeFacts
from batchcli.core import compute as pc
from batchcli.core import text
from batchcli.core.arrays import Floats, Ints
from batchcli.core.arrow_types import drop_nulls, is_json, is_vector, list_parts, working_type
from batchcli.core.json_cells import JsonCells
from batchcli.core.tuning import Tuning
from batchcli.core.value_text import as_categories, unwrap_values

RANGES = 10
# A numeric label with at most this many values is always counted as classes.
_FEW_VALUES = 20
# The group of a sampled label that has neither a class nor a range.
MISSING = -1


@dataclass(frozen=True)
class Piece:
    """The labels of some consecutive rows."""

    labels: Sequence[pa.Array]
    places: Floats | None  # each row's place along the plot, or None if the plot leaves these rows out
    split: int = 0  # a position among the splits
    row_ids: Ints | None = None


@dataclass
class Sample:
    """A random sample of the plotted rows, in their order."""

    places: Floats
    row_ids: Ints | None
    # For each label, its values' places along the plot, and their groups: positions among its classes or ranges.
    labels: dict[str, tuple[Floats, Ints]] = field(default_factory=dict)


def count_classes(
    tuning: Tuning,
    fields: Sequence[pa.Field],
    read_pieces: Callable[[], Iterable[Piece]],
    plotted_rows: int,
    splits: Sequence[str] = (),
    originals: Mapping[str, list[Any]] | None = None,
) -> tuple[list[LabelFacts], Sample]:
    """Return the class mix of each label in `fields`, and a sample of the rows.

    `originals` has the values that --encode-labels replaced. The pieces are read a second time if a label is counted
    in ranges, whose ends the first pass finds.
    """
    originals = originals or {}
    tallies = [_Tally(label, tuning.most_classes, splits, originals.get(label.name)) for label in fields]
    sample = _count_and_sample(tallies, read_pieces(), plotted_rows, tuning.sampled_rows)
    for tally in tallies:
        tally.choose_groups()
    if any(tally.has_ranges for tally in tallies):
        for piece in read_pieces():
            for tally, values in zip(tallies, piece.labels, strict=True):
                if tally.has_ranges:
                    tally.add_to_ranges(values, piece.split)
    sample.labels = {tally.name: tally.group_sample() for tally in tallies if tally.has_groups}
    return [tally.describe() for tally in tallies], sample


def _count_and_sample(
    tallies: Sequence["_Tally"], pieces: Iterable[Piece], plotted_rows: int, sample_size: int
) -> Sample:
    """Add every piece to the tallies, and sample about `sample_size` of the plotted rows."""
    # The sample is random, since every n-th row could fall in step with the batches or the ranks.
    random = np.random.default_rng(0)
    places = [np.zeros(0)]
    row_ids = []
    for piece in pieces:
        for tally, values in zip(tallies, piece.labels, strict=True):
            tally.add(values, piece.split)
        if piece.places is None:
            continue
        is_sampled = random.random(len(piece.places)) * plotted_rows < sample_size
        places.append(piece.places[is_sampled])
        if piece.row_ids is not None:
            row_ids.append(piece.row_ids[is_sampled])
        for tally, values in zip(tallies, piece.labels, strict=True):
            tally.add_to_sample(values.filter(pa.array(is_sampled)), places[-1])
    return Sample(np.concatenate(places), np.concatenate(row_ids) if row_ids else None)


class _Tally:
    """Counts the values of one label column, by class or by range."""

    def __init__(
        self, field: pa.Field, most_classes: int, splits: Sequence[str], originals: list[Any] | None
    ) -> None:
        self.name = field.name
        self._most_classes = most_classes
        self._splits = splits
        self._originals = originals

        no_values = pa.nulls(0, working_type(field.type))
        self._is_list = not is_json(field.type) and is_vector(unwrap_values(no_values).type)
        no_items = list_parts(unwrap_values(no_values))[1] if self._is_list else no_values
        type = unwrap_values(no_items).type
        # Arrow can't count or sort such values, so their JSON stands for them.
        self._counts_json = is_json(no_items.type) or types.is_nested(type) or types.is_interval(type)
        self._is_number = types.is_integer(type) or types.is_floating(type) or types.is_decimal(type)

        self._classes: pa.Array | None = self._flatten(no_values)  # None once there are too many
        self._edges: Floats | None = None  # of the ranges
        self._counts = np.zeros((0, len(splits) or 1), np.int64)  # by class or range, and by split
        self._missing = 0
        self._distinct = 0
        self._low = np.inf
        self._high = -np.inf
        self._sampled_items = [self._flatten(no_values)]
        self._sampled_places = [np.zeros(0)]

    @property
    def has_ranges(self) -> bool:
        return self._edges is not None

    @property
    def has_groups(self) -> bool:
        """Whether the label is counted at all, by class or by range."""
        return self._classes is not None or self.has_ranges

    def _flatten(self, values: pa.Array) -> pa.Array:
        """Return the items to count: each row's label, or all the items of its list of labels."""
        items = list_parts(drop_nulls(unwrap_values(values)))[1] if self._is_list else values
        if self._counts_json:
            return JsonCells("string").nullable(items)
        return as_categories(unwrap_values(items))

    def add(self, values: pa.Array, split: int) -> None:
        """Count these rows by class, and note their least and greatest number."""
        items = self._flatten(values)
        self._missing += items.null_count
        if self._is_list:
            self._missing += values.null_count
        items = items.drop_null()
        if self._is_number:
            numbers = _to_floats(items)
            finite = numbers[np.isfinite(numbers)]
            self._low = finite.min(initial=self._low)
            self._high = finite.max(initial=self._high)
        if self._classes is None:
            return
        found, counts = pc.value_counts(items).flatten()
        self._classes = pc.unique(pa.concat_arrays([self._classes, found]))
        self._distinct = len(self._classes)
        if self._distinct > self._most_classes:
            self._classes = None
            return
        self._counts = np.pad(self._counts, [(0, self._distinct - len(self._counts)), (0, 0)])
        self._counts[pc.index_in(found, self._classes).to_numpy(), split] += counts.to_numpy()

    def add_to_sample(self, values: pa.Array, places: Floats) -> None:
        """Keep the labels of some sampled rows, with each row's place along the plot."""
        if self._classes is None and not self._is_number:
            return
        if self._is_list:
            lengths = pc.list_value_length(unwrap_values(values)).fill_null(0)
            places = np.repeat(places, lengths.to_numpy())
        self._sampled_items.append(self._flatten(values))
        self._sampled_places.append(places)

    def choose_groups(self) -> None:
        """Once all rows have been added, either sort the classes, or replace them by ranges with no rows yet."""
        if self._is_number and self._distinct > _FEW_VALUES and self._is_quantity():
            steps = np.linspace(0, 1, RANGES + 1)
            # The difference of the two ends could overflow.
            self._edges = np.maximum.accumulate(self._low * (1 - steps) + self._high * steps)
            self._classes = None
            self._counts = np.zeros((RANGES, self._counts.shape[1]), np.int64)
        elif self._classes is not None:
            order = pc.sort_indices(self._classes)
            self._classes = self._classes.take(order)
            self._counts = self._counts[order.to_numpy()]

    def _is_quantity(self) -> bool:
        """Whether a numeric label looks like a measurement: it has fractions, or most of its values are rare."""
        if self._classes is None:
            return True
        if self._originals is not None:
            return False
        numbers = _to_floats(self._classes)
        has_fractions = (numbers != np.floor(numbers)).any()
        return bool(has_fractions or 2 * self._distinct > self._counts.sum())

    def add_to_ranges(self, values: pa.Array, split: int) -> None:
        groups = self._find_groups(self._flatten(values).drop_null())
        self._counts[:, split] += np.bincount(groups, minlength=RANGES)

    def _find_groups(self, items: pa.Array) -> Ints:
        """Return the position of each item's class or range, or MISSING."""
        if self._edges is None:
            return np.array(pc.index_in(items, self._classes).fill_null(MISSING), np.int64)
        groups = np.searchsorted(self._edges[1:-1], _to_floats(items), side="right")
        return np.where(text.as_mask(items.is_valid()), groups, MISSING)

    def group_sample(self) -> tuple[Floats, Ints]:
        """Return the place along the plot, and the group, of each sampled item."""
        return np.concatenate(self._sampled_places), self._find_groups(text.combine(self._sampled_items))

    def describe(self) -> LabelFacts:
        distinct = self._distinct if self._distinct <= self._most_classes else None
        return LabelFacts(
            self.name, self._missing, distinct, self._describe_classes(), self._describe_ranges()
        )

    def _describe_classes(self) -> list[ClassFacts] | None:
        if self._classes is None:
            return None
        values = self._classes if self._counts_json else JsonCells("string").nullable(self._classes)
        original_of = {str(code): _to_json(value) for code, value in enumerate(self._originals or ())}
        return [
            ClassFacts(Json(value), original_of.get(value), sum(counts), self._name_splits(counts))
            for value, counts in zip(values.to_pylist(), self._counts.tolist(), strict=True)
        ]

    def _describe_ranges(self) -> list[RangeFacts] | None:
        if self._edges is None:
            return None
        return [
            RangeFacts(low, high, sum(counts), self._name_splits(counts))
            for (low, high), counts in zip(pairwise(self._edges.tolist()), self._counts.tolist(), strict=True)
        ]

    def _name_splits(self, counts: Sequence[int]) -> dict[str, int]:
        """Return one group's counts by the name of their split. Without a holdout, the result is empty."""
        return dict(zip(self._splits, counts, strict=False))


def _to_floats(numbers: pa.Array) -> Floats:
    floats: Floats = numbers.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    return floats


def _to_json(value: object) -> Json:
    """Return a value from a manifest as strict JSON, in which NaN and the infinities are strings."""
    strict = json.loads(json.dumps(value), parse_constant=str)
    return Json(json.dumps(strict, ensure_ascii=False, separators=(",", ":")))
