"""Batches as shards, and their manifest."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import groupby, pairwise

from batchcli.core.context import Context
from batchcli.core.encoded import Assembler
from batchcli.core.messages import counted, flag
from batchcli.core.plan import Plan, Schedule
from batchcli.core.record import record
from batchcli.shards.manifest import InputRecord, Manifest, ShardRecord
from batchcli.shards.partitions import folder_levels
from batchcli.write.assembler import FileAssembler, PutFile, discard, padded
from batchcli.write.manifest import describe
from batchcli.write.parts import FileParts, unwritten_columns
from batchcli.write.sink import Job, Sink, Totals

MANY_SHARDS = 10_000
_FEWER = f"a larger {flag('-b')} or {flag('--batches-per-shard')} makes fewer"
# The manifest, as objects and then as text.
_LISTED_BATCH_BYTES, _LISTED_SHARD_BYTES = 100, 2000
_PLAN_BYTES = 1500


@record
class _Paths:
    extension: str
    epochs: int | None  # how many folders of each there may be, if they have any
    ranks: int | None
    partitions: Sequence[str]

    def __call__(self, shard: Plan) -> str:
        levels = [] if shard.split is None else [shard.split]
        if self.epochs:
            levels.append(f"epoch-{padded(shard.epoch, self.epochs, 3)}")
        if shard.rank is not None:
            levels.append(f"rank-{padded(shard.rank, self.ranks or 1, 3)}")
        if shard.partition is not None:
            levels.append(self.partitions[shard.partition])
        return "/".join([*levels, f"batch-{padded(shard.first, shard.total_batches, 6)}{self.extension}"])


class ShardSink(Sink[list[ShardRecord], Manifest]):
    """Yields the manifest, once all shards are made. By itself it keeps none of them, as in a dry run."""

    manifest: Manifest
    was_finished = False  # by an earlier run
    _has_warned = False

    def open(self, job: Job, context: Context) -> Assembler[list[ShardRecord]] | None:
        schedule = job.schedule
        self.job, self.context, self._epochs, self._splits = (
            job,
            context,
            len(schedule.epochs),
            schedule.splits,
        )
        self.inputs, self.kept = list[InputRecord](), list[ShardRecord]()
        partitions, together = schedule.partitions, job.output.batches_per_shard
        levels = folder_levels(partitions) if partitions else ()
        if not (put := self.begin()):
            return None
        self._unwritten = unwritten_columns(job.table, job.output)
        parts = FileParts.of(job.table, job.output, context)
        self._format = parts.format
        if schedule.plain_batches is not None:
            # Its plan comes only once the rows have taken their room.
            batches = self._epochs * schedule.plain_batches
            self._hold_manifest(batches, -(-batches // together))
        unit, epochs = parts.unit(together, True), schedule.epochs.stop if schedule.names_epochs else None
        paths = _Paths(parts.format.extension, epochs, schedule.ranks, levels)
        own = None if context.cluster else context
        return FileAssembler(parts, unit, paths, put, own, partitions=partitions.values if partitions else ())

    def begin(self) -> PutFile | None:
        """It may set `inputs`, and the shards that are `kept` from an earlier run. None if that one finished."""
        return discard

    def written(self, shards: list[ShardRecord]) -> None:
        """Their inputs were unchanged when they were made."""

    def accept(self, schedule: Schedule) -> Schedule:
        finished = {(it.split, it.epoch, it.rank, it.first_batch) for it in self.kept}

        def still_to_do(epoch: list[Plan]) -> list[Plan]:
            together, is_first = self.job.output.batches_per_shard, not self.totals
            if is_first:
                # Before each rank gets a plan of its own.
                shards = sum(min(it.ranks or 1, len(it.batches)) for it in epoch)
                self._hold_manifest(
                    self._epochs * sum(len(it.batches) for it in epoch), self._epochs * shards
                )
                if shards == sum(len(it.batches) for it in epoch):
                    self._warn_of_many(self._epochs * shards)
                self.context.budget.hold(_PLAN_BYTES * shards, f"the plans of {counted(shards, 'rank')}")
            plans = self.counted(
                [it for plan in epoch for own in plan.by_rank() for it in own.by_partition()], together
            )
            if is_first:
                self._announce(self.total())
            return (
                [it for plan in plans for it in _unfinished(plan, together, finished)] if finished else plans
            )

        plain_batches = None if finished else schedule.plain_batches
        return replace(schedule, plans=map(still_to_do, schedule.plans), plain_batches=plain_batches)

    def _announce(self, first_epoch: Totals) -> None:
        self._warn_of_many(shards := self._epochs * first_epoch.shards)
        self._hold_manifest(self._epochs * first_epoch.batches, shards)

    def _warn_of_many(self, shards: int) -> None:
        if shards > MANY_SHARDS and not self._has_warned:
            self._has_warned = True
            self.context.warn(
                f"this makes {counted(shards, 'shard')}, "
                f"and so many files are slow to write and read; {_FEWER}"
            )

    def _hold_manifest(self, batches: int, shards: int) -> None:
        size = _LISTED_BATCH_BYTES * batches + _LISTED_SHARD_BYTES * shards
        self.context.budget.hold_once("manifest", size, f"the list of {counted(shards, 'shard')}", _FEWER)

    def write(self, outputs: Iterator[list[ShardRecord]]) -> Iterator[Manifest]:
        shards, splits, partitions = list(self.kept), [None, *self._splits], self.job.schedule.partitions
        for records in outputs:
            shards += records
            self.written(records)
        shards.sort(key=lambda it: (it.epoch, splits.index(it.split), it.rank or 0, it.first_batch))
        self.manifest = replace(
            describe(self.job),
            inputs=self.inputs,
            as_typed=[it for it in self._format.as_typed if it not in self._unwritten],
            widths=dict(self._format.widths),
            shards=shards,
            partition_columns=list(partitions.columns) if partitions else [],
            in_folder_names=self._unwritten,
        )
        yield self.manifest


def _unfinished(plan: Plan, together: int, finished: Collection[object]) -> Iterator[Plan]:
    shards = pairwise(plan.edges(together).tolist() if len(plan.batches) else [])
    for is_finished, group in groupby(
        shards, lambda it: (plan.split, plan.epoch, plan.rank, plan.first + it[0]) in finished
    ):
        if not is_finished and (own := list(group)):
            yield plan.between(own[0][0], own[-1][1])
