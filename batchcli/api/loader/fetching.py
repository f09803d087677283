"""Turns keys, or a stream's next samples, into a collated batch: the work of the caller's process or of a worker."""

import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice, zip_longest
from typing import Any

from xxhash import xxh3_64

from batchcli.api.data.collate import FRAME_OUTPUTS
from batchcli.api.data.datasets import defines, fetch_samples, inherits
from batchcli.api.data.nesting import NUMERIC_KINDS, is_tensor, view_as_array
from batchcli.api.data.shard_dataset import ShardDataset
from batchcli.api.loader.gathering import keys_to_array, make_gatherer
from batchcli.core.errors import OptionError

# A stream that is read again is compared with the saved epoch in this many batches.
_COMPARED_BATCHES = 16

# Where one copy of a stream stands: the dataset's own "state", and the "stage" of the epoch: start, middle or end.
StreamPosition = dict[str, Any]


class End:
    """Stands for a batch where there are no more."""


@dataclass(frozen=True)
class Recipe:
    """All that a process needs to make batches."""

    dataset: Any
    is_stream: bool
    collate: Callable[[Any], Any]
    is_default_collate: bool
    is_batched: bool
    batch_size: int | None
    drop_last: bool
    output: str | None


@dataclass(frozen=True)
class PlannedRows:
    """A batch's keys as an array, which is quicker to send and to gather. A dataset gets them as a list of ints."""

    rows: Any


class KeyFetcher:
    """Makes the batches of a map-style dataset."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        can_gather = recipe.is_batched and recipe.is_default_collate
        self.gatherer = make_gatherer(recipe.dataset, recipe.output) if can_gather else None

    def fetch(self, keys: Any) -> Any:
        try:
            return self._fetch(keys)
        except StopIteration as error:
            raise _stop_iteration_error() from error

    def _fetch(self, keys: Any) -> Any:
        """Return the batch for these keys: straight from the dataset's arrays if possible, or else by collating
        samples.
        """
        recipe = self._recipe
        if self.gatherer is not None:
            rows = keys.rows if isinstance(keys, PlannedRows) else keys_to_array(keys)
            if rows is not None and self.gatherer.covers(rows):
                return self.gatherer.gather_batch(rows)
        if isinstance(keys, PlannedRows):
            keys = keys.rows.tolist()
        if recipe.is_batched:
            return recipe.collate(fetch_samples(recipe.dataset, keys))
        wants_frames = recipe.output in FRAME_OUTPUTS and recipe.is_default_collate
        if wants_frames and inherits(recipe.dataset, ShardDataset, "__getitem__"):
            return recipe.dataset._read_as_frames(keys, recipe.output)
        return recipe.collate(recipe.dataset[keys])


@dataclass
class StreamProgress:
    """How far the caller has come in one pass over an `IterableDataset`."""

    # For each copy of the dataset, its position after the last of its batches that the caller has had.
    positions: list[StreamPosition | None]
    next_worker: int = 0
    digest: str | None = None  # of the first batches, if the dataset has no state of its own
    earlier_positions: list[StreamPosition | None] = field(default_factory=list)  # of workers that persist
    stage: str | None = None  # of a pass in the caller's process

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "StreamProgress":
        positions = list(state["positions"])
        if state["stage"] and "dataset" in state:
            positions = [{"state": state["dataset"], "stage": state["stage"]}]
        return cls(positions, state["next_worker"], state["digest"])

    def to_state(self) -> dict[str, Any]:
        positions = [
            position or earlier for position, earlier in zip_longest(self.positions, self.earlier_positions)
        ]
        return {
            "positions": positions,
            "next_worker": self.next_worker,
            "digest": self.digest,
            "stage": self.stage,
        }

    def list_positions_for_next_epoch(self) -> list[StreamPosition | None]:
        return [position and position | {"stage": "start"} for position in self.to_state()["positions"]]


class StreamFetcher:
    """Makes the batches of one pass over an `IterableDataset`, from its start or from a saved position."""

    def __init__(self, recipe: Recipe, position: StreamPosition | None, progress: StreamProgress) -> None:
        self._recipe = recipe
        self._progress = progress
        self._saves_own_state = saves_own_state(recipe.dataset)
        progress.stage = "start"
        if position and self._saves_own_state:
            recipe.dataset.load_state_dict(copy.deepcopy(position["state"]))
            progress.stage = position["stage"]
        self._samples: Iterator[Any] = iter(()) if progress.stage == "end" else iter(recipe.dataset)

    def fetch(self, task: object = None) -> Any:
        """Return the next batch, or `End`."""
        recipe = self._recipe
        size = recipe.batch_size or 1
        samples = list(islice(self._samples, size))
        if not samples and self._progress.stage == "start" and self._saves_own_state:
            # The dataset was loaded at the end of an epoch, and has only now moved on to the next.
            self._samples = iter(recipe.dataset)
            samples = list(islice(self._samples, size))
        self._progress.stage = "middle"
        if len(samples) < size:
            self._progress.stage = "end"
            self._samples = iter(())
            if recipe.drop_last or not samples:
                return End
        try:
            return recipe.collate(samples if recipe.is_batched else samples[0])
        except StopIteration as error:
            raise _stop_iteration_error() from error

    def get_position(self) -> StreamPosition | None:
        """Return where the dataset stands, or None if it has no state of its own."""
        if not self._saves_own_state:
            return None
        return {"state": self._recipe.dataset.state_dict(), "stage": self._progress.stage}


def _stop_iteration_error() -> RuntimeError:
    """StopIteration itself would end the caller's loop as if the epoch were over."""
    return RuntimeError("the dataset or collate_fn raised StopIteration")


