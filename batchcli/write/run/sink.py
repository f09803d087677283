"""Hands each batch to the work, many at once, and yields the outputs in the order of the batches."""

import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import replace

from batchcli.core.budget import Budget
from batchcli.core.context import Context
from batchcli.core.errors import CommandError
from batchcli.core.messages import counted, flag
from batchcli.core.notes import Reporter
from batchcli.core.plan import Plan, Schedule
from batchcli.runtime.storage.spool import HELD_BYTES, Spool
from batchcli.write.run.attempts import Attempts, Tally
from batchcli.write.run.batches import Batch, BatchMaker
from batchcli.write.run.journal import COUNTED_BYTES, EntryKey, Journal
from batchcli.write.run.options import CommandOptions
from batchcli.write.run.results import Results
from batchcli.write.run.slots import Slots
from batchcli.write.run.work import Work
from batchcli.write.sink import Job, Sink

Output = tuple[Plan, Spool]
_KeyedBatch = tuple[Batch, EntryKey | None]
# A slot's thread and spools, and the output that may wait in memory for an earlier batch.
_SLOT_BYTES, _WAITING_BYTES = 5 * HELD_BYTES, 4 << 20
# What an output on disk still takes in memory.
_WAITING_BATCH_BYTES = 2000
_STREAM_PATIENCE_SECONDS = 0.1


class _Abandoned(Exception):
    """No one wants the next batch."""


class SharedBar(Reporter):
    """For the flow. While commands run, the bar is theirs."""

    def __init__(self, reporter: Reporter) -> None:
        self.reporter, self.is_lent, self.is_abandoned = reporter, False, False

    def note(self, message: str) -> None:
        self.reporter.note(message)

    def begin(self, stage: str, total: int | None, unit: str) -> None:
        if not self.is_lent:
            self.reporter.begin(stage, total, unit)

    def advance(self, amount: int) -> None:
        # A slot's thread may be in a long pass over the input, where no signal reaches it.
        if self.is_abandoned:
            raise _Abandoned
        if not self.is_lent:
            self.reporter.advance(amount)


