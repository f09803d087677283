"""Where a `TableDataset` keeps its rows: in memory while they fit, and else in files that every worker reads.

Pages of a mapped file count as a process's memory once it has touched them, so they are given back after each use.
"""

import mmap
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, pairwise
from typing import Any, Self

import numpy as np
import pyarrow as pa

from batchcli.core import text
from batchcli.core.arrays import Ints, bounds_of
from batchcli.core.budget import release_freed_memory
from batchcli.runtime.storage.origin import reading
from batchcli.runtime.storage.scratch import Scratch, spilling

Columns = dict[str, pa.Array]

# The Arrow columns, the arrays, and the columns again if frames are asked for. A Python object takes far more.
_COPIES, _OBJECT_BYTES = 3, 100
_STRIPE_BYTES = 8 << 20
# Where the wanted rows are further apart than this, a read for each is quicker than mapping their pages.
_SPARSE_BYTES = 16 << 10


class InMemory:
    def __init__(self, schema: pa.Schema, pieces: Sequence[pa.RecordBatch]) -> None:
        self.schema, self.rows = schema, sum(map(len, pieces))
        self._chunks = {
            it.name: [piece[at] for piece in pieces] or [pa.nulls(0, it.type)] for at, it in enumerate(schema)
        }
        self.size = sum(it.nbytes for it in pieces)

    def pieces(self, names: Sequence[str]) -> Iterator[Columns]:
        if self.size < _STRIPE_BYTES:
            yield self.whole(names)
            return
        whole = pa.table({it: pa.chunked_array(self._chunks[it]) for it in names})
        for piece in whole.to_batches(max(_STRIPE_BYTES * self.rows // max(self.size, 1), 1)):
            yield dict(zip(names, piece.columns, strict=True))

    def whole(self, names: Sequence[str]) -> Columns:
        for name in (it for it in names if self._chunks[it][1:]):
            self._chunks[name] = [text.combine(self._chunks[name])]
        return {it: self._chunks[it][0] for it in names}

    def take(self, names: Sequence[str], rows: Ints) -> Columns:
        places = text.from_numpy(rows)
        return {name: it.take(places) for name, it in self.whole(names).items()}

    def array(self, shape: tuple[int, ...], dtype: np.dtype[Any], pieces: Iterable[Any]) -> Any:
        array, done = np.empty(shape, dtype), 0
        for piece in pieces:
            array[done : (done := done + len(piece))] = piece
        return array

    def objects(self, name: str, convert: Callable[[pa.Array], Any]) -> Any:
        return self.array((self.rows,), np.dtype(object), (convert(it[name]) for it in self.pieces([name])))


class OnDisk:
    def __init__(
        self, schema: pa.Schema, pieces: Iterable[pa.RecordBatch], folder: str | None, window: int
    ) -> None:
        """`window` is how many bytes of rows may be fetched at once."""
        self.schema, self._folder, self._window, sizes, self.size = schema, _Folder(folder), window, [], 0
        self._file = _File(self._folder)
        with spilling(self._file.path), pa.ipc.new_file(self._file.path, schema) as writer:
            for piece in pieces:
                writer.write_batch(piece)
                sizes.append(len(piece))
                self.size += piece.nbytes
        self._bounds, self.rows = bounds_of(np.array(sizes, np.int64)), sum(sizes)
        self._batches: list[pa.RecordBatch] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_batches": None}

    def _batch(self, nth: int) -> pa.RecordBatch:
        if self._batches is None:
            reader, batches = pa.ipc.open_file(pa.py_buffer(self._file.mapped)), []
            for at in range(reader.num_record_batches):
                batches.append(reader.get_batch(at))
                self._file.release()
            self._batches = batches
        return self._batches[nth]

    def pieces(self, names: Sequence[str]) -> Iterator[Columns]:
        for nth in range(len(self._bounds) - 1):
            yield {it: self._batch(nth)[it] for it in names}
            self._file.release()

    def take(self, names: Sequence[str], rows: Ints) -> Columns:
        wanted, places = np.unique(rows, return_inverse=True)
        pieces = [[pa.nulls(0, self.schema.field(it).type) for it in names]]
        for nth, (start, stop) in enumerate(pairwise(wanted.searchsorted(self._bounds).tolist())):
            if start < stop:
                own = text.from_numpy(wanted[start:stop] - self._bounds[nth])
                pieces.append(self._batch(nth).select(names).take(own).columns)
                self._file.release()
        columns = zip(names, zip(*pieces, strict=True), strict=True)
        return {name: text.combine(it).take(text.from_numpy(places)) for name, it in columns}

    def array(self, shape: tuple[int, ...], dtype: np.dtype[Any], pieces: Iterable[Any]) -> Any:
        if not np.prod(shape):
            return np.empty(shape, dtype)
        file = _File(self._folder)
        with spilling(file.path), open(file.path, "wb") as written:
            written.writelines(np.ascontiguousarray(it, dtype).data for it in pieces)
        return _Numbers(file, shape, dtype, self._block_rows(os.path.getsize(file.path)))

    def objects(self, name: str, convert: Callable[[pa.Array], Any]) -> Any:
        return _Objects(self, name, convert, self._block_rows(_OBJECT_BYTES * self.rows))

    def _block_rows(self, size: int) -> int:
        return max(self._window * self.rows // (size + self.size + 24 * self.rows + 1), 1)


Storage = InMemory | OnDisk


def stored(schema: pa.Schema, pieces: Iterator[pa.RecordBatch], room: int, folder: str | None) -> Storage:
    objects = sum(not (pa.types.is_floating(it) or pa.types.is_integer(it)) for it in schema.types)
    first, size = list[pa.RecordBatch](), 0
    for piece in pieces:
        first.append(piece)
        size += _COPIES * piece.nbytes * (2 if objects else 1) + _OBJECT_BYTES * objects * len(piece)
        if size > room:
            first.reverse()
            on_disk = OnDisk(
                schema, chain((first.pop() for _ in range(len(first))), pieces), folder, window_for(room)
            )
            release_freed_memory()
            return on_disk
    return InMemory(schema, first)


def window_for(room: int) -> int:
    return min(max(room // 2, 16 << 20), 512 << 20)


class _Folder:
    """It lasts as long as the first process has a use for it. Copies only read it."""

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
    def __init__(self, folder: _Folder) -> None:
        self._folder, self.path = folder, folder.new_path()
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
        if hasattr(mmap, "MADV_DONTNEED"):
            self.mapped.madvise(mmap.MADV_DONTNEED)

    def read(self, size: int, offsets: Ints) -> bytearray:
        return bytearray().join(map(partial(os.pread, self._open()[0], size), offsets.tolist()))


class _Numbers:
    def __init__(self, file: _File, shape: tuple[int, ...], dtype: np.dtype[Any], block_rows: int) -> None:
        self._file, self.shape, self.dtype, self.block_rows = file, shape, dtype, block_rows
        self._row_bytes = int(np.prod(shape[1:])) * dtype.itemsize

    def take(self, rows: Ints) -> Any:
        count, shape = self.shape[0], (len(rows), *self.shape[1:])
        if len(rows) * _SPARSE_BYTES < count * self._row_bytes and hasattr(os, "pread"):
            return np.frombuffer(
                self._file.read(self._row_bytes, rows * self._row_bytes), self.dtype
            ).reshape(shape)
        whole, taken = (
            np.frombuffer(self._file.mapped, self.dtype).reshape(self.shape),
            np.empty(shape, self.dtype),
        )
        step = max(_STRIPE_BYTES // self._row_bytes, 1)
        stripes = (rows // step).astype(np.min_scalar_type(count // step))
        order = np.argsort(stripes, kind="stable")
        for places in np.split(order, np.flatnonzero(np.diff(stripes[order])) + 1):
            taken[places] = whole.take(rows[places], 0)
            self._file.release()
        return taken


class _Objects:
    dtype = np.dtype(object)

    def __init__(
        self, storage: OnDisk, name: str, convert: Callable[[pa.Array], Any], block_rows: int
    ) -> None:
        self._storage, self._name, self._convert, self.block_rows = storage, name, convert, block_rows
        self.shape: tuple[int, ...] = (storage.rows,)

    def take(self, rows: Ints) -> Any:
        return self._convert(self._storage.take([self._name], rows)[self._name])


def is_lazy(array: object) -> bool:
    """Then it has an array's `shape` and `dtype`, and `take`, which is best given `block_rows` at once."""
    return isinstance(array, _Numbers | _Objects)
