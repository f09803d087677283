"""Ctrl-C, SIGTERM and SIGHUP end the command within a second, with its cleanup if at all possible."""

import os
import signal
import sys
import threading
import time
from types import FrameType
from typing import NoReturn

_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
_PATIENCE_SECONDS = 0.7
_is_stopping = threading.Event()


def stop_on_signals() -> None:
    for number in _SIGNALS:
        # `nohup` and background jobs start with a signal ignored, and mean it.
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _stop)
    if sys.platform != "win32" and sys.stdin and sys.stdout and sys.stderr:
        # With one of those closed, the pipe would take its place.
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        threading.Thread(target=_watch, args=[reader], name="batchcli-signals", daemon=True).start()


def _stop(number: int, frame: FrameType | None) -> NoReturn:
    # An exception, so that cleanup runs. A second signal must not cut that short.
    _is_stopping.set()
    for it in _SIGNALS:
        signal.signal(it, signal.SIG_IGN)
    raise SystemExit(128 + number)


def _watch(reader: int) -> None:
    """Python runs no handler while it is in a long call of a library's. The next run removes any staged output."""
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    while (number := os.read(reader, 1)[0]) not in _SIGNALS:
        pass
    time.sleep(_PATIENCE_SECONDS)
    if not _is_stopping.is_set():
        from batchcli.runtime.storage import files, scratch

        for folder in list(scratch.DISPOSABLE):
            files.remove_tree(folder)
        os._exit(128 + number)
