"""The DataLoader as a subclass of torch's, and the functions that go with it.

Lightning and Fabric shard a loader by making another from its arguments and attributes, with a new sampler.
Accelerate takes the dataset, the `batch_sampler` and the `collate_fn` into a loader of torch's. So whatever must
outlive that is kept in those three.
"""

import inspect
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, wraps
from itertools import count
from multiprocessing.context import BaseContext
from typing import Any, cast

import numpy as np
import torch
import torch.utils.data as td

from batchcli.api.data.batch_samplers import BatchSamplerRows, PlannedBatchSampler
from batchcli.api.data.checks import whole_number
from batchcli.api.data.datasets import Sample, is_stream
from batchcli.api.data.samplers import RowSampler
from batchcli.api.data.seeding import resolve_seed
from batchcli.api.data.shard_dataset import ShardDataset
from batchcli.api.keywords import Function
from batchcli.api.loader import loader
from batchcli.api.loader.data_iter import draw_shuffle, iterate_pairs
from batchcli.api.loader.fetching import Recipe
from batchcli.api.loader.order import EpochCounter, Order
from batchcli.api.loader.workers import InitFn, hide_worker_from_torch
from batchcli.core.arrays import Ints
from batchcli.core.options import refuse
from batchcli.torch._samplers import GlobalGenerator, RandomSampler


def default_collate(batch: Sequence[Any]) -> Any:
    """Stack samples into tensors, by torch's rules.

    >>> default_collate([(1, "a"), (2, "b")])
    [tensor([1, 2]), ('a', 'b')]
    """
    with hide_worker_from_torch():
        return td.default_collate(batch)


class _SeededBatches(td.BatchSampler):
    """The batch sampler of a loader with a seed.

    Lightning rebuilds a batch sampler of any class but torch's around its own `DistributedSampler`. That tells such
    a sampler, which is to get the loader's seed, from one that the user has seeded.
    """

    def __init__(self, sampler: Any, batch_size: Any, drop_last: bool, seed: int | None = None) -> None:
        super().__init__(sampler, batch_size, drop_last)
        self.seed = seed


class _SingleKeys(_SeededBatches):
    """The batch sampler of a loader with `batch_size=None`, whose sampler Accelerate would otherwise drop."""

    def __init__(self, sampler: Any, batch_size: None, drop_last: bool, seed: int | None = None) -> None:
        super().__init__(sampler, 1, drop_last, seed)
        # With a size of 1, `gather_for_metrics` would take the items for rows, and trim the last batch.
        self.batch_size = batch_size
        # This is an attribute, and not told by the type, since Lightning copies those when it wraps for predicting.
        self.gives_single_keys = True

    def __iter__(self) -> Iterator[list[Any]]:
        return ([key] for key in self.sampler)

    def __len__(self) -> int:
        return len(self.sampler)


@dataclass(frozen=True)
class _CollateSingle:
    """The `collate_fn` that goes with `_SingleKeys`. It passes on the only sample."""

    collate_fn: Callable[[Any], Any]

    def __call__(self, samples: Sequence[Any]) -> Any:
        return self.collate_fn(samples[0])


class _SequentialWithEpoch(td.SequentialSampler):
    """The `sampler` of a loader that does not shuffle. Lightning sets the epoch on it, which a resumed loader needs."""

    def __init__(self, data_source: Any) -> None:
        super().__init__(data_source)
        self.counter = EpochCounter()

    def set_epoch(self, epoch: int) -> None:
        self.counter.set_epoch(epoch)


def _accept_rebuilding(init: Function) -> Function:
    """Let Lightning repeat a call with a rebuilt batch sampler, and with keywords for what was given by position."""
    signature = inspect.signature(init)

    @wraps(init)
    def init_or_rebuild(self: "DataLoader[Any]", *arguments: Any, **keywords: Any) -> None:
        batch_sampler = keywords.get("batch_sampler")
        if batch_sampler is None or keywords.get("batch_size") != 1 or "drop_last" not in keywords:
            init(self, *arguments, **keywords)
            return
        given = signature.bind_partial(self, *arguments).arguments | keywords
        if isinstance(batch_sampler, _SeededBatches):
            sampler = batch_sampler.sampler
            seed = given.get("seed") if batch_sampler.seed is None else batch_sampler.seed
            given.update(sampler=sampler, batch_sampler=None)
            given.update(batch_size=batch_sampler.batch_size, drop_last=batch_sampler.drop_last)
            if seed is not None and isinstance(sampler, td.DistributedSampler):
                self._framework_seed = sampler.seed
                sampler.seed = seed
            if given.get("generator") is not None:
                given["seed"] = None
        init(**given)

    return cast(Function, init_or_rebuild)


