"""The samplers that torch has. Their orders come from the planning code that the command uses."""

import logging
from collections.abc import Iterable, Iterator, Sequence, Sized
from itertools import islice
from typing import Any, Generic, TypeVar

import numpy as np

from batchcli.api.data.checks import SampleError, check_size, check_switch, check_values, whole_number
from batchcli.api.data.nesting import is_tensor
from batchcli.api.data.seeding import TorchDraws, drawn_seed, given_seed, is_torch_generator
from batchcli.api.keywords import WrongTypeError
from batchcli.api.notes import LOGGER, Notes
from batchcli.core.arrays import Ints
from batchcli.core.options import refuse
from batchcli.plan.keys import Keys
from batchcli.plan.options import OrderOptions
from batchcli.plan.samplers.base import sampling

Key = TypeVar("Key", covariant=True)

# As in torch, repeating or leaving out rows on request is no cause for a warning.
ROUTINE = Notes(level=logging.INFO)
_LISTED_AT_ONCE = 1 << 16


class Sampler(Generic[Key]):
    """The keys of a dataset in some order. A subclass defines `__iter__`, and usually `__len__`.

    >>> class Backwards(Sampler):
    ...     def __iter__(self): return iter([2, 1, 0])
    >>> list(DataLoader([10, 11, 12], batch_size=3, sampler=Backwards()))
    [array([12, 11, 10])]
    """

    def __iter__(self) -> Iterator[Key]:
        raise NotImplementedError(f"{type(self).__name__} must define __iter__")


class Seeded(Sampler[Key]):
    """A sampler whose order depends on a seed and an epoch. Each pass is the next epoch."""

    # Defaults, for a subclass that never calls `__init__`.
    _epoch, _is_seed_given, _is_seed_borrowed, _is_random = 0, False, False, True
    _seed: int | None = None
    _epochs_set, _was_given_generator = 0, False

    def __init__(self, seed: int | None, generator: Any, rng: str = "native") -> None:
        self.generator, self._rng, self._was_given_generator = generator, rng, generator is not None
        self._seed = given_seed(seed, generator, rng)
        self._is_seed_given = self._seed is not None
        self._seeded()

    def _seeded(self) -> None:
        """For a subclass that keeps the signature."""

    @property
    def seed(self) -> int:
        """The one given, else its loader's, else one that is drawn when it is first needed."""
        if self._seed is None:
            self._seed = drawn_seed(type(self).__name__)
        return self._seed

    @seed.setter
    def seed(self, seed: int) -> None:
        self._seed, self._is_seed_given, self._is_seed_borrowed = given_seed(seed, None), True, False

    @property
    def _drawn_epoch(self) -> int:
        return self._epoch

    def _borrow(self, seed: int) -> None:
        """Takes the seed of its first loader, whose order a later one must not change."""
        if not self._is_seed_given:
            self.seed, self._is_seed_borrowed = seed, True
        elif self._is_seed_borrowed and self._is_random and seed != self._seed:
            message = "this %s keeps seed %d from an earlier DataLoader; make a new one for seed %d"
            LOGGER.warning(message, type(self).__name__, self._seed, seed)

    def set_epoch(self, epoch: int) -> None:
        """Makes the next pass that of this epoch."""
        self._epoch, self._epochs_set = whole_number("epoch", epoch), self._epochs_set + 1


class RowSampler(Seeded[int]):
    _upcoming: tuple[object, Iterator[Ints]] | None = None

    def _rows(self) -> Ints:
        """The next pass, without moving on to another epoch."""
        raise NotImplementedError

    def _pass(self) -> Ints:
        """For any loader but ours."""
        rows = self._rows()
        self._epoch += 1
        return rows

    def _draws(self) -> TorchDraws | None:
        """Where torch's order comes from, if that is the one to give."""
        return TorchDraws(self.generator) if is_torch_generator(self.generator) else None

    def __iter__(self) -> Iterator[int]:
        # A generator, since torch's loader makes an iterator that it never starts, which must cost no epoch.
        rows = self._pass()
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
            options = OrderOptions(seed=self.seed, start_epoch=self._drawn_epoch, rng=self._rng, **settings)
            orders = sampling(keys, options, ROUTINE.say).orders()
        self._upcoming = ((call, self._epoch + 1), orders) if self._rng != "native" else None
        return next(orders)


class SequentialSampler(Sampler[int]):
    """The keys in their order.

    >>> list(SequentialSampler("abc"))
    [0, 1, 2]
    """

    def __init__(self, data_source: Sized) -> None:
        self.data_source = data_source

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self.data_source)))

    def __len__(self) -> int:
        return len(self.data_source)


