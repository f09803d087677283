# The public names. `lazy_loader` reads them from here.
from .api.commands import batches as batches
from .api.commands import split as split
from .api.commands import verify as verify
from .api.data.batch_samplers import BalancedBatchSampler as BalancedBatchSampler
from .api.data.batch_samplers import BucketedBatchSampler as BucketedBatchSampler
from .api.data.batch_samplers import GroupedBatchSampler as GroupedBatchSampler
from .api.data.batch_samplers import StratifiedBatchSampler as StratifiedBatchSampler
from .api.data.collate import default_collate as default_collate
from .api.data.datasets import ChainDataset as ChainDataset
from .api.data.datasets import ConcatDataset as ConcatDataset
from .api.data.datasets import Dataset as Dataset
from .api.data.datasets import IterableDataset as IterableDataset
from .api.data.datasets import Subset as Subset
from .api.data.datasets import TensorDataset as TensorDataset
from .api.data.datasets import random_split as random_split
from .api.data.samplers import BatchSampler as BatchSampler
from .api.data.samplers import DistributedSampler as DistributedSampler
from .api.data.samplers import RandomSampler as RandomSampler
from .api.data.samplers import Sampler as Sampler
from .api.data.samplers import SequentialSampler as SequentialSampler
from .api.data.samplers import SubsetRandomSampler as SubsetRandomSampler
from .api.data.samplers import WeightedRandomSampler as WeightedRandomSampler
from .api.data.shard_dataset import ShardDataset as ShardDataset
from .api.data.table_dataset import TableDataset as TableDataset
from .api.loader.data_iter import data_iter as data_iter
from .api.loader.loader import DataLoader as DataLoader
from .api.loader.worker import get_worker_info as get_worker_info
from .api.run import run as run
from .core.errors import BatchcliError as BatchcliError
from .core.errors import ClusterError as ClusterError
from .core.errors import CommandError as CommandError
from .core.errors import InputError as InputError
from .core.errors import IntegrityError as IntegrityError
from .core.errors import OptionError as OptionError
from .core.errors import OutputError as OutputError

__version__: str
