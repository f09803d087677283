"""Opens the files of an input. A fast path lets neighbouring small files share a reader, since each has a high cost.

Text files are joined end to end, and a typed format may have a `FileRun`. If the files give any reason to name one of
them (an error, a note, a rejected record), each is read alone.
"""

import io
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import field, replace
from itertools import accumulate

import numpy as np

from batchcli.core import prices, text
from batchcli.core.arrays import Ints
from batchcli.core.cell_stats import Example
from batchcli.core.context import Context
from batchcli.core.errors import BatchcliError
from batchcli.core.record import record
from batchcli.formats import FORMAT_OF_SUFFIX, FORMATS, Format
from batchcli.formats.delimited.odd_rows import is_total
from batchcli.formats.input_options import InputOptions
from batchcli.formats.reader import FileRun, Reader
from batchcli.formats.text.chunker import cut_records
from batchcli.formats.text.records import LINES, Dialect
from batchcli.read.entry import Entry, Partition, suffix_of
from batchcli.read.locator import Located, Locator
from batchcli.read.opening import open_entry, open_file
from batchcli.runtime.storage.compression import codec_of
from batchcli.runtime.storage.origin import Origin, reading

_JOINED_FORMATS = {suffix: format for suffix, format in FORMAT_OF_SUFFIX.items() if format.joins_small_files}
_PLAIN_CSV = {"delimiter": ",", "quoting": "standard", "header": True, "skip_rows": 0}


class FileOpener:
    """Gives each file a reader, or a share in one, and reserves the memory that the readers take."""

    def __init__(
        self,
        inputs: Sequence[Located],
        options: InputOptions,
        are_apart: bool,
        locator: Locator,
        context: Context,
    ) -> None:
        """If the files `are_apart`, no reader has the rows of more than one."""
        self._inputs = inputs
        self._options = options
        self._are_apart = are_apart or options.source_column is not None or bool(options.embed)
        self._locator = locator
        self._context = context
        self._is_fast = context.tuning.fast_paths and not context.cluster
        self._opened: list[tuple[Entry, Reader]] = []
        self._position = 0  # of the next file to open

    def open_all(self) -> list[tuple[Entry, Reader]]:
        """Return the readers in order, each with the entry of its first file."""
        while self._position < len(self._inputs):
            texts = self._find_joinable_texts()
            if len(texts) > 1:
                self._open_texts(texts)
            else:
                self._open_next()
        return self._opened

    def _add(self, reader: Reader, shares_columns: bool = False) -> None:
        """Take a reader for the next files, and reserve its memory."""
        entry, _ = self._inputs[self._position]
        stored_columns = 0 if shares_columns else len(reader.names or ())
        added_columns = len(entry.partition) + len(entry.delta_partitions) + bool(self._options.source_column)
        readers_left = (len(self._inputs) - self._position) // reader.file_count
        self._context.budget.reserve(
            prices.reader(stored_columns, added_columns, len(self._inputs), readers_left)
        )
        self._opened.append((entry, reader))
        self._position += reader.file_count

    def _open_alone(self) -> Reader:
        entry, origin = self._inputs[self._position]
        return open_entry(entry, origin, self._options, self._locator, self._context)

    def _add_alone(self, count: int) -> None:
        for _ in range(count):
            self._add(self._open_alone())

    def _open_next(self) -> None:
        """Open the next file, and with it those that its format lets share its reader."""
        first = self._open_alone()
        run = self._start_run(first)
        if run is None or run.file_count < 2:
            self._add(first)
        elif _scan_quietly(run, self._context):
            self._add_parts(run)
        else:
            self._add(first)
            self._add_alone(run.file_count - 1)

    def _start_run(self, first: Reader) -> FileRun | None:
        """Return a reader for the open file `first` and for the like files after it, if its format has one."""
        first_entry, _ = self._inputs[self._position]
        is_last = self._position == len(self._inputs) - 1
        format = FORMATS[first.format]
        if not (self._is_fast and format.file_run) or first_entry.shard_folder or is_last:
            return None

        def list_following() -> Iterator[Origin]:
            for position in range(self._position + 1, len(self._inputs)):
                entry, origin = self._inputs[position]
                if entry.shard_folder or entry.delta_table != first_entry.delta_table:
                    return
                yield origin

        run: FileRun = format.load("file_run")(first, list_following(), self._context)
        return run

    def _add_parts(self, run: FileRun) -> None:
        """Take a reader for each stretch of a run whose files come from one INPUT and get the same added columns."""
        entries = [entry for entry, _ in self._inputs[self._position : self._position + run.file_count]]
        start = 0
        for stop in range(1, len(entries) + 1):
            if stop == len(entries) or self._are_apart or not _is_same_part(entries[start], entries[stop]):
                self._add(run.part(start, stop), shares_columns=start > 0)
                start = stop

    def _find_joinable_texts(self) -> list[Origin]:
        """Return the next text files, as far as they may be joined. The table's first file is always read alone."""
        options = self._options
        if not (self._is_fast and self._opened) or self._are_apart or options.encoding or options.comment:
            return []
        kind = _find_join_kind(*self._inputs[self._position])
        bytes_left = self._context.chunk_size(1)
        texts = []
        for position in range(self._position, len(self._inputs)):
            entry, origin = self._inputs[position]
            bytes_left -= origin.size
            if kind is None or bytes_left < 0 or _find_join_kind(entry, origin) != kind:
                break
            texts.append(origin)
        return texts

    def _open_texts(self, texts: Sequence[Origin]) -> None:
        _, first = self._opened[0]
        if joined := _scan_joined(texts, first, self._options, self._locator, self._context):
            self._add(joined)
        else:
            self._add_alone(len(texts))


