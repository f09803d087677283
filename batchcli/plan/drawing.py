"""Drawing: which rows an epoch has, and in what order. A drawer knows nothing of how they are cut into batches.

To add a way to draw, write a subclass of `Drawer`, list it in `DRAWERS`, and choose it in `drawer_name`.
"""

import itertools
from collections.abc import Iterator

import numpy as np

from batchcli.core.arrays import Ints, Mask
from batchcli.core.errors import OptionError
from batchcli.core.messages import counted, flag
from batchcli.plan import DRAWERS, Say
from batchcli.plan.keys import Keys
from batchcli.plan.options import OrderOptions
from batchcli.plan.rng import Purpose, Rng, narrow_in_place, to_indices

# Drawing more earlier epochs than this, to get another library's stream to the right place, gets a note.
_QUICKLY_REPLAYED = 1000


class Drawer:
    """Draws one split's rows, epoch after epoch. This base class gives every row once, in the order of the keys."""

    def __init__(self, keys: Keys, options: OrderOptions, say: Say, usable: Mask | None = None) -> None:
        """`usable` says which rows may be in a batch, if --oversize leaves some out."""
        self.keys = keys
        self.options = options
        self.say = say
        self.usable = usable
        self.draws = self.count_draws()

    @staticmethod
    def most_draws(keys: Keys, options: OrderOptions) -> int | None:
        """Return an epoch's length, if the keys can make it longer than the table and the plan needs more memory."""
        return None

    def count_draws(self) -> int:
        """Return how many rows an epoch draws, or raise an error if the options can't be met."""
        return self.keys.rows

    def draw(self, rng: Rng) -> Ints:
        """Return one epoch's rows, in batchcli's own order."""
        return np.arange(self.keys.rows, dtype=np.int64)

    def draw_like_library(self, seed: int) -> Iterator[Ints]:
        """Yield each epoch's rows, in the order of the library that --rng names."""
        return itertools.repeat(np.arange(self.keys.rows, dtype=np.int64))

    def report(self, rows: Ints) -> None:
        """Note how many rows an epoch repeats or leaves out."""
        total = self.keys.rows
        if self.draws == total and not self.options.with_replacement:
            return
        distinct = int(np.count_nonzero(np.bincount(rows)))
        if distinct < len(rows):
            left_out = f"{total - distinct:,} are left out" if distinct < total else "none is left out"
            repeats = counted(len(rows) - distinct, "repeat")
            self.say(
                "draws", f"drew {len(rows):,} times from {counted(total, 'row')}, with {repeats}; {left_out}"
            )
        elif distinct < total:
            self.say("draws", f"sampled {distinct:,} of {total:,} rows")

    def epochs(self) -> Iterator[Ints]:
        """Yield each epoch's rows without end, from the first epoch that the options ask for."""
        options = self.options
        seed = options.seed or 0
        first = options.epoch_range.start
        if options.rng == "native":
            epochs: Iterator[Ints] = (self.draw(Rng(seed, epoch)) for epoch in itertools.count(first))
        else:
            if first > _QUICKLY_REPLAYED:
                self.say(
                    "replay", f"{flag('--rng', options.rng)} has to draw the {first:,} earlier epochs first"
                )
            epochs = self.draw_like_library(seed)
        # `map` holds no epoch's rows once it has handed them on.
        return map(self._keep_usable, epochs)

    def _keep_usable(self, rows: Ints) -> Ints:
        self.report(rows)
        return rows if self.usable is None else rows[self.usable[rows]]


class RandomDrawer(Drawer):
    """Draws a shuffle, or a sample in which all rows have equal chances."""

    def count_draws(self) -> int:
        return self.options.sample_count or self.keys.rows

    def draw(self, rng: Rng) -> Ints:
        """Without replacement, take the start of the epoch's shuffle, and of further ones if that is too short."""
        count = self.keys.rows
        if self.options.with_replacement:
            return to_indices(rng.words(Purpose.DRAW, self.draws), count)
        passes = -(-self.draws // count)
        if passes == 1:
            return narrow_in_place(rng.permutation(Purpose.SHUFFLE, count))[: self.draws]
        words = rng.words(Purpose.SHUFFLE, passes * count).reshape(passes, count)
        return np.argsort(words, axis=1, kind="stable").ravel()[: self.draws]

    def draw_like_library(self, seed: int) -> Iterator[Ints]:
        """Yield each epoch's rows in the order that the library of --rng would give them."""
        from batchcli.plan import foreign

        options = self.options
        count = self.keys.rows
        first = options.epoch_range.start
        if options.deals_rows:
            return foreign.distributed_shuffles(seed, count, first)
        if not options.resamples:
            return foreign.library_shuffles(options.rng, seed, count, first)
        return foreign.torch_epochs(
            seed,
            first,
            lambda twister: foreign.torch_random_rows(twister, count, self.draws, options.with_replacement),
        )


class DrawnBefore(Drawer):
    """Gives each epoch its own samples, in order. They were formed from rows that had been drawn for that epoch."""

    def epochs(self) -> Iterator[Ints]:
        assert self.keys.epochs is not None
        for epoch in itertools.count(self.options.epoch_range.start):
            start, stop = self.keys.epochs.searchsorted([epoch, epoch + 1])
            yield np.arange(start, stop, dtype=np.int64)


def make_drawer(keys: Keys, options: OrderOptions, say: Say, usable: Mask | None = None) -> Drawer:
    """Return the drawer that the options ask for. Rows that are not `usable` are left out of every epoch."""
    name = options.drawer_name if keys.rows else "sequential"
    drawer: Drawer = DRAWERS[name].load()(keys, options, say, usable)
    return drawer


def check_sample_count(rows: int, options: OrderOptions) -> None:
    """Refuse a random sample that would silently repeat rows. torch's RandomSampler repeats them by design."""
    sample_count = options.sample_count or 0
    may_repeat = options.with_replacement or options.rng == "torch"
    if options.drawer_name in ("random", "stratified") and not may_repeat and 0 < rows < sample_count:
        raise OptionError(
            f"{flag('--num-samples', sample_count)} asks for more than the {counted(rows, 'row')} that there are",
            f"{flag('--replacement')} lets rows repeat, and {flag('--epochs')} goes through them several times",
        )
