"""The samplers that torch has. Their orders come from the planning code that the command uses."""

import logging
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import asdict, dataclass
from functools import cache, wraps
from itertools import chain, islice
from typing import Any, Generic, Self, TypeVar

import numpy as np

from batchcli.api.data.checks import SampleError, check_size, check_switch, check_values, whole_number
from batchcli.api.data.nesting import is_tensor
from batchcli.api.data.seeding import TorchGenerator, draw_and_log_seed, is_torch_generator, resolve_seed
from batchcli.api.keywords import WrongTypeError
from batchcli.api.notes import LOGGER, Notes
from batchcli.commands.rules import check_order
from batchcli.core.arrays import Ints
from batchcli.core.errors import OptionError
from batchcli.core.options import refuse
from batchcli.plan.drawing import make_drawer
from batchcli.plan.foreign import distributed_shuffles
from batchcli.plan.keys import Keys
from batchcli.plan.options import OrderOptions

Key = TypeVar("Key", covariant=True)

# As in torch, repeating or leaving out rows on request is no cause for a warning.
ROUTINE_NOTES = Notes(level=logging.INFO)
_ROWS_LISTED_AT_ONCE = 1 << 16
# torch's RandomSampler draws this many rows at a time when it samples with replacement.
_TORCH_DRAWS_AT_ONCE = 32


class Sampler(Generic[Key]):
    """The keys of a dataset in some order. A subclass defines `__iter__`, and usually `__len__`.

    >>> class Backwards(Sampler):
    ...     def __iter__(self): return iter([2, 1, 0])
    >>> list(DataLoader([10, 11, 12], batch_size=3, sampler=Backwards()))
    [array([12, 11, 10])]
    """

    def __iter__(self) -> Iterator[Key]:
        raise NotImplementedError(f"{type(self).__name__} must define __iter__")


@dataclass
class _Progress:
    """How far an iterator has come in one pass over a sampler."""

    epoch: int
    generator: str | None  # the state of torch's generator before the pass, if the order is drawn from one
    yielded: int = 0
    is_over: bool = False


class EpochSampler(Sampler[Key]):
    """A sampler whose order is given by a seed and an epoch, or by a torch generator. Each pass is the next epoch."""

    # These are class attributes for the sake of subclasses that never call `__init__`.
    generator: Any = None
    _rng: str | None = None
    _is_random = True
    _seed: int | None = None
    _is_seed_given = False
    _is_seed_borrowed = False
    _is_seed_from_generator = False
    _epoch = 0
    _chosen_epoch: int | None = None  # the latest argument of `set_epoch`
    _progress: _Progress | None = None  # of the pass that is under way
    _loaded_progress: _Progress | None = None

    def __init__(self, seed: int | None, generator: Any, rng: str = "native") -> None:
        self.generator = generator
        self._rng = rng
        self._seed = resolve_seed(seed, generator, rng)
        self._is_seed_given = self._seed is not None and not is_torch_generator(generator)
        self._is_seed_from_generator = generator is not None

    @property
    def seed(self) -> int:
        """The seed that was given to the sampler or its loader, or else one that is drawn when first needed."""
        if generator := self._find_torch_generator():
            return generator.initial_seed
        if self._seed is None:
            self._seed = draw_and_log_seed(type(self).__name__)
        return self._seed

    @seed.setter
    def seed(self, seed: int) -> None:
        self._seed = resolve_seed(seed, None)
        self._is_seed_given = True
        self._is_seed_borrowed = False

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass that of this epoch."""
        self._epoch = self._chosen_epoch = whole_number("epoch", epoch)
        self._progress = None
        if self._loaded_progress and self._loaded_progress.epoch != epoch:
            self._loaded_progress = None

    def state_dict(self) -> dict[str, Any]:
        """Return the seed, the epoch and the number of keys given so far, as plain values."""
        progress = self._loaded_progress or self._progress or self._mark_start()
        return asdict(progress) | {"seed": self.seed if self._uses_seed else None}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next pass go on from where `state_dict` was called."""
        self._adopt_saved_seed(state_dict["seed"])
        progress = _Progress(state_dict["epoch"], state_dict["generator"], state_dict["yielded"])
        self._epoch = progress.epoch
        self._progress = None
        self._loaded_progress = progress if progress.yielded else None
        if progress.generator and is_torch_generator(self.generator):
            TorchGenerator(self.generator).set_state(progress.generator)

    def __iter__(self) -> Iterator[Key]:
        return _SamplerIterator(self)

    def _iterate_epoch(self, epoch: int) -> Iterator[Key]:
        """Yield the keys of one epoch, without moving on to the next."""
        raise NotImplementedError

    def _move_past(self, epoch: int) -> None:
        self._epoch = epoch + 1

    def _find_torch_generator(self) -> TorchGenerator | None:
        """Return the torch generator that the order is drawn from, or None if the seed and the epoch decide."""
        return None

    @property
    def _uses_seed(self) -> bool:
        return self._is_random and self._find_torch_generator() is None

    def _mark_start(self) -> _Progress:
        generator = self._find_torch_generator()
        return _Progress(self._epoch, generator.get_state() if generator else None)

    def _borrow_seed(self, seed: int) -> None:
        """Take the seed of the sampler's first loader. A later loader must not change the first one's order."""
        if not (self._is_seed_given or is_torch_generator(self.generator)):
            self.seed = seed
            self._is_seed_borrowed = True
        elif self._is_seed_borrowed and self._is_random and seed != self._seed:
            message = "this %s keeps seed %d from an earlier DataLoader; make a new one for seed %d"
            LOGGER.warning(message, type(self).__name__, self._seed, seed)

    def _adopt_saved_seed(self, seed: int | None, is_replaceable: bool = False) -> None:
        """Replace a seed that was drawn with that of a saved state. Refuse a state that contradicts a given seed.

        A seed that the sampler has borrowed from a loader's NumPy generator `is_replaceable` too.
        """
        if not self._uses_seed:
            return
        if (
            self._is_seed_given
            and not (self._is_seed_from_generator or is_replaceable)
            and seed != self._seed
        ):
            raise OptionError(f"the state was saved with seed={seed}, but this loader has {self._seed}")
        self._seed = whole_number("seed", seed, 0, 2**64 - 1)


