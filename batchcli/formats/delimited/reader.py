"""Reads CSV, TSV and other delimited text.

The head of a file decides how it is read. If the rest proves that wrong, the file is scanned again.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain

import pyarrow as pa

from batchcli.core.budget import Budget
from batchcli.core.cell_kinds import Kind, Notation, TextDecoder, infer_type
from batchcli.core.cell_stats import ColumnStats, Profiler, TableStats
from batchcli.core.chunk import LazyChunk, Unparsed, clip_to_span
from batchcli.core.column import Column
from batchcli.core.context import Context
from batchcli.core.errors import InputError
from batchcli.core.forced_types import Cleanup, forced_column
from batchcli.core.messages import flag
from batchcli.core.options import split_commas
from batchcli.core.passes import section_bytes
from batchcli.formats import FORMATS
from batchcli.formats.delimited.detect import (
    confirms_decimal_mark,
    describe_ambiguous_commas,
    uses_other_decimal_mark,
)
from batchcli.formats.delimited.odd_rows import EmptyRows, OddRows, ends_with_sum
from batchcli.formats.delimited.scanner import (
    BlockScanner,
    DelimitedBlock,
    DelimitedContent,
    SplitCells,
    make_chunk,
)
from batchcli.formats.delimited.sections import Section, find_sections
from batchcli.formats.delimited.text_table import HEAD_BYTES, TextTable, find_table
from batchcli.formats.input_options import InputOptions
from batchcli.formats.reader import Note, Reader, forced_types, reserve_columns
from batchcli.formats.text.encodings import EncodedText, UnknownEncodingError
from batchcli.formats.text.scanning import BlockIndex, LazyBlock, TextScan

_DECIMAL_COMMA = Notation(",")
_HEAD_ROWS = 1000


class _SuspectQuotes(Exception):
    """The quotes of a TSV may be ordinary characters, though its head did not show that."""


class _SuspectBackslashes(Exception):
    """A bad record has \\" in it, so the file may escape its quotes with backslashes."""


