"""Scans one block of a delimited file: checks its records, surveys its cells, and keeps its rows."""

from collections.abc import Mapping
from dataclasses import field, replace
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from batchcli.core import compute as pc
from batchcli.core import text
from batchcli.core.arrays import Ints, Mask
from batchcli.core.arrow_types import ARRAY_BYTES
from batchcli.core.cell_stats import Profiler, TableStats
from batchcli.core.chunk import Cells, convert_columns
from batchcli.core.forced_types import Cleanup, describe_misfit, read_as
from batchcli.core.record import record
from batchcli.formats.delimited.odd_rows import Sighting
from batchcli.formats.delimited.parse import parse_cells, ragged
from batchcli.formats.fast.delimited_rows import DelimitedRows, RowScanner
from batchcli.formats.text.dialect import Dialect
from batchcli.formats.text.extents import Extent
from batchcli.formats.text.records import Fault, Records
from batchcli.formats.text.rejects import Rejected, set_aside
from batchcli.formats.text.validation import holding_stand_ins, undecodable

# A block's rows: unparsed if the kernel took them, else an array for each column.
Content: TypeAlias = DelimitedRows | list[pa.Array]


@record
class ScannedBlock:
    content: Content
    extent: Extent
    profile: TableStats
    empty_rows: Ints  # the positions of rows that are nothing but separators
    empty_lines: Ints
    rejected: list[Rejected]
    suspect_quotes: bool  # whether the file may not use quoting at all
    blank_lines: Ints  # those that are no rows
    outer_lines: Ints  # of the first row and the last
    odd: Sighting

    @property
    def held_bytes(self) -> int:
        if isinstance(self.content, DelimitedRows):
            return self.content.held_bytes
        return sum(it.get_total_buffer_size() + ARRAY_BYTES for it in self.content)