class _SamplerIterator(Iterator[Key]):
    """One pass over an `EpochSampler`. It starts at its first key, since torch makes iterators that it never uses.

    torchdata saves the iterator's state beside the sampler's. Once the last key is out, only the iterator's state
    still tells that the resumed pass is empty.
    """

    def __init__(self, sampler: EpochSampler[Key]) -> None:
        self._sampler = sampler
        self._keys: Iterator[Key] = iter(())
        self._progress: _Progress | None = None

    def __next__(self) -> Key:
        progress = self._progress or self._start(self._sampler._loaded_progress)
        for key in self._keys:
            progress.yielded += 1
            return key
        progress.is_over = True
        if self._sampler._progress is progress:
            self._sampler._progress = None
        raise StopIteration

    def state_dict(self) -> dict[str, Any]:
        return asdict(self._progress) if self._progress else {}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if state_dict:
            self._start(_Progress(**state_dict))

    def _start(self, saved: _Progress | None) -> _Progress:
        sampler = self._sampler
        progress = saved or sampler._mark_start()
        self._keys = self._skip_yielded_keys(saved) if saved else sampler._iterate_epoch(progress.epoch)
        self._progress = progress
        sampler._progress = None if progress.is_over else progress
        sampler._loaded_progress = None
        sampler._move_past(progress.epoch)
        return progress

    def _skip_yielded_keys(self, saved: _Progress) -> Iterator[Key]:
        """Draw a saved pass again, and return the rest of its keys."""
        if saved.is_over:
            return iter(())
        sampler = self._sampler
        generator = sampler._find_torch_generator()
        state_now = generator.get_state() if generator else None
        if generator and saved.generator:
            generator.set_state(saved.generator)
        keys = sampler._iterate_epoch(saved.epoch)
        next(islice(keys, saved.yielded, saved.yielded), None)
        # Only the sampler's own generator is left where the saved pass had left it.
        if generator and state_now and sampler.generator is None:
            generator.set_state(state_now)
        return keys


