"""A loader's worker processes, seen from the loader."""

import os
import signal
import socket
import time
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from threading import Thread, current_thread
from typing import Any

from batchcli.api.data.outputs import Finish
from batchcli.api.loader import channel
from batchcli.api.loader.fetching import End, Recipe
from batchcli.api.loader.worker import GRACE_SECONDS, Failure, InitFn, Parcel, work
from batchcli.core.errors import BatchcliError

_LOOK_SECONDS = 0.5
_HUNG_UP = object()


class WorkerError(BatchcliError, RuntimeError):
    """A worker died or was too slow."""


class WorkerPool:
    """The processes end when it is closed or collected. It serves one pass at a time: that of the latest `turn`."""

    def __init__(
        self, context: Any, count: int, recipe: Recipe, init_fn: InitFn, seed: int, finish: Finish | None
    ) -> None:
        self.count, self.turn = count, 0
        self._processes: list[Any] = []
        self._pipes: list[socket.socket] = []
        self._arrivals = SimpleQueue[tuple[int, Any, Any]]()
        self._ready = [deque[Any]() for _ in range(count)]
        threads: list[Thread] = []
        self.close = weakref.finalize(self, _stop, os.getpid(), self._processes, self._pipes, threads)
        try:
            parcels = [Parcel((recipe, init_fn)) for _ in range(count)]
            for id, parcel in enumerate(parcels):
                ours, theirs = socket.socketpair()
                self._pipes.append(ours)
                with theirs:
                    for end in (ours, theirs):
                        end.settimeout(None)
                    arguments = (theirs, parcel, id, count, seed + id)
                    process = context.Process(target=work, args=arguments, daemon=True)
                    process.start()
                self._processes.append(process)
            # Only after the last fork, which threads make unsafe.
            for id, pipe in enumerate(self._pipes):
                thread = Thread(target=_receive, args=(id, pipe, finish, self._arrivals), daemon=True)
                thread.start()
                threads.append(thread)
                if parcels[id].pickled:
                    self._send(id, parcels[id].pickled)
        except BaseException:
            self.close()
            raise

    def begin(self) -> int:
        self.turn += 1
        for answers in self._ready:
            answers.clear()
        return self.turn

    def ask(self, worker: int, keys: Any) -> None:
        self._send(worker, (self.turn, keys))

    def _send(self, worker: int, message: object) -> None:
        pieces = channel.packed(message)
        # A dead worker is reported when an answer is awaited.
        with suppress(OSError):
            channel.send(self._pipes[worker], pieces)

    def answer(self, workers: Sequence[int], timeout: float) -> tuple[int, Any]:
        """The first of these workers to have one, and its next batch or Failure."""
        deadline = time.monotonic() + (timeout or float("inf"))
        while (worker := next((it for it in workers if self._ready[it]), None)) is None:
            patience = max(0, min(_LOOK_SECONDS, deadline - time.monotonic()))
            try:
                sender, turn, answer = self._arrivals.get(timeout=patience)
            except Empty:
                # A process that the worker started may keep its socket open.
                for process in (it for it in self._processes if not it.is_alive()):
                    raise self._death_of(process) from None
                if time.monotonic() < deadline:
                    continue
                self.close()
                message = f"DataLoader timed out after {timeout} seconds, waiting for worker {workers[0]}"
                raise WorkerError(message) from None
            if answer is _HUNG_UP:
                raise self._death_of(self._processes[sender])
            if turn is None:
                self.close()
                raise answer.exception()
            if turn == self.turn:
                self._ready[sender].append(answer)
        return worker, self._ready[worker].popleft()

    def _death_of(self, process: Any) -> WorkerError:
        process.join(GRACE_SECONDS)
        who = f"DataLoader worker {self._processes.index(process)} (pid {process.pid})"
        code = process.exitcode or 0
        self.close()
        if code >= 0:
            return WorkerError(f"{who} exited unexpectedly with code {code}; num_workers=0 may show why")
        name = next((it.name for it in signal.Signals if it == -code), f"signal {-code}")
        hint = ", as when memory runs out" if name == "SIGKILL" else ""
        return WorkerError(f"{who} was killed by {name}{hint}")


def _receive(worker: int, pipe: socket.socket, finish: Finish | None, arrivals: SimpleQueue[Any]) -> None:
    """On a thread, so that batches are taken in and pinned while the caller trains."""
    try:
        with suppress(EOFError):
            while True:
                arrivals.put((worker, *_finished(channel.receive(pipe), finish, worker)))
    finally:
        arrivals.put((worker, None, _HUNG_UP))


def _finished(pieces: list[Any], finish: Finish | None, worker: int) -> tuple[int | None, Any]:
    turn = None
    try:
        turn, answer = channel.unpacked(pieces)
        is_batch = answer is not End and not isinstance(answer, Failure)
        return turn, finish(answer) if finish and is_batch else answer
    except Exception as error:
        return turn, Failure(error, worker)


def _stop(owner: int, processes: list[Any], pipes: list[socket.socket], threads: list[Thread]) -> None:
    # A forked process has a copy of every pool, and owns none.
    if os.getpid() != owner:
        return
    for pipe in pipes:
        with suppress(OSError):
            pipe.shutdown(socket.SHUT_RDWR)
    deadline = time.monotonic() + GRACE_SECONDS
    for process in processes:
        process.join(max(0, deadline - time.monotonic()))
        if process.is_alive():
            process.kill()
            process.join()
    for thread in threads:
        if thread is not current_thread():
            thread.join(GRACE_SECONDS)
    for pipe in pipes:
        pipe.close()


class Prefetched:
    """One pass through a pool. The workers take turns, each at most `ahead` batches in front of the caller."""

    def __init__(
        self,
        pool: WorkerPool,
        tasks: Iterator[Any],
        ahead: int,
        timeout: float,
        keeps_pool: bool,
        in_order: bool,
    ) -> None:
        self._pool, self._tasks, self._timeout, self._keeps_pool = pool, tasks, timeout, keeps_pool
        self._turn, self._in_order = pool.begin(), in_order
        self._awaited = deque[int]()
        for nth in range(ahead * pool.count):
            self._ask(nth % pool.count)

    def __iter__(self) -> "Prefetched":
        return self

    def _ask(self, worker: int) -> None:
        if (keys := next(self._tasks, End)) is not End:
            self._pool.ask(worker, keys)
            self._awaited.append(worker)

    def __next__(self) -> Any:
        while self._awaited:
            if not self._pool.close.alive or self._pool.turn != self._turn:
                raise WorkerError(
                    "this iterator's workers have failed, or serve a newer iterator of the loader"
                )
            worker, answer = self._pool.answer(
                [self._awaited[0]] if self._in_order else self._awaited, self._timeout
            )
            self._awaited.remove(worker)
            if answer is End:
                continue
            self._ask(worker)
            if not self._awaited and not self._keeps_pool:
                self._pool.close()
            if isinstance(answer, Failure):
                raise answer.exception()
            return answer
        if not self._keeps_pool:
            self._pool.close()
        raise StopIteration
