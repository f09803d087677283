"""Follows a live stream of JSON Lines."""

from collections.abc import Iterator, Sequence

import pyarrow as pa

from batchcli.core.chunk import Chunk
from batchcli.core.column import Column
from batchcli.core.errors import InputError
from batchcli.core.messages import flag, listed
from batchcli.core.notes import Reporter
from batchcli.formats.json.reader import JsonFile
from batchcli.formats.json.shapes import JsonBlock
from batchcli.formats.text.chunker import Arrivals
from batchcli.formats.text.records import LINES, Records
from batchcli.formats.text.rejects import Rejected
from batchcli.formats.text.stream_parser import StreamParser, UnusualRecord


class JsonStreamParser(StreamParser):
    def __init__(self, head: JsonFile, columns: Sequence[Column], reporter: Reporter) -> None:
        super().__init__(columns, reporter)
        self._head = head
        self._wants_every_key = not (head.options.features or self._wants_records)
        self._positions = head.positions_of(self._parsed_columns)
        self._keys = [head.schema[position].name for position in self._positions]
        self._row_count = 0
        head.keep_digits(self._parsed_columns)
        if not head.blank_lines.count:
            self.blank_line_dialect = LINES

    def _cut_records(self, arrivals: Arrivals) -> Iterator[Records]:
        return arrivals.records(LINES)

    def _parse(self, records: Records) -> list[Chunk | Rejected]:
        head = self._head
        block = head.scanner.scan(records)
        is_alone = len(records) == 1
        place = f"{head.name}, line {records.lines[0]}"
        new_keys = [key for key in block.shapes if key not in head.shapes] if self._wants_every_key else []
        if not is_alone and (block.rejected or new_keys):
            raise UnusualRecord
        if new_keys:
            raise InputError(
                f"{place}: the stream's first rows did not have {listed(new_keys)}; {flag('--features')} leaves it out"
            )
        if not block.extent.rows:
            return [*block.rejected]
        self._widen_types(block, place, is_alone)
        if absent := [key for key in self._keys if key in block.absent_keys or key not in block.shapes]:
            self._note_once(head.name, f"some records lack {listed(absent[:1])}; that is read as null")
        chunk = self._make_chunk(records, block, place)
        self._row_count += chunk.rows
        return [self._add_records(chunk, records.select(head.are_rows(records)))]

    def _widen_types(self, block: JsonBlock, place: str, is_alone: bool) -> None:
        """Give a type to each column that has its first value in this block, and refuse a value that does not fit."""
        head = self._head
        shapes = {key: shape | block.shapes.get(key, shape) for key, shape in head.shapes.items()}
        for index, (column, key) in enumerate(zip(self._parsed_columns, self._keys, strict=True)):
            type = shapes[key].column_type
            if type != head.shapes[key].column_type and not column.is_forced:
                self._change_type(index, type, place, "its value", is_alone)
        head.widen_shapes(shapes)

    def _make_chunk(self, records: Records, block: JsonBlock, place: str) -> Chunk:
        head = self._head
        if not self._positions:
            return Chunk(block.extent.rows, [])
        try:
            batch = head.make_batch(
                head.reparse_if_lossy(records, block), self._positions, 0, block.extent.rows
            )
        except pa.ArrowInvalid:
            if len(records) > 1:
                raise UnusualRecord from None
            raise InputError(
                f"{place}: a number has more digits than the stream's first rows gave to its column",
                f"name the column's type, as in {flag('--types COL=float')}",
            ) from None
        return head.make_chunk(batch, self._parsed_columns, self._positions, self._row_count)
