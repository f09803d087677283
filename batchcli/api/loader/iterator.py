"""One pass of a loader."""

from collections.abc import Iterator
from typing import Any, NoReturn, Self

from batchcli.api.loader.state import Place
from batchcli.core.record import record


@record
class Started:
    batches: Iterator[Any]
    place: Place
    length: int | None


class DataLoaderIter:
    """As with torch's iterator, a batch that raises does not end it: the next call gives the next batch."""

    def __init__(self, loader: Any, started: Started | None) -> None:
        """Unless it is `started`, that happens at its first batch."""
        self._loader, self._started, self._is_new, self._failures = loader, started, True, 0

    @property
    def length(self) -> int | None:
        """While it is under way, if that is known."""
        return self._started.length if self._started and not self._started.place.is_over else None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if self._is_new:
            self._started = started = self._loader._current(self._started)
            self._batches, self._place, self._is_new = started.batches, started.place, False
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
        return (
            len(self._loader)
            if self._started is None or self._started.length is None
            else self._started.length
        )

    def __getstate__(self) -> NoReturn:
        raise NotImplementedError("an iterator can't be pickled; the loader's state_dict() can")