class RowSampler(EpochSampler[int]):
    """A sampler that draws an epoch's rows as arrays, which a loader can cut into batches without a Python loop."""

    # The settings and the epoch that the open stream of orders will serve next, and that stream.
    _open_orders: tuple[object, Iterator[Ints]] | None = None

    def __len__(self) -> int:
        raise NotImplementedError

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_open_orders": None}

    def _draw_with_seed(self, seed: int, epoch: int) -> Ints:
        raise NotImplementedError

    def _draw_like_torch(self, generator: TorchGenerator) -> Iterator[Ints]:
        """Yield an epoch's rows in the pieces in which torch's sampler draws them. The last may be empty."""
        raise NotImplementedError

    def _draw_pieces(self, epoch: int) -> Iterator[Ints]:
        if generator := self._find_torch_generator():
            return self._draw_like_torch(generator)
        return iter([self._draw_with_seed(self.seed, epoch)])

    def _find_torch_generator(self) -> TorchGenerator | None:
        # A seed comes first, because Accelerate attaches a generator to every sampler that has none.
        if self._is_seed_given or not is_torch_generator(self.generator):
            return None
        return TorchGenerator(self.generator)

    def _iterate_epoch(self, epoch: int) -> Iterator[int]:
        return chain.from_iterable(
            rows[start : start + _ROWS_LISTED_AT_ONCE].tolist()
            for rows in self._draw_pieces(epoch)
            for start in range(0, len(rows), _ROWS_LISTED_AT_ONCE)
        )

    def _plan_rows(self, keys: Keys, seed: int, epoch: int, **settings: Any) -> Ints:
        """Return the rows that the command gives with these options."""
        call = (keys.rows, settings, seed)
        if self._open_orders and self._open_orders[0] == (call, epoch):
            orders = self._open_orders[1]
        else:
            options = OrderOptions(seed=seed, start_epoch=epoch, rng=self._rng or "native", **settings)
            orders = make_drawer(keys, check_order(options), ROUTINE_NOTES.say).epochs()
        # Other libraries' streams run on from epoch to epoch, and starting anew would replay all earlier epochs.
        if self._rng not in (None, "native"):
            self._open_orders = ((call, epoch + 1), orders)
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
        self.data_source = data_source
        self.replacement = replacement
        self._num_samples = num_samples
        check_switch("replacement", replacement, WrongTypeError)
        self._count_rows()
        check_size("num_samples", self.num_samples)
        check_order(
            OrderOptions(
                sampler="random", replacement=replacement, num_samples=num_samples, rng=rng or "native"
            )
        )

    @property
    def num_samples(self) -> int:
        return len(self.data_source) if self._num_samples is None else self._num_samples

    def __len__(self) -> int:
        return self.num_samples

    def _count_rows(self) -> int:
        count = len(self.data_source)
        refuse(not count, "an empty dataset can't be shuffled")
        return count

    def _draw_with_seed(self, seed: int, epoch: int) -> Ints:
        keys = Keys(self._count_rows())
        return self._plan_rows(
            keys, seed, epoch, sampler="random", replacement=self.replacement, num_samples=self._num_samples
        )

    def _draw_like_torch(self, generator: TorchGenerator) -> Iterator[Ints]:
        count = self._count_rows()
        piece_size = _TORCH_DRAWS_AT_ONCE if self.replacement else count
        whole_pieces, remainder = divmod(self.num_samples, piece_size)
        # torch draws a last permutation even if it needs no row of it, which advances the generator.
        for size in [*[piece_size] * whole_pieces, remainder]:
            if self.replacement:
                yield generator.draw_with_replacement(count, size)
            else:
                yield generator.draw_permutation(count)[:size]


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

    def __len__(self) -> int:
        return len(self.indices)

    def _iterate_epoch(self, epoch: int) -> Iterator[Any]:
        """Look up the keys, since the rows that this sampler draws are positions in `indices`."""
        keys = self.indices.tolist() if hasattr(self.indices, "tolist") else self.indices
        return map(keys.__getitem__, super()._iterate_epoch(epoch))

    def _draw_with_seed(self, seed: int, epoch: int) -> Ints:
        if not len(self.indices):
            return np.empty(0, np.int64)
        return self._plan_rows(Keys(len(self.indices)), seed, epoch, sampler="random")

    def _draw_like_torch(self, generator: TorchGenerator) -> Iterator[Ints]:
        yield generator.draw_permutation(len(self.indices))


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
        weights = _to_floats(weights).copy()
        refuse(weights.ndim != 1, f"weights must be one number a row, not of shape {weights.shape}")
        self.weights = self._store_weights(weights)
        self.num_samples = num_samples
        self.replacement = replacement

    def __len__(self) -> int:
        return self.num_samples

    def _store_weights(self, weights: Any) -> Any:
        """Return the array in the form that the `weights` attribute has."""
        return weights

    def _check_weights(self) -> Any:
        """Return the weights as an array. They are checked at each epoch, since the caller may change them."""
        weights = _to_floats(self.weights)
        wrong = np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))
        if len(wrong):
            raise SampleError(
                f"weight {wrong[0]} is {weights[wrong[0]]}, but must be a finite number, 0 or more"
            )
        usable = np.count_nonzero(weights)
        if usable < (1 if self.replacement else self.num_samples):
            manner = "" if self.replacement else " without replacement"
            raise SampleError(
                f"{usable:,} weights are above 0, too few to draw {self.num_samples:,} rows{manner}"
            )
        return weights

    def _draw_with_seed(self, seed: int, epoch: int) -> Ints:
        weights = self._check_weights()
        keys = Keys(len(weights), weights=weights)
        return self._plan_rows(
            keys, seed, epoch, weights="weights", replacement=self.replacement, num_samples=self.num_samples
        )

    def _draw_like_torch(self, generator: TorchGenerator) -> Iterator[Ints]:
        yield generator.draw_weighted(self._check_weights(), self.num_samples, self.replacement)


