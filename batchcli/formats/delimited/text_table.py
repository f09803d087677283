"""Finds the table in a delimited file: where it starts, how it is written, and what its columns are called."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from batchcli.core import text
from batchcli.core.budget import Budget
from batchcli.core.errors import InputError, OptionError
from batchcli.core.messages import counted, flag, quoted
from batchcli.core.options import split_commas
from batchcli.core.record import record
from batchcli.formats.delimited.detect import detect_dialect
from batchcli.formats.delimited.header import Header, SampleRow, Verdict, guess_shape, sample_rows
from batchcli.formats.input_options import InputOptions
from batchcli.formats.reader import Note, reserve_columns
from batchcli.formats.text.chunker import read_records
from batchcli.formats.text.encodings import EncodedText, require_decodable
from batchcli.formats.text.records import LINES, Dialect, Records

HEAD_BYTES = 1 << 16
_LONGEST_SAMPLE = 4 << 20
_ENOUGH_LINES = 30
_DELIMITER_WORDS = {"\t": "tabs", " ": "whitespace", ";": "semicolons", "|": "pipes", ",": "commas"}
# Excel's way of naming the delimiter, on a line above the table.
_SEP_LINE = rb'(?i)"?sep=([ -!#-~\t])"?[,;]*(?:\r\n?|\n|$)'


@record
class TextTable:
    """The place, dialect and header of the table in a delimited file."""

    source: EncodedText
    dialect: Dialect
    skipped_lines: int
    skipped_bytes: int
    header_line: int = 0  # 0 where there is no header
    header: bytes = b""  # as it is written
    names: tuple[str, ...] = ()  # as they are written: some may be empty or repeated
    notes: tuple[Note, ...] = ()
    skips_repeated_header: bool = False  # whether a later line that equals the header can't be a row

    def records(self, block_size: int, budget: Budget | None = None) -> Iterator[Records]:
        """Return the blocks of records that follow the header."""
        return self.skip_header(
            self.records_from(self.skipped_bytes, self.skipped_lines + 1, block_size, budget)
        )

    def records_from(
        self, offset: int, line: int, block_size: int, budget: Budget | None
    ) -> Iterator[Records]:
        """Yield blocks of records, from the record that starts at a byte `offset` and on `line`."""
        name = self.source.origin.name
        width = len(self.names) or None
        with self.source.open(offset) as stream:
            yield from read_records(stream, name, self.dialect, block_size, line, width, offset, budget)

    def skip_header(self, blocks: Iterable[Records]) -> Iterator[Records]:
        """Yield the blocks without the header, and without anything above it."""
        for records in blocks:
            if records.lines[-1] > self.header_line:
                yield records.slice(int(np.searchsorted(records.lines, self.header_line, side="right")))


def find_table(source: EncodedText, usual: str, options: InputOptions, budget: Budget) -> TextTable:
    """Detect what the options leave open. `usual` is the delimiter that the name suggests, which needs no note."""
    notes = []
    skipped_lines = options.skip_rows or 0
    sample, is_whole = _read_sample(source, _measure_lines(source, skipped_lines), options.comment)
    if sep_line := re.match(_SEP_LINE, sample):
        options = replace(options, delimiter=options.delimiter or sep_line[1].decode())
        what = f"taking the delimiter {quoted(options.delimiter)} from the sep= line"
        notes.append(Note.guess(what, flag("--delimiter")))
        sample = sample[sep_line.end() :]
        skipped_lines += 1
    dialect, title_lines = detect_dialect(sample, is_whole, usual, options)
    notes += _dialect_notes(dialect, sample, usual, options)
    if title_lines:
        notes.append(
            Note.guess(f"skipping {counted(title_lines, 'line')} above the table", flag("--skip-rows"))
        )
    skipped_lines += title_lines
    table = TextTable(
        source, dialect, skipped_lines, _measure_lines(source, skipped_lines), notes=tuple(notes)
    )
    return _read_header(table, options, budget)


def _read_sample(source: EncodedText, skip_bytes: int, comment: str | None) -> tuple[bytes, bool]:
    """Return enough of the text from `skip_bytes` to detect its dialect, and whether that is all of it."""
    size = HEAD_BYTES
    while True:
        sample = source.head(size, skip_bytes)
        is_whole = len(sample) < size
        line_count = max(sample.count(b"\r"), sample.count(b"\n"))
        if comment:
            line_count -= sample.count(f"\n{comment}".encode())
        if is_whole or size >= _LONGEST_SAMPLE or line_count >= _ENOUGH_LINES:
            return sample, is_whole
        size *= 8


def _measure_lines(source: EncodedText, line_count: int) -> int:
    """Return the number of bytes in the first lines. Quotes are ignored, since those of titles need not pair up."""
    if not line_count:
        return 0
    size = 0
    with source.open() as stream:
        for records in read_records(stream, source.origin.name, LINES, HEAD_BYTES):
            size += len(text.bytes_of(records.text[:line_count]))
            line_count -= len(records)
            if line_count <= 0:
                break
    return size


def _dialect_notes(dialect: Dialect, sample: bytes, usual: str, options: InputOptions) -> list[Note]:
    """Return notes for the user on a delimiter or padding that was detected and that they may not expect."""
    notes = []
    is_unusual = dialect.delimiter != usual and dialect.delimiter.encode() in sample
    if dialect.aligned:
        notes.append(Note.guess("reading cells as separated by two or more spaces", flag("--delimiter")))
    elif is_unusual and not options.delimiter_character:
        word = _DELIMITER_WORDS.get(dialect.delimiter, dialect.delimiter)
        notes.append(Note.guess(f"reading cells as separated by {word}", flag("--delimiter")))
    if dialect.padded and not options.trim:
        notes.append(Note(f"ignoring the spaces that pad every cell; {flag('--no-trim')} keeps them"))
    return notes


def _read_header(table: TextTable, options: InputOptions, budget: Budget) -> TextTable:
    """Decide whether the first row is a header, and return the table with its columns' names."""
    file_name = table.source.origin.name
    first_record, rows = _read_first_rows(table, budget)
    header = Header.of(rows)
    has_header = options.header
    if has_header is None:
        has_header = _detect_header(header, file_name, rows[0].line, options)
    notes = _header_notes(header, has_header, file_name, options)
    table = replace(table, notes=(*table.notes, *notes))
    if not has_header:
        return replace(table, names=_apply_names([""] * len(rows[0].cells), rows, file_name, options))

    require_decodable(table.source, first_record.bytes_at(0), int(first_record.lines[0]))
    if fault := first_record.faults.get(0):
        raise InputError(f"{file_name}, line {fault.line}: {fault.cause}", fault.way_out)
    # A later line that equals the header is skipped only if it can hardly be a row. It could be one if the header is
    # numbers or a single word, or if the table is all text and needed --header.
    verdict = header.verdict
    is_guessed_among_text = verdict is Verdict.NO_SIGN and options.header is None
    skips_repeats = verdict is Verdict.WORDS_ABOVE_VALUES or (is_guessed_among_text and len(header.names) > 1)
    return replace(
        table,
        header_line=rows[0].line,
        header=first_record.bytes_at(0),
        names=_apply_names(header.names, rows, file_name, options),
        skips_repeated_header=skips_repeats,
    )


