"""Opens the files of an input. A fast path reads neighbouring small files as one, since each reader has a high cost.

If the joined files give any reason to name one of them (an error, a note, a rejected record), each is read alone.
"""

import io
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import field, replace
from itertools import accumulate

import numpy as np

from batchcli.core import text
from batchcli.core.arrays import Ints
from batchcli.core.cell_stats import Example
from batchcli.core.context import Context
from batchcli.core.errors import BatchcliError
from batchcli.core.record import record
from batchcli.formats import FORMAT_OF_SUFFIX, Format
from batchcli.formats.delimited.odd_rows import is_total
from batchcli.formats.input_options import InputOptions
from batchcli.formats.reader import Reader
from batchcli.formats.text.chunker import cut_records
from batchcli.formats.text.records import LINES, Dialect
from batchcli.read.entry import Entry, Partition, suffix_of
from batchcli.read.locator import Located, Locator
from batchcli.read.opening import open_entry, open_file
from batchcli.runtime.storage.compression import codec_of
from batchcli.runtime.storage.origin import Origin, reading

_JOINED_FORMATS = {suffix: format for suffix, format in FORMAT_OF_SUFFIX.items() if format.joins_small_files}
_PLAIN_CSV = {"delimiter": ",", "quoting": "standard", "header": True, "skip_rows": 0}


def open_files(
    inputs: Sequence[Located], options: InputOptions, may_join: bool, locator: Locator, context: Context
) -> list[tuple[Entry, Reader]]:
    """Return a reader for each file. With `may_join`, several small files may share one, under the first's entry."""
    first_entry, first_origin = inputs[0]
    first = open_entry(first_entry, first_origin, options, locator, context)
    opened = [(first_entry, first)]
    for group in _group_neighbours(inputs[1:], context.chunk_size(1) if may_join else 0):
        joined = None
        if len(group) > 1:
            joined = _scan_joined([origin for _, origin in group], first, options, locator, context)
        if joined:
            opened.append((group[0][0], joined))
        else:
            opened += [
                (entry, open_entry(entry, origin, options, locator, context)) for entry, origin in group
            ]
    return opened


def _group_neighbours(inputs: Sequence[Located], most_bytes: int) -> Iterator[list[Located]]:
    """Yield the inputs in order. Neighbours that may be joined, and that fit `most_bytes` together, share a list."""
    group: list[Located] = []
    group_bytes = 0
    group_kind = None
    for entry, origin in inputs:
        kind = _find_join_kind(entry, origin)
        if group and not (kind and kind == group_kind and group_bytes + origin.size <= most_bytes):
            yield group
            group = []
            group_bytes = 0
        group.append((entry, origin))
        group_bytes += origin.size
        group_kind = kind
    if group:
        yield group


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
    files: Sequence[Origin], first: Reader, options: InputOptions, locator: Locator, context: Context
) -> Reader | None:
    """Return one scanned reader for these text files, or None. `first` is the table's first file, read alone."""
    format = _JOINED_FORMATS[suffix_of(files[0].path)]
    try:
        joined = _join_text(files, "header" in format.heeds)
        if joined is None:
            return None
        origin, first_lines = joined
        reader = open_file(origin, options, locator, context)
        if reader.format != format.name or reader.names != first.names or not _has_plain_dialect(reader):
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
