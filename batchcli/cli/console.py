"""Notes and the progress bar, on stderr."""

import re
import sys
import time
from contextlib import suppress
from typing import Any, Self

from batchcli.report import Reporter

# Work that ends sooner than this shows no bar.
PATIENCE_SECONDS = 1.0
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def say(message: str) -> None:
    """One line on stderr. A control character from a path or a cell is shown, not obeyed."""
    line = _CONTROL.sub(lambda found: ascii(found[0])[1:-1], message)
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
            and _is_terminal(sys.stderr)
            and not (uses_stdout and _is_terminal(sys.stdout))
        ):
            self._show_from = time.monotonic() + PATIENCE_SECONDS
        self._stage: dict[str, Any] = {}
        self._bar: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close_bar()

    def note(self, message: str) -> None:
        if not self._quiet:
            self.close_bar()
            say(message)

    def begin(self, stage: str, total: int | None, unit: str) -> None:
        self.close_bar()
        self._stage = {
            "desc": stage,
            "total": total,
            "unit": unit if unit == "B" else f" {unit}",
            "initial": 0,
        }

    def advance(self, amount: int) -> None:
        self._stage["initial"] += amount
        if self._bar is not None:
            self._bar.update(amount)
        elif self._show_from is not None and time.monotonic() >= self._show_from:
            from tqdm import tqdm

            self._bar = tqdm(**self._stage, unit_scale=True, leave=False, dynamic_ncols=True, file=sys.stderr)

    def close_bar(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None


def _is_terminal(stream: Any) -> bool:
    return stream is not None and bool(stream.isatty())
