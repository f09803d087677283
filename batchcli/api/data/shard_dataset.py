"""`ShardDataset`."""

import operator
import os
import tempfile
import threading
import weakref
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import pyarrow as pa

from batchcli.api.data.collate import as_tensors
from batchcli.api.data.datasets import Dataset
from batchcli.api.data.storage import Columns
from batchcli.api.data.table_arrays import convert_batch, join_parts, store_columns, to_frame, to_matrix
from batchcli.api.notes import NotesOnce
from batchcli.commands.cat import StoredFolder
from batchcli.core.arrays import bounds_of
from batchcli.core.arrow_types import is_number
from batchcli.core.column import common_window
from batchcli.core.errors import OutputError
from batchcli.core.messages import listed
from batchcli.core.options import refuse
from batchcli.core.tuning import Tuning
from batchcli.read.replay import batch_sizes
from batchcli.read.shard_reader import join_pieces
from batchcli.runtime.storage.scratch import spilling

_CACHE_BYTES_IN_MEMORY = 64 << 20
_READ_AHEAD_BYTES = 4 << 20


@dataclass
class _DecodedShards:
    """The rows of one or more consecutive shards."""

    batches: range
    bounds: list[int]
    columns: Columns
    # For each part of a sample, one array of all the rows, or None if the part is converted batch by batch.
    arrays: list[Any] | None = None

    def find_rows(self, batch: int) -> slice:
        position = batch - self.batches.start
        return slice(self.bounds[position], self.bounds[position + 1])

    def select(self, names: list[str], rows: slice) -> Columns:
        return {name: self.columns[name][rows] for name in names}


