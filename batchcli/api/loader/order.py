"""A loader's source of order: its samplers, their epoch, and the torch generators that they draw from."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from xxhash import xxh3_64_hexdigest

from batchcli.api.data.batch_samplers import PlannedBatchSampler
from batchcli.api.data.datasets import inherits, is_stock
from batchcli.api.data.samplers import (
    BatchSampler,
    DistributedSampler,
    EpochSampler,
    RandomSampler,
    RowSampler,
    Sampler,
    SequentialSampler,
    SubsetRandomSampler,
    count_batches,
)
from batchcli.api.data.seeding import TorchGenerator, is_torch_generator
from batchcli.api.loader.gathering import keys_to_array
from batchcli.core.arrays import Ints
from batchcli.core.plan import Batches
from batchcli.core.record import record
from batchcli.plan.series_options import SeriesOptions
from batchcli.plan.token_options import TokenOptions

# The attributes of a sampler that decide which rows a batch number stands for.
_SAMPLER_SETTINGS = (
    "batch_size",
    "drop_last",
    "replacement",
    "num_samples",
    "num_replicas",
    "shuffle",
    "_rng",
)


@record
class PlannedPass:
    """One rank's keys for a whole pass, as arrays."""

    batches: Batches
    samples: Ints  # how many of the epoch's rows all ranks have had after 0, 1, 2... batches each
    order: (
        str | None
    )  # a name for the epoch's order, if that is the same at any batch size and number of ranks
    is_batched: bool = True
    # torch's sampler may draw once more when it is read to its end. That happens as the batch of this number is made.
    last_draws: tuple[int, Iterator[Any]] | None = None

    def split_from(self, first_batch: int) -> Iterator[Batches]:
        """Return the batches from this one on, in stretches between which the sampler makes its last draws."""
        count = len(self.batches)
        moment, draws = self.last_draws or (count, iter(()))
        if first_batch > moment:
            deque(draws, maxlen=0)
            moment = first_batch

        def generate_stretches() -> Iterator[Batches]:
            yield self.batches.between(first_batch, moment)
            deque(draws, maxlen=0)
            yield self.batches.between(moment, count)

        return generate_stretches()


@record
class PlanRequest:
    epoch: int
    first_sample: int  # how many of the epoch's rows to leave out
    order: str | None  # the name that the order had, if the pass is resumed
    seed: int | None  # takes the place of the sampler's own source of randomness


Planner = Callable[[PlanRequest], PlannedPass]


class EpochCounter(EpochSampler[Any]):
    """Counts the epochs of a loader whose samplers don't."""

    _is_random = False

    def __init__(self) -> None:
        pass


