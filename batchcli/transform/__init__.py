"""The fit stage: transforms of columns, with whatever figures they need from the whole table.

A transform is a module of this package, and a line in `TRANSFORMS`. Its function takes the table, the Output
options and the context, and gives the table with other columns. Their steps run only on the rows that are emitted.
"""

from batchcli.core.context import Context
from batchcli.core.options import load_reference
from batchcli.core.table import Table
from batchcli.formats.input_options import InputOptions
from batchcli.formats.output_options import OutputOptions

# Each function with the options that ask for it, in the order in which they run.
TRANSFORMS = {
    "fitting:fit_features": ("fill", "scale", "categories"),
    "earlier_fit:apply_earlier_fit": ("earlier_fit",),
    "labels:encode_labels": ("encode_labels",),
    "labels:encode_sample_label": ("has_samples",),
    "casts:cast_to_dtypes": ("dtype",),
    "casts:round_floats_for_array": ("format",),
    "casts:cast_to_time_unit": ("time_unit", "format"),
}


def fit(table: Table, options: OutputOptions, context: Context) -> Table:
    """Return the table with every transform that the options ask for, fitted on its training rows."""
    uncoded = table
    for transform, names in TRANSFORMS.items():
        if any(getattr(options, name) for name in names):
            table = load_reference(__name__, transform)(table, options, context)
    if table.label_classes and options.names_classes:
        from batchcli.transform.labels import name_classes

        return name_classes(table, uncoded)
    return table


def screen_labels(table: Table, source: InputOptions, output: OutputOptions, context: Context) -> Table:
    """Apply --unmatched to the rows whose label is missing, or unknown to an earlier fit, before rows are selected."""
    # A window needs its rows to be consecutive.
    if source.unmatched == "drop" and table.labels and not source.makes_windows:
        from batchcli.transform.labels import UnlabelledRows

        table = table.apply(UnlabelledRows(table), context)
    if output.earlier_fit is None:
        return table
    from batchcli.transform.labels import LabelScreen

    return table.apply(LabelScreen(table, output.earlier_fit, source.unmatched), context)
