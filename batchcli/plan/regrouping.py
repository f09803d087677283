"""The cutters that regroup the drawn rows by a column: with the class mix, with whole groups, or by length."""

import math
from dataclasses import replace

import numpy as np

from batchcli.core.arrays import Ints, bounds_of, positions_within, sort_by_code
from batchcli.core.errors import InputError
from batchcli.core.messages import counted, flag, quoted
from batchcli.core.plan import Batches
from batchcli.plan import Say
from batchcli.plan.cutting import Cutter, divide_equally
from batchcli.plan.keys import Categories, Keys
from batchcli.plan.options import OrderOptions
from batchcli.plan.rng import Purpose, Rng, permute

# An extra cut must save at least this many tokens of padding to be worth one more batch.
_LEAST_SAVING = 64
_MOST_EXTRA_CUTS = 64


class StratifiedCutter(Cutter):
    """Gives each batch each class's share of the drawn rows, or of its partition's, rounded up or down."""

    def __init__(self, keys: Keys, options: OrderOptions, say: Say) -> None:
        super().__init__(keys, options, say)
        self.mixed_classes = keys.classes

    def cut(self, rows: Ints, rng: Rng | None) -> Batches:
        """Cut the rows into batches that each have the mix of classes. Each partition is cut by itself."""
        count = self.limits.count
        partitions = self.limits.partitions
        if partitions is None:
            return self._stratify(rows, count, rng)
        rows = sort_by_code(partitions, rows)
        parts = np.split(rows, np.flatnonzero(np.diff(partitions[rows])) + 1)
        batches = [self._stratify(part, min(count, len(part)) if count else None, rng) for part in parts]
        sizes = np.concatenate([part.sizes for part in batches])
        return Batches(np.concatenate([part.rows for part in batches]), bounds_of(sizes))

    def _stratify(self, rows: Ints, count: int | None, rng: Rng | None) -> Batches:
        """Deal the rows, class by class, to `count` equal batches, or else to batches of the limits' size."""
        assert self.mixed_classes
        codes = self.mixed_classes.codes[rows]
        if count:
            bounds = divide_equally(len(rows), count)
            batch_of_slot = np.arange(len(rows)) % count
        else:
            size = self.limits.rows or len(rows)
            bounds = Batches.of_size(rows, size).bounds
            batch_of_slot = _deal_to_batches(np.bincount(codes), size, rng)
        batch_of_row = np.empty(len(rows), np.int64)
        batch_of_row[sort_by_code(codes)] = batch_of_slot
        return Batches(rows[sort_by_code(batch_of_row)], bounds)


