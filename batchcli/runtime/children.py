"""Child processes that are read without deadlock, and that never outlive this one."""

import math
import os
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Self

from batchcli.core.record import record

Listener = Callable[[bytes], None]

_TICK_SECONDS = 0.05
# Between asking a group to end and killing it.
_GRACE_SECONDS = 0.5
# A filter that a command has started, as with `> >(tee log)`, may still be writing when the command exits.
_LINGER_SECONDS = 1.0
# We can't clean up after our own `kill -9`, so this does, when its stdin ends. A negative number takes a group off.
_REAPER = """
import os, sys
groups = set()
for number in map(int, sys.stdin):
    groups.add(number) if number > 0 else groups.discard(-number)
for group in groups:
    try: os.killpg(group, 9)
    except OSError: pass
"""


@record
class Ending:
    code: int  # negative for a signal
    timed_out: bool
    left_writers: bool  # processes that still had its stdout or stderr


class Children:
    """Each runs in a session of its own: it can be ended with all that it starts, and can't wait for the terminal."""

    def __init__(self) -> None:
        self._is_stopping = threading.Event()

    def __enter__(self) -> Self:
        self._reaper = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _REAPER],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        return self

    def __exit__(self, *exception: object) -> None:
        self._reaper.communicate()

    def stop(self) -> None:
        """Each `run` ends its child and returns, within a second."""
        self._is_stopping.set()

    def run(
        self,
        arguments: Sequence[str],
        variables: Mapping[bytes, bytes],
        stdin: str,
        listeners: tuple[Listener, Listener],
        timeout: float | None,
    ) -> Ending:
        """`stdin` is a path, so a child may seek in it or ignore it. The listeners get its stdout and stderr."""
        with open(stdin, "rb", buffering=0) as file:
            child = subprocess.Popen(
                arguments,
                bufsize=0,
                stdin=file,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=variables,
                start_new_session=True,
            )
        with child:
            try:
                self._tell_reaper(child.pid)
                return self._follow(child, listeners, time.monotonic() + (timeout or math.inf))
            finally:
                _signal_group(child, signal.SIGKILL)
                self._tell_reaper(-child.pid)

    def _follow(
        self, child: "subprocess.Popen[bytes]", listeners: Sequence[Listener], deadline: float
    ) -> Ending:
        assert child.stdout and child.stderr
        pipes = _Pipes(dict(zip((child.stdout.fileno(), child.stderr.fileno()), listeners, strict=True)))
        pipes.read_until(lambda: child.poll() is not None or self._is_stopping.is_set(), deadline)
        if timed_out := child.returncode is None:
            _signal_group(child, signal.SIGTERM)
            pipes.read_until(lambda: child.poll() is not None, time.monotonic() + _GRACE_SECONDS)
        else:
            pipes.read_until(
                lambda: not pipes.open or self._is_stopping.is_set(), time.monotonic() + _LINGER_SECONDS
            )
        is_cut_short = timed_out or (bool(pipes.open) and self._is_stopping.is_set())
        return Ending(child.returncode or 0, is_cut_short, bool(pipes.open))

    def _tell_reaper(self, number: int) -> None:
        assert self._reaper.stdin
        with suppress(BrokenPipeError):
            self._reaper.stdin.write(b"%d\n" % number)


class _Pipes:
    def __init__(self, listeners: dict[int, Listener]) -> None:
        self.open, self._poll = listeners, select.poll()
        for descriptor in listeners:
            self._poll.register(descriptor, select.POLLIN)

    def read_until(self, is_done: Callable[[], bool], deadline: float) -> None:
        # Once the pipes are closed, the exit is seldom more than a moment away.
        pause = 0.00005
        while not is_done() and time.monotonic() < deadline:
            if not self.open:
                time.sleep(pause)
                pause = min(2 * pause, _TICK_SECONDS)
                continue
            for descriptor, _ in self._poll.poll(1000 * _TICK_SECONDS):
                if data := os.read(descriptor, 1 << 16):
                    self.open[descriptor](data)
                else:
                    self._poll.unregister(descriptor)
                    del self.open[descriptor]


def _signal_group(child: "subprocess.Popen[bytes]", number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(child.pid, number)
