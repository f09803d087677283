"""Members of a zip archive, named as if it were a folder."""

import glob
import re
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase

from batchcli.core.errors import InputError
from batchcli.core.messages import listed, quoted, reason
from batchcli.read.entry import Entry, choose_tables, is_in_passed_over_folder, is_passed_over, natural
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
    """Yield the name and bytes of each wanted member. The bytes must be read before the next is asked for."""

    def blocks(member: str) -> Iterator[bytes]:
        try:
            with archive.open(member) as file:
                yield from iter(lambda: file.read(1 << 20), b"")
        except (*DAMAGE, RuntimeError) as error:
            raise InputError(f"{origin.name}/{member}: can't unpack it ({reason(error)})") from error

    with opened_archive(origin) as archive:
        members = zip_members(archive)
        found = [wanted] if wanted in members else _matching(members, wanted) or _in_folder(archive, wanted)
        for start, kind in tables_among(members).items():
            if any(member.startswith(start) for member in found):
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
    """Return the members that match a pattern. As in a shell, only ** reaches into folders."""
    return [
        member
        for member in sorted(members, key=natural)
        if (fnmatchcase(member, pattern) or fnmatchcase(member, pattern.replace("**/", "")))
        and ("**" in pattern or member.count("/") == pattern.count("/"))
        and not is_passed_over(member.rpartition("/")[2])
        and not is_in_passed_over_folder(member, pattern)
    ]


def _in_folder(archive: zipfile.ZipFile, folder: str) -> list[str]:
    """Return the members that would be read if the folder were unpacked."""
    inside = _matching(zip_members(archive), f"{glob.escape(folder.rstrip('/'))}/**")
    return [member for member in choose_tables(inside) if archive.getinfo(member).file_size]
