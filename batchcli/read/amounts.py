"""Parses the columns of --types COL=amount, such as $1,200.50.

A reader has checked each cell, but the decimal mark and the unit depend on the whole column.
"""

from collections.abc import Sequence
from dataclasses import field, replace
from typing import Self

import pyarrow as pa

from batchcli.core import compute as pc
from batchcli.core import text
from batchcli.core.arrays import Mask
from batchcli.core.chunk import Chunk
from batchcli.core.column import Column
from batchcli.core.context import Context
from batchcli.core.errors import InputError
from batchcli.core.forced_types import Amounts
from batchcli.core.messages import flag, quoted
from batchcli.core.notes import Reporter
from batchcli.core.passes import each_chunk
from batchcli.core.record import record
from batchcli.formats.input_options import InputOptions
from batchcli.formats.reader import Follower, Reader
from batchcli.read.wrappers import Wrapper, change_values


def read_amounts(files: Sequence[Reader], options: InputOptions, context: Context) -> list[Reader]:
    """Return the readers with their amounts as floats. Each file has its own decimal mark, but all share one unit."""
    readers = []
    earlier: dict[str, _Spellings] = {}
    for file in files:
        if not any(column.written_as == "amount" for column in file.columns):
            readers.append(file)
            continue
        reader = _WithAmounts(file, options.decimal, context)
        for name, spellings in reader.spellings.items():
            earlier[name] = earlier.get(name, _Spellings()) | _Spellings(spellings.units)
            earlier[name].check(f"{reader.name} and the inputs before it: column {quoted(name)}", None)
        readers.append(reader)
    return readers


@record
class _Spellings:
    """How a column's amounts are written, with the first cell of each kind as an example."""

    units: dict[str, str] = field(default_factory=dict)  # a cell for each unit
    marks: dict[str, str] = field(default_factory=dict)  # for each decimal mark, a cell that fits no other
    ambiguous: str | None = None  # a cell such as 1,200

    @classmethod
    def survey(cls, cells: pa.Array) -> Self:
        """Find the units and the decimal marks that these cells use."""
        amounts = Amounts.of(cells)

        def first_cell(where: Mask) -> str | None:
            return cells[int(where.argmax())].as_py() if where.any() else None

        # Zero is zero in any unit.
        units = text.set_null(amounts.units, ~text.matches(amounts.digits, ".*[1-9].*"))
        unit_examples = {
            unit: cells[pc.index(units, unit).as_py()].as_py()
            for unit in units.drop_null().unique().to_pylist()
        }
        mark_examples = {}
        for mark, other in [(".", ","), (",", ".")]:
            if cell := first_cell(amounts.fits[mark] & ~amounts.fits[other]):
                mark_examples[mark] = cell
        return cls(unit_examples, mark_examples, first_cell(amounts.is_ambiguous))

    def __or__(self, later: "_Spellings") -> "_Spellings":
        """Combine the findings on two parts of a column. The earlier part's examples are kept."""
        return _Spellings(
            later.units | self.units, later.marks | self.marks, self.ambiguous or later.ambiguous
        )

    def check(self, place: str, given_mark: str | None) -> None:
        """Refuse a column that mixes units or decimal marks, or whose mark can't be told. `place` names it."""
        # A bare number may be in the column's currency, but beside 12%, 5 could mean 5% or 500%.
        examples = [cell for unit, cell in sorted(self.units.items()) if unit or "%" in self.units]
        if len(examples) > 1:
            raise InputError(f"{place} mixes units, as in {quoted(examples[0])} and {quoted(examples[1])}")
        if len(self.marks) > 1:
            raise InputError(
                f"{place} has decimal points, as in {quoted(self.marks['.'])}, "
                f"and commas, as in {quoted(self.marks[','])}"
            )
        for mark, cell in self.marks.items():
            if given_mark not in (None, mark):
                raise InputError(f"{place}: {quoted(cell)} does not fit {flag('--decimal', given_mark)}")
        if self.ambiguous and not (self.marks or given_mark):
            raise InputError(
                f"{place}: {quoted(self.ambiguous)} could have a decimal mark or a thousands separator",
                f"{flag('--decimal')} names the decimal mark",
            )


class _WithAmounts(Wrapper):
    """A file whose amounts are given as floats. It reads them once at the start, to learn how they are written."""

    def __init__(self, file: Reader, given_mark: str | None, context: Context) -> None:
        super().__init__(file)
        self._given_mark = given_mark
        self._is_stream = False
        self._text_columns = {column.name: column for column in file.columns if column.written_as == "amount"}
        self.spellings = {name: _Spellings() for name in self._text_columns}
        for found in each_chunk(file, list(self._text_columns.values()), _survey_chunk, context):
            for name, spellings in zip(self._text_columns, found, strict=True):
                self.spellings[name] |= spellings
        for name, spellings in self.spellings.items():
            spellings.check(self._name_column(name), given_mark)
        self.columns = [
            Column(pa.field(column.name, pa.float64()), is_forced=True)
            if column.name in self.spellings
            else column
            for column in file.columns
        ]

    def _name_column(self, name: str) -> str:
        return f"{self.name}: column {quoted(name)}"

    def stored_columns(self, columns: Sequence[Column]) -> list[Column]:
        return [self._text_columns.get(column.name, column) for column in columns]

    def stream_parser(self, columns: Sequence[Column], reporter: Reporter) -> Follower:
        self._is_stream = True
        return super().stream_parser(columns, reporter)

    def convert(self, columns: Sequence[Column], chunk: Chunk) -> Chunk:
        return change_values(chunk, columns, self.spellings, self._parse)

    def _parse(self, written: pa.Array, name: str) -> pa.Array:
        """Turn the cells of the column `name` into floats. A stream's cells are checked against its first rows."""
        known = self.spellings[name]
        if self._is_stream:
            later = _Spellings.survey(written)
            (known | later).check(self._name_column(name), self._given_mark)
            # The first rows have decided the mark, so a later cell can't resolve an ambiguous one.
            (known | replace(later, marks={})).check(self._name_column(name), self._given_mark)
        mark = self._given_mark or next(iter(known.marks), None)
        return Amounts.of(written).values(mark)


def _survey_chunk(start: int, chunk: Chunk) -> list[_Spellings]:
    return [_Spellings.survey(cells) for cells in chunk.values()]
