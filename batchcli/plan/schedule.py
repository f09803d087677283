"""Everything a run emits, in order."""

import secrets
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from batchcli.options import OrderOptions
from batchcli.plan.batches import Batches
from batchcli.plan.streams import shuffled
from batchcli.report import Reporter, counted


@dataclass(frozen=True)
class Plan:
    """Consecutive batches of one epoch, the first of them numbered `first_batch` of `total_batches`."""

    batches: Batches
    epoch: int
    total_batches: int
    first_batch: int = 0

    def cut(self, batches_each: int) -> Iterator["Plan"]:
        for start in range(0, len(self.batches), batches_each):
            piece = self.batches.between(start, min(start + batches_each, len(self.batches)))
            yield replace(self, batches=piece, first_batch=self.first_batch + start)


def settle_order(options: OrderOptions, reporter: Reporter) -> OrderOptions:
    """The options with nothing left open: the sampler is named, and a seed is there just if one is used."""
    if not options.is_random:
        return replace(options, sampler="sequential", seed=None)
    seed = options.seed
    if seed is None:
        seed = secrets.randbits(32)
        reporter.note(f"shuffling with seed {seed}; pass --seed {seed} to get this order again")
    return replace(options, sampler="random", shuffle=True, seed=seed)


def plans(row_count: int, options: OrderOptions, reporter: Reporter) -> Iterator[Plan]:
    """One plan an epoch, each computed only when it is asked for."""
    for epoch in range(options.epochs or 1):
        if options.seed is None:
            rows = np.arange(row_count, dtype=np.int64)
        else:
            rows = shuffled(options.seed, epoch, row_count)
        batches = Batches.of_size(rows, options.batch_size, options.drop_last)
        if epoch == 0 and len(batches.rows) < row_count:
            reporter.note(_dropped_note(row_count, batches, options))
        yield Plan(batches, epoch, len(batches))


def _dropped_note(row_count: int, batches: Batches, options: OrderOptions) -> str:
    dropped = counted(row_count - len(batches.rows), "row")
    if not len(batches):
        return (
            f"no batches: --drop-last leaves out all {dropped}, too few for --batch-size {options.batch_size}"
        )
    return f"--drop-last leaves out {dropped}" + (" in each epoch" if options.epochs else "")
