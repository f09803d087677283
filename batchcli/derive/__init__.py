"""The derive stage: columns that are computed from other columns, row by row, before any option names one.

A kind of derived column is a module of this package, and a line in `DERIVATIONS`. Its function takes the table, the
Input, Order and Output options and the context, and returns a `Derivation`, or None if this table needs none.
"""

from dataclasses import replace

import pyarrow as pa

from batchcli.core.arrow_types import is_vector
from batchcli.core.column_finder import ColumnFinder
from batchcli.core.context import Context
from batchcli.core.messages import flag
from batchcli.core.options import load_reference
from batchcli.core.table import Table
from batchcli.formats.input_options import InputOptions
from batchcli.formats.output_options import OutputOptions
from batchcli.plan.options import OrderOptions
from batchcli.plan.token_options import INPUT_IDS, TOKEN_LABELS, TOKEN_TYPES

# Each function with the option that asks for it, in the order in which they run.
DERIVATIONS = {
    "parsed_cells:parse_json": "types",
    "parsed_cells:parse_lists": "list_sep",
    "row_numbers:number_rows": "index_column",
    "tokens:tokenize": "tokenizer",
}


def derive(
    table: Table, source: InputOptions, order: OrderOptions, output: OutputOptions, context: Context
) -> Table:
    """Return the table with its derived columns, which the later stages can't tell from stored ones."""
    if source.embed or output.has_samples or any(column.is_reference for column in table.columns):
        from batchcli.derive.files import carry_files

        table = carry_files(table, source, order, output, context)
    if any(order.key_columns.values()) and any(pa.types.is_struct(column.type) for column in table.columns):
        from batchcli.derive.files import compare_stored_keys

        table = compare_stored_keys(table, order, context)
    for function_reference, option in DERIVATIONS.items():
        # Each derivation is turned on by one option, which may belong to any of the three groups.
        group = next(group for group in (source, order, output) if option in group.declared())
        if not group.is_given(option):
            continue
        if derivation := load_reference(__name__, function_reference)(table, source, order, output, context):
            table = derivation.add_to(table, context)
    return _hide_all_but_tokens(table, order) if order.writes_only_tokens else table


def _hide_all_but_tokens(table: Table, order: OrderOptions) -> Table:
    """Leave out what can't be written beside joined tokens, so that it is not read, and plays no part in --dedupe."""
    names = [column.name for column in table.columns]
    finder = ColumnFinder(names, unnumbered=table.unnumbered)
    kept_names = {finder.one(flag("--length"), order.length_column or "")}
    if not order.is_token_file:
        kept_names |= {column.name for column in table.columns if is_vector(column.type)}
        kept_names |= set(table.unnumbered).difference(table.hidden)
    stand_ins = {
        name: [substitute for substitute in substitutes if substitute in kept_names]
        for name, substitutes in table.stand_ins.items()
    }
    return replace(
        table,
        hidden=[*table.hidden, *(name for name in names if name not in kept_names)],
        stand_ins=stand_ins,
    )


def added_names(source: InputOptions, order: OrderOptions, output: OutputOptions) -> tuple[str, ...]:
    """Return the names that `derive` may add, so that a mistyped name can be refused before the input is read."""
    tokens = (INPUT_IDS, TOKEN_LABELS, TOKEN_TYPES) if order.tokenizer else ()
    files = ("image", "audio", "video", "file") if source.embed else ()
    index = () if output.index_column is None else (output.index_column,)
    return (*index, *tokens, *files)
