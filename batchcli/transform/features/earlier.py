"""--fit-from: an earlier run's figures, applied to a table that may have been read as other types."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from batchcli.core.arrays import Ints
from batchcli.core.arrow_types import is_text
from batchcli.core.cells.kinds import BLANK
from batchcli.core.column import Column
from batchcli.core.context import Context
from batchcli.core.errors import InputError, IntegrityError, OptionError
from batchcli.core.fitted import Fitted
from batchcli.core.messages import flag, flag_of, listed, quoted
from batchcli.core.notes import Reporter
from batchcli.core.stand_in import StandIn
from batchcli.core.table import Table
from batchcli.core.urls import is_url, shown
from batchcli.core.values.canonical import canonical_text, category_text
from batchcli.formats.output_options import OutputOptions
from batchcli.shards.manifest import Manifest, load_manifest, read_manifest
from batchcli.transform.concat import ADDED_COLUMNS
from batchcli.transform.encode_labels import codes_type
from batchcli.transform.features.steps import (
    as_filler,
    as_float_column,
    coding,
    holds_numbers,
    kind_of,
    present,
    value_type,
    with_figures,
)

_BOOLEANS = {"true", "false", None}


def with_earlier_fit(table: Table, options: OutputOptions, context: Context) -> Table:
    assert options.fit_from
    path, name = options.fit_from, shown(options.fit_from)
    is_file = name.endswith(".json") if is_url(path) else isinstance(path, StandIn) or os.path.isfile(path)
    manifest = read_manifest(path) if is_file else load_manifest(path)
    if not (manifest.fitted or manifest.label_classes):
        raise OptionError(f"{flag('--fit-from')}: the run of {name} fitted nothing, and coded no labels")
    table = _in_earlier_roles(table, manifest, name, context)
    _note_other_reading(table, manifest, name, context)
    # Text, and numbers or booleans that have codes.
    was_text = {
        it.column: it.kind == "text"
        for it in manifest.fitted
        if it.kind == "text" or (it.categories and (it.kind != "other" or {*it.categories} <= _BOOLEANS))
    }
    table = table.with_columns(dict(_spelled_alike(table, was_text)))
    by_name = {it.name: it for it in table.columns}
    figures = [it for it in manifest.fitted if it.column in by_name]
    table = table.with_columns({it.column: _conformed(by_name[it.column], it, name) for it in figures})
    table = with_figures(
        table, figures, {} if table.is_stream else _missing(table, figures, context), context
    )
    classes = {label: it for label, it in manifest.label_classes.items() if label in table.labels}
    return with_classes(table, classes, f"{name}: the manifest is damaged")


def with_classes(table: Table, classes: dict[str, list[Any]], blame: str) -> Table:
    """Codes these labels by their places in the lists."""
    was_text = {name: all(isinstance(it, str) for it in own) for name, own in classes.items()}
    table = table.with_columns(dict(_spelled_alike(table, was_text)))
    coded = {
        it.name: it.then(
            codes_type(it.type), coding(_class_texts(classes[it.name], blame), keeps_missing=True)
        )
        for it in table.columns
        if it.name in classes
    }
    return replace(table.with_columns(coded), label_classes=table.label_classes | classes)


def _in_earlier_roles(table: Table, manifest: Manifest, name: str, reporter: Reporter) -> Table:
    """A model needs just its features, in their order. Its labels may be absent."""
    source_of = {made: it.column for it in manifest.fitted for made in it.names}
    added = [column for option, column in ADDED_COLUMNS.items() if manifest.options.get(option)]
    order, features, labels = (
        list(dict.fromkeys(source_of.get(it, it) for it in names if it not in added))
        for names in ([it.name for it in manifest.schema], manifest.features, manifest.labels)
    )
    if lacking := [it for it in features if it not in table.features]:
        raise InputError(
            f"{flag('--fit-from')}: {name} was made with the features {listed(lacking)}, which this input lacks",
            f"{flag('--rename OLD=NEW')} gives a column its earlier name",
        )
    by_name = {it.name: it for it in table.columns}
    labels = list(dict.fromkeys([*(it for it in labels if it in by_name), *table.labels]))
    kept = {*features, *labels}
    if others := [it for it in by_name if it not in kept]:
        reporter.note(
            f"leaving out {listed(others)}, which {name} was made without; {flag('--label')} keeps a column"
        )
    columns = [by_name[it] for it in dict.fromkeys([*order, *labels]) if it in kept]
    return replace(table, columns=columns, features=features, labels=labels, metadata={})


def _note_other_reading(table: Table, manifest: Manifest, name: str, reporter: Reporter) -> None:
    for option in ("na_values", "types", "decimal", "trim"):
        if manifest.options.get(option) and not table.read_with.get(option):
            reporter.note(
                f"warning: {name} was made with {flag_of(option)}, which {flag('--fit-from')} does not repeat"
            )


def _spelled_alike(table: Table, was_text: dict[str, bool]) -> Iterator[tuple[str, Column]]:
    """So that a cell's category does not depend on the type that its neighbours give its column."""
    for column in (it for it in table.columns if it.name in was_text and not it.is_forced):
        is_guessed = column.stats and not (column.is_partly_text or is_text(column.type))
        if was_text[column.name] and is_guessed and not pa.types.is_temporal(column.type):
            yield column.name, replace(column, field=column.field.with_type(pa.string()))
        elif not was_text[column.name] and is_text(column.type):
            yield column.name, column.then(pa.string(), _as_if_typed)


