"""One split's batches, epoch after epoch, from whichever sampler the options name."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from batchcli.core.arrays import Ints, Mask
from batchcli.core.errors import InputError, OptionError
from batchcli.core.messages import counted, quoted
from batchcli.core.plan import Batches
from batchcli.plan import foreign
from batchcli.plan.caps import Caps, bucketed_batches, by_group, packed
from batchcli.plan.classes import balanced_rows, stratified_batches
from batchcli.plan.draws import random_rows, weighted_rows
from batchcli.plan.keys import Keys
from batchcli.plan.options import RESAMPLERS, OrderOptions
from batchcli.plan.rng import Rng, in_order
from batchcli.plan.twister import Twister

Say = Callable[[str], None]

# A balanced epoch longer than both of these is a mistake, such as a column of ids for classes.
_LONGEST_BALANCED = 10_000_000
_MOST_BALANCED_PASSES = 100


def longest_balanced(rows: int) -> int:
    return max(_LONGEST_BALANCED, _MOST_BALANCED_PASSES * rows)


class Sampling:
    """`say` gets a note for each row that is left out or repeated."""

    def __init__(self, keys: Keys, options: OrderOptions, say: Say) -> None:
        self._keys, self._options, self._say = keys, options, say
        self._sampler = options.sampler_name
        self._replacement = self._sampler != "random" if options.replacement is None else options.replacement
        self.caps = Caps(options.row_cap, options.max_tokens, options.budget == "padded", keys.lengths)
        self._draws = self._count_draws() if keys.rows else 0
        self._fits = self._check_oversize() if keys.rows else None

    def epochs(self) -> Iterator[Batches]:
        """From the first epoch that the options ask for."""
        options, size = self._options, self.caps.rows
        orders = self.orders()
        for epoch in options.epoch_range:
            if not self._keys.rows:
                yield Batches.of_size(np.empty(0, np.int64), 1)
                continue
            rng = Rng(options.seed, epoch) if options.shuffle and options.seed is not None else None
            batches, count = self._batches(orders, rng)
            if options.drop_last and size:
                batches = batches.without_short_last(size)
                self.report_short(count, len(batches.rows))
            yield batches

    def report_short(self, count: int, kept: int) -> None:
        if not kept and count:
            self._say(
                f"no batches: --drop-last leaves out all {counted(count, 'row')}, "
                f"too few for --batch-size {self.caps.rows}"
            )
        elif kept < count:
            self._say(f"--drop-last leaves out {counted(count - kept, 'row')}")

    def _batches(self, orders: Iterator[Ints], rng: Rng | None) -> tuple[Batches, int]:
        """Also how many rows they have before --drop-last."""
        keys, caps = self._keys, self.caps
        if self._sampler == "stratified":
            assert keys.classes and caps.rows
            return stratified_batches(keys.classes, caps.rows, rng), keys.rows
        if self._sampler == "grouped":
            assert keys.groups
            units = by_group(keys.groups, rng)
            if self._fits is not None:
                units = units.take(np.flatnonzero(self._fits[units.rows[units.bounds[:-1]]]))
            return packed(units, caps), len(units.rows)
        rows = in_order(rng, keys.rows) if self._sampler == "bucketed" else next(orders)
        rows = rows if self._fits is None else rows[self._fits[rows]]
        if self._sampler == "bucketed":
            # The rows to drop are chosen before sorting, or they would always be the longest.
            kept = len(rows) - (len(rows) % caps.rows if self._options.drop_last and caps.rows else 0)
            return bucketed_batches(rows[:kept], caps, rng), len(rows)
        if caps.tokens is None and caps.rows:
            return Batches.of_size(rows, caps.rows), len(rows)
        return packed(Batches.of_size(rows, 1), caps), len(rows)

    def orders(self) -> Iterator[Ints]:
        """Each epoch's rows, for the samplers that draw rows and leave the cutting to others."""
        for rows in self._drawn():
            if self._draws != self._keys.rows or (self._sampler in RESAMPLERS and self._replacement):
                self._report_draws(rows)
            yield rows

    def _drawn(self) -> Iterator[Ints]:
        keys, options, count = self._keys, self._options, self._keys.rows
        first, how = options.epoch_range.start, (self._draws, self._replacement)
        if self._sampler == "sequential" or options.seed is None:
            return itertools.repeat(in_order(None, count))
        weights = keys.weights if self._sampler == "weighted" else None
        if options.rng == "native":
            rngs = (Rng(options.seed, epoch) for epoch in itertools.count(first))
            if self._sampler == "balanced" and keys.classes:
                return (balanced_rows(keys.classes, self._draws, self.caps.rows or 1, it) for it in rngs)
            return (
                random_rows(count, *how, it) if weights is None else weighted_rows(weights, *how, it)
                for it in rngs
            )
        if options.rng == "torch" and options.world_size:
            return foreign.distributed_shuffles(options.seed, count, first)
        if weights is None and not (self._replacement or options.num_samples):
            return foreign.shuffles(options.rng, options.seed, count, first)
        twister = Twister.like_torch(options.seed)
        passes = (
            foreign.torch_random_rows(twister, count, *how)
            if weights is None
            else foreign.torch_weighted_rows(twister, weights, *how)
            for _ in itertools.count()
        )
        return itertools.islice(passes, first, None)

    def _report_draws(self, rows: Ints) -> None:
        seen = int(np.count_nonzero(np.bincount(rows)))
        if seen < max(len(rows), self._keys.rows):
            self._say(
                f"the {self._sampler} sampler draws {counted(len(rows), 'row')}, "
                f"with {counted(len(rows) - seen, 'repeat')} and "
                f"{counted(self._keys.rows - seen, 'row')} left out; "
                "--num-samples and --replacement/--no-replacement change that"
            )

    def _count_draws(self) -> int:
        keys, wanted = self._keys, self._options.num_samples
        if self._sampler == "weighted" and keys.weights is not None:
            most = int(np.count_nonzero(keys.weights))
            if not most:
                raise InputError(
                    f"--weights: every weight in {quoted(self._options.weights)} is 0, so no row can be drawn"
                )
            if self._replacement:
                return wanted or keys.rows
            if (wanted or 0) > most:
                why = ": the others have weight 0" if most < keys.rows else ""
                raise InputError(
                    f"only {counted(most, 'row')} can be drawn without replacement, not {wanted:,}{why}"
                )
            if (wanted or most) == most:
                self._say(
                    "every row with a weight is drawn once, so the weights change the order but not the "
                    "mix; --replacement changes that"
                )
            return wanted or most
        if self._sampler == "balanced" and keys.classes:
            return self._count_balanced_draws(keys.classes.sizes)
        return wanted or keys.rows

    def _count_balanced_draws(self, sizes: Ints) -> int:
        wanted = self._options.num_samples
        if not self._replacement:
            most = len(sizes) * int(sizes.min())
            if (wanted or 0) > most:
                raise OptionError(
                    f"--no-replacement can't balance {wanted:,} rows: the smallest class has {sizes.min():,}, "
                    f"which allows {most:,}; lower --num-samples, or let rows repeat"
                )
            return wanted or most
        everything = len(sizes) * int(sizes.max())
        if not wanted and everything > longest_balanced(self._keys.rows):
            raise OptionError(
                f"balancing {counted(len(sizes), 'class', 'classes')} takes {everything:,} draws to see every row; "
                "check the class column, or set the epoch's length with --num-samples"
            )
        return wanted or everything

    def _check_oversize(self) -> Mask | None:
        """Applies --oversize to rows or groups that exceed a cap alone. Returns which rows stay, if not all."""
        keys, caps, rule = self._keys, self.caps, self._options.oversize
        groups = keys.groups if self._sampler == "grouped" else None
        if not groups and caps.tokens is None:
            return None
        units = by_group(groups, None) if groups else Batches.of_size(in_order(None, keys.rows), 1)
        oversize = units.take(np.flatnonzero(caps.exceeded_by(units)))
        if not len(oversize):
            return None
        row, rows = int(oversize.rows[0]), int(oversize.sizes[0])
        name = (
            f"group {quoted(groups.name_of(int(groups.codes[row])))}" if groups else f"row {keys.row_id(row)}"
        )
        if caps.rows and rows > caps.rows:
            example = f"{name} has {counted(rows, 'row')}, more than --batch-size {caps.rows}"
        else:
            tokens = int(caps.tokens_in(oversize)[0])
            example = f"{name} has {counted(tokens, 'token')}, more than --max-tokens {caps.tokens}"
        how_many = counted(len(oversize), "group" if groups else "row")
        if rule == "error":
            raise InputError(
                f"{example} ({how_many} in all); --oversize alone gives each its own batch, and drop leaves them out"
            )
        if rule == "alone":
            self._say(
                f"--oversize alone lets {how_many} exceed the cap, each in a batch of its own: {example}"
            )
            return None
        self._say(f"--oversize drop leaves out {counted(len(oversize.rows), 'row')}: {example}")
        fits = np.ones(keys.rows, np.bool_)
        fits[oversize.rows] = False
        return fits
