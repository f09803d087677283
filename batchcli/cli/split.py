"""`batchcli split`."""

from contextlib import closing, suppress
from typing import TYPE_CHECKING

import click

from batchcli.cli.console import Console, raw_stdout, say
from batchcli.cli.flags import input_flags, order_flags, output_flags, run_flags
from batchcli.cli.helptext import Command
from batchcli.core.messages import counted
from batchcli.core.urls import shown
from batchcli.formats.input_options import InputOptions
from batchcli.formats.output_options import OutputOptions
from batchcli.plan.options import OrderOptions
from batchcli.runtime.options import RunOptions

if TYPE_CHECKING:
    from batchcli.commands.flow import Totals

_TERMINAL_HINT = (
    "these batches went to the terminal; -o DIR writes them as shards, and | hands them to a program"
)


@click.command(
    cls=Command,
    short_help="Cut a table into batches: JSON lines on stdout, or shards with -o.",
    epilog="""
batchcli split data.csv --batch-size 10 --shuffle
batchcli split data.csv -b 10 --shuffle --seed 0 --label y | head -1
batchcli split data.csv -b 256 --shuffle --seed 0 -o out --format parquet
batchcli split features.csv --labels-file labels.csv --on id -b 100
batchcli split churn.csv -l churned --sampler balanced --seed 0
batchcli split churn.csv --splits train=.8,test=.2 --stratify churned --group user -o splits
batchcli split texts.jsonl --max-tokens 256 --length tokens --sampler bucketed --pad 0
batchcli split data.csv --shuffle --seed 0 --world-size 4 --rank 1 --start-epoch 3 --start-batch 2
cat data.csv | batchcli split - --features x2,x1 --orient records
""",
)
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True, type=click.Path(readable=False))
@input_flags
@order_flags
@output_flags
@run_flags
def split(source: InputOptions, order: OrderOptions, output: OutputOptions, run: RunOptions) -> None:
    """Cut a table into batches: one JSON line each on stdout, or numbered shards with -o.

    INPUT is a file, a folder, a glob, a URL, or - for stdin; several are one table. CSV and its dialects, JSON
    Lines, JSON, Parquet, Arrow, NumPy and Excel are recognised, compressed or not. The input is checked
    whole before the first batch is written, and may be larger than memory.

    COLS is comma-separated or repeated. A column is found by its exact name, else ignoring case and
    surrounding spaces, else by position: 0 is the first and -1 the last.
    """
    from batchcli.commands.split import Split
    from batchcli.write.stdout import write_lines

    streams = output.output is None and not run.dry_run
    # A reader that closes the pipe has all that it wants.
    with Console(run.quiet, run.progress, streams) as console, suppress(BrokenPipeError):
        call, is_written = Split(source, order, output, run, console), False
        if output.output is not None:
            is_written = call.shards()[1]
        else:
            stdout = None if run.dry_run else raw_stdout()
            with console.hinting(_TERMINAL_HINT if streams else None), closing(call.lines()) as lines:
                write_lines(stdout, (some for _, some in lines))
        summary = _summary(call.totals, output.output and shown(output.output))
        if run.dry_run:
            console.close_bar()
            say(f"dry run: would write {summary}")
        elif output.output is not None:
            console.note(f"wrote {summary}" if is_written else f"{shown(output.output)} is already finished")


def _summary(totals: "dict[str | None, Totals]", folder: str | None) -> str:
    rows, batches, shards = (
        sum(getattr(it, name) for it in totals.values()) for name in ("rows", "batches", "shards")
    )
    by_split = ", ".join(f"{name} {it.rows:,}" for name, it in totals.items() if name)
    what = counted(rows, "row") + (f" ({by_split})" if by_split else "")
    where = "stdout" if folder is None else f"{counted(shards, 'shard')} in {folder}"
    return f"{what} in {counted(batches, 'batch', 'batches')} to {where}"
