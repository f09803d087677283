"""Notes and the progress bar on stderr, and what the commands need to know of stdout."""

import math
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


def show_controls(line: str) -> str:
    """Return a line in which each control character from a path or a cell is spelled out, so that none is obeyed."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], line)


def say(message: str) -> None:
    """Print one line on stderr."""
    line = show_controls(with_flags(message))
    with suppress(OSError):
        if sys.stderr:
            print(f"batchcli: {line}", file=sys.stderr, flush=True)


def _seconds_until_bar(quiet: bool, progress: bool | None, uses_stdout: bool) -> float:
    """Return how long work may go on before a progress bar appears, which is infinite if there is to be none."""
    if progress is not None:
        return 0 if progress else math.inf
    # A bar would tear the batches that are printed on the same terminal.
    would_tear = uses_stdout and is_terminal(sys.stdout)
    return PATIENCE_SECONDS if is_terminal(sys.stderr) and not (quiet or would_tear) else math.inf


class Console(Reporter):
    """Shows a run's notes and its progress bar on stderr."""

    def __init__(self, quiet: bool, progress: bool | None, uses_stdout: bool = False) -> None:
        self._quiet = quiet
        self._bar_from = time.monotonic() + _seconds_until_bar(quiet, progress, uses_stdout)
        self._bar_settings: dict[str, Any] = {}  # tqdm's arguments for the current stage
        self._bar: Any = None
        # Under `run`, many threads report.
        self._lock = threading.RLock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close_bar()

    def note(self, message: str) -> None:
        if is_warning(message) or not self._quiet:
            self.relay(message)

    def relay(self, line: str) -> None:
        with self._lock:
            # The bar is drawn again when it next moves.
            if self._bar is not None:
                self._bar.clear()
            say(line)

    def begin(self, stage: str, total: int | None, unit: str) -> None:
        self.close_bar()
        self._bar_settings = {
            "desc": stage,
            "total": total,
            "unit": unit if unit == "B" else f" {unit}",
            "unit_scale": unit != "batches",
            "initial": 0,
        }

    def detail(self, text: str) -> None:
        with self._lock:
            has_changed = self._bar_settings.get("postfix") != text
            self._bar_settings["postfix"] = text
            if self._bar is not None and has_changed:
                self._bar.set_postfix_str(text)

    def advance(self, amount: int) -> None:
        with self._lock:
            self._bar_settings["initial"] += amount
            if self._bar is not None:
                self._bar.update(amount)
            elif time.monotonic() >= self._bar_from:
                from tqdm import tqdm

                self._bar = tqdm(**self._bar_settings, leave=False, dynamic_ncols=True, file=sys.stderr)

    @contextmanager
    def hinting(self, hint: str) -> Iterator[None]:
        """Note a hint after the block, if its batches went to a terminal. They would scroll an earlier hint away."""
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
    """Refuse to print binary output on a terminal."""
    way_out = f"redirect it with >, or name a file with {flag('-O')}"
    refuse(go_to_terminal, f"a terminal can't show this binary output; {way_out}")


def wants_color() -> bool:
    """Whether stdout may be coloured. stderr never is."""
    return is_terminal(sys.stdout) and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def raw_stdout() -> BinaryIO:
    """Return stdout without its buffer, so that nothing is left for the interpreter to flush into a closed pipe."""
    if sys.stdout is None:
        raise OutputError("can't write to stdout: it is closed")
    raw: BinaryIO = getattr(sys.stdout.buffer, "raw", sys.stdout.buffer)
    return raw