class DataLoader(loader.DataLoader[Sample], td.DataLoader[Sample]):
    """`torch.utils.data.DataLoader`, with the same batches, sooner, and with `state_dict` and `set_epoch`.

    With no `seed`, it draws what torch's loader would. With one, the order depends on the seed and the epoch alone.

    >>> list(DataLoader(TensorDataset(torch.arange(10)), batch_size=5, shuffle=True, seed=42))
    [[tensor([3, 4, 9, 7, 5])], [tensor([1, 8, 2, 0, 6])]]
    """

    # A plain attribute, since Lightning rebuilds a loader from the attributes that are named as its arguments are.
    seed: int | None = None
    _framework_seed: int | None = None
    _reported_length: int | None = None

    @_accept_rebuilding
    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], object] | None = None,
        multiprocessing_context: BaseContext | str | None = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        seed: int | None = None,
    ) -> None:
        resolved_seed = resolve_seed(seed, generator)
        is_batched = batch_size is not None and batch_sampler is None
        loader.catch_mix_ups(dataset, sampler, batch_sampler, is_batched and collate_fn is None)
        self._is_data_pipe = isinstance(dataset, td.IterDataPipe | td.MapDataPipe)
        refuse(
            self._is_data_pipe and seed is not None,
            "a DataPipe follows torch.manual_seed, so it takes no seed",
        )
        is_map_style = not (is_stream(dataset) or self._is_data_pipe)
        has_sampler = sampler is not None or batch_sampler is not None
        if shuffle and is_map_style and not has_sampler:
            # batchcli's sampler does the shuffling, and torch refuses shuffle=True beside a sampler.
            sampler = RandomSampler(dataset, generator=generator)
            shuffle = False
        # A framework that rebuilds a loader passes back its wrapped collate_fn, which must not be wrapped twice.
        if isinstance(collate_fn, _CollateSingle):
            collate_fn = collate_fn.collate_fn
        gives_single_keys = getattr(batch_sampler, "gives_single_keys", False)
        makes_batches = is_batched or (batch_sampler is not None and not gives_single_keys)
        if collate_fn in (None, td.default_collate) and makes_batches:
            collate_fn = default_collate
        td.DataLoader.__init__(
            self, dataset, batch_size, shuffle, sampler, batch_sampler, num_workers, collate_fn or td.default_convert,
            pin_memory, drop_last, timeout, worker_init_fn, multiprocessing_context, generator,
            prefetch_factor=prefetch_factor, persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device, in_order=in_order,
        )  # fmt: skip
        if seed is None and isinstance(sampler, RowSampler) and sampler._is_seed_given:
            seed = sampler.seed
        if self.seed is None:
            self.seed = seed
        if is_map_style:
            self._prepare_for_frameworks(seed, is_sequential=sampler is None and batch_sampler is None)
        self._set_up(resolved_seed, None)

    def _prepare_for_frameworks(self, seed: int | None, is_sequential: bool) -> None:
        """Replace the parts that torch's constructor made, where a framework would otherwise lose the order."""
        # torch refuses to have these attributes set.
        attributes: dict[str, Any] = self.__dict__
        sampler = self.sampler
        needs_order_kept = seed is not None or isinstance(self.dataset, ShardDataset)
        if isinstance(self.batch_sampler, PlannedBatchSampler):
            attributes["sampler"] = BatchSamplerRows(self.dataset, self.batch_sampler)
        elif self.batch_size is not None and seed is not None:
            attributes["batch_sampler"] = _SeededBatches(sampler, self.batch_size, self.drop_last, seed)
        elif self.batch_sampler is None and needs_order_kept and not isinstance(sampler, td.BatchSampler):
            attributes["batch_sampler"] = _SingleKeys(sampler, None, False, seed)
        if getattr(self.batch_sampler, "gives_single_keys", False):
            self.collate_fn = _CollateSingle(self.collate_fn)
        if is_sequential and self.batch_sampler is not None:
            # The batch sampler keeps torch's own, since Accelerate would set the epoch on ours and not on the dataset.
            attributes["sampler"] = _SequentialWithEpoch(self.dataset)

    @property
    def _key_source(self) -> Any:
        if is_stream(self.dataset):
            return None
        if isinstance(self.batch_sampler, _SingleKeys):
            return self.batch_sampler.sampler
        return super()._key_source

    def _make_order(self) -> Order:
        counter = self.sampler.counter if isinstance(self.sampler, _SequentialWithEpoch) else None
        return Order(self._key_source, self.generator, self._seed, counter, GlobalGenerator())

    def _make_recipe(self) -> Recipe:
        recipe = replace(super()._make_recipe(), output="torch")
        if isinstance(self.batch_sampler, _SingleKeys):
            recipe = replace(recipe, is_batched=False)
            if isinstance(self.collate_fn, _CollateSingle):
                recipe = replace(recipe, collate=self.collate_fn.collate_fn)
        return replace(recipe, is_default_collate=recipe.collate is default_collate)

    def __len__(self) -> int:
        if self._key_source is None:
            self._reported_length = len(self.dataset)
        return super().__len__()

    def __iter__(self) -> Iterator[Any]:
        if self._is_data_pipe:
            # Only torch's iterator knows how to shuffle and shard these.
            return cast(Iterator[Any], td.DataLoader.__iter__(self))
        if self.pin_memory and self.pin_memory_device:
            warnings.warn("pin_memory_device is deprecated, and has no effect", stacklevel=2)
        return super().__iter__()

    def state_dict(self) -> dict[str, Any]:
        """Return where the latest iteration stands, with torch's generator if the order is drawn from that."""
        if self._is_data_pipe:
            # As with torch's loader, a resumed run starts the pipe again.
            return {}
        state = super().state_dict()
        if state["batch"] and self.num_workers and not self.in_order:
            warnings.warn(
                "with in_order=False, resuming within an epoch may repeat or skip batches", stacklevel=2
            )
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next iteration go on from where `state_dict` was called, without loading earlier samples."""
        if not self._is_data_pipe:
            self._cursor.load_state(state_dict, self._framework_seed)
            self._latest_iterator = None

    def _check_stream_length(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Warn as torch does when a stream gives more than its `len`."""
        length = self._reported_length
        if length is None:
            return batches

        def check(batch: Any, number: int) -> Any:
            if number > length:
                warnings.warn(
                    f"Length of IterableDataset {self.dataset} was reported to be {length}, but {number} "
                    "samples have been fetched; each worker runs a copy of its own",
                    stacklevel=3,
                )
            return batch

        return map(check, batches, count(1))

    def _get_worker_init_fn(self) -> InitFn:
        return partial(_seed_numpy_like_torch, self.worker_init_fn)


