"""--concat: makes each batch one row, with the columns of TRL's packing."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from batchcli.core import compute as pc
from batchcli.core import text
from batchcli.core.arrays import Ints, Mask, bounds_of, positions_within
from batchcli.core.arrow_types import is_encoded, is_list, list_parts, with_items
from batchcli.core.column import Column
from batchcli.core.context import Context
from batchcli.core.errors import InputError, OptionError
from batchcli.core.layout import Layout
from batchcli.core.messages import flag, listed, quoted
from batchcli.core.passes import row_ids_at
from batchcli.core.record import record
from batchcli.core.table import Table
from batchcli.formats.output_options import OutputOptions
from batchcli.transform.token_columns import ignored_label, is_token_labels

# By the option that adds each.
ADDED_COLUMNS = {"concat": "seq_lengths", "position_ids": "position_ids"}
_MASK = "attention_mask"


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
    added = [name for option, name in ADDED_COLUMNS.items() if options.is_given(option)]
    if taken := [column.name for column in table.columns if column.name in added]:
        raise OptionError(
            f"{flag('--concat')} adds {listed(taken)}, which the input has; {flag('--exclude')} leaves it out"
        )
    joined = _as_long(table, context)
    if table.longest:
        table = _truncate(table, joined, table.longest)
    if options.position_ids or "position_ids" in joined:
        table = _drop_attention_mask(table, joined, context)
        table = _ignore_first_labels(table, joined)
    constant = {key.name for key in table.keys.get("partition_by", ())}

    def packed(column: Column) -> Column:
        if column.name in constant:
            return Column(column.field)
        item = column.type.value_type if column.name in joined else column.type
        return Column(pa.field(column.name, _list_of(item)))

    names = table.layout.names()
    layout = Layout(
        [*map(packed, table.columns), *(Column(pa.field(name, _list_of(pa.int32()))) for name in added)],
        [*table.layout.features, *range(len(names), len(names) + len(added))],
        table.layout.labels,
    )
    concatenation = Concatenation(
        layout,
        joined=[position for position, name in enumerate(names) if name in joined],
        constant=[position for position, name in enumerate(names) if name in constant],
        has_positions=options.position_ids,
    )
    return replace(table, collation=concatenation)


def _truncate(table: Table, joined: Collection[str], longest: int) -> Table:
    lists = [column for column in table.columns if column.name in joined]
    cut = partial(_cut, longest)
    return table.with_columns(
        {column.name: column.then(_list_of(column.type.value_type), cut) for column in lists}
    )


def _drop_attention_mask(table: Table, joined: Collection[str], context: Context) -> Table:
    """Leave out the mask, because transformers finds the borders in `position_ids` only if there is none."""
    if _MASK not in joined or len(joined) == 1:
        return table
    (mask,) = (column for column in table.columns if column.name == _MASK)
    start = 0
    for is_padded in table.summarise([mask], _has_masked_token, context):
        if is_padded.any():
            row = row_ids_at(table.row_ids, start + np.flatnonzero(is_padded))[0]
            raise InputError(
                f"column {quoted(_MASK)}, row {row}: it masks a token, "
                "but with a mask the texts of a pack would attend to each other",
                "pack rows that have no padding",
            )
        start += len(is_padded)
    context.note(
        f"leaving out {quoted(_MASK)}, with which transformers would let a pack's texts attend to each other"
    )
    return table.without_columns({_MASK})


def _has_masked_token(arrays: list[pa.Array]) -> Mask:
    """Return, for each row of the only array, whether its list holds anything but 1."""
    (masks,) = arrays
    is_one = text.as_mask(pc.is_in(masks.flatten().cast(text.TEXT), pa.array(["1", "true"], text.TEXT)))
    rows = np.repeat(np.arange(len(masks)), _lengths(masks))
    return np.bincount(rows[~is_one], minlength=len(masks)) > 0


def _ignore_first_labels(table: Table, joined: Collection[str]) -> Table:
    """Keep a causal model from learning to predict a text's first token from the end of the text before it."""
    changed = {}
    for column in table.columns:
        if column.name in joined and is_token_labels(column):
            changed[column.name] = column.then(column.type, partial(_replace_first, ignored_label(column)))
    return table.with_columns(changed)


def _replace_first(replacement: pa.Array, lists: pa.Array, row_ids: Ints) -> pa.Array:
    bounds, items = list_parts(lists)
    sources = np.arange(len(items))
    sources[bounds[:-1][np.diff(bounds) > 0]] = len(items)
    return with_items(lists, pa.concat_arrays([items, replacement]).take(text.from_numpy(sources)))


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
