"""What the manifest records of each input and output, so that a change to one shows."""

import hashlib
from collections.abc import Sequence
from itertools import chain, groupby, islice, starmap

import numpy as np
import xxhash

from batchcli.core.context import Context
from batchcli.runtime.storage import files
from batchcli.runtime.storage.files import Pieces
from batchcli.runtime.storage.origin import Origin, reading
from batchcli.shards.manifest import InputRecord

# Part of the manifest's format: changing it changes every fingerprint.
_FINGERPRINT_BLOCK = 16 << 20
_READ_BYTES = 4 << 20
_SMALL_FILE, _FILES_PER_TASK = 1 << 18, 256


class Digest:
    """The size and checksum of a file that is being written."""

    def __init__(self) -> None:
        self.size, self._hash = 0, hashlib.sha256()

    @property
    def sha256(self) -> str:
        return self._hash.hexdigest()

    def add(self, piece: bytes | memoryview) -> bytes | memoryview:
        self.size += len(piece)
        self._hash.update(piece)
        return piece

    def passing(self, pieces: Pieces) -> Pieces:
        """A list stays one, so that its writer can tell that it is all there."""
        return list(map(self.add, pieces)) if isinstance(pieces, list) else map(self.add, pieces)


def fingerprint_file(path: str) -> str:
    """Return the XXH3-128 of a local file, or of the object at a URL."""
    digest = xxhash.xxh3_128()
    size = files.size_of(path) or 0
    for start in range(0, size, _READ_BYTES):
        digest.update(files.read(path, start, min(_READ_BYTES, size - start)))
    return digest.hexdigest()


def fingerprints(origins: Sequence[Origin], context: Context) -> list[InputRecord]:
    """Each is a hash of its blocks' hashes, so that many workers can compute it."""
    starts = [range(0, it.size, _FINGERPRINT_BLOCK) for it in origins]
    blocks = ((it, at) for it, own in zip(origins, starts, strict=True) for at in own)
    # Handing over a small local file costs more than hashing it.
    tasks = groupby(enumerate(blocks), lambda it: _task_of(*it))
    digests = chain.from_iterable(context.spread(_digests, ([it for _, it in own] for _, own in tasks)))
    return [
        InputRecord(it.path, it.size, xxhash.xxh3_128_hexdigest(b"".join(islice(digests, len(own)))))
        for it, own in zip(origins, starts, strict=True)
    ]


def _task_of(nth: int, block: tuple[Origin, int]) -> tuple[bool, int]:
    is_small = block[0].size < _SMALL_FILE and not block[0].is_remote
    return is_small, nth // _FILES_PER_TASK if is_small else nth


def _digests(blocks: list[tuple[Origin, int]], context: Context) -> list[bytes]:
    return list(starmap(_digest, blocks))


def _digest(origin: Origin, start: int) -> bytes:
    digest = xxhash.xxh3_128()
    buffer = np.empty(4 << 20 if origin.is_remote else 1 << 18, np.uint8).data
    with reading(origin.name), origin.open_stored(reads_ahead=False) as file:
        file.seek(start)
        for _ in range(0, min(_FINGERPRINT_BLOCK, origin.size - start), len(buffer)):
            digest.update(buffer[: file.readinto(buffer)])
    return digest.digest()