class RandomSampler(RowSampler):
    """A shuffle, or `num_samples` draws.

    >>> list(RandomSampler(range(10), seed=42))
    [3, 4, 9, 7, 5, 1, 8, 2, 0, 6]
    """

    def __init__(
        self,
        data_source: Sized,
        replacement: bool = False,
        num_samples: int | None = None,
        generator: Any = None,
        *,
        seed: int | None = None,
        rng: str = "native",
    ) -> None:
        super().__init__(seed, generator, rng)
        self.data_source, self.replacement, self._num_samples = data_source, replacement, num_samples
        check_switch("replacement", replacement, WrongTypeError)
        refuse(not len(data_source), "an empty dataset can't be shuffled")
        check_size("num_samples", self.num_samples)
        OrderOptions(sampler="random", replacement=replacement, num_samples=num_samples, rng=rng)

    @property
    def num_samples(self) -> int:
        return len(self.data_source) if self._num_samples is None else self._num_samples

    def __len__(self) -> int:
        return self.num_samples

    def _rows(self) -> Ints:
        count = len(self.data_source)
        refuse(not count, "an empty dataset can't be shuffled")
        if draws := self._draws():
            return draws.random_rows(count, self.num_samples, self.replacement)
        return self._planned(
            Keys(count), sampler="random", replacement=self.replacement, num_samples=self._num_samples
        )


class SubsetRandomSampler(RowSampler):
    """A shuffle of `indices`, which may be keys of any type.

    >>> sorted(SubsetRandomSampler([7, 3, 5], seed=0))
    [3, 5, 7]
    """

    def __init__(
        self, indices: Sequence[Any], generator: Any = None, *, seed: int | None = None, rng: str = "native"
    ) -> None:
        super().__init__(seed, generator, rng)
        self.indices = indices

    def __iter__(self) -> Iterator[Any]:
        keys = self.indices.tolist() if hasattr(self.indices, "tolist") else self.indices
        return (keys[at] for at in super().__iter__())

    def __len__(self) -> int:
        return len(self.indices)

    def _rows(self) -> Ints:
        """Positions in `indices`."""
        if draws := self._draws():
            return draws.permutation(len(self.indices))
        if not len(self.indices):
            return np.empty(0, np.int64)
        return self._planned(Keys(len(self.indices)), sampler="random")


class WeightedRandomSampler(RowSampler):
    """`num_samples` draws, each row in proportion to its weight.

    >>> list(WeightedRandomSampler([0, 1, 0], num_samples=3, seed=0))
    [1, 1, 1]
    """

    def __init__(
        self,
        weights: Any,
        num_samples: int,
        replacement: bool = True,
        generator: Any = None,
        *,
        seed: int | None = None,
        rng: str = "native",
    ) -> None:
        super().__init__(seed, generator, rng)
        check_size("num_samples", num_samples)
        check_switch("replacement", replacement)
        refuse(rng not in ("native", "torch"), f"rng={rng!r} has no weighted order to reproduce")
        check_values(weights)
        weights = weights.double().numpy(force=True) if is_tensor(weights) else weights
        weights = np.array(weights, np.float64)
        refuse(weights.ndim != 1, f"weights must be one number a row, not of shape {weights.shape}")
        self.weights, self.num_samples, self.replacement = self._as_weights(weights), num_samples, replacement

    def _as_weights(self, weights: Any) -> Any:
        return weights

    def __len__(self) -> int:
        return self.num_samples

    def _rows(self) -> Ints:
        weights = np.asarray(
            self.weights.numpy(force=True) if is_tensor(self.weights) else self.weights, np.float64
        )
        if len(wrong := np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))):
            raise SampleError(
                f"weight {wrong[0]} is {weights[wrong[0]]}, but must be a finite number, 0 or more"
            )
        if (usable := np.count_nonzero(weights)) < (1 if self.replacement else self.num_samples):
            how = "" if self.replacement else " without replacement"
            raise SampleError(
                f"{usable:,} weights are above 0, too few to draw {self.num_samples:,} rows{how}"
            )
        if draws := self._draws():
            return draws.weighted_rows(weights, self.num_samples, self.replacement)
        keys = Keys(len(weights), weights=weights)
        return self._planned(
            keys, weights="weights", replacement=self.replacement, num_samples=self.num_samples
        )


class BatchSampler(Sampler[list[Any]]):
    """Another sampler's keys, in lists of `batch_size`.

    >>> list(BatchSampler(range(5), batch_size=2, drop_last=False))
    [[0, 1], [2, 3], [4]]
    """

    def __init__(self, sampler: Iterable[Any], batch_size: int, drop_last: bool) -> None:
        check_size("batch_size", batch_size)
        check_switch("drop_last", drop_last)
        self.sampler, self.batch_size, self.drop_last = sampler, batch_size, drop_last

    def __iter__(self) -> Iterator[list[Any]]:
        keys = iter(self.sampler)
        least = self.batch_size if self.drop_last else 1
        while len(batch := list(islice(keys, self.batch_size))) >= least:
            yield batch

    def __len__(self) -> int:
        return batch_count(len(self.sampler), self.batch_size, self.drop_last)  # type: ignore[arg-type]


def batch_count(rows: int, size: int, drop_last: bool) -> int:
    return rows // size if drop_last else -(-rows // size)
