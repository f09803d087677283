"""Batches as files in a shard format: the files of --output-file, the shards of --output, or one file on stdout."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from batchcli.core import prices, text
from batchcli.core.arrays import Ints, bounds_of
from batchcli.core.context import Context
from batchcli.core.encoded import Assembler, Encoder, Rows, Unit
from batchcli.core.errors import InputError, OutputError
from batchcli.core.messages import counted, flag, listed
from batchcli.core.notes import Changes
from batchcli.core.paths import display_path
from batchcli.core.plan import Batches, Plan, Schedule
from batchcli.core.record import record
from batchcli.core.table import Table
from batchcli.formats import FORMATS
from batchcli.formats.file_names import without_final_slash
from batchcli.formats.shard import FileWriter, FolderEncoder
from batchcli.runtime.storage.files import Pieces
from batchcli.runtime.storage.spool import Spool
from batchcli.shards.destination import Destination, FileStore
from batchcli.shards.manifest import FileRecord, Manifest, ShardRecord
from batchcli.shards.names import FolderNaming, Naming, PatternNaming
from batchcli.write.parts import FileParts, cut_rows, write_parts
from batchcli.write.sink import Job, Sink

if TYPE_CHECKING:
    from batchcli.runtime.storage.tree import TreeChecksum

_MANY_SHARDS = 10_000
# A growing file collects this much before it goes to its store.
_APPENDED_BYTES = 64 << 10


class FileMeter:
    """Takes the size and the checksum of a file as it is written, and holds the file to --max-bytes."""

    def __init__(self, path: str, has_checksum: bool, byte_cap: int | None = None) -> None:
        self.path = path
        self.size = 0
        self._checksum = hashlib.sha256() if has_checksum else None
        self._byte_cap = byte_cap

    @property
    def sha256(self) -> str:
        return self._checksum.hexdigest() if self._checksum else ""

    def add(self, piece: bytes | memoryview) -> bytes | memoryview:
        """Measure the file's next bytes, and return them."""
        self.size += memoryview(piece).nbytes
        if self._byte_cap and self.size > self._byte_cap:
            # Batches are cut by a bound on their size, which rests on how Arrow lays out a file.
            raise OutputError(
                f"{display_path(self.path)} would be larger than {flag('--max-bytes', self._byte_cap)}, "
                "as its size was not foreseen",
                f"cut it further with {flag('--batch-size')}, or choose another {flag('--format')}",
            )
        if self._checksum:
            self._checksum.update(piece)
        return piece


class GrowingFile:
    """A file whose parts come one at a time, perhaps between those of other files."""

    def __init__(self, writer: FileWriter, meter: FileMeter, store: FileStore, context: Context) -> None:
        self.path = meter.path
        self.meter = meter
        self.rows = 0
        self.batches = 0
        self.writer = writer
        self._store = store
        self._spool = None if store.can_append else Spool(context.scratch)
        self._pending: list[bytes | memoryview] = []
        self._stored_bytes = 0

    def add(self, part: Any) -> None:
        self._collect(self.writer.add(part))
        if self.meter.size - self._stored_bytes >= _APPENDED_BYTES:
            self._store_pending()

    def pause(self) -> None:
        """Free the memory that the file holds, since its next part may be long in coming."""
        self._collect(self.writer.flush())
        self._store_pending()

    def close(self) -> FileRecord:
        self._collect(self.writer.close())
        if not self._stored_bytes:
            self._store.put(self.path, self._pending)
        elif self._spool:
            self._store.put(self.path, self._spool.extended(self._pending).blocks())
            self._spool.clear()
        else:
            self._store.append(self.path, self._pending, is_last=True)
        return FileRecord(self.path, self.rows, self.batches, self.meter.size, self.meter.sha256)

    def _collect(self, pieces: Pieces) -> None:
        self._pending += map(self.meter.add, pieces)

    def _store_pending(self) -> None:
        if self.meter.size == self._stored_bytes:
            return
        if self._spool:
            self._spool.extended(self._pending)
        else:
            self._store.append(self.path, self._pending, is_last=False)
        self._pending = []
        self._stored_bytes = self.meter.size


