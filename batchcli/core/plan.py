"""Plans: which rows go into which batch, and the split, epoch, rank and number that name each batch."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from batchcli.core.arrays import Ints, bounds_of, positions_within
from batchcli.core.record import record

if TYPE_CHECKING:
    from batchcli.core.table import Table

# The newest definition of which rows a seed picks. `OrderOptions.order_version` gives the version of a run.
ORDER_VERSION = 2


@record
class Batches:
    """Batches of row positions: batch i is `rows[bounds[i]:bounds[i + 1]]`. A row may appear twice, or not at all."""

    rows: Ints
    bounds: Ints

    @classmethod
    def of_size(cls, rows: Ints, size: int) -> Self:
        """Cut rows into batches of one size. The last may be shorter."""
        return cls(rows, np.append(np.arange(0, len(rows), size, dtype=np.int64), len(rows)))

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __add__(self, later: "Batches") -> "Batches":
        return Batches(
            np.append(self.rows, later.rows), np.append(self.bounds, later.bounds[1:] + len(self.rows))
        )

    @property
    def sizes(self) -> Ints:
        return np.diff(self.bounds)

    def each(self) -> Iterator[Ints]:
        """Yield each batch's rows."""
        return (self.rows[start:stop] for start, stop in pairwise(self.bounds.tolist()))

    def between(self, start: int, stop: int) -> "Batches":
        """Return the batches from number `start` up to `stop`."""
        bounds = self.bounds[min(start, len(self)) : stop + 1]
        return Batches(self.rows[bounds[0] : bounds[-1]], bounds - bounds[0])

    def take(self, batches: Ints) -> "Batches":
        """Return the batches with these numbers, in this order."""
        sizes = self.bounds[batches + 1] - self.bounds[batches]
        return Batches(
            self.rows[np.repeat(self.bounds[batches], sizes) + positions_within(sizes)], bounds_of(sizes)
        )

    def without_short_last(self, size: int) -> "Batches":
        """Return the batches without the last one, if that has fewer than `size` rows."""
        return self.between(0, len(self) - 1) if len(self) and self.sizes[-1] < size else self


