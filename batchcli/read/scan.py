"""The read stage: opens the inputs, scans them, and makes one table of them."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np

from batchcli.core.arrays import Ints, bounds_of
from batchcli.core.arrow_types import is_number
from batchcli.core.column_finder import ColumnFinder, KeyNames
from batchcli.core.context import Context
from batchcli.core.errors import InputError, OptionError
from batchcli.core.messages import counted, flag, flag_of, listed, quoted
from batchcli.core.notes import Reporter
from batchcli.core.record import record
from batchcli.core.table import Table, blaming_changes
from batchcli.core.urls import shown
from batchcli.formats import FORMATS
from batchcli.formats.input_options import InputOptions
from batchcli.formats.reader import Reader, forced_types
from batchcli.formats.text.rejects import Rejected, kept_row_ids
from batchcli.read.entry import Entry
from batchcli.read.hints import why_text
from batchcli.read.inputs import list_inputs
from batchcli.read.labels import Labelled
from batchcli.read.labels_file import for_labels, scan_labels
from batchcli.read.locator import Locator
from batchcli.read.opening import open_file
from batchcli.read.rejects import check_rejects_path, write_rejects
from batchcli.read.selection import Selection, select
from batchcli.read.small_files import runs, scan_joined
from batchcli.read.split_names import check_splits
from batchcli.read.union import Union
from batchcli.runtime.storage.origin import Origin, check_all_unchanged

_MOST_NOTES = 20
_NUMBER_BYTES = 24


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
    options: InputOptions  # as settled: they name each column exactly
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
        # A mistyped name should not cost a whole scan.
        _select(features.names, options, keys)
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
    by_name = {column.name: column for column in source.columns}
    selection, key_names = _select(list(by_name), options, keys, joined, labels)
    columns = [by_name[name] for name in selection.columns]
    # What is measured by its own text or lists is what is being batched.
    helpers = (
        name
        for role, names in key_names.items()
        for name in names
        if role in ("stratify", "group", "time") or (role == "length" and is_number(by_name[name].type))
    )
    # With no label, a plain file is just the table again, and nobody expects a column to go.
    if not (options.features or (options.is_plain and not selection.labels)):
        for name in (it for it in dict.fromkeys(helpers) if it in selection.features):
            context.note(
                f"the key {quoted(name)} stays among the features; {flag('--exclude')} leaves it out"
            )
    if (
        joined
        and joined.key
        and not options.features
        and joined.key not in (*selection.columns, *selection.excluded)
    ):
        context.note(f"leaving out the key {quoted(joined.key)}; {flag('--keep-key')} keeps it")
    written = () if options.is_verbatim else selection.columns
    for column in (by_name[name] for name in dict.fromkeys([*written, *chain(*key_names.values())])):
        if column.refusal:
            raise InputError(column.refusal)
        if note := column.note or why_text(column, source, context):
            context.note(note)
    if respelled := [it for it in written if by_name[it].is_respelled]:
        context.note(
            f"numbers in {listed(respelled)} are respelled: among floats, an integer such as 1 is 1.0; "
            f"{flag('--verbatim')} copies JSON Lines as they are"
        )

    row_ids = None
    if features.rejected or source.rows < features.rows:
        context.budget.hold(_NUMBER_BYTES * features.rows, f"numbering {counted(features.rows, 'row')}")
        row_ids = kept_row_ids(features.rows, features.rejected)
        row_ids = row_ids[joined.feature_rows] if joined and joined.feature_rows is not None else row_ids
    settled = replace(
        options,
        label=options.label if joined else selection.labels,
        features=selection.features if options.features else (),
        exclude=selection.excluded,
    )
    rejected = [it for union in unions for it in union.rejected]
    key_columns = {role: [by_name[it] for it in names] for role, names in key_names.items()}
    unchanged = partial(check_all_unchanged, origins)
    table = Table(
        source,
        columns,
        selection.features,
        selection.labels,
        key_columns,
        row_ids,
        features.stored_schema,
        unchanged,
        {},
        None,
        options.is_verbatim,
        inputs=_inputs(features, joined.feature_rows if joined else None, options),
        read_with=vars(settled),
        is_sparse=all(FORMATS[reader.format].is_sparse for reader in features.readers),
        column_types=[f"{name}={type}" for name, type in forced_types(list(by_name), options).items()],
        renamed_columns=renamed_columns,
        encodings=sorted({reader.encoding for reader in readers if reader.encoding}),
    )
    return Scan(table, settled, features.format, origins, readers, rejected)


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
    return list(zip(map(shown, options.inputs), counts.tolist(), strict=True))


def _select(
    names: Sequence[str],
    options: InputOptions,
    keys: KeyNames,
    joined: Labelled | None = None,
    labels: Reader | None = None,
) -> tuple[Selection, dict[str, list[str]]]:
    """Also the keys' exact names."""
    everywhere = ColumnFinder(
        list(dict.fromkeys([*names, *(it.name for it in (labels.columns if labels else ()))]))
    )
    for column, _ in options.column_types():
        if column not in options.optional_columns:
            everywhere.one(flag("--types"), column)
    finder = ColumnFinder(names if keys else ())
    key_names = {
        role: list(dict.fromkeys(finder.one(flag_of(role), it) for it in finder.parts(wanted)))
        for role, wanted in keys.items()
    }
    hidden = key_names.get("weights", []) + (joined.hidden if joined else [])
    return select(names, options, joined.label_names if joined else (), hidden), key_names


def _open(
    inputs: Sequence[tuple[Entry, Origin]],
    locator: Locator,
    context: Context,
    options: InputOptions,
    may_join: bool = False,
) -> Union:
    def alone(entry: Entry, origin: Origin) -> Reader:
        if options.input_format == "delta" and not entry.delta_table:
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
        from batchcli.read.shards.input import ShardFolderInput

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
