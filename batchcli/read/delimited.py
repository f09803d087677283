"""Reads CSV and TSV."""

import codecs
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from batchcli.errors import InputError
from batchcli.executors import Workers
from batchcli.read.blocks import Block, BlockScanner, is_blank
from batchcli.read.chunk import Chunk, Column, Unparsed, chunk_bytes
from batchcli.read.dialect import Dialect
from batchcli.read.kinds import Notation, type_of
from batchcli.read.names import unique_names
from batchcli.read.origin import Origin
from batchcli.read.parse import parse_cells, undecodable
from batchcli.read.plain import LineForm, Lines
from batchcli.read.records import Fault, Records, read_records
from batchcli.read.spelling import Spelling
from batchcli.read.survey import Survey, Surveyor
from batchcli.report import Reporter, counted

_HEAD_BYTES = 256 << 10


class DelimitedFile:
    def __init__(self, origin: Origin, dialect: Dialect) -> None:
        self.origin = origin
        self.format = "tsv" if dialect.delimiter == "\t" else "csv"
        self.metadata: dict[bytes, bytes] = {}
        self.rows = 0
        self.columns: list[Column] = []
        self._dialect = dialect
        self._notation = Notation()
        self._blocks: deque[Block] = deque()
        self._header_line, self._written_names = self._read_header()
        self.names, self._renamed = unique_names(self._written_names)

    def _records(self, block_size: int, after_line: int = 0) -> Iterator[Records]:
        with self.origin.open() as stream:
            stream.seek(3 if stream.read(3) == codecs.BOM_UTF8 else 0)
            for records in read_records(stream, self.origin.name, self._dialect, block_size):
                if records.lines[-1] > after_line:
                    yield records.between(int(np.searchsorted(records.lines, after_line, side="right")))

    def _read_header(self) -> tuple[int, list[str]]:
        for records in self._records(_HEAD_BYTES):
            header = records.select(~is_blank(records, self._dialect)).between(0, 1)
            if len(header):
                for fault in (undecodable(header) | header.faults).values():
                    raise self._error(fault)
                cells = parse_cells(header, self._dialect, int(header.cell_counts(self._dialect)[0]))
                return int(header.lines[0]), [cell[0].as_py() or "" for cell in cells]
        raise InputError(f"{self.origin.name}: the input is empty; it needs at least a header line")

    def scan(self, workers: Workers, reporter: Reporter) -> None:
        width = len(self.names)
        scanner = self._scanner(width)
        survey = replace(Survey.empty(width), examples=dict(scanner.surveyor.head.examples))
        reporter.begin("reading", self.origin.size, "B")
        for block in workers.map(scanner.scan, self._records(chunk_bytes(width), self._header_line)):
            if block.faults:
                raise self._error(block.faults[0])
            survey.add(block.survey)
            self._blocks.append(block)
            reporter.advance(block.size)
        if self._renamed:
            reporter.note(f"{self.origin.name}: {self._renamed}")
        self._count_rows(reporter)
        for name, evidence in zip(self.names, survey.evidence(), strict=True):
            field = pa.field(name, type_of(evidence.kinds))
            self.columns.append(Column(field, evidence, note=evidence.nearly_typed_note(name)))
        while len(self.columns) > 1 and self._is_filler(len(self.columns) - 1):
            self.columns.pop()

    def _scanner(self, width: int) -> BlockScanner:
        head = Survey.empty(width)
        scanner = BlockScanner(self._dialect, width, Surveyor.after(head, self.origin.name, self._notation))
        for records in self._records(_HEAD_BYTES, self._header_line):
            head = scanner.scan(records.between(0, 1000)).survey
            break
        surveyor = Surveyor.after(head, self.origin.name, self._notation)
        return replace(scanner, surveyor=surveyor, form=LineForm.of(head, self._dialect))

    def _count_rows(self, reporter: Reporter) -> None:
        """Lines that hold no value are rows of nulls inside a file, and not rows at its end."""
        starts = np.cumsum([0, *(block.rows for block in self._blocks)])
        empty = np.concatenate([starts[:0], *map(np.add, (it.empty_rows for it in self._blocks), starts)])
        lines = np.concatenate([starts[:0], *(block.empty_lines for block in self._blocks)])
        trailing = int(np.count_nonzero(empty == np.arange(starts[-1] - len(empty), starts[-1])))
        self.rows = int(starts[-1]) - trailing
        what = "blank line" if len(self.names) == 1 else "line of bare separators"
        plural = what.replace("line", "lines")
        if inside := len(empty) - trailing:
            reporter.note(
                f"{self.origin.name}, line {lines[0]}: reading {counted(inside, what, plural)} as null"
            )
        if trailing:
            reporter.note(
                f"{self.origin.name}, line {lines[inside]}: ignoring {counted(trailing, what, plural)} at the end"
            )

    def _is_filler(self, position: int) -> bool:
        """Unnamed and empty, as trailing separators make it."""
        return not self._written_names[position].strip() and pa.types.is_null(self.columns[position].type)

    def chunks(self, columns: Sequence[Column], last_pass: bool) -> Iterator[Chunk]:
        position_of = {name: at for at, name in enumerate(self.names)}
        wanted = [
            Unparsed(position_of[it.name], it.type, Spelling(it.evidence.kinds, self._notation))
            for it in columns
            if it.evidence
        ]
        blocks = self._blocks if last_pass else self._blocks.copy()
        remaining = self.rows
        while remaining:
            block = blocks.popleft()
            if isinstance(block.content, Lines):
                chunk = Chunk(block.rows, wanted, block.content)
            else:
                chunk = Chunk(block.rows, [it.holding(block.content[it.position]) for it in wanted])
            if chunk.rows > remaining:
                chunk = chunk.select(np.arange(chunk.rows) < remaining)
            remaining -= chunk.rows
            if chunk.rows:
                yield chunk

    def _error(self, fault: Fault) -> InputError:
        return InputError(f"{self.origin.name}, line {fault.line}: {fault.cause}")
