"""Reads a workbook's sheet as CSV text, so that titles, headers and types follow the same rules."""

import csv
import io
import re
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any
from xml.etree.ElementTree import ParseError

from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from batchcli.core.column_finder import ColumnFinder
from batchcli.core.context import Context
from batchcli.core.errors import InputError
from batchcli.core.messages import counted, flag, listed, quoted, reason
from batchcli.formats.delimited.reader import DelimitedFile
from batchcli.formats.excel_dates import column_number, mend_early_dates
from batchcli.formats.input_options import InputOptions
from batchcli.formats.reader import Note
from batchcli.formats.text.encodings import UTF8, EncodedText
from batchcli.runtime.storage.compression import DAMAGE
from batchcli.runtime.storage.origin import Origin

# calamine sets memory aside for the whole rectangle around a sheet's values.
MOST_CELLS = 100_000_000
_MEMORY_PER_BYTE = 5

# Not a comma, so that decimal commas in text cells are considered.
_DELIMITER = ";"
_FILLED_CELL = re.compile(
    rb"""<(?:\w+:)?c\s[^<>]{0,200}?\br=["']([A-Za-z]+)([0-9]+)["'][^<>]{0,200}(?<!/)>"""
)
_LOST_CELL = re.compile(rb"""\st=["']e["']|</(?:\w+:)?f>(?:<(?:\w+:)?v\s*/>|<v></v>)?</(?:\w+:)?c>""")


class Workbook(DelimitedFile):
    def usual_delimiter(self, format: str) -> str:
        return _DELIMITER

    def __init__(self, format: str, origin: Origin, options: InputOptions, context: Context) -> None:
        budget, largest = context.budget, context.tuning.largest_workbook
        notes = []
        what, other_way = f"{origin.name}, a workbook that must be read whole,", "save it as CSV"
        try:
            budget.require(_MEMORY_PER_BYTE * _unpacked_size(origin, largest), what, other_way)
            with origin.open() as file:
                data = file.read()
            if zipfile.is_zipfile(io.BytesIO(data)) and (lost := _check_limits(data, origin.name, largest)):
                cause = "an error or a formula that was never calculated"
                notes.append(
                    Note(f"the workbook has {counted(lost, 'cell')} with {cause}; such cells are null")
                )
            workbook = CalamineWorkbook.from_filelike(io.BytesIO(data))
            sheet = _choose_sheet(workbook, options.sheet, origin.name)
            rows = sheet.to_python(skip_empty_area=True)
            notes += mend_early_dates(rows, sheet, data)
            content, has_fractions = _as_csv(rows, sheet, options.decimal or ".")
        except (*DAMAGE, CalamineError, RuntimeError, ParseError, LookupError, OverflowError) as error:
            raise InputError(f"{origin.name}: the workbook is damaged or locked ({reason(error)})") from error
        if options.sheet is None and len(workbook.sheet_names) > 1:
            notes.append(
                Note.guess(
                    f"reading sheet {quoted(sheet.name)} of {listed(workbook.sheet_names)}", flag("--sheet")
                )
            )
        # Number cells settle the mark: no guess from text cells may change what they mean.
        decimal = options.decimal or ("." if has_fractions else None)
        budget.hold(len(content), what, other_way)
        source = EncodedText(Origin(origin.path, content, len(content)), UTF8)
        as_written = replace(
            options,
            delimiter=_DELIMITER,
            quoting="standard",
            trim=bool(options.trim),
            decimal=decimal,
            encoding=None,
        )
        super().__init__(format, source, as_written, context)
        self.format = format
        self.notes += notes
        if filled_count := _fill_merged_cells(rows, sheet, self._first_body_row(rows, sheet)):
            # The lines down to the header are as they were, so the table starts at the same byte.
            filled_content = _as_csv(rows, sheet, options.decimal or ".")[0]
            budget.hold(len(filled_content) - len(content), what, other_way)
            source = replace(source, origin=Origin(origin.path, filled_content, len(filled_content)))
            self.table = replace(self.table, source=source)
            self.notes.append(
                Note(
                    f"repeating the values of merged cells in the {counted(filled_count, 'cell')} that they cover"
                )
            )

    def _first_body_row(self, rows: list[list[Any]], sheet: Any) -> int:
        """Return the position in `rows` of the first row below the titles and the header."""
        lines_above = max(self.table.header_line, self.table.skipped_lines)
        line_count = sheet.start[0] if sheet.start else 0
        for position, row in enumerate(rows):
            if line_count >= lines_above:
                return position
            line_count += 1 + sum(len(re.findall("\r\n?|\n", cell)) for cell in row if isinstance(cell, str))
        return len(rows)

    def dialect(self) -> dict[str, object]:
        """That of the text in between is nothing to the user."""
        return {key: it if key in ("header", "skip_rows") else None for key, it in super().dialect().items()}


