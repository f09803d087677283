"""Labels as codes: new ones for --encode-labels, or those of an earlier run, whose classes new rows must keep to."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from batchcli.core import compute as pc
from batchcli.core import prices, text
from batchcli.core.arrays import Ints, Mask
from batchcli.core.arrow_types import is_list, is_vector, list_parts, with_items, working_type
from batchcli.core.canonical import category_text
from batchcli.core.categories import CodeBook, note_lookalikes, refuse_merged_codes
from batchcli.core.column import Column, CountedStep, Step
from batchcli.core.column_finder import ColumnFinder
from batchcli.core.context import Context
from batchcli.core.errors import InputError, IntegrityError, OptionError
from batchcli.core.fitted import EarlierFit
from batchcli.core.json_cells import JsonCells
from batchcli.core.messages import counted, flag, listed, quoted
from batchcli.core.notes import Change, Reporter
from batchcli.core.table import Table
from batchcli.core.value_text import as_categories, unwrap_values
from batchcli.formats.output_options import OutputOptions
from batchcli.formats.typed.schema_metadata import make_class_label
from batchcli.transform.figures import as_filler, match_earlier_spelling, was_text

_CLASSES_SHOWN = 20


def encode_labels(table: Table, options: OutputOptions, context: Context) -> Table:
    """Code each label by the sorted values of the whole input, so that every split, rank and run has the same codes."""
    if not table.labels:
        raise OptionError(f"{flag('--encode-labels')} needs {flag('--label')} or {flag('--labels-file')}")
    by_name = {column.name: column for column in table.columns}
    # --fit-from may have coded some.
    columns = [by_name[name] for name in table.labels if name not in table.label_classes]
    refuse_merged_codes(table.source, columns, context)
    coded_columns = {}
    label_classes = dict(table.label_classes)
    for column in columns:
        classes = _find_classes(table, column, context)
        json_classes = JsonCells("string").nullable(classes).to_pylist()
        label_classes[column.name] = list(map(json.loads, json_classes))
        legend = ", ".join(f"{code}={value[:60]}" for code, value in enumerate(json_classes[:_CLASSES_SHOWN]))
        if len(json_classes) > _CLASSES_SHOWN:
            legend += f" and {len(json_classes) - _CLASSES_SHOWN:,} more, in sorted order"
        coder = flag("--encode-labels") if options.encode_labels else f"the {options.format}"
        context.note(f"{coder} codes {quoted(column.name)} as {legend}")
        note_lookalikes(column.name, classes, context)
        coded_columns[column.name] = _code_column(column, partial(_codes, CodeBook(classes)))
    return replace(table.with_columns(coded_columns), label_classes=label_classes)


def encode_sample_label(table: Table, options: OutputOptions, context: Context) -> Table:
    """Code the label of a WebDataset sample even without --encode-labels, if it is one column of names."""
    types = [working_type(column.type) for column in table.columns if column.name in table.labels]
    if types not in ([text.TEXT], [pa.bool_()]):
        return table
    if table.is_stream:
        raise OptionError(
            f"a tar holds the code of {quoted(table.labels[0])}, and a stream's classes are not known at its start",
            f"take them from an earlier run with {flag('--fit-from')}",
        )
    coded = encode_labels(table, options, context)
    # The samples hold the names too, so partitions are named for those.
    named = {
        column.name: replace(column, compared_by=column.stored)
        for column in coded.columns
        if column.name in table.labels
    }
    return coded.with_columns(named)


def name_classes(table: Table, uncoded: Table) -> Table:
    """Give each coded label the `ClassLabel` by which Hugging Face knows the names of its classes."""
    features = {column.name: column.hub_feature for column in uncoded.columns}
    named = {}
    for column in table.columns:
        classes = table.label_classes.get(column.name)
        if classes and (pa.types.is_integer(column.type) or is_list(column.type)):
            names = _look_up_names(classes, features.get(column.name))
            named[column.name] = replace(column, hub_feature=make_class_label(names, column.type))
    return table.with_columns(named)


def _look_up_names(classes: list[Any], feature: Any) -> list[Any]:
    """Return the names of the classes: their own, unless they were the codes of a `ClassLabel` in the input."""
    names = feature.get("names") if isinstance(feature, dict) else None
    if isinstance(names, list) and all(type(code) is int and 0 <= code < len(names) for code in classes):
        return [names[code] for code in classes]
    return classes


def apply_earlier_codes(table: Table, earlier: EarlierFit) -> Table:
    """Code the labels as an earlier run did. One that it did not see becomes null; see `LabelScreen`."""
    earlier_classes = _known_classes(table, earlier)
    coded = {}
    for column in match_earlier_spelling(table.columns, _were_text(earlier_classes)):
        if column.name in earlier_classes:
            names = class_names(earlier_classes[column.name], earlier.name)
            coded[column.name] = _code_column(column, partial(_codes_by_name, CodeBook(names)))
    return replace(table.with_columns(coded), label_classes=table.label_classes | earlier_classes)


def _known_classes(table: Table, earlier: EarlierFit) -> dict[str, list[Any]]:
    """Return the earlier classes of each label that this table has."""
    if earlier.columns or not earlier.label_classes:
        names = {column.name for column in table.columns}
        return {name: classes for name, classes in earlier.label_classes.items() if name in names}
    # These come from a caller, who names labels as any option does, or leaves the only one unnamed.
    if not table.labels:
        raise OptionError(f"{earlier.name} needs a label")
    if "" in earlier.label_classes and len(table.labels) > 1:
        raise OptionError(f"with several labels, {earlier.name} is a dict by label")
    finder = ColumnFinder(table.labels)
    return {
        finder.one(earlier.name, name or table.labels[0]): classes
        for name, classes in earlier.label_classes.items()
    }


class LabelScreen:
    """A step that applies --unmatched to the rows whose label is not among the classes of an earlier run."""

    def __init__(self, table: Table, earlier: EarlierFit, rule: str) -> None:
        earlier_classes = _known_classes(table, earlier)
        classes = {name: class_names(labels, earlier.name) for name, labels in earlier_classes.items()}
        categorised_labels = [
            figures
            for figures in earlier.figures
            if figures.column in earlier.labels
            and figures.categories
            and figures.categories_rule != "calendar"
        ]
        classes |= {figures.column: pa.array(figures.categories, text.TEXT) for figures in categorised_labels}
        # A list that has an unknown label among others is still a usable row, and the coding counts such labels.
        labels = [column for column in table.columns if column.name in classes and not is_list(column.type)]
        self._columns = match_earlier_spelling(
            labels, _were_text(earlier_classes) | was_text(categorised_labels)
        )
        self._classes = [classes[column.name] for column in self._columns]
        self._origin = earlier.name
        self._rule = rule
        self._has_reported = False

    def __call__(self, table: Table, context: Context) -> Table:
        """Report the rows whose label the earlier run never saw, and return the table, without them if the rule
        is drop.
        """
        find_unseen = partial(_find_unseen, list(map(CodeBook, self._classes)))
        chunks = list(table.summarise(self._columns, find_unseen, context)) if self._columns else []
        if not any(has_unseen.any() for has_unseen, _ in chunks):
            return table
        masks, names_by_chunk = zip(*chunks, strict=True)
        has_unseen = np.concatenate(masks)
        unseen = [pc.unique(text.combine(names)) for names in zip(*names_by_chunk, strict=True)]
        # Of a stream, only the first such rows are reported.
        if not self._has_reported:
            self._report(int(has_unseen.sum()), unseen, context)
            self._has_reported = True
        if self._rule != "drop":
            return table
        context.budget.reserve(prices.kept_rows(table.rows))
        return table.with_rows(np.flatnonzero(~has_unseen))

    def _report(self, rows: int, unseen: Iterable[pa.Array], reporter: Reporter) -> None:
        """Refuse, or say what becomes of, so many rows with these unseen labels."""
        described = "; ".join(
            f"{listed(names.to_pylist())} in {quoted(column.name)}, whose classes are {listed(classes.to_pylist())}"
            for column, names, classes in zip(self._columns, unseen, self._classes, strict=True)
            if len(names)
        )
        problem = f"{counted(rows, 'row')} with a label that {self._origin} does not know"
        if self._rule == "error":
            way_out = f"{flag('--unmatched null')} or {flag('--unmatched drop')} lets such rows pass"
            raise InputError(f"{problem}: {described}", way_out)
        action = "leaves out" if self._rule == "drop" else "gives no label to"
        reporter.note(f"{flag('--unmatched', self._rule)} {action} {problem}: {described}")


class UnlabelledRows:
    """A step that leaves out the rows in which a label is missing, for --unmatched drop."""

    def __init__(self, table: Table) -> None:
        self._columns = [column for column in table.columns if column.name in table.labels]
        self._has_reported = False

    def __call__(self, table: Table, context: Context) -> Table:
        masks = list(table.summarise(self._columns, _find_unlabelled, context))
        count = sum(int(mask.sum()) for mask in masks)
        if not count:
            return table
        # Of a stream, only the first such rows are reported.
        if not self._has_reported:
            names = listed(column.name for column in self._columns)
            context.note(
                f"{flag('--unmatched drop')} leaves out {counted(count, 'row')} with no label in {names}"
            )
            self._has_reported = True
        context.budget.reserve(prices.kept_rows(table.rows))
        return table.with_rows(np.flatnonzero(~np.concatenate(masks)))


def _find_unlabelled(arrays: list[pa.Array]) -> Mask:
    """Return which rows of a chunk have a label that is null, NaN or empty text."""
    is_unlabelled = np.zeros(len(arrays[0]), np.bool_)
    for values in map(unwrap_values, arrays):
        labels = values if pa.types.is_nested(values.type) else as_categories(values)
        is_unlabelled |= text.as_mask(labels.is_null())
    return is_unlabelled


def _find_unseen(
    classes_by_column: Sequence[CodeBook], arrays: list[pa.Array]
) -> tuple[Mask, list[pa.Array]]:
    """Return which rows of a chunk have a label that is not among the classes, and each column's such labels."""
    has_unseen = np.zeros(len(arrays[0]), np.bool_)
    unseen = []
    for values, classes in zip(arrays, classes_by_column, strict=True):
        names = category_text(_labels_in(values))
        is_unseen = text.as_mask(names.is_valid()) & text.as_mask(classes.look_up(names).is_null())
        has_unseen[_rows_of_labels(values)[is_unseen]] = True
        unseen.append(pc.unique(names.filter(text.from_numpy(is_unseen))))
    return has_unseen, unseen


