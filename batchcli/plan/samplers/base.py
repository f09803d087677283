"""What all samplers share. By itself, it is the sequential one."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from batchcli.core.arrays import Ints, Mask
from batchcli.core.messages import counted, flag, quoted
from batchcli.core.plan import Batches
from batchcli.plan.caps import Caps, by_group
from batchcli.plan.keys import Categories, Keys
from batchcli.plan.notes import Notice, Say
from batchcli.plan.options import OrderOptions
from batchcli.plan.oversize import Oversize
from batchcli.plan.rng import Rng, in_order


class Sampling:
    """One split's batches, epoch after epoch. A sampler draws rows in `draw`, or makes whole batches in `batches`."""

    # What evening out the ranks must keep whole, and mixed.
    whole_groups: Categories | None = None
    mixed_classes: Categories | None = None

    def __init__(self, keys: Keys, options: OrderOptions, say: Say) -> None:
        self.keys, self.options, self.say = keys, options, say
        self.caps = Caps.of(options, keys)
        self.draws = self.count_draws() if keys.rows else 0
        self.fits = self._fitting() if keys.rows else None

    @staticmethod
    def most_draws(keys: Keys, options: OrderOptions) -> int | None:
        """Where the keys can make an epoch longer than the table, so that its plan needs more room."""
        return None

    def count_draws(self) -> int:
        return self.options.num_samples or self.keys.rows

    def draw(self, rng: Rng) -> Ints:
        """An epoch's rows, in the native order."""
        return in_order(None, self.keys.rows)

    def foreign_draws(self, seed: int) -> Iterator[Ints]:
        """Each epoch's rows under --rng."""
        return itertools.repeat(in_order(None, self.keys.rows))

    def batches(self, orders: Iterator[Ints], shuffle: Rng | None) -> tuple[Batches, int]:
        """The next epoch's, and how many rows they have before --drop-last."""
        rows = self.only_fitting(next(orders))
        return self.caps.cut(rows), len(rows)

    def only_fitting(self, rows: Ints) -> Ints:
        return rows if self.fits is None else rows[self.fits[rows]]

    def epochs(self) -> Iterator[Batches]:
        """From the first epoch that the options ask for."""
        options, size, orders = self.options, self.caps.rows, self.orders()
        for epoch in options.epoch_range:
            if not self.keys.rows:
                yield self.caps.cut(np.empty(0, np.int64))
                continue
            if self.caps.bytes:
                self.caps = replace(self.caps, bytes=replace(self.caps.bytes, epoch=epoch))
            shuffle = Rng(options.seed, epoch) if options.shuffle and options.seed is not None else None
            batches, count = self.batches(orders, shuffle)
            if options.drop_last and size:
                is_partitioned = self.caps.partitions is not None
                batches = (
                    batches.take(np.flatnonzero(batches.sizes == size))
                    if is_partitioned
                    else batches.without_short_last(size)
                )
                report_short(count, len(batches.rows), size, self.say)
            yield batches

    def orders(self) -> Iterator[Ints]:
        """Each epoch's rows, for the samplers that draw rows and leave the cutting to others."""
        options, seed = self.options, self.options.seed or 0
        native = (self.draw(Rng(seed, epoch)) for epoch in itertools.count(options.epoch_range.start))
        for rows in native if options.rng == "native" else self.foreign_draws(seed):
            if self.draws != self.keys.rows or options.with_replacement:
                self._report_draws(rows)
            yield rows

    def _report_draws(self, rows: Ints) -> None:
        seen = int(np.count_nonzero(np.bincount(rows)))
        if seen < max(len(rows), self.keys.rows):
            self.say(
                Notice.DRAWS,
                f"the {self.options.sampler_name} sampler draws {counted(len(rows), 'row')}, "
                f"with {counted(len(rows) - seen, 'repeat')} and {counted(self.keys.rows - seen, 'row')} left out; "
                f"{flag('--num-samples')} and {flag('--replacement')}/{flag('--no-replacement')} change that",
            )

    def _fitting(self) -> Mask | None:
        keys, groups = self.keys, self.whole_groups
        if not (groups or self.caps.tokens or self.caps.bytes):
            return None

        def name_of(row: int) -> str:
            return (
                f"group {quoted(groups.name_of(int(groups.codes[row])))}"
                if groups
                else f"row {keys.row_id(row)}"
            )

        oversize = Oversize(self.options.oversize, "group" if groups else "row")
        units = by_group(groups, None) if groups else Batches.of_size(in_order(None, keys.rows), 1)
        fits = oversize.fitting(units, self.caps, name_of, are_all=True)
        oversize.report(self.say)
        return fits


def sampling(keys: Keys, options: OrderOptions, say: Say) -> Sampling:
    found: Sampling = options.sampler_kind.load()(keys, options, say)
    return found


def report_short(count: int, kept: int, size: int, say: Say) -> None:
    if not kept and count:
        say(
            Notice.NO_BATCHES,
            f"no batches: {flag('--drop-last')} leaves out all {counted(count, 'row')}, "
            f"too few for {flag('--batch-size', size)}",
        )
    elif kept < count:
        say(Notice.DROP_LAST, f"{flag('--drop-last')} leaves out {counted(count - kept, 'row')}")
