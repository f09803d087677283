"""--max-bytes. A JSON line holds its own number and size, so a batch's bytes depend on where it stands."""

from collections.abc import Callable
from typing import Self, TypeAlias

import numpy as np

from batchcli.core.arrays import Ints, bounds_of
from batchcli.core.plan import Batches, Sizes
from batchcli.core.record import record
from batchcli.plan.options import OrderOptions

# From a batch's number, its first unit and the first that it can't take, to one that may be earlier.
Narrowing: TypeAlias = Callable[[int, int, int], int]


@record
class ByteCap:
    most: int
    sizes: Sizes
    ranks: int | None
    last_batch: int  # no batch has a higher number
    is_in_place: bool  # whether batches keep the numbers that they are cut with
    epoch: int
    first_batch: int = 0

    @classmethod
    def of(cls, options: OrderOptions, sizes: Sizes) -> Self:
        assert options.byte_cap
        last = max(len(sizes.rows), options.num_samples or 0) - 1 + (options.world_size or 0)
        is_in_place = options.stream or not (options.world_size or options.sampler_kind.key == "length")
        return cls(options.byte_cap, sizes, options.world_size, last, is_in_place, options.epoch_range[-1])

    def _overhead(self, nth: int, rows: int, tokens: int | None) -> int:
        head: dict[str, object] = {"epoch": self.epoch, "batch": nth // (self.ranks or 1), "size": rows}
        if self.ranks:
            head["rank"] = nth % self.ranks if self.is_in_place else self.ranks - 1
        return self.sizes.overhead(head if tokens is None else head | {"tokens": tokens})

    def most_in(self, batches: Batches, tokens: int | None) -> Ints:
        """Wherever in the epoch each may come to stand."""
        overhead = self._overhead(
            self.first_batch + self.last_batch, int(batches.sizes.max(initial=0)), tokens
        )
        return np.diff(bounds_of(self.sizes.rows[batches.rows])[batches.bounds]) + overhead

    def narrowing(self, units: Batches, tokens_in: Callable[[Batches], Ints] | None) -> Narrowing:
        running = bounds_of(self.sizes.rows[units.rows])[units.bounds]

        def size(nth: int, start: int, stop: int) -> int:
            rows = units.rows[units.bounds[start] : units.bounds[stop]]
            tokens = int(tokens_in(Batches.of_size(rows, len(rows)))[0]) if tokens_in else None
            return int(running[stop] - running[start]) + self._overhead(nth, len(rows), tokens)

        def narrowed(nth: int, start: int, stop: int) -> int:
            nth = self.first_batch + nth if self.is_in_place else self.last_batch
            room = self.most - self._overhead(nth, 1, 0 if tokens_in else None)
            stop = min(stop, int(running.searchsorted(running[start] + room, "right")) - 1)
            while stop > start + 1 and size(nth, start, stop) > self.most:
                stop -= 1
            return stop

        return narrowed
