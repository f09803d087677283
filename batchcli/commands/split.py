"""`split` from end to end: it wires the four groups of options to the parts that need them."""

import os
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import field
from pathlib import Path

from batchcli.commands.flow import Job, Totals, hold_plan
from batchcli.core.context import Context
from batchcli.core.errors import OptionError
from batchcli.core.layout import Layout
from batchcli.core.messages import Reporter
from batchcli.core.record import record
from batchcli.core.urls import is_url
from batchcli.formats.input_options import InputOptions
from batchcli.formats.output_options import OutputOptions
from batchcli.formats.text.rejects import check_rejects_path, write_rejects
from batchcli.plan.options import OrderOptions
from batchcli.read.locator import Locator
from batchcli.read.scan import Files, Table, scan
from batchcli.runtime.lending import resources
from batchcli.runtime.options import RunOptions
from batchcli.runtime.storage.scratch import Scratch
from batchcli.shards.manifest import Manifest


@record
class Split:
    """One call of `split`. It can be run once."""

    source: InputOptions
    order: OrderOptions
    output: OutputOptions
    run: RunOptions
    reporter: Reporter
    totals: dict[str | None, Totals] = field(default_factory=dict)  # of what is emitted, by split

    def __post_init__(self) -> None:
        if self.output.output is None and self.run.cluster:
            raise OptionError(
                "--cluster needs -o DIR: its workers write the shards, and no row comes back here"
            )
        if self.output.output and self.run.temp_dir and _is_inside(self.run.temp_dir, self.output.output):
            raise OptionError("--temp-dir can't be inside the output folder, which holds only shards")
        if self.order.stream:
            check_streamable(self.source, self.output, self.run)

    def lines(self) -> Generator[tuple[Layout, memoryview], None, None]:
        """The JSON lines, many at a time, with the columns that they hold. A dry run has none."""
        files = _listed(self.source, None, self.reporter)
        with resources(self.run, files.paths) as (context, scratch):
            if self.order.stream:
                from batchcli.commands.stream import streamed_lines

                yield from streamed_lines(
                    files, self.source, self.order, self.output, context, scratch, self.reporter
                )
            else:
                job = self._job(files, self.order, context, scratch)
                yield from ((job.layout, it) for it in job.lines(self.run.dry_run))

    def shards(self) -> tuple[Manifest, bool]:
        """Also says whether anything was written."""
        from batchcli.shards.folder import ShardFolder
        from batchcli.shards.local import LocalFolder
        from batchcli.write.folder import Resumption

        path, run = self.output.output, self.run
        assert path is not None
        files = _listed(self.source, path, self.reporter)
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
                cleanup.enter_context(folder.staged(self.reporter))
            resumption = Resumption(folder, run)
            # After the folder, so that the workers have stopped by the time it is cleaned up.
            shared = None if run.dry_run else folder.spill_folder
            context, scratch = cleanup.enter_context(resources(run, [*files.paths, path], shared))
            job = self._job(files, resumption.seeded(self.order), context, scratch)
            if run.dry_run:
                return job.shards(lambda *shard: None, dry_run=True), False
            return resumption.write(job, context, self.reporter)

    def _job(self, files: Files, order: OrderOptions, context: Context, scratch: Scratch) -> Job:
        table = scan(
            files,
            self.source,
            order.keys,
            context,
            self.reporter,
            Locator(scratch, context),
            lambda rows: hold_plan(rows, order, context.budget),
        )
        _set_rejects_aside(table, self.run, self.reporter)
        return Job(table, order, self.output, context, scratch, self.reporter, self.totals)


@contextmanager
def scanned(source: InputOptions, run: RunOptions, reporter: Reporter) -> Iterator[tuple[Table, Context]]:
    """The input as `split` would read it, for those who only want to look at it."""
    files = _listed(source, None, reporter)
    with resources(run, files.paths) as (context, scratch):
        table = scan(files, source, {}, context, reporter, Locator(scratch, context))
        _set_rejects_aside(table, run, reporter)
        yield table, context


def _is_inside(path: str, folder: str) -> bool:
    inner, outer = (Path(it if is_url(it) else os.path.realpath(it)) for it in (path, folder))
    return inner.is_relative_to(outer)


def _listed(source: InputOptions, folder: str | None, reporter: Reporter) -> Files:
    files = Files.of(source, reporter)
    if source.rejects is not None:
        check_rejects_path(source.rejects, files.paths, folder)
    return files


def _set_rejects_aside(table: Table, run: RunOptions, reporter: Reporter) -> None:
    if table.options.rejects is not None:
        write_rejects(table.options.rejects, table.rejected, run.dry_run, reporter)


def check_streamable(source: InputOptions, output: OutputOptions, run: RunOptions) -> None:
    if output.output is not None:
        raise OptionError("--stream writes to stdout only; without it, -o takes input of any size")
    for flag, is_given in (
        ("--labels-file", source.labels_file is not None),
        ("--encode-labels", output.encode_labels),
        ("--dry-run", run.dry_run),
    ):
        if is_given:
            raise OptionError(f"{flag} needs the whole input, and --stream makes one pass as rows arrive")
