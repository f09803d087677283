"""Gets one batch's output: from the journal, or by as many attempts as are allowed."""

import threading
import time
from dataclasses import dataclass

from batchcli.core.context import Context
from batchcli.core.errors import CommandError
from batchcli.core.messages import counted
from batchcli.core.notes import Reporter
from batchcli.runtime.storage.spool import Spool
from batchcli.write.run.batches import Batch
from batchcli.write.run.journal import EntryKey, Journal
from batchcli.write.run.options import CommandOptions
from batchcli.write.run.results import Results
from batchcli.write.run.work import AttemptFailed, Work

_LONGEST_WAIT_SECONDS = 60


@dataclass
class Tally:
    """Of batches."""

    done: int = 0
    from_journal: int = 0
    retried: int = 0
    failed: int = 0


class Attempts:
    def __init__(
        self,
        work: Work,
        options: CommandOptions,
        journal: Journal | None,
        results: Results | None,
        context: Context,
        reporter: Reporter,
    ) -> None:
        self._work, self._options, self._journal, self._results = work, options, journal, results
        self._context, self._reporter = context, reporter
        self.tally, self._counting = Tally(), threading.Lock()
        self._gap, self._next_start, self._starting = options.seconds_between_starts(), 0.0, threading.Lock()
        self.no_more_starts, self.is_abandoned = threading.Event(), False

    def from_journal(self, batch: Batch, key: EntryKey | None) -> Spool | None:
        """Return the batch's output if the journal has a usable entry for it."""
        output = Spool(self._context.scratch)
        try:
            if self._journal and key and self._journal.read(key, output):
                finished = self._finished(batch, output, None)
                self._count("done", "from_journal")
                return finished
        except AttemptFailed:
            # A run without --attach made the entry, and it does not fit the rows.
            pass
        output.clear()
        return None

    def output(self, batch: Batch, key: EntryKey | None) -> Spool | CommandError | None:
        """Return the batch's output, an error if it has failed for good, or None if the run was stopped first."""
        if output := self.from_journal(batch, key):
            return output
        number = 0
        while self._wait_for_turn():
            number += 1
            output = Spool(self._context.scratch)
            try:
                self._work.attempt(batch, number, output, self._reporter)
                output = self._finished(batch, output, key)
            except AttemptFailed as failure:
                output.clear()
                if self.is_abandoned:
                    break
                if number > self._options.retries:
                    return self._for_good(batch, number, failure)
                self._wait_to_retry(batch, number, failure)
            else:
                self._count("done")
                return output
        return None

    def _finished(self, batch: Batch, output: Spool, key: EntryKey | None) -> Spool:
        """Check the output and join it to its rows under --attach. With a `key`, also store it in the journal."""
        finished, clash = self._results.objects(batch, output) if self._results else (output, None)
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
        if self._gap:
            with self._starting:
                self.no_more_starts.wait(
                    min(max(self._next_start - time.monotonic(), 0), threading.TIMEOUT_MAX)
                )
                self._next_start = time.monotonic() + self._gap
        return not self.no_more_starts.is_set()

    def _wait_to_retry(self, batch: Batch, number: int, failure: AttemptFailed) -> None:
        if self.no_more_starts.is_set():
            self._reporter.note(f"{batch.name}: not trying again, as the run is ending. It failed: {failure}")
            return
        if number == 1:
            self._count("retried")
        seconds = min(self._context.tuning.retry_seconds * 2 ** min(number - 1, 30), _LONGEST_WAIT_SECONDS)
        self._reporter.note(
            f"{batch.name}: trying again in {seconds:g} s, as attempt {number} failed: {failure}"
        )
        self.no_more_starts.wait(seconds)

    def _for_good(self, batch: Batch, attempts: int, failure: AttemptFailed) -> CommandError:
        if not self._options.keep_going:
            self.no_more_starts.set()
        self._count("failed")
        times = f" after {counted(attempts, 'attempt')}" if attempts > 1 else ""
        error = CommandError(f"{batch.name} failed{times}: {failure}")
        error.__cause__ = failure.__cause__
        return error

    def _count(self, *names: str) -> None:
        with self._counting:
            for name in names:
                setattr(self.tally, name, getattr(self.tally, name) + 1)
            self._reporter.detail(f"{self.tally.failed:,} failed, {self.tally.retried:,} retried")
            self._reporter.advance(int(names[0] != "retried"))
