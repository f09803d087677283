"""The DataLoader."""

import copy
import multiprocessing
import os
import secrets
import sys
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from itertools import islice, takewhile
from multiprocessing.context import BaseContext
from typing import Any, Generic

import numpy as np
import pyarrow as pa

from batchcli.api.data.batch_samplers import PlannedBatchSampler, RowsOf
from batchcli.api.data.checks import MisuseError, check_size, whole_number
from batchcli.api.data.collate import default_collate, default_convert
from batchcli.api.data.datasets import Sample, is_stream
from batchcli.api.data.outputs import OUTPUTS, Finish, converter, import_torch, pinner
from batchcli.api.data.samplers import BatchSampler, RandomSampler, SequentialSampler, batch_count
from batchcli.api.data.seeding import TorchDraws, given_seed, is_torch_generator, torch_hint
from batchcli.api.keywords import WrongTypeError
from batchcli.api.loader.fetching import End, Fetcher, PlannedRows, Recipe
from batchcli.api.loader.iterator import DataLoaderIter, Started
from batchcli.api.loader.pool import Prefetched, WorkerPool
from batchcli.api.loader.state import Epochs, Place
from batchcli.api.notes import LOGGER
from batchcli.core.errors import OptionError
from batchcli.core.options import refuse
from batchcli.core.plan import Batches

_FIXED = ("dataset", "batch_size", "sampler", "batch_sampler", "drop_last", "persistent_workers")


