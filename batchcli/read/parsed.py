"""--types COL=amount and COL=json. The reader has checked each cell, but what it means depends on its column."""

import re
from collections.abc import Sequence
from dataclasses import field, replace
from functools import partial, reduce
from operator import or_
from typing import Any, Self, TypeAlias

import numpy as np
import pyarrow as pa

from batchcli.core import compute as pc
from batchcli.core import text
from batchcli.core.arrays import Mask
from batchcli.core.arrow_types import recast, working_type
from batchcli.core.cells.amounts import Amounts
from batchcli.core.chunk import Cells, Chunk, Unparsed
from batchcli.core.column import Column
from batchcli.core.context import Context
from batchcli.core.errors import InputError
from batchcli.core.messages import flag, quoted, reason
from batchcli.core.notes import Reporter
from batchcli.core.passes import each_chunk
from batchcli.core.record import record
from batchcli.formats.input_options import InputOptions
from batchcli.formats.json.block import JsonBlock
from batchcli.formats.json.scanner import JsonScanner
from batchcli.formats.json.shapes import Shape
from batchcli.formats.reader import Follower, Reader
from batchcli.formats.text.encodings import UTF8
from batchcli.formats.text.records import Records
from batchcli.read.wrapper import Wrapper


@record
class _AmountColumn:
    """The first cell of each sort."""

    given_mark: str | None
    units: dict[str, str] = field(default_factory=dict)
    marks: dict[str, str] = field(default_factory=dict)  # of the cells that fit only one
    ambiguous: str | None = None

    type = pa.float64()

    def of(self, cells: pa.Array, place: str) -> Self:
        amounts = Amounts.of(cells)

        def first(where: Mask) -> str | None:
            return cells[int(where.argmax())].as_py() if where.any() else None

        # Zero is zero in any unit.
        units = text.nulled(amounts.units, ~text.matches(amounts.digits, ".*[1-9].*"))
        return replace(
            self,
            units={
                it: cells[pc.index(units, it).as_py()].as_py()
                for it in units.drop_null().unique().to_pylist()
            },
            marks={
                mark: cell
                for mark, other in (".,", ",.")
                if (cell := first(amounts.fits[mark] & ~amounts.fits[other]))
            },
            ambiguous=first(amounts.is_ambiguous),
        )

    def __or__(self, later: Self) -> Self:
        return replace(
            self,
            units=later.units | self.units,
            marks=later.marks | self.marks,
            ambiguous=self.ambiguous or later.ambiguous,
        )

    def check(self, place: str) -> None:
        # A bare number may be in the column's currency, but beside 12%, 5 could mean 5% or 500%.
        units = [cell for unit, cell in sorted(self.units.items()) if unit or "%" in self.units]
        if units[1:]:
            raise InputError(f"{place} mixes units, as in {quoted(units[0])} and {quoted(units[1])}")
        if len(self.marks) > 1:
            raise InputError(
                f"{place} has decimal points, as in {quoted(self.marks['.'])}, "
                f"and commas, as in {quoted(self.marks[','])}"
            )
        for cell in (it for mark, it in self.marks.items() if mark != (self.given_mark or mark)):
            raise InputError(f"{place}: {quoted(cell)} does not fit {flag('--decimal', self.given_mark)}")
        if self.ambiguous and not (self.marks or self.given_mark):
            raise InputError(
                f"{place}: {quoted(self.ambiguous)} could have a decimal mark or a thousands separator",
                f"{flag('--decimal')} names the decimal mark",
            )

    def values(self, cells: pa.Array, place: str) -> pa.Array:
        return Amounts.of(cells).values(self.given_mark or next(iter(self.marks), None))


@record
class _JsonColumn:
    shape: Shape = field(default_factory=Shape)

    @property
    def type(self) -> pa.DataType:
        return self.shape.column_type

    def of(self, cells: pa.Array, place: str) -> Self:
        return replace(self, shape=_as_records(cells, place, {}).shapes.get("", Shape()))

    def __or__(self, later: Self) -> Self:
        return replace(self, shape=self.shape | later.shape)

    def check(self, place: str) -> None:
        """Some type holds any values."""

    def values(self, cells: pa.Array, place: str) -> pa.Array:
        return _as_records(cells, place, {"": self.shape}).arrays[""]


