"""Batches as the plain files of --output-file."""

import glob
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Self

import numpy as np
import pyarrow as pa

from batchcli.core import text
from batchcli.core.arrays import Ints
from batchcli.core.budget import Budget
from batchcli.core.changes import Changes
from batchcli.core.context import Context
from batchcli.core.encoded import Assembler
from batchcli.core.messages import counted, listed
from batchcli.core.notes import Reporter
from batchcli.core.plan import Plan, Schedule
from batchcli.core.record import record
from batchcli.core.urls import is_url, shown
from batchcli.formats.file_names import FIELDS, fields_in
from batchcli.shards.manifest import FileRecord, ShardRecord
from batchcli.shards.partitions import file_words, folded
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
    pattern: str
    used: Collection[str]
    epochs: int
    ranks: int
    partitions: Sequence[str]

    @classmethod
    def of(cls, pattern: str, schedule: Schedule) -> Self:
        used = fields_in(pattern)
        partitions = schedule.partitions if "partition" in used else None
        words = file_words(partitions, pattern) if partitions else ()
        return cls(pattern, used, schedule.epochs.stop, schedule.ranks or 1, words)

    def fields(self, file: Plan) -> dict[str, object]:
        values = {
            "split": file.split,
            "epoch": padded(file.epoch, self.epochs, 1),
            "rank": padded(file.rank or 0, self.ranks, 1),
            "batch": padded(file.first, file.total_batches, 6),
            "partition": self.partitions[file.partition or 0] if self.partitions else None,
        }
        return {name: values[name] for name in self.used}

    def __call__(self, file: Plan) -> str:
        return self.pattern.format(**self.fields(file))


class FileSink(Sink[list[ShardRecord], None]):
    """With no staging, it keeps nothing."""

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
                self._staging.expect(self._names(file))
        return plans

    def write(self, outputs: Iterator[list[ShardRecord]]) -> Iterator[None]:
        found = [it for some in outputs for it in some]
        for plan in self._empty:
            if self._staging:
                self._staging.expect(self._names(plan))
            found.append(self._assembler.empty(plan))
        self.file_count += len(self._empty)
        self.files = sorted(
            (FileRecord(shown(it.path), it.rows, it.batches, it.bytes, it.sha256) for it in found),
            key=lambda it: it.path,
        )
        if self._staging:
            note_leftovers(self._names.pattern, self._staging, self.context)
        yield None


def files_in(epoch: Sequence[Plan], fields: Collection[str]) -> int:
    """At least so many, without the cost of making a plan for each."""
    if "batch" in fields:
        return sum(len(it.batches) for it in epoch)
    return sum({it.split: it.ranks or 1 for it in epoch}.values())


def hold_files(count: int, budget: Budget) -> None:
    budget.hold_once("files", _FILE_BYTES * count, f"the list of {counted(count, 'file')}")


def note_leftovers(pattern: str, staging: Staging, reporter: Reporter) -> None:
    """A reader that takes them all by a glob would get the rows of two runs."""
    if is_url(pattern) or "batch" not in fields_in(pattern):
        return
    stars = dict.fromkeys(FIELDS, "*") | {"batch": "[0-9]" * 6 + "*"}
    found = glob.iglob(glob.escape(pattern).format(**stars))
    if others := sorted(it for it in found if folded(it) not in staging.paths):
        reporter.note(
            f"warning: {counted(len(others), 'file')} with such a name will stay, "
            f"though this run does not write {'it' if len(others) == 1 else 'them'}: {listed(others, 3)}"
        )


class StreamedFileSink(FileSink):
    """A file for each batch of a stream, which has no schedule to announce them."""

    def open(self, job: Job, context: Context) -> Assembler[list[ShardRecord]]:
        super().open(job, context)
        self.unit, self.encoder = self._assembler.unit, self._assembler.encoder
        return self

    def assemble(
        self, plan: Plan, rows: list[pa.Array], row_ids: Ints, changes: Changes
    ) -> list[ShardRecord]:
        self._files([plan])
        found = []
        for own in replace(plan, batches=replace(plan.batches, rows=np.arange(len(row_ids)))).by_rank():
            places = own.batches.rows
            taken = [text.taken(it, places) for it in rows]
            found += self._assembler.assemble(own, taken, row_ids[places], changes)
        return found
