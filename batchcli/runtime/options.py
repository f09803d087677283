"""The Run options."""

import re
from dataclasses import dataclass, field
from fractions import Fraction

from batchcli.core.errors import OptionError
from batchcli.core.messages import flag, quoted
from batchcli.core.options import Options, Takes, option, settle_folder
from batchcli.core.tuning import Tuning
from batchcli.runtime.machine import available_cores, available_memory

LOCAL_CLUSTER = "local"
_SIZE = re.compile(r"([0-9]{1,18}(?:\.[0-9]{1,18})?) ?(?:([kmgt])(i?))?b?", re.IGNORECASE)


@dataclass(frozen=True)
class RunOptions(Options):
    """How the work is done. Nothing here changes a byte of the output."""

    heading = "Run options (they never change a byte of the output)"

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
    cluster: str | None = option("ADDRESS", "Run on Dask: a scheduler's tcp://HOST:PORT, or local. Needs -o.")
    overwrite: bool = option(
        None, "Replace the shards that an earlier run's manifest lists. Other files stay.", False
    )
    resume: bool = option(
        None, "Keep the shards that an interrupted run has finished, and write the rest.", False
    )
    fsync: bool = option(
        None, "Wait until the shards are on the disk, so that they survive a power loss.", False
    )
    dry_run: bool = option(
        None, "Check the input and say what would be written, but write nothing.", False, needs_all_rows=True
    )
    quiet: bool = option(None, "Show errors only.", False, short="-q")
    progress: bool | None = option(
        None, "Show a progress bar on stderr. Default: on a terminal, for long work."
    )
    tuning: Tuning = field(default_factory=Tuning)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.memory_bytes()
        settle_folder(self, "temp_dir")
        if self.temp_dir == "":
            raise OptionError(f"{flag('--temp-dir')} needs a folder, or a URL such as s3://bucket/folder")
        if self.cluster not in (None, LOCAL_CLUSTER) and not re.fullmatch(
            r"(?:[a-z]+://)?[^/\s]+:[0-9]{1,5}/?", self.cluster or ""
        ):
            raise OptionError(
                f"{flag('--cluster')} takes tcp://HOST:PORT or local, not {quoted(self.cluster)}"
            )

    def memory_bytes(self) -> int | None:
        if self.memory_limit is None:
            return None
        size = _SIZE.fullmatch(str(self.memory_limit).strip())
        if not size:
            raise OptionError(
                f"{flag('--memory-limit')} takes a size such as 512MB or 4GiB, not {quoted(self.memory_limit)}"
            )
        power = "kmgt".index(size[2].lower()) + 1 if size[2] else 0
        return int(Fraction(size[1]) * (1024 if size[3] else 1000) ** power)

    def cores(self) -> int:
        return available_cores(self.tuning.system_root)

    def default_memory(self) -> int:
        return available_memory(self.tuning.system_root) // 2
