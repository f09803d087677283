"""Opens the inputs, scans them from end to end, and makes one table of all their columns."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from batchcli.core import prices
from batchcli.core.arrays import Ints, bounds_of
from batchcli.core.column_finder import ColumnFinder, KeyNames
from batchcli.core.context import Context
from batchcli.core.errors import InputError, OptionError
from batchcli.core.messages import counted, flag, flag_of, quoted
from batchcli.core.notes import Reporter
from batchcli.core.paths import display_path
from batchcli.core.record import record
from batchcli.core.table import Provenance, Table, blaming_changes
from batchcli.formats import FORMATS
from batchcli.formats.input_options import InputOptions
from batchcli.formats.reader import Reader, forced_types
from batchcli.formats.text.rejects import Rejected, kept_row_ids
from batchcli.read.entry import Entry
from batchcli.read.inputs import list_inputs
from batchcli.read.labels import Labelled
from batchcli.read.labels_file import for_labels, scan_labels
from batchcli.read.locator import Locator
from batchcli.read.opening import open_file
from batchcli.read.rejects import check_rejects_path, write_rejects
from batchcli.read.roles import check_names
from batchcli.read.small_files import runs, scan_joined
from batchcli.read.split_names import check_splits
from batchcli.read.union import Union
from batchcli.runtime.storage.origin import Origin, check_all_unchanged

_MOST_NOTES = 20


@record
class Files:
    """The inputs, listed but not yet opened."""

    features: Sequence[Entry]
    labels: Sequence[Entry]
    are_apart: bool = False  # whether each must have a reader of its own, as for `inspect`

    @classmethod
    def of(cls, options: InputOptions, reporter: Reporter, output_folder: str | None = None) -> "Files":
        labels = [] if options.labels_file is None else list_inputs([options.labels_file], reporter)
        found = cls(list_inputs(options.inputs, reporter), labels)
        if options.rejects is not None:
            check_rejects_path(options.rejects, found.paths, output_folder)
        return found

    @property
    def paths(self) -> list[str]:
        return [it.file for it in (*self.features, *self.labels)]


@record
class Scan:
    """The input, read once from end to end."""

    table: Table
    format: str
    origins: Sequence[Origin]
    readers: Sequence[Reader]  # one for each of `origins`, if the files `are_apart`
    rejected: Sequence[Rejected]


def read(
    files: Files,
    options: InputOptions,
    keys: KeyNames,
    context: Context,
    dry_run: bool = False,
    counted_rows: Callable[[int], None] | None = None,
) -> Scan:
    """`keys` names the key columns, by their option. `counted_rows` hears of the row count as soon as it is known."""
    found = scan(files, options, keys, context, counted_rows)
    if options.rejects is not None:
        write_rejects(options.rejects, found.rejected, dry_run, context)
    return found


def scan(
    files: Files,
    options: InputOptions,
    keys: KeyNames,
    context: Context,
    counted_rows: Callable[[int], None] | None = None,
) -> Scan:
    locator = Locator(context)
    inputs, label_inputs = locator.locate(files.features), locator.locate(files.labels)
    origins = [origin for _, origin in (*inputs, *label_inputs)]
    check_splits(inputs, files.are_apart, context)
    context.begin("reading", sum(it.size for it in origins), "B")
    with blaming_changes(partial(check_all_unchanged, origins)):
        are_apart = files.are_apart or options.encoding or options.comment or options.source_column
        may_join = context.tuning.fast_paths and not (are_apart or context.cluster)
        features = _open(inputs, locator, context, options, may_join)
        labels = partial(_open, label_inputs, locator, context) if label_inputs else None
        return scan_readers(features, labels, origins, options, keys, context, counted_rows)


def scan_readers(
    features: Union,
    open_labels: Callable[[InputOptions], Union] | None,
    origins: Sequence[Origin],
    options: InputOptions,
    keys: KeyNames,
    context: Context,
    counted_rows: Callable[[int], None] | None = None,
) -> Scan:
    labels = open_labels and open_labels(for_labels(options))
    if features.names and not (labels or options.rename):
        _check_typed_columns(features.names, options)
        check_names(features.names, options, keys)
    if counted_rows and (declared := sum(reader.rows for reader in features.readers)):
        # Some formats say it before they are read.
        counted_rows(declared)
    features.scan(context)
    if open_labels and labels:
        labels = scan_labels(labels, open_labels, features, options, context)
    unions = [features, *([labels] if labels else [])]
    readers = [reader for union in unions for reader in union.readers]
    renamed_columns = _check_renamings(unions, options)
    _report(readers, options, context)
    if counted_rows:
        counted_rows(features.rows)

    joined = Labelled(features, labels, options, keys, context) if labels else None
    source = joined or features
    names = [column.name for column in source.columns]
    _check_typed_columns([*names, *(column.name for column in (labels.columns if labels else ()))], options)
    row_ids = None
    if features.rejected or source.rows < features.rows:
        context.budget.reserve(prices.row_numbers(features.rows))
        row_ids = kept_row_ids(features.rows, features.rejected)
        row_ids = row_ids[joined.feature_rows] if joined and joined.feature_rows is not None else row_ids
    provenance = Provenance(
        partial(check_all_unchanged, origins),
        inputs=_inputs(features, joined.feature_rows if joined else None, options),
        stored_schema=features.stored_schema,
        encodings=sorted({reader.encoding for reader in readers if reader.encoding}),
        is_sparse=all(FORMATS[reader.format].is_sparse for reader in features.readers),
        source_column=options.source_column,
        join_key=joined.key if joined else None,
        column_types=[f"{name}={type}" for name, type in forced_types(names, options).items()],
        renamed_columns=renamed_columns,
    )
    table = Table(source, source.columns, provenance, row_ids, options.is_verbatim)
    if joined:
        table = replace(table, labels=joined.label_names, hidden=joined.hidden)
    rejected = [bad_record for union in unions for bad_record in union.rejected]
    return Scan(table, features.format, origins, readers, rejected)


def _check_renamings(unions: Sequence[Union], options: InputOptions) -> list[str]:
    """Refuse an entry of --rename that found no column. Return the entries with their columns' exact names."""
    entries = []
    for old, new in options.renamings():
        exact_names = [union.renamed[old] for union in unions if old in union.renamed]
        if exact_names:
            entries.append(f"{exact_names[0]}={new}")
        elif old not in options.optional_columns:
            ColumnFinder([column.name for column in unions[0].columns]).one(flag("--rename"), old)
            raise OptionError(f"{flag('--rename')}: no input has a column {quoted(old)} before it is renamed")
    return entries


