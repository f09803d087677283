"""The entry point: the commands, and the one place where errors become exit codes."""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

import click

from batchcli.cli.completion import VARIABLE, complete_line
from batchcli.cli.console import say
from batchcli.cli.helptext import CommandGroup
from batchcli.cli.process import prepare_process, stop_on_signals
from batchcli.core.errors import BatchcliError, OptionError
from batchcli.core.options import SeveralOptionsError
from batchcli.core.tuning import Tuning
from batchcli.core.version import VERSION


def _show_version(context: click.Context, _: click.Parameter, is_asked: bool) -> None:
    if not is_asked or context.resilient_parsing:
        return
    from batchcli.kernel.library import instructions

    click.echo(f"batchcli {VERSION}")
    # This goes to stderr, since scripts take all of stdout for the version.
    if used := instructions():
        say(f"using the C kernel, with {used} instructions")
    else:
        say("no kernel: the output is the same, but slower. Installing again with a C compiler builds it")
    context.exit()


@click.group(
    cls=CommandGroup,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="""
batchcli split data.csv --batch-size 10 --shuffle
batchcli split data.csv --splits train=.8,test=.2 -O '{split}.csv' --overwrite
batchcli split data.csv -b 1000 --shuffle --seed 0 -o out
batchcli verify out --source
batchcli inspect out
batchcli cat out | head -1
batchcli run data.csv -b 250 -- wc -l
""",
)
@click.option(
    "-V",
    "--version",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_show_version,
    help="Show the version and exit.",
)
def batchcli() -> None:
    """PyTorch's DataLoader as a Unix tool: rows in, batches out."""


def run(arguments: Sequence[str], tuning: Tuning) -> int:
    """Run a command, and return its exit code."""
    shell = os.environ.get(VARIABLE)
    if shell and len(arguments) == 2:
        with suppress(OSError):
            click.echo(os.fsencode(complete_line(batchcli, shell, *arguments)), nl=False)
        return 0
    try:
        return int(batchcli.main(arguments, "batchcli", standalone_mode=False, obj={"tuning": tuning}) or 0)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return 2
    except click.UsageError as error:
        path = error.ctx.command_path if error.ctx else "batchcli"
        say(f"error: {error.format_message()}")
        say(f"see '{path} --help'")
        return 2
    except SeveralOptionsError as error:
        for fault in error.faults:
            say(f"error: {fault}")
        return 2
    except BatchcliError as error:
        say(f"error: {error.marked}")
        return 2 if isinstance(error, OptionError) else 1
    except MemoryError:
        say(
            "error: out of memory; pass a --memory-limit below the free memory, so that rows are sorted on disk"
        )
        return 1


def main() -> NoReturn:
    """Run the command line as a process of its own, and exit."""
    prepare_process()
    stop_on_signals()
    try:
        code = run(sys.argv[1:], Tuning(owns_process=True))
    except SystemExit as stop:
        code = int(stop.code or 0)
    # All cleanup is done. Taking the interpreter apart would add a tenth to a short run,
    # and would abort it if a thread is still waiting for stdin.
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with suppress(OSError):
            stream.flush()
    os._exit(code)
