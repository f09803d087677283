"""NumPy's arrays, alone in a file or as the members of an archive. No pickle is ever loaded."""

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

_HEADER_AT = 8
# Room for the limit of columns. NumPy's own default is 10 kB.
_LONGEST_HEADER = 8 << 20
# The nearest units that Arrow has.
_FINER_UNITS = {"m": "s", "h": "s", "W": "D"}


@record
class StoredArray:
    """An array in a file, or in a member of it."""

    member: str | None
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    is_by_column: bool
    offset: int

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    def read(self, file: IO[bytes], start: int, stop: int) -> NDArray[Any]:
        shape = (stop - start, *self.shape[1:])
        if not self.is_by_column:
            return np.ndarray(shape, self.dtype, self._bytes(file, start, stop, self.row_bytes))
        firsts = range(0, math.prod(self.shape), self.shape[0] or 1)
        columns = [self._bytes(file, at + start, at + stop, self.dtype.itemsize) for at in firsts]
        return np.ndarray(shape, self.dtype, b"".join(columns), order="F")

    def _bytes(self, file: IO[bytes], start: int, stop: int, width: int) -> bytes:
        file.seek(self.offset + start * width)
        data = file.read((stop - start) * width)
        if len(data) < (stop - start) * width:
            raise EOFError("it ends in the middle of an array")
        return data

    def no_columns(self, name: str) -> list[pa.Array]:
        """Its columns, with no rows."""
        if not self.shape or not all(self.shape[1:]):
            raise InputError(f"{name}: an array of shape {self.shape} is not a table")
        return _columns(np.empty((0, *self.shape[1:]), self.dtype), name)