@record
class _FileAssembler:
    """Makes whole files of gathered rows, on whichever worker holds them."""

    parts: FileParts
    unit: Unit
    naming: Naming
    store: FileStore
    has_checksums: bool
    partition_values: Sequence[Sequence[str | None]]
    companion_suffix: str | None
    context: Context | None  # unless a cluster does the work

    @property
    def encoder(self) -> Encoder:
        return self.parts.encoder

    def assemble(
        self, plan: Plan, rows: list[pa.Array], row_ids: Ints, changes: Changes
    ) -> list[ShardRecord]:
        records = []
        for file, file_rows in cut_rows(plan, Rows(rows, row_ids), self.unit.batches):
            records += self.write_whole(file, [self.parts.make_part(file, file_rows, changes)])
        return records

    def part(self, plan: Plan, span: range, rows: Rows, changes: Changes) -> Any:
        return self.parts.make_part(plan, rows, changes, span)

    def assemble_parts(self, unit: Plan, parts: Iterator[Any]) -> Iterator[list[ShardRecord]]:
        yield self._write(unit, parts, self.context, is_in_memory=False)

    def write_whole(self, file: Plan, parts: list[Any]) -> list[ShardRecord]:
        """Write a file whose parts are all at hand. Return its record, and that of its companion if it has one."""
        return self._write(file, parts, None, is_in_memory=self.parts.format.largest_held_file is None)

    def _write(
        self, file: Plan, parts: Iterable[Any], context: Context | None, is_in_memory: bool
    ) -> list[ShardRecord]:
        format = self.parts.format
        if isinstance(format, FolderEncoder):
            path = self.naming.path_of(file)
            with self.store.make_folder(path) as place:
                checksum = format.write_folder(path, place, parts, self.has_checksums, context)
            return [self.describe(file, path, checksum)]
        meter = self.make_meter(file)
        writer = format.writer(context)
        pieces = map(meter.add, write_parts(writer, parts))
        self.store.put(meter.path, list(pieces) if is_in_memory else pieces)
        meters = [meter, *self.put_companion(meter.path, writer)]
        return [self.describe(file, written.path, written) for written in meters]

    def paths_of(self, file: Plan) -> list[str]:
        """Return the path of a file, and of its companion if it has one."""
        path = self.naming.path_of(file)
        return [path, self._companion_path(path)] if self.companion_suffix else [path]

    def _companion_path(self, path: str) -> str:
        return f"{os.path.splitext(path)[0]}{self.companion_suffix}"

    def discount_companion(self, file: FileRecord) -> FileRecord:
        """Return the record with no rows if it is a companion's, since the main file has counted them."""
        is_companion = self.companion_suffix and file.path.endswith(self.companion_suffix)
        return replace(file, rows=0, batches=0) if is_companion else file

    def put_companion(self, path: str, writer: FileWriter) -> list[FileMeter]:
        """Write the companion of a closed file, if its format has one, and return its meter."""
        if not self.companion_suffix:
            return []
        meter = FileMeter(self._companion_path(path), self.has_checksums)
        self.store.put(meter.path, list(map(meter.add, writer.make_companion())))
        return [meter]

    def make_meter(self, file: Plan) -> FileMeter:
        return FileMeter(self.naming.path_of(file), self.has_checksums, self.parts.byte_cap)

    def describe(self, file: Plan, path: str, meter: "FileMeter | TreeChecksum") -> ShardRecord:
        bounds = self.parts.layout.sample_bounds(file.batches.bounds)
        return ShardRecord(
            path=path,
            rows=int(bounds[-1]),
            bytes=meter.size,
            sha256=meter.sha256,
            split=file.split,
            epoch=file.epoch,
            rank=file.rank,
            partition=None if file.partition is None else list(self.partition_values[file.partition]),
            first_batch=file.first,
            batch_bounds=bounds.tolist(),
            batch_tokens=None if file.tokens is None else file.tokens.tolist(),
        )


