"""Reads the records of a stream in the types that its first rows have settled."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace

import pyarrow as pa

from batchcli.core.chunk import Cells, Chunk
from batchcli.core.column import RECORD, Column
from batchcli.core.errors import InputError
from batchcli.core.messages import flag, quoted
from batchcli.core.notes import Reporter
from batchcli.formats.reader import BlankLines
from batchcli.formats.text.arrivals import Arrivals
from batchcli.formats.text.dialect import Dialect
from batchcli.formats.text.records import Records
from batchcli.formats.text.rejects import Rejected


class Surprise(Exception):
    """Something among several records needs a closer look."""


class StreamParser(ABC):
    """What it yields does not depend on how many records arrive at a time."""

    # How to tell a blank line, if such lines are skipped and the first rows have not said so already.
    blank_line_dialect: Dialect | None = None

    def __init__(self, columns: Sequence[Column], reporter: Reporter) -> None:
        self._wants_records = columns[0].name == RECORD.name
        # Those that it parses. One that has held only nulls gets the type of its first value.
        self._parsed = list(columns[self._wants_records :])
        self._reporter = reporter
        self._said: set[str] = set()

    @property
    def columns(self) -> list[Column]:
        return [RECORD, *self._parsed] if self._wants_records else self._parsed

    def _with_records(self, chunk: Chunk, records: Records) -> Chunk:
        """Where they are wanted. They are the chunk's."""
        return (
            replace(chunk, columns=[Cells(records.text, RECORD.type), *chunk.columns])
            if self._wants_records
            else chunk
        )

    def follow(self, arrivals: Arrivals) -> Iterator[Chunk | Rejected]:
        blank_lines = BlankLines()
        for records in self._records(arrivals):
            if self.blank_line_dialect and not blank_lines.count:
                is_blank = records.blank(self.blank_line_dialect)
                blank_lines.add(records.lines[is_blank], records.lines[~is_blank])
                if blank_lines.count:
                    place = f"{arrivals.name}, line {blank_lines.first_line}"
                    self._say_once(place, "skipping this blank line between the rows, and any later ones")
            yield from self._narrowed(records)

    def _narrowed(self, records: Records) -> Iterator[Chunk | Rejected]:
        try:
            found = self._read(records) if len(records) else []
        except Surprise:
            yield from self._narrowed(records.between(0, len(records) // 2))
            yield from self._narrowed(records.between(len(records) // 2))
        else:
            yield from found

    def _settle(
        self, at: int, type: pa.DataType, place: str, value: str, is_alone: bool, has_comma: bool = False
    ) -> None:
        """Only a column, or a list in it, that has held nothing yet may change its type."""
        column = self._parsed[at]
        if not is_alone:
            raise Surprise
        if not _only_fills_in(column.type, type):
            name = "float" if pa.types.is_floating(type) else "int" if pa.types.is_integer(type) else "text"
            way_out = f"name its type, as in {flag('--types')} {quoted(f'{column.name}={name}')}"
            if pa.types.is_nested(column.type):
                way_out = (
                    f"{flag('--types')} can't name nested types, "
                    f"so raise {flag('-b')} to see more rows first, or use {flag('--exclude')}"
                )
            elif has_comma:
                way_out += f", or pass {flag('--decimal ,')} and make it float"
            raise InputError(
                f"{place}: {value} does not fit column {quoted(column.name)}, which the stream's first rows made "
                f"{column.type}; {way_out}"
            )
        self._parsed[at] = replace(column, field=column.field.with_type(type))

    def _say_once(self, place: str, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self._reporter.note(f"{place}: {message}")

    @abstractmethod
    def _records(self, arrivals: Arrivals) -> Iterator[Records]: ...

    @abstractmethod
    def _read(self, records: Records) -> list[Chunk | Rejected]:
        """It changes nothing before it raises `Surprise`."""


def _only_fills_in(before: pa.DataType, after: pa.DataType) -> bool:
    if before.num_fields and before.id == after.id and before.num_fields == after.num_fields:
        return all(
            _only_fills_in(before.field(at).type, after.field(at).type) for at in range(before.num_fields)
        )
    return before in (pa.null(), after)