def _were_text(label_classes: Mapping[str, list[Any]]) -> dict[str, bool]:
    """Return, for each label column, whether all its classes are text."""
    return {name: all(isinstance(label, str) for label in classes) for name, classes in label_classes.items()}


def class_names(classes: list[Any], origin: str) -> pa.Array:
    """Return classes from a manifest or a caller as the text by which labels are matched."""
    names = []
    for label in classes:
        written = as_filler(label, pa.string()) if isinstance(label, bool | int | float | str) else None
        names.append(None if written is None else written[0].as_py())
    if None in names or len(set(names)) < len(names):
        raise IntegrityError(f"{origin}: the manifest is damaged: its label classes are not distinct values")
    return pa.array(names, text.TEXT)


def _code_column(column: Column, code: Step) -> Column:
    """Return the column with its labels turned into codes by this step, counting those that are missing."""
    return column.then(_codes_type(column.type), CountedStep(code, Change.MISSING_CLASS, _count_missing))


def _count_missing(codes: pa.Array) -> int:
    count: int = codes.null_count + (codes.flatten().null_count if is_vector(codes.type) else 0)
    return count


def _codes_type(type: pa.DataType) -> pa.DataType:
    size = getattr(getattr(type, "storage_type", type), "list_size", -1)
    return pa.list_(pa.int64(), size) if is_vector(type) else pa.int64()


