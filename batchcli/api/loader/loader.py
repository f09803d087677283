"""The DataLoader and its iterator."""

import multiprocessing
import os
import secrets
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from itertools import chain, takewhile
from multiprocessing.context import BaseContext
from typing import Any, Generic, NoReturn, Self

import numpy as np
import pyarrow as pa

from batchcli.api.data.batch_samplers import BatchSamplerRows, PlannedBatchSampler
from batchcli.api.data.checks import MisuseError, check_size, whole_number
from batchcli.api.data.collate import (
    OUTPUTS,
    Finish,
    choose_converter,
    choose_pinner,
    default_collate,
    default_convert,
    import_torch,
)
from batchcli.api.data.datasets import Sample, is_stream
from batchcli.api.data.samplers import (
    BatchSampler,
    RandomSampler,
    SequentialSampler,
    count_batches,
    count_processes,
)
from batchcli.api.data.seeding import TorchGenerator, is_torch_generator, resolve_seed, suggest_torch_module
from batchcli.api.data.shard_dataset import ShardDataset
from batchcli.api.keywords import WrongTypeError
from batchcli.api.loader.cursor import Cursor, Pass
from batchcli.api.loader.fetching import (
    End,
    KeyFetcher,
    PlannedRows,
    Recipe,
    ReplayedStream,
    StreamFetcher,
    saves_own_state,
)
from batchcli.api.loader.order import Order, PlannedPass
from batchcli.api.loader.workers import InitFn, Prefetcher, WorkerPool
from batchcli.api.notes import LOGGER
from batchcli.core.errors import OptionError
from batchcli.core.options import refuse

_FIXED_ATTRIBUTES = ("dataset", "batch_size", "sampler", "batch_sampler", "drop_last", "persistent_workers")