class Order:
    """Gives a cursor the keys of each pass, and tells it what they depend on."""

    def __init__(
        self,
        source: Any,
        generator: Any,
        seed: int | None,
        counter: EpochCounter | None = None,
        global_generator: TorchGenerator | None = None,
    ) -> None:
        """`source` yields the keys of each batch, and is None for a stream.

        `generator` and `seed` are the loader's. A loader that follows `torch.manual_seed` gives `global_generator`.
        """
        self.source = source
        self._samplers = _list_samplers(source)
        self.sampler = self._samplers[-1]
        self._loader_generator = generator
        self._loader_seed = seed
        self.global_generator = global_generator
        self.counter: EpochSampler[Any] = counter or EpochCounter()
        if isinstance(self.sampler, EpochSampler):
            self.counter = self.sampler
            # As in torch, a loader's generator is not its sampler's.
            if seed is not None and not (global_generator and generator is not None):
                self.sampler._borrow_seed(seed)
        # What to add to the epoch that callers set on the sampler, if they count from 0 again after a resume.
        self.epoch_offset = 0

    @property
    def seed(self) -> int | None:
        """The seed behind the order, whether it was given or drawn."""
        if self.counter._is_random and not self.follows_global_generator:
            return self.counter.seed
        return self._loader_seed

    @property
    def rank(self) -> int | None:
        holder = self.sampler._options if isinstance(self.sampler, PlannedBatchSampler) else self.sampler
        rank = getattr(holder, "rank", None)
        return rank if isinstance(rank, int) else None

    @property
    def own_generators(self) -> list[TorchGenerator]:
        """The torch generators that were given to the loader and to its samplers."""
        owners = (self.sampler, find_wrapped_sampler(self.sampler))
        generators = [self._loader_generator, *(getattr(owner, "generator", None) for owner in owners)]
        return [TorchGenerator(generator) for generator in generators if is_torch_generator(generator)]

    @property
    def generators(self) -> list[TorchGenerator]:
        """All torch generators that the order may be drawn from. The global one comes last."""
        if self.global_generator and self.follows_global_generator:
            return [*self.own_generators, self.global_generator]
        return self.own_generators

    @property
    def follows_global_generator(self) -> bool:
        sampler = self.sampler
        if self.global_generator is None or getattr(sampler, "generator", None) is not None:
            return False
        if sampler is None:
            return self._loader_seed is None
        if isinstance(sampler, EpochSampler):
            return sampler._find_torch_generator() is not None
        is_fixed = isinstance(sampler, list | tuple | range) or is_stock(
            sampler, SequentialSampler, "__iter__"
        )
        return not (is_fixed or _is_distributed(sampler))

    @property
    def draws_like_torch(self) -> bool:
        """Whether no seed of ours has a say, so that each pass must be drawn once, at the moment when torch would."""
        if self.counter._uses_seed:
            return False
        return bool(self.own_generators) or (self.global_generator is not None and self._loader_seed is None)

    def adopt_saved_seed(self, seed: int | None) -> None:
        self.counter._adopt_saved_seed(seed, is_replaceable=self._loader_generator is not None)

    def describe(self) -> dict[str, Any]:
        """Return the settings that must be the same for a batch number to mean the same rows."""
        settings = {"sampler": type(self.sampler).__name__, "generators": len(self.own_generators)}
        for name in _SAMPLER_SETTINGS:
            for sampler in self._samplers:
                value = getattr(sampler, name, None)
                if isinstance(value, int | str):
                    settings[name.lstrip("_")] = value
        if isinstance(self.sampler, PlannedBatchSampler):
            # No sampler takes the options that form samples, so an earlier release's state need not have them.
            unrecorded = {"rank", "seed", *SeriesOptions.declared(), *TokenOptions.declared()}
            for name, value in vars(self.sampler._options).items():
                if value not in (None, ()) and name not in unrecorded:
                    settings[name] = value
        return settings

    @property
    def foreign_epoch(self) -> int | None:
        """The `epoch` of a sampler that keeps its own, such as torch's `DistributedSampler`."""
        epoch = getattr(self.sampler, "epoch", None)
        return epoch if isinstance(epoch, int) and self.sampler is not self.counter else None

    @property
    def distributed_seed(self) -> int | None:
        """The seed of torch's `DistributedSampler`, which Lightning takes anew from each run's `seed_everything`."""
        if self.sampler is self.counter or not is_stock(self.sampler, DistributedSampler):
            return None
        seed = getattr(self.sampler, "seed", None)
        return seed if isinstance(seed, int) else None

    @property
    def epoch(self) -> int:
        """The epoch of the next pass."""
        return self.counter._epoch + (self.epoch_offset if self.foreign_epoch is None else 0)

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self.counter._epoch = epoch - (self.epoch_offset if self.foreign_epoch is None else 0)

    @property
    def sampler_epoch(self) -> int | None:
        """The epoch that a foreign sampler is to draw next. It stays the same unless someone sets it."""
        return None if self.foreign_epoch is None else self.foreign_epoch + self.epoch_offset

    def set_epoch(self, epoch: int) -> None:
        if epoch < self.epoch_offset:
            self.epoch_offset = 0
        for sampler in self._samplers:
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch - self.epoch_offset)
        self.epoch = epoch
        self.counter._chosen_epoch = None

    @contextmanager
    def pin(self, epoch: int, sampler_epoch: int | None, seed: int | None) -> Iterator[None]:
        """Have the samplers draw this pass, and then put back the epoch that their callers know them by."""
        counted_epoch = self.counter._epoch
        self.counter._epoch = epoch
        shift = 0
        if (
            sampler_epoch is not None
            and self.foreign_epoch is not None
            and hasattr(self.sampler, "set_epoch")
        ):
            shift = sampler_epoch - self.foreign_epoch
        if shift:
            self.sampler.set_epoch(sampler_epoch)
        replaces_seed = seed is not None and self.distributed_seed is not None
        if replaces_seed:
            own_seed = self.sampler.seed
            self.sampler.seed = seed
        try:
            yield
        finally:
            self.counter._epoch = counted_epoch
            if shift:
                self.sampler.set_epoch(self.sampler.epoch - shift)
            if replaces_seed:
                self.sampler.seed = own_seed

    def find_planner(self) -> Planner | None:
        """Return a function that plans a whole pass, or None if code other than ours and torch's makes the keys."""
        source = self.source
        if self.counter._loaded_progress:
            return None
        if inherits(source, PlannedBatchSampler, "__iter__"):
            return partial(_plan_whole_batches, source)
        if _is_distributed(source):
            return partial(_plan_rank, source, None)
        if not is_stock(source, BatchSampler, "__iter__"):
            return None
        if _is_distributed(source.sampler):
            return partial(_plan_rank, source.sampler, source)
        if is_stock(source.sampler, SequentialSampler, "__iter__"):
            return partial(_plan_rows, source, None)
        if not inherits(source.sampler, RowSampler, "__iter__"):
            return None
        if not isinstance(source.sampler, SubsetRandomSampler):
            return partial(_plan_rows, source, None)
        keys = keys_to_array(source.sampler.indices)
        if keys is None or keys.ndim != 1 or keys.dtype.kind != "i":
            return None
        return partial(_plan_rows, source, keys)

    @property
    def draws_during_pass(self) -> bool:
        """Whether torch would draw the rows bit by bit, from a generator that others may use in between."""
        sampler = self.sampler
        if not isinstance(sampler, RandomSampler) or sampler._uses_seed or sampler.generator is None:
            return False
        return sampler.replacement or sampler.num_samples > len(sampler.data_source)


