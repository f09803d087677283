"""Batches as files in a shard format: the files of --output-file, the shards of --output, or one file on stdout."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa

from batchcli.core import prices
from batchcli.core.arrays import Ints, bounds_of
from batchcli.core.context import Context
from batchcli.core.encoded import Assembler, Encoder, Rows, Unit
from batchcli.core.errors import InputError
from batchcli.core.messages import counted, flag, listed
from batchcli.core.notes import Changes
from batchcli.core.plan import Batches, Plan, Schedule
from batchcli.core.record import record
from batchcli.core.table import Table
from batchcli.formats import FORMATS
from batchcli.formats.file_names import without_final_slash
from batchcli.shards.destination import Destination
from batchcli.shards.manifest import FileRecord, Manifest, ShardRecord
from batchcli.shards.names import FolderNaming, Naming, PatternNaming
from batchcli.write.assemblers import FileAssembler, StreamAssembler
from batchcli.write.parts import FileParts, write_parts
from batchcli.write.sink import Job, Sink

_MANY_SHARDS = 10_000
# A user who has not chosen the shards' size is warned sooner.
_MANY_DEFAULT_SHARDS = 1000


class FileSink(Sink[list[ShardRecord], memoryview]):
    """Writes files by a naming rule into a destination, which commits them. It has nothing to hand to its caller."""

    def __init__(self, destination: Destination, has_checksums: bool) -> None:
        super().__init__()
        self._destination = destination
        self._has_checksums = has_checksums
        self._stream: StreamAssembler | None = None
        self._records: list[ShardRecord] = []
        self._empty_files: list[Plan] = []
        self._has_warned = False

    def open(self, job: Job, context: Context) -> Assembler[list[ShardRecord]] | None:
        """Start the destination, and return the assembler of its files. Return None if there is nothing to write."""
        from batchcli.write.manifest import describe_with_inputs

        self.job = job
        self._context = context
        self._is_folder = job.output.output is not None
        schedule = job.schedule
        parts = FileParts(job.table, job.output, context)
        self._naming = self._choose_naming(parts.format.extension)
        store = self._destination.start(lambda: describe_with_inputs(self, context), context)
        if store is None:
            return None
        # These are the files that an interrupted run has already written, by their paths.
        self._finished_files = {record.path: record for record in self._destination.kept_files}
        if self._is_folder and schedule.plain_batches is not None:
            # Plain batches are planned only after the rows have filled the memory, so the manifest's is reserved now.
            batches = len(schedule.epochs) * schedule.plain_batches
            self._reserve_records(batches, -(-batches // self._naming.batches_per_file))
        self._files = FileAssembler(
            parts,
            parts.describe_unit(self._naming.batches_per_file, is_file=True),
            self._naming,
            store,
            self._has_checksums,
            schedule.partitions.values if schedule.partitions else (),
            FORMATS[job.output.format or ""].companion_suffix,
            None if context.cluster else context,
        )
        if schedule.is_stream:
            self._stream = StreamAssembler(self._files, self._destination, self._is_folder, context)
        return self._stream or self._files

    def _choose_naming(self, extension: str) -> Naming:
        output = self.job.output
        if self._is_folder:
            return FolderNaming(extension, output.batches_per_shard, self.job.schedule)
        return PatternNaming(without_final_slash(output.output_file or ""), self.job.schedule)

    def reopen(self, context: Context, table: Table) -> Assembler[list[ShardRecord]]:
        assert self._stream
        has_file_per_batch = not self._is_folder and "batch" in self._naming.fields
        if self.job.output.is_one_array or not has_file_per_batch:
            _refuse_new_types(self.job, table)
        self.job = replace(self.job, table=table)
        self._files = replace(self._files, parts=FileParts(table, self.job.output, context.without_notes()))
        self._stream.files = self._files
        return self._stream

    def accept(self, schedule: Schedule) -> Schedule:
        """Return the schedule with its plans divided by file. The totals are counted as the plans are taken."""
        if schedule.is_stream:
            return replace(schedule, plans=map(self._divide_round, schedule.plans))
        if "epoch" not in self._naming.fields and len(schedule.epochs) > 1:
            plans = self._divide(self._join_epochs(schedule), epochs=1)
            return replace(schedule, plans=iter([plans]), epochs=schedule.epochs[:1], plain_batches=None)
        return replace(
            schedule,
            plans=map(lambda plans: self._divide(self.count(plans), len(schedule.epochs)), schedule.plans),  # noqa: C417
            plain_batches=None if self._finished_files else schedule.plain_batches,
        )

    def _divide_round(self, plans: list[Plan]) -> list[Plan]:
        """Return a plan for each rank that has batches in this round of a stream."""
        rank_plans = [rank for plan in self.count(plans) for rank in plan.by_rank()]
        batches = self.total.batches
        self._reserve_records(batches, batches // self._naming.batches_per_file)
        return rank_plans

    def _join_epochs(self, schedule: Schedule) -> list[Plan]:
        """Return the plans of all epochs, which follow each other in each file."""
        all_plans: list[Plan] = []
        for plans in schedule.plans:
            all_plans += self.count(plans)
            epochs = len(schedule.epochs)
            plans_with_rows = [plan for plan in plans if plan.batches]
            rows = sum(len(plan.batches.rows) for plan in plans_with_rows)
            self._context.budget.reserve(prices.all_epochs(epochs * len(plans_with_rows), epochs * rows))
        return all_plans

    def _divide(self, plans: list[Plan], epochs: int) -> list[Plan]:
        """Return a plan for each file, or for each series of numbered files, that is still to be written.

        This also counts the files, reserves memory for their records, and records those that are already finished.
        `epochs` says how many lists of plans like this one the run has.
        """
        is_first_epoch = not self.file_count
        batches = epochs * sum(len(plan.batches) for plan in plans)
        if is_first_epoch:
            self._reserve_before_dividing(plans, batches, epochs)
        plans = divide_into_files(plans, self._naming.fields)
        file_count = sum(plan.pieces(self._naming.batches_per_file) for plan in plans)
        self.file_count += (self._epoch_weight if epochs > 1 else 1) * file_count
        if is_first_epoch:
            self._reserve_records(batches, epochs * file_count)
        if not self._is_folder:
            self._reserve_records(batches, self.file_count)
            self._expect_files(plans)
        if not self._finished_files:
            return plans
        plans_to_write = []
        for plan in plans:
            unwritten_plans, finished_records = self._separate_finished_files(plan)
            plans_to_write += unwritten_plans
            self._records += finished_records
        return plans_to_write

    def _reserve_before_dividing(self, plans: list[Plan], batches: int, epochs: int) -> None:
        """Refuse a huge number of files or ranks before a plan is made for each."""
        if not self._is_folder:
            self._reserve_records(batches, epochs * count_least_files(plans, self._naming.fields))
            return
        ranks = sum(min(plan.ranks or 1, len(plan.batches)) for plan in plans)
        self._reserve_records(batches, epochs * ranks, is_exact=epochs * ranks == batches)
        self._context.budget.reserve(prices.rank_plans(ranks))

    def _reserve_records(self, batches: int, files: int, is_exact: bool = True) -> None:
        """Reserve the memory for the list of so many files, and warn if a folder gets very many."""
        if not self._is_folder:
            self._context.budget.reserve(prices.file_list(files))
            return
        shards = counted(files, "shard")
        has_default_size = self.job.has_default_batches and self._naming.batches_per_file == 1
        most_files = _MANY_DEFAULT_SHARDS if has_default_size else _MANY_SHARDS
        if is_exact and files > most_files and not self._has_warned:
            self._has_warned = True
            self._context.warn(
                f"this makes {shards}, and so many files are slow to write and read; {prices.FEWER_SHARDS}"
            )
        self._context.budget.reserve(prices.manifest(shards, files, batches))

    def _expect_files(self, plans: list[Plan]) -> None:
        """Tell the destination the path of every file of these plans, before any is written."""
        for plan in plans:
            if not plan.batches:
                self._expect_empty_file(plan)
            for file in plan.cut(self._naming.batches_per_file):
                self._expect_file(file)

    def _expect_file(self, file: Plan) -> None:
        for path in self._files.paths_of(file):
            self._destination.expect(path, self._naming.fields_of(file))

    def _expect_empty_file(self, plan: Plan) -> None:
        """Schedule a file for a split or a rank with no rows, if the format can hold no rows."""
        if "batch" not in self._naming.fields and not self.job.output.is_one_array:
            self._expect_file(plan)
            self._empty_files.append(plan)
            self.file_count += 1

    def _separate_finished_files(self, plan: Plan) -> tuple[list[Plan], list[ShardRecord]]:
        """Return the stretches of a plan that are still to be written, and the records of its finished files."""

        def is_finished(file: Plan) -> bool:
            return all(path in self._finished_files for path in self._files.paths_of(file))

        unwritten_plans = []
        finished_records: list[ShardRecord] = []
        first_batch = 0
        for are_finished, files in groupby(plan.cut(self._naming.batches_per_file), is_finished):
            stop_batch = first_batch
            for file in files:
                stop_batch += len(file.batches)
                if are_finished:
                    finished_records += (self._finished_files[path] for path in self._files.paths_of(file))
            if not are_finished:
                unwritten_plans.append(plan.between(first_batch, stop_batch))
            first_batch = stop_batch
        return unwritten_plans, finished_records

    def write(self, outputs: Iterator[list[ShardRecord]]) -> Iterator[memoryview]:
        for records in outputs:
            self._records += records
            self._destination.mark_finished(records)
        if self._stream:
            self._end_stream(self._stream)
        for plan in self._empty_files:
            self._records += self._files.write_whole(plan, [])
        if not self._is_folder:
            self.files += (
                FileRecord(file.path, file.rows, file.batches, file.bytes, file.sha256)
                for file in self._records
            )
            self.files = list(map(self._files.discount_companion, self.files))
        # This makes the method a generator, so that nothing is written until the caller iterates.
        yield from ()

    def _end_stream(self, stream: StreamAssembler) -> None:
        """Close the files that were still growing when the stream ended, and record them."""
        changes = Changes()
        self._records += stream.close_all(changes)
        changes.report(self._context)
        self.files += stream.plain_files
        self.file_count = len(self._records) + len(self.files)
        if "batch" not in self._naming.fields:
            self._expect_files_of_idle_ranks()

    def _expect_files_of_idle_ranks(self) -> None:
        """Schedule an empty file for each rank that got no batch of the stream."""
        written_paths = {file.path for file in self.files}
        chosen_rank = self.job.options.get("rank")
        ranks = range(self.job.schedule.ranks or 1) if chosen_rank is None else [chosen_rank]
        for rank in ranks:
            no_rows = np.empty(0, np.int64)
            plan = Plan(Batches(no_rows, bounds_of(no_rows)), epoch=0, total_batches=0, rank=rank)
            if self._naming.path_of(plan) not in written_paths:
                self._expect_empty_file(plan)

    def add_encoding(self, manifest: Manifest) -> Manifest:
        """Return the manifest with what a decoder must know about the way in which the columns were written."""
        parts = self._files.parts
        as_typed = [name for name in parts.format.as_typed if name not in parts.in_folder_names]
        return replace(manifest, as_typed=as_typed, widths=dict(parts.format.widths))

    def add_shards(self, manifest: Manifest) -> Manifest:
        """Return the manifest with the shards that have been written, and with what a reader must know of them."""
        splits = [None, *self.job.schedule.splits]
        partitions = self.job.schedule.partitions
        parts = self._files.parts

        def place_in_order(shard: ShardRecord) -> tuple[int, ...]:
            return shard.epoch, splits.index(shard.split), shard.rank or 0, shard.first_batch

        return replace(
            manifest,
            shards=sorted(self._records, key=place_in_order),
            partition_columns=list(partitions.columns) if partitions else [],
            in_folder_names=parts.in_folder_names,
        )


def divide_into_files(plans: list[Plan], fields: Collection[str]) -> list[Plan]:
    """Return a plan for each file that these fields tell apart. With {batch}, return one for each series of files."""
    is_numbered = "batch" in fields
    plans = [rank for plan in plans for rank in plan.by_rank(even_empty=not is_numbered)]
    if "partition" in fields:
        plans = [partition for plan in plans for partition in plan.by_partition()]
    else:
        plans = [replace(plan, partitions=None) for plan in plans]
    if is_numbered:
        return plans
    by_file = defaultdict[Hashable, list[Plan]](list)
    for plan in plans:
        by_file[plan.split, plan.rank, plan.partition].append(plan)
    return list(map(Plan.joined, by_file.values()))


def count_least_files(epoch: Sequence[Plan], fields: Collection[str]) -> int:
    """Return a lower bound on the plain files of an epoch, without the cost of making a plan for each."""
    if "batch" in fields:
        return sum(len(plan.batches) for plan in epoch)
    return sum({plan.split: plan.ranks or 1 for plan in epoch}.values())


def _refuse_new_types(job: Job, table: Table) -> None:
    """Refuse a stream in which a column has got its type too late for a format that stores types."""
    if FORMATS[job.output.format or ""].is_text:
        return
    pairs = zip(job.table.columns, table.columns, strict=True)
    names = listed(before.name for before, now in pairs if before.type != now.type)
    raise InputError(
        f"the stream's first rows had no value in {names}, and {job.output.format} needs each type from the start",
        f"name it with {flag('--types')}",
    )


@record
class _PartAssembler:
    """Makes gathered rows into parts, and leaves it to the sink to join them."""

    parts: FileParts
    unit: Unit

    @property
    def encoder(self) -> Encoder:
        return self.parts.encoder

    def assemble(self, plan: Plan, rows: list[pa.Array], row_ids: Ints, changes: Changes) -> Any:
        return self.parts.make_part(plan, Rows(rows, row_ids), changes)

    def part(self, plan: Plan, span: range, rows: Rows, changes: Changes) -> Any:
        return self.parts.make_part(plan, rows, changes, span)

    def assemble_parts(self, unit: Plan, parts: Iterator[Any]) -> Iterator[Any]:
        return parts


class StdoutFileSink(Sink[Any, memoryview]):
    """Yields all rows as the bytes of one file, in order and as soon as they are made."""

    def open(self, job: Job, context: Context) -> _PartAssembler:
        self.job = job
        self._context = context
        self._parts = FileParts(job.table, job.output, context)
        return _PartAssembler(self._parts, self._parts.describe_unit(1, is_file=False))

    def reopen(self, context: Context, table: Table) -> Assembler[Any]:
        _refuse_new_types(self.job, table)
        return super().reopen(context, table)

    def write(self, outputs: Iterator[Any]) -> Iterator[memoryview]:
        return map(memoryview, write_parts(self._parts.format.writer(self._context), outputs))
