"""Who runs the tasks: an executor, fed in order with a bounded number of tasks in flight."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import field
from functools import partial
from typing import Any, Protocol, TypeVar

import pyarrow as pa

from batchcli.core.budget import Budget
from batchcli.core.record import record
from batchcli.runtime.machine import available_cores, available_memory

Item = TypeVar("Item")
Result = TypeVar("Result")


class Cluster(Protocol):
    slots: int  # how many tasks run at once
    task_memory: int

    def map(self, task: Callable[[Item, "Context"], Result], items: Iterable[Item]) -> Iterator[Result]: ...

    def check_sees(self, sizes: dict[str, int], way_out: str) -> None:
        """Refuses unless every worker finds these files, at these sizes."""


def default_memory_limit() -> int:
    return available_memory() // 2


@record
class Context:
    """`count` threads behind an executor, and their memory. Without an executor, the caller does the work."""

    count: int = 1
    executor: Executor | None = None
    budget: Budget = field(default_factory=lambda: Budget(default_memory_limit()))
    cluster: Cluster | None = None

    def start(self, task: Callable[[], Result]) -> Callable[[], Result]:
        """Begins a task in the background if there is one, and returns what waits for its result."""
        return self.executor.submit(task).result if self.executor else task

    def map(
        self,
        task: Callable[[Item], Result],
        items: Iterable[Item],
        size_of: Callable[[Item], int] | None = None,
        most_bytes: int | None = None,
        ahead: int | None = None,
    ) -> Iterator[Result]:
        """Like the built-in `map`: results, and errors too, arrive in the order of `items`.

        At most `ahead` tasks wait behind the one whose result is next. With `size_of`, those in flight stay
        within `most_bytes`, and a larger one runs alone.
        """
        if self.executor is None:
            yield from map(task, items)
            return
        ahead = 2 * self.count if ahead is None else ahead
        most_bytes = most_bytes or 2 * self.count * self.budget.chunk_bytes
        pending: deque[tuple[Future[Result], int]] = deque()
        try:
            for call, size in _calls(task, items, size_of):
                while pending and size + sum(it for _, it in pending) > most_bytes:
                    yield pending.popleft()[0].result()
                pending.append((self.executor.submit(call), size))
                # Neither this nor the executor may hold on to a large item.
                del call
                if len(pending) > ahead or size > most_bytes:
                    yield pending.popleft()[0].result()
            while pending:
                yield pending.popleft()[0].result()
        finally:
            for future, _ in pending:
                future.cancel()

    def spread(self, task: Callable[[Item, "Context"], Result], items: Iterable[Item]) -> Iterator[Result]:
        """`map` on the cluster, if there is one. A task gets workers of its own: just the thread that runs it."""
        if self.cluster:
            return self.cluster.map(task, items)
        alone = Context(budget=self.budget)
        return self.map(lambda item: task(item, alone), items)


def _calls(
    task: Callable[[Item], Result], items: Iterable[Item], size_of: Callable[[Item], int] | None
) -> Iterator[tuple[Callable[[], Result], int]]:
    try:
        yield from map(lambda item: (partial(task, item), size_of(item) if size_of else 0), items)  # noqa: C417
    except Exception as error:
        # It waits its turn, so that the first fault in a file is reported whatever the worker count.
        yield partial(_raise, error), 0


def _raise(error: Exception) -> Any:
    raise error


@contextmanager
def threads(count: int | None, memory_limit: int | None = None) -> Iterator[Context]:
    """Threads, which suffice because NumPy and Arrow release the GIL. None runs once this exits."""
    limit = default_memory_limit() if memory_limit is None else memory_limit
    budget = Budget(limit, available_cores() if count is None else count)
    if budget.threads == 1:
        yield Context(budget=budget)
        return
    arrow_threads = pa.cpu_count()
    pool = ThreadPoolExecutor(budget.threads, thread_name_prefix="batchcli")
    try:
        pa.set_cpu_count(budget.threads)
        yield Context(budget.threads, pool, budget)
    finally:
        pool.shutdown(cancel_futures=True)
        pa.set_cpu_count(arrow_threads)
