"""Opens a stream's input. Its first rows are scanned as a table of their own, by the usual rules."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from batchcli.core.chunk import Chunk, Column
from batchcli.core.context import Context
from batchcli.core.errors import InputError
from batchcli.core.messages import Reporter
from batchcli.core.record import record
from batchcli.core.urls import is_url, is_web, shown
from batchcli.formats.delimited.reader import DelimitedFile
from batchcli.formats.input_options import InputOptions
from batchcli.formats.json.reader import JsonFile
from batchcli.formats.reader import Note
from batchcli.formats.text.arrivals import Arrivals
from batchcli.formats.text.dialect import Dialect
from batchcli.formats.text.encodings import UTF8, as_text
from batchcli.formats.text.records import Quotes
from batchcli.formats.text.rejects import Rejected
from batchcli.formats.text.stream_parser import DelimitedStreamParser, JsonStreamParser, StreamParser
from batchcli.read.locator import Locator, blocks_of, downloaded, opened
from batchcli.read.opening import is_line_by_line, open_file, open_text
from batchcli.read.scan import Files, Table, scan, scan_parts
from batchcli.read.union import Union
from batchcli.runtime.storage.compression import ZIP, codec_of
from batchcli.runtime.storage.origin import STDIN, Origin, identity

# Waiting for more rows costs nothing where they are all there.
FIRST_ROWS_OF_A_FILE = 1000
_MOST_LAYERS = 3


@record
class Arrival:
    chunk: Chunk
    row_ids: np.ndarray
    columns: Sequence[Column]


class _Notes(Reporter):
    """Only those of the last try at the first rows count."""

    def __init__(self) -> None:
        self.messages: list[str] = []
        self.note = self.messages.append  # type: ignore[method-assign, assignment]


class Source:
    """`table` has the columns. Its rows may be just the first."""

    def __init__(
        self,
        options: InputOptions,
        keys: dict[str, str],
        context: Context,
        locator: Locator,
        reporter: Reporter,
    ) -> None:
        self._options, self._keys, self._context, self._locator = options, keys, context, locator
        self._reporter = reporter
        self._live: tuple[StreamParser, Arrivals] | None = None

    def open(self, files: Files, first_rows: int, cleanup: ExitStack) -> Table:
        (entry, *others), options = files.features, self._options
        path, name = entry.path, "stdin" if entry.path == STDIN else shown(entry.path)
        if others or entry.shard_folder or entry.partition or (is_url(path) and not is_web(path)):
            return self._whole(scan(files, options, self._keys, self._context, self._reporter, self._locator))
        blocks = downloaded(path) if is_web(path) else blocks_of(cleanup.enter_context(opened(path)), name)
        arrivals, is_file = Arrivals(blocks, name, self._context.budget), identity(path) is not None
        for _ in range(_MOST_LAYERS):
            if (codec := codec_of(arrivals.first_bytes(16))) and codec != ZIP:
                arrivals = arrivals.decompressed(codec)
        if is_line_by_line(arrivals.first_bytes(16), shown(path), options):
            if self._follow(arrivals, shown(path), max(first_rows, FIRST_ROWS_OF_A_FILE * is_file)):
                return self.table
        elif is_file and path != STDIN:
            return self._whole(scan(files, options, self._keys, self._context, self._reporter, self._locator))
        self._reporter.note(
            f"{name}: this format is read to its end before the first batch; CSV and JSON Lines are not"
        )
        origin = self._locator.copied(shown(path), arrivals.blocks())
        part = open_file(origin, options, self._locator, self._context.budget)
        return self._whole(
            scan_parts(Union([part]), None, [origin], options, self._keys, self._context, self._reporter)
        )

    def _whole(self, table: Table) -> Table:
        self.table = table
        return table

    @property
    def _columns(self) -> list[Column]:
        return [*self.table.columns, *self.table.keys.values()]

    def _follow(self, arrivals: Arrivals, path: str, rows: int) -> bool:
        """Whether the input is lines of text."""
        start = arrivals.first_lines(rows)[0]
        encoding = as_text(Origin(path, start, len(start)), self._options.encoding).encoding
        arrivals.convert_from(encoding)
        options, lines = replace(self._options, encoding=UTF8), rows + (self._options.skip_rows or 0)
        while True:
            (head, is_whole), notes = arrivals.first_lines(lines), _Notes()
            if not is_whole and _is_unfinished(head, options):
                lines += 1 + (lines - rows) // 2
                continue
            if not head:
                raise InputError(f"{arrivals.name}: the input is empty")
            origin = Origin(path, head, len(head))
            part = open_text(origin, options, may_be_one_document=is_whole)
            if part.format == "json":
                self._options = options
                return False
            if encoding != UTF8 and not self._options.encoding:
                part.notes.append(Note.guess(f"reading the text as {encoding}", "--encoding"))
            self.table = scan_parts(Union([part]), None, [origin], options, self._keys, self._context, notes)
            if is_whole or self.table.rows >= rows:
                break
            lines += rows - self.table.rows
        for message in notes.messages:
            self._reporter.note(message)
        if isinstance(part, DelimitedFile):
            self._live = DelimitedStreamParser(part, self._columns, self._reporter), arrivals
        else:
            assert isinstance(part, JsonFile)
            self._live = JsonStreamParser(part, self._columns, not options.features, self._reporter), arrivals
        return True

    def arrivals(self) -> Iterator[Arrival | Rejected]:
        """Each chunk has the table's columns, then its keys."""
        done = 0
        if not self._live:
            yield from self.table.rejected
            for chunk in self.table.chunks(self._columns, self._context):
                yield Arrival(
                    chunk, self.table.row_ids_at(np.arange(done, done := done + chunk.rows)), self._columns
                )
            return
        parser, arrivals = self._live
        for found in parser.follow(arrivals):
            if isinstance(found, Rejected):
                done += 1
                yield found
            else:
                yield Arrival(found, np.arange(done, done := done + found.rows), list(parser.columns))


def _is_unfinished(head: bytes, options: InputOptions) -> bool:
    """Whether these lines are blank, or end inside a quoted cell."""
    if not head.strip() or head.lstrip().startswith(b"{") or options.quoting == "none":
        return not head.strip()
    data = np.frombuffer(head, np.uint8)
    delimiters = options.delimiter_character or max(",;\t|", key=lambda it: head.count(it.encode()))
    return (
        Quotes(data, Dialect(delimiters, padded=True)).left_open
        and Quotes(data, Dialect(delimiters)).left_open
    )
