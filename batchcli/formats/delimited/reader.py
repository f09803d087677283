"""Reads CSV, TSV and their kin.

The head of a file decides how it is read. If the rest proves that wrong, the file is scanned again.
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING

import pyarrow as pa

from batchcli.core.budget import Budget
from batchcli.core.cell_kinds import Kind, Notation, TextDecoder, infer_type
from batchcli.core.cell_stats import ColumnStats, Profiler, TableStats
from batchcli.core.chunk import Chunk, LazyChunk, Unparsed, clip_to_span
from batchcli.core.column import Column
from batchcli.core.context import Context
from batchcli.core.errors import InputError
from batchcli.core.forced_types import Cleanup, forced_column
from batchcli.core.messages import flag
from batchcli.core.notes import Reporter
from batchcli.core.options import split_commas
from batchcli.core.passes import section_bytes
from batchcli.formats.delimited import DELIMITERS
from batchcli.formats.delimited.decimal_mark import ambiguity, wants_other_mark
from batchcli.formats.delimited.empty_rows import EmptyRows
from batchcli.formats.delimited.odd_rows import OddRows, ends_with_sum
from batchcli.formats.delimited.scanner import BlockScanner, Content, ScannedBlock
from batchcli.formats.delimited.sections import Section, find_sections
from batchcli.formats.delimited.text_table import HEAD_BYTES, TextTable, find_table
from batchcli.formats.fast.delimited_rows import DelimitedRows
from batchcli.formats.input_options import InputOptions
from batchcli.formats.reader import BlankLines, Note, Reader, forced_types, hold_columns
from batchcli.formats.text.encodings import EncodedText
from batchcli.formats.text.extents import Extent, Rereader
from batchcli.formats.text.rejects import check_rejected, held
from batchcli.formats.text.validation import UnknownEncodingError

if TYPE_CHECKING:
    from batchcli.formats.text.stream_parser import StreamParser


class _SuspectQuotes(Exception):
    """A TSV's quotes may be literal, though its head did not show that."""


class _SuspectBackslashes(Exception):
    """A bad record has \\" in it."""


