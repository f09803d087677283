"""The Run options."""

import re
from dataclasses import dataclass, field

from batchcli.core.errors import OptionError
from batchcli.core.messages import flag, quoted
from batchcli.core.options import Options, Takes, option, settle_place, size_in_bytes
from batchcli.core.tuning import Tuning
from batchcli.runtime.machine import available_cores, available_memory

LOCAL_CLUSTER = "local"


@dataclass(frozen=True)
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
    )
    temp_dir: str | None = option(
        "DIR", "Where spill files go. Default: TMPDIR, or with --cluster, beside the shards.", is_path=True
    )
    cluster: str | None = option(
        "ADDRESS", "Run on Dask: a scheduler's tcp://HOST:PORT, or local. Needs -o or -O."
    )
    overwrite: bool = option(
        None,
        "Replace what an earlier run wrote with -O, -o, --manifest or --rejects. Other files stay.",
        False,
    )
    resume: bool = option(
        None, "Keep the shards that an interrupted run has finished, and write the rest.", False
    )
    fsync: bool = option(
        None, "Wait until the files are on the disk, so that they survive a power loss.", False
    )
    dry_run: bool = option(
        None, "Check the input and say what would be written, but write nothing.", False, needs_all_rows=True
    )
    quiet: bool = option(None, "Show only warnings and errors.", False, short="-q")
    progress: bool | None = option(
        None, "Show a progress bar on stderr. Default: on a terminal, for long work."
    )
    tuning: Tuning = field(default_factory=Tuning)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.memory_bytes()
        settle_place(self, "temp_dir")
        if self.temp_dir == "":
            raise OptionError(f"{flag('--temp-dir')} needs a folder, or a URL such as s3://bucket/folder")
        if self.cluster not in (None, LOCAL_CLUSTER) and not re.fullmatch(
            r"(?:[a-z]+://)?[^/\s]+:[0-9]{1,5}/?", self.cluster or ""
        ):
            raise OptionError(
                f"{flag('--cluster')} takes tcp://HOST:PORT or local, not {quoted(self.cluster)}"
            )

    def memory_bytes(self) -> int | None:
        return size_in_bytes(flag("--memory-limit"), self.memory_limit)

    def limit(self) -> int:
        return self.default_memory() if (given := self.memory_bytes()) is None else given

    def cores(self) -> int:
        return available_cores(self.tuning.system_root)

    def default_memory(self) -> int:
        return available_memory(self.tuning.system_root) // 2
