"""What the Run options provide: threads, memory, a temporary folder and perhaps a cluster."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from batchcli.core.context import Context, threads
from batchcli.core.urls import is_url
from batchcli.runtime.options import RunOptions
from batchcli.runtime.storage.scratch import Scratch


@contextmanager
def resources(
    run: RunOptions, paths: Iterable[str | None] = (), shared_folder: str | None = None
) -> Iterator[tuple[Context, Scratch]]:
    """`paths` are all that the run will touch. `shared_folder` is one that a cluster's workers can see."""
    with ExitStack() as cleanup:
        # First, so that every task has ended by the time it is removed.
        scratch = cleanup.enter_context(Scratch(run.temp_dir or (shared_folder if run.cluster else None)))
        context = cleanup.enter_context(threads(run.num_workers, run.memory_bytes()))
        if any(is_url(it) for it in (*paths, run.temp_dir) if it):
            from batchcli.runtime.storage import remote

            context.budget.hold(remote.LIBRARY_BYTES, "a run that uses URLs")
        if run.cluster:
            from batchcli.runtime import cluster

            context.budget.hold(cluster.LIBRARY_BYTES, "a run that uses Dask")
            local = cleanup.enter_context(Scratch(None))
            connection = cluster.connected(run, run.memory_bytes(), local.new_folder)
            context = replace(context, cluster=cleanup.enter_context(connection))
        yield context, scratch
