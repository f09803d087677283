"""Runs tasks on Dask. Tasks and their small results pass through here; rows never do."""

import logging
import pickle
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeVar

import pyarrow as pa

from batchcli.core.budget import BASELINE, Budget
from batchcli.core.context import Context
from batchcli.core.errors import BatchcliError, ClusterError, OptionError
from batchcli.core.messages import counted, flag, format_bytes, missing_extra, reason
from batchcli.core.version import VERSION
from batchcli.runtime.cluster_tasks import Shipped, first_unseen, pickled, run_task, running_tasks
from batchcli.runtime.options import LOCAL_CLUSTER, RunOptions

# How long a cluster may be without workers, as when its only one is restarted.
WORKERLESS_SECONDS = 30
# What Dask takes of each process.
LIBRARY_BYTES = 60 << 20
_LOOPBACK = "127.0.0.1"
_SETTINGS = {
    "distributed.admin.large-graph-warning-threshold": "1TB",
    # The default makes every large allocation a system call.
    "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None,
}

Item = TypeVar("Item")
Result = TypeVar("Result")


class DaskCluster:
    def __init__(self, client: Any, run: RunOptions, memory_limit: int | None) -> None:
        self._client, self._address, self._run = client, run.cluster, run
        self._in_flight: set[Any] = set()
        with self._talking():
            self._wait_for_a_worker(run.tuning.connect_seconds)
            found = client.scheduler_info(n_workers=-1)["workers"].values()
            self._check_versions()
        self.slots = sum(it["nthreads"] for it in found)
        self.task_memory = min(self._share(it, memory_limit) for it in found)

    def _share(self, worker: dict[str, Any], memory_limit: int | None) -> int:
        """A worker's threads share its memory, and its libraries."""
        limit = memory_limit or (worker["memory_limit"] or 2 * self._run.default_memory()) // 2
        share: int = BASELINE + (limit - BASELINE - LIBRARY_BYTES) // worker["nthreads"]
        try:
            Budget(share, self._run.tuning)
        except OptionError:
            least = Budget(1 << 40, self._run.tuning).limit_for(0) - BASELINE
            enough = BASELINE + LIBRARY_BYTES + least * worker["nthreads"]
            raise OptionError(
                f"{format_bytes(limit)} is too little for a Dask worker with {counted(worker['nthreads'], 'thread')}; "
                f"{flag('--memory-limit', format_bytes(enough))} would do"
            ) from None
        return share

    def _check_versions(self) -> None:
        # Defined here, so that it travels whole to a worker that can't import this module.
        def versions() -> str:
            try:
                return " and ".join(f"{it} {__import__(it).__version__}" for it in ("batchcli", "pyarrow"))
            except (ImportError, AttributeError):
                return "no batchcli"

        ours = f"batchcli {VERSION} and pyarrow {pa.__version__}"
        for worker, theirs in self._client.run(versions).items():
            if theirs != ours:
                raise ClusterError(
                    f"the Dask worker at {worker} has {theirs}; install {ours} there, as they are here"
                )

    def check_sees(self, sizes: dict[str, int], way_out: str) -> None:
        with self._talking():
            problems = self._client.run(first_unseen, sizes)
        for worker, problem in problems.items():
            if problem:
                raise ClusterError(f"the Dask worker at {worker} {problem}; {way_out}")

    def map(self, task: Callable[[Item, Context], Result], items: Iterable[Item]) -> Iterator[Result]:
        # As bytes, since Dask would take apart any list or dataclass that it could see.
        with self._talking():
            shipped = self._client.submit(Shipped, pickled((task, self._run.tuning)), pure=False)
        pending: deque[Any] = deque()
        for item in items:
            with self._talking():
                pending.append(
                    self._client.submit(run_task, shipped, pickled(item), self.task_memory, pure=False)
                )
            self._in_flight.add(pending[-1])
            if len(pending) > 2 * self.slots:
                yield self._result(pending.popleft())
        while pending:
            yield self._result(pending.popleft())

    def _result(self, future: Any) -> Any:
        with self._talking():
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
                    f"the Dask cluster at {self._address} has no workers; start some with 'dask worker'"
                )
            time.sleep(0.1)

    def let_tasks_end(self) -> None:
        """Dask can't stop a running task, and one must not write into a folder that is being cleaned up."""
        deadline = time.monotonic() + WORKERLESS_SECONDS
        with suppress(Exception):
            self._client.cancel(list(self._in_flight))
            while (
                self._in_flight
                and time.monotonic() < deadline
                and any(self._client.run(running_tasks).values())
            ):
                time.sleep(0.1)

    @contextmanager
    def _talking(self) -> Iterator[None]:
        from concurrent.futures import CancelledError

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
                raise ClusterError(f"lost the Dask cluster at {self._address}: {reason(error)}") from error
            raise


@contextmanager
def connected(run: RunOptions, own_folder: Callable[[], str]) -> Iterator[DaskCluster]:
    try:
        import dask
        import distributed
    except ImportError:
        raise OptionError(missing_extra(flag("--cluster"), "distributed", "cluster")) from None
    address, memory_limit = run.cluster or "", run.memory_bytes()
    with ExitStack() as cleanup:
        cleanup.enter_context(dask.config.set(_SETTINGS))
        cleanup.enter_context(_quiet())
        target: Any = address.rstrip("/")
        if address == LOCAL_CLUSTER:
            count = run.num_workers or run.cores()
            memory_limit = memory_limit or max(run.default_memory() // (count + 1), 512 << 20)
            try:
                target = distributed.LocalCluster(
                    n_workers=count,
                    threads_per_worker=1,
                    memory_limit=0,
                    host=_LOOPBACK,
                    protocol="tcp://",
                    dashboard_address=f"{_LOOPBACK}:0",
                    scheduler_kwargs={"dashboard": False},
                    local_directory=own_folder(),
                    silence_logs=logging.CRITICAL,
                )
            except RuntimeError as error:
                raise ClusterError(
                    "the local cluster did not start; a script must start it under if __name__ == '__main__'"
                ) from error
            cleanup.enter_context(target)
        try:
            client = distributed.Client(target, timeout=run.tuning.connect_seconds, set_as_default=False)
        except (OSError, ValueError) as error:
            raise ClusterError(
                f"can't reach a Dask scheduler at {address}; start one with 'dask scheduler'"
            ) from error
        cleanup.callback(client.close, run.tuning.connect_seconds)
        cluster = DaskCluster(client, run, memory_limit)
        cleanup.callback(cluster.let_tasks_end)
        yield cluster


@contextmanager
def _quiet() -> Iterator[None]:
    """What matters of Dask's logs and warnings reaches the user as our own errors."""
    logger = logging.getLogger("distributed")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="distributed")
            yield
    finally:
        logger.setLevel(level)
