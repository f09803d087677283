"""Hands each batch to the command, many at once and with retries, and yields the outputs in the batches' order."""

import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from batchcli.core import prices
from batchcli.core.context import Context
from batchcli.core.errors import CommandError
from batchcli.core.messages import counted
from batchcli.core.notes import Reporter
from batchcli.core.plan import Plan, Schedule
from batchcli.core.record import record
from batchcli.runtime.storage.spool import HELD_BYTES, Spool
from batchcli.write.run.batches import BatchAssembler, CommandBatch
from batchcli.write.run.journal import EntryKey, Journal
from batchcli.write.run.options import CommandOptions
from batchcli.write.run.results import ResultJoiner
from batchcli.write.run.work import AttemptFailed, Work
from batchcli.write.sink import Job, Sink

# The plan of one batch, and what the command printed for it.
BatchOutput = tuple[Plan, Spool]
_KeyedBatch = tuple[CommandBatch, EntryKey | None]
Item = TypeVar("Item")
Result = TypeVar("Result")

_STREAM_PATIENCE_SECONDS = 0.1
_LONGEST_RETRY_SECONDS = 60


class _Abandoned(Exception):
    """No one wants the next batch."""


class SharedBar(Reporter):
    """The reporter for the flow's stages. While commands run, their progress is shown and the stages' is not."""

    def __init__(self, reporter: Reporter) -> None:
        self.reporter = reporter
        self.shows_commands = False
        self.is_abandoned = False

    def note(self, message: str) -> None:
        self.reporter.note(message)

    def begin(self, stage: str, total: int | None, unit: str) -> None:
        if not self.shows_commands:
            self.reporter.begin(stage, total, unit)

    def advance(self, amount: int) -> None:
        # A slot's thread may be in a long pass over the input, where no signal reaches it.
        if self.is_abandoned:
            raise _Abandoned
        if not self.shows_commands:
            self.reporter.advance(amount)


@record
class CommandSetup:
    """All that a sink of `run` needs, whatever it does with the outputs."""

    work: Work
    options: CommandOptions  # with the number of jobs filled in
    journal: Journal | None
    bar: SharedBar
    is_dry: bool
    # Refuses, given the job and the plans of its first epoch, names of the output that can't be written.
    check_names: Callable[[Job, list[Plan], Context], None]


@dataclass
class BatchCounts:
    done: int = 0  # including those from the journal
    from_journal: int = 0
    retried: int = 0
    failed: int = 0


