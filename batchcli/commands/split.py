"""`split`: the flow, into JSON lines or a shard folder."""

import os
from collections import deque
from collections.abc import Generator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from batchcli.commands.call import Call, recorded_defaults
from batchcli.commands.flow import flow
from batchcli.core.errors import OptionError
from batchcli.core.messages import flag
from batchcli.core.notes import Reporter
from batchcli.core.options import refuse
from batchcli.core.urls import is_url
from batchcli.read.scan import Files
from batchcli.runtime.lending import lend
from batchcli.runtime.options import RunOptions

if TYPE_CHECKING:
    from batchcli.write.lines import LinesSink
    from batchcli.write.shards import ShardSink


def check_split(call: Call, run: RunOptions) -> None:
    """The rules that span groups of options."""
    folder = call.output.output
    if folder is None and run.cluster:
        raise OptionError(
            f"{flag('--cluster')} needs {flag('-o DIR')}: its workers write the shards, and no row comes back here"
        )
    if folder and run.temp_dir and _is_inside(run.temp_dir, folder):
        raise OptionError(f"{flag('--temp-dir')} can't be inside the output folder, which holds only shards")
    if call.order.stream:
        refuse(
            folder,
            f"{flag('--stream')} writes to stdout only; without it, {flag('-o')} takes input of any size",
        )
        for group in (call.source, call.output, run):
            group.check_streamable()


def split_to_lines(
    call: Call, run: RunOptions, sink: "LinesSink", reporter: Reporter
) -> Generator[memoryview, None, None]:
    """Many at a time. A dry run has none."""
    files = Files.of(call.source, reporter)
    with lend(run, reporter, files.paths) as context:
        if call.order.stream:
            from batchcli.commands.stream import stream

            yield from stream(call, files, sink, context)
        else:
            yield from flow(call, files, sink, context, run.dry_run)


def split_to_shards(call: Call, run: RunOptions, reporter: Reporter) -> "ShardSink":
    """Returns the sink, for its totals and its manifest."""
    from batchcli.shards.folder import ShardFolder
    from batchcli.shards.local import LocalFolder
    from batchcli.write.folder import FolderSink
    from batchcli.write.shards import ShardSink

    path = call.output.output
    assert path is not None
    files = Files.of(call.source, reporter, path)
    folder: ShardFolder
    if is_url(path):
        from batchcli.shards.remote import RemoteFolder

        folder = RemoteFolder(path, run)
    else:
        folder = LocalFolder(path, run, files.paths)
    with ExitStack() as cleanup:
        if run.dry_run:
            folder.check()
        else:
            cleanup.enter_context(folder.staged(reporter))
        into_folder = FolderSink(folder, run, recorded_defaults())
        if call.order.seed is None:
            call = replace(call, order=replace(call.order, seed=into_folder.earlier_seed))
        sink, shared = (ShardSink(), None) if run.dry_run else (into_folder, folder.spill_folder)
        # After the folder, so that the workers have stopped by the time it is cleaned up.
        context = cleanup.enter_context(lend(run, reporter, [*files.paths, path], shared))
        deque(flow(call, files, sink, context, run.dry_run), maxlen=0)
    return sink


def _is_inside(path: str, folder: str) -> bool:
    inner, outer = (Path(it if is_url(it) else os.path.realpath(it)) for it in (path, folder))
    return inner.is_relative_to(outer)
