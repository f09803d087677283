"""Members of a zip archive, named as if it were a folder."""

import glob
import re
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase

from batchcli.core.errors import InputError
from batchcli.core.messages import listed, quoted, reason
from batchcli.formats import FORMAT_OF_SUFFIX
from batchcli.read.entry import Entry, is_passed_over, natural, suffix_of
from batchcli.read.lakehouse import tables_among
from batchcli.runtime.storage.compression import DAMAGE, zip_members
from batchcli.runtime.storage.origin import Origin


def in_archive(path: str) -> Entry | None:
    """What the path would mean, if it named nothing as it stands. A URL's query belongs to the archive."""
    found = re.fullmatch(r"(.*?\.zip)/(.+?)(\?[^/]*=.*)?", path, re.IGNORECASE | re.DOTALL)
    return found and Entry(found[1] + (found[3] or ""), members=found[2])


@contextmanager
def opened_archive(origin: Origin) -> Iterator[zipfile.ZipFile]:
    with origin.open() as file:
        try:
            with zipfile.ZipFile(file) as archive:
                yield archive
        except (*DAMAGE, ValueError, NotImplementedError) as error:
            raise InputError(
                f"{origin.name}: the zip archive is cut short or damaged ({reason(error)})"
            ) from error


def unpacked_members(origin: Origin, wanted: str) -> Iterator[tuple[str, Iterator[bytes]]]:
    """Each one's name and bytes, which must be read before the next is asked for."""

    def blocks(member: str) -> Iterator[bytes]:
        try:
            with archive.open(member) as file:
                yield from iter(lambda: file.read(1 << 20), b"")
        except (*DAMAGE, RuntimeError) as error:
            raise InputError(f"{origin.name}/{member}: can't unpack it ({reason(error)})") from error

    with opened_archive(origin) as archive:
        members = zip_members(archive)
        found = [wanted] if wanted in members else _matching(members, wanted) or _in_folder(members, wanted)
        for start, kind in tables_among(members).items():
            if found[1:] and any(it.startswith(start) for it in found):
                raise InputError(
                    f"{origin.name}: it holds a table of {kind}'s, whose files may hold deleted rows; unpack it"
                )
        if not found:
            raise InputError(
                f"{origin.name}: no member is named {quoted(wanted)}, or matches it as a pattern; "
                f"it holds {listed(members, 10) or 'no file'}"
            )
        if len(set(found)) < sum(map(set(found).__contains__, members)):
            raise InputError(f"{origin.name}: several of its members have one name; unpack it first")
        for member in found:
            yield member, blocks(member)


def _matching(members: Sequence[str], pattern: str) -> list[str]:
    """As in a shell, only ** reaches into folders."""
    return [
        it
        for it in sorted(members, key=natural)
        if (fnmatchcase(it, pattern) or fnmatchcase(it, pattern.replace("**/", "")))
        and ("**" in pattern or it.count("/") == pattern.count("/"))
        and not is_passed_over(it.rpartition("/")[2])
    ]


def _in_folder(members: Sequence[str], folder: str) -> list[str]:
    return [
        it
        for it in _matching(members, f"{glob.escape(folder.rstrip('/'))}/**")
        if suffix_of(it) in FORMAT_OF_SUFFIX
    ]
