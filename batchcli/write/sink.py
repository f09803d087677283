"""Where a run's output goes."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any, Generic, TypeVar

from batchcli.core.context import Context
from batchcli.core.encoded import Assembler
from batchcli.core.notes import Reporter
from batchcli.core.plan import Plan, Schedule
from batchcli.core.record import record
from batchcli.core.table import Table
from batchcli.formats.output_options import OutputOptions
from batchcli.runtime.storage.origin import Origin
from batchcli.shards.manifest import FileRecord

_MOST_REHEARSED_EPOCHS = 1000

Output = TypeVar("Output")
Result = TypeVar("Result")


@record
class Job:
    """What a sink is told."""

    table: Table
    schedule: Schedule
    output: OutputOptions  # as settled
    options: dict[str, Any]  # all of them, as a manifest records them
    origins: Sequence[Origin]
    rejected_rows: int
    input_format: str
    source_rows: int | None = None  # unless the table has just those


@dataclass
class Totals:
    rows: int = 0
    batches: int = 0
    shards: int = 0


class Sink(ABC, Generic[Output, Result]):
    """It serves one run."""

    job: Job  # once it is open
    assembles_when_dry = False

    def __init__(self) -> None:
        self.totals: dict[str | None, Totals] = {}  # by split
        # Where there is no shard folder.
        self.files: list[FileRecord] = []
        self.file_count = 0
        self._times = 1  # how many epochs the present one stands for

    @abstractmethod
    def open(self, job: Job, context: Context) -> Assembler[Output] | None:
        """None if the output is there already."""

    def reopen(self, context: Context, table: Table) -> Assembler[Output]:
        """Return an assembler for a stream in which a column that has held only nulls has got a type."""
        assembler = self.open(replace(self.job, table=table), context.without_notes())
        assert assembler
        return assembler

    @abstractmethod
    def write(self, outputs: Iterator[Output]) -> Iterator[Result]: ...

    def accept(self, schedule: Schedule) -> Schedule:
        """What is to be gathered, in the plans that suit this sink."""
        return replace(schedule, plans=map(self.counted, schedule.plans))

    def sampled(self, schedule: Schedule, reporter: Reporter) -> Schedule:
        """For a dry run of very many epochs. The second stands for the rest, since the first may be resumed."""
        if len(schedule.epochs) <= _MOST_REHEARSED_EPOCHS:
            return schedule
        reporter.note(
            f"planning 2 of the {len(schedule.epochs):,} epochs, and counting the rest as like the second"
        )

        def first_two() -> Iterator[list[Plan]]:
            for self._times, plans in zip((1, len(schedule.epochs) - 1), schedule.plans, strict=False):
                yield plans

        return replace(schedule, plans=first_two())

    def counted(self, epoch: list[Plan], batches_per_shard: int = 1) -> list[Plan]:
        for plan in epoch:
            totals = self.totals.setdefault(plan.split, Totals())
            totals.rows += self._times * int(self.job.table.layout.sample_bounds(plan.batches.bounds)[-1])
            totals.batches += self._times * len(plan.batches)
            totals.shards += self._times * plan.pieces(batches_per_shard)
        return epoch

    def total(self) -> Totals:
        return Totals(*map(sum, zip(*map(astuple, self.totals.values()), strict=True)))
