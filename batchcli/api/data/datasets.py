"""The base datasets, and those that join, narrow or split others."""

import math
import sys
import warnings
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, chain, combinations
from typing import Any, Generic, Self, TypeVar

import numpy as np

from batchcli.api.data.checks import MisuseError, check_exact, whole_number
from batchcli.api.data.nesting import copy_leaf, is_tensor, map_leaves
from batchcli.api.data.seeding import TorchGenerator, draw_and_log_seed, is_torch_generator, resolve_seed
from batchcli.api.keywords import WrongTypeError
from batchcli.core.arrays import Ints, sort_by_code
from batchcli.core.options import refuse
from batchcli.core.record import record
from batchcli.plan.foreign import Twister, torch_permutation, torch_split_sizes
from batchcli.plan.holdouts import assign_at_random
from batchcli.plan.keys import Keys
from batchcli.plan.rng import Rng

Sample = TypeVar("Sample", covariant=True)


class Dataset(Generic[Sample]):
    """A mapping from keys to samples. A subclass defines `__getitem__`, and usually `__len__`.

    If it also defines `__getitems__(keys)`, which returns a list of samples, a loader calls that once a batch.

    >>> class Squares(Dataset):
    ...     def __getitem__(self, index): return index**2
    ...     def __len__(self): return 3
    >>> list(DataLoader(Squares(), batch_size=3))
    [array([0, 1, 4])]
    """

    def __getitem__(self, index: Any) -> Sample:
        raise NotImplementedError(f"{type(self).__name__} must define __getitem__")

    def __add__(self, other: Any) -> "Dataset[Sample]":
        return ConcatDataset([self, other])


class IterableDataset(Dataset[Sample]):
    """A stream of samples. A subclass defines `__iter__`.

    Each worker iterates over its own copy, so `__iter__` should take its share by `get_worker_info()`.

    >>> class Count(IterableDataset):
    ...     def __iter__(self): return iter(range(3))
    >>> list(DataLoader(Count(), batch_size=2))
    [array([0, 1]), array([2])]
    """

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        # torch's DataLoader tells a stream by its base class.
        if torch_base := _find_torch_class("IterableDataset"):
            torch_base.register(IterableDataset)
        return super().__new__(cls)

    def __iter__(self) -> Iterator[Sample]:
        raise NotImplementedError(f"{type(self).__name__} must define __iter__")

    def __add__(self, other: Any) -> "Dataset[Sample]":
        return ChainDataset([self, other])


def _find_torch_class(name: str) -> Any:
    """Return that class of `torch.utils.data`. If nobody has imported torch, return a stand-in with no instances."""
    return getattr(sys.modules.get("torch.utils.data"), name, ())


def is_stream(dataset: object) -> bool:
    return isinstance(dataset, (IterableDataset, _find_torch_class("IterableDataset")))


def inherits(value: object, base: Any, *methods: str) -> bool:
    """Tell whether the value's own type derives from `base` and overrides none of these methods.

    A proxy can pass `isinstance`, and can forward any attribute, but it can't pass this test.
    """
    own_type = type(value)
    if not issubclass(own_type, base):
        return False
    return all(getattr(own_type, method, None) is getattr(base, method, None) for method in methods)


def is_stock(value: object, our_class: type, *methods: str) -> bool:
    """Tell whether the value has these methods from our class, or from torch's class of the same name."""
    torch_class = _find_torch_class(our_class.__name__)
    return inherits(value, our_class, *methods) or inherits(value, torch_class, *methods)


def defines(value: object, method: str) -> bool:
    """Tell whether the value has this method itself. A method that `__getattr__` forwards does not count."""
    try:
        return callable(object.__getattribute__(value, method))
    except AttributeError:
        return False


