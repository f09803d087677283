"""Runs tasks on a Dask cluster. Only tasks and their small results travel through Dask; rows never do."""

import io
import logging
import pickle
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from typing import Any, TypeVar

import pyarrow as pa

from batchcli.core.budget import Budget
from batchcli.core.context import Context
from batchcli.core.errors import BatchcliError, ClusterError, OptionError
from batchcli.core.messages import counted, flag, format_bytes, missing_extra, reason
from batchcli.core.paths import display_path
from batchcli.core.prices import BASELINE, DASK_LIBRARY
from batchcli.core.version import VERSION
from batchcli.runtime.options import LOCAL_CLUSTER, RunOptions
from batchcli.runtime.storage.files import size_of
from batchcli.runtime.storage.scratch import Scratch

# How long a cluster may be without workers, as when its only one is restarted.
WORKERLESS_SECONDS = 30
_LEAST_LOCAL_WORKER_BYTES = 512 << 20
_POLL_SECONDS = 0.1
_CHECKED_PATHS = 100
_LOOPBACK = "127.0.0.1"
_SETTINGS = {
    "distributed.admin.large-graph-warning-threshold": "1TB",
    # The default makes every large allocation a system call.
    "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None,
}

Item = TypeVar("Item")
Result = TypeVar("Result")


@contextmanager
def connect(run: RunOptions, make_folder: Callable[[], str]) -> Iterator["DaskCluster"]:
    """Yield the cluster that --cluster names. A local one is started, with its files in a new folder, and stopped."""
    try:
        import dask
        import distributed
    except ImportError:
        raise OptionError(missing_extra(flag("--cluster"), "distributed", "cluster")) from None
    address = run.cluster or ""
    memory_limit = run.memory_bytes()
    with ExitStack() as cleanup:
        cleanup.enter_context(dask.config.set(_SETTINGS))
        cleanup.enter_context(_silence_dask())
        target: Any = address.rstrip("/")
        if address == LOCAL_CLUSTER:
            workers = run.num_workers or run.cores()
            memory_limit = memory_limit or max(
                run.default_memory() // (workers + 1), _LEAST_LOCAL_WORKER_BYTES
            )
            target = cleanup.enter_context(_start_local_cluster(workers, make_folder()))
        try:
            client = distributed.Client(target, timeout=run.tuning.connect_seconds, set_as_default=False)
        except (OSError, ValueError) as error:
            raise ClusterError(
                f"can't reach a Dask scheduler at {address}; start one with 'dask scheduler'"
            ) from error
        cleanup.callback(client.close, run.tuning.connect_seconds)
        cluster = DaskCluster(client, run, memory_limit)
        cleanup.callback(cluster.wait_for_running_tasks)
        yield cluster


def _start_local_cluster(workers: int, folder: str) -> Any:
    """Start worker processes that listen on the loopback address only."""
    import distributed

    try:
        return distributed.LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            memory_limit=0,
            host=_LOOPBACK,
            protocol="tcp://",
            dashboard_address=f"{_LOOPBACK}:0",
            scheduler_kwargs={"dashboard": False},
            local_directory=folder,
            silence_logs=logging.CRITICAL,
        )
    except RuntimeError as error:
        raise ClusterError(
            "the local cluster did not start; a script must start it under if __name__ == '__main__'"
        ) from error


@contextmanager
def _silence_dask() -> Iterator[None]:
    """Hide Dask's logs and warnings. The faults that matter reach the user as batchcli's own errors."""
    logger = logging.getLogger("distributed")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="distributed")
            yield
    finally:
        logger.setLevel(level)


