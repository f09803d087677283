"""A loader's position in its sequence of epochs, and the state from which that position is restored."""

import copy
import hashlib
import operator
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import chain, islice, repeat
from typing import Any

from batchcli.api.data.batch_samplers import PlannedBatchSampler
from batchcli.api.data.checks import whole_number
from batchcli.api.data.seeding import TorchGenerator
from batchcli.api.loader.fetching import StreamProgress, saves_own_state
from batchcli.api.loader.order import Order, PlannedPass, Planner, PlanRequest
from batchcli.core.errors import OptionError

STATE_VERSION = 2
_REQUIRED_KEYS = {"epoch", "batch", "seed", "loader", "generators", "sampler_epoch", "rank", "last_keys"}
# Where these settings differ, a state resumes by its count of samples.
_RESHAPING_SETTINGS = ("batch_size", "num_replicas", "world_size")

# The values that a state has between two epochs. It also holds "version", "epoch", "seed", "loader", "rank",
# "sampler_epoch" and "generators".
_BETWEEN_EPOCHS: dict[str, Any] = {
    "batch": 0,
    "samples": 0,  # the epoch's rows that all ranks have had, or None if that isn't known
    "first_sample": 0,  # where batch 0 starts, after a change of the batch size or the number of ranks
    "order": None,  # the name of the planned order
    "order_seed": None,  # the seed to draw the epoch with, where the resumed sampler may not have it
    "last_keys": None,  # a digest of the latest batch's keys
    "chosen_epoch": None,  # the epoch that was last set on the sampler
    "generators_at_iter": None,  # their states when `iter` was called
    "generators_at_draw": None,  # their states when the sampler was asked for its first key
    "worker_seed": None,
    "stream": None,
}

# The loaded states of torch's global generator that no loader has restored yet. Loaders that were saved together
# share one, and restoring it for each of them would give them all the same order.
_unrestored_global_states: set[str] = set()


@dataclass
class Pass:
    """One iteration over a loader."""

    state: dict[str, Any]  # the loader's state when the pass began
    loaded: dict[str, Any] | None  # the loaded state that it resumes
    stream: StreamProgress
    batch: int  # how many batches the caller has had
    has_begun: bool = False  # whether the caller has asked for a batch
    is_over: bool = False
    planner: Planner | None = None
    plan: PlannedPass | None = None
    unplanned_keys: Iterator[Any] | None = None
    # The keys of recent batches, by how many batches the caller has had with them. A plan needs none.
    recent_keys: dict[int, Any] = field(default_factory=dict)
    epochs_used: int = 1  # a batch sampler may go through one of our samplers several times
    epochs_after_draw: tuple[int, int | None] | None = None

    def __getstate__(self) -> dict[str, Any]:
        plan = self.plan and PlannedPass(
            self.plan.batches, self.plan.samples, self.plan.order, self.plan.is_batched
        )
        return vars(self) | {"plan": plan, "unplanned_keys": None}

    def digest_last_keys(self) -> str | None:
        if self.plan is not None and self.batch:
            rows = self.plan.batches.between(self.batch - 1, self.batch).rows
            return _digest_keys(rows if self.plan.is_batched else rows[0])
        return _digest_keys(self.recent_keys[self.batch]) if self.batch in self.recent_keys else None


