"""The last stage of the flow: what a sink is told, and what every sink must do."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, Protocol, TypeVar

from batchcli.core.context import Context
from batchcli.core.encoded import Assembler
from batchcli.core.notes import Reporter
from batchcli.core.plan import Plan, Schedule
from batchcli.core.record import record
from batchcli.core.table import Table
from batchcli.formats.output_options import OutputOptions
from batchcli.runtime.storage.origin import Origin
from batchcli.shards.manifest import FileRecord, InputRecord

_MOST_DRY_RUN_EPOCHS = 1000

Output = TypeVar("Output")
Result = TypeVar("Result")


class StreamTotals(Protocol):
    """What a stream has brought so far."""

    rows: int
    rejected_rows: int
    has_ended: bool

    def input_record(self) -> InputRecord | None:
        """Return the size and fingerprint of all that has arrived, or None if the job's `origins` hold the input."""


@record
class Job:
    """All that the earlier stages have decided."""

    table: Table
    schedule: Schedule
    output: OutputOptions  # with the format and the compression resolved
    options: dict[str, Any]  # all of them, as a manifest records them
    origins: Sequence[Origin]
    rejected_rows: int
    input_format: str
    source_rows: int | None = None  # if the input had other rows than the table has
    stream: StreamTotals | None = None
    has_default_batches: bool = False  # whether no option says where a batch ends


@dataclass
class Totals:
    rows: int = 0
    batches: int = 0


class Sink(ABC, Generic[Output, Result]):
    """Receives the batches of one run. The flow calls `open`, then `accept`, and then `write`.

    `Output` is what the sink's assembler makes of gathered rows, and `Result` is what the sink hands to its caller.
    """

    job: Job  # once the sink is open
    assembles_when_dry = False

    def __init__(self) -> None:
        self.totals: dict[str | None, Totals] = {}  # by split
        self.file_count = 0
        self.files: list[FileRecord] = []  # that have been written, unless they are shards
        self.inputs: list[InputRecord] | None = None  # once their fingerprints have been taken
        self.highest_row_id = -1  # among the rows of a stream that have been planned
        self._epoch_weight = 1  # how many epochs the one that is being planned stands for

    @abstractmethod
    def open(self, job: Job, context: Context) -> Assembler[Output] | None:
        """Return the assembler for this job, or None if there is nothing to gather."""

    def reopen(self, context: Context, table: Table) -> Assembler[Output]:
        """Return an assembler for a stream in which a column that has held only nulls has got a type."""
        assembler = self.open(replace(self.job, table=table), context.without_notes())
        assert assembler
        return assembler

    def accept(self, schedule: Schedule) -> Schedule:
        """Return the schedule to gather, with its plans divided or joined as this sink needs them."""
        return replace(schedule, plans=map(self.count, schedule.plans))

    @abstractmethod
    def write(self, outputs: Iterator[Output]) -> Iterator[Result]:
        """Consume what the assembler makes."""

    def limit_epochs(self, schedule: Schedule, reporter: Reporter) -> Schedule:
        """Shorten a dry run of very many epochs to two. The second stands for the rest, as the first may be resumed."""
        epochs = len(schedule.epochs)
        if epochs <= _MOST_DRY_RUN_EPOCHS:
            return schedule
        reporter.note(f"planning 2 of the {epochs:,} epochs, and counting the rest as like the second")

        def plan_two_epochs() -> Iterator[list[Plan]]:
            yield next(schedule.plans)
            self._epoch_weight = epochs - 1
            yield next(schedule.plans)

        return replace(schedule, plans=plan_two_epochs())

    def count(self, plans: list[Plan]) -> list[Plan]:
        """Add the plans of one epoch, or of one round of a stream, to the totals, and return them."""
        for plan in plans:
            totals = self.totals.setdefault(plan.split, Totals())
            totals.rows += self._epoch_weight * self.count_samples(plan)
            totals.batches += self._epoch_weight * len(plan.batches)
            if self.job.stream:
                self.highest_row_id = int(plan.batches.rows.max(initial=self.highest_row_id))
        return plans

    def count_samples(self, plan: Plan) -> int:
        """Return how many rows a plan makes in the output, where several source rows may have become one."""
        return int(self.job.table.layout.sample_bounds(plan.batches.bounds)[-1])

    @property
    def total(self) -> Totals:
        """The totals over all splits."""
        splits = self.totals.values()
        return Totals(sum(split.rows for split in splits), sum(split.batches for split in splits))
