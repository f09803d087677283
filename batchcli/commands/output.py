"""Opens the output that the options name, for any source: stdout, plain files or a shard folder."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from batchcli.commands.call import Call, recorded_defaults
from batchcli.commands.flow import Source, flow
from batchcli.core.context import Context
from batchcli.core.notes import Reporter
from batchcli.core.paths import is_url
from batchcli.formats.file_names import STDOUT, fields_in, fixed_folder, without_final_slash
from batchcli.formats.output_options import OutputOptions
from batchcli.leaks import list_other_files
from batchcli.plan.options import OrderOptions
from batchcli.runtime.options import RunOptions
from batchcli.runtime.resources import create_context
from batchcli.shards.destination import Destination, StagedDestination, find_input_folders, refuse_inside
from batchcli.shards.manifest import FileRecord, Manifest
from batchcli.write.lines import LinesSink
from batchcli.write.sink import Sink

if TYPE_CHECKING:
    from batchcli.shards.plain_files import PlainFiles

# Makes a sink, given the options, the destination of its files, and whether their records need checksums.
SinkFactory = Callable[[OutputOptions, Destination, bool], Sink[Any, memoryview]]


@dataclass
class OpenOutput:
    sink: Sink[Any, memoryview]
    stdout: Iterator[memoryview]  # what is to be printed. The work is done as it is consumed
    # These are known once the output has been closed.
    manifest: Manifest | None = None  # if the destination or the caller wanted one
    was_finished: bool = False  # whether --resume found nothing left to write


def choose_sink(
    output: OutputOptions, destination: Destination, has_checksums: bool
) -> Sink[Any, memoryview]:
    if output.writes_lines:
        return LinesSink()
    from batchcli.write.files import FileSink, StdoutFileSink

    return FileSink(destination, has_checksums) if output.output or output.file else StdoutFileSink()


@contextmanager
def open_output(
    call: Call,
    source: Source,
    run: RunOptions,
    reporter: Reporter,
    *,
    wants_manifest: bool = False,
    destination: Destination | None = None,
    make_sink: SinkFactory = choose_sink,
) -> Iterator[OpenOutput]:
    """Send a source through the flow into the call's output.

    A `with` block that ends without an error does whatever work is left, and commits the files.
    """
    output_options = call.output
    inputs = [*source.paths, *list_other_files(call.order)]
    destination = destination or choose_destination(call, run, inputs)
    wants_manifest = wants_manifest or (destination.needs_manifest and not run.dry_run)
    with ExitStack() as cleanup:
        cleanup.enter_context(destination.opened(reporter))
        if call.order.seed is None and destination.earlier_seed is not None:
            # A run that continues an earlier one must shuffle as that did.
            call = replace(call, order=replace(call.order, seed=destination.earlier_seed))
        if isinstance(destination, StagedDestination) and destination.keeps_older_output:
            from batchcli.commands.comparison import OlderFolderComparison

            call = replace(call, output=replace(call.output, names_classes=False))
            destination = OlderFolderComparison(destination, call, run.tuning)
            run = replace(run, cluster=None)
        all_paths = [*inputs, output_options.output, output_options.file, output_options.manifest]
        # The context is entered after the destination, so its workers stop before the destination is cleaned up.
        context = cleanup.enter_context(create_context(run, reporter, all_paths, destination.spill_folder))
        sink = make_sink(output_options, destination, wants_manifest)
        stdout_bytes: Iterator[memoryview] = cleanup.enter_context(
            closing(flow(call, source, sink, context, run.dry_run))
        )
        if wants_manifest and not (output_options.output or output_options.file or run.dry_run):
            stdout_bytes = _record_stdout(stdout_bytes, sink)
        output = OpenOutput(sink, iter(()) if run.dry_run else stdout_bytes)
        yield output
        # Run the flow to its end, in case the caller did not take all of its output.
        deque(stdout_bytes, maxlen=0)
        if wants_manifest:
            output.manifest = destination.kept_output or _make_manifest(sink, output_options, context)
        destination.commit(output.manifest, context)
        if destination.kept_output:
            output.manifest = destination.kept_output
            output.was_finished = True


def write_output(
    call: Call, source: Source, run: RunOptions, reporter: Reporter, **settings: Any
) -> OpenOutput:
    """Do all that `open_output` does, for a caller that has no use for stdout."""
    with open_output(call, source, run, reporter, **settings) as output:
        return output


def choose_destination(call: Call, run: RunOptions, inputs: Sequence[str]) -> Destination:
    output = call.output
    input_folders = find_input_folders(inputs)
    for place in (output.output, output.file, output.manifest, call.source.rejects):
        refuse_inside(place, input_folders)
    if output.output and is_url(output.output):
        from batchcli.shards.remote_folder import RemoteFolder

        return RemoteFolder(output.output, run, recorded_defaults())
    if output.output:
        from batchcli.shards.local_folder import LocalFolder

        return LocalFolder(output.output, run, inputs, recorded_defaults())
    if output.file:
        return make_plain_files(output.file, call, run, inputs)
    if output.manifest:
        from batchcli.shards.plain_files import ManifestFile

        # What has gone to stdout can't be resumed.
        return ManifestFile(output.manifest, replace(run, resume=False), inputs)
    return Destination()


def make_plain_files(name: str, call: Call, run: RunOptions, inputs: Sequence[str]) -> "PlainFiles":
    """Return the destination for the name of --output-file. It writes nothing until it is opened."""
    from batchcli.shards.plain_files import FilePattern, ManifestFile, PlainFiles

    order = call.order
    manifest = call.output.manifest
    fields = fields_in(name)
    destination_class = PlainFiles
    if call.output.copies_files:
        from batchcli.shards.copied_folders import CopiedFolders

        destination_class = CopiedFolders
        name = without_final_slash(name)
    # Only the list of an earlier run shows that a folder may be replaced, so even a lone folder gets one.
    if fields or call.output.copies_files:
        splits = [order.only] if order.only else order.split_names
        known_paths = [name.format(split=split) for split in splits or [""]] if fields <= {"split"} else []
        other_outputs = list(filter(None, (manifest, call.source.rejects)))
        is_other_part = partial(_is_other_part, order)
        pattern = FilePattern(name, fixed_folder(name), known_paths, other_outputs, is_other_part)
    else:
        pattern = FilePattern(name, fixed_folder(name), [name.format()])
    manifest_file = ManifestFile(manifest, run, inputs) if manifest else None
    return destination_class(pattern, run, inputs, recorded_defaults(), manifest_file)


def _is_other_part(order: OrderOptions, fields: Mapping[str, str]) -> bool:
    """Whether a file with these fields in its name is a part of the same whole that this run was told to skip."""
    if order.only and fields.get("split") in set(order.split_names) - {order.only}:
        return True
    if order.rank is not None and "rank" in fields:
        rank = int(fields["rank"])
        if rank != order.rank and rank < (order.world_size or 1):
            return True
    epoch = int(fields.get("epoch", order.epoch_range.start))
    if order.start_epoch is not None and epoch not in order.epoch_range:
        return True
    if order.start_batch is not None and order.max_batches is not None:
        return True
    if epoch != order.epoch_range.start:
        return False
    return bool(order.start_sample) or int(fields.get("batch", 0)) < (order.start_batch or 0)


def _record_stdout(pieces: Iterator[memoryview], sink: Sink[Any, Any]) -> Iterator[memoryview]:
    """Pass the pieces on, and then give the sink a record of them, as if they had been a file."""
    from batchcli.write.assemblers import FileMeter

    meter = FileMeter(STDOUT, has_checksum=True)
    for piece in pieces:
        meter.add(piece)
        yield piece
    sink.files = [FileRecord(STDOUT, sink.total.rows, sink.total.batches, meter.size, meter.sha256)]


def _make_manifest(sink: Sink[Any, Any], options: OutputOptions, context: Context) -> Manifest:
    from batchcli.write.files import FileSink
    from batchcli.write.manifest import add_files, describe_with_inputs

    manifest = describe_with_inputs(sink, context)
    if isinstance(sink, FileSink):
        manifest = sink.add_encoding(manifest)
        if options.output:
            return sink.add_shards(manifest)
    # The inputs may have been read for their fingerprints only now, after the rows were.
    sink.job.table.check_unchanged()
    return add_files(manifest, sink.files, options)
