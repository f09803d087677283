"""--pad: fills lists up to the longest of their batch, so that a batch is a rectangular array."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pyarrow as pa

from batchcli.core import text
from batchcli.core.arrays import Ints, bounds_of, positions_within
from batchcli.core.arrow_types import is_list, list_parts, working_type
from batchcli.core.column import Column
from batchcli.core.column_finder import ColumnFinder
from batchcli.core.context import Context
from batchcli.core.errors import OptionError, OutputError
from batchcli.core.messages import flag, listed, quoted
from batchcli.core.notes import Reporter
from batchcli.core.record import record
from batchcli.core.table import Collation, Layout, Table
from batchcli.formats.output_options import OutputOptions
from batchcli.plan.options import OrderOptions
from batchcli.plan.token_options import ATTENTION_MASK, AUTO_PAD, INPUT_IDS
from batchcli.samples.token_columns import conventional_padding, copy_tokens
from batchcli.transform.casts import cast_numbers


@record
class _Padding:
    layout: Layout  # with one more column for each padded one: its lengths before padding
    fillers: dict[int, pa.Array]  # by the column's position
    earlier: Collation | None  # which forms the samples that are padded
    is_one_array: bool  # whether all the batches that come together get one width

    def apply(self, values: list[pa.Array], bounds: Ints) -> list[pa.Array]:
        if self.earlier:
            values = self.earlier.apply(values, bounds)
        bounds = self.layout.sample_bounds(bounds)
        if self.is_one_array:
            bounds = bounds[[0, -1]]
        for position, filler in self.fillers.items():
            least_width = self.layout.least_widths.get(position, 0)
            values[position], lengths = _pad(values[position], bounds, filler, least_width)
            values.append(pa.array(lengths))
        return values


def pad_lists(table: Table, order: OrderOptions, options: OutputOptions, context: Context) -> Table:
    """Return the table with a collation that pads its samples, and adds their lengths."""
    pads_with_tokenizer = AUTO_PAD in options.pad and order.tokenizer is not None
    if pads_with_tokenizer and not table.collation:
        table = _add_attention_mask(table)
    layout = table.layout
    if order.seq_len:
        layout = replace(layout, least_widths=dict.fromkeys(range(len(layout.columns)), order.seq_len))
    # These are the columns that a --pad value without a column's name applies to.
    default_positions: Collection[int] = range(len(layout.columns))
    if layout.joins_rows and not options.is_one_array:
        # A sample of several rows is alone in its batch, so only its tokens have a width to reach.
        default_positions = layout.least_widths
    if pads_with_tokenizer:
        entries = [_find_pad_id(order) if entry == AUTO_PAD else entry for entry in options.pad]
        default_positions = [
            position for position in default_positions if _is_model_input(layout.columns[position])
        ]
        # The user typed no value, so a silent reporter drops the note on columns that get another one.
        fillers = _choose_fillers(layout, default_positions, entries, Reporter())
    else:
        fillers = _choose_fillers(layout, default_positions, options.pad, context)
    if not fillers:
        context.note(f"{flag('--pad')} has no effect: no column holds lists of varying length")
        return table
    padded_layout = _describe_padded_layout(layout, fillers)
    return replace(table, collation=_Padding(padded_layout, fillers, table.collation, options.is_one_array))


def _describe_padded_layout(layout: Layout, fillers: dict[int, pa.Array]) -> Layout:
    """Return the layout once the columns at the positions of `fillers` are padded, each with a column of lengths."""
    names = layout.names()
    columns = list(layout.columns)
    lengths = {}
    for position in fillers:
        column = columns[position]
        columns[position] = replace(column, field=column.field.with_type(pa.list_(column.type.value_type)))
        name = "lengths" if len(fillers) == 1 else f"lengths_{column.name}"
        # The name may be taken, as in shards that were padded before.
        while name in names:
            name += "_"
        lengths[position] = len(columns)
        columns.append(Column(pa.field(name, pa.int64())))
    return replace(
        layout,
        columns=columns,
        lengths=lengths,
        least_widths={
            position: width for position, width in layout.least_widths.items() if position in fillers
        },
        null_padded=[position for position, filler in fillers.items() if filler.null_count],
    )


def _add_attention_mask(table: Table) -> Table:
    """Add a 1 for each token. Padding then adds the zeros."""
    by_name = {column.name: column for column in table.columns}
    if INPUT_IDS not in by_name:
        return table
    if ATTENTION_MASK in by_name:
        raise OptionError(
            f"{flag('--pad', AUTO_PAD)} adds {quoted(ATTENTION_MASK)}, which the input has",
            f"{flag('--exclude')} leaves it out",
        )
    mask = copy_tokens(
        by_name[INPUT_IDS], ATTENTION_MASK, pa.int8(), lambda ids: pa.array(np.ones(len(ids), np.int8))
    )
    return replace(table, columns=[*table.columns, mask], features=[*table.features, ATTENTION_MASK])


def _find_pad_id(order: OrderOptions) -> str:
    """Return the id of the tokeniser's pad token, or else of its end-of-text token, as a value of --pad."""
    files = order.tokenizer_files
    for role in ("pad", "eos"):
        if files.id_of(role) is not None:
            return str(files.id_of(role))
    raise OptionError(
        f"{flag('--pad', AUTO_PAD)}: {files.name} names no pad token, and no end-of-text token",
        "set pad_token in its tokenizer_config.json, or give an id in place of auto",
    )