class _StreamAssembler:
    """Makes files of a stream, whose batches come a few at a time. Each rank has one file that is still growing."""

    def __init__(
        self, files: _FileAssembler, destination: Destination, is_folder: bool, context: Context
    ) -> None:
        self.files = files  # which is replaced when a column gets a type
        self.plain_files: list[FileRecord] = []
        self._destination = destination
        self._context = context
        # The one file of an endless stream must not keep a list of its batches, but a manifest needs a shard's.
        self._keeps_plans = is_folder or files.parts.format.is_one_array
        self._growing: dict[int | None, GrowingFile] = {}
        self._plans = defaultdict[int | None, list[Plan]](list)
        self._array_rows = defaultdict[int | None, list[Rows]](list)  # of a format that is written whole
        self._array_bytes = 0

    @property
    def encoder(self) -> Encoder:
        return self.files.encoder

    @property
    def unit(self) -> Unit:
        return self.files.unit

    def assemble(
        self, plan: Plan, rows: list[pa.Array], row_ids: Ints, changes: Changes
    ) -> list[ShardRecord]:
        finished = []
        for piece, piece_rows in cut_rows(plan, Rows(rows, row_ids), self.unit.batches):
            self._add(piece, piece_rows, changes)
            if (piece.first + len(piece.batches)) % self.unit.batches == 0:
                finished += self._close(piece.rank, changes)
        return finished

    def close_all(self, changes: Changes) -> list[ShardRecord]:
        return [shard for rank in list(self._growing) for shard in self._close(rank, changes)]

    def _add(self, plan: Plan, rows: Rows, changes: Changes) -> None:
        parts = self.files.parts
        file = self._growing.get(plan.rank) or self._open(plan)
        file.rows += int(parts.layout.sample_bounds(plan.batches.bounds)[-1])
        file.batches += len(plan.batches)
        if self._keeps_plans:
            self._plans[plan.rank].append(plan)
        if not parts.format.is_one_array:
            file.add(parts.make_part(plan, rows, changes))
            return
        self._array_rows[plan.rank].append(rows)
        self._array_bytes += _count_bytes(rows)
        self._context.budget.check(prices.whole_array(display_path(file.path), self._array_bytes))

    def _open(self, plan: Plan) -> GrowingFile:
        meter = self.files.make_meter(plan)
        for path in self.files.paths_of(plan):
            self._destination.expect(path, self.files.naming.fields_of(plan))
        writer = self.files.parts.format.writer(self._context)
        self._growing[plan.rank] = GrowingFile(writer, meter, self.files.store, self._context)
        return self._growing[plan.rank]

    def _close(self, rank: int | None, changes: Changes) -> list[ShardRecord]:
        file = self._growing.pop(rank)
        if not self._keeps_plans:
            self.plain_files.append(file.close())
            for meter in self.files.put_companion(file.path, file.writer):
                self.plain_files.append(
                    FileRecord(meter.path, file.rows, file.batches, meter.size, meter.sha256)
                )
            return []
        plan = _concatenate_plans(self._plans.pop(rank))
        if pieces := self._array_rows.pop(rank, None):
            self._array_bytes -= sum(map(_count_bytes, pieces))
            file.add(self.files.parts.make_part(plan, _concatenate_rows(pieces), changes))
        file.close()
        return [self.files.describe(plan, file.path, file.meter)]


def _count_bytes(rows: Rows) -> int:
    return rows.row_ids.nbytes + sum(array.nbytes for array in rows.arrays)


def _concatenate_plans(plans: Sequence[Plan]) -> Plan:
    tokens = [plan.tokens for plan in plans if plan.tokens is not None]
    return replace(Plan.joined(plans), tokens=np.concatenate(tokens) if tokens else None)


def _concatenate_rows(pieces: Sequence[Rows]) -> Rows:
    columns = zip(*(piece.arrays for piece in pieces), strict=True)
    return Rows(list(map(text.combine, columns)), np.concatenate([piece.row_ids for piece in pieces]))


