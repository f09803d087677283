"""The base datasets, and those that join, narrow or split others."""

import sys
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, chain, combinations
from typing import Any, Generic, Self, TypeVar, cast

import numpy as np

from batchcli.api.data.checks import MisuseError, check_exact
from batchcli.api.data.nesting import copied, is_tensor, mapped
from batchcli.api.data.whole_batches import whole_batch
from batchcli.api.keywords import Function, WrongTypeError
from batchcli.core.arrays import Ints
from batchcli.core.options import refuse
from batchcli.core.record import record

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
        if theirs := torch_class("IterableDataset"):
            theirs.register(IterableDataset)
        return super().__new__(cls)

    def __iter__(self) -> Iterator[Sample]:
        raise NotImplementedError(f"{type(self).__name__} must define __iter__")

    def __add__(self, other: Any) -> "Dataset[Sample]":
        return ChainDataset([self, other])


def torch_class(name: str) -> Any:
    """The class of that name in `torch.utils.data`, or until someone imports it, a stand-in with no instances."""
    return getattr(sys.modules.get("torch.utils.data"), name, ())


def is_stream(dataset: object) -> bool:
    return isinstance(dataset, (IterableDataset, torch_class("IterableDataset")))


def inherits(value: object, base: Any, *methods: str) -> bool:
    """Whether `value` is a `base` that overrides none of these methods."""
    own = type(value)
    return isinstance(value, base) and all(
        getattr(own, it, None) is getattr(base, it, None) for it in methods
    )


def is_stock(value: object, ours: type, *methods: str) -> bool:
    """Whether these methods are those of that class, or of torch's of the same name."""
    return any(inherits(value, it, *methods) for it in (ours, torch_class(ours.__name__)))


def samples_at(dataset: Any, keys: Any) -> Any:
    batched = getattr(dataset, "__getitems__", None)
    return batched(keys) if callable(batched) else [dataset[key] for key in keys]


class _Undelegated:
    def __init__(self, method: Any) -> None:
        self._method = method

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is not None and sys._getframe(1).f_code.co_name == "__getattr__":
            raise AttributeError("__getitems__")
        return self._method.__get__(instance, owner)


def undelegated(method: Function) -> Function:
    """For a `__getitems__` that torch's class lacks. Through a wrapper's `__getattr__`, it would bypass the wrapper."""
    return cast(Function, _Undelegated(method))


class Columnar(Dataset[Any]):
    """A table's arrays, whose rows are the samples. A loader gathers whole batches from them."""

    _indices: Ints | None = None  # its rows among those of the arrays, if not all
    _gives_tensors = False

    def _columns(self, output: str | None = None) -> Any:
        """The arrays, nested as a sample is, or a `Taken`. None if a loader should collate samples instead."""
        raise NotImplementedError

    def _check_joins(self, other: Any) -> None:
        """Refuses another table in which the same number means something else."""
        raise NotImplementedError

    def _samples_across(self, places: Sequence[tuple[Any, int]]) -> list[Any] | None:
        """Rows of several tables as one batch, where each table's share would get another shape."""
        raise NotImplementedError


@record
class Taken:
    """Stands for arrays that are made batch by batch."""

    rows: int
    batch: Callable[[Ints], Any]

    def __len__(self) -> int:
        return self.rows


class TensorDataset(Dataset[Any]):
    """Sample i is row i of each of the arrays or tensors.

    >>> list(DataLoader(TensorDataset([1, 2], [0.5, 1.5]), batch_size=2))
    [[array([1, 2]), array([0.5, 1.5])]]
    """

    def __init__(self, *tensors: Any) -> None:
        if any(hasattr(it, "columns") for it in tensors):
            raise WrongTypeError("TensorDataset takes arrays and tensors; TableDataset takes a table")
        self.tensors = tuple(map(_indexable, tensors))
        if len(set(lengths := [len(it) for it in self.tensors])) > 1:
            raise MisuseError(f"the arrays must have equally many rows, but have {lengths}")

    def __getitem__(self, index: Any) -> tuple[Any, ...]:
        return tuple([it[index] for it in self.tensors])

    @undelegated
    def __getitems__(self, indices: Sequence[Any]) -> Any:
        """Rows of a copy, so that a `collate_fn` can't change the dataset."""
        if collated := whole_batch(self, indices):
            return collated
        is_plain = all(type(it) is np.ndarray or is_tensor(it) for it in self.tensors)
        if is_plain and inherits(self, TensorDataset, "__getitem__") and set(map(type, indices)) == {int}:
            return list(zip(*[it[np.array(indices)] for it in self.tensors], strict=True))
        return [mapped(copied, self[index]) for index in indices]

    def __len__(self) -> int:
        return len(self.tensors[0])


