"""What samplers have in common: a seed, an epoch, and a way into the planning code."""

import logging
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

from batchcli.api.data.checks import whole_number
from batchcli.api.data.seeding import drawn_seed, given_seed
from batchcli.api.notes import LOGGER, Notes
from batchcli.core.arrays import Ints
from batchcli.plan.keys import Keys
from batchcli.plan.options import OrderOptions
from batchcli.plan.samplers.base import sampling

Key = TypeVar("Key", covariant=True)

# As in torch, repeating or leaving out rows on request is no cause for a warning.
ROUTINE = Notes(level=logging.INFO)
_LISTED_AT_ONCE = 1 << 16


class Sampler(Generic[Key]):
    """The keys of a dataset in some order. A subclass defines `__iter__`, and usually `__len__`."""

    def __iter__(self) -> Iterator[Key]:
        raise NotImplementedError(f"{type(self).__name__} must define __iter__")


class Seeded(Sampler[Key]):
    """A sampler whose order depends on a seed and an epoch. Each pass is the next epoch."""

    # Defaults, for a subclass that never calls `__init__`.
    _epoch, _is_seed_given, _is_seed_borrowed, _is_random = 0, False, False, True
    _seed: int | None = None

    def __init__(self, seed: int | None, generator: Any, rng: str = "native") -> None:
        self.generator, self._rng = generator, rng
        self._seed = given_seed(seed, generator, rng)
        self._is_seed_given = self._seed is not None

    @property
    def seed(self) -> int:
        """The one given, else its loader's, else one that is drawn when it is first needed."""
        if self._seed is None:
            self._seed = drawn_seed(type(self).__name__)
        return self._seed

    @seed.setter
    def seed(self, seed: int) -> None:
        self._seed, self._is_seed_given, self._is_seed_borrowed = given_seed(seed, None), True, False

    def _borrow(self, seed: int) -> None:
        """Takes the seed of its first loader, whose order a later one must not change."""
        if not self._is_seed_given:
            self.seed, self._is_seed_borrowed = seed, True
        elif self._is_seed_borrowed and self._is_random and seed != self._seed:
            LOGGER.warning(
                "this %s keeps seed %d from an earlier DataLoader; make a new one for seed %d",
                type(self).__name__,
                self._seed,
                seed,
            )

    def set_epoch(self, epoch: int) -> None:
        """Makes the next pass that of this epoch."""
        self._epoch = whole_number("epoch", epoch)


class RowSampler(Seeded[int]):
    _upcoming: tuple[object, Iterator[Ints]] | None = None

    def _rows(self) -> Ints:
        """The next pass, without moving on to another epoch."""
        raise NotImplementedError

    def __iter__(self) -> Iterator[int]:
        # A generator, since torch's loader makes an iterator that it never starts, which must cost no epoch.
        rows = self._rows()
        self._epoch += 1
        for start in range(0, len(rows), _LISTED_AT_ONCE):
            yield from rows[start : start + _LISTED_AT_ONCE].tolist()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_upcoming": None}

    def _planned(self, keys: Keys, **settings: Any) -> Ints:
        call = (keys.rows, settings, self.seed)
        # Other libraries' streams run on from epoch to epoch, and starting anew would replay them all.
        if self._upcoming and self._upcoming[0] == (call, self._epoch) and self._rng != "native":
            orders = self._upcoming[1]
        else:
            options = OrderOptions(seed=self.seed, start_epoch=self._epoch, rng=self._rng, **settings)
            orders = sampling(keys, options, ROUTINE.say).orders()
        self._upcoming = ((call, self._epoch + 1), orders) if self._rng != "native" else None
        return next(orders)
