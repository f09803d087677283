"""Scans one block of a delimited file: checks its records, splits them into cells, and counts the cells' kinds.

Every cell is read as text, because Arrow's own guesses at types change values.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import field, replace
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.csv

from batchcli.core import compute as pc
from batchcli.core import text
from batchcli.core.arrays import Bytes, Ints, Mask
from batchcli.core.arrow_types import ARRAY_BYTES
from batchcli.core.cell_stats import Profiler, TableStats
from batchcli.core.chunk import Cells, Chunk, Unparsed, convert_columns
from batchcli.core.forced_types import Cleanup, describe_misfit, read_as
from batchcli.core.messages import counted, flag, quoted
from batchcli.core.record import record
from batchcli.formats.delimited.odd_rows import OddLines, find_odd_lines
from batchcli.formats.fast.delimited_rows import DelimitedRows, RowScanner
from batchcli.formats.text.encodings import find_undecodable
from batchcli.formats.text.records import LF, Dialect, Fault, Records
from batchcli.formats.text.rejects import Rejected, find_reserved_bytes, set_aside
from batchcli.formats.text.scanning import Extent, ScannedBlock

_FIRST_BYTE_OF_BOM = 0xEF
# Arrow takes 4 kB for each column that it converts, so a wide table is read in several passes.
_COLUMNS_PER_PASS = 4000
_MOST_PASSES = 8


def parse_cells(records: Records, dialect: Dialect, width: int) -> list[pa.Array]:
    """Return a text array for each column, with null for an empty cell. A ragged record raises `pa.ArrowInvalid`."""
    if not len(records):
        return [pa.nulls(0, text.TEXT)] * width
    data = text.bytes_of(records.text)
    dialect = dialect.standard
    added_rows = 0
    if data[0] == _FIRST_BYTE_OF_BOM:
        # Arrow would strip U+FEFF from the start of the first cell, so an empty record goes before it.
        empty_record = f"{dialect.delimiter * (width - 1)}\n".encode()
        data = np.append(np.frombuffer(empty_record, np.uint8), data)
        added_rows = 1
    names = list(map(str, range(width)))
    columns_per_pass = max(_COLUMNS_PER_PASS, -(-width // _MOST_PASSES))
    cells: list[pa.Array] = []
    for start in range(0, width, columns_per_pass):
        table = _read_with_arrow(data, dialect, names, names[start : start + columns_per_pass])
        if len(table) != len(records) + added_rows:
            raise AssertionError(f"{len(records)} records were parsed as {len(table) - added_rows} rows")
        cells += (text.combine(column.chunks)[added_rows:] for column in table.columns)
    return cells


def _read_with_arrow(data: Bytes, dialect: Dialect, names: list[str], wanted: list[str]) -> pa.Table:
    # Arrow may let go of its input on a thread of its own, which must not need the GIL. So Arrow owns a copy.
    copy = pa.allocate_buffer(len(data))
    np.frombuffer(copy, np.uint8)[:] = data
    return pyarrow.csv.read_csv(
        pa.BufferReader(copy),
        # One block, because Arrow loses the LF of a quoted CRLF that straddles two.
        pyarrow.csv.ReadOptions(column_names=names, block_size=len(data) + 1, use_threads=False),
        pyarrow.csv.ParseOptions(
            delimiter=dialect.delimiter,
            quote_char='"' if dialect.quoting else False,
            # The parser keeps quoted line breaks either way. This only spares a search for where to cut blocks.
            newlines_in_values=False,
            ignore_empty_lines=False,
        ),
        pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(wanted, text.TEXT),
            include_columns=wanted,
            null_values=[""],
            strings_can_be_null=True,
            check_utf8=False,
        ),
    )


def _find_ragged(records: Records, dialect: Dialect, width: int) -> dict[int, Fault]:
    """Return a fault, by position, for each record that does not have `width` cells."""
    counts = records.count_cells(dialect)
    faults = {}
    for position in np.flatnonzero(counts != width).tolist():
        cause = f"{counted(int(counts[position]), 'cell')}, but the table has {counted(width, 'column')}"
        way_out = _suggest_for_ragged(records.bytes_at(position), width)
        faults[position] = Fault(int(records.lines[position]), cause, way_out)
    return faults


def _suggest_for_ragged(record: bytes, width: int) -> str:
    if mark := re.match(rb"#|%|//", record):
        return f"{flag('--comment', quoted(mark[0].decode()))} skips such lines"
    return f"{flag('--input-format lines')} reads each line as text" if width == 1 else ""


@record
class SplitCells:
    """The rows of a block that the kernel did not take, as an array for each column."""

    arrays: list[pa.Array]

    @property
    def held_bytes(self) -> int:
        return sum(array.get_total_buffer_size() + ARRAY_BYTES for array in self.arrays)


DelimitedContent: TypeAlias = DelimitedRows | SplitCells


def make_chunk(content: DelimitedContent, rows: int, wanted: Sequence[Unparsed]) -> Chunk:
    """Return the wanted columns of a scanned block. Rows that the kernel took stay unparsed."""
    if isinstance(content, DelimitedRows):
        return Chunk(rows, wanted, content)
    return Chunk(rows, [column.holding(content.arrays[column.position]) for column in wanted])


@record
class DelimitedBlock(ScannedBlock[DelimitedContent]):
    """What the scan finds in one block of a delimited file."""

    stats: TableStats
    empty_rows: Ints  # the positions of the rows that are nothing but separators
    empty_lines: Ints  # the lines of those rows
    odd_lines: OddLines
    has_suspect_quotes: bool  # whether the quotes suggest that the file does not use quoting at all


@record
class BlockScanner:
    """Scans the blocks of one delimited file, on any thread or worker."""

    dialect: Dialect
    encoding: str
    names: list[str]
    profiler: Profiler
    cleanup: Cleanup
    header: bytes = b""
    skips_repeated_header: bool = False
    total_line: int = 0  # a last row that is known to be the total of the others, and so is skipped
    types: Mapping[int, str] = field(default_factory=dict)  # from --types, by position; never "text"

    @property
    def _kernel(self) -> RowScanner:
        return RowScanner(self.dialect, len(self.names), self.profiler, self.cleanup)

    def scan(self, block: Records) -> DelimitedBlock:
        odd_lines = find_odd_lines(block.drop_comments(self.dialect), self.header)
        return self._scan_with_kernel(block, odd_lines) or self._scan_with_arrow(block, odd_lines)

    def parse_again(self, block: Records, extent: Extent) -> DelimitedContent:
        """Return the content of a block that has been scanned before, without counting its cells' kinds again."""
        if extent.hint:
            untyped = self._kernel.restore(block, extent.hint)
            rows = untyped.apply_types(self.types) if untyped else None
            if rows:
                return rows
        scanner = replace(self, profiler=replace(self.profiler, groups={}))
        odd_lines = find_odd_lines(block.drop_comments(self.dialect), self.header)
        return scanner._scan_with_arrow(block, odd_lines).content

    def _scan_with_kernel(self, block: Records, odd_lines: OddLines) -> DelimitedBlock | None:
        """Scan a block on the fast path. Return None if the block needs a decision or a message."""
        if self._lines_to_skip(block, odd_lines):
            return None
        scanned = self._kernel.scan(block)
        if scanned is None:
            return None
        untyped, stats = scanned
        rows = untyped.apply_types(self.types)
        if rows is None:
            return None
        no_lines = block.lines[:0]
        return DelimitedBlock(
            content=rows,
            extent=Extent.of(block, len(block), rows.findings),
            rejected=[],
            blank_lines=no_lines,
            row_lines=block.lines[[0, -1]],
            stats=stats,
            empty_rows=no_lines,
            empty_lines=no_lines,
            odd_lines=odd_lines,
            has_suspect_quotes=self._has_suspect_quotes(block),
        )

    def _scan_with_arrow(self, block: Records, odd_lines: OddLines) -> DelimitedBlock:
        """Scan a block on the general path. Each step leaves out the records that it finds bad."""
        faults: list[Fault] = []
        records = self._drop_unreadable(block, odd_lines, faults).tidy(self.dialect)
        blank_lines = records.lines[:0]
        if len(self.names) > 1:
            # A blank line is no row here. In a table of one column, it is a row with a null.
            is_blank = records.are_blank(self.dialect)
            blank_lines = records.lines[is_blank]
            records = records.select(~is_blank)
        records, cells = self._split_into_cells(records, faults)
        is_empty = _are_empty(records, cells)
        if self.cleanup:
            columns = [Cells(array, text.TEXT) for array in cells]
            cells = convert_columns(columns, lambda column: self.cleanup.apply(column.array))
        typed_cells, type_faults = self._apply_types(records, cells)
        if type_faults:
            faults += type_faults.values()
            fits_types = ~np.isin(np.arange(len(records)), list(type_faults))
            records = records.select(fits_types)
            is_empty = is_empty[fits_types]
            cells = [array.filter(pa.array(fits_types)) for array in cells]
            typed_cells = [array.filter(pa.array(fits_types)) for array in typed_cells]
        return DelimitedBlock(
            content=SplitCells(typed_cells),
            extent=Extent.of(block, len(records)),
            rejected=self._set_aside(block, faults, records.lines),
            blank_lines=blank_lines,
            row_lines=records.lines[[0, -1] if len(records) else []],
            stats=self.profiler.profile(cells, records.lines),
            empty_rows=np.flatnonzero(is_empty),
            empty_lines=records.lines[is_empty],
            odd_lines=odd_lines,
            has_suspect_quotes=self._has_suspect_quotes(block),
        )

    def _lines_to_skip(self, block: Records, odd_lines: OddLines) -> list[int]:
        """Return the lines of this block that are not rows because they repeat the header or total the rows."""
        lines = list(odd_lines.header_lines) if self.skips_repeated_header else []
        if self.total_line and self.total_line in block.lines:
            lines.append(self.total_line)
        return lines

    def _drop_unreadable(self, block: Records, odd_lines: OddLines, faults: list[Fault]) -> Records:
        """Drop the lines that are no rows, and the records with bad bytes or quotes, which are added to `faults`."""
        records = block.drop_comments(self.dialect)
        if lines := self._lines_to_skip(block, odd_lines):
            records = records.select(~np.isin(records.lines, lines))
        unreadable = find_undecodable(records, self.encoding) | records.faults
        if self.dialect.has_long_delimiter:
            unreadable |= find_reserved_bytes(records)
        faults += unreadable.values()
        return records.drop(unreadable)

    def _split_into_cells(self, records: Records, faults: list[Fault]) -> tuple[Records, list[pa.Array]]:
        """Return the records that have the table's width, and their cells. The others are added to `faults`."""
        width = len(self.names)
        try:
            return records, parse_cells(records, self.dialect, width)
        except pa.ArrowInvalid:
            ragged = _find_ragged(records, self.dialect, width)
            faults += ragged.values()
            records = records.drop(ragged)
            return records, parse_cells(records, self.dialect, width)

    def _apply_types(
        self, records: Records, cells: list[pa.Array]
    ) -> tuple[list[pa.Array], dict[int, Fault]]:
        """Return the columns with those of --types converted, and a fault for each row with a cell that won't fit."""
        typed = list(cells)
        misfits: dict[int, Fault] = {}
        for column, type in self.types.items():
            typed[column], is_misfit = read_as(cells[column], type, self.profiler.notation)
            for row in np.flatnonzero(is_misfit).tolist():
                cause = describe_misfit(cells[column][row].as_py(), self.names[column], type)
                misfits.setdefault(row, Fault(int(records.lines[row]), cause))
        return typed, misfits

    def _set_aside(self, block: Records, faults: list[Fault], row_lines: Ints) -> list[Rejected]:
        if not faults:
            return []
        by_position = {
            int(np.searchsorted(block.lines, fault.line, side="right")) - 1: fault for fault in faults
        }
        return set_aside(
            self.profiler.file, self.encoding, block, by_position, np.isin(block.lines, row_lines)
        )

    def _has_suspect_quotes(self, block: Records) -> bool:
        return self.dialect.may_not_quote and (bool(block.faults) or self._quotes_join_rows(block))

    def _quotes_join_rows(self, block: Records) -> bool:
        """Whether quotes make one record of several lines that each have a whole row's delimiters."""
        last_has_line_break = (text.bytes_of(block.text[-1:])[:-1] == LF).any()
        others_have_line_breaks = block.lines[-1] - block.lines[0] != len(block) - 1
        if not (last_has_line_break or others_have_line_breaks):
            return False
        as_bytes = block.text.view(pa.large_binary())
        line_counts = pc.count_substring(as_bytes, "\n").to_numpy()
        delimiter_counts = pc.count_substring(as_bytes, self.dialect.delimiter).to_numpy()
        return bool(((line_counts > 1) & (delimiter_counts == line_counts * (len(self.names) - 1))).any())


def _are_empty(records: Records, cells: list[pa.Array]) -> Mask:
    """Return for each record whether it holds no value at all."""
    if len(cells) == 1:
        # In a table of one column, `""` is a null that was written on purpose.
        _, starts, stops = records.locate()
        return np.equal(starts, stops)
    is_empty = np.ones(len(records), np.bool_)
    for column in cells:
        if not column.null_count or not is_empty.any():
            return np.zeros(len(records), np.bool_)
        is_empty &= text.as_mask(column.is_null())
    return is_empty
