"""Locates each input's bytes: in a file, behind a URL, or in a zip archive.

What can be read only once, such as a pipe, is copied to memory or to a temporary file.
"""

import glob
import io
import os
import stat
import sys
import threading
import zipfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import chain
from typing import IO

from batchcli.core import prices
from batchcli.core.context import Context
from batchcli.core.errors import InputError
from batchcli.core.messages import listed, quoted, reason
from batchcli.core.paths import StandIn, display_path, is_url, is_web
from batchcli.read.entry import (
    Entry,
    choose_tables,
    is_in_passed_over_folder,
    is_passed_over,
    natural_key,
    parse_archive_path,
    parse_partition,
)
from batchcli.read.lakehouse import find_tables
from batchcli.runtime.storage import files
from batchcli.runtime.storage.compression import DAMAGE, zip_members
from batchcli.runtime.storage.origin import STDIN, Origin, reading, version_of
from batchcli.runtime.storage.scratch import spilling

_BLOCK_BYTES = 1 << 20

# A file of the input, and where its bytes are.
Located = tuple[Entry, Origin]


class Locator:
    """Gives each input an `Origin`, from which it can be read any number of times."""

    def __init__(self, context: Context) -> None:
        self._context = context
        # A cluster's workers can't see this process's memory, so for them every copy is a file.
        self._memory_left = (
            0 if context.cluster else min(context.tuning.copied_bytes, context.budget.room // 8)
        )
        self._memory_lock = threading.Lock()

    def locate(self, entries: Sequence[Entry]) -> list[Located]:
        """Pair each entry with its bytes. An entry that names several members of an archive gives a pair for each."""
        # The workers fetch URLs. Signals reach only this thread, so it is the one that waits on pipes.
        fetched = self._context.map(self._fetch, (entry for entry in entries if is_url(entry.file)))
        whole_files = [
            next(fetched) if is_url(entry.file) else (entry, self._locate_local(entry)) for entry in entries
        ]
        located: list[Located] = []
        for entry, origin in whole_files:
            located += self._unpack_members(entry, origin)
        if self._context.cluster:
            sizes = {str(origin.content): origin.size for _, origin in located if origin.version is not None}
            self._context.cluster.check_sees(sizes, "put the inputs on storage that they share")
        return located

    def decompress(self, origin: Origin) -> Origin:
        """Return the same input without its compression, for a format that is not read from start to end."""
        if not origin.layers:
            return origin
        return self.copy(origin.path, _read_decompressed(origin))

    def copy(self, path: str, blocks: Iterator[bytes]) -> Origin:
        """Store these bytes as the input `path`: in memory if there is room, and else in a temporary file."""
        held = []
        for block in blocks:
            held.append(block)
            if not self._take_memory(len(block)):
                return _copy_to_file(path, chain(held, blocks), self._context.scratch.new_path())
        content = b"".join(held)
        return Origin(path, content, len(content))

    def _take_memory(self, size: int) -> bool:
        """Reserve memory for a copy, and return whether there was enough."""
        with self._memory_lock:
            if size > self._memory_left or not self._context.budget.fits(size):
                return False
            self._memory_left -= size
            self._context.budget.reserve(prices.copied_input(size))
            return True

    def _locate_local(self, entry: Entry) -> Origin:
        path = entry.file
        if entry.is_file_folder:
            # A folder has no bytes of its own.
            return Origin(path, b"", 0)
        if isinstance(path, StandIn):
            return Origin(str(path), path.content, os.path.getsize(path.content))
        with open_local(path) as file:
            if path == STDIN:
                return self.copy(path, read_blocks(file, "stdin"))
            status = os.fstat(file.fileno())
            if stat.S_ISREG(status.st_mode) and status.st_size:
                return Origin(path, files.absolute(path), status.st_size, version_of(status))
            return self.copy(path, read_blocks(file, path))

    def _fetch(self, entry: Entry) -> Located:
        """Locate a URL. A web address that fails is tried again as an archive's member, if it can be read as one."""
        try:
            return entry, self._locate_remote(entry)
        except InputError:
            members = parse_archive_path(entry.path) if is_web(entry.path) else None
            if members is None:
                raise
        return replace(entry, path=members.path, members=members.members), self._locate_remote(members)

    def _locate_remote(self, entry: Entry) -> Origin:
        from batchcli.runtime.storage import remote

        url = entry.file
        name = display_path(url)
        if is_web(url) and self._context.cluster:
            return next(self._context.spread(_download_to_file, [(url, self._context.scratch.new_path())]))
        if is_web(url):
            return self.copy(name, download(url))
        with reading(name):
            status = entry.status or remote.status(url)
            if status is None:
                raise InputError(f"{name}: there is no such object")
            if status.size <= remote.HEAD_BYTES and self._take_memory(status.size):
                content = remote.read(url)
                return Origin(name, content, len(content))
        return Origin(name, url, status.size, status.version)

    def _unpack_members(self, entry: Entry, origin: Origin) -> Iterator[Located]:
        """Yield a copy of each member of an archive that the entry names. Any other file is yielded as it is."""
        if entry.members is None:
            yield entry, origin
            return
        with open_archive(origin) as archive:
            for member in _choose_members(archive, origin.name, entry.members):
                # As on a disk, a file that is named alone is the table itself, and has no partition.
                inner = () if member == entry.members else parse_partition(member.split("/")[:-1])
                copy = self.copy(f"{origin.path}/{member}", _read_member(archive, origin.name, member))
                yield replace(entry, partition=entry.partition + inner), copy


# Reading once


@contextmanager
def open_local(path: str) -> Iterator[IO[bytes]]:
    """Open a local file or a pipe for reading. The path - is stdin."""
    if path == STDIN:
        if sys.stdin is None:
            raise InputError("stdin is closed")
        yield sys.stdin.buffer
        return
    with reading(path):
        # A buffered file could not be closed while another thread waits to fill its buffer.
        file = open(path, "rb", buffering=0)  # noqa: SIM115
    with file:
        yield file


def read_blocks(pipe: IO[bytes] | io.BufferedIOBase, name: str) -> Iterator[bytes]:
    """Yield a pipe's bytes as they arrive. Python runs signal handlers only between reads, so each one is short."""
    read = getattr(pipe, "read1", pipe.read)
    with reading(name):
        while block := read(_BLOCK_BYTES):
            yield block


def download(url: str) -> Iterator[bytes]:
    """Yield the bytes at a web address as they arrive."""
    from batchcli.runtime.storage import web

    with reading(display_path(url)):
        yield from web.download(url)


def _read_decompressed(origin: Origin) -> Iterator[bytes]:
    with origin.open() as stream:
        while block := stream.read(_BLOCK_BYTES):
            yield block


def _copy_to_file(path: str, blocks: Iterator[bytes], target: str) -> Origin:
    """Write these bytes to the temporary file `target`, and return that as the input `path`."""
    with spilling(target):
        files.write_private(target, blocks)
        return Origin(path, target, files.size_of(target) or 0)


def _download_to_file(request: tuple[str, str], context: Context) -> Origin:
    """Download a URL on a cluster's worker. The request is the URL, and the start of a temporary file's path."""
    url, target = request
    # A task may run twice, and each attempt needs a file of its own.
    return _copy_to_file(display_path(url), download(url), f"{target}-{os.urandom(4).hex()}")


# Zip archives, whose members are named as if the archive were a folder


@contextmanager
def open_archive(origin: Origin) -> Iterator[zipfile.ZipFile]:
    """Open an input as a zip archive, and turn any damage to it into an `InputError`."""
    with origin.open() as file:
        try:
            archive = zipfile.ZipFile(file)
        except (*DAMAGE, ValueError, NotImplementedError) as error:
            raise InputError(
                f"{origin.name}: the zip archive is cut short or damaged ({reason(error)})"
            ) from error
        with archive:
            yield archive


def _read_member(archive: zipfile.ZipFile, archive_name: str, member: str) -> Iterator[bytes]:
    try:
        with archive.open(member) as file:
            while block := file.read(_BLOCK_BYTES):
                yield block
    except (*DAMAGE, RuntimeError) as error:
        raise InputError(f"{archive_name}/{member}: can't unpack it ({reason(error)})") from error


def _choose_members(archive: zipfile.ZipFile, archive_name: str, wanted: str) -> list[str]:
    """Return the members that `wanted` stands for: as a name, else as a pattern, else as a folder."""
    members = zip_members(archive)
    if wanted in members:
        chosen = [wanted]
    else:
        chosen = _glob_members(members, wanted) or _list_member_folder(archive, wanted)
    for prefix, kind in find_tables(members).items():
        if any(member.startswith(prefix) for member in chosen):
            raise InputError(
                f"{archive_name}: it holds a table of {kind}'s, whose files may hold deleted rows; unpack it"
            )
    if not chosen:
        raise InputError(
            f"{archive_name}: no member is named {quoted(wanted)}, or matches it as a pattern; "
            f"it holds {listed(members, 10) or 'no file'}"
        )
    counts = Counter(members)
    if any(counts[member] > 1 for member in chosen):
        raise InputError(f"{archive_name}: several of its members have one name; unpack it first")
    return chosen


def _glob_members(members: Sequence[str], pattern: str) -> list[str]:
    """Return the members that match a pattern, in natural order. As in a shell, only ** reaches into folders."""
    return [
        member
        for member in sorted(members, key=natural_key)
        if (fnmatchcase(member, pattern) or fnmatchcase(member, pattern.replace("**/", "")))
        and ("**" in pattern or member.count("/") == pattern.count("/"))
        and not is_passed_over(member.rpartition("/")[2])
        and not is_in_passed_over_folder(member, pattern)
    ]


def _list_member_folder(archive: zipfile.ZipFile, folder: str) -> list[str]:
    """Return the members that would be read if this folder of the archive were unpacked."""
    inside = _glob_members(zip_members(archive), f"{glob.escape(folder.rstrip('/'))}/**")
    return [member for member in choose_tables(inside) if archive.getinfo(member).file_size]