class NumpyFile(TypedReader):
    def __init__(
        self, format: str, origin: Origin, arrays: list[StoredArray], names: list[str], options: InputOptions
    ) -> None:
        types = [column.type for it in arrays for column in it.no_columns(origin.name)]
        super().__init__(origin.name, pa.schema(zip(names, types, strict=True)), arrays[0].shape[0], options)
        self.format, self._is_archive = format, arrays[0].member is not None
        self._origin, self._arrays = origin, arrays
        self._row_bytes = max(1, sum(it.row_bytes for it in arrays))
        # Seeking from column to column would unpack a member again and again.
        self.is_read_whole = self._is_archive and any(it.is_by_column for it in arrays)

    def block_sizes(self) -> Iterator[tuple[int, int]]:
        step = self.rows if self._is_archive else self.chunk_size // self._row_bytes
        sizes = np.diff([*range(0, self.rows, max(step, 1)), self.rows]).tolist()
        return ((rows, rows * self._row_bytes) for rows in sizes)

    def batches(self, positions: Sequence[int], span: range, context: Context) -> Iterator[Placed]:
        size = context.chunk_size(len(self.schema), 4)
        step = max(1, len(span) if self.is_read_whole else size // self._row_bytes)
        with reading_arrays(self._origin), self._origin.open() as stream, ExitStack() as opened:
            files: list[Any] = [stream]
            if self._is_archive:
                archive = opened.enter_context(zipfile.ZipFile(stream))
                files = [opened.enter_context(archive.open(it.member or "")) for it in self._arrays]
            for start in range(span.start, span.stop, step):
                stop = min(start + step, span.stop)
                arrays = (it.read(file, start, stop) for it, file in zip(self._arrays, files, strict=True))
                columns = [column for it in arrays for column in _columns(it, self.name)]
                yield start, pa.record_batch([columns[at] for at in positions], [""] * len(positions))


def open_npy(format: str, origin: Origin, options: InputOptions, context: Context) -> NumpyFile:
    with reading_arrays(origin), origin.open() as file:
        array = read_array_header(file, None, origin.size, origin.name)
    count = len(array.no_columns(origin.name))
    names = split_commas(options.names) or list(array.dtype.names or [""] * count)
    if len(names) != count:
        raise OptionError(
            f"{flag('--names')} gives {counted(len(names), 'name')}, but {origin.name} has {counted(count, 'column')}"
        )
    return NumpyFile(format, origin, [array], names, options)


@contextmanager
def reading_arrays(origin: Origin) -> Iterator[None]:
    try:
        yield
    except OptionError:
        raise
    except (*DAMAGE, ValueError, RuntimeError) as error:
        raise InputError(
            f"{origin.name}: the NumPy file is cut short or damaged ({reason(error)})"
        ) from error


def read_array_header(file: Any, member: str | None, size: int, name: str) -> StoredArray:
    version = np.lib.format.read_magic(file)
    read_header = (
        np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
    )
    length = int.from_bytes(file.read(2 if version == (1, 0) else 4), "little")
    if length > _LONGEST_HEADER:
        raise InputError(f"{name}: an array's header is longer than the limit of {_LONGEST_HEADER >> 20} MiB")
    file.seek(_HEADER_AT)
    shape, is_by_column, dtype = read_header(file, max_header_size=_LONGEST_HEADER)
    if version >= (3, 0):
        # That header is UTF-8, and NumPy has no public reader for it.
        file.seek(_HEADER_AT)
        written = file.read(int.from_bytes(file.read(4), "little")).decode()
        dtype = np.lib.format.descr_to_dtype(ast.literal_eval(written)["descr"])
    if dtype.hasobject:
        raise InputError(
            f"{name}: it holds pickled Python objects, which batchcli never loads; save numbers or text"
        )
    stop = file.tell() + math.prod(shape) * dtype.itemsize
    if stop > size or min(shape, default=0) < 0:
        raise ValueError(f"it is too small for an array of shape {shape}")
    if stop < size:
        raise InputError(f"{name}: more data follows its first array; save each array to a file of its own")
    return StoredArray(member, shape, dtype, is_by_column and len(shape) > 1, file.tell())


def _columns(array: NDArray[Any], name: str) -> list[pa.Array]:
    if array.dtype.names:
        return [_column(array[field], name) for field in array.dtype.names]
    if array.ndim != 2:
        return [_column(array, name)]
    check_width(name, array.shape[1])
    return [_column(column, name) for column in array.T]


def _column(array: NDArray[Any], name: str) -> pa.Array:
    """Further dimensions nest as lists."""
    flat = np.ascontiguousarray(array, array.dtype.newbyteorder("=")).ravel()
    if flat.dtype.kind in "Mm":
        flat = _without_step(flat, name)
    try:
        # Arrow would cut NumPy's text short at a NUL.
        column = (
            pa.array(flat.tolist(), {"U": pa.string(), "S": pa.binary()}[flat.dtype.kind])
            if flat.dtype.kind in "US"
            else pa.array(flat)
        )
    except (pa.ArrowException, UnicodeError) as error:
        raise InputError(
            f"{name}: a table can't hold this array of {array.dtype} ({reason(error)})"
        ) from error
    column = (
        column.cast(pa.large_string()).combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    )
    for size in array.shape[:0:-1]:
        column = pa.FixedSizeListArray.from_arrays(column, size)
    return column


def _without_step(times: NDArray[Any], name: str) -> NDArray[Any]:
    """Arrow would read a count of 10 s as one of seconds."""
    unit, step = np.datetime_data(times.dtype)
    if step == 1 and unit not in _FINER_UNITS:
        return times
    plain = np.dtype(f"{times.dtype.kind}8[{_FINER_UNITS.get(unit, unit)}]")
    factor = int(np.timedelta64(step, unit) // np.timedelta64(1, _FINER_UNITS.get(unit, unit)))  # type: ignore[call-overload]
    if np.abs(times[~np.isnat(times)].view(np.int64)).max(initial=0) > (2**63 - 1) // factor:
        raise InputError(f"{name}: some of its times in {times.dtype} are beyond the range of {plain}")
    return times.astype(plain)