class DataLoader(Generic[Sample]):
    """Batches of a dataset, with the arguments of `torch.utils.data.DataLoader`. Each iteration is the next epoch.

    `seed` and `rng` decide the order, as the command's flags do. Batches hold NumPy arrays unless the samples hold
    tensors or `output` is "torch", "pandas" or "arrow".

    >>> list(DataLoader(range(10), batch_size=4, shuffle=True, seed=42))
    [array([3, 4, 9, 7]), array([5, 1, 8, 2]), array([0, 6])]
    """

    # This has the name that it has in torch, because subclasses written for torch unset it.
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
        self._set_worker_options(
            num_workers, timeout, prefetch_factor, persistent_workers, multiprocessing_context
        )
        refuse(output not in (None, *OUTPUTS), f"output must be one of {', '.join(OUTPUTS)}, not {output!r}")
        if pin_memory and output not in (None, "torch"):
            raise OptionError(f"pin_memory gives tensors, not output={output!r}")
        if output == "torch":
            import_torch()
        has_sampler = sampler is not None or batch_sampler is not None
        refuse(rng != "native" and has_sampler, "rng is for shuffle=True; give it to the sampler instead")
        seed = resolve_seed(seed, generator, rng)
        _check_batching(dataset, batch_size, shuffle, sampler, batch_sampler, drop_last)
        if batch_sampler is not None:
            batch_size = None
        catch_mix_ups(dataset, sampler, batch_sampler, batch_size is not None and collate_fn is None)

        if not is_stream(dataset):
            if isinstance(batch_sampler, PlannedBatchSampler):
                sampler = BatchSamplerRows(dataset, batch_sampler)
            elif shuffle:
                sampler = RandomSampler(
                    dataset, generator=generator if is_torch_generator(generator) else None, rng=rng
                )
            elif sampler is None:
                sampler = SequentialSampler(dataset)
            if batch_size is not None:
                batch_sampler = BatchSampler(sampler, batch_size, drop_last)
        is_batched = batch_size is not None or batch_sampler is not None

        self.dataset = dataset
        self.batch_size = batch_size
        self.drop_last = drop_last
        self.sampler: Any = sampler
        self.batch_sampler: Any = batch_sampler
        self.collate_fn = collate_fn or (default_collate if is_batched else default_convert)
        self.pin_memory = pin_memory
        self.pin_memory_device = pin_memory_device
        self.in_order = in_order
        self.worker_init_fn = worker_init_fn
        self.generator = generator
        self.__initialized = True
        self._set_up(seed, output)

    def _set_worker_options(
        self, num_workers: int, timeout: float, prefetch_factor: int | None, persistent: bool, context: object
    ) -> None:
        self.num_workers = whole_number("num_workers", num_workers)
        refuse(timeout < 0, f"timeout must be 0 or more, not {timeout}")
        if not num_workers:
            refuse(prefetch_factor is not None, "prefetch_factor needs num_workers above 0")
            refuse(persistent, "persistent_workers needs num_workers above 0")
            refuse(context is not None, "multiprocessing_context needs num_workers above 0")
        self.prefetch_factor = 2 if num_workers else None
        if prefetch_factor is not None:
            self.prefetch_factor = whole_number("prefetch_factor", prefetch_factor)
        self.timeout = timeout
        self.persistent_workers = persistent
        self.multiprocessing_context = _resolve_context(context)

    def _set_up(self, seed: int | None, output: str | None) -> None:
        """Set the attributes that torch's loader lacks, once those that it has are there."""
        self._seed = seed
        self._output = output
        self._pool: WorkerPool | None = None
        self._latest_iterator: Callable[[], DataLoaderIter | None] | None = None
        self._warned_about: set[str] = set()
        self._cursor = self._make_cursor()

    def _make_cursor(self) -> Cursor:
        # Each worker runs a stream of its own, so their number shapes a stream's batches.
        stream_settings = {"batch_size": self.batch_size, "num_workers": max(self.num_workers, 1)}
        return Cursor(self._make_order(), self.dataset, stream_settings, self.persistent_workers)

    def _make_order(self) -> Order:
        return Order(self._key_source, self.generator, self._seed)

    def __setattr__(self, name: str, value: Any) -> None:
        refuse(
            name in _FIXED_ATTRIBUTES and self.__initialized,
            f"{name} can't be changed; make a new DataLoader",
        )
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pool": None, "_latest_iterator": None}

    @property
    def _key_source(self) -> Any:
        """The sampler that yields each batch's keys, or None for a stream."""
        return self.sampler if self.batch_sampler is None else self.batch_sampler

    @property
    def seed(self) -> int | None:
        """The seed behind the order, whether it was given or drawn."""
        return self._cursor.order.seed

    def __len__(self) -> int:
        """Return the number of batches in the epoch under way, or else in the next."""
        iterator = self._latest_iterator and self._latest_iterator()
        if iterator is not None and iterator.planned_length is not None:
            return iterator.planned_length
        if self._key_source is not None:
            return len(self._key_source)
        return count_batches(len(self.dataset), self.batch_size or 1, self.drop_last)

    def set_epoch(self, epoch: int) -> None:
        """Make the next iteration that of this epoch."""
        self._cursor.set_epoch(epoch)
        self._latest_iterator = None

    def state_dict(self) -> dict[str, Any]:
        """Return where the latest iteration stands, as plain values. "epoch" and "batch" name the next batch.

        "samples" counts the epoch's rows so far over all ranks, so the state also loads at another batch size or
        number of ranks.
        """
        return self._cursor.save_state(bool(self.num_workers))

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next iteration go on from where `state_dict` was called, without loading earlier samples."""
        self._cursor.load_state(state_dict)
        self._latest_iterator = None

    def __iter__(self) -> Iterator[Any]:
        if self.timeout and not self.num_workers:
            raise MisuseError("timeout needs num_workers above 0")
        if self.num_workers and self.prefetch_factor == 0:
            raise MisuseError("prefetch_factor must be above 0")
        if self._key_source is not self._cursor.order.source:
            # A subclass has put in a sampler of its own.
            self._cursor = self._make_cursor()
        self._warn_if_unsharded()
        iterator = DataLoaderIter(self, self._choose_finish())
        self._latest_iterator = weakref.ref(iterator)
        return iterator

    def _should_warn(self, topic: str) -> bool:
        """Return True only the first time for each topic."""
        is_new = topic not in self._warned_about
        self._warned_about.add(topic)
        return is_new

    def _warn_if_unsharded(self) -> None:
        # A stream may take its share by itself.
        if self._key_source is None or self._cursor.order.rank is not None:
            return
        if getattr(self.dataset, "_has_one_rank", False):
            return
        processes = count_processes()
        if processes > 1 and self._should_warn("ranks"):
            LOGGER.warning(
                "this is one of %d processes, but its DataLoader has no rank, so each gets all the rows; use a "
                "DistributedSampler, or batchcli.torch.DataLoader, which Lightning and Accelerate can share out",
                processes,
            )

    def _choose_finish(self) -> Finish | None:
        pin = choose_pinner() if self.pin_memory else None
        if self.pin_memory and not pin and self._should_warn("pin"):
            warnings.warn("pin_memory=True has no effect: torch has no accelerator to pin for", stacklevel=3)
        return pin or choose_converter(self._output)

    def _make_recipe(self) -> Recipe:
        is_batched = self.batch_size is not None or self.batch_sampler is not None
        return Recipe(
            self.dataset,
            is_stream=self._key_source is None,
            collate=self.collate_fn,
            is_default_collate=self.collate_fn is (default_collate if is_batched else default_convert),
            is_batched=is_batched,
            batch_size=self.batch_size,
            drop_last=self.drop_last,
            output=self._output,
        )

    @property
    def _has_running_workers(self) -> bool:
        return self._pool is not None and self._pool.is_open

    def _choose_worker_seed(self, current: Pass) -> int:
        """Return the seed of the first worker. torch draws it with or without workers, unless they are running."""
        if self._has_running_workers:
            return 0
        # A stream that is read again must make the same random choices. Other samples should get new ones.
        batch = 0 if self._key_source is None else current.batch
        generator = self._cursor.order.global_generator if self._seed is None else None
        if is_torch_generator(self.generator):
            generator = TorchGenerator(self.generator)
        if generator is None:
            return self._derive_worker_seed(current.state["epoch"], batch)
        state_before = generator.get_state()
        seed = generator.draw_seed()
        if self.persistent_workers and current.loaded and current.state["epoch"]:
            # The unbroken run still had its workers, and so drew nothing.
            generator.set_state(state_before)
        if current.state["worker_seed"] is not None:
            seed = current.state["worker_seed"]
        current.state["worker_seed"] = seed
        return _mix_seed(seed, 0, batch) if batch else seed

    def _derive_worker_seed(self, epoch: int, batch: int) -> int:
        if not self.num_workers:
            return 0
        seed = self._cursor.order.seed if self._seed is None else self._seed
        if seed is not None:
            return _mix_seed(seed, epoch, batch)
        if suggest_torch_module() and self._should_warn("workers"):
            LOGGER.warning(
                "this DataLoader's workers get new random seeds; pass seed=N%s", suggest_torch_module()
            )
        return secrets.randbits(63)

    def _get_worker_init_fn(self) -> InitFn:
        return self.worker_init_fn

    def _start_workers(self, recipe: Recipe, seed: int, finish: Finish | None) -> WorkerPool:
        """Return a new pool, or the one that persists from an earlier pass."""
        if self._pool is not None and self._pool.is_open:
            return self._pool
        context = _resolve_context(self.multiprocessing_context) or multiprocessing.get_context()
        pool = WorkerPool(context, self.num_workers, recipe, self._get_worker_init_fn(), seed, finish)
        self._pool = pool if self.persistent_workers else None
        return pool

    def _check_stream_length(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Return a stream's batches. A subclass may watch how many there are."""
        return batches


