"""The plan stage: turns the selected rows and the Order options into the schedule of a whole run."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from batchcli.core.arrays import Ints
from batchcli.core.context import Context
from batchcli.core.plan import Plan, Schedule, Sizes, SourceTotals
from batchcli.core.split_roles import training_split
from batchcli.core.table import Table
from batchcli.plan.epochs import plan_epochs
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
    keys = selection.keys
    selected = slice(None) if selection.rows is None else selection.rows
    partitions = None
    if options.max_bytes:
        sizes = measure(table, context)
        keys = replace(keys, sizes=replace(sizes, rows=sizes.rows[selected]))
    if options.partition_by:
        from batchcli.plan.key_columns import read_partitions

        partitions, codes = read_partitions(table, context)
        keys = replace(keys, partitions=codes[selected])
    plans = plan_epochs(replace(selection, keys=keys), options, context)
    sources = _list_sources(selection, options)
    if sources:
        input_stops = np.cumsum([rows for _, rows in table.provenance.inputs])
        plans = map(
            partial(_count_draws, sources, training_split(list(selection.splits)), input_stops), plans
        )
    if options.is_plain:
        # A plain plan has nothing to note or to refuse, so it can be made in the background while rows are encoded.
        plans = context.started(plans)
    return Schedule(
        plans,
        options.epoch_range,
        splits=options.split_names,
        ranks=options.world_size,
        names_epochs=options.epochs is not None or options.start_epoch is not None,
        plain_batches=-(-table.rows // (options.row_cap or 1)) if options.is_plain else None,
        partitions=partitions,
        duplicate_rows=selection.duplicate_rows,
        sources=sources or selection.sources,
        order_version=options.order_version,
    )


def _list_sources(selection: Selection, options: OrderOptions) -> list[SourceTotals]:
    """Return each input of --mix, with its share and its number of training rows."""
    sources = selection.keys.sources
    if sources is None:
        return []
    places = selection.splits[training_split(list(selection.splits))]
    codes = sources.codes if places is None else sources.codes[places]
    counts = np.bincount(codes, minlength=len(sources.names)).tolist()
    return list(map(SourceTotals, sources.names, map(float, options.mix_shares), counts))


def _count_draws(
    sources: Sequence[SourceTotals], training: str | None, input_stops: Ints, plans: list[Plan]
) -> list[Plan]:
    """Add an epoch's training rows to the totals of the inputs that they come from, and return its plans."""
    for split_plan in plans:
        if split_plan.split == training:
            counts = np.bincount(
                input_stops.searchsorted(split_plan.batches.rows, "right"), minlength=len(sources)
            )
            for source, count in zip(sources, counts.tolist(), strict=True):
                source.drawn += count
    return plans