def _read_first_rows(table: TextTable, budget: Budget) -> tuple[Records, list[SampleRow]]:
    """Return the first record that is neither blank nor a comment, and a sample of rows that starts with it."""
    file_name = table.source.origin.name
    dialect = table.dialect
    first_record = None
    rows: list[SampleRow] = []
    for records in table.records(HEAD_BYTES, budget):
        if first_record is None:
            records = records.drop_comments(dialect)
            records = records.select(~records.are_blank(dialect))
            if not len(records):
                continue
            first_record = records.slice(0, 1)
            reserve_columns(file_name, int(first_record.tidy(dialect).count_cells(dialect)[0]), budget)
        elif records.size > _LONGEST_SAMPLE:
            break
        rows += sample_rows(records, dialect)
        if len(rows) >= _ENOUGH_LINES or sum(len(row.text) for row in rows) > _LONGEST_SAMPLE:
            break
    if first_record is None:
        where = " after the skipped lines" if table.skipped_lines else ""
        raise InputError(f"{file_name}: the input is empty{where}; it needs at least a header")
    return first_record, rows


def _detect_header(header: Header, file_name: str, line: int, options: InputOptions) -> bool:
    """Whether the first row is a header, where no option says so."""
    given_names = split_commas(options.names)
    if header.names == given_names or header.verdict.is_clear_header:
        return True
    if header.verdict is Verdict.DATA or given_names:
        return False
    if options.names_any_of(header.names):
        return True
    if _is_list_in_txt(header, file_name):
        return header.is_word_above_sentences
    if cell := header.find_name_like_its_cells():
        raise InputError(
            f"{file_name}, line {line}: {quoted(cell)} reads like the cells below it, so this line could be "
            "a header or a row",
            f"pass {flag('--header')} or {flag('--no-header')}",
        )
    return True


def _is_list_in_txt(header: Header, file_name: str) -> bool:
    """Whether the file is a .txt of one column, compressed or not. Such a file seldom has a header."""
    return len(header.names) == 1 and bool(re.search(r"(?i)\.txt(?:\.\w+)?$", file_name))


def _header_notes(header: Header, has_header: bool, file_name: str, options: InputOptions) -> list[Note]:
    """Return notes for the user on whatever was guessed about the header, each with the option that overrides it."""
    notes = []
    if has_header and header.has_row_names:
        what = "the header is one name short, as R writes it: the row names are column_0"
        notes.append(Note.guess(what, flag("--names")))
    if options.header is not None:
        return notes
    given_names = split_commas(options.names)
    is_clear = header.verdict.is_clear_header
    if given_names:
        if has_header and header.names != given_names:
            message = f"{flag('--names')} replaces the header; {flag('--no-header')} reads that line as a row"
            notes.append(Note(message))
    elif not has_header:
        what = "the first row looks like data, so the columns are column_0, ..."
        notes.append(Note.guess(what, f"{flag('--header')} or {flag('--names')}"))
    elif header.looks_like_content and (not is_clear or "number" in map(guess_shape, header.names)):
        what = "taking the first row as the header, though it could be data"
        notes.append(Note.guess(what, flag("--no-header")))
    elif _is_list_in_txt(header, file_name) and not (is_clear or options.names_any_of(header.names)):
        notes.append(Note.guess("taking the first line as the header", flag("--input-format lines")))
    return notes


def _apply_names(
    written: list[str], rows: list[SampleRow], file_name: str, options: InputOptions
) -> tuple[str, ...]:
    """Return the names of --names, or else the written ones. Trailing separators need no names."""
    given = split_commas(options.names)
    if not given:
        return tuple(written)
    full_rows = (row.cells for row in rows[1:] if len(row.cells) == len(written))
    has_unnamed_values = any(any(cells[len(given) :]) for cells in full_rows)
    if len(given) > len(written) or has_unnamed_values:
        raise OptionError(
            f"{flag('--names')} gives {counted(len(given), 'name')}, "
            f"but {file_name} has {counted(len(written), 'column')}"
        )
    return (*given, *[""] * (len(written) - len(given)))
