"""The command's other samplers, for a loader's `batch_sampler`.

With `world_size` and `rank`, each gives one rank's batches, evened out as `uneven` says.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

from batchcli.api.data.checks import check_size
from batchcli.api.data.keys import categories, lengths_of
from batchcli.api.data.sampler_bases import ROUTINE, Seeded
from batchcli.api.keywords import build
from batchcli.api.notes import Notes
from batchcli.core.options import refuse
from batchcli.core.plan import Batches
from batchcli.plan.epochs import plan_epochs
from batchcli.plan.keys import Keys
from batchcli.plan.options import OrderOptions
from batchcli.plan.samplers.base import sampling


class PlannedBatchSampler(Seeded[list[int]]):
    _latest: tuple[object, Batches] | None = None
    _running: Batches | None = None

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
        """The next pass, without moving on to another epoch."""
        refuse(
            self._is_random and self._options.world_size and not self._is_seed_given,
            "a rank needs a seed: separate processes must agree on what is random",
        )
        options = replace(self._options, seed=self.seed if self._is_random else None, start_epoch=self._epoch)
        if self._latest is None or self._latest[0] != options:
            (plan,) = next(plan_epochs(self._keys, options, ROUTINE))
            self._latest = options, plan.batches
        return self._latest[1]

    def __iter__(self) -> Iterator[list[int]]:
        self._running = batches = self._batches()
        self._epoch += 1
        try:
            for start, stop in pairwise(batches.bounds.tolist()):
                yield batches.rows[start:stop].tolist()
        finally:
            self._running = None

    def __len__(self) -> int:
        """Of the pass under way, or else of the next: packing can make it vary by epoch."""
        return len(self._batches() if self._running is None else self._running)


class BalancedBatchSampler(PlannedBatchSampler):
    """Equal class counts in every batch. An epoch lasts until every row has been seen, or for `num_samples` rows."""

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
        classes = categories(labels, "class", missing_apart=False)
        super().__init__(
            Keys(len(classes.codes), classes=classes), seed, generator, sampler="balanced", batch_size=batch_size,
            replacement=replacement, num_samples=num_samples, drop_last=drop_last,
            world_size=world_size, rank=rank, uneven=uneven,
        )  # fmt: skip


class StratifiedBatchSampler(PlannedBatchSampler):
    """Every row once, with each class's share in every batch."""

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
        classes = categories(labels, "class", missing_apart=False)
        super().__init__(
            Keys(len(classes.codes), classes=classes), seed, generator, sampler="stratified",
            batch_size=batch_size, shuffle=shuffle, drop_last=drop_last,
            world_size=world_size, rank=rank, uneven=uneven,
        )  # fmt: skip


class GroupedBatchSampler(PlannedBatchSampler):
    """Every row once, with the rows of a group in one batch. `oversize` decides about a group that fits in none."""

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
        coded = categories(groups, "group", missing_apart=True)
        super().__init__(
            Keys(len(coded.codes), groups=coded), seed, generator, sampler="grouped", group="groups",
            batch_size=batch_size, shuffle=shuffle, oversize=oversize, drop_last=drop_last,
            world_size=world_size, rank=rank, uneven=uneven,
        )  # fmt: skip


class BucketedBatchSampler(PlannedBatchSampler):
    """Every row once, with like lengths together. A batch is capped by `batch_size`, `max_tokens` or both."""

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