def _scan_quietly(run: FileRun, context: Context) -> bool:
    """Scan a run, and return whether that gave neither an error nor a note."""
    try:
        run.scan(context)
    except BatchcliError:
        return False
    run.is_scanned = True
    return not run.notes


def _is_same_part(first: Entry, second: Entry) -> bool:
    return (
        first.argument_number == second.argument_number
        and first.partition == second.partition
        and first.delta_columns == second.delta_columns
    )


def _find_join_kind(entry: Entry, origin: Origin) -> tuple[Format, Partition] | None:
    """Return what two files must have in common to be joined, or None for a file that is never joined."""
    if entry.shard_folder or entry.members or origin.is_remote:
        return None
    format = _JOINED_FORMATS.get(suffix_of(entry.path))
    return (format, entry.partition) if format else None


@record
class _JoinedText(Origin):
    """The lines of several files under one header. They are held for the scan, and read again for a later pass."""

    files: Sequence[Origin] = ()
    header: bytes = b""
    held: list[bytes] = field(default_factory=list)  # the joined bytes, until the scan is over

    def open_stored(self, reads_ahead: bool = True) -> io.BufferedIOBase:
        if self.held:
            return io.BytesIO(self.held[0])
        return io.BytesIO(_join_lines(self.header, map(_read_lines, self.files)))


def _read_lines(origin: Origin) -> bytes:
    """Return a file's bytes, with a line break at their end."""
    with reading(origin.name), origin.open_stored() as file:
        data = file.read(origin.size)
    return data if data.endswith(b"\n") else data + b"\n"


def _join_lines(header: bytes, contents: Iterable[bytes]) -> bytes:
    """Join the contents of files that all start with this header, and keep the header once."""
    return b"".join([header, *(content[len(header) :] for content in contents)])


def _scan_joined(
    files: Sequence[Origin], first_reader: Reader, options: InputOptions, locator: Locator, context: Context
) -> Reader | None:
    """Scan small text files as one concatenated file, and return its reader.

    Return None on anything unusual, so that the files are read one by one and each message names the right file.
    `first_reader` has read the table's first file alone, and shows which columns to expect.
    """
    format = _JOINED_FORMATS[suffix_of(files[0].path)]
    try:
        concatenation = _join_text(files, "header" in format.heeds)
        if concatenation is None:
            return None
        origin, first_lines = concatenation
        reader = open_file(origin, options, locator, context)
        if (
            reader.format != format.name
            or reader.names != first_reader.names
            or not _has_plain_dialect(reader)
        ):
            return None
        reader.scan(context)
    except BatchcliError:
        return None
    origin.held.clear()
    if (
        reader.notes
        or reader.rejected
        or any(column.refusal or column.written_as for column in reader.columns)
    ):
        return None
    for column in reader.columns:
        if column.stats:
            examples = column.stats.examples
            for kind, example in examples.items():
                examples[kind] = _place_in_own_file(example, files, first_lines)
    reader.is_scanned = True
    reader.file_count = len(files)
    return reader


def _join_text(files: Sequence[Origin], has_header: bool) -> tuple[_JoinedText, Ints] | None:
    """Return the joined text, and the line in it at which each file's records start, or None if they don't join."""
    contents = list(map(_read_lines, files))
    header = contents[0][: contents[0].index(b"\n") + 1] if has_header else b""
    if not all(_can_follow(header, content) for content in contents):
        return None
    data = _join_lines(header, contents)
    starts = list(accumulate((len(content) - len(header) for content in contents[:-1]), initial=len(header)))
    first_lines = _find_lines(data, starts, Dialect() if header else LINES)
    if first_lines is None:
        return None
    return _JoinedText(files[0].path, b"", len(data), files=files, header=header, held=[data]), first_lines


def _can_follow(header: bytes, content: bytes) -> bool:
    """Whether a file is plain text that starts with this header, and has no total in its last line."""
    if not content.startswith(header) or content.isspace() or codec_of(content):
        return False
    last_line = content.rstrip().rpartition(b"\n")[2]
    return not (header and is_total(last_line))


def _has_plain_dialect(reader: Reader) -> bool:
    dialect = reader.dialect()
    return dialect is None or _PLAIN_CSV.items() <= dialect.items()


def _find_lines(data: bytes, starts: Sequence[int], dialect: Dialect) -> Ints | None:
    """Return the line number at each of these offsets, or None unless a record starts at each.

    That keeps a quote which one file leaves open from reaching into the next.
    """
    copy = text.allocate(len(data))
    copy[:] = np.frombuffer(data, np.uint8)
    records, line_count = cut_records(copy, dialect, 1, True, None)
    offsets = text.offsets_of(records.text)
    if records.faults or not np.isin(starts, offsets).all():
        return None
    lines: Ints = np.append(records.lines, line_count + 1)[np.searchsorted(offsets, starts)]
    return lines


def _place_in_own_file(example: Example, files: Sequence[Origin], first_lines: Ints) -> Example:
    """Return an example of the joined text with the file and the line that it really has."""
    number = int(np.searchsorted(first_lines, example.line, side="right")) - 1
    lines_before = int(first_lines[number] - first_lines[0])
    return replace(example, file=files[number].name, line=example.line - lines_before)
