"""The options that say how the work is done: threads, memory, and the care taken with files."""

import re
from dataclasses import field

from batchcli.core.messages import flag_of, quoted
from batchcli.core.options import Options, Takes, check_writable_place, option, parse_size, refuse
from batchcli.core.record import record
from batchcli.core.tuning import Tuning
from batchcli.runtime.machine import available_cores, available_memory

LOCAL_CLUSTER = "local"


def _check_temp_dir(name: str, path: str) -> None:
    refuse(not path, f"{flag_of(name)} needs a folder, or a URL such as s3://bucket/folder")
    check_writable_place(name, path)


def _check_cluster_address(name: str, address: str) -> None:
    is_valid = address == LOCAL_CLUSTER or re.fullmatch(r"(?:[a-z]+://)?[^/\s]+:[0-9]{1,5}/?", address)
    refuse(not is_valid, f"{flag_of(name)} takes tcp://HOST:PORT or local, not {quoted(address)}")


@record
class RunOptions(Options):
    """How the work is done. Nothing here changes a byte of the output."""

    heading = "Running (these never change a byte of the output)"

    # As in PyTorch, 0 means that the main thread does the work.
    num_workers: int | None = option(
        "N", "Threads to use. Default: the cores available.", short="-j", most=1024
    )
    memory_limit: str | int | None = option(
        "SIZE",
        "Such as 512MB or 4GiB. Rows that don't fit go through spill files. Default: half of what the process may use.",
        takes=Takes.INTEGER,
        parse=parse_size,
    )
    temp_dir: str | None = option(
        "DIR",
        "Where spill files go. Default: TMPDIR, or with --cluster, beside the shards.",
        is_path=True,
        parse=_check_temp_dir,
    )
    cluster: str | None = option(
        "ADDRESS",
        "Run on Dask: a scheduler's tcp://HOST:PORT, or local. Needs -o or -O.",
        parse=_check_cluster_address,
    )
    overwrite: bool = option(
        None,
        "Replace what an earlier run wrote with -O, -o, --manifest or --rejects. Other files stay.",
        False,
    )
    resume: bool = option(
        None, "Keep the files that an interrupted run has finished, and write the rest.", False
    )
    fsync: bool = option(
        None, "Wait until the files are on the disk, so that they survive a power loss.", False
    )
    dry_run: bool = option(None, "Check the input and say what would be written, but write nothing.", False)
    quiet: bool = option(None, "Show only warnings and errors.", False, short="-q")
    progress: bool | None = option(
        None, "Show a progress bar on stderr. Default: on a terminal, for long work."
    )
    tuning: Tuning = field(default_factory=Tuning)

    def __post_init__(self) -> None:
        self._convert_file_urls("temp_dir")

    def memory_bytes(self) -> int | None:
        """Return --memory-limit in bytes, if it is given."""
        return None if self.memory_limit is None else parse_size("memory_limit", self.memory_limit)

    def limit(self) -> int:
        """Return the memory limit that holds for this run, in bytes."""
        given = self.memory_bytes()
        return self.default_memory() if given is None else given

    def cores(self) -> int:
        """Return how many cores this process may use."""
        return available_cores(self.tuning.system_root)

    def default_memory(self) -> int:
        """Return the memory limit of a run that gives none, in bytes."""
        return available_memory(self.tuning.system_root) // 2
