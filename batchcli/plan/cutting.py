"""Cutting: how an epoch's drawn rows are divided into batches, under limits on rows, tokens and bytes.

A cutter knows nothing of how the rows were drawn: any row may come twice, or not at all. To add a way to cut, write a
subclass of `Cutter`, and list it in `CUTTERS`.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Self, TypeAlias

import numpy as np

from batchcli.core.arrays import Ints, Mask, bounds_of, positions_within, sort_by_code
from batchcli.core.errors import InputError
from batchcli.core.messages import counted, flag
from batchcli.core.plan import Batches, Sizes
from batchcli.core.record import record
from batchcli.plan import CUTTERS, Say
from batchcli.plan.keys import Categories, Keys
from batchcli.plan.options import OrderOptions
from batchcli.plan.rng import Rng

# A unit is a row or a group: something that is never divided between batches. A function of this type takes a batch's
# number, its first unit, and the first unit that it can't take so far. It returns that unit or an earlier one.
FindStop: TypeAlias = Callable[[int, int, int], int]


@record
class ByteLimit:
    """--max-bytes. A JSON line holds its own number and size, so a batch's bytes depend on where it stands."""

    most: int
    sizes: Sizes
    ranks: int | None
    last_batch: int  # no batch has a higher number
    keeps_numbers: bool  # whether the batches stay in the order in which they are cut
    epoch: int
    first_batch: int = 0

    @classmethod
    def of(cls, options: OrderOptions, keys: Keys) -> Self:
        assert options.byte_cap and keys.sizes
        most_draws = max(keys.rows, options.sample_count or 0)
        if options.sampler == "balanced" and keys.classes:
            most_draws *= keys.classes.count
        is_reordered = options.world_size or options.cutter_name == "bucketed"
        return cls(
            options.byte_cap,
            keys.sizes,
            options.world_size,
            last_batch=most_draws - 1 + (options.world_size or 0),
            keeps_numbers=options.stream or not is_reordered,
            epoch=options.epoch_range[-1],
        )

    def _overhead(self, number: int, rows: int, tokens: int | None) -> int:
        """Return the bytes that a batch takes besides its rows. `number` counts over all ranks."""
        head: dict[str, object] = {"epoch": self.epoch, "batch": number // (self.ranks or 1), "size": rows}
        if self.ranks:
            head["rank"] = number % self.ranks if self.keeps_numbers else self.ranks - 1
        if tokens is not None:
            head["tokens"] = tokens
        return self.sizes.overhead(head)

    def most_bytes_in(self, batches: Batches, most_tokens: int | None) -> Ints:
        """Return the bytes that each batch can take, wherever in the epoch it comes to stand."""
        most_rows = int(batches.sizes.max(initial=0))
        overhead = self._overhead(self.first_batch + self.last_batch, most_rows, most_tokens)
        return np.diff(bounds_of(self.sizes.rows[batches.rows])[batches.bounds]) + overhead

    def make_stop_finder(self, units: Batches, count_tokens: Callable[[Batches], Ints] | None) -> FindStop:
        """Return a function that ends each batch of these units before it exceeds the limit."""
        running = bounds_of(self.sizes.rows[units.rows])[units.bounds]

        def count_bytes(number: int, start: int, stop: int) -> int:
            rows = units.rows[units.bounds[start] : units.bounds[stop]]
            tokens = int(count_tokens(Batches.of_size(rows, len(rows)))[0]) if count_tokens else None
            return int(running[stop] - running[start]) + self._overhead(number, len(rows), tokens)

        def find_stop(number: int, start: int, stop: int) -> int:
            number = self.first_batch + number if self.keeps_numbers else self.last_batch
            room = self.most - self._overhead(number, 1, 0 if count_tokens else None)
            stop = min(stop, int(running.searchsorted(running[start] + room, "right")) - 1)
            while stop > start + 1 and count_bytes(number, start, stop) > self.most:
                stop -= 1
            return stop

        return find_stop


@record
class BatchLimits:
    """Everything that ends a batch."""

    rows: int | None = None
    tokens: int | None = None
    is_padded: bool = False  # whether each row counts as many tokens as the batch's longest
    lengths: Ints | None = None  # of every row; needed with `tokens`
    count: int | None = None  # of the batches, which are then equal
    partitions: Ints | None = None  # of every row
    bytes: ByteLimit | None = None

    @classmethod
    def of(cls, options: OrderOptions, keys: Keys) -> Self:
        return cls(
            rows=options.row_cap,
            tokens=options.max_tokens,
            is_padded=options.budget == "padded",
            lengths=keys.lengths,
            count=options.num_batches,
            partitions=keys.partitions,
            bytes=ByteLimit.of(options, keys) if keys.sizes else None,
        )

    @property
    def is_by_rows(self) -> bool:
        """Whether a batch ends only after some number of rows, whichever rows they are."""
        return self.tokens is None and self.bytes is None and self.partitions is None

    def placed_at(self, **place: int) -> Self:
        """Return the limits for batches at another place in the run, given as fields of `ByteLimit`."""
        return replace(self, bytes=replace(self.bytes, **place)) if self.bytes else self  # type: ignore[arg-type]

    def cut(self, rows: Ints) -> Batches:
        """Divide the rows into batches, in their order. With partitions, each partition's rows come together."""
        if self.partitions is not None:
            rows = sort_by_code(self.partitions, rows)
            if self.count:
                return Batches(rows, _divide_each_equally(np.bincount(self.partitions[rows]), self.count))
        if self.count:
            return Batches(rows, divide_equally(len(rows), self.count))
        if self.is_by_rows and self.rows:
            return Batches.of_size(rows, self.rows)
        return self.fill(Batches.of_size(rows, 1))

    def fill(self, units: Batches) -> Batches:
        """Fill each batch with whole units, in order. A unit that exceeds a limit by itself gets a batch of its own.

        The units of a partition must follow each other.
        """
        # For each unit, this is where a batch that starts with it would stop. The finders may bring that stop
        # forward.
        stops = np.maximum(self._find_stops(units), np.arange(1, len(units) + 1)).data
        stop_finders: list[FindStop] = []
        if self.is_padded and self.tokens is not None and self.lengths is not None and len(units):
            longest = np.maximum.reduceat(self.lengths[units.rows], units.bounds[:-1])
            stop_finders.append(partial(_find_padded_stop, units.bounds, longest, self.tokens))
        if self.bytes:
            count_tokens = None if self.tokens is None else self.count_tokens
            stop_finders.append(self.bytes.make_stop_finder(units, count_tokens))
        cuts = [0]
        start = 0
        while start < len(stops):
            stop = stops[start]
            for find_stop in stop_finders:
                stop = max(start + 1, find_stop(len(cuts) - 1, start, stop))
            cuts.append(stop)
            start = stop
        return Batches(units.rows, units.bounds[cuts])

    def _find_stops(self, units: Batches) -> Ints:
        """For a batch that starts at each unit, return the first unit that rows, partition or tokens shut out."""
        stops = np.full(len(units), len(units))
        if self.rows is not None:
            stops = _find_reach(units.bounds, min(self.rows, len(units.rows)))
        if self.partitions is not None:
            codes = self.partition_of_each(units)
            stops = np.minimum(stops, np.searchsorted(codes, codes, side="right"))
        if self.tokens is not None and self.lengths is not None and len(units):
            # The sum is never above the padded count, so it narrows the search for that too.
            running = bounds_of(self.lengths[units.rows])[units.bounds]
            stops = np.minimum(stops, _find_reach(running, self.tokens))
        return stops

    def partition_of_each(self, batches: Batches) -> Ints:
        assert self.partitions is not None
        return self.partitions[batches.rows[batches.bounds[:-1]]]

    def count_tokens(self, batches: Batches) -> Ints:
        """Return what each batch counts against --max-tokens."""
        assert self.lengths is not None
        if not len(batches):
            return np.empty(0, np.int64)
        lengths = self.lengths[batches.rows]
        starts = batches.bounds[:-1]
        if self.is_padded:
            return np.maximum.reduceat(lengths, starts) * batches.sizes
        return np.add.reduceat(lengths, starts)

    def exceeded_by(self, batches: Batches) -> Mask:
        """Return which batches have too many rows, bytes or tokens."""
        is_exceeded = batches.sizes > (self.rows or len(batches.rows))
        if self.bytes:
            is_exceeded |= self.bytes.most_bytes_in(batches, self.tokens) > self.bytes.most
        if self.tokens is not None:
            is_exceeded |= self.count_tokens(batches) > self.tokens
        return is_exceeded


def _find_reach(running: Ints, limit: int) -> Ints:
    """For a batch that starts at each unit, return the first unit that takes a running total over the limit."""
    return np.searchsorted(running, running[:-1] + limit, side="right") - 1


def _find_padded_stop(bounds: Ints, longest: Ints, limit: int, number: int, start: int, stop: int) -> int:
    """Return the first unit that takes a batch's rows, times its longest length, over the limit."""
    costs = np.maximum.accumulate(longest[start:stop]) * (bounds[start + 1 : stop + 1] - bounds[start])
    return start + int(costs.searchsorted(limit, "right"))


def divide_equally(rows: int, count: int) -> Ints:
    """Return the bounds of `count` batches whose sizes differ by at most one row, the larger ones first."""
    if rows < count:
        raise InputError(
            f"{counted(rows, 'row')} can't make {flag('--num-batches', count)}: a batch is never empty"
        )
    return _divide_each_equally(np.array([rows]), count)


def _divide_each_equally(sizes: Ints, count: int) -> Ints:
    """Return the bounds that divide each of several stretches into `count` batches, or fewer if it is too short."""
    counts = np.minimum(sizes, count)
    divisors = np.repeat(counts, counts)
    return bounds_of((np.repeat(sizes, counts) + divisors - 1 - positions_within(counts)) // divisors)


class Oversize:
    """Applies --oversize to the rows or groups that exceed a limit by themselves, and keeps count of them."""

    def __init__(self, rule: str, noun: str = "row") -> None:
        self._rule = rule
        self._noun = noun
        self._unit_count = 0
        self._row_count = 0
        self._lost_tokens = 0
        self.example = ""  # describes the first oversize unit

    def find_usable(
        self, units: Batches, limits: BatchLimits, name_of: Callable[[int], str], are_all: bool
    ) -> Mask | None:
        """Apply the --oversize rule, and add the units that exceed a limit to this object's counts.

        Return a mask of the rows in `units` that stay, or None if all do. `name_of` names a unit by its first row.
        `are_all` says that no more units will follow.
        """
        oversize = units.take(np.flatnonzero(limits.exceeded_by(units)))
        if not len(oversize):
            return None
        example = f"{name_of(int(oversize.rows[0]))} {_describe_excess(oversize, limits)}"
        if self._rule == "error":
            total = f" ({counted(len(oversize), self._noun)} in all)" if are_all else ""
            way_out = f"{flag('--oversize alone')} gives each its own batch, and drop leaves them out"
            if limits.tokens and self._noun == "row":
                way_out += f"; with {flag('--concat')}, truncate cuts them"
            raise InputError(example + total, way_out)
        self.example = self.example or example
        self._unit_count += len(oversize)
        self._row_count += len(oversize.rows)
        if self._rule == "truncate" and limits.tokens:
            self._lost_tokens += int((limits.count_tokens(oversize) - limits.tokens).sum())
        if self._rule != "drop":
            return None
        is_usable = np.ones(len(units.rows), np.bool_)
        is_usable[oversize.rows] = False
        return is_usable

    def summarise(self) -> str | None:
        """Return a note on what the rule has done so far, or None if nothing was oversize."""
        if not self._unit_count:
            return None
        rows = counted(self._row_count, "row")
        if self._rule == "drop":
            outcome = f"leaves out {rows}"
        elif self._rule == "truncate":
            outcome = f"loses {counted(self._lost_tokens, 'token')} from the end of {rows}"
        else:
            outcome = (
                f"lets {counted(self._unit_count, self._noun)} exceed the cap, each in a batch of its own"
            )
        return f"{flag('--oversize', self._rule)} {outcome}: {self.example}"


def _describe_excess(oversize: Batches, limits: BatchLimits) -> str:
    """Say which limit the first of these units exceeds, in words that follow its name."""
    rows = int(oversize.sizes[0])
    if limits.rows and rows > limits.rows:
        return f"has {counted(rows, 'row')}, more than {flag('--batch-size', limits.rows)}"
    if limits.bytes:
        size = int(limits.bytes.most_bytes_in(oversize, limits.tokens)[0])
        excess = f"more than {flag('--max-bytes', limits.bytes.most)}"
        if size > limits.bytes.most and limits.bytes.sizes.is_exact:
            return f"alone takes {counted(size, 'byte')}, {excess}"
        if size > limits.bytes.most:
            return f"alone can take up to {counted(size, 'byte')} in this format, {excess}"
    tokens = int(limits.count_tokens(oversize)[0])
    return f"has {counted(tokens, 'token')}, more than {flag('--max-tokens', limits.tokens)}"


class Cutter:
    """Divides one split's drawn rows into batches. This base class keeps the rows in the order of their drawing."""

    # What evening out the ranks must keep whole, and what it must keep mixed.
    whole_groups: Categories | None = None
    mixed_classes: Categories | None = None

    def __init__(self, keys: Keys, options: OrderOptions, say: Say) -> None:
        self.keys = keys
        self.options = options
        self.say = say
        self.limits = BatchLimits.of(options, keys)

    def apply_oversize_rule(self) -> Mask | None:
        """Check every row or group against the limits, once. Return which rows may be drawn, or None if all may."""
        limits = self.limits
        if not self.keys.rows or not (self.whole_groups or limits.tokens or limits.bytes):
            return None
        oversize = Oversize(self.options.oversize, "group" if self.whole_groups else "row")
        usable = oversize.find_usable(self._list_units(), limits, self._name_unit, are_all=True)
        if self.options.oversize == "truncate":
            assert limits.lengths is not None and limits.tokens
            self.limits = replace(limits, lengths=np.minimum(limits.lengths, limits.tokens))
        if summary := oversize.summarise():
            self.say("oversize", summary)
        return usable

    def _list_units(self) -> Batches:
        """Return each row or group that can't be divided, as a batch of its own."""
        return Batches.of_size(np.arange(self.keys.rows, dtype=np.int64), 1)

    def _name_unit(self, row: int) -> str:
        return f"row {self.keys.row_id(row)}"

    def cut_epoch(self, rows: Ints, epoch: int) -> Batches:
        """Return an epoch's batches, before --drop-last and before they are evened out for the ranks."""
        options = self.options
        self.limits = self.limits.placed_at(epoch=epoch)
        if not len(rows):
            return self.limits.cut(rows)
        self._note_small_partitions(rows)
        return self.cut(rows, Rng(options.seed or 0, epoch) if options.draws_at_random else None)

    def cut(self, rows: Ints, rng: Rng | None) -> Batches:
        """Divide some rows into batches. A cutter that regroups rows shuffles its batches with `rng`, if given."""
        return self.limits.cut(rows)

    def _note_small_partitions(self, rows: Ints) -> None:
        limits = self.limits
        if not limits.count or limits.partitions is None:
            return
        sizes = np.bincount(limits.partitions[rows])
        if small := np.count_nonzero((sizes > 0) & (sizes < limits.count)):
            self.say(
                "partitions",
                f"too few rows for {flag('--num-batches', limits.count)} in {counted(int(small), 'value')} of "
                f"{flag('--partition-by')}, where each row is a batch",
            )


def make_cutter(keys: Keys, options: OrderOptions, say: Say) -> Cutter:
    """Return the cutter that the options ask for."""
    cutter: Cutter = CUTTERS[options.cutter_name].load()(keys, options, say)
    return cutter
