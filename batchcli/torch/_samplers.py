"""The samplers of rows."""

import sys
from collections.abc import Iterator
from typing import Any

import torch
import torch.utils.data as td
from xxhash import xxh3_64_intdigest

from batchcli.api.data import samplers
from batchcli.api.data.seeding import TorchDraws
from batchcli.api.data.whole_batches import SharedPass, WholeBatchKeys
from batchcli.api.loader.planning import cut, rows_of
from batchcli.core.arrays import Ints


class UnderAccelerate(samplers.Seeded[Any]):
    """Accelerate sets the epoch before each pass, to the same one again if the last loop ended with `break`."""

    _accelerates_epoch: int | None = None
    _repeats = 0

    def set_epoch(self, epoch: int) -> None:
        """Makes the next pass that of this epoch."""
        # Only its callers tell that from a user who asks for the same epoch.
        caller = sys._getframe(1)
        is_automatic = caller.f_globals.get("__name__") == "accelerate.data_loader" and (
            caller.f_back is not None and caller.f_back.f_code.co_name == "__iter__"
        )
        is_repeat = is_automatic and epoch == self._accelerates_epoch
        self._repeats = self._repeats + (self._epoch != epoch) if is_repeat else 0
        self._accelerates_epoch = epoch if is_automatic else None
        super().set_epoch(epoch)

    @property
    def _drawn_epoch(self) -> int:
        return self._epoch + (self._repeats << 32)


class _AsTorch(UnderAccelerate, samplers.RowSampler):
    """With no seed and no generator, a pass draws from torch's global generator just what torch's class would.

    That can't be resumed without a state, which Accelerate never keeps, nor Lightning between epochs. Both set
    the epoch, though. So from the time that it is set for another loader than ours, or set to jump, the order
    depends only on it and on torch's seed.
    """

    _goes_by_epoch = _is_in_our_loader = False
    _next_epoch = _salt = 0

    def _seeded(self) -> None:
        # So that a loader that is made anew for each epoch gets another order.
        self._salt = xxh3_64_intdigest(torch.get_rng_state().numpy().data)

    @property
    def _is_random(self) -> bool:  # type: ignore[override]
        """Whether a seed of ours decides."""
        return self._is_seed_given

    @property
    def seed(self) -> int:
        """The one given, else that of torch's generator."""
        if self._seed is not None:
            return self._seed
        if self.generator is None and self._accelerates_epoch is not None:
            return self._salt
        return int((self.generator or torch.default_generator).initial_seed())

    @seed.setter
    def seed(self, seed: int) -> None:
        samplers.Seeded.seed.fset(self, seed)  # type: ignore[attr-defined]

    def _pass(self) -> Ints:
        self._goes_by_epoch |= bool(self._epochs_set) and not self._is_in_our_loader
        return super()._pass()

    def _draws(self) -> TorchDraws | None:
        # Accelerate attaches a generator that it keeps equal on all ranks.
        is_attached = not self._was_given_generator and (
            type(self).__module__ == __name__ or not self.generator
        )
        if is_attached and (self._is_seed_given or self._goes_by_epoch):
            return None
        return super()._draws() or (None if self._is_seed_given else self._global_draws())

    def _global_draws(self) -> TorchDraws:
        return TorchDraws(torch.default_generator)


class RandomSampler(_AsTorch, samplers.RandomSampler, td.RandomSampler):
    """A shuffle, or `num_samples` draws: torch's, or with a `seed`, the command's.

    >>> _ = torch.manual_seed(0)
    >>> list(RandomSampler(range(5)))
    [1, 3, 4, 2, 0]
    """

    def _global_draws(self) -> TorchDraws:
        return TorchDraws(
            torch.Generator().manual_seed(super()._global_draws().worker_seed()), is_used_once=True
        )


class SubsetRandomSampler(_AsTorch, samplers.SubsetRandomSampler, td.SubsetRandomSampler):
    """A shuffle of `indices`.

    >>> sorted(SubsetRandomSampler([7, 3, 5]))
    [3, 5, 7]
    """


class WeightedRandomSampler(_AsTorch, samplers.WeightedRandomSampler, td.WeightedRandomSampler):
    """`num_samples` draws, each row in proportion to its weight.

    >>> list(WeightedRandomSampler([0, 1, 0], num_samples=3))
    [1, 1, 1]
    """

    def _as_weights(self, weights: Any) -> Any:
        return torch.from_numpy(weights)


class WholeBatches(td.BatchSampler):
    """A loader's own, where it has the default `collate_fn`. Accelerate takes both into a loader of torch's."""

    _cuts_plainly = True

    def __iter__(self) -> Iterator[list[int]]:
        rows = rows_of(self.sampler, is_whole_pass=True)
        shared = SharedPass(None if rows is None else cut(rows, self.batch_size, self.drop_last))
        batches = super().__iter__() if shared.plan is None else (it.tolist() for it in shared.plan.each())
        for number, batch in enumerate(batches):
            keys = WholeBatchKeys(batch)
            keys.shared, keys.number, keys.size = shared, number, len(batch)
            yield keys
