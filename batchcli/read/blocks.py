"""Scans one block of a delimited file: checks its records, surveys its cells, and keeps its rows."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchcli import text
from batchcli.read.dialect import Dialect
from batchcli.read.parse import parse_cells, ragged, undecodable
from batchcli.read.plain import LineForm, Lines
from batchcli.read.records import Fault, Records
from batchcli.read.survey import Survey, Surveyor


@dataclass(frozen=True)
class Block:
    content: Lines | list[pa.Array]  # the rows: unparsed if most are plain, else an array for each column
    rows: int
    survey: Survey
    empty_rows: text.Ints  # the positions of rows that are nothing but separators
    empty_lines: text.Ints
    faults: list[Fault]
    size: int


@dataclass(frozen=True)
class BlockScanner:
    dialect: Dialect
    width: int
    surveyor: Surveyor
    form: LineForm | None = None

    def scan(self, records: Records) -> Block:
        size = len(text.bytes_of(records.text))
        records, faults = _without(records, undecodable(records) | records.faults)
        is_plain = (
            text.matches(records.text, self.form.pattern) if self.form else np.zeros(len(records), np.bool_)
        )
        if 2 * is_plain.sum() <= len(records):
            is_plain[:] = False

        others = records.select(~is_plain)
        if self.width > 1:
            others = others.select(~is_blank(others, self.dialect))
        try:
            cells = parse_cells(others, self.dialect, self.width)
        except pa.ArrowInvalid:
            others, more_faults = _without(others, ragged(others, self.dialect, self.width))
            faults += more_faults
            cells = parse_cells(others, self.dialect, self.width)
        survey = self.surveyor.survey(cells, others.lines)
        empty_lines = others.lines[self._is_empty(others, cells)]

        content: Lines | list[pa.Array] = cells
        lines = others.lines
        if self.form and is_plain.any():
            survey.add(self.form.survey(int(is_plain.sum())))
            is_row = is_plain.copy()
            is_row[np.searchsorted(records.lines, others.lines)] = True
            content = Lines(records, self.dialect, self.form, is_plain).select(is_row)
            lines = content.records.lines
        faults.sort(key=lambda fault: fault.line)
        return Block(
            content, len(lines), survey, np.searchsorted(lines, empty_lines), empty_lines, faults, size
        )

    def _is_empty(self, records: Records, cells: list[pa.Array]) -> text.Mask:
        if self.width == 1:
            # There `""` is how a null is written on purpose.
            _, starts, stops = records.layout()
            return np.equal(starts, stops)
        empty = np.ones(len(records), np.bool_)
        for column in cells:
            if not column.null_count or not empty.any():
                return np.zeros(len(records), np.bool_)
            empty &= text.as_mask(column.is_null())
        return empty


def is_blank(records: Records, dialect: Dialect) -> text.Mask:
    data, starts, _ = records.layout()
    blank = data[starts] <= ord(" ")
    if blank.any():
        spaces = " \t".replace(dialect.delimiter, "")
        blank &= text.as_mask(
            pc.match_substring_regex(records.text.view(pa.large_binary()), f"^[{spaces}]*\r?\n$")
        )
    return blank


def _without(records: Records, faults: dict[int, Fault]) -> tuple[Records, list[Fault]]:
    good = np.ones(len(records), np.bool_)
    good[list(faults)] = False
    return replace(records, faults={}).select(good), list(faults.values())
