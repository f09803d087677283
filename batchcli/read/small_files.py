"""A fast path: neighbouring small files are read as one, since each reader has a high fixed cost.

Where the joined text gives any reason to name a file (an error, a note, a rejected record), each is read alone.
"""

import io
from collections.abc import Iterator, Sequence
from dataclasses import field, replace
from itertools import accumulate

import numpy as np

from batchcli.core import text
from batchcli.core.arrays import Ints
from batchcli.core.cell_stats import Example
from batchcli.core.context import Context
from batchcli.core.errors import BatchcliError
from batchcli.core.record import record
from batchcli.formats import FORMAT_OF_SUFFIX
from batchcli.formats.delimited.odd_rows import is_total
from batchcli.formats.input_options import InputOptions
from batchcli.formats.reader import Reader
from batchcli.formats.text.chunker import cut_records
from batchcli.formats.text.records import LINES, Dialect
from batchcli.read.entry import Entry, suffix_of
from batchcli.read.locator import Locator
from batchcli.read.opening import open_file
from batchcli.runtime.storage.compression import codec_of
from batchcli.runtime.storage.origin import Origin, reading

Input = tuple[Entry, Origin]
_SUFFIXES = {suffix: format for suffix, format in FORMAT_OF_SUFFIX.items() if format.joins_small_files}
_PLAIN_CSV = {"delimiter": ",", "quoting": "standard", "header": True, "skip_rows": 0}


def runs(inputs: Sequence[Input], most_bytes: int) -> Iterator[list[Input]]:
    """The inputs in order, with those that may be joined in one list."""
    run, size, last_kind = list[Input](), 0, None
    for entry, origin in inputs:
        format = (
            None
            if entry.shard_folder or entry.members or origin.is_remote
            else _SUFFIXES.get(suffix_of(entry.path))
        )
        kind = format and (format, entry.partition)
        if run and not (kind and kind == last_kind and size + origin.size <= most_bytes):
            yield run
            run, size = [], 0
        run.append((entry, origin))
        size, last_kind = size + origin.size, kind
    if run:
        yield run


@record
class _Joined(Origin):
    """The files' bytes, with one header. They are held just for the scan, and read again for a later pass."""

    files: Sequence[Origin] = ()
    header: bytes = b""
    held: list[bytes] = field(default_factory=list)

    def open_stored(self, reads_ahead: bool = True) -> io.BufferedIOBase:
        return io.BytesIO(self.held[0] if self.held else _join(self.header, map(_whole_lines, self.files)))


def _whole_lines(origin: Origin) -> bytes:
    with reading(origin.name), origin.open_stored() as file:
        data = file.read(origin.size)
    return data if data.endswith(b"\n") else data + b"\n"


def _join(header: bytes, files: Iterator[bytes]) -> bytes:
    return b"".join([header, *(it[len(header) :] for it in files)])


def scan_joined(
    files: Sequence[Origin], first: Reader, options: InputOptions, locator: Locator, context: Context
) -> Reader | None:
    """One scanned reader for them all, or None. `first` is the table's first input, which is read alone."""
    format = _SUFFIXES[suffix_of(files[0].path)]
    try:
        contents = list(map(_whole_lines, files))
        header = contents[0][: contents[0].index(b"\n") + 1] if "header" in format.heeds else b""
        if not all(it.startswith(header) and not (it.isspace() or codec_of(it)) for it in contents):
            return None
        if header and any(is_total(it.rstrip().rpartition(b"\n")[2]) for it in contents):
            return None
        data = _join(header, iter(contents))
        starts = list(accumulate((len(it) - len(header) for it in contents[:-1]), initial=len(header)))
        if (lines := _lines_at(data, starts, Dialect() if header else LINES)) is None:
            return None
        origin = _Joined(files[0].path, b"", len(data), files=files, header=header, held=[data])
        reader = open_file(origin, options, locator, context)
        if reader.format != format.name or reader.names != first.names or not _is_plain(reader):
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
    for examples in (it.stats.examples for it in reader.columns if it.stats):
        examples.update({kind: _in_its_file(it, files, lines) for kind, it in examples.items()})
    reader.is_scanned = True
    return reader


def _is_plain(reader: Reader) -> bool:
    return (dialect := reader.dialect()) is None or _PLAIN_CSV.items() <= dialect.items()


def _lines_at(data: bytes, starts: Sequence[int], dialect: Dialect) -> Ints | None:
    """The line at each offset, provided that a record starts there: a quote left open must not reach the next file."""
    copy = text.allocate(len(data))
    copy[:] = np.frombuffer(data, np.uint8)
    records, lines = cut_records(copy, dialect, 1, True, None)
    offsets = text.offsets_of(records.text)
    if records.faults or not np.isin(starts, offsets).all():
        return None
    found: Ints = np.append(records.lines, lines + 1)[np.searchsorted(offsets, starts)]
    return found


def _in_its_file(example: Example, files: Sequence[Origin], lines: Ints) -> Example:
    nth = int(np.searchsorted(lines, example.line, side="right")) - 1
    return replace(example, file=files[nth].name, line=example.line - int(lines[nth] - lines[0]))
