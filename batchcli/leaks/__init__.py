"""Compares the rows of two tables, for `check` and for --not-in. A run that compares none imports only this file."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from batchcli.core import prices
from batchcli.core.context import Context
from batchcli.core.messages import counted, flag
from batchcli.core.notes import Reporter
from batchcli.core.table import Table
from batchcli.formats.input_options import DenseNeed, InputOptions
from batchcli.plan.options import OrderOptions
from batchcli.read.inputs import list_inputs
from batchcli.read.scan import Files
from batchcli.runtime.storage.origin import Origin


def list_other_files(order: OrderOptions) -> list[str]:
    """Return the files of --not-in, which no output may replace."""
    return [entry.file for path in order.not_in for entry in list_inputs([path], Reporter())]


def list_compared_columns(order: OrderOptions) -> list[str]:
    """Return the columns that --match, --near and --overlap name in either table."""
    entries = [*order.match, *(rule.column for rule in (order.near_rule, order.overlap_rule) if rule)]
    return [name for entry in entries for name in re.split("[,:]", entry)]


def locate_other_tables(order: OrderOptions, context: Context) -> list[Files]:
    """Return the files of each table of --not-in."""
    return [Files.find(InputOptions((path,)), context).locate(context) for path in order.not_in]


def are_all_sparse(other_tables: Sequence[Files], encoding: str | None, context: Context) -> bool:
    """Whether all the tables of --not-in are LIBSVM. The input's other options play no part in recognising them."""
    return all(files.are_sparse(InputOptions((), encoding=encoding), context) for files in other_tables)


def with_dense_columns(options: InputOptions) -> InputOptions:
    """Return options that read LIBSVM as dense columns, for a comparison in which some table has another format."""
    need = DenseNeed("a comparison with a table in another format", "save both tables as LIBSVM")
    return replace(options, only_used=None, dense_need=need)


def leave_out_matches(
    table: Table, source: InputOptions, order: OrderOptions, other_tables: Sequence[Files], context: Context
) -> Table:
    """Return the table without the rows that match a row of any table of --not-in, whose files are `other_tables`."""
    if not order.not_in:
        return table
    from batchcli.leaks.comparing import Comparison, NamedTable

    ours = NamedTable.of("the input", table, source, context)
    is_kept = np.ones(table.rows, np.bool_)
    origins: list[Origin] = []
    listings = list(table.provenance.listings)
    for path, files in zip(order.not_in, other_tables, strict=True):
        # The other table may lack a column that --date-format names, so those columns are optional there.
        date_columns = tuple(column for column, _ in source.date_formats()[1])
        options = InputOptions(
            (path,), encoding=source.encoding, date_format=source.date_format, optional_columns=date_columns
        )
        # LIBSVM is read in the same form on both sides: dense or sparse.
        if not table.provenance.is_sparse:
            options = with_dense_columns(options)
        elif dense_need := source.find_dense_need():
            options = replace(options, dense_need=dense_need)
        else:
            options = replace(options, only_used=(), compares_rows=True)
        other = NamedTable.read(files, options, context)
        comparison = Comparison(ours, other, context)
        for finding in comparison.find_by_options(order):
            is_match = finding.matches >= 0
            if finding.kind == "rows":
                is_match |= comparison.match_raw_rows(files, options, source, order.match)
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
