"""A loader's place in its sequence of epochs: the keys of each pass, and the state from which to resume one."""

import hashlib
import operator
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, islice, repeat
from typing import Any

import numpy as np

from batchcli.api.data.batch_samplers import PlannedBatchSampler
from batchcli.api.data.checks import whole_number
from batchcli.api.data.datasets import inherits
from batchcli.api.data.samplers import (
    BatchSampler,
    DistributedSampler,
    RowSampler,
    Seeded,
    SequentialSampler,
    SubsetRandomSampler,
)
from batchcli.api.data.seeding import TorchDraws, is_torch_generator
from batchcli.api.loader.gatherer import as_rows
from batchcli.core.errors import OptionError
from batchcli.core.plan import Batches

STATE_VERSION = 1
_SAMPLER_SETTINGS = (
    "batch_size",
    "drop_last",
    "replacement",
    "num_samples",
    "num_replicas",
    "shuffle",
    "_rng",
)
_KEYS = {"epoch", "batch", "seed", "loader", "generators", "sampler_epoch", "rank", "last_keys"}


@dataclass
class Place:
    """How far the caller has come in one pass."""

    start: dict[str, Any]
    batch: int = 0
    is_over: bool = False
    # The keys of recent batches, by how many batches the caller has had with them. Only where they can't be planned.
    recent: dict[int, Any] = field(default_factory=dict)
    plan: Batches | None = None

    def last_keys(self) -> str | None:
        """A digest of the keys of the caller's latest batch."""
        if self.plan is not None and self.batch:
            return _digest(self.plan.between(self.batch - 1, self.batch).rows)
        return _digest(self.recent[self.batch]) if self.batch in self.recent else None


