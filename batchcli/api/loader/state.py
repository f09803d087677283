"""A loader's place in its sequence of epochs: the keys of each pass, and the state from which to resume one."""

import hashlib
import operator
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, islice, repeat
from typing import Any

from batchcli.api.data.batch_samplers import PlannedBatchSampler
from batchcli.api.data.checks import whole_number
from batchcli.api.data.samplers import Seeded
from batchcli.api.data.seeding import TorchDraws, is_torch_generator
from batchcli.api.loader.planning import Pass, planned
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
# Where these differ, a state resumes by its count of samples.
_SHAPE = ("batch_size", "num_replicas", "world_size")


@dataclass
class Place:
    """How far the caller has come in one pass."""

    start: dict[str, Any]
    batch: int = 0
    is_resumed: bool = False
    is_over: bool = False
    # The keys of recent batches, by how many batches the caller has had with them. Only where they can't be planned.
    recent: dict[int, Any] = field(default_factory=dict)
    plan: Pass | None = None
    mark: tuple[int, object] = (0, None)  # what had been set when it began

    def last_keys(self) -> str | None:
        """A digest of the keys of the caller's latest batch."""
        if self.plan is not None and self.batch:
            rows = self.plan.batches.between(self.batch - 1, self.batch).rows
            return _digest(rows if self.plan.is_batched else rows[0])
        return _digest(self.recent[self.batch]) if self.batch in self.recent else None


