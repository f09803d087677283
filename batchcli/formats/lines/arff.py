"""Weka's ARFF: declared columns, and then rows that are dense or sparse."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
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
from batchcli.formats.lines.reader import LineFile, Parsed, rounded
from batchcli.formats.reader import check_width
from batchcli.formats.text.records import Records
from batchcli.formats.text.validation import require_decodable

_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_CELL = rf"""\s*+({_QUOTED}|(?!['"])(?:[^,%]|(?<=[^\s,])%)*+)\s*+(?:(,)|%.*|$)"""
_DENSE, _SPARSE = re.compile(_CELL), re.compile(rf"\s*+([0-9]{{1,9}})\s{_CELL}")
_ATTRIBUTE = re.compile(rf"@attribute\s+({_QUOTED}|[^\s{{]+)\s*(.*)", re.IGNORECASE)
# Only a quote that starts a value opens one.
_BRACED = re.compile(rf"""\{{((?:{_QUOTED}|[^}}'"]|(?<=\w)['"])*+)\}}\s*(?:%.*)?""")
# The first group takes what must stay as it is: a quoted value, a comment, or a comma with its blanks.
_SEPARATING_BLANKS = {
    blank: re.compile(rf"((?<![^\s,])(?:{_QUOTED})|\s++%.*|\s*+,\s*+)|{separator}")
    for blank, separator in (("\t", r" *+\t\s*+"), (" ", " ++"))
}
_CELL_BYTES = 16
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}
_KINDS = {"numeric": "float", "real": "float", "integer": "int", "string": "text", "date": "timestamp"}
_JAVA_DATES = {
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
_JAVA_PART = re.compile(r"'([^']*)'|([A-Za-z])\2*|%")


@record
class _Attribute:
    name: str
    kind: str  # one of TYPES
    values: Sequence[str | None] = field(default_factory=list)  # of a nominal one
    date_format: str | None = None  # strptime's. By default, ISO 8601

    @property
    def type(self) -> pa.DataType:
        return pa.dictionary(pa.int32(), pa.string()) if self.values else TYPES[self.kind]

    @property
    def zero(self) -> str | None:
        """What a sparse row leaves out."""
        return self.values[0] if self.values else {"text": "", "timestamp": None}.get(self.kind, "0")

    def read(self, cells: pa.Array) -> tuple[pa.Array, Mask]:
        """Also which of them do not fit."""
        if self.values:
            categories = pa.array(dict.fromkeys(self.values), text.TEXT).drop_null()
            values = pa.DictionaryArray.from_arrays(pc.index_in(cells, categories), categories)
        elif self.date_format:
            values = pa.array([self._date(it) for it in cells.to_pylist()], self.type)
        elif self.kind == "text":
            values = cells
        else:
            return self._read_typed(cells)
        return values, text.as_mask(values.is_null()) & text.as_mask(cells.is_valid())

    def _read_typed(self, cells: pa.Array) -> tuple[pa.Array, Mask]:
        values, is_wrong = read_as(cells, self.kind, Notation())
        if self.kind == "int" and is_wrong.any():
            # To Weka, `integer` is another word for `numeric`, so published files have fractions under it.
            values, is_wrong = read_as(cells, "float", Notation())
        if pa.types.is_floating(values.type):
            is_wrong |= rounded(cells)
        return values, is_wrong

    def _date(self, cell: str | None) -> datetime | None:
        with suppress(ValueError):
            return datetime.strptime(cell or "", self.date_format or "")
        return None

    def misfit(self, cell: str) -> str:
        wanted = {
            "float": "a number that a float holds",
            "int": "a number",
            "timestamp": "a date in its format",
        }
        what = f"among {listed(self.values)}" if self.values else wanted[self.kind]
        return f"column {quoted(self.name)}: {quoted(cell)} is not {what}, as the header says it is"


class ArffFile(LineFile):
    _data_line = 0

    @property
    def header_lines(self) -> int:
        return self._data_line

    def scan(self, context: Context) -> None:
        self._attributes: list[_Attribute] = []
        self._with_fractions: set[int] = set()  # the positions of integer attributes that hold floats
        self._data_line = 0
        for number, line in self._lines(context):
            if re.fullmatch(r"(?i)@data\s*(?:%.*)?", line):
                self._data_line = number
                break
            if not re.match(r"(?i)@relation\b", line):
                self._declare(line, number)
        if not (self._data_line and self._attributes):
            raise InputError(
                f"{self.name}: the ARFF header has no {'@attribute' if self._data_line else '@data'} line"
            )
        super().scan(context)

    def _lines(self, context: Context) -> Iterator[tuple[int, str]]:
        """Those that are neither blank nor comments."""
        for records in super().records(1 << 16, context.budget):
            for at, number in enumerate(records.lines.tolist()):
                line = records.raw(at).strip()
                if line and not line.startswith(b"%") and number > (self.options.skip_rows or 0):
                    require_decodable(self.source, line, number)
                    yield number, line.decode()

    def _declare(self, line: str, number: int) -> None:
        try:
            self._attributes.append(_attribute(line))
        except ValueError as error:
            raise InputError(f"{self.name}, line {number}: {error}") from None
        check_width(self.name, len(self._attributes))

    def learn(self, arrays: list[pa.Array]) -> None:
        for position, array in enumerate(arrays):
            if self._attributes[position].kind == "int" and pa.types.is_floating(array.type):
                values = array.drop_null().to_numpy()
                if not ((values == np.trunc(values)) & (np.abs(values) < 2**63)).all():
                    self._with_fractions.add(position)

    def fields(self) -> pa.Schema:
        return pa.schema(
            (attribute.name, pa.float64() if position in self._with_fractions else attribute.type)
            for position, attribute in enumerate(self._attributes)
        )

    def block_bytes(self, context: Context) -> int:
        width = len(self._attributes)
        # Each cell is a Python object for a while, and a sparse row stands for all of them.
        self._most_rows = max(1, self.step_bytes(width, context) // (_CELL_BYTES * width))
        return context.chunk_size(width)

    def records(self, block_size: int, budget: Budget | None = None) -> Iterator[Records]:
        for block in super().records(block_size, budget):
            yield from (
                block.between(at, at + self._most_rows) for at in range(0, len(block), self._most_rows)
            )

    def are_rows(self, records: Records) -> Mask:
        return super().are_rows(records) & ~text.matches(
            records.text.view(pa.large_binary()), r"\s*(?:%.*\n)?"
        )

    def block_sizes(self) -> Iterator[tuple[int, int]]:
        return ((rows, max(size, rows * 8 * len(self.schema))) for rows, size in super().block_sizes())

    def parse(self, lines: pa.Array) -> Parsed:
        causes = dict[int, str]()
        zeros, width = [it.zero for it in self._attributes], len(self._attributes)
        cells: list[str | None] = []
        for at, line in enumerate(lines.to_pylist()):
            try:
                cells += _row(line.strip(), zeros)
            except ValueError as error:
                causes[at] = str(error)
                cells += zeros
        arrays = []
        for position, attribute in enumerate(self._attributes):
            own = pa.array(cells[position::width], text.TEXT)
            values, is_wrong = attribute.read(own)
            arrays.append(values)
            for at in np.flatnonzero(is_wrong).tolist():
                causes.setdefault(at, attribute.misfit(own[at].as_py()))
        return Parsed(arrays, None, causes)


def _attribute(line: str) -> _Attribute:
    if not (found := _ATTRIBUTE.fullmatch(line)):
        raise ValueError(f"{quoted(line)} is not @attribute NAME TYPE, or @data")
    name, declared = _value(found[1]) or "?", found[2]
    if nominal := _BRACED.fullmatch(declared):
        return _Attribute(name, "text", _cells(nominal[1]) if nominal[1].strip() else [])
    word, rest = re.split(r"(?![A-Za-z])", declared, maxsplit=1)
    if (kind := _KINDS.get(word.lower())) is None:
        raise ValueError(f"column {quoted(name)} has the type {quoted(declared)}, which batchcli can't read")
    if kind != "timestamp" or not (pattern := _cells(rest)[0]):
        return _Attribute(name, kind)
    try:
        converted = _JAVA_PART.sub(
            lambda it: _JAVA_DATES[it[0]] if it[1] is None else it[1].replace("%", "%%"), pattern
        )
    except KeyError:
        # Its dates stay as they were written.
        return _Attribute(name, "text")
    if len(fields := re.findall("%[^%]", converted.replace("%%", ""))) > len(set(fields)):
        # strptime takes no field twice.
        return _Attribute(name, "text")
    return _Attribute(name, kind, date_format=converted)


def _row(line: str, zeros: list[str | None]) -> list[str | None]:
    if not line.startswith("{"):
        cells = _dense_cells(line, len(zeros))
        if len(cells) != len(zeros):
            raise ValueError(
                f"{counted(len(cells), 'cell')}, but the table has {counted(len(zeros), 'column')}"
            )
        return cells
    if not (braced := _BRACED.fullmatch(line)):
        raise ValueError("a sparse row must end with its closing brace")
    cells, seen = list(zeros), set[int]()
    for found in _matches(_SPARSE, braced[1], "INDEX VALUE") if braced[1].strip() else ():
        if (index := int(found[1])) >= len(cells) or index in seen:
            raise ValueError(
                f"index {index} {'appears twice' if index in seen else 'is past the last column'}"
            )
        seen.add(index)
        cells[index] = _value(found[2])
    return cells


def _dense_cells(line: str, width: int) -> list[str | None]:
    """Cut a row at its commas. As in Weka, tabs or spaces may separate the values instead."""
    blanks = "\t" if "\t" in line else " "
    pattern = _SEPARATING_BLANKS[blanks]
    try:
        cells = _cells(line)
    except ValueError:
        if width == 1 or blanks not in line:
            raise
    else:
        # Among commas, a space is part of a value.
        if len(cells) >= width or (blanks == " " and len(cells) > 1):
            return cells
    return _cells(pattern.sub(lambda found: found[1] or ",", line))


def _cells(line: str) -> list[str | None]:
    if re.search("""['"%]""", line):
        return [_value(it[1]) for it in _matches(_DENSE, line, "a value whose quotes pair up")]
    return [None if it in ("?", "") else it for it in map(str.strip, line.split(","))]


def _matches(cell: re.Pattern[str], line: str, wanted: str) -> Iterator[re.Match[str]]:
    at = 0
    while found := cell.match(line, at):
        yield found
        if found[cell.groups] is None:
            return
        at = found.end()
    raise ValueError(f"{quoted(line[at:].strip())} is not {wanted}")


def _value(written: str) -> str | None:
    if written.startswith(("'", '"')):
        return re.sub(r"""\\([\\'"%nrt])""", lambda it: _ESCAPES.get(it[1], it[1]), written[1:-1])
    return None if written.strip() in ("?", "") else written.strip()
