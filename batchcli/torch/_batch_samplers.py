"""The command's samplers, in the shape that Lightning and Accelerate expect of a `batch_sampler`."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import wraps
from typing import Any, Self

import numpy as np
import torch
import torch.utils.data as td

from batchcli.api.data import batch_samplers
from batchcli.api.data.batch_samplers import PlannedBatchSampler, RowsOf
from batchcli.api.data.samplers import ROUTINE
from batchcli.api.keywords import WrongTypeError
from batchcli.api.notes import LOGGER
from batchcli.core.errors import OptionError
from batchcli.core.plan import Plan
from batchcli.plan.options import OrderOptions
from batchcli.plan.ranks import evened
from batchcli.plan.samplers.base import sampling
from batchcli.torch._samplers import UnderAccelerate

_MOST_DRAWS = 32


class _ForFrameworks(UnderAccelerate, PlannedBatchSampler, td.Sampler[list[int]]):
    # Lightning needs both to be there. Accelerate would drop each batch that is not of the size named here.
    batch_size, drop_last = None, False
    _resumed_draw: str | None = None
    _first_length: tuple[OrderOptions, int] | None = None

    def __init_subclass__(cls) -> None:
        init: Callable[..., None] = cls.__init__

        @wraps(init)
        def or_shared_out(self: _ForFrameworks, *arguments: Any, **keywords: Any) -> None:
            """Lightning makes a rank's batch sampler by calling the class with a sampler of its own."""
            if arguments and isinstance(arguments[0], RowsOf | td.DistributedSampler):
                self._share_out(arguments[0])
                return
            init(self, *arguments, **keywords)
            if self._seed is None and self._is_random:
                self._seed = int(torch.randint(2**32, ()))

        cls.__init__ = or_shared_out  # type: ignore[method-assign, assignment]

    def _share_out(self, sampler: Any) -> None:
        rows = sampler if isinstance(sampler, RowsOf) else getattr(sampler.dataset, "_sampler", None)
        if not isinstance(rows, RowsOf):
            raise WrongTypeError(
                f"Lightning can share a {type(self).__name__} out only in batchcli.torch.DataLoader"
            )
        self.__dict__.update(vars(rows.batch_sampler))
        if sampler is not rows and self._options.world_size is None:
            self._options = replace(self._options, world_size=sampler.num_replicas, rank=sampler.rank)
            # The ranks' own generators may differ.
            self._borrow(self.seed if self._is_seed_given else sampler.seed)

    @property
    def sampler(self) -> Self:
        """Where Accelerate sets the epoch, and attaches a generator that it keeps equal on all ranks."""
        return self

    def _plan(self, first_sample: int = 0, order: str | None = None) -> Plan:
        if order is not None and order != self._order:
            self._latest = None
        self._resumed_draw = order
        if not self._is_seed_given and self.generator is not None:
            self._seed = self.generator.initial_seed()
        return super()._plan(first_sample)

    def _planned(self, options: OrderOptions) -> Plan:
        """Every epoch gets as many batches as the first, since Lightning and schedulers ask for that only once."""
        self._order = "0"
        if not (options.max_tokens or options.sampler_kind.key == "group") or not options.start_epoch:
            return super()._planned(options)
        # The same draw for any number of ranks.
        alone = replace(options, world_size=None, uneven=None, start_sample=None)
        first = replace(alone, start_epoch=0)
        if self._first_length is None or self._first_length[0] != first:
            self._first_length = first, len(super()._planned(first).batches)
        length, seeds = self._first_length[1], [options.seed]
        if options.seed is not None:
            seeds += np.random.SeedSequence(options.seed).generate_state(_MOST_DRAWS).tolist()
        for draw, seed in enumerate(seeds):
            if self._resumed_draw is None:
                is_chosen = len(super()._planned(replace(alone, seed=seed)).batches) <= length
            else:
                is_chosen = self._resumed_draw == str(draw)
            if is_chosen:
                self._order = str(draw)
                return self._spread(super()._planned(replace(options, seed=seed)), options, length)
        plan = super()._planned(options)
        LOGGER.warning(
            "epoch %d has %d batches, and the first had %d; Lightning heeds that only with "
            "reload_dataloaders_every_n_epochs=1",
            options.start_epoch,
            len(plan.batches),
            length,
        )
        return plan

    def _spread(self, plan: Plan, options: OrderOptions, length: int) -> Plan:
        """`length` is the first epoch's, before it was evened out for the ranks."""
        ranks, rule = options.world_size or 1, options.uneven_rule
        length += 0 if rule == "keep" else -(length % ranks) if rule == "drop" else -length % ranks
        with suppress(OptionError):
            if not options.start_sample and len(plan.batches) < length:
                groups = sampling(self._keys, options, ROUTINE.say).whole_groups
                return replace(plan, batches=evened(plan.batches, length, "spread", groups), tokens=None)
        return plan


class BalancedBatchSampler(_ForFrameworks, batch_samplers.BalancedBatchSampler):
    """`batchcli.BalancedBatchSampler`, which follows `torch.manual_seed`, and which frameworks can share out.

    >>> len(BalancedBatchSampler([0, 0, 0, 1], batch_size=2))
    3
    """


class StratifiedBatchSampler(_ForFrameworks, batch_samplers.StratifiedBatchSampler):
    """`batchcli.StratifiedBatchSampler`, which follows `torch.manual_seed`, and which frameworks can share out.

    >>> len(StratifiedBatchSampler([0, 0, 1, 1], batch_size=2))
    2
    """


class GroupedBatchSampler(_ForFrameworks, batch_samplers.GroupedBatchSampler):
    """`batchcli.GroupedBatchSampler`, which follows `torch.manual_seed`, and which frameworks can share out.

    >>> len(GroupedBatchSampler(["ann", "bo", "ann"], batch_size=2))
    2
    """


class BucketedBatchSampler(_ForFrameworks, batch_samplers.BucketedBatchSampler):
    """`batchcli.BucketedBatchSampler`, which follows `torch.manual_seed`, and which frameworks can share out.

    >>> len(BucketedBatchSampler([9, 1, 8, 2], batch_size=2))
    2
    """


class PackedBatchSampler(_ForFrameworks, batch_samplers.PackedBatchSampler):
    """`batchcli.PackedBatchSampler`, which follows `torch.manual_seed`, and which frameworks can share out.

    >>> len(PackedBatchSampler([3, 2, 1, 2], max_tokens=4))
    2
    """


class MixedBatchSampler(_ForFrameworks, batch_samplers.MixedBatchSampler):
    """`batchcli.MixedBatchSampler`, which follows `torch.manual_seed`, and which frameworks can share out.

    >>> len(MixedBatchSampler([4, 2], [1, 1], batch_size=2))
    3
    """
