"""Finds the Arrow type that holds a column of JSON values without changing any. If none does, the values stay JSON."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from batchcli.core import text
from batchcli.core.arrays import Ints
from batchcli.core.arrow_types import ARRAY_BYTES, JSON
from batchcli.core.cell_kinds import is_missing_word
from batchcli.core.record import record
from batchcli.formats.text.rejects import Rejected
from batchcli.formats.text.scanning import Extent

_NONE = type(None)
_SIMPLE_TYPES: dict[frozenset[type], pa.DataType] = {
    frozenset(): pa.null(),
    frozenset([bool]): pa.bool_(),
    frozenset([str]): pa.string(),
}


class LongFloat(float):
    """A number with more digits than its float holds. They are kept in case its column has to be decimal."""

    digits: str


@cache
def _intern(kinds: frozenset[type]) -> frozenset[type]:
    """Return one shared set for equal sets. A set for each column would be most of a wide table's memory."""
    return kinds


@dataclass(frozen=True, slots=True)
class Shape:
    """What the values of a column have in common. `a | b` is the shape of the values of both."""

    kinds: frozenset[type] = frozenset()  # the Python types of the values that are not null
    least: int = 0  # the least integer
    most: int = 0  # the greatest integer
    has_words: bool = False  # whether some string is not a word for a missing value, such as NA
    items: "Shape | None" = None  # the shape of the items of all the lists
    fields: "dict[str, Shape] | None" = (
        None  # the shape under each key, if all the objects have the same keys
    )
    has_long_floats: bool = False
    exact_type: pa.DataType | None = None  # a decimal or text, if the numbers are to keep their digits

    @classmethod
    def of(cls, values: Sequence[Any]) -> "Shape":
        """Return the shape of values that Python's JSON parser gave."""
        kinds = frozenset(map(type, values)) - {_NONE}
        has_long_floats = LongFloat in kinds
        if has_long_floats:
            kinds = (kinds - {LongFloat}) | {float}

        def select(kind: type) -> Sequence[Any]:
            return [value for value in values if type(value) is kind] if kind in kinds else ()

        objects = select(dict)
        fields = None
        if objects and objects[0] and all(other.keys() == objects[0].keys() for other in objects):
            fields = {key: cls.of([own[key] for own in objects]) for key in objects[0]}
        integers = select(int)
        return cls(
            kinds=_intern(kinds),
            least=min(integers, default=0),
            most=max(integers, default=0),
            has_words=not all(map(is_missing_word, select(str))),
            items=cls.of(list(chain.from_iterable(select(list)))) if list in kinds else None,
            fields=fields,
            has_long_floats=has_long_floats,
        )

    def __or__(self, other: "Shape") -> "Shape":
        return Shape(
            kinds=_intern(self.kinds | other.kinds),
            least=min(self.least, other.least),
            most=max(self.most, other.most),
            has_words=self.has_words or other.has_words,
            items=self.items | other.items if self.items and other.items else self.items or other.items,
            fields=self._merge_fields(other),
            has_long_floats=self.has_long_floats or other.has_long_floats,
            exact_type=self.exact_type,
        )

    def _merge_fields(self, other: "Shape") -> "dict[str, Shape] | None":
        if dict not in self.kinds:
            return other.fields
        if dict not in other.kinds:
            return self.fields
        if self.fields and other.fields and self.fields.keys() == other.fields.keys():
            return {key: shape | other.fields[key] for key, shape in self.fields.items()}
        return None

    @property
    def has_missing_words(self) -> bool:
        """Whether the values are numbers or booleans, and strings such as NA that stand for missing ones."""
        if str not in self.kinds or self.has_words:
            return False
        others = self.kinds - {str}
        return bool(others) and (others <= {int, float} or others == {bool})

    @property
    def mixes_numbers(self) -> bool:
        """Whether there are integers beside floats, at any depth."""
        if {int, float} <= self.kinds or (self.items and self.items.mixes_numbers):
            return True
        return any(shape.mixes_numbers for shape in (self.fields or {}).values())

    @property
    def column_type(self) -> pa.DataType:
        """The type of a column of these values."""
        type = self._find_type(self.kinds - {str} if self.has_missing_words else self.kinds)
        if type == pa.float64() and self.exact_type is not None:
            return self.exact_type
        return JSON if type is None else type

    def _find_type(self, kinds: frozenset[type]) -> pa.DataType | None:
        """Return the Arrow type that holds the values of these kinds exactly, or None if there is none."""
        if kinds == {int}:
            if self.least >= -(2**63) and self.most < 2**63:
                return pa.int64()
            return pa.uint64() if self.least >= 0 and self.most < 2**64 else None
        if float in kinds and kinds <= {int, float}:
            return pa.float64() if max(self.most, -self.least) <= 2**53 else None
        if kinds == {list} and self.items:
            item_type = self.items._find_type(self.items.kinds)
            return None if item_type is None else pa.list_(item_type)
        if kinds == {dict} and self.fields:
            types = {key: shape._find_type(shape.kinds) for key, shape in self.fields.items()}
            return None if any(type is None for type in types.values()) else pa.struct(types)
        return _SIMPLE_TYPES.get(kinds)

    def build_array(self, values: Sequence[Any]) -> pa.Array:
        """Return an array of `column_type`, from values that this shape covers."""
        type = self.column_type
        if type == JSON:
            dump = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
            documents = [None if value is None else dump(value) for value in values]
            return pa.ExtensionArray.from_storage(JSON, pa.array(documents, text.TEXT))
        if self.has_missing_words:
            values = [None if isinstance(value, str) else value for value in values]
        if self.exact_type is not None:
            numerals = [None if value is None else getattr(value, "digits", repr(value)) for value in values]
            return pa.array(numerals, text.TEXT).cast(type)
        return _push_nulls_down(pa.array(values, type))

    def can_be_cast_to(self, wider: "Shape") -> bool:
        """Whether a cast turns the array that this shape builds into the array that the wider shape would build."""
        if not self.kinds or self.column_type == wider.column_type:
            return True
        if wider.column_type == JSON or wider.exact_type is not None:
            return False
        return not (wider.has_missing_words and self.kinds == {str})


