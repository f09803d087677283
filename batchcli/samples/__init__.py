"""The samples stage: decides what the model calls one sample. By default, that is one row.

A kind of sample is a module of this package, and a line in `SAMPLE_KINDS`. Its function takes the table, the Order
and Output options and the context. It returns the table with a `Collation`, which makes samples of a batch's rows
once they have been gathered. Padding then applies to samples of any kind.
"""

from batchcli.core.context import Context
from batchcli.core.options import load_reference
from batchcli.core.record import record
from batchcli.core.table import Table
from batchcli.formats.output_options import OutputOptions
from batchcli.plan.options import OrderOptions


@record
class SampleKind:
    function: str  # module:name
    joins_rows: bool  # whether a sample has several source rows, so that its index column is a list


# By the option that asks for each.
SAMPLE_KINDS = {"concat": SampleKind("packs:form_packs", joins_rows=True)}


def sample_kind(output: OutputOptions) -> SampleKind | None:
    """Return the kind of sample that the options ask for, or None for plain rows."""
    return next((kind for option, kind in SAMPLE_KINDS.items() if output.is_given(option)), None)


def joins_rows(output: OutputOptions) -> bool:
    kind = sample_kind(output)
    return kind is not None and kind.joins_rows


def form_samples(table: Table, order: OrderOptions, output: OutputOptions, context: Context) -> Table:
    if kind := sample_kind(output):
        table = load_reference(__name__, kind.function)(table, order, output, context)
    if output.pad:
        from batchcli.samples.padding import pad_lists

        table = pad_lists(table, output, context)
    return table.with_byte_cap(order.byte_cap, order.oversize)
