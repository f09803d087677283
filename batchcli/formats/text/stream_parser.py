"""Reads the records of a stream in the types that its first rows have settled."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace

import pyarrow as pa

from batchcli.core.cells.decoder import TextDecoder
from batchcli.core.cells.kinds import NO_KIND, Kind, type_of
from batchcli.core.chunk import Chunk, Column, Unparsed
from batchcli.core.errors import InputError
from batchcli.core.messages import Reporter, listed, quoted
from batchcli.formats.delimited.reader import DelimitedFile, as_chunk
from batchcli.formats.json.reader import JsonFile
from batchcli.formats.text.arrivals import Arrivals
from batchcli.formats.text.dialect import LINES
from batchcli.formats.text.records import Records
from batchcli.formats.text.rejects import Rejected


class _Surprise(Exception):
    """Something among several records needs a closer look."""


class StreamParser(ABC):
    """What it yields does not depend on how many records arrive at a time."""

    def __init__(self, columns: Sequence[Column], reporter: Reporter) -> None:
        self.columns = list(columns)  # one that has held only nulls gets the type of its first value
        self._reporter = reporter
        self._said: set[str] = set()

    def follow(self, arrivals: Arrivals) -> Iterator[Chunk | Rejected]:
        for records in self._records(arrivals):
            yield from self._narrowed(records)

    def _narrowed(self, records: Records) -> Iterator[Chunk | Rejected]:
        try:
            found = self._read(records) if len(records) else []
        except _Surprise:
            yield from self._narrowed(records.between(0, len(records) // 2))
            yield from self._narrowed(records.between(len(records) // 2))
        else:
            yield from found

    def _settle(
        self, at: int, type: pa.DataType, place: str, value: str, is_alone: bool, has_comma: bool = False
    ) -> None:
        """Only a column, or a list in it, that has held nothing yet may change its type."""
        column = self.columns[at]
        if not is_alone:
            raise _Surprise
        if not _only_fills_in(column.type, type):
            name = "float" if pa.types.is_floating(type) else "int" if pa.types.is_integer(type) else "text"
            way_out = f"name its type, as in --types {quoted(f'{column.name}={name}')}"
            if pa.types.is_nested(column.type):
                way_out = (
                    "--types can't name nested types, so raise -b to see more rows first, or use --exclude"
                )
            raise InputError(
                f"{place}: {value} does not fit column {quoted(column.name)}, which the stream's first rows made "
                f"{column.type}; {way_out}{', or pass --decimal , and make it float' * has_comma}"
            )
        self.columns[at] = replace(column, field=column.field.with_type(type))

    def _say_once(self, place: str, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self._reporter.note(f"{place}: {message}")

    @abstractmethod
    def _records(self, arrivals: Arrivals) -> Iterator[Records]: ...

    @abstractmethod
    def _read(self, records: Records) -> list[Chunk | Rejected]:
        """It changes nothing before it raises `_Surprise`."""


def _only_fills_in(before: pa.DataType, after: pa.DataType) -> bool:
    if before.num_fields and before.id == after.id and before.num_fields == after.num_fields:
        return all(
            _only_fills_in(before.field(at).type, after.field(at).type) for at in range(before.num_fields)
        )
    return before in (pa.null(), after)


class DelimitedStreamParser(StreamParser):
    def __init__(self, head: DelimitedFile, columns: Sequence[Column], reporter: Reporter) -> None:
        super().__init__(columns, reporter)
        self._head, names = head, [it.name for it in head.columns]
        self._positions = [names.index(it.name) for it in columns]
        self._kinds = [it.stats.kinds if it.stats else NO_KIND for it in columns]
        self._fillers = {names.index(it) for it in head.fillers}
        # Lines with no value are rows only once another follows them.
        self._empty: list[Chunk | Rejected] = []

    def _records(self, arrivals: Arrivals) -> Iterator[Records]:
        table = self._head.table
        return table.after_header(
            arrivals.records(table.dialect, len(table.names), table.skipped_bytes, table.skipped_lines + 1)
        )

    def _read(self, records: Records) -> list[Chunk | Rejected]:
        block, is_alone = self._head.scanner.scan(records), len(records) == 1
        place, rows = f"{self._head.name}, line {records.lines[0]}", block.extent.rows
        if not is_alone and (block.rejected or 0 < len(block.empty_rows) < rows):
            raise _Surprise
        kinds = list(self._kinds)
        for position, kind in block.profile.examples:
            if position in self._fillers and kind != Kind.EMPTY:
                if not is_alone:
                    raise _Surprise
                raise InputError(
                    f"{place}: a value in a column that the first rows left unnamed and empty; name it "
                    f"with --header --names"
                )
            if position in self._positions:
                kinds[self._positions.index(position)] |= kind
        for at, column in enumerate(self.columns):
            if kinds[at] != self._kinds[at] and not column.is_forced and type_of(kinds[at]) != column.type:
                cell = next(
                    it.cell for (own, _), it in block.profile.examples.items() if own == self._positions[at]
                )
                self._settle(
                    at, type_of(kinds[at]), place, quoted(cell), is_alone, bool(kinds[at] & Kind.FOREIGN)
                )
        self._kinds, notation = kinds, self._head.scanner.profiler.notation
        wanted = [
            Unparsed(position, column.type, TextDecoder(own, notation) if column.stats else None)
            for position, column, own in zip(self._positions, self.columns, kinds, strict=True)
        ]
        found: list[Chunk | Rejected] = [as_chunk(block.content, rows, wanted)] if rows else [*block.rejected]
        if len(block.empty_rows) or not found:
            self._empty += found
            return []
        if self._empty:
            self._say_once(
                place, "reading the lines with no value above it, and any more such, as rows of nulls"
            )
        found, self._empty = self._empty + found, []
        return found


class JsonStreamParser(StreamParser):
    def __init__(
        self, head: JsonFile, columns: Sequence[Column], takes_all: bool, reporter: Reporter
    ) -> None:
        super().__init__(columns, reporter)
        self._head, self._takes_all, self._rows = head, takes_all, 0

    def _records(self, arrivals: Arrivals) -> Iterator[Records]:
        return arrivals.records(LINES, None, 0, 1)

    def _read(self, records: Records) -> list[Chunk | Rejected]:
        head, is_alone = self._head, len(records) == 1
        block, place = head.scanner.scan(records), f"{head.name}, line {records.lines[0]}"
        new_keys = [it for it in block.shapes if it not in head.shapes and self._takes_all]
        if not is_alone and (block.rejected or new_keys):
            raise _Surprise
        if new_keys:
            raise InputError(
                f"{place}: the stream's first rows did not have {listed(new_keys)}; --features leaves it out"
            )
        if not block.extent.rows:
            return [*block.rejected]
        shapes = {name: own | block.shapes.get(name, own) for name, own in head.shapes.items()}
        for at, column in enumerate(self.columns):
            before, type = head.shapes[column.name].column_type, shapes[column.name].column_type
            if type != before and not column.is_forced:
                self._settle(at, type, place, "its value", is_alone)
        head.reshape(shapes)
        if absent := [
            it.name for it in self.columns if it.name in block.absent or it.name not in block.shapes
        ]:
            self._say_once(head.name, f"some records lack {listed(absent[:1])}; that is read as null")
        positions = head.positions_of(self.columns)
        batch = head.as_batch(head.in_final_shapes(records, block), positions)
        chunk = head.as_chunk(batch, self.columns, positions, self._rows)
        self._rows += chunk.rows
        return [chunk]
