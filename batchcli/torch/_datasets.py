"""The datasets, as subclasses of torch's that give tensors."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.utils.data as td

from batchcli.api.data import datasets, shard_dataset, table_dataset
from batchcli.api.data.collate import as_tensors
from batchcli.api.data.datasets import Sample


class _Joinable:
    """Makes `a + b` give this module's `ConcatDataset`."""

    def __add__(self, other: Any) -> "ConcatDataset[Any]":
        return ConcatDataset([self, other])


class TensorDataset(_Joinable, datasets.TensorDataset, td.TensorDataset):
    """Sample i is row i of each tensor. An array becomes a tensor that shares its memory.

    >>> TensorDataset(torch.arange(3), torch.ones(3))[2]
    (tensor(2), tensor(1.))
    """

    def __init__(self, *tensors: Any) -> None:
        super().__init__(*tensors)
        self.tensors = as_tensors(self.tensors)


class Subset(_Joinable, datasets.Subset[Sample], td.Subset[Sample]):
    """The samples of `dataset` at `indices`.

    >>> Subset(["a", "b", "c"], [2, 0])[0]
    'c'
    """


class ConcatDataset(_Joinable, datasets.ConcatDataset[Sample], td.ConcatDataset[Sample]):
    """Map-style datasets, one after another.

    >>> ConcatDataset([["a", "b"], ["c"]])[2]
    'c'
    """

    # Random augmentations then draw as in torch.
    _fetches_in_order = True


class TableDataset(_Joinable, table_dataset.TableDataset, td.Dataset[Any]):
    """`batchcli.TableDataset`, with tensors for its arrays of numbers.

    >>> TableDataset({"x": [0.5, 1.5], "y": [0, 1]}, label="y", dtype="float32")[1]
    (tensor([1.5000]), tensor(1))
    """

    _gives_tensors = True

    @staticmethod
    def _draw_default_seed() -> int | None:
        return int(torch.randint(2**32, ()))


class ShardDataset(_Joinable, shard_dataset.ShardDataset, td.Dataset[Any]):
    """`batchcli.ShardDataset`, with tensors for its arrays of numbers.

    >>> _ = batchcli.split({"x": [1, 2, 3]}, batch_size=2, output="out")
    >>> ShardDataset("out")[1]
    tensor([[3]])
    """

    _gives_tensors = True


def random_split(
    dataset: Any,
    lengths: Sequence[float],
    generator: torch.Generator | None = torch.default_generator,
    *,
    seed: int | None = None,
) -> list[Subset[Any]]:
    """Return disjoint subsets of these lengths or shares: torch's, or with a `seed`, those of the command's `--splits`.

    >>> [len(part) for part in random_split(range(10), [0.8, 0.2])]
    [8, 2]
    """
    if generator is None or generator is torch.default_generator:
        generator = torch.default_generator if seed is None else None
    parts = datasets.random_split(dataset, lengths, generator, seed=seed)
    return [Subset(dataset, part.indices) for part in parts]
