"""Compares the rows of two tables, for `check` and for --not-in. A run that compares none imports only this file."""

from dataclasses import replace

import numpy as np

from batchcli.core import prices
from batchcli.core.context import Context
from batchcli.core.messages import counted, flag
from batchcli.core.notes import Reporter
from batchcli.core.table import Table
from batchcli.formats.input_options import InputOptions
from batchcli.plan.options import OrderOptions
from batchcli.read.inputs import list_inputs
from batchcli.runtime.storage.origin import Origin


def list_other_files(order: OrderOptions) -> list[str]:
    """Return the files of --not-in, which no output may replace."""
    return [entry.file for path in order.not_in for entry in list_inputs([path], Reporter())]


def leave_out_matches(table: Table, source: InputOptions, order: OrderOptions, context: Context) -> Table:
    """Return the table without the rows that match a row of any table of --not-in."""
    if not order.not_in:
        return table
    from batchcli.leaks.comparing import Comparison, NamedTable

    ours = NamedTable.of("the input", table, source, context)
    is_kept = np.ones(table.rows, np.bool_)
    origins: list[Origin] = []
    listings = list(table.provenance.listings)
    for path in order.not_in:
        # The other table may lack a column that --date-format names, so those columns are optional there.
        date_columns = tuple(column for column, _ in source.date_formats()[1])
        options = InputOptions(
            (path,), encoding=source.encoding, date_format=source.date_format, optional_columns=date_columns
        )
        other = NamedTable.read(options, context)
        comparison = Comparison(ours, other, context)
        for finding in comparison.find_by_options(order):
            is_match = finding.matches >= 0
            if finding.kind == "rows":
                is_match |= comparison.match_raw_rows(options, source, order.match)
            is_left_out = is_kept & is_match
            count = counted(int(is_left_out.sum()), "row")
            context.note(f"{flag('--not-in')} leaves out {count} with {finding.what} in {other.name}")
            is_kept &= ~is_left_out
        other.table.check_unchanged()
        origins += other.origins
        listings += other.table.provenance.listings
    table = replace(table, provenance=replace(table.provenance, other_origins=origins, listings=listings))
    if is_kept.all():
        return table
    context.budget.reserve(prices.kept_rows(table.rows))
    return table.with_rows(np.flatnonzero(is_kept))
