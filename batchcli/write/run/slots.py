"""Threads that each take the next item as soon as they are free, and results in the order of the items."""

import threading
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


class Slots(Generic[Item, Result]):
    """The threads fetch the items too, so that results leave while a stream is waiting for its next rows."""

    def __init__(self, count: int, task: Callable[[Item], Result], items: Iterator[Item]) -> None:
        self._count, self._task, self._items = count, task, items
        self._fetching, self._changed = threading.Lock(), threading.Condition()
        self._done: dict[int, Result | BaseException] = {}
        self._threads = self._taken = self._given = self._busy = 0
        self._is_closed = False

    def results(self) -> Iterator[Result]:
        """An error, of a task or of the items, is raised in its turn."""
        self._add_thread()
        while True:
            with self._changed:
                self._changed.wait_for(
                    lambda: self._given in self._done or (self._is_closed and self._given == self._taken)
                )
                if self._given not in self._done:
                    return
                result = self._done.pop(self._given)
                self._given += 1
                self._changed.notify_all()
            if isinstance(result, BaseException):
                self.wait()
                raise result
            yield result

    def close(self) -> None:
        """No other item is begun."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def wait(self) -> None:
        """Until the tasks under way have ended."""
        with self._changed:
            self._changed.wait_for(lambda: not self._busy)

    def wait_for_fetch(self, seconds: float = -1) -> bool:
        """Once it is closed: whether the threads have let go of the items."""
        if has_ended := self._fetching.acquire(timeout=seconds):
            self._fetching.release()
        return has_ended

    def _add_thread(self) -> None:
        self._threads += 1
        # It may be left waiting for a pipe.
        threading.Thread(target=self._work, name="batchcli-slot", daemon=True).start()

    def _work(self) -> None:
        while found := self._next():
            place, item = found
            result: Result | BaseException
            try:
                if isinstance(item, BaseException):
                    raise item
                result = self._task(item)
            except BaseException as error:
                result = error
                self.close()
            with self._changed:
                self._done[place] = result
                self._busy -= 1
                self._changed.notify_all()

    def _next(self) -> tuple[int, Item | BaseException] | None:
        with self._fetching:
            with self._changed:
                # Behind a slow task they go on, but not ahead of a slow reader, who may want no more.
                self._changed.wait_for(
                    lambda: (
                        self._is_closed or self._given not in self._done or len(self._done) <= 2 * self._count
                    )
                )
                if self._is_closed:
                    return None
            item: Item | BaseException
            try:
                item = next(self._items)
                if self._threads < self._count:
                    self._add_thread()
            except StopIteration:
                self.close()
                return None
            except BaseException as error:
                item = error
            with self._changed:
                if self._is_closed:
                    return None
                self._is_closed = isinstance(item, BaseException)
                self._taken, self._busy = self._taken + 1, self._busy + 1
                return self._taken - 1, item
