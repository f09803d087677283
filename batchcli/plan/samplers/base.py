"""What all samplers share. By itself, it is the sequential one."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from batchcli.core.arrays import Ints, Mask
from batchcli.core.errors import OptionError
from batchcli.core.messages import counted, flag, quoted
from batchcli.core.plan import Batches
from batchcli.plan.caps import Caps, by_group
from batchcli.plan.keys import Categories, Keys
from batchcli.plan.notes import Notice, Say
from batchcli.plan.options import OrderOptions
from batchcli.plan.oversize import Oversize
from batchcli.plan.resume import check_start_sample, whole_rounds
from batchcli.plan.rng import Rng, in_order

_QUICKLY_REPLAYED = 1000


class Sampling:
    """One split's batches, epoch after epoch. A sampler draws rows in `draw`, or makes whole batches in `batches`."""

    # What evening out the ranks must keep whole, and mixed.
    whole_groups: Categories | None = None
    mixed_classes: Categories | None = None

    def __init__(self, keys: Keys, options: OrderOptions, say: Say) -> None:
        self.keys, self.options, self.say = keys, options, say
        self.first_batch = 0  # over all ranks, once an epoch is `resumed`
        self.caps = Caps.of(options, keys)
        self.draws = self.count_draws() if keys.rows else 0
        self.fits = self._fitting() if keys.rows else None
        self._mixture = None
        if options.mix and keys.rows:
            from batchcli.plan.mixture import Mixture

            self._mixture = Mixture(keys, self.fits, self.caps.lengths, options, say)

    @staticmethod
    def most_draws(keys: Keys, options: OrderOptions) -> int | None:
        """Where the keys can make an epoch longer than the table, so that its plan needs more room."""
        return None

    def count_draws(self) -> int:
        return self.options.num_samples or self.keys.rows

    def draw(self, rng: Rng) -> Ints:
        """An epoch's rows, in the native order."""
        return in_order(rng if self.options.shuffle else None, self.keys.rows)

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
        start, is_partitioned = options.start_sample, self.caps.partitions is not None
        is_cut_anew = options.sampler_kind.orders_rows and not (self.caps.count or is_partitioned)
        for epoch in options.epoch_range:
            if not self.keys.rows:
                yield self.resumed(self.caps.cut(np.empty(0, np.int64)))
                continue
            if self.caps.bytes:
                self.caps = replace(self.caps, bytes=replace(self.caps.bytes, epoch=epoch))
            shuffle = Rng(options.seed, epoch) if options.shuffle and options.seed is not None else None
            batches, count = self.batches(orders, shuffle)
            if start and is_cut_anew:
                rest, caps = self.resumed(batches).rows, self.caps
                caps = replace(caps, bytes=caps.bytes and replace(caps.bytes, first_batch=self.first_batch))
                batches, count = caps.cut(rest), len(rest)
            if options.drop_last and size:
                batches = (
                    batches.take(np.flatnonzero(batches.sizes == size))
                    if is_partitioned
                    else batches.without_short_last(size)
                )
                report_short(count, len(batches.rows), size, self.say)
            if start and not is_cut_anew:
                self._check_break(batches, start)
                batches = self.resumed(batches)
            start = None
            yield batches

    def resumed(self, batches: Batches) -> Batches:
        """What --start-sample leaves of an epoch that has not yet been evened out."""
        start = self.options.start_sample or 0
        check_start_sample(start, len(batches.rows))
        done = int(batches.bounds.searchsorted(start))
        self.first_batch = whole_rounds(done, self.options.world_size)
        later = batches.bounds[batches.bounds.searchsorted(start, "right") :]
        return Batches(batches.rows[start:], np.append(0, later - start))

    def _check_break(self, batches: Batches, start: int) -> None:
        """Only evening out the ranks ends a batch early, so a break inside one hints at other options."""
        if start >= len(batches.rows) or start in batches.bounds:
            return
        inside, groups = f"{flag('--start-sample', start)} lies inside a batch", self.whole_groups
        way_out = "count the rows of whole batches, and keep the options that made them"
        if groups and len(set(groups.codes[batches.rows[start - 1 : start + 1]])) == 1:
            raise OptionError(f"{inside}, and inside a group", way_out)
        if self.mixed_classes:
            raise OptionError(
                f"{inside}, whose rows the earlier run may have taken in another order",
                f"{way_out}, or use {flag('--start-batch')} with the same {flag('--world-size')}",
            )
        if not (groups or self.options.sampler_kind.orders_rows):
            self.say(
                Notice.RESUMED,
                f"{inside}; the {self.options.sampler_name} sampler repeats its order only with the same batch size, "
                "and N counts source rows",
            )

    def orders(self) -> Iterator[Ints]:
        """Each epoch's rows, for the samplers that draw rows and leave the cutting to others."""
        options, seed = self.options, self.options.seed or 0
        if self._mixture:
            yield from map(self._mixture.draw, options.epoch_range)
            return
        if options.rng != "native" and (earlier := options.epoch_range.start) > _QUICKLY_REPLAYED:
            self.say(
                Notice.REPLAY,
                f"{flag('--rng', options.rng)} has to draw the {earlier:,} earlier epochs first",
            )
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
        if self.options.oversize == "truncate":
            assert keys.lengths is not None and self.caps.tokens
            self.caps = replace(self.caps, lengths=np.minimum(keys.lengths, self.caps.tokens))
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
