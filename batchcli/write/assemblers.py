"""Makes files of gathered rows: whole, or growing a few batches at a time. Each is measured as it is written."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from batchcli.core import prices, text
from batchcli.core.arrays import Ints
from batchcli.core.context import Context
from batchcli.core.encoded import Encoder, Rows, Unit
from batchcli.core.errors import OutputError
from batchcli.core.messages import flag
from batchcli.core.notes import Changes
from batchcli.core.paths import display_path
from batchcli.core.plan import Plan
from batchcli.core.record import record
from batchcli.formats.shard import FileWriter, FolderEncoder
from batchcli.runtime.storage.files import Pieces
from batchcli.runtime.storage.spool import Spool
from batchcli.shards.destination import Destination, FileStore
from batchcli.shards.manifest import FileRecord, ShardRecord
from batchcli.shards.names import Naming
from batchcli.write.parts import FileParts, cut_rows, write_parts

if TYPE_CHECKING:
    from batchcli.runtime.storage.tree import TreeChecksum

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

    def add(self, data: bytes | memoryview) -> bytes | memoryview:
        """Measure the file's next bytes, and return them."""
        self.size += memoryview(data).nbytes
        if self._byte_cap and self.size > self._byte_cap:
            # Batches are cut by a bound on their size, which rests on how Arrow lays out a file.
            raise OutputError(
                f"{display_path(self.path)} would be larger than {flag('--max-bytes', self._byte_cap)}, "
                "as its size was not foreseen",
                f"cut it further with {flag('--batch-size')}, or choose another {flag('--format')}",
            )
        if self._checksum:
            self._checksum.update(data)
        return data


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
        """Store the rest of the file, and return its record."""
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
        """Move the collected bytes out of memory: to the store, or to a spool if the store can't append."""
        if self.meter.size == self._stored_bytes:
            return
        if self._spool:
            self._spool.extended(self._pending)
        else:
            self._store.append(self.path, self._pending, is_last=False)
        self._pending = []
        self._stored_bytes = self.meter.size


@record
class FileAssembler:
    """Makes whole files of gathered rows, on whichever worker holds them."""

    parts: FileParts
    unit: Unit
    naming: Naming
    store: FileStore
    has_checksums: bool
    partition_values: Sequence[Sequence[str | None]]
    companion_suffix: str | None
    context: Context | None  # None if a cluster does the work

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
        """Write a file and its companion, and return their records.

        With `is_in_memory`, all the bytes are made before the store gets any. Otherwise they are streamed to it.
        """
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
        """Return the manifest's record of a file that has been written."""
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


class StreamAssembler:
    """Makes files of a stream, whose batches come a few at a time. Each rank has one file that is still growing."""

    def __init__(
        self, files: FileAssembler, destination: Destination, is_folder: bool, context: Context
    ) -> None:
        self.files = files  # The sink replaces this assembler when a column gets its type late.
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
        """Add the batches to their rank's file.

        Close each file that becomes full, and return the shards among those.
        """
        closed_shards = []
        for file_plan, file_rows in cut_rows(plan, Rows(rows, row_ids), self.unit.batches):
            self._add(file_plan, file_rows, changes)
            if (file_plan.first + len(file_plan.batches)) % self.unit.batches == 0:
                closed_shards += self._close(file_plan.rank, changes)
        return closed_shards

    def close_all(self, changes: Changes) -> list[ShardRecord]:
        return [shard for rank in list(self._growing) for shard in self._close(rank, changes)]

    def _add(self, plan: Plan, rows: Rows, changes: Changes) -> None:
        """Append batches to their rank's file, or hold them back if the format is one array, which is written whole."""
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
        """Start the next file of the plan's rank."""
        meter = self.files.make_meter(plan)
        for path in self.files.paths_of(plan):
            self._destination.expect(path, self.files.naming.fields_of(plan))
        writer = self.files.parts.format.writer(self._context)
        self._growing[plan.rank] = GrowingFile(writer, meter, self.files.store, self._context)
        return self._growing[plan.rank]

    def _close(self, rank: int | None, changes: Changes) -> list[ShardRecord]:
        """Finish a rank's file. Return its shard record if plans are kept, and otherwise add it to `plain_files`."""
        file = self._growing.pop(rank)
        if not self._keeps_plans:
            self.plain_files.append(file.close())
            for meter in self.files.put_companion(file.path, file.writer):
                self.plain_files.append(
                    FileRecord(meter.path, file.rows, file.batches, meter.size, meter.sha256)
                )
            return []
        plan = _concatenate_plans(self._plans.pop(rank))
        if held_rows := self._array_rows.pop(rank, None):
            self._array_bytes -= sum(map(_count_bytes, held_rows))
            file.add(self.files.parts.make_part(plan, _concatenate_rows(held_rows), changes))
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
