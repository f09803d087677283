"""Where a delimited file's table starts, how it is written, and what its columns are called."""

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
from batchcli.formats.delimited.detect import detect
from batchcli.formats.delimited.header import Header, Verdict, shape_of
from batchcli.formats.delimited.sample import Row, sample_rows
from batchcli.formats.input_options import InputOptions
from batchcli.formats.reader import Note, hold_columns
from batchcli.formats.text.chunker import read_records
from batchcli.formats.text.dialect import LINES, Dialect
from batchcli.formats.text.encodings import EncodedText
from batchcli.formats.text.records import Records
from batchcli.formats.text.validation import require_decodable

HEAD_BYTES = 1 << 16
_LONGEST_SAMPLE = 4 << 20
_ENOUGH_LINES = 30
_DELIMITER_WORDS = {"\t": "tabs", " ": "whitespace", ";": "semicolons", "|": "pipes", ",": "commas"}


@record
class TextTable:
    source: EncodedText
    dialect: Dialect
    skipped_lines: int
    skipped_bytes: int
    header_line: int = 0  # 0 where there is none
    header: bytes = b""  # as written
    names: tuple[str, ...] = ()  # as written: some may be empty or repeated
    notes: tuple[Note, ...] = ()
    skips_repeated_header: bool = False  # whether a later line that equals the header can't be a row

    def records(
        self, block_size: int, budget: Budget | None = None, start: tuple[int, int] | None = None
    ) -> Iterator[Records]:
        """The records after the header, or from the one at an offset and line."""
        offset, line = start or (self.skipped_bytes, self.skipped_lines + 1)
        name, width = self.source.origin.name, len(self.names) or None
        with self.source.open(offset) as stream:
            blocks = read_records(stream, name, self.dialect, block_size, line, width, offset, budget)
            yield from blocks if start else self.after_header(blocks)

    def after_header(self, blocks: Iterable[Records]) -> Iterator[Records]:
        for records in blocks:
            if records.lines[-1] > self.header_line:
                yield records.between(int(np.searchsorted(records.lines, self.header_line, side="right")))


def find_table(source: EncodedText, usual: str, options: InputOptions, budget: Budget) -> TextTable:
    """`usual` is the delimiter that the file's name suggests, and that needs no note."""
    notes = []
    skipped = options.skip_rows or 0
    sample, is_whole = _sample(source, _bytes_in_lines(source, skipped), options.comment)
    # Excel's way of naming the delimiter.
    if named := re.match(rb'"?sep=([ -!#-~\t])"?[,;]*(?:\r\n?|\n|$)', sample, re.IGNORECASE):
        options = replace(options, delimiter=options.delimiter or named[1].decode())
        notes.append(
            Note.guess(
                f"taking the delimiter {quoted(options.delimiter)} from the sep= line", flag("--delimiter")
            )
        )
        sample, skipped = sample[named.end() :], skipped + 1
    dialect, titles = detect(sample, is_whole, usual, options)

    if dialect.aligned:
        notes.append(Note.guess("reading cells as separated by two or more spaces", flag("--delimiter")))
    elif (
        dialect.delimiter != usual
        and not options.delimiter_character
        and dialect.delimiter.encode() in sample
    ):
        notes.append(
            Note.guess(
                f"reading cells as separated by {_DELIMITER_WORDS.get(dialect.delimiter, dialect.delimiter)}",
                flag("--delimiter"),
            )
        )
    if dialect.padded and not options.trim:
        notes.append(Note(f"ignoring the spaces that pad every cell; {flag('--no-trim')} keeps them"))
    if titles:
        notes.append(Note.guess(f"skipping {counted(titles, 'line')} above the table", flag("--skip-rows")))
    skipped += titles
    table = TextTable(source, dialect, skipped, _bytes_in_lines(source, skipped), notes=tuple(notes))
    return _with_names(table, options, budget)


