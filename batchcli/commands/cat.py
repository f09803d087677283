"""`cat`: a shard folder as a source of the flow. Its shards are the table, and its manifest is the plan."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa

from batchcli.commands.call import Call
from batchcli.commands.flow import Source
from batchcli.commands.recorded import recorded_call
from batchcli.commands.rules import check_format
from batchcli.core import prices
from batchcli.core.arrays import Ints, bounds_of
from batchcli.core.arrow_types import is_list, list_parts
from batchcli.core.column import Column
from batchcli.core.context import Context
from batchcli.core.errors import InputError, OptionError
from batchcli.core.messages import counted, flag, listed, quoted
from batchcli.core.notes import Reporter
from batchcli.core.options import check_range
from batchcli.core.passes import read_values
from batchcli.core.paths import display_path
from batchcli.core.plan import Plan, Schedule
from batchcli.core.split_roles import training_split
from batchcli.core.table import Layout, Provenance, Table
from batchcli.core.tuning import Tuning
from batchcli.formats import FORMAT_OF_SUFFIX
from batchcli.formats.input_options import InputOptions
from batchcli.formats.output_options import OutputOptions
from batchcli.plan.options import OrderOptions
from batchcli.plan.resume import check_start, epoch_name, start_batches
from batchcli.read.entry import Entry, suffix_of
from batchcli.read.inputs import list_inputs
from batchcli.read.replay import ROW_IDS, ReplayedRows, ShardSequence
from batchcli.read.shard_reader import ShardReader, describe_features
from batchcli.samples import joins_rows
from batchcli.shards.manifest import level_prefix
from batchcli.write.sink import Job

# JSON lines are planned so many rows at a time, so that memory does not grow with the folder.
_PLANNED_ROWS = 1 << 20
# A row's place in the plan, and in the copy that a sink may make for each rank.
_PLAN_ROW_BYTES = 8


@dataclass(frozen=True)
class BatchChoice:
    """The options that choose among a folder's batches. Each means what it does in `split`."""

    only: str | None = None
    rank: int | None = None
    start_epoch: int | None = None
    start_batch: int | None = None
    start_sample: int | None = None

    def __post_init__(self) -> None:
        check_range(flag("--rank"), self.rank, 0)
        check_range(flag("--start-epoch"), self.start_epoch, 0)
        check_range(flag("--start-batch"), self.start_batch, 0)
        check_range(flag("--start-sample"), self.start_sample, 0)
        if self.start_batch is not None and self.start_sample is not None:
            raise OptionError(
                f"{flag('--start-batch')} and {flag('--start-sample')} both say where to resume; use one"
            )


