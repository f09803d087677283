"""The one way from the input to the output."""

from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from batchcli.commands.call import Call
from batchcli.core.context import Context
from batchcli.gather.encode import encode
from batchcli.gather.stage import gather, rehearse
from batchcli.plan.cost import hold_plan
from batchcli.plan.schedule import plan
from batchcli.plan.selection import select
from batchcli.read.scan import Files, read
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
    # A plan that can't fit is refused as soon as the rows are counted.
    check_plan = partial(hold_plan, options=call.order, budget=context.budget)
    files = replace(files, are_apart=bool(call.order.mix))
    scan = read(files, call.reading, call.order.key_columns, context, dry_run, check_plan)
    call = call.settled(scan, context)
    table, selection = select(scan.table, call.order, context)
    table = fit(table, call.output, context)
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
