"""Scans the labels file. Whether it has a header may show only beside the features."""

from collections.abc import Callable
from dataclasses import replace

import pyarrow as pa

from batchcli.core import compute as pc
from batchcli.core import text
from batchcli.core.chunk import Chunk
from batchcli.core.column import Column, positional_name
from batchcli.core.column_finder import ColumnFinder, find_column
from batchcli.core.context import Context
from batchcli.core.messages import flag, quoted
from batchcli.core.passes import each_chunk
from batchcli.formats.input_options import InputOptions
from batchcli.formats.reader import Note, Reader
from batchcli.read.union import Union


def for_labels(options: InputOptions) -> InputOptions:
    """The overrides that describe one particular file are for the inputs alone."""
    return replace(
        options.by_name_only(),
        input_format=None,
        names=(),
        skip_rows=None,
        sheet=None,
        records=None,
        source_column=None,
        header=options.header if options.labels_header is None else options.labels_header,
    )


def scan_labels(
    labels: Union,
    reopen: Callable[[InputOptions], Union],
    features: Reader,
    options: InputOptions,
    context: Context,
) -> Union:
    labels.scan(context)
    dialect, own, notes = labels.readers[0].dialect(), for_labels(options), []
    if dialect is None:
        return labels
    if (
        dialect["header"]
        and options.labels_header is None
        and _header_is_a_row(labels, features, options, context)
    ):
        own = replace(own, header=False)
        notes.append(Note.guess("the first line is a row of labels, not a header", flag("--labels-header")))
    elif dialect["header"]:
        return labels
    if options.on and not _has(labels, options.on) and _has(features, options.on):
        own = replace(own, header=False, rename=(*own.rename, f"{positional_name(0)}={options.on}"))
        notes.append(Note(f"it has no header, so its first column is taken for {quoted(options.on)}"))
    if notes:
        labels = reopen(own)
        labels.scan(context)
        labels.readers[0].notes += notes
    return labels


def _has(reader: Reader, name: str) -> bool:
    return ColumnFinder([it.name for it in reader.columns]).has(name)


def _header_is_a_row(labels: Union, features: Reader, options: InputOptions, context: Context) -> bool:
    """A count that is one short is no proof: with a real header and a lost row, every label would move."""
    first = labels.columns[0]
    if options.on is not None:
        return (
            not _has(labels, options.on)
            and _has(features, options.on)
            and _holds(features, find_column(features.columns, flag("--on"), options.on), first.name, context)
        )
    lacking = features.rows + len(features.rejected) - labels.rows - len(labels.rejected)
    return lacking == len(labels.readers) and all(
        _holds(labels, it, it.name, context) for it in labels.columns
    )


def _holds(reader: Reader, column: Column, word: str, context: Context) -> bool:
    if pa.types.is_nested(column.type):
        return False

    def has_it(start: int, chunk: Chunk) -> bool:
        return bool(pc.equal(chunk.cells()[0].array.cast(text.TEXT), text.literal(word)).true_count)

    return any(each_chunk(reader, [column], has_it, context))
