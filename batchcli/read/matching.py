"""Finds each row's label: by position, or by key."""

import re
from dataclasses import replace

import numpy as np
import pyarrow as pa

from batchcli.core import compute as pc
from batchcli.core import prices, text
from batchcli.core.arrays import Ints
from batchcli.core.arrow_types import working_type
from batchcli.core.canonical import canonical_text
from batchcli.core.column import Column
from batchcli.core.column_finder import find_column
from batchcli.core.context import Context
from batchcli.core.errors import InputError, OptionError
from batchcli.core.messages import counted, flag, listed, quoted
from batchcli.core.passes import read_values
from batchcli.formats.reader import Reader
from batchcli.formats.text.rejects import kept_row_ids
from batchcli.read.widen import common_type


def by_position(features: Reader, labels: Reader, context: Context) -> Ints | None:
    """For each row of the features, its row in the labels, or -1. None where each has the same number."""
    counts = [it.rows + len(it.rejected) for it in (features, labels)]
    if counts[0] != counts[1]:
        hint = (
            f"check that each has a header line, or neither; {flag('--no-labels-header')} says the labels have none"
            if abs(counts[0] - counts[1]) == 1
            else f"match them by a key with {flag('--on')}"
        )
        raise InputError(
            f"{features.name} has {counted(counts[0], 'row')} but {labels.name} has {counts[1]:,}, "
            f"so labels can't be matched by position; {hint}"
        )
    if not (features.rejected or labels.rejected):
        return None
    context.budget.reserve(prices.matching_by_position(counts[0]))
    by_number = np.full(counts[1], -1, np.int64)
    by_number[kept_row_ids(labels.rows, labels.rejected)] = np.arange(labels.rows)
    return by_number[kept_row_ids(features.rows, features.rejected)]


def check_same_order(features: Reader, labels: Reader, matched: Ints | None, context: Context) -> None:
    """Refuse to match by position if a column of both files, such as an id, shows that their rows differ."""
    feature_columns = {column.name: column for column in features.columns}
    shared = [column for column in labels.columns if column.name in feature_columns]
    if not shared or all(column.name.startswith("column_") for column in labels.columns):
        return
    feature_rows = np.arange(features.rows) if matched is None else np.flatnonzero(matched >= 0)
    label_rows = feature_rows if matched is None else matched[feature_rows]
    for column in shared:
        what = f"comparing column {quoted(column.name)} of the two files"
        (own,) = read_values(features, [feature_columns[column.name]], context, what)
        (other,) = read_values(labels, [column], context, what)
        own = canonical_text(own).take(feature_rows)
        other = canonical_text(other).take(label_rows)
        differs = text.as_mask(pc.not_equal(own, other))
        if not differs.any():
            continue
        first = int(differs.argmax())
        row = kept_row_ids(features.rows, features.rejected)[feature_rows[first]]
        position = list(feature_columns).index(column.name)
        raise InputError(
            f"{labels.name}, row {row}: column {quoted(column.name)} is {quoted(other[first].as_py())}, but "
            f"{quoted(own[first].as_py())} in {features.name}, so the labels may be in another order",
            f"match them by it with {flag('--on', column.name)}, or if the two columns are unrelated, "
            f"pass {flag('--rename', f'{position}=NAME')}",
        )


def by_key(features: Reader, labels: Reader, wanted: str, unmatched: str, context: Context) -> Ints:
    readers = features, labels
    columns = [find_column(it.columns, f"{flag('--on')}, in {it.name}", wanted) for it in readers]
    type = common_type(*(working_type(it.type) for it in columns))
    if type is not None and pa.types.is_nested(type):
        raise OptionError(
            f"{flag('--on')}: column {quoted(columns[0].name)} holds {type}, which can't be a key"
        )
    context.budget.reserve(prices.matching_by_key(max(features.rows, labels.rows)))
    keys = [
        _keys(reader, column, type, reader is features and unmatched != "error", context)
        for reader, column in zip(readers, columns, strict=True)
    ]
    found = pc.index_in(keys[0], keys[1])
    missing = keys[0].filter(found.is_null())
    if unmatched == "error" and len(missing) <= len(labels.rejected):
        # Those that appear in a rejected label record are accounted for.
        words = {word for it in labels.rejected for word in _words(it.record)}
        missing = missing.filter(
            pa.array([not words.issuperset(_words(str(it))) for it in _shown(missing)], pa.bool_())
        )
    if len(missing):
        problem = (
            f"{labels.name} has no label for {counted(len(missing), 'key')} of {features.name}, "
            f"such as {listed(_shown(missing[:3]))}"
        )
        if unmatched == "error":
            raise InputError(problem, f"{flag('--unmatched null')} or drop goes on")
        outcome = "are left out" if unmatched == "drop" else "get null labels"
        context.note(f"{problem}; those rows {outcome}")
    if unused := labels.rows - (len(found) - found.null_count):
        spare = keys[1].filter(pc.invert(pc.is_in(keys[1], keys[0])))
        context.note(
            f"{labels.name}: no row has {counted(unused, 'key')} of it, such as {listed(_shown(spare[:3]))}"
        )
    matched: Ints = found.cast(pa.int64()).fill_null(-1).to_numpy()
    return matched


def _keys(
    reader: Reader, column: Column, type: pa.DataType | None, may_be_null: bool, context: Context
) -> pa.Array:
    """Keys of unlike types are compared as they are written."""
    as_written = type is None and column.stats is not None
    (keys,) = read_values(
        reader,
        [replace(column, field=column.field.with_type(pa.string())) if as_written else column],
        context,
        f"{reader.name}: the keys",
    )
    try:
        keys = getattr(keys, "storage", keys).cast(
            text.TEXT if type is None else getattr(type, "storage_type", type)
        )
    except pa.ArrowException as error:
        raise InputError(
            f"{reader.name}: the keys in {quoted(column.name)} are {column.type}, "
            f"unlike the other file's; use {flag('--types')}"
        ) from error
    if keys.null_count and not may_be_null:
        row = kept_row_ids(reader.rows, reader.rejected)[text.as_mask(keys.is_null()).argmax()]
        raise InputError(
            f"{reader.name}, row {row}: the key {quoted(column.name)} is missing "
            f"({counted(keys.null_count, 'row')} in all)"
        )
    counts = pc.value_counts(keys.drop_null())
    if len(counts) < len(keys) - keys.null_count:
        repeated = counts.field("values").filter(pc.greater(counts.field("counts"), 1))
        raise InputError(
            f"{reader.name}: column {quoted(column.name)} has {counted(len(repeated), 'duplicate key')}, "
            f"such as {listed(_shown(repeated[:3]))}; {flag('--on')} needs each key once"
        )
    return keys


def _shown(keys: pa.Array) -> list[object]:
    """Python's own times have no nanoseconds."""
    return list((keys.cast(text.TEXT) if pa.types.is_temporal(keys.type) else keys).to_pylist())


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text)
