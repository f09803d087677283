"""Writes one large Parquet file on all cores.

Arrow's writer uses one thread. So each segment becomes a Parquet file of its own, on any worker, and those files are
joined: their pages go end to end, and one footer lists all their row groups at their new offsets. A footer is a
FileMetaData struct of parquet.thrift, in Thrift's compact protocol.
"""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple, TypeAlias

import pyarrow as pa

from batchcli.core import prices
from batchcli.core.context import Context
from batchcli.formats.typed.shards import SegmentWriter, TableWriter, TypedEncoder, write_in_memory
from batchcli.runtime.storage.files import Payload

_MAGIC = b"PAR1"
# The ids of the fields that lead to a value, from the footer's root. The items of a list add 0.
FieldPath: TypeAlias = tuple[int, ...]
_ROW_COUNT = (3,)
_ROW_GROUPS = (4,)
_ROW_GROUP = (*_ROW_GROUPS, 0)
_ORDINAL = (*_ROW_GROUP, 7)
_CHUNK = (*_ROW_GROUP, 1, 0)
# Where a row group, a column chunk, its first data page and its dictionary page start. An offset of 0 is unset.
_OFFSETS = {(*_ROW_GROUP, 5), (*_CHUNK, 2), (*_CHUNK, 3, 9), (*_CHUNK, 3, 11)}
_WANTED = {_ROW_COUNT, _ROW_GROUPS, _ROW_GROUP, _ORDINAL, *_OFFSETS}
# An ordinal has 16 bits, and only encrypted files use it.
_MOST_ORDINALS = 1 << 15

# The compact protocol's codes for types.
_BOOLEANS = (1, 2)
_INTEGERS = (4, 5, 6)
_BINARY = 8
_LIST = 9
_STRUCT = 12
_FIXED_SIZES = {1: 1, 2: 1, 3: 1, 7: 8}
# A list header holds a shorter length itself.
_LONG_LIST = 15


class _Value(NamedTuple):
    """Where a value lies in a footer."""

    path: FieldPath
    start: int
    stop: int
    number: int  # if it is an integer


class _FooterReader:
    """Walks through a footer, and finds the values that joining has to change."""

    def __init__(self, footer: bytes) -> None:
        self._footer = footer
        self._position = 0
        self.values: list[_Value] = []  # in the order of their ends
        self._read_value(_STRUCT, ())

    def _read_value(self, type: int, path: FieldPath) -> None:
        start = self._position
        number = 0
        if type in _INTEGERS:
            number = self._read_integer()
        elif type == _BINARY:
            size = self._read_varint()
            self._position += size
        elif type == _LIST:
            self._read_items(path)
        elif type == _STRUCT:
            self._read_fields(path)
        else:
            self._position += _FIXED_SIZES[type]
        if path in _WANTED:
            self.values.append(_Value(path, start, self._position, number))

    def _read_items(self, path: FieldPath) -> None:
        length, type = divmod(self._read_byte(), 16)
        if length == _LONG_LIST:
            length = self._read_varint()
        for _ in range(length):
            self._read_value(type, (*path, 0))

    def _read_fields(self, path: FieldPath) -> None:
        field = 0
        while header := self._read_byte():
            step, type = divmod(header, 16)
            field = field + step if step else self._read_integer()
            # A boolean field has its value in its header.
            if type not in _BOOLEANS:
                self._read_value(type, (*path, field))

    def _read_byte(self) -> int:
        self._position += 1
        return self._footer[self._position - 1]

    def _read_varint(self) -> int:
        number = 0
        shift = 0
        while (byte := self._read_byte()) >= 128:
            number |= (byte - 128) << shift
            shift += 7
        return number | byte << shift

    def _read_integer(self) -> int:
        half, is_negative = divmod(self._read_varint(), 2)
        return -half - 1 if is_negative else half


def _write_varint(number: int) -> bytes:
    written = bytearray()
    while number >= 128:
        number, low_bits = divmod(number, 128)
        written.append(128 + low_bits)
    written.append(number)
    return bytes(written)


def _write_integer(number: int) -> bytes:
    """Write an integer that is not negative."""
    return _write_varint(2 * number)


def _write_list_of_structs(structs: list[bytes]) -> bytes:
    header = bytes([16 * min(len(structs), _LONG_LIST) + _STRUCT])
    if len(structs) >= _LONG_LIST:
        header += _write_varint(len(structs))
    return b"".join([header, *structs])


