"""The DataLoader."""

import inspect
import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial, wraps
from itertools import count
from multiprocessing.context import BaseContext
from typing import Any, cast

import numpy as np
import torch
import torch.utils.data as td
from torch.utils.data._utils.worker import _generate_state

from batchcli.api.data.datasets import Sample
from batchcli.api.data.seeding import TorchDraws
from batchcli.api.keywords import Function
from batchcli.api.loader import loader
from batchcli.api.loader.iterator import Started
from batchcli.api.loader.state import Place
from batchcli.core.options import refuse
from batchcli.torch._collate import default_collate
from batchcli.torch._samplers import RandomSampler, WholeBatches
from batchcli.torch._state import GLOBAL, TorchEpochs


def _rebuildable(init: Function) -> Function:
    """Lightning repeats the first call with a new batch sampler of our class, and with batch_size=1 to go with it."""
    signature = inspect.signature(init)

    @wraps(init)
    def rebuilding(self: Any, *arguments: Any, **keywords: Any) -> None:
        if (
            "drop_last" in keywords
            and (own := keywords.get("batch_sampler")) is not None
            and keywords.get("batch_size") == 1
        ):
            given = signature.bind_partial(self, *arguments).arguments | keywords
            if isinstance(own, WholeBatches):
                given |= {it: getattr(own, it) for it in ("sampler", "batch_size", "drop_last")} | {
                    "batch_sampler": None
                }
                if given.get("seed") is not None and type(own.sampler) is td.DistributedSampler:
                    own.sampler.seed = given["seed"]
            init(**given)
        else:
            init(self, *arguments, **keywords)

    return cast(Function, rebuilding)


class DataLoader(loader.DataLoader[Sample], td.DataLoader[Sample]):
    """`torch.utils.data.DataLoader`, with the same batches, sooner, and with `state_dict` and `set_epoch`.

    With a `seed`, the order is that of the command's `--seed`, and torch's generator is left alone.

    >>> list(DataLoader(TensorDataset(torch.arange(10)), batch_size=5, shuffle=True, seed=42))
    [[tensor([3, 4, 9, 7, 5])], [tensor([1, 8, 2, 0, 6])]]
    """

    _collate, _convert = staticmethod(default_collate), staticmethod(td.default_convert)
    _Epochs, _follows_torch = TorchEpochs, True
    _epochs: TorchEpochs
    seed: int | None = None
    _iterator, _stream_length = None, None

    @_rebuildable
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
        given = {name: it for name, it in locals().items() if name not in ("self", "seed", "__class__")}
        if isinstance(dataset, td.IterDataPipe | td.MapDataPipe):
            # Only torch's loader knows how to shuffle and shard these.
            refuse(
                type(self) is not DataLoader or seed is not None, "a DataPipe needs torch's own DataLoader"
            )
            self.__class__ = td.DataLoader
            td.DataLoader.__init__(self, **given)
            return
        if collate_fn is td.default_collate and (batch_size is not None or batch_sampler is not None):
            given["collate_fn"] = None
        super().__init__(**given, seed=seed)
        # Lightning rebuilds a loader from the attributes that are named as its arguments are.
        self.seed = seed if self.seed is None else self.seed
        self._dataset_kind = int(self._keys is None)
        self.check_worker_number_rationality()

    def _sampler(self, dataset: Any, shuffle: bool | None, generator: Any, rng: str) -> Any:
        return RandomSampler(dataset, generator=generator) if shuffle else td.SequentialSampler(dataset)

    def _batch_sampler(self, sampler: Any, batch_size: int, drop_last: bool, collate_fn: object) -> Any:
        # Lightning asks more of a subclass's arguments if the batch sampler is not torch's own.
        is_plain = type(self) is DataLoader and collate_fn in (None, default_collate)
        kind = WholeBatches if is_plain else td.BatchSampler
        return kind(sampler, batch_size, drop_last)

    def __len__(self) -> int:
        if self._keys is None:
            self._stream_length = len(self.dataset)
        return super().__len__()

    def state_dict(self) -> dict[str, Any]:
        """Where the latest iteration stands. If the order came from torch's generator, loading it restores that."""
        state = super().state_dict()
        if state["batch"] and self.num_workers and not self.in_order:
            warnings.warn(
                "with in_order=False, resuming within an epoch may repeat or skip batches", stacklevel=2
            )
        return state

    def _at_iter(self) -> Started | None:
        if self.pin_memory and self.pin_memory_device:
            warnings.warn("pin_memory_device is deprecated, and has no effect", stacklevel=3)
        epochs, self._drawn_seed = self._epochs, None
        is_eager = self.num_workers or epochs.loaded_generator or self._keys is None
        if is_eager or not epochs.follows_torch:
            return self._start()
        # As in torch, the workers' seed is drawn now, and the order at the first batch.
        self._finish()
        self._drawn_seed = (TorchDraws(self.generator) if self.generator else GLOBAL).worker_seed()
        epochs.put_off()
        return None

    def _current(self, started: Started | None) -> Started:
        started = super()._current(started)
        self._epochs.loaded_generator = None
        return started

    def _start(self) -> Started:
        started = super()._start()
        if self._stream_length is None:
            return started
        return replace(started, batches=map(self._within_length, started.batches, count(1)))

    def _within_length(self, batch: Any, number: int) -> Any:
        if number > (self._stream_length or 0):
            warnings.warn(
                f"Length of IterableDataset {self.dataset} was reported to be {self._stream_length}, but {number} "
                "samples have been fetched; each worker runs a copy of its own",
                stacklevel=3,
            )
        return batch

    def _worker_seed(self, place: Place) -> int:
        seed, self._drawn_seed = self._drawn_seed, None
        if seed is None and (self.generator is not None or self._seed is not None):
            return super()._worker_seed(place)
        if self._keys is None and (saved := self._epochs.replayed(place)):
            # A stream is read again from its start, and must make the same random choices.
            seed = saved["worker_seed"]
        elif seed is None:
            before, seed = GLOBAL.state(), GLOBAL.worker_seed()
            # Workers that persist draw it only in their first epoch.
            if (self._pool and self._pool.close.alive) or (self.persistent_workers and place.is_resumed):
                GLOBAL.restore(before)
        if self._epochs.follows_torch:
            place.start["worker_seed"] = seed
        return int(seed or 0)

    def _init_fn(self) -> Callable[[int], object]:
        return partial(_as_torchs_worker, self.worker_init_fn)


def _as_torchs_worker(init_fn: Callable[[int], object] | None, worker: int) -> None:
    info: Any = td.get_worker_info()
    np.random.seed(_generate_state(info.seed - worker, worker))
    if init_fn:
        init_fn(worker)
