"""The derive stage: columns that are computed from other columns, row by row, before any option names one.

A kind of derived column is a module of this package, and a line in `DERIVATIONS`. Its function takes the table, the
Input, Order and Output options and the context, and returns a `Derivation`, or None if this table needs none.
"""

from batchcli.core.context import Context
from batchcli.core.options import load_reference
from batchcli.core.table import Table
from batchcli.formats.input_options import InputOptions
from batchcli.formats.output_options import OutputOptions
from batchcli.plan.options import OrderOptions

# Each function with the option that asks for it, in the order in which they run.
DERIVATIONS = {
    "json_text:parse_json": "types",
    "row_numbers:number_rows": "index_column",
}


def derive(
    table: Table, source: InputOptions, order: OrderOptions, output: OutputOptions, context: Context
) -> Table:
    """Return the table with its derived columns, which the later stages can't tell from stored ones."""
    for function, option in DERIVATIONS.items():
        group = next(group for group in (source, order, output) if option in group.declared())
        if not group.is_given(option):
            continue
        if derivation := load_reference(__name__, function)(table, source, order, output, context):
            table = derivation.add_to(table, context)
    return table


def added_names(output: OutputOptions) -> tuple[str, ...]:
    """Return the names that `derive` will add, so that a mistyped name can be refused before the input is read."""
    return () if output.index_column is None else (output.index_column,)
