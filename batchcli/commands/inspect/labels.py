"""The class mix, counted piece by piece, and a sample that shows how it changes from start to end."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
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
# Numbers with no more values than this are classes, whatever they look like.
_FEW = 20
# The group of a sampled label that has neither a class nor a range.
MISSING = -1


@dataclass(frozen=True)
class Piece:
    """Consecutive rows."""

    labels: Sequence[pa.Array]
    places: Floats | None  # of each row along the picture, unless the picture leaves these rows out
    split: int = 0
    row_ids: Ints | None = None


@dataclass
class Sample:
    """Rows in their order. A label's groups are positions among its classes or ranges."""

    places: Floats
    row_ids: Ints | None
    labels: dict[str, tuple[Floats, Ints]] = field(default_factory=dict)  # the places, and the groups


def class_mix(
    tuning: Tuning,
    fields: Sequence[pa.Field],
    pieces: Callable[[], Iterable[Piece]],
    pictured_rows: int,
    splits: Sequence[str] = (),
    originals: Mapping[str, list[Any]] | None = None,
) -> tuple[list[LabelFacts], Sample]:
    """Goes through the pieces once, or twice if a label is counted in ranges, whose ends the first pass finds."""
    tallies = [_Tally(it, tuning.most_classes, splits, (originals or {}).get(it.name)) for it in fields]
    # At random, since every n-th row could fall in step with the batches or the ranks.
    random, places, row_ids = np.random.default_rng(0), [np.zeros(0)], []
    for piece in pieces():
        for tally, values in zip(tallies, piece.labels, strict=True):
            tally.add(values, piece.split)
        if piece.places is not None:
            kept = random.random(len(piece.places)) * pictured_rows < tuning.sampled_rows
            places.append(piece.places[kept])
            row_ids += [] if piece.row_ids is None else [piece.row_ids[kept]]
            for tally, values in zip(tallies, piece.labels, strict=True):
                tally.keep(values.filter(pa.array(kept)), places[-1])
    is_ranged = [tally.settle() for tally in tallies]
    for piece in pieces() if any(is_ranged) else ():
        for tally, values, counts in zip(tallies, piece.labels, is_ranged, strict=True):
            if counts:
                tally.add_to_ranges(values, piece.split)
    sample = Sample(np.concatenate(places), np.concatenate(row_ids) if row_ids else None)
    sample.labels = {it.name: it.sampled() for it in tallies if it.has_groups}
    return [it.facts() for it in tallies], sample


