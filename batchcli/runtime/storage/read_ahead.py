"""Reads the start of an input on another core, while the command is still importing NumPy and pyarrow.

The scan of a text file then takes its blocks from that memory, and reads the file itself wherever they are lacking.
So nothing depends on how far the reading got. This module imports no heavy library.
"""

import io
import mmap
import os
import threading
from contextlib import suppress

# A piece is freed with the last block in it.
_PIECE_BYTES = 32 << 20
# Each piece also holds the start of the next, so that a block of the usual size always lies within one piece.
_OVERLAP_BYTES = 4 << 20
# Detecting a file's dialect reads its head several times, so that is left to the ordinary reads.
_HEAD_BYTES = 1 << 20
_MOST_BYTES = 384 << 20
# What is read ahead is not in the run's account of memory, so it must be a small part of the limit.
_SHARE_OF_LIMIT = 1 / 16


class _ReadAhead:
    """The pieces of one file that have been read so far."""

    def __init__(self, file: io.FileIO, most_bytes: int) -> None:
        self.pieces: dict[int, mmap.mmap] = {}  # by their number in the file
        self.is_stopped = False
        self._file = file
        self._size = min(os.fstat(file.fileno()).st_size, most_bytes)

    def read(self) -> None:
        with self._file, suppress(OSError):
            for number, start in enumerate(range(0, self._size, _PIECE_BYTES)):
                piece = mmap.mmap(
                    -1, min(_PIECE_BYTES + _OVERLAP_BYTES, self._size - start), mmap.MAP_PRIVATE
                )
                self._file.seek(start)
                with suppress(AttributeError, OSError):
                    piece.madvise(mmap.MADV_HUGEPAGE)
                if self._file.readinto(piece) != len(piece) or self.is_stopped:
                    return
                self.pieces[number] = piece


# By the file's version, until a scan claims it.
_unclaimed: dict[tuple[int, ...], _ReadAhead] = {}


def _version_of(file: io.IOBase) -> tuple[int, ...]:
    """Return what identifies a file and its present contents, whatever path it was opened by."""
    status = os.fstat(file.fileno())
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def start_reading(path: str, memory_limit: int) -> threading.Thread | None:
    """Start to read a local text file into memory, and return the thread. A small file or limit gives None."""
    most_bytes = min(_MOST_BYTES, int(memory_limit * _SHARE_OF_LIMIT))
    with suppress(OSError):
        if min(os.path.getsize(path), most_bytes) > 2 * _PIECE_BYTES:
            file = io.FileIO(path)
            ahead = _ReadAhead(file, most_bytes)
            _unclaimed[_version_of(file)] = ahead
            thread = threading.Thread(target=ahead.read, name="batchcli-read-ahead", daemon=True)
            thread.start()
            return thread
    return None


def drop_unclaimed() -> None:
    """Free what was read ahead in vain, as for a file that turned out to be compressed."""
    while _unclaimed:
        _, ahead = _unclaimed.popitem()
        ahead.is_stopped = True


class LocalFile(io.BufferedReader):
    """A local file, which can hand over bytes that were read ahead without copying them."""

    def __init__(self, path: str) -> None:
        super().__init__(io.FileIO(path))
        self._ahead: _ReadAhead | None = None

    def take_ready(self, before: int, size: int) -> memoryview | None:
        """Return `size` bytes that start `before` bytes before the present position, and move to their end.

        It returns None, and stays where it is, unless they are in memory. The caller may change them, so only the
        first file object that asks for any is served.
        """
        start = self.tell() - before
        if start < _HEAD_BYTES:
            return None
        self._ahead = self._ahead or _unclaimed.pop(_version_of(self), None)
        if self._ahead is None:
            return None
        number, place = divmod(start, _PIECE_BYTES)
        self._ahead.pieces.pop(number - 1, None)
        piece = self._ahead.pieces.get(number)
        if piece is None:
            # The scan has caught up, so from here on both would read the same bytes.
            self._ahead.is_stopped = True
            return None
        if place + size > len(piece):
            return None
        self.seek(start + size)
        return memoryview(piece)[place : place + size]