class DataLoader(Generic[Sample]):
    """Batches of a dataset, with the arguments of `torch.utils.data.DataLoader`. Each iteration is the next epoch.

    `seed` and `rng` decide the order, as the command's flags do. Batches hold NumPy arrays unless the samples hold
    tensors or `output` is "torch", "pandas" or "arrow".

    >>> list(DataLoader(range(10), batch_size=4, shuffle=True, seed=42))
    [array([3, 4, 9, 7]), array([5, 1, 8, 2]), array([0, 6])]
    """

    # What `batchcli.torch` has its own of.
    _collate, _convert = staticmethod(default_collate), staticmethod(default_convert)
    _Epochs, _follows_torch = Epochs, False
    # Named as in torch, whose subclasses unset it.
    __initialized = False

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
        generator: Any = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        seed: int | None = None,
        rng: str = "native",
        output: str | None = None,
    ) -> None:
        self.num_workers = whole_number("num_workers", num_workers)
        refuse(timeout < 0, f"timeout must be 0 or more, not {timeout}")
        refuse(prefetch_factor is not None and not num_workers, "prefetch_factor needs num_workers above 0")
        refuse(persistent_workers and not num_workers, "persistent_workers needs num_workers above 0")
        if multiprocessing_context is not None and not num_workers:
            raise OptionError("multiprocessing_context needs num_workers above 0")
        self.prefetch_factor = 2 if num_workers else None
        if prefetch_factor is not None:
            self.prefetch_factor = whole_number("prefetch_factor", prefetch_factor)
        self.multiprocessing_context = _context_of(multiprocessing_context)
        refuse(output not in (None, *OUTPUTS), f"output must be one of {', '.join(OUTPUTS)}, not {output!r}")
        if pin_memory and output not in (None, "torch"):
            raise OptionError(f"pin_memory gives tensors, not output={output!r}")
        if output == "torch":
            import_torch()

        has_sampler = sampler is not None or batch_sampler is not None
        refuse(rng != "native" and has_sampler, "rng is for shuffle=True; give it to the sampler instead")
        seed = given_seed(seed, generator, rng)
        if is_stream(dataset):
            if shuffle or has_sampler:
                raise OptionError("an IterableDataset has its own order: it takes no shuffle and no sampler")
            if batch_size is not None:
                check_size("batch_size", batch_size)
        refuse(shuffle and sampler is not None, "a sampler decides the order, so it takes no shuffle")
        if batch_sampler is not None:
            if batch_size != 1 or shuffle or sampler is not None or drop_last:
                raise OptionError(
                    "a batch_sampler decides the batches, so it takes no batch_size, shuffle, sampler or drop_last"
                )
            batch_size = None
        refuse(drop_last and batch_size is None, "drop_last needs a batch_size")
        _catch_mix_ups(dataset, sampler, batch_sampler, batch_size is not None and collate_fn is None)
        if not is_stream(dataset):
            if isinstance(batch_sampler, PlannedBatchSampler):
                sampler = RowsOf(dataset, batch_sampler)
            elif sampler is None:
                sampler = self._sampler(
                    dataset, shuffle, generator if is_torch_generator(generator) else None, rng
                )
            if batch_size is not None:
                batch_sampler = self._batch_sampler(sampler, batch_size, drop_last, collate_fn)

        self.dataset, self.batch_size, self.drop_last = dataset, batch_size, drop_last
        self.sampler: Any = sampler
        self.batch_sampler: Any = batch_sampler
        self._is_batched = batch_size is not None or batch_sampler is not None
        self.collate_fn = collate_fn or (self._collate if self._is_batched else self._convert)
        self.pin_memory, self.pin_memory_device, self.in_order = pin_memory, pin_memory_device, in_order
        self.timeout, self.worker_init_fn = timeout, worker_init_fn
        self.persistent_workers = persistent_workers
        self.generator, self._output = generator, output
        self._pool: WorkerPool | None = None
        self._running: Callable[[], DataLoaderIter | None] | None = None
        self._warned: set[str] = set()
        # Each worker runs a stream of its own, so their number shapes its batches.
        outline = {"batch_size": batch_size, "num_workers": max(self.num_workers, 1)}
        self._seed = seed
        self.__initialized = True
        self._epochs = self._Epochs(
            dataset, self._keys, generator, seed, outline if is_stream(dataset) else {}
        )

    def _sampler(self, dataset: Any, shuffle: bool | None, generator: Any, rng: str) -> Any:
        return RandomSampler(dataset, generator=generator, rng=rng) if shuffle else SequentialSampler(dataset)

    def _batch_sampler(self, sampler: Any, batch_size: int, drop_last: bool, collate_fn: object) -> Any:
        return BatchSampler(sampler, batch_size, drop_last)

    def __setattr__(self, name: str, value: Any) -> None:
        refuse(name in _FIXED and self.__initialized, f"{name} can't be changed; make a new DataLoader")
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pool": None, "_running": None}

    @property
    def _keys(self) -> Any:
        return self.sampler if self.batch_sampler is None else self.batch_sampler

    @property
    def seed(self) -> int | None:
        """The seed behind the order, whether it was given or drawn."""
        return self._epochs.seed

    def __len__(self) -> int:
        """The batches in the epoch under way, or else in the next."""
        running = self._running and self._running()
        if running is not None and running.length is not None:
            return running.length
        if self._keys is not None:
            return len(self._keys)
        return batch_count(len(self.dataset), self.batch_size or 1, self.drop_last)

    def set_epoch(self, epoch: int) -> None:
        """Makes the next iteration that of this epoch."""
        self._epochs.set_epoch(epoch)
        self._running = None

    def state_dict(self) -> dict[str, Any]:
        """Where the latest iteration stands, as plain values. "epoch" and "batch" name the next batch.

        "samples" counts the epoch's rows so far over all ranks, so it also loads at another batch or world size.
        """
        return copy.deepcopy(self._epochs.state())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Makes the next iteration go on from there, without loading the samples that came before."""
        self._epochs.load(state_dict)
        self._running = None

    def __iter__(self) -> Iterator[Any]:
        if self.timeout and not self.num_workers:
            raise MisuseError("timeout needs num_workers above 0")
        if self.num_workers and self.prefetch_factor == 0:
            raise MisuseError("prefetch_factor must be above 0")
        if self._keys is not self._epochs.source:
            # A subclass has put in its own.
            self._epochs = self._Epochs(self.dataset, self._keys, self.generator, self._seed, {})
        self._running = weakref.ref(iterator := DataLoaderIter(self, self._at_iter()))
        return iterator

    def _at_iter(self) -> Started | None:
        self._note_ranks()
        return self._start()

    def _current(self, started: Started | None) -> Started:
        """At an iterator's first batch."""
        return self._start() if started is None or self._epochs.is_outdated(started.place) else started

    def _start(self) -> Started:
        finish, ahead = self._finish(), self.prefetch_factor or 2
        place = self._epochs.begin()
        worker_seed = self._worker_seed(place)
        keys = self._epochs.keys(place, ahead * self.num_workers)
        tasks = map(PlannedRows, keys.each()) if isinstance(keys, Batches) else keys
        is_default = self.collate_fn is (self._collate if self._is_batched else self._convert)
        output = "torch" if self._follows_torch else self._output
        recipe = Recipe(
            self.dataset,
            self.collate_fn,
            is_default,
            self._is_batched,
            self.batch_size,
            self.drop_last,
            output,
        )
        batches: Iterator[Any]
        if self.num_workers:
            pool = self._workers(recipe, worker_seed, finish)
            in_order = self.in_order or not self._follows_torch
            batches = Prefetched(pool, tasks, ahead, self.timeout, self.persistent_workers, in_order)
        elif (gatherer := recipe.gatherer()) and isinstance(keys, Batches) and gatherer.covers(keys.rows):
            batches = gatherer.batches(keys)
            if finish and (self.pin_memory or self._output != "torch"):
                batches = map(finish, batches)
        else:
            # Unlike a generator, these go on after a batch has raised.
            batches = takewhile(lambda it: it is not End, map(Fetcher(recipe, gatherer), tasks))
            batches = map(finish, batches) if finish else batches
        if self._keys is None:
            # A stream can be wound forward only by reading it.
            skipped = sum(1 for _ in islice(batches, place.batch))
            refuse(skipped < place.batch, f"the state is at batch {place.batch}, but the epoch has {skipped}")
        self._epochs.begun(place)
        return Started(batches, place, len(place.plan.batches) if place.plan else None)

    def _is_first(self, warning: str) -> bool:
        is_first = warning not in self._warned
        self._warned.add(warning)
        return is_first

    def _note_ranks(self) -> None:
        # A stream may take its share by itself.
        has_share = (
            self._keys is None or self._epochs.rank is not None or getattr(self.dataset, "_is_ranked", False)
        )
        if not has_share and (ranks := _world_size()) > 1 and self._is_first("ranks"):
            LOGGER.warning(
                "this is one of %d processes, but its DataLoader has no rank, so each gets all the rows; use a "
                "DistributedSampler, or batchcli.torch.DataLoader, which Lightning and Accelerate can share out",
                ranks,
            )

    def _finish(self) -> Finish | None:
        pin = pinner() if self.pin_memory else None
        if self.pin_memory and not pin and self._is_first("pin"):
            warnings.warn("pin_memory=True has no effect: torch has no accelerator to pin for", stacklevel=5)
        return pin or converter(self._output)

    def _worker_seed(self, place: Place) -> int:
        epoch = place.start["epoch"]
        # torch draws it with or without workers, except for those that persist.
        if is_torch_generator(self.generator) and not (self.persistent_workers and epoch):
            return TorchDraws(self.generator).worker_seed()
        if not self.num_workers or (entropy := self._epochs.worker_entropy) is None:
            if self.num_workers and torch_hint() and self._is_first("workers"):
                LOGGER.warning(
                    "this DataLoader's workers get new random seeds; pass seed=%s", "N" + torch_hint()
                )
            return secrets.randbits(63)
        # A resumed stream is read again from its start, and must make the same random choices.
        batch = 0 if self._keys is None else place.batch
        sequence = np.random.SeedSequence(entropy, spawn_key=(epoch, batch, 0))
        return int(sequence.generate_state(1, np.uint64)[0]) >> 1

    def _init_fn(self) -> Callable[[int], object] | None:
        return self.worker_init_fn

    def _workers(self, recipe: Recipe, seed: int, finish: Finish | None) -> WorkerPool:
        if self._pool is not None and self._pool.close.alive:
            return self._pool
        context = _context_of(self.multiprocessing_context) or multiprocessing.get_context()
        pool = WorkerPool(context, self.num_workers, recipe, self._init_fn(), seed, finish)
        self._pool = pool if self.persistent_workers else None
        return pool


