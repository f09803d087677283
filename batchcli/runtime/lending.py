"""Makes a run's `Context` from the Run options."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import pyarrow as pa

from batchcli.core.budget import Budget
from batchcli.core.context import Context
from batchcli.core.notes import Reporter
from batchcli.core.urls import is_url
from batchcli.runtime.options import RunOptions
from batchcli.runtime.storage.scratch import Scratch


@contextmanager
def lend(
    run: RunOptions, reporter: Reporter, paths: Iterable[str | None] = (), shared_folder: str | None = None
) -> Iterator[Context]:
    """`paths` are all that the run will touch. `shared_folder` is one that a cluster's workers can see."""
    limit = run.memory_bytes()
    threads = run.cores() if run.num_workers is None else run.num_workers
    budget = Budget(run.default_memory() if limit is None else limit, run.tuning, threads)
    with ExitStack() as cleanup:
        # First, so that every task has ended by the time it is removed.
        scratch = cleanup.enter_context(Scratch(run.temp_dir or (shared_folder if run.cluster else None)))
        context = Context(budget, scratch, reporter)
        if budget.threads > 1:
            # Threads suffice, because NumPy and Arrow release the GIL.
            pool = ThreadPoolExecutor(budget.threads, thread_name_prefix="batchcli")
            cleanup.callback(pool.shutdown, cancel_futures=True)
            context = replace(context, executor=pool)
            if run.tuning.owns_process:
                pa.set_cpu_count(budget.threads)
        if any(is_url(it) for it in (*paths, run.temp_dir) if it):
            from batchcli.runtime.storage import remote

            budget.hold(remote.LIBRARY_BYTES, "a run that uses URLs")
        if run.cluster:
            from batchcli.runtime import cluster

            budget.hold(cluster.LIBRARY_BYTES, "a run that uses Dask")
            local = cleanup.enter_context(Scratch(None))
            context = replace(
                context, cluster=cleanup.enter_context(cluster.connected(run, local.new_folder))
            )
        yield context
