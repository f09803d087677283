"""The scan of a text file, block by block, and the later passes that read its blocks again.

A scan keeps each block's parsed content while memory lasts. Of every block it keeps an `Extent`, with which a later
pass finds the block in the file and proves that it has not changed.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import field, replace
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
import pyarrow as pa
import xxhash

from batchcli.core import text
from batchcli.core.arrays import Ints, Mask
from batchcli.core.budget import Budget
from batchcli.core.chunk import Cells, Chunk, LazyChunk, clip_to_span
from batchcli.core.column import RECORD, Column
from batchcli.core.context import Context
from batchcli.core.messages import counted
from batchcli.core.record import record
from batchcli.formats.input_options import InputOptions
from batchcli.formats.reader import Note
from batchcli.formats.text.chunker import cut_records, read_records
from batchcli.formats.text.encodings import EncodedText
from batchcli.formats.text.records import CR, LF, LINES, Dialect, Records
from batchcli.formats.text.rejects import Rejected, check_rejected, reserve_rejected
from batchcli.formats.typed.reader import TypedReader
from batchcli.kernel.abi import PADDING
from batchcli.runtime.storage.origin import changed_input_error


@record
class Extent:
    """Where a block of records lies in a file's text, and how many rows it gave."""

    offset: int
    size: int
    line: int
    checksum: int
    rows: int
    hint: Any = None  # whatever saves the reader work when it parses the block again

    @classmethod
    def of(cls, records: Records, rows: int, hint: Any = None) -> "Extent":
        return cls(records.offset, records.size, int(records.lines[0]), _checksum(records), rows, hint)


def _checksum(records: Records) -> int:
    return xxhash.xxh3_64_intdigest(text.bytes_of(records.text).data)


class BlockContent(Protocol):
    """The rows of one block, in whatever form their format parses them into."""

    @property
    def held_bytes(self) -> int:
        """The memory that it takes to keep the rows."""


Content = TypeVar("Content", bound=BlockContent)


@record
class ScannedBlock(Generic[Content]):
    """What the scan of any text format finds in one block."""

    content: Content
    extent: Extent
    rejected: list[Rejected]
    blank_lines: Ints  # the numbers of the blank lines that are not rows
    row_lines: Ints  # the line numbers of the rows, or at least of the first and the last
    # The records themselves, if they will be copied as they are, and all of them are rows.
    records: Records | None = field(default=None, kw_only=True)


@record
class LazyBlock(Generic[Content]):
    """A scanned block whose content can be loaded on any thread."""

    first_row: int
    extent: Extent
    load: Callable[[], Content]


@record
class BlockIndex(Generic[Content]):
    """The blocks that a scan found in a text file. It gives each from memory, or else from the file again."""

    source: EncodedText
    dialect: Dialect | None  # None where the records are not stretches of the file's text
    width: int | None
    read_all: Callable[[], Iterator[Records]]  # gives the same blocks as it gave to the scan
    parse: Callable[[Records, Extent], Content]
    extents: list[Extent] = field(default_factory=list)
    # The budget keeps a block's content under this key and the block's number.
    key: object = field(default_factory=partial(os.urandom, 8))

    @property
    def _is_seekable(self) -> bool:
        return self.source.is_seekable and self.dialect is not None

    def block_sizes(self, rows: int) -> Iterator[tuple[int, int]]:
        """Yield the rows and bytes of each block that can be read alone, counting only the first `rows` rows."""
        if not self._is_seekable:
            yield rows, sum(extent.size for extent in self.extents)
            return
        for extent in self.extents:
            own_rows = min(extent.rows, rows)
            yield own_rows, extent.size
            rows -= own_rows

    def blocks(
        self, span: range, budget: Budget, is_usable: Callable[[Content], bool] = bool
    ) -> Iterator[LazyBlock[Content]]:
        """Yield the blocks that hold rows in `span`. Content kept in memory is given only if it `is_usable`."""
        # A file in which one can't seek is read from its start, and only as far as a block is needed.
        unread_blocks = enumerate(self.read_all())
        stop = 0
        for number, extent in enumerate(self.extents):
            start = stop
            stop += extent.rows
            if start >= span.stop:
                return
            if stop <= span.start or not extent.rows:
                continue
            kept = budget.kept((self.key, number))
            if kept is not None and is_usable(kept):
                load = partial(_identity, kept)
            elif self._is_seekable:
                load = partial(self._read_again, extent)
            else:
                records = _skip_to_block(unread_blocks, number)
                load = partial(self._parse_if_unchanged, records, extent)
            yield LazyBlock(start, extent, load)

    def _read_again(self, extent: Extent) -> Content:
        assert self.dialect
        padded = text.allocate(extent.size + PADDING)
        data = padded[: extent.size]
        with self.source.open(extent.offset) as stream:
            size = stream.readinto(data.data)
        # The scan made each record end in LF, even the file's last one and those that ended in a lone CR.
        stop = min(size, extent.size - 1)
        while size == extent.size and stop and data[stop] == data[stop - 1] == CR:
            stop -= 1
        data[stop:] = LF
        records, _ = cut_records(data, self.dialect, extent.line, True, self.width)
        # With room after the last record, the kernel needs no copy.
        records = replace(records, text=text.from_offsets(padded, text.offsets_of(records.text)))
        is_whole = size >= extent.size - 1
        return self._parse_if_unchanged(records if is_whole else None, extent)

    def _parse_if_unchanged(self, records: Records | None, extent: Extent) -> Content:
        if records is None or _checksum(records) != extent.checksum:
            raise changed_input_error(self.source.origin.name)
        return self.parse(records, extent)


