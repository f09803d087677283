"""The fit stage: transforms of columns, with whatever figures they need from the whole table.

A transform is a module of this package, and a line in `TRANSFORMS`. Its function takes the table, the Output
options and the context, and gives the table with other columns. Their steps run only on the rows that are emitted.
"""

from batchcli.core.context import Context
from batchcli.core.options import loaded
from batchcli.core.table import Table
from batchcli.formats.output_options import OutputOptions

# By the option that asks for each, in the order in which they run.
TRANSFORMS = {
    "index_column": "index_column:with_index",
    "encode_labels": "encode_labels:with_label_codes",
    "dtype": "dtype:with_dtypes",
    "pad": "pad:with_padding",
}


def fit(table: Table, options: OutputOptions, context: Context) -> Table:
    for name in filter(options.is_given, TRANSFORMS):
        table = loaded(__name__, TRANSFORMS[name])(table, options, context)
    return table