class _JoinedFile:
    """Joins Parquet files that have one schema, and neither page indexes nor Bloom filters."""

    def __init__(self) -> None:
        self._size = 0
        self._rows = 0
        self._row_groups: list[bytes] = []
        # Of the latest footer: what comes before its row count, between that and its row groups, and after those.
        self._frame = (b"", b"", b"")

    def add(self, file: memoryview) -> Payload:
        """Take a whole file, and return the next bytes of the joined one."""
        footer_size = int.from_bytes(file[-8:-4], "little")
        footer = bytes(file[-8 - footer_size : -8])
        # Only the first file keeps its opening magic number.
        start = len(_MAGIC) if self._size else 0
        pages = file[start : -8 - footer_size]
        values = _FooterReader(footer).values
        self._take_row_groups(footer, values, shift=self._size - start)
        self._size += len(pages)

        row_count, row_groups = (value for value in values if value.path in (_ROW_COUNT, _ROW_GROUPS))
        self._rows += row_count.number
        between = footer[row_count.stop : row_groups.start]
        self._frame = (footer[: row_count.start], between, footer[row_groups.stop :])
        return [pages]

    def _take_row_groups(self, footer: bytes, values: list[_Value], shift: int) -> None:
        """Keep each row group of a footer, with its offsets moved by `shift`."""
        changes: list[_Value] = []
        for value in values:
            if value.path in _OFFSETS and value.number:
                changes.append(value._replace(number=value.number + shift))
            elif value.path == _ORDINAL:
                changes.append(value._replace(number=len(self._row_groups) % _MOST_ORDINALS))
            elif value.path == _ROW_GROUP:
                self._row_groups.append(b"".join(_rewrite(footer, value, changes)))
                changes = []

    def close(self) -> Payload:
        """Return the end of the joined file."""
        before, between, after = self._frame
        footer = (
            before + _write_integer(self._rows) + between + _write_list_of_structs(self._row_groups) + after
        )
        return [footer, len(footer).to_bytes(4, "little"), _MAGIC]


def _rewrite(footer: bytes, whole: _Value, changes: list[_Value]) -> Iterator[bytes]:
    """Yield the bytes of one value of the footer, with new numbers for some integers inside it."""
    position = whole.start
    for change in changes:
        yield footer[position : change.start]
        yield _write_integer(change.number)
        position = change.stop
    yield footer[position : whole.stop]


class RowGroupWriter(SegmentWriter):
    """Writes a Parquet file, and encodes several of its segments at once if there is memory to spare."""

    def __init__(self, encoder: TypedEncoder, context: Context | None) -> None:
        super().__init__(encoder)
        self._executor = context.executor if context else None
        self._most_in_flight = 0
        if context and context.executor:
            spare = prices.spare_segments(context.budget.room, encoder.segment_bytes)
            self._most_in_flight = min(context.threads - 1, spare)
        self._in_flight: deque[Future[memoryview]] = deque()
        self._open: Callable[[pa.NativeFile], TableWriter] | None = None
        self._joined = _JoinedFile()

    def _write_segment(self) -> Payload:
        if self._open and self._executor and self._most_in_flight:
            rows, _ = self._take_waiting()
            self._in_flight.append(self._executor.submit(partial(self._encode_rows, self._open, rows)))
            return self._finish_segments(self._most_in_flight)
        table, size = self._take_table()
        self._open = self._open or self._encoder.make_opener(table, size)
        file = write_in_memory(self._open, table)
        del table
        self._release_memory()
        return self._joined.add(file)

    def _encode_rows(self, open: Callable[[pa.NativeFile], TableWriter], rows: list[pa.Array]) -> memoryview:
        return write_in_memory(open, self._encoder.make_table(rows))

    def _finish_segments(self, most_left: int = 0) -> Payload:
        """Wait for the oldest segments, until only so many are in flight, and return their bytes."""
        files = [self._in_flight.popleft().result() for _ in range(len(self._in_flight) - most_left)]
        return [piece for file in files for piece in self._joined.add(file)]

    def flush(self) -> Payload:
        return [*super().flush(), *self._finish_segments()]

    def _end_file(self) -> Payload:
        return self._joined.close()