def _skip_to_block(blocks: Iterator[tuple[int, Records]], wanted: int) -> Records | None:
    """Return the block with this number, or None if the file now ends before it."""
    return next((records for number, records in blocks if number == wanted), None)


def _identity(content: Content) -> Content:
    return content


class BlankLines:
    """Counts, block by block, the blank lines that lie between a table's first row and its last.

    They are not rows, but they may have marked the borders of sentences or sequences, so they get a note.
    """

    def __init__(self) -> None:
        self.count = 0
        self.first_line = 0
        self._seen_count = 0  # with those that no row has followed yet
        self._has_rows = False

    def add(self, blank_lines: Ints, row_lines: Ints) -> None:
        """Take the line numbers of the next block. Of the rows, only the first and the last matter."""
        if not self._has_rows:
            if not len(row_lines):
                return
            blank_lines = blank_lines[blank_lines > row_lines[0]]
            self._has_rows = True
        if len(blank_lines) and not self.first_line:
            self.first_line = int(blank_lines[0])
        if len(row_lines):
            self.count = self._seen_count + int((blank_lines < row_lines[-1]).sum())
        self._seen_count += len(blank_lines)

    def notes(self) -> list[Note]:
        if not self.count:
            return []
        return [Note(f"skipping {counted(self.count, 'blank line')} between the rows", self.first_line)]


Scanned = TypeVar("Scanned", bound=ScannedBlock[Any])


class TextScan:
    """One scan of a text file: it counts the rows, refuses or collects the bad records, and fills a `BlockIndex`."""

    def __init__(self, index: BlockIndex[Any], is_strict: bool, keeps_content: bool = True) -> None:
        self.rows = 0
        self.rejected: list[Rejected] = []
        self.blank_lines = BlankLines()
        self._index = index
        self._is_strict = is_strict
        self._keeps_content = keeps_content

    def run(self, blocks: Iterable[Scanned], context: Context) -> Iterator[Scanned]:
        """Yield each block for the format to learn from, once its bad records are known not to stop the run."""
        index = self._index
        for block in blocks:
            check_rejected(index.source, block.rejected, self._is_strict)
            yield block
            reserve_rejected(block.rejected, context.budget)
            self.rejected += (bad_record.after(self.rows) for bad_record in block.rejected)
            self.rows += block.extent.rows
            self.blank_lines.add(block.blank_lines, block.row_lines)
            if self._keeps_content:
                context.budget.keep((index.key, len(index.extents)), block.content, block.content.held_bytes)
            index.extents.append(block.extent)
            context.advance(block.extent.size)


class ParsedBlock(BlockContent, Protocol):
    """A block of a `RecordFile`, parsed into typed columns."""

    @property
    def extent(self) -> Extent: ...

    @property
    def rejected(self) -> list[Rejected]: ...


Parsed = TypeVar("Parsed", bound=ParsedBlock)


