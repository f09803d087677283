"""Parses the records of a live stream, in the types that its first rows gave to the columns."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace

import pyarrow as pa

from batchcli.core.chunk import Cells, Chunk
from batchcli.core.column import RECORD, Column
from batchcli.core.errors import InputError
from batchcli.core.messages import flag, quoted
from batchcli.core.notes import Reporter
from batchcli.formats.text.chunker import Arrivals
from batchcli.formats.text.records import Dialect, Records
from batchcli.formats.text.rejects import Rejected
from batchcli.formats.text.scanning import BlankLines


class UnusualRecord(Exception):
    """Some record of a block is bad or changes a column's type. The block must be parsed again in smaller parts."""


class StreamParser(ABC):
    """Follows a stream whose first rows a reader has scanned. Its rows never depend on how many arrive at a time.

    A subclass is made from that reader, the columns that are wanted, and a reporter.
    """

    # How to tell a blank line, if such lines are skipped and the scan of the first rows has not noted that already.
    blank_line_dialect: Dialect | None = None

    def __init__(self, columns: Sequence[Column], reporter: Reporter) -> None:
        self._wants_records = columns[0].name == RECORD.name
        # A column that has held only nulls gets the type of its first value, and is then replaced in this list.
        self._parsed_columns = list(columns[1:] if self._wants_records else columns)
        self._reporter = reporter
        self._noted: set[str] = set()

    @property
    def columns(self) -> list[Column]:
        """The columns of the chunk that was yielded last."""
        return [RECORD, *self._parsed_columns] if self._wants_records else self._parsed_columns

    @abstractmethod
    def _cut_records(self, arrivals: Arrivals) -> Iterator[Records]:
        """Return the stream's records as they arrive, from its first row on."""

    @abstractmethod
    def _parse(self, records: Records) -> list[Chunk | Rejected]:
        """Parse a block. For a block of several records, it may instead change nothing and raise `UnusualRecord`."""

    def follow(self, arrivals: Arrivals) -> Iterator[Chunk | Rejected]:
        """Yield the stream's rows and its bad records, in order, as they arrive."""
        blank_lines = BlankLines()
        for records in self._cut_records(arrivals):
            if self.blank_line_dialect and not blank_lines.count:
                is_blank = records.are_blank(self.blank_line_dialect)
                blank_lines.add(records.lines[is_blank], records.lines[~is_blank])
                if blank_lines.count:
                    place = f"{arrivals.name}, line {blank_lines.first_line}"
                    self._note_once(place, "skipping this blank line between the rows, and any later ones")
            yield from self._parse_or_bisect(records)

    def _parse_or_bisect(self, records: Records) -> Iterator[Chunk | Rejected]:
        """Parse a block, and halve it again and again until each unusual record is alone."""
        if not len(records):
            return
        try:
            parsed = self._parse(records)
        except UnusualRecord:
            middle = len(records) // 2
            yield from self._parse_or_bisect(records.slice(0, middle))
            yield from self._parse_or_bisect(records.slice(middle))
        else:
            yield from parsed

    def _add_records(self, chunk: Chunk, records: Records) -> Chunk:
        """Put the text of the chunk's records before its other columns, if --verbatim wants it."""
        if not self._wants_records:
            return chunk
        return replace(chunk, columns=[Cells(records.text, RECORD.type), *chunk.columns])

    def _change_type(
        self,
        position: int,
        type: pa.DataType,
        place: str,
        value: str,
        is_alone: bool,
        has_comma: bool = False,
    ) -> None:
        """Give a column the type that a new value needs, or refuse the value if the column has a type already.

        `is_alone` says that the value's record is the only one in its block.
        """
        if not is_alone:
            raise UnusualRecord
        column = self._parsed_columns[position]
        if not _only_replaces_nulls(column.type, type):
            raise InputError(
                f"{place}: {value} does not fit column {quoted(column.name)}, which the stream's first rows made "
                f"{column.type}; {_suggest_type(column, type, has_comma)}"
            )
        self._parsed_columns[position] = replace(column, field=column.field.with_type(type))

    def _note_once(self, place: str, message: str) -> None:
        if message not in self._noted:
            self._noted.add(message)
            self._reporter.note(f"{place}: {message}")


def _only_replaces_nulls(before: pa.DataType, after: pa.DataType) -> bool:
    """Whether two types differ only where `before` has the null type, at any depth."""
    if before.num_fields and before.id == after.id and before.num_fields == after.num_fields:
        indices = range(before.num_fields)
        return all(
            _only_replaces_nulls(before.field(index).type, after.field(index).type) for index in indices
        )
    return before in (pa.null(), after)


def _suggest_type(column: Column, needed: pa.DataType, has_comma: bool) -> str:
    """Return the advice for a stream in which a late value needs another type than its column has."""
    if pa.types.is_nested(column.type):
        return (
            f"{flag('--types')} can't name nested types, "
            f"so raise {flag('-b')} to see more rows first, or use {flag('--exclude')}"
        )
    if pa.types.is_floating(needed):
        type_name = "float"
    elif pa.types.is_integer(needed):
        type_name = "int"
    else:
        type_name = "text"
    advice = f"name its type, as in {flag('--types')} {quoted(f'{column.name}={type_name}')}"
    if has_comma:
        advice += f", or pass {flag('--decimal ,')} and make it float"
    return advice
