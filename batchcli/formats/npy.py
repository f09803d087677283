"""Reads NumPy's arrays, alone in a file or as the members of an archive. No pickle is ever loaded."""

import ast
import math
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import IO, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from batchcli.core.context import Context
from batchcli.core.errors import InputError, OptionError
from batchcli.core.messages import counted, flag, reason
from batchcli.core.options import split_commas
from batchcli.core.record import record
from batchcli.formats.input_options import InputOptions
from batchcli.formats.reader import check_width
from batchcli.formats.typed.reader import Placed, TypedReader
from batchcli.runtime.storage.compression import DAMAGE
from batchcli.runtime.storage.origin import Origin

_HEADER_OFFSET = 8
# This has room for the limit of columns. NumPy's own default is 10 kB.
_LONGEST_HEADER = 8 << 20
# For each of these units of time, the nearest unit that Arrow has.
_FINER_UNITS = {"m": "s", "h": "s", "W": "D"}
_TEXT_TYPES = {"U": pa.string(), "S": pa.binary()}


@record
class StoredArray:
    """The place and layout of an array in a .npy file, or in a member of an archive."""

    member: str | None
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    is_fortran_order: bool
    offset: int  # of its data

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    def read(self, file: IO[bytes], start: int, stop: int) -> NDArray[Any]:
        """Return the rows `start:stop` of the array."""
        shape = (stop - start, *self.shape[1:])
        if not self.is_fortran_order:
            return np.ndarray(shape, self.dtype, self._read_items(file, start, stop, self.row_bytes))
        column_starts = range(0, math.prod(self.shape), self.shape[0] or 1)
        columns = [
            self._read_items(file, first + start, first + stop, self.dtype.itemsize)
            for first in column_starts
        ]
        return np.ndarray(shape, self.dtype, b"".join(columns), order="F")

    def _read_items(self, file: IO[bytes], start: int, stop: int, item_bytes: int) -> bytes:
        size = (stop - start) * item_bytes
        file.seek(self.offset + start * item_bytes)
        data = file.read(size)
        if len(data) < size:
            raise EOFError("it ends in the middle of an array")
        return data

    def column_types(self, file_name: str) -> list[pa.DataType]:
        """Return the type of each column that the array gives. Refuse an array that gives none."""
        if not self.shape or not all(self.shape[1:]):
            raise InputError(f"{file_name}: an array of shape {self.shape} is not a table")
        no_rows = np.empty((0, *self.shape[1:]), self.dtype)
        return [column.type for column in _to_columns(no_rows, file_name)]