def _find_classes(table: Table, column: Column, context: Context) -> pa.Array:
    """Return the distinct labels of a whole column, in sorted order."""
    classes = _labels_in(pa.nulls(0, working_type(column.type)))
    if pa.types.is_nested(classes.type):
        raise OptionError(
            f"{flag('--encode-labels')}: column {quoted(column.name)} holds {column.type}, not classes"
        )
    unmerged: list[pa.Array] = []
    for distinct in table.summarise([column], lambda values: pc.unique(_labels_in(values[0])), context):
        unmerged.append(distinct)
        # Merging only when the new ones outnumber the known ones keeps the time linear.
        if sum(map(len, unmerged)) > len(classes):
            classes = pc.unique(pa.concat_arrays([classes, *unmerged]))
            unmerged = []
            context.budget.reserve(prices.classes(column.name, len(classes), classes.nbytes))
    return pc.unique(pa.concat_arrays([classes, *unmerged])).drop_null().sort()


def _codes(classes: CodeBook, values: pa.Array, row_ids: Ints) -> pa.Array:
    """Return each label's position among the classes, which have the labels' own type."""
    codes = classes.look_up(_labels_in(values))
    return with_items(unwrap_values(values), codes) if is_vector(values.type) else codes


def _codes_by_name(names: CodeBook, values: pa.Array, row_ids: Ints) -> pa.Array:
    """Return each label's position among the names of the classes, or null if it is not among them."""
    labels = pc.dictionary_encode(_labels_in(values))
    codes = names.look_up(category_text(labels.dictionary)).take(labels.indices)
    return with_items(unwrap_values(values), codes) if is_vector(values.type) else codes


def _rows_of_labels(values: pa.Array) -> Ints:
    """Return the row of each label that `_labels_in` gives."""
    rows = np.arange(len(values))
    return np.repeat(rows, np.diff(list_parts(unwrap_values(values))[0])) if is_vector(values.type) else rows


def _labels_in(values: pa.Array) -> pa.Array:
    """Return each row's label, or the items of each row's list of labels."""
    values = unwrap_values(values)
    return as_categories(unwrap_values(list_parts(values)[1]) if is_vector(values.type) else values)
