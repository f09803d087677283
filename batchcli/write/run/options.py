"""The options of `run`."""

import re
from dataclasses import dataclass

from batchcli.core.errors import OptionError
from batchcli.core.messages import flag, quoted
from batchcli.core.options import COMMAND, Options, Takes, option, refuse
from batchcli.core.paths import is_url
from batchcli.formats.output_options import SHARD_FORMATS, OutputOptions

_NUMBER = r"([0-9]{1,9}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})"
_SECONDS_IN = {"s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60, "h": 3600, "hour": 3600}


@dataclass(frozen=True)
class CommandOptions(Options):
    heading = COMMAND

    batch_format: str = option(
        "NAME",
        f"How a batch reaches COMMAND: {', '.join(SHARD_FORMATS)}, or batch, its JSON line. Default: jsonl.",
        "jsonl",
        choices=(*SHARD_FORMATS, "batch"),
    )
    attach: bool = option(
        None,
        "COMMAND prints a line of JSON for each row, which joins that row: an object's keys as columns, "
        "anything else as the column result.",
        False,
    )
    jobs: int | None = option(
        "N", "Commands at once. Default: the cores available.", short="-j", least=1, most=1024
    )
    rate: str | None = option("N/s", "Start at most N commands a second, or N/min, evenly spaced.")
    retries: int = option("N", "Try a failed batch up to N more times, with a growing wait. Default: 0.", 0)
    timeout: str | None = option(
        "SECONDS", "End an attempt that takes longer, as failed.", takes=Takes.NUMBER
    )
    journal: str | None = option(
        "DIR", "Keep each batch's output here, so that a rerun starts only what is missing.", is_path=True
    )
    keep_going: bool = option(None, "After a batch has failed for good, still start the others.", False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.seconds_between_starts()
        self.seconds_allowed()
        refuse(self.journal == "" or is_url(self.journal or ""), f"{flag('--journal')} needs a local folder")

    def seconds_between_starts(self) -> float:
        if self.rate is None:
            return 0
        found = re.fullmatch(f"{_NUMBER} ?/ ?([a-z]+)", self.rate.strip().lower())
        if not (found and float(found[1]) and found[2] in _SECONDS_IN):
            raise OptionError(
                f"{flag('--rate')} takes a rate such as 10/s or 500/min, not {quoted(self.rate)}"
            )
        return _SECONDS_IN[found[2]] / float(found[1])

    def seconds_allowed(self) -> float | None:
        if self.timeout is None:
            return None
        found = re.fullmatch(f"{_NUMBER} ?([a-z]*)", self.timeout.strip().lower())
        if not (found and float(found[1]) and (unit := _SECONDS_IN.get(found[2] or "s"))):
            raise OptionError(
                f"{flag('--timeout')} takes a number of seconds above 0, not {quoted(self.timeout)}"
            )
        return float(found[1]) * unit


@dataclass(frozen=True)
class RunOutputOptions(OutputOptions):
    """A command's own bytes may go to a file of any name, so the format is checked only with --attach."""

    output_file: str | None = option(
        "PATH",
        "Write the output to this file, not to stdout. With {split}, {batch}, {partition}, {epoch} or {rank} in it, "
        "to one file for each. With --attach, its name gives the format.",
        short="-O",
        is_path=True,
    )
    output: str | None = option(
        "DIR", "With --attach, write a folder of numbered shards, with a manifest.", short="-o", is_path=True
    )
    format: str | None = option(
        "NAME",
        f"With --attach: {', '.join(SHARD_FORMATS)}. Default: by the name, else jsonl, or for -o the input's.",
        short="-f",
        choices=SHARD_FORMATS,
    )

    def check_format(self) -> None:
        return
