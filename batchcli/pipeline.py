"""`split` from end to end: the only module that sees all four groups of options."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import BinaryIO

from batchcli.executors import Workers, threads
from batchcli.job import Job, Totals
from batchcli.options.input import InputOptions
from batchcli.options.order import OrderOptions
from batchcli.options.output import OutputOptions
from batchcli.options.run import RunOptions
from batchcli.read.rejects import check_rejects_path, write_rejects
from batchcli.read.table import Files, Table, scan
from batchcli.report import Reporter
from batchcli.write.folder import ShardFolder
from batchcli.write.stdout import widen_pipe, write_all


@contextmanager
def scanned(source: InputOptions, run: RunOptions, reporter: Reporter) -> Iterator[tuple[Table, Workers]]:
    """The input as `split` would read it, for those who only want to look at it."""
    with ExitStack() as cleanup:
        files = Files.of(source, reporter)
        if source.rejects is not None:
            check_rejects_path(source.rejects, files.paths, None)
        workers = cleanup.enter_context(threads(run.num_workers))
        table = scan(files, source, {}, workers, reporter, cleanup)
        if source.rejects is not None:
            write_rejects(source.rejects, table.rejected, run.dry_run, reporter)
        yield table, workers


def run_split(
    source: InputOptions,
    order: OrderOptions,
    output: OutputOptions,
    run: RunOptions,
    reporter: Reporter,
    stdout: BinaryIO | None,
) -> dict[str | None, Totals]:
    with ExitStack() as cleanup:
        files = Files.of(source, reporter)
        if source.rejects is not None:
            check_rejects_path(source.rejects, files.paths, output.output)
        folder = None if output.output is None else ShardFolder(output.output, run.overwrite, files.paths)
        if folder and run.dry_run:
            folder.check()
        elif folder:
            cleanup.enter_context(folder.staged(reporter))
        # After the folder, so that the workers have stopped by the time it is cleaned up.
        workers = cleanup.enter_context(threads(run.num_workers))
        table = scan(files, source, order.keys, workers, reporter, cleanup)
        if source.rejects is not None:
            write_rejects(source.rejects, table.rejected, run.dry_run, reporter)
        job = Job(table, order, output, workers, reporter)
        if folder:
            manifest = job.shards(lambda record, payload: folder.write(record.path, payload), run.dry_run)
            if not run.dry_run:
                folder.commit(manifest)
        else:
            if stdout:
                widen_pipe(stdout)
            for lines in job.lines(run.dry_run):
                assert stdout
                write_all(stdout, lines)
        return job.totals
