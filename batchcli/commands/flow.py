"""The one way from a source to a sink. Every command, and `TableDataset`, goes through `flow`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, TypeVar

from batchcli.commands.call import Call
from batchcli.core.context import Context
from batchcli.core.notes import Reporter
from batchcli.core.plan import Schedule
from batchcli.core.record import record
from batchcli.core.table import Table
from batchcli.derive import derive
from batchcli.formats import SPARSE_FORMAT
from batchcli.formats.input_options import InputOptions
from batchcli.gather.stage import check_without_gathering, gather
from batchcli.leaks import are_all_sparse, leave_out_matches, locate_other_tables, with_dense_columns
from batchcli.plan.cost import reserve_plan
from batchcli.plan.schedule import plan
from batchcli.plan.selection import select
from batchcli.read.roles import choose_columns
from batchcli.read.scan import Files, Scan, read_files
from batchcli.samples import Samples, form_samples, hide_window_keys
from batchcli.transform import fit, screen_labels
from batchcli.write.sink import Job, Sink
from batchcli.write.sizes import measure

if TYPE_CHECKING:
    from batchcli.read.stream import Stream

Result = TypeVar("Result")


def flow(
    call: Call, source: "Source", sink: Sink[Any, Result], context: Context, dry_run: bool = False
) -> Generator[Result, None, None]:
    """Take rows through every stage, and yield what the sink hands on.

    source → derive → select → fit → samples → plan → gather → sink
    """

    def prepare(table: Table, opened: Input, context: Context) -> Samples:
        table = derive(table, call.source, call.order, call.output, context)
        table = leave_out_matches(table, opened.reading, call.order, opened.other_tables, context)
        table = hide_window_keys(table, call.order, call.output)
        table = choose_columns(table, call.reading, call.order.key_columns, context)
        table = screen_labels(table, call.reading, call.output, context)
        table, selection = select(table, call.order, context)
        table = fit(table, call.output, context)
        return form_samples(Samples(table, selection, call.order), call.output, context)

    with source.open(call, context) as opened_source:
        if isinstance(opened_source, Job):
            # A source such as a shard folder comes with its batches already planned.
            job = opened_source
        else:
            has_default_batches = not (call.order.batch_size or call.order.has_other_cut)
            call = opened_source.call
            samples = prepare(opened_source.scan.table, opened_source, context)
            arrivals = opened_source.follow(
                samples.table, lambda head: prepare(head, opened_source, context.without_notes()).table
            )
            measure_rows = partial(measure, call.output)
            schedule = plan(samples.table, samples.selection, arrivals, samples.order, measure_rows, context)
            if call.output.is_only_copied:
                from batchcli.formats.lines.libsvm import watch_queries

                schedule = watch_queries(samples.table, schedule, context)
            job = opened_source.describe_job(samples, schedule, has_default_batches)
            # This frees the key columns' memory. The schedule keeps what it needs of them.
            del samples

        assembler = sink.open(job, context)
        if assembler is None:
            return
        if dry_run and not (sink.assembles_when_dry or job.schedule.is_stream):
            outputs = check_without_gathering(
                job.table, sink.accept(sink.limit_epochs(job.schedule, context)), assembler, context
            )
        else:
            outputs = gather(
                job.table, sink.accept(job.schedule), assembler, partial(sink.reopen, context), context
            )
        yield from sink.write(outputs)
        for tally in job.table.tallies.values():
            context.note(tally.describe())


@record
class Input:
    """A table whose batches have yet to be planned."""

    call: Call  # with nothing left to a default, a guess or chance
    scan: Scan
    reading: InputOptions  # that the scan was made with
    other_tables: Sequence[Files] = ()  # of --not-in
    stream: "Stream | None" = None

    def follow(self, table: Table, prepare: Callable[[Table], Table]) -> Iterator[Table] | None:
        """Return a stream's arrivals, each prepared as `table` was, or None if the table is whole."""
        return self.stream.follow(table, prepare) if self.stream else None

    def describe_job(self, samples: Samples, schedule: Schedule, has_default_batches: bool) -> Job:
        table = samples.table
        scan = self.scan
        options = self.call.recorded() | dict(table.exact_names)
        return Job(
            table,
            schedule,
            self.call.output,
            options,
            [*scan.origins, *table.provenance.other_origins],
            len(scan.rejected),
            scan.format,
            scan.table.rows,
            self.stream,
            has_default_batches,
        )


class Source(ABC):
    """Where a flow's rows come from."""

    @property
    @abstractmethod
    def paths(self) -> Sequence[str]:
        """The files that will be read, none of which an output may replace."""

    @abstractmethod
    def open(self, call: Call, context: Context) -> AbstractContextManager[Input | Job]:
        """Read the source. One whose batches were planned before, such as a shard folder, gives a whole `Job`."""


class FileSource(Source):
    """The files that INPUT names, scanned whole or followed as a stream."""

    def __init__(
        self,
        options: InputOptions,
        reporter: Reporter,
        output_folder: str | None = None,
        dry_run: bool = False,
    ) -> None:
        self._list_files = partial(Files.find, options, reporter, output_folder)
        self._dry_run = dry_run

    @cached_property
    def _files(self) -> Files:
        return self._list_files()

    @property
    def paths(self) -> Sequence[str]:
        return self._files.paths

    @contextmanager
    def open(self, call: Call, context: Context) -> Iterator[Input]:
        files = self._files
        if call.may_copy_by_default:
            files = files.locate(context)
            if files.are_sparse(call.reading, context):
                call = replace(call, output=replace(call.output, format=SPARSE_FORMAT.name))
        call = call.with_implied_verbatim().with_earlier_fit().with_tokenizer()
        if call.order.stream:
            with self._open_stream(call, context) as opened:
                yield opened
            return
        # A plan that can't fit is refused as soon as the rows are counted.
        check_plan = partial(reserve_plan, options=call.order, budget=context.budget)
        files = replace(files, are_apart=bool(call.order.mix))
        other_tables = locate_other_tables(call.order, context)
        reading = call.reading
        if reading.only_used is not None and not are_all_sparse(other_tables, reading.encoding, context):
            reading = with_dense_columns(reading)
        scan = read_files(files, reading, call.order.key_columns, context, self._dry_run, check_plan)
        yield Input(call.resolve(scan, context), scan, reading, other_tables)

    @contextmanager
    def _open_stream(self, call: Call, context: Context) -> Iterator[Input]:
        from batchcli.plan.stream import rows_before_first_batch
        from batchcli.read.stream import Stream

        # The seed is announced before the first row is waited for.
        call = replace(call, order=call.order.resolve(context))
        first_rows = rows_before_first_batch(call.order)
        with ExitStack() as cleanup:
            stream = Stream(self._files, call.reading, call.order.key_columns, first_rows, cleanup, context)
            yield Input(call.resolve(stream.head, context), stream.head, call.reading, stream=stream)
            stream.report_rejects()
