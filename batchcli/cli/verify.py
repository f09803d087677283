"""`batchcli verify`."""

import click

from batchcli.cli.console import Console
from batchcli.cli.flags import READING, flags
from batchcli.cli.helptext import Command
from batchcli.core.messages import counted
from batchcli.core.paths import display_path
from batchcli.runtime.options import RunOptions


@click.command(
    cls=Command,
    short_help="Check a shard folder, or the files of a --manifest.",
    epilog="""
batchcli verify out
batchcli verify out --source
""",
)
@click.argument("folder", metavar="DIR", type=click.Path(readable=False))
@click.option(
    "--source",
    is_flag=True,
    help="Also read the inputs again, at the paths that split was given, and check every row.",
)
@click.option(
    "--encoding",
    metavar="NAME",
    help="For --source, the encoding of the inputs, if a folder of batchcli 0.1 does not record it.",
)
@flags("run", RunOptions, READING)
def verify(folder: str, source: bool, encoding: str | None, run: RunOptions) -> None:
    """Check that a shard folder holds exactly what its manifest lists. DIR may also be a file of --manifest.

    Each shard's size, SHA-256 and row count are checked, and a shard that is not listed is a failure
    too. Exits with 0 if all is well, and 1 if not.
    """
    run.check_values()
    from batchcli.commands.verify import verify_output

    with Console(run.quiet, run.progress) as console:
        manifest = verify_output(folder, source, encoding, run, console)
        against = "the manifest and the source" if source else "the manifest"
        if manifest.files:
            parts = counted(len(manifest.files), "file")
        else:
            parts = counted(len(manifest.shards), "shard")
        contents = f"{counted(manifest.rows, 'row')} in {parts}"
        console.note(f"{display_path(folder)} is OK: {contents}, checked against {against}")