class DaskCluster:
    """The `Cluster` of a run's context, on a connected Dask client."""

    def __init__(self, client: Any, run: RunOptions, memory_limit: int | None) -> None:
        self._client = client
        self._run = run
        self._in_flight: set[Any] = set()
        with self._translate_errors():
            self._wait_for_a_worker(run.tuning.connect_seconds)
            workers = client.scheduler_info(n_workers=-1)["workers"].values()
            self._check_versions()
        self.slots = sum(worker["nthreads"] for worker in workers)
        self.task_memory = min(self._memory_per_task(worker, memory_limit) for worker in workers)

    def _memory_per_task(self, worker: dict[str, Any], memory_limit: int | None) -> int:
        """Return the memory limit for each of a worker's threads, which share the memory of its libraries."""
        threads = worker["nthreads"]
        if memory_limit is None:
            memory_limit = (
                worker["memory_limit"] // 2 if worker["memory_limit"] else self._run.default_memory()
            )
        share: int = BASELINE + (memory_limit - BASELINE - DASK_LIBRARY) // threads
        try:
            Budget(share, self._run.tuning)
        except OptionError:
            least = Budget(1 << 40, self._run.tuning).limit_for(0) - BASELINE
            enough = BASELINE + DASK_LIBRARY + least * threads
            raise OptionError(
                f"{format_bytes(memory_limit)} is too little for a Dask worker with {counted(threads, 'thread')}; "
                f"{flag('--memory-limit', format_bytes(enough))} would do"
            ) from None
        return share

    def _check_versions(self) -> None:
        """Refuse a worker whose batchcli or pyarrow differs from ours, because it could write other bytes."""

        # An inner function is pickled whole, so it also runs on a worker that can't import this module.
        def describe_versions() -> str:
            try:
                return " and ".join(
                    f"{name} {__import__(name).__version__}" for name in ("batchcli", "pyarrow")
                )
            except (ImportError, AttributeError):
                return "no batchcli"

        ours = f"batchcli {VERSION} and pyarrow {pa.__version__}"
        for worker, theirs in self._client.run(describe_versions).items():
            if theirs != ours:
                raise ClusterError(
                    f"the Dask worker at {worker} has {theirs}; install {ours} there, as they are here"
                )

    def check_sees(self, sizes: dict[str, int], way_out: str) -> None:
        """Raise an error that ends in `way_out` unless every worker finds these files, at these sizes."""
        with self._translate_errors():
            problems = self._client.run(_describe_missing_file, sizes)
        for worker, problem in problems.items():
            if problem:
                raise ClusterError(f"the Dask worker at {worker} {problem}; {way_out}")

    def map(self, task: Callable[[Item, Context], Result], items: Iterable[Item]) -> Iterator[Result]:
        """Run the task on the workers for each item, and yield the results in order."""
        # Tasks and items travel as bytes, because Dask would take apart any list or dataclass that it could see.
        with self._translate_errors():
            sent_task = self._client.submit(_PickledTask, _pickle((task, self._run.tuning)), pure=False)
        pending: deque[Any] = deque()
        for item in items:
            with self._translate_errors():
                future = self._client.submit(
                    _run_task, sent_task, _pickle(item), self.task_memory, pure=False
                )
            pending.append(future)
            self._in_flight.add(future)
            if len(pending) > 2 * self.slots:
                yield self._wait_for_result(pending.popleft())
        while pending:
            yield self._wait_for_result(pending.popleft())

    def _wait_for_result(self, future: Any) -> Any:
        """Return a task's result, or raise its error. Give up if the cluster stays without workers."""
        with self._translate_errors():
            while True:
                with suppress(TimeoutError):
                    result, error = pickle.loads(future.result(timeout=1))
                    break
                self._wait_for_a_worker(WORKERLESS_SECONDS)
        self._in_flight.discard(future)
        if error:
            raise error
        return result

    def _wait_for_a_worker(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not self._client.nthreads():
            if time.monotonic() > deadline:
                raise ClusterError(
                    f"the Dask cluster at {self._run.cluster} has no workers; start some with 'dask worker'"
                )
            time.sleep(_POLL_SECONDS)

    def wait_for_running_tasks(self) -> None:
        """Cancel the waiting tasks, and wait for the running ones.

        Dask can't stop a running task, and a task must not write into a folder that is being cleaned up.
        """
        if not self._in_flight:
            return
        deadline = time.monotonic() + WORKERLESS_SECONDS
        with suppress(Exception):
            self._client.cancel(list(self._in_flight))
            while time.monotonic() < deadline and any(self._client.run(_count_running_tasks).values()):
                time.sleep(_POLL_SECONDS)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Turn the loss of a worker or of the scheduler into a `ClusterError`."""
        from distributed import KilledWorker

        try:
            yield
        except KilledWorker as error:
            raise ClusterError(
                f"one task has killed several Dask workers; if they ran out of memory, lower {flag('--memory-limit')}"
            ) from error
        except BatchcliError:
            raise
        except Exception as error:
            if isinstance(error, OSError | CancelledError) or self._client.status != "running":
                raise ClusterError(
                    f"lost the Dask cluster at {self._run.cluster}: {reason(error)}"
                ) from error
            raise


def _pickle(value: object) -> bytes:
    """Pickle a value with cloudpickle, and keep the exact Arrow types in it."""
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, part: object) -> Any:
            # Arrow's own pickles rename the fields inside maps and fixed-size lists, which shards would show.
            if isinstance(part, pa.DataType) and "<" in str(part):
                schema = pa.schema([("", part)])
                return _unpickle_type, (schema.serialize().to_pybytes(),)
            return super().reducer_override(part)

    sink = io.BytesIO()
    Pickler(sink).dump(value)
    return sink.getvalue()


def _unpickle_type(schema: bytes) -> pa.DataType:
    return pa.ipc.read_schema(pa.py_buffer(schema)).types[0]


# The rest of this file runs on the workers.


class _PickledTask:
    """A task and its tuning, which each worker unpickles once. Between workers it travels as the same bytes."""

    def __init__(self, pickled: bytes) -> None:
        self._pickled = pickled

    def __reduce__(self) -> tuple[type["_PickledTask"], tuple[bytes]]:
        return _PickledTask, (self._pickled,)

    @cached_property
    def task_and_tuning(self) -> Any:
        return pickle.loads(self._pickled)


# It has one entry for each running task. Appending and popping are atomic, so it needs no lock.
_running_tasks: list[None] = []


def _count_running_tasks() -> int:
    return len(_running_tasks)


def _run_task(pickled_task: _PickledTask, pickled_item: bytes, memory_limit: int) -> bytes:
    """Run a task on one item, and return the pickled pair of its result and its error."""
    task, tuning = pickled_task.task_and_tuning
    budget = Budget(memory_limit, tuning)
    budget.forget()
    _running_tasks.append(None)
    try:
        with Scratch(None) as scratch:
            result = task(pickle.loads(pickled_item), Context(budget, scratch))
    except BatchcliError as error:
        # An error in the user's data is returned, so that Dask neither logs it nor tries again.
        return _pickle((None, type(error)(error.marked)))
    finally:
        _running_tasks.pop()
    return _pickle((result, None))


def _describe_missing_file(sizes: dict[str, int]) -> str | None:
    """Say which of these files this worker can't find at the expected size, or return None if it finds them all.

    The check blocks the worker, so a long list is sampled.
    """
    paths = list(sizes)
    step = len(paths) // _CHECKED_PATHS + 1
    for path in paths[::step]:
        try:
            size = size_of(path)
        except (OSError, BatchcliError) as error:
            return f"can't see {display_path(path)} ({reason(error)})"
        if size is None:
            return f"can't see {display_path(path)}"
        if size != sizes[path]:
            return f"sees another file at {display_path(path)}"
    return None
