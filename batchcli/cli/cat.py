"""`batchcli cat`."""

from contextlib import suppress
from typing import Any

import click

from batchcli.cli.console import Console, raw_stdout
from batchcli.cli.helptext import Command
from batchcli.cli.reading_flags import reading_flags
from batchcli.formats.output_options import NON_FINITE, ORIENTS, OutputOptions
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
@click.option("--only", metavar="NAME", help="Replay just this split.")
@click.option("--rank", metavar="R", type=int, help="Replay just this rank, from 0.")
@click.option("--start-epoch", metavar="E", type=int, help="Resume at this epoch, from 0.")
@click.option("--start-batch", metavar="K", type=int, help="Resume at this batch of the first epoch, from 0.")
@click.option(
    "--orient",
    metavar="SHAPE",
    type=click.Choice(ORIENTS, case_sensitive=False),
    default=OutputOptions.orient,
    help="Features in a JSON line: values (a list a row, the default), records (an object a row) or columns "
    "(a list a column).",
)
@click.option(
    "--non-finite",
    metavar="RULE",
    type=click.Choice(NON_FINITE, case_sensitive=False),
    help="NaN and infinities in JSON: null, string or error. Default: as the shards were written, else null.",
)
@reading_flags
def cat(folder: str, orient: str, non_finite: str | None, run: RunOptions, **choices: Any) -> None:
    """Replay a shard folder as the JSON lines that split would have streamed.

    DIR holds shards of any format, or is one of their splits, epochs or ranks. Each shard's SHA-256 is
    checked before any of its rows is printed. Only npz shards, and those with an --index-column,
    give indices.
    """
    from batchcli.commands.cat import replayed_lines
    from batchcli.commands.replay import Folder, Wanted
    from batchcli.core.context import threads
    from batchcli.write.stdout import write_lines

    wanted, stdout = Wanted(**choices), raw_stdout()
    with (
        Console(run.quiet, run.progress, uses_stdout=True) as console,
        # A reader that closes the pipe has all that it wants.
        suppress(BrokenPipeError),
        console.hinting(_TERMINAL_HINT),
        threads(run.num_workers, run.memory_bytes()) as context,
    ):
        write_lines(stdout, replayed_lines(Folder.at(folder), wanted, orient, non_finite, context, console))
