"""What a run is lent: threads or a cluster, memory, temporary files, and someone to hear of its progress."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from dataclasses import field, replace
from functools import partial
from typing import Any, Protocol, Self, TypeVar

from batchcli.core.budget import Budget
from batchcli.core.notes import HeldNotes, Reporter
from batchcli.core.record import record
from batchcli.core.tuning import Tuning

Item = TypeVar("Item")
Result = TypeVar("Result")


class Cluster(Protocol):
    slots: int  # how many tasks run at once
    task_memory: int

    def map(self, task: Callable[[Item, "Context"], Result], items: Iterable[Item]) -> Iterator[Result]: ...

    def check_sees(self, sizes: dict[str, int], way_out: str) -> None:
        """Refuses unless every worker finds these files, at these sizes."""


class TempSpace(Protocol):
    def new_path(self) -> str: ...

    def new_folder(self) -> str: ...


@record
class Context(Reporter):
    """Without an executor, the caller does the work."""

    budget: Budget
    scratch: TempSpace
    reporter: Reporter = field(default_factory=Reporter)
    executor: Executor | None = None
    cluster: Cluster | None = None

    @property
    def tuning(self) -> Tuning:
        return self.budget.tuning

    @property
    def threads(self) -> int:
        return self.budget.threads if self.executor else 1

    def chunk_size(self, width: int, times: int = 1) -> int:
        return min(times * self.tuning.chunk_size(width), self.budget.chunk_bytes)

    def note(self, message: str) -> None:
        self.reporter.note(message)

    def begin(self, stage: str, total: int | None, unit: str) -> None:
        self.reporter.begin(stage, total, unit)

    def advance(self, amount: int) -> None:
        self.reporter.advance(amount)

    def without_notes(self) -> Self:
        return replace(self, reporter=HeldNotes(self.reporter))

    def started(self, items: Iterator[Item]) -> Iterator[Item]:
        """The same items. The first is made in the background, and not kept."""
        if self.executor is None:
            return items
        first = [self.executor.submit(next, items)]

        def resumed() -> Iterator[Item]:
            yield first.pop().result()
            yield from items

        return resumed()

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
        ahead = 2 * self.threads if ahead is None else ahead
        most_bytes = most_bytes or 2 * self.threads * self.budget.chunk_bytes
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
        """`map` on the cluster, if there is one. A task's own context has just the thread that runs it."""
        if self.cluster:
            return self.cluster.map(task, items)
        alone = Context(self.budget, self.scratch)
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
