"""Reads CSV, TSV and their kin.

The head of a file decides how it is read. If the rest proves that wrong, the file is scanned again.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from batchcli.errors import InputError
from batchcli.executors import Workers
from batchcli.options.checks import items
from batchcli.options.input import InputOptions
from batchcli.read.cells.decimal_mark import ambiguity, wants_other_mark
from batchcli.read.cells.kinds import Notation, type_of
from batchcli.read.cells.overrides import TYPES, Cleanup
from batchcli.read.cells.spelling import Spelling
from batchcli.read.cells.survey import Evidence, Survey, Surveyor
from batchcli.read.chunk import Chunk, Column, Unparsed, chunk_bytes
from batchcli.read.delimited.blocks import Block, BlockScanner
from batchcli.read.delimited.parse import BAD_BYTE_HINT
from batchcli.read.delimited.plain import LineForm, Lines
from batchcli.read.delimited.text_table import HEAD_BYTES, TextTable, find_table
from batchcli.read.encodings import UTF8, EncodedText, settled
from batchcli.read.names import unique_names
from batchcli.read.part import Note, Part
from batchcli.read.selection import forced_types
from batchcli.report import Reporter, counted


class _NotUtf8(Exception):
    """A file whose head was valid UTF-8 has a byte that is not."""


class _SuspectQuotes(Exception):
    """A TSV's quotes may be literal, though its head did not show that."""


