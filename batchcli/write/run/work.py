"""What is done with a batch, and the usual kind of it: a command."""

import os
import shutil
import signal
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from batchcli.core.errors import CommandError
from batchcli.core.messages import flag, quoted, reason
from batchcli.core.notes import Reporter
from batchcli.core.options import refuse
from batchcli.runtime.children import Children
from batchcli.runtime.storage.spool import Spool
from batchcli.write.run.batches import Batch

FILE_ARGUMENT = "{}"
_LONGEST_LINE = 1 << 16
_QUOTED_LINES, _QUOTED_CHARACTERS = 3, 500


class Failed(Exception):
    """An attempt did, and another may not."""


class Work(ABC):
    identity: bytes  # what the journal knows it by

    @contextmanager
    def ready(self) -> Iterator[None]:
        yield

    @abstractmethod
    def attempt(self, batch: Batch, number: int, output: Spool, reporter: Reporter) -> None:
        """Raises `Failed`. Many threads call it at once."""

    def stop(self) -> None:
        """Ends the attempts that are under way, if it can."""
        return


class Command(Work):
    def __init__(self, arguments: Sequence[str], timeout: float | None) -> None:
        refuse(os.name != "posix", "starting commands needs Linux, macOS or WSL")
        refuse(any("\0" in it for it in arguments), "an argument of a command can't hold a NUL")
        self._arguments, self._timeout = arguments, timeout
        self.identity = b"\0".join(map(os.fsencode, arguments))
        if not shutil.which(program := arguments[0]):
            raise CommandError(*_why_not_found(program))
        self._variables, self._children = dict(os.environb), Children()
        self._has_noted_writers = False

    @contextmanager
    def ready(self) -> Iterator[None]:
        with self._children:
            yield

    def stop(self) -> None:
        self._children.stop()

    def attempt(self, batch: Batch, number: int, output: Spool, reporter: Reporter) -> None:
        plan, errors, (program, *arguments) = batch.plan, _Lines(batch.name, reporter), self._arguments
        own = {"BATCH": plan.first, "EPOCH": plan.epoch, "SPLIT": plan.split or "", "RANK": plan.rank or 0}
        variables = self._variables | {
            f"BATCHCLI_{name}".encode(): str(it).encode() for name, it in (own | {"ATTEMPT": number}).items()
        }
        with _given(batch, FILE_ARGUMENT in arguments) as (stdin, path):
            try:
                ending = self._children.run(
                    [program, *(path if it == FILE_ARGUMENT else it for it in arguments)],
                    variables,
                    stdin,
                    (output.add, errors.add),
                    self._timeout,
                )
            except OSError as error:
                raise CommandError(f"{batch.name}: can't start {quoted(program)}: {reason(error)}") from error
        if ending.timed_out:
            raise Failed(f"it was ended after {flag('--timeout', f'{self._timeout or 0:g}')}{errors.last()}")
        if ending.code:
            raise Failed(_how(ending.code) + errors.last())
        errors.end()
        if ending.left_writers and not self._has_noted_writers:
            self._has_noted_writers = True
            reporter.note(
                f"warning: {batch.name} left processes behind, which were ended a second after it; "
                "if their output counts, the command must wait for them"
            )


@contextmanager
def _given(batch: Batch, is_argument: bool) -> Iterator[tuple[str, str]]:
    """Its stdin, and the path for {}. That is a copy, since the command may change or move it."""
    if not is_argument:
        yield batch.data.on_disk(), ""
        return
    copy = batch.data.copy()
    try:
        yield os.devnull, copy.on_disk()
    finally:
        copy.clear()


def _why_not_found(program: str) -> tuple[str, str]:
    if os.path.isfile(program):
        way_out = "make it executable" if os.sep in program else f"write it as ./{program}"
        return f"{quoted(program)} can't be started", f"{way_out}, or put its interpreter first"
    way_out = "there is no shell, so give each word apart, or use sh -c '...'" if " " in program else ""
    return f"there is no command {quoted(program)}", way_out


def _how(code: int) -> str:
    with suppress(ValueError):
        return f"exit code {code}" if code > 0 else f"it was killed by {signal.Signals(-code).name}"
    return f"it was killed by signal {-code}"


class _Lines:
    """Passes a command's stderr on in whole lines, and remembers the last."""

    def __init__(self, name: str, reporter: Reporter) -> None:
        self._name, self._reporter = name, reporter
        self._pending, self._last = b"", deque[str](maxlen=_QUOTED_LINES)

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

    def last(self) -> str:
        self.end()
        text = " | ".join(self._last)[-_QUOTED_CHARACTERS:]
        return text and f"; its stderr ends: {text}"

    def _pass_on(self, line: bytes) -> None:
        # A NUL would mark an option.
        text = line.rstrip(b"\r\n").decode(errors="backslashreplace").replace("\0", "\\x00").expandtabs()
        self._reporter.relay(f"{self._name}: {text}")
        if text.strip():
            self._last.append(text.strip())
