"""The Run options."""

from dataclasses import dataclass

from batchcli.options.checks import check_range


@dataclass(frozen=True)
class RunOptions:
    """How the work is done. Nothing here changes a byte of the output."""

    num_workers: int | None = None
    overwrite: bool = False
    dry_run: bool = False
    quiet: bool = False
    progress: bool | None = None

    def __post_init__(self) -> None:
        # As in PyTorch, 0 means that the main thread does the work.
        check_range("--num-workers", self.num_workers, 0, 1024)
