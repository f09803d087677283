"""Reads a stream. Its first rows are scanned as a table of their own, by the usual rules."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from batchcli.core.arrays import Ints
from batchcli.core.chunk import Chunk, LazyChunk, clip_to_span
from batchcli.core.column import RECORD, TEXT_AFTER, TEXT_BEFORE, Column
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
from batchcli.formats.reader import Reader
from batchcli.formats.text.chunker import Arrivals
from batchcli.formats.text.encodings import UTF8, EncodedText, open_as_text
from batchcli.formats.text.records import Dialect, Quotes
from batchcli.formats.text.rejects import Rejected, check_rejected
from batchcli.read.entry import Entry, parse_archive_path
from batchcli.read.locator import Locator, download, open_local, read_blocks
from batchcli.read.opening import MOST_LAYERS, may_be_line_by_line, open_file, open_stream_head
from batchcli.read.rejects import save_rejects
from batchcli.read.scan import Files, Scan, scan_files, scan_union
from batchcli.read.union import Union
from batchcli.runtime.storage.compression import ZIP, codec_of
from batchcli.runtime.storage.origin import STDIN, Origin, file_identity
from batchcli.shards.checksums import StreamFingerprint
from batchcli.shards.manifest import InputRecord

# A regular file's types are found from at least so many rows, since they need not be waited for.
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
        self._arrivals: Arrivals | None = None  # None if the input had to be scanned whole
        self._head_text: EncodedText | None = None
        self._fingerprint: StreamFingerprint | None = None
        # What has arrived so far.
        self.rows = 0
        self.rejected_rows = 0
        self.has_ended = False
        head = self._open(files, first_rows, cleanup)
        self.head = replace(head, table=replace(head.table, is_stream=True))

    def _open(self, files: Files, first_rows: int, cleanup: ExitStack) -> Scan:
        """Scan at least the first `first_rows` rows. An input that can't be followed line by line is scanned whole."""
        entry = files.features[0]
        if len(files.features) > 1 or not _is_one_byte_stream(entry, self._options):
            return scan_files(files, self._options, self._keys, self._context)
        arrivals = self._start_reading(entry.path, cleanup)
        is_file = file_identity(entry.path) is not None
        if may_be_line_by_line(arrivals.first_bytes(16), display_path(entry.path), self._options):
            rows = max(first_rows, _FIRST_ROWS_OF_A_FILE) if is_file else first_rows
            if head := self._scan_head(arrivals, entry, rows):
                self._arrivals = arrivals
                return head
        elif is_file and entry.path != STDIN:
            return scan_files(files, self._options, self._keys, self._context)
        return self._scan_copy(arrivals, entry)

    def _start_reading(self, path: str, cleanup: ExitStack) -> Arrivals:
        """Open a file, a pipe or a web address, and return its bytes as they arrive, decompressed."""
        name = "stdin" if path == STDIN else display_path(path)
        blocks = (
            download(path) if is_web(path) else read_blocks(cleanup.enter_context(open_local(path)), name)
        )
        self._fingerprint = StreamFingerprint(display_path(path))
        arrivals = Arrivals(map(self._fingerprint.add, blocks), name, self._context.budget)
        for _ in range(MOST_LAYERS):
            codec = codec_of(arrivals.first_bytes(16))
            if codec and codec != ZIP:
                arrivals = arrivals.decompressed(codec)
        return arrivals

    def _scan_copy(self, arrivals: Arrivals, entry: Entry) -> Scan:
        """Wait for the whole input, and scan a copy of it."""
        context = self._context
        context.note(
            f"{arrivals.name}: this format is read to its end before the first batch; CSV and JSON Lines are not"
        )
        locator = Locator(context)
        origin = locator.copy(display_path(entry.path), arrivals.blocks())
        options = self._options
        if self._head_text and not self._head_text.is_assumed:
            # The bytes were converted to UTF-8 before they were copied.
            options = replace(options, encoding=UTF8)
        return self._scan_file(entry, origin, open_file(origin, options, locator, context), options, context)

    def _scan_file(
        self, entry: Entry, origin: Origin, reader: Reader, options: InputOptions, context: Context
    ) -> Scan:
        context.begin("reading", origin.size, "B")
        return scan_union(Union([(entry, reader)], options), [origin], options, self._keys, context)

    def _scan_head(self, arrivals: Arrivals, entry: Entry, wanted_rows: int) -> Scan | None:
        """Scan enough lines to give so many rows. Return None if the format turns out not to be line by line."""
        options = self._options
        path = display_path(entry.path)
        first_bytes = arrivals.first_bytes(4)
        encoded = open_as_text(Origin(path, first_bytes, len(first_bytes)), options.encoding)
        arrivals.convert_from(encoded.encoding)
        line_count = wanted_rows + (options.skip_rows or 0)
        while True:
            head, is_whole_input = arrivals.first_lines(line_count)
            if not is_whole_input and _is_unfinished(head, options):
                # The lines are blank or end inside a quoted cell. Take more, in growing steps.
                line_count += 1 + (line_count - wanted_rows) // 2
                continue
            if not head:
                raise InputError(f"{arrivals.name}: the input is empty")
            # Only the notes of the last try count.
            held_notes = HeldNotes(Reporter())
            context = replace(self._context, reporter=held_notes)
            origin = Origin(path, head, len(head))
            self._head_text = replace(encoded, origin=origin, is_converted=True)
            reader = open_stream_head(self._head_text, options, is_whole_input, context)
            format = FORMATS[reader.format]
            if not format.is_line_by_line:
                return None
            scan = self._scan_file(entry, origin, reader, options, context)
            if options.is_verbatim and not format.can_be_verbatim:
                # The call is about to be refused, so no more rows are waited for.
                return scan
            if is_whole_input or scan.table.rows >= wanted_rows:
                break
            # Some lines gave no row of their own, as a header does not, so try again with more.
            line_count += wanted_rows - scan.table.rows
        for message in held_notes.messages:
            self._context.note(message)
        return scan

    def follow(self, table: Table, prepare: Callable[[Table], Table]) -> Iterator[Table]:
        """Yield a table for each arrival, from the first row on, with all that `prepare` has done to `table`.

        `prepare` is called again whenever a column that has held only nulls gets a type.
        """
        head = self.head.table
        needed = set(table.needed)
        columns = [RECORD] if head.is_verbatim else []
        columns += (column for column in head.columns if column.name in needed)
        if head.provenance.has_passages:
            columns += [TEXT_BEFORE, TEXT_AFTER]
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
        """Say how many bad records were set aside in all. The first was reported as it came."""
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
        """Yield these columns of all rows from the first on, and the bad records among them."""
        if self._arrivals is None:
            return self._read_scanned(columns)
        return self._read_arriving(self._arrivals, columns)

    def _read_scanned(self, columns: Sequence[Column]) -> Iterator[Arrival | Rejected]:
        table = self.head.table
        yield from self.head.rejected
        for start, chunk in each_chunk(
            table.source, columns, lambda start, chunk: (start, chunk), self._context
        ):
            yield Arrival(chunk, row_ids_at(table.row_ids, np.arange(start, start + chunk.rows)), columns)

    def _read_arriving(self, arrivals: Arrivals, columns: Sequence[Column]) -> Iterator[Arrival | Rejected]:
        assert self._head_text
        parser = self.head.readers[0].stream_parser(columns, self._context)
        next_id = 0
        for found in parser.follow(arrivals):
            if isinstance(found, Rejected):
                check_rejected(self._head_text, [found], is_strict=self._options.rejects is None)
                yield found
                next_id += 1
            else:
                yield Arrival(found, np.arange(next_id, next_id + found.rows), parser.columns)
                next_id += found.rows


