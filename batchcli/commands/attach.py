"""`run --attach` into a table: the flow runs the commands, and its last stages then write the joined rows."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from batchcli.commands.call import Call
from batchcli.commands.flow import flow
from batchcli.core.arrays import Ints
from batchcli.core.chunk import stored_for
from batchcli.core.context import Context
from batchcli.core.messages import counted, with_flags
from batchcli.core.notes import HeldNotes, Reporter
from batchcli.core.passes import bytes_in, row_ids_at
from batchcli.core.plan import Plan, Schedule
from batchcli.core.table import Table
from batchcli.formats.file_names import fields_in
from batchcli.formats.input_options import InputOptions
from batchcli.formats.output_options import OutputOptions
from batchcli.gather.blocks import check_unit
from batchcli.gather.encode import encode
from batchcli.gather.stage import gather
from batchcli.read.entry import Entry
from batchcli.read.joined import Joined
from batchcli.read.scan import Files, scan
from batchcli.runtime.storage.spool import Spool
from batchcli.write.parts import FileParts
from batchcli.write.run.batches import BatchMaker
from batchcli.write.run.sink import CommandSink
from batchcli.write.sink import Job, Sink

# The plans that are kept, and the orders that join the two sides.
_ROW_BYTES = 56
_LEAST_RESULT_BYTES = 24
_RESULTS = "the command's output"


class TableCommandSink(CommandSink):
    """It keeps the plans, and refuses early what the output could not hold."""

    final: OutputOptions

    def open(self, job: Job, context: Context) -> BatchMaker:
        self.joins_rows, self.epochs, self._rows = False, list[list[Plan]](), 0
        self.final = self.final.settled(job.input_format, context)
        self._unit = FileParts.of(job.table, self.final, context.without_notes()).unit(1, True)
        return super().open(job, context)

    def counted(self, epoch: list[Plan], batches_per_shard: int = 1) -> list[Plan]:
        if not self.epochs:
            rows = sum(len(it.batches.rows) for it in epoch) * len(self.job.schedule.epochs)
            self._context.budget.hold(_ROW_BYTES * rows, f"attaching the results of {counted(rows, 'row')}")
            if not (self.final.output or "batch" in fields_in(self.final.file or "")):
                # The results can only add to it.
                table = self.job.table
                size = bytes_in(table.source) * rows // max(table.rows, 1) + _LEAST_RESULT_BYTES * rows
                check_unit(self._unit, size, 0, 0, self._context.budget)
        self.epochs.append(epoch)
        return super().counted(epoch)


def attaching_flow(
    commands: TableCommandSink,
    batching: Call,
    call: Call,
    files: Files,
    sink: Sink[Any, Any],
    context: Context,
    dry_run: bool,
) -> Iterator[Any]:
    """`batching` makes the commands' input, and `call` says where the joined rows go."""
    # What shapes only the commands' input is not idle.
    commands.final = replace(call.output, orient=OutputOptions.orient)
    results = Spool(context.scratch)
    with closing(flow(batching, files, commands, context, dry_run)) as outputs:
        for _, output in outputs:
            results.extended(output.blocks())
    if dry_run:
        return
    job, epochs = commands.job, commands.epochs
    table = job.table
    if commands.results and commands.results.has_keys:
        table, epochs = _joined(table, epochs, results.on_disk(), context)
    schedule: Schedule = replace(job.schedule, plans=iter(epochs), plain_batches=None)
    recorded = replace(call, output=commands.final).recorded()
    options = (
        job.options
        | {it: recorded[it] for it in OutputOptions.declared() if it in recorded}
        | {"attach": True}
    )
    job = replace(
        job,
        table=table,
        schedule=schedule,
        output=commands.final,
        options=options,
        source_rows=job.table.rows,
    )
    assembler = sink.open(job, context)
    assert assembler
    yield from sink.write(gather(encode(table, assembler.encoder), sink.accept(schedule), assembler, context))


def _joined(
    table: Table, epochs: list[list[Plan]], path: str, context: Context
) -> tuple[Table, list[list[Plan]]]:
    """A row for each result, in the order of the source, and the plans over those rows."""
    options = InputOptions((path,), input_format="jsonl", encoding="utf-8")
    renamed = _Renaming(context.reporter, path)
    found = scan(Files([Entry(path)], []), options, {}, replace(context, reporter=renamed))
    results, stored = found.readers[0], {it.name: it for it in found.table.columns}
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
        source=Joined(table.source, stored_for(table.columns)[0], results, stored, rows, order),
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