def _is_model_input(column: Column) -> bool:
    """Whether a column holds a tokeniser's ids, or a list that goes with them, such as a mask."""
    return column.name == INPUT_IDS or (is_list(column.type) and conventional_padding(column) is not None)


def _choose_fillers(
    layout: Layout, default_positions: Collection[int], entries: Sequence[str], reporter: Reporter
) -> dict[int, pa.Array]:
    """Return the value that pads each list column, by the column's position.

    A bare value, which names no column, pads those at `default_positions`. It is meant for the tokens.
    In a mask or among labels it would make the padding count as real.
    """
    bare_value, value_by_position = _parse_entries(layout, entries)
    fillers = {}
    conventional_fills = []
    for position, column in enumerate(layout.columns):
        if position in value_by_position:
            fillers[position] = _filler(value_by_position[position], column)
        elif bare_value is None or position not in default_positions or not is_list(column.type):
            continue
        elif (filler := conventional_padding(column)) is None:
            fillers[position] = _filler(bare_value, column)
        else:
            fillers[position] = filler
            value = int(filler[0].as_py())
            if str(value) != bare_value:
                conventional_fills.append(f"{quoted(column.name)} with {value}")
    if conventional_fills:
        reporter.note(
            f"{flag('--pad')} fills {' and '.join(conventional_fills)}, so that a model ignores the padding; "
            f"{flag('--pad COL=VALUE')} changes that"
        )
    return fillers


def _parse_entries(layout: Layout, entries: Sequence[str]) -> tuple[str | None, dict[int, str]]:
    """Return the bare value of --pad, if there is one, and the value of each COL=VALUE by its column's position."""
    names = layout.names()
    bare_value = None
    value_by_position = {}
    for entry in entries:
        column, equals, value = entry.partition("=")
        if column and equals:
            value_by_position[names.index(ColumnFinder(names).one(flag("--pad"), column))] = value
        elif bare_value is None:
            bare_value = entry
        else:
            raise OptionError(
                f"{flag('--pad')} takes one value for all lists, and COL=VALUE for single columns"
            )
    if not_lists := [
        names[position] for position in value_by_position if not is_list(layout.columns[position].type)
    ]:
        raise OptionError(f"{flag('--pad')}: {listed(not_lists)} is not a column of lists")
    return bare_value, value_by_position


def _filler(value: str, column: Column) -> pa.Array:
    """Parse a value of --pad as an item of the column's lists, and return it as an array of one element."""
    item = working_type(column.type).value_type
    if value == "null":
        return pa.nulls(1, item)
    with suppress(pa.ArrowException, UnicodeError, OutputError):
        filler = pa.array([value], text.TEXT)
        if pa.types.is_integer(item) or pa.types.is_floating(item):
            # As with --dtype, a number that the column's type can't hold is refused.
            number = filler.cast(pa.int64() if re.fullmatch("-?[0-9]+", value) else pa.float64())
            return cast_numbers(item, column.name, number, np.zeros(1, np.int64))
        if not pa.types.is_nested(item):
            return filler.cast(item)
    raise OptionError(
        f"{flag('--pad')}: {quoted(value)} is not a value of {column.type.value_type}, "
        f"which column {quoted(column.name)} holds; "
        "give that column its own as COL=VALUE, or use null"
    )


def _pad(lists: pa.Array, bounds: Ints, filler: pa.Array, least_width: int) -> tuple[pa.Array, Ints]:
    """Return the lists filled up to the longest of their batch, and their lengths. A missing list counts as empty."""
    starts, items = list_parts(lists)
    lengths = np.where(text.as_mask(lists.is_valid()), np.diff(starts), 0)
    batch_widths = np.maximum(np.maximum.reduceat(lengths, bounds[:-1]), least_width)
    widths = np.repeat(batch_widths, np.diff(bounds))
    places = positions_within(widths)
    is_real = places < np.repeat(lengths, widths)
    sources = np.where(is_real, np.repeat(starts[:-1], widths) + places, len(items))
    padded = pa.concat_arrays([items, filler]).take(pa.array(sources))
    return pa.LargeListArray.from_arrays(pa.array(bounds_of(widths)), padded), lengths
