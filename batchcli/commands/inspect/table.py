"""The facts about a table, as `split` would read it."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from batchcli.commands.inspect.facts import InputFacts, Json, TableColumnFacts, TableFacts
from batchcli.commands.inspect.labels import Piece, Sample, class_mix
from batchcli.core import compute as pc
from batchcli.core import text
from batchcli.core.arrow_types import is_text, working_type
from batchcli.core.cell_kinds import SPACES, Kind, Notation
from batchcli.core.chunk import Cells, Chunk, convert_columns
from batchcli.core.column import Column
from batchcli.core.context import Context
from batchcli.core.json_cells import JsonCells
from batchcli.core.passes import each_chunk
from batchcli.core.table import Table
from batchcli.formats import FORMATS
from batchcli.formats.reader import Reader
from batchcli.read.scan import Scan
from batchcli.runtime.storage.compression import ZIP, codec_of
from batchcli.runtime.storage.origin import Origin

FIRST_ROWS = 5


def inspect_table(scan: Scan, context: Context) -> tuple[TableFacts, Sample]:
    table = scan.table
    labels = [it for it in table.columns if it.name in table.labels]

    def pieces() -> Iterator[Piece]:
        start = 0
        context.begin("counting classes", table.rows, "rows")
        for values in each_chunk(table.source, labels, lambda _, it: it.values(), context) if labels else ():
            yield Piece(values, np.arange(start, start := start + len(values[0]), dtype=np.float64))
            context.advance(len(values[0]))

    missing = _missing(table, context)
    mixes, sample = class_mix(context.tuning, [it.field for it in labels], pieces, table.rows)
    facts = TableFacts(
        inputs=list(map(_input, scan.readers, scan.origins)),
        rows=table.rows,
        rejected_rows=len(scan.rejected),
        columns=[
            TableColumnFacts(
                it.name,
                str(it.type),
                "label" if it.name in table.labels else "feature",
                *missing.get(it.name, (0, 0)),
            )
            for it in table.columns
        ],
        first_rows=_first_rows(table, context),
        labels=mixes,
    )
    table.check_unchanged()
    return facts, sample


def _input(reader: Reader, origin: Origin) -> InputFacts:
    codec, dialect = codec_of(origin.head(16)), reader.dialect()
    if codec is None or (codec == ZIP and FORMATS[reader.format].matches_zip):
        codec = "none"
    return InputFacts(reader.name, reader.format, codec, reader.rows, dialect)


def _missing(table: Table, context: Context) -> dict[str, list[int]]:
    columns = list(filter(_may_lack_values, table.columns))

    def count(start: int, chunk: Chunk) -> tuple[int, list[tuple[int, int]]]:
        return chunk.rows, list(map(_missing_in, chunk.cells()))

    totals = np.zeros((len(columns), 2), np.int64)
    context.begin("counting missing values", table.rows, "rows")
    for rows, counts in each_chunk(table.source, columns, count, context) if columns else ():
        totals += counts
        context.advance(rows)
    return {column.name: count for column, count in zip(columns, totals.tolist(), strict=True)}


def _may_lack_values(column: Column) -> bool:
    """The scan of a text file has seen every cell of the columns that are not text."""
    if column.stats is None or column.is_partly_text or is_text(column.type):
        return True
    return bool(column.stats.kinds & (Kind.EMPTY | Kind.MISSING))


def _missing_in(cells: Cells) -> tuple[int, int]:
    """Nulls and NaNs, and the words that stand for them."""
    is_parsed = not cells.decoder or cells.decoder.kinds & Kind.MISSING
    values = cells.values() if is_parsed else cells.array
    nans = pc.is_nan(values).true_count if pa.types.is_floating(values.type) else 0
    is_words = is_text(working_type(cells.type))
    words = (
        Notation().is_missing(pc.utf8_trim(values, SPACES)) & (text.byte_lengths(values) > 0)
        if is_words
        else ()
    )
    return nans + values.null_count, int(np.count_nonzero(words))


def _first_rows(table: Table, context: Context) -> list[list[Json]]:
    rows: list[Sequence[str]] = []
    for lazy in table.source.chunks(table.columns, range(min(table.rows, FIRST_ROWS)), context):
        rows += zip(
            *(it.to_pylist() for it in convert_columns(lazy.load().cells(), JsonCells("string").encode)),
            strict=True,
        )
    return [list(map(Json, row)) for row in rows]
