"""--types COL=date, timestamp and timestamptz.

The reader has checked each cell, but whether the day or the month comes first depends on the whole column. Dates are
made here, and not among the derived columns, since a labels file may be joined by them.
"""

from collections.abc import Mapping, Sequence
from functools import partial

import pyarrow as pa

from batchcli.core.chunk import Chunk
from batchcli.core.column import Column
from batchcli.core.context import Context
from batchcli.core.dates import DateSpelling, read_dates
from batchcli.core.forced_types import TYPES, forced_column, split_date_type
from batchcli.core.messages import quoted
from batchcli.core.notes import Reporter
from batchcli.core.passes import each_chunk
from batchcli.formats.reader import Follower, Reader
from batchcli.read.wrappers import Wrapper, change_values


def read_date_columns(files: Sequence[Reader], context: Context) -> list[Reader]:
    """Return the readers with their dates parsed. A column has one spelling over all the files."""
    spellings: dict[str, DateSpelling] = {}
    for file in files:
        columns = _list_date_texts(file)
        if not columns:
            continue
        formats = [split_date_type(column.written_as)[1] for column in columns]
        for column, format in zip(columns, formats, strict=True):
            spellings.setdefault(column.name, DateSpelling(format))
        for chunk_spellings in each_chunk(file, columns, partial(_survey_chunk, formats), context):
            for column, spelling in zip(columns, chunk_spellings, strict=True):
                spellings[column.name] |= spelling
    for name, spelling in spellings.items():
        spelling.check(f"column {quoted(name)}")
        spelling.report(f"column {quoted(name)}", context)
    return [_WithDates(file, spellings) if _list_date_texts(file) else file for file in files]


def _list_date_texts(file: Reader) -> list[Column]:
    return [column for column in file.columns if split_date_type(column.written_as)[0]]


def _survey_chunk(formats: Sequence[str], start: int, chunk: Chunk) -> list[DateSpelling]:
    return list(map(DateSpelling.of, chunk.values(), formats))


class _WithDates(Wrapper):
    """A file whose texts of dates are given as dates or timestamps."""

    def __init__(self, file: Reader, spellings: Mapping[str, DateSpelling]) -> None:
        super().__init__(file)
        self._spellings = spellings
        self._is_stream = False
        self._text_columns = {column.name: column for column in _list_date_texts(file)}
        self._types = {
            name: split_date_type(column.written_as)[0] for name, column in self._text_columns.items()
        }
        self.columns = [
            forced_column(column.name, self._types[column.name]) if column.name in self._types else column
            for column in file.columns
        ]

    def stored_columns(self, columns: Sequence[Column]) -> list[Column]:
        return [self._text_columns.get(column.name, column) for column in columns]

    def stream_parser(self, columns: Sequence[Column], reporter: Reporter) -> Follower:
        self._is_stream = True
        return super().stream_parser(columns, reporter)

    def convert(self, columns: Sequence[Column], chunk: Chunk) -> Chunk:
        return change_values(chunk, columns, self._types, self._parse)

    def _parse(self, written: pa.Array, name: str) -> pa.Array:
        spelling = self._spellings[name]
        if self._is_stream:
            spelling.check_later(written, f"{self.name}: column {quoted(name)}")
        return read_dates(written, TYPES[self._types[name]], spelling)
