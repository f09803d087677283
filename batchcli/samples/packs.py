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
    """The collation that makes one pack of each batch's rows."""

    layout: Layout
    # Both hold positions among the table's columns. Any other column becomes a list with an item for each source row.
    joined_positions: Sequence[int]  # their lists are put end to end
    partition_positions: Collection[int]  # the same in all rows of a batch, so each stays one value
    added_names: Sequence[str]

    def apply(self, values: list[pa.Array], bounds: Ints) -> list[pa.Array]:
        """Return the columns with one row for each batch. `bounds` has the row offsets of the batches."""
        lengths = list_lengths(values[self.joined_positions[0]])
        row_offsets = text.from_numpy(bounds)
        item_offsets = text.from_numpy(bounds_of(lengths)[bounds])
        packed = []
        for position, array in enumerate(values):
            if position in self.partition_positions:
                packed.append(array.take(row_offsets[:-1]))
            elif position in self.joined_positions:
                packed.append(pa.LargeListArray.from_arrays(item_offsets, array.flatten()))
            else:
                packed.append(pa.LargeListArray.from_arrays(row_offsets, array))
        if _LENGTHS in self.added_names:
            packed.append(
                pa.LargeListArray.from_arrays(row_offsets, text.from_numpy(lengths.astype(np.int32)))
            )
        if _POSITIONS in self.added_names:
            positions = positions_within(lengths).astype(np.int32)
            packed.append(pa.LargeListArray.from_arrays(item_offsets, text.from_numpy(positions)))
        return packed


def form_packs(samples: Samples, output: OutputOptions, context: Context) -> Samples:
    """Give the table a collation that joins the rows of each batch into one."""
    table = samples.table
    order = samples.order
    added_names = _choose_added_columns(table, output, context)
    if order.tokenizer and output.pad:
        table = _add_labels(table)
    joined_names = _find_joined_columns(table, context)
    if table.is_stream:
        # Only a stream's first rows have been compared so far, so later ones are checked as they arrive.
        lists = [column for column in table.columns if column.name in joined_names]
        table = table.apply(partial(refuse_mismatches, table.keys["length"][0], lists), context)
    if order.oversize == "truncate" and order.max_tokens:
        table = truncate_lists(table, joined_names, order.max_tokens)
    if output.position_ids or _POSITIONS in joined_names:
        table = _drop_attention_mask(table, joined_names, context)
        table = _ignore_first_labels(table, joined_names)
    packing = _make_packing(table, joined_names, added_names, order.max_tokens or 0)
    return replace(samples, table=replace(table, collation=packing))


def _make_packing(
    table: Table, joined_names: Collection[str], added_names: Sequence[str], pad_width: int
) -> _Packing:
    """Return the collation for this table. --pad fills each list that has an item per token up to `pad_width`."""
    partition_names = {key.name for key in table.keys.get("partition_by", ())}
    columns = [_describe_packed_column(column, joined_names, partition_names) for column in table.columns]
    columns += (Column(pa.field(name, list_of(pa.int32()))) for name in added_names)
    position_of = {column.name: position for position, column in enumerate(columns)}
    joined_positions = [position_of[column.name] for column in table.columns if column.name in joined_names]
    partition_positions = [position_of[name] for name in partition_names if name in position_of]
    token_positions = list(joined_positions)
    if _POSITIONS in added_names:
        token_positions.append(position_of[_POSITIONS])
    layout = Layout(
        columns,
        [*table.layout.features, *(position_of[name] for name in added_names)],
        table.layout.labels,
        least_widths=dict.fromkeys(token_positions, pad_width),
        joins_rows=True,
    )
    return _Packing(layout, joined_positions, partition_positions, added_names)


def _describe_packed_column(
    column: Column, joined_names: Collection[str], partition_names: Collection[str]
) -> Column:
    """Return a column with the type that it has in a pack: a list, unless it is a key of --partition-by."""
    if column.name in partition_names:
        return Column(column.field)
    item_type = column.type.value_type if column.name in joined_names else column.type
    return Column(pa.field(column.name, list_of(item_type)))


def _choose_added_columns(table: Table, output: OutputOptions, context: Context) -> list[str]:
    """Return the columns that tell a pack's texts apart. One array has no place for a length for each text."""
    added_names = [] if output.is_one_array else [_LENGTHS]
    if output.position_ids:
        added_names.append(_POSITIONS)
    if not added_names:
        context.note(
            f"the array does not show where each text of a pack ends; {flag('--position-ids')} adds that"
        )
    if clashing_names := [column.name for column in table.columns if column.name in added_names]:
        raise OptionError(
            f"{flag('--concat')} adds {listed(clashing_names)}, which the input has; {flag('--exclude')} leaves it out"
        )
    return added_names


def _add_labels(table: Table) -> Table:
    """Give plain texts their own ids as labels. A pack has no mask, so only labels can mark its padding."""
    by_name = {column.name: column for column in table.columns}
    if TOKEN_LABELS in by_name or INPUT_IDS not in by_name:
        return table
    labels = copy_tokens(by_name[INPUT_IDS], TOKEN_LABELS, pa.int32(), lambda ids: ids.cast(pa.int32()))
    return replace(table, columns=[*table.columns, labels], features=[*table.features, TOKEN_LABELS])


def _find_joined_columns(table: Table, context: Context) -> set[str]:
    """Return the columns whose lists have the length of --length in every row, and note the other lists."""
    joined_names, mismatches = compare_lengths(table, flag("--concat"), context)
    (key,) = table.keys["length"]
    for name, example in mismatches.items():
        context.note(
            f"{quoted(name)} is not as long as {quoted(key.name)}, "
            f"so it is not joined but becomes a list of lists: {example}"
        )
    return joined_names


def _drop_attention_mask(table: Table, joined_names: Collection[str], context: Context) -> Table:
    """Leave out the mask, because transformers finds the borders in `position_ids` only if there is none."""
    if ATTENTION_MASK not in joined_names or len(joined_names) == 1:
        return table
    (mask,) = (column for column in table.columns if column.name == ATTENTION_MASK)
    table = table.apply(partial(_refuse_masked_tokens, mask), context)
    context.note(
        f"leaving out {quoted(ATTENTION_MASK)}, with which transformers would let a pack's texts attend to each other"
    )
    return table.without_columns({ATTENTION_MASK})


def _refuse_masked_tokens(mask: Column, table: Table, context: Context) -> Table:
    """Return the table unchanged, or raise an error at the first row whose attention mask hides a token."""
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


def _ignore_first_labels(table: Table, joined_names: Collection[str]) -> Table:
    """Keep a causal model from learning to predict a text's first token from the end of the text before it."""
    new_columns = {}
    for column in table.columns:
        if column.name in joined_names and is_token_labels(column):
            new_columns[column.name] = column.then(
                column.type, partial(_replace_first, ignored_label(column))
            )
    return table.with_columns(new_columns)


def _replace_first(replacement: pa.Array, lists: pa.Array, row_ids: Ints) -> pa.Array:
    """Return the lists with the first item of each replaced by the one value in `replacement`."""
    bounds, items = list_parts(lists)
    sources = np.arange(len(items))
    sources[bounds[:-1][np.diff(bounds) > 0]] = len(items)
    return with_items(lists, pa.concat_arrays([items, replacement]).take(text.from_numpy(sources)))