def fetch_samples(dataset: Any, keys: Any) -> Any:
    """Return the list of a dataset's samples at these keys.

    A wrapper that forwards unknown attributes to the dataset inside it is asked for each sample, since the inner
    dataset's `__getitems__` would skip the wrapper's `__getitem__`.
    """
    if defines(dataset, "__getitems__"):
        return dataset.__getitems__(keys)
    if defines(dataset, "_fetch_samples"):
        return dataset._fetch_samples(keys)
    return [dataset[key] for key in keys]


class Columnar(Dataset[Any]):
    """A table's arrays, whose rows are the samples. A loader gathers whole batches from them."""

    _indices: Ints | None = None  # the dataset's rows among those of the arrays, or None for all
    _gives_tensors = False

    def _get_columns(self, output: str | None = None) -> Any:
        """Return the arrays, nested as a sample is, or a `BatchMaker`. None tells a loader to collate samples."""
        raise NotImplementedError

    def _check_joinable(self, other: Any) -> None:
        """Refuse another table in which the same number means something else."""
        raise NotImplementedError

    def _pad_across_tables(self, places: Sequence[tuple[Any, int]]) -> list[Any] | None:
        """Return the samples at these `(table, row)` places, padded to one length. None if they aren't padded alike."""
        raise NotImplementedError


@record
class BatchMaker:
    """Stands in for a table's arrays where each batch has to be computed from its rows."""

    rows: int
    make_batch: Callable[[Ints], Any]

    def __len__(self) -> int:
        return self.rows


class TensorDataset(Dataset[Any]):
    """Sample i is row i of each of the arrays or tensors.

    >>> list(DataLoader(TensorDataset([1, 2], [0.5, 1.5]), batch_size=2))
    [[array([1, 2]), array([0.5, 1.5])]]
    """

    def __init__(self, *tensors: Any) -> None:
        if any(hasattr(tensor, "columns") for tensor in tensors):
            raise WrongTypeError("TensorDataset takes arrays and tensors; TableDataset takes a table")
        self.tensors = tuple(map(_make_indexable, tensors))
        lengths = list(map(len, self.tensors))
        if len(set(lengths)) > 1:
            raise MisuseError(f"the arrays must have equally many rows, but have {lengths}")

    def __getitem__(self, index: Any) -> tuple[Any, ...]:
        return tuple([tensor[index] for tensor in self.tensors])

    def __len__(self) -> int:
        return len(self.tensors[0])

    def _fetch_samples(self, indices: Sequence[Any]) -> list[Any]:
        """Return copies of the rows, so that a `collate_fn` can't change the dataset."""
        is_plain = all(type(tensor) is np.ndarray or is_tensor(tensor) for tensor in self.tensors)
        if is_plain and inherits(self, TensorDataset, "__getitem__") and set(map(type, indices)) == {int}:
            rows = np.array(indices)
            return list(zip(*[tensor[rows] for tensor in self.tensors], strict=True))
        return [map_leaves(copy_leaf, self[index]) for index in indices]


def _make_indexable(column: Any) -> Any:
    # A Series would be indexed by its labels.
    if hasattr(column, "shape") and not hasattr(column, "iloc"):
        return column
    array = np.asarray(column)
    check_exact(column, array, "a TableDataset keeps it exact")
    # NumPy turns the numbers in a list into text if there is any text beside them.
    return np.array(column, object) if array.dtype.kind in "SU" else array


class Subset(Dataset[Sample]):
    """The samples of `dataset` at `indices`.

    >>> Subset(["a", "b", "c"], [2, 0])[0]
    'c'
    """

    def __init__(self, dataset: Any, indices: Sequence[Any]) -> None:
        if inherits(self, Subset, "__getitems__") and not inherits(self, Subset, "__getitem__"):
            raise NotImplementedError(
                f"{type(self).__name__} overrides __getitem__, so it must override __getitems__ too: "
                "that is the one a loader calls"
            )
        self.dataset = dataset
        self.indices = indices

    def __getitem__(self, index: Any) -> Sample:
        key = (
            [self.indices[position] for position in index] if isinstance(index, list) else self.indices[index]
        )
        sample: Sample = self.dataset[key]
        return sample

    def __getitems__(self, indices: Sequence[int]) -> Any:
        return fetch_samples(self.dataset, [self.indices[index] for index in indices])

    def __len__(self) -> int:
        return len(self.indices)


