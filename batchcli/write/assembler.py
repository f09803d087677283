"""Makes whole files of gathered rows, on whichever worker holds them."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pyarrow as pa

from batchcli.core.arrays import Ints
from batchcli.core.context import Context
from batchcli.core.encoded import Encoder, Rows, Unit
from batchcli.core.errors import OutputError
from batchcli.core.messages import flag
from batchcli.core.notes import Changes
from batchcli.core.paths import display_path
from batchcli.core.plan import Plan
from batchcli.core.record import record
from batchcli.runtime.storage.files import Pieces
from batchcli.shards.fingerprints import Digest
from batchcli.shards.manifest import ShardRecord
from batchcli.write.parts import FileParts, written

# It writes a file, given its path and its bytes, and runs on the worker that makes them.
PutFile = Callable[[str, Pieces], object]


@record
class FileAssembler:
    parts: FileParts
    unit: Unit
    path_of: Callable[[Plan], str]
    put: PutFile
    context: Context | None  # unless a cluster does the work
    has_digests: bool = True
    partitions: Sequence[Sequence[str | None]] = ()  # their values, for the records

    @property
    def encoder(self) -> Encoder:
        return self.parts.encoder

    def assemble(
        self, plan: Plan, rows: list[pa.Array], row_ids: Ints, changes: Changes
    ) -> list[ShardRecord]:
        shards = self.parts.each_file(plan, self.unit.batches, Rows(rows, row_ids), changes)
        return [
            self._written(shard, list(written(self.parts.format.writer(), [part]))) for shard, part in shards
        ]

    def part(self, plan: Plan, span: range, rows: Rows, changes: Changes) -> Any:
        return self.parts.part(plan, span, rows, changes)

    def assemble_parts(self, unit: Plan, parts: Iterator[Any]) -> Iterator[list[ShardRecord]]:
        yield [self._written(unit, written(self.parts.format.writer(self.context), parts))]

    def empty(self, plan: Plan) -> ShardRecord:
        return self._written(plan, written(self.parts.format.writer(), []))

    def _written(self, shard: Plan, pieces: Pieces) -> ShardRecord:
        path, digest = self.path_of(shard), Digest()
        if self.parts.byte_cap:
            pieces = _refuse_beyond(self.parts.byte_cap, path, pieces)
        self.put(path, digest.passing(pieces) if self.has_digests else pieces)
        bounds = self.parts.layout.sample_bounds(shard.batches.bounds)
        return ShardRecord(
            path=path,
            rows=int(bounds[-1]),
            bytes=digest.size,
            sha256=digest.sha256,
            split=shard.split,
            epoch=shard.epoch,
            rank=shard.rank,
            partition=list(self.partitions[shard.partition or 0]) if self.partitions else None,
            first_batch=shard.first,
            batch_bounds=bounds.tolist(),
            batch_tokens=None if shard.tokens is None else shard.tokens.tolist(),
        )


def _refuse_beyond(cap: int, path: str, pieces: Pieces) -> Pieces:
    """Batches are cut by a bound on their size, which rests on how Arrow lays out a file. This holds it to account."""
    size = 0
    for piece in pieces:
        size += memoryview(piece).nbytes
        if size > cap:
            raise OutputError(
                f"{display_path(path)} would be larger than {flag('--max-bytes', cap)}, as its size was not foreseen",
                f"cut it further with {flag('--batch-size')}, or choose another {flag('--format')}",
            )
        yield piece


def padded(number: int, count: int, least_digits: int) -> str:
    """All `count` names have one length, so they sort as text in the order of their numbers."""
    return f"{number:0{max(least_digits, len(str(count - 1)))}d}"


def discard(path: str, pieces: Pieces) -> None:
    deque(pieces, maxlen=0)