def _is_one_byte_stream(entry: Entry, options: InputOptions) -> bool:
    """Whether an entry is a local file, a pipe or a web address, whose own bytes are the whole table."""
    path = entry.path
    if entry.is_listed_by_table or entry.partition or entry.members or parse_archive_path(path):
        return False
    if (
        entry.is_file_folder
        or isinstance(path, StandIn)
        or (options.named_format and options.named_format.is_table_folder)
    ):
        return False
    return is_web(path) or not is_url(path)


def _is_unfinished(head: bytes, options: InputOptions) -> bool:
    """Whether these lines are all blank, or end inside a quoted cell."""
    if not head.strip():
        return True
    is_json = head.lstrip().startswith(b"{")
    named = options.named_format
    if is_json or options.quoting == "none" or (named and "quoting" not in named.heeds):
        return False
    data = np.frombuffer(head, np.uint8)
    delimiter = options.delimiter_character or max(
        ",;\t|", key=lambda candidate: head.count(candidate.encode())
    )
    dialect = Dialect(delimiter, backslashes=options.quoting == "backslash", comment=options.comment)
    # It is not yet known whether spaces may stand before a quote, so wait only if the cell is open either way.
    return Quotes(data, replace(dialect, padded=True)).left_open and Quotes(data, dialect).left_open
