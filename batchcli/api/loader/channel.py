"""Messages between a loader and a worker, over a socket pair. Large arrays travel beside the pickle, uncopied."""

import importlib
import io
import pickle
import socket
import struct
from typing import Any

import numpy as np

from batchcli.api.data.nesting import is_tensor, viewed_as_array

_INLINE_BYTES = 32 << 10
_SIZE = struct.Struct("Q")
# One call for a whole array, so that the thread need not win the interpreter back for each piece.
_WAIT_FOR_ALL = getattr(socket, "MSG_WAITALL", 0)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # torch's own way is slow, and sends all of the storage behind a view.
        array = viewed_as_array(value) if is_tensor(value) and not vars(value) else None
        return NotImplemented if array is None else (_tensor_from, (array,))


def _tensor_from(array: Any) -> Any:
    return importlib.import_module("torch").from_numpy(array)


def packed(message: object) -> list[Any]:
    large: list[memoryview] = []

    def stays_inline(buffer: pickle.PickleBuffer) -> bool:
        data = buffer.raw()
        if len(data) >= _INLINE_BYTES:
            large.append(data)
        return len(data) < _INLINE_BYTES

    stream = io.BytesIO()
    _Pickler(stream, 5, buffer_callback=stays_inline).dump(message)
    sizes = [stream.tell(), *map(len, large)]
    return [struct.pack(f"{len(sizes) + 1}Q", len(sizes), *sizes) + stream.getbuffer(), *large]


def send(pipe: socket.socket, pieces: list[Any]) -> None:
    for piece in pieces:
        pipe.sendall(piece)


def receive(pipe: socket.socket) -> list[Any]:
    """One message, for `unpacked`. Raises EOFError once the other side is gone."""
    (count,) = _SIZE.unpack(_read(pipe, _SIZE.size))
    return [_read(pipe, size) for (size,) in _SIZE.iter_unpack(_read(pipe, count * _SIZE.size))]


def unpacked(pieces: list[Any]) -> Any:
    return pickle.loads(pieces[0], buffers=pieces[1:])


def _read(pipe: socket.socket, size: int) -> Any:
    data = np.empty(size, np.uint8)
    rest = data.data
    while rest:
        try:
            count = pipe.recv_into(rest, 0, _WAIT_FOR_ALL)
        except OSError as error:
            raise EOFError from error
        if not count:
            raise EOFError
        rest = rest[count:]
    return data.data
