"""`run`: the flow, into a command for each batch.

The commands' bytes are written as they come. Where --attach makes a table of them, the joined rows are instead the
source of a second flow.
"""

from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from batchcli.commands.call import Call
from batchcli.commands.flow import FileSource, Input, Source, flow
from batchcli.commands.output import OpenOutput, make_plain_files, open_output
from batchcli.core import prices
from batchcli.core.arrays import Ints
from batchcli.core.chunk import stored_columns
from batchcli.core.context import Context
from batchcli.core.messages import with_flags
from batchcli.core.notes import HeldNotes, Reporter
from batchcli.core.passes import row_ids_at, source_bytes
from batchcli.core.plan import Batches, Plan
from batchcli.core.table import Table
from batchcli.formats import FORMATS
from batchcli.formats.file_names import STDOUT, fields_in, parse_ending
from batchcli.formats.input_options import InputOptions
from batchcli.formats.output_options import OutputOptions
from batchcli.formats.shard import AppendingWriter, CompressingWriter, FileWriter
from batchcli.gather.blocks import require_room_for_unit
from batchcli.read.entry import Entry
from batchcli.read.roles import choose_columns
from batchcli.read.scan import Files, scan_files
from batchcli.runtime.options import RunOptions
from batchcli.runtime.storage.spool import Spool
from batchcli.shards.destination import Destination, FileStore
from batchcli.shards.names import PatternNaming
from batchcli.write.assemblers import FileMeter, GrowingFile
from batchcli.write.files import count_least_files
from batchcli.write.parts import FileParts, write_parts
from batchcli.write.run.batches import BatchAssembler, CommandBatch
from batchcli.write.run.journal import Journal
from batchcli.write.run.options import CommandOptions
from batchcli.write.run.sink import BatchOutput, CommandSetup, CommandSink, SharedBar
from batchcli.write.run.work import Work
from batchcli.write.sink import Job

_LEAST_RESULT_BYTES = 24


class CommandRun:
    """A call of `run`, whose options have been checked. `sink` has the counts, once the run has been opened."""

    sink: CommandSink[Any]

    def __init__(self, call: Call, options: CommandOptions, run: RunOptions, reporter: Reporter) -> None:
        self._call = call
        self._options = replace(options, jobs=options.jobs or run.cores())
        self._run = run
        self._bar = SharedBar(reporter)
        output = call.output
        self._format = FORMATS[output.choose_format() or "jsonl"]
        self._codec = output.compression or parse_ending(output.file or "").codec or "none"

    @property
    def is_binary(self) -> bool:
        """Whether the options show that what goes to stdout is not text."""
        return self._codec != "none" or not self._format.is_text

    @contextmanager
    def open(self, work: Work, piece_for_each_batch: bool = False) -> Iterator[Iterator[memoryview]]:
        """Yield what goes to stdout. A `with` block that ends without an error finishes the run."""
        with self._open_journal(work) as journal:
            call = self._call
            is_dry = self._run.dry_run
            batching = replace(call, output=self._options.batch_output(call.output))
            files = _BatchingSource(batching, self._bar, call.output.output, is_dry)
            setup = CommandSetup(
                work, self._options, journal, self._bar, is_dry, partial(self._check_names, files)
            )
            if self._options.makes_table(call.output):
                opened = self._open_table(files, setup)
            else:
                self.sink = sink = _RawOutputSink(setup, self._codec, piece_for_each_batch)
                opened = open_output(call, files, self._run, self._bar, make_sink=sink.direct_to)
            with opened as output:
                yield output.stdout

    def _open_table(self, files: Source, setup: CommandSetup) -> AbstractContextManager[OpenOutput]:
        self.sink = sink = _ResultsSink(setup)
        call = self._call
        if not (call.output.output or call.output.output_file):
            call = replace(call, output=replace(call.output, output_file=STDOUT))
        return open_output(call, _ResultsSource(files, sink, setup.is_dry), self._run, self._bar)

    @contextmanager
    def _open_journal(self, work: Work) -> Iterator[Journal | None]:
        """Open the journal, if there is one, and take the seed from it if none is given."""
        if self._options.journal is None:
            yield None
            return
        journal = Journal(self._options.journal, work, self._run.fsync, self._run.dry_run, self._bar)
        with journal.opened():
            order = self._call.order
            if order.is_random:
                seed = journal.read_seed()
                if order.seed is None and not order.is_hashed and seed is not None:
                    self._bar.note(f"using the journal's seed, {seed}")
                    order = replace(order, seed=seed)
                self._call = replace(self._call, order=order.resolve(self._bar))
                journal.new_seed = self._call.order.seed
            yield journal

    def _check_names(self, files: Source, job: Job, first_epoch: list[Plan], context: Context) -> None:
        """Check the names of the output now, so that a file in the way does not come to light after the commands."""
        pattern = self._call.output.file
        if not pattern:
            return
        naming = PatternNaming(pattern, job.schedule)
        trial_destination = make_plain_files(pattern, self._call, self._run, files.paths)
        epochs = job.schedule.epochs if "epoch" in naming.fields else job.schedule.epochs[:1]
        least_files = count_least_files(first_epoch, naming.fields) * len(epochs)
        context.budget.reserve(prices.file_list(least_files))
        plans = [
            partition
            for plan in first_epoch
            for rank_plan in plan.by_rank()
            for partition in rank_plan.by_partition()
        ]
        file_plans = (file_plan for plan in plans for file_plan in plan.cut(naming.batches_per_file))
        distinct_files = {naming.identify(file_plan): file_plan for file_plan in file_plans}
        for first_file in distinct_files.values():
            for epoch in epochs:
                file = replace(first_file, epoch=epoch)
                trial_destination.expect(naming.path_of(file), naming.fields_of(file))
        trial_destination.find_stale_files()


