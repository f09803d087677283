"""--concat: each batch becomes one sample, a pack, whose lists are those of its rows end to end."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from batchcli.core import compute as pc
from batchcli.core import text
from batchcli.core.arrays import Ints, Mask, bounds_of, positions_within
from batchcli.core.arrow_types import list_parts, with_items
from batchcli.core.column import Column
from batchcli.core.context import Context
from batchcli.core.errors import InputError, OptionError
from batchcli.core.messages import flag, listed, quoted
from batchcli.core.passes import row_ids_at
from batchcli.core.record import record
from batchcli.core.table import Layout, Table
from batchcli.formats.output_options import OutputOptions
from batchcli.plan.token_options import ATTENTION_MASK, INPUT_IDS, TOKEN_LABELS
from batchcli.samples import Samples
from batchcli.samples.token_columns import (
    compare_lengths,
    copy_tokens,
    ignored_label,
    is_token_labels,
    list_lengths,
    list_of,
    refuse_mismatches,
    truncate_lists,
)

# These are the names that TRL and transformers use.
_LENGTHS = "seq_lengths"
_POSITIONS = "position_ids"


@record
class _Packing:
    layout: Layout
    # Positions among the table's columns. Any other column becomes a list with an item for each source row.
    joined: Sequence[int]
    constant: Collection[int]  # the same in all rows of a batch, so it stays one value
    added: Sequence[str]

    def apply(self, values: list[pa.Array], bounds: Ints) -> list[pa.Array]:
        lengths = list_lengths(values[self.joined[0]])
        row_offsets = text.from_numpy(bounds)
        item_offsets = text.from_numpy(bounds_of(lengths)[bounds])
        packed = []
        for position, array in enumerate(values):
            if position in self.constant:
                packed.append(array.take(row_offsets[:-1]))
            elif position in self.joined:
                packed.append(pa.LargeListArray.from_arrays(item_offsets, array.flatten()))
            else:
                packed.append(pa.LargeListArray.from_arrays(row_offsets, array))
        if _LENGTHS in self.added:
            packed.append(
                pa.LargeListArray.from_arrays(row_offsets, text.from_numpy(lengths.astype(np.int32)))
            )
        if _POSITIONS in self.added:
            positions = positions_within(lengths).astype(np.int32)
            packed.append(pa.LargeListArray.from_arrays(item_offsets, text.from_numpy(positions)))
        return packed


def form_packs(samples: Samples, output: OutputOptions, context: Context) -> Samples:
    """Give the table a collation that joins the rows of each batch into one."""
    table = samples.table
    order = samples.order
    added = _choose_added_columns(table, output, context)
    if order.tokenizer and output.pad:
        table = _add_labels(table)
    joined = _find_joined_columns(table, context)
    if table.is_stream:
        lists = [column for column in table.columns if column.name in joined]
        table = table.apply(partial(refuse_mismatches, table.keys["length"][0], lists), context)
    if order.oversize == "truncate" and order.max_tokens:
        table = truncate_lists(table, joined, order.max_tokens)
    if output.position_ids or _POSITIONS in joined:
        table = _drop_attention_mask(table, joined, context)
        table = _ignore_first_labels(table, joined)
    constant = {key.name for key in table.keys.get("partition_by", ())}

    columns = []
    for column in table.columns:
        if column.name in constant:
            columns.append(Column(column.field))
        else:
            item = column.type.value_type if column.name in joined else column.type
            columns.append(Column(pa.field(column.name, list_of(item))))
    columns += (Column(pa.field(name, list_of(pa.int32()))) for name in added)
    position_of = {column.name: position for position, column in enumerate(columns)}
    joined_positions = [position_of[column.name] for column in table.columns if column.name in joined]
    token_positions = [*joined_positions, *([position_of[_POSITIONS]] if output.position_ids else [])]
    layout = Layout(
        columns,
        [*table.layout.features, *(position_of[name] for name in added)],
        table.layout.labels,
        least_widths=dict.fromkeys(token_positions, order.max_tokens or 0),
        joins_rows=True,
    )
    constant_positions = [position_of[name] for name in constant if name in position_of]
    packing = _Packing(layout, joined_positions, constant_positions, added)
    return replace(samples, table=replace(table, collation=packing))


def _choose_added_columns(table: Table, output: OutputOptions, context: Context) -> list[str]:
    """Return the columns that tell a pack's texts apart. One array has no place for a length for each text."""
    added = [] if output.is_one_array else [_LENGTHS]
    if output.position_ids:
        added.append(_POSITIONS)
    if not added:
        context.note(
            f"the array does not show where each text of a pack ends; {flag('--position-ids')} adds that"
        )
    if taken := [column.name for column in table.columns if column.name in added]:
        raise OptionError(
            f"{flag('--concat')} adds {listed(taken)}, which the input has; {flag('--exclude')} leaves it out"
        )
    return added


def _add_labels(table: Table) -> Table:
    """Give plain texts their own ids as labels. A pack has no mask, so only labels can mark its padding."""
    by_name = {column.name: column for column in table.columns}
    if TOKEN_LABELS in by_name or INPUT_IDS not in by_name:
        return table
    labels = copy_tokens(by_name[INPUT_IDS], TOKEN_LABELS, pa.int32(), lambda ids: ids.cast(pa.int32()))
    return replace(table, columns=[*table.columns, labels], features=[*table.features, TOKEN_LABELS])


def _find_joined_columns(table: Table, context: Context) -> set[str]:
    """Return the columns whose lists have the length of --length in every row, and note the other lists."""
    joined, mismatches = compare_lengths(table, flag("--concat"), context)
    (key,) = table.keys["length"]
    for name, example in mismatches.items():
        context.note(
            f"{quoted(name)} is not as long as {quoted(key.name)}, "
            f"so it is not joined but becomes a list of lists: {example}"
        )
    return joined


def _drop_attention_mask(table: Table, joined: Collection[str], context: Context) -> Table:
    """Leave out the mask, because transformers finds the borders in `position_ids` only if there is none."""
    if ATTENTION_MASK not in joined or len(joined) == 1:
        return table
    (mask,) = (column for column in table.columns if column.name == ATTENTION_MASK)
    table = table.apply(partial(_refuse_masked_tokens, mask), context)
    context.note(
        f"leaving out {quoted(ATTENTION_MASK)}, with which transformers would let a pack's texts attend to each other"
    )
    return table.without_columns({ATTENTION_MASK})


def _refuse_masked_tokens(mask: Column, table: Table, context: Context) -> Table:
    start = 0
    for is_padded in table.summarise([mask], _has_masked_token, context):
        if is_padded.any():
            row = row_ids_at(table.row_ids, start + np.flatnonzero(is_padded))[0]
            raise InputError(
                f"column {quoted(ATTENTION_MASK)}, row {row}: it masks a token, "
                "but with a mask the texts of a pack would attend to each other",
                "pack rows that have no padding",
            )
        start += len(is_padded)
    return table


def _has_masked_token(arrays: list[pa.Array]) -> Mask:
    """Return, for each row of the only array, whether its list holds anything but 1."""
    (masks,) = arrays
    is_one = text.as_mask(pc.is_in(masks.flatten().cast(text.TEXT), pa.array(["1", "true"], text.TEXT)))
    rows = np.repeat(np.arange(len(masks)), list_lengths(masks))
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
