"""A way past the samples, for when another library's loader runs our batch sampler and `collate_fn`."""

from collections import UserList
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from batchcli.core.plan import Batches

_MOST_GUESSES = 3


class SharedPass:
    """One pass's batches, gathered ahead for the process that takes them all, or every so many."""

    def __init__(self, plan: Batches | None) -> None:
        self.plan, self._dataset = plan, None
        self._gatherer: Any = None
        self._latest, self._step, self._guesses = -1, 0, 0
        self._ahead: Iterator[Any] = iter(())

    def batch(self, dataset: Any, keys: "WholeBatchKeys") -> Any:
        """None if it must be made of samples."""
        if dataset is not self._dataset:
            from batchcli.api.loader.gatherer import gatherer

            self._dataset, self._gatherer, self._step = dataset, gatherer(dataset, "torch"), 0
            if self._gatherer and self.plan and not self._gatherer.covers(self.plan.rows):
                self._gatherer = None
        if self._gatherer is None:
            return None
        # Accelerate fills up the last batch in place.
        if self.plan and keys.size == len(keys):
            step, self._latest = keys.number - self._latest, keys.number
            if 0 < step != self._step and self._guesses < _MOST_GUESSES:
                self._step, self._guesses = step, self._guesses + 1
                self._ahead = self._gatherer.batches(
                    self.plan.take(np.arange(keys.number, len(self.plan), step))
                )
            if 0 < step == self._step:
                return next(self._ahead)
        self._step, rows = 0, np.array(keys)
        return self._gatherer.batch(rows) if self._gatherer.covers(rows) else None


class WholeBatchKeys(list[Any]):
    """Keys from a loader whose `collate_fn` takes a `WholeBatch`."""

    __slots__ = ("number", "shared", "size")
    shared: SharedPass
    number: int
    size: int

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker gets just the keys."""
        return list, (list(self),)


class WholeBatch(UserList[Any]):
    """What `__getitems__` may give for such keys: the collated batch. Samples are made only for one who looks."""

    def __init__(self, dataset: Any, keys: Any, batch: Any) -> None:
        self._dataset, self._keys, self.batch = dataset, keys, batch

    @cached_property
    def data(self) -> list[Any]:  # type: ignore[override]
        samples: list[Any] = self._dataset.__getitems__(list(self._keys))
        return samples

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: Any) -> Any:
        return self.data[index]


def whole_batch(dataset: Any, keys: Any) -> WholeBatch | None:
    """Another library's loader fetches by `__getitems__`. This gives it the speed of ours."""
    batch = keys.shared.batch(dataset, keys) if isinstance(keys, WholeBatchKeys) else None
    return None if batch is None else WholeBatch(dataset, keys, batch)