class ShardDataset(Dataset[Any]):
    """The batches of a shard folder. Item i is batch i, so a loader takes it with `batch_size=None`.

    A batch is `(features, labels)`, without the labels if there are none, and followed by the lengths if the
    shards are padded. Each shard is checked against the manifest as it is read.

    >>> _ = split({"x": [1, 2, 3]}, batch_size=2, output="out")
    >>> ShardDataset("out")[1]
    array([[3]])
    """

    _gives_tensors = False

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        split: str | None = None,
        epoch: int | None = None,
        rank: int | None = None,
        quiet: bool = False,
    ) -> None:
        opened = StoredFolder.at(os.fspath(folder), Tuning())
        self._reader = opened.reader
        self._shards = opened.shards
        self._notes = NotesOnce(quiet)
        for level, wanted in {"split": split, "epoch": epoch, "rank": rank}.items():
            values = dict.fromkeys(getattr(shard, level) for shard in opened.shards)
            stored_values = [value for value in values if value is not None]
            self._check_choice(folder, level, wanted, stored_values)
            if wanted is not None:
                self._shards = [shard for shard in self._shards if getattr(shard, level) == wanted]
        self._first_batches = [0, *accumulate(shard.batches for shard in self._shards)]
        manifest = opened.manifest
        length_columns = list(manifest.lengths.values())
        self._parts = [manifest.features, *(names for names in (manifest.labels, length_columns) if names)]
        self._windows = [common_window(map(manifest.window_of, names)) for names in self._parts]
        self._has_one_rank = len({shard.rank for shard in self._shards} - {None}) == 1
        self._decoded: _DecodedShards | None = None
        self._cache = _BatchCache()
        self._latest_index = -2  # so that a first request for batch 0 does not look like a step of 1
        self._latest_step = 0

    def _check_choice(
        self, folder: str | os.PathLike[str], level: str, wanted: str | int | None, stored_values: list[Any]
    ) -> None:
        """Refuse a split, epoch or rank that the folder lacks. Give a note if it has several and none was chosen."""
        if wanted is not None:
            choices = (
                f"its {level}s are {listed(stored_values, 10)}" if stored_values else f"it has no {level}s"
            )
            refuse(wanted not in stored_values, f"{folder} has no batch of {level} {wanted!r}; {choices}")
        elif len(stored_values) > 1:
            self._notes.note(
                f"{folder}: the {level}s {listed(stored_values)} are read in turn; {level}= chooses one"
            )

    def __len__(self) -> int:
        return self._first_batches[-1]

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_decoded": None}

    def __getitem__(self, index: int) -> Any:
        decoded, rows = self._locate(index)
        if decoded.arrays is None:
            decoded.arrays = [self._convert_all_rows(decoded, part) for part in range(len(self._parts))]
        parts = [
            self._convert_batch(decoded, part, rows, index) if array is None else array[rows].copy()
            for part, array in enumerate(decoded.arrays)
        ]
        return as_tensors(join_parts(parts)) if self._gives_tensors else join_parts(parts)

    def _read_as_frames(self, index: int, output: str) -> Any:
        """Return a batch as the pandas or Arrow tables that `output` names."""
        decoded, rows = self._locate(index)
        parts = []
        for part, names in enumerate(self._parts):
            # The rows are copied, since pickling a slice sends all that it was cut from.
            columns = {
                name: pa.concat_arrays([column]) for name, column in decoded.select(names, rows).items()
            }
            parts.append(to_frame(columns, rows.stop - rows.start, part > 0, output))
        return parts if len(parts) > 1 else parts[0]

    def _convert_all_rows(self, decoded: _DecodedShards, part: int) -> Any:
        """Return one array for all decoded batches, or None if a batch alone could get another type or width."""
        columns = decoded.select(self._parts[part], slice(None))
        for column in columns.values():
            if not (pa.types.is_floating(column.type) or (is_number(column.type) and not column.null_count)):
                return None
        storage = store_columns(columns, decoded.bounds[-1])
        try:
            return to_matrix(storage, list(columns), part > 0, self._notes.note)[0]
        except OutputError:
            return None

    def _convert_batch(self, decoded: _DecodedShards, part: int, rows: slice, index: int) -> Any:
        columns = decoded.select(self._parts[part], rows)
        padded = self._reader.manifest.lengths
        try:
            return convert_batch(
                columns, rows.stop - rows.start, part > 0, padded, self._notes.note, self._windows[part]
            )
        except OutputError as error:
            raise OutputError(
                f"batch {index}: {error}; write the shards with pad, dtype or exclude, or load them with "
                'output="arrow" or "pandas"'
            ) from None

    def _locate(self, index: int) -> tuple[_DecodedShards, slice]:
        """Return the decoded shards that hold a batch, and the batch's rows in them.

        This decodes and caches as needed. It remembers each request, to tell reading in order from random access.
        """
        index = operator.index(index)
        if not -len(self) <= index < len(self):
            raise IndexError(f"batch {index} is outside the {len(self):,} batches")
        index %= len(self)
        step = index - self._latest_index
        # A worker or a rank takes every so many batches, and comes back to a shard only in the next epoch.
        is_in_order = step in (1, self._latest_step)
        self._latest_index = index
        self._latest_step = step
        decoded = self._decoded
        if decoded is None or index not in decoded.batches:
            if columns := self._cache.get(index):
                count = len(next(iter(columns.values())))
                return _DecodedShards(range(index, index + 1), [0, count], columns), slice(0, count)
            if decoded and not is_in_order and len(decoded.batches) > 1:
                # Random access will come back to these batches, so cache them before their shards are dropped.
                for batch in decoded.batches:
                    self._cache.put(batch, decoded.select(list(decoded.columns), decoded.find_rows(batch)))
            # Reading ahead pays only if the batches that follow are wanted here, and not by another worker.
            decoded = self._decode(bisect_right(self._first_batches, index) - 1, reads_ahead=step == 1)
            self._decoded = decoded
        return decoded, decoded.find_rows(index)

    def _decode(self, first: int, reads_ahead: bool) -> _DecodedShards:
        following = (self._shards[number] for number in range(first, len(self._shards)))
        reader = self._reader
        shards = next(reader.group(following, _READ_AHEAD_BYTES)) if reads_ahead else [self._shards[first]]
        with reader.decoding():
            arrays = reader.values(join_pieces(reader.read_whole(shards)), range(len(reader.schema)))
        bounds = bounds_of(batch_sizes(shards)).tolist()
        batches = range(self._first_batches[first], self._first_batches[first + len(shards)])
        return _DecodedShards(batches, bounds, dict(zip(self._reader.schema.names, arrays, strict=True)))


class _BatchCache:
    """Decoded batches that a shuffle will come back for.

    Each process has its own cache. A large one goes to a file with no name, which the system removes.
    """

    def __init__(self) -> None:
        self._owner = os.getpid()
        self._lock = threading.Lock()
        self._spans: dict[int, tuple[int, int]] = {}  # each batch's offset and size in the file
        self._file = tempfile.SpooledTemporaryFile(_CACHE_BYTES_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def __reduce__(self) -> tuple[Any, ...]:
        return _BatchCache, ()

    def __contains__(self, number: int) -> bool:
        if self._owner != os.getpid():
            # A forked copy would share the file's position with its parent.
            _BatchCache.__init__(self)
        return number in self._spans

    def put(self, number: int, columns: Columns) -> None:
        if number in self:
            return
        batch = pa.record_batch(columns)
        data = batch.serialize()
        with self._lock, spilling(tempfile.gettempdir()):
            self._schema = batch.schema
            offset = self._file.seek(0, os.SEEK_END)
            self._file.write(data)
            self._file.flush()
            self._spans[number] = offset, len(data)

    def get(self, number: int) -> Columns | None:
        if number not in self:
            return None
        offset, size = self._spans[number]
        with self._lock:
            self._file.seek(offset)
            batch = pa.ipc.read_record_batch(pa.py_buffer(self._file.read(size)), self._schema)
        return dict(zip(batch.schema.names, batch.columns, strict=True))
