"""Reads the key columns of the rows that take part."""

from collections.abc import Sequence
from functools import reduce

import numpy as np
import pyarrow as pa

from batchcli.core import text
from batchcli.core.arrays import Ints
from batchcli.core.categories import refuse_merged_codes
from batchcli.core.column import Column
from batchcli.core.context import Context
from batchcli.core.errors import OptionError
from batchcli.core.messages import counted, flag, listed
from batchcli.core.passes import read_values, row_ids_at
from batchcli.core.table import Table
from batchcli.core.value_text import unwrap_values
from batchcli.plan.columns.combined import crossed, linked
from batchcli.plan.columns.key import Key, measure_of
from batchcli.plan.keys import Categories, Keys
from batchcli.plan.options import OrderOptions


def read_keys(table: Table, options: OrderOptions, context: Context) -> tuple[Keys, Ints | None]:
    """Return the keys of the rows that take part, and those rows in the order of the keys.

    The rows are None if they are all rows in the table's order. --time sorts them, and then duplicates go,
    so that the earliest of equal rows stays.
    """
    columns = _key_columns(table, options)
    naming = [
        column
        for role, column in columns
        if role == "group" or (role == "stratify" and not options.stratify_bins)
    ]
    refuse_merged_codes(table.source, naming, context)
    arrays = _read(table, columns, context) if columns else []

    def keys_for(wanted: str, rows: Ints | None) -> list[Key]:
        return [
            Key(
                role,
                column.name,
                values if rows is None else text.take_rows(values, rows),
                ids_of(rows),
                context,
            )
            for (role, column), values in zip(columns, arrays, strict=True)
            if role == wanted
        ]

    def ids_of(rows: Ints | None) -> Ints | None:
        return table.row_ids if rows is None else row_ids_at(table.row_ids, rows)

    rows = times = None
    if options.time is not None:
        from batchcli.plan.columns.times import read_times

        times = read_times(*keys_for("time", None))
        rows = np.argsort(times.values, kind="stable")
    if options.dedupes:
        from batchcli.plan.columns.duplicates import first_rows

        rows = first_rows(table, rows, context)
    keys = Keys(
        table.rows if rows is None else len(rows),
        classes=_classes(keys_for("stratify", rows), options.stratify_bins),
        groups=_groups(keys_for("group", rows), context),
        weights=next((key.numbers("weight") for key in keys_for("weights", rows)), None),
        lengths=next((key.lengths() for key in keys_for("length", rows)), None),
        row_ids=ids_of(rows),
        times=times.take(rows) if times and rows is not None else None,
    )
    return keys, rows


def _key_columns(table: Table, options: OrderOptions) -> list[tuple[str, Column]]:
    """Return the columns that planning goes by, each with the option that names it. Classes default to the label."""
    roles = (*options.keys, "time")
    columns = [(role, column) for role, named in table.keys.items() if role in roles for column in named]
    if options.sampler_kind.key == "stratify" and options.stratify is None:
        if len(table.labels) != 1:
            raise OptionError(
                f"{flag('--sampler', options.sampler)} needs one class column: "
                f"name it with {flag('--label')} or {flag('--stratify')}"
            )
        columns += [("stratify", column) for column in table.columns if column.name in table.labels]
    return columns


def _read(table: Table, columns: Sequence[tuple[str, Column]], context: Context) -> list[pa.Array]:
    # The text of a --length column may be most of the table, so it is measured chunk by chunk.
    measures = [measure_of(column) if role == "length" else None for role, column in columns]
    distinct = {column.name: column for _, column in columns}
    positions = [list(distinct).index(column.name) for _, column in columns]

    def reduced(arrays: list[pa.Array]) -> list[pa.Array]:
        own = (unwrap_values(arrays[at]) for at in positions)
        return [
            measure(it).fill_null(0) if measure else it for it, measure in zip(own, measures, strict=True)
        ]

    return read_values(table.source, list(distinct.values()), context, f"the key {listed(distinct)}", reduced)


def _classes(keys: Sequence[Key], bins: int | None) -> Categories | None:
    if bins and not any(it.is_number for it in keys):
        raise OptionError(
            f"{flag('--stratify-bins')} cuts numbers, and {listed(it.name for it in keys)} holds none"
        )
    return reduce(crossed, (it.classes(bins) for it in keys)) if keys else None


def _groups(keys: Sequence[Key], context: Context) -> Categories | None:
    groups = reduce(linked, (it.groups() for it in keys)) if keys else None
    if groups and keys[1:] and groups.count:
        context.note(
            f"shared values of {listed(it.name for it in keys)} link the rows into {counted(groups.count, 'group')}; "
            f"the largest has {counted(int(groups.sizes.max()), 'row')}"
        )
    return groups
