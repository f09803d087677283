"""--index-column: each row's number in the source."""

import pyarrow as pa

from batchcli.core.arrays import Ints
from batchcli.core.column import Column
from batchcli.core.context import Context
from batchcli.core.errors import OptionError
from batchcli.core.messages import flag, quoted
from batchcli.core.table import Table
from batchcli.derive.derivation import Derivation, Placement
from batchcli.formats.input_options import InputOptions
from batchcli.formats.output_options import OutputOptions
from batchcli.plan.options import OrderOptions


def number_rows(
    table: Table, source: InputOptions, order: OrderOptions, output: OutputOptions, context: Context
) -> Derivation:
    """Return how to compute the column of --index-column, which holds each row's id."""
    name = output.index_column
    if any(column.name == name for column in table.columns):
        raise OptionError(
            f"{flag('--index-column')}: there is already a column {quoted(name)}; choose another name"
        )
    return Derivation(
        inputs=[],
        outputs=[Column(pa.field(name, pa.int64()))],
        compute=_copy_row_ids,
        placement=Placement.FIRST if output.heeds("index_column") else Placement.HIDDEN,
        is_kept=False,
    )


def _copy_row_ids(inputs: list[pa.Array], row_ids: Ints) -> list[pa.Array]:
    return [pa.array(row_ids)]
