"""Plain text: each line is a row, as it stands."""

from collections.abc import Iterator, Sequence

import pyarrow as pa

from batchcli.core.chunk import Chunk
from batchcli.core.column import Column
from batchcli.core.notes import Reporter
from batchcli.formats.lines.reader import LineFile, Parsed
from batchcli.formats.text.arrivals import Arrivals
from batchcli.formats.text.records import Records
from batchcli.formats.text.rejects import Rejected
from batchcli.formats.text.stream_parser import StreamParser, Surprise


class PlainText(LineFile):
    skips_blank_lines = False

    def parse(self, lines: pa.Array) -> Parsed:
        return Parsed([lines])

    def fields(self) -> pa.Schema:
        return pa.schema({"text": pa.string()})

    def stream_parser(self, columns: Sequence[Column], reporter: Reporter) -> StreamParser:
        return _Parser(self, columns, reporter)


class _Parser(StreamParser):
    def __init__(self, head: PlainText, columns: Sequence[Column], reporter: Reporter) -> None:
        super().__init__(columns, reporter)
        self._head, self._rows = head, 0

    def _records(self, arrivals: Arrivals) -> Iterator[Records]:
        return arrivals.records(self._head.record_dialect, None, 0, 1)

    def _read(self, records: Records) -> list[Chunk | Rejected]:
        block, count = self._head.block(records), len(self._parsed)
        if block.rejected and len(records) > 1:
            raise Surprise
        if not block.extent.rows:
            return [*block.rejected]
        chunk = self._head.as_chunk(
            pa.record_batch(block.arrays * (count + 1), [""] * (count + 1)),
            self._parsed,
            [0] * count,
            self._rows,
        )
        self._rows += chunk.rows
        return [self._with_records(chunk, records.select(self._head.are_rows(records)))]