def _inputs(features: Union, kept: Ints | None, options: InputOptions) -> list[tuple[str, int]]:
    """Each INPUT and its rows, of which only the `kept` may have a label."""
    counts = np.zeros(len(options.inputs), np.int64)
    np.add.at(counts, [it.nth for it in features.entries], [it.rows for it in features.readers])
    if kept is not None:
        counts = np.diff(kept.searchsorted(bounds_of(counts)))
    return list(zip(map(display_path, options.inputs), counts.tolist(), strict=True))


def _check_typed_columns(names: Sequence[str], options: InputOptions) -> None:
    """Refuse an entry of --types that names no column."""
    finder = ColumnFinder(list(dict.fromkeys(names)) if options.types else ())
    for column, _ in options.column_types():
        if column not in options.optional_columns:
            finder.one(flag("--types"), column)


def _open(
    inputs: Sequence[tuple[Entry, Origin]],
    locator: Locator,
    context: Context,
    options: InputOptions,
    may_join: bool = False,
) -> Union:
    def alone(entry: Entry, origin: Origin) -> Reader:
        if options.named_format and options.named_format.is_table_folder and not entry.delta_table:
            raise InputError(
                f"{entry.argument}: it is not a Delta table, which is a folder with a _delta_log"
            )
        if entry.delta_table:
            from batchcli.formats.parquet import ParquetFile

            file = ParquetFile("parquet", origin, options, context)
            file.take_types_of([field for field, _ in entry.declared])
            return file
        if not entry.shard_folder:
            return open_file(origin, options, locator, context)
        from batchcli.read.shard_reader import ShardFolderInput

        return ShardFolderInput(entry.shard_folder, entry.path, options, context.tuning)

    opened = [(inputs[0][0], first := alone(*inputs[0]))]
    for run in runs(inputs[1:], context.chunk_size(1) if may_join else 0):
        if run[1:] and (joined := scan_joined([it for _, it in run], first, options, locator, context)):
            opened.append((run[0][0], joined))
        else:
            opened += ((entry, alone(entry, origin)) for entry, origin in run)
    return Union(opened, options)


def _report(readers: Sequence[Reader], options: InputOptions, reporter: Reporter) -> None:
    """Pass on the readers' notes. A note that many files have in common is given once."""
    places = defaultdict[tuple[str, bool], list[str]](list)
    for reader in readers:
        for note in reader.notes:
            place = reader.name if note.line is None else f"{reader.name}, line {note.line}"
            places[note.message, note.is_warning].append(place)
    note_count = 0
    for (message, is_warning), (place, *others) in places.items():
        if others:
            place += f" and {counted(len(others), 'other file')}"
        if is_warning:
            reporter.warn(f"{place}: {message}")
            continue
        note_count += 1
        if note_count <= _MOST_NOTES:
            reporter.note(f"{place}: {message}")
    if note_count > _MOST_NOTES:
        reporter.note(f"and {counted(note_count - _MOST_NOTES, 'more such note')}")
    formats = {reader.format for reader in readers}
    for name in filter(options.is_given, options.declared()):
        users = {it.name for it in FORMATS.values() if name in it.heeds}
        if users and formats.isdisjoint(users):
            reporter.note(f"{flag_of(name)} has no effect on {' or '.join(sorted(formats))} input")
