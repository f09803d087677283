"""Where a `TableDataset` keeps its rows: in memory while they fit, and else in files that every worker reads.

Pages of a mapped file count as a process's memory once it has touched them, so they are given back after each use.
"""

import math
import mmap
import os
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from itertools import chain, pairwise
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.lib.stride_tricks import sliding_window_view

from batchcli.core import text
from batchcli.core.arrays import Ints, bounds_of
from batchcli.core.budget import release_freed_memory
from batchcli.runtime.storage.origin import reading
from batchcli.runtime.storage.scratch import Scratch, spilling

Columns = dict[str, pa.Array]

# A table in memory is held this many times: as Arrow columns, as arrays, and as frames if those are asked for.
_COPIES = 3
# About what a value takes once it is a Python object.
_OBJECT_BYTES = 100
_STRIPE_BYTES = 8 << 20
# So many bytes of windows are gathered at once, and still lie in the cache when they are used.
_WINDOW_BLOCK_BYTES = 256 << 10
# Where the wanted rows are further apart than this, a read for each is quicker than mapping their pages.
_SPARSE_BYTES = 16 << 10


class InMemory:
    """A table's columns in memory."""

    def __init__(self, schema: pa.Schema, pieces: Sequence[pa.RecordBatch]) -> None:
        self.schema = schema
        self.rows = sum(map(len, pieces))
        self.size = sum(piece.nbytes for piece in pieces)
        self._chunks = {
            field.name: [piece[position] for piece in pieces] or [pa.nulls(0, field.type)]
            for position, field in enumerate(schema)
        }

    def pieces(self, names: Sequence[str]) -> Iterator[Columns]:
        """Yield these columns, a stripe of rows at a time."""
        if self.size < _STRIPE_BYTES:
            yield self.whole(names)
            return
        table = pa.table({name: pa.chunked_array(self._chunks[name]) for name in names})
        for piece in table.to_batches(max(_STRIPE_BYTES * self.rows // self.size, 1)):
            yield dict(zip(names, piece.columns, strict=True))

    def whole(self, names: Sequence[str]) -> Columns:
        """Return each of these columns as one array."""
        for name in names:
            if len(self._chunks[name]) > 1:
                self._chunks[name] = [text.combine(self._chunks[name])]
        return {name: self._chunks[name][0] for name in names}

    def take(self, names: Sequence[str], rows: Ints) -> Columns:
        indices = text.from_numpy(rows)
        return {name: column.take(indices) for name, column in self.whole(names).items()}

    def array(self, shape: tuple[int, ...], dtype: np.dtype[Any], pieces: Iterable[Any]) -> Any:
        """Return one array of these pieces of rows."""
        array = np.empty(shape, dtype)
        start = 0
        for piece in pieces:
            array[start : start + len(piece)] = piece
            start += len(piece)
        return array

    def objects(self, name: str, convert: Callable[[pa.Array], Any]) -> Any:
        """Return an array of the Python objects that `convert` makes of a column."""
        return self.array(
            (self.rows,), np.dtype(object), (convert(piece[name]) for piece in self.pieces([name]))
        )


class OnDisk:
    """A table's columns in a temporary Arrow file. Its methods are those of `InMemory`, but its arrays are lazy."""

    def __init__(
        self, schema: pa.Schema, pieces: Iterable[pa.RecordBatch], folder: str | None, window: int
    ) -> None:
        """`window` is how many bytes of rows may be fetched at once."""
        self.schema = schema
        self.size = 0
        self._folder = _Folder(folder)
        self._window = window
        self._file = _File(self._folder)
        row_counts = []
        with spilling(self._file.path), pa.ipc.new_file(self._file.path, schema) as writer:
            for piece in pieces:
                writer.write_batch(piece)
                row_counts.append(len(piece))
                self.size += piece.nbytes
        self.rows = sum(row_counts)
        self._bounds = bounds_of(np.array(row_counts, np.int64))
        self._batches: list[pa.RecordBatch] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_batches": None}

    def _map_batches(self) -> list[pa.RecordBatch]:
        if self._batches is None:
            reader = pa.ipc.open_file(pa.py_buffer(self._file.mapped))
            batches = []
            for number in range(reader.num_record_batches):
                batches.append(reader.get_batch(number))
                self._file.release()
            self._batches = batches
        return self._batches

    def pieces(self, names: Sequence[str]) -> Iterator[Columns]:
        for batch in self._map_batches():
            yield {name: batch[name] for name in names}
            self._file.release()

    def take(self, names: Sequence[str], rows: Ints) -> Columns:
        """Return these columns at these rows. Each stored record batch is visited once, in the order of the file."""
        sorted_rows, positions = np.unique(rows, return_inverse=True)
        columns_by_batch = [[pa.nulls(0, self.schema.field(name).type) for name in names]]
        bounds_in_rows = sorted_rows.searchsorted(self._bounds).tolist()
        for batch_number, (start, stop) in enumerate(pairwise(bounds_in_rows)):
            if start < stop:
                rows_in_batch = text.from_numpy(sorted_rows[start:stop] - self._bounds[batch_number])
                columns_by_batch.append(
                    self._map_batches()[batch_number].select(names).take(rows_in_batch).columns
                )
                self._file.release()
        columns = zip(names, zip(*columns_by_batch, strict=True), strict=True)
        return {name: text.combine(chunks).take(text.from_numpy(positions)) for name, chunks in columns}

    def array(self, shape: tuple[int, ...], dtype: np.dtype[Any], pieces: Iterable[Any]) -> Any:
        if not np.prod(shape):
            return np.empty(shape, dtype)
        file = _File(self._folder)
        with spilling(file.path), open(file.path, "wb") as output:
            output.writelines(np.ascontiguousarray(piece, dtype).data for piece in pieces)
        return _LazyNumbers(file, shape, dtype, self._count_block_rows(os.path.getsize(file.path)))

    def objects(self, name: str, convert: Callable[[pa.Array], Any]) -> Any:
        return _LazyObjects(self, name, convert, self._count_block_rows(_OBJECT_BYTES * self.rows))

    def _count_block_rows(self, array_bytes: int) -> int:
        """Return how many rows fit in the window, with their Arrow values and three arrays of indices."""
        return max(self._window * self.rows // (array_bytes + self.size + 24 * self.rows + 1), 1)


Storage = InMemory | OnDisk


def stored(schema: pa.Schema, pieces: Iterator[pa.RecordBatch], room: int, folder: str | None) -> Storage:
    """Keep the pieces in memory if they fit in `room` bytes with their copies, and otherwise write them to disk."""
    object_columns = sum(
        not (pa.types.is_floating(type) or pa.types.is_integer(type)) for type in schema.types
    )
    copies = _COPIES * (2 if object_columns else 1)
    held = deque[pa.RecordBatch]()
    needed_bytes = 0
    for piece in pieces:
        held.append(piece)
        needed_bytes += copies * piece.nbytes + _OBJECT_BYTES * object_columns * len(piece)
        if needed_bytes > room:
            # Each piece is let go of as it is written.
            released = (held.popleft() for _ in range(len(held)))
            on_disk = OnDisk(schema, chain(released, pieces), folder, window_for(room))
            release_freed_memory()
            return on_disk
    return InMemory(schema, held)


def window_for(room: int) -> int:
    """Return how many bytes of rows to fetch from disk at once, given so many bytes of free memory."""
    return min(max(room // 2, 16 << 20), 512 << 20)


class _Folder:
    """A temporary folder that lasts as long as the process that made it has a use for it. Copies only read it."""

    def __init__(self, parent: str | None) -> None:
        self._scratch = Scratch(parent).__enter__()
        weakref.finalize(self, _remove, self._scratch, os.getpid())

    def new_path(self) -> str:
        return self._scratch.new_path()

    def __getstate__(self) -> dict[str, Any]:
        return {}

    def __deepcopy__(self, memo: object) -> Self:
        return self


def _remove(scratch: Scratch, owner: int) -> None:
    if os.getpid() == owner:
        scratch.__exit__()


class _File:
    """A file in such a folder, which each process maps when it first reads it."""

    def __init__(self, folder: _Folder) -> None:
        self._folder = folder
        self.path = folder.new_path()
        self._opened: tuple[int, mmap.mmap] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_opened": None}

    def _open(self) -> tuple[int, mmap.mmap]:
        if self._opened is None:
            with reading(
                "the temporary file of a TableDataset, which lasts only as long as the original does"
            ):
                descriptor = os.open(self.path, os.O_RDONLY)
                weakref.finalize(self, os.close, descriptor)
                self._opened = descriptor, mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)
        return self._opened

    @property
    def mapped(self) -> mmap.mmap:
        return self._open()[1]

    def release(self) -> None:
        """Give the mapped pages back to the system."""
        if hasattr(mmap, "MADV_DONTNEED"):
            self.mapped.madvise(mmap.MADV_DONTNEED)

    def read(self, size: int, offsets: Ints) -> bytearray:
        return bytearray().join(map(partial(os.pread, self._open()[0], size), offsets.tolist()))


class _LazyNumbers:
    """An array of numbers in a file, whose rows are read as they are taken."""

    def __init__(self, file: _File, shape: tuple[int, ...], dtype: np.dtype[Any], block_rows: int) -> None:
        self.shape = shape
        self.dtype = dtype
        self.block_rows = block_rows
        self._file = file
        self._row_bytes = int(np.prod(shape[1:])) * dtype.itemsize

    def take(self, rows: Ints) -> Any:
        """Return these rows as an array. Sparse rows are read one by one, and others through the memory map."""
        total_rows = self.shape[0]
        shape = (len(rows), *self.shape[1:])
        if len(rows) * _SPARSE_BYTES < total_rows * self._row_bytes and hasattr(os, "pread"):
            data = self._file.read(self._row_bytes, rows * self._row_bytes)
            return np.frombuffer(data, self.dtype).reshape(shape)
        mapped_array = np.frombuffer(self._file.mapped, self.dtype).reshape(self.shape)
        taken = np.empty(shape, self.dtype)
        # Only one stripe of the file is in memory at a time.
        stripe_rows = max(_STRIPE_BYTES // self._row_bytes, 1)
        stripe_of_row = (rows // stripe_rows).astype(np.min_scalar_type(total_rows // stripe_rows))
        order = np.argsort(stripe_of_row, kind="stable")
        for positions in np.split(order, np.flatnonzero(np.diff(stripe_of_row[order])) + 1):
            taken[positions] = mapped_array.take(rows[positions], 0)
            self._file.release()
        return taken

    def take_runs(self, starts: Ints, length: int) -> Any:
        """Return so many consecutive rows from each start, with one read for each."""
        data = self._file.read(length * self._row_bytes, starts * self._row_bytes)
        return np.frombuffer(data, self.dtype).reshape(len(starts), length, *self.shape[1:])


class _LazyObjects:
    """A column on disk, whose values become Python objects as they are taken."""

    dtype = np.dtype(object)

    def __init__(
        self, storage: OnDisk, name: str, convert: Callable[[pa.Array], Any], block_rows: int
    ) -> None:
        self.shape: tuple[int, ...] = (storage.rows,)
        self.block_rows = block_rows
        self._storage = storage
        self._name = name
        self._convert = convert

    def take(self, rows: Ints) -> Any:
        return self._convert(self._storage.take([self._name], rows)[self._name])


class LazyWindows:
    """The windows of an array, in memory or on disk, by the row at which a sample starts. None is stored."""

    def __init__(self, array: Any, offset: int, length: int) -> None:
        """A window is `length` rows from `offset` on. With a length of 0, it is the one row there, with no new axis."""
        self._array = array
        self._offset = offset
        self._length = length
        self.dtype = array.dtype
        self.shape = (array.shape[0], *((length,) if length else ()), *array.shape[1:])
        self.block_rows = max(
            _WINDOW_BLOCK_BYTES // max(math.prod(self.shape[1:]) * self.dtype.itemsize, 1), 1
        )

    def __getstate__(self) -> dict[str, Any]:
        # Pickle would store each window of the view.
        return {name: value for name, value in vars(self).items() if name != "_view"}

    @cached_property
    def _view(self) -> Any:
        rows = self._array[self._offset :]
        return np.moveaxis(sliding_window_view(rows, self._length, 0), -1, 1) if self._length else rows

    def __getitem__(self, start: int) -> Any:
        return self._view[start]

    def take(self, starts: Ints) -> Any:
        array = self._array
        if not is_lazy(array):
            return np.ascontiguousarray(self._view[starts])
        if self._length and isinstance(array, _LazyNumbers) and hasattr(os, "pread"):
            return array.take_runs(starts + self._offset, self._length)
        rows = starts[:, None] + np.arange(self._offset, self._offset + max(self._length, 1))
        return array.take(rows.ravel()).reshape(len(starts), *self.shape[1:])


def is_lazy(array: object) -> bool:
    """Tell whether an array makes its rows on demand. It has `shape`, `dtype` and `take`, best given `block_rows`."""
    return isinstance(array, _LazyNumbers | _LazyObjects | LazyWindows)
