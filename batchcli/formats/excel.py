"""Reads a workbook's sheet as CSV text, so that its titles, header and types follow the same rules as a CSV's."""

import csv
import io
import posixpath
import re
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from datetime import date, datetime, time, timedelta
from itertools import product
from typing import IO, Any, TypeAlias
from xml.etree import ElementTree

from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from batchcli.core import prices
from batchcli.core.column_finder import ColumnFinder
from batchcli.core.context import Context
from batchcli.core.errors import InputError
from batchcli.core.messages import counted, flag, listed, quoted, reason
from batchcli.formats.delimited.reader import DelimitedFile
from batchcli.formats.input_options import InputOptions
from batchcli.formats.reader import Note
from batchcli.formats.text.encodings import UTF8, EncodedText
from batchcli.runtime.storage.compression import DAMAGE
from batchcli.runtime.storage.origin import Origin

# A sheet's values as Python objects, from its first filled row and column. An empty cell is "".
_Grid: TypeAlias = list[list[Any]]

# calamine sets memory aside for the whole rectangle around a sheet's values.
MOST_CELLS = 100_000_000
# Not a comma, so that decimal commas in text cells are considered.
_DELIMITER = ";"
_DAMAGE = (*DAMAGE, CalamineError, RuntimeError, ElementTree.ParseError, LookupError, OverflowError)
# In a sheet's XML: a cell with content, whose groups are its column and row.
_FILLED_CELL = re.compile(
    rb"""<(?:\w+:)?c\s[^<>]{0,200}?\br=["']([A-Za-z]+)([0-9]+)["'][^<>]{0,200}(?<!/)>"""
)
# A cell that calamine reads as empty though it is not: an error, or a formula with no stored result.
_LOST_CELL = re.compile(rb"""\st=["']e["']|</(?:\w+:)?f>(?:<(?:\w+:)?v\s*/>|<v></v>)?</(?:\w+:)?c>""")


class Workbook(DelimitedFile):
    def __init__(self, format: str, origin: Origin, options: InputOptions, context: Context) -> None:
        """Convert the sheet to CSV text in memory, and open that as any delimited file."""
        largest = context.tuning.largest_workbook
        try:
            context.budget.check(prices.parsing_workbook(origin.name, _unpacked_size(origin, largest)))
            sheet, rows, notes = _read_sheet(origin, options.sheet, largest)
            content = _write_csv(rows, sheet, options.decimal or ".")
        except _DAMAGE as error:
            raise InputError(f"{origin.name}: the workbook is damaged or locked ({reason(error)})") from error
        context.budget.reserve(prices.workbook_text(origin.name, len(content)))
        csv_options = replace(
            options,
            delimiter=_DELIMITER,
            quoting="standard",
            trim=bool(options.trim),
            # Number cells fix the decimal mark, so that no guess from text cells can change what they mean.
            decimal=options.decimal or ("." if _has_fractions(rows) else None),
            encoding=None,
        )
        super().__init__(format, _as_text(origin, content), csv_options, context)
        self.format = format
        self.notes += notes

        # Merged cells are filled only now, since the header had to be found first: its merged cells stay empty.
        if filled_count := _fill_merged_cells(rows, sheet, self._first_body_row(rows, sheet)):
            filled_content = _write_csv(rows, sheet, options.decimal or ".")
            context.budget.reserve(prices.workbook_text(origin.name, len(filled_content) - len(content)))
            # The lines down to the header are as they were, so the table starts at the same byte.
            self.table = replace(self.table, source=_as_text(origin, filled_content))
            message = (
                f"repeating the values of merged cells in the {counted(filled_count, 'cell')} that they cover"
            )
            self.notes.append(Note(message))

    def usual_delimiter(self, format: str) -> str:
        return _DELIMITER

    def _first_body_row(self, rows: _Grid, sheet: Any) -> int:
        """Return the position in `rows` of the first row below the titles and the header."""
        lines_above = max(self.table.header_line, self.table.skipped_lines)
        line_count = sheet.start[0] if sheet.start else 0
        for position, row in enumerate(rows):
            if line_count >= lines_above:
                return position
            line_count += 1 + sum(len(re.findall("\r\n?|\n", cell)) for cell in row if isinstance(cell, str))
        return len(rows)

    def dialect(self) -> dict[str, object]:
        """Return only what describes the sheet. The dialect of the CSV made from it means nothing to the user."""
        return {
            key: value if key in ("header", "skip_rows") else None for key, value in super().dialect().items()
        }


def _as_text(origin: Origin, content: bytes) -> EncodedText:
    return EncodedText(Origin(origin.path, content, len(content)), UTF8)


def _unpacked_size(origin: Origin, largest: int) -> int:
    """Return the size that a workbook claims to have unpacked. Over the limit, return 0: that gets its own error."""
    with origin.open() as file:
        if not zipfile.is_zipfile(file):
            return 4 * origin.size
        with zipfile.ZipFile(file) as archive:
            size = sum(member.file_size for member in archive.infolist())
    return size if size <= largest else 0


