"""`batchcli split`."""

import sys
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from typing import TYPE_CHECKING, Any

import click

from batchcli.cli.console import Console, is_terminal, raw_stdout, refuse_bytes, say
from batchcli.cli.flags import flags
from batchcli.cli.helptext import Command
from batchcli.cli.process import fit_allocator, read_ahead
from batchcli.core.messages import counted
from batchcli.core.paths import display_path
from batchcli.formats import FORMATS
from batchcli.formats.input_options import InputOptions
from batchcli.formats.output_options import OutputOptions
from batchcli.plan.options import OrderOptions
from batchcli.runtime.options import RunOptions

if TYPE_CHECKING:
    from batchcli.commands.call import Call
    from batchcli.commands.flow import Source
    from batchcli.commands.output import OpenOutput
    from batchcli.write.sink import Sink

_MOST_NAMED_FILES = 3
_TERMINAL_HINT = (
    "these batches went to the terminal; -O FILE saves the rows, -o DIR writes shards, "
    "and | hands them to a program"
)
_EXAMPLES = """
batchcli split data.csv --shuffle -O shuffled.csv
batchcli split data.csv --splits train=.8,test=.2 -O '{split}.csv'
batchcli split data.csv --num-batches 16 -O 'part-{batch}.parquet'
batchcli split texts.jsonl --verbatim --max-bytes 200MB -O 'p{batch}.jsonl'
batchcli split churn.csv --partition-by plan -O '{partition}.csv'
batchcli split data.csv -b 10 --shuffle --label y | head -1
"""
_BRIEF = f"""\
Usage: batchcli split INPUT... [OPTIONS]
Shuffle, split and cut tables. With no -O or -o, batches print as JSON lines.

{"".join(f"  {line}" for line in _EXAMPLES.lstrip().splitlines(keepends=True))}
  -O PATH              Write a file, or one per {{split}}, {{batch}}, {{partition}}
  -o DIR               Write a folder of shards, with a manifest
  -f FORMAT            csv, parquet, ...; -f csv alone prints the rows
  --shuffle, --seed S  Shuffle; the same seed gives the same result
  --num-samples N      Take N rows at random
  -b N                 Rows a batch; or --num-batches N, --max-bytes SIZE
  --partition-by COLS  A batch for each value
  --splits A=.8,B=.2   Hold rows out at random
  --stratify COL       ... with each class's share in each split
  --group COL          ... with each user's rows in one split
  --label COLS         The labels; --features COLS picks the other columns
  --verbatim           Copy each record byte for byte
  --overwrite          Replace existing files
--help also has scaling, tokens, windows, images, duplicates and ranks.
"""


@click.command(
    cls=Command,
    brief=_BRIEF,
    short_help="Shuffle, split and cut a table: into files, shards or JSON lines.",
    epilog=_EXAMPLES
    + """\
batchcli split data.csv -b 256 --shuffle --seed 0 -o out --format parquet
batchcli split features.csv --labels-file labels.csv --on id -b 100
batchcli split churn.csv -l churned --sampler balanced --seed 0
batchcli split churn.csv --splits train=.8,test=.2 --stratify churned --group user -o splits
batchcli split texts.jsonl --max-tokens 256 --length tokens --sampler bucketed --pad 0
batchcli split sales.csv --time day --split-at 2024-06-01 --gap 7d -o periods
batchcli split sales.csv -l sold --exclude day --fill median --scale standard --categories onehot -O sales.npz
batchcli split texts.jsonl --length tokens --max-tokens 64 --sampler packed --concat -O packed.parquet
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
    """Shuffle, split and cut a table: into files with -O, shards with -o, or a JSON line for each batch.

    INPUT is a file, a folder, a glob, a URL, or - for stdin; several are one table. Its format and
    compression are detected. It is checked whole before anything is written, and may be larger than memory.

    COLS is comma-separated or repeated. A column is found by its exact name, else ignoring case and
    surrounding spaces, else by position: 0 is the first and -1 the last.
    """
    if run.tuning.owns_process:
        read_ahead(source.inputs[0], order.stream, run)
        fit_allocator(run)
    from batchcli.commands.checks import GivenOptions
    from batchcli.commands.rules import check_split

    check_split(GivenOptions(source, order, output, run))
    from batchcli.commands.call import Call
    from batchcli.commands.flow import FileSource

    with Console(run.quiet, progress=False) as console:
        calls = Call(source, order, output).for_each_fold(console)
    for call in calls:
        write_and_report(
            call, lambda console: FileSource(source, console, output.output, run.dry_run), run, _TERMINAL_HINT
        )


def write_and_report(
    call: "Call", make_source: Callable[[Console], "Source"], run: RunOptions, terminal_hint: str
) -> None:
    """Send a source into the call's output, and say what was written. The hint follows JSON lines on a terminal."""
    from batchcli.commands.output import open_output

    output = call.output
    uses_stdout = not (output.output or output.file or run.dry_run)
    # A reader that closes the pipe has all that it wants.
    with Console(run.quiet, run.progress, uses_stdout) as console, suppress(BrokenPipeError):
        with open_output(call, make_source(console), run, console) as opened:
            if uses_stdout:
                _print(opened, output, console, terminal_hint)
        if run.dry_run:
            console.close_bar()
            say(f"dry run: would write {_describe_output(opened.sink, output)}")
        elif opened.was_finished:
            console.note(f"{display_path(output.output or output.file or '')} is already finished")
        elif not uses_stdout:
            console.note(f"wrote {_describe_output(opened.sink, output)}")


def _print(opened: "OpenOutput", output: OutputOptions, console: Console, terminal_hint: str) -> None:
    """Copy the output to stdout."""
    from batchcli.write.stdout import write_lines

    pieces = _refuse_binary(opened) if is_terminal(sys.stdout) else opened.stdout
    with console.hinting(terminal_hint) if output.writes_lines else nullcontext():
        write_lines(raw_stdout(), pieces)


def _refuse_binary(opened: "OpenOutput") -> Iterator[memoryview]:
    """Yield the output's pieces if they are text. The format may be the input's, so only the first piece tells."""
    for piece in opened.stdout:
        output = opened.sink.job.output
        if not output.writes_lines:
            refuse_bytes(output.compression != "none" or not FORMATS[output.format or ""].is_text)
        yield piece


def _describe_output(sink: "Sink[Any, Any]", output: OutputOptions) -> str:
    """Say how many rows were written, and where to."""
    rows = counted(sink.total.rows, "row")
    if by_split := [f"{split} {total.rows:,}" for split, total in sink.totals.items() if split]:
        rows += f" ({', '.join(by_split)})"
    if output.file:
        return f"{rows} to {_describe_files(sink, output.file)}"
    place = "stdout"
    if output.output:
        place = f"{counted(sink.file_count, 'shard')} in {display_path(output.output)}"
    return f"{rows} in {counted(sink.total.batches, 'batch', 'batches')} to {place}"


def _describe_files(sink: "Sink[Any, Any]", pattern: str) -> str:
    """Name the files that were written, or give their number and their pattern if there are many."""
    if 0 < len(sink.files) <= _MOST_NAMED_FILES:
        return ", ".join(sorted(display_path(file.path) for file in sink.files))
    count = f"{counted(sink.file_count, 'file')} named " if sink.file_count > 1 else ""
    return count + display_path(pattern)
