"""Paths that may be URLs, and how to show them without their credentials."""

import os
import re

_SCHEME = r"[a-z][a-z0-9+]+://"
_USER = rf"({_SCHEME})[^/\s]*:[^/\s]*@|((?:https?|ftp)://)[^/\s]*@"
# A question mark with no = after it is a wildcard.
_QUERY = rf"({_SCHEME}[^\s?]*)\?[^\s=/]*=\S*?(?=[:;,'\")]*(?:\s|$))"


def is_url(path: str) -> bool:
    return (
        "://" in path
        and bool(re.match(rf"(?:[a-z]+::)*{_SCHEME}", path, re.IGNORECASE))
        and not os.path.lexists(path)
    )


def is_web(path: str) -> bool:
    return path.lower().startswith(("http://", "https://"))


def as_place(path: str | None) -> str | None:
    """A file:// URL as its path, which has locks, renames and permissions."""
    if path is None or not path.lower().startswith("file://") or not is_url(path):
        return path
    from urllib.parse import urlsplit
    from urllib.request import url2pathname

    return url2pathname(urlsplit(path).path)


def joined(folder: str, *names: str) -> str:
    return "/".join([folder.rstrip("/"), *names]) if is_url(folder) else os.path.join(folder, *names)


def without_credentials(message: str) -> str:
    """Each URL in it loses its user, password and query, where signed links keep their signature."""
    return re.sub(_QUERY, r"\1", re.sub(_USER, r"\1\2", message, flags=re.IGNORECASE), flags=re.IGNORECASE)


def shown(path: str) -> str:
    """A path as messages and manifests have it."""
    if not is_url(path):
        return path
    # A password that was not percent-encoded may hold anything.
    path = re.sub(r"://[^/:@]*:(?![0-9]*/)[^@]*@", "://", re.sub(r"\?[^/]*=.*", "", path, flags=re.DOTALL))
    return without_credentials(path)