def _read_sheet(origin: Origin, wanted: str | None, largest: int) -> tuple[Any, _Grid, list[Note]]:
    """Return the wanted sheet, or else the first with a table; its values; and notes on what was lost or guessed."""
    with origin.open() as file:
        data = file.read()
    notes = []
    is_zip = zipfile.is_zipfile(io.BytesIO(data))
    lost_count = _check_limits_and_count_lost(data, origin.name, largest) if is_zip else 0
    if lost_count:
        cause = "an error or a formula that was never calculated"
        notes.append(
            Note(f"the workbook has {counted(lost_count, 'cell')} with {cause}; such cells are null")
        )
    workbook = CalamineWorkbook.from_filelike(io.BytesIO(data))
    sheet = _choose_sheet(workbook, wanted, origin.name)
    rows = sheet.to_python(skip_empty_area=True)
    has_times_of_day = any(time in set(map(type, row)) for row in rows)
    if has_times_of_day:
        if is_zip:
            with zipfile.ZipFile(io.BytesIO(data)) as archive:
                _restore_early_dates(rows, sheet, archive)
        notes += _notes_on_times_among_dates(rows)
    if wanted is None and len(workbook.sheet_names) > 1:
        what = f"reading sheet {quoted(sheet.name)} of {listed(workbook.sheet_names)}"
        notes.append(Note.guess(what, flag("--sheet")))
    return sheet, rows, notes


def _check_limits_and_count_lost(data: bytes, name: str, largest: int) -> int:
    """Refuse a workbook that is too large to open. Return how many cells calamine will wrongly read as empty."""
    lost_count = 0
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        if sum(member.file_size for member in archive.infolist()) > largest:
            raise InputError(f"{name}: unpacked, the workbook is over the limit of {largest >> 30} GiB")
        for member in archive.infolist():
            column_letters: set[bytes] = set()
            last_row = 0
            # Reading each member to its end also proves the size that the archive claims for it.
            for block in _read_xml_blocks(archive, member):
                if cells := _FILLED_CELL.findall(block):
                    column_letters.update(column for column, _ in cells)
                    # `int` refuses a very long number, and 18 digits are far over the limit anyway.
                    last_row = max(last_row, *(int(row[:18]) for row in {row for _, row in cells}))
                    lost_count += len(_LOST_CELL.findall(block))
            if last_row * max(map(_column_number, column_letters), default=0) > MOST_CELLS:
                raise InputError(
                    f"{name}: a sheet spans more than the limit of {MOST_CELLS:,} cells; clear its far corner"
                )
    return lost_count


