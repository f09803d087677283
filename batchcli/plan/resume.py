"""--start-batch and --start-sample, which give the tail of the unbroken run."""

from collections.abc import Sequence

import numpy as np

from batchcli.core.errors import OptionError
from batchcli.core.messages import counted, flag
from batchcli.core.plan import Batches
from batchcli.core.split_roles import training_split


def start_batches(splits: Sequence[str | None], start: int) -> dict[str | None, int]:
    """Return the splits that the first epoch keeps, and where each starts. `start` counts in the training split."""
    resumed_split = training_split(splits)
    remaining_splits = splits[splits.index(resumed_split) :] if start else splits
    return {name: start if name == resumed_split else 0 for name in remaining_splits}


def epoch_name(epoch: int, split: str | None) -> str:
    return f"epoch {epoch} of {split}" if split else f"epoch {epoch}"


def check_start(batch: int, count: int, epoch: int, split: str | None, has_ranks: bool) -> None:
    """Refuse a --start-batch beyond the `count` batches that an epoch has."""
    if batch > count:
        raise OptionError(
            f"{flag('--start-batch', batch)} is past the end: there are {counted(count, 'batch', 'batches')} "
            f"in {epoch_name(epoch, split)}{' for each rank' if has_ranks else ''}"
        )


def check_start_sample(start: int, rows: int) -> None:
    """Refuse a --start-sample beyond the `rows` that an epoch has."""
    if start > rows:
        raise OptionError(
            f"{flag('--start-sample', start)} is past the end: the epoch has {counted(rows, 'row')}"
        )


def round_up_to_ranks(batches: int, ranks: int | None) -> int:
    """Return the number of the batch that follows so many, if it has to be one of rank 0."""
    return batches + -batches % (ranks or 1)


def skip_rows(batches: Batches, start: int, ranks: int | None) -> tuple[Batches, int]:
    """Return the batches without their first `start` rows, and the number of the first batch that is left."""
    check_start_sample(start, len(batches.rows))
    begun = int(batches.bounds.searchsorted(start))
    later_bounds = batches.bounds[batches.bounds.searchsorted(start, "right") :]
    return Batches(batches.rows[start:], np.append(0, later_bounds - start)), round_up_to_ranks(begun, ranks)
