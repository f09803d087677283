"""Batches as shards, and their manifest."""

from collections import deque
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from itertools import groupby, pairwise
from typing import Any

import pyarrow as pa

from batchcli.core.arrays import Ints
from batchcli.core.changes import Changes
from batchcli.core.context import Context
from batchcli.core.encoded import Assembler, Encoder, Rows, Unit
from batchcli.core.messages import counted, flag
from batchcli.core.plan import ORDER_VERSION, Plan, Schedule
from batchcli.core.record import record
from batchcli.runtime.storage.files import Pieces
from batchcli.shards.fingerprints import Digest
from batchcli.shards.manifest import InputRecord, Manifest, ShardRecord
from batchcli.write.parts import FileParts, written
from batchcli.write.sink import Job, Sink, Totals

MANY_SHARDS = 10_000
_FEWER = f"a larger {flag('-b')} or {flag('--batches-per-shard')} makes fewer"
# The manifest, as objects and then as text.
_LISTED_BATCH_BYTES, _LISTED_SHARD_BYTES = 100, 2000

# It writes a shard, given its path and its bytes, and runs on the worker that makes them.
PutShard = Callable[[str, Pieces], object]


@record
class _ShardAssembler:
    parts: FileParts
    unit: Unit
    epochs: int | None  # how many folders of each there may be, if they have any
    ranks: int | None
    put: PutShard
    context: Context | None  # unless a cluster does the work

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

    def _written(self, shard: Plan, pieces: Pieces) -> ShardRecord:
        path, digest = self._path(shard), Digest()
        self.put(path, digest.passing(pieces))
        return ShardRecord(
            path=path,
            rows=len(shard.batches.rows),
            bytes=digest.size,
            sha256=digest.sha256,
            split=shard.split,
            epoch=shard.epoch,
            rank=shard.rank,
            first_batch=shard.first,
            batch_bounds=shard.batches.bounds.tolist(),
            batch_tokens=None if shard.tokens is None else shard.tokens.tolist(),
        )

    def _path(self, shard: Plan) -> str:
        levels = [] if shard.split is None else [shard.split]
        if self.epochs:
            levels.append(_numbered("epoch", shard.epoch, self.epochs, 3))
        if shard.rank is not None:
            levels.append(_numbered("rank", shard.rank, self.ranks or 1, 3))
        levels.append(_numbered("batch", shard.first, shard.total_batches, 6))
        return "/".join(levels) + self.parts.format.extension


def _numbered(word: str, number: int, count: int, least_digits: int) -> str:
    """All `count` names have one length, so they sort as text in the order of their numbers."""
    return f"{word}-{number:0{max(least_digits, len(str(count - 1)))}d}"


class ShardSink(Sink[list[ShardRecord], Manifest]):
    """Yields the manifest, once all shards are made. By itself it keeps none of them, as in a dry run."""

    manifest: Manifest
    was_finished = False  # by an earlier run

    def open(self, job: Job, context: Context) -> Assembler[list[ShardRecord]] | None:
        schedule = job.schedule
        self.job, self.context, self._epochs, self._splits = (
            job,
            context,
            len(schedule.epochs),
            schedule.splits,
        )
        self.inputs, self.kept = list[InputRecord](), list[ShardRecord]()
        if not (put := self.begin()):
            return None
        table, together = job.table, job.output.batches_per_shard
        parts = FileParts.of(table, job.output, context)
        self._format = parts.format
        if schedule.plain_batches is not None:
            # Its plan comes only once the rows have taken their room.
            batches = self._epochs * schedule.plain_batches
            self._hold_manifest(batches, -(-batches // together))
        unit, epochs = parts.unit(together, True), schedule.epochs.stop if schedule.names_epochs else None
        return _ShardAssembler(parts, unit, epochs, schedule.ranks, put, None if context.cluster else context)

    def begin(self) -> PutShard | None:
        """It may set `inputs`, and the shards that are `kept` from an earlier run. None if that one finished."""
        return lambda path, pieces: deque(pieces, maxlen=0)

    def written(self, shards: list[ShardRecord]) -> None:
        """Their inputs were unchanged when they were made."""

    def accept(self, schedule: Schedule) -> Schedule:
        finished = {(it.split, it.epoch, it.rank, it.first_batch) for it in self.kept}

        def still_to_do(epoch: list[Plan]) -> list[Plan]:
            together, is_first = self.job.output.batches_per_shard, not self.totals
            plans = self.counted([it for plan in epoch for it in plan.by_rank()], together)
            if is_first:
                self._announce(self.total())
            return (
                [it for plan in plans for it in _unfinished(plan, together, finished)] if finished else plans
            )

        plain_batches = None if finished else schedule.plain_batches
        return replace(schedule, plans=map(still_to_do, schedule.plans), plain_batches=plain_batches)

    def _announce(self, first_epoch: Totals) -> None:
        if (shards := self._epochs * first_epoch.shards) > MANY_SHARDS:
            self.context.note(
                f"warning: this makes {counted(shards, 'shard')}, "
                f"and so many files are slow to write and read; {_FEWER}"
            )
        self._hold_manifest(self._epochs * first_epoch.batches, shards)

    def _hold_manifest(self, batches: int, shards: int) -> None:
        size = _LISTED_BATCH_BYTES * batches + _LISTED_SHARD_BYTES * shards
        self.context.budget.hold_once("manifest", size, f"the list of {counted(shards, 'shard')}", _FEWER)

    def write(self, outputs: Iterator[list[ShardRecord]]) -> Iterator[Manifest]:
        shards, splits, table = list(self.kept), [None, *self._splits], self.job.table
        for records in outputs:
            shards += records
            self.written(records)
        shards.sort(key=lambda it: (it.epoch, splits.index(it.split), it.rank or 0, it.first_batch))
        layout, names = table.layout, table.layout.names()
        self.manifest = Manifest(
            order_version=ORDER_VERSION,
            options=self.job.options,
            inputs=self.inputs,
            source_rows=table.rows,
            schema=[column.field for column in layout.columns],
            features=layout.names(layout.features),
            labels=layout.names(layout.labels),
            label_classes=table.label_classes,
            lengths={names[at]: names[own] for at, own in layout.lengths.items()},
            as_typed=list(self._format.as_typed),
            widths=dict(self._format.widths),
            rejected_rows=self.job.rejected_rows,
            shards=shards,
        )
        yield self.manifest


def _unfinished(plan: Plan, together: int, finished: Collection[object]) -> Iterator[Plan]:
    shards = pairwise(plan.edges(together).tolist() if len(plan.batches) else [])
    for is_finished, group in groupby(
        shards, lambda it: (plan.split, plan.epoch, plan.rank, plan.first + it[0]) in finished
    ):
        if not is_finished and (own := list(group)):
            yield plan.between(own[0][0], own[-1][1])
