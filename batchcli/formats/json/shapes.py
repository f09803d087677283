"""The Arrow type that holds a column of JSON values without changing any, or JSON itself if none does."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain
from typing import Any

import pyarrow as pa

from batchcli.core import text
from batchcli.core.arrow_types import JSON
from batchcli.core.cell_kinds import is_missing_word

_NONE = type(None)


class LongFloat(float):
    """A number with more digits than its float holds. They are kept in case its column has to be decimal."""

    digits: str


@cache
def _shared(kinds: frozenset[type]) -> frozenset[type]:
    """A set of its own would be the most of what a column takes."""
    return kinds


@dataclass(frozen=True, slots=True)
class Shape:
    kinds: frozenset[type] = frozenset()
    least: int = 0  # of the integers
    most: int = 0
    has_words: bool = False  # strings other than NA and the like
    items: "Shape | None" = None
    fields: "dict[str, Shape] | None" = None  # None if the objects differ in their keys
    has_long_floats: bool = False
    exact_type: pa.DataType | None = None  # a decimal or text, if its numbers are to keep their digits

    @classmethod
    def of(cls, values: Sequence[Any]) -> "Shape":
        kinds = frozenset(map(type, values)) - {_NONE}
        has_long_floats = LongFloat in kinds
        kinds = _shared(kinds - {LongFloat} | {float} if has_long_floats else kinds)

        def only(kind: type) -> Sequence[Any]:
            return [it for it in values if type(it) is kind] if kind in kinds else ()

        integers, objects = only(int), only(dict)
        fields = None
        if objects and objects[0] and all(it.keys() == objects[0].keys() for it in objects):
            fields = {key: cls.of([it[key] for it in objects]) for key in objects[0]}
        items = cls.of(list(chain.from_iterable(only(list)))) if list in kinds else None
        has_words = not all(map(is_missing_word, only(str)))
        least = min(integers, default=0)
        most = max(integers, default=0)
        return cls(kinds, least, most, has_words, items, fields, has_long_floats)

    def __or__(self, other: "Shape") -> "Shape":
        items = self.items | other.items if self.items and other.items else self.items or other.items
        fields = self.fields if dict in self.kinds else other.fields
        if dict in self.kinds & other.kinds:
            ours, theirs = self.fields, other.fields
            fields = (
                {key: ours[key] | theirs[key] for key in ours}
                if ours and theirs and ours.keys() == theirs.keys()
                else None
            )
        return Shape(
            kinds=_shared(self.kinds | other.kinds),
            least=min(self.least, other.least),
            most=max(self.most, other.most),
            has_words=self.has_words or other.has_words,
            items=items,
            fields=fields,
            has_long_floats=self.has_long_floats or other.has_long_floats,
            exact_type=self.exact_type,
        )

    @property
    def has_missing_words(self) -> bool:
        """Whether its strings are all NA and the like, among numbers or booleans."""
        others = self.kinds - {str}
        return (
            str in self.kinds
            and not self.has_words
            and bool(others)
            and (others <= {int, float} or others == {bool})
        )

    @property
    def mixes_numbers(self) -> bool:
        """Whether it has integers beside floats, at any depth."""
        inner = [*filter(None, [self.items]), *(self.fields or {}).values()]
        return {int, float} <= self.kinds or any(it.mixes_numbers for it in inner)

    @property
    def column_type(self) -> pa.DataType:
        found = self._type(self.kinds - {str} if self.has_missing_words else self.kinds)
        if found == pa.float64() and self.exact_type is not None:
            return self.exact_type
        return JSON if found is None else found

    def _type(self, kinds: frozenset[type]) -> pa.DataType | None:
        if kinds == {int} and self.least >= -(2**63):
            return (
                pa.int64()
                if self.most < 2**63
                else pa.uint64()
                if self.least >= 0 and self.most < 2**64
                else None
            )
        if float in kinds and kinds <= {int, float}:
            return pa.float64() if max(self.most, -self.least) <= 2**53 else None
        if kinds == {list} and self.items:
            item = self.items._type(self.items.kinds)
            return None if item is None else pa.list_(item)
        if kinds == {dict} and self.fields:
            types = {key: it._type(it.kinds) for key, it in self.fields.items()}
            return None if any(it is None for it in types.values()) else pa.struct(types)
        return {frozenset(): pa.null(), frozenset([bool]): pa.bool_(), frozenset([str]): pa.string()}.get(
            kinds
        )

    def build(self, values: Sequence[Any]) -> pa.Array:
        type = self.column_type
        if type == JSON:
            dump = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
            return pa.ExtensionArray.from_storage(
                JSON, pa.array([None if it is None else dump(it) for it in values], text.TEXT)
            )
        if self.has_missing_words:
            values = [None if isinstance(it, str) else it for it in values]
        if self.exact_type is not None:
            numerals = [None if value is None else getattr(value, "digits", repr(value)) for value in values]
            return pa.array(numerals, text.TEXT).cast(type)
        return _with_nulls_pushed_down(pa.array(values, type))

    def can_be_cast_to(self, wider: "Shape") -> bool:
        """Whether what `build` made of these values can become what the wider shape would make."""
        if not self.kinds or self.column_type == wider.column_type:
            return True
        if wider.column_type == JSON or wider.exact_type is not None:
            return False
        return not (wider.has_missing_words and self.kinds == {str})


def _with_nulls_pushed_down(array: pa.Array) -> pa.Array:
    """A missing object's members are null, as in a block that has none of it. Arrow shards would show a difference."""
    if "struct<" not in str(array.type):
        return array
    nulls = array.is_null() if array.null_count else None
    if pa.types.is_list(array.type):
        return pa.ListArray.from_arrays(
            array.offsets, _with_nulls_pushed_down(array.values), array.type, mask=nulls
        )
    return pa.StructArray.from_arrays(
        list(map(_with_nulls_pushed_down, array.flatten())), fields=list(array.type), mask=nulls
    )
