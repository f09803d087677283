"""Scans one block of a delimited file: checks its records, surveys its cells, and keeps its rows."""

from collections.abc import Mapping
from dataclasses import field, replace
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from batchcli.core import compute as pc
from batchcli.core import text
from batchcli.core.arrays import Ints, Mask
from batchcli.core.cells.overrides import Cleanup, misfit, read_as
from batchcli.core.cells.stats import Profiler, TableStats
from batchcli.core.chunk import Cells, convert
from batchcli.core.record import record
from batchcli.core.sizes import ARRAY_BYTES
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
    odd: Sighting | None = None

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
        return replace(self, profiler=replace(self.profiler, groups={}))._scan_cells(raw).content

    def scan(self, raw: Records) -> ScannedBlock:
        odd = Sighting.among(raw.without_comments(self.dialect), self.header)
        if (found := self._kernel.scan(raw)) and (rows := found[0].with_types(self.types)):
            extent, nothing = Extent.of(raw, len(raw), rows.findings), raw.lines[:0]
            return ScannedBlock(
                rows, extent, found[1], nothing, nothing, [], self._has_suspect_quotes(raw), odd
            )
        return replace(self._scan_cells(raw), odd=odd)

    def _scan_cells(self, raw: Records) -> ScannedBlock:
        records = raw.without_comments(self.dialect)
        found = undecodable(records, self.encoding) | records.faults
        if self.dialect.is_long:
            found |= holding_stand_ins(records)
        faults = list(found.values())
        records, cells = self._parse(records.without(found).tidied(self.dialect), faults)
        is_empty = self._is_empty(records, cells)
        if self.cleanup:
            cells = convert([Cells(it, text.TEXT) for it in cells], lambda it: self.cleanup.apply(it.array))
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
        if width > 1:
            records = records.select(~records.blank(self.dialect))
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
                cause = misfit(cells[column][at].as_py(), self.names[column], type)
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
