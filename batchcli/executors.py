"""Who runs the tasks: an executor, fed in order with a bounded number of tasks in flight."""

import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import pyarrow as pa

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Workers:
    """`count` workers behind an executor. Without one, the calling thread does the work."""

    count: int = 1
    executor: Executor | None = None

    def start(self, task: Callable[[], Result]) -> Callable[[], Result]:
        """Begins a task in the background if there is one, and returns what waits for its result."""
        return self.executor.submit(task).result if self.executor else task

    def map(self, task: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """Like the built-in `map`: results, and errors too, arrive in the order of `items`."""
        if self.executor is None:
            yield from map(task, items)
            return
        pending: deque[Future[Result]] = deque()
        try:
            for future in _submitted(self.executor, task, items):
                pending.append(future)
                if len(pending) > 2 * self.count:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            for future in pending:
                future.cancel()


def _submitted(
    executor: Executor, task: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[Future[Result]]:
    try:
        for item in items:
            yield executor.submit(task, item)
    except Exception as error:
        # It waits its turn, so that the first fault in a file is reported whatever the worker count.
        failed: Future[Result] = Future()
        failed.set_exception(error)
        yield failed


@contextmanager
def threads(count: int | None) -> Iterator[Workers]:
    """Threads, which suffice because NumPy and Arrow release the GIL. None runs once this exits."""
    count = available_cores() if count is None else count
    if count <= 1:
        yield Workers()
        return
    arrow_threads = pa.cpu_count()
    pool = ThreadPoolExecutor(count, thread_name_prefix="batchcli")
    try:
        pa.set_cpu_count(count)
        yield Workers(count, pool)
    finally:
        pool.shutdown(cancel_futures=True)
        pa.set_cpu_count(arrow_threads)


def available_cores() -> int:
    """The cores that this process may use, within a container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores
