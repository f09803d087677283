"""The work that `run` does on each batch, and its usual form: a command."""

import os
import shutil
import signal
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property

from batchcli.core.errors import CommandError
from batchcli.core.messages import flag, quoted, reason
from batchcli.core.notes import Reporter
from batchcli.core.options import refuse
from batchcli.runtime.children import Children
from batchcli.runtime.storage.spool import Spool
from batchcli.write.run.batches import CommandBatch
from batchcli.write.run.dependencies import CommandDependencies, Fingerprints

FILE_ARGUMENT = "{}"
_LONGEST_LINE = 1 << 16
_QUOTED_LINES = 3
_QUOTED_CHARACTERS = 500


class AttemptFailed(Exception):
    """One attempt at a batch failed. The batch may be retried."""


class Work(ABC):
    """The command or the function that is given each batch."""

    identity: bytes  # a journal's entries serve only work with the same identity

    @contextmanager
    def ready(self) -> Iterator[None]:
        """Prepare for attempts, and clean up after the last."""
        yield

    @abstractmethod
    def attempt(self, batch: CommandBatch, number: int, output: Spool, reporter: Reporter) -> None:
        """Fill `output`, or raise `AttemptFailed`. Many threads call this at once."""

    @abstractmethod
    def fingerprint_dependencies(self, skipped: Collection[str]) -> Fingerprints:
        """Fingerprint the scripts, files and variables that the work reads, but for those in `skipped`."""

    def variables(self, batch: CommandBatch) -> dict[str, object]:
        """Return what the work is told about a batch besides its rows."""
        return {}

    def stop(self) -> None:
        """End the attempts that are under way, if that is possible."""
        return


class CommandWork(Work):
    """Starts a program for each attempt."""

    def __init__(self, arguments: Sequence[str], timeout: float | None) -> None:
        refuse(os.name != "posix", "starting commands needs Linux, macOS or WSL")
        refuse(any("\0" in word for word in arguments), "an argument of a command can't hold a NUL")
        if not shutil.which(arguments[0]):
            raise CommandError(*_explain_not_found(arguments[0]))
        self.identity = b"\0".join(map(os.fsencode, arguments))
        self._arguments = arguments
        self._timeout = timeout
        self._environment = dict(os.environb)
        self._children = Children()

    @contextmanager
    def ready(self) -> Iterator[None]:
        with self._children:
            yield

    def stop(self) -> None:
        self._children.stop()

    @cached_property
    def _dependencies(self) -> CommandDependencies:
        return CommandDependencies(self._arguments)

    def fingerprint_dependencies(self, skipped: Collection[str]) -> Fingerprints:
        return self._dependencies(skipped)

    def variables(self, batch: CommandBatch) -> dict[str, object]:
        plan = batch.plan
        return {"BATCH": plan.first, "EPOCH": plan.epoch, "SPLIT": plan.split or "", "RANK": plan.rank or 0}

    def attempt(self, batch: CommandBatch, number: int, output: Spool, reporter: Reporter) -> None:
        """Run the command once on a batch, with its stdout going to `output`. Raise AttemptFailed if it fails.

        `number` counts the attempts at this batch.
        """
        stderr = _StderrLines(batch.name, reporter)
        program, *arguments = self._arguments
        environment = dict(self._environment)
        for name, value in (self.variables(batch) | {"ATTEMPT": number}).items():
            environment[f"BATCHCLI_{name}".encode()] = str(value).encode()
        with _batch_files(batch, FILE_ARGUMENT in arguments) as (stdin, path):
            command_line = [program, *(path if word == FILE_ARGUMENT else word for word in arguments)]
            try:
                outcome = self._children.run(
                    command_line, environment, stdin, (output.add, stderr.add), self._timeout
                )
            except OSError as error:
                raise CommandError(f"{batch.name}: can't start {quoted(program)}: {reason(error)}") from error
        stderr.end()
        if outcome.timed_out:
            limit = flag("--timeout", f"{self._timeout or 0:g}")
            raise AttemptFailed(f"it was ended after {limit}{stderr.quote_last()}")
        if outcome.code:
            raise AttemptFailed(_describe_exit(outcome.code) + stderr.quote_last())
        if outcome.left_stdout_open:
            raise AttemptFailed(
                "it left a process behind that still had its stdout, so the output may be cut short; "
                "have the command wait for that process, or start that process with > /dev/null"
            )


@contextmanager
def _batch_files(batch: CommandBatch, is_argument: bool) -> Iterator[tuple[str, str]]:
    """Yield the file for the command's stdin, and the path that replaces a `{}` argument.

    The second is a copy, since the command may change or move it.
    """
    if not is_argument:
        yield batch.data.on_disk(), ""
        return
    copy = batch.data.copy()
    try:
        yield os.devnull, copy.on_disk()
    finally:
        copy.clear()


def _explain_not_found(program: str) -> tuple[str, str]:
    """Return why a program can't be started, and what to do about it."""
    if os.path.isfile(program):
        way_out = "make it executable" if os.sep in program else f"write it as ./{program}"
        return f"{quoted(program)} can't be started", f"{way_out}, or put its interpreter first"
    way_out = "there is no shell, so give each word apart, or use sh -c '...'" if " " in program else ""
    return f"there is no command {quoted(program)}", way_out


def _describe_exit(code: int) -> str:
    with suppress(ValueError):
        return f"exit code {code}" if code > 0 else f"it was killed by {signal.Signals(-code).name}"
    return f"it was killed by signal {-code}"


class _StderrLines:
    """Passes a command's stderr on in whole lines, and remembers the last."""

    def __init__(self, name: str, reporter: Reporter) -> None:
        self._name = name
        self._reporter = reporter
        self._pending = b""
        self._last = deque[str](maxlen=_QUOTED_LINES)

    def add(self, data: bytes) -> None:
        lines = (self._pending + data).splitlines(keepends=True)
        # A carriage return may be half of a line end.
        is_open = not lines[-1].endswith(b"\n") and len(lines[-1]) < _LONGEST_LINE
        self._pending = lines.pop() if is_open else b""
        for line in lines:
            self._pass_on(line)

    def end(self) -> None:
        if self._pending:
            self._pass_on(self._pending)

    def quote_last(self) -> str:
        """Return the last lines as the end of an error message."""
        if not self._last:
            return ""
        return f"; its stderr ends: {' | '.join(self._last)[-_QUOTED_CHARACTERS:]}"

    def _pass_on(self, line: bytes) -> None:
        # In a message, a NUL would be taken for the mark of an option.
        text = line.rstrip(b"\r\n").decode(errors="backslashreplace").replace("\0", "\\x00").expandtabs()
        self._reporter.relay(f"{self._name}: {text}")
        if text.strip():
            self._last.append(text.strip())
