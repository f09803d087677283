"""Batches as the plain files of --output-file."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from string import Formatter
from typing import Self

from batchcli.core.budget import Budget
from batchcli.core.context import Context
from batchcli.core.encoded import Assembler
from batchcli.core.messages import counted
from batchcli.core.paths import display_path
from batchcli.core.plan import Plan, Schedule
from batchcli.core.record import record
from batchcli.formats.file_names import fields_in
from batchcli.shards.manifest import FileRecord, ShardRecord
from batchcli.shards.partitions import file_words
from batchcli.shards.staging import Staging
from batchcli.write.assembler import FileAssembler, PutFile, discard, padded
from batchcli.write.parts import FileParts
from batchcli.write.sink import Job, Sink

_ALL_BATCHES = 2**62
# What a file's name and record take, and a row of an epoch that waits for the later ones.
_FILE_BYTES, _ROW_BYTES = 3000, 24
# A plan itself takes as much as so many rows.
_PLAN_ROWS = 50


@record
class FileNames:
    """Fills in the fields of --output-file."""

    # The pattern's stretches of plain text, each with the field that follows it.
    parts: Sequence[tuple[str, str | None]]
    used: Collection[str]
    epochs: int
    ranks: int
    # How each partition is spelled, by the position among `parts` of each {partition}.
    partition_words: Mapping[int, Sequence[str]]

    @classmethod
    def of(cls, pattern: str, schedule: Schedule) -> Self:
        parts = [(literal, field) for literal, field, *_ in Formatter().parse(pattern)]
        words = {}
        text_before = ""
        for position, (literal, field) in enumerate(parts):
            text_before += literal
            if field == "partition" and schedule.partitions:
                words[position] = file_words(schedule.partitions, text_before)
            text_before += field or ""
        return cls(parts, fields_in(pattern), schedule.epochs.stop, schedule.ranks or 1, words)

    def fields(self, file: Plan) -> dict[str, str]:
        """Return the file's value for each field in the pattern, other than {partition}."""
        values = {
            "split": str(file.split),
            "epoch": padded(file.epoch, self.epochs, 1),
            "rank": padded(file.rank or 0, self.ranks, 1),
            "batch": padded(file.first, file.total_batches, 6),
        }
        return {name: value for name, value in values.items() if name in self.used}

    def __call__(self, file: Plan) -> str:
        fields = self.fields(file)
        path = ""
        for position, (literal, field) in enumerate(self.parts):
            path += literal
            if field == "partition":
                path += self.partition_words[position][file.partition or 0]
            elif field:
                path += fields[field]
        return path

    def expect(self, file: Plan, staging: Staging) -> None:
        staging.expect(self(file), self.fields(file))

    def identify(self, file: Plan) -> Hashable:
        """Return what is the same for the batches that belong in one file."""
        return *self.fields(file).values(), file.partition if self.partition_words else None


class FileSink(Sink[list[ShardRecord], None]):
    """Writes the files of --output-file into the staging folder. With no staging, it only makes their records."""

    def __init__(self, staging: Staging | None, has_digests: bool, is_dry: bool = False) -> None:
        super().__init__()
        self._staging, self._has_digests, self._is_dry = staging, has_digests, is_dry
        self._empty: list[Plan] = []

    def open(self, job: Job, context: Context) -> Assembler[list[ShardRecord]]:
        self.job, self.context, schedule, pattern = job, context, job.schedule, job.output.output_file or ""
        self._names = FileNames.of(pattern, schedule)
        self._together = 1 if "batch" in self._names.used else _ALL_BATCHES
        parts = FileParts.of(job.table, job.output, context)
        put: PutFile = discard
        if self._staging and not self._is_dry:
            self._staging.check_shared(context)
            put = self._staging.put
        self._assembler = FileAssembler(
            parts,
            parts.unit(self._together, True),
            self._names,
            put,
            None if context.cluster else context,
            self._has_digests,
        )
        return self._assembler

    def accept(self, schedule: Schedule) -> Schedule:
        if "epoch" in self._names.used or len(schedule.epochs) == 1:
            return replace(schedule, plans=(self._files(self.counted(it)) for it in schedule.plans))
        plans, rows = list[Plan](), 0
        for epoch in schedule.plans:
            plans += self.counted(epoch)
            rows = max(rows, sum(len(it.batches.rows) + _PLAN_ROWS for it in epoch if len(it.batches)))
            self.context.budget.hold_once(
                "epochs",
                _ROW_BYTES * rows * len(schedule.epochs),
                "the plans of all epochs",
                "add {epoch} to the name",
            )
        return replace(
            schedule, plans=iter([self._files(plans)]), epochs=schedule.epochs[:1], plain_batches=None
        )

    def _files(self, plans: list[Plan]) -> list[Plan]:
        """A plan for each file, or with {batch}, for each series of them."""
        epochs = len(self.job.schedule.epochs) if "epoch" in self._names.used else 1
        hold_files(epochs * files_in(plans, self._names.used), self.context.budget)
        plans = [it for plan in plans for it in plan.by_rank(even_empty=True)]
        if "partition" in self._names.used:
            plans = [it for plan in plans for it in plan.by_partition()]
        else:
            plans = [replace(it, partitions=None) for it in plans]
        if "batch" not in self._names.used:
            by_file = defaultdict[object, list[Plan]](list)
            for plan in plans:
                by_file[plan.split, plan.rank, plan.partition].append(plan)
            plans = list(map(Plan.joined, by_file.values()))
            if not self._assembler.parts.format.is_one_array:
                self._empty += (it for it in plans if not len(it.batches))
        self.file_count += (self._times if epochs > 1 else 1) * sum(it.pieces(self._together) for it in plans)
        hold_files(self.file_count, self.context.budget)
        if self._staging:
            for file in (it for plan in plans for it in plan.cut(self._together)):
                self._names.expect(file, self._staging)
        return plans

    def write(self, outputs: Iterator[list[ShardRecord]]) -> Iterator[None]:
        found = [it for some in outputs for it in some]
        for plan in self._empty:
            if self._staging:
                self._names.expect(plan, self._staging)
            found.append(self._assembler.empty(plan))
        self.file_count += len(self._empty)
        self.files = sorted(
            (FileRecord(display_path(it.path), it.rows, it.batches, it.bytes, it.sha256) for it in found),
            key=lambda it: it.path,
        )
        if self._staging and self._is_dry:
            self._staging.find_stale_files()
        yield None


def files_in(epoch: Sequence[Plan], fields: Collection[str]) -> int:
    """At least so many, without the cost of making a plan for each."""
    if "batch" in fields:
        return sum(len(it.batches) for it in epoch)
    return sum({it.split: it.ranks or 1 for it in epoch}.values())


def hold_files(count: int, budget: Budget) -> None:
    budget.hold_once("files", _FILE_BYTES * count, f"the list of {counted(count, 'file')}")
