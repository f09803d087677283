"""PyTorch's DataLoader as a Unix tool and a library. Only the names listed in `__all__` are public."""

import importlib as _importlib
from typing import TYPE_CHECKING

from batchcli.version import VERSION as _VERSION

if TYPE_CHECKING:
    from batchcli.api.commands import batches, split, verify
    from batchcli.data.batch_samplers import (
        BalancedBatchSampler,
        BucketedBatchSampler,
        GroupedBatchSampler,
        StratifiedBatchSampler,
    )
    from batchcli.data.collate import default_collate
    from batchcli.data.datasets import (
        ChainDataset,
        ConcatDataset,
        Dataset,
        IterableDataset,
        Subset,
        TensorDataset,
    )
    from batchcli.data.loader import DataLoader
    from batchcli.data.pairs import data_iter
    from batchcli.data.sampler_bases import Sampler
    from batchcli.data.samplers import (
        BatchSampler,
        DistributedSampler,
        RandomSampler,
        SequentialSampler,
        SubsetRandomSampler,
        WeightedRandomSampler,
    )
    from batchcli.data.shards import ShardDataset
    from batchcli.data.splitting import random_split
    from batchcli.data.tables import TableDataset
    from batchcli.data.worker import get_worker_info
    from batchcli.errors import (
        BatchcliError,
        ClusterError,
        InputError,
        IntegrityError,
        OptionError,
        OutputError,
    )

__version__ = _VERSION

__all__ = [
    "BalancedBatchSampler", "BatchSampler", "BatchcliError", "BucketedBatchSampler", "ChainDataset",
    "ClusterError", "ConcatDataset", "DataLoader", "Dataset", "DistributedSampler", "GroupedBatchSampler",
    "InputError", "IntegrityError", "IterableDataset", "OptionError", "OutputError", "RandomSampler",
    "Sampler", "SequentialSampler", "ShardDataset", "StratifiedBatchSampler", "Subset",
    "SubsetRandomSampler", "TableDataset", "TensorDataset", "WeightedRandomSampler", "__version__",
    "batches", "data_iter", "default_collate", "get_worker_info", "random_split", "split", "verify",
]  # fmt: skip

# A module is loaded when one of its names is first used, so that the command starts without NumPy.
_NAMES_IN = {
    "api.commands": "batches split verify",
    "data.batch_samplers": "BalancedBatchSampler BucketedBatchSampler GroupedBatchSampler StratifiedBatchSampler",
    "data.collate": "default_collate",
    "data.datasets": "ChainDataset ConcatDataset Dataset IterableDataset Subset TensorDataset",
    "data.loader": "DataLoader",
    "data.pairs": "data_iter",
    "data.sampler_bases": "Sampler",
    "data.samplers": "BatchSampler DistributedSampler RandomSampler SequentialSampler "
    "SubsetRandomSampler WeightedRandomSampler",
    "data.shards": "ShardDataset",
    "data.splitting": "random_split",
    "data.tables": "TableDataset",
    "data.worker": "get_worker_info",
    "errors": "BatchcliError ClusterError InputError IntegrityError OptionError OutputError",
}


def __dir__() -> list[str]:
    return list(__all__)


# Hidden from type checkers, which would otherwise accept any misspelt name.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _NAMES_IN.items():
            if name in names.split():
                globals()[name] = getattr(_importlib.import_module(f"{__name__}.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
