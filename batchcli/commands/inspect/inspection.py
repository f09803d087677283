"""`inspect` from end to end, and the facts about a table as `split` would read it."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from batchcli.commands.call import Call
from batchcli.commands.cat import StoredFolder
from batchcli.commands.inspect.facts import (
    FolderFacts,
    InputFacts,
    Json,
    LengthFacts,
    TableColumnFacts,
    TableFacts,
    TokenizedTableFacts,
)
from batchcli.commands.inspect.labels import Piece, Sample, count_classes
from batchcli.commands.inspect.stored import FirstEpoch, inspect_files, inspect_folder
from batchcli.core import compute as pc
from batchcli.core import text
from batchcli.core.arrow_types import is_text, working_type
from batchcli.core.cell_kinds import SPACES, Kind, Notation
from batchcli.core.chunk import Cells, Chunk, convert_columns
from batchcli.core.column import Column
from batchcli.core.context import Context
from batchcli.core.errors import BatchcliError, OptionError
from batchcli.core.json_cells import JsonCells
from batchcli.core.messages import flag
from batchcli.core.notes import Reporter
from batchcli.core.passes import each_chunk, read_values
from batchcli.core.table import Table
from batchcli.core.tuning import Tuning
from batchcli.derive import derive
from batchcli.formats import FORMATS
from batchcli.formats.input_options import DenseNeed, InputOptions
from batchcli.formats.output_options import OutputOptions
from batchcli.formats.reader import Reader
from batchcli.plan.options import OrderOptions
from batchcli.plan.token_options import INPUT_IDS
from batchcli.read.entry import Entry
from batchcli.read.inputs import list_inputs
from batchcli.read.roles import choose_columns
from batchcli.read.scan import Files, read_files
from batchcli.runtime.options import RunOptions
from batchcli.runtime.resources import create_context
from batchcli.runtime.storage.compression import ZIP, codec_of
from batchcli.runtime.storage.origin import Origin
from batchcli.shards.manifest import is_manifest_file, read_manifest

FIRST_ROWS = 5
_PERCENTS = (0, 50, 90, 95, 99, 100)
_USUAL_CAPS = [2**power for power in range(6, 18)]


class Inspection(NamedTuple):
    facts: TableFacts | FolderFacts
    sample: Sample
    epoch: FirstEpoch | None = None  # of a shard folder


def inspect_input(
    source: InputOptions, order: OrderOptions, run: RunOptions, will_plot: bool, reporter: Reporter
) -> Inspection:
    """Describe the inputs as the output of an earlier run if they are one, and else as a table."""
    stored = None if order.tokenizer else _find_stored_output(source)
    if stored is None:
        inspection = _inspect_table(source, order, run, reporter)
    else:
        with create_context(run, reporter) as context:
            inspection = _inspect_stored(stored, source.label, context)
    if will_plot:
        _check_has_plot(inspection, run.tuning)
    return inspection


def is_read_as_table(source: InputOptions) -> bool:
    """Whether the inputs are certain to be described as a table. If they can't be listed, that is not certain."""
    try:
        return _find_stored_output(source) is None
    except BatchcliError:
        return False


def _find_stored_output(source: InputOptions) -> Entry | None:
    """Return the shard folder or the manifest that the inputs name, unless an option says to read a table."""
    if replace(source, label=()) != InputOptions(source.inputs):
        return None
    # No notes are given here, because a table's scan lists the inputs again.
    first, *others = list_inputs(source.inputs, Reporter())
    is_stored = first.shard_folder or is_manifest_file(first.path)
    return first if is_stored and not others else None


def _inspect_stored(stored: Entry, labels: Sequence[str], context: Context) -> Inspection:
    if stored.shard_folder:
        folder = StoredFolder(stored.path, stored.shard_folder, context.tuning)
        return Inspection(*inspect_folder(folder, labels, context))
    manifest = read_manifest(stored.path)
    if manifest.files is not None:
        return Inspection(*inspect_files(stored.path, manifest, labels, context))
    root = os.path.dirname(stored.path) or os.curdir
    return Inspection(*inspect_folder(StoredFolder(root, root, context.tuning), labels, context))


def _check_has_plot(inspection: Inspection, tuning: Tuning) -> None:
    """Refuse --plot if no panel could be drawn."""
    if inspection.epoch or inspection.sample.labels or inspection.sample.row_ids is not None:
        return
    if inspection.facts.labels:
        cause = f"the label has over {tuning.most_classes:,} values"
    else:
        cause = "no label was read from the manifest's files"
    raise OptionError(f"{flag('--plot')}: there is no class mix to draw, since {cause}")


