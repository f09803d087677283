"""Hugging Face features across several inputs. Each file numbers the classes of a `ClassLabel` in its own order."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa

from batchcli.core.arrow_types import is_vector, list_parts, recast, with_items
from batchcli.core.chunk import Cells, Chunk
from batchcli.core.column import Column
from batchcli.core.errors import InputError
from batchcli.core.messages import quoted
from batchcli.formats.reader import Note, Reader
from batchcli.read.wrapper import Wrapper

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
        name: reduce(_merge, found) for name, found in features.items() if found.count(found[0]) < len(found)
    }
    return [_Recoded(reader, merged) for reader in readers] if merged else list(readers)


def _class_names(feature: Feature) -> list[str] | None:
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
    first_names, second_names = _class_names(first), _class_names(second)
    if first_names is not None and second_names is not None:
        return {"names": list(dict.fromkeys([*first_names, *second_names])), "_type": "ClassLabel"}
    if _item_feature(first) and _item_feature(second):
        item = _merge(_item_feature(first), _item_feature(second))
        if item is None:
            return None
        return [item] if isinstance(first, list) else first | {"feature": item}
    if _members(first) and _members(first).keys() == _members(second).keys():
        members = {name: _merge(first[name], second[name]) for name in first}
        return None if None in members.values() else members
    # These are an Image, an Audio or a Value, whose settings or width the first file may decide.
    is_same_kind = isinstance(first, dict) and isinstance(second, dict) and "_type" in first
    return first if is_same_kind and first["_type"] == second.get("_type") else None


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
        self._changes: dict[str, tuple[Feature, Feature]] = {}
        self.columns = [
            self._adopt(column, merged[column.name]) if column.name in merged else column
            for column in file.columns
        ]

    def _adopt(self, column: Column, merged: Feature) -> Column:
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

    def stored(self, columns: Sequence[Column]) -> list[Column]:
        return list(columns)

    def completed(self, columns: Sequence[Column], chunk: Chunk) -> Chunk:
        cells = list(chunk.columns)
        for position, column in enumerate(columns):
            if column.name in self._changes:
                (values,) = replace(chunk, columns=[cells[position]]).values()
                recoded = self._recode(values, *self._changes[column.name])
                cells[position] = Cells(recast(recoded, values.type), column.type)
        return replace(chunk, columns=cells)

    def _recode(self, values: pa.Array, own: Feature, merged: Feature) -> pa.Array:
        own_names, merged_names = _class_names(own), _class_names(merged)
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
        """A negative code, such as the -1 of a row with no label, stays."""
        old = codes.cast(pa.int64()).fill_null(-1).to_numpy()
        if old.max(initial=-1) >= len(own):
            raise InputError(
                f"{self.name}: the class code {old.max()} has no name among its {len(own)} classes"
            )
        position_of = {name: position for position, name in enumerate(merged)}
        new = old.copy()
        new[old >= 0] = np.array([position_of[name] for name in own], np.int64)[old[old >= 0]]
        return pa.array(new, mask=codes.is_null().to_numpy(zero_copy_only=False))


def _member_feature(feature: Feature, name: str) -> Feature:
    """Before release 4.0, `datasets` stored a sequence of structs as a struct of lists."""
    if item := _item_feature(feature):
        return [_members(item).get(name)]
    return _members(feature).get(name)
