"""The samples stage: decides what the model calls one sample. By default, that is one row.

A kind of sample is a module of this package, and a line in `SAMPLE_KINDS`. Its function takes the `Samples` so far,
the Output options and the context, and returns new `Samples` in one of two ways:

- It gives a table with a row for each sample, and a selection of those rows. Planning then counts samples.
- It gives the table a `Collation`, which makes a sample of a whole batch once that has been gathered.

Padding then applies to samples of any kind.
"""

from dataclasses import replace

from batchcli.core.column_finder import ColumnFinder
from batchcli.core.context import Context
from batchcli.core.messages import flag
from batchcli.core.options import load_reference
from batchcli.core.record import record
from batchcli.core.table import Table
from batchcli.formats.output_options import OutputOptions
from batchcli.plan.options import OrderOptions
from batchcli.plan.selection import Selection


@record
class Samples:
    """What the plan stage works on: a table, the split of each of its rows, and how to draw and cut those rows."""

    table: Table
    selection: Selection
    order: OrderOptions


@record
class SampleKind:
    """One way to make samples, and the options that ask for it."""

    function: str  # module:name, within this package
    options: tuple[str, ...]  # any of these Order or Output options asks for it
    joins_rows: bool = False  # whether a sample has several source rows, so that its index column is a list

    def is_wanted(self, order: OrderOptions, output: OutputOptions) -> bool:
        return any((order if name in order.declared() else output).is_given(name) for name in self.options)


# In the order in which they run.
SAMPLE_KINDS = [
    SampleKind("documents:screen_documents", ("tokenizer", "max_length", "oversize")),
    SampleKind("sequences:form_sequences", ("seq_len",)),
    SampleKind("windows:form_windows", ("window",)),
    SampleKind("packs:form_packs", ("concat",), joins_rows=True),
]


def form_samples(samples: Samples, output: OutputOptions, context: Context) -> Samples:
    """Return the samples that the options ask for, padded if they ask for that."""
    order = samples.order
    for kind in SAMPLE_KINDS:
        if kind.is_wanted(order, output):
            samples = load_reference(__name__, kind.function)(samples, output, context)
    table = replace(samples.table, timeline=None)
    if output.pad:
        from batchcli.samples.padding import pad_lists

        table = pad_lists(table, order, output, context)
    if order.is_token_file:
        from batchcli.samples.token_columns import narrow_ids

        table = narrow_ids(table, order, output, context)
    return replace(samples, table=table.with_byte_cap(order.byte_cap, order.oversize))


def hide_window_keys(table: Table, order: OrderOptions, output: OutputOptions) -> Table:
    """Keep the columns of --time and --series out of a window's features, unless an option gives them a rule."""
    if not order.window:
        return table
    finder = ColumnFinder([column.name for column in table.columns], unnumbered=table.unnumbered)
    with_rules = [
        name for option in ("fill", "scale", "categories", "dtype") for name, _ in output.rules(option).named
    ]
    names_with_rules = {finder.one("", name) for name in with_rules if finder.has(name)}
    names_with_rules.update(output.earlier_fit.features if output.earlier_fit else ())
    keys = {finder.one(flag("--time"), order.time or ""), *finder.all(flag("--series"), order.series)}
    return replace(table, hidden=[*table.hidden, *(keys - names_with_rules)])


def joins_rows(order: OrderOptions, output: OutputOptions) -> bool:
    """Whether these options make samples whose index column lists several source rows."""
    return any(kind.joins_rows and kind.is_wanted(order, output) for kind in SAMPLE_KINDS)
