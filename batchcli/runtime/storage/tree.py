"""The checksum and the fingerprint of a whole folder of copied files."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from functools import partial

import xxhash

from batchcli.runtime.storage import files

METADATA_NAME = "metadata.jsonl"
# What a desktop adds to a folder that someone only looks at.
_DESKTOP_FILES = (".DS_Store", "Thumbs.db")
_BLOCK_BYTES = 1 << 20


class TreeChecksum:
    """The total size of some files, and the sum of their SHA-256 hashes, which does not depend on their order.

    A file's hash is that of its relative path, a NUL and its bytes.
    """

    def __init__(self, has_checksum: bool) -> None:
        self.size = 0
        self._sum = 0
        self._has_checksum = has_checksum

    @property
    def sha256(self) -> str:
        return f"{self._sum % 2**256:064x}" if self._has_checksum else ""

    def add(self, path: str, blocks: Iterable[bytes]) -> None:
        """Consume the blocks of one file."""
        if not self._has_checksum:
            self.size += sum(map(len, blocks))
            return
        digest = hashlib.sha256(os.fsencode(path) + b"\0")
        for block in blocks:
            digest.update(block)
            self.size += len(block)
        self._sum += int.from_bytes(digest.digest())

    def add_unread(self, path: str, size: int, blocks: Iterable[bytes]) -> None:
        """Add a file whose blocks are read only if the checksum needs them."""
        if self._has_checksum:
            self.add(path, blocks)
        else:
            self.size += size

    def update(self, other: "TreeChecksum") -> None:
        self.size += other.size
        self._sum += other._sum


def _walk(folder: str) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Yield all that lies under a folder and is no folder, with its relative path. No link is followed."""
    prefixes = [""]
    while prefixes:
        prefix = prefixes.pop()
        with os.scandir(os.path.join(folder, prefix)) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    prefixes.append(f"{prefix}{entry.name}/")
                elif entry.name not in _DESKTOP_FILES:
                    yield prefix + entry.name, entry


def _read_blocks(entry: os.DirEntry[str]) -> Iterator[bytes]:
    if entry.is_file():
        with open(entry, "rb") as file:
            yield from iter(partial(file.read, _BLOCK_BYTES), b"")


def compute_tree_checksum(folder: str) -> TreeChecksum:
    checksum = TreeChecksum(has_checksum=True)
    for path, entry in _walk(folder):
        checksum.add(path, _read_blocks(entry))
    return checksum


def fingerprint_tree(path: str) -> str:
    """Return a hash of the names, sizes and times of a folder's files.

    Copies keep the times of their sources. The metadata has no source, so its bytes count instead.
    """
    total = 0
    for name, entry in _walk(path):
        status = entry.stat(follow_symlinks=False)
        digest = xxhash.xxh3_128(os.fsencode(f"{name}\0{status.st_size}\0"))
        for block in _read_blocks(entry) if name == METADATA_NAME else [b"%d" % status.st_mtime_ns]:
            digest.update(block)
        total += digest.intdigest()
    return f"{total % 2**128:032x}"


def sync_tree(folder: str) -> None:
    """Wait until all the files and folders under a folder are on the disk."""
    for parent, _, names in os.walk(folder):
        for name in names:
            with open(os.path.join(parent, name), "rb") as file:
                files.sync_file(file.fileno())
        files.sync_folder(parent)
