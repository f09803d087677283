"""Notes and the progress bar on stderr, and what the commands need to know of stdout."""

import os
import re
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO, Self

from batchcli.core.errors import OutputError
from batchcli.core.messages import flag, with_flags
from batchcli.core.notes import Reporter, is_warning
from batchcli.core.options import refuse

# Work that ends sooner than this shows no bar.
PATIENCE_SECONDS = 1.0
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def say(message: str) -> None:
    """One line on stderr. A control character from a path or a cell is shown, not obeyed."""
    line = _CONTROL.sub(lambda found: ascii(found[0])[1:-1], with_flags(message))
    with suppress(OSError):
        if sys.stderr:
            print(f"batchcli: {line}", file=sys.stderr, flush=True)


class Console(Reporter):
    def __init__(self, quiet: bool, progress: bool | None, uses_stdout: bool = False) -> None:
        self._quiet = quiet
        self._show_from: float | None = None
        if progress:
            self._show_from = time.monotonic()
        # A bar would tear the batches that are printed on the same terminal.
        elif (
            progress is None
            and not quiet
            and is_terminal(sys.stderr)
            and not (uses_stdout and is_terminal(sys.stdout))
        ):
            self._show_from = time.monotonic() + PATIENCE_SECONDS
        self._stage: dict[str, Any] = {}
        self._bar: Any = None
        # Under `run`, many threads speak.
        self._speaking = threading.RLock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close_bar()

    def note(self, message: str) -> None:
        if is_warning(message) or not self._quiet:
            self.relay(message)

    def relay(self, line: str) -> None:
        with self._speaking:
            # The bar is drawn again when it next moves.
            if self._bar is not None:
                self._bar.clear()
            say(line)

    def begin(self, stage: str, total: int | None, unit: str) -> None:
        self.close_bar()
        self._stage = {
            "desc": stage,
            "total": total,
            "unit": unit if unit == "B" else f" {unit}",
            "unit_scale": unit != "batches",
            "initial": 0,
        }

    def detail(self, text: str) -> None:
        with self._speaking:
            has_changed, self._stage["postfix"] = self._stage.get("postfix") != text, text
            if self._bar is not None and has_changed:
                self._bar.set_postfix_str(text)

    def advance(self, amount: int) -> None:
        with self._speaking:
            self._stage["initial"] += amount
            if self._bar is not None:
                self._bar.update(amount)
            elif self._show_from is not None and time.monotonic() >= self._show_from:
                from tqdm import tqdm

                self._bar = tqdm(**self._stage, leave=False, dynamic_ncols=True, file=sys.stderr)

    @contextmanager
    def hinting(self, hint: str) -> Iterator[None]:
        """Follows batches that went to a terminal with a hint, which they would scroll away if it came first."""
        if not is_terminal(sys.stdout):
            yield
            return
        try:
            yield
        except SystemExit:
            # Ctrl-C is how a flood usually ends, and it leaves a line unfinished.
            with suppress(OSError):
                raw_stdout().write(b"\n")
            self.note(hint)
            raise
        self.note(hint)

    def close_bar(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None


def is_terminal(stream: Any) -> bool:
    return stream is not None and bool(stream.isatty())


def refuse_bytes(go_to_terminal: bool) -> None:
    refuse(
        go_to_terminal, f"a terminal can't show these bytes; redirect them, or name a file with {flag('-O')}"
    )


def wants_color() -> bool:
    """Only stdout is ever coloured."""
    return is_terminal(sys.stdout) and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def raw_stdout() -> BinaryIO:
    """Unbuffered, so that nothing is left for the interpreter to flush into a closed pipe."""
    if sys.stdout is None:
        raise OutputError("can't write to stdout: it is closed")
    raw: BinaryIO = getattr(sys.stdout.buffer, "raw", sys.stdout.buffer)
    return raw
