"""Opens the inputs, scans them from end to end, and makes one table of all their columns."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from batchcli.core import prices
from batchcli.core.arrays import Ints, bounds_of
from batchcli.core.column_finder import ColumnFinder, KeyNames
from batchcli.core.context import Context
from batchcli.core.errors import OptionError
from batchcli.core.messages import counted, flag, flag_of, quoted
from batchcli.core.notes import Reporter
from batchcli.core.paths import display_path, is_url
from batchcli.core.record import record
from batchcli.core.table import Provenance, Table, blaming_changes
from batchcli.formats import FORMATS
from batchcli.formats.input_options import InputOptions
from batchcli.formats.reader import Reader, date_formats, named_types
from batchcli.formats.text.rejects import Rejected, kept_row_ids
from batchcli.read.entry import Entry, check_splits
from batchcli.read.inputs import list_inputs
from batchcli.read.locator import Located, Locator
from batchcli.read.opening import is_sparse_file
from batchcli.read.rejects import check_rejects_path, write_rejects
from batchcli.read.roles import check_names
from batchcli.read.small_files import FileOpener
from batchcli.read.union import Union
from batchcli.runtime.storage.origin import Origin, check_all_unchanged
from batchcli.runtime.storage.read_ahead import drop_unclaimed

if TYPE_CHECKING:
    from batchcli.read.labels import Labelled

_MOST_NOTES = 20

# A function that is told the row count as soon as that is known, so that it can refuse a job early.
RowCheck = Callable[[int], None]


@record
class Files:
    """The inputs, listed but not yet opened."""

    features: Sequence[Entry]
    labels: Sequence[Entry]
    are_apart: bool = False  # whether each file must have a reader of its own, as for `inspect`
    located: Sequence[Located] = ()  # the features with their bytes, once `locate` has fetched them

    @classmethod
    def find(cls, options: InputOptions, reporter: Reporter, output_folder: str | None = None) -> "Files":
        """List the files of INPUT and of --labels-file, and check that --rejects names none of them."""
        labels = [] if options.labels_file is None else list_inputs([options.labels_file], reporter)
        files = cls(list_inputs(options.inputs, reporter, options.named_format), labels)
        if options.rejects is not None:
            check_rejects_path(options.rejects, files.paths, output_folder)
        return files

    @property
    def paths(self) -> list[str]:
        return [entry.file for entry in (*self.features, *self.labels)]

    def locate(self, context: Context) -> "Files":
        """Return the files with their bytes at hand, so that even a pipe can be looked at before it is scanned."""
        return replace(self, located=Locator(context).locate(self.features))

    def are_sparse(self, options: InputOptions, context: Context) -> bool:
        """Whether all the files are LIBSVM. They must have been located."""
        locator = Locator(context)
        return all(is_sparse_file(entry, origin, options, locator) for entry, origin in self.located)


@record
class Scan:
    """The input, after it has been read once from end to end."""

    table: Table
    format: str
    origins: Sequence[Origin]
    readers: Sequence[Reader]  # one for each of `origins`, if the files `are_apart`
    rejected: Sequence[Rejected]


def read_files(
    files: Files,
    options: InputOptions,
    keys: KeyNames,
    context: Context,
    dry_run: bool = False,
    check_rows: RowCheck | None = None,
) -> Scan:
    """Scan the files as `scan_files` does, and write their bad records to the file of --rejects."""
    scan = scan_files(files, options, keys, context, check_rows)
    drop_unclaimed()
    if options.rejects is not None:
        write_rejects(options.rejects, scan.rejected, dry_run, context)
    return scan


def scan_files(
    files: Files, options: InputOptions, keys: KeyNames, context: Context, check_rows: RowCheck | None = None
) -> Scan:
    """Open and scan the files, and return them as one table. `keys` names the key columns, by their option."""
    context.budget.reserve(prices.input_files(len(files.features) + len(files.labels)))
    locator = Locator(context)
    inputs = files.located or locator.locate(files.features)
    label_inputs = locator.locate(files.labels)
    origins = [origin for _, origin in (*inputs, *label_inputs)]
    check_splits(inputs, files.are_apart, context)
    options = replace(options, has_several_files=len(inputs) > 1)
    context.begin("reading", sum(origin.size for origin in origins), "B")

    def open_labels(label_options: InputOptions) -> Union:
        return Union(
            FileOpener(label_inputs, label_options, True, locator, context).open_all(), label_options
        )

    with blaming_changes(partial(check_all_unchanged, origins)):
        features = Union(FileOpener(inputs, options, files.are_apart, locator, context).open_all(), options)
        if label_inputs:
            return _scan_with_labels(features, open_labels, origins, options, keys, context, check_rows)
        return scan_union(features, origins, options, keys, context, check_rows)


def scan_union(
    features: Union,
    origins: Sequence[Origin],
    options: InputOptions,
    keys: KeyNames,
    context: Context,
    check_rows: RowCheck | None = None,
) -> Scan:
    """Scan inputs that are open and have no labels file."""
    if features.names and not options.rename:
        # A mistyped name should not cost a whole scan.
        _check_typed_columns(features.names, options)
        check_names(features.names, options, keys)
    _scan_features(features, context, check_rows)
    _review([features], options, context, check_rows)
    return _describe_scan([features], None, origins, options, context)


def _scan_with_labels(
    features: Union,
    open_labels: Callable[[InputOptions], Union],
    origins: Sequence[Origin],
    options: InputOptions,
    keys: KeyNames,
    context: Context,
    check_rows: RowCheck | None,
) -> Scan:
    """Scan the open inputs and the labels file, and join them."""
    from batchcli.read.labels import Labelled, options_for_labels, scan_labels

    labels = open_labels(options_for_labels(options))
    _scan_features(features, context, check_rows)
    labels = scan_labels(labels, open_labels, features, options, context)
    _review([features, labels], options, context, check_rows)
    joined = Labelled(features, labels, options, keys, context)
    return _describe_scan([features, labels], joined, origins, options, context)


def _scan_features(features: Union, context: Context, check_rows: RowCheck | None) -> None:
    # Some formats know their row count before they are scanned.
    declared_rows = sum(reader.rows for reader in features.readers)
    if check_rows and declared_rows:
        check_rows(declared_rows)
    features.scan(context)


def _review(
    unions: Sequence[Union], options: InputOptions, context: Context, check_rows: RowCheck | None
) -> None:
    """Check --rename and the row count against the scanned features and labels, and give their notes."""
    _resolve_renamings(unions, options)
    readers = [reader for union in unions for reader in union.readers]
    _report_notes(readers, context)
    _note_idle_options(readers, options, context)
    if check_rows:
        check_rows(unions[0].rows)


def _describe_scan(
    unions: Sequence[Union],
    with_labels: "Labelled | None",
    origins: Sequence[Origin],
    options: InputOptions,
    context: Context,
) -> Scan:
    """Make the table of the scanned features, which come first in `unions`, or of their join with the labels."""
    features = unions[0]
    source = with_labels or features
    readers = [reader for union in unions for reader in union.readers]
    names = [column.name for column in source.columns]
    _check_typed_columns(
        [*names, *(column.name for labels in unions[1:] for column in labels.columns)], options
    )
    joined_feature_rows = with_labels.pairing.feature_rows if with_labels else None
    provenance = Provenance(
        partial(check_all_unchanged, origins),
        inputs=_count_rows_by_argument(features, joined_feature_rows, options),
        stored_schema=features.stored_schema,
        encodings=sorted({reader.encoding for reader in readers if reader.encoding}),
        is_sparse=all(FORMATS[reader.format].is_sparse for reader in features.readers),
        has_passages=FORMATS[features.format].has_passages and features.rows > len(features.readers),
        folders=list(map(_find_folder, features.entries, features.readers)) if options.embed else (),
        listings=[listing for reader in readers for listing in reader.listings],
        source_column=options.source_column,
        join_key=with_labels.key if with_labels else None,
        column_types=[f"{name}={type}" for name, type in named_types(names, options).items()],
        date_formats=date_formats(names, options),
        renamed_columns=_resolve_renamings(unions, options),
    )
    row_ids = _number_rows(features, joined_feature_rows, context)
    table = Table(source, source.columns, provenance, row_ids, options.is_verbatim)
    if options.reads_documents and options.input_format and provenance.listings:
        # Each file is a document. Two with the same text are duplicates, whatever their paths.
        table = replace(table, identity=[column for column in table.columns if column.name == "text"])
    if with_labels:
        table = replace(table, labels=with_labels.label_names, hidden=with_labels.hidden)
    rejected = [bad_record for union in unions for bad_record in union.rejected]
    return Scan(table, features.format, origins, readers, rejected)


def _find_folder(entry: Entry, reader: Reader) -> tuple[str | None, int]:
    """Return the folder that the paths in an input start from, unless it is remote, and its number of records."""
    if is_url(entry.path):
        folder = None
    elif entry.is_file_folder:
        folder = entry.path
    else:
        folder = os.path.dirname(os.path.normpath(entry.delta_table or entry.shard_folder or entry.path))
    return folder, reader.rows + len(reader.rejected)


def _number_rows(features: Union, kept_rows: Ints | None, context: Context) -> Ints | None:
    """Return each kept row's number among the input's records, or None if no record is left out."""
    if not features.rejected and kept_rows is None:
        return None
    context.budget.reserve(prices.row_numbers(features.rows))
    row_ids = kept_row_ids(features.rows, features.rejected)
    return row_ids if kept_rows is None else row_ids[kept_rows]


def _count_rows_by_argument(
    features: Union, kept_rows: Ints | None, options: InputOptions
) -> list[tuple[str, int]]:
    """Return each INPUT with its row count. If `kept_rows` is given, only those rows count."""
    counts = np.zeros(len(options.inputs), np.int64)
    for entry, reader in zip(features.entries, features.readers, strict=True):
        counts[entry.argument_number] += reader.rows
    if kept_rows is not None:
        counts = np.diff(kept_rows.searchsorted(bounds_of(counts)))
    return list(zip(map(display_path, options.inputs), counts.tolist(), strict=True))


def _resolve_renamings(unions: Sequence[Union], options: InputOptions) -> list[str]:
    """Return the entries of --rename with their columns' exact names. Refuse an entry that found no column."""
    entries = []
    for old, new in options.renamings():
        exact_names = [union.renamed[old] for union in unions if old in union.renamed]
        if exact_names:
            entries.append(f"{exact_names[0]}={new}")
        elif old not in options.optional_columns:
            # This raises the usual error, with a suggestion, unless the name is that of a renamed column.
            ColumnFinder([column.name for column in unions[0].columns]).one(flag("--rename"), old)
            raise OptionError(f"{flag('--rename')}: no input has a column {quoted(old)} before it is renamed")
    return entries


