"""--fit-from: an earlier run's options and figures, applied to a table that may have been read as other types."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa

from batchcli.core import compute as pc
from batchcli.core import text
from batchcli.core.arrays import Ints
from batchcli.core.arrow_types import is_vector
from batchcli.core.canonical import category_text
from batchcli.core.cell_kinds import BLANK
from batchcli.core.column import Column
from batchcli.core.column_finder import ColumnFinder
from batchcli.core.context import Context
from batchcli.core.errors import InputError, IntegrityError, OptionError
from batchcli.core.fitted import EarlierFit, Fitted
from batchcli.core.messages import flag, listed, quoted
from batchcli.core.notes import Reporter
from batchcli.core.paths import StandIn, display_path, is_url
from batchcli.core.table import Table
from batchcli.formats.input_options import InputOptions
from batchcli.formats.output_options import OutputOptions
from batchcli.shards.manifest import Manifest, load_manifest, read_manifest
from batchcli.transform.figures import (
    apply_figures,
    as_float_column,
    holds_numbers,
    kind_of,
    match_earlier_spelling,
    nullify_missing,
    value_type,
    was_text,
)
from batchcli.transform.in_time import prepare_columns
from batchcli.transform.labels import apply_earlier_codes


def inherit_options(
    source: InputOptions, output: OutputOptions
) -> tuple[InputOptions, OutputOptions, dict[str, Any]]:
    """Add the earlier run's figures to the options, with every option of that run that changes values.

    Where this run gives an option too, that one wins, but the --na-values of both runs apply. The third result is
    all the earlier options, as its manifest records them.
    """
    assert output.fit_from
    path = output.fit_from
    name = display_path(path)
    is_file = name.endswith(".json") if is_url(path) else isinstance(path, StandIn) or os.path.isfile(path)
    manifest = read_manifest(path) if is_file else load_manifest(path)
    if not (manifest.fitted or manifest.label_classes or manifest.options.get("tokenizer")):
        raise OptionError(f"{flag('--fit-from')}: the run of {name} fitted nothing, and coded no labels")
    try:
        earlier_source, earlier_output = _recorded_options(manifest, source)
    except (OptionError, TypeError) as error:
        raise IntegrityError(f"{name}: the manifest is damaged: its options are not valid") from error
    source = _merge_input_options(earlier_source, source)
    earlier_bare_dtype, dtype_entries = earlier_output.dtypes()
    column_dtypes = _name_columns_exactly(dtype_entries, manifest)
    bare_dtype, _ = output.dtypes()
    inherited_dtypes = [earlier_bare_dtype] if earlier_bare_dtype and not bare_dtype else []
    inherited_dtypes += [f"{column}={type}" for column, type in column_dtypes]
    earlier_fit = _describe_fit(manifest, name, cast_columns=[column for column, _ in column_dtypes])
    output = replace(output, dtype=_join_entries(inherited_dtypes, output.dtype), earlier_fit=earlier_fit)
    return source, output, manifest.options


def _merge_input_options(earlier_source: InputOptions, source: InputOptions) -> InputOptions:
    """Add the earlier run's ways of reading cells to this run's. This input may lack columns that they name."""
    return replace(
        source,
        na_values=_join_entries(earlier_source.na_values, source.na_values),
        types=_join_entries(earlier_source.types, source.types),
        date_format=_join_entries(earlier_source.date_format, source.date_format),
        list_sep=_join_entries(earlier_source.list_sep, source.list_sep),
        rename=_join_entries(earlier_source.rename, source.rename),
        trim=earlier_source.trim if source.trim is None else source.trim,
        decimal=source.decimal or earlier_source.decimal,
        optional_columns=tuple(
            column
            for entries in (
                earlier_source.column_types(),
                earlier_source.date_formats()[1],
                earlier_source.renamings(),
            )
            for column, _ in entries
        ),
    )


def _recorded_options(manifest: Manifest, source: InputOptions) -> tuple[InputOptions, OutputOptions]:
    """Return those of an earlier run's options that change values."""
    options = manifest.options
    earlier_source = InputOptions(
        source.inputs,
        na_values=tuple(options.get("na_values", ())),
        types=tuple(manifest.column_types),
        date_format=tuple(options.get("date_format", ())),
        list_sep=tuple(options.get("list_sep", ())),
        rename=tuple(manifest.renamed_columns),
        trim=options.get("trim"),
        decimal=options.get("decimal"),
    )
    return earlier_source.check_values(), OutputOptions(dtype=tuple(options.get("dtype", ()))).check_values()