class NumpyFile(TypedReader):
    """The columns of one array, or of several equally long arrays in an archive."""

    def __init__(
        self, format: str, origin: Origin, arrays: list[StoredArray], names: list[str], options: InputOptions
    ) -> None:
        types = [type for array in arrays for type in array.column_types(origin.name)]
        super().__init__(origin.name, pa.schema(zip(names, types, strict=True)), arrays[0].shape[0], options)
        self.format = format
        self._origin = origin
        self._arrays = arrays
        self._is_archive = arrays[0].member is not None
        self._row_bytes = max(1, sum(array.row_bytes for array in arrays))
        # Seeking from column to column would unpack a member again and again.
        self.is_read_whole = self._is_archive and any(array.is_fortran_order for array in arrays)

    def block_sizes(self) -> Iterator[tuple[int, int]]:
        step = max(self.rows if self._is_archive else self.chunk_size // self._row_bytes, 1)
        for start in range(0, self.rows, step):
            rows = min(step, self.rows - start)
            yield rows, rows * self._row_bytes

    def batches(self, positions: Sequence[int], span: range, context: Context) -> Iterator[Placed]:
        chunk_rows = context.chunk_size(len(self.schema), 4) // self._row_bytes
        step = max(1, len(span) if self.is_read_whole else chunk_rows)
        with reporting_damage(self._origin), self._open_arrays() as files:
            for start in range(span.start, span.stop, step):
                stop = min(start + step, span.stop)
                columns = []
                for array, file in zip(self._arrays, files, strict=True):
                    columns += _to_columns(array.read(file, start, stop), self.name)
                yield (
                    start,
                    pa.record_batch([columns[position] for position in positions], [""] * len(positions)),
                )

    @contextmanager
    def _open_arrays(self) -> Iterator[list[Any]]:
        """Yield an open file for each array."""
        with self._origin.open() as stream, ExitStack() as cleanup:
            if self._is_archive:
                archive = cleanup.enter_context(zipfile.ZipFile(stream))
                yield [cleanup.enter_context(archive.open(array.member or "")) for array in self._arrays]
            else:
                yield [stream]


def open_npy(format: str, origin: Origin, options: InputOptions, context: Context) -> NumpyFile:
    with reporting_damage(origin), origin.open() as file:
        array = read_array_header(file, None, origin.size, origin.name)
    count = len(array.column_types(origin.name))
    names = split_commas(options.names) or list(array.dtype.names or [""] * count)
    if len(names) != count:
        raise OptionError(
            f"{flag('--names')} gives {counted(len(names), 'name')}, but {origin.name} has {counted(count, 'column')}"
        )
    return NumpyFile(format, origin, [array], names, options)


@contextmanager
def reporting_damage(origin: Origin) -> Iterator[None]:
    """Report what NumPy and zipfile raise on bad bytes as an `InputError` that names the file."""
    try:
        yield
    except OptionError:
        raise
    except (*DAMAGE, ValueError, RuntimeError) as error:
        raise InputError(
            f"{origin.name}: the NumPy file is cut short or damaged ({reason(error)})"
        ) from error


def read_array_header(file: Any, member: str | None, size: int, name: str) -> StoredArray:
    """Read the header of a .npy file or member of `size` bytes, and check that exactly one plain array follows."""
    shape, is_fortran_order, dtype = _parse_header(file, name)
    if dtype.hasobject:
        raise InputError(
            f"{name}: it holds pickled Python objects, which batchcli never loads; save numbers or text"
        )
    offset = file.tell()
    end = offset + math.prod(shape) * dtype.itemsize
    if end > size or min(shape, default=0) < 0:
        raise ValueError(f"it is too small for an array of shape {shape}")
    if end < size:
        raise InputError(f"{name}: more data follows its first array; save each array to a file of its own")
    return StoredArray(member, shape, dtype, is_fortran_order and len(shape) > 1, offset)


def _parse_header(file: Any, name: str) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Return an array's shape, whether it is in Fortran order, and its type. The file is left at the array's data."""
    version = np.lib.format.read_magic(file)
    length_bytes = 2 if version == (1, 0) else 4
    length = int.from_bytes(file.read(length_bytes), "little")
    if length > _LONGEST_HEADER:
        raise InputError(f"{name}: an array's header is longer than the limit of {_LONGEST_HEADER >> 20} MiB")
    file.seek(_HEADER_OFFSET)
    read = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
    shape, is_fortran_order, dtype = read(file, max_header_size=_LONGEST_HEADER)
    if version >= (3, 0):
        # This version's header is UTF-8, and NumPy has no public reader for it.
        file.seek(_HEADER_OFFSET + length_bytes)
        dtype = np.lib.format.descr_to_dtype(ast.literal_eval(file.read(length).decode())["descr"])
    return shape, is_fortran_order, dtype


def _to_columns(array: NDArray[Any], file_name: str) -> list[pa.Array]:
    """Return a column for each field of a structured array, or for each column of a matrix, or else one column."""
    if array.dtype.names:
        return [_to_column(array[field], file_name) for field in array.dtype.names]
    if array.ndim != 2:
        return [_to_column(array, file_name)]
    check_width(file_name, array.shape[1])
    return [_to_column(column, file_name) for column in array.T]


def _to_column(array: NDArray[Any], file_name: str) -> pa.Array:
    """Return an array as one column. Its dimensions after the first become nested lists."""
    flat = np.ascontiguousarray(array, array.dtype.newbyteorder("=")).ravel()
    if flat.dtype.kind in "Mm":
        flat = _to_plain_time_unit(flat, file_name)
    try:
        if flat.dtype.kind in _TEXT_TYPES:
            # Given the array itself, Arrow would cut each text short at a NUL.
            column = pa.array(flat.tolist(), _TEXT_TYPES[flat.dtype.kind])
        else:
            column = pa.array(flat)
    except (pa.ArrowException, UnicodeError) as error:
        raise InputError(
            f"{file_name}: a table can't hold this array of {array.dtype} ({reason(error)})"
        ) from error
    if isinstance(column, pa.ChunkedArray):
        column = column.cast(pa.large_string()).combine_chunks()
    for size in reversed(array.shape[1:]):
        column = pa.FixedSizeListArray.from_arrays(column, size)
    return column


def _to_plain_time_unit(times: NDArray[Any], file_name: str) -> NDArray[Any]:
    """Convert times to a unit that Arrow has. Arrow would read a count of 10 s as a count of seconds."""
    unit, step = np.datetime_data(times.dtype)
    plain_unit = _FINER_UNITS.get(unit, unit)
    if step == 1 and unit == plain_unit:
        return times
    plain = np.dtype(f"{times.dtype.kind}8[{plain_unit}]")
    factor = int(np.timedelta64(step, unit) // np.timedelta64(1, plain_unit))  # type: ignore[call-overload]
    if np.abs(times[~np.isnat(times)].view(np.int64)).max(initial=0) > (2**63 - 1) // factor:
        raise InputError(f"{file_name}: some of its times in {times.dtype} are beyond the range of {plain}")
    return times.astype(plain)