class Cursor:
    """Keeps a loader's position, given its source of order.

    A pass is opened when `iter` is called, drawn then or at its first batch, and begun at its first batch. Until it
    has begun, it costs no epoch and uses up no loaded state, because frameworks make iterators that they never use.
    """

    def __init__(
        self, order: Order, dataset: Any, stream_settings: dict[str, Any], keeps_workers: bool
    ) -> None:
        """`stream_settings` are those that shape the batches of an `IterableDataset`."""
        self.order = order
        self._dataset = dataset
        self._stream_settings = stream_settings if order.source is None else {}
        self._keeps_workers = keeps_workers
        self._current: Pass | None = None
        self._latest_stream: StreamProgress | None = None
        self._loaded: dict[str, Any] | None = None
        self._loaded_global_state: str | None = None
        self._epoch_last_seen: int | None = None  # on the sampler, while a loaded state waits

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass that of this epoch. A loaded state of the same epoch stays."""
        epoch = whole_number("epoch", epoch)
        loaded = self._find_loaded_state()
        self._current = None
        if not (loaded and loaded["epoch"] == epoch):
            self._loaded = None
            self.order.set_epoch(epoch)

    def open_pass(self) -> Pass:
        """Start an iteration: where a loaded state left off, or else at the start of the next epoch."""
        loaded = self._find_loaded_state()
        self._restore_global_generator()
        state = dict(loaded or self._describe_next_epoch())
        # The generators as they are when `iter` is called decide the order, so a resume needs them.
        if not state["generators_at_iter"]:
            state["generators_at_iter"] = self._get_generator_states()
        stream = StreamProgress([None] * self._stream_settings.get("num_workers", 0))
        if state["stream"]:
            stream = StreamProgress.from_state(state["stream"])
        self._current = Pass(state, loaded, stream, state["batch"])
        return self._current

    @contextmanager
    def replay_generators(self, current: Pass) -> Iterator[None]:
        """Wind the generators back while a resumed pass is drawn again, and then forward to the saved state."""
        if not (current.loaded and current.loaded["generators_at_iter"]):
            yield
            return
        states = zip(self._get_generator_states(), current.loaded["generators"], strict=True)
        # A generator whose state was not saved is left where drawing the pass again leaves it.
        states_now = [state if saved else None for state, saved in states]
        self._set_generator_states(current.loaded["generators_at_iter"])
        try:
            yield
        finally:
            self._set_generator_states(states_now)

    def open_keys(self, current: Pass) -> None:
        """Call `iter` on the source of keys, unless the pass can be planned."""
        if current.state["first_sample"] or not self.order.draws_during_pass:
            current.planner = self.order.find_planner()
        if current.planner is None and self.order.source is not None:
            with self._pin_epoch(current):
                current.unplanned_keys = iter(self.order.source)

    @contextmanager
    def draw_keys(self, current: Pass, ahead: int, reopens: bool) -> Iterator[PlannedPass | Iterator[Any]]:
        """Yield the pass's plan, or else its remaining keys, which may be taken `ahead` batches before the caller.

        With `reopens`, `iter` is called on the source of keys again, as torch does when it starts workers.
        """
        if not current.loaded and current.has_begun:
            current.state.update(epoch=self.order.epoch, sampler_epoch=self.order.sampler_epoch)
        if current.state["generators_at_draw"]:
            self._set_generator_states(current.state["generators_at_draw"])
        current.state["generators_at_draw"] = self._get_generator_states()
        with self._pin_epoch(current):
            if current.planner:
                yield self._plan(current, current.planner)
            elif current.state["first_sample"]:
                raise OptionError(
                    f"can't resume at another batch size or number of ranks with a {type(self.order.sampler).__name__}",
                    "use one of batchcli's samplers",
                )
            elif current.unplanned_keys is None:
                yield repeat(None)
            else:
                keys = iter(self.order.source) if reopens else current.unplanned_keys
                yield self._follow_keys(current, keys, ahead)
            current.epochs_used = max(1, self.order.counter._epoch - current.state["epoch"])
        current.epochs_after_draw = self.order.epoch, self.order.sampler_epoch
        self._epoch_last_seen = self._get_epoch_on_sampler()

    def is_outdated(self, current: Pass) -> bool:
        """Tell whether another epoch or state was chosen between `iter` and the first batch, as Lightning does."""
        if current.loaded is not self._find_loaded_state():
            return True
        if current.loaded or self.order.draws_like_torch:
            return False
        return current.epochs_after_draw != (self.order.epoch, self.order.sampler_epoch)

    def begin_pass(self, current: Pass) -> None:
        """Use up the pass's epoch and the loaded state."""
        order = self.order
        if not current.loaded:
            current.state["epoch"] = order.epoch
        if order.foreign_epoch is None and order.counter._chosen_epoch is not None:
            chosen_epoch = order.counter._chosen_epoch + order.epoch_offset
            current.state["chosen_epoch"] = min(chosen_epoch, current.state["epoch"])
        if self._keeps_workers and self._latest_stream and not current.loaded:
            current.stream.earlier_positions = self._latest_stream.list_positions_for_next_epoch()
        order.epoch = current.state["epoch"] + current.epochs_used
        self._current = current
        self._latest_stream = current.stream
        self._loaded = None

    def _pin_epoch(self, current: Pass) -> Any:
        return self.order.pin(
            current.state["epoch"], current.state["sampler_epoch"], current.state["order_seed"]
        )

    def _plan(self, current: Pass, planner: Planner) -> PlannedPass:
        state = current.state
        current.plan = planner(
            PlanRequest(state["epoch"], state["first_sample"], state["order"], state["order_seed"])
        )
        count = len(current.plan.batches)
        if current.batch > count:
            raise OptionError(f"the state is at batch {current.batch}, but the epoch has {count}")
        self._check_same_order(current, "its weights, keys or indices have changed")
        return current.plan

    def _follow_keys(self, current: Pass, keys: Iterator[Any], ahead: int) -> Iterator[Any]:
        """Skip the keys of the batches that the caller has had, and remember the recent ones among the rest."""
        keys = _shield_from_iter(keys)
        if current.batch:
            current.recent_keys.update(deque(enumerate(islice(keys, current.batch), 1), maxlen=1))
            self._check_same_order(current, "give it a generator, or use one of batchcli's samplers")
        else:
            # A sampler that is a generator reads its epoch at its first key, which must happen while that is pinned.
            keys = chain(list(islice(keys, 1)), keys)
        recent_keys = current.recent_keys

        def remember(numbered: tuple[int, Any]) -> Any:
            number, batch_keys = numbered
            recent_keys[number] = batch_keys
            recent_keys.pop(number - ahead - 2, None)
            return batch_keys

        return map(remember, enumerate(keys, current.batch + 1))

    def _check_same_order(self, current: Pass, hint: str) -> None:
        """Refuse to resume a pass whose keys are not those that the state was saved with."""
        state = current.state
        is_same = not (current.plan and state["order"]) or current.plan.order == state["order"]
        if current.batch and is_same:
            found = current.digest_last_keys()
            # One rank's state may resume any rank, whose keys then differ.
            is_comparable = state["last_keys"] and state["rank"] == self.order.rank
            is_same = found == state["last_keys"] if is_comparable else found is not None
        if is_same:
            return
        if state["order_seed"] is not None and self.order.foreign_epoch is None:
            hint = (
                "an earlier release drew this epoch in an order that the state does not hold; "
                f"loader.set_epoch({state['epoch'] + 1}) goes on with the next epoch"
            )
        name = type(self.order.sampler).__name__
        raise OptionError(
            f"can't resume: {name} does not repeat the order in which the state was saved; {hint}"
        )

    def _get_epoch_on_sampler(self) -> int:
        """Return the number that a caller's `sampler.set_epoch` changes."""
        foreign_epoch = self.order.foreign_epoch
        return self.order.counter._epoch if foreign_epoch is None else foreign_epoch

    def _find_loaded_state(self) -> dict[str, Any] | None:
        """Return the loaded state that the next pass resumes, after heeding any epoch that was set on the sampler.

        A later epoch overrules the state. An earlier one comes from a caller that counts each run's epochs from 0,
        as Fabric does: the state stays, and that caller's numbers count on from the state's epoch.
        """
        loaded = self._loaded
        announced = self._get_epoch_on_sampler()
        if loaded is None or announced == self._epoch_last_seen:
            return loaded
        self._epoch_last_seen = announced
        is_foreign = self.order.foreign_epoch is not None
        saved = loaded["sampler_epoch"] if is_foreign else loaded["epoch"]
        # A loader that is cycled within one of the caller's epochs is ahead of the epoch that was set.
        chosen = saved if loaded["chosen_epoch"] is None else loaded["chosen_epoch"]
        if announced > chosen and announced != saved:
            self.order.epoch_offset = 0
            self._loaded = None
            return None
        if is_foreign and announced < saved and not (loaded["batch"] or loaded["first_sample"]):
            # Between epochs, a foreign sampler still has the number of the epoch that is over.
            chosen += 1
            self._loaded = loaded | {"sampler_epoch": chosen}
        self.order.epoch_offset = max(0, chosen - announced)
        return self._loaded

    def _get_generator_states(self) -> list[str]:
        return [generator.get_state() for generator in self.order.generators]

    def _set_generator_states(self, states: list[Any]) -> None:
        for generator, state in zip(self.order.generators, states, strict=False):
            if state:
                generator.set_state(state)

    def _restore_global_generator(self) -> None:
        """Put torch's global generator where the loaded state has it, unless another loader has done so."""
        state = self._loaded_global_state
        self._loaded_global_state = None
        if self.order.global_generator and state in _unrestored_global_states:
            _unrestored_global_states.discard(state)
            self.order.global_generator.set_state(state)

    def _describe_settings(self) -> dict[str, Any]:
        settings = self._stream_settings | self.order.describe()
        if self.order.source is not None:
            with suppress(TypeError, NotImplementedError):
                settings["rows"] = len(self._dataset)
        return settings

    def _describe_next_epoch(self) -> dict[str, Any]:
        """Return the state at the start of the next epoch, without that of a stream."""
        generators = self._get_generator_states()
        if self._loaded_global_state:
            generators[-1] = self._loaded_global_state
        return _BETWEEN_EPOCHS | {
            "version": STATE_VERSION,
            "epoch": self.order.epoch,
            "seed": self.order.seed,
            "loader": self._describe_settings(),
            "rank": self.order.rank,
            "sampler_epoch": self.order.sampler_epoch,
            "generators": generators,
        }

    def save_state(self, has_workers: bool) -> dict[str, Any]:
        """Return the `state_dict`: a loaded state that is still unused, the pass under way, or the next epoch's
        start.
        """
        current_pass = self._current
        if loaded_state := self._find_loaded_state():
            state = loaded_state
        elif current_pass and current_pass.has_begun and not current_pass.is_over:
            state = self._describe_pass(current_pass, has_workers)
        else:
            state = self._describe_next_epoch()
            if current_pass and not current_pass.has_begun and not current_pass.loaded:
                # `iter` was called but gave no batch yet, so save the generators as they were before that call.
                state["generators"] = current_pass.state["generators_at_iter"]
            if self.order.source is None and saves_own_state(self._dataset):
                stream = StreamProgress([None] * self._stream_settings["num_workers"])
                if self._keeps_workers and self._latest_stream:
                    stream.positions = self._latest_stream.list_positions_for_next_epoch()
                state["stream"] = stream.to_state() | {"dataset": self._dataset.state_dict()}
        return copy.deepcopy(state)

    def _describe_pass(self, current: Pass, has_workers: bool) -> dict[str, Any]:
        generators: list[str | None] = list(self._get_generator_states())
        if has_workers:
            # Prefetching has taken these past the caller's batch, and drawing the pass again will take them there.
            own_count = len(self.order.own_generators)
            generators[:own_count] = [None] * own_count
        state: dict[str, Any] = current.state | {
            "batch": current.batch,
            "samples": None,
            "rank": self.order.rank,
            "last_keys": current.digest_last_keys(),
            "generators": generators,
        }
        if state["order_seed"] is None:
            state["order_seed"] = self.order.distributed_seed
        if current.plan:
            state["samples"] = int(current.plan.samples[current.batch])
            state["order"] = current.plan.order
        elif self.order.draws_during_pass and self.order.find_planner():
            state["samples"] = min(current.batch * self.order.source.batch_size, len(self.order.sampler))
        if self.order.source is None:
            state["stream"] = current.stream.to_state()
            if saves_own_state(self._dataset):
                state["stream"]["dataset"] = self._dataset.state_dict()
        return state

    def load_state(self, saved: Mapping[str, Any], framework_seed: int | None = None) -> None:
        """Check a `state_dict`, and make the next pass resume from it.

        `framework_seed` is the seed that Lightning's `DistributedSampler` had before it was given the loader's.
        """
        is_state = isinstance(saved, Mapping) and saved.keys() >= _REQUIRED_KEYS
        if not is_state or saved.get("version") not in (1, STATE_VERSION):
            raise OptionError(
                "this is not the state_dict of a batchcli DataLoader, or is that of a newer release"
            )
        order = self.order
        state = _BETWEEN_EPOCHS | copy.deepcopy(dict(saved))
        for name in ("epoch", "batch", "first_sample"):
            state[name] = whole_number(name, state[name])
        if state["version"] == 1:
            state = self._upgrade_version_1(state, framework_seed)
        settings = self._describe_settings()
        if self._check_settings(state, settings):
            first_sample = whole_number("samples", state["samples"] or 0)
            state.update(batch=0, first_sample=first_sample, last_keys=None)
        order.adopt_saved_seed(state["seed"])
        state.update(loader=settings, seed=order.seed)
        self._load_generators(state)
        if state["stream"] and "dataset" in state["stream"] and saves_own_state(self._dataset):
            self._dataset.load_state_dict(copy.deepcopy(state["stream"]["dataset"]))
        order.epoch_offset = 0
        order.set_epoch(state["epoch"])
        if (
            order.foreign_epoch is not None
            and state["sampler_epoch"] is not None
            and hasattr(order.sampler, "set_epoch")
        ):
            order.sampler.set_epoch(state["sampler_epoch"])
        state["sampler_epoch"] = order.sampler_epoch
        self._loaded = state
        self._current = None
        self._epoch_last_seen = self._get_epoch_on_sampler()

    def _load_generators(self, state: dict[str, Any]) -> None:
        """Restore the loader's own generators now, and have the global one restored by the next `iter`."""
        own_count = len(self.order.own_generators)
        count = len(self.order.generators)
        # The loader that saved the state may not have followed the global generator.
        for name in ("generators", "generators_at_iter", "generators_at_draw"):
            if state[name] is not None:
                state[name] = [*state[name], None][:count]
        self._set_generator_states(state["generators"][:own_count])
        self._loaded_global_state = state["generators"][-1] if count > own_count else None
        if self._loaded_global_state:
            _unrestored_global_states.add(self._loaded_global_state)

    def _check_settings(self, state: Mapping[str, Any], settings: Mapping[str, Any]) -> bool:
        """Refuse the state of an unlike loader. Return whether the batch size or the number of ranks has changed."""
        saved = state["loader"]
        # A switch that an earlier release did not know counts as off.
        changed = [
            name
            for name in {**settings, **saved}
            if (settings.get(name) or None) != (saved.get(name) or None)
        ]
        if "num_replicas" in changed and "num_samples" in changed:
            # That is one rank's share.
            changed.remove("num_samples")
        for name in changed:
            reason = self._explain_fixed_setting(name, state)
            if reason is not None:
                raise OptionError(
                    f"the state was saved with {name}={saved.get(name)!r}, but this loader has {settings.get(name)!r}",
                    reason,
                )
        return bool(changed)

    def _explain_fixed_setting(self, name: str, state: Mapping[str, Any]) -> str | None:
        """Return why a setting must be that of the state, which may be an empty text. Return None if it may differ."""
        if name not in _RESHAPING_SETTINGS or self.order.source is None:
            return ""
        if not (state["batch"] or state["first_sample"]):
            return None
        if state["samples"] is None:
            return "within an epoch, only a state of this release and of batchcli's samplers allows that"
        if name == "batch_size" and isinstance(self.order.sampler, PlannedBatchSampler):
            options = self.order.sampler._options
            if not (options.has_one_row_order or options.keeps_groups_whole):
                return "this sampler's order depends on it, so it can change only between epochs"
        return None

    def _upgrade_version_1(self, state: dict[str, Any], framework_seed: int | None) -> dict[str, Any]:
        """Return a state of version 1 in today's form.

        Version 1 kept its own generators as they were at `iter`, and the global one under "torch". It drew two
        orders that no longer exist, whose epochs are finished with "order_seed".
        """
        own = state["generators"]
        unsaved = [None] * len(own)
        global_states = state.pop("torch", None) or {}
        state.update(version=STATE_VERSION, generators=[*own, global_states.get("now")])
        if not (state["batch"] or state["first_sample"]):
            return state | {"order": None}
        start = global_states.get("start")
        state.update(
            samples=state["samples"] or None,
            generators=[*unsaved, global_states.get("now")],
            generators_at_iter=[*own, start],
            generators_at_draw=[*unsaved, start],
            worker_seed=global_states.get("worker_seed"),
        )
        if start and global_states.get("by_epoch"):
            # Once the epoch had jumped, the order was that of the global generator's initial seed.
            generator = TorchGenerator.from_seed(0)
            generator.set_state(start)
            state["order_seed"] = generator.initial_seed
        elif framework_seed is not None:
            # Lightning's sampler often kept its own seed, with which a planned order's name begins.
            state["order_seed"] = int(state["order"].split()[0]) if state["order"] else framework_seed
        return state


def _shield_from_iter(keys: Iterator[Any]) -> Iterator[Any]:
    """Yield the keys without calling `iter` again, which restarts Lightning's iterator for predicting."""
    with suppress(StopIteration):
        while True:
            yield next(keys)


def _digest_keys(keys: Any) -> str:
    return hashlib.sha256(repr(_make_comparable(keys)).encode()).hexdigest()[:16]


def _make_comparable(key: Any) -> object:
    """Return the key without anything that differs between processes, such as an object's address."""
    key = key.tolist() if hasattr(key, "tolist") else key
    if isinstance(key, list | tuple):
        return list(map(_make_comparable, key))
    with suppress(TypeError):
        return operator.index(key)
    return key if isinstance(key, str | bytes | float) else type(key).__name__
