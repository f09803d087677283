"""Makes a run's `Context` from the Run options."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from threading import Thread

import pyarrow as pa

from batchcli.core.budget import Budget
from batchcli.core.context import Context
from batchcli.core.notes import Reporter
from batchcli.core.paths import is_url
from batchcli.runtime.options import RunOptions
from batchcli.runtime.storage.scratch import Scratch

_PATIENCE_SECONDS = 0.3


@contextmanager
def lend(
    run: RunOptions, reporter: Reporter, paths: Iterable[str | None] = (), shared_folder: str | None = None
) -> Iterator[Context]:
    """`paths` are all that the run will touch. `shared_folder` is one that a cluster's workers can see."""
    threads = run.cores() if run.num_workers is None else run.num_workers
    budget = Budget(run.limit(), run.tuning, threads)
    with ExitStack() as cleanup:
        # First, so that every task has ended by the time it is removed.
        scratch = cleanup.enter_context(Scratch(run.temp_dir or (shared_folder if run.cluster else None)))
        context = Context(budget, scratch, reporter)
        if budget.threads > 1:
            # Threads suffice, because NumPy and Arrow release the GIL.
            pool = ThreadPoolExecutor(budget.threads, thread_name_prefix="batchcli")
            cleanup.push(partial(_shut_down, pool, run.tuning.owns_process))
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


def _shut_down(pool: ThreadPoolExecutor, owns_process: bool, kind: type | None, *exception: object) -> None:
    if not (owns_process and kind in (SystemExit, GeneratorExit, BrokenPipeError)):
        pool.shutdown(cancel_futures=True)
        return
    # A signal or a closed pipe is ending the process, which takes a long task with it.
    waiter = Thread(target=partial(pool.shutdown, cancel_futures=True), daemon=True)
    waiter.start()
    waiter.join(_PATIENCE_SECONDS)
