"""--start-batch and --start-sample give the tail of the unbroken run: what comes before is left out."""

from collections.abc import Sequence

from batchcli.core.errors import OptionError
from batchcli.core.messages import counted, flag
from batchcli.core.split_roles import training_split


def start_batches(splits: Sequence[str | None], batch: int) -> dict[str | None, int]:
    """The splits that the first epoch keeps, and where each starts. A start counts in the training split."""
    resumed = training_split(splits)
    kept = splits[splits.index(resumed) :] if batch else splits
    return {name: batch if name == resumed else 0 for name in kept}


def epoch_name(epoch: int, split: str | None) -> str:
    return f"epoch {epoch} of {split}" if split else f"epoch {epoch}"


def check_start(batch: int, count: int, epoch: int, split: str | None, has_ranks: bool) -> None:
    if batch > count:
        raise OptionError(
            f"{flag('--start-batch', batch)} is past the end: there are {counted(count, 'batch', 'batches')} "
            f"in {epoch_name(epoch, split)}{' for each rank' if has_ranks else ''}"
        )


def check_start_sample(start: int, rows: int) -> None:
    if start > rows:
        raise OptionError(
            f"{flag('--start-sample', start)} is past the end: the epoch has {counted(rows, 'row')}"
        )


def whole_rounds(batches: int, ranks: int | None) -> int:
    """After --start-sample, numbers go on from the batches before, and rank 0 comes first."""
    return batches + -batches % (ranks or 1)