def random_split(
    dataset: Any,
    lengths: Sequence[float],
    generator: Any = None,
    *,
    seed: int | None = None,
    rng: str = "native",
) -> list[Subset[Any]]:
    """Return disjoint subsets of these lengths, or of these shares if they add up to 1.

    A seed picks the rows that `--splits` picks for the same lengths.

    >>> [len(part) for part in random_split(range(10), [0.8, 0.2], seed=0)]
    [8, 2]
    """
    seed = resolve_seed(seed, generator, rng)
    refuse(rng not in ("native", "torch"), f"rng={rng!r} has no such split to reproduce")
    count = len(dataset)
    sizes = np.array(_resolve_split_sizes(count, lengths), np.int64)
    if seed is None:
        seed = draw_and_log_seed("random_split")
    if is_torch_generator(generator):
        order = TorchGenerator(generator).draw_permutation(count)
    elif rng == "torch":
        order = torch_permutation(Twister.like_torch(seed), count)
    else:
        order = sort_by_code(assign_at_random(Keys(count), sizes, Rng(seed)))
    return [Subset(dataset, rows.tolist()) for rows in np.split(order, np.cumsum(sizes)[:-1])]


def _resolve_split_sizes(count: int, lengths: Sequence[float]) -> list[int]:
    total = sum(lengths)
    if not math.isclose(total, 1):
        refuse(total != count, f"the lengths add up to {total}, which is neither 1 nor the {count:,} samples")
        return [whole_number("a length", length) for length in lengths]
    refuse(
        not all(0 <= share <= 1 for share in lengths), f"each share must be from 0 to 1, not {list(lengths)}"
    )
    sizes = torch_split_sizes(count, lengths)
    for number, size in enumerate(sizes):
        if not size:
            warnings.warn(
                f"split {number} is empty: {count:,} samples are too few for its share", stacklevel=3
            )
    return sizes


class ConcatDataset(Dataset[Sample]):
    """Map-style datasets, one after another.

    >>> ConcatDataset([["a", "b"], ["c"]])[2]
    'c'
    """

    # Whether samples are fetched in the batch's order, and not member by member.
    _fetches_in_order = False

    def __init__(self, datasets: Iterable[Any]) -> None:
        self.datasets = list(datasets)
        if not self.datasets:
            raise MisuseError("ConcatDataset needs at least one dataset")
        if any(map(is_stream, self.datasets)):
            raise MisuseError("ConcatDataset can't index an IterableDataset; ChainDataset joins those")
        self.cumulative_sizes = list(accumulate(map(len, self.datasets)))
        for first, second in combinations(_find_tables(self), 2):
            first._check_joinable(second)

    def __len__(self) -> int:
        return self.cumulative_sizes[-1]

    def __getitem__(self, index: int) -> Sample:
        member, own_index = self._locate(index)
        sample: Sample = self.datasets[member][own_index]
        return sample

    @property
    def __getitems__(self) -> Callable[[Sequence[int]], list[Sample]]:
        """Exists only if a member table needs whole batches. See `TableDataset.__getitems__`."""
        if not any(defines(table, "__getitems__") for table in _find_tables(self)):
            raise AttributeError("__getitems__")
        return self._fetch_samples

    def _fetch_samples(self, indices: Sequence[int]) -> list[Sample]:
        """Return the samples at these indices, with one request to each member dataset where that is allowed.

        Samples of tables that pad alike are padded to one length, so that they can be collated.
        """
        if not inherits(self, ConcatDataset, "__getitem__"):
            return [self[index] for index in indices]
        member_places = list(map(self._locate, indices))
        table_places = [_see_through_subsets(self.datasets[member], index) for member, index in member_places]
        is_all_tables = table_places and all(inherits(dataset, Columnar) for dataset, _ in table_places)
        if is_all_tables:
            first_table: Columnar = table_places[0][0]
            if padded_samples := first_table._pad_across_tables(table_places):
                return padded_samples
        elif self._fetches_in_order:
            return [self.datasets[member][index] for member, index in member_places]
        indices_by_member = defaultdict(list)
        for member, index in member_places:
            indices_by_member[member].append(index)
        samples_by_member = {
            member: iter(fetch_samples(self.datasets[member], member_indices))
            for member, member_indices in indices_by_member.items()
        }
        return [next(samples_by_member[member]) for member, _ in member_places]

    def _locate(self, index: int) -> tuple[int, int]:
        """Return the number of the member that holds a sample, and the sample's index there."""
        count = self.cumulative_sizes[-1]
        if not -count <= index < count:
            raise (ValueError if index < 0 else IndexError)(f"index {index} is outside {count:,} samples")
        member = bisect_right(self.cumulative_sizes, index % count)
        return member, index % count - (self.cumulative_sizes[member - 1] if member else 0)


