"""A loader's worker processes: the pool as the loader sees it, the worker's own loop, and the messages between them.

The loader sends `(turn, task)` over a socket pair, where `turn` numbers its passes. The worker answers with
`(turn, answer, position)`. The answer is a batch, `End` or a `Failure`, and the position is that of a stream.
"""

import importlib
import io
import multiprocessing
import os
import pickle
import random
import signal
import socket
import struct
import sys
import time
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import wait
from multiprocessing.reduction import ForkingPickler
from queue import Empty, SimpleQueue
from threading import Thread, current_thread
from typing import Any

import numpy as np

from batchcli.api.data.collate import Finish
from batchcli.api.data.nesting import is_tensor, view_as_array
from batchcli.api.loader.fetching import (
    End,
    KeyFetcher,
    Recipe,
    StreamFetcher,
    StreamPosition,
    StreamProgress,
)
from batchcli.core.errors import BatchcliError

# How long a worker that is no longer wanted may take to finish its batch.
_GRACE_SECONDS = 1.0
# How often each side looks whether the other is still alive.
_POLL_SECONDS = 0.5
# A larger array travels beside the pickle, uncopied.
_INLINE_BYTES = 32 << 10
_SIZE = struct.Struct("Q")
# One call receives a whole array, so that the thread need not win the interpreter back for each piece.
_WAIT_FOR_ALL = getattr(socket, "MSG_WAITALL", 0)
_HUNG_UP = object()

InitFn = Callable[[int], object] | None


class WorkerError(BatchcliError, RuntimeError):
    """A worker died or was too slow."""


class WorkerPool:
    """Worker processes, which end when the pool is closed or collected. They serve only the latest pass."""

    def __init__(
        self, context: Any, count: int, recipe: Recipe, init_fn: InitFn, seed: int, finish: Finish | None
    ) -> None:
        """Start `count` worker processes in a multiprocessing `context`, and a thread for each that receives
        its answers.
        """
        self.count = count
        self.turn = 0
        self._processes: list[Any] = []
        self._pipes: list[socket.socket] = []
        self._arrivals = SimpleQueue[tuple[int, Any, Any, Any]]()
        self._ready = [deque[tuple[Any, Any]]() for _ in range(count)]
        threads: list[Thread] = []
        self.close = weakref.finalize(self, _stop_workers, os.getpid(), self._processes, self._pipes, threads)
        try:
            instructions = [_Instructions((recipe, init_fn)) for _ in range(count)]
            for worker in range(count):
                self._start_worker(context, instructions[worker], worker, seed + worker)
            # Threads start only after the last fork, which they would make unsafe.
            for worker, pipe in enumerate(self._pipes):
                thread = Thread(
                    target=_collect_answers, args=(worker, pipe, finish, self._arrivals), daemon=True
                )
                thread.start()
                threads.append(thread)
                if instructions[worker].pickled:
                    self._send(worker, instructions[worker].pickled)
        except BaseException:
            self.close()
            raise

    def _start_worker(self, context: Any, instructions: "_Instructions", worker: int, seed: int) -> None:
        our_end, worker_end = socket.socketpair()
        self._pipes.append(our_end)
        with worker_end:
            our_end.settimeout(None)
            worker_end.settimeout(None)
            arguments = (worker_end, instructions, worker, self.count, seed)
            process = context.Process(target=_run_worker, args=arguments, daemon=True)
            process.start()
        self._processes.append(process)

    @property
    def is_open(self) -> bool:
        return self.close.alive

    def begin_turn(self) -> int:
        """Drop the answers to earlier passes, and return the number of the new one."""
        self.turn += 1
        for answers in self._ready:
            answers.clear()
        return self.turn

    def submit(self, worker: int, task: Any) -> None:
        self._send(worker, (self.turn, task))

    def _send(self, worker: int, message: object) -> None:
        pieces = _pack(message)
        # A dead worker is reported when its answer is awaited.
        with suppress(OSError):
            _send(self._pipes[worker], pieces)

    def await_answer(self, workers: Sequence[int], timeout: float) -> tuple[int, Any, StreamPosition | None]:
        """Return the first of these workers to have an answer, that answer, and the position of its stream."""
        deadline = time.monotonic() + (timeout or float("inf"))
        while True:
            for worker in workers:
                if self._ready[worker]:
                    return worker, *self._ready[worker].popleft()
            try:
                wait_seconds = max(0, min(_POLL_SECONDS, deadline - time.monotonic()))
                sender, turn, answer, position = self._arrivals.get(timeout=wait_seconds)
            except Empty:
                # A dead worker's socket may be held open by a process that the worker started.
                for process in self._processes:
                    if not process.is_alive():
                        raise self._explain_death(process) from None
                if time.monotonic() < deadline:
                    continue
                self.close()
                message = f"DataLoader timed out after {timeout} seconds, waiting for worker {workers[0]}"
                raise WorkerError(message) from None
            if answer is _HUNG_UP:
                raise self._explain_death(self._processes[sender])
            if turn is None:
                # The failure belongs to no pass, as when a worker could not start.
                self.close()
                raise answer.rebuild_exception()
            # An answer for an earlier, abandoned pass is dropped.
            if turn == self.turn:
                self._ready[sender].append((answer, position))

    def _explain_death(self, process: Any) -> WorkerError:
        """Close the pool, and return the error that says how this worker ended."""
        process.join(_GRACE_SECONDS)
        name = f"DataLoader worker {self._processes.index(process)} (pid {process.pid})"
        code = process.exitcode or 0
        self.close()
        if code >= 0:
            return WorkerError(f"{name} exited unexpectedly with code {code}; num_workers=0 may show why")
        cause = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
        hint = ", as when memory runs out" if cause == "SIGKILL" else ""
        return WorkerError(f"{name} was killed by {cause}{hint}")


