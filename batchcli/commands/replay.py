"""A shard folder, or one level of it, and which of its batches a call asks for."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby

from batchcli.commands.recorded import recorded_call
from batchcli.core.errors import InputError, OptionError
from batchcli.core.messages import flag, listed, quoted
from batchcli.core.notes import Reporter
from batchcli.core.options import check_range
from batchcli.core.paths import display_path
from batchcli.core.split_roles import training_split
from batchcli.core.tuning import Tuning
from batchcli.formats import FORMAT_OF_SUFFIX
from batchcli.plan.resume import check_start, epoch_name, start_batches
from batchcli.read.entry import Entry, suffix_of
from batchcli.read.inputs import list_inputs
from batchcli.read.shards.reader import ShardReader
from batchcli.read.shards.replay import ShardSequence
from batchcli.samples import joins_rows
from batchcli.shards.manifest import level_prefix


@dataclass(frozen=True)
class Wanted:
    """The options that mean what they do in `split`."""

    only: str | None = None
    rank: int | None = None
    start_epoch: int | None = None
    start_batch: int | None = None

    def __post_init__(self) -> None:
        check_range(flag("--rank"), self.rank, 0)
        check_range(flag("--start-epoch"), self.start_epoch, 0)
        check_range(flag("--start-batch"), self.start_batch, 0)


class Folder:
    def __init__(self, path: str, root: str, tuning: Tuning) -> None:
        """`path` is the shard folder `root` itself, or one of its splits, epochs or ranks."""
        self.path, self.root, self.reader = display_path(path), display_path(root), ShardReader(root, tuning)
        self.manifest = self.reader.manifest
        self.call = recorded_call(self.root, self.manifest)
        order, prefix = self.call.order, level_prefix(root, path)
        self.shards = [it for it in self.manifest.shards if it.path.startswith(prefix)]
        self.splits = order.split_names if order.only is None else [order.only]
        self.epochs = order.epoch_range
        self.ranks = range(order.world_size or 0) if order.rank is None else range(order.rank, order.rank + 1)
        self._first_resumed = self.epochs.start, training_split(self.splits)
        if prefix:
            self._narrow(prefix.count("/"))

    @classmethod
    def among(cls, entries: Sequence[Entry], tuning: Tuning) -> "Folder | None":
        """The shard folder, or level of one, if the inputs are just that."""
        root = entries[0].shard_folder
        return cls(entries[0].path, root, tuning) if root and len(entries) == 1 else None

    @classmethod
    def at(cls, path: str, tuning: Tuning) -> "Folder":
        entries: list[Entry] = []
        # Where there is no shard folder, the search for its manifest gives the better error.
        with suppress(InputError):
            entries = list_inputs([path], Reporter())
        if entries and (folder := cls.among(entries, tuning)):
            return folder
        if [it.path for it in entries] == [path] and suffix_of(path) in FORMAT_OF_SUFFIX:
            raise InputError(f"{path}: it is not a shard folder; 'batchcli split' streams a table's batches")
        return cls(path, path, tuning)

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
        """The column of `ShardDecoder.values` with the row ids, if the shards hold them."""
        if self.reader.decoder.has_row_ids:
            # An array has room for only the first id of a sample that has several rows.
            return None if joins_rows(self.call.output) else len(self.reader.schema)
        names = self.reader.schema.names
        return names.index(self.call.output.index_column) if self.call.output.index_column in names else None

    def sequences(self, wanted: Wanted) -> list[ShardSequence]:
        self._check(wanted)
        first_epoch = self.epochs.start if wanted.start_epoch is None else wanted.start_epoch
        found = [
            ShardSequence(epoch, split, list(shards), 0)
            for (epoch, split), shards in groupby(self.shards, lambda it: (it.epoch, it.split))
            if epoch >= first_epoch and wanted.only in (None, split)
        ]
        if wanted.start_batch is not None:
            splits: Sequence[str | None] = self.splits if self.splits and not wanted.only else [wanted.only]
            found = self._resumed(found, first_epoch, splits, wanted.start_batch)
        own = (
            [it for it in one.shards if wanted.rank in (None, it.rank) and it.stop_batch > one.start]
            for one in found
        )
        return [replace(it, shards=shards) for it, shards in zip(found, own, strict=True) if shards]

    def _resumed(
        self, found: list[ShardSequence], epoch: int, splits: Sequence[str | None], batch: int
    ) -> list[ShardSequence]:
        split, starts = training_split(splits), start_batches(splits, batch)
        shards = [it for own in found if (own.epoch, own.split) == (epoch, split) for it in own.shards]
        first = (self.call.order.start_batch or 0) if (epoch, split) == self._first_resumed else 0
        first = shards[0].first_batch if shards else first
        if batch < first:
            place = epoch_name(epoch, split)
            raise OptionError(
                f"{flag('--start-batch', batch)}: {self.path} holds {place} only from batch {first} on"
            )
        check_start(
            batch, max((it.stop_batch for it in shards), default=first), epoch, split, bool(self.ranks)
        )
        return [
            it if it.epoch > epoch else replace(it, start=starts[it.split])
            for it in found
            if it.epoch > epoch or it.split in starts
        ]

    def _check(self, wanted: Wanted) -> None:
        if wanted.only is not None and wanted.only not in self.splits:
            held = f"only {listed(self.splits)}" if self.splits else "no splits"
            raise OptionError(f"{flag('--only', quoted(wanted.only))}: {self.path} holds {held}")
        for option, noun, number, numbers in (
            (flag("--rank"), "rank", wanted.rank, self.ranks),
            (flag("--start-epoch"), "epoch", wanted.start_epoch, self.epochs),
        ):
            if number is not None and number not in numbers:
                raise OptionError(f"{option} {number}: {self.path} holds {_held(noun, numbers)}")


def _held(noun: str, numbers: range) -> str:
    if len(numbers) > 1:
        return f"only {noun}s {numbers[0]} to {numbers[-1]}"
    return f"only {noun} {numbers[0]}" if numbers else f"no {noun}s"
