"""Follows a stream of delimited text."""

from collections.abc import Iterator, Sequence

import pyarrow as pa

from batchcli.core.cell_kinds import NO_KIND, Kind, TextDecoder, infer_type
from batchcli.core.chunk import Chunk, Unparsed
from batchcli.core.column import Column
from batchcli.core.errors import InputError
from batchcli.core.messages import flag, quoted
from batchcli.core.notes import Reporter
from batchcli.formats.delimited.reader import DelimitedFile, as_chunk
from batchcli.formats.delimited.scanner import ScannedBlock
from batchcli.formats.text.arrivals import Arrivals
from batchcli.formats.text.records import Records
from batchcli.formats.text.rejects import Rejected
from batchcli.formats.text.stream_parser import StreamParser, Surprise


class DelimitedStreamParser(StreamParser):
    def __init__(self, head: DelimitedFile, columns: Sequence[Column], reporter: Reporter) -> None:
        super().__init__(columns, reporter)
        self._head, names = head, [it.name for it in head.columns]
        self._positions = [names.index(it.name) for it in columns]
        self._kinds = [it.stats.kinds if it.stats else NO_KIND for it in columns]
        self._fillers = {names.index(it) for it in head.fillers}
        # Lines with no value are rows only once another follows them.
        self._empty: list[Chunk | Rejected] = []
        if len(names) > 1 and not head.blank_lines.count:
            self.blank_line_dialect = head.table.dialect

    def _records(self, arrivals: Arrivals) -> Iterator[Records]:
        table = self._head.table
        return table.after_header(
            arrivals.records(table.dialect, len(table.names), table.skipped_bytes, table.skipped_lines + 1)
        )

    def _check_digits(self, at: int, block: ScannedBlock, kinds: Kind, place: str, is_alone: bool) -> None:
        """Refuse a cell that does not fit the exact type which the first rows gave to a column of long numbers."""
        decoder = TextDecoder(kinds, self._head.scanner.profiler.notation)
        wanted = Unparsed(self._positions[at], self.columns[at].type, decoder)
        (cells,) = as_chunk(block.content, block.extent.rows, [wanted]).cells()
        try:
            cells.values()
        except pa.ArrowInvalid:
            self._settle(at, pa.string(), place, quoted(cells.array[0].as_py()), is_alone)

    def _read(self, records: Records) -> list[Chunk | Rejected]:
        block, is_alone = self._head.scanner.scan(records), len(records) == 1
        place, rows = f"{self._head.name}, line {records.lines[0]}", block.extent.rows
        if not is_alone and (block.rejected or 0 < len(block.empty_rows) < rows):
            raise Surprise
        kinds = list(self._kinds)
        for position, kind in block.profile.examples:
            if position in self._fillers and kind != Kind.EMPTY:
                if not is_alone:
                    raise Surprise
                raise InputError(
                    f"{place}: a value in a column that the first rows left unnamed and empty; name it "
                    f"with {flag('--header')} {flag('--names')}"
                )
            if position in self._positions:
                kinds[self._positions.index(position)] |= kind
        for at, column in enumerate(self.columns):
            if column.has_long_floats and column.type != pa.float64():
                self._check_digits(at, block, kinds[at], place, is_alone)
            elif (
                kinds[at] != self._kinds[at] and not column.is_forced and infer_type(kinds[at]) != column.type
            ):
                cell = next(
                    it.cell for (own, _), it in block.profile.examples.items() if own == self._positions[at]
                )
                self._settle(
                    at, infer_type(kinds[at]), place, quoted(cell), is_alone, bool(kinds[at] & Kind.FOREIGN)
                )
        self._kinds, notation = kinds, self._head.scanner.profiler.notation
        wanted = [
            Unparsed(position, column.type, TextDecoder(own, notation) if column.stats else None)
            for position, column, own in zip(self._positions, self.columns, kinds, strict=True)
        ]
        found: list[Chunk | Rejected] = [as_chunk(block.content, rows, wanted)] if rows else [*block.rejected]
        skips_header = block.odd.header_lines and self._head.table.skips_repeated_header
        if skips_header and not self._head.odd_rows.repeats:
            place_of_repeat = f"{self._head.name}, line {block.odd.header_lines[0]}"
            self._say_once(place_of_repeat, "skipping this repeat of the header, and any later ones")
        if len(block.empty_rows) or not found:
            self._empty += found
            return []
        if self._empty:
            self._say_once(
                place, "reading the lines with no value above it, and any more such, as rows of nulls"
            )
        found, self._empty = self._empty + found, []
        return found