def _see_through_subsets(dataset: Any, index: Any) -> tuple[Any, Any]:
    """Return the dataset that really holds a sample, and the sample's index there."""
    while inherits(dataset, Subset, "__getitem__"):
        dataset, index = dataset.dataset, dataset.indices[index]
    return dataset, index


def _find_tables(dataset: Any) -> Iterator[Columnar]:
    if inherits(dataset, Columnar):
        yield dataset
    elif isinstance(dataset, Subset | ConcatDataset):
        for member in dataset.datasets if isinstance(dataset, ConcatDataset) else [dataset.dataset]:
            yield from _find_tables(member)


class StackDataset(Dataset[Any]):
    """Datasets of one length side by side: sample i is a tuple of theirs, or with keywords, a dict.

    >>> StackDataset(text=["a", "b"], score=[1, 2])[1]
    {'text': 'b', 'score': 2}
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        refuse(bool(args) == bool(kwargs), "StackDataset takes datasets either by position or by keyword")
        self.datasets: Any = args or kwargs
        lengths = list(map(len, args or kwargs.values()))
        refuse(len(set(lengths)) > 1, f"the datasets must have equally many samples, but have {lengths}")
        self._length = lengths[0]

    def __getitem__(self, index: Any) -> Any:
        return self._join_parts([member[index] for member in self._list_members()])

    def __getitems__(self, indices: Sequence[Any]) -> list[Any]:
        if not inherits(self, StackDataset, "__getitem__"):
            return [self[index] for index in indices]
        columns = [fetch_samples(member, list(indices)) for member in self._list_members()]
        return [self._join_parts(parts) for _, *parts in zip(indices, *columns, strict=True)]

    def __len__(self) -> int:
        return self._length

    def _list_members(self) -> Any:
        return self.datasets.values() if isinstance(self.datasets, dict) else self.datasets

    def _join_parts(self, parts: Sequence[Any]) -> Any:
        return (
            dict(zip(self.datasets, parts, strict=True)) if isinstance(self.datasets, dict) else tuple(parts)
        )


class ChainDataset(IterableDataset[Sample]):
    """Iterable datasets, one after another.

    >>> class Pair(IterableDataset):
    ...     def __iter__(self): return iter("ab")
    >>> list(iter(ChainDataset([Pair(), Pair()])))
    ['a', 'b', 'a', 'b']
    """

    def __init__(self, datasets: Iterable[Any]) -> None:
        self.datasets = datasets

    def __iter__(self) -> Iterator[Sample]:
        return chain.from_iterable(self._check_members())

    def __len__(self) -> int:
        if isinstance(self.datasets, Iterator):
            raise TypeError("counting would use up the iterator of datasets")
        return sum(map(len, self._check_members()))

    def _check_members(self) -> Iterator[Any]:
        for dataset in self.datasets:
            if not is_stream(dataset):
                raise MisuseError(f"ChainDataset joins IterableDatasets, not a {type(dataset).__name__}")
            yield dataset