class DelimitedFile(Reader):
    def __init__(self, format: str, source: EncodedText, options: InputOptions, context: Context) -> None:
        super().__init__(source.origin.name)
        self._options = options
        self._tuning = context.tuning
        self._usual_delimiter = self.usual_delimiter(format)
        self._notation = Notation(options.decimal or ".")
        self._has_tried_backslashes = False
        self._total_line = 0  # the line of a last row of totals that is skipped, or 0
        self._use_table(find_table(source, self._usual_delimiter, options, context.budget))

    def usual_delimiter(self, format: str) -> str:
        """Return the delimiter that is expected, and so needs no note."""
        return FORMATS[format].delimiter

    def _use_table(self, table: TextTable) -> None:
        """Read the file as this table from now on, with its dialect and its column names."""
        self.table = replace(table, dialect=replace(table.dialect, uses_kernel=self._tuning.fast_paths))
        self.format = "tsv" if table.dialect.delimiter == "\t" and not table.dialect.aligned else "csv"
        self._names, self._renaming_note = self.name_columns(table.names, self._options)
        self.names = self._names
        self._types = forced_types(self._names, self._options)

    def dialect(self) -> dict[str, object]:
        table = self.table
        if table.dialect.backslashes:
            quoting = "backslash"
        else:
            quoting = "standard" if table.dialect.quoting else "none"
        return {
            "encoding": table.source.encoding,
            "delimiter": "  " if table.dialect.aligned else table.dialect.delimiter,
            "quoting": quoting,
            "header": bool(table.header_line),
            "skip_rows": table.skipped_lines,
            "decimal": self._notation.decimal,
            "trim": table.dialect.padded or bool(self._options.trim),
        }

    @property
    def shares_its_scan(self) -> bool:
        source = self.table.source
        return source.is_seekable and source.size > 2 * self._tuning.chunk_size(len(self._names))

    def scan(self, context: Context) -> None:
        """Read the whole file to count its rows and infer its columns' types. A wrong guess costs another pass."""
        # In a comma-separated file, "1,5" is as likely a list as a number.
        guesses_decimal = self._options.decimal is None and self.table.dialect.delimiter != ","
        if guesses_decimal:
            stats = self._scan_with_fitting_decimal_mark(context)
        else:
            stats = self._scan_with_fitting_quoting(context)
        # --skip-rows 0 asks for every row, even a total.
        if self._options.skip_rows != 0 and self._last_row_has_total_label():
            # The columns need provisional types before they can be added up.
            self.columns = self._make_columns(stats, refusals={})
            if self._last_row_has_column_sum(context):
                # Scan again without that row, whose label may have made a column of numbers look like text.
                self._total_line = self.odd_rows.total_line
                stats = self._scan_with_fitting_quoting(context)

        refusals = {}
        if guesses_decimal:
            self.guessed_decimal = self.table.dialect.delimiter, self._notation.decimal
            if self._notation != _DECIMAL_COMMA:
                refusals = describe_ambiguous_commas(self._names, stats)
        self.columns = self._make_columns(stats, refusals)
        self._find_fillers()
        self._add_notes()

    def _scan_with_fitting_decimal_mark(self, context: Context) -> list[ColumnStats]:
        """Scan with the decimal mark that the first rows show, and scan again if only later rows show commas."""
        are_commas_likely = self.table.dialect.delimiter == ";"
        if self._head_has_decimal_commas(are_commas_likely, context.budget):
            self._notation = _DECIMAL_COMMA
        stats = self._scan_with_fitting_quoting(context)
        if self._notation == _DECIMAL_COMMA or confirms_decimal_mark(stats):
            return stats
        if uses_other_decimal_mark(stats, are_commas_likely):
            self._notation = _DECIMAL_COMMA
            stats = self._scan_with_fitting_quoting(context)
        return stats

    def _head_has_decimal_commas(self, are_commas_likely: bool, budget: Budget) -> bool:
        """Whether the first rows have numbers that need a decimal comma, and none that need a decimal point."""
        with_points = self._scan_head(self._notation, budget).stats()
        if not are_commas_likely and confirms_decimal_mark(with_points):
            return False
        if not uses_other_decimal_mark(with_points, are_commas_likely):
            return False
        with_commas = self._scan_head(_DECIMAL_COMMA, budget).stats()
        return not uses_other_decimal_mark(with_commas, is_likely=True)

    def _scan_with_fitting_quoting(self, context: Context) -> list[ColumnStats]:
        """Scan the file and return what each column holds, switching `self.table` to another quoting rule if needed.

        The rule was guessed from the head of the file. If a later record suggests another rule, the whole file is
        tried with that rule. If that fails, the scan starts again with the first rule, and ignores the same sign.
        """
        trust_quotes = self._options.quoting is not None
        while True:
            try:
                return self._scan_once(context, trust_quotes, is_strict=self._options.rejects is None)
            except _SuspectQuotes:
                trust_quotes = True
                suggested_quoting = "none"
            except _SuspectBackslashes:
                self._has_tried_backslashes = True
                suggested_quoting = "backslash"
            stats = self._try_switching_quoting(suggested_quoting, context)
            if stats is not None:
                return stats

    def _try_switching_quoting(self, quoting: str, context: Context) -> list[ColumnStats] | None:
        """Switch to this quoting rule and scan the file. If any record is then bad, switch back and return None."""
        previous_table = self.table
        try:
            self._use_table(self._find_table_with(quoting, context.budget))
            return self._scan_once(context, trust_quotes=True, is_strict=True)
        except UnknownEncodingError:
            # This is an InputError too, but the quoting rule is not its cause.
            raise
        except InputError:
            self._use_table(previous_table)
            return None

    def _find_table_with(self, quoting: str, budget: Budget) -> TextTable:
        """Return the table as it reads under the quoting rule "none" or "backslash"."""
        if quoting == "none":
            return replace(self.table, dialect=replace(self.table.dialect, quoting=False))
        options = replace(self._options, quoting=quoting)
        return find_table(self.table.source, self._usual_delimiter, options, budget)

    def _scan_once(self, context: Context, trust_quotes: bool, is_strict: bool) -> list[ColumnStats]:
        """Scan the whole file in the present dialect and notation, and return what each column holds."""
        table = self.table
        width = len(self._names)
        block_size = context.chunk_size(width)
        head = self._scan_head(self._notation, context.budget)
        self.scanner = replace(self._make_scanner(head, self._notation), types=self._parsed_types())
        read_all = partial(table.records, block_size)
        self._block_index = BlockIndex(table.source, table.dialect, width, read_all, self.scanner.parse_again)
        if table.source.origin.size > context.budget.kept_room:
            context.budget.forget()

        stats = replace(TableStats.empty(width), examples=dict(head.examples))
        self._empty_rows = EmptyRows(width)
        self.odd_rows = OddRows()
        scan = TextScan(self._block_index, is_strict, keeps_content=not context.cluster)
        blocks = self._watch_quotes(self._scan_blocks(block_size, context, is_strict), trust_quotes)
        for block in scan.run(blocks, context):
            self._hold_cells(block, context.budget)
            stats.add(block.stats)
            self._empty_rows.add(block.extent.rows, block.empty_rows, block.empty_lines, block.rejected)
            self.odd_rows.add(block.odd_lines)
        self.rows = scan.rows - self._empty_rows.trailing_count
        self.rejected = scan.rejected
        self.blank_lines = scan.blank_lines
        return stats.stats()

    def _parsed_types(self) -> dict[int, str]:
        """Return the types that --types gives, by position. Text is left out, since it needs no parsing."""
        parsed = {name: type for name, type in self._types.items() if type != "text"}
        return {position: parsed[name] for position, name in enumerate(self._names) if name in parsed}

    def _scan_blocks(self, block_size: int, context: Context, is_strict: bool) -> Iterator[DelimitedBlock]:
        """Scan the blocks on threads, or in sections on the cluster, and return them in order."""
        table = self.table
        if not (context.cluster and table.source.is_seekable):
            blocks = table.records(block_size, context.budget)
            return context.map(self.scanner.scan, blocks, lambda records: records.size)
        section_size = max(block_size, section_bytes(table.source.size, context))
        sections = find_sections(table, section_size, block_size, context)
        task = partial(_scan_section, table, self.scanner, block_size, is_strict)
        return chain.from_iterable(context.spread(task, sections))

    def _watch_quotes(self, blocks: Iterable[DelimitedBlock], trust_quotes: bool) -> Iterator[DelimitedBlock]:
        """Pass the blocks on, but stop the scan at a block that suggests another rule for quotes."""
        for block in blocks:
            if self.table.dialect.quoting:
                if block.has_suspect_quotes and not trust_quotes:
                    raise _SuspectQuotes
                may_try_backslashes = self._options.quoting is None and not self._has_tried_backslashes
                if may_try_backslashes and any('\\"' in bad.record for bad in block.rejected):
                    raise _SuspectBackslashes
            yield block

    def _make_scanner(self, head: TableStats, notation: Notation) -> BlockScanner:
        return BlockScanner(
            dialect=self.table.dialect,
            encoding=self.table.source.encoding,
            names=self._names,
            profiler=Profiler.after(head, self.name, notation),
            cleanup=Cleanup(bool(self._options.trim), split_commas(self._options.na_values)),
            header=self.table.header,
            skips_repeated_header=self.table.skips_repeated_header,
            total_line=self._total_line,
        )

    def _scan_head(self, notation: Notation, budget: Budget) -> TableStats:
        """Return what the columns hold in the first rows, if numbers are read in this notation."""
        no_stats = TableStats.empty(len(self._names))
        first = next(self.table.records(4 * HEAD_BYTES, budget), None)
        if not first:
            return no_stats
        block = self._make_scanner(no_stats, notation).scan(first.slice(0, _HEAD_ROWS))
        self._hold_cells(block, budget)
        return block.stats

    def _hold_cells(self, block: DelimitedBlock, budget: Budget) -> None:
        """Reserve memory for a block that was split into an array for each column, which takes far more room."""
        if isinstance(block.content, SplitCells):
            reserve_columns(self.name, len(block.content.arrays), budget, kept=3000, at_work=4000)

    def _last_row_has_total_label(self) -> bool:
        """Whether the file's last record is a row with a label such as "Total"."""
        total_line = self.odd_rows.total_line
        return bool(total_line) and all(bad_record.fault.line < total_line for bad_record in self.rejected)

    def _last_row_has_column_sum(self, context: Context) -> bool:
        """Whether, in some numeric column, the last row holds the sum of the rows above. This reads the rows again."""
        numeric_columns = [column for column in self.columns if column.type in (pa.int64(), pa.float64())]
        chunks = self.chunks(numeric_columns, range(self.rows), context)
        return bool(numeric_columns) and ends_with_sum(chunk.load().values() for chunk in chunks)

    def _make_columns(self, stats: Sequence[ColumnStats], refusals: Mapping[str, str]) -> list[Column]:
        """Give each column its type. `refusals` has the error to raise for a column if it is used."""
        columns = []
        for name, column_stats in zip(self._names, stats, strict=True):
            forced_type = self._types.get(name)
            if forced_type:
                column = forced_column(name, forced_type)
            else:
                column = Column(pa.field(name, infer_type(column_stats.kinds)))
            stays_text = forced_type == "text" or column.written_as
            column = replace(
                column,
                stats=self.odd_rows.mark_explained(column_stats) if forced_type in (None, "text") else None,
                refusal=None if stays_text else refusals.get(name),
                has_long_floats=bool(column_stats.kinds & Kind.LONG) and not forced_type,
            )
            columns.append(column)
        return columns

    def _find_fillers(self) -> None:
        """Find the unnamed, empty columns at the right edge, which trailing separators make."""
        for position in range(len(self.columns) - 1, 0, -1):
            if self.table.names[position].strip() or self.columns[position].type != pa.null():
                return
            self.fillers.add(self._names[position])

    def _add_notes(self) -> None:
        """Add a note for the user on each guess that the scan made, and on the lines that it skipped."""
        options = self._options
        dialect = self.table.dialect
        self.notes += self.table.notes
        if not (dialect.quoting or dialect.aligned or options.quoting):
            what = "reading quotes as ordinary characters, since they don't pair up within a line"
            self.notes.append(Note.guess(what, flag("--quoting")))
        if dialect.backslashes and not options.quoting:
            self.notes.append(Note.guess('reading \\" within quotes as a quote', flag("--quoting")))
        if self._notation.decimal == "," and not options.decimal:
            self.notes.append(Note.guess("reading commas in numbers as decimal marks", flag("--decimal")))
        if self._renaming_note:
            self.notes.append(Note(self._renaming_note))
        self.notes += self._empty_rows.notes()
        self.notes += self.blank_lines.notes()
        self.notes += self.odd_rows.notes(self.table.skips_repeated_header, bool(self._total_line))

    def block_sizes(self) -> Iterator[tuple[int, int]]:
        return self._block_index.block_sizes(self.rows)

    def chunks(self, columns: Sequence[Column], span: range, context: Context) -> Iterator[LazyChunk]:
        """Return a lazy chunk of these columns for each block of the file that has rows in `span`."""
        position_of = {column.name: position for position, column in enumerate(self.columns)}
        unparsed_columns = []
        for column in columns:
            position = position_of[column.name]
            stats = self.columns[position].stats
            decoder = TextDecoder(stats.kinds, self._notation) if stats else None
            unparsed_columns.append(Unparsed(position, column.type, decoder))

        def make_lazy_chunk(block: LazyBlock[DelimitedContent]) -> LazyChunk:
            rows = block.extent.rows
            return LazyChunk(
                rows, block.extent.size, lambda: make_chunk(block.load(), rows, unparsed_columns)
            )

        blocks = self._block_index.blocks(span, context.budget)
        return clip_to_span(span, ((block.first_row, make_lazy_chunk(block)) for block in blocks))


def _scan_section(
    table: TextTable,
    scanner: BlockScanner,
    block_size: int,
    is_strict: bool,
    section: Section,
    context: Context,
) -> list[DelimitedBlock]:
    """Scan a section on a cluster's worker. The blocks come back without their rows."""
    blocks = []
    for records in section.records(table, block_size, context):
        blocks.append(replace(scanner.scan(records), content=SplitCells([])))
        if is_strict and blocks[-1].rejected:
            break
    return blocks
