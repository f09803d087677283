"""`batchcli run`."""

import sys
from contextlib import suppress
from typing import TYPE_CHECKING

import click

from batchcli.cli.console import Console, is_terminal, raw_stdout, refuse_bytes, say
from batchcli.cli.flags import flags
from batchcli.cli.helptext import Command
from batchcli.cli.process import fit_allocator, restore_environment
from batchcli.core.paths import display_path
from batchcli.formats.input_options import InputOptions
from batchcli.plan.options import OrderOptions
from batchcli.runtime.options import RunOptions
from batchcli.write.run.options import CommandOptions, RunOutputOptions

if TYPE_CHECKING:
    from batchcli.commands.run import CommandRun

_EXAMPLES = """
batchcli run data.csv -b 250 -- wc -l
batchcli run data.csv -b 250 --batch-format csv --jobs 2 -- wc -c {}
batchcli run texts.jsonl -b 64 --journal .done --attach -O sized.parquet -- awk '{print length}'
"""
_BRIEF = f"""\
Usage: batchcli run INPUT... [OPTIONS] -- COMMAND [ARGUMENT]...
Start COMMAND for each batch, which is on its stdin. Output keeps its order.

{"".join(f"  {line}" for line in _EXAMPLES.splitlines(keepends=True)[1:3])}
  -b N                 Rows a batch; or --max-bytes SIZE, --max-tokens N
  --batch-format NAME  What COMMAND is given: jsonl (the default), csv, ...
  -j N, --rate N/s     Commands at once; starts a second, or N/min
  --retries N          Try a failed batch again; --timeout SECONDS ends one
  --journal DIR        Keep finished batches, so a rerun starts only the rest
  --attach             Join each line of JSON that COMMAND prints to its row
  -O PATH              Write to a file; with --attach, in any format
--help lists every option.
"""


class _CommandWithProgram(Command):
    """A command whose arguments after -- are another program's. They are kept in `ctx.meta["command"]`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        program = args[end + 1 :]
        ctx.meta["command"] = program
        asks_for_help = not set(ctx.help_option_names).isdisjoint(args)
        if not (program or ctx.resilient_parsing or asks_for_help):
            ctx.fail("name a command after --, as in: batchcli run data.csv -b 100 -- wc -l")
        return super().parse_args(ctx, args[:end])

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "-- COMMAND [ARGUMENT]..."]


@click.command(
    cls=_CommandWithProgram,
    brief=_BRIEF,
    short_help="Start a command for each batch: in parallel, in order, and resumable.",
    epilog=_EXAMPLES,
)
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True, type=click.Path(readable=False))
@flags("options", CommandOptions)
@flags("source", InputOptions)
@flags("order", OrderOptions)
@flags("output", RunOutputOptions)
@flags("running", RunOptions, hidden=["cluster", "resume"], long_only=["num_workers"])
def run(
    options: CommandOptions,
    source: InputOptions,
    order: OrderOptions,
    output: RunOutputOptions,
    running: RunOptions,
) -> None:
    """Start COMMAND once for each batch, with no shell, and print its output in the order of the batches.

    The batch is on its stdin, or in a file whose path replaces an argument {}. BATCHCLI_BATCH, BATCHCLI_EPOCH,
    BATCHCLI_SPLIT, BATCHCLI_RANK and BATCHCLI_ATTEMPT say which it is. Batches are made as split makes them.
    """
    if running.tuning.owns_process:
        fit_allocator(running)
    from batchcli.commands.checks import GivenOptions
    from batchcli.commands.rules import check_run

    check_run(GivenOptions(source, order, output, running, options))
    from batchcli.commands.call import Call
    from batchcli.commands.run import CommandRun
    from batchcli.write.run.work import CommandWork
    from batchcli.write.stdout import write_lines

    restore_environment()
    place = output.output or output.file
    uses_stdout = not (place or running.dry_run)
    with Console(running.quiet, running.progress, uses_stdout) as console, suppress(BrokenPipeError):
        job = CommandRun(Call(source, order, output), options, running, console)
        refuse_bytes(uses_stdout and job.is_binary and is_terminal(sys.stdout))
        program = CommandWork(click.get_current_context().meta["command"], options.seconds_allowed())
        with job.open(program) as pieces:
            if uses_stdout:
                write_lines(raw_stdout(), pieces)
        console.close_bar()
        if running.dry_run:
            held = f"; the journal holds {job.sink.counts.from_journal:,}" if options.journal else ""
            say(f"dry run: would start {job.sink.describe_started()}{held}")
        else:
            _report(job, place, console)


def _report(job: "CommandRun", place: str | None, console: Console) -> None:
    """Note what the run did, unless its output on stdout says it all."""
    counts = job.sink.counts
    facts = []
    if counts.retried:
        facts.append(f"retried {counts.retried:,}")
    if counts.from_journal:
        facts.append(f"took {counts.from_journal:,} from the journal")
    if place:
        facts.append(f"wrote {display_path(place)}")
    if facts:
        console.note(f"ran {job.sink.describe_started()}, {', '.join(facts)}")
