"""The command's own process: its start-up settings and its signals, which a library must not impose on its host."""

import gc
import os
import signal
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from types import FrameType, ModuleType
from typing import NoReturn

from batchcli.formats import FORMAT_OF_SUFFIX
from batchcli.runtime.options import RunOptions
from batchcli.runtime.storage.read_ahead import start_reading

# Parameters of glibc's mallopt.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_READ_AHEAD_BYTES = 256 << 20
# Under a memory limit below this, what Arrow's allocator keeps back matters.
_TIGHT_BYTES = 350_000_000
_STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
_SECONDS_TO_START_CLEANUP = 0.7

_added_variables: list[str] = []
_is_stopping = threading.Event()


class _PandasBlocker:
    """An import hook that hides pandas. pyarrow imports it only to test its arguments, which doubles start-up."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> None:
        if name == "pandas":
            raise ModuleNotFoundError("pandas is not needed", name=name)


def prepare_process() -> None:
    """Make the imports and the allocations that follow cheaper. Call this before NumPy is imported."""
    # NumPy's BLAS starts a thread for each core on import, and nothing here uses it.
    _set_default_variable("OPENBLAS_NUM_THREADS", "1")
    sys.meta_path.insert(0, _PandasBlocker())
    # Imports make many objects and no garbage; the default threshold would sweep them again and again.
    gc.set_threshold(200_000)
    _keep_freed_memory()


def fit_allocator(run: RunOptions) -> None:
    """Under a tight memory limit, stop Arrow from keeping 50 MB of freed memory. Call this before importing it."""
    # A bad value is reported later, with the call's other faults.
    if not run.find_bad_values() and run.limit() < _TIGHT_BYTES:
        _set_default_variable("MIMALLOC_PURGE_DELAY", "0")


def _set_default_variable(name: str, value: str) -> None:
    if name not in os.environ:
        os.environ[name] = value
        _added_variables.append(name)


def restore_environment() -> None:
    """Remove the variables that were set for NumPy and Arrow, so that the user's commands do not inherit them."""
    while _added_variables:
        del os.environ[_added_variables.pop()]


def _keep_freed_memory() -> None:
    """Stop glibc from handing each task's arrays back to the system, only for the next task to fault them in again."""
    if sys.platform == "linux":
        import ctypes

        if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
            mallopt(_M_TRIM_THRESHOLD, 24 << 20)
            mallopt(_M_MMAP_THRESHOLD, 16 << 20)


def read_ahead(path: str, is_stream: bool, run: RunOptions) -> None:
    """Read the start of an input while the libraries are imported: text into memory, and others into the cache."""

    def read() -> None:
        with suppress(OSError), open(path, "rb") as file, open(os.devnull, "wb") as nowhere:
            os.sendfile(nowhere.fileno(), file.fileno(), 0, _READ_AHEAD_BYTES)

    if sys.platform != "linux" or path == "-" or not os.path.isfile(path) or run.find_bad_values():
        return
    format = FORMAT_OF_SUFFIX.get(os.path.splitext(path)[1].lower())
    is_scanned_here = format and format.is_text and not (is_stream or run.cluster)
    if not (is_scanned_here and start_reading(path, run.limit())):
        threading.Thread(target=read, daemon=True).start()


def stop_on_signals() -> None:
    """Make Ctrl-C, SIGTERM and SIGHUP end the command within a second, with its cleanup if at all possible."""
    for number in _STOP_SIGNALS:
        # `nohup` and background jobs start with a signal ignored, and mean it.
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _raise_exit)
    # If a standard stream were closed, the pipe would take its file descriptor.
    if sys.platform != "win32" and sys.stdin and sys.stdout and sys.stderr:
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        threading.Thread(target=_exit_if_stuck, args=[reader], name="batchcli-signals", daemon=True).start()


def _raise_exit(number: int, frame: FrameType | None) -> NoReturn:
    """Handle a signal with an exception, so that cleanup runs. Later signals are ignored, so that it can finish."""
    _is_stopping.set()
    for other in _STOP_SIGNALS:
        signal.signal(other, signal.SIG_IGN)
    raise SystemExit(128 + number)


def _exit_if_stuck(reader: int) -> None:
    """Wait for a signal's number on the pipe, and end the process if its handler does not start soon.

    Python runs no handler during a long call into a library. The next run removes any output that was staged.
    """
    signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    number = 0
    while number not in _STOP_SIGNALS:
        number = os.read(reader, 1)[0]
    time.sleep(_SECONDS_TO_START_CLEANUP)
    if not _is_stopping.is_set():
        from batchcli.runtime.storage import files, scratch

        for folder in list(scratch.DISPOSABLE):
            files.remove_tree(folder)
        os._exit(128 + number)
