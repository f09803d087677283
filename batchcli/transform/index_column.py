"""--index-column: each row's number in the source, as the first column."""

from dataclasses import replace

import pyarrow as pa

from batchcli.core.arrays import Ints
from batchcli.core.column import Column
from batchcli.core.context import Context
from batchcli.core.errors import OptionError
from batchcli.core.messages import flag, quoted
from batchcli.core.table import Table
from batchcli.formats.output_options import OutputOptions


def with_index(table: Table, options: OutputOptions, context: Context) -> Table:
    name = options.index_column
    if any(it.name == name for it in table.columns):
        raise OptionError(
            f"{flag('--index-column')}: there is already a column {quoted(name)}; choose another name"
        )
    index = Column(pa.field(name, pa.int64()), steps=(_row_ids,))
    return replace(table, columns=[index, *table.columns])


def _row_ids(nothing: pa.Array, row_ids: Ints) -> pa.Array:
    return pa.array(row_ids)
