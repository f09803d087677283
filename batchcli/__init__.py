"""PyTorch's DataLoader as a Unix tool and a library. Only the names listed in `__all__` are public."""

import importlib as _importlib
from typing import TYPE_CHECKING

from batchcli.core.version import VERSION as _VERSION

if TYPE_CHECKING:
    from batchcli.api.commands import batches, split, verify
    from batchcli.api.data.batch_samplers import (
        BalancedBatchSampler,
        BucketedBatchSampler,
        GroupedBatchSampler,
        StratifiedBatchSampler,
    )
    from batchcli.api.data.collate import default_collate
    from batchcli.api.data.datasets import (
        ChainDataset,
        ConcatDataset,
        Dataset,
        IterableDataset,
        Subset,
        TensorDataset,
    )
    from batchcli.api.data.sampler_bases import Sampler
    from batchcli.api.data.samplers import (
        BatchSampler,
        DistributedSampler,
        RandomSampler,
        SequentialSampler,
        SubsetRandomSampler,
        WeightedRandomSampler,
    )
    from batchcli.api.data.shards import ShardDataset
    from batchcli.api.data.splitting import random_split
    from batchcli.api.data.tables import TableDataset
    from batchcli.api.loader.loader import DataLoader
    from batchcli.api.loader.pairs import data_iter
    from batchcli.api.loader.worker import get_worker_info
    from batchcli.core.errors import (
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
    "api.data.batch_samplers": "BalancedBatchSampler BucketedBatchSampler GroupedBatchSampler StratifiedBatchSampler",
    "api.data.collate": "default_collate",
    "api.data.datasets": "ChainDataset ConcatDataset Dataset IterableDataset Subset TensorDataset",
    "api.loader.loader": "DataLoader",
    "api.loader.pairs": "data_iter",
    "api.data.sampler_bases": "Sampler",
    "api.data.samplers": "BatchSampler DistributedSampler RandomSampler SequentialSampler "
    "SubsetRandomSampler WeightedRandomSampler",
    "api.data.shards": "ShardDataset",
    "api.data.splitting": "random_split",
    "api.data.tables": "TableDataset",
    "api.loader.worker": "get_worker_info",
    "core.errors": "BatchcliError ClusterError InputError IntegrityError OptionError OutputError",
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
