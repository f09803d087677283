"""The plan stage: a table and the Order options in, a schedule out."""

from dataclasses import replace

from batchcli.core.context import Context
from batchcli.core.plan import Schedule, Sizes
from batchcli.core.table import Table
from batchcli.plan.cost import hold_plan
from batchcli.plan.epochs import plan_epochs
from batchcli.plan.key_columns import read_keys
from batchcli.plan.notes import NO_ROWS
from batchcli.plan.options import OrderOptions


def plan(table: Table, options: OrderOptions, sizes: Sizes | None, context: Context) -> Schedule:
    """The options are settled. --max-bytes needs the `sizes`."""
    hold_plan(table.rows, options, context.budget)
    partitions, codes = None, None
    if options.partition_by:
        from batchcli.plan.partitions import read_partitions

        partitions, codes = read_partitions(table, context)
    keys = replace(read_keys(table, options, context), partitions=codes, sizes=sizes)
    if draws := options.sampler_kind.load().most_draws(keys, options):
        hold_plan(table.rows, options, context.budget, draws)
    if not table.rows:
        context.note(NO_ROWS)
    plans, plain_batches = plan_epochs(keys, options, context), None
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
    )
