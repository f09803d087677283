"""`split` with no shard folder: into JSON lines, rows on stdout, or the files of --output-file."""

from collections import deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

from batchcli.commands.call import Call
from batchcli.commands.flow import FileSource, Source, flow
from batchcli.core.context import Context
from batchcli.core.notes import Reporter
from batchcli.core.paths import display_path
from batchcli.formats.file_names import STDOUT, fields_in, fixed_folder
from batchcli.plan.options import OrderOptions
from batchcli.runtime.lending import lend
from batchcli.runtime.options import RunOptions
from batchcli.shards.manifest import FileRecord, Manifest
from batchcli.write.lines import LinesSink
from batchcli.write.sink import Sink

if TYPE_CHECKING:
    from batchcli.shards.staging import Staging


class PlainRun:
    """`manifest` is there once `output` has ended, if --manifest or `wants_manifest` asks for it."""

    sink: Sink[Any, Any]
    manifest: Manifest

    def __init__(
        self,
        call: Call,
        run: RunOptions,
        reporter: Reporter,
        wants_manifest: bool = False,
        source: Source | None = None,
    ) -> None:
        self._call = call
        self._run = run
        self._reporter = reporter
        self._source = source or FileSource(call.source, reporter, dry_run=run.dry_run)
        self._wants_manifest = wants_manifest or call.output.manifest is not None

    def output(self, keeps_files: bool = True) -> Generator[memoryview, None, None]:
        """Do the run, and yield what goes to stdout. A dry run yields nothing."""
        call, run = self._call, self._run
        output = call.output
        inputs = self._source.paths
        with ExitStack() as cleanup:
            staging = manifest_staging = None
            if keeps_files and output.file:
                staging = open_staging(output.file, call, run, inputs, cleanup)
            if keeps_files and output.manifest:
                literal_name = output.manifest.replace("{", "{{").replace("}", "}}")
                manifest_staging = open_staging(literal_name, call, run, inputs, cleanup)
            shared = staging.spill_folder if staging and not run.dry_run else None
            # After the staging, so that the workers have stopped by the time it is cleaned up.
            context = cleanup.enter_context(
                lend(run, self._reporter, [*inputs, output.file, output.manifest], shared)
            )
            yield from self._written(staging, context)
            if self._wants_manifest:
                from batchcli.write.manifest import describe_files

                self.manifest = describe_files(self.sink, context)
            if manifest_staging and output.manifest and not run.dry_run:
                manifest_staging.expect(output.manifest)
                manifest_staging.put(output.manifest, [self.manifest.encode()])
            if (staging or manifest_staging) and not run.dry_run:
                from batchcli.shards.staging import commit

                commit(list(filter(None, [staging, manifest_staging])), context)

    def _written(self, staging: "Staging | None", context: Context) -> Iterator[memoryview]:
        call, path = self._call, self._call.output.file
        if path and (not call.order.stream or "batch" in fields_in(path)):
            from batchcli.write.files import FileSink

            self.sink = FileSink(staging, self._wants_manifest, self._run.dry_run)
            deque(self._flow(context), maxlen=0)
            return
        if call.output.writes_lines:
            self.sink = LinesSink()
        else:
            from batchcli.write.rows import RowsSink

            self.sink = RowsSink()
        pieces = self._flow(context)
        if self._run.dry_run:
            deque(pieces, maxlen=0)
            return
        fields = {"epoch": "0", "rank": str(call.order.rank or 0)}
        path = path and path.format(**fields)
        if self._wants_manifest:
            pieces = self._recorded(pieces, display_path(path or STDOUT))
        if staging and path:
            self.sink.file_count = 1
            staging.expect(path, fields)
            staging.put(path, pieces)
        else:
            yield from pieces

    def _flow(self, context: Context) -> Iterator[Any]:
        return flow(self._call, self._source, self.sink, context, self._run.dry_run)

    def _recorded(self, pieces: Iterator[memoryview], path: str) -> Iterator[memoryview]:
        from batchcli.shards.fingerprints import Digest

        digest = Digest()
        for piece in pieces:
            digest.add(piece)
            yield piece
        total = self.sink.total()
        self.sink.files = [FileRecord(path, total.rows, total.batches, digest.size, digest.sha256)]


def make_staging(pattern: str, call: Call, run: RunOptions, inputs: Sequence[str]) -> "Staging":
    """Make a staging for checking the names that a pattern gives. It writes nothing until it is opened."""
    from batchcli.shards.staging import Staging

    if not fields_in(pattern):
        return Staging(pattern, fixed_folder(pattern), run, inputs)
    other_outputs = filter(None, (call.output.manifest, call.source.rejects))
    is_other_part = partial(_is_other_part, call.order)
    return Staging(pattern, fixed_folder(pattern), run, inputs, other_outputs, is_other_part)


def open_staging(
    pattern: str, call: Call, run: RunOptions, inputs: Sequence[str], cleanup: ExitStack
) -> "Staging":
    """Refuse what can be known before the input is read, and open the staging unless the run is dry."""
    staging = make_staging(pattern, call, run, inputs)
    fields = fields_in(pattern)
    if not fields:
        staging.check(pattern.format())
    elif fields == {"split"}:
        for split in [call.order.only] if call.order.only else call.order.split_names:
            staging.check(pattern.format(split=split))
    staging.check_earlier_files()
    if not run.dry_run:
        cleanup.enter_context(staging.opened())
    return staging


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
