"""What runs on a Dask worker, and how it travels there."""

import io
import pickle
from functools import cached_property
from typing import Any

import pyarrow as pa

from batchcli.core.budget import Budget
from batchcli.core.context import Context
from batchcli.core.errors import BatchcliError
from batchcli.core.messages import reason
from batchcli.core.paths import display_path
from batchcli.runtime.storage.files import size_of
from batchcli.runtime.storage.scratch import Scratch


class Shipped:
    """A task and its tuning, unpickled once on each worker. Between them it travels as our pickle, not Dask's."""

    def __init__(self, pickled: bytes) -> None:
        self._pickled = pickled

    def __reduce__(self) -> tuple[type["Shipped"], tuple[bytes]]:
        return Shipped, (self._pickled,)

    @cached_property
    def task(self) -> Any:
        return pickle.loads(self._pickled)


def pickled(value: object) -> bytes:
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, part: object) -> Any:
            # Arrow's own pickles rename the fields inside maps and fixed-size lists, which shards would show.
            if isinstance(part, pa.DataType) and "<" in str(part):
                return _type_in, (pa.schema([("", part)]).serialize().to_pybytes(),)
            return super().reducer_override(part)

    sink = io.BytesIO()
    Pickler(sink).dump(value)
    return sink.getvalue()


def _type_in(schema: bytes) -> pa.DataType:
    return pa.ipc.read_schema(pa.py_buffer(schema)).types[0]


_running_tasks: list[None] = []


def running_tasks() -> int:
    return len(_running_tasks)


def run_task(shipped: Shipped, item: bytes, memory: int) -> bytes:
    task, tuning = shipped.task
    budget = Budget(memory, tuning)
    budget.forget()
    _running_tasks.append(None)
    try:
        with Scratch(None) as scratch:
            outcome: tuple[Any, Exception | None] = task(pickle.loads(item), Context(budget, scratch)), None
    except BatchcliError as error:
        # Bad data is a result, which neither belongs in the worker's log nor is worth another try.
        outcome = None, type(error)(error.marked)
    finally:
        _running_tasks.pop()
    return pickled(outcome)


def first_unseen(sizes: dict[str, int]) -> str | None:
    """For a long list, of an even sample: this blocks the worker."""
    paths = list(sizes)
    for path in paths[:: len(paths) // 100 + 1]:
        try:
            if (size := size_of(path)) != sizes[path]:
                return (
                    f"can't see {display_path(path)}"
                    if size is None
                    else f"sees another file at {display_path(path)}"
                )
        except (OSError, BatchcliError) as error:
            return f"can't see {display_path(path)} ({reason(error)})"
    return None