def _deal_to_batches(class_sizes: Ints, size: int, rng: Rng | None) -> Ints:
    """Return the batch of each row, for rows that are sorted by class.

    The short last batch takes its share of each class first. The other rows are dealt round the full batches.
    """
    total = int(class_sizes.sum())
    full_batches, short_size = divmod(total, size)
    offset = total // 2 if rng is None else int(rng.words(Purpose.CLASSES, 1)[0]) % total
    in_short_batch = np.diff((bounds_of(class_sizes) * short_size + offset) // total)
    is_dealt = positions_within(class_sizes) < np.repeat(class_sizes - in_short_batch, class_sizes)
    batch_of_slot = np.full(total, full_batches)
    if full_batches:
        batch_of_slot[is_dealt] = np.tile(_order_dealing(full_batches, rng), size)
    if rng is None:
        # Sorting the batch numbers within each class keeps that class's rows in the order of the source.
        class_of_slot = np.repeat(np.arange(len(class_sizes)), class_sizes)
        batch_of_slot = np.sort(class_of_slot * (full_batches + 1) + batch_of_slot) % (full_batches + 1)
    return batch_of_slot


def _order_dealing(batches: int, rng: Rng | None) -> Ints:
    """Return the order in which batches are dealt rows. Without `rng`, golden-ratio steps spread a rare class."""
    if rng is not None:
        return rng.permutation(Purpose.BATCHES, batches)
    step = max(1, batches * 618 // 1000)
    while math.gcd(step, batches) > 1:
        step += 1
    return np.arange(batches, dtype=np.int64) * step % batches


class GroupedCutter(Cutter):
    """Puts all the drawn rows of a group into one batch."""

    whole_groups: Categories

    def __init__(self, keys: Keys, options: OrderOptions, say: Say) -> None:
        super().__init__(keys, options, say)
        assert keys.groups
        self.whole_groups = keys.groups

    def _list_units(self) -> Batches:
        return Batches(sort_by_code(self.whole_groups.codes), bounds_of(self.whole_groups.sizes))

    def _name_unit(self, row: int) -> str:
        return f"group {quoted(self.whole_groups.name_of(int(self.whole_groups.codes[row])))}"

    def cut(self, rows: Ints, rng: Rng | None) -> Batches:
        units = self._collect_groups(rows, rng)
        if self.limits.partitions is not None:
            units = self._sort_by_partition(units, self.limits.partitions)
        if self.options.resamples and self.options.oversize in ("error", "drop"):
            units = self._divide_overgrown(units)
        return self.limits.fill(units)

    def _collect_groups(self, rows: Ints, rng: Rng | None) -> Batches:
        """Return each group's drawn rows as a batch of their own, with the groups shuffled if there is an `rng`."""
        groups = self.whole_groups
        # A sample has used the stream of shuffles already.
        purpose = Purpose.BATCHES if self.options.resamples else Purpose.SHUFFLE
        place_of_group = np.empty(groups.count, np.int64)
        place_of_group[permute(rng, purpose, groups.count)] = np.arange(groups.count)
        # Without resampling or --oversize drop, the rows are 0, 1, 2..., and looking them up would only cost time.
        are_all = not self.options.resamples and len(rows) == self.keys.rows
        places = place_of_group[groups.codes if are_all else groups.codes[rows]]
        sizes = np.bincount(places)
        order = sort_by_code(places)
        return Batches(order if are_all else rows[order], bounds_of(sizes[sizes > 0]))

    def _sort_by_partition(self, units: Batches, partitions: Ints) -> Batches:
        partition_of_unit = self.limits.partition_of_each(units)
        strays = units.rows[partitions[units.rows] != np.repeat(partition_of_unit, units.sizes)]
        if len(strays):
            raise InputError(
                f"{self._name_unit(strays[0])} has several values of {flag('--partition-by')}, "
                "so no batch can hold it"
            )
        return units.take(sort_by_code(partition_of_unit))

    def _divide_overgrown(self, units: Batches) -> Batches:
        """Divide each group that fits a batch in the table, but has outgrown it through repeated draws."""
        overgrown = np.flatnonzero(self.limits.exceeded_by(units))
        if not len(overgrown):
            return units
        self.say(
            "overgrown",
            f"repeated draws make {counted(len(overgrown), 'group')} too big for one batch, so each takes several; "
            f"{flag('--oversize alone')} keeps each in one",
        )
        # The pieces' batch numbers are not known yet, so they leave room for the longest.
        limits = replace(self.limits.placed_at(keeps_numbers=False), partitions=None)
        bounds = [units.bounds]
        for start, stop in zip(units.bounds[overgrown], units.bounds[overgrown + 1], strict=True):
            bounds.append(start + limits.cut(units.rows[start:stop]).bounds)
        return Batches(units.rows, np.unique(np.concatenate(bounds)))


class BucketedCutter(Cutter):
    """Puts rows of like length together. Rows of equal length stay in the order of their drawing."""

    def cut(self, rows: Ints, rng: Rng | None) -> Batches:
        """Sort the rows by length and cut them into batches, which `rng` then shuffles, if given."""
        limits = self.limits
        assert limits.lengths is not None
        size = limits.rows if limits.is_by_rows else None
        if size and self.options.drop_last:
            # The rows to drop are chosen before sorting, or they would always be the longest.
            rows = rows[: len(rows) - len(rows) % size]
        batches = limits.cut(sort_by_code(limits.lengths, rows))
        if limits.is_padded and limits.tokens:
            batches = self._cut_padding(batches)
        # The short batch of a fixed size stays last.
        shuffled_count = len(rows) // size if size else len(batches)
        order = np.append(
            permute(rng, Purpose.BATCHES, shuffled_count), np.arange(shuffled_count, len(batches))
        )
        # With a fixed number of batches, the larger ones come first.
        if limits.count:
            order = sort_by_code(batches.sizes.max() - batches.sizes, order)
        if limits.partitions is not None:
            order = sort_by_code(limits.partition_of_each(batches), order)
        return batches.take(order)

    def _cut_padding(self, batches: Batches) -> Batches:
        """While a tenth of all tokens is padding, make the cut that saves most. Large batches span unlike lengths."""
        assert self.limits.lengths is not None
        lengths = self.limits.lengths[batches.rows]
        for _ in range(_MOST_EXTRA_CUTS):
            if 10 * lengths.sum() > 9 * self.limits.count_tokens(batches).sum():
                break
            longest = np.repeat(lengths[batches.bounds[1:] - 1], batches.sizes)
            savings = (positions_within(batches.sizes) + 1) * (longest - lengths)
            if savings.max() < _LEAST_SAVING:
                break
            batches = Batches(batches.rows, np.sort(np.append(batches.bounds, savings.argmax() + 1)))
        return batches
