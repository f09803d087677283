"""The samplers, as subclasses of torch's that follow `torch.manual_seed` and that frameworks can shard."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import wraps
from typing import Any, Self

import numpy as np
import torch
import torch.utils.data as td

from batchcli.api.data import batch_samplers, samplers
from batchcli.api.data.batch_samplers import BatchSamplerRows, NamedPlan, PlannedBatchSampler
from batchcli.api.data.samplers import count_processes
from batchcli.api.data.seeding import TorchGenerator
from batchcli.api.loader.order import find_wrapped_sampler
from batchcli.api.notes import LOGGER
from batchcli.core.arrays import Ints
from batchcli.core.errors import OptionError
from batchcli.core.plan import Plan
from batchcli.plan.options import OrderOptions
from batchcli.plan.ranks import even_out

# How many other seeds are tried for an epoch that has more batches than the first.
_MOST_REDRAWS = 32


class GlobalGenerator(TorchGenerator):
    """torch's default generator. A copy, or a pickle, refers to the same one."""

    def __init__(self) -> None:
        super().__init__(torch.default_generator)

    def __reduce__(self) -> tuple[Any, ...]:
        return GlobalGenerator, ()


class _TorchRowSampler(samplers.RowSampler):
    """With no seed, each pass draws what torch's sampler would, whatever the epoch."""

    @property
    def set_epoch(self) -> Callable[[int], None]:
        """Make the next pass that of this epoch. Only with a seed does that change the order."""
        # In several processes, Accelerate gives the epoch to the dataset only if the sampler doesn't take it.
        if not self._uses_seed and count_processes() > 1:
            raise AttributeError(
                f"a {type(self).__name__} has set_epoch in several processes only with seed="
            )
        return super().set_epoch

    def _find_torch_generator(self) -> TorchGenerator | None:
        return None if self._is_seed_given else super()._find_torch_generator() or GlobalGenerator()


class RandomSampler(_TorchRowSampler, samplers.RandomSampler, td.RandomSampler):
    """A shuffle, or `num_samples` draws: torch's, or with a `seed`, the command's.

    >>> _ = torch.manual_seed(0)
    >>> list(RandomSampler(range(5)))
    [1, 3, 4, 2, 0]
    """

    def _draw_like_torch(self, generator: TorchGenerator) -> Iterator[Ints]:
        if self.generator is not None:
            yield from super()._draw_like_torch(generator)
            return
        # torch seeds a generator for this pass alone. Nobody else uses that one, so all rows can be drawn at once.
        generator = TorchGenerator.from_seed(generator.draw_seed())
        count = self._count_rows()
        if self.replacement:
            yield generator.draw_with_replacement(count, self.num_samples)
        else:
            permutations = [generator.draw_permutation(count) for _ in range(0, self.num_samples, count)]
            yield np.concatenate(permutations)[: self.num_samples]


class SubsetRandomSampler(_TorchRowSampler, samplers.SubsetRandomSampler, td.SubsetRandomSampler):
    """A shuffle of `indices`.

    >>> sorted(SubsetRandomSampler([7, 3, 5]))
    [3, 5, 7]
    """


class WeightedRandomSampler(_TorchRowSampler, samplers.WeightedRandomSampler, td.WeightedRandomSampler):
    """`num_samples` draws, each row in proportion to its weight.

    >>> list(WeightedRandomSampler([0, 1, 0], num_samples=3))
    [1, 1, 1]
    """

    def _store_weights(self, weights: Any) -> Any:
        return torch.from_numpy(weights)


