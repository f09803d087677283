"""Plain text, read and written as a table of one column. Each line is a row, exactly as it is written."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from batchcli.core import text
from batchcli.core.arrays import Ints
from batchcli.core.arrow_types import is_text, working_type
from batchcli.core.chunk import Chunk
from batchcli.core.column import Column
from batchcli.core.context import Context
from batchcli.core.errors import OutputError
from batchcli.core.messages import flag, listed, quoted
from batchcli.core.notes import Changes, Reporter
from batchcli.core.table import Table
from batchcli.formats.lines.reader import LineFile, ParsedLines
from batchcli.formats.output_options import OutputOptions
from batchcli.formats.text.chunker import Arrivals
from batchcli.formats.text.records import CR, LF, Records
from batchcli.formats.text.rejects import Rejected
from batchcli.formats.text.shards import TextEncoder, TextShardDecoder
from batchcli.formats.text.stream_parser import StreamParser, UnusualRecord


class PlainText(LineFile):
    skips_blank_lines = False

    def parse_lines(self, lines: pa.Array) -> ParsedLines:
        return ParsedLines([lines])

    def make_schema(self) -> pa.Schema:
        return pa.schema({"text": pa.string()})


class LinesStreamParser(StreamParser):
    def __init__(self, head: PlainText, columns: Sequence[Column], reporter: Reporter) -> None:
        super().__init__(columns, reporter)
        self._head = head
        self._row_count = 0

    def _cut_records(self, arrivals: Arrivals) -> Iterator[Records]:
        return arrivals.records(self._head.record_dialect)

    def _parse(self, records: Records) -> list[Chunk | Rejected]:
        block = self._head.parse_block(records)
        if block.rejected and len(records) > 1:
            raise UnusualRecord
        if not block.extent.rows:
            return [*block.rejected]
        # With --verbatim, no column may be wanted, but the batch needs one to have a length.
        column_count = len(self._parsed_columns)
        arrays = block.arrays * max(column_count, 1)
        batch = pa.record_batch(arrays, [""] * len(arrays))
        chunk = self._head.make_chunk(batch, self._parsed_columns, [0] * column_count, self._row_count)
        self._row_count += chunk.rows
        return [self._add_records(chunk, records.select(self._head.are_rows(records)))]


class LinesEncoder(TextEncoder):
    may_refuse = True

    def __init__(self, table: Table, options: OutputOptions, context: Context) -> None:
        super().__init__(None, options, context.tuning)
        names = table.layout.names()
        type = table.layout.columns[0].type
        self._name = names[0]
        if len(names) > 1 or not is_text(working_type(type)):
            found = listed(names) if len(names) > 1 else f"{quoted(self._name)}, which is {type}"
            way_out = f"pick one with {flag('--features')}, or use {flag('--format csv')}"
            if table.provenance.is_sparse:
                way_out = f"to copy the LIBSVM lines, pass {flag('-f libsvm')}"
            raise OutputError(f"lines of text hold one column of text, not {found}", way_out)

    def encode(self, chunk: Chunk, row_ids: Ints, changes: Changes) -> list[pa.Array]:
        (values,) = chunk.values()
        data = text.bytes_of(values)
        if values.null_count or (data == LF).any() or (data == CR).any():
            # A CR is lost only at the end of a value, where it would be read as part of the line end.
            would_be_lost = ~text.matches(values, r"(?:[^\n]*[^\r\n])?")
            if would_be_lost.any():
                raise OutputError(
                    f"column {quoted(self._name)}, row {row_ids[would_be_lost.argmax()]}: a line of text can't hold "
                    f"a line break or a missing value; use {flag('--format jsonl')}"
                )
        return [text.concat(values, "\n").cast(text.VIEW)]


class LinesDecoder(TextShardDecoder):
    dialect = LineFile.record_dialect

    def values(self, stored: Sequence[pa.Array], positions: Sequence[int]) -> list[pa.Array]:
        # Nothing here needs the records' line numbers.
        records = Records(stored[0], np.zeros(len(stored[0]), np.int64))
        return [records.strip_line_ends() for _ in positions]
