"""--pad: fills lists up to their batch's longest."""

import re
from collections.abc import Sequence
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
from batchcli.core.layout import Layout
from batchcli.core.messages import flag, listed, quoted
from batchcli.core.notes import Reporter
from batchcli.core.record import record
from batchcli.core.table import Table
from batchcli.formats.output_options import OutputOptions
from batchcli.transform.dtype import cast
from batchcli.transform.token_columns import conventional_padding


@record
class Padding:
    layout: Layout  # with one more column for each padded one: its lengths before padding
    fillers: dict[int, pa.Array]
    joins_rows = False

    def apply(self, values: list[pa.Array], bounds: Ints) -> list[pa.Array]:
        for at, filler in self.fillers.items():
            values[at], lengths = _padded(values[at], bounds, filler)
            values.append(pa.array(lengths))
        return values


def with_padding(table: Table, options: OutputOptions, context: Context) -> Table:
    layout, names = table.layout, table.layout.names()
    fillers = _choose_fillers(layout, options.pad, context)
    if not fillers:
        context.note(f"{flag('--pad')} has no effect: no column holds lists of varying length")
        return table
    columns = [
        replace(it, field=it.field.with_type(pa.list_(it.type.value_type))) if at in fillers else it
        for at, it in enumerate(layout.columns)
    ]
    for at in fillers:
        name = "lengths" if len(fillers) == 1 else f"lengths_{names[at]}"
        # It may be taken, as in shards that were padded before.
        while name in names:
            name += "_"
        columns.append(Column(pa.field(name, pa.int64())))
    padded = replace(
        layout,
        columns=columns,
        lengths={at: len(names) + nth for nth, at in enumerate(fillers)},
        null_padded=[at for at, it in fillers.items() if it.null_count],
    )
    return replace(table, collation=Padding(padded, fillers))


def _choose_fillers(layout: Layout, entries: Sequence[str], reporter: Reporter) -> dict[int, pa.Array]:
    """Return the value that pads each list column, by the column's position.

    A bare value is meant for the tokens. In a mask or among labels it would make the padding count as real.
    """
    bare_value, named = _parse_entries(layout, entries)
    fillers = {}
    exceptions = []
    for position, column in enumerate(layout.columns):
        if position in named:
            fillers[position] = _filler(named[position], column)
        elif bare_value is None or not is_list(column.type):
            continue
        elif (filler := conventional_padding(column)) is None:
            fillers[position] = _filler(bare_value, column)
        else:
            fillers[position] = filler
            value = int(filler[0].as_py())
            if str(value) != bare_value:
                exceptions.append(f"{quoted(column.name)} with {value}")
    if exceptions:
        reporter.note(
            f"{flag('--pad')} fills {' and '.join(exceptions)}, so that a model ignores the padding; "
            f"{flag('--pad COL=VALUE')} changes that"
        )
    return fillers


def _parse_entries(layout: Layout, entries: Sequence[str]) -> tuple[str | None, dict[int, str]]:
    """Return the bare value of --pad, if there is one, and the value of each COL=VALUE by its column's position."""
    names = layout.names()
    bare_value = None
    named = {}
    for entry in entries:
        column, equals, value = entry.partition("=")
        if column and equals:
            named[names.index(ColumnFinder(names).one(flag("--pad"), column))] = value
        elif bare_value is None:
            bare_value = entry
        else:
            raise OptionError(
                f"{flag('--pad')} takes one value for all lists, and COL=VALUE for single columns"
            )
    if others := [names[position] for position in named if not is_list(layout.columns[position].type)]:
        raise OptionError(f"{flag('--pad')}: {listed(others)} is not a column of lists")
    return bare_value, named


def _filler(value: str, column: Column) -> pa.Array:
    item = working_type(column.type).value_type
    if value == "null":
        return pa.nulls(1, item)
    with suppress(pa.ArrowException, UnicodeError, OutputError):
        filler = pa.array([value], text.TEXT)
        if pa.types.is_integer(item) or pa.types.is_floating(item):
            # Held to the rules of --dtype.
            number = filler.cast(pa.int64() if re.fullmatch("-?[0-9]+", value) else pa.float64())
            return cast(item, column.name, number, np.zeros(1, np.int64))
        if not pa.types.is_nested(item):
            return filler.cast(item)
    raise OptionError(
        f"{flag('--pad')}: {quoted(value)} is not a value of {column.type.value_type}, "
        f"which column {quoted(column.name)} holds; "
        "give that column its own as COL=VALUE, or use null"
    )


def _padded(lists: pa.Array, bounds: Ints, filler: pa.Array) -> tuple[pa.Array, Ints]:
    """A missing list counts as an empty one."""
    starts, items = list_parts(lists)
    lengths = np.where(text.as_mask(lists.is_valid()), np.diff(starts), 0)
    widths = np.repeat(np.maximum.reduceat(lengths, bounds[:-1]), np.diff(bounds))
    places = positions_within(widths)
    sources = np.where(
        places < np.repeat(lengths, widths), np.repeat(starts[:-1], widths) + places, len(items)
    )
    padded = pa.concat_arrays([items, filler]).take(pa.array(sources))
    return pa.LargeListArray.from_arrays(pa.array(bounds_of(widths)), padded), lengths