def _list_samplers(source: Any) -> list[Any]:
    """Return the source of keys, its `sampler`, that one's `sampler`, and so on."""
    samplers = [source]
    while True:
        inner = getattr(samplers[-1], "sampler", None)
        if inner is None or inner is samplers[-1]:
            return samplers
        samplers.append(inner)


def find_wrapped_sampler(sampler: Any) -> Any:
    """Return the sampler whose keys a `DistributedSampler` subclass shards in place of a dataset's rows, or None.

    Lightning wraps samplers so, and has no accessor for them. They are found by their type.
    """
    if not is_stock(sampler, DistributedSampler) or _is_distributed(sampler):
        return None
    attributes = getattr(getattr(sampler, "dataset", None), "__dict__", {})
    return next((value for value in attributes.values() if is_stock(value, Sampler)), None)


def _is_distributed(sampler: Any) -> bool:
    return is_stock(sampler, DistributedSampler, "__iter__")


def _plan_whole_batches(sampler: PlannedBatchSampler, request: PlanRequest) -> PlannedPass:
    plan, name = sampler._plan_epoch(request.epoch, request.first_sample, request.order)
    ranks = sampler._options.world_size or 1
    bounds = plan.batches.bounds
    samples = request.first_sample + np.append(bounds[:-1:ranks], bounds[-1])
    return PlannedPass(sampler._select_own_batches(plan), samples, name)


def _plan_rows(batch_sampler: Any, keys: Ints | None, request: PlanRequest) -> PlannedPass:
    """Plan a pass of a sequential or random sampler. If `keys` are given, its rows are positions in them."""
    sampler = batch_sampler.sampler
    pieces: Iterator[Ints] = iter(())
    if not isinstance(sampler, RowSampler):
        rows = np.arange(len(sampler.data_source))
    elif request.seed is not None:
        rows = sampler._draw_with_seed(request.seed, request.epoch)
    else:
        pieces = sampler._draw_pieces(request.epoch)
        rows = next(pieces)
        if request.first_sample and len(rows) < len(sampler):
            rows = np.concatenate([rows, *pieces])
    if keys is not None:
        rows = keys[rows]
    name = xxh3_64_hexdigest(np.ascontiguousarray(rows, "<i8").data)
    rows = rows[request.first_sample :]
    batches = _cut_rows(rows, batch_sampler)
    last_draws = len(rows) // batch_sampler.batch_size, pieces
    return PlannedPass(batches, request.first_sample + batches.bounds, name, last_draws=last_draws)


def _plan_rank(sampler: Any, batch_sampler: Any, request: PlanRequest) -> PlannedPass:
    """Plan a pass of a `DistributedSampler`, ours or torch's. With no `batch_sampler`, each key is a batch."""
    ranks = sampler.num_replicas
    all_ranks = DistributedSampler(sampler.dataset, 1, 0, sampler.shuffle, sampler.seed)
    if request.first_sample:
        rest = all_ranks._draw_with_seed(all_ranks.seed, sampler.epoch)[request.first_sample :]
        evened = np.resize(rest, ranks * count_batches(len(rest), ranks, sampler.drop_last))
        rows = evened[sampler.rank :: ranks]
    elif isinstance(sampler, DistributedSampler):
        rows = sampler._draw_with_seed(sampler.seed, sampler.epoch)
    else:
        rows = np.fromiter(sampler, np.int64)
    batches = Batches.of_size(rows, 1) if batch_sampler is None else _cut_rows(rows, batch_sampler)
    samples = np.minimum(request.first_sample + ranks * batches.bounds, len(all_ranks))
    name = f"{all_ranks.seed} {sampler.epoch}" if sampler.shuffle else None
    return PlannedPass(batches, samples, name, is_batched=batch_sampler is not None)


def _cut_rows(rows: Ints, batch_sampler: Any) -> Batches:
    size = batch_sampler.batch_size
    batches = Batches.of_size(rows, min(size, len(rows) + 1))
    return batches.without_short_last(size) if batch_sampler.drop_last else batches
