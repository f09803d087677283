"""Follows a live stream of delimited text."""

from collections.abc import Iterator, Sequence

import pyarrow as pa

from batchcli.core.cell_kinds import NO_KIND, Kind, TextDecoder, infer_type
from batchcli.core.chunk import Chunk, Unparsed
from batchcli.core.column import Column
from batchcli.core.errors import InputError
from batchcli.core.messages import flag, quoted
from batchcli.core.notes import Reporter
from batchcli.formats.delimited.odd_rows import OddRows
from batchcli.formats.delimited.reader import DelimitedFile
from batchcli.formats.delimited.scanner import DelimitedBlock, make_chunk
from batchcli.formats.text.chunker import Arrivals
from batchcli.formats.text.records import Records
from batchcli.formats.text.rejects import Rejected
from batchcli.formats.text.stream_parser import StreamParser, UnusualRecord


class DelimitedStreamParser(StreamParser):
    def __init__(self, head: DelimitedFile, columns: Sequence[Column], reporter: Reporter) -> None:
        super().__init__(columns, reporter)
        names = [column.name for column in head.columns]
        self._head = head
        self._notation = head.scanner.profiler.notation
        # For each wanted column, its position in the file, and the kinds of cell that it has held so far.
        self._positions = [names.index(column.name) for column in columns]
        self._kinds = [column.stats.kinds if column.stats else NO_KIND for column in columns]
        self._filler_positions = {names.index(name) for name in head.fillers}
        # Lines with no value wait here, since they are rows only if another record follows them.
        self._waiting: list[Chunk | Rejected] = []
        self._odd_rows = OddRows()
        if len(names) > 1 and not head.blank_lines.count:
            self.blank_line_dialect = head.table.dialect

    def follow(self, arrivals: Arrivals) -> Iterator[Chunk | Rejected]:
        yield from super().follow(arrivals)
        line = self._odd_rows.total_line
        # The scan of the first rows has dealt with a total that is among them.
        if line and line != self._head.odd_rows.total_line:
            self._reporter.warn(
                f"{self._head.name}, line {line}: the last row is labelled as a total, and was read as a row; "
                f"without {flag('--stream')}, it is skipped if it is the sum of the others"
            )

    def _cut_records(self, arrivals: Arrivals) -> Iterator[Records]:
        table = self._head.table
        blocks = arrivals.records(
            table.dialect, len(table.names), table.skipped_bytes, table.skipped_lines + 1
        )
        return table.skip_header(blocks)

    def _parse(self, records: Records) -> list[Chunk | Rejected]:
        """Return the chunks and bad records that these records release. Empty rows are held until a row follows them.

        If one of several records needs special treatment, raise `UnusualRecord`, so that the caller halves them.
        """
        block = self._head.scanner.scan(records)
        rows = block.extent.rows
        is_alone = len(records) == 1
        place = f"{self._head.name}, line {records.lines[0]}"
        if not is_alone and (block.rejected or 0 < len(block.empty_rows) < rows):
            raise UnusualRecord
        kinds = self._add_kinds(block, place, is_alone)
        self._check_types(block, kinds, place, is_alone)
        self._kinds = kinds
        self._note_repeated_header(block)
        self._odd_rows.add(block.odd_lines)

        results: list[Chunk | Rejected] = [self._make_chunk(block)] if rows else [*block.rejected]
        if len(block.empty_rows) or not results:
            self._waiting += results
            return []
        if self._waiting:
            self._note_once(
                place, "reading the empty lines above this one, and any later ones, as rows of nulls"
            )
        results = self._waiting + results
        self._waiting = []
        return results

    def _add_kinds(self, block: DelimitedBlock, place: str, is_alone: bool) -> list[Kind]:
        """Return the kinds of cell in each wanted column, this block included. Refuse a value in a filler column."""
        kinds = list(self._kinds)
        for position, kind in block.stats.examples:
            if position in self._filler_positions and kind != Kind.EMPTY:
                if not is_alone:
                    raise UnusualRecord
                raise InputError(
                    f"{place}: a value in a column that the first rows left unnamed and empty; name it "
                    f"with {flag('--header')} {flag('--names')}"
                )
            if position in self._positions:
                kinds[self._positions.index(position)] |= kind
        return kinds

    def _check_types(self, block: DelimitedBlock, kinds: list[Kind], place: str, is_alone: bool) -> None:
        """Give a type to each column that has its first value in this block, and refuse a value that does not fit."""
        for index, column in enumerate(self.columns):
            if column.has_long_floats and column.type != pa.float64():
                self._check_digits(index, block, kinds[index], place, is_alone)
                continue
            if kinds[index] == self._kinds[index] or column.is_forced:
                continue
            type = infer_type(kinds[index])
            if type != column.type:
                examples = block.stats.examples.items()
                cell = next(
                    example.cell for (position, _), example in examples if position == self._positions[index]
                )
                has_comma = bool(kinds[index] & Kind.FOREIGN)
                self._change_type(index, type, place, quoted(cell), is_alone, has_comma)

    def _check_digits(
        self, index: int, block: DelimitedBlock, kinds: Kind, place: str, is_alone: bool
    ) -> None:
        """Refuse a cell that does not fit the exact type which the first rows gave to a column of long numbers."""
        wanted = Unparsed(
            self._positions[index], self.columns[index].type, TextDecoder(kinds, self._notation)
        )
        (cells,) = make_chunk(block.content, block.extent.rows, [wanted]).cells()
        try:
            cells.values()
        except pa.ArrowInvalid:
            self._change_type(index, pa.string(), place, quoted(cells.array[0].as_py()), is_alone)

    def _note_repeated_header(self, block: DelimitedBlock) -> None:
        head = self._head
        lines = block.odd_lines.header_lines
        if lines and head.table.skips_repeated_header and not head.odd_rows.repeat_count:
            self._note_once(
                f"{head.name}, line {lines[0]}", "skipping this repeat of the header, and any later ones"
            )

    def _make_chunk(self, block: DelimitedBlock) -> Chunk:
        wanted = [
            Unparsed(position, column.type, TextDecoder(kinds, self._notation) if column.stats else None)
            for position, column, kinds in zip(self._positions, self.columns, self._kinds, strict=True)
        ]
        return make_chunk(block.content, block.extent.rows, wanted)