def _indexable(column: Any) -> Any:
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
        self.dataset, self.indices = dataset, indices

    def __getitem__(self, index: Any) -> Sample:
        key = [self.indices[it] for it in index] if isinstance(index, list) else self.indices[index]
        sample: Sample = self.dataset[key]
        return sample

    def __getitems__(self, indices: Sequence[int]) -> Any:
        return whole_batch(self, indices) or samples_at(self.dataset, [self.indices[it] for it in indices])

    def __len__(self) -> int:
        return len(self.indices)


class ConcatDataset(Dataset[Sample]):
    """Map-style datasets, one after another.

    >>> ConcatDataset([["a", "b"], ["c"]])[2]
    'c'
    """

    _keeps_order = False  # in which samples are fetched

    def __init__(self, datasets: Iterable[Any]) -> None:
        self.datasets = list(datasets)
        if not self.datasets:
            raise MisuseError("ConcatDataset needs at least one dataset")
        if any(map(is_stream, self.datasets)):
            raise MisuseError("ConcatDataset can't index an IterableDataset; ChainDataset joins those")
        self.cumulative_sizes = list(accumulate(map(len, self.datasets)))
        for first, second in combinations(_tables_in(self), 2):
            first._check_joins(second)

    def __len__(self) -> int:
        return self.cumulative_sizes[-1]

    def __getitem__(self, index: int) -> Sample:
        member, own_index = self._locate(index)
        sample: Sample = self.datasets[member][own_index]
        return sample

    @undelegated
    def __getitems__(self, indices: Sequence[int]) -> list[Sample]:
        if not inherits(self, ConcatDataset, "__getitem__"):
            return [self[it] for it in indices]
        places = list(map(self._locate, indices))
        roots = [_root(self.datasets[member], it) for member, it in places]
        is_tables = roots and all(isinstance(it, Columnar) for it, _ in roots)
        if is_tables and (samples := roots[0][0]._samples_across(roots)) is not None:
            return samples  # type: ignore[no-any-return]
        if self._keeps_order and not is_tables:
            return [self.datasets[member][it] for member, it in places]
        wanted = defaultdict(list)
        for member, own_index in places:
            wanted[member].append(own_index)
        found = {member: iter(samples_at(self.datasets[member], keys)) for member, keys in wanted.items()}
        return [next(found[member]) for member, _ in places]

    def _locate(self, index: int) -> tuple[int, int]:
        count = self.cumulative_sizes[-1]
        if not -count <= index < count:
            raise (ValueError if index < 0 else IndexError)(f"index {index} is outside {count:,} samples")
        member = bisect_right(self.cumulative_sizes, index % count)
        return member, index % count - (self.cumulative_sizes[member - 1] if member else 0)


def _root(dataset: Any, index: Any) -> tuple[Any, Any]:
    while inherits(dataset, Subset, "__getitem__"):
        dataset, index = dataset.dataset, dataset.indices[index]
    return dataset, index


def _tables_in(dataset: Any) -> Iterator[Columnar]:
    if isinstance(dataset, Columnar):
        yield dataset
    elif isinstance(dataset, Subset | ConcatDataset):
        for member in dataset.datasets if isinstance(dataset, ConcatDataset) else [dataset.dataset]:
            yield from _tables_in(member)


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
        return self._sample([it[index] for it in self._members()])

    def __getitems__(self, indices: Sequence[Any]) -> list[Any]:
        if not inherits(self, StackDataset, "__getitem__"):
            return [self[it] for it in indices]
        columns = [samples_at(it, list(indices)) for it in self._members()]
        return [self._sample(parts) for _, *parts in zip(indices, *columns, strict=True)]

    def __len__(self) -> int:
        return self._length

    def _members(self) -> Any:
        return self.datasets.values() if isinstance(self.datasets, dict) else self.datasets

    def _sample(self, parts: Sequence[Any]) -> Any:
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
        return chain.from_iterable(self._members())

    def __len__(self) -> int:
        if isinstance(self.datasets, Iterator):
            raise TypeError("counting would use up the iterator of datasets")
        return sum(map(len, self._members()))

    def _members(self) -> Iterator[Any]:
        for dataset in self.datasets:
            if not is_stream(dataset):
                raise MisuseError(f"ChainDataset joins IterableDatasets, not a {type(dataset).__name__}")
            yield dataset