def _seed_numpy_like_torch(init_fn: InitFn, worker: int) -> None:
    """Give NumPy the state that it has in torch's workers, and then call the user's `worker_init_fn`."""
    base_seed = td.get_worker_info().seed - worker
    high_bits, low_bits = divmod(base_seed, 2**32)
    np.random.seed(np.random.SeedSequence([worker, low_bits, high_bits, 0]).generate_state(4))
    if init_fn:
        init_fn(worker)


def data_iter(
    batch_size: int,
    features: Any,
    labels: Any,
    *,
    shuffle: bool = True,
    seed: int | None = None,
    drop_last: bool = False,
    rng: str = "native",
    epoch: int = 0,
) -> Generator[tuple[Any, Any], None, None]:
    """`batchcli.data_iter`, whose order with no `seed` or `rng` is that of `torch.randperm`.

    >>> _ = torch.manual_seed(0)
    >>> [labels for _, labels in data_iter(3, torch.ones(5, 2), torch.arange(5))]
    [tensor([4, 0, 1]), tensor([3, 2])]
    """
    draw_order: Callable[[int], Ints] = partial(
        draw_shuffle, resolve_seed(seed, None, rng), rng, whole_number("epoch", epoch)
    )
    if seed is None and rng in ("native", "torch"):
        draw_order = GlobalGenerator().draw_permutation
    return iterate_pairs(batch_size, features, labels, shuffle, drop_last, draw_order)