def _push_nulls_down(array: pa.Array) -> pa.Array:
    """Make the members of each null struct null too.

    They are null in a block that has none of these objects, and an Arrow file would show the difference.
    """
    if "struct<" not in str(array.type):
        return array
    nulls = array.is_null() if array.null_count else None
    if pa.types.is_list(array.type):
        return pa.ListArray.from_arrays(array.offsets, _push_nulls_down(array.values), array.type, mask=nulls)
    members = [_push_nulls_down(member) for member in array.flatten()]
    return pa.StructArray.from_arrays(members, fields=list(array.type), mask=nulls)


def merge_shapes(merged: dict[str, Shape], shapes: Mapping[str, Shape]) -> None:
    """Widen the shapes in `merged` so that they cover `shapes` too."""
    for key, shape in shapes.items():
        merged[key] = merged[key] | shape if key in merged else shape


@record
class JsonBlock:
    """A block of JSON records, as a shape and an array for each key."""

    extent: Extent
    shapes: dict[str, Shape]
    arrays: dict[str, pa.Array]
    absent_keys: frozenset[str]  # the keys that some of the records lack
    rejected: list[Rejected]
    # In a block where few records have each key, an array holds just their values, and this holds their rows.
    sparse_rows: Mapping[str, Ints] = field(default_factory=dict)

    def column(self, key: str, start: int, stop: int) -> pa.Array | None:
        """Return the values under a key in the rows `start:stop`, or None if none of those rows has the key."""
        rows = self.sparse_rows.get(key)
        if rows is None:
            whole = self.arrays.get(key)
            return whole if whole is None or stop - start == len(whole) else whole[start:stop]
        first, end = rows.searchsorted([start, stop])
        if first == end:
            return None
        sources = np.full(stop - start, -1)
        sources[rows[first:end] - start] = np.arange(first, end)
        return self.arrays[key].take(pa.array(sources, mask=sources < 0))

    @property
    def held_bytes(self) -> int:
        return sum(array.get_total_buffer_size() + 2 * ARRAY_BYTES for array in self.arrays.values())