class DelimitedFile(Reader):
    usual_delimiter: str | None = None  # by default, the one that the format's name stands for

    def __init__(self, format: str, source: EncodedText, options: InputOptions, context: Context) -> None:
        super().__init__(source.origin.name)
        self._options, self._tuning = options, context.tuning
        self._usual = self.usual_delimiter or DELIMITERS.get(format, ",")
        self._notation = Notation(options.decimal or ".")
        self._may_have_backslashes = options.quoting is None
        self._total_line = 0
        self._adopt(find_table(source, self._usual, options, context.budget))

    def _adopt(self, table: TextTable) -> None:
        self.table = replace(table, dialect=replace(table.dialect, uses_kernel=self._tuning.fast_paths))
        self.format = "tsv" if table.dialect.delimiter == "\t" and not table.dialect.aligned else "csv"
        self._names, self._renamed = self.name_columns(table.names, self._options)
        self.names = self._names
        self._types = forced_types(self._names, self._options)

    def dialect(self) -> dict[str, object]:
        table = self.table
        return {
            "encoding": table.source.encoding,
            "delimiter": "  " if table.dialect.aligned else table.dialect.delimiter,
            "quoting": "backslash"
            if table.dialect.backslashes
            else "standard"
            if table.dialect.quoting
            else "none",
            "header": bool(table.header_line),
            "skip_rows": table.skipped_lines,
            "decimal": self._notation.decimal,
            "trim": table.dialect.padded or bool(self._options.trim),
        }

    def scan(self, context: Context) -> None:
        # In a comma-separated file, "1,5" is as likely a list as a number.
        guess_decimal = self._options.decimal is None and self.table.dialect.delimiter != ","
        comma, is_usual = Notation(","), self.table.dialect.delimiter == ";"
        if guess_decimal and wants_other_mark(
            self._head(self._notation, context.budget).stats(), is_usual, unopposed=not is_usual
        ):
            self._notation = (
                self._notation if wants_other_mark(self._head(comma, context.budget).stats(), True) else comma
            )
        stats = self._scan_with_fitting_quoting(context)
        if guess_decimal and self._notation != comma and wants_other_mark(stats, is_usual, unopposed=True):
            self._notation = comma
            stats = self._scan_with_fitting_quoting(context)

        if self._ends_with_total(stats, context):
            self._total_line = self.odd_rows.total_line
            stats = self._scan_with_fitting_quoting(context)

        if guess_decimal:
            self.guessed_decimal = self.table.dialect.delimiter, self._notation.decimal
        self._note_guesses()
        self.notes += self._empty.notes() + self.blank_lines.notes()
        self.notes += self.odd_rows.notes(self.table.skips_repeated_header, bool(self._total_line))
        refusals = ambiguity(self._names, stats) if guess_decimal and self._notation != comma else {}
        self.columns = self._make_columns(stats, refusals)
        for at in range(len(self.columns) - 1, 0, -1):
            if self.table.names[at].strip() or self.columns[at].type != pa.null():
                break
            self.fillers.add(self._names[at])

    def _make_columns(self, stats: Sequence[ColumnStats], refusals: Mapping[str, str]) -> list[Column]:
        columns = []
        for name, found in zip(self._names, stats, strict=True):
            forced = self._types.get(name)
            column = (
                forced_column(name, forced) if forced else Column(pa.field(name, infer_type(found.kinds)))
            )
            refusal = None if forced == "text" or column.written_as else refusals.get(name)
            kept = None if forced and forced != "text" else self.odd_rows.explaining(found)
            has_long_floats = bool(found.kinds & Kind.LONG) and not forced
            columns.append(replace(column, stats=kept, refusal=refusal, has_long_floats=has_long_floats))
        return columns

    def _ends_with_total(self, stats: Sequence[ColumnStats], context: Context) -> bool:
        """Whether the last row is labelled as a total, and has the sum of some column."""
        total_line = self.odd_rows.total_line
        if not total_line or any(bad_record.fault.line >= total_line for bad_record in self.rejected):
            return False
        self.columns = self._make_columns(stats, {})
        numbers = [column for column in self.columns if column.type in (pa.int64(), pa.float64())]
        chunks = self.chunks(numbers, range(self.rows), context)
        return bool(numbers) and ends_with_sum(chunk.load().values() for chunk in chunks)

    def _scan_with_fitting_quoting(self, context: Context, trust_quotes: bool = False) -> list[ColumnStats]:
        """Scan the file. If a late record does not fit the detected quoting, try the rule that it suggests."""
        table = self.table
        trust_quotes = trust_quotes or self._options.quoting is not None
        try:
            return self._scan(context, trust_quotes, is_strict=self._options.rejects is None)
        except _SuspectQuotes:
            trust_quotes = True
            other_quoting = "none"
        except _SuspectBackslashes:
            self._may_have_backslashes = False
            other_quoting = "backslash"
        try:
            self._adopt(self._find_table_with(other_quoting, context.budget))
            return self._scan(context, trust_quotes=True, is_strict=True)
        except UnknownEncodingError:
            raise
        except InputError:
            self._adopt(table)
        return self._scan_with_fitting_quoting(context, trust_quotes)

    def _find_table_with(self, quoting: str, budget: Budget) -> TextTable:
        if quoting == "none":
            return replace(self.table, dialect=replace(self.table.dialect, quoting=False))
        return find_table(self.table.source, self._usual, replace(self._options, quoting=quoting), budget)

    def _scan(self, context: Context, trust_quotes: bool, is_strict: bool) -> list[ColumnStats]:
        head = self._head(self._notation, context.budget)
        scanner = self._scanner(head, self._notation)
        types = {
            at: it for at, name in enumerate(self._names) if (it := self._types.get(name, "text")) != "text"
        }
        scanner = replace(scanner, types=types)

        profile = replace(TableStats.empty(len(self._names)), examples=dict(head.examples))
        self.scanner, self.rejected, self._empty = scanner, [], EmptyRows(len(self._names))
        self.odd_rows = OddRows()
        self.blank_lines = BlankLines()
        budget, key, extents = context.budget, os.urandom(8), list[Extent]()
        size = context.chunk_size(len(self._names))
        may_have_backslashes = self._may_have_backslashes and self.table.dialect.quoting
        if self.table.source.origin.size > budget.kept_room:
            budget.forget()
        for block in self._blocks(size, context, is_strict):
            if block.suspect_quotes and self.table.dialect.quoting and not trust_quotes:
                raise _SuspectQuotes
            if may_have_backslashes and any('\\"' in it.record for it in block.rejected):
                raise _SuspectBackslashes
            check_rejected(self.table.source, block.rejected, is_strict)
            self._hold_cells(block, budget)
            self.rejected += (it.after(profile.rows) for it in held(block.rejected, budget))
            profile.add(block.profile)
            self._empty.add(block)
            self.odd_rows.add(block.odd)
            self.blank_lines.add(block.blank_lines, block.outer_lines)
            if not context.cluster:
                budget.keep((key, len(extents)), block.content, block.held_bytes)
            extents.append(block.extent)
            context.advance(block.extent.size)
        self.rows, table = profile.rows - self._empty.trailing, self.table
        self._rereader = Rereader(
            table.source,
            table.dialect,
            len(self._names),
            extents,
            key,
            partial(table.records, size),
            scanner.again,
        )
        return profile.stats()

    @property
    def shares_its_scan(self) -> bool:
        return self.table.source.is_seekable and self.table.source.size > 2 * self._tuning.chunk_size(
            len(self._names)
        )

    def _blocks(self, size: int, context: Context, is_strict: bool) -> Iterator[ScannedBlock]:
        table = self.table
        if not (context.cluster and table.source.is_seekable):
            return context.map(self.scanner.scan, table.records(size, context.budget), lambda it: it.size)
        sections = find_sections(table, max(size, section_bytes(table.source.size, context)), size, context)
        task = partial(_scan_section, table, self.scanner, size, is_strict)
        return chain.from_iterable(context.spread(task, sections))

    def _scanner(self, head: TableStats, notation: Notation) -> BlockScanner:
        cleanup = Cleanup(bool(self._options.trim), split_commas(self._options.na_values))
        profiler = Profiler.after(head, self.name, notation)
        table = self.table
        return BlockScanner(
            table.dialect,
            table.source.encoding,
            self._names,
            profiler,
            cleanup,
            table.header,
            table.skips_repeated_header,
            self._total_line,
        )

    def _head(self, notation: Notation, budget: Budget) -> TableStats:
        empty = TableStats.empty(len(self._names))
        first = next(self.table.records(4 * HEAD_BYTES, budget), None)
        if not first:
            return empty
        block = self._scanner(empty, notation).scan(first.between(0, 1000))
        self._hold_cells(block, budget)
        return block.profile

    def _hold_cells(self, block: ScannedBlock, budget: Budget) -> None:
        """A block that the kernel did not take is an array for each column, which takes far more room."""
        if isinstance(block.content, list):
            hold_columns(self.name, len(block.content), budget, kept=3000, at_work=4000)

    def _note_guesses(self) -> None:
        options, table = self._options, self.table
        self.notes += table.notes
        if not (table.dialect.quoting or table.dialect.aligned or options.quoting):
            self.notes.append(
                Note.guess(
                    "reading quotes as they stand, since they don't pair up in a line", flag("--quoting")
                )
            )
        if table.dialect.backslashes and not options.quoting:
            self.notes.append(Note.guess('reading \\" within quotes as a quote', flag("--quoting")))
        if self._notation.decimal == "," and not options.decimal:
            self.notes.append(Note.guess("reading commas in numbers as decimal marks", flag("--decimal")))
        if self._renamed:
            self.notes.append(Note(self._renamed))

    def stream_parser(self, columns: Sequence[Column], reporter: Reporter) -> "StreamParser":
        from batchcli.formats.delimited.stream import DelimitedStreamParser

        return DelimitedStreamParser(self, columns, reporter)

    def block_sizes(self) -> Iterator[tuple[int, int]]:
        return self._rereader.block_sizes(self.rows)

    def chunks(self, columns: Sequence[Column], span: range, context: Context) -> Iterator[LazyChunk]:
        own = {column.name: (at, column) for at, column in enumerate(self.columns)}
        wanted = []
        for column in columns:
            position, found = own[column.name]
            decoder = TextDecoder(found.stats.kinds, self._notation) if found.stats else None
            wanted.append(Unparsed(position, column.type, decoder))

        def lazy(extent: Extent, load: Callable[[], Content]) -> LazyChunk:
            return LazyChunk(extent.rows, extent.size, lambda: as_chunk(load(), extent.rows, wanted))

        blocks = self._rereader.blocks(span, context.budget)
        return clip_to_span(span, ((start, lazy(extent, load)) for start, extent, load in blocks))


def as_chunk(content: Content, rows: int, wanted: Sequence[Unparsed]) -> Chunk:
    if isinstance(content, DelimitedRows):
        return Chunk(rows, wanted, content)
    return Chunk(rows, [it.holding(content[it.position]) for it in wanted])


def _scan_section(
    table: TextTable, scanner: BlockScanner, size: int, is_strict: bool, section: Section, context: Context
) -> list[ScannedBlock]:
    """What the scan found, without the rows."""
    blocks = []
    for records in section.records(table, size, context):
        blocks.append(replace(scanner.scan(records), content=[]))
        if is_strict and blocks[-1].rejected:
            break
    return blocks