def _check_typed_columns(names: Sequence[str], options: InputOptions) -> None:
    """Refuse an entry of --types or --date-format that names no column."""
    entries_by_option = {
        flag("--types"): options.column_types(),
        flag("--date-format"): options.date_formats()[1],
    }
    if not any(entries_by_option.values()):
        return
    finder = ColumnFinder(list(dict.fromkeys(names)))
    for option, entries in entries_by_option.items():
        for column, _ in entries:
            if column not in options.optional_columns:
                finder.one(option, column)


def _report_notes(readers: Sequence[Reader], reporter: Reporter) -> None:
    """Pass on the readers' notes. A note that many files have in common is given once."""
    first_places: dict[tuple[str, bool], str] = {}
    file_counts = Counter[tuple[str, bool]]()
    for reader in readers:
        for note in reader.notes:
            place = reader.name if note.line is None else f"{reader.name}, line {note.line}"
            first_places.setdefault((note.message, note.is_warning), place)
            file_counts[note.message, note.is_warning] += reader.file_count
    note_count = 0
    for (message, is_warning), place in first_places.items():
        if other_count := file_counts[message, is_warning] - 1:
            place += f" and {counted(other_count, 'other file')}"
        if is_warning:
            reporter.warn(f"{place}: {message}")
            continue
        note_count += 1
        if note_count <= _MOST_NOTES:
            reporter.note(f"{place}: {message}")
    if note_count > _MOST_NOTES:
        reporter.note(f"and {counted(note_count - _MOST_NOTES, 'more such note')}")


def _note_idle_options(readers: Sequence[Reader], options: InputOptions, reporter: Reporter) -> None:
    """Give a note for each option that only other formats than those of the inputs have a use for."""
    formats = {reader.format for reader in readers}
    for name in filter(options.is_given, options.declared()):
        heeding = {format.name for format in FORMATS.values() if name in format.heeds}
        if heeding and formats.isdisjoint(heeding):
            reporter.note(f"{flag_of(name)} has no effect on {' or '.join(sorted(formats))} input")
