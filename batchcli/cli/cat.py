"""`batchcli cat`."""

from contextlib import closing, suppress
from typing import Any

import click

from batchcli.cli.console import Console, raw_stdout
from batchcli.cli.flags import READING, flags
from batchcli.cli.helptext import Command
from batchcli.formats.output_options import OutputOptions
from batchcli.plan.options import OrderOptions
from batchcli.runtime.options import RunOptions

_TERMINAL_HINT = (
    "these batches went to the terminal; | hands them to a program, and 'batchcli inspect' sums them up"
)


@click.command(
    cls=Command,
    short_help="Replay a shard folder as JSON lines.",
    epilog="""
batchcli split data.csv -b 100 --splits train=.8,test=.2 --epochs 2 --world-size 2 --seed 0 -o shards
batchcli cat shards | head -1
batchcli cat shards --only train --rank 1 --start-epoch 1 --start-batch 3 --orient records
""",
)
@click.argument("folder", metavar="DIR", type=click.Path(readable=False))
@flags("wanted", OrderOptions, ("only", "rank", "start_epoch", "start_batch"), as_dict=True)
@flags("shape", OutputOptions, ("orient", "non_finite"), as_dict=True)
@flags("run", RunOptions, READING)
def cat(folder: str, wanted: dict[str, Any], shape: dict[str, Any], run: RunOptions) -> None:
    """Replay a shard folder as the JSON lines that split would have streamed.

    DIR holds shards of any format, or is one of their splits, epochs or ranks. Each shard's SHA-256 is
    checked before any of its rows is printed. Only npz shards, and those with an --index-column,
    give indices. --non-finite defaults to the rule that the shards were written with.
    """
    run.check_values()
    from batchcli.commands.cat import cat_folder
    from batchcli.commands.replay import Wanted
    from batchcli.write.stdout import write_lines

    part, stdout = Wanted(**wanted), raw_stdout()
    with (
        Console(run.quiet, run.progress, uses_stdout=True) as console,
        # A reader that closes the pipe has all that it wants.
        suppress(BrokenPipeError),
        console.hinting(_TERMINAL_HINT),
        closing(cat_folder(folder, part, shape, run, console)) as lines,
    ):
        write_lines(stdout, lines)
