"""`split`: the flow, into a shard folder."""

from collections import deque
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING

from batchcli.commands.call import Call, recorded_defaults
from batchcli.commands.flow import FileSource, Source, flow
from batchcli.core.notes import Reporter
from batchcli.core.paths import is_url
from batchcli.runtime.lending import lend
from batchcli.runtime.options import RunOptions

if TYPE_CHECKING:
    from batchcli.write.shards import ShardSink


def split_to_shards(
    call: Call, run: RunOptions, reporter: Reporter, source: Source | None = None
) -> "ShardSink":
    """Returns the sink, for its totals and its manifest."""
    from batchcli.shards.folder import ShardFolder
    from batchcli.shards.local import LocalFolder
    from batchcli.write.folder import FolderSink
    from batchcli.write.shards import ShardSink

    path = call.output.output
    assert path is not None
    source = source or FileSource(call.source, reporter, path, run.dry_run)
    input_paths = source.paths
    folder: ShardFolder
    if is_url(path):
        from batchcli.shards.remote import RemoteFolder

        folder = RemoteFolder(path, run)
    else:
        folder = LocalFolder(path, run, input_paths)
    with ExitStack() as cleanup:
        if run.dry_run:
            folder.check()
        else:
            cleanup.enter_context(folder.staged(reporter))
        into_folder = FolderSink(folder, run, recorded_defaults())
        if call.order.seed is None:
            call = replace(call, order=replace(call.order, seed=into_folder.earlier_seed))
        sink, shared = (ShardSink(), None) if run.dry_run else (into_folder, folder.spill_folder)
        if into_folder.keeps_older_folder and not run.dry_run:
            from batchcli.commands.verify import OlderFolderSink

            sink = OlderFolderSink(path, call, into_folder, run.tuning)
            # The shards are compared on this machine.
            run = replace(run, cluster=None)
        # After the folder, so that the workers have stopped by the time it is cleaned up.
        context = cleanup.enter_context(lend(run, reporter, [*input_paths, path], shared))
        deque(flow(call, source, sink, context, run.dry_run), maxlen=0)
    return sink
