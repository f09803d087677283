"""`batchcli cat`."""

from typing import Any

import click

from batchcli.cli.flags import READING, flags
from batchcli.cli.helptext import Command
from batchcli.cli.split import write_and_report
from batchcli.formats.output_options import OutputOptions
from batchcli.plan.options import OrderOptions
from batchcli.runtime.options import RunOptions

_TERMINAL_HINT = (
    "these batches went to the terminal; | hands them to a program, and 'batchcli inspect' sums them up"
)


@click.command(
    cls=Command,
    short_help="Replay a shard folder as JSON lines, or into files.",
    epilog="""
batchcli split data.csv -b 100 --splits train=.8,test=.2 --epochs 2 --world-size 2 --seed 0 -o shards
batchcli cat shards | head -1
batchcli cat shards --only train --rank 1 --start-epoch 1 --start-batch 3 --orient records
batchcli cat shards --start-epoch 1 --rank 0 -O '{split}.parquet'
""",
)
@click.argument("folder", metavar="DIR", type=click.Path(readable=False))
@flags("wanted", OrderOptions, ("only", "rank", "start_epoch", "start_batch", "start_sample"), as_dict=True)
@flags("shape", OutputOptions, ("output_file", "format", "compression", "orient", "non_finite"), as_dict=True)
@flags("run", RunOptions, (*READING, "overwrite"))
def cat(folder: str, wanted: dict[str, Any], shape: dict[str, Any], run: RunOptions) -> None:
    """Replay a shard folder as the JSON lines that split would have streamed, or with -O, into files.

    DIR holds shards of any format, or is one of their splits, epochs or ranks. Each shard's SHA-256 is
    checked before any of its rows is printed. Only npz shards, and those with an --index-column,
    give indices. --non-finite defaults to the rule that the shards were written with.
    """
    run.check_values()
    from batchcli.commands.cat import BatchChoice, FolderSource
    from batchcli.commands.checks import GivenOptions
    from batchcli.commands.rules import check_split

    source = FolderSource(folder, BatchChoice(**wanted), run.tuning)
    call = source.make_call(shape)
    check_split(GivenOptions(call.source, call.order, call.output, run))
    write_and_report(call, lambda console: source, run, _TERMINAL_HINT)
