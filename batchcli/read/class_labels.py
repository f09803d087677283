"""Reconciles the Hugging Face features of several inputs.

Each file numbers a `ClassLabel`'s classes in its own order.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa

from batchcli.core.arrow_types import is_vector, list_parts, recast, with_items
from batchcli.core.chunk import Chunk
from batchcli.core.column import Column
from batchcli.core.errors import InputError
from batchcli.core.messages import quoted
from batchcli.formats.reader import Note, Reader
from batchcli.read.wrappers import Wrapper, change_values

# A feature as `datasets` writes it in JSON. None stands for one that is not known.
Feature = Any


def match_class_labels(readers: Sequence[Reader]) -> list[Reader]:
    """Return the readers with one feature for each column, and their class codes changed to suit it."""
    features = defaultdict[str, list[Feature]](list)
    for reader in readers:
        for column in reader.columns:
            if not pa.types.is_null(column.type):
                features[column.name].append(column.hub_feature)
    merged = {
        name: reduce(_merge, found)
        for name, found in features.items()
        if any(feature != found[0] for feature in found)
    }
    return [_Recoded(reader, merged) for reader in readers] if merged else list(readers)


def _class_names(feature: Feature) -> list[str] | None:
    """Return the names of a feature's classes, or None if it is not a `ClassLabel`."""
    is_class_label = isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    names = feature.get("names") if is_class_label else None
    return names if isinstance(names, list) and all(isinstance(name, str) for name in names) else None


def _item_feature(feature: Feature) -> Feature:
    """Return the feature of a list's items. Releases of `datasets` before 4.0 wrote some lists as `[item]`."""
    if isinstance(feature, list):
        return feature[0] if len(feature) == 1 else None
    return feature.get("feature") if isinstance(feature, dict) and "_type" in feature else None


def _members(feature: Feature) -> dict[str, Feature]:
    """Return the features of a struct's members."""
    return feature if isinstance(feature, dict) and "_type" not in feature else {}


def _merge(first: Feature, second: Feature) -> Feature:
    """Return a feature that describes both, with the first one's classes first, or None if none does."""
    first_names = _class_names(first)
    second_names = _class_names(second)
    if first_names is not None and second_names is not None:
        return {"names": list(dict.fromkeys([*first_names, *second_names])), "_type": "ClassLabel"}
    if _item_feature(first) and _item_feature(second):
        item = _merge(_item_feature(first), _item_feature(second))
        if item is None:
            return None
        return [item] if isinstance(first, list) else first | {"feature": item}
    if _members(first) and _members(second):
        shared = {name: _merge(first[name], second[name]) for name in first if name in second}
        members = first | second | shared
        return None if None in members.values() else members
    # These are an Image, an Audio or a Value, whose settings or width the first file may decide.
    have_kinds = isinstance(first, dict) and isinstance(second, dict) and "_type" in first
    return first if have_kinds and first["_type"] == second.get("_type") else None


def _all_class_names(feature: Feature) -> list[list[str]]:
    """Return the names of each `ClassLabel` in a feature, at any depth."""
    names = _class_names(feature)
    if names is not None:
        return [names]
    inner = [_item_feature(feature)] if _item_feature(feature) else _members(feature).values()
    return [names for member in inner for names in _all_class_names(member)]


class _Recoded(Wrapper):
    """A file whose features give way to the merged ones of all inputs."""

    def __init__(self, file: Reader, merged: Mapping[str, Feature]) -> None:
        super().__init__(file)
        self._changes: dict[str, tuple[Feature, Feature]] = {}  # a column's own feature, and the merged one
        self.columns = [
            self._adopt(column, merged[column.name]) if column.name in merged else column
            for column in file.columns
        ]

    def _adopt(self, column: Column, merged: Feature) -> Column:
        """Return a column with the merged feature, and remember whether its codes must change to suit that."""
        own_names = _all_class_names(column.hub_feature)
        name = quoted(column.name)
        if own_names and merged is None:
            self.notes.append(
                Note(
                    f"another input has no class names for {name}, so its codes can't be matched and stay as they are",
                    is_warning=True,
                )
            )
        elif own_names and own_names != _all_class_names(merged):
            self.notes.append(Note(f"matching the classes of {name} with those of the other inputs by name"))
            self._changes[column.name] = (column.hub_feature, merged)
        return replace(column, hub_feature=merged)

    def convert(self, columns: Sequence[Column], chunk: Chunk) -> Chunk:
        return change_values(chunk, columns, self._changes, self._recode_column)

    def _recode_column(self, values: pa.Array, name: str) -> pa.Array:
        own, merged = self._changes[name]
        return recast(self._recode(values, own, merged), values.type)

    def _recode(self, values: pa.Array, own: Feature, merged: Feature) -> pa.Array:
        """Change the class codes in these values, at any depth, from those of feature `own` to those of `merged`."""
        own_names = _class_names(own)
        merged_names = _class_names(merged)
        if own_names is not None and merged_names is not None and pa.types.is_integer(values.type):
            return self._recode_classes(values, own_names, merged_names)
        if is_vector(values.type):
            items = self._recode(list_parts(values)[1], _item_feature(own), _item_feature(merged))
            return with_items(values, items)
        if pa.types.is_struct(values.type) and values.type.num_fields:
            members = [
                self._recode(member, _member_feature(own, field.name), _member_feature(merged, field.name))
                for field, member in zip(values.type, values.flatten(), strict=True)
            ]
            return pa.StructArray.from_arrays(members, values.type.names, mask=values.is_null())
        return values

    def _recode_classes(self, codes: pa.Array, own: list[str], merged: list[str]) -> pa.Array:
        """Turn positions among the names `own` into positions among `merged`. A negative code, for no label, stays."""
        old = codes.cast(pa.int64()).fill_null(-1).to_numpy()
        if old.max(initial=-1) >= len(own):
            raise InputError(
                f"{self.name}: the class code {old.max()} has no name among its {len(own)} classes"
            )
        position_of = {name: position for position, name in enumerate(merged)}
        new_code_of = np.array([position_of[name] for name in own], np.int64)
        has_class = old >= 0
        new = old.copy()
        new[has_class] = new_code_of[old[has_class]]
        return pa.array(new, mask=codes.is_null().to_numpy(zero_copy_only=False))


def _member_feature(feature: Feature, name: str) -> Feature:
    """Return the feature of a struct's member.

    Before release 4.0, `datasets` stored a list of structs as a struct of lists.
    """
    if item := _item_feature(feature):
        return [_members(item).get(name)]
    return _members(feature).get(name)
