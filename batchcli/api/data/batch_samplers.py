"""The command's other samplers, for a loader's `batch_sampler`.

With `world_size` and `rank`, each gives one rank's batches, evened out as `uneven` says.
"""

from collections.abc import Iterator, Sequence, Sized
from dataclasses import replace
from typing import Any

import numpy as np

from batchcli.api.data.checks import as_list, check_size, check_values, whole_number
from batchcli.api.data.samplers import ROUTINE_NOTES, EpochSampler, SequentialSampler
from batchcli.api.keywords import build_options
from batchcli.api.notes import LOGGER, Notes
from batchcli.commands.rules import check_order
from batchcli.core.arrays import Ints
from batchcli.core.errors import InputError, OptionError
from batchcli.core.messages import counted
from batchcli.core.options import refuse
from batchcli.core.plan import Batches, Plan
from batchcli.plan.epochs import SplitPlanner, plan_epochs
from batchcli.plan.keys import Categories, Keys, Sources
from batchcli.plan.options import OrderOptions
from batchcli.plan.selection import Selection

# An epoch's batches for all ranks, and a name for whatever decided them besides the seed and the epoch.
NamedPlan = tuple[Plan, str | None]


class PlannedBatchSampler(EpochSampler[list[int]]):
    """A batch sampler whose batches are planned by the command's code."""

    _cached_plan: tuple[object, NamedPlan] | None = None
    _running_length: int | None = None

    def __init__(self, keys: Keys, seed: int | None, generator: Any, **settings: Any) -> None:
        super().__init__(seed, generator)
        # These samplers have no order of torch's to give, so a torch generator stands for its initial seed.
        self._is_seed_given = self._seed is not None
        if settings.get("max_tokens") is None:
            check_size("batch_size", settings["batch_size"])
        refuse(settings["world_size"] is not None and settings["rank"] is None, "world_size needs a rank")
        self._keys = keys
        self._options = check_order(build_options(OrderOptions, settings | {"seed": 0})).resolve(Notes())
        # This raises an error now for settings that no epoch could be planned with.
        SplitPlanner(keys, self._options, Notes())
        self._is_random = self._options.is_random

    def __len__(self) -> int:
        """Return the number of batches in the pass under way, or else in the next. Packing can make it vary."""
        if self._running_length is not None:
            return self._running_length
        plan, _ = self._plan_epoch(self._epoch)
        return len(self._select_own_batches(plan))

    def _iterate_epoch(self, epoch: int) -> Iterator[list[int]]:
        plan, _ = self._plan_epoch(epoch)
        batches = self._select_own_batches(plan)
        self._running_length = len(batches)
        try:
            yield from (rows.tolist() for rows in batches.each())
        finally:
            self._running_length = None

    def _select_own_batches(self, plan: Plan) -> Batches:
        return plan.batches if self._options.rank is None else plan.of_rank(self._options.rank).batches

    def _plan_epoch(self, epoch: int, first_sample: int = 0, name: str | None = None) -> NamedPlan:
        """Plan an epoch from `first_sample` rows on. A resumed epoch passes the `name` that its plan had."""
        if self._is_random and self._options.world_size and not self._is_seed_given:
            raise OptionError("a rank needs a seed: separate processes must agree on what is random")
        seed = self.seed if self._is_random else None
        options = replace(
            self._options, seed=seed, start_epoch=epoch, start_sample=first_sample or None, rank=None
        )
        if self._cached_plan is None or self._cached_plan[0] != (options, name):
            self._cached_plan = (options, name), self._choose_plan(options, name)
        return self._cached_plan[1]

    def _choose_plan(self, options: OrderOptions, name: str | None) -> NamedPlan:
        return self._make_plan(options), None

    def _make_plan(self, options: OrderOptions) -> Plan:
        selection = Selection.of(self._keys, options, ROUTINE_NOTES)
        (plan,) = next(plan_epochs(selection, options, ROUTINE_NOTES))
        return plan


class BatchSamplerRows(SequentialSampler):
    """A loader's `sampler` when it has a `PlannedBatchSampler`. Lightning sets the epoch on it, and shards it."""

    def __init__(self, dataset: Any, batch_sampler: PlannedBatchSampler) -> None:
        super().__init__(dataset)
        self.batch_sampler = batch_sampler

    def set_epoch(self, epoch: int) -> None:
        self.batch_sampler.set_epoch(epoch)


