"""`batchcli inspect`."""

import shutil
import sys
from contextlib import suppress

import click

from batchcli.cli.console import Console, raw_stdout, wants_color
from batchcli.cli.flags import READING, flags
from batchcli.cli.helptext import Command
from batchcli.formats.input_options import InputOptions
from batchcli.plan.options import OrderOptions
from batchcli.runtime.options import RunOptions


@click.command(
    cls=Command,
    short_help="Show how a table is read, or what a shard folder holds.",
    epilog="""
batchcli inspect churn.csv --label churned
batchcli inspect features.csv --labels-file labels.csv --on id --json
batchcli split churn.csv -l churned --shuffle --index-column row -o shuffled
batchcli inspect shuffled --plot shuffled.png
""",
)
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True, type=click.Path(readable=False))
@click.option(
    "--json", "as_json", is_flag=True, help="Print the facts as one JSON object, with no list cut short."
)
@click.option(
    "--plot",
    metavar="FILE.png",
    type=click.Path(readable=False),
    help="Draw the class mix, the batch sizes and each row's place in the source. Also .svg or .pdf. "
    "Needs matplotlib.",
)
@flags("source", InputOptions)
@flags("order", OrderOptions, ("tokenizer", "tokenize", "completion", "eos", "special_tokens"))
@flags("run", RunOptions, READING)
def inspect(
    source: InputOptions, order: OrderOptions, as_json: bool, plot: str | None, run: RunOptions
) -> None:
    """Show how a table is read, or what a shard folder holds.

    For a table, given as to split: its dialect, rows, column types, missing values and first rows,
    with --label its class mix, and with --tokenizer the spread of its rows' lengths in tokens. Nothing is
    written, not even the file of --rejects.

    For a shard folder, or a file of --manifest: the command that remakes it, its splits, ranks, epochs and
    batch sizes, the rows that are repeated or dropped, and the class mix of its labels or of --label. With
    any other reading option, it is shown as a table.
    """
    plot_format = _check_options(source, order, run, plot)

    from batchcli.cli.views.screen import Screen
    from batchcli.cli.views.text import show_folder, show_table
    from batchcli.commands.inspect import facts
    from batchcli.commands.inspect.inspection import inspect_input
    from batchcli.write.stdout import write_all

    stdout = raw_stdout()
    with Console(run.quiet, run.progress) as console:
        inspection = inspect_input(source, order, run, plot is not None, console)
        if plot:
            from batchcli.cli.views.plot import write_plot

            write_plot(plot, plot_format, inspection, console)
    if as_json:
        report = f"{facts.as_json(inspection.facts)}\n".encode()
    else:
        screen = Screen(shutil.get_terminal_size().columns, wants_color(), sys.stdout.encoding)
        if isinstance(inspection.facts, facts.TableFacts):
            show_table(screen, inspection.facts, inspection.sample)
        else:
            show_folder(screen, inspection.facts, inspection.sample)
        report = "".join(f"{line}\n" for line in screen.lines).encode(screen.encoding)
    with suppress(BrokenPipeError):
        write_all(stdout, memoryview(report))


def _check_options(source: InputOptions, order: OrderOptions, run: RunOptions, plot: str | None) -> str:
    """Raise one error for all the faults of the options, before any input is read. Return the plot's format."""
    from batchcli.commands.checks import GivenOptions
    from batchcli.commands.rules import check_inspect

    plots_bare_table = False
    if plot is not None and not (source.label or source.labels_file):
        from batchcli.commands.inspect.inspection import is_read_as_table

        plots_bare_table = order.tokenizer is not None or is_read_as_table(source)
    call = GivenOptions(source, order, run=run, plot=plot, plots_bare_table=plots_bare_table)
    check_inspect(call)
    return call.plot_format
