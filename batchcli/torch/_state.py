"""A loader's state, where torch's global generator has a say in its order."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.utils.data as td

from batchcli.api.data.datasets import inherits
from batchcli.api.data.seeding import TorchDraws
from batchcli.api.loader.planning import is_distributed
from batchcli.api.loader.state import Epochs, Place
from batchcli.core.plan import Batches
from batchcli.torch._samplers import _AsTorch

GLOBAL = TorchDraws(torch.default_generator)


class TorchEpochs(Epochs):
    """Resuming draws the pass again from where the generator stood then, and leaves it where it stood at the break."""

    # Until a batch is asked for, since Lightning makes an iterator that it never uses.
    loaded_generator: Mapping[str, Any] | None = None

    def __init__(
        self, dataset: Any, source: Any, generator: Any, seed: int | None, outline: dict[str, Any]
    ) -> None:
        # As in torch, a loader's generator is not its sampler's.
        super().__init__(dataset, source, generator, seed if generator is None else None, outline)
        # Lightning's wrapper for the ranks hides a sampler's generator.
        inner = getattr(getattr(getattr(self._core, "dataset", None), "_sampler", None), "generator", None)
        if isinstance(inner, torch.Generator):
            self._generators.append(TorchDraws(inner))

    @property
    def follows_torch(self) -> bool:
        core = self._core
        if core is None:
            return self._seed is None and not self._has_generator
        if self._ours is not None:
            return isinstance(core, _AsTorch) and not core._is_seed_given
        is_fixed = is_distributed(core) or inherits(core, td.SequentialSampler, "__iter__")
        return not (is_fixed or isinstance(core, list | tuple | range) or getattr(core, "generator", None))

    def put_off(self) -> None:
        """A pass has been asked for, and begins with its first batch."""
        self._place = self._latest = None

    def begin(self) -> Place:
        if self.loaded_generator:
            GLOBAL.restore(self.loaded_generator["now"])
        return super().begin()

    def keys(self, place: Place, ahead: int) -> Batches | Iterator[Any]:
        if saved := self.replayed(place):
            GLOBAL.restore(saved["start"])
        if self.follows_torch:
            place.start["torch"] = {
                "start": GLOBAL.state(),
                "worker_seed": place.start.pop("worker_seed", None),
            }
        if not isinstance(core := self._core, _AsTorch):
            return super().keys(place, ahead)
        if self.loaded_generator:
            core._goes_by_epoch = self.loaded_generator.get("by_epoch", False)
        else:
            core._goes_by_epoch |= bool(core._epochs_set) and place.start["epoch"] != core._next_epoch
        core._next_epoch = place.start["epoch"] + 1
        core._is_in_our_loader = True
        try:
            return super().keys(place, ahead)
        finally:
            core._is_in_our_loader = False

    def begun(self, place: Place) -> None:
        if saved := self.replayed(place):
            GLOBAL.restore(saved["now"])
        super().begun(place)

    def replayed(self, place: Place) -> Mapping[str, Any] | None:
        """The saved generator, if this pass is the one that it was saved in."""
        saved = self.loaded_generator
        return saved if saved and "start" in saved and place.is_resumed else None

    def state(self) -> dict[str, Any]:
        state = super().state()
        if not self.follows_torch:
            return state
        now = {"now": GLOBAL.state(), "by_epoch": getattr(self._core, "_goes_by_epoch", False)}
        return state | {"torch": self.loaded_generator or state.get("torch", {}) | now}

    def load(self, state: Mapping[str, Any]) -> None:
        super().load(state)
        self.loaded_generator = state.get("torch") if self.follows_torch else None