def _inspect_table(
    source: InputOptions, order: OrderOptions, run: RunOptions, reporter: Reporter
) -> Inspection:
    """Scan a table, and describe its inputs, columns, first rows and labels, and with a tokenizer, its lengths."""
    order = Call(source, order, OutputOptions()).with_tokenizer().order
    dense_need = DenseNeed(
        "inspect", f"split with {flag('--format libsvm')} and {flag('--dry-run')} checks and counts the rows"
    )
    source = replace(source, reads_documents=order.tokenizer is not None, dense_need=dense_need)
    files = replace(Files.find(source, reporter), are_apart=True)
    with create_context(run, reporter, files.paths) as context:
        # A dry run leaves the file of --rejects alone.
        scan = read_files(files, source, {}, context, dry_run=True)
        table = derive(scan.table, source, OrderOptions(), OutputOptions(), context)
        table = choose_columns(table, source, {}, context)
        columns = _describe_columns(table, context)
        labels = [column for column in table.columns if column.name in table.labels]
        read_pieces = partial(_read_labels, table, labels, context)
        class_mixes, sample = count_classes(
            context.tuning, [label.field for label in labels], read_pieces, table.rows
        )
        facts = TableFacts(
            inputs=list(map(_describe_input, scan.readers, scan.origins)),
            rows=table.rows,
            rejected_rows=len(scan.rejected),
            columns=columns,
            first_rows=_read_first_rows(table, context),
            labels=class_mixes,
        )
        if order.tokenizer:
            table_facts = {field.name: getattr(facts, field.name) for field in fields(facts) if field.init}
            facts = TokenizedTableFacts(
                **table_facts, tokens=_count_tokens(scan.table, source, order, context)
            )
        table.check_unchanged()
    return Inspection(facts, sample)


def _count_tokens(table: Table, source: InputOptions, order: OrderOptions, context: Context) -> LengthFacts:
    """Tokenise the table, and describe the spread of its rows' lengths."""
    from batchcli.derive.tokens import LOST_TOKENS

    assert order.tokenizer
    table = derive(table, source, replace(order, missing_text="drop"), OutputOptions(), context)
    (ids,) = (column for column in table.columns if column.name == INPUT_IDS)

    def measure(arrays: list[pa.Array]) -> list[pa.Array]:
        return [pc.list_value_length(arrays[0]).filter(arrays[1].is_valid())]

    (measured,) = read_values(table.source, [ids, LOST_TOKENS], context, "the rows' lengths", measure)
    lengths = measured.to_numpy()
    percents = _PERCENTS if len(lengths) else ()
    return LengthFacts(
        order.tokenizer,
        documents=len(lengths),
        tokens=int(lengths.sum()),
        without_text=table.rows - len(lengths),
        percentiles={
            str(percent): int(np.percentile(lengths, percent, method="inverted_cdf")) for percent in percents
        },
        over={str(cap): int((lengths > cap).sum()) for cap in _USUAL_CAPS if cap < lengths.max(initial=0)},
    )


def _read_labels(table: Table, labels: Sequence[Column], context: Context) -> Iterator[Piece]:
    """Yield the labels of all rows. A row's place in the plot is its position."""
    if not labels:
        return
    context.begin("counting classes", table.rows, "rows")
    for start, arrays in each_chunk(
        table.source, labels, lambda start, chunk: (start, chunk.values()), context
    ):
        count = len(arrays[0])
        yield Piece(arrays, start + np.arange(count, dtype=np.float64))
        context.advance(count)


def _describe_input(reader: Reader, origin: Origin) -> InputFacts:
    codec = codec_of(origin.head(16))
    if codec is None or (codec == ZIP and FORMATS[reader.format].matches_zip):
        codec = "none"
    return InputFacts(reader.name, reader.format, codec, reader.rows, reader.dialect())


def _describe_columns(table: Table, context: Context) -> list[TableColumnFacts]:
    missing = _count_missing(table, context)
    described = []
    for column in table.columns:
        role = "label" if column.name in table.labels else "feature"
        nulls, words = missing.get(column.name, (0, 0))
        described.append(TableColumnFacts(column.name, str(column.type), role, nulls, words))
    return described


def _count_missing(table: Table, context: Context) -> dict[str, list[int]]:
    """Return the two counts of `_count_missing_cells` for each column that may have missing values."""
    columns = list(filter(_may_lack_values, table.columns))
    if not columns:
        return {}

    def count_chunk(start: int, chunk: Chunk) -> tuple[int, list[tuple[int, int]]]:
        return chunk.rows, list(map(_count_missing_cells, chunk.cells()))

    totals = np.zeros((len(columns), 2), np.int64)
    context.begin("counting missing values", table.rows, "rows")
    for rows, counts in each_chunk(table.source, columns, count_chunk, context):
        totals += counts
        context.advance(rows)
    return {column.name: counts for column, counts in zip(columns, totals.tolist(), strict=True)}


def _may_lack_values(column: Column) -> bool:
    """Whether a column must be read to count its missing values. A text file's scan may have shown it has none."""
    if column.stats is None or column.is_partly_text or is_text(column.type):
        return True
    return bool(column.stats.kinds & (Kind.EMPTY | Kind.MISSING))


def _count_missing_cells(cells: Cells) -> tuple[int, int]:
    """Return the number of nulls and NaNs, and the number of words such as NA in a column of text."""
    must_parse = not cells.decoder or cells.decoder.kinds & Kind.MISSING
    values = cells.values() if must_parse else cells.array
    nulls = values.null_count
    if pa.types.is_floating(values.type):
        nulls += pc.is_nan(values).true_count
    if not is_text(working_type(cells.type)):
        return nulls, 0
    is_word = Notation().is_missing(pc.utf8_trim(values, SPACES)) & (text.byte_lengths(values) > 0)
    return nulls, int(np.count_nonzero(is_word))


def _read_first_rows(table: Table, context: Context) -> list[list[Json]]:
    rows = []
    for lazy in table.source.chunks(table.columns, range(min(table.rows, FIRST_ROWS)), context):
        arrays = convert_columns(lazy.load().cells(), JsonCells("string").encode)
        for row in zip(*(array.to_pylist() for array in arrays), strict=True):
            rows.append(list(map(Json, row)))
    return rows
