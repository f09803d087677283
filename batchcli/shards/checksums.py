"""The checksums that a manifest records: a SHA-256 of each output, and a faster fingerprint of each input."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby, islice, starmap

import numpy as np
import xxhash

from batchcli.core.context import Context
from batchcli.runtime.storage import files
from batchcli.runtime.storage.origin import Origin, reading
from batchcli.shards.manifest import InputRecord

# This is part of the manifest's format: changing it changes every fingerprint.
_FINGERPRINT_BLOCK = 16 << 20
_READ_BYTES = 4 << 20
_LOCAL_BUFFER_BYTES = 256 << 10
# Handing a small local file to a worker costs more than hashing it, so a task takes many.
_SMALL_FILE_BYTES = 256 << 10
_FILES_PER_TASK = 256

# An input, and the offset at which one of its blocks starts.
_Block = tuple[Origin, int]


def read_blocks(path: str) -> Iterator[bytes]:
    """Yield the bytes of a local file, or of the object at a URL, a few megabytes at a time."""
    size = files.size_of(path) or 0
    for start in range(0, size, _READ_BYTES):
        yield files.read(path, start, min(_READ_BYTES, size - start))


def compute_sha256(pieces: Iterable[bytes | memoryview]) -> str:
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    return digest.hexdigest()


def fingerprint_file(path: str) -> str:
    """Return the XXH3-128 of a local file, or of the object at a URL."""
    digest = xxhash.xxh3_128()
    for block in read_blocks(path):
        digest.update(block)
    return digest.hexdigest()


def fingerprint_inputs(origins: Sequence[Origin], context: Context) -> list[InputRecord]:
    """Return each input's record. A fingerprint is a hash of its blocks' hashes, so that workers can share the work."""
    starts = [range(0, origin.size, _FINGERPRINT_BLOCK) for origin in origins]
    blocks = ((origin, start) for origin, offsets in zip(origins, starts, strict=True) for start in offsets)
    digests = chain.from_iterable(context.spread(_hash_blocks, _group_into_tasks(blocks)))
    return [
        _make_record(origin.path, origin.size, islice(digests, len(offsets)))
        for origin, offsets in zip(origins, starts, strict=True)
    ]


class StreamFingerprint:
    """Computes what `fingerprint_inputs` would, for an input that can be read only once."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._size = 0
        self._block_digests: list[bytes] = []
        self._digest = xxhash.xxh3_128()

    def add(self, data: bytes) -> bytes:
        """Hash the input's next bytes, and return them."""
        rest = memoryview(data)
        while rest:
            piece = rest[: _FINGERPRINT_BLOCK - self._size % _FINGERPRINT_BLOCK]
            rest = rest[len(piece) :]
            self._digest.update(piece)
            self._size += len(piece)
            if self._size % _FINGERPRINT_BLOCK == 0:
                self._block_digests.append(self._digest.digest())
                self._digest.reset()
        return data

    def record(self) -> InputRecord:
        last_block = [self._digest.digest()] if self._size % _FINGERPRINT_BLOCK else []
        return _make_record(self._path, self._size, [*self._block_digests, *last_block])


def _make_record(path: str, size: int, block_digests: Iterable[bytes]) -> InputRecord:
    return InputRecord(path, size, xxhash.xxh3_128_hexdigest(b"".join(block_digests)))


def _group_into_tasks(blocks: Iterable[_Block]) -> Iterator[list[_Block]]:
    def identify_task(numbered: tuple[int, _Block]) -> tuple[bool, int]:
        number, (origin, _) = numbered
        is_small = origin.size < _SMALL_FILE_BYTES and not origin.is_remote
        return is_small, number // _FILES_PER_TASK if is_small else number

    for _, task in groupby(enumerate(blocks), identify_task):
        yield [block for _, block in task]


def _hash_blocks(blocks: list[_Block], context: Context) -> list[bytes]:
    return list(starmap(_hash_block, blocks))


def _hash_block(origin: Origin, start: int) -> bytes:
    digest = xxhash.xxh3_128()
    buffer = np.empty(_READ_BYTES if origin.is_remote else _LOCAL_BUFFER_BYTES, np.uint8).data
    with reading(origin.name), origin.open_stored(reads_ahead=False) as file:
        file.seek(start)
        for _ in range(0, min(_FINGERPRINT_BLOCK, origin.size - start), len(buffer)):
            digest.update(buffer[: file.readinto(buffer)])
    return digest.digest()