class _TorchBatchSampler(PlannedBatchSampler, td.Sampler[list[int]]):
    """One of the command's samplers, in the shape that Lightning and Accelerate expect of a `batch_sampler`.

    With no seed, it draws one from torch's generator when it is made.
    """

    # Lightning needs both to be there. Accelerate would drop each batch that is not of the size named here.
    batch_size = None
    drop_last = False
    # The options of the first epoch, and its number of batches.
    _first_epoch: tuple[OrderOptions, int] | None = None

    def __init_subclass__(cls) -> None:
        init: Callable[..., None] = cls.__init__

        @wraps(init)
        def init_or_rebuild(self: _TorchBatchSampler, *arguments: Any, **keywords: Any) -> None:
            # Lightning rebuilds a batch sampler by calling its class with a sampler, a batch size and drop_last.
            if (
                arguments
                and isinstance(arguments[0], BatchSamplerRows | td.Sampler)
                and "drop_last" in keywords
            ):
                self._rebuild_around(arguments[0])
                return
            init(self, *arguments, **keywords)
            if self._seed is None and self._is_random:
                self._seed = int(torch.randint(2**32, ()))

        cls.__init__ = init_or_rebuild  # type: ignore[method-assign, assignment]

    def _rebuild_around(self, sampler: Any) -> None:
        """Become a copy of the batch sampler that `sampler` stands for, with the rank that Lightning gave it."""
        name = type(self).__name__
        if isinstance(sampler, td.SequentialSampler):
            raise OptionError(
                f"overfit_batches replaces a loader's sampler, which a {name} can't do without",
                f"use Trainer(limit_train_batches=N) with {name}(..., shuffle=False), or a loader with a batch_size",
            )
        rows = sampler if isinstance(sampler, BatchSamplerRows) else find_wrapped_sampler(sampler)
        if not isinstance(rows, BatchSamplerRows):
            raise OptionError(
                f"Lightning can shard a {name} only in batchcli.torch.DataLoader",
                "use that, or give the sampler world_size and rank, with Trainer(use_distributed_sampler=False)",
            )
        self.__dict__.update(vars(rows.batch_sampler))
        if sampler is not rows and self._options.world_size is None:
            self._options = replace(self._options, world_size=sampler.num_replicas, rank=sampler.rank)
            if not self._is_seed_given:
                # The ranks may each have drawn another seed.
                self.seed = sampler.seed

    @property
    def sampler(self) -> Self:
        """Where Accelerate sets the epoch, and attaches a generator that it keeps equal on all ranks."""
        return self

    def _plan_epoch(self, epoch: int, first_sample: int = 0, name: str | None = None) -> NamedPlan:
        if not self._is_seed_given and self.generator is not None:
            self._seed = self.generator.initial_seed()
        return super()._plan_epoch(epoch, first_sample, name)

    def _choose_plan(self, options: OrderOptions, name: str | None) -> NamedPlan:
        """Give every epoch as many batches as the first, since Lightning and schedulers ask for that only once.

        An epoch with more is drawn again with other seeds. A plan's name is the number of its draw.
        """
        can_vary = options.max_tokens or options.keeps_groups_whole
        if not (can_vary and options.start_epoch):
            return self._make_plan(options), "0"
        # The choice must not depend on the number of ranks.
        one_rank = replace(options, world_size=None, uneven=None, start_sample=None)
        length = self._count_first_epoch(replace(one_rank, start_epoch=0))
        seeds = [options.seed]
        if options.seed is not None:
            seeds += np.random.SeedSequence(options.seed).generate_state(_MOST_REDRAWS).tolist()
        for draw, seed in enumerate(seeds):
            if name is None:
                is_chosen = len(self._make_plan(replace(one_rank, seed=seed)).batches) <= length
            else:
                is_chosen = name == str(draw)
            if is_chosen:
                plan = self._make_plan(replace(options, seed=seed))
                return self._split_to_length(plan, options, length), str(draw)
        plan = self._make_plan(options)
        LOGGER.warning(
            "epoch %d has %d batches, and the first had %d; Lightning heeds that only with "
            "reload_dataloaders_every_n_epochs=1",
            options.start_epoch,
            len(plan.batches),
            length,
        )
        return plan, "0"

    def _count_first_epoch(self, options: OrderOptions) -> int:
        if self._first_epoch is None or self._first_epoch[0] != options:
            self._first_epoch = options, len(self._make_plan(options).batches)
        return self._first_epoch[1]

    def _split_to_length(self, plan: Plan, options: OrderOptions, length: int) -> Plan:
        """Halve the largest batches until there are `length`, which is first evened out for the ranks."""
        ranks = options.world_size or 1
        if options.uneven_rule == "drop":
            length -= length % ranks
        elif options.uneven_rule != "keep":
            length += -length % ranks
        if options.start_sample or len(plan.batches) >= length:
            return plan
        with suppress(OptionError):
            groups = self._keys.groups if options.keeps_groups_whole else None
            return replace(plan, batches=even_out(plan.batches, length, "spread", groups), tokens=None)
        return plan


class BalancedBatchSampler(_TorchBatchSampler, batch_samplers.BalancedBatchSampler):
    """`batchcli.BalancedBatchSampler`, which follows `torch.manual_seed`, and which frameworks can shard.

    >>> len(BalancedBatchSampler([0, 0, 0, 1], batch_size=2))
    3
    """


class StratifiedBatchSampler(_TorchBatchSampler, batch_samplers.StratifiedBatchSampler):
    """`batchcli.StratifiedBatchSampler`, which follows `torch.manual_seed`, and which frameworks can shard.

    >>> len(StratifiedBatchSampler([0, 0, 1, 1], batch_size=2))
    2
    """


class GroupedBatchSampler(_TorchBatchSampler, batch_samplers.GroupedBatchSampler):
    """`batchcli.GroupedBatchSampler`, which follows `torch.manual_seed`, and which frameworks can shard.

    >>> len(GroupedBatchSampler(["ann", "bo", "ann"], batch_size=2))
    2
    """


class BucketedBatchSampler(_TorchBatchSampler, batch_samplers.BucketedBatchSampler):
    """`batchcli.BucketedBatchSampler`, which follows `torch.manual_seed`, and which frameworks can shard.

    >>> len(BucketedBatchSampler([9, 1, 8, 2], batch_size=2))
    2
    """


class PackedBatchSampler(_TorchBatchSampler, batch_samplers.PackedBatchSampler):
    """`batchcli.PackedBatchSampler`, which follows `torch.manual_seed`, and which frameworks can shard.

    >>> len(PackedBatchSampler([3, 2, 1, 2], max_tokens=4))
    2
    """


class MixedBatchSampler(_TorchBatchSampler, batch_samplers.MixedBatchSampler):
    """`batchcli.MixedBatchSampler`, which follows `torch.manual_seed`, and which frameworks can shard.

    >>> len(MixedBatchSampler([4, 2], [1, 1], batch_size=2))
    3
    """