class _BatchingSource(FileSource):
    """The input files, read with the options that make the commands' input, whatever the final output is."""

    def __init__(self, batching: Call, reporter: Reporter, output_folder: str | None, dry_run: bool) -> None:
        super().__init__(batching.source, reporter, output_folder, dry_run)
        self._batching = batching

    def open(self, call: Call, context: Context) -> AbstractContextManager[Input]:  # type: ignore[override]
        return super().open(self._batching, context)


class _RawOutputSink(CommandSink[memoryview]):
    """Writes the commands' outputs as they are, end to end: to stdout, or to the files of --output-file."""

    def __init__(self, setup: CommandSetup, codec: str, piece_for_each_batch: bool) -> None:
        super().__init__(setup)
        self._codec = codec
        self._piece_for_each_batch = piece_for_each_batch

    def direct_to(
        self, output: OutputOptions, destination: Destination, has_checksums: bool
    ) -> "_RawOutputSink":
        """Say where the outputs go, and return this sink. It serves `open_output` as a factory of sinks."""
        self._pattern = output.file
        self._destination = destination
        self._has_checksums = has_checksums
        return self

    def open(self, job: Job, context: Context) -> BatchAssembler:
        # The mark tells `verify --source` that no option could make these bytes again.
        return super().open(replace(job, options=job.options | {"run": True}), context)

    def write(self, outputs: Iterator[list[CommandBatch]]) -> Iterator[memoryview]:
        with closing(self.run_batches(outputs)) as results:
            if self._setup.is_dry:
                deque(results, maxlen=0)
            elif self._pattern:
                self._write_files(self._pattern, results)
            elif self._piece_for_each_batch:
                yield from (memoryview(b"".join(output.blocks())) for _, output in results)
            else:
                parts = ([block] for _, output in results for block in output.blocks())
                yield from (memoryview(piece) for piece in write_parts(self._make_writer(), parts) if piece)

    def _make_writer(self) -> FileWriter:
        if self._codec == "none":
            return AppendingWriter(b"")
        return CompressingWriter(b"", self._codec, self._context.tuning.text_segment_bytes, self._context)

    def _write_files(self, pattern: str, results: Iterator[BatchOutput]) -> None:
        """Append each command's output to the file that the pattern names for its batch."""
        from batchcli.write.manifest import describe_with_inputs

        naming = PatternNaming(pattern, self.job.schedule)
        store = self._destination.start(lambda: describe_with_inputs(self, self._context), self._context)
        assert store
        open_files: dict[Hashable, GrowingFile] = {}
        previous_file = None
        for plan, output in results:
            file_key = naming.identify(plan)
            if file_key not in open_files:
                open_files[file_key] = self._open_file(plan, naming, store)
            file = open_files[file_key]
            if previous_file and previous_file is not file:
                # The file stays open, since a later batch of its rank or a later epoch may add to it.
                previous_file.pause()
            previous_file = file
            file.rows += self.count_samples(plan)
            file.batches += 1
            for block in output.blocks():
                file.add([block])
            if "batch" in naming.fields:
                self.files.append(open_files.pop(file_key).close())
                previous_file = None
        for plan in self._plan_empty_files(naming):
            if naming.identify(plan) not in open_files:
                open_files[naming.identify(plan)] = self._open_file(plan, naming, store)
        self.files += (file.close() for file in open_files.values())

    def _open_file(self, plan: Plan, naming: PatternNaming, store: FileStore) -> GrowingFile:
        meter = FileMeter(naming.path_of(plan), self._has_checksums)
        self._destination.expect(meter.path, naming.fields_of(plan))
        return GrowingFile(self._make_writer(), meter, store, self._context)

    def _plan_empty_files(self, naming: PatternNaming) -> list[Plan]:
        """Return a plan with no batches for each file that must exist even if no batch goes to it."""
        if not set(naming.fields) <= {"split"}:
            return []
        no_batches = Batches.of_size(np.empty(0, np.int64), 1)
        return [
            Plan(no_batches, epoch=0, total_batches=0, split=split) for split in list(self.totals) or [None]
        ]


