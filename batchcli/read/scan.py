"""The scanned input: its columns in their roles, and its rows in chunks."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from batchcli.core.arrays import Ints
from batchcli.core.chunk import Chunk, Column
from batchcli.core.context import Context
from batchcli.core.errors import InputError
from batchcli.core.messages import Reporter, counted, listed
from batchcli.core.options import flag_of
from batchcli.core.record import record
from batchcli.core.table import each_chunk
from batchcli.formats.input_options import InputOptions
from batchcli.formats.reader import Part
from batchcli.formats.text.rejects import Rejected, kept_row_ids
from batchcli.formats.typed import pandas_metadata
from batchcli.read.inputs import Entry, list_inputs
from batchcli.read.labels import Labelled
from batchcli.read.locator import Locator
from batchcli.read.opening import open_file
from batchcli.read.selection import ColumnFinder, Selection, select
from batchcli.read.union import Partition, Union
from batchcli.runtime.storage.origin import Origin

_MOST_NOTES = 20
_NUMBER_BYTES = 24
_DELIMITED = ("csv", "tsv")
_SPREADSHEETS = (*_DELIMITED, "xlsx")
# The formats on which each override has an effect.
_USED_BY = {
    **dict.fromkeys(["delimiter", "quoting"], _DELIMITED),
    **dict.fromkeys(["header", "skip_rows", "na_values", "trim"], _SPREADSHEETS),
    "names": (*_SPREADSHEETS, "npy"),
    "encoding": (*_DELIMITED, "json", "jsonl"),
    "sheet": ("xlsx", "npz"),
}


@record
class Files:
    """The inputs, listed but not yet opened."""

    features: Sequence[Entry]
    labels: Sequence[Entry]

    @classmethod
    def of(cls, options: InputOptions, reporter: Reporter) -> "Files":
        labels = [] if options.labels_file is None else list_inputs([options.labels_file], reporter)
        return cls(list_inputs(options.inputs, reporter), labels)

    @property
    def paths(self) -> list[str]:
        return [it.file for it in (*self.features, *self.labels)]


@record
class Table:
    source: Part | Labelled
    options: InputOptions  # as settled: they name each column exactly
    selection: Selection
    columns: Sequence[Column]  # the selected ones, in the order of `selection.columns`
    keys: Mapping[str, Column]  # by role
    format: str
    metadata: dict[bytes, bytes]
    origins: Sequence[Origin]
    rejected: Sequence[Rejected]
    row_ids: (
        Ints | None
    )  # each row's source row number, where rejected records make it differ from its position
    parts: Sequence[Part]  # one for each of `origins`

    @property
    def rows(self) -> int:
        return self.source.rows

    def row_ids_at(self, positions: Ints) -> Ints:
        return row_ids_at(self.row_ids, positions)

    def chunks(self, columns: Sequence[Column], context: Context) -> Iterator[Chunk]:
        return each_chunk(self.source, columns, lambda _, chunk: chunk, context)

    def check_unchanged(self) -> None:
        for origin in self.origins:
            origin.check_unchanged()


def row_ids_at(row_ids: Ints | None, positions: Ints) -> Ints:
    return positions.astype(np.int64, copy=False) if row_ids is None else row_ids[positions]


def scan(
    files: Files,
    options: InputOptions,
    keys: Mapping[str, str],
    context: Context,
    reporter: Reporter,
    locator: Locator,
    counted_rows: Callable[[int], None] | None = None,
) -> Table:
    """`keys` names the key columns, by their role. `counted_rows` hears of the row count as soon as it is known."""
    origins = locator.locate([*files.features, *files.labels])
    with blaming_changes(origins):
        count = len(files.features)
        features = _open(files.features, origins[:count], options, locator, context)
        labels = (
            _open(files.labels, origins[count:], _for_labels(options), locator, context)
            if files.labels
            else None
        )
        return scan_parts(features, labels, origins, options, keys, context, reporter, counted_rows)


@contextmanager
def blaming_changes(origins: Sequence[Origin]) -> Iterator[None]:
    """A file that changes while it is read can look malformed, and that is not the cause to report."""
    try:
        yield
    except InputError:
        for origin in origins:
            origin.check_unchanged()
        raise


def scan_parts(
    features: Union,
    labels: Union | None,
    origins: Sequence[Origin],
    options: InputOptions,
    keys: Mapping[str, str],
    context: Context,
    reporter: Reporter,
    counted_rows: Callable[[int], None] | None = None,
) -> Table:
    if features.names and not labels:
        # A mistyped name should not cost a whole scan.
        _select(features.names, options, keys)
    if counted_rows and (declared := sum(part.rows for part in features.parts)):
        # Some formats say it before they are read.
        counted_rows(declared)
    reporter.begin("reading", sum(it.size for it in origins), "B")
    tables = [features, *([labels] if labels else [])]
    for table in tables:
        table.scan(context, reporter)
    _report([part for table in tables for part in table.parts], options, reporter)
    if counted_rows:
        counted_rows(features.rows)

    joined = Labelled(features, labels, options, keys, context, reporter) if labels else None
    source = joined or features
    by_name = {column.name: column for column in source.columns}
    selection, key_names = _select(list(by_name), options, keys, joined, labels)
    columns = [by_name[name] for name in selection.columns]
    if staying := [
        it for it in dict.fromkeys(key_names.values()) if it in selection.features and not options.features
    ]:
        reporter.note(f"the key {listed(staying)} stays among the features; --exclude leaves it out")
    for column in (by_name[name] for name in dict.fromkeys([*selection.columns, *key_names.values()])):
        if column.refusal:
            raise InputError(column.refusal)
        if note := column.note or (
            column.stats and not column.is_forced and column.stats.why_text(column.name)
        ):
            reporter.note(note)

    row_ids = None
    if features.rejected or source.rows < features.rows:
        context.budget.hold(_NUMBER_BYTES * features.rows, f"numbering {counted(features.rows, 'row')}")
        row_ids = kept_row_ids(features.rows, features.rejected)
        row_ids = row_ids[joined.feature_rows] if joined and joined.feature_rows is not None else row_ids
    # Other metadata may describe the columns, so it is kept only with all of them.
    metadata = (
        dict(features.metadata) if selection.columns == tuple(it.name for it in features.columns) else {}
    )
    metadata.pop(pandas_metadata.KEY, None)
    metadata |= pandas_metadata.for_shards(features.metadata, columns)
    settled = replace(
        options,
        label=options.label if joined else selection.labels,
        features=selection.features if options.features else (),
        exclude=selection.excluded,
    )
    rejected = [it for table in tables for it in table.rejected]
    key_columns = {role: by_name[name] for role, name in key_names.items()}
    return Table(
        source,
        settled,
        selection,
        columns,
        key_columns,
        features.format,
        metadata,
        origins,
        rejected,
        row_ids,
        [part for table in tables for part in table.parts],
    )


def _select(
    names: Sequence[str],
    options: InputOptions,
    keys: Mapping[str, str],
    joined: Labelled | None = None,
    labels: Part | None = None,
) -> tuple[Selection, dict[str, str]]:
    """Also each key's exact name."""
    everywhere = ColumnFinder(
        list(dict.fromkeys([*names, *(it.name for it in (labels.columns if labels else ()))]))
    )
    for column, _ in options.column_types():
        everywhere.one("--types", column)
    key_names = {role: ColumnFinder(names).one(f"--{role}", name) for role, name in keys.items()}
    hidden = [name for role, name in key_names.items() if role == "weights"] + (
        joined.hidden if joined else []
    )
    return select(names, options, joined.label_names if joined else (), hidden), key_names


