"""Weka's ARFF: a header that declares the columns, and then rows that are dense or sparse."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import field
from datetime import datetime

import numpy as np
import pyarrow as pa

from batchcli.core import compute as pc
from batchcli.core import text
from batchcli.core.arrays import Mask
from batchcli.core.budget import Budget
from batchcli.core.cell_kinds import Notation
from batchcli.core.context import Context
from batchcli.core.errors import InputError
from batchcli.core.forced_types import TYPES, read_as
from batchcli.core.messages import counted, listed, quoted
from batchcli.core.record import record
from batchcli.formats.lines.reader import LineFile, ParsedLines, would_be_rounded
from batchcli.formats.reader import check_width
from batchcli.formats.text.encodings import require_decodable
from batchcli.formats.text.records import Records

_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
# A cell has two groups: its value, and the comma after it if there is one.
_CELL = rf"""\s*+({_QUOTED}|(?!['"])(?:[^,%]|(?<=[^\s,])%)*+)\s*+(?:(,)|%.*|$)"""
_DENSE_CELL = re.compile(_CELL)
_SPARSE_CELL = re.compile(rf"\s*+([0-9]{{1,9}})\s{_CELL}")
_ATTRIBUTE = re.compile(rf"@attribute\s+({_QUOTED}|[^\s{{]+)\s*(.*)", re.IGNORECASE)
# Only a quote that starts a value opens a quoted value.
_BRACED = re.compile(rf"""\{{((?:{_QUOTED}|[^}}'"]|(?<=\w)['"])*+)\}}\s*(?:%.*)?""")
# The first group takes what must stay as it is: a quoted value, a comment, or a comma with its blanks.
_SEPARATING_BLANKS = {
    blank: re.compile(rf"((?<![^\s,])(?:{_QUOTED})|\s++%.*|\s*+,\s*+)|{separator}")
    for blank, separator in (("\t", r" *+\t\s*+"), (" ", " ++"))
}
_CELL_BYTES = 16
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}
_MISSING = ("?", "")
_TYPE_NAMES = {"numeric": "float", "real": "float", "integer": "int", "string": "text", "date": "timestamp"}
_EXPECTED_VALUES = {
    "float": "a number that a float holds",
    "int": "a number",
    "timestamp": "a date in its format",
}
_STRPTIME_FIELDS = {
    "yyyy": "%Y",
    "MMM": "%b",
    "MM": "%m",
    "M": "%m",
    "dd": "%d",
    "d": "%d",
    "HH": "%H",
    "mm": "%M",
    "ss": "%S",
}
# In one of Java's date patterns: literal text in quotes, a field of one repeated letter, or a percent sign.
_JAVA_DATE_PART = re.compile(r"'([^']*)'|([A-Za-z])\2*|%")


@record
class _Attribute:
    """A column as the header declares it."""

    name: str
    type_name: str  # a key of TYPES
    categories: Sequence[str | None] = field(default_factory=list)  # of a nominal attribute
    date_format: str | None = None  # for strptime. Without one, dates are in ISO 8601

    @property
    def type(self) -> pa.DataType:
        return pa.dictionary(pa.int32(), pa.string()) if self.categories else TYPES[self.type_name]

    @property
    def default(self) -> str | None:
        """The cell that a sparse row leaves out."""
        if self.categories:
            return self.categories[0]
        return {"text": "", "timestamp": None}.get(self.type_name, "0")

    def parse(self, cells: pa.Array) -> tuple[pa.Array, Mask]:
        """Return the cells as values, and for each whether it does not fit the declared type."""
        if self.categories:
            categories = pa.array(dict.fromkeys(self.categories), text.TEXT).drop_null()
            values = pa.DictionaryArray.from_arrays(pc.index_in(cells, categories), categories)
        elif self.date_format:
            values = pa.array([self._parse_date(cell) for cell in cells.to_pylist()], self.type)
        elif self.type_name == "text":
            values = cells
        else:
            return self._parse_numbers_or_iso_dates(cells)
        return values, text.as_mask(values.is_null()) & text.as_mask(cells.is_valid())

    def _parse_numbers_or_iso_dates(self, cells: pa.Array) -> tuple[pa.Array, Mask]:
        values, is_misfit = read_as(cells, self.type_name, Notation())
        if self.type_name == "int" and is_misfit.any():
            # To Weka, `integer` is another word for `numeric`, so published files have fractions under it.
            values, is_misfit = read_as(cells, "float", Notation())
        if pa.types.is_floating(values.type):
            is_misfit |= would_be_rounded(cells)
        return values, is_misfit

    def _parse_date(self, cell: str | None) -> datetime | None:
        try:
            return datetime.strptime(cell or "", self.date_format or "")
        except ValueError:
            return None

    def describe_misfit(self, cell: str) -> str:
        expected = f"among {listed(self.categories)}" if self.categories else _EXPECTED_VALUES[self.type_name]
        return f"column {quoted(self.name)}: {quoted(cell)} is not {expected}, as the header says it is"


class ArffFile(LineFile):
    _data_line = 0  # the line of @data

    @property
    def header_lines(self) -> int:
        return self._data_line

    def scan(self, context: Context) -> None:
        self._read_header(context)
        # The positions of the integer attributes that turn out to hold floats.
        self._with_fractions: set[int] = set()
        super().scan(context)

    def _read_header(self, context: Context) -> None:
        """Read the @attribute lines into `_attributes`, and the number of the @data line into `_data_line`."""
        self._attributes: list[_Attribute] = []
        self._data_line = 0
        for number, line in self._meaningful_lines(context):
            if re.fullmatch(r"(?i)@data\s*(?:%.*)?", line):
                self._data_line = number
                break
            if re.match(r"(?i)@relation\b", line):
                continue
            try:
                self._attributes.append(_parse_attribute(line))
            except ValueError as error:
                raise InputError(f"{self.name}, line {number}: {error}") from None
            check_width(self.name, len(self._attributes))
        if not (self._data_line and self._attributes):
            missing = "@attribute" if self._data_line else "@data"
            raise InputError(f"{self.name}: the ARFF header has no {missing} line")

    def _meaningful_lines(self, context: Context) -> Iterator[tuple[int, str]]:
        """Yield the number and text of each line that is not blank, a comment, or skipped by --skip-rows."""
        for records in super().records(1 << 16, context.budget):
            for position, number in enumerate(records.lines.tolist()):
                line = records.bytes_at(position).strip()
                if line and not line.startswith(b"%") and number > (self.options.skip_rows or 0):
                    require_decodable(self.source, line, number)
                    yield number, line.decode()

    def block_bytes(self, context: Context) -> int:
        width = len(self._attributes)
        # Each cell is a Python object for a while, and a short sparse row stands for a cell in every column.
        self._most_block_rows = max(1, self.step_bytes(width, context) // (_CELL_BYTES * width))
        return context.chunk_size(width)

    def records(self, block_size: int, budget: Budget | None = None) -> Iterator[Records]:
        for block in super().records(block_size, budget):
            for start in range(0, len(block), self._most_block_rows):
                yield block.slice(start, start + self._most_block_rows)

    def are_rows(self, records: Records) -> Mask:
        is_blank_or_comment = text.matches(records.text.view(pa.large_binary()), r"\s*(?:%.*\n)?")
        return super().are_rows(records) & ~is_blank_or_comment

    def block_sizes(self) -> Iterator[tuple[int, int]]:
        return ((rows, max(size, rows * 8 * len(self.schema))) for rows, size in super().block_sizes())

    def parse_lines(self, lines: pa.Array) -> ParsedLines:
        """Parse data lines into an array for each attribute.

        A bad line gets an error, and values that only hold its place.
        """
        defaults = [attribute.default for attribute in self._attributes]
        errors = {}
        cells: list[str | None] = []
        for row, line in enumerate(lines.to_pylist()):
            try:
                cells += _split_row(line.strip(), defaults)
            except ValueError as error:
                errors[row] = str(error)
                cells += defaults
        arrays = []
        for position, attribute in enumerate(self._attributes):
            column = pa.array(cells[position :: len(defaults)], text.TEXT)
            values, is_misfit = attribute.parse(column)
            arrays.append(values)
            for row in np.flatnonzero(is_misfit).tolist():
                errors.setdefault(row, attribute.describe_misfit(column[row].as_py()))
        return ParsedLines(arrays, errors=errors)

    def observe(self, arrays: list[pa.Array]) -> None:
        for position, array in enumerate(arrays):
            if self._attributes[position].type_name == "int" and pa.types.is_floating(array.type):
                values = array.drop_null().to_numpy()
                if not ((values == np.trunc(values)) & (np.abs(values) < 2**63)).all():
                    self._with_fractions.add(position)

    def make_schema(self) -> pa.Schema:
        return pa.schema(
            (attribute.name, pa.float64() if position in self._with_fractions else attribute.type)
            for position, attribute in enumerate(self._attributes)
        )


def _parse_attribute(line: str) -> _Attribute:
    """Parse an @attribute line. Raises ValueError with what is wrong."""
    match = _ATTRIBUTE.fullmatch(line)
    if not match:
        raise ValueError(f"{quoted(line)} is not @attribute NAME TYPE, or @data")
    name = _unquote(match[1]) or "?"
    declared = match[2]
    if nominal := _BRACED.fullmatch(declared):
        return _Attribute(name, "text", _split_at_commas(nominal[1]) if nominal[1].strip() else [])
    # The type is the leading letters. A date's pattern may follow them.
    word, rest = re.split(r"(?![A-Za-z])", declared, maxsplit=1)
    type_name = _TYPE_NAMES.get(word.lower())
    if type_name is None:
        raise ValueError(f"column {quoted(name)} has the type {quoted(declared)}, which batchcli can't read")
    java_pattern = _split_at_commas(rest)[0] if type_name == "timestamp" else None
    if not java_pattern:
        return _Attribute(name, type_name)
    date_format = _translate_date_pattern(java_pattern)
    if date_format is None:
        # The dates stay as they were written.
        return _Attribute(name, "text")
    return _Attribute(name, type_name, date_format=date_format)


def _translate_date_pattern(java_pattern: str) -> str | None:
    """Return strptime's format for one of Java's date patterns, or None if there is none."""

    def translate(part: re.Match[str]) -> str:
        literal = part[1]
        return _STRPTIME_FIELDS[part[0]] if literal is None else literal.replace("%", "%%")

    try:
        date_format = _JAVA_DATE_PART.sub(translate, java_pattern)
    except KeyError:
        return None
    # strptime takes no field twice.
    fields = re.findall("%[^%]", date_format.replace("%%", ""))
    return date_format if len(fields) == len(set(fields)) else None


def _split_row(line: str, defaults: list[str | None]) -> list[str | None]:
    """Return a cell for each column, with None for a missing value. Raises ValueError with what is wrong."""
    if line.startswith("{"):
        return _split_sparse_row(line, defaults)
    cells = _split_dense_row(line, len(defaults))
    if len(cells) != len(defaults):
        raise ValueError(
            f"{counted(len(cells), 'cell')}, but the table has {counted(len(defaults), 'column')}"
        )
    return cells


def _split_sparse_row(line: str, defaults: list[str | None]) -> list[str | None]:
    """Return all the cells of a row such as `{1 x, 3 y}`, with the defaults for those that it leaves out."""
    braced = _BRACED.fullmatch(line)
    if not braced:
        raise ValueError("a sparse row must end with its closing brace")
    cells = list(defaults)
    if not braced[1].strip():
        return cells
    seen = set()
    for match in _match_cells(_SPARSE_CELL, braced[1], "INDEX VALUE"):
        index = int(match[1])
        if index in seen:
            raise ValueError(f"index {index} appears twice")
        if index >= len(cells):
            raise ValueError(f"index {index} is past the last column")
        seen.add(index)
        cells[index] = _unquote(match[2])
    return cells


def _split_dense_row(line: str, width: int) -> list[str | None]:
    """Cut a row at its commas. As in Weka, tabs or spaces may separate the values instead."""
    blank = "\t" if "\t" in line else " "
    try:
        cells = _split_at_commas(line)
    except ValueError:
        if width == 1 or blank not in line:
            raise
    else:
        # Among commas, a space is part of a value.
        if len(cells) >= width or (blank == " " and len(cells) > 1):
            return cells
    return _split_at_commas(_SEPARATING_BLANKS[blank].sub(lambda match: match[1] or ",", line))


def _split_at_commas(line: str) -> list[str | None]:
    if re.search("""['"%]""", line):
        return [
            _unquote(match[1]) for match in _match_cells(_DENSE_CELL, line, "a value whose quotes pair up")
        ]
    return [None if cell in _MISSING else cell for cell in map(str.strip, line.split(","))]


def _match_cells(cell: re.Pattern[str], line: str, expected: str) -> Iterator[re.Match[str]]:
    """Yield a match for each cell of a line. Raises ValueError, naming what was `expected`, where none matches."""
    position = 0
    while match := cell.match(line, position):
        yield match
        comma = match[cell.groups]
        if comma is None:
            return
        position = match.end()
    raise ValueError(f"{quoted(line[position:].strip())} is not {expected}")


def _unquote(written: str) -> str | None:
    """Return a cell's value without its quotes and escapes, or None if it is missing."""
    if written.startswith(("'", '"')):
        return re.sub(r"""\\([\\'"%nrt])""", lambda escape: _ESCAPES.get(escape[1], escape[1]), written[1:-1])
    value = written.strip()
    return None if value in _MISSING else value