class _ResultsSink(CommandSink[BatchOutput]):
    """Yields the results of --attach without their rows, and keeps the plans by which they will be joined."""

    joins_rows = False
    final_output: OutputOptions  # of the table that the joined rows become

    def __init__(self, setup: CommandSetup) -> None:
        super().__init__(setup)
        self.epochs: list[list[Plan]] = []

    def open(self, job: Job, context: Context) -> BatchAssembler:
        self.final_output = self.final_output.resolve(job.input_format, context)
        final_parts = FileParts(job.table, self.final_output, context.without_notes())
        self._final_unit = final_parts.describe_unit(1, is_file=True)
        self._source_row_bytes = source_bytes(job.table.source) / max(job.table.rows, 1)
        return super().open(job, context)

    def check_first_epoch(self, plans: list[Plan]) -> None:
        super().check_first_epoch(plans)
        self._planned_rows = sum(len(plan.batches.rows) for plan in plans) * len(self.job.schedule.epochs)
        self._context.budget.reserve(prices.attached_results(self._planned_rows))
        self._require_room_for_file(_LEAST_RESULT_BYTES)

    def _require_room_for_file(self, result_bytes: int) -> None:
        """If all rows go into one file, refuse unless it can be written with results of this size for each row."""
        if self.final_output.output or "batch" in fields_in(self.final_output.file or ""):
            return
        size = int((self._source_row_bytes + result_bytes) * self._planned_rows)
        require_room_for_unit(self._final_unit, size, 0, 0, self._context.budget)

    def count(self, plans: list[Plan]) -> list[Plan]:
        self.epochs.append(plans)
        return super().count(plans)

    def write(self, outputs: Iterator[list[CommandBatch]]) -> Iterator[BatchOutput]:
        rows = 0
        text_bytes = 0
        with closing(self.run_batches(outputs)) as results:
            for plan, output in results:
                # The first results show whether the file will fit, before the other commands have been paid for.
                rows += len(plan.batches.rows)
                text_bytes += sum(map(len, output.blocks()))
                self._require_room_for_file(text_bytes // rows)
                yield plan, output


class _ResultsSource(Source):
    """The rows that the commands were given, each with its result, in the batches that they were given in."""

    def __init__(self, files: Source, commands: _ResultsSink, dry_run: bool) -> None:
        self._files = files
        self._commands = commands
        self._dry_run = dry_run

    @property
    def paths(self) -> Sequence[str]:
        return self._files.paths

    @contextmanager
    def open(self, call: Call, context: Context) -> Iterator[Job]:
        """Run the command on every batch, and yield a job whose table has the results attached to the rows."""
        commands = self._commands
        # --orient applies to the commands' input only, so the final output gets the default.
        commands.final_output = replace(call.output, orient=OutputOptions.orient)
        results = Spool(context.scratch)
        with closing(flow(call, self._files, commands, context, self._dry_run)) as outputs:
            for _, output in outputs:
                results.extended(output.blocks())
        job = commands.job
        table = job.table
        epochs = commands.epochs
        if commands.joiner and commands.joiner.has_keys and not self._dry_run:
            table, epochs = _join_results(table, epochs, results.on_disk(), context)
        recorded_options = replace(call, output=commands.final_output).recorded()
        output_options = {
            name: recorded_options[name] for name in OutputOptions.declared() if name in recorded_options
        }
        yield replace(
            job,
            table=table,
            schedule=replace(job.schedule, plans=iter(epochs), plain_batches=None),
            output=commands.final_output,
            options=job.options | output_options | {"attach": True},
            source_rows=job.table.rows,
        )


def _join_results(
    table: Table, epochs: list[list[Plan]], results_path: str, context: Context
) -> tuple[Table, list[list[Plan]]]:
    """Return a table with a row for each result, in the order of the source, and the plans over its rows."""
    from batchcli.read.joined import Joined, Pairing

    options = InputOptions((results_path,), input_format="jsonl", encoding="utf-8")
    results_context = replace(context, reporter=_ResultNotes(context.reporter, results_path))
    results = scan_files(Files([Entry(results_path)], []), options, {}, results_context)
    result_columns = {
        column.name: column for column in choose_columns(results.table, options, {}, results_context).columns
    }
    emitted_rows = np.concatenate([plan.batches.rows for plans in epochs for plan in plans])
    result_rows = np.argsort(emitted_rows, kind="stable")
    source_rows = emitted_rows[result_rows]
    any_column = stored_columns(table.columns)[0]
    table_with_results = replace(
        table,
        source=Joined(
            table.source, any_column, results.readers[0], result_columns, Pairing(source_rows, result_rows)
        ),
        columns=[*table.columns, *result_columns.values()],
        features=[*table.features, *result_columns],
        row_ids=row_ids_at(table.row_ids, source_rows),
    )
    new_positions: Ints = np.empty_like(result_rows)
    new_positions[result_rows] = np.arange(len(result_rows))
    return table_with_results, _replace_rows(epochs, new_positions)


def _replace_rows(epochs: list[list[Plan]], rows: Ints) -> list[list[Plan]]:
    """Return the same batches over other rows. `rows` has an entry for each row of each plan, in their order."""
    replaced: list[list[Plan]] = []
    start = 0
    for plans in epochs:
        replaced.append([])
        for plan in plans:
            stop = start + len(plan.batches.rows)
            replaced[-1].append(replace(plan, batches=replace(plan.batches, rows=rows[start:stop])))
            start = stop
    return replaced


class _ResultNotes(HeldNotes):
    """Rewords the notes on reading the results, whose temporary path and reading options mean nothing to the user."""

    def __init__(self, reporter: Reporter, path: str) -> None:
        super().__init__(reporter)
        self._path = path

    def note(self, message: str) -> None:
        fact = message.removeprefix(f"{self._path}: ")
        if with_flags(fact) != fact:
            fact = fact.rpartition("; ")[0]
        self._reporter.note(f"the command's output: {fact}")
