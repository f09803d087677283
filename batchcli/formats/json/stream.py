"""Follows a stream of JSON Lines."""

from collections.abc import Iterator, Sequence

import pyarrow as pa

from batchcli.core.chunk import Chunk
from batchcli.core.column import Column
from batchcli.core.errors import InputError
from batchcli.core.messages import flag, listed
from batchcli.core.notes import Reporter
from batchcli.formats.json.reader import JsonFile
from batchcli.formats.text.arrivals import Arrivals
from batchcli.formats.text.dialect import LINES
from batchcli.formats.text.records import Records
from batchcli.formats.text.rejects import Rejected
from batchcli.formats.text.stream_parser import StreamParser, Surprise


class JsonStreamParser(StreamParser):
    def __init__(self, head: JsonFile, columns: Sequence[Column], reporter: Reporter) -> None:
        super().__init__(columns, reporter)
        self._head, self._takes_all, self._rows = head, not (head.options.features or self._wants_records), 0
        self._keys = [head.schema[at].name for at in head.positions_of(self._parsed)]
        head.keep_digits(self._parsed)
        if not head.blank_lines.count:
            self.blank_line_dialect = LINES

    def _records(self, arrivals: Arrivals) -> Iterator[Records]:
        return arrivals.records(LINES, None, 0, 1)

    def _read(self, records: Records) -> list[Chunk | Rejected]:
        head, is_alone = self._head, len(records) == 1
        block, place = head.scanner.scan(records), f"{head.name}, line {records.lines[0]}"
        new_keys = [it for it in block.shapes if it not in head.shapes and self._takes_all]
        if not is_alone and (block.rejected or new_keys):
            raise Surprise
        if new_keys:
            raise InputError(
                f"{place}: the stream's first rows did not have {listed(new_keys)}; {flag('--features')} leaves it out"
            )
        if not block.extent.rows:
            return [*block.rejected]
        shapes = {name: own | block.shapes.get(name, own) for name, own in head.shapes.items()}
        for at, (column, key) in enumerate(zip(self._parsed, self._keys, strict=True)):
            before, type = head.shapes[key].column_type, shapes[key].column_type
            if type != before and not column.is_forced:
                self._settle(at, type, place, "its value", is_alone)
        head.reshape(shapes)
        if absent := [it for it in self._keys if it in block.absent or it not in block.shapes]:
            self._say_once(head.name, f"some records lack {listed(absent[:1])}; that is read as null")
        positions = head.positions_of(self._parsed)
        chunk = Chunk(block.extent.rows, [])
        if positions:
            try:
                batch = head.as_batch(head.in_final_shapes(records, block), positions)
            except pa.ArrowInvalid:
                if not is_alone:
                    raise Surprise from None
                raise InputError(
                    f"{place}: a number has more digits than the stream's first rows gave to its column",
                    f"name the column's type, as in {flag('--types COL=float')}",
                ) from None
            chunk = head.as_chunk(batch, self._parsed, positions, self._rows)
        self._rows += chunk.rows
        return [self._with_records(chunk, records.select(head.are_rows(records)))]
