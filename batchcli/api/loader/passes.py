"""The iterator that a loader returns."""

from collections.abc import Iterator
from typing import Any

from batchcli.api.data.forms import Finish
from batchcli.api.loader.epochs import Place
from batchcli.api.loader.fetching import End, Fetcher


class Pass:
    """As with torch's iterator, a batch that raises does not end it: the next call gives the next batch."""

    def __init__(self, batches: Iterator[Any], place: Place, length: int | None, loader: Any) -> None:
        self._batches, self._place, self._length, self._loader = batches, place, length, loader
        self._failures = 0

    def __iter__(self) -> "Pass":
        return self

    def __next__(self) -> Any:
        try:
            batch = next(self._batches)
        except StopIteration:
            self._place.is_over = True
            raise
        except Exception:
            # Counted only if the caller goes on, so that a state saved now tries this batch again.
            self._failures += 1
            raise
        self._place.batch += 1 + self._failures
        self._failures = 0
        return batch

    def __len__(self) -> int:
        return len(self._loader) if self._length is None else self._length


class InProcess:
    """Batches made when they are asked for, by the caller's own thread."""

    def __init__(self, fetch: Fetcher, tasks: Iterator[Any], finish: Finish | None) -> None:
        self._fetch, self._tasks, self._finish = fetch, tasks, finish

    def __iter__(self) -> "InProcess":
        return self

    def __next__(self) -> Any:
        batch = self._fetch(next(self._tasks))
        if batch is End:
            raise StopIteration
        return self._finish(batch) if self._finish else batch