class BalancedBatchSampler(PlannedBatchSampler):
    """Equal class counts in every batch. An epoch lasts until every row has been seen, or for `num_samples` rows.

    >>> labels = [0, 0, 0, 1]
    >>> [sum(labels[row] for row in batch) for batch in BalancedBatchSampler(labels, batch_size=2, seed=0)]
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
        classes = _number_categories(labels, "class", missing_apart=False)
        super().__init__(
            Keys(len(classes.codes), classes=classes), seed, generator, sampler="balanced", batch_size=batch_size,
            replacement=replacement, num_samples=num_samples, drop_last=drop_last,
            world_size=world_size, rank=rank, uneven=uneven,
        )  # fmt: skip


class StratifiedBatchSampler(PlannedBatchSampler):
    """Every row once, with each class's share in every batch.

    >>> [sorted(batch) for batch in StratifiedBatchSampler(["a", "a", "b", "b"], batch_size=2, shuffle=False)]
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
        classes = _number_categories(labels, "class", missing_apart=False)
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
        coded = _number_categories(groups, "group", missing_apart=True)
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
        measured = _measure_lengths(lengths)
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
        measured = _measure_lengths(lengths)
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
        source_sizes = [whole_number("a size", size) for size in as_list(sizes)]
        shares = as_list(weights)
        refuse(
            len(source_sizes) != len(shares),
            f"there are {len(source_sizes)} sizes, but {len(shares)} weights",
        )
        refuse((lengths is None) != (max_tokens is None), "lengths and max_tokens go together")
        row_lengths = None if lengths is None else _measure_lengths(lengths)
        refuse(
            row_lengths is not None and len(row_lengths) != sum(source_sizes),
            f"lengths must have all {sum(source_sizes):,} rows",
        )
        sources = Sources(
            np.repeat(np.arange(len(source_sizes)), source_sizes),
            [f"source {number}" for number in range(len(source_sizes))],
        )
        packing_options = {} if lengths is None else {"sampler": "packed", "length": "lengths"}
        keys = Keys(sum(source_sizes), lengths=row_lengths, sources=sources)
        super().__init__(
            keys, seed, generator, **packing_options, mix=shares,
            batch_size=batch_size, num_samples=num_samples, max_tokens=max_tokens, shuffle=shuffle,
            oversize=oversize, drop_last=drop_last, world_size=world_size, rank=rank, uneven=uneven,
        )  # fmt: skip


def _number_categories(values: Any, noun: str, missing_apart: bool) -> Categories:
    """Number the distinct values in order of first appearance, as the command does for a key column.

    Missing values are one category, or with `missing_apart`, a category each.
    """
    check_values(values)
    items = as_list(values)
    if items and (isinstance(items[0], list) or hasattr(items[0], "tolist")):
        # A tensor hashes by its identity, and a list not at all.
        items = list(map(_make_hashable, items))
    rows = np.arange(len(items))
    # Going backwards, each value's earliest row is the last to be stored, and so wins.
    first_row_of = dict(zip(reversed(items), range(len(items) - 1, -1, -1), strict=True))
    first_rows = np.fromiter(map(first_row_of.__getitem__, items), np.int64, len(items))
    is_missing = np.isin(first_rows, [row for name, row in first_row_of.items() if _is_missing(name)])
    if is_missing.any():
        first_rows[is_missing] = rows[is_missing] if missing_apart else is_missing.argmax()
        outcome = f"a {noun} each" if missing_apart else f"one more {noun}"
        LOGGER.warning("%s with no %s count as %s", counted(int(is_missing.sum()), "row"), noun, outcome)
    is_first = first_rows == rows
    names = [items[row] for row in np.flatnonzero(is_first).tolist()]
    return Categories((np.cumsum(is_first) - 1)[first_rows], len(names), names.__getitem__)


def _measure_lengths(values: Any) -> Ints:
    """Return whole numbers as they are, or the lengths of texts and lists. A missing text or list has length 0."""
    check_values(values)
    items = as_list(values)
    first = next((item for item in items if not _is_missing(item)), None)
    if isinstance(first, Sized) and getattr(first, "ndim", None) != 0:
        items = [0 if _is_missing(item) else len(item) for item in items]
    numbers = np.array([np.nan if _is_missing(item) else item for item in items], np.float64)
    wrong = np.flatnonzero(~((numbers >= 0) & (numbers < 2**31) & (numbers == np.floor(numbers))))
    if len(wrong):
        raise InputError(
            f"length {wrong[0]} is {items[wrong[0]]!r}, but must be a whole number from 0 to 2^31-1"
        )
    return numbers.astype(np.int64)


def _make_hashable(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, list):
        return value
    return _make_hashable(value[0]) if len(value) == 1 else tuple(map(_make_hashable, value))


def _is_missing(value: Any) -> bool:
    if isinstance(value, str):
        return not value
    if isinstance(value, float | np.floating):
        return bool(value != value)
    return value is None or type(value).__name__ in ("NAType", "NaTType")