class DataLoaderIter:
    """One pass over a loader. As in torch, a batch that raises does not end it: the next call gives the next batch."""

    def __init__(self, loader: DataLoader[Any], finish: Finish | None) -> None:
        self._loader = loader
        self._cursor = loader._cursor
        self._finish = finish
        self._is_new = True
        self._open()

    def _open(self) -> None:
        """Do what torch does when `iter` is called, in the same order, since each step may draw random numbers."""
        loader = self._loader
        self._pass = self._cursor.open_pass()
        self._asked = self._pass.batch
        self._recipe = loader._make_recipe()
        self._is_drawn = False
        with self._cursor.replay_generators(self._pass):
            self._cursor.open_keys(self._pass)
            self._worker_seed = loader._choose_worker_seed(self._pass)
            if self._recipe.is_stream and not loader.num_workers:
                stream = self._pass.stream
                self._stream_fetcher = StreamFetcher(self._recipe, stream.positions[0], stream)
            # Without workers, torch draws the order only at the first batch.
            is_within_epoch = self._pass.batch or self._pass.state["generators_at_draw"]
            if loader.num_workers or is_within_epoch or not self._cursor.order.draws_like_torch:
                self._draw()

    def _draw(self) -> None:
        """Ask the sampler for this pass's keys, and set `_batches` to the iterator that fetches their batches."""
        loader = self._loader
        prefetched_batches = (loader.prefetch_factor or 0) * loader.num_workers
        starts_workers = bool(loader.num_workers) and not loader._has_running_workers
        calls_iter_again = starts_workers and self._cursor.order.draws_like_torch
        with self._cursor.draw_keys(self._pass, prefetched_batches, calls_iter_again) as keys:
            batches = self._prefetch(keys) if loader.num_workers else self._fetch(keys)
        if self._recipe.is_stream:
            # A state of version 1 does not hold the dataset's position.
            has_position = self._pass.state["stream"] and "dataset" in self._pass.state["stream"]
            if not saves_own_state(loader.dataset) or (self._pass.batch and not has_position):
                # The dataset can't restore its position, so it resumes by reading and dropping the earlier batches.
                batches = ReplayedStream(batches, self._pass.stream)
                batches.skip(self._pass.batch)
            batches = loader._check_stream_length(batches)
        self._batches = batches
        self._is_drawn = True

    def _list_tasks(self, keys: PlannedPass | Iterator[Any]) -> Iterator[Any]:
        """Return what a fetcher needs for each of the remaining batches."""
        if not isinstance(keys, PlannedPass):
            return keys
        stretches = keys.split_from(self._pass.batch)
        if not keys.is_batched:
            return chain.from_iterable(stretch.rows.tolist() for stretch in stretches)
        return map(PlannedRows, chain.from_iterable(stretch.each() for stretch in stretches))

    def _prefetch(self, keys: PlannedPass | Iterator[Any]) -> Iterator[Any]:
        loader = self._loader
        return Prefetcher(
            loader._start_workers(self._recipe, self._worker_seed, self._finish),
            self._list_tasks(keys),
            self._pass.stream,
            ahead=loader.prefetch_factor or 2,
            timeout=loader.timeout,
            keeps_pool=loader.persistent_workers,
            # Only `batchcli.torch` heeds `in_order`.
            in_order=loader.in_order or self._cursor.order.global_generator is None,
        )

    def _fetch(self, keys: PlannedPass | Iterator[Any]) -> Iterator[Any]:
        """Return the batches, made in this process. Unlike a generator, the result goes on after an exception."""
        finish = self._finish
        batches: Iterator[Any]
        if self._recipe.is_stream:
            batches = takewhile(
                lambda batch: batch is not End, map(self._stream_fetcher.fetch, self._list_tasks(keys))
            )
        else:
            fetcher = KeyFetcher(self._recipe)
            gatherer = fetcher.gatherer
            if gatherer and isinstance(keys, PlannedPass) and gatherer.covers(keys.batches.rows):
                batches = chain.from_iterable(map(gatherer.gather_batches, keys.split_from(self._pass.batch)))
                if self._recipe.output == "torch" and not self._loader.pin_memory:
                    # The gatherer has made tensors already.
                    finish = None
            else:
                batches = map(fetcher.fetch, self._list_tasks(keys))
        return map(finish, batches) if finish else batches

    def _begin(self) -> None:
        if self._cursor.is_outdated(self._pass):
            self._open()
        self._pass.has_begun = True
        if not self._is_drawn:
            self._draw()
        self._cursor.begin_pass(self._pass)
        self._is_new = False

    @property
    def planned_length(self) -> int | None:
        """The number of batches in the pass, if it is planned and still under way."""
        return len(self._pass.plan.batches) if self._pass.plan and not self._pass.is_over else None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if self._is_new:
            self._begin()
        self._asked += 1
        try:
            batch = next(self._batches)
        except StopIteration:
            self._pass.is_over = True
            raise
        # A batch that raised counts only once the caller goes on, so that a state saved before that tries it again.
        self._pass.batch = self._asked
        return batch

    def __len__(self) -> int:
        return len(self._pass.plan.batches) if self._pass.plan else len(self._loader)

    def __getstate__(self) -> NoReturn:
        raise NotImplementedError("an iterator can't be pickled; the loader's state_dict() can")


