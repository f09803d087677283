"""The drawers that go by a column: in proportion to weights, with equal classes, or with the classes' own shares."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchcli.core.arrays import Floats, Ints, bounds_of, index_type, positions_within, sort_by_code
from batchcli.core.errors import InputError, OptionError
from batchcli.core.messages import counted, flag, quoted
from batchcli.plan.drawing import Drawer
from batchcli.plan.keys import Categories, Keys
from batchcli.plan.options import OrderOptions
from batchcli.plan.rng import Purpose, Rng, Words, search_sorted, stable_argsort, to_sort_keys, to_uniform

# A balanced epoch that is longer than both of these is a mistake, such as a column of ids for classes.
_LONGEST_EPOCH = 10_000_000
_MOST_PASSES = 100
_BLOCK = 1 << 15


def pick_by_weight(weights: Floats, words: Words) -> Ints:
    """Return a position for each random word, with chances in proportion to the weights, which are above 0."""
    # Scaling keeps huge weights from overflowing their sum.
    running = np.cumsum(weights / weights.max())
    found = search_sorted(running, to_uniform(words) * running[-1], "right")
    return np.minimum(found, len(weights) - 1)


def race_by_weight(weights: Floats, words: Words) -> Words:
    """Return sort keys that put the rows in the order of weighted draws without replacement.

    Each row runs an exponential race at the speed of its weight, and its key is its finishing time.
    """
    with np.errstate(divide="ignore"):
        times = np.log(-np.log1p(-to_uniform(words)))
        times -= np.log(weights)
    return to_sort_keys(times)


class WeightedDrawer(Drawer):
    """Draws rows in proportion to the column of --weights."""

    @property
    def _weights(self) -> Floats:
        assert self.keys.weights is not None
        return self.keys.weights

    def count_draws(self) -> int:
        drawable = int(np.count_nonzero(self._weights))
        if not drawable:
            column = quoted(self.options.weights)
            raise InputError(f"{flag('--weights')}: every weight in {column} is 0, so no row can be drawn")
        if self.options.with_replacement:
            return self.options.sample_count or self.keys.rows
        sample_count = self.options.sample_count or drawable
        if sample_count > drawable:
            why = ": the others have weight 0" if drawable < self.keys.rows else ""
            raise InputError(
                f"only {counted(drawable, 'row')} can be drawn without replacement, not {sample_count:,}{why}"
            )
        if sample_count == drawable:
            self.say(
                "weights",
                "every row with a weight is drawn once, so the weights change the order but not the "
                f"mix; {flag('--replacement')} changes that",
            )
        return sample_count

    def draw(self, rng: Rng) -> Ints:
        candidates = np.flatnonzero(self._weights)
        weights = self._weights[candidates]
        if self.options.with_replacement:
            return candidates[pick_by_weight(weights, rng.words(Purpose.DRAW, self.draws))]
        finishing_times = race_by_weight(weights, rng.words(Purpose.DRAW, len(candidates)))
        return candidates[stable_argsort(finishing_times)[: self.draws]]

    def draw_like_library(self, seed: int) -> Iterator[Ints]:
        from batchcli.plan.foreign import Twister, torch_epochs, torch_weighted_rows

        def draw_epoch(twister: Twister) -> Ints:
            return torch_weighted_rows(twister, self._weights, self.draws, self.options.with_replacement)

        return torch_epochs(seed, self.options.epoch_range.start, draw_epoch)


class StratifiedDrawer(Drawer):
    """Draws a random sample in which each class has its share of the table, rounded up or down."""

    def count_draws(self) -> int:
        return self.options.sample_count or self.keys.rows

    def draw(self, rng: Rng) -> Ints:
        """Draw from each class its share of the epoch's rows, and shuffle them together."""
        from batchcli.plan.shares import class_counts

        classes = self.keys.classes
        assert classes
        sizes = classes.sizes
        # The epoch is some whole passes over the rows, and a part of one that the classes share by their sizes.
        passes, part = divmod(self.draws, self.keys.rows)
        counts = passes * sizes + class_counts(sizes, np.array([part, self.keys.rows - part]), rng)[:, 0]
        if self.options.with_replacement:
            words = rng.words(Purpose.DRAW, self.draws)
            places = (words % np.repeat(sizes, counts).astype(np.uint64)).astype(np.int64)
        else:
            places = positions_within(counts)
        shuffled_by_class = sort_by_code(classes.codes, rng.permutation(Purpose.SHUFFLE, self.keys.rows))
        rows: Ints = shuffled_by_class[np.repeat(bounds_of(sizes)[:-1], counts) + places]
        return rows[rng.permutation(Purpose.CLASSES, self.draws)]