class FileSink(Sink[list[ShardRecord], memoryview]):
    """Writes files by a naming rule into a destination, which commits them. It has nothing to hand to its caller."""

    def __init__(self, destination: Destination, has_checksums: bool) -> None:
        super().__init__()
        self._destination = destination
        self._has_checksums = has_checksums
        self._stream: _StreamAssembler | None = None
        self._records: list[ShardRecord] = []
        self._empty_files: list[Plan] = []
        self._has_warned = False

    def open(self, job: Job, context: Context) -> Assembler[list[ShardRecord]] | None:
        from batchcli.write.manifest import describe_with_inputs

        self.job = job
        self._context = context
        self._is_folder = job.output.output is not None
        schedule = job.schedule
        parts = FileParts(job.table, job.output, context)
        if self._is_folder:
            self._naming: Naming = FolderNaming(
                parts.format.extension, job.output.batches_per_shard, schedule
            )
        else:
            self._naming = PatternNaming(without_final_slash(job.output.output_file or ""), schedule)
        store = self._destination.start(lambda: describe_with_inputs(self, context), context)
        if store is None:
            return None
        self._kept = {record.path: record for record in self._destination.kept_files}
        if self._is_folder and schedule.plain_batches is not None:
            # Such a schedule is planned only once the rows have taken their room, which would be too late to ask.
            batches = len(schedule.epochs) * schedule.plain_batches
            self._reserve_records(batches, -(-batches // self._naming.batches_per_file))
        self._files = _FileAssembler(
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
            self._stream = _StreamAssembler(self._files, self._destination, self._is_folder, context)
        return self._stream or self._files

    def reopen(self, context: Context, table: Table) -> Assembler[list[ShardRecord]]:
        assert self._stream
        may_differ = not self._is_folder and "batch" in self._naming.fields
        if self.job.output.is_one_array or not may_differ:
            _refuse_new_types(self.job, table)
        self.job = replace(self.job, table=table)
        self._files = replace(self._files, parts=FileParts(table, self.job.output, context.without_notes()))
        self._stream.files = self._files
        return self._stream

    def accept(self, schedule: Schedule) -> Schedule:
        if schedule.is_stream:
            return replace(schedule, plans=map(self._divide_round, schedule.plans))
        if "epoch" not in self._naming.fields and len(schedule.epochs) > 1:
            plans = self._divide(self._join_epochs(schedule), epochs=1)
            return replace(schedule, plans=iter([plans]), epochs=schedule.epochs[:1], plain_batches=None)
        return replace(
            schedule,
            plans=map(lambda plans: self._divide(self.count(plans), len(schedule.epochs)), schedule.plans),  # noqa: C417
            plain_batches=None if self._kept else schedule.plain_batches,
        )

    def _divide_round(self, plans: list[Plan]) -> list[Plan]:
        """Return a plan for each rank that has batches in this round of a stream."""
        ranks = [rank for plan in self.count(plans) for rank in plan.by_rank()]
        batches = self.total.batches
        self._reserve_records(batches, batches // self._naming.batches_per_file)
        return ranks

    def _join_epochs(self, schedule: Schedule) -> list[Plan]:
        """Return the plans of all epochs, which follow each other in each file."""
        joined: list[Plan] = []
        for plans in schedule.plans:
            joined += self.count(plans)
            epochs = len(schedule.epochs)
            filled = [plan for plan in plans if plan.batches]
            rows = sum(len(plan.batches.rows) for plan in filled)
            self._context.budget.reserve(prices.all_epochs(epochs * len(filled), epochs * rows))
        return joined

    def _divide(self, plans: list[Plan], epochs: int) -> list[Plan]:
        """Return a plan for each file, or for each series of numbered files, that is still to be written.

        `epochs` says how many lists of plans like this one the run has.
        """
        is_first = not self.file_count
        batches = epochs * sum(len(plan.batches) for plan in plans)
        if is_first:
            self._reserve_before_dividing(plans, batches, epochs)
        plans = divide_into_files(plans, self._naming.fields)
        file_count = sum(plan.pieces(self._naming.batches_per_file) for plan in plans)
        self.file_count += (self._epoch_weight if epochs > 1 else 1) * file_count
        if is_first:
            self._reserve_records(batches, epochs * file_count)
        if not self._is_folder:
            self._reserve_records(batches, self.file_count)
            self._expect_files(plans)
        return [rest for plan in plans for rest in self._skip_kept_files(plan)] if self._kept else plans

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
        if is_exact and files > _MANY_SHARDS and not self._has_warned:
            self._has_warned = True
            self._context.warn(
                f"this makes {shards}, and so many files are slow to write and read; {prices.FEWER_SHARDS}"
            )
        self._context.budget.reserve(prices.manifest(shards, files, batches))

    def _expect_files(self, plans: list[Plan]) -> None:
        for plan in plans:
            if not plan.batches:
                self._expect_empty_file(plan)
            for file in plan.cut(self._naming.batches_per_file):
                self._expect_file(file)

    def _expect_file(self, file: Plan) -> None:
        for path in self._files.paths_of(file):
            self._destination.expect(path, self._naming.fields_of(file))

    def _expect_empty_file(self, plan: Plan) -> None:
        """A split or a rank with no rows still gets its file, in a format that can hold no rows."""
        if "batch" not in self._naming.fields and not self.job.output.is_one_array:
            self._expect_file(plan)
            self._empty_files.append(plan)
            self.file_count += 1

    def _skip_kept_files(self, plan: Plan) -> Iterator[Plan]:
        """Yield the stretches of a plan whose files an interrupted run has not finished, and list the other files."""
        files = plan.cut(self._naming.batches_per_file)
        start = 0
        for is_kept, stretch in groupby(
            files, lambda file: self._kept.keys() >= set(self._files.paths_of(file))
        ):
            stop = start
            for file in stretch:
                stop += len(file.batches)
                if is_kept:
                    self._records += (self._kept[path] for path in self._files.paths_of(file))
            if not is_kept:
                yield plan.between(start, stop)
            start = stop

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
        yield from ()

    def _end_stream(self, stream: _StreamAssembler) -> None:
        changes = Changes()
        self._records += stream.close_all(changes)
        changes.report(self._context)
        self.files += stream.plain_files
        self.file_count = len(self._records) + len(self.files)
        if "batch" in self._naming.fields:
            return
        written = {file.path for file in self.files}
        own_rank = self.job.options.get("rank")
        for rank in range(self.job.schedule.ranks or 1) if own_rank is None else [own_rank]:
            no_rows = np.empty(0, np.int64)
            plan = Plan(Batches(no_rows, bounds_of(no_rows)), epoch=0, total_batches=0, rank=rank)
            if self._naming.path_of(plan) not in written:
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