class _Tally:
    def __init__(
        self, field: pa.Field, most: int, splits: Sequence[str], originals: list[Any] | None
    ) -> None:
        self._most = most
        self.name, self._splits, self._originals = field.name, splits, originals
        empty = pa.nulls(0, working_type(field.type))
        self._is_list = not is_json(field.type) and is_vector(unwrap_values(empty).type)
        item = list_parts(unwrap_values(empty))[1] if self._is_list else empty
        plain = unwrap_values(item).type
        # Arrow can't count or sort these, so their JSON stands for them.
        self._as_json = is_json(item.type) or types.is_nested(plain) or types.is_interval(plain)
        self._classes: pa.Array | None = self._items(empty)  # None once there are too many
        self._is_number = types.is_integer(plain) or types.is_floating(plain) or types.is_decimal(plain)
        self._counts = np.zeros((0, len(splits) or 1), np.int64)  # by class or range, and by split
        self._missing, self._distinct = 0, 0
        self._low, self._high = np.inf, -np.inf
        self._edges: Floats | None = None
        self._kept, self._places = [self._items(empty)], [np.zeros(0)]

    def _items(self, values: pa.Array) -> pa.Array:
        """Each row's label, or each of its list of labels."""
        items = list_parts(drop_nulls(unwrap_values(values)))[1] if self._is_list else values
        return JsonCells("string").nullable(items) if self._as_json else as_categories(unwrap_values(items))

    def add(self, values: pa.Array, split: int) -> None:
        items = self._items(values)
        self._missing += items.null_count + (values.null_count if self._is_list else 0)
        items = items.drop_null()
        if self._is_number:
            finite = (numbers := _floats(items))[np.isfinite(numbers)]
            self._low, self._high = finite.min(initial=self._low), finite.max(initial=self._high)
        if self._classes is None:
            return
        found, counts = pc.value_counts(items).flatten()
        self._classes = pc.unique(pa.concat_arrays([self._classes, found]))
        self._distinct = len(self._classes)
        if self._distinct > self._most:
            self._classes = None
            return
        self._counts = np.pad(self._counts, [(0, self._distinct - len(self._counts)), (0, 0)])
        self._counts[pc.index_in(found, self._classes).to_numpy(), split] += counts.to_numpy()

    def keep(self, values: pa.Array, places: Floats) -> None:
        if self._is_list:
            places = np.repeat(places, pc.list_value_length(unwrap_values(values)).fill_null(0).to_numpy())
        if self._classes is not None or self._is_number:
            self._kept.append(self._items(values))
            self._places.append(places)

    def settle(self) -> bool:
        """Decides between classes and ranges. Returns whether it is ranges, which are yet to be counted."""
        if self._is_number and self._distinct > _FEW and self._is_quantity():
            steps = np.linspace(0, 1, RANGES + 1)
            # The difference of the two ends could overflow.
            self._edges = np.maximum.accumulate(self._low * (1 - steps) + self._high * steps)
            self._classes, self._counts = None, np.zeros((RANGES, self._counts.shape[1]), np.int64)
        elif self._classes is not None:
            order = pc.sort_indices(self._classes)
            self._classes, self._counts = self._classes.take(order), self._counts[order.to_numpy()]
        return self._edges is not None

    def _is_quantity(self) -> bool:
        """Fractions, or whole numbers most of which are rare."""
        if self._classes is None:
            return True
        if self._originals is not None:
            return False
        numbers = _floats(self._classes)
        return bool((numbers != np.floor(numbers)).any() or 2 * self._distinct > self._counts.sum())

    def add_to_ranges(self, values: pa.Array, split: int) -> None:
        self._counts[:, split] += np.bincount(self._groups(self._items(values).drop_null()), minlength=RANGES)

    @property
    def has_groups(self) -> bool:
        return self._classes is not None or self._edges is not None

    def _groups(self, items: pa.Array) -> Ints:
        if self._edges is None:
            return np.array(pc.index_in(items, self._classes).fill_null(MISSING), np.int64)
        groups = np.searchsorted(self._edges[1:-1], _floats(items), side="right")
        return np.where(text.as_mask(items.is_valid()), groups, MISSING)

    def sampled(self) -> tuple[Floats, Ints]:
        return np.concatenate(self._places), self._groups(text.combine(self._kept))

    def facts(self) -> LabelFacts:
        counts = [(sum(it), dict(zip(self._splits, it, strict=False))) for it in self._counts.tolist()]
        classes, ranges = None, None
        if self._edges is not None:
            ends = self._edges.tolist()
            ranges = [RangeFacts(ends[at], ends[at + 1], *it) for at, it in enumerate(counts)]
        elif self._classes is not None:
            written = self._classes if self._as_json else JsonCells("string").nullable(self._classes)
            by_code = {str(code): _as_json(it) for code, it in enumerate(self._originals or ())}
            classes = [
                ClassFacts(Json(value), by_code.get(value), *it)
                for value, it in zip(written.to_pylist(), counts, strict=True)
            ]
        distinct = self._distinct if self._distinct <= self._most else None
        return LabelFacts(self.name, self._missing, distinct, classes, ranges)


def _floats(numbers: pa.Array) -> Floats:
    floats: Floats = numbers.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    return floats


def _as_json(value: object) -> Json:
    """Python reads NaN from a manifest, though it is not JSON."""
    strict = json.loads(json.dumps(value), parse_constant=str)
    return Json(json.dumps(strict, ensure_ascii=False, separators=(",", ":")))
