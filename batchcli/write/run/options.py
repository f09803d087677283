"""The options that only `run` has, and the parsers of their values."""

import re
from dataclasses import replace
from functools import lru_cache

from batchcli.core.errors import OptionError
from batchcli.core.messages import flag_of, quoted
from batchcli.core.options import COMMAND, Options, Takes, option, refuse
from batchcli.core.paths import is_url
from batchcli.core.record import record
from batchcli.formats import FORMATS
from batchcli.formats.output_options import (
    SHARD_FORMATS,
    OutputOptions,
    check_file_pattern,
    check_folder_path,
)

_NUMBER = r"([0-9]{1,9}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})"
_SECONDS_IN = {"s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60, "h": 3600, "hour": 3600}


@lru_cache
def _parse_rate(name: str, rate: str) -> float:
    """Return the seconds between two starts, for a rate such as 10/s."""
    match = re.fullmatch(f"{_NUMBER} ?/ ?({'|'.join(_SECONDS_IN)})", rate.strip().lower())
    if not match or float(match[1]) == 0:
        raise OptionError(f"{flag_of(name)} takes a rate such as 10/s or 500/min, not {quoted(rate)}")
    return _SECONDS_IN[match[2]] / float(match[1])


@lru_cache
def _parse_timeout(name: str, timeout: str) -> float:
    """Return the seconds in a span such as 30 or 5min."""
    match = re.fullmatch(f"{_NUMBER} ?({'|'.join(_SECONDS_IN)})?", timeout.strip().lower())
    if not match or float(match[1]) == 0:
        raise OptionError(f"{flag_of(name)} takes a number of seconds above 0, not {quoted(timeout)}")
    return float(match[1]) * _SECONDS_IN[match[2] or "s"]


def _check_journal_path(name: str, path: str) -> None:
    refuse(not path or is_url(path), f"{flag_of(name)} needs a local folder")


@record
class CommandOptions(Options):
    """How the user's command is started, and what becomes of its output."""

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
    rate: str | None = option(
        "N/s", "Start at most N commands a second, or N/min, evenly spaced.", parse=_parse_rate
    )
    retries: int = option("N", "Try a failed batch up to N more times, with a growing wait. Default: 0.", 0)
    timeout: str | None = option(
        "SECONDS", "End an attempt that takes longer, as failed.", takes=Takes.NUMBER, parse=_parse_timeout
    )
    journal: str | None = option(
        "DIR",
        "Keep each batch's output here, so that a rerun starts only what is missing.",
        is_path=True,
        parse=_check_journal_path,
    )
    keep_going: bool = option(None, "After a batch has failed for good, still start the others.", False)

    def seconds_between_starts(self) -> float:
        return 0 if self.rate is None else _parse_rate("rate", self.rate)

    def seconds_allowed(self) -> float | None:
        """Return how long one attempt may take, or None if there is no limit."""
        return None if self.timeout is None else _parse_timeout("timeout", self.timeout)

    def makes_table(self, output: OutputOptions) -> bool:
        """Whether the results of --attach are written only at the end, when their columns' types are known.

        JSON Lines have no fixed columns, so their rows leave as the results come.
        """
        format = FORMATS[output.choose_format() or "jsonl"]
        return self.attach and (output.output is not None or not format.has_json_records)

    def batch_output(self, output: OutputOptions) -> OutputOptions:
        """Return the options that write what the command is given: each batch as a file, or as a JSON line."""
        output = output.reset(["output", "manifest", "compression", "batches_per_shard", "escape_formulas"])
        if self.batch_format == "batch":
            return replace(output, output_file=None, format=None)
        return replace(output, output_file="{batch}", format=self.batch_format)


@record
class RunOutputOptions(OutputOptions):
    """The Output options, with the help that they have under `run`."""

    output_file: str | None = option(
        "PATH",
        "Write the output to this file, not to stdout. With {split}, {batch}, {partition}, {epoch} or {rank} in it, "
        "to one file for each. With --attach, its name gives the format.",
        short="-O",
        is_path=True,
        is_recorded=False,
        parse=check_file_pattern,
    )
    output: str | None = option(
        "DIR",
        "With --attach, write a folder of numbered shards, with a manifest.",
        short="-o",
        is_path=True,
        is_recorded=False,
        parse=check_folder_path,
    )
    format: str | None = option(
        "NAME",
        f"With --attach: {', '.join(SHARD_FORMATS)}. Default: by the name, else jsonl, or for -o the input's.",
        short="-f",
        choices=SHARD_FORMATS,
    )
