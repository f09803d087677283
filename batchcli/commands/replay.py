"""A shard folder, or one level of it, and which of its batches a call asks for."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby

from batchcli.commands.call import recorded_call, stop_batch
from batchcli.core.errors import InputError, OptionError
from batchcli.core.messages import Reporter, counted, listed, quoted
from batchcli.core.options import check_range
from batchcli.core.urls import shown
from batchcli.read.inputs import FORMAT_OF_SUFFIX, Entry, level_prefix, list_inputs, suffix_of
from batchcli.read.shards.reader import ShardReader
from batchcli.shards.manifest import ShardRecord


@dataclass(frozen=True)
class Wanted:
    """The options that mean what they do in `split`."""

    only: str | None = None
    rank: int | None = None
    start_epoch: int | None = None
    start_batch: int | None = None

    def __post_init__(self) -> None:
        check_range("--rank", self.rank, 0)
        check_range("--start-epoch", self.start_epoch, 0)
        check_range("--start-batch", self.start_batch, 0)


@dataclass(frozen=True)
class ShardSequence:
    """The shards of one split in one epoch, from batch `start` on."""

    epoch: int
    split: str | None
    shards: Sequence[ShardRecord]
    start: int

    @property
    def rows(self) -> int:
        return sum(it.rows - it.batch_bounds[max(self.start - it.first_batch, 0)] for it in self.shards)


class Folder:
    def __init__(self, path: str, root: str) -> None:
        """`path` is the shard folder `root` itself, or one of its splits, epochs or ranks."""
        self.path, self.root, self.reader = shown(path), shown(root), ShardReader(root)
        self.manifest = self.reader.manifest
        self.call = recorded_call(self.root, self.manifest)
        order, prefix = self.call.order, level_prefix(root, path)
        self.shards = [it for it in self.manifest.shards if it.path.startswith(prefix)]
        self.splits = order.split_names if order.only is None else [order.only]
        self.epochs = order.epoch_range
        self.ranks = range(order.world_size or 0) if order.rank is None else range(order.rank, order.rank + 1)
        self._first_resumed = self.epochs.start, self._training()
        if prefix:
            self._narrow(prefix.count("/"))

    @classmethod
    def among(cls, entries: Sequence[Entry]) -> "Folder | None":
        """The shard folder, or level of one, if the inputs are just that."""
        root = entries[0].shard_folder
        return cls(entries[0].path, root) if root and len(entries) == 1 else None

    @classmethod
    def at(cls, path: str) -> "Folder":
        entries: list[Entry] = []
        # Where there is no shard folder, the search for its manifest gives the better error.
        with suppress(InputError):
            entries = list_inputs([path], Reporter())
        if entries and (folder := cls.among(entries)):
            return folder
        if entries == [Entry(path)] and suffix_of(path) in FORMAT_OF_SUFFIX:
            raise InputError(f"{path}: it is not a shard folder; 'batchcli split' streams a table's batches")
        return cls(path, path)

    def _narrow(self, depth: int) -> None:
        first, order = self.shards[0], self.call.order
        if first.split is not None:
            self.splits, depth = [first.split], depth - 1
        if depth and (order.epochs is not None or order.start_epoch is not None):
            self.epochs, depth = range(first.epoch, first.epoch + 1), depth - 1
        if depth and first.rank is not None:
            self.ranks = range(first.rank, first.rank + 1)

    @property
    def index_position(self) -> int | None:
        """The column of `ShardReader.values` with the source row numbers, if the shards hold them."""
        if self.call.output.format == "npz":
            return len(self.reader.schema)
        name = self.call.output.index_column
        return None if name is None else int(self.reader.schema.get_field_index(name))

    def runs(self, wanted: Wanted) -> list[ShardSequence]:
        self._check(wanted)
        first_epoch = self.epochs.start if wanted.start_epoch is None else wanted.start_epoch
        runs = [
            ShardSequence(epoch, split, list(shards), 0)
            for (epoch, split), shards in groupby(self.shards, lambda it: (it.epoch, it.split))
            if epoch >= first_epoch and wanted.only in (None, split)
        ]
        if wanted.start_batch is not None:
            runs = self._resumed(runs, first_epoch, wanted.only or self._training(), wanted.start_batch)
        return [
            replace(run, shards=shards)
            for run in runs
            if (
                shards := [
                    it for it in run.shards if wanted.rank in (None, it.rank) and stop_batch(it) > run.start
                ]
            )
        ]

    def _training(self) -> str | None:
        return "train" if "train" in self.splits else next(iter(self.splits), None)

    def _resumed(
        self, runs: list[ShardSequence], epoch: int, split: str | None, batch: int
    ) -> list[ShardSequence]:
        """The tail of the unbroken run: what comes before that batch is left out, and what follows is whole."""
        first = (self.call.order.start_batch or 0) if (epoch, split) == self._first_resumed else 0
        own = [run for run in runs if (run.epoch, run.split) == (epoch, split)]
        count = max((stop_batch(it) for run in own for it in run.shards), default=first)
        place = f"epoch {epoch}" + (f" of {split}" if split else "")
        if batch < first:
            raise OptionError(f"--start-batch {batch}: {self.path} holds {place} only from batch {first} on")
        if batch > count:
            raise OptionError(
                f"--start-batch {batch} is past the end: there are {counted(count, 'batch', 'batches')} "
                f"in {place}{' for each rank' * bool(self.ranks)}"
            )
        earlier = self.splits[: self.splits.index(split)] if split and batch else []
        return [
            replace(run, start=batch) if (run.epoch, run.split) == (epoch, split) else run
            for run in runs
            if run.epoch > epoch or run.split not in earlier
        ]

    def _check(self, wanted: Wanted) -> None:
        if wanted.only is not None and wanted.only not in self.splits:
            held = f"only {listed(self.splits)}" if self.splits else "no splits"
            raise OptionError(f"--only {quoted(wanted.only)}: {self.path} holds {held}")
        for flag, noun, number, numbers in (
            ("--rank", "rank", wanted.rank, self.ranks),
            ("--start-epoch", "epoch", wanted.start_epoch, self.epochs),
        ):
            if number is not None and number not in numbers:
                raise OptionError(f"{flag} {number}: {self.path} holds {_held(noun, numbers)}")


def _held(noun: str, numbers: range) -> str:
    if len(numbers) > 1:
        return f"only {noun}s {numbers[0]} to {numbers[-1]}"
    return f"only {noun} {numbers[0]}" if numbers else f"no {noun}s"