def _for_labels(options: InputOptions) -> InputOptions:
    """The overrides that describe one particular file are for the inputs alone."""
    types = tuple(
        f"{name}={type}" for name, type in options.column_types() if not re.fullmatch(r"\s*-?\d+\s*", name)
    )
    return replace(options, input_format=None, names=(), skip_rows=None, sheet=None, types=types)


def _open(
    entries: Sequence[Entry],
    origins: Sequence[Origin],
    options: InputOptions,
    locator: Locator,
    context: Context,
) -> Union:
    parts: list[Part] = []
    for entry, origin in zip(entries, origins, strict=True):
        if entry.shard_folder:
            from batchcli.read.shards.input import ShardFolderInput

            part: Part = ShardFolderInput(entry.shard_folder, entry.path, options)
        else:
            part = open_file(origin, options, locator, context.budget)
        parts.append(Partition(part, dict(entry.partition), options) if entry.partition else part)
    return Union(parts)


def _report(parts: Sequence[Part], options: InputOptions, reporter: Reporter) -> None:
    """What many files have in common is said once."""
    places = defaultdict[str, list[str]](list)
    for part in parts:
        for note in part.notes:
            places[note.message].append(part.name if note.line is None else f"{part.name}, line {note.line}")
    for message, (first, *others) in list(places.items())[:_MOST_NOTES]:
        reporter.note(
            f"{first} and {counted(len(others), 'other file')}: {message}"
            if others
            else f"{first}: {message}"
        )
    if len(places) > _MOST_NOTES:
        reporter.note(f"and {counted(len(places) - _MOST_NOTES, 'more such note')}")
    formats = {part.format for part in parts}
    for name, users in _USED_BY.items():
        if getattr(options, name) not in (None, ()) and formats.isdisjoint(users):
            reporter.note(f"{flag_of(name)} has no effect on {' or '.join(sorted(formats))} input")