class _SlotPool(Generic[Item, Result]):
    """Threads that each take the next item as soon as they are free. The results come in the order of the items.

    The threads fetch the items too, so that results can leave while a stream is waiting for its next rows.
    """

    def __init__(self, size: int, task: Callable[[Item], Result], items: Iterator[Item]) -> None:
        self._size = size
        self._task = task
        self._items = items
        self._fetching = threading.Lock()
        self._changed = threading.Condition()
        self._results: dict[int, Result | BaseException] = {}  # by the number of the item
        self._thread_count = 0
        self._taken_count = 0
        self._yielded_count = 0
        self._busy_count = 0
        self._is_closed = False

    def results(self) -> Iterator[Result]:
        """Run the tasks and yield their results. An error, of a task or of the items, is raised in its turn."""
        self._add_thread()
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._has_next_result or self._is_exhausted)
                if not self._has_next_result:
                    return
                result = self._results.pop(self._yielded_count)
                self._yielded_count += 1
                self._changed.notify_all()
            if isinstance(result, BaseException):
                self.wait_for_tasks()
                raise result
            yield result

    @property
    def _has_next_result(self) -> bool:
        return self._yielded_count in self._results

    @property
    def _is_exhausted(self) -> bool:
        return self._is_closed and self._yielded_count == self._taken_count

    @property
    def _is_ahead_of_reader(self) -> bool:
        """Whether results pile up because their reader is slow, who may want no more, and not because a task is."""
        return self._has_next_result and len(self._results) > 2 * self._size

    def close(self) -> None:
        """Begin no further item."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def wait_for_tasks(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._busy_count)

    def wait_for_fetch(self, seconds: float = -1) -> bool:
        """Wait until no thread of a closed pool is fetching an item, and return whether that came in time."""
        has_ended = self._fetching.acquire(timeout=seconds)
        if has_ended:
            self._fetching.release()
        return has_ended

    def _add_thread(self) -> None:
        self._thread_count += 1
        # It is a daemon because it may be left waiting for a pipe.
        threading.Thread(target=self._run_tasks, name="batchcli-slot", daemon=True).start()

    def _run_tasks(self) -> None:
        while taken := self._take_item():
            number, item = taken
            result: Result | BaseException
            try:
                if isinstance(item, BaseException):
                    raise item
                result = self._task(item)
            except BaseException as error:
                result = error
                self.close()
            with self._changed:
                self._results[number] = result
                self._busy_count -= 1
                self._changed.notify_all()

    def _take_item(self) -> tuple[int, Item | BaseException] | None:
        """Return the next item with its number, or the error that fetching it raised. None means that all is done."""
        with self._fetching:
            with self._changed:
                self._changed.wait_for(lambda: self._is_closed or not self._is_ahead_of_reader)
                if self._is_closed:
                    return None
            item: Item | BaseException
            try:
                item = next(self._items)
                if self._thread_count < self._size:
                    self._add_thread()
            except StopIteration:
                self.close()
                return None
            except BaseException as error:
                item = error
            with self._changed:
                if self._is_closed:
                    return None
                self._is_closed = isinstance(item, BaseException)
                self._taken_count += 1
                self._busy_count += 1
                return self._taken_count - 1, item


class _BatchRunner:
    """Gets one batch's output: from the journal, or by as many attempts as are allowed. Many threads share it."""

    def __init__(self, setup: CommandSetup, joiner: ResultJoiner | None, context: Context) -> None:
        self._work = setup.work
        self._options = setup.options
        self._journal = setup.journal
        self._reporter = setup.bar.reporter
        self._joiner = joiner
        self._context = context
        self.counts = BatchCounts()
        self.no_more_starts = threading.Event()
        self.is_abandoned = False
        self._counting = threading.Lock()
        self._starting = threading.Lock()
        self._seconds_between_starts = setup.options.seconds_between_starts()
        self._next_start = 0.0

    def finish_from_journal(self, batch: CommandBatch, key: EntryKey | None) -> Spool | None:
        """If the journal has a usable entry for the batch, count the batch as done and return its output."""
        output = Spool(self._context.scratch)
        try:
            if self._journal and key and self._journal.read(key, output):
                finished = self._finish(batch, output, None)
                self._count(done=1, from_journal=1)
                return finished
        except AttemptFailed:
            # A run without --attach made the entry, and it does not fit the rows.
            pass
        output.clear()
        return None

    def run(self, batch: CommandBatch, key: EntryKey | None) -> Spool | CommandError | None:
        """Return the batch's output, an error if it has failed for good, or None if the run was stopped first."""
        if output := self.finish_from_journal(batch, key):
            return output
        attempt = 0
        while self._wait_for_turn():
            attempt += 1
            output = Spool(self._context.scratch)
            try:
                self._work.attempt(batch, attempt, output, self._reporter)
                output = self._finish(batch, output, key)
            except AttemptFailed as failure:
                output.clear()
                if self.is_abandoned:
                    break
                if attempt > self._options.retries:
                    return self._give_up(batch, attempt, failure)
                self._wait_to_retry(batch, attempt, failure)
            else:
                self._count(done=1)
                return output
        return None

    def _finish(self, batch: CommandBatch, output: Spool, key: EntryKey | None) -> Spool:
        """Check the output and join it to its rows under --attach. With a `key`, also store it in the journal."""
        finished, clash = self._joiner.join(batch, output) if self._joiner else (output, None)
        # An output whose keys clash is stored too, since it has been paid for.
        if self._journal and key:
            self._journal.write(key, output)
        if clash:
            self.no_more_starts.set()
            raise clash
        if finished is not output:
            output.clear()
        return finished

    def _wait_for_turn(self) -> bool:
        """Wait until --rate allows another start, and return whether the run still wants one."""
        if self._seconds_between_starts:
            with self._starting:
                seconds = max(self._next_start - time.monotonic(), 0)
                self.no_more_starts.wait(min(seconds, threading.TIMEOUT_MAX))
                self._next_start = time.monotonic() + self._seconds_between_starts
        return not self.no_more_starts.is_set()

    def _wait_to_retry(self, batch: CommandBatch, attempt: int, failure: AttemptFailed) -> None:
        note = self._reporter.note
        if self.no_more_starts.is_set():
            note(f"{batch.name}: not trying again, as the run is ending. It failed: {failure}")
            return
        if attempt == 1:
            self._count(retried=1)
        seconds = min(self._context.tuning.retry_seconds * 2 ** min(attempt - 1, 30), _LONGEST_RETRY_SECONDS)
        note(f"{batch.name}: trying again in {seconds:g} s, as attempt {attempt} failed: {failure}")
        self.no_more_starts.wait(seconds)

    def _give_up(self, batch: CommandBatch, attempts: int, failure: AttemptFailed) -> CommandError:
        if not self._options.keep_going:
            self.no_more_starts.set()
        self._count(failed=1)
        after = f" after {counted(attempts, 'attempt')}" if attempts > 1 else ""
        error = CommandError(f"{batch.name} failed{after}: {failure}")
        error.__cause__ = failure.__cause__
        return error

    def _count(self, done: int = 0, from_journal: int = 0, retried: int = 0, failed: int = 0) -> None:
        counts = self.counts
        with self._counting:
            counts.done += done
            counts.from_journal += from_journal
            counts.retried += retried
            counts.failed += failed
            self._reporter.detail(f"{counts.failed:,} failed, {counts.retried:,} retried")
            self._reporter.advance(done + failed)


