"""The resources of one run: threads or a cluster, a memory budget, temporary files, and a reporter."""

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
    """Workers on other machines, which run pickled tasks."""

    slots: int  # how many tasks run at once
    task_memory: int

    def map(self, task: Callable[[Item, "Context"], Result], items: Iterable[Item]) -> Iterator[Result]:
        """Yield the result of the task for each item, in order."""

    def check_sees(self, sizes: dict[str, int], way_out: str) -> None:
        """Raise an error that ends in `way_out` unless every worker finds these files, at these sizes."""


class TempSpace(Protocol):
    """Gives names for temporary files, which are removed when the run ends."""

    def new_path(self) -> str: ...

    def new_folder(self) -> str: ...


@record
class Context(Reporter):
    """The resources of one run. Without an executor, tasks run on the calling thread."""

    budget: Budget
    scratch: TempSpace
    reporter: Reporter = field(default_factory=Reporter)
    executor: Executor | None = None
    cluster: Cluster | None = None
    given_notes: set[str] = field(default_factory=set)  # of `note_once`

    @property
    def tuning(self) -> Tuning:
        return self.budget.tuning

    @property
    def threads(self) -> int:
        return self.budget.threads if self.executor else 1

    def chunk_size(self, width: int, times: int = 1) -> int:
        """Return how many bytes one task should read from a table with `width` columns, or `times` as many."""
        return min(times * self.tuning.chunk_size(width), self.budget.chunk_bytes)

    def note(self, message: str) -> None:
        self.reporter.note(message)

    def note_once(self, message: str) -> None:
        if message not in self.given_notes:
            self.given_notes.add(message)
            self.note(message)

    def begin(self, stage: str, total: int | None, unit: str) -> None:
        self.reporter.begin(stage, total, unit)

    def advance(self, amount: int) -> None:
        self.reporter.advance(amount)

    def without_notes(self) -> Self:
        """Return a context that reports progress only, for work whose notes have been given before."""
        return replace(self, reporter=HeldNotes(self.reporter))

    def started(self, items: Iterator[Item]) -> Iterator[Item]:
        """Return the same items, with the first one already being computed in the background."""
        if self.executor is None:
            return items
        # The future is popped from a list, so that nothing keeps the first item once it has been used.
        first = [self.executor.submit(next, items)]

        def resume() -> Iterator[Item]:
            yield first.pop().result()
            yield from items

        return resume()

    def map(
        self,
        task: Callable[[Item], Result],
        items: Iterable[Item],
        size_of: Callable[[Item], int] | None = None,
        most_bytes: int | None = None,
        ahead: int | None = None,
    ) -> Iterator[Result]:
        """Run a task for each item on the threads. As with the built-in `map`, results and errors come in order.

        At most `ahead` tasks wait behind the one whose result is next. With `size_of`, the tasks in flight stay
        within `most_bytes` together, and a larger one runs alone.
        """
        if self.executor is None:
            yield from map(task, items)
            return
        ahead = 2 * self.threads if ahead is None else ahead
        most_bytes = most_bytes or 2 * self.threads * self.budget.chunk_bytes
        pending: deque[tuple[Future[Result], int]] = deque()
        try:
            for call, size in _bind_calls(task, items, size_of):
                while pending and size + sum(pending_size for _, pending_size in pending) > most_bytes:
                    yield pending.popleft()[0].result()
                pending.append((self.executor.submit(call), size))
                # The call holds its item, which may be large and must be freed as soon as the task is done.
                del call
                if len(pending) > ahead or size > most_bytes:
                    yield pending.popleft()[0].result()
            while pending:
                yield pending.popleft()[0].result()
        finally:
            for future, _ in pending:
                future.cancel()

    def spread(self, task: Callable[[Item, "Context"], Result], items: Iterable[Item]) -> Iterator[Result]:
        """Like `map`, but on the cluster if there is one.

        Each task gets a context with only the thread that runs it.
        """
        if self.cluster:
            return self.cluster.map(task, items)
        alone = Context(self.budget, self.scratch)
        return self.map(lambda item: task(item, alone), items)


def _bind_calls(
    task: Callable[[Item], Result], items: Iterable[Item], size_of: Callable[[Item], int] | None
) -> Iterator[tuple[Callable[[], Result], int]]:
    """Yield the call for each item, with its size. An error in producing the items becomes a last call that raises."""

    def bind(item: Item) -> tuple[Callable[[], Result], int]:
        return partial(task, item), size_of(item) if size_of else 0

    try:
        # Unlike a loop, `map` keeps no reference to the last item.
        yield from map(bind, items)
    except Exception as error:
        # The error waits its turn, so that the first fault in a file is reported whatever the number of workers.
        yield partial(_raise, error), 0


def _raise(error: Exception) -> Any:
    raise error