class Epochs:
    def __init__(
        self, dataset: Any, source: Any, generator: Any, seed: int | None, outline: dict[str, Any]
    ) -> None:
        """`source` gives the keys of each batch, and is None for a stream, whose batching `outline` describes."""
        self._dataset, self._source, self._seed, self._outline = dataset, source, seed, outline
        self._samplers = [source]
        while (inner := getattr(self._samplers[-1], "sampler", None)) is not None:
            self._samplers.append(inner)
        self._core = self._samplers[-1]
        self._ours = self._core if isinstance(self._core, Seeded) else None
        if self._ours is not None and seed is not None:
            self._ours._borrow(seed)
        generators = (generator, getattr(self._core, "generator", None))
        self._generators = [TorchDraws(it) for it in generators if is_torch_generator(it)]
        self._has_generator = any(it is not None for it in generators)
        self._epoch = 0
        self._place: Place | None = None
        self._loaded: dict[str, Any] | None = None

    @property
    def seed(self) -> int | None:
        return self._ours.seed if self._ours is not None and self._ours._is_random else self._seed

    @property
    def worker_entropy(self) -> int | None:
        return self.seed if self._seed is None else self._seed

    @property
    def epoch(self) -> int:
        """That of the next pass. Our samplers count for themselves, since callers also set it on them."""
        return self._epoch if self._ours is None else self._ours._epoch

    def set_epoch(self, epoch: int) -> None:
        self._epoch, self._place = whole_number("epoch", epoch), None
        for sampler in self._samplers:
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(self._epoch)

    def begin(self) -> Place:
        """Call it before anything is drawn for the pass."""
        loaded, self._loaded = self._pending(), None
        self._place = Place(self._at_start() | loaded, loaded.get("batch", 0))
        return self._place

    def keys(self, place: Place, ahead: int) -> Batches | Iterator[Any]:
        """What is left of the pass: as a plan, or else key by key, up to `ahead` in front of the caller."""
        keys: Batches | Iterator[Any] | None = _planned(self._source)
        if isinstance(keys, Batches):
            if place.batch > len(keys):
                raise OptionError(f"the state is at batch {place.batch}, but the epoch has {len(keys)}")
            place.plan = keys
            self._check_order(place, "its weights, keys or indices have changed")
            keys = keys.between(place.batch, len(keys))
        elif self._source is None:
            keys = repeat(None)
        else:
            keys = self._drawn(place, ahead)
        self._epoch = place.start["epoch"] + 1
        if self._ours is not None:
            self._ours._epoch = self._epoch
        return keys

    def _drawn(self, place: Place, ahead: int) -> Iterator[Any]:
        keys = iter(self._source)
        if place.batch:
            place.recent.update(deque(enumerate(islice(keys, place.batch), 1), maxlen=1))
            self._check_order(place, "give it a generator, or use one of batchcli's samplers")
        elif self._ours is not None:
            # It must read its epoch before that moves on.
            keys = chain(list(islice(keys, 1)), keys)
        recent, count = place.recent, place.batch

        def noted(batch: Any) -> Any:
            nonlocal count
            count += 1
            recent[count] = batch
            recent.pop(count - ahead - 2, None)
            return batch

        return map(noted, keys)

    def _check_order(self, place: Place, hint: str) -> None:
        found, saved = place.last_keys(), place.start["last_keys"]
        # One rank's state may resume them all.
        is_comparable = saved and place.start["rank"] == self._rank
        if place.batch and (found is None or (is_comparable and found != saved)):
            name = type(self._core).__name__
            raise OptionError(
                f"can't resume: {name} does not repeat the order in which the state was saved; {hint}"
            )

    @property
    def _rank(self) -> int | None:
        holder = self._core._options if isinstance(self._core, PlannedBatchSampler) else self._core
        return rank if isinstance(rank := getattr(holder, "rank", None), int) else None

    def _pending(self) -> dict[str, Any]:
        """A loaded state holds until another epoch is chosen."""
        return self._loaded if self._loaded and self._loaded["epoch"] == self.epoch else {}

    def _at_start(self) -> dict[str, Any]:
        sampler_epoch = getattr(self._core, "epoch", None)
        return {
            "version": STATE_VERSION,
            "epoch": self.epoch,
            "batch": 0,
            "seed": self.seed,
            "loader": self._described(),
            "generators": [it.state() for it in self._generators],
            "sampler_epoch": sampler_epoch if isinstance(sampler_epoch, int) else None,
            "rank": self._rank,
            "last_keys": None,
        }

    def _described(self) -> dict[str, Any]:
        """What must be the same for a batch number to mean the same rows."""
        described = {"sampler": type(self._core).__name__, "generators": len(self._generators)}
        for name in _SAMPLER_SETTINGS:
            for value in (getattr(it, name, None) for it in self._samplers):
                if isinstance(value, int | str):
                    described[name.lstrip("_")] = value
        if isinstance(self._core, PlannedBatchSampler):
            options = vars(self._core._options).items()
            described |= {
                key: it for key, it in options if it not in (None, ()) and key not in ("rank", "seed")
            }
        if self._source is not None:
            with suppress(TypeError, NotImplementedError):
                described["rows"] = len(self._dataset)
        return self._outline | described

    def state(self) -> dict[str, Any]:
        place = self._place
        if place is None or place.is_over:
            return self._at_start() | self._pending()
        return place.start | {"batch": place.batch, "rank": self._rank, "last_keys": place.last_keys()}

    def load(self, state: Mapping[str, Any]) -> None:
        is_state = isinstance(state, Mapping) and state.keys() >= _KEYS
        if not is_state or state.get("version") != STATE_VERSION:
            raise OptionError(
                "this is not the state_dict of a batchcli DataLoader, or is that of a newer release"
            )
        here, saved = self._described(), state["loader"]
        for name in dict.fromkeys([*here, *saved]):
            # An earlier release did not know every switch.
            if (here.get(name) or None) != (saved.get(name) or None):
                raise OptionError(
                    f"the state was saved with {name}={saved.get(name)!r}, but this loader has {here.get(name)!r}"
                )
        epoch, batch = whole_number("epoch", state["epoch"]), whole_number("batch", state["batch"])
        ours = self._ours
        if ours is not None and ours._is_random:
            if ours._is_seed_given and not self._has_generator and ours.seed != state["seed"]:
                raise OptionError(
                    f"the state was saved with seed={state['seed']}, but this loader has {ours._seed}"
                )
            ours._seed = whole_number("seed", state["seed"], 0, 2**64 - 1)
        for generator, stored in zip(self._generators, state["generators"], strict=True):
            generator.restore(stored)
        self.set_epoch(epoch)
        if ours is None and state["sampler_epoch"] is not None and hasattr(self._core, "set_epoch"):
            self._core.set_epoch(state["sampler_epoch"])
        self._loaded = {"epoch": epoch, "batch": batch} | {it: state[it] for it in ("rank", "last_keys")}


def _planned(source: Any) -> Batches | None:
    """The next pass as arrays, if no code but ours has a say in it."""
    if inherits(source, PlannedBatchSampler, "__iter__"):
        batches: Batches = source._batches()
        return batches
    if not inherits(source, BatchSampler, "__iter__"):
        return None
    sampler = source.sampler
    if inherits(sampler, SequentialSampler, "__iter__"):
        rows = np.arange(len(sampler.data_source))
    elif inherits(sampler, RowSampler, "__iter__") or inherits(sampler, DistributedSampler, "__iter__"):
        rows = sampler._rows()
    elif inherits(sampler, SubsetRandomSampler, "__iter__"):
        keys = as_rows(sampler.indices)
        if keys is None or keys.ndim != 1 or keys.dtype.kind != "i":
            return None
        rows = keys[sampler._rows()]
    else:
        return None
    batches = Batches.of_size(rows, min(source.batch_size, len(rows) + 1))
    return batches.without_short_last(source.batch_size) if source.drop_last else batches


def _digest(keys: Any) -> str:
    return hashlib.sha256(repr(_comparable(keys)).encode()).hexdigest()[:16]


def _comparable(key: Any) -> object:
    """Without anything that differs between processes, such as an object's address."""
    key = key.tolist() if hasattr(key, "tolist") else key
    if isinstance(key, list | tuple):
        return list(map(_comparable, key))
    with suppress(TypeError):
        return operator.index(key)
    return key if isinstance(key, str | bytes | float) else type(key).__name__
