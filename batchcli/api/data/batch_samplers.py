"""The command's other samplers, for a loader's `batch_sampler`.

With `world_size` and `rank`, each gives one rank's batches, evened out as `uneven` says.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from batchcli.api.data.checks import as_list, check_size, whole_number
from batchcli.api.data.sampler_keys import categories_of, lengths_of
from batchcli.api.data.samplers import ROUTINE, Seeded, SequentialSampler
from batchcli.api.keywords import build
from batchcli.api.notes import Notes
from batchcli.core.errors import OptionError
from batchcli.core.options import refuse
from batchcli.core.plan import Batches, Plan
from batchcli.plan.epochs import plan_epochs
from batchcli.plan.keys import Keys, Sources
from batchcli.plan.options import OrderOptions
from batchcli.plan.samplers.base import sampling
from batchcli.plan.selection import Selection


class PlannedBatchSampler(Seeded[list[int]]):
    _latest: tuple[object, Plan] | None = None
    _running: Batches | None = None
    _order: str | None = None  # whatever else than the seed and the epoch decided the latest plan

    def __init__(self, keys: Keys, seed: int | None, generator: Any, **settings: Any) -> None:
        super().__init__(seed, generator)
        if settings.get("max_tokens") is None:
            check_size("batch_size", settings["batch_size"])
        refuse(settings["world_size"] is not None and settings["rank"] is None, "world_size needs a rank")
        self._keys = keys
        self._options = build(OrderOptions, settings | {"seed": 0}).settled(Notes())
        # What no epoch could plan is refused now.
        sampling(keys, self._options, Notes().say)
        self._is_random = self._options.is_random

    def _batches(self) -> Batches:
        """This rank's next pass, without moving on to another epoch."""
        return self._of_rank(self._plan())

    def _of_rank(self, plan: Plan) -> Batches:
        return plan.batches if self._options.rank is None else plan.of_rank(self._options.rank).batches

    def _plan(self, first_sample: int = 0, order: str | None = None) -> Plan:
        """The next pass of all ranks, from so many rows on. `order` is what `_order` was when the pass began."""
        if self._is_random and self._options.world_size and not self._is_seed_given:
            raise OptionError("a rank needs a seed: separate processes must agree on what is random")
        seed = self.seed if self._is_random else None
        options = replace(
            self._options,
            seed=seed,
            start_epoch=self._drawn_epoch,
            start_sample=first_sample or None,
            rank=None,
        )
        if self._latest is None or self._latest[0] != options:
            self._latest = options, self._planned(options)
        return self._latest[1]

    def _planned(self, options: OrderOptions) -> Plan:
        (plan,) = next(plan_epochs(Selection.of(self._keys, options, ROUTINE), options, ROUTINE))
        return plan

    def __iter__(self) -> Iterator[list[int]]:
        self._running = batches = self._batches()
        self._epoch += 1
        try:
            yield from (rows.tolist() for rows in batches.each())
        finally:
            self._running = None

    def __len__(self) -> int:
        """Of the pass under way, or else of the next: packing can make it vary by epoch."""
        return len(self._batches() if self._running is None else self._running)


class RowsOf(SequentialSampler):
    """A loader's `sampler` beside such a `batch_sampler`. Lightning sets the epoch on it, and shares it out."""

    def __init__(self, dataset: Any, batch_sampler: PlannedBatchSampler) -> None:
        super().__init__(dataset)
        self.batch_sampler = batch_sampler

    def set_epoch(self, epoch: int) -> None:
        self.batch_sampler.set_epoch(epoch)


class BalancedBatchSampler(PlannedBatchSampler):
    """Equal class counts in every batch. An epoch lasts until every row has been seen, or for `num_samples` rows.

    >>> labels = [0, 0, 0, 1]
    >>> [sum(labels[it] for it in batch) for batch in BalancedBatchSampler(labels, batch_size=2, seed=0)]
    [1, 1, 1]
    """

    def __init__(
        self,
        labels: Any,
        batch_size: int,
        *,
        replacement: bool = True,
        num_samples: int | None = None,
        drop_last: bool = False,
        seed: int | None = None,
        generator: Any = None,
        world_size: int | None = None,
        rank: int | None = None,
        uneven: str | None = None,
    ) -> None:
        classes = categories_of(labels, "class", missing_apart=False)
        super().__init__(
            Keys(len(classes.codes), classes=classes), seed, generator, sampler="balanced", batch_size=batch_size,
            replacement=replacement, num_samples=num_samples, drop_last=drop_last,
            world_size=world_size, rank=rank, uneven=uneven,
        )  # fmt: skip


class StratifiedBatchSampler(PlannedBatchSampler):
    """Every row once, with each class's share in every batch.

    >>> [sorted(it) for it in StratifiedBatchSampler(["a", "a", "b", "b"], batch_size=2, shuffle=False)]
    [[0, 2], [1, 3]]
    """

    def __init__(
        self,
        labels: Any,
        batch_size: int,
        *,
        shuffle: bool = True,
        drop_last: bool = False,
        seed: int | None = None,
        generator: Any = None,
        world_size: int | None = None,
        rank: int | None = None,
        uneven: str | None = None,
    ) -> None:
        classes = categories_of(labels, "class", missing_apart=False)
        super().__init__(
            Keys(len(classes.codes), classes=classes), seed, generator, sampler="stratified",
            batch_size=batch_size, shuffle=shuffle, drop_last=drop_last,
            world_size=world_size, rank=rank, uneven=uneven,
        )  # fmt: skip


