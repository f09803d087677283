"""Keys in, a collated batch out: the work of one process, be it the caller's or a worker."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from batchcli.api.data.datasets import is_stream, samples_at
from batchcli.api.data.outputs import FRAME_OUTPUTS
from batchcli.api.loader.gatherer import Gatherer, as_rows, gatherer


class End:
    """Stands for a batch where a stream has no more."""


@dataclass(frozen=True)
class Recipe:
    """All that a process needs to make batches."""

    dataset: Any
    collate: Callable[[Any], Any]
    is_default: bool  # of `collate`
    is_batched: bool
    batch_size: int | None
    drop_last: bool
    output: str | None

    def gatherer(self) -> Gatherer | None:
        return gatherer(self.dataset, self.output) if self.is_batched and self.is_default else None


@dataclass(frozen=True)
class PlannedRows:
    """A batch's keys as our own samplers planned them. A dataset gets them as a list of ints."""

    rows: Any


class Fetcher:
    """For one pass over the dataset."""

    def __init__(self, recipe: Recipe, gatherer: Gatherer | None) -> None:
        self._recipe, self._gatherer = recipe, gatherer
        self._stream: Iterator[Any] | None = iter(recipe.dataset) if is_stream(recipe.dataset) else None

    def __call__(self, keys: Any) -> Any:
        try:
            return self._from_keys(keys) if self._stream is None else self._from_stream(self._stream)
        except StopIteration as error:
            # It would end the caller's loop as if the epoch were over.
            raise RuntimeError("the dataset or collate_fn raised StopIteration") from error

    def _from_keys(self, keys: Any) -> Any:
        recipe = self._recipe
        if self._gatherer is not None:
            rows = keys.rows if isinstance(keys, PlannedRows) else as_rows(keys)
            if rows is not None and self._gatherer.covers(rows):
                return self._gatherer.batch(rows)
        keys = keys.rows.tolist() if isinstance(keys, PlannedRows) else keys
        if not recipe.is_batched:
            as_frames = getattr(recipe.dataset, "_as_frames", None)
            if as_frames and recipe.output in FRAME_OUTPUTS and recipe.is_default:
                return as_frames(keys, recipe.output)
            return recipe.collate(recipe.dataset[keys])
        return recipe.collate(samples_at(recipe.dataset, keys))

    def _from_stream(self, stream: Iterator[Any]) -> Any:
        recipe, size = self._recipe, self._recipe.batch_size or 1
        samples = list(islice(stream, size))
        if len(samples) < size:
            self._stream = iter(())
            if recipe.drop_last or not samples:
                return End
        return recipe.collate(samples if recipe.is_batched else samples[0])