class StoredFolder:
    """A shard folder, or one level of it, with the splits, epochs and ranks that it holds."""

    def __init__(self, path: str, root: str, tuning: Tuning) -> None:
        """`path` is the shard folder `root` itself, or one of its splits, epochs or ranks."""
        self.path = display_path(path)
        self.root = display_path(root)
        self.reader = ShardReader(root, tuning)
        self.manifest = self.reader.manifest
        self.call = recorded_call(self.root, self.manifest)
        order = self.call.order
        prefix = level_prefix(root, path)
        self.shards = [shard for shard in self.manifest.shards if shard.path.startswith(prefix)]
        self.splits = order.split_names if order.only is None else [order.only]
        self.epochs = order.epoch_range
        self.ranks = range(order.world_size or 0) if order.rank is None else range(order.rank, order.rank + 1)
        # If the run that wrote the folder was a resumed one, this is where it lacks the first batches.
        self._resumed_at = self.epochs.start, training_split(self.splits)
        if prefix:
            self._narrow_to_level(prefix.count("/"))

    @classmethod
    def at(cls, path: str, tuning: Tuning) -> "StoredFolder":
        """Open the shard folder, or the level of one, at this path."""
        entries: list[Entry] = []
        # Where there is no shard folder, the search for its manifest gives the better error.
        with suppress(InputError):
            entries = list_inputs([path], Reporter())
        if len(entries) == 1 and entries[0].shard_folder:
            return cls(entries[0].path, entries[0].shard_folder, tuning)
        if [entry.path for entry in entries] == [path] and suffix_of(path) in FORMAT_OF_SUFFIX:
            raise InputError(f"{path}: it is not a shard folder; 'batchcli split' streams a table's batches")
        return cls(path, path, tuning)

    def _narrow_to_level(self, depth: int) -> None:
        """Keep just the split, epoch and rank that the first `depth` levels of folders name."""
        first = self.shards[0]
        order = self.call.order
        if first.split is not None:
            self.splits = [first.split]
            depth -= 1
        if depth and (order.epochs is not None or order.start_epoch is not None):
            self.epochs = range(first.epoch, first.epoch + 1)
            depth -= 1
        if depth and first.rank is not None:
            self.ranks = range(first.rank, first.rank + 1)

    @property
    def id_column(self) -> Column | None:
        """The column that holds the rows' numbers in the source, if the shards have one."""
        return find_id_column(self.reader, self.call)

    def choose(self, choice: BatchChoice) -> list[ShardSequence]:
        """Return the shards that hold the chosen batches, for each epoch and split in order."""
        self._check_choice(choice)
        first_epoch = self.epochs.start if choice.start_epoch is None else choice.start_epoch
        interleaved_ranks = len(self.ranks) if len(self.ranks) > 1 and choice.rank is None else None
        sequences = [
            ShardSequence(epoch, split, list(shards), 0, interleaved_ranks)
            for (epoch, split), shards in groupby(self.shards, lambda shard: (shard.epoch, shard.split))
            if epoch >= first_epoch and choice.only in (None, split)
        ]
        if choice.start_batch is not None or choice.start_sample is not None:
            sequences = self._resume(sequences, first_epoch, choice)
        chosen_sequences = []
        for sequence in sequences:
            shards_of_rank = (shard for shard in sequence.shards if choice.rank in (None, shard.rank))
            if shards := [shard for shard in shards_of_rank if shard.stop_batch > sequence.start]:
                chosen_sequences.append(replace(sequence, shards=shards))
        return chosen_sequences

    def _resume(self, sequences: list[ShardSequence], epoch: int, choice: BatchChoice) -> list[ShardSequence]:
        """Return the sequences that are left after skipping to --start-batch or --start-sample in `epoch`."""
        splits: Sequence[str | None] = self.splits if self.splits and not choice.only else [choice.only]
        split = training_split(splits)
        resumed_sequence = next(
            (sequence for sequence in sequences if (sequence.epoch, sequence.split) == (epoch, split)), None
        )
        if resumed_sequence:
            stored_batches = range(
                resumed_sequence.shards[0].first_batch,
                max(shard.stop_batch for shard in resumed_sequence.shards),
            )
        else:
            # The folder has no batch of this epoch and split, perhaps because its own run started after the last.
            first_batch = (self.call.order.start_batch or 0) if (epoch, split) == self._resumed_at else 0
            stored_batches = range(first_batch, first_batch)
        start_batch = choice.start_batch
        if start_batch is None:
            start_batch = self._find_batch_at(choice.start_sample or 0, resumed_sequence, stored_batches)
        if start_batch < stored_batches.start:
            raise OptionError(
                f"{flag('--start-batch', start_batch)}: {self.path} holds {epoch_name(epoch, split)} "
                f"only from batch {stored_batches.start} on"
            )
        check_start(start_batch, stored_batches.stop, epoch, split, bool(self.ranks))
        start_of_split = start_batches(splits, start_batch)
        return [
            sequence if sequence.epoch > epoch else replace(sequence, start=start_of_split[sequence.split])
            for sequence in sequences
            if sequence.epoch > epoch or sequence.split in start_of_split
        ]

    def _find_batch_at(self, sample: int, sequence: ShardSequence | None, held: range) -> int:
        """Return the batch number before which all ranks together have had so many rows."""
        option = flag("--start-sample", sample)
        has_all_ranks = len(self.ranks) == (self.call.order.world_size or 0)
        if held.start or not has_all_ranks or joins_rows(self.call.order, self.call.output):
            raise OptionError(
                f"{option}: {self.path} does not record how many source rows come before each of its batches",
                f"use {flag('--start-batch')}",
            )
        rows_before = np.zeros(1, np.int64)
        if sequence:
            batches = sequence.batches_in_turn()
            rows_before = bounds_of(np.bincount(batches.numbers, batches.sizes).astype(np.int64))
        if sample > rows_before[-1]:
            raise OptionError(
                f"{option} is past the end of the epoch, which has {counted(int(rows_before[-1]), 'row')}"
            )
        batch = int(rows_before.searchsorted(sample))
        if rows_before[batch] != sample:
            raise OptionError(
                f"{option} lies inside a stored batch, which can't be cut again",
                f"the nearest starts are {rows_before[batch - 1]} and {rows_before[batch]}",
            )
        return batch

    def _check_choice(self, choice: BatchChoice) -> None:
        if choice.only is not None and choice.only not in self.splits:
            held = f"only {listed(self.splits)}" if self.splits else "no splits"
            raise OptionError(f"{flag('--only', quoted(choice.only))}: {self.path} holds {held}")
        for option, noun, number, numbers in (
            (flag("--rank"), "rank", choice.rank, self.ranks),
            (flag("--start-epoch"), "epoch", choice.start_epoch, self.epochs),
        ):
            if number is not None and number not in numbers:
                raise OptionError(f"{option} {number}: {self.path} holds {_describe_range(noun, numbers)}")