class CommandSink(Sink[list[Batch], Output]):
    """An output is good until the next is asked for. A dry run yields none, and only asks the journal."""

    def __init__(
        self,
        work: Work,
        options: CommandOptions,
        journal: Journal | None,
        bar: SharedBar,
        is_dry: bool,
        check: Callable[[Job, list[Plan], Budget], None],
    ) -> None:
        """The options name the number of jobs. `check` is shown the first epoch before any batch is made."""
        super().__init__()
        self._work, self._options, self._journal, self._bar, self._is_dry = (
            work,
            options,
            journal,
            bar,
            is_dry,
        )
        self.assembles_when_dry = journal is not None
        self.tally, self._check = Tally(), check
        self.results: Results | None = None
        self.joins_rows = options.attach  # then an output has each row's own keys too
        self._expected: int | None = None
        self._waiting, self._waiting_bytes, self._counting = 0, 0, threading.Lock()

    @property
    def started(self) -> str:
        """How many batches the journal did not hold, in words."""
        return counted(self.total().batches - self.tally.from_journal, "batch", "batches")

    def open(self, job: Job, context: Context) -> BatchMaker:
        self.job, self._context, jobs = job, context, self._options.jobs or 1
        size, what = jobs * _SLOT_BYTES + _WAITING_BYTES, f"{counted(jobs, 'command')} at once"
        context.budget.hold_once("slots", size, what, f"lower {flag('--jobs')}")
        if self._options.attach:
            self.results = self.results or Results(job.table, self.joins_rows, job.output.non_finite, context)
        return BatchMaker(job, self._options.attach, self.joins_rows, context)

    def accept(self, schedule: Schedule) -> Schedule:
        def counted_epoch(plans: list[Plan]) -> list[Plan]:
            if self._expected is None and not schedule.is_stream:
                self._expected = len(schedule.epochs) * sum(len(it.batches) for it in plans)
                self._check(self.job, plans, self._context.budget)
            return self.counted(plans)

        return replace(schedule, plans=map(counted_epoch, schedule.plans))

    def write(self, outputs: Iterator[list[Batch]]) -> Iterator[Output]:
        self._attempts = Attempts(
            self._work, self._options, self._journal, self.results, self._context, self._bar.reporter
        )
        self.tally, batches = self._attempts.tally, self._keyed(outputs)
        if self._is_dry:
            if not self._journal:
                return
            for batch, key in batches:
                if output := self._attempts.from_journal(batch, key):
                    output.clear()
                batch.clear()
            return
        self._slots = Slots(self._options.jobs or 1, self._task, batches)
        with self._work.ready():
            try:
                yield from self._in_order()
            except BaseException:
                self._abandon(batches)
                raise
        self._bar.is_lent = False

    def _keyed(self, outputs: Iterator[list[Batch]]) -> Generator[_KeyedBatch, None, None]:
        assert isinstance(outputs, Generator)
        count = 0
        with closing(outputs):
            for batches in outputs:
                if not self._bar.is_lent:
                    self._bar.is_lent = True
                    self._bar.reporter.begin(
                        "checking" if self._is_dry else "running", self._expected, "batches"
                    )
                if self._journal:
                    count += len(batches)
                    what = f"the journal's count of {counted(count, 'batch', 'batches')}"
                    size = COUNTED_BYTES * max(count, self._expected or 0)
                    self._context.budget.hold_once("journal", size, what, f"raise {flag('-b')}")
                batches.reverse()
                while batches:
                    batch = batches.pop()
                    yield batch, self._journal.key(batch) if self._journal else None

    def _task(self, keyed: _KeyedBatch) -> tuple[Plan, Spool | CommandError | None]:
        output = self._attempts.output(*keyed)
        keyed[0].clear()
        if self._attempts.no_more_starts.is_set():
            self._slots.close()
        with self._counting:
            self._waiting += 1
            if isinstance(output, Spool):
                if self._waiting_bytes + output.held_bytes > _WAITING_BYTES and output.held_bytes:
                    output.on_disk()
                self._waiting_bytes += output.held_bytes
            self._context.budget.hold_once(
                "waiting",
                _WAITING_BATCH_BYTES * self._waiting,
                f"the list of {counted(self._waiting, 'batch', 'batches')} that wait for an earlier one",
                f"set a {flag('--timeout')}",
            )
        return keyed[0].plan, output

    def _in_order(self) -> Iterator[Output]:
        first: CommandError | None = None
        has_gap = False
        for plan, output in self._slots.results():
            with self._counting:
                self._waiting -= 1
                self._waiting_bytes -= output.held_bytes if isinstance(output, Spool) else 0
            if isinstance(output, Spool):
                if self._options.keep_going or not has_gap:
                    yield plan, output
                output.clear()
                continue
            has_gap = True
            if output and (first or self._options.keep_going):
                self._bar.note(output.marked)
            first = first or output
        if first:
            raise self._failure(first) from first.__cause__

    def _failure(self, first: CommandError) -> CommandError:
        others = self.tally.failed - 1
        end = f" (and {counted(others, 'later batch', 'later batches')} failed)" if others else ""
        kept = counted(self.tally.done, "finished batch", "finished batches")
        way_out = f"the journal has {kept}, and a rerun starts only the rest" if self._journal else ""
        return CommandError(first.problem + end, way_out)

    def _abandon(self, batches: Generator[_KeyedBatch, None, None]) -> None:
        self._attempts.is_abandoned = self._bar.is_abandoned = True
        self._attempts.no_more_starts.set()
        self._slots.close()
        self._work.stop()
        self._slots.wait()
        # The next batch of a stream may never come.
        if self._slots.wait_for_fetch(_STREAM_PATIENCE_SECONDS if self.job.schedule.is_stream else -1):
            batches.close()