def _collect_answers(
    worker: int, pipe: socket.socket, finish: Finish | None, arrivals: SimpleQueue[Any]
) -> None:
    """Run on a thread, so that a worker's batches are received and pinned while the caller trains."""
    try:
        with suppress(EOFError):
            while True:
                arrivals.put((worker, *_unpack_answer(_receive(pipe), finish, worker)))
    finally:
        arrivals.put((worker, None, _HUNG_UP, None))


def _unpack_answer(pieces: list[Any], finish: Finish | None, worker: int) -> tuple[int | None, Any, Any]:
    turn = None
    try:
        turn, answer, position = _unpack(pieces)
        if finish and answer is not End and not isinstance(answer, Failure):
            answer = finish(answer)
    except Exception as error:
        return turn, Failure(error, worker), None
    return turn, answer, position


def _stop_workers(
    owner: int, processes: list[Any], pipes: list[socket.socket], threads: list[Thread]
) -> None:
    # A forked process has a copy of every pool, and owns none.
    if os.getpid() != owner:
        return
    for pipe in pipes:
        with suppress(OSError):
            pipe.shutdown(socket.SHUT_RDWR)
    deadline = time.monotonic() + _GRACE_SECONDS
    for process in processes:
        process.join(max(0, deadline - time.monotonic()))
        if process.is_alive():
            process.kill()
            process.join()
    for thread in threads:
        if thread is not current_thread():
            thread.join(_GRACE_SECONDS)
    for pipe in pipes:
        pipe.close()


class Prefetcher:
    """The batches of one pass through a pool. The workers take turns, each up to `ahead` batches before the caller."""

    def __init__(
        self,
        pool: WorkerPool,
        tasks: Iterator[Any],
        stream: StreamProgress,
        *,
        ahead: int,
        timeout: float,
        keeps_pool: bool,
        in_order: bool,
    ) -> None:
        self._pool = pool
        self._tasks = tasks
        self._stream = stream
        self._timeout = timeout
        self._keeps_pool = keeps_pool
        self._in_order = in_order
        self._turn = pool.begin_turn()
        self._awaited = deque[int]()
        for number in range(ahead * pool.count):
            self._submit_next_task((stream.next_worker + number) % pool.count, is_first=number < pool.count)

    def __iter__(self) -> "Prefetcher":
        return self

    def _submit_next_task(self, worker: int, is_first: bool = False) -> None:
        task = next(self._tasks, End)
        if task is End:
            return
        # A stream has no keys, so its first task of a pass carries the position to start from.
        if is_first and self._stream.positions:
            task = self._stream.positions[worker]
        self._pool.submit(worker, task)
        self._awaited.append(worker)

    def __next__(self) -> Any:
        while self._awaited:
            if not self._pool.is_open or self._pool.turn != self._turn:
                raise WorkerError(
                    "this iterator's workers have failed, or serve a newer iterator of the loader"
                )
            acceptable_workers = [self._awaited[0]] if self._in_order else self._awaited
            worker, answer, position = self._pool.await_answer(acceptable_workers, self._timeout)
            self._awaited.remove(worker)
            if position:
                self._stream.positions[worker] = position
                self._stream.next_worker = (worker + 1) % self._pool.count
            if answer is End:
                continue
            self._submit_next_task(worker)
            if not self._awaited and not self._keeps_pool:
                self._pool.close()
            if isinstance(answer, Failure):
                raise answer.rebuild_exception()
            return answer
        if not self._keeps_pool:
            self._pool.close()
        raise StopIteration


