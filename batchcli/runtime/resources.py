"""Sets up the threads, the memory budget, the temporary folder and the cluster that a run's options ask for."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from threading import Thread

import pyarrow as pa

from batchcli.core import prices
from batchcli.core.budget import Budget
from batchcli.core.context import Context
from batchcli.core.notes import Reporter
from batchcli.core.paths import is_url
from batchcli.runtime.options import RunOptions
from batchcli.runtime.storage.scratch import Scratch

# How long a process that is ending waits for its running tasks.
_PATIENCE_SECONDS = 0.3


@contextmanager
def create_context(
    run: RunOptions, reporter: Reporter, paths: Iterable[str | None] = (), shared_folder: str | None = None
) -> Iterator[Context]:
    """Yield the context for one run, and release its threads, files and cluster afterwards.

    `paths` are all the inputs and outputs of the run. `shared_folder` is a place for temporary files that a
    cluster's workers can see.
    """
    threads = run.cores() if run.num_workers is None else run.num_workers
    budget = Budget(run.limit(), run.tuning, threads)
    temp_dir = run.temp_dir or (shared_folder if run.cluster else None)
    with ExitStack() as cleanup:
        # The folder is made first and so removed last, when every task has ended.
        scratch = cleanup.enter_context(Scratch(temp_dir))
        context = Context(budget, scratch, reporter)
        if budget.threads > 1:
            # Threads suffice, because NumPy and Arrow release the GIL.
            pool = ThreadPoolExecutor(budget.threads, thread_name_prefix="batchcli")
            cleanup.push(partial(_shut_down, pool, run.tuning.owns_process))
            context = replace(context, executor=pool)
            if run.tuning.owns_process:
                pa.set_cpu_count(budget.threads)
        if any(is_url(path) for path in (*paths, run.temp_dir) if path):
            budget.reserve(prices.url_libraries())
        if run.cluster:
            from batchcli.runtime import cluster

            budget.reserve(prices.dask_library())
            local_scratch = cleanup.enter_context(Scratch(None))
            workers = cleanup.enter_context(cluster.connect(run, local_scratch.new_folder))
            context = replace(context, cluster=workers)
        yield context


def _shut_down(
    pool: ThreadPoolExecutor, owns_process: bool, error_type: type | None, *exception: object
) -> None:
    """Cancel the waiting tasks, and wait for the running ones unless a signal or a closed pipe ends the process."""
    is_exiting = owns_process and error_type in (SystemExit, GeneratorExit, BrokenPipeError)
    if not is_exiting:
        pool.shutdown(cancel_futures=True)
        return
    waiter = Thread(target=partial(pool.shutdown, cancel_futures=True), daemon=True)
    waiter.start()
    waiter.join(_PATIENCE_SECONDS)