class RecordFile(TypedReader, Generic[Parsed]):
    """A text file whose records are parsed straight into typed columns, as those of JSON Lines and LIBSVM are."""

    has_valid_utf8 = True
    skips_blank_lines = True
    # How the text is cut into records. None where the records are not stretches of the text.
    record_dialect: Dialect | None = LINES

    def __init__(self, format: str, source: EncodedText, options: InputOptions, context: Context) -> None:
        super().__init__(source.origin.name, pa.schema([]), 0, options)
        self.format = format
        self.source = source
        # A column may first appear in the last record.
        self.names = None

    def records(self, block_size: int, budget: Budget | None = None) -> Iterator[Records]:
        """Yield the whole file as blocks of records."""
        dialect = self.record_dialect or LINES
        with self.source.open() as stream:
            yield from read_records(stream, self.name, dialect, block_size, budget=budget)

    def are_rows(self, records: Records) -> Mask:
        """Return for each record whether it is meant as a row, good or bad. Blank lines and comments are not."""
        return ~records.are_blank(LINES)

    def scan_blocks(
        self,
        parse: Callable[[Records], Parsed],
        parse_again: Callable[[Records, Extent], Parsed],
        block_size: int,
        context: Context,
    ) -> Iterator[Parsed]:
        """Scan the file, and yield each block as `parse` gives it. Later passes use `parse_again`."""
        read_all = partial(self.records, block_size)
        self.block_index = BlockIndex(self.source, self.record_dialect, None, read_all, parse_again)
        scan = TextScan(
            self.block_index, self.options.rejects is None, keeps_content=not self._is_only_copied
        )
        blocks = context.map(
            partial(self._scan_block, parse), read_all(context.budget), lambda records: 2 * records.size
        )
        for number, block in enumerate(scan.run(blocks, context)):
            if block.records and not context.cluster:
                context.budget.keep((self._records_key, number), _as_chunk(block.records), block.extent.size)
            yield block.content
        self.rows = scan.rows
        self.rejected = scan.rejected
        self.blank_lines = scan.blank_lines
        self.notes += scan.blank_lines.notes()

    def _scan_block(self, parse: Callable[[Records], Parsed], records: Records) -> ScannedBlock[Parsed]:
        parsed = parse(records)
        blank_lines = records.lines[:0]
        row_lines = records.lines
        if self.skips_blank_lines and parsed.extent.rows < len(records):
            is_blank = records.are_blank(LINES)
            blank_lines = records.lines[is_blank]
            row_lines = records.lines[self.are_rows(records) & ~is_blank]
        copied = records if self._is_only_copied and parsed.extent.rows == len(records) else None
        return ScannedBlock(parsed, parsed.extent, parsed.rejected, blank_lines, row_lines, records=copied)

    @property
    def _is_only_copied(self) -> bool:
        """Whether no value is needed after the scan, which then keeps the records and not their parsed content."""
        return self.options.only_used == ()

    @property
    def _records_key(self) -> object:
        """The budget keeps a block's records under this key and the block's number."""
        return self.block_index.key, RECORD.name

    def block_sizes(self) -> Iterator[tuple[int, int]]:
        return self.block_index.block_sizes(self.rows)

    def chunks(self, columns: Sequence[Column], span: range, context: Context) -> Iterator[LazyChunk]:
        if columns[0].name == RECORD.name:
            return self._verbatim_chunks(span, context)
        return super().chunks(columns, span, context)

    def _verbatim_chunks(self, span: range, context: Context) -> Iterator[LazyChunk]:
        """Return chunks with one column, which holds each row's record as it is written in the file."""
        bad_lines = np.array([bad_record.fault.line for bad_record in self.rejected], np.int64)

        def take_records(records: Records, extent: Extent) -> Chunk:
            if len(records) > extent.rows:
                records = records.select(self.are_rows(records) & ~np.isin(records.lines, bad_lines))
            return _as_chunk(records)

        index: BlockIndex[Any] = self.block_index
        blocks = replace(index, key=self._records_key, parse=take_records).blocks(span, context.budget)
        chunks = (
            (block.first_row, LazyChunk(block.extent.rows, block.extent.size, block.load)) for block in blocks
        )
        return clip_to_span(span, chunks)


def _as_chunk(records: Records) -> Chunk:
    return Chunk(len(records), [Cells(records.text, RECORD.type)])
