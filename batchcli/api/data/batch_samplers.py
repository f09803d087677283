"""The command's other samplers, for a loader's `batch_sampler`.

With `world_size` and `rank`, each gives one rank's batches, evened out as `uneven` says. Classes, groups and
lengths are read by the rules of the command's key columns.
"""

from collections.abc import Iterator, Sized
from dataclasses import replace
from typing import Any

import numpy as np

from batchcli.api.data.checks import as_list, check_size
from batchcli.api.data.samplers import ROUTINE, Seeded
from batchcli.api.keywords import build
from batchcli.api.notes import LOGGER, Notes
from batchcli.core.arrays import Ints
from batchcli.core.errors import InputError, OptionError
from batchcli.core.messages import counted
from batchcli.core.options import refuse
from batchcli.core.plan import Batches
from batchcli.plan.epochs import plan_epochs
from batchcli.plan.keys import Categories, Keys
from batchcli.plan.options import OrderOptions
from batchcli.plan.samplers.base import sampling
from batchcli.plan.selection import Selection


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
        if self._is_random and self._options.world_size and not self._is_seed_given:
            raise OptionError("a rank needs a seed: separate processes must agree on what is random")
        options = replace(self._options, seed=self.seed if self._is_random else None, start_epoch=self._epoch)
        if self._latest is None or self._latest[0] != options:
            (plan,) = next(plan_epochs(Selection.of(self._keys, options, ROUTINE), options, ROUTINE))
            self._latest = options, plan.batches
        return self._latest[1]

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
        classes = _categories(labels, "class", missing_apart=False)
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
        classes = _categories(labels, "class", missing_apart=False)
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
        coded = _categories(groups, "group", missing_apart=True)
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
        measured = _lengths(lengths)
        super().__init__(
            Keys(len(measured), lengths=measured), seed, generator, sampler="bucketed", length="lengths",
            batch_size=batch_size, max_tokens=max_tokens, budget=budget, shuffle=shuffle, oversize=oversize,
            drop_last=drop_last, world_size=world_size, rank=rank, uneven=uneven,
        )  # fmt: skip


def _categories(values: Any, noun: str, missing_apart: bool) -> Categories:
    """Numbered in order of first appearance. Missing values are one category, or with `missing_apart`, one each."""
    items = _listed(values)
    if items and (isinstance(items[0], list) or hasattr(items[0], "tolist")):
        # A tensor hashes by its identity, and a list not at all.
        items = list(map(_hashable, items))
    rows = np.arange(len(items))
    first_row = dict(zip(reversed(items), range(len(items) - 1, -1, -1), strict=True))
    firsts = np.fromiter(map(first_row.__getitem__, items), np.int64, len(items))
    missing = np.isin(firsts, [row for name, row in first_row.items() if _is_missing(name)])
    if missing.any():
        firsts[missing] = rows[missing] if missing_apart else missing.argmax()
        fate = f"a {noun} each" if missing_apart else f"one more {noun}"
        LOGGER.warning("%s with no %s count as %s", counted(int(missing.sum()), "row"), noun, fate)
    is_first = firsts == rows
    names = [items[row] for row in np.flatnonzero(is_first).tolist()]
    return Categories((np.cumsum(is_first) - 1)[firsts], len(names), names.__getitem__)


def _lengths(values: Any) -> Ints:
    """Whole numbers as they are. Texts and lists are measured, and a missing one has length 0."""
    items = _listed(values)
    first = next((it for it in items if not _is_missing(it)), None)
    if isinstance(first, Sized) and getattr(first, "ndim", None) != 0:
        items = [0 if _is_missing(it) else len(it) for it in items]
    numbers = np.array([np.nan if _is_missing(it) else it for it in items], np.float64)
    if len(wrong := np.flatnonzero(~((numbers >= 0) & (numbers < 2**31) & (numbers == np.floor(numbers))))):
        raise InputError(
            f"length {wrong[0]} is {items[wrong[0]]!r}, but must be a whole number from 0 to 2^31-1"
        )
    return numbers.astype(np.int64)


def _listed(values: Any) -> list[Any]:
    if hasattr(values, "columns"):
        raise InputError("a sampler's keys are one column, not a table")
    return as_list(values)


def _hashable(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, list):
        return value
    return _hashable(value[0]) if len(value) == 1 else tuple(map(_hashable, value))


def _is_missing(value: Any) -> bool:
    if isinstance(value, str):
        return not value
    if isinstance(value, float | np.floating):
        return bool(value != value)
    return value is None or type(value).__name__ in ("NAType", "NaTType")
