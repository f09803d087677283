"""Datasets that a spawned worker can import, and ways to compare batches."""

import os
import random
import signal
import threading
import time
from collections.abc import Mapping

import numpy as np

from batchcli import Dataset, IterableDataset, get_worker_info


def described(batch):
    """Containers, types and values, with an array and a tensor alike."""
    if hasattr(batch, "dtype") and hasattr(batch, "shape"):
        return str(batch.dtype).removeprefix("torch."), tuple(batch.shape), repr(batch.tolist())
    if isinstance(batch, Mapping):
        return type(batch).__name__, [(key, described(value)) for key, value in batch.items()]
    if isinstance(batch, list | tuple):
        return type(batch).__name__, list(map(described, batch))
    return repr(batch)


def listed(loader):
    return [batch.tolist() for batch in loader]


class Numbers(Dataset):
    """Sample i is i. It notes what it is asked for."""

    def __init__(self, count):
        self.count, self.asked = count, []

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.asked.append(index)
        return index


class StubbornError(Exception):
    """It can't be unpickled."""

    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")
        # Dask teaches pickle to rebuild any exception, but not to hold this.
        self.lock = threading.Lock()


class Faulty(Numbers):
    def __init__(self, count, at, fault):
        super().__init__(count)
        self.at, self.fault = at, fault

    def __getitem__(self, index):
        if index == self.at:
            if self.fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            elif self.fault == "exit":
                os._exit(3)
            elif self.fault == "hang":
                time.sleep(600)
            elif self.fault == "stubborn":
                raise StubbornError("this", "that")
            else:
                raise self.fault
        return index


class Chancy(Numbers):
    def __getitem__(self, index):
        info = get_worker_info()
        return {"id": info.id, "pid": os.getpid(), "python": random.random(), "numpy": np.random.random()}


class Counted(Numbers):
    def __init__(self, count, counter):
        super().__init__(count)
        self.counter = counter

    def __getitem__(self, index):
        with self.counter.get_lock():
            self.counter.value += 1
        return index


class Stream(IterableDataset):
    """Worker 0 gets the first 3, and the others share the rest, so that they end at different times."""

    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __iter__(self):
        info = get_worker_info()
        if info is None or info.num_workers == 1:
            return iter(range(self.count))
        return iter(range(2 + info.id, self.count, info.num_workers - 1) if info.id else range(3))