def _unpacked_size(origin: Origin, largest: int) -> int:
    """As it is claimed. One beyond the limit is refused for that."""
    with origin.open() as file:
        if not zipfile.is_zipfile(file):
            return 4 * origin.size
        with zipfile.ZipFile(file) as archive:
            size = sum(it.file_size for it in archive.infolist())
    return size if size <= largest else 0


def _check_limits(data: bytes, name: str, largest: int) -> int:
    """Also counts how many cells calamine will read as empty though they are not."""
    lost = 0
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        if sum(it.file_size for it in archive.infolist()) > largest:
            raise InputError(f"{name}: unpacked, the workbook is over the limit of {largest >> 30} GiB")
        for member in archive.infolist():
            letters, rows = set[bytes](), 0
            # Reading each member to its end also proves the size that the archive claims for it.
            for block in _xml_blocks(archive, member):
                if cells := _FILLED_CELL.findall(block):
                    letters.update(column for column, _ in cells)
                    rows = max(rows, *(int(row[:18]) for row in {row for _, row in cells}))
                    lost += len(_LOST_CELL.findall(block))
            if rows * max(map(column_number, letters), default=0) > MOST_CELLS:
                raise InputError(
                    f"{name}: a sheet spans more than the limit of {MOST_CELLS:,} cells; clear its far corner"
                )
    return lost


def _xml_blocks(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Iterator[bytes]:
    """Cut after a cell where there is one, so that no pattern straddles two blocks."""
    rest = b""
    with archive.open(member) as file:
        while block := file.read(1 << 20):
            block = rest + block
            cut = max(block.rfind(b"c>") + 2, len(block) - 4096)
            rest = block[cut:]
            yield block[:cut]
    yield rest


def _choose_sheet(workbook: CalamineWorkbook, wanted: str | None, name: str) -> Any:
    if wanted is not None:
        sheet_name = ColumnFinder(workbook.sheet_names, "sheet").one(flag("--sheet"), wanted)
        return workbook.get_sheet_by_name(sheet_name, load_merged_cells=True)
    fallback = None
    for listing in workbook.sheets_metadata:
        if listing.typ == SheetTypeEnum.WorkSheet and listing.visible == SheetVisibleEnum.Visible:
            sheet = workbook.get_sheet_by_name(listing.name, load_merged_cells=True)
            # A cover sheet has a few lines of prose in one column.
            if sheet.height > 1 and (sheet.width > 1 or sheet.height > 10):
                return sheet
            if sheet.height and fallback is None:
                fallback = sheet
    if fallback is None:
        raise InputError(f"{name}: the workbook is empty")
    return fallback


def _fill_merged_cells(rows: list[list[Any]], sheet: Any, first_row: int) -> int:
    """Copy the value of each merged range from `first_row` on into its empty cells, and count those.

    A label that is merged across columns, such as a footnote, is not copied into a column of numbers or dates.
    """
    if not (rows and sheet.merged_cell_ranges):
        return 0
    top, left = sheet.start
    width = len(rows[0])
    takes_text = [all(isinstance(row[column], str) for row in rows[first_row:]) for column in range(width)]
    filled_count = 0
    for (start_row, start_column), (end_row, end_column) in sheet.merged_cell_ranges:
        covered_rows = range(start_row - top, min(end_row - top + 1, len(rows)))
        columns = range(start_column - left, min(end_column - left + 1, width))
        if not (covered_rows and columns) or covered_rows.start < first_row or columns.start < 0:
            continue
        value = rows[covered_rows.start][columns.start]
        if value == "":
            continue
        for row, column in product(covered_rows, columns):
            fits = column == columns.start or takes_text[column] or not isinstance(value, str)
            if fits and rows[row][column] == "":
                rows[row][column] = value
                filled_count += 1
    return filled_count


def _as_csv(rows: list[list[Any]], sheet: Any, decimal: str) -> tuple[bytes, bool]:
    """Also whether any number cell has a fraction. Each row is a line, unless a cell holds a line break."""
    buffer = io.StringIO()
    buffer.write("\n" * (sheet.start[0] if sheet.start else 0))
    writer = csv.writer(buffer, delimiter=_DELIMITER)
    has_fractions = False
    for row in rows:
        has_fractions = has_fractions or any(isinstance(it, float) and not it.is_integer() for it in row)
        cells = [_cell_text(it, decimal) for it in row]
        if cells == [""]:
            buffer.write("\n")
        else:
            writer.writerow(cells)
    return buffer.getvalue().encode(), has_fractions


def _cell_text(value: Any, decimal: str) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        # A workbook has only floats.
        return (
            str(int(value))
            if value.is_integer() and abs(value) <= 2**53
            else repr(value).replace(".", decimal)
        )
    if hasattr(value, "total_seconds"):
        return f"{'-' if value.days < 0 else ''}PT{abs(value).total_seconds():.3f}S"
    return str(value.isoformat() if hasattr(value, "isoformat") else value)