class BalancedDrawer(Drawer):
    """Draws the classes in turns, so that each batch has equally many rows of each.

    Each class goes through one shuffle of its rows after another.
    """

    @staticmethod
    def most_draws(keys: Keys, options: OrderOptions) -> int | None:
        return _draws_to_see_all(keys) if options.num_samples is None and options.with_replacement else None

    def count_draws(self) -> int:
        assert self.keys.classes
        sizes = self.keys.classes.sizes
        sample_count = self.options.sample_count
        if not self.options.with_replacement:
            most = len(sizes) * int(sizes.min())
            if (sample_count or 0) > most:
                raise OptionError(
                    f"{flag('--no-replacement')} can't balance {sample_count:,} rows: the smallest class has "
                    f"{sizes.min():,}, which allows {most:,}; lower {flag('--num-samples')}, or let rows repeat"
                )
            return sample_count or most
        if sample_count:
            return sample_count
        if reasonable_draws := _draws_to_see_all(self.keys):
            return reasonable_draws
        raise OptionError(
            f"balancing {counted(len(sizes), 'class', 'classes')} takes {len(sizes) * int(sizes.max()):,} draws to "
            f"see every row; check the class column, or set the epoch's length with {flag('--num-samples')}"
        )

    def draw(self, rng: Rng) -> Ints:
        """Return the epoch's rows in rounds. Each round has one row of every class."""
        classes = self.keys.classes
        assert classes
        sizes = classes.sizes
        round_count = -(-self.draws // classes.count)
        # Each class gets enough whole shuffles of its rows to last for all rounds.
        bounds = bounds_of(-(-round_count // sizes) * sizes)
        shuffles = _shuffle_each_class(classes, bounds, rng.stream(Purpose.SHUFFLE))
        # The order of the classes is drawn anew only where a round ends with a batch, which keeps batches balanced.
        batch_size = self.options.row_cap or 1
        rounds_per_order = batch_size // math.gcd(batch_size, classes.count)
        rounds_per_block = rounds_per_order * max(1, _BLOCK // (rounds_per_order * classes.count))
        stream = rng.stream(Purpose.CLASSES)
        rows = np.empty((round_count, classes.count), np.int64)
        for start in range(0, round_count, rounds_per_block):
            rounds = np.arange(min(rounds_per_block, round_count - start))
            sort_keys = stream.random_raw(-(-len(rounds) // rounds_per_order) * classes.count).reshape(
                -1, classes.count
            )
            class_starts = bounds[np.argsort(sort_keys, axis=1, kind="stable")]
            rows[start : start + rounds_per_block] = shuffles[
                start + rounds[:, None] + class_starts[rounds // rounds_per_order]
            ]
        return rows.ravel()[: self.draws]


def _draws_to_see_all(keys: Keys) -> int | None:
    """Return an epoch's length if each class is drawn as often as the largest, or None if that is absurdly long."""
    assert keys.classes
    draws = keys.classes.count * int(keys.classes.sizes.max(initial=0))
    return draws if draws <= max(_LONGEST_EPOCH, _MOST_PASSES * keys.rows) else None


def _shuffle_each_class(classes: Categories, bounds: Ints, stream: np.random.BitGenerator) -> NDArray[Any]:
    """Return an array that holds, between each class's `bounds`, one shuffle of its rows after another.

    It is filled in blocks, so that it takes little more memory than the result.
    """
    sizes = classes.sizes
    dtype = index_type(len(classes.codes))
    by_class = sort_by_code(classes.codes).astype(dtype)
    class_starts = bounds_of(sizes)
    shuffles = np.empty(bounds[-1], dtype)
    start = 0
    while start < len(shuffles):
        slots = np.arange(start, min(start + _BLOCK, len(shuffles)))
        class_of_slot = bounds.searchsorted(slots, "right") - 1
        place_in_shuffle = (slots - bounds[class_of_slot]) % sizes[class_of_slot]
        shuffle_ends = np.flatnonzero(place_in_shuffle == sizes[class_of_slot] - 1)
        if len(shuffle_ends):
            # All the shuffles that end within the block are made by one sort.
            words = stream.random_raw(shuffle_ends[-1] + 1)
            order = sort_by_code(slots - place_in_shuffle - start, stable_argsort(words))
            shuffled = by_class[(class_starts[class_of_slot] + place_in_shuffle)[order]]
        else:
            # This class has more rows than a block, so one whole shuffle of it is made at once.
            large_class = class_of_slot[0]
            order = stable_argsort(stream.random_raw(sizes[large_class]))
            shuffled = by_class[class_starts[large_class] :][order]
        shuffles[start : start + len(shuffled)] = shuffled
        start += len(shuffled)
    return shuffles
