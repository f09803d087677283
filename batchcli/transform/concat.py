"""--concat: makes each batch one row, with the columns of TRL's packing."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from batchcli.core import compute as pc
from batchcli.core import text
from batchcli.core.arrays import Ints, bounds_of, positions_within
from batchcli.core.arrow_types import is_encoded, is_list, list_parts
from batchcli.core.column import Column
from batchcli.core.context import Context
from batchcli.core.errors import OptionError
from batchcli.core.layout import Layout
from batchcli.core.messages import flag, listed, quoted
from batchcli.core.passes import row_ids_at
from batchcli.core.record import record
from batchcli.core.table import Table
from batchcli.formats.output_options import OutputOptions

# By the option that adds each.
ADDED_COLUMNS = {"concat": "seq_lengths", "position_ids": "position_ids"}


@record
class Concatenation:
    layout: Layout
    joined: Sequence[int]
    constant: Collection[int]  # within a batch, so they stay single values
    has_positions: bool
    joins_rows = True

    def apply(self, values: list[pa.Array], bounds: Ints) -> list[pa.Array]:
        lengths = _lengths(values[self.joined[0]])
        of_rows, of_items = text.from_numpy(bounds), text.from_numpy(bounds_of(lengths)[bounds])

        def packed(at: int, array: pa.Array) -> pa.Array:
            if at in self.constant:
                return array.take(of_rows[:-1])
            if at in self.joined:
                return pa.LargeListArray.from_arrays(of_items, array.flatten())
            return pa.LargeListArray.from_arrays(of_rows, array)

        added = [(of_rows, lengths), *([(of_items, positions_within(lengths))] if self.has_positions else [])]
        return [
            *(packed(at, it) for at, it in enumerate(values)),
            *(pa.LargeListArray.from_arrays(own, text.from_numpy(it.astype(np.int32))) for own, it in added),
        ]


def with_concatenation(table: Table, options: OutputOptions, context: Context) -> Table:
    names, added = (
        table.layout.names(),
        [it for option, it in ADDED_COLUMNS.items() if options.is_given(option)],
    )
    if taken := [it for it in added if it in names]:
        raise OptionError(
            f"{flag('--concat')} adds {listed(taken)}, which the input has; {flag('--exclude')} leaves it out"
        )
    joined = _as_long(table, context)
    if longest := table.longest:
        lists = (it for it in table.columns if it.name in joined)
        table = table.with_columns(
            {it.name: it.then(_list_of(it.type.value_type), partial(_cut, longest)) for it in lists}
        )
    constant = {it.name for it in table.keys.get("partition_by", ())}

    def packed(column: Column) -> Column:
        if column.name in constant:
            return Column(column.field)
        return Column(
            pa.field(column.name, _list_of(column.type.value_type if column.name in joined else column.type))
        )

    layout = Layout(
        [*map(packed, table.columns), *(Column(pa.field(it, _list_of(pa.int32()))) for it in added)],
        [*table.layout.features, *range(len(names), len(names) + len(added))],
        table.layout.labels,
    )
    places = ([at for at, it in enumerate(names) if it in own] for own in (joined, constant))
    return replace(table, collation=Concatenation(layout, next(places), next(places), options.position_ids))


def _list_of(item: pa.DataType) -> pa.DataType:
    return pa.list_(item.value_type if is_encoded(item) else item)


def _as_long(table: Table, context: Context) -> set[str]:
    """The columns whose lists have the length of --length in every row."""
    (key,) = table.keys["length"]
    lists = [it for it in table.columns if _holds_lists(it.type)]
    others, unlike, done = [it for it in lists if it.name != key.name], dict[str, str](), 0
    if not (_holds_lists(key.type) or pa.types.is_integer(key.type) or pa.types.is_floating(key.type)):
        raise OptionError(
            f"{flag('--concat')} joins lists, but {flag('--length')} names {quoted(key.name)}, which is {key.type}",
            f"{flag('--types COL=json')} reads lists from text",
        )
    for wanted, *found in table.summarise([key, *others], _all_lengths, context) if others else ():
        for column, lengths in zip(others, found, strict=True):
            for at in np.flatnonzero(lengths != wanted)[:1]:
                row = row_ids_at(table.row_ids, done + at)
                unlike.setdefault(column.name, f"row {row} has {lengths[at]:,} items, not {wanted[at]:,.0f}")
        done += len(wanted)
    if not (joined := {it.name for it in lists if it.name not in unlike}):
        why = "".join(f": in {quoted(name)}, {it}" for name, it in list(unlike.items())[:1])
        raise OptionError(f"{flag('--concat')} finds no list column as long as {quoted(key.name)}{why}")
    for name, example in unlike.items():
        context.note(
            f"{quoted(name)} is not as long as {quoted(key.name)}, "
            f"so it is not joined but becomes a list of lists: {example}"
        )
    return joined


def _holds_lists(type: pa.DataType) -> bool:
    return bool(is_list(type) or pa.types.is_fixed_size_list(type))


def _all_lengths(arrays: list[pa.Array]) -> list[Ints]:
    return [_lengths(it) if _holds_lists(it.type) else it.to_numpy(zero_copy_only=False) for it in arrays]


def _lengths(lists: pa.Array) -> Ints:
    """A missing list counts as an empty one."""
    lengths: Ints = pc.list_value_length(lists).fill_null(0).to_numpy().astype(np.int64)
    return lengths


def _cut(longest: int, lists: pa.Array, row_ids: Ints) -> pa.Array:
    lengths = _lengths(lists)
    if lengths.max(initial=0) <= longest:
        return lists
    (starts, items), kept = list_parts(lists), np.minimum(lengths, longest)
    places = np.repeat(starts[:-1], kept) + positions_within(kept)
    return pa.LargeListArray.from_arrays(
        text.from_numpy(bounds_of(kept)), items.take(text.from_numpy(places))
    )