def _read_xml_blocks(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Iterator[bytes]:
    """Yield a member in blocks that end after a cell where they can, so that no pattern straddles two blocks."""
    rest = b""
    with archive.open(member) as file:
        while block := file.read(1 << 20):
            block = rest + block
            cut = max(block.rfind(b"c>") + 2, len(block) - 4096)
            rest = block[cut:]
            yield block[:cut]
    yield rest


def _column_number(letters: bytes) -> int:
    """Return the number of a column from its letters: A is 1, and AA is 27."""
    return sum((letter - ord("A") + 1) * 26**place for place, letter in enumerate(letters[:8].upper()[::-1]))


def _choose_sheet(workbook: CalamineWorkbook, wanted: str | None, name: str) -> Any:
    """Return the wanted sheet, or else the first visible one that looks like a table, or that has any value."""
    if wanted is not None:
        sheet_name = ColumnFinder(workbook.sheet_names, "sheet").one(flag("--sheet"), wanted)
        return workbook.get_sheet_by_name(sheet_name, load_merged_cells=True)
    first_with_values = None
    for listing in workbook.sheets_metadata:
        if listing.typ != SheetTypeEnum.WorkSheet or listing.visible != SheetVisibleEnum.Visible:
            continue
        sheet = workbook.get_sheet_by_name(listing.name, load_merged_cells=True)
        # A cover sheet has a few lines of prose in one column.
        if sheet.height > 1 and (sheet.width > 1 or sheet.height > 10):
            return sheet
        if sheet.height and first_with_values is None:
            first_with_values = sheet
    if first_with_values is None:
        raise InputError(f"{name}: the workbook is empty")
    return first_with_values


def _restore_early_dates(rows: _Grid, sheet: Any, archive: zipfile.ZipFile) -> None:
    """Put back the dates before 1900, which pandas writes as negative numbers and calamine reads as times of day."""
    member_by_path = {"/" + name.lower().replace("\\", "/"): name for name in archive.namelist()}
    book_path = next((path for path in member_by_path if re.search(r"/workbook\w*\.xml$", path)), None)
    if book_path is None:
        return
    folder, book_name = posixpath.split(book_path)
    book = ElementTree.fromstring(archive.read(member_by_path[book_path]))
    relations = ElementTree.fromstring(
        archive.read(member_by_path[posixpath.join(folder, f"_rels/{book_name}.rels")])
    )
    sheet_path = posixpath.join(folder, _find_sheet_path(book, relations, sheet.name).lower())
    top, left = sheet.start
    epoch = _find_epoch(book)
    with archive.open(member_by_path[sheet_path]) as file:
        for row, column, days in _find_negative_numbers(file):
            cells = rows[row - top]
            if type(cells[column - left]) is time:
                moment = epoch + timedelta(milliseconds=round(days * 86_400_000))
                cells[column - left] = moment.date() if moment.time() == time() else moment


def _find_sheet_path(book: ElementTree.Element, relations: ElementTree.Element, sheet_name: str) -> str:
    """Return the path of a sheet's XML, as the workbook's relations give it."""
    attributes_by_sheet = {entry.get("name"): entry.attrib for entry in book.iterfind(".//{*}sheet")}
    # The attribute is r:id, whose namespace ElementTree spells out in braces.
    relation_id = next(value for key, value in attributes_by_sheet[sheet_name].items() if key.endswith("}id"))
    path_by_id = {relation.get("Id"): relation.attrib["Target"] for relation in relations}
    return path_by_id[relation_id]


def _find_epoch(book: ElementTree.Element) -> datetime:
    """Return the moment from which a workbook's negative dates are counted."""
    if any(settings.get("date1904") in ("1", "true") for settings in book.iterfind("{*}workbookPr")):
        return datetime(1904, 1, 1)
    # XlsxWriter signs as this build of Excel, and counts from a day later than openpyxl and LibreOffice do.
    is_xlsxwriter = any(version.get("rupBuild") == "4505" for version in book.iterfind("{*}fileVersion"))
    return datetime(1899, 12, 31 if is_xlsxwriter else 30)


def _find_negative_numbers(sheet_xml: IO[bytes]) -> Iterator[tuple[int, int, float]]:
    """Yield the row and the column, counted from 0, and the value of each cell that stores a negative number."""
    for _, element in ElementTree.iterparse(sheet_xml):
        if not element.tag.endswith("}row"):
            continue
        for cell in element:
            place = re.fullmatch("([A-Za-z]+)([0-9]+)", cell.get("r", ""))
            value = cell.findtext("{*}v", "")
            if place and value.startswith("-") and cell.get("t", "n") == "n":
                yield int(place[2]) - 1, _column_number(place[1].encode()) - 1, float(value)
        element.clear()


def _notes_on_times_among_dates(rows: _Grid) -> list[Note]:
    count = 0
    for cells in zip(*rows, strict=True):
        types = list(map(type, cells))
        if date in types or datetime in types:
            count += types.count(time)
    message = (
        f"{counted(count, 'cell')} among dates can be read only as a time of day: "
        "a date before 1900-01-02 may be stored so; save such dates as text"
    )
    return [Note(message)] if count else []


def _fill_merged_cells(rows: _Grid, sheet: Any, first_row: int) -> int:
    """Copy the value of each merged range from `first_row` on into its empty cells, and count those.

    A label that is merged across columns, such as a footnote, is not copied into a column of numbers or dates.
    """
    if not (rows and sheet.merged_cell_ranges):
        return 0
    top, left = sheet.start
    width = len(rows[0])
    is_text_column = [
        all(isinstance(row[column], str) for row in rows[first_row:]) for column in range(width)
    ]
    filled_count = 0
    # The ranges count from the sheet's corner, while `rows` starts at its first filled cell.
    for (start_row, start_column), (end_row, end_column) in sheet.merged_cell_ranges:
        covered_rows = range(start_row - top, min(end_row - top + 1, len(rows)))
        covered_columns = range(start_column - left, min(end_column - left + 1, width))
        if (
            not (covered_rows and covered_columns)
            or covered_rows.start < first_row
            or covered_columns.start < 0
        ):
            continue
        value = rows[covered_rows.start][covered_columns.start]
        if value == "":
            continue
        for row, column in product(covered_rows, covered_columns):
            may_fill = column == covered_columns.start or is_text_column[column] or not isinstance(value, str)
            if may_fill and rows[row][column] == "":
                rows[row][column] = value
                filled_count += 1
    return filled_count


def _has_fractions(rows: _Grid) -> bool:
    return any(isinstance(value, float) and not value.is_integer() for row in rows for value in row)


def _write_csv(rows: _Grid, sheet: Any, decimal: str) -> bytes:
    """Return the sheet as CSV. A row's line has the row's own number, unless some cell above holds a line break."""
    buffer = io.StringIO()
    buffer.write("\n" * (sheet.start[0] if sheet.start else 0))
    writer = csv.writer(buffer, delimiter=_DELIMITER)
    for row in rows:
        cells = [_format_cell(value, decimal) for value in row]
        if cells == [""]:
            # The csv module would write "", which means a null that is there on purpose.
            buffer.write("\n")
        else:
            writer.writerow(cells)
    return buffer.getvalue().encode()


def _format_cell(value: Any, decimal: str) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        # A workbook stores integers as floats too.
        if value.is_integer() and abs(value) <= 2**53:
            return str(int(value))
        return repr(value).replace(".", decimal)
    if isinstance(value, timedelta):
        return f"{'-' if value.days < 0 else ''}PT{abs(value).total_seconds():.3f}S"
    return value.isoformat() if isinstance(value, (date, time)) else str(value)
