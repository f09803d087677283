"""What --stream can't be combined with, outside the Order options."""

from batchcli.errors import OptionError
from batchcli.options.input import InputOptions
from batchcli.options.output import OutputOptions
from batchcli.options.run import RunOptions


def check_streamable(source: InputOptions, output: OutputOptions, run: RunOptions) -> None:
    if output.output is not None:
        raise OptionError("--stream writes to stdout only; without it, -o takes input of any size")
    for flag, is_given in (
        ("--labels-file", source.labels_file is not None),
        ("--encode-labels", output.encode_labels),
        ("--dry-run", run.dry_run),
    ):
        if is_given:
            raise OptionError(f"{flag} needs the whole input, and --stream makes one pass as rows arrive")
