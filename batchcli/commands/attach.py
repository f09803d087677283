"""`run --attach` into a table. One flow runs the commands, and the joined rows are the source of a second one."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace

import numpy as np

from batchcli.commands.call import Call
from batchcli.commands.flow import Source, flow
from batchcli.commands.rules import check_format
from batchcli.core.arrays import Ints
from batchcli.core.chunk import stored_columns
from batchcli.core.context import Context
from batchcli.core.messages import counted, with_flags
from batchcli.core.notes import HeldNotes, Reporter
from batchcli.core.passes import row_ids_at, source_bytes
from batchcli.core.plan import Plan
from batchcli.core.table import Table
from batchcli.formats.file_names import fields_in
from batchcli.formats.input_options import InputOptions
from batchcli.formats.output_options import OutputOptions
from batchcli.gather.blocks import require_room_for_unit
from batchcli.plan.options import OrderOptions
from batchcli.read.entry import Entry
from batchcli.read.joined import Joined
from batchcli.read.roles import choose_columns
from batchcli.read.scan import Files, scan
from batchcli.runtime.storage.spool import Spool
from batchcli.write.parts import FileParts
from batchcli.write.run.batches import BatchMaker
from batchcli.write.run.sink import CommandSink
from batchcli.write.sink import Job

# The plans that are kept, and the orders that join the two sides.
_ROW_BYTES = 56
_LEAST_RESULT_BYTES = 24
_RESULTS = "the command's output"


class TableCommandSink(CommandSink):
    """It keeps the plans, and refuses early what the output could not hold."""

    final: OutputOptions

    def open(self, job: Job, context: Context) -> BatchMaker:
        self.joins_rows, self.epochs, self._rows = False, list[list[Plan]](), 0
        check_format(OrderOptions(), self.final, job.input_format)
        self.final = self.final.resolve(job.input_format, context)
        self._unit = FileParts.of(job.table, self.final, context.without_notes()).unit(1, True)
        return super().open(job, context)

    def counted(self, epoch: list[Plan], batches_per_shard: int = 1) -> list[Plan]:
        if not self.epochs:
            rows = sum(len(it.batches.rows) for it in epoch) * len(self.job.schedule.epochs)
            self._context.budget.hold(_ROW_BYTES * rows, f"attaching the results of {counted(rows, 'row')}")
            if not (self.final.output or "batch" in fields_in(self.final.file or "")):
                # The results can only add to it.
                table = self.job.table
                size = source_bytes(table.source) * rows // max(table.rows, 1) + _LEAST_RESULT_BYTES * rows
                require_room_for_unit(self._unit, size, 0, 0, self._context.budget)
        self.epochs.append(epoch)
        return super().counted(epoch)


class ResultsSource(Source):
    """The rows that the commands were given, each with its result, in the batches that they were given in."""

    def __init__(self, batching: Call, files: Source, commands: TableCommandSink, dry_run: bool) -> None:
        """`batching` has the options that make the commands' input."""
        self._batching = batching
        self._files = files
        self._commands = commands
        self._dry_run = dry_run

    @property
    def paths(self) -> Sequence[str]:
        return self._files.paths

    @contextmanager
    def open(self, call: Call, context: Context) -> Iterator[Job]:
        commands = self._commands
        # --orient shapes the commands' input, so it is not idle even though the table has no use for it.
        commands.final = replace(call.output, orient=OutputOptions.orient)
        results = Spool(context.scratch)
        with closing(flow(self._batching, self._files, commands, context, self._dry_run)) as outputs:
            for _, output in outputs:
                results.extended(output.blocks())
        job = commands.job
        table = job.table
        epochs = commands.epochs
        if commands.results and commands.results.has_keys and not self._dry_run:
            table, epochs = _joined(table, epochs, results.on_disk(), context)
        recorded = replace(call, output=commands.final).recorded()
        output_options = {name: recorded[name] for name in OutputOptions.declared() if name in recorded}
        yield replace(
            job,
            table=table,
            schedule=replace(job.schedule, plans=iter(epochs), plain_batches=None),
            output=commands.final,
            options=job.options | output_options | {"attach": True},
            source_rows=job.table.rows,
        )


def _joined(
    table: Table, epochs: list[list[Plan]], path: str, context: Context
) -> tuple[Table, list[list[Plan]]]:
    """A row for each result, in the order of the source, and the plans over those rows."""
    options = InputOptions((path,), input_format="jsonl", encoding="utf-8")
    renamed = _Renaming(context.reporter, path)
    of_results = replace(context, reporter=renamed)
    found = scan(Files([Entry(path)], []), options, {}, of_results)
    results = found.readers[0]
    stored = {column.name: column for column in choose_columns(found.table, options, {}, of_results).columns}
    emitted = np.concatenate([it.batches.rows for plans in epochs for it in plans])
    order = np.argsort(emitted, kind="stable")
    places: Ints = np.empty_like(order)
    places[order] = np.arange(len(order))
    rows, done = emitted[order], 0

    def moved(plan: Plan) -> Plan:
        nonlocal done
        own = places[done : (done := done + len(plan.batches.rows))]
        return replace(plan, batches=replace(plan.batches, rows=own))

    joined = replace(
        table,
        source=Joined(table.source, stored_columns(table.columns)[0], results, stored, rows, order),
        columns=[*table.columns, *stored.values()],
        features=[*table.features, *stored],
        row_ids=row_ids_at(table.row_ids, rows),
    )
    return joined, [list(map(moved, plans)) for plans in epochs]


class _Renaming(HeldNotes):
    """The path of a temporary file means nothing to the user, nor do the options for reading it."""

    def __init__(self, reporter: Reporter, path: str) -> None:
        super().__init__(reporter)
        self._path = path

    def note(self, message: str) -> None:
        fact = message.removeprefix(f"{self._path}: ")
        self._reporter.note(f"{_RESULTS}: {fact if with_flags(fact) == fact else fact.rpartition('; ')[0]}")
