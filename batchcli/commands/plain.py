"""`split` with no shard folder: into JSON lines, rows on stdout, or the files of --output-file."""

from collections import deque
from collections.abc import Generator, Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from batchcli.commands.call import Call
from batchcli.commands.flow import Flow, flow
from batchcli.core.context import Context
from batchcli.core.notes import Reporter
from batchcli.core.urls import shown
from batchcli.formats.file_names import STDOUT, fields_in, fixed_folder
from batchcli.read.scan import Files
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
        self, call: Call, run: RunOptions, reporter: Reporter, wants_manifest: bool = False, flow: Flow = flow
    ) -> None:
        self._call, self._run, self._reporter, self._whole_flow = call, run, reporter, flow
        self._wants_manifest = wants_manifest or call.output.manifest is not None

    def output(self, keeps_files: bool = True) -> Generator[memoryview, None, None]:
        """What goes to stdout. A dry run has none."""
        output, run, files = self._call.output, self._run, Files.of(self._call.source, self._reporter)
        with ExitStack() as cleanup:
            staging, beside = (
                staging_for(it, self._call, run, files, cleanup) if it and keeps_files else None
                for it in (
                    output.file,
                    output.manifest and output.manifest.replace("{", "{{").replace("}", "}}"),
                )
            )
            shared = staging.spill_folder if staging and not run.dry_run else None
            # After the staging, so that the workers have stopped by the time it is cleaned up.
            context = cleanup.enter_context(
                lend(run, self._reporter, [*files.paths, output.file, output.manifest], shared)
            )
            yield from self._written(files, staging, context)
            if self._wants_manifest:
                from batchcli.write.manifest import describe_files

                self.manifest = describe_files(self.sink, context)
            if beside and output.manifest and not run.dry_run:
                beside.expect(output.manifest)
                beside.put(output.manifest, [self.manifest.encode()])
            if (staging or beside) and not run.dry_run:
                from batchcli.shards.staging import commit

                commit(list(filter(None, [staging, beside])))

    def _written(self, files: Files, staging: "Staging | None", context: Context) -> Iterator[memoryview]:
        call, path = self._call, self._call.output.file
        if path and (not call.order.stream or "batch" in fields_in(path)):
            from batchcli.write.files import FileSink, StreamedFileSink

            kind = StreamedFileSink if call.order.stream else FileSink
            self.sink = kind(staging, self._wants_manifest, self._run.dry_run)
            deque(self._flow(files, context), maxlen=0)
            return
        if call.output.writes_lines:
            self.sink = LinesSink()
        else:
            from batchcli.write.rows import RowsSink

            self.sink = RowsSink()
        pieces = self._flow(files, context)
        if self._run.dry_run:
            deque(pieces, maxlen=0)
            return
        path = path and path.format(epoch=0, rank=call.order.rank or 0)
        if self._wants_manifest:
            pieces = self._recorded(pieces, shown(path or STDOUT))
        if staging and path:
            self.sink.file_count = 1
            staging.expect(path)
            staging.put(path, pieces)
        else:
            yield from pieces

    def _flow(self, files: Files, context: Context) -> Iterator[Any]:
        if not self._call.order.stream:
            return self._whole_flow(self._call, files, self.sink, context, self._run.dry_run)
        from batchcli.commands.stream import stream

        return stream(self._call, files, self.sink, context)

    def _recorded(self, pieces: Iterator[memoryview], path: str) -> Iterator[memoryview]:
        from batchcli.shards.fingerprints import Digest

        digest = Digest()
        for piece in pieces:
            digest.add(piece)
            yield piece
        total = self.sink.total()
        self.sink.files = [FileRecord(path, total.rows, total.batches, digest.size, digest.sha256)]


def staging_for(pattern: str, call: Call, run: RunOptions, files: Files, cleanup: ExitStack) -> "Staging":
    from batchcli.shards.staging import Staging

    staging = Staging(pattern, fixed_folder(pattern), run, files.paths)
    # What is known now is refused before the input is read.
    if (fields := fields_in(pattern)) <= {"split"}:
        order = call.order
        for split in ([order.only] if order.only else order.split_names) if fields else [""]:
            staging.check(pattern.format(split=split))
    if not run.dry_run:
        cleanup.enter_context(staging.opened())
    return staging
