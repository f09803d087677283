"""What runs inside a worker process."""

import multiprocessing
import os
import pickle
import random
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import wait
from multiprocessing.reduction import ForkingPickler
from queue import SimpleQueue
from typing import Any

import numpy as np

from batchcli.api.loader import channel
from batchcli.api.loader.fetching import Fetcher, Recipe

# How long a worker that is no longer wanted may take to finish its batch.
GRACE_SECONDS = 1.0

InitFn = Callable[[int], object] | None


@dataclass(frozen=True)
class WorkerInfo:
    id: int
    num_workers: int
    seed: int
    dataset: Any


_info: WorkerInfo | None = None


def get_worker_info() -> Any:
    """In a worker, ours or torch's: its `id`, `num_workers`, `seed` and own copy of the `dataset`. Otherwise None.

    >>> get_worker_info() is None
    True
    """
    theirs = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", None)
    return _info or (theirs() if theirs else None)


class Parcel:
    """A worker's instructions. Under fork they are inherited; otherwise they follow over the socket.

    Sent as a process's arguments, a large dataset would block the loader for ever if that process died first.
    """

    def __init__(self, contents: tuple[Recipe, InitFn] | None = None) -> None:
        self.contents, self.pickled = contents, b""

    def __reduce__(self) -> tuple[type["Parcel"], tuple[()]]:
        # Locks and shared values can be pickled only now, while the process is being started.
        self.pickled = bytes(ForkingPickler.dumps(self.contents))
        return Parcel, ()


class Failure:
    """An exception on its way to the loader."""

    def __init__(self, error: BaseException, worker: int) -> None:
        self._summary = f"{type(error).__name__}: {error}"
        self._trace = f"In DataLoader worker {worker}:\n{''.join(traceback.format_exception(error)).rstrip()}"
        self._pickled = b""
        # Where Dask is imported, tracebacks pickle too, and their frames would keep the loader's workers alive.
        error.__traceback__ = error.__cause__ = error.__context__ = None
        with suppress(Exception):
            self._pickled = pickle.dumps(error)

    def exception(self) -> BaseException:
        try:
            error: BaseException = pickle.loads(self._pickled)
        except Exception:
            error = RuntimeError(self._summary)
        if error.args == (str(error),):
            error.args = (f"{error}\n\n{self._trace}",)
        if self._trace not in str(error):
            error.add_note(self._trace)
        return error


def work(pipe: socket.socket, parcel: Parcel, id: int, count: int, seed: int) -> None:
    """Answers each `(pass, keys)` with `(pass, batch)`. A failure to start is sent with None for the pass."""
    # Ctrl-C reaches the whole process group, and is for the loader's process to act on.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    inbox = _Inbox(pipe)
    with pipe, suppress(EOFError, ConnectionError):
        try:
            recipe, init_fn = parcel.contents or pickle.loads(inbox.take())
            _become(WorkerInfo(id, count, seed, recipe.dataset))
            if init_fn:
                init_fn(id)
        except Exception as error:
            channel.send(pipe, channel.packed((None, Failure(error, id))))
            return
        _serve(pipe, inbox, recipe, id)


def _serve(pipe: socket.socket, inbox: "_Inbox", recipe: Recipe, id: int) -> None:
    current, fetch = None, None
    while True:
        turn, keys = inbox.take()
        if turn != inbox.latest_turn:
            continue
        try:
            if turn != current or fetch is None:
                current, fetch = turn, Fetcher(recipe, recipe.gatherer())
            answer = channel.packed((turn, fetch(keys)))
        except Exception as error:
            answer = channel.packed((turn, Failure(error, id)))
        channel.send(pipe, answer)


def _become(info: WorkerInfo) -> None:
    global _info
    _info = info
    random.seed(info.seed)
    # An array of its own making, or NumPy's stream would be the same as that of `random`.
    np.random.seed(np.random.SeedSequence(info.seed).generate_state(4))
    if torch := sys.modules.get("torch"):
        torch.manual_seed(info.seed)
        # Its thread pool does not survive a fork, and the workers use the cores already.
        torch.set_num_threads(1)
    if theirs := sys.modules.get("torch.utils.data._utils.worker"):
        # A stream that asks torch for its share would otherwise be repeated by every worker.
        theirs._worker_info = info  # type: ignore[attr-defined]


class _Inbox:
    """Takes in tasks on a thread, which also ends the process once the loader is closed or dead."""

    def __init__(self, pipe: socket.socket) -> None:
        self.latest_turn = None
        self._tasks = SimpleQueue[Any]()
        self._is_closed = False
        threading.Thread(target=self._listen, args=(pipe, os.getppid()), daemon=True).start()

    def take(self) -> Any:
        task = self._tasks.get()
        if self._is_closed:
            raise EOFError
        return task

    def _listen(self, pipe: socket.socket, parent: int) -> None:
        loader: Any = multiprocessing.parent_process()
        try:
            # A forked process may hold the loader's ends of both open, so the parent is watched as well.
            while os.getppid() == parent:
                if loader.sentinel in (ready := wait([pipe, loader.sentinel], 0.5)):
                    break
                if ready:
                    task = channel.unpacked(channel.receive(pipe))
                    self.latest_turn = task[0] if isinstance(task, tuple) else None
                    self._tasks.put(task)
        except (EOFError, OSError, ValueError):
            pass
        finally:
            self._is_closed = True
            self._tasks.put(None)
            time.sleep(GRACE_SECONDS)
            os._exit(1)