def _sample(source: EncodedText, skip_bytes: int, comment: str | None) -> tuple[bytes, bool]:
    size = HEAD_BYTES
    while True:
        sample = source.head(size, skip_bytes)
        lines = max(map(sample.count, b"\r\n")) - (sample.count(f"\n{comment}".encode()) if comment else 0)
        if len(sample) < size or size >= _LONGEST_SAMPLE or lines >= _ENOUGH_LINES:
            return sample, len(sample) < size
        size *= 8


def _bytes_in_lines(source: EncodedText, lines: int) -> int:
    """Title lines are counted as they stand, since their quotes need not pair up."""
    size = 0
    if lines:
        with source.open() as stream:
            for records in read_records(stream, source.origin.name, LINES, HEAD_BYTES):
                size += len(text.bytes_of(records.text[:lines]))
                if (lines := lines - len(records)) <= 0:
                    break
    return size


def _with_names(table: TextTable, options: InputOptions, budget: Budget) -> TextTable:
    """Decide whether the first row is a header, and name the columns."""
    name = table.source.origin.name
    first, rows = _first_rows(table, budget)
    header = Header.of(rows)
    has_header = options.header
    if has_header is None:
        has_header = _detect_header(header, name, rows[0].line, options)
    notes = _header_notes(header, has_header, name, options)
    table = replace(table, notes=(*table.notes, *notes))
    if not has_header:
        return replace(table, names=_apply_names([""] * len(rows[0].cells), rows, name, options))

    require_decodable(table.source, first.raw(0), int(first.lines[0]))
    for fault in first.faults.values():
        raise InputError(f"{name}, line {fault.line}: {fault.cause}", fault.way_out)
    # A row can equal a header of numbers, or one word. Among text, only --header says that it may.
    is_guessed_among_text = header.verdict is Verdict.NO_SIGN and options.header is None
    return replace(
        table,
        header_line=rows[0].line,
        header=first.raw(0),
        names=_apply_names(header.names, rows, name, options),
        skips_repeated_header=header.verdict is Verdict.WORDS_ABOVE_VALUES
        or (is_guessed_among_text and len(header.names) > 1),
    )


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
    if cell := header.name_like_its_cells():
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
    elif header.looks_like_content and (not is_clear or "number" in map(shape_of, header.names)):
        notes.append(
            Note.guess("taking the first row as the header, though it could be data", flag("--no-header"))
        )
    elif _is_list_in_txt(header, file_name) and not (is_clear or options.names_any_of(header.names)):
        notes.append(Note.guess("taking the first line as the header", flag("--input-format lines")))
    return notes


def _apply_names(
    written: list[str], rows: list[Row], file_name: str, options: InputOptions
) -> tuple[str, ...]:
    """Return the names of --names, or else the written ones. Trailing separators need no names."""
    given = split_commas(options.names)
    if not given:
        return tuple(written)
    has_unnamed_values = any(
        any(row.cells[len(given) :]) for row in rows[1:] if len(row.cells) == len(written)
    )
    if len(given) > len(written) or has_unnamed_values:
        raise OptionError(
            f"{flag('--names')} gives {counted(len(given), 'name')}, "
            f"but {file_name} has {counted(len(written), 'column')}"
        )
    return (*given, *[""] * (len(written) - len(given)))


def _first_rows(table: TextTable, budget: Budget) -> tuple[Records, list[Row]]:
    """The first record that is not blank, and a sample that starts with it."""
    first, rows = None, list[Row]()
    for records in table.records(HEAD_BYTES, budget):
        if first is None:
            records = records.without_comments(table.dialect)
            records = records.select(~records.blank(table.dialect))
            if not len(records):
                continue
            first = records.between(0, 1)
            width = int(first.tidied(table.dialect).cell_counts(table.dialect)[0])
            hold_columns(table.source.origin.name, width, budget)
        elif len(text.bytes_of(records.text)) > _LONGEST_SAMPLE:
            break
        rows += sample_rows(records, table.dialect)
        if len(rows) >= _ENOUGH_LINES or sum(len(row.text) for row in rows) > _LONGEST_SAMPLE:
            break
    if first is None:
        where = " after the skipped lines" if table.skipped_lines else ""
        raise InputError(f"{table.source.origin.name}: the input is empty{where}; it needs at least a header")
    return first, rows