class GroupedBatchSampler(PlannedBatchSampler):
    """Every row once, with the rows of a group in one batch. `oversize` decides about a group that fits in none.

    >>> list(GroupedBatchSampler(["ann", "bo", "ann"], batch_size=2, shuffle=False))
    [[0, 2], [1]]
    """

    def __init__(
        self,
        groups: Any,
        batch_size: int,
        *,
        shuffle: bool = True,
        oversize: str = "error",
        drop_last: bool = False,
        seed: int | None = None,
        generator: Any = None,
        world_size: int | None = None,
        rank: int | None = None,
        uneven: str | None = None,
    ) -> None:
        coded = categories_of(groups, "group", missing_apart=True)
        super().__init__(
            Keys(len(coded.codes), groups=coded), seed, generator, sampler="grouped", group="groups",
            batch_size=batch_size, shuffle=shuffle, oversize=oversize, drop_last=drop_last,
            world_size=world_size, rank=rank, uneven=uneven,
        )  # fmt: skip


class BucketedBatchSampler(PlannedBatchSampler):
    """Every row once, with like lengths together. A batch is capped by `batch_size`, `max_tokens` or both.

    >>> sorted(map(sorted, BucketedBatchSampler([9, 1, 8, 2], batch_size=2, seed=0)))
    [[0, 2], [1, 3]]
    """

    def __init__(
        self,
        lengths: Any,
        batch_size: int | None = None,
        *,
        max_tokens: int | None = None,
        budget: str = "sum",
        shuffle: bool = True,
        oversize: str = "error",
        drop_last: bool = False,
        seed: int | None = None,
        generator: Any = None,
        world_size: int | None = None,
        rank: int | None = None,
        uneven: str | None = None,
    ) -> None:
        refuse(batch_size is None and max_tokens is None, "give a batch_size, max_tokens or both")
        measured = lengths_of(lengths)
        super().__init__(
            Keys(len(measured), lengths=measured), seed, generator, sampler="bucketed", length="lengths",
            batch_size=batch_size, max_tokens=max_tokens, budget=budget, shuffle=shuffle, oversize=oversize,
            drop_last=drop_last, world_size=world_size, rank=rank, uneven=uneven,
        )  # fmt: skip


class PackedBatchSampler(PlannedBatchSampler):
    """Every row once, in batches that are as close to `max_tokens` as they can be.

    >>> list(PackedBatchSampler([3, 2, 1, 2], max_tokens=4, shuffle=False))
    [[0, 2], [1, 3]]
    """

    def __init__(
        self,
        lengths: Any,
        max_tokens: int,
        *,
        batch_size: int | None = None,
        shuffle: bool = True,
        oversize: str = "error",
        seed: int | None = None,
        generator: Any = None,
        world_size: int | None = None,
        rank: int | None = None,
        uneven: str | None = None,
    ) -> None:
        check_size("max_tokens", max_tokens)
        measured = lengths_of(lengths)
        super().__init__(
            Keys(len(measured), lengths=measured), seed, generator, sampler="packed", length="lengths",
            batch_size=batch_size, max_tokens=max_tokens, shuffle=shuffle, oversize=oversize,
            world_size=world_size, rank=rank, uneven=uneven,
        )  # fmt: skip


class MixedBatchSampler(PlannedBatchSampler):
    """Rows of a `ConcatDataset` whose members have these `sizes`, each in its share of every stretch of an epoch.

    With all the rows' `lengths` and `max_tokens`, the batches are packed.

    >>> list(MixedBatchSampler([4, 2], [1, 1], batch_size=2, shuffle=False))
    [[0, 4], [1, 5], [2, 4]]
    """

    def __init__(
        self,
        sizes: Sequence[int],
        weights: Sequence[float],
        batch_size: int | None = None,
        *,
        num_samples: int | None = None,
        lengths: Any = None,
        max_tokens: int | None = None,
        shuffle: bool = True,
        oversize: str = "error",
        drop_last: bool = False,
        seed: int | None = None,
        generator: Any = None,
        world_size: int | None = None,
        rank: int | None = None,
        uneven: str | None = None,
    ) -> None:
        counts, shares = [whole_number("a size", it) for it in as_list(sizes)], as_list(weights)
        refuse(len(counts) != len(shares), f"there are {len(counts)} sizes, but {len(shares)} weights")
        refuse((lengths is None) != (max_tokens is None), "lengths and max_tokens go together")
        measured = None if lengths is None else lengths_of(lengths)
        refuse(
            measured is not None and len(measured) != sum(counts),
            f"lengths must have all {sum(counts):,} rows",
        )
        sources = Sources(
            np.repeat(np.arange(len(counts)), counts), [f"source {it}" for it in range(len(counts))]
        )
        packing = {} if lengths is None else {"sampler": "packed", "length": "lengths"}
        super().__init__(
            Keys(sum(counts), lengths=measured, sources=sources), seed, generator, **packing, mix=shares,
            batch_size=batch_size, num_samples=num_samples, max_tokens=max_tokens, shuffle=shuffle,
            oversize=oversize, drop_last=drop_last, world_size=world_size, rank=rank, uneven=uneven,
        )  # fmt: skip
