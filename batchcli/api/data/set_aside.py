"""Decoded batches that a shuffle will come back for."""

import os
import tempfile
import threading
import weakref
from typing import Any

import pyarrow as pa

from batchcli.api.data.storage import Columns
from batchcli.runtime.storage.scratch import spilling

_HELD_BYTES = 64 << 20


class SetAside:
    """Each process has its own. Past a few, they go to a file with no name, which the system removes."""

    def __init__(self) -> None:
        self._owner, self._lock, self._places = os.getpid(), threading.Lock(), dict[int, tuple[int, int]]()
        self._file = tempfile.SpooledTemporaryFile(_HELD_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def __reduce__(self) -> tuple[Any, ...]:
        return SetAside, ()

    def put(self, number: int, columns: Columns) -> None:
        if self.has(number):
            return
        batch = pa.record_batch(columns)
        with self._lock, spilling(tempfile.gettempdir()):
            self._schema, data, start = batch.schema, batch.serialize(), self._file.seek(0, os.SEEK_END)
            self._file.write(data)
            self._file.flush()
            self._places[number] = start, len(data)

    def has(self, number: int) -> bool:
        if self._owner != os.getpid():
            # A forked copy shares the file's position.
            SetAside.__init__(self)
        return number in self._places

    def get(self, number: int) -> Columns | None:
        if not self.has(number):
            return None
        start, size = self._places[number]
        with self._lock:
            self._file.seek(start)
            batch = pa.ipc.read_record_batch(pa.py_buffer(self._file.read(size)), self._schema)
        return dict(zip(batch.schema.names, batch.columns, strict=True))