def _join_entries(earlier: Iterable[str], current: Sequence[str]) -> tuple[str, ...]:
    """Return the entries of an option from both runs. This run's come last, since the last entry counts."""
    return (*(entry for entry in earlier if entry not in current), *current)


def _name_columns_exactly(entries: Sequence[tuple[str, str]], manifest: Manifest) -> list[tuple[str, str]]:
    """Replace positions by names, because this input may lack the labels."""
    finder = ColumnFinder(
        [field.name for field in manifest.schema if field.name not in manifest.lengths.values()]
    )
    return [
        (finder.one(flag("--dtype"), column) if finder.has(column) else column, type)
        for column, type in entries
    ]


def _describe_fit(manifest: Manifest, name: str, cast_columns: Sequence[str]) -> EarlierFit:
    """Return what a manifest has decided, with its columns under the names that they have in an input."""
    source_of = {made: figures.column for figures in manifest.fitted for made in figures.names}
    fills = OutputOptions(fill=tuple(manifest.options.get("fill", ()))).rules("fill")

    def sources(names: Iterable[str]) -> list[str]:
        return list(
            dict.fromkeys(
                source_of.get(column, column)
                for column in map(manifest.name_in_rows, names)
                if column not in manifest.added_columns
            )
        )

    return EarlierFit(
        name,
        manifest.label_classes,
        manifest.fitted,
        columns=sources(field.name for field in manifest.schema),
        features=sources(manifest.features),
        labels=sources(manifest.labels),
        cast_columns=cast_columns,
        named_fills=[column for column, _ in fills.named],
    )


def apply_earlier_fit(table: Table, options: OutputOptions, context: Context) -> Table:
    """Return the table with the columns, figures and label codes of an earlier run."""
    earlier = options.earlier_fit
    assert earlier
    if earlier.columns:
        table = _take_earlier_roles(table, earlier, context)
    table = replace(table, columns=match_earlier_spelling(table.columns, was_text(earlier.figures)))
    table = _apply_rules_in_time(table, earlier.figures, context)
    columns = {column.name: column for column in table.columns}
    figures = [fitted for fitted in earlier.figures if fitted.column in columns]
    for fitted in figures:
        columns[fitted.column] = _conform_type(columns[fitted.column], fitted, earlier.name)
    if figures:
        table = table.with_columns(columns)
        table = apply_figures(
            table, figures, {} if table.is_stream else _count_missing(table, figures, context), context
        )
    return apply_earlier_codes(table, earlier)


def _apply_rules_in_time(table: Table, figures: Sequence[Fitted], context: Context) -> Table:
    """Fill by previous values and read the dates of a calendar, as the earlier run did before it fitted."""
    present = {column.name for column in table.columns}
    figures = [fitted for fitted in figures if fitted.column in present]
    names_to_fill = [fitted.column for fitted in figures if fitted.fill_rule == "previous"]
    dated = [fitted.column for fitted in figures if fitted.categories_rule == "calendar"]
    return prepare_columns(table, names_to_fill, dated, context)


def _take_earlier_roles(table: Table, earlier: EarlierFit, reporter: Reporter) -> Table:
    """Keep just the earlier features, in their order, as the model needs them. The labels may be absent."""
    by_name = {column.name: column for column in table.columns}
    present_features = set(table.features)
    missing_features = [name for name in earlier.features if name not in present_features]
    if table.provenance.is_sparse:
        # A sparse file omits a numbered feature that is 0 in all its rows.
        by_name |= {name: _zero_column(name) for name in missing_features if name.isdigit()}
        missing_features = [name for name in missing_features if not name.isdigit()]
    chooses_features = bool(table.exact_names.get("features"))
    excluded_names = table.exact_names.get("exclude", ())
    if missing_features and (chooses_features or set(missing_features) & set(excluded_names)):
        option = flag("--features") if chooses_features else flag("--exclude")
        raise InputError(
            f"{flag('--fit-from')}: {earlier.name} was made with the features {listed(missing_features)}, "
            f"which {option} leaves out",
            f"pass no {option}; {flag('--label')} keeps another column, such as an id",
        )
    if missing_features:
        raise InputError(
            f"{flag('--fit-from')}: {earlier.name} was made with the features {listed(missing_features)}, "
            "which this input lacks",
            _suggest_renaming(missing_features, table.features),
        )
    labels = list(dict.fromkeys([*(name for name in earlier.labels if name in by_name), *table.labels]))
    # A column such as that of --index-column is no feature, so the model never sees it.
    index_names = [name for name in by_name if name in table.unnumbered and name not in table.features]
    kept_names = {*earlier.features, *labels, *index_names}
    if extra_names := [name for name in by_name if name not in kept_names]:
        reporter.note(
            f"leaving out {listed(extra_names)}, which {earlier.name} was made without; "
            f"{flag('--label')} keeps a column"
        )
    columns = [
        by_name[name]
        for name in dict.fromkeys([*index_names, *earlier.columns, *labels])
        if name in kept_names
    ]
    return replace(table, columns=columns, features=earlier.features, labels=labels)