def saves_own_state(stream: Any) -> bool:
    """Tell whether a stream resumes through its own `state_dict`, and so need not be read again from its start."""
    # The state of a Hugging Face stream leaves out its shuffle buffer, so resuming from it would lose those rows.
    if type(stream).__module__.startswith("datasets."):
        return False
    return defines(stream, "state_dict") and defines(stream, "load_state_dict")


class ReplayedStream:
    """The batches of a stream with no state of its own, which resumes by being read again.

    A digest of the first batches shows whether the stream then repeats the order that it had.
    """

    def __init__(self, batches: Iterator[Any], progress: StreamProgress) -> None:
        self._batches = batches
        self._progress = progress
        self._hash = xxh3_64()
        self._hashed_batches = 0

    def __iter__(self) -> "ReplayedStream":
        return self

    def __next__(self) -> Any:
        batch = next(self._batches)
        if self._hashed_batches < _COMPARED_BATCHES:
            self._hashed_batches += 1
            _hash_values(self._hash, batch)
            self._progress.digest = self._hash.hexdigest()
        return batch

    def skip(self, count: int) -> None:
        """Read past the batches that the saved epoch had given, and check that they are the same."""
        saved_digest = self._progress.digest
        compared = min(count, _COMPARED_BATCHES)
        skipped = sum(1 for _ in islice(self, compared))
        if skipped == compared and saved_digest not in (None, self._progress.digest):
            raise OptionError(
                "can't resume: the IterableDataset does not repeat the batches that it gave before the state was saved",
                "make the dataset's order depend only on its epoch, or give it state_dict and load_state_dict",
            )
        skipped += sum(1 for _ in islice(self, count - compared))
        if skipped < count:
            raise OptionError(f"the state is at batch {count}, but the epoch has {skipped}")


def _hash_values(hash: xxh3_64, value: Any) -> None:
    """Add a batch's numbers and texts to the hash, but nothing that differs between processes, such as addresses."""
    if is_tensor(value):
        array = view_as_array(value)
        value = value.shape if array is None else array
    if getattr(getattr(value, "dtype", None), "kind", "O") in NUMERIC_KINDS and hasattr(value, "tobytes"):
        hash.update(value.tobytes())
    elif isinstance(value, str | bytes | int | float):
        hash.update(repr(value).encode())
    elif isinstance(value, list | tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            _hash_values(hash, item)
    elif hasattr(value, "tolist"):
        _hash_values(hash, value.tolist())
    elif hasattr(value, "to_pydict"):
        _hash_values(hash, value.to_pydict())
    elif hasattr(value, "to_dict"):
        _hash_values(hash, value.to_dict())
    elif hasattr(value, "__dict__"):
        # Other objects among the attributes are left out, since they may refer back to this one.
        _hash_values(
            hash, [item for item in vars(value).values() if is_tensor(item) or isinstance(item, str | int)]
        )