def _as_records(cells: pa.Array, place: str, final: dict[str, Shape]) -> JsonBlock:
    """So that a JSON file's rules apply."""
    records = Records(text.concat('{"":', text.filled(cells, "null"), "}\n"), np.arange(len(cells)))
    block = JsonScanner(place, UTF8, final=final).scan(records)
    for it in block.rejected:
        cause = re.sub(" at character .*", "", it.fault.cause)
        raise InputError(f"{place}: {quoted(cells[it.fault.line].as_py())}: {cause}")
    return block


_Found: TypeAlias = _AmountColumn | _JsonColumn


class _Parsed(Wrapper):
    def __init__(self, file: Reader, options: InputOptions, context: Context) -> None:
        super().__init__(file)
        self._texts = {it.name: it for it in file.columns if it.written_as}
        blanks: list[_Found] = [
            _AmountColumn(options.decimal) if it.written_as == "amount" else _JsonColumn()
            for it in self._texts.values()
        ]
        survey = partial(_survey, blanks, list(map(self._place, self._texts)))
        found = zip(blanks, *each_chunk(file, list(self._texts.values()), survey, context), strict=True)
        self.found = {name: reduce(or_, own) for name, own in zip(self._texts, found, strict=True)}
        for name, it in self.found.items():
            it.check(self._place(name))
        self._is_live = False

    def _place(self, name: str) -> str:
        return f"{self.name}: column {quoted(name)}"

    def stored(self, columns: Sequence[Column]) -> list[Column]:
        return [self._texts.get(it.name, it) for it in columns]

    def stream_parser(self, columns: Sequence[Column], reporter: Reporter) -> Follower:
        self._is_live = True
        return super().stream_parser(columns, reporter)

    def completed(self, columns: Sequence[Column], chunk: Chunk) -> Chunk:
        def values(column: Column, cells: Cells | Unparsed) -> Cells:
            (array,) = replace(chunk, columns=[cells]).values()
            found, place = self.found[column.name], self._place(column.name)
            if self._is_live:
                _check_later_rows(found, array, place)
            try:
                return Cells(recast(found.values(array, place), working_type(column.type)), column.type)
            except pa.ArrowInvalid as error:
                raise InputError(
                    f"{place} does not fit {column.type} without loss ({reason(error)})"
                ) from error

        pairs = zip(columns, chunk.columns, strict=True)
        return replace(
            chunk, columns=[values(it, own) if it.name in self._texts else own for it, own in pairs]
        )


def _survey(blanks: Sequence[_Found], places: Sequence[str], start: int, chunk: Chunk) -> list[_Found]:
    return [it.of(cells, place) for it, cells, place in zip(blanks, chunk.values(), places, strict=True)]


def _check_later_rows(head: Any, cells: pa.Array, place: str) -> None:
    """Of a stream, whose first rows have settled how the column is read."""
    later = head.of(cells, place)
    (head | later).check(place)
    if isinstance(later, _AmountColumn):
        (head | replace(later, marks={})).check(place)
    elif (head | later).type != head.type:
        raise InputError(
            f"{place}: a value does not fit {head.type}, which the stream's first rows made it",
            f"raise {flag('-b')} to see more rows first",
        )


def parsed(files: Sequence[Reader], options: InputOptions, context: Context) -> list[Reader]:
    readers = [
        _Parsed(file, options, context) if any(it.written_as for it in file.columns) else file
        for file in files
    ]
    parsed_readers = [reader for reader in readers if isinstance(reader, _Parsed)]
    # Each file may have a decimal mark of its own, but a column has one currency, or one type of JSON.
    seen: dict[str, _AmountColumn] = {}
    merged_json: dict[str, _JsonColumn] = {}
    for reader in parsed_readers:
        for name, found in reader.found.items():
            if isinstance(found, _JsonColumn):
                merged_json[name] = merged_json.get(name, found) | found
            if isinstance(found, _AmountColumn):
                seen[name] = seen.get(name, _AmountColumn(None)) | _AmountColumn(None, found.units)
                seen[name].check(f"{reader.name} and the inputs before it: column {quoted(name)}")
    for reader in parsed_readers:
        reader.found |= {name: merged_json[name] for name in reader.found if name in merged_json}
        reader.columns = [
            Column(pa.field(column.name, reader.found[column.name].type), is_forced=True)
            if column.written_as
            else column
            for column in reader.columns
        ]
    return readers
