"""The plan stage: the selected rows and the Order options in, a schedule out."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from batchcli.core.arrays import bounds_of
from batchcli.core.context import Context
from batchcli.core.plan import Plan, Schedule, Sizes, SourceTotals
from batchcli.core.split_roles import training_split
from batchcli.core.table import Table
from batchcli.plan.epochs import plan_epochs
from batchcli.plan.holdouts.splits import parse_weights
from batchcli.plan.options import OrderOptions
from batchcli.plan.selection import Selection


def plan(
    table: Table,
    selection: Selection,
    arrivals: Iterator[Table] | None,
    options: OrderOptions,
    measure: Callable[[Table, Context], Sizes],
    context: Context,
) -> Schedule:
    """Plan a whole table, or the `arrivals` of a stream. `measure` gives the rows' sizes for --max-bytes."""
    if arrivals is not None:
        from batchcli.plan.stream import plan_stream

        return plan_stream(arrivals, options, measure, context)
    sizes = measure(table, context) if options.max_bytes else None
    keys, own, partitions = selection.keys, slice(None) if selection.rows is None else selection.rows, None
    if options.partition_by:
        from batchcli.plan.columns.partitions import read_partitions

        partitions, codes = read_partitions(table, context)
        keys = replace(keys, partitions=codes[own])
    keys = replace(keys, sizes=sizes and replace(sizes, rows=sizes.rows[own]))
    plans, plain_batches = plan_epochs(replace(selection, keys=keys), options, context), None
    sources, training = list[SourceTotals](), training_split(list(selection.splits))
    if options.mix and keys.sources:
        places = selection.splits[training]
        counts = np.bincount(
            keys.sources.codes[slice(None) if places is None else places],
            minlength=len(table.provenance.inputs),
        )
        shares = map(float, parse_weights(options.mix))
        sources = list(map(SourceTotals, keys.sources.names, shares, counts.tolist()))
        plans = _counting(plans, training, [rows for _, rows in table.provenance.inputs], sources)
    if options.is_plain:
        # It has nothing to say or to refuse, so it can be made while the rows are encoded.
        plans = context.started(plans)
        plain_batches = -(-table.rows // (options.row_cap or 1))
    names_epochs = options.epochs is not None or options.start_epoch is not None
    return Schedule(
        plans,
        options.epoch_range,
        options.split_names,
        options.world_size,
        names_epochs,
        plain_batches,
        partitions,
        table.rows - keys.rows,
        sources,
        options.order_version,
    )


def _counting(
    epochs: Iterator[list[Plan]], split: str | None, input_rows: list[int], sources: Sequence[SourceTotals]
) -> Iterator[list[Plan]]:
    stops = bounds_of(np.array(input_rows))[1:]

    def counted(plans: list[Plan]) -> list[Plan]:
        for rows in (it.batches.rows for it in plans if it.split == split):
            counts = np.bincount(stops.searchsorted(rows, "right"), minlength=len(sources))
            for source, count in zip(sources, counts.tolist(), strict=True):
                source.drawn += count
        return plans

    return map(counted, epochs)