def _check_batching(
    dataset: Any,
    batch_size: int | None,
    shuffle: bool | None,
    sampler: Any,
    batch_sampler: Any,
    drop_last: bool,
) -> None:
    """Refuse the combinations of arguments that torch refuses."""
    if is_stream(dataset):
        if shuffle or sampler is not None or batch_sampler is not None:
            raise OptionError("an IterableDataset has its own order: it takes no shuffle and no sampler")
        if batch_size is not None:
            check_size("batch_size", batch_size)
    refuse(shuffle and sampler is not None, "a sampler decides the order, so it takes no shuffle")
    if batch_sampler is not None and (batch_size != 1 or shuffle or sampler is not None or drop_last):
        raise OptionError(
            "a batch_sampler decides the batches, so it takes no batch_size, shuffle, sampler or drop_last"
        )
    refuse(drop_last and batch_size is None, "drop_last needs a batch_size")


def catch_mix_ups(dataset: Any, sampler: Any, batch_sampler: Any, stacks_samples: bool) -> None:
    """Refuse arguments that would give batches of the wrong shape or rows, or an error that does not say why."""
    refuse(hasattr(dataset, "iloc") and hasattr(dataset, "columns"), "wrap a DataFrame in a TableDataset")
    refuse(isinstance(dataset, pa.Table | pa.RecordBatch), "wrap an Arrow table in a TableDataset")
    refuse(isinstance(dataset, str | os.PathLike), "wrap a path in a TableDataset or a ShardDataset")
    if stacks_samples:
        refuse(isinstance(sampler, PlannedBatchSampler), f"give a {type(sampler).__name__} as batch_sampler")
        refuse(
            isinstance(dataset, ShardDataset),
            "a ShardDataset's items are batches already: pass batch_size=None",
        )
    if isinstance(batch_sampler, PlannedBatchSampler) and isinstance(dataset, Sized):
        rows = batch_sampler._keys.rows
        if rows < len(dataset):
            message = "the %s was made for %d rows, so the rest of the dataset's %d are left out"
            LOGGER.warning(message, type(batch_sampler).__name__, rows, len(dataset))


def _mix_seed(seed: int, epoch: int, batch: int) -> int:
    sequence = np.random.SeedSequence(seed, spawn_key=(epoch, batch, 0))
    return int(sequence.generate_state(1, np.uint64)[0]) >> 1


def _resolve_context(context: object) -> BaseContext | None:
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