def _catch_mix_ups(dataset: Any, sampler: Any, batch_sampler: Any, collates_samples: bool) -> None:
    """These would give batches of the wrong shape or rows, or an error that does not say why."""
    refuse(hasattr(dataset, "iloc") and hasattr(dataset, "columns"), "wrap a DataFrame in a TableDataset")
    refuse(isinstance(dataset, pa.Table | pa.RecordBatch), "wrap an Arrow table in a TableDataset")
    refuse(isinstance(dataset, str | os.PathLike), "wrap a path in a TableDataset or a ShardDataset")
    if collates_samples:
        refuse(isinstance(sampler, PlannedBatchSampler), f"give a {type(sampler).__name__} as batch_sampler")
        if hasattr(dataset, "_as_frames"):
            raise OptionError("a ShardDataset's items are batches already: pass batch_size=None")
    is_known = isinstance(batch_sampler, PlannedBatchSampler) and isinstance(dataset, Sized)
    if is_known and (rows := batch_sampler._keys.rows) < len(dataset):
        message = "the %s was made for %d rows, so the rest of the dataset's %d are left out"
        LOGGER.warning(message, type(batch_sampler).__name__, rows, len(dataset))


def _world_size() -> int:
    group: Any = sys.modules.get("torch.distributed")
    if group and group.is_available() and group.is_initialized():
        return int(group.get_world_size())
    return int(size) if (size := os.environ.get("WORLD_SIZE", "")).isdecimal() else 1


def _context_of(context: object) -> BaseContext | None:
    if isinstance(context, str):
        methods = multiprocessing.get_all_start_methods()
        if context not in methods:
            raise OptionError(f"multiprocessing_context must be one of {', '.join(methods)}, not {context!r}")
        return multiprocessing.get_context(context)
    if context is None or isinstance(context, BaseContext):
        return context
    raise WrongTypeError(
        f"multiprocessing_context must be a context or a start method's name, not {context!r}"
    )
