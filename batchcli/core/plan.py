"""Which rows go into which batch, and everything that names the batches. Pure NumPy."""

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
    """Batch i is `rows[bounds[i]:bounds[i + 1]]`. A row may appear twice, or not at all."""

    rows: Ints
    bounds: Ints

    @classmethod
    def of_size(cls, rows: Ints, size: int) -> Self:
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
        return (self.rows[start:stop] for start, stop in pairwise(self.bounds.tolist()))

    def between(self, start: int, stop: int) -> "Batches":
        bounds = self.bounds[min(start, len(self)) : stop + 1]
        return Batches(self.rows[bounds[0] : bounds[-1]], bounds - bounds[0])

    def take(self, batches: Ints) -> "Batches":
        sizes = self.bounds[batches + 1] - self.bounds[batches]
        return Batches(
            self.rows[np.repeat(self.bounds[batches], sizes) + positions_within(sizes)], bounds_of(sizes)
        )

    def without_short_last(self, size: int) -> "Batches":
        return self.between(0, len(self) - 1) if len(self) and self.sizes[-1] < size else self


@record
class Plan:
    """Consecutive batches of one split and epoch: of one rank, or with `ranks`, of each of so many in turn."""

    batches: Batches
    epoch: int
    total_batches: int  # the most that a rank has in the whole epoch
    first: int = 0  # how many batches of this sequence come before
    split: str | None = None
    rank: int | None = None
    ranks: int | None = None
    tokens: Ints | None = None  # of each batch
    partitions: Ints | None = None  # of each batch, by their place in the schedule's

    @classmethod
    def joined(cls, plans: Sequence["Plan"]) -> "Plan":
        """Their batches end to end, under the first one's names."""
        if len(plans) == 1:
            return plans[0]
        sizes = np.concatenate([it.batches.sizes for it in plans])
        batches = Batches(np.concatenate([it.batches.rows for it in plans]), bounds_of(sizes))
        partitions = None if plans[0].partition is None else np.full(len(batches), plans[0].partition)
        return replace(plans[0], batches=batches, tokens=None, partitions=partitions)

    @property
    def partition(self) -> int | None:
        """That of its first batch."""
        return None if self.partitions is None or not len(self.partitions) else int(self.partitions[0])

    @property
    def numbers(self) -> Ints:
        return (self.first + np.arange(len(self.batches))) // (self.ranks or 1)

    @property
    def rank_of_each(self) -> Ints | None:
        if self.ranks is not None:
            return (self.first + np.arange(len(self.batches))) % self.ranks
        return None if self.rank is None else np.full(len(self.batches), self.rank)

    def between(self, start: int, stop: int) -> "Plan":
        own = self._of_each(slice(start, stop))
        return replace(self, batches=self.batches.between(start, stop), first=self.first + start, **own)

    def _of_each(self, batches: Ints | slice) -> dict[str, Any]:
        arrays = {"tokens": self.tokens, "partitions": self.partitions}
        return {name: it[batches] for name, it in arrays.items() if it is not None}

    def from_batch(self, number: int) -> "Plan":
        """Each rank's batches from this number on."""
        count = len(self.batches)
        return self.between(min(max(number * (self.ranks or 1) - self.first, 0), count), count)

    def _starts(self, batches_each: int) -> range:
        """At multiples of `batches_each`, so that a resumed run cuts where the unbroken one does."""
        return (
            range(-(self.first % batches_each), len(self.batches), batches_each)
            if len(self.batches)
            else range(0)
        )

    def edges(self, batches_each: int) -> Ints:
        """The bounds of `cut`'s pieces, in batches."""
        starts = self._starts(batches_each)
        edges = np.arange(len(starts) + 1, dtype=np.int64) * min(batches_each, 2**62) + starts.start
        edges[0], edges[-1] = 0, len(self.batches)
        return edges

    def edge_before(self, row: int, batches_each: int) -> int:
        """The last of the `edges` that comes after no more than so many rows."""
        batch = int(self.batches.bounds.searchsorted(row, "right")) - 1
        return batch if batch == len(self.batches) else max(0, batch - (self.first + batch) % batches_each)

    def edges_around(self, rows: range, batches_each: int) -> range:
        """The batches of those of `cut`'s pieces that hold any of these rows."""
        last = self.edge_before(rows.stop - 1, batches_each)
        stop = last + batches_each - (self.first + last) % batches_each
        return range(self.edge_before(rows.start, batches_each), min(stop, len(self.batches)))

    def around(self, rows: range, batches_each: int) -> "Plan":
        edges = self.edges_around(rows, batches_each)
        return self.between(edges.start, edges.stop)

    def bounds_within(self, rows: range, batches_each: int) -> Ints:
        """Where these rows begin, where one of `cut`'s pieces does among them, and where they end."""
        edges = self.edges_around(rows, batches_each)
        second = edges.start + batches_each - (self.first + edges.start) % batches_each
        inner = self.batches.bounds[second : edges.stop : batches_each]
        return np.concatenate([[rows.start], inner, [rows.stop]])

    def pieces(self, batches_each: int) -> int:
        return len(self._starts(batches_each))

    def cut(self, batches_each: int) -> Iterator["Plan"]:
        for start in self._starts(batches_each):
            yield self.between(max(start, 0), min(start + batches_each, len(self.batches)))

    def of_rank(self, rank: int) -> "Plan":
        assert self.ranks
        start = (rank - self.first) % self.ranks
        own = np.arange(start, len(self.batches), self.ranks)
        batches = self.batches.take(own)
        return replace(
            self,
            batches=batches,
            first=(self.first + start) // self.ranks,
            rank=rank,
            ranks=None,
            **self._of_each(own),
        )

    def by_rank(self, even_empty: bool = False) -> list["Plan"]:
        if self.ranks is None:
            return [self]
        count = self.ranks if even_empty else min(self.ranks, len(self.batches))
        return [self.of_rank((self.first + it) % self.ranks) for it in range(count)]

    def by_partition(self) -> list["Plan"]:
        """Each stretch of batches that share one."""
        if self.partitions is None:
            return [self]
        edges = np.flatnonzero(np.diff(self.partitions, prepend=-1, append=-1))
        return [self.between(start, stop) for start, stop in pairwise(edges.tolist())]


@record
class Partitions:
    columns: Sequence[str]
    values: Sequence[tuple[str | None, ...]]  # as text


@record
class Sizes:
    """As they will be written."""

    rows: Ints
    # What a batch takes besides its rows, given the keys that come before them in its JSON line.
    overhead: Callable[[dict[str, object]], int]


@dataclass
class SourceTotals:
    """An input of --mix."""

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
    names_epochs: bool = False  # whether they were asked for, be there only one
    # An epoch's batches, where it takes every row once. Then the rows can be encoded while it is planned.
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