class Failure:
    """An exception on its way from a worker to the loader."""

    def __init__(self, error: BaseException, worker: int) -> None:
        self._summary = f"{type(error).__name__}: {error}"
        self._trace = f"In DataLoader worker {worker}:\n{''.join(traceback.format_exception(error)).rstrip()}"
        self._pickled = b""
        # Where Dask is imported, tracebacks pickle too, and their frames would keep the loader's workers alive.
        error.__traceback__ = error.__cause__ = error.__context__ = None
        with suppress(Exception):
            self._pickled = pickle.dumps(error)

    def rebuild_exception(self) -> BaseException:
        """Return the exception with the worker's traceback, or a RuntimeError if it could not be pickled."""
        try:
            error: BaseException = pickle.loads(self._pickled)
        except Exception:
            error = RuntimeError(self._summary)
        if error.args == (str(error),):
            error.args = (f"{error}\n\n{self._trace}",)
        if self._trace not in str(error):
            error.add_note(self._trace)
        return error


class _Instructions:
    """A worker's recipe and `worker_init_fn`. Under fork they are inherited; otherwise they follow over the socket.

    Sent as a process's arguments, a large dataset would block the loader for ever if that process died first.
    """

    def __init__(self, contents: tuple[Recipe, InitFn] | None = None) -> None:
        self.contents = contents
        self.pickled = b""

    def __reduce__(self) -> tuple[type["_Instructions"], tuple[()]]:
        # Locks and shared values can be pickled only now, while the process is being started.
        self.pickled = bytes(ForkingPickler.dumps(self.contents))
        return _Instructions, ()


@dataclass(frozen=True)
class WorkerInfo:
    id: int
    num_workers: int
    seed: int
    dataset: Any


_worker_info: WorkerInfo | None = None


def get_worker_info() -> Any:
    """Return this worker's `id`, `num_workers`, `seed` and own copy of the `dataset`, or None outside a worker.

    It also answers in a worker of torch's loader.

    >>> get_worker_info() is None
    True
    """
    torch_data = sys.modules.get("torch.utils.data")
    return _worker_info or (torch_data.get_worker_info() if torch_data else None)


def _share_info_with_torch(info: WorkerInfo | None) -> None:
    """Make torch's `get_worker_info` give `info`, or every worker would repeat a stream that asks it for a share.

    torch has no public way to do that.
    """
    if torch_worker := sys.modules.get("torch.utils.data._utils.worker"):
        torch_worker._worker_info = info  # type: ignore[attr-defined]


@contextmanager
def hide_worker_from_torch() -> Iterator[None]:
    """Keep torch from collating into shared memory, which our workers don't use and containers have little of."""
    if _worker_info is None:
        yield
        return
    _share_info_with_torch(None)
    try:
        yield
    finally:
        _share_info_with_torch(_worker_info)


def _run_worker(pipe: socket.socket, instructions: _Instructions, worker: int, count: int, seed: int) -> None:
    # Ctrl-C reaches the whole process group, and is for the loader's process to act on.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    inbox = _Inbox(pipe)
    with pipe, suppress(EOFError, ConnectionError):
        try:
            recipe, init_fn = instructions.contents or pickle.loads(inbox.take())
            _set_up_worker(WorkerInfo(worker, count, seed, recipe.dataset))
            if init_fn:
                init_fn(worker)
        except Exception as error:
            # A failure to start belongs to no turn.
            _send(pipe, _pack((None, Failure(error, worker), None)))
            return
        _answer_tasks(pipe, inbox, recipe, worker)


def _set_up_worker(info: WorkerInfo) -> None:
    global _worker_info
    _worker_info = info
    _share_info_with_torch(info)
    random.seed(info.seed)
    # With the same seed, NumPy's stream would be the same as that of `random`.
    np.random.seed(np.random.SeedSequence(info.seed).generate_state(4))
    if torch := sys.modules.get("torch"):
        torch.manual_seed(info.seed)
        # torch's thread pool does not survive a fork, and the workers use the cores already.
        torch.set_num_threads(1)


