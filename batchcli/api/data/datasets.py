"""The base datasets, and those that join, narrow or split others."""

import math
import sys
import warnings
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain
from typing import Any, Generic, Self, TypeVar

import numpy as np

from batchcli.api.data.checks import MisuseError, check_exact, whole_number
from batchcli.api.data.nesting import copied, is_tensor, mapped
from batchcli.api.data.seeding import TorchDraws, drawn_seed, given_seed, is_torch_generator
from batchcli.api.keywords import WrongTypeError
from batchcli.core.arrays import sorted_by
from batchcli.core.options import refuse
from batchcli.plan.foreign import torch_split_sizes
from batchcli.plan.holdouts.random import assign_at_random
from batchcli.plan.keys import Keys
from batchcli.plan.rng import Rng
from batchcli.plan.twister import Twister, torch_permutation

Sample = TypeVar("Sample", covariant=True)


class Dataset(Generic[Sample]):
    """A mapping from keys to samples. A subclass defines `__getitem__`, and usually `__len__`.

    If it also defines `__getitems__(keys)`, which returns a list of samples, a loader calls that once a batch.
    """

    def __getitem__(self, index: Any) -> Sample:
        raise NotImplementedError(f"{type(self).__name__} must define __getitem__")

    def __add__(self, other: Any) -> "Dataset[Sample]":
        return ConcatDataset([self, other])


class IterableDataset(Dataset[Sample]):
    """A stream of samples. A subclass defines `__iter__`.

    Each worker iterates over its own copy, so `__iter__` should take its share by `get_worker_info()`.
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


def samples_at(dataset: Any, keys: Any) -> Any:
    batched = getattr(dataset, "__getitems__", None)
    return batched(keys) if callable(batched) else [dataset[key] for key in keys]


class Columnar(Dataset[Any]):
    """Arrays whose rows are the samples. A loader gathers whole batches from them."""

    def _columns(self, output: str | None = None) -> Any:
        """The arrays, nested as a sample is. None if a loader should collate samples instead."""
        raise NotImplementedError


class TensorDataset(Dataset[Any]):
    """Sample i is row i of each of the arrays or tensors."""

    def __init__(self, *tensors: Any) -> None:
        if any(hasattr(it, "columns") for it in tensors):
            raise WrongTypeError("TensorDataset takes arrays and tensors; TableDataset takes a table")
        self.tensors = tuple(map(_indexable, tensors))
        if len(set(lengths := [len(it) for it in self.tensors])) > 1:
            raise MisuseError(f"the arrays must have equally many rows, but have {lengths}")

    def __getitem__(self, index: Any) -> tuple[Any, ...]:
        return tuple([it[index] for it in self.tensors])

    def __getitems__(self, indices: Sequence[Any]) -> list[Any]:
        """Rows of a copy, so that a `collate_fn` can't change the dataset."""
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
    """The samples of `dataset` at `indices`."""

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
        return samples_at(self.dataset, [self.indices[it] for it in indices])

    def __len__(self) -> int:
        return len(self.indices)


class ConcatDataset(Dataset[Sample]):
    """Map-style datasets, one after another."""

    def __init__(self, datasets: Iterable[Any]) -> None:
        self.datasets = list(datasets)
        if not self.datasets:
            raise MisuseError("ConcatDataset needs at least one dataset")
        if any(map(is_stream, self.datasets)):
            raise MisuseError("ConcatDataset can't index an IterableDataset; ChainDataset joins those")
        self.cumulative_sizes = list(accumulate(map(len, self.datasets)))

    def __len__(self) -> int:
        return self.cumulative_sizes[-1]

    def __getitem__(self, index: int) -> Sample:
        member, own_index = self._locate(index)
        sample: Sample = self.datasets[member][own_index]
        return sample

    def __getitems__(self, indices: Sequence[int]) -> list[Sample]:
        if not inherits(self, ConcatDataset, "__getitem__"):
            return [self[it] for it in indices]
        places = list(map(self._locate, indices))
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


class ChainDataset(IterableDataset[Sample]):
    """Iterable datasets, one after another."""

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


def random_split(
    dataset: Any,
    lengths: Sequence[float],
    generator: Any = None,
    *,
    seed: int | None = None,
    rng: str = "native",
) -> list[Subset[Any]]:
    """Disjoint subsets of these lengths, or of these shares if they add up to 1.

    A seed picks the rows that `--splits` picks for the same lengths.
    """
    seed, count = given_seed(seed, generator, rng), len(dataset)
    refuse(rng not in ("native", "torch"), f"rng={rng!r} has no such split to reproduce")
    sizes = np.array(_sizes(count, lengths), np.int64)
    seed = drawn_seed("random_split") if seed is None else seed
    if is_torch_generator(generator):
        order = TorchDraws(generator).permutation(count)
    elif rng == "torch":
        order = torch_permutation(Twister.like_torch(seed), count)
    else:
        order = sorted_by(assign_at_random(Keys(count), sizes, Rng(seed)))
    return [Subset(dataset, rows.tolist()) for rows in np.split(order, np.cumsum(sizes)[:-1])]


def _sizes(count: int, lengths: Sequence[float]) -> list[int]:
    total = sum(lengths)
    if not math.isclose(total, 1):
        refuse(total != count, f"the lengths add up to {total}, which is neither 1 nor the {count:,} samples")
        return [whole_number("a length", it) for it in lengths]
    refuse(not all(0 <= it <= 1 for it in lengths), f"each share must be from 0 to 1, not {list(lengths)}")
    sizes = torch_split_sizes(count, lengths)
    for at in (at for at, size in enumerate(sizes) if not size):
        warnings.warn(f"split {at} is empty: {count:,} samples are too few for its share", stacklevel=3)
    return sizes
