"""Dates before 1900: pandas writes them as negative numbers, which calamine reads as times of day."""

import io
import posixpath
import re
import zipfile
from collections.abc import Iterator
from datetime import date, datetime, time, timedelta
from typing import IO, Any
from xml.etree import ElementTree

from batchcli.core.messages import counted
from batchcli.formats.reader import Note


def mend_early_dates(rows: list[list[Any]], sheet: Any, data: bytes) -> list[Note]:
    """`rows` are the sheet's values, and `data` the workbook."""
    if not any(time in set(map(type, row)) for row in rows):
        return []
    if zipfile.is_zipfile(io.BytesIO(data)):
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            _mend(rows, sheet, archive)
    unclear = 0
    for cells in zip(*rows, strict=True):
        types = list(map(type, cells))
        unclear += types.count(time) if date in types or datetime in types else 0
    if not unclear:
        return []
    return [
        Note(
            f"{counted(unclear, 'cell')} among dates can be read only as a time of day: "
            "a date before 1900-01-02 may be stored so; save such dates as text"
        )
    ]


def _mend(rows: list[list[Any]], sheet: Any, archive: zipfile.ZipFile) -> None:
    """Replace each time of day that the sheet's XML stores as a negative number with its date."""
    members = {"/" + name.lower().replace("\\", "/"): name for name in archive.namelist()}
    book_path = next((path for path in members if re.search(r"/workbook\w*\.xml$", path)), None)
    if book_path is None:
        return
    folder, book_name = posixpath.split(book_path)
    book = ElementTree.fromstring(archive.read(members[book_path]))
    relations = ElementTree.fromstring(
        archive.read(members[posixpath.join(folder, f"_rels/{book_name}.rels")])
    )
    attributes = {entry.get("name"): entry.attrib for entry in book.iterfind(".//{*}sheet")}[sheet.name]
    relation_id = next(value for key, value in attributes.items() if key.endswith("}id"))
    target = {relation.get("Id"): relation.attrib["Target"] for relation in relations}[relation_id]
    top, left = sheet.start
    epoch = _epoch(book)
    with archive.open(members[posixpath.join(folder, target.lower())]) as file:
        for row, column, serial in _negative_cells(file):
            if type(rows[row - top][column - left]) is time:
                moment = epoch + timedelta(milliseconds=round(serial * 86_400_000))
                rows[row - top][column - left] = moment.date() if moment.time() == time() else moment


def _epoch(book: ElementTree.Element) -> datetime:
    if any(it.get("date1904") in ("1", "true") for it in book.iterfind("{*}workbookPr")):
        return datetime(1904, 1, 1)
    # XlsxWriter signs as this build of Excel, and counts from a day later than openpyxl and LibreOffice do.
    is_xlsxwriter = any(it.get("rupBuild") == "4505" for it in book.iterfind("{*}fileVersion"))
    return datetime(1899, 12, 31 if is_xlsxwriter else 30)


def _negative_cells(sheet: IO[bytes]) -> Iterator[tuple[int, int, float]]:
    """Each one's row and column, from 0, and its number."""
    for _, element in ElementTree.iterparse(sheet):
        if element.tag.endswith("}row"):
            for cell in element:
                place, value = (
                    re.fullmatch("([A-Za-z]+)([0-9]+)", cell.get("r", "")),
                    cell.findtext("{*}v", ""),
                )
                if place and value.startswith("-") and cell.get("t", "n") == "n":
                    yield int(place[2]) - 1, column_number(place[1].encode()) - 1, float(value)
            element.clear()


def column_number(letters: bytes) -> int:
    return sum((letter - ord("A") + 1) * 26**place for place, letter in enumerate(letters[:8].upper()[::-1]))
