"""Gathers a stream: rows are encoded as they arrive, and wait in memory until their batch is complete."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeVar

from batchcli.core import prices
from batchcli.core.context import Context
from batchcli.core.encoded import Assembler
from batchcli.core.errors import InputError
from batchcli.core.messages import flag, listed
from batchcli.core.notes import Changes, Reporter
from batchcli.core.passes import row_ids_at
from batchcli.core.plan import Schedule
from batchcli.core.table import Table
from batchcli.gather.encoding import with_encoder
from batchcli.spill.store import WaitingRows

Output = TypeVar("Output")


def gather_stream(
    table: Table,
    schedule: Schedule,
    assembler: Assembler[Output],
    reopen: Callable[[Table], Assembler[Output]],
    context: Context,
) -> Iterator[Output]:
    """Yield each plan's output as soon as it is planned. `reopen` gives an assembler for columns of other types."""
    backlog = schedule.backlog
    assert backlog
    waiting_rows = WaitingRows()
    reported_changes = Changes()
    # An arrival is too small to share among threads, and its rows have been counted as progress already.
    serial_context = replace(context, reporter=Reporter(), executor=None)
    for plans in schedule.plans:
        changes = Changes()
        while backlog.arrived:
            arrival = backlog.arrived.pop(0)
            if arrival.columns is not table.columns:
                # A column that held only nulls has got a type, so the rows need a new assembler.
                _refuse_new_types(table, arrival)
                table = arrival
                assembler = reopen(table)
            encoded_table = with_encoder(arrival, assembler.encoder)
            for encoded in encoded_table.rows(range(arrival.rows), None, changes, serial_context):
                waiting_rows.add(row_ids_at(arrival.row_ids, encoded.rows), encoded.arrays)
            context.budget.check(prices.waiting_rows(waiting_rows.size))
        while backlog.skipped:
            waiting_rows.remove(backlog.skipped.pop())
        _report_new(changes, reported_changes, context)
        for plan in plans:
            if len(plan.batches):
                changes = Changes()
                row_ids = plan.batches.rows
                yield assembler.assemble(plan, waiting_rows.remove(row_ids), row_ids, changes)
                _report_new(changes, reported_changes, context)


def _refuse_new_types(table: Table, arrival: Table) -> None:
    """Rows that wait for a collation are still typed values, so rows of other types can't join them."""
    if not table.collation:
        return
    assert arrival.row_ids is not None
    old_types = {column.name: column.type for column in table.columns}
    retyped = [column.name for column in arrival.columns if column.type != old_types.get(column.name)]
    if retyped:
        raise InputError(
            f"row {arrival.row_ids[0]}: the stream's first rows had no value in {listed(retyped)}, "
            "and padding or joining lists needs each type from the start",
            f"name it with {flag('--types')}",
        )


def _report_new(changes: Changes, reported: Changes, reporter: Reporter) -> None:
    """Report each kind of change when it first occurs, since the end may never come."""
    changes.report(reporter, reported)
    reported.add(changes)