@record
class Plan:
    """Consecutive batches of one split and one epoch.

    They belong to one `rank`, or else they go to each of `ranks` ranks in turn. Several methods group the batches
    into *units* of `batches_each`, such as the shards of a folder. A unit starts at a multiple of that number, counted
    from the start of the epoch, so that a resumed run cuts where the unbroken one does.
    """

    batches: Batches
    epoch: int
    total_batches: int  # the most that a rank has in the whole epoch
    first: int = 0  # how many batches of the epoch come before these, counted as these are
    split: str | None = None
    rank: int | None = None
    ranks: int | None = None
    tokens: Ints | None = None  # of each batch
    partitions: Ints | None = None  # of each batch, as a position in `Partitions.values`

    @classmethod
    def joined(cls, plans: Sequence["Plan"]) -> "Plan":
        """Return one plan with the batches of all, under the split, epoch, rank and partition of the first."""
        first = plans[0]
        if len(plans) == 1:
            return first
        sizes = np.concatenate([plan.batches.sizes for plan in plans])
        batches = Batches(np.concatenate([plan.batches.rows for plan in plans]), bounds_of(sizes))
        partitions = None if first.partition is None else np.full(len(batches), first.partition)
        return replace(first, batches=batches, tokens=None, partitions=partitions)

    @property
    def partition(self) -> int | None:
        """The partition of the first batch, if the plan has partitions."""
        return None if self.partitions is None or not len(self.partitions) else int(self.partitions[0])

    @property
    def numbers(self) -> Ints:
        """Each batch's number within its rank's epoch."""
        return (self.first + np.arange(len(self.batches))) // (self.ranks or 1)

    @property
    def rank_of_each(self) -> Ints | None:
        """Each batch's rank, or None without ranks."""
        if self.ranks is not None:
            return (self.first + np.arange(len(self.batches))) % self.ranks
        return None if self.rank is None else np.full(len(self.batches), self.rank)

    def between(self, start: int, stop: int) -> "Plan":
        """Return the plan of the batches from position `start` up to `stop`."""
        batches = self.batches.between(start, stop)
        return replace(
            self, batches=batches, first=self.first + start, **self._select_per_batch(slice(start, stop))
        )

    def _select_per_batch(self, batches: Ints | slice) -> dict[str, Any]:
        """Return the fields that have a value for each batch, for just these batches."""
        fields = {"tokens": self.tokens, "partitions": self.partitions}
        return {name: values[batches] for name, values in fields.items() if values is not None}

    def from_batch(self, number: int) -> "Plan":
        """Return the plan from each rank's batch with this number on."""
        count = len(self.batches)
        return self.between(min(max(number * (self.ranks or 1) - self.first, 0), count), count)

    def _starts(self, batches_each: int) -> range:
        """Return the position at which each unit starts. The first is negative if the plan begins inside a unit."""
        if not len(self.batches):
            return range(0)
        return range(-(self.first % batches_each), len(self.batches), batches_each)

    def _end_of_unit(self, batch: int, batches_each: int) -> int:
        """Return the position after the last batch of the unit that holds this one, had the plan no end."""
        return batch + batches_each - (self.first + batch) % batches_each

    def edges(self, batches_each: int) -> Ints:
        """Return the bounds of the units, as positions among this plan's batches."""
        starts = self._starts(batches_each)
        edges = np.arange(len(starts) + 1, dtype=np.int64) * min(batches_each, 2**62) + starts.start
        edges[0] = 0
        edges[-1] = len(self.batches)
        return edges

    def edge_before(self, row: int, batches_each: int) -> int:
        """Return the position of the first batch of the unit that holds this row, or past the rows, the plan's end."""
        batch = int(self.batches.bounds.searchsorted(row, "right")) - 1
        if batch == len(self.batches):
            return batch
        return max(0, batch - (self.first + batch) % batches_each)

    def edges_around(self, rows: range, batches_each: int) -> range:
        """Return the positions of the batches of the whole units that hold any of these rows."""
        start = self.edge_before(rows.start, batches_each)
        stop = self._end_of_unit(self.edge_before(rows.stop - 1, batches_each), batches_each)
        return range(start, min(stop, len(self.batches)))

    def around(self, rows: range, batches_each: int) -> "Plan":
        """Return the plan of the whole units that hold any of these rows."""
        edges = self.edges_around(rows, batches_each)
        return self.between(edges.start, edges.stop)

    def bounds_within(self, rows: range, batches_each: int) -> Ints:
        """Return the row offsets that divide `rows` at the boundaries of units, including both ends."""
        batches = self.edges_around(rows, batches_each)
        second_unit = self._end_of_unit(batches.start, batches_each)
        inner = self.batches.bounds[second_unit : batches.stop : batches_each]
        return np.concatenate([[rows.start], inner, [rows.stop]])

    def pieces(self, batches_each: int) -> int:
        """Return the number of units."""
        return len(self._starts(batches_each))

    def cut(self, batches_each: int) -> Iterator["Plan"]:
        """Yield a plan for each unit."""
        for start in self._starts(batches_each):
            yield self.between(max(start, 0), min(start + batches_each, len(self.batches)))

    def of_rank(self, rank: int) -> "Plan":
        """Return the batches of one rank, from a plan in which the ranks take turns."""
        assert self.ranks
        start = (rank - self.first) % self.ranks
        positions = np.arange(start, len(self.batches), self.ranks)
        return replace(
            self,
            batches=self.batches.take(positions),
            first=(self.first + start) // self.ranks,
            rank=rank,
            ranks=None,
            **self._select_per_batch(positions),
        )

    def by_rank(self, even_empty: bool = False) -> list["Plan"]:
        """Return a plan for each rank that has a batch, or with `even_empty`, for every rank."""
        if self.ranks is None:
            return [self]
        count = self.ranks if even_empty else min(self.ranks, len(self.batches))
        return [self.of_rank((self.first + turn) % self.ranks) for turn in range(count)]

    def by_partition(self) -> list["Plan"]:
        """Return a plan for each run of batches that have the same partition."""
        if self.partitions is None:
            return [self]
        edges = np.flatnonzero(np.diff(self.partitions, prepend=-1, append=-1))
        return [self.between(start, stop) for start, stop in pairwise(edges.tolist())]


@record
class Partitions:
    """The columns of --partition-by, and their values in each partition."""

    columns: Sequence[str]
    values: Sequence[tuple[str | None, ...]]  # as text


@record
class Sizes:
    """The bytes that each row will take in the output, for --max-bytes."""

    rows: Ints
    # What a batch takes besides its rows, given the keys that come before them in its JSON line.
    overhead: Callable[[dict[str, object]], int]
    is_exact: bool = True  # otherwise the sizes are upper bounds


@dataclass
class SourceTotals:
    """One input of --mix: its share of each epoch, and how many of its rows there are and were drawn."""

    input: str
    share: float
    rows: int  # that it has in the training split
    drawn: int = 0  # in the epochs that have been planned so far


@dataclass
class Backlog:
    """What the planner of a stream has left for the gather stage to deal with before the next plans."""

    arrived: list["Table"] = field(default_factory=list)  # new rows, which wait until a plan names their ids
    skipped: list[Ints] = field(default_factory=list)  # the ids of waiting rows that no plan will name


@record
class Schedule:
    """All that a run emits: epoch by epoch, and split by split.

    A stream has one epoch, whose plans come in rounds as its rows arrive. A sink that changes the plans must give
    one list for each round, even an empty one, so that no arrival is left unencoded.
    """

    plans: Iterator[list[Plan]]  # each epoch's, made only when they are asked for
    epochs: range
    splits: Sequence[str] = ()
    ranks: int | None = None
    names_epochs: bool = False  # whether the options ask for epochs, so that even a single one is named
    # The number of batches in an epoch, if it is known to take every row once. Rows can then be encoded meanwhile.
    plain_batches: int | None = None
    partitions: Partitions | None = None
    duplicate_rows: int = 0
    sources: Sequence[SourceTotals] = ()
    order_version: int = 1
    backlog: Backlog | None = None  # of a stream
    # Whether the plans ascend, and each batch should leave as its rows are read, even if all rows would fit in memory.
    is_replay: bool = False

    @property
    def is_stream(self) -> bool:
        return self.backlog is not None
