"""--encode-labels. Codes follow the sorted values of the whole input, so every split, rank and run has the same."""

import json
from dataclasses import replace
from functools import partial

import pyarrow as pa

from batchcli.core import compute as pc
from batchcli.core.arrays import Ints
from batchcli.core.arrow_types import is_vector, list_parts, with_items, working_type
from batchcli.core.column import Column
from batchcli.core.context import Context
from batchcli.core.errors import OptionError
from batchcli.core.messages import flag, quoted
from batchcli.core.table import Table
from batchcli.core.values.json_cells import JsonCells
from batchcli.core.values.scalars import as_categories, unwrapped
from batchcli.formats.output_options import OutputOptions

_CLASSES_SHOWN = 20
_CLASS_BYTES = 400


def with_label_codes(table: Table, options: OutputOptions, context: Context) -> Table:
    if not table.labels:
        raise OptionError(f"{flag('--encode-labels')} needs {flag('--label')} or {flag('--labels-file')}")
    by_name, coded, label_classes = {it.name: it for it in table.columns}, {}, {}
    # --fit-from may have coded some.
    for column in (by_name[it] for it in table.labels if it not in table.label_classes):
        classes = _classes(table, column, context)
        written = JsonCells("string").nullable(classes).to_pylist()
        label_classes[column.name] = list(map(json.loads, written))
        shown = ", ".join(f"{code}={value[:60]}" for code, value in enumerate(written[:_CLASSES_SHOWN]))
        if len(written) > _CLASSES_SHOWN:
            shown += f" and {len(written) - _CLASSES_SHOWN:,} more, in sorted order"
        context.note(f"{flag('--encode-labels')} codes {quoted(column.name)} as {shown}")
        coded[column.name] = column.then(codes_type(column.type), partial(_codes, classes))
    return replace(table.with_columns(coded), label_classes=table.label_classes | label_classes)


def codes_type(type: pa.DataType) -> pa.DataType:
    size = getattr(getattr(type, "storage_type", type), "list_size", -1)
    return pa.list_(pa.int64(), size) if is_vector(type) else pa.int64()


def _classes(table: Table, column: Column, context: Context) -> pa.Array:
    classes, found = _labels_in(pa.nulls(0, working_type(column.type))), list[pa.Array]()
    if pa.types.is_nested(classes.type):
        raise OptionError(
            f"{flag('--encode-labels')}: column {quoted(column.name)} holds {column.type}, not classes"
        )
    for own in table.summarise([column], lambda values: pc.unique(_labels_in(values[0])), context):
        found.append(own)
        if sum(map(len, found)) > len(classes):
            classes, found = pc.unique(pa.concat_arrays([classes, *found])), []
            size = _CLASS_BYTES * len(classes) + 8 * classes.nbytes
            context.budget.hold_once(column.name, size, f"the classes of {quoted(column.name)}")
    return pc.unique(pa.concat_arrays([classes, *found])).drop_null().sort()


def _codes(classes: pa.Array, values: pa.Array, row_ids: Ints) -> pa.Array:
    codes = pc.index_in(_labels_in(values), classes).cast(pa.int64())
    return with_items(unwrapped(values), codes) if is_vector(values.type) else codes


def _labels_in(values: pa.Array) -> pa.Array:
    """A row's label, or each of its list of labels."""
    values = unwrapped(values)
    return as_categories(unwrapped(list_parts(values)[1]) if is_vector(values.type) else values)