def _answer_tasks(pipe: socket.socket, inbox: "_Inbox", recipe: Recipe, worker: int) -> None:
    """Run a worker's loop: fetch each task's batch and send it back. Tasks of an abandoned pass are skipped."""
    fetcher: KeyFetcher | StreamFetcher | None = None
    fetcher_turn = None
    while True:
        turn, task = inbox.take()
        if turn != inbox.latest_turn:
            continue
        try:
            if fetcher is None or turn != fetcher_turn:
                fetcher = (
                    StreamFetcher(recipe, task, StreamProgress([]))
                    if recipe.is_stream
                    else KeyFetcher(recipe)
                )
                fetcher_turn = turn
            batch = fetcher.fetch(task)
            position = fetcher.get_position() if isinstance(fetcher, StreamFetcher) else None
            answer = _pack((turn, batch, position))
        except Exception as error:
            answer = _pack((turn, Failure(error, worker), None))
        _send(pipe, answer)


class _Inbox:
    """Receives a worker's tasks on a thread, which also ends the process once the loader is closed or dead."""

    def __init__(self, pipe: socket.socket) -> None:
        self.latest_turn = None
        self._tasks = SimpleQueue[Any]()
        self._is_closed = False
        Thread(target=self._listen, args=(pipe, os.getppid()), daemon=True).start()

    def take(self) -> Any:
        task = self._tasks.get()
        if self._is_closed:
            raise EOFError
        return task

    def _listen(self, pipe: socket.socket, parent: int) -> None:
        loader: Any = multiprocessing.parent_process()
        try:
            # A forked process may hold the loader's ends of both the pipe and the sentinel, so the parent is watched.
            while os.getppid() == parent:
                ready = wait([pipe, loader.sentinel], _POLL_SECONDS)
                if loader.sentinel in ready:
                    break
                if ready:
                    task = _unpack(_receive(pipe))
                    self.latest_turn = task[0] if isinstance(task, tuple) else None
                    self._tasks.put(task)
        except (EOFError, OSError, ValueError):
            pass
        finally:
            self._is_closed = True
            self._tasks.put(None)
            time.sleep(_GRACE_SECONDS)
            os._exit(1)


class _TensorPickler(pickle.Pickler):
    """Pickles a tensor as an array. torch's own way is slow, and sends all of the storage behind a view."""

    def reducer_override(self, value: Any) -> Any:
        array = view_as_array(value) if is_tensor(value) and not vars(value) else None
        return NotImplemented if array is None else (_rebuild_tensor, (array,))


def _rebuild_tensor(array: Any) -> Any:
    return importlib.import_module("torch").from_numpy(array)


def _pack(message: object) -> list[Any]:
    """Return the pieces to send: a header of sizes followed by the pickle, and then each large array's memory."""
    large_buffers: list[memoryview] = []

    def keep_inline(buffer: pickle.PickleBuffer) -> bool:
        data = buffer.raw()
        if len(data) >= _INLINE_BYTES:
            large_buffers.append(data)
        return len(data) < _INLINE_BYTES

    stream = io.BytesIO()
    _TensorPickler(stream, 5, buffer_callback=keep_inline).dump(message)
    sizes = [stream.tell(), *map(len, large_buffers)]
    return [struct.pack(f"{len(sizes) + 1}Q", len(sizes), *sizes) + stream.getbuffer(), *large_buffers]


def _unpack(pieces: list[Any]) -> Any:
    return pickle.loads(pieces[0], buffers=pieces[1:])


def _send(pipe: socket.socket, pieces: list[Any]) -> None:
    for piece in pieces:
        pipe.sendall(piece)


def _receive(pipe: socket.socket) -> list[Any]:
    """Return the pieces of one message. Raises EOFError once the other side is gone."""
    (count,) = _SIZE.unpack(_read_exactly(pipe, _SIZE.size))
    sizes = _SIZE.iter_unpack(_read_exactly(pipe, count * _SIZE.size))
    return [_read_exactly(pipe, size) for (size,) in sizes]


def _read_exactly(pipe: socket.socket, size: int) -> Any:
    data = np.empty(size, np.uint8)
    rest = data.data
    while rest:
        try:
            count = pipe.recv_into(rest, 0, _WAIT_FOR_ALL)
        except OSError as error:
            raise EOFError from error
        if not count:
            raise EOFError
        rest = rest[count:]
    return data.data
