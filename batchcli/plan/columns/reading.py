"""Reads the key columns of the rows that take part."""

from collections.abc import Sequence
from functools import reduce

import numpy as np
import pyarrow as pa

from batchcli.core import text
from batchcli.core.arrays import Ints
from batchcli.core.column import Column
from batchcli.core.context import Context
from batchcli.core.errors import OptionError
from batchcli.core.messages import counted, flag, listed
from batchcli.core.passes import read_values, row_ids_at
from batchcli.core.table import Table
from batchcli.core.values.scalars import unwrapped
from batchcli.plan.columns.combined import crossed, linked
from batchcli.plan.columns.key import Key, measure_of
from batchcli.plan.keys import Categories, Keys
from batchcli.plan.options import OrderOptions


def read_keys(
    table: Table, rows: Ints | None, options: OrderOptions, context: Context
) -> tuple[Keys, Ints | None]:
    """For these rows, or all. Also gives the rows in the order of the keys, which under --time is another."""
    columns = [
        (role, it) for role, own in table.keys.items() if role in (*options.keys, "time") for it in own
    ]
    if options.sampler_kind.key == "stratify" and options.stratify is None:
        if len(table.labels) != 1:
            raise OptionError(
                f"{flag('--sampler', options.sampler)} needs one class column: "
                f"name it with {flag('--label')} or {flag('--stratify')}"
            )
        columns += (("stratify", it) for it in table.columns if it.name in table.labels)
    arrays = _read(table, columns, context) if columns else []

    def keys_for(wanted: str) -> list[Key]:
        own = ((it, values) for (role, it), values in zip(columns, arrays, strict=True) if role == wanted)
        return [
            Key(wanted, it.name, values if rows is None else text.taken(values, rows), row_ids, context)
            for it, values in own
        ]

    row_ids, times = table.row_ids if rows is None else row_ids_at(table.row_ids, rows), None
    for key in keys_for("time"):
        from batchcli.plan.columns.times import read_times

        times = read_times(key)
        order = np.argsort(times.values, kind="stable")
        times, rows = times.take(order), order if rows is None else rows[order]
        row_ids = row_ids_at(table.row_ids, rows)
    keys = Keys(
        table.rows if rows is None else len(rows),
        classes=_classes(keys_for("stratify"), options.stratify_bins),
        groups=_groups(keys_for("group"), context),
        weights=next((it.numbers("weight") for it in keys_for("weights")), None),
        lengths=next((it.lengths() for it in keys_for("length")), None),
        row_ids=row_ids,
        times=times,
    )
    return keys, rows


def _read(table: Table, columns: Sequence[tuple[str, Column]], context: Context) -> list[pa.Array]:
    # The text of a --length column may be most of the table, so it is measured chunk by chunk.
    measures = [measure_of(column) if role == "length" else None for role, column in columns]
    distinct = {column.name: column for _, column in columns}
    positions = [list(distinct).index(column.name) for _, column in columns]

    def reduced(arrays: list[pa.Array]) -> list[pa.Array]:
        own = (unwrapped(arrays[at]) for at in positions)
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