class CommandSink(Sink[list[CommandBatch], Result]):
    """Runs the work on each batch. A subclass's `write` says what becomes of the outputs of `run_batches`."""

    joins_rows = True  # whether under --attach an output has each row's own columns too

    def __init__(self, setup: CommandSetup) -> None:
        super().__init__()
        self.counts = BatchCounts()
        self.joiner: ResultJoiner | None = None
        self.assembles_when_dry = setup.journal is not None
        self._setup = setup
        self._work = setup.work
        self._options = setup.options
        self._journal = setup.journal
        self._bar = setup.bar
        self._expected_batches: int | None = None
        # The outputs that wait for an earlier batch.
        self._waiting_count = 0
        self._waiting_bytes = 0
        self._counting = threading.Lock()

    def describe_started(self) -> str:
        """Return, in words, how many batches the journal did not hold."""
        return counted(self.total.batches - self.counts.from_journal, "batch", "batches")

    def open(self, job: Job, context: Context) -> BatchAssembler:
        self.job = job
        self._context = context
        jobs = self._options.jobs or 1
        context.budget.reserve(prices.running_commands(jobs, HELD_BYTES))
        if self._options.attach and not self.joiner:
            self.joiner = ResultJoiner(job.table, self.joins_rows, job.output.non_finite, context)
        return BatchAssembler(job, self._options.attach, self.joins_rows, context)

    def accept(self, schedule: Schedule) -> Schedule:
        def accept_epoch(plans: list[Plan]) -> list[Plan]:
            if self._expected_batches is None and not schedule.is_stream:
                self._expected_batches = len(schedule.epochs) * sum(len(plan.batches) for plan in plans)
                self.check_first_epoch(plans)
            return self.count(plans)

        return replace(schedule, plans=map(accept_epoch, schedule.plans))

    def check_first_epoch(self, plans: list[Plan]) -> None:
        """Refuse, before any command has been paid for, a run whose output could not be written."""
        self._setup.check_names(self.job, plans, self._context)

    def run_batches(self, assembled: Iterator[list[CommandBatch]]) -> Generator[BatchOutput, None, None]:
        """Yield each batch's output, which is good until the next is asked for. A dry run only asks the journal."""
        self._runner = _BatchRunner(self._setup, self.joiner, self._context)
        self.counts = self._runner.counts
        if self._setup.is_dry:
            if self._journal:
                self._count_journal_entries(self._add_keys(assembled))
            return
        batches = self._add_keys(assembled)
        self._pool = _SlotPool(self._options.jobs or 1, self._run_batch, batches)
        with self._work.ready():
            try:
                yield from self._collect_outputs()
            except BaseException:
                self._abandon(batches)
                raise
        self._bar.shows_commands = False

    def _count_journal_entries(self, batches: Iterator[_KeyedBatch]) -> None:
        for batch, key in batches:
            if output := self._runner.finish_from_journal(batch, key):
                output.clear()
            batch.clear()

    def _add_keys(self, assembled: Iterator[list[CommandBatch]]) -> Generator[_KeyedBatch, None, None]:
        """Yield each batch with the key of its entry, if there is a journal."""
        assert isinstance(assembled, Generator)
        count = 0
        with closing(assembled):
            for batches in assembled:
                if not self._bar.shows_commands:
                    self._bar.shows_commands = True
                    stage = "checking" if self._setup.is_dry else "running"
                    self._bar.reporter.begin(stage, self._expected_batches, "batches")
                count += len(batches)
                if self._journal:
                    self._reserve_journal_keys(count)
                # The list must not keep a batch that has been run.
                batches.reverse()
                while batches:
                    batch = batches.pop()
                    yield batch, self._journal.key(batch) if self._journal else None

    def _reserve_journal_keys(self, count: int) -> None:
        self._context.budget.reserve(prices.journal_keys(max(count, self._expected_batches or 0)))

    def _run_batch(self, keyed: _KeyedBatch) -> tuple[Plan, Spool | CommandError | None]:
        batch, key = keyed
        output = self._runner.run(batch, key)
        batch.clear()
        if self._runner.no_more_starts.is_set():
            self._pool.close()
        with self._counting:
            self._waiting_count += 1
            if isinstance(output, Spool):
                if output.held_bytes and self._waiting_bytes + output.held_bytes > prices.WAITING_OUTPUT:
                    output.on_disk()
                self._waiting_bytes += output.held_bytes
            self._context.budget.reserve(prices.waiting_batches(self._waiting_count))
        return batch.plan, output

    def _collect_outputs(self) -> Iterator[BatchOutput]:
        """Yield the outputs up to the first missing one, or all with --keep-going. Then raise the first failure."""
        first_error: CommandError | None = None
        has_gap = False
        for plan, output in self._pool.results():
            with self._counting:
                self._waiting_count -= 1
                self._waiting_bytes -= output.held_bytes if isinstance(output, Spool) else 0
            if isinstance(output, Spool):
                if self._options.keep_going or not has_gap:
                    yield plan, output
                output.clear()
                continue
            has_gap = True
            if output and (first_error or self._options.keep_going):
                self._bar.note(output.marked)
            first_error = first_error or output
        if first_error:
            raise self._summarise_failure(first_error) from first_error.__cause__

    def _summarise_failure(self, first: CommandError) -> CommandError:
        others = self.counts.failed - 1
        ending = f" (and {counted(others, 'later batch', 'later batches')} failed)" if others else ""
        kept = counted(self.counts.done, "finished batch", "finished batches")
        way_out = f"the journal has {kept}, and a rerun starts only the rest" if self._journal else ""
        return CommandError(first.problem + ending, way_out)

    def _abandon(self, batches: Generator[_KeyedBatch, None, None]) -> None:
        """End the running commands, and stop the stages that make the batches."""
        self._runner.is_abandoned = True
        self._bar.is_abandoned = True
        self._runner.no_more_starts.set()
        self._pool.close()
        self._work.stop()
        self._pool.wait_for_tasks()
        # The next batch of a stream may never come.
        if self._pool.wait_for_fetch(_STREAM_PATIENCE_SECONDS if self.job.schedule.is_stream else -1):
            batches.close()