def _to_floats(values: Any) -> Any:
    return np.asarray(values.double().numpy(force=True) if is_tensor(values) else values, np.float64)


class DistributedSampler(RowSampler):
    """One rank's share of the rows, in torch's order. Ranks get equally many, by repeating or dropping a few.

    >>> list(DistributedSampler(range(6), num_replicas=2, rank=1, shuffle=False))
    [1, 3, 5]
    """

    def __init__(
        self,
        dataset: Sized,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        super().__init__(whole_number("seed", seed, -(2**63), 2**64 - 1) % 2**64, None, "torch")
        if num_replicas is None or rank is None:
            group = _find_process_group()
            if group is None:
                raise OptionError("give num_replicas and rank, or initialise torch.distributed first")
            num_replicas = group.get_world_size() if num_replicas is None else num_replicas
            rank = group.get_rank() if rank is None else rank
        self.num_replicas = whole_number("num_replicas", num_replicas, 1)
        self.rank = whole_number("rank", rank, 0, self.num_replicas - 1)
        self.dataset = dataset
        self.shuffle = shuffle
        self.drop_last = drop_last
        self.num_samples = count_batches(len(dataset), self.num_replicas, drop_last)
        self.total_size = self.num_samples * self.num_replicas

    # `wraps` makes the class show the signature of `__init__`.
    @wraps(__init__, assigned=())  # type: ignore[misc]
    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        # Lightning shards again whatever is not an instance of torch's class.
        is_torch_in_use = cls is DistributedSampler and "torch.utils.data" in sys.modules
        sampler: Self = object.__new__(_derive_from_torch_class() if is_torch_in_use else cls)
        return sampler

    @property
    def epoch(self) -> int:
        return self._epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self.set_epoch(epoch)

    def __len__(self) -> int:
        return self.num_samples

    def _move_past(self, epoch: int) -> None:
        """Stay at the epoch. As in torch, a pass alone does not change it."""

    def _draw_with_seed(self, seed: int, epoch: int) -> Ints:
        order = np.arange(len(self.dataset))
        if self.shuffle:
            order = next(distributed_shuffles(seed, len(order), epoch))
        return np.resize(order, self.total_size)[self.rank :: self.num_replicas]


@cache
def _derive_from_torch_class() -> Any:
    """Return a subclass of both our `DistributedSampler` and torch's, which pickles as ours."""

    def reduce(sampler: Any) -> tuple[Any, ...]:
        return (
            DistributedSampler,
            (sampler.dataset, sampler.num_replicas, sampler.rank),
            sampler.__getstate__(),
        )

    bases = (DistributedSampler, sys.modules["torch.utils.data"].DistributedSampler)
    return type("DistributedSampler", bases, {"__reduce__": reduce, "__module__": __name__})


def _find_process_group() -> Any:
    """Return the module `torch.distributed` if the program has initialised it, and otherwise None."""
    group: Any = sys.modules.get("torch.distributed")
    return group if group and group.is_available() and group.is_initialized() else None


def count_processes() -> int:
    """Return how many processes the training job has."""
    if group := _find_process_group():
        return int(group.get_world_size())
    world_size = os.environ.get("WORLD_SIZE", "")
    return int(world_size) if world_size.isdecimal() else 1


class BatchSampler(Sampler[list[Any]]):
    """Another sampler's keys, in lists of `batch_size`.

    >>> list(BatchSampler(range(5), batch_size=2, drop_last=False))
    [[0, 1], [2, 3], [4]]
    """

    def __init__(self, sampler: Iterable[Any], batch_size: int, drop_last: bool) -> None:
        check_size("batch_size", batch_size)
        check_switch("drop_last", drop_last)
        self.sampler = sampler
        self.batch_size = batch_size
        self.drop_last = drop_last

    def __iter__(self) -> Iterator[list[Any]]:
        keys = iter(self.sampler)
        smallest = self.batch_size if self.drop_last else 1
        while len(batch := list(islice(keys, self.batch_size))) >= smallest:
            yield batch

    def __len__(self) -> int:
        return count_batches(len(self.sampler), self.batch_size, self.drop_last)  # type: ignore[arg-type]


def count_batches(rows: int, batch_size: int, drop_last: bool) -> int:
    return rows // batch_size if drop_last else -(-rows // batch_size)
