"""The one way from the input to the output."""

from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from batchcli.commands.call import Call
from batchcli.core.context import Context
from batchcli.core.table import Table
from batchcli.gather.encode import encode
from batchcli.gather.stage import gather, rehearse
from batchcli.plan.cost import hold_plan
from batchcli.plan.rules import refuse_training_on_the_future
from batchcli.plan.schedule import plan
from batchcli.plan.selection import Selection, select
from batchcli.read.scan import Files, Scan, read
from batchcli.transform import fit
from batchcli.write.sink import Job, Sink
from batchcli.write.sizes import measure

Result = TypeVar("Result")
# `flow`, or one that does more on the way.
Flow = Callable[[Call, Files, Sink[Any, Any], Context, bool], Iterator[Any]]


def flow(
    call: Call, files: Files, sink: Sink[Any, Result], context: Context, dry_run: bool = False
) -> Generator[Result, None, None]:
    """read → select → fit → plan → encode → gather → assemble → write"""
    call, scan = read_input(call, files, context, dry_run)
    table, selection = prepare(scan.table, call, context)
    table = table.with_byte_cap(call.order.byte_cap, call.order.oversize)
    sizes = measure(table, call.output, context) if call.order.max_bytes else None
    schedule = plan(table, selection, call.order, sizes, context)
    # The schedule keeps what it needs of the keys.
    del selection
    assembler = sink.open(
        Job(table, schedule, call.output, call.recorded(), scan.origins, len(scan.rejected), scan.format),
        context,
    )
    if assembler is None:
        return
    is_rehearsal = dry_run and not sink.assembles_when_dry
    rows = encode(table, assembler.encoder)
    schedule = sink.accept(sink.sampled(schedule, context) if is_rehearsal else schedule)
    outputs = (
        rehearse(rows, schedule, context) if is_rehearsal else gather(rows, schedule, assembler, context)
    )
    yield from sink.write(outputs)


def read_input(call: Call, files: Files, context: Context, dry_run: bool = False) -> tuple[Call, Scan]:
    """Scan the input. The call comes back with nothing left to a default, a guess or chance."""
    refuse_training_on_the_future(call.order)
    call = call.with_earlier_fit()
    # A plan that can't fit is refused as soon as the rows are counted.
    check_plan = partial(hold_plan, options=call.order, budget=context.budget)
    files = replace(files, are_apart=bool(call.order.mix))
    scan = read(files, call.reading, call.order.key_columns, context, dry_run, check_plan)
    return call.settled(scan, context), scan


def prepare(table: Table, call: Call, context: Context) -> tuple[Table, Selection]:
    """Choose each split's rows, and give the table its transforms, fitted on the training rows."""
    if earlier := call.output.earlier_fit:
        from batchcli.transform.labels import screen_labels

        table = screen_labels(table, earlier, call.source.unmatched, context)
    table, selection = select(table, call.order, context)
    return fit(table, call.output, context), selection
