"""Finds each input's bytes. What can be read only once, such as a pipe, is copied."""

import io
import os
import stat
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from typing import IO

from batchcli.core import prices
from batchcli.core.context import Context
from batchcli.core.errors import InputError
from batchcli.core.paths import StandIn, display_path, is_url, is_web
from batchcli.read.archives import in_archive, unpacked_members
from batchcli.read.entry import Entry, partition_of
from batchcli.runtime.storage import files
from batchcli.runtime.storage.origin import STDIN, Origin, reading, version_of
from batchcli.runtime.storage.scratch import spilling


class Locator:
    def __init__(self, context: Context) -> None:
        self._scratch, self._context = context.scratch, context
        # A cluster's workers can't see our memory.
        self._memory_left = (
            0 if context.cluster else min(context.tuning.copied_bytes, context.budget.room // 8)
        )
        self._counting = threading.Lock()

    def locate(self, entries: Sequence[Entry]) -> list[tuple[Entry, Origin]]:
        """An entry that names several members of an archive comes back for each."""
        # Signals reach only this thread, so it is the one that waits on pipes.
        fetched = self._context.map(self._fetched, (it for it in entries if is_url(it.file)))
        files = [next(fetched) if is_url(it.file) else (it, self._local(it.file)) for it in entries]
        found = [it for entry, origin in files for it in self._members(entry, origin)]
        if self._context.cluster:
            shared = {str(it.content): it.size for _, it in found if it.version is not None}
            self._context.cluster.check_sees(shared, "put the inputs on storage that they share")
        return found

    def _members(self, entry: Entry, origin: Origin) -> Iterator[tuple[Entry, Origin]]:
        if entry.members is None:
            yield entry, origin
            return
        for member, blocks in unpacked_members(origin, entry.members):
            # What is named alone is the table itself, as on a disk.
            inner = () if member == entry.members else partition_of(member.split("/")[:-1])
            yield (
                replace(entry, partition=entry.partition + inner),
                self.copied(f"{origin.path}/{member}", blocks),
            )

    def _fetched(self, entry: Entry) -> tuple[Entry, Origin]:
        try:
            return entry, self._remote(entry)
        except InputError:
            # Only by asking can we tell that a web address ends in an archive's member.
            if not (is_web(entry.path) and (member := in_archive(entry.path))):
                raise
        return replace(member, argument=entry.argument), self._remote(member)

    def unpacked(self, origin: Origin) -> Origin:
        """The same input without compression, for formats that are not read from start to end."""
        if not origin.layers:
            return origin
        return self.copied(origin.path, _decompressed(origin))

    def _local(self, path: str) -> Origin:
        if isinstance(path, StandIn):
            return Origin(str(path), path.content, os.path.getsize(path.content))
        with opened(path) as file:
            status = None if path == STDIN else os.fstat(file.fileno())
            if status and stat.S_ISREG(status.st_mode) and status.st_size:
                return Origin(path, files.absolute(path), status.st_size, version_of(status))
            return self.copied(path, blocks_of(file, "stdin" if path == STDIN else path))

    def _remote(self, entry: Entry) -> Origin:
        from batchcli.runtime.storage import remote

        url, name = entry.file, display_path(entry.file)
        if is_web(url) and self._context.cluster:
            return next(self._context.spread(_download_to, [(url, self._scratch.new_path())]))
        if is_web(url):
            return self.copied(name, downloaded(url))
        with reading(name):
            status = entry.status or remote.status(url)
            if status is None:
                raise InputError(f"{name}: there is no such object")
            if status.size <= remote.HEAD_BYTES and self._take_memory(status.size):
                content = remote.read(url)
                return Origin(name, content, len(content))
        return Origin(name, url, status.size, status.version)

    def copied(self, path: str, blocks: Iterator[bytes]) -> Origin:
        head = []
        for block in blocks:
            head.append(block)
            if not self._take_memory(len(block)):
                return _copy(path, chain(head, blocks), self._scratch.new_path())
        return Origin(path, b"".join(head), sum(map(len, head)))

    def _take_memory(self, size: int) -> bool:
        with self._counting:
            if size > self._memory_left or not self._context.budget.fits(size):
                return False
            self._memory_left -= size
            self._context.budget.reserve(prices.copied_input(size))
            return True


def _copy(path: str, blocks: Iterator[bytes], target: str) -> Origin:
    with spilling(target):
        files.write_private(target, blocks)
        return Origin(path, target, files.size_of(target) or 0)


def _download_to(request: tuple[str, str], context: Context) -> Origin:
    # A task may run twice, and each attempt needs a file of its own.
    return _copy(display_path(request[0]), downloaded(request[0]), f"{request[1]}-{os.urandom(4).hex()}")


def downloaded(url: str) -> Iterator[bytes]:
    from batchcli.runtime.storage import web

    with reading(display_path(url)):
        yield from web.download(url)


def _decompressed(origin: Origin) -> Iterator[bytes]:
    with origin.open() as stream:
        while block := stream.read(1 << 20):
            yield block


@contextmanager
def opened(path: str) -> Iterator[IO[bytes]]:
    """A local file, or stdin."""
    if path == STDIN:
        if sys.stdin is None:
            raise InputError("stdin is closed")
        yield sys.stdin.buffer
        return
    with reading(path):
        # A buffer could not be closed while another thread waits to fill it.
        file = open(path, "rb", buffering=0)  # noqa: SIM115
    with file:
        yield file


def blocks_of(pipe: IO[bytes] | io.BufferedIOBase, name: str) -> Iterator[bytes]:
    """Whatever has arrived, in small reads: Python runs signal handlers only between them."""
    with reading(name):
        while block := getattr(pipe, "read1", pipe.read)(1 << 20):
            yield block
