"""What the readers share that parse a text file's records straight into typed columns."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
import pyarrow as pa

from batchcli.core.arrays import Ints, Mask
from batchcli.core.budget import Budget
from batchcli.core.chunk import Cells, Chunk, LazyChunk, clip_to_span
from batchcli.core.column import RECORD, Column
from batchcli.core.context import Context
from batchcli.formats.input_options import InputOptions
from batchcli.formats.reader import BlankLines
from batchcli.formats.text.chunker import read_records
from batchcli.formats.text.dialect import LINES, Dialect
from batchcli.formats.text.encodings import EncodedText
from batchcli.formats.text.extents import Extent, Rereader
from batchcli.formats.text.records import Records
from batchcli.formats.text.rejects import Rejected, check_rejected, held
from batchcli.formats.typed.reader import TypedReader


class Block(Protocol):
    @property
    def extent(self) -> Extent: ...

    @property
    def rejected(self) -> list[Rejected]: ...

    @property
    def held_bytes(self) -> int: ...


Own = TypeVar("Own", bound=Block)


class RecordFile(TypedReader, Generic[Own]):
    checks_its_text = True
    skips_blank_lines = True
    # None where its records are not stretches of the text.
    record_dialect: Dialect | None = LINES

    def __init__(self, format: str, source: EncodedText, options: InputOptions, context: Context) -> None:
        super().__init__(source.origin.name, pa.schema([]), 0, options)
        # A column may first appear in the last record.
        self.names = None
        self.format, self.source = format, source

    def records(self, block_size: int, budget: Budget | None = None) -> Iterator[Records]:
        with self.source.open() as stream:
            yield from read_records(
                stream, self.name, self.record_dialect or LINES, block_size, budget=budget
            )

    def scan_blocks(
        self,
        scan: Callable[[Records], Own],
        again: Callable[[Records, Extent], Own],
        size: int,
        context: Context,
    ) -> Iterator[Own]:
        """Counts the rows, and keeps or refuses the bad records. `again` gives a block in a later pass."""
        budget = context.budget
        key = os.urandom(8)
        extents: list[Extent] = []
        self.rows = 0
        self.rejected = []
        self.blank_lines = BlankLines()

        def scan_with_lines(records: Records) -> tuple[Own, Ints, Ints]:
            block = scan(records)
            if block.extent.rows == len(records) or not self.skips_blank_lines:
                return block, records.lines[:0], records.lines
            is_blank = records.blank(LINES)
            return block, records.lines[is_blank], records.lines[self.are_rows(records) & ~is_blank]

        scanned = context.map(scan_with_lines, self.records(size, budget), lambda records: 2 * records.size)
        for block, blank_lines, row_lines in scanned:
            self.blank_lines.add(blank_lines, row_lines)
            check_rejected(self.source, block.rejected, is_strict=self.options.rejects is None)
            yield block
            self.rejected += (bad_record.after(self.rows) for bad_record in held(block.rejected, budget))
            self.rows += block.extent.rows
            budget.keep((key, len(extents)), block, block.held_bytes)
            extents.append(block.extent)
            context.advance(block.extent.size)
        self.rereader = Rereader(
            self.source, self.record_dialect, None, extents, key, partial(self.records, size), again
        )
        self.notes += self.blank_lines.notes()

    def block_sizes(self) -> Iterator[tuple[int, int]]:
        return self.rereader.block_sizes(self.rows)

    def are_rows(self, records: Records) -> Mask:
        """Or bad records, as against blank lines and comments."""
        return ~records.blank(LINES)

    def chunks(self, columns: Sequence[Column], span: range, context: Context) -> Iterator[LazyChunk]:
        if columns[0].name != RECORD.name:
            return super().chunks(columns, span, context)
        bad_lines = np.array([it.fault.line for it in self.rejected], np.int64)

        def as_written(records: Records, extent: Extent) -> Chunk:
            if len(records) > extent.rows:
                records = records.select(self.are_rows(records) & ~np.isin(records.lines, bad_lines))
            return Chunk(len(records), [Cells(records.text, RECORD.type)])

        rereader: Rereader[Any] = self.rereader
        blocks = replace(rereader, key=None, parse=as_written).blocks(span, context.budget)
        return clip_to_span(span, ((start, LazyChunk(it.rows, it.size, load)) for start, it, load in blocks))