def _as_if_typed(values: pa.Array, row_ids: Ints) -> pa.Array:
    return canonical_text(values)


def _conformed(column: Column, figures: Fitted, name: str) -> Column:
    """A few rows may look like another type than many did."""
    type, kind = value_type(column.type), kind_of(column.type)
    if figures.kind == "text":
        is_scalar = not (pa.types.is_nested(type) or kind == "text")
        column = column.then(pa.string(), _as_text) if is_scalar else column
    elif pa.types.is_null(type) or (
        column.stats and not column.is_forced and not column.stats.kinds & ~BLANK
    ):
        blank = {"integer": pa.int64(), "float": pa.float64()}.get(figures.kind, pa.null())
        column = column.then(blank, _as_nulls)
    elif figures.kind == "float" and kind != "float" and holds_numbers(type):
        column = as_float_column(column)
    needs_numbers = figures.scale_rule or figures.kind in ("integer", "float")
    if (
        needs_numbers and not holds_numbers(column.type) and not figures.categories_rule
    ) or pa.types.is_nested(type):
        raise InputError(
            f"{flag('--fit-from')}: column {quoted(column.name)} is {column.type}, unlike in {name}",
            f"{flag('--na-values')} or {flag('--types')} can change how it is read",
        )
    return column


def _as_text(values: pa.Array, row_ids: Ints) -> pa.Array:
    return category_text(values)


def _as_nulls(values: pa.Array, row_ids: Ints) -> pa.Array:
    return pa.nulls(len(values))


def _missing(table: Table, figures: Sequence[Fitted], context: Context) -> dict[str, int]:
    missing = {it.column: 0 for it in figures if it.fill is not None}
    columns = [it for it in table.columns if it.name in missing]
    for counts in table.summarise(columns, _null_counts, context) if columns else ():
        for column, count in zip(columns, counts, strict=True):
            missing[column.name] += count
    return missing


def _null_counts(arrays: list[pa.Array]) -> list[int]:
    return [present(it).null_count for it in arrays]


def _class_texts(classes: list[Any], blame: str) -> list[str | None]:
    texts = [
        as_filler(it, pa.string()) if isinstance(it, bool | int | float | str) else None for it in classes
    ]
    found = [it and it[0].as_py() for it in texts]
    if None in found or len(set(found)) < len(found):
        raise IntegrityError(f"{blame}: its label classes are not distinct values")
    return found
