"""Paths, which may be URLs or stand for data in memory, and how to show them without their credentials."""

import os
import re
from typing import Self

_SCHEME = r"[a-z][a-z0-9+]+://"
_USER = rf"({_SCHEME})[^/\s]*:[^/\s]*@|((?:https?|ftp)://)[^/\s]*@"
# A question mark with no = after it is a wildcard.
_QUERY = rf"({_SCHEME}[^\s?]*)\?[^\s=/]*=\S*?(?=[:;,'\")]*(?:\s|$))"


def is_url(path: str) -> bool:
    """Whether the path starts with a scheme, as in s3:// or zip::s3://, and is not also a local file's name."""
    has_scheme = "://" in path and bool(re.match(rf"(?:[a-z]+::)*{_SCHEME}", path, re.IGNORECASE))
    return has_scheme and not os.path.lexists(path)


def is_web(path: str) -> bool:
    """Whether the path is an HTTP or HTTPS address."""
    return path.lower().startswith(("http://", "https://"))


def resolve_file_url(path: str | None) -> str | None:
    """Return the local path of a file:// URL, where locks, renames and permissions work. Other paths stay."""
    if path is None or not path.lower().startswith("file://") or not is_url(path):
        return path
    from urllib.parse import urlsplit
    from urllib.request import url2pathname

    return url2pathname(urlsplit(path).path)


def join_path(folder: str, *names: str) -> str:
    """Join names to a folder, which may be a URL."""
    return "/".join([folder.rstrip("/"), *names]) if is_url(folder) else os.path.join(folder, *names)


def without_credentials(message: str) -> str:
    """Remove from each URL in a message its user, its password, and its query, where a signed link has its key."""
    message = re.sub(_USER, r"\1\2", message, flags=re.IGNORECASE)
    return re.sub(_QUERY, r"\1", message, flags=re.IGNORECASE)


def display_path(path: str) -> str:
    """Return a path as messages and manifests may show it, which for a URL is without its credentials."""
    if not is_url(path):
        return path
    path = re.sub(r"\?[^/]*=.*", "", path, flags=re.DOTALL)
    # A password that was not percent-encoded may hold any character.
    path = re.sub(r"://[^/:@]*:(?![0-9]*/)[^@]*@", "://", path)
    return without_credentials(path)


class StandIn(str):
    """The name under which messages and manifests show data that a Python caller gave in memory.

    It is passed wherever a path would be. `content` is the data's bytes, or the path of a temporary file with them.
    """

    content: str | bytes

    @classmethod
    def of(cls, name: str, content: str | bytes) -> Self:
        stand_in = cls(f"the {name}")
        stand_in.content = content
        return stand_in