class Epochs:
    def __init__(
        self, dataset: Any, source: Any, generator: Any, seed: int | None, outline: dict[str, Any]
    ) -> None:
        """`source` gives the keys of each batch, and is None for a stream, whose batching `outline` describes."""
        self._dataset, self.source, self._seed, self._outline = dataset, source, seed, outline
        self._samplers = [source]
        while (
            inner := getattr(self._samplers[-1], "sampler", None)
        ) is not None and inner is not self._samplers[-1]:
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
        self._latest: Place | None = None  # even after another epoch is chosen
        self._epochs_set = 0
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
        self._epochs_set += 1
        for sampler in self._samplers:
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(self._epoch)

    def begin(self) -> Place:
        """Call it before anything is drawn for the pass."""
        loaded, self._loaded = self._pending(), None
        self._place = self._latest = Place(self._at_start() | loaded, loaded.get("batch", 0), bool(loaded))
        return self._place

    def begun(self, place: Place) -> None:
        """Call it once all has been drawn that comes before the first batch."""
        place.mark = self._mark()

    def is_outdated(self, place: Place) -> bool:
        """Before a pass's first batch: whether another epoch has been chosen since `iter`, as Lightning does."""
        if place is not self._latest or place.mark == self._mark():
            return False
        if self._ours is None and self._epochs_set == place.mark[0]:
            self._epoch = place.start["epoch"]
        wanted = self._at_start()
        if self._loaded or any(wanted[it] != place.start[it] for it in ("epoch", "sampler_epoch")):
            return True
        self._place = place
        self._move_on(place)
        return False

    def _mark(self) -> tuple[int, object]:
        return self._epochs_set, self._sampler_epoch if self._ours is None else self._ours._epochs_set

    def _move_on(self, place: Place) -> None:
        self._epoch = place.start["epoch"] + 1
        if self._ours is not None:
            self._ours._epoch = self._epoch

    def keys(self, place: Place, ahead: int) -> Batches | Iterator[Any]:
        """What is left of the pass: as a plan, or else key by key, up to `ahead` in front of the caller."""
        keys: Batches | Iterator[Any]
        if plan := planned(self.source, place.start["first_sample"], place.start["order"]):
            if place.batch > (count := len(plan.batches)):
                raise OptionError(f"the state is at batch {place.batch}, but the epoch has {count}")
            place.plan = plan
            self._check_order(place, "its weights, keys or indices have changed")
            keys = plan.batches.between(place.batch, count)
            keys = keys if plan.is_batched else iter(keys.rows.tolist())
        elif place.start["first_sample"]:
            raise OptionError(
                f"can't resume at another batch size or number of ranks with a {type(self._core).__name__}",
                "use one of batchcli's samplers",
            )
        elif self.source is None:
            keys = repeat(None)
        else:
            keys = self._drawn(place, ahead)
        self._move_on(place)
        return keys

    def _drawn(self, place: Place, ahead: int) -> Iterator[Any]:
        keys = _continuing(iter(self.source))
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
        is_comparable = saved and place.start["rank"] == self.rank
        is_reordered = place.plan and place.start["order"] and place.plan.order != place.start["order"]
        if is_reordered or (place.batch and (found is None or (is_comparable and found != saved))):
            name = type(self._core).__name__
            raise OptionError(
                f"can't resume: {name} does not repeat the order in which the state was saved; {hint}"
            )

    @property
    def rank(self) -> int | None:
        holder = self._core._options if isinstance(self._core, PlannedBatchSampler) else self._core
        return rank if isinstance(rank := getattr(holder, "rank", None), int) else None

    def _pending(self) -> dict[str, Any]:
        """A loaded state holds until another epoch is chosen."""
        loaded = self._loaded or {}
        holds = (loaded.get("epoch"), loaded.get("sampler_epoch")) == (self.epoch, self._sampler_epoch)
        return loaded if holds else {}

    @property
    def _sampler_epoch(self) -> int | None:
        return epoch if isinstance(epoch := getattr(self._core, "epoch", None), int) else None

    def _at_start(self) -> dict[str, Any]:
        return {
            "version": STATE_VERSION,
            "epoch": self.epoch,
            "batch": 0,
            "samples": 0,
            "first_sample": 0,  # where batch 0 starts, after a change of shape
            "order": None,
            "seed": self.seed,
            "loader": self._described(),
            "generators": [it.state() for it in self._generators],
            "sampler_epoch": self._sampler_epoch,
            "rank": self.rank,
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
        if self.source is not None:
            with suppress(TypeError, NotImplementedError):
                described["rows"] = len(self._dataset)
        return self._outline | described

    def state(self) -> dict[str, Any]:
        place = self._place
        if place is None or place.is_over:
            return self._at_start() | self._pending()
        here = {"batch": place.batch, "rank": self.rank, "last_keys": place.last_keys(), "samples": None}
        if place.plan:
            here |= {"samples": int(place.plan.samples[place.batch]), "order": place.plan.order}
        return place.start | here

    def load(self, state: Mapping[str, Any]) -> None:
        is_state = isinstance(state, Mapping) and state.keys() >= _KEYS
        if not is_state or state.get("version") != STATE_VERSION:
            raise OptionError(
                "this is not the state_dict of a batchcli DataLoader, or is that of a newer release"
            )
        here, saved = self._described(), state["loader"]
        # An earlier release did not know every switch.
        changed = [
            it for it in dict.fromkeys([*here, *saved]) if (here.get(it) or None) != (saved.get(it) or None)
        ]
        if "num_replicas" in changed:
            # It is a rank's share.
            changed = [it for it in changed if it != "num_samples"]
        epoch, batch = whole_number("epoch", state["epoch"]), whole_number("batch", state["batch"])
        position: dict[str, Any] = {
            "batch": batch,
            "first_sample": whole_number("first_sample", state.get("first_sample", 0)),
        }
        position |= {it: state.get(it) for it in ("samples", "order", "rank", "last_keys")}
        for name in changed:
            if (why := self._why_fixed(name, state)) is not None:
                raise OptionError(
                    f"the state was saved with {name}={saved.get(name)!r}, but this loader has {here.get(name)!r}",
                    why,
                )
        if changed:
            samples = whole_number("samples", state.get("samples") or 0)
            position |= {"batch": 0, "first_sample": samples, "last_keys": None}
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
        self._loaded = position | {"epoch": epoch, "sampler_epoch": self._sampler_epoch}

    def _why_fixed(self, name: str, state: Mapping[str, Any]) -> str | None:
        """None if a setting may differ from the state's."""
        if name not in _SHAPE or self.source is None:
            return ""
        if not (state["batch"] or state.get("first_sample")):
            return None
        if state.get("samples") is None:
            return "within an epoch, only a state of this release and of batchcli's samplers allows that"
        if name == "batch_size" and isinstance(self._core, PlannedBatchSampler):
            options = self._core._options
            if not (options.sampler_kind.orders_rows or options.sampler_kind.key == "group"):
                return "this sampler's order depends on it, so it can change only between epochs"
        return None


def _continuing(keys: Iterator[Any]) -> Iterator[Any]:
    """Some iterators, such as Lightning's for predicting, start again each time that `iter` is called on them."""
    with suppress(StopIteration):
        while True:
            yield next(keys)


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