def _suggest_renaming(lacking: Sequence[str], present: Sequence[str]) -> str:
    """Return a hint for features that an input lacks, with the exact option if only case or spaces differ."""
    finder = ColumnFinder(present, unnumbered=present)
    renamings = [f"{finder.one('', name)}={name}" for name in lacking if finder.has(name)]
    if not renamings:
        return f"{flag('--rename OLD=NEW')} gives a column its earlier name"
    return f"only case or spaces differ in some, so pass {flag('--rename', ','.join(renamings))}"


def _zero_column(name: str) -> Column:
    """Return the column of an index that no row of a sparse input mentions."""
    return Column(pa.field(name, pa.float64()), steps=(_repeat_zero,))


def _repeat_zero(nothing: pa.Array, row_ids: Ints) -> pa.Array:
    return pa.repeat(0.0, len(row_ids))


def _conform_type(column: Column, figures: Fitted, origin: str) -> Column:
    """Give a column the kind of type that it had when it was fitted, since a few rows may look like another type."""
    type = value_type(column.type)
    kind = kind_of(column.type)
    if is_vector(type) and figures.categories_rule == "onehot" and figures.kind == "other":
        return column
    is_blank_text = column.stats and not column.is_forced and not column.stats.kinds & ~BLANK
    if figures.kind == "text":
        if kind != "text" and not pa.types.is_nested(type):
            column = column.then(pa.string(), _as_text)
    elif pa.types.is_null(type) or is_blank_text:
        fitted_type = {"integer": pa.int64(), "float": pa.float64()}.get(figures.kind, pa.null())
        column = column.then(fitted_type, _as_nulls)
    elif _had_boolean_categories(figures) and kind in ("integer", "float"):
        column = column.then(pa.bool_(), partial(_as_booleans, column.name))
    elif figures.kind == "float" and kind != "float" and holds_numbers(type):
        column = as_float_column(column)
    needs_numbers = (
        figures.scale_rule or figures.kind in ("integer", "float")
    ) and not figures.categories_rule
    if pa.types.is_nested(type) or (needs_numbers and not holds_numbers(column.type)):
        raise InputError(
            f"{flag('--fit-from')}: column {quoted(column.name)} is {column.type}, unlike in {origin}",
            f"{flag('--na-values')} or {flag('--types')} can change how it is read",
        )
    return column


def _had_boolean_categories(figures: Fitted) -> bool:
    categories = set(figures.categories or ()) - {None}
    return bool(categories) and categories <= {"true", "false"}


def _as_booleans(name: str, numbers: pa.Array, row_ids: Ints) -> pa.Array:
    """Return false for 0 and true for 1, as databases export booleans."""
    names = category_text(numbers)
    is_other = ~text.matches(text.fill_null(names, "0"), "[01]")
    if is_other.any():
        row = int(is_other.argmax())
        raise InputError(
            f"{flag('--fit-from')}: column {quoted(name)} was fitted as true or false, "
            f"but row {row_ids[row]} has {names[row]}"
        )
    return pc.equal(names, "1")


def _as_text(values: pa.Array, row_ids: Ints) -> pa.Array:
    return category_text(values)


def _as_nulls(values: pa.Array, row_ids: Ints) -> pa.Array:
    return pa.nulls(len(values))


def _count_missing(table: Table, figures: Sequence[Fitted], context: Context) -> dict[str, int]:
    """Count the missing values of each column that has a fill."""
    missing = {fitted.column: 0 for fitted in figures if fitted.fill is not None}
    columns = [column for column in table.columns if column.name in missing]
    for counts in table.summarise(columns, _null_counts, context) if columns else ():
        for column, count in zip(columns, counts, strict=True):
            missing[column.name] += count
    return missing


def _null_counts(arrays: list[pa.Array]) -> list[int]:
    return [nullify_missing(values).null_count for values in arrays]