def _describe_range(noun: str, numbers: range) -> str:
    if len(numbers) > 1:
        return f"only {noun}s {numbers[0]} to {numbers[-1]}"
    return f"only {noun} {numbers[0]}" if numbers else f"no {noun}s"


class FolderSource(Source):
    """The chosen batches of a shard folder, as they were stored."""

    def __init__(self, path: str, choice: BatchChoice, tuning: Tuning) -> None:
        self._path = path
        self._choice = choice
        self._folder = StoredFolder.at(path, tuning)
        self._sequences = self._folder.choose(choice)

    @property
    def paths(self) -> Sequence[str]:
        return [self._path]

    def make_call(self, output_options: dict[str, Any]) -> Call:
        """Return a call of `split` with these splits, epochs and ranks, by which an output's names can be checked."""
        folder = self._folder
        choice = self._choice
        stored_order = folder.call.order
        has_epochs = stored_order.epochs is not None or stored_order.start_epoch is not None
        first_epoch = folder.epochs.start if choice.start_epoch is None else choice.start_epoch
        only_rank = folder.ranks[0] if len(folder.ranks) == 1 else None
        order = OrderOptions(
            # Only the names of the splits matter here, so they get equal shares.
            splits=",".join(f"{name}=1/{len(stored_order.split_names)}" for name in stored_order.split_names)
            or None,
            split_order="source" if stored_order.split_names else OrderOptions.split_order,
            only=choice.only or (folder.splits[0] if len(folder.splits) == 1 else None),
            epochs=folder.epochs.stop if has_epochs else None,
            start_epoch=first_epoch or None,
            world_size=stored_order.world_size,
            rank=only_rank if choice.rank is None else choice.rank,
            start_batch=choice.start_batch,
            start_sample=choice.start_sample,
        )
        output = OutputOptions(**output_options)
        if "non_finite" not in output_options and output.writes_lines:
            output = replace(output, non_finite=folder.call.output.non_finite)
        return Call(InputOptions((self._path,)), order, output)

    @contextmanager
    def open(self, call: Call, context: Context) -> Iterator[Job]:
        """Yield the job that replays the chosen shards' batches into the call's output."""
        format = self._folder.reader.format.name
        check_format(call.order, call.output, format)
        output = call.output.resolve(format, context)
        sequences = self._sequences
        if output.writes_lines:
            sequences = [part for sequence in sequences for part in sequence.cut(_PLANNED_ROWS)]
        with self._folder.reader.decoding():
            table = (
                self._make_lines_table(sequences, output)
                if output.writes_lines
                else self._make_table(sequences)
            )
        if output.is_one_array:
            table = replace(table, row_ids=self._read_row_ids(table, context))
        order = call.order
        schedule = Schedule(
            _plan_replay(sequences, output.writes_lines, context),
            order.epoch_range,
            order.split_names,
            order.world_size,
            names_epochs=order.epochs is not None,
            is_replay=True,
        )
        yield Job(table, schedule, output, replace(call, output=output).recorded(), [], 0, format)

    def _make_table(self, sequences: Sequence[ShardSequence], copies_json: bool | None = None) -> Table:
        manifest = self._folder.manifest
        features = describe_features(manifest)
        return Table(
            ReplayedRows(self._folder.reader, sequences, copies_json),
            [
                Column(
                    field,
                    hub_feature=features.get(field.name),
                    window=manifest.window_of(field.name),
                    is_partly_text=field.name in manifest.as_typed,
                )
                for field in manifest.schema
            ],
            # A shard that changes is noticed by its checksum.
            Provenance(check_unchanged=lambda: None),
            features=manifest.features,
            labels=manifest.labels,
            label_classes=manifest.label_classes,
        )

    def _make_lines_table(self, sequences: Sequence[ShardSequence], output: OutputOptions) -> Table:
        """Return a table whose lines are those that `split` would have printed, with the lengths and the indices."""
        folder = self._folder
        copies_json = folder.call.output.non_finite != "string" or output.non_finite == "string"
        # A line has each window by steps, and not by columns as the shards do, so no stored text can be copied.
        table = self._make_table(sequences, None if folder.call.order.window else copies_json)
        id_column = folder.id_column
        columns = [*table.columns, ROW_IDS] if id_column is ROW_IDS else table.columns
        position_of = {column.name: position for position, column in enumerate(columns)}
        layout = Layout(
            columns,
            table.layout.features,
            table.layout.labels,
            lengths={
                position_of[name]: position_of[lengths] for name, lengths in folder.manifest.lengths.items()
            },
            is_replayed=True,
            id_column=position_of[id_column.name] if id_column else None,
        )
        return replace(table, columns=columns, stored_layout=layout)

    def _read_row_ids(self, table: Table, context: Context) -> Ints | None:
        """Return each row's number in the first source, for an output that stores those beside the columns."""
        column = self._folder.id_column
        if column is None:
            return None
        (ids,) = read_values(table.source, [column], context, "the row numbers")
        return first_row_ids(ids)


