"""`split` from end to end: it wires the four groups of options to the parts that need them."""

import os
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import field
from pathlib import Path

from batchcli.errors import OptionError
from batchcli.executors import Workers
from batchcli.job import Job, Totals, hold_plan
from batchcli.manifest import Manifest
from batchcli.options.input import InputOptions
from batchcli.options.order import OrderOptions
from batchcli.options.output import OutputOptions
from batchcli.options.run import RunOptions
from batchcli.read.locator import Locator
from batchcli.read.rejects import check_rejects_path, write_rejects
from batchcli.read.table import Files, Table, scan
from batchcli.record import record
from batchcli.report import Reporter
from batchcli.resources import resources
from batchcli.storage.scratch import Scratch
from batchcli.urls import is_url
from batchcli.write.layout import Layout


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
            from batchcli.stream.rules import check_streamable

            check_streamable(self.source, self.output, self.run)

    def lines(self) -> Generator[tuple[Layout, memoryview], None, None]:
        """The JSON lines, many at a time, with the columns that they hold. A dry run has none."""
        files = _listed(self.source, None, self.reporter)
        with resources(self.run, files.paths) as (workers, scratch):
            if self.order.stream:
                from batchcli.stream.lines import streamed_lines

                yield from streamed_lines(
                    files, self.source, self.order, self.output, workers, scratch, self.reporter
                )
            else:
                job = self._job(files, self.order, workers, scratch)
                yield from ((job.layout, it) for it in job.lines(self.run.dry_run))

    def shards(self) -> tuple[Manifest, bool]:
        """Also says whether anything was written."""
        from batchcli.folder.base import ShardFolder
        from batchcli.folder.local import LocalFolder
        from batchcli.resume import Resumption

        path, run = self.output.output, self.run
        assert path is not None
        files = _listed(self.source, path, self.reporter)
        folder: ShardFolder
        if is_url(path):
            from batchcli.folder.remote import RemoteFolder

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
            workers, scratch = cleanup.enter_context(resources(run, [*files.paths, path], shared))
            job = self._job(files, resumption.seeded(self.order), workers, scratch)
            if run.dry_run:
                return job.shards(lambda *shard: None, dry_run=True), False
            return resumption.write(job, workers, self.reporter)

    def _job(self, files: Files, order: OrderOptions, workers: Workers, scratch: Scratch) -> Job:
        table = scan(
            files,
            self.source,
            order.keys,
            workers,
            self.reporter,
            Locator(scratch, workers),
            lambda rows: hold_plan(rows, order, workers.budget),
        )
        _set_rejects_aside(table, self.run, self.reporter)
        return Job(table, order, self.output, workers, scratch, self.reporter, self.totals)


@contextmanager
def scanned(source: InputOptions, run: RunOptions, reporter: Reporter) -> Iterator[tuple[Table, Workers]]:
    """The input as `split` would read it, for those who only want to look at it."""
    files = _listed(source, None, reporter)
    with resources(run, files.paths) as (workers, scratch):
        table = scan(files, source, {}, workers, reporter, Locator(scratch, workers))
        _set_rejects_aside(table, run, reporter)
        yield table, workers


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
