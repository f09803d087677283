"""Reads a stream. Its first rows are scanned as a table of their own, by the usual rules."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from batchcli.core.arrays import Ints
from batchcli.core.chunk import Chunk, LazyChunk, clip_to_span
from batchcli.core.column import RECORD, Column
from batchcli.core.column_finder import KeyNames
from batchcli.core.context import Context
from batchcli.core.errors import InputError
from batchcli.core.messages import counted, flag
from batchcli.core.notes import HeldNotes, Reporter, WithoutProgress
from batchcli.core.passes import each_chunk, row_ids_at
from batchcli.core.paths import StandIn, display_path, is_url, is_web
from batchcli.core.table import Table
from batchcli.formats import FORMATS
from batchcli.formats.input_options import InputOptions
from batchcli.formats.text.chunker import Arrivals
from batchcli.formats.text.encodings import UTF8, EncodedText, open_as_text
from batchcli.formats.text.records import Dialect, Quotes
from batchcli.formats.text.rejects import Rejected, check_rejected
from batchcli.read.archives import in_archive
from batchcli.read.entry import Entry
from batchcli.read.locator import Locator, blocks_of, downloaded, opened
from batchcli.read.opening import MOST_LAYERS, is_line_by_line, open_file, open_stream_head
from batchcli.read.rejects import save_rejects
from batchcli.read.scan import Files, Scan, scan, scan_readers
from batchcli.read.union import Union
from batchcli.runtime.storage.compression import ZIP, codec_of
from batchcli.runtime.storage.origin import STDIN, Origin, file_identity
from batchcli.shards.checksums import StreamFingerprint
from batchcli.shards.manifest import InputRecord

# Waiting for more rows costs nothing where they are all there.
_FIRST_ROWS_OF_A_FILE = 1000


class Arrival:
    """The rows of a stream that have arrived together. It is a `RowSource`."""

    def __init__(self, chunk: Chunk, row_ids: Ints, columns: Sequence[Column]) -> None:
        self._chunk = chunk
        self.rows = chunk.rows
        self.row_ids = row_ids
        # A column that has held only nulls so far may have got a type.
        self.columns = {column.name: column for column in columns}
        self._cells = dict(zip(self.columns, chunk.columns, strict=True))

    def chunks(self, columns: Sequence[Column], span: range, context: Context) -> Iterator[LazyChunk]:
        chunk = replace(self._chunk, columns=[self._cells[column.name] for column in columns])
        return clip_to_span(span, [(0, LazyChunk(self.rows, 0, lambda: chunk))])

    def block_sizes(self) -> Iterator[tuple[int, int]]:
        yield self.rows, 0


class Stream:
    """An input that is read once, as it arrives. The table of `head` has its columns, and at least its first rows."""

    def __init__(
        self,
        files: Files,
        options: InputOptions,
        keys: KeyNames,
        first_rows: int,
        cleanup: ExitStack,
        context: Context,
    ) -> None:
        self._options = options
        self._keys = keys
        self._context = context
        self._arrivals: Arrivals | None = None  # unless the input had to be scanned whole
        self._head_text: EncodedText | None = None
        self._fingerprint: StreamFingerprint | None = None
        # What has arrived so far.
        self.rows = 0
        self.rejected_rows = 0
        self.has_ended = False
        head = self._open(files, first_rows, cleanup)
        self.head = replace(head, table=replace(head.table, is_stream=True))

    def _open(self, files: Files, first_rows: int, cleanup: ExitStack) -> Scan:
        (entry, *others), options, context = files.features, self._options, self._context
        path, name = entry.path, "stdin" if entry.path == STDIN else display_path(entry.path)
        is_listed = (
            entry.shard_folder
            or entry.partition
            or entry.delta_table
            or (options.named_format and options.named_format.is_table_folder)
            or in_archive(path)
            or entry.members
            or isinstance(path, StandIn)
        )
        if others or is_listed or (is_url(path) and not is_web(path)):
            return scan(files, options, self._keys, context)
        blocks = downloaded(path) if is_web(path) else blocks_of(cleanup.enter_context(opened(path)), name)
        self._fingerprint = StreamFingerprint(display_path(path))
        blocks = map(self._fingerprint.add, blocks)
        arrivals, is_file = Arrivals(blocks, name, context.budget), file_identity(path) is not None
        for _ in range(MOST_LAYERS):
            if (codec := codec_of(arrivals.first_bytes(16))) and codec != ZIP:
                arrivals = arrivals.decompressed(codec)
        if is_line_by_line(arrivals.first_bytes(16), display_path(path), options):
            if head := self._follow(
                arrivals, entry, max(first_rows, _FIRST_ROWS_OF_A_FILE if is_file else 0)
            ):
                return head
        elif is_file and path != STDIN:
            return scan(files, options, self._keys, context)
        context.note(
            f"{name}: this format is read to its end before the first batch; CSV and JSON Lines are not"
        )
        locator = Locator(context)
        origin = locator.copied(display_path(path), arrivals.blocks())
        context.begin("reading", origin.size, "B")
        if self._head_text and not self._head_text.is_assumed:
            # The copy was made after the conversion.
            options = replace(options, encoding=UTF8)
        reader = open_file(origin, options, locator, context)
        return scan_readers(Union([(entry, reader)], options), None, [origin], options, self._keys, context)

    def _follow(self, arrivals: Arrivals, entry: Entry, rows: int) -> Scan | None:
        """Scan the first rows, and prepare to read on. Return None unless the input is lines of text."""
        options = self._options
        path = display_path(entry.path)
        start = arrivals.first_bytes(4)
        encoded = open_as_text(Origin(path, start, len(start)), options.encoding)
        arrivals.convert_from(encoded.encoding)
        lines = rows + (options.skip_rows or 0)
        while True:
            head, is_whole = arrivals.first_lines(lines)
            if not is_whole and _is_unfinished(head, options):
                lines += 1 + (lines - rows) // 2
                continue
            if not head:
                raise InputError(f"{arrivals.name}: the input is empty")
            # Only the notes of the last try count.
            held = HeldNotes(Reporter())
            context = replace(self._context, reporter=held)
            origin = Origin(path, head, len(head))
            self._head_text = replace(encoded, origin=origin, is_converted=True)
            reader = open_stream_head(self._head_text, options, is_whole, context)
            if not FORMATS[reader.format].is_line_by_line:
                return None
            context.begin("reading", origin.size, "B")
            found = scan_readers(
                Union([(entry, reader)], options), None, [origin], options, self._keys, context
            )
            if options.is_verbatim and not FORMATS[reader.format].can_be_verbatim:
                # It is about to be refused.
                return found
            if is_whole or found.table.rows >= rows:
                break
            lines += rows - found.table.rows
        for message in held.messages:
            self._context.note(message)
        self._arrivals = arrivals
        return found

    def follow(self, table: Table, prepare: Callable[[Table], Table]) -> Iterator[Table]:
        """Yield a table for each arrival, from the first row on, with all that `prepare` has done to `table`.

        `prepare` is called again whenever a column that has held only nulls gets a type.
        """
        head = self.head.table
        needed = set(table.needed)
        columns = [RECORD] if head.is_verbatim else []
        columns += (column for column in head.columns if column.name in needed)
        types = [column.type for column in columns]
        # A stream has no end by which to show progress, and its arrivals are too small to share among threads.
        in_this_thread = replace(self._context, reporter=WithoutProgress(self._context), executor=None)
        self._context.begin("streaming", None, "rows")
        for arrival in self._set_rejects_aside(self._read(columns)):
            new_types = [column.type for column in arrival.columns.values()]
            if new_types != types:
                types = new_types
                table = prepare(head.with_columns(arrival.columns))
            self._context.advance(arrival.rows)
            self.rows += arrival.rows
            yield table.with_later_rows(arrival, arrival.row_ids, in_this_thread)
        self.has_ended = True

    def input_record(self) -> InputRecord | None:
        """Return the size and fingerprint of all that has arrived, or None if the input was scanned whole."""
        return self._fingerprint.record() if self._fingerprint and self._arrivals else None

    def report_rejects(self) -> None:
        if self.rejected_rows > 1:
            self._context.note(
                f"{flag('--rejects')} set {counted(self.rejected_rows, 'bad record')} aside in all"
            )

    def _set_rejects_aside(self, records: Iterator[Arrival | Rejected]) -> Iterator[Arrival]:
        """Write each bad record to the file of --rejects at once, since the end may never come."""
        path = self._options.rejects
        if path is not None:
            save_rejects(path, [], "w")
        for found in records:
            if isinstance(found, Arrival):
                yield found
                continue
            assert path is not None
            save_rejects(path, [found], "a")
            self.rejected_rows += 1
            if self.rejected_rows == 1:
                self._context.note(
                    f"{flag('--rejects')} sets bad records aside in {path}; the first is {found.summary}"
                )

    def _read(self, columns: Sequence[Column]) -> Iterator[Arrival | Rejected]:
        table = self.head.table
        start = 0
        if self._arrivals is None:
            yield from self.head.rejected
            for chunk in each_chunk(table.source, columns, lambda _, chunk: chunk, self._context):
                yield Arrival(chunk, row_ids_at(table.row_ids, np.arange(start, start + chunk.rows)), columns)
                start += chunk.rows
            return
        assert self._head_text
        parser = self.head.readers[0].stream_parser(columns, self._context)
        for found in parser.follow(self._arrivals):
            if isinstance(found, Rejected):
                check_rejected(self._head_text, [found], is_strict=self._options.rejects is None)
                yield found
                start += 1
            else:
                yield Arrival(found, np.arange(start, start + found.rows), parser.columns)
                start += found.rows


def _is_unfinished(head: bytes, options: InputOptions) -> bool:
    """Whether these lines are blank, or end inside a quoted cell."""
    if (
        not head.strip()
        or head.lstrip().startswith(b"{")
        or options.quoting == "none"
        or (options.named_format and "quoting" not in options.named_format.heeds)
    ):
        return not head.strip()
    data = np.frombuffer(head, np.uint8)
    delimiters = options.delimiter_character or max(",;\t|", key=lambda it: head.count(it.encode()))
    dialect = Dialect(delimiters, backslashes=options.quoting == "backslash", comment=options.comment)
    return Quotes(data, replace(dialect, padded=True)).left_open and Quotes(data, dialect).left_open
