"""In place of `torch.utils.data`: subclasses of its classes that give tensors and follow `torch.manual_seed`.

A class that batchcli has nothing to add to is torch's own.
"""

try:
    from torch.utils.data import (
        BatchSampler,
        ChainDataset,
        Dataset,
        DistributedSampler,
        IterableDataset,
        Sampler,
        SequentialSampler,
        StackDataset,
        default_convert,
        get_worker_info,
    )
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("batchcli.torch needs PyTorch: pip install torch", name=error.name) from error

from batchcli.torch._datasets import (
    ConcatDataset,
    ShardDataset,
    Subset,
    TableDataset,
    TensorDataset,
    random_split,
)
from batchcli.torch._loader import DataLoader, data_iter, default_collate
from batchcli.torch._samplers import (
    BalancedBatchSampler,
    BucketedBatchSampler,
    GroupedBatchSampler,
    MixedBatchSampler,
    PackedBatchSampler,
    RandomSampler,
    StratifiedBatchSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

__all__ = [
    "BalancedBatchSampler",
    "BatchSampler",
    "BucketedBatchSampler",
    "ChainDataset",
    "ConcatDataset",
    "DataLoader",
    "Dataset",
    "DistributedSampler",
    "GroupedBatchSampler",
    "IterableDataset",
    "MixedBatchSampler",
    "PackedBatchSampler",
    "RandomSampler",
    "Sampler",
    "SequentialSampler",
    "ShardDataset",
    "StackDataset",
    "StratifiedBatchSampler",
    "Subset",
    "SubsetRandomSampler",
    "TableDataset",
    "TensorDataset",
    "WeightedRandomSampler",
    "data_iter",
    "default_collate",
    "default_convert",
    "get_worker_info",
    "random_split",
]
