"""`batchcli split`."""

from contextlib import closing, suppress
from typing import TYPE_CHECKING, Any

import click

from batchcli.cli.console import Console, raw_stdout, say
from batchcli.cli.flags import flags
from batchcli.cli.helptext import Command
from batchcli.cli.startup import read_ahead
from batchcli.core.messages import counted
from batchcli.core.urls import shown
from batchcli.formats.input_options import InputOptions
from batchcli.formats.output_options import OutputOptions
from batchcli.plan.options import OrderOptions
from batchcli.runtime.options import RunOptions

if TYPE_CHECKING:
    from batchcli.write.sink import Sink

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
@flags("source", InputOptions)
@flags("order", OrderOptions)
@flags("output", OutputOptions)
@flags("run", RunOptions)
def split(source: InputOptions, order: OrderOptions, output: OutputOptions, run: RunOptions) -> None:
    """Cut a table into batches: one JSON line each on stdout, or numbered shards with -o.

    INPUT is a file, a folder, a glob, a URL, or - for stdin; several are one table. CSV and its dialects, JSON
    Lines, JSON, Parquet, Arrow, NumPy and Excel are recognised, compressed or not. The input is checked
    whole before the first batch is written, and may be larger than memory.

    COLS is comma-separated or repeated. A column is found by its exact name, else ignoring case and
    surrounding spaces, else by position: 0 is the first and -1 the last.
    """
    if run.tuning.owns_process:
        read_ahead(source.inputs[0])
    from batchcli.commands.call import Call
    from batchcli.commands.split import check_split, split_to_lines, split_to_shards
    from batchcli.write.lines import LinesSink
    from batchcli.write.stdout import write_lines

    call, folder = Call(source, order, output), output.output and shown(output.output)
    check_split(call, run)
    streams = folder is None and not run.dry_run
    # A reader that closes the pipe has all that it wants.
    with Console(run.quiet, run.progress, streams) as console, suppress(BrokenPipeError):
        sink: Sink[Any, Any]
        if folder is None:
            with closing(split_to_lines(call, run, sink := LinesSink(), console)) as lines:
                if streams:
                    stdout = raw_stdout()
                    with console.hinting(_TERMINAL_HINT):
                        write_lines(stdout, lines)
                else:
                    next(lines, None)
        elif (sink := split_to_shards(call, run, console)).was_finished:
            console.note(f"{folder} is already finished")
        elif not run.dry_run:
            console.note(f"wrote {_summary(sink, folder)}")
        if run.dry_run:
            console.close_bar()
            say(f"dry run: would write {_summary(sink, folder)}")


def _summary(sink: "Sink[Any, Any]", folder: str | None) -> str:
    total = sink.total()
    by_split = ", ".join(f"{name} {it.rows:,}" for name, it in sink.totals.items() if name)
    what = counted(total.rows, "row") + (f" ({by_split})" if by_split else "")
    where = "stdout" if folder is None else f"{counted(total.shards, 'shard')} in {folder}"
    return f"{what} in {counted(total.batches, 'batch', 'batches')} to {where}"