def find_id_column(reader: ShardReader, call: Call) -> Column | None:
    """Return the column that holds the rows' numbers in the source, if the stored rows have one."""
    if reader.has_row_ids:
        # An array has room for only the first number of a sample that has several rows.
        return None if joins_rows(call.order, call.output) else ROW_IDS
    name = call.output.index_column
    return Column(reader.schema.field(name)) if name in reader.schema.names else None


def first_row_ids(ids: pa.Array) -> Ints:
    """Return the number of each sample's first source row, from a column of numbers or of lists of them."""
    if is_list(ids.type):
        bounds, items = list_parts(ids)
        ids = items.take(pa.array(bounds[:-1]))
    numbers: Ints = ids.to_numpy()
    return numbers


def _plan_replay(
    sequences: Sequence[ShardSequence], is_one_by_one: bool, context: Context
) -> Iterator[list[Plan]]:
    """Yield the plans of each epoch or, for an output that needs no whole epoch, of one sequence at a time."""
    first_row = 0
    for _, group in groupby(sequences, id if is_one_by_one else lambda sequence: sequence.epoch):
        planned = list(group)
        rows = sum(sequence.rows for sequence in planned)
        context.budget.reserve(prices.plan(rows, _PLAN_ROW_BYTES * rows))
        plans = []
        for sequence in planned:
            plans.append(sequence.plan(first_row))
            first_row += sequence.rows
        yield plans