@record
class BlockScanner:
    dialect: Dialect
    encoding: str
    names: list[str]
    profiler: Profiler
    cleanup: Cleanup
    header: bytes = b""
    skips_repeated_header: bool = False
    total_line: int = 0  # a last row that is known to be the total of the others, and so is skipped
    types: Mapping[int, str] = field(default_factory=dict)  # from --types, by position; never text

    @property
    def _kernel(self) -> RowScanner:
        return RowScanner(self.dialect, len(self.names), self.profiler, self.cleanup)

    def again(self, raw: Records, extent: Extent) -> Content:
        """The content of a block that is known to be the same as when it was scanned."""
        if (
            extent.hint
            and (rows := self._kernel.again(raw, extent.hint))
            and (typed := rows.with_types(self.types))
        ):
            return typed
        without_survey = replace(self, profiler=replace(self.profiler, groups={}))
        odd = Sighting.among(raw.without_comments(self.dialect), self.header)
        return without_survey._scan_cells(raw, odd).content

    def scan(self, raw: Records) -> ScannedBlock:
        odd = Sighting.among(raw.without_comments(self.dialect), self.header)
        found = None if self._skipped_lines(raw, odd) else self._kernel.scan(raw)
        rows = found[0].with_types(self.types) if found else None
        if not (found and rows):
            return self._scan_cells(raw, odd)
        no_lines = raw.lines[:0]
        return ScannedBlock(
            content=rows,
            extent=Extent.of(raw, len(raw), rows.findings),
            profile=found[1],
            empty_rows=no_lines,
            empty_lines=no_lines,
            rejected=[],
            suspect_quotes=self._has_suspect_quotes(raw),
            blank_lines=no_lines,
            outer_lines=raw.lines[[0, -1]],
            odd=odd,
        )

    def _skipped_lines(self, raw: Records, odd: Sighting) -> list[int]:
        """Return the lines of this block that are not rows because they repeat the header or total the rows."""
        lines = list(odd.header_lines) if self.skips_repeated_header else []
        if self.total_line and self.total_line in raw.lines:
            lines.append(self.total_line)
        return lines

    def _scan_cells(self, raw: Records, odd: Sighting) -> ScannedBlock:
        """Scan a block without the kernel, which declines any block that needs a decision or a message."""
        records = raw.without_comments(self.dialect)
        if skipped_lines := self._skipped_lines(raw, odd):
            records = records.select(~np.isin(records.lines, skipped_lines))
        found = undecodable(records, self.encoding) | records.faults
        if self.dialect.is_long:
            found |= holding_stand_ins(records)
        faults = list(found.values())
        records = records.without(found).tidied(self.dialect)
        blank_lines = records.lines[:0]
        if len(self.names) > 1:
            is_blank = records.blank(self.dialect)
            blank_lines = records.lines[is_blank]
            records = records.select(~is_blank)
        records, cells = self._parse(records, faults)
        is_empty = self._is_empty(records, cells)
        if self.cleanup:
            cells = convert_columns(
                [Cells(it, text.TEXT) for it in cells], lambda it: self.cleanup.apply(it.array)
            )
        typed, misfits = self._apply_types(records, cells)
        if misfits:
            faults += misfits.values()
            fits = ~np.isin(np.arange(len(records)), list(misfits))
            records, is_empty = records.select(fits), is_empty[fits]
            cells, typed = ([it.filter(pa.array(fits)) for it in arrays] for arrays in (cells, typed))
        return ScannedBlock(
            content=typed,
            extent=Extent.of(raw, len(records)),
            profile=self.profiler.profile(cells, records.lines),
            empty_rows=np.flatnonzero(is_empty),
            empty_lines=records.lines[is_empty],
            rejected=self._set_aside(raw, faults, records.lines),
            suspect_quotes=self._has_suspect_quotes(raw),
            blank_lines=blank_lines,
            outer_lines=records.lines[[0, -1] if len(records) else []],
            odd=odd,
        )

    def _has_suspect_quotes(self, raw: Records) -> bool:
        return self.dialect.may_not_quote and (bool(raw.faults) or self._merges_rows(raw))

    def _set_aside(self, raw: Records, faults: list[Fault], row_lines: Ints) -> list[Rejected]:
        if not faults:
            return []
        by_record = {int(np.searchsorted(raw.lines, it.line, side="right")) - 1: it for it in faults}
        return set_aside(self.profiler.file, self.encoding, raw, by_record, np.isin(raw.lines, row_lines))

    def _parse(self, records: Records, faults: list[Fault]) -> tuple[Records, list[pa.Array]]:
        width = len(self.names)
        try:
            return records, parse_cells(records, self.dialect, width)
        except pa.ArrowInvalid:
            found = ragged(records, self.dialect, width)
            faults += found.values()
            records = records.without(found)
            return records, parse_cells(records, self.dialect, width)

    def _apply_types(
        self, records: Records, cells: list[pa.Array]
    ) -> tuple[list[pa.Array], dict[int, Fault]]:
        typed, misfits = list(cells), dict[int, Fault]()
        for column, type in self.types.items():
            typed[column], wrong = read_as(cells[column], type, self.profiler.notation)
            for at in np.flatnonzero(wrong).tolist():
                cause = describe_misfit(cells[column][at].as_py(), self.names[column], type)
                misfits.setdefault(at, Fault(int(records.lines[at]), cause))
        return typed, misfits

    def _is_empty(self, records: Records, cells: list[pa.Array]) -> Mask:
        if len(cells) == 1:
            # There `""` is how a null is written on purpose.
            _, starts, stops = records.layout()
            return np.equal(starts, stops)
        empty = np.ones(len(records), np.bool_)
        for column in cells:
            if not column.null_count or not empty.any():
                return np.zeros(len(records), np.bool_)
            empty &= text.as_mask(column.is_null())
        return empty

    def _merges_rows(self, records: Records) -> bool:
        """Whether quotes join lines that each have a whole row's tabs."""
        last = text.bytes_of(records.text[-1:])[:-1]
        if records.lines[-1] - records.lines[0] == len(records) - 1 and not (last == ord("\n")).any():
            return False
        raw = records.text.view(pa.large_binary())
        lines, tabs = (pc.count_substring(raw, it).to_numpy() for it in ("\n", self.dialect.delimiter))
        return bool(((lines > 1) & (tabs == lines * (len(self.names) - 1))).any())
