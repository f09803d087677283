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

    def prepare(source_input: Input, table: Table, context: Context) -> Samples:
        call = source_input.call
        table = derive(table, call.source, call.order, call.output, context)
        table = leave_out_matches(table, source_input.reading, call.order, source_input.other_tables, context)
        table = hide_window_keys(table, call.order, call.output)
        table = choose_columns(table, call.reading, call.order.key_columns, context)
        table = screen_labels(table, call.reading, call.output, context)
        table, selection = select(table, call.order, context)
        table = fit(table, call.output, context)
        return form_samples(Samples(table, selection, call.order), call.output, context)

    with source.open(call, context) as opened:
        if isinstance(opened, Job):
            # A source such as a shard folder comes with its batches already planned.
            job = opened
        else:
            samples = prepare(opened, opened.scan.table, context)
            arrivals = opened.follow(
                samples.table, lambda head: prepare(opened, head, context.without_notes()).table
            )
            measure_rows = partial(measure, opened.call.output)
            schedule = plan(samples.table, samples.selection, arrivals, samples.order, measure_rows, context)
            job = opened.describe_job(samples.table, schedule, context)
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
    has_default_batches: bool  # whether no option that the user gave says where a batch ends
    other_tables: Sequence[Files] = ()  # of --not-in
    stream: "Stream | None" = None

    def follow(self, table: Table, prepare: Callable[[Table], Table]) -> Iterator[Table] | None:
        """Return a stream's arrivals, each prepared as `table` was, or None if the table is whole."""
        return self.stream.follow(table, prepare) if self.stream else None

    def describe_job(self, table: Table, schedule: Schedule, context: Context) -> Job:
        """Return what a sink needs to know: the prepared table, its batches, and where they came from."""
        if self.call.output.is_only_copied:
            from batchcli.formats.lines.libsvm import watch_queries

            schedule = watch_queries(table, schedule, context)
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
            self.has_default_batches,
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
                call = call.with_sparse_output()
        call = call.with_implied_verbatim().with_earlier_fit().with_tokenizer()
        if call.order.stream:
            with self._open_stream(call, context) as opened:
                yield opened
        else:
            yield self._scan(files, call, context)

    def _scan(self, files: Files, call: Call, context: Context) -> Input:
        """Read the files whole, and locate the tables of --not-in."""
        files = replace(files, are_apart=bool(call.order.mix))
        other_tables = locate_other_tables(call.order, context)
        reading = call.reading
        if reading.only_used is not None and not are_all_sparse(other_tables, reading.encoding, context):
            reading = with_dense_columns(reading)
        # A plan that can't fit is refused as soon as the rows are counted.
        check_plan = partial(reserve_plan, options=call.order, budget=context.budget)
        scan = read_files(files, reading, call.order.key_columns, context, self._dry_run, check_plan)
        return Input(call.resolve(scan, context), scan, reading, call.has_default_batches, other_tables)

    @contextmanager
    def _open_stream(self, call: Call, context: Context) -> Iterator[Input]:
        from batchcli.plan.stream import rows_before_first_batch
        from batchcli.read.stream import Stream

        has_default_batches = call.has_default_batches
        # The seed is announced before the first row is waited for.
        call = replace(call, order=call.order.resolve(context))
        first_rows = rows_before_first_batch(call.order)
        with ExitStack() as cleanup:
            stream = Stream(self._files, call.reading, call.order.key_columns, first_rows, cleanup, context)
            resolved_call = call.resolve(stream.head, context)
            yield Input(resolved_call, stream.head, call.reading, has_default_batches, stream=stream)
            stream.report_rejects()
