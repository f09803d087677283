"""Child processes that are read without deadlock, and that never outlive this one."""

import errno
import math
import os
import select
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import Any, Self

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
    """How a child process ended."""

    code: int  # negative for a signal
    timed_out: bool
    left_stdout_open: bool  # a process that the child started could still have written to it


class Children:
    """Starts each child in a session of its own, so that it can be ended with all that it starts.

    The terminal's Ctrl-Z does not reach such a session, so it is passed on from here.
    """

    def __init__(self) -> None:
        self._is_stopping = threading.Event()
        self._groups: set[int] = set()
        # It guards the groups, and the count of children that are being started and are not among them yet.
        self._changed = threading.Condition()
        self._starting = 0
        # When the present suspension began, and the seconds that the earlier ones took.
        self._suspension: tuple[float | None, float] = (None, 0.0)

    def __enter__(self) -> Self:
        self._reaper = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _REAPER],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        is_main_thread = threading.current_thread() is threading.main_thread()
        self._handles_ctrl_z = is_main_thread and signal.getsignal(signal.SIGTSTP) == signal.SIG_DFL
        if self._handles_ctrl_z:
            signal.signal(signal.SIGTSTP, self._suspend)
        return self

    def __exit__(self, *exception: object) -> None:
        if self._handles_ctrl_z:
            signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        self._reaper.communicate()

    def _suspend(self, number: int, frame: FrameType | None) -> None:
        """Stop the children and then this process. When this process is continued, continue them."""
        with self._changed:
            self._changed.wait_for(lambda: not self._starting)
            began = time.monotonic()
            earlier_seconds = self._suspension[1]
            self._suspension = (began, earlier_seconds)
            try:
                # The kernel discards SIGTSTP for a group that has no terminal.
                for group in self._groups:
                    _signal_group(group, signal.SIGSTOP)
                signal.signal(signal.SIGTSTP, signal.SIG_DFL)
                signal.raise_signal(signal.SIGTSTP)
            finally:
                signal.signal(signal.SIGTSTP, self._suspend)
                self._suspension = (None, earlier_seconds + time.monotonic() - began)
                for group in self._groups:
                    _signal_group(group, signal.SIGCONT)

    def _clock(self) -> float:
        """Return a time in seconds that stands still during Ctrl-Z, so that a pause causes no timeout."""
        now = time.monotonic()
        began, earlier_seconds = self._suspension
        return (now if began is None else began) - earlier_seconds

    def stop(self) -> None:
        """Make each call of `run` end its child and return, within a second."""
        self._is_stopping.set()

    def run(
        self,
        arguments: Sequence[str],
        variables: Mapping[bytes, bytes],
        stdin: str,
        listeners: tuple[Listener, Listener],
        timeout: float | None,
    ) -> Ending:
        """Run a child to its end, and pass its stdout and stderr to the listeners.

        `stdin` is a path, so the child may seek in its input or ignore it.
        """
        with self._start(arguments, variables, stdin) as child:
            try:
                self._tell_reaper(child.pid)
                return self._follow(child, listeners, self._clock() + (timeout or math.inf))
            finally:
                _signal_group(child.pid, signal.SIGKILL)
                self._tell_reaper(-child.pid)
                with self._changed:
                    self._groups.discard(child.pid)

    def _start(
        self, arguments: Sequence[str], variables: Mapping[bytes, bytes], stdin: str
    ) -> "subprocess.Popen[bytes]":
        with self._changed:
            self._starting += 1
        child = None
        try:
            child = _spawn(arguments, variables, stdin)
            return child
        finally:
            with self._changed:
                if child:
                    self._groups.add(child.pid)
                self._starting -= 1
                self._changed.notify_all()

    def _follow(
        self, child: "subprocess.Popen[bytes]", listeners: Sequence[Listener], deadline: float
    ) -> Ending:
        """Pass a child's stdout and stderr to the two listeners until it exits, and return how it ended.

        A child that still runs at the deadline, or when the run is stopping, gets SIGTERM and a grace period.
        """
        assert child.stdout and child.stderr
        stdout = child.stdout.fileno()
        pipes = _Pipes(dict(zip((stdout, child.stderr.fileno()), listeners, strict=True)), self._clock)
        pipes.read_until(lambda: child.poll() is not None or self._is_stopping.is_set(), deadline)
        is_still_running = child.returncode is None
        if is_still_running:
            _signal_group(child.pid, signal.SIGTERM)
            pipes.read_until(lambda: child.poll() is not None, self._clock() + _GRACE_SECONDS)
        else:
            # The pipes may still hold output, or be open in a process that the child started.
            pipes.read_until(
                lambda: not pipes.open or self._is_stopping.is_set(), self._clock() + _LINGER_SECONDS
            )
        is_cut_short = is_still_running or (bool(pipes.open) and self._is_stopping.is_set())
        return Ending(child.returncode or 0, is_cut_short, stdout in pipes.open)

    def _tell_reaper(self, number: int) -> None:
        assert self._reaper.stdin
        with suppress(BrokenPipeError):
            self._reaper.stdin.write(b"%d\n" % number)


class _Pipes:
    """Passes what arrives on each of a child's pipes to that pipe's listener."""

    def __init__(self, listeners: dict[int, Listener], clock: Callable[[], float]) -> None:
        self.open = listeners
        self._clock = clock
        self._poll = select.poll()
        for descriptor in listeners:
            self._poll.register(descriptor, select.POLLIN)

    def read_until(self, is_done: Callable[[], bool], deadline: float) -> None:
        # Once the pipes are closed, the exit is seldom more than a moment away.
        pause = 0.00005
        while not is_done() and self._clock() < deadline:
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


def _spawn(
    arguments: Sequence[str], variables: Mapping[bytes, bytes], stdin: str
) -> "subprocess.Popen[bytes]":
    """Start a program. As in a shell, an executable text file with no #! line is run by sh."""
    with open(stdin, "rb", buffering=0) as file:
        start: Callable[[Sequence[str]], subprocess.Popen[Any]] = partial(
            subprocess.Popen,
            bufsize=0,
            stdin=file,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=variables,
            start_new_session=True,
        )
        try:
            return start(arguments)
        except OSError as error:
            script = shutil.which(arguments[0])
            if error.errno != errno.ENOEXEC or script is None or _is_binary(script):
                raise
            return start(["/bin/sh", "--", script, *arguments[1:]])


def _is_binary(path: str) -> bool:
    with open(path, "rb") as file:
        return b"\0" in file.readline(256)


def _signal_group(group: int, number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(group, number)
