"""`batchcli check`."""

import json
import sys
import traceback
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

import click

from batchcli.cli.console import Console, raw_stdout, say, show_controls
from batchcli.cli.flags import READING, flags, join_repeats
from batchcli.cli.helptext import Command
from batchcli.core.errors import BatchcliError, OptionError
from batchcli.core.messages import counted
from batchcli.formats.input_options import TABLE_READING, InputOptions
from batchcli.formats.output_options import OutputOptions
from batchcli.plan.options import OrderOptions
from batchcli.runtime.options import RunOptions

if TYPE_CHECKING:
    from batchcli.commands.check import CheckReport

_LEAK = 1
_ERROR = 2


@click.command(
    cls=Command,
    short_help="Look for leaks between tables, or between a folder's splits.",
    epilog="""
batchcli split churn.csv --splits train=.8,test=.2 --group user --seed 0 -O 'by-user-{split}.csv'
batchcli check by-user-train.csv by-user-test.csv --group user
""",
)
@click.argument("inputs", metavar="TABLE...", nargs=-1, required=True, type=click.Path(readable=False))
@click.option(
    "--group",
    metavar="COLS",
    multiple=True,
    callback=join_repeats,
    help="Also report the values of these columns that are in both tables.",
)
@click.option(
    "--time", metavar="COL", help="Also report a later table's times that are not after the earlier one's."
)
@click.option("--json", "as_json", is_flag=True, help="Print the findings as one JSON object.")
@click.option(
    "-O",
    "--output-file",
    metavar="PATH",
    type=click.Path(readable=False),
    help="Write every offending row, with the row that it matches, in the format that the name says.",
)
@flags("order", OrderOptions, ("match", "near", "overlap"))
@flags("source", InputOptions, TABLE_READING)
@flags("run", RunOptions, (*READING, "overwrite"))
def check(
    source: InputOptions,
    order: OrderOptions,
    group: str | None,
    time: str | None,
    as_json: bool,
    output_file: str | None,
    run: RunOptions,
) -> int:
    """Compare each pair of tables, or of a shard folder's splits, and report the rows that leak between them.

    Give the training table first. Rows are compared over the columns that the tables share, or those of --match.
    A folder or a quoted glob is one table. Exits with 0 if the tables are apart, 1 for a leak, and 2 for any error.
    """
    from batchcli.commands.checks import GivenOptions
    from batchcli.commands.rules import check_leak_search

    order = replace(order, group=group, time=time)
    output = OutputOptions(output_file=output_file)
    check_leak_search(GivenOptions(source, order, output, run))
    try:
        from batchcli.commands.check import check_tables

        with Console(run.quiet, run.progress) as console:
            report = check_tables(source, order, output, run, console)
        _print(json.dumps(asdict(report)) if as_json else "\n".join(map(show_controls, _describe(report))))
    except OptionError:
        raise
    except BatchcliError as error:
        say(f"error: {error.marked}")
        return _ERROR
    except Exception:
        # Python would exit with 1, which here means a leak.
        traceback.print_exc()
        return _ERROR
    return _LEAK if report.leak else 0


def _print(report: str) -> None:
    from batchcli.write.stdout import write_all

    with suppress(BrokenPipeError):
        write_all(raw_stdout(), memoryview(f"{report}\n".encode(sys.stdout.encoding, "backslashreplace")))


def _describe(report: "CheckReport") -> Iterator[str]:
    """Yield the verdict, and then a line for each check with its examples."""
    failed = [result for result in report.checks if result.leaked_rows]
    if failed:
        pairs = dict.fromkeys(f"{result.match_table} and {result.table}" for result in failed)
        yield f"LEAK between {', and between '.join(pairs)}"
    else:
        yield f"no leak between {' and '.join(report.tables)}"
    for result in report.checks:
        share = f" ({result.leaked_rows / result.rows:.1%})" if result.leaked_rows else ""
        found = f"{result.leaked_rows:,} of {counted(result.rows, 'row')}{share}"
        yield f"{result.table}: {found} with {result.what} in {result.match_table}"
        for example in result.examples:
            similarity = "" if example.similarity is None else f", similarity {example.similarity:.2f}"
            yield f"  row {example.row} matches row {example.match_row}{similarity}: {example.values}"