class DelimitedFile(Part):
    def __init__(self, source: EncodedText, usual_delimiter: str, options: InputOptions) -> None:
        super().__init__(source.origin.name)
        self._options, self._usual = options, usual_delimiter
        self._notation = Notation(options.decimal or ".")
        self._blocks: deque[Block] = deque()
        self._adopt(find_table(source, usual_delimiter, options))

    def _adopt(self, table: TextTable) -> None:
        self._table = table
        self.format = "tsv" if table.dialect.delimiter == "\t" and not table.dialect.aligned else "csv"
        self._names, self._renamed = unique_names(table.names)
        self.names = self._names
        self._types = forced_types(self._names, self._options)

    def scan(self, workers: Workers, reporter: Reporter) -> None:
        # In a comma-separated file, "1,5" is as likely a list as a number.
        guess_decimal = self._options.decimal is None and self._table.dialect.delimiter != ","
        comma, is_usual = Notation(","), self._table.dialect.delimiter == ";"
        if guess_decimal and wants_other_mark(
            self._head(self._notation).evidence(), is_usual, unopposed=not is_usual
        ):
            self._notation = self._notation if wants_other_mark(self._head(comma).evidence(), True) else comma
        evidence = self._scan_with_second_thoughts(workers, reporter)
        if guess_decimal and self._notation != comma and wants_other_mark(evidence, is_usual, unopposed=True):
            self._notation = comma
            evidence = self._scan_with_second_thoughts(workers, reporter)

        if guess_decimal:
            self.guessed_decimal = self._table.dialect.delimiter, self._notation.decimal
        self._note_guesses()
        self._count_rows()
        refusals = ambiguity(self._names, evidence) if guess_decimal and self._notation != comma else {}
        for name, found in zip(self._names, evidence, strict=True):
            forced = self._types.get(name)
            field = pa.field(name, TYPES[forced] if forced else type_of(found.kinds))
            refusal = None if forced == "text" else refusals.get(name)
            kept = None if forced and forced != "text" else found
            self.columns.append(Column(field, kept, is_forced=bool(forced), refusal=refusal))
        for at in range(len(self.columns) - 1, 0, -1):
            if self._table.names[at].strip() or self.columns[at].type != pa.null():
                break
            self.fillers.add(self._names[at])

    def _scan_with_second_thoughts(
        self, workers: Workers, reporter: Reporter, trust_quotes: bool = False
    ) -> list[Evidence]:
        table = self._table
        try:
            return self._scan(
                workers,
                reporter,
                trust_quotes or self._options.quoting is not None,
                self._options.rejects is None,
            )
        except _NotUtf8:
            self._adopt(find_table(settled(table.source.origin), self._usual, self._options))
        except _SuspectQuotes:
            self._adopt(replace(table, dialect=replace(table.dialect, quoting=False)))
            try:
                return self._scan(workers, reporter, trust_quotes=True, is_strict=True)
            except _NotUtf8:
                self._adopt(find_table(settled(table.source.origin), self._usual, self._options))
            except InputError:
                self._adopt(table)
                trust_quotes = True
        return self._scan_with_second_thoughts(workers, reporter, trust_quotes)

    def _scan(
        self, workers: Workers, reporter: Reporter, trust_quotes: bool, is_strict: bool
    ) -> list[Evidence]:
        head = self._head(self._notation)
        scanner = self._scanner(head, self._notation)
        types = {
            at: it for at, name in enumerate(self._names) if (it := self._types.get(name, "text")) != "text"
        }
        is_untouched = not (types or scanner.cleanup) and self._notation.decimal == "."
        scanner = replace(
            scanner, types=types, form=LineForm.of(head, self._table.dialect) if is_untouched else None
        )

        survey = replace(Survey.empty(len(self._names)), examples=dict(head.examples))
        self._blocks.clear()
        self.rejected = []
        for block in workers.map(scanner.scan, self._table.records(chunk_bytes(len(self._names)))):
            if not self._table.source.is_settled and any(BAD_BYTE_HINT in it.cause for it in block.rejected):
                raise _NotUtf8
            if block.suspect_quotes and self._table.dialect.quoting and not trust_quotes:
                raise _SuspectQuotes
            if block.rejected and is_strict:
                raise block.rejected[0].error()
            self.rejected += (it.after(survey.rows) for it in block.rejected)
            survey.add(block.survey)
            self._blocks.append(block)
            reporter.advance(block.size)
        return survey.evidence()

    def _scanner(self, head: Survey, notation: Notation) -> BlockScanner:
        cleanup = Cleanup(bool(self._options.trim), items(self._options.na_values))
        surveyor = Surveyor.after(head, self.name, notation)
        return BlockScanner(self._table.dialect, self._table.source.encoding, self._names, surveyor, cleanup)

    def _head(self, notation: Notation) -> Survey:
        empty = Survey.empty(len(self._names))
        first = next(self._table.records(4 * HEAD_BYTES), None)
        return self._scanner(empty, notation).scan(first.between(0, 1000)).survey if first else empty

    def _note_guesses(self) -> None:
        options, table = self._options, self._table
        if table.source.encoding != UTF8 and not options.encoding:
            self.notes.append(Note.guess(f"reading the text as {table.source.encoding}", "--encoding"))
        self.notes += table.notes
        if not (table.dialect.quoting or table.dialect.aligned or options.quoting):
            self.notes.append(
                Note.guess("reading quotes as they stand, since they don't pair up in a line", "--quoting")
            )
        if self._notation.decimal == "," and not options.decimal:
            self.notes.append(Note.guess("reading commas in numbers as decimal marks", "--decimal"))
        if self._renamed:
            self.notes.append(Note(self._renamed))

    def _count_rows(self) -> None:
        """Lines that hold no value are rows of nulls inside a file, and not rows at its end."""
        starts = np.cumsum([0, *(block.rows for block in self._blocks)])
        empty = np.concatenate([starts[:0], *map(np.add, (it.empty_rows for it in self._blocks), starts)])
        lines = np.concatenate([starts[:0], *(block.empty_lines for block in self._blocks)])
        is_trailing = empty == np.arange(starts[-1] - len(empty), starts[-1])
        if self.rejected:
            is_trailing &= lines > self.rejected[-1].line
        trailing = int(np.count_nonzero(is_trailing))
        self.rows = int(starts[-1]) - trailing
        what = "blank line" if len(self._names) == 1 else "line of bare separators"
        plural = what.replace("line", "lines")
        if inside := len(empty) - trailing:
            self.notes.append(Note(f"reading {counted(inside, what, plural)} as null", lines[0]))
        if trailing:
            self.notes.append(Note(f"ignoring {counted(trailing, what, plural)} at the end", lines[inside]))

    def chunks(self, columns: Sequence[Column], last_pass: bool) -> Iterator[Chunk]:
        own = {column.name: (at, column) for at, column in enumerate(self.columns)}
        wanted = []
        for column in columns:
            position, found = own[column.name]
            spelling = Spelling(found.evidence.kinds, self._notation) if found.evidence else None
            wanted.append(Unparsed(position, column.type, spelling))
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
