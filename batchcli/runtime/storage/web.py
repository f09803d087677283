"""Asks a web server for a file, through redirects and passing failures."""

import errno
import re
import time
from collections.abc import Callable
from typing import Any
from urllib.parse import quote, urljoin, urlsplit

from batchcli.core.paths import is_web

_MOST_REDIRECTS = 10
_REDIRECTS = (301, 302, 303, 307, 308)
_PASSING = (408, 429, 500, 502, 503, 504)
_RETRIES, _LONGEST_WAIT_SECONDS = 4, 60
BACKOFF_SECONDS = 0.5
# A signed address may be far longer than aiohttp allows a header.
LONGEST_HEADER = 1 << 16


def as_sent(url: str) -> Any:
    """Only what can't stand in a URL is escaped. A signature covers the escapes that are there as they are."""
    from yarl import URL

    parts = urlsplit(url)
    rest = re.sub("%(?![0-9A-Fa-f]{2})", "%25", parts.path + (parts.query and f"?{parts.query}"))
    escaped = quote(rest, safe="%/?:@!$&'()*+,;=[]~", errors="surrogateescape")
    return URL(str(URL(f"{parts.scheme}://{parts.netloc}")) + escaped, encoded=True)


def answered(url: str, request: Callable[[Any], Any], close: Callable[[Any], None]) -> Any:
    """The last response. `request` makes one, and follows no redirect: aiohttp would escape its address anew."""
    import aiohttp
    from urllib3 import Retry

    retry, redirects = Retry(_RETRIES + 1, backoff_factor=BACKOFF_SECONDS), 0
    while True:
        try:
            response = request(as_sent(url))
        except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError) as error:
            is_dropped = getattr(error, "errno", errno.ECONNRESET) == errno.ECONNRESET
            if not is_dropped or (retry := retry.increment("GET")).total == 0:
                raise
            retry.sleep()
            continue
        if response.status in _REDIRECTS and "Location" in response.headers:
            close(response)
            if (redirects := redirects + 1) > _MOST_REDIRECTS:
                raise OSError(f"the server redirects more than {_MOST_REDIRECTS} times")
            url = _followed(url, response.headers["Location"])
            continue
        if response.status not in _PASSING:
            return response
        close(response)
        retry, cause = (
            retry.increment("GET"),
            f"the server answered {response.status} {response.reason or ''}"[:100],
        )
        wait = _asked_wait(retry, response.headers.get("Retry-After"))
        if wait > _LONGEST_WAIT_SECONDS:
            raise OSError(f"{cause}, and asks for a wait of over {_LONGEST_WAIT_SECONDS} seconds")
        if retry.total == 0:
            raise OSError(f"{cause}, {_RETRIES + 1} times")
        time.sleep(max(wait, retry.get_backoff_time(), BACKOFF_SECONDS))


def _followed(url: str, location: str) -> str:
    """A user and a password go along only to the same server."""
    old, new = urlsplit(url), urlsplit(urljoin(url, location))
    if not (is_web(new.geturl()) and new.hostname):
        raise OSError("the server redirects to something which is no web address")
    is_same = (old.scheme, old.netloc.rpartition("@")[2].lower()) == (new.scheme, new.netloc.lower())
    return (new._replace(netloc=old.netloc) if is_same else new).geturl()


def _asked_wait(retry: Any, header: str | None) -> float:
    from urllib3.exceptions import InvalidHeader

    try:
        return float(retry.parse_retry_after(header)) if header else 0
    except InvalidHeader:
        return 0
