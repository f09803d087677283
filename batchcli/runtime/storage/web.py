"""Downloads a file from a web server, through redirects and temporary failures.

It uses the standard library, which sends an address exactly as it is given. urllib3 changes the case of its
escapes, and that breaks a signed link.
"""

import base64
import email.utils
import errno
import http.client
import re
import time
import urllib.error
import urllib.request
from collections.abc import Generator, Iterator
from urllib.parse import quote, unquote_to_bytes, urljoin, urlsplit

from batchcli.core.paths import display_path, is_web
from batchcli.runtime.storage.compression import decompress_blocks

BACKOFF_SECONDS = 0.5
_LONGEST_WAIT_SECONDS = 60
_STALLED_SECONDS = 60
_MOST_ATTEMPTS = 5
_MOST_REDIRECTS = 10
_REDIRECTS = (301, 302, 303, 307, 308)
_TEMPORARY_FAILURES = (408, 429, 500, 502, 503, 504)
# The body of a 202 or a 206 is not the file.
_WHOLE_FILE = (200, 203)
_NOT_THERE = (404, 410)
_BLOCK_BYTES = 1 << 20


def download(url: str) -> Generator[bytes, None, None]:
    """Yield a file's bytes as they arrive, from one request. Every failure is an OSError without credentials."""
    try:
        with _follow_redirects(url) as response:
            if response.status in _NOT_THERE:
                raise FileNotFoundError(errno.ENOENT, _describe_status(response))
            if response.status not in _WHOLE_FILE:
                raise OSError(errno.EIO, _describe_status(response))
            yield from _decode_body(response, display_path(url))
    except http.client.IncompleteRead:
        raise OSError(errno.EIO, "the download broke off") from None
    except (http.client.InvalidURL, ValueError):
        # The library's message would quote a part of the address.
        raise OSError(errno.EIO, "its address has a host or a port that can't be used") from None
    except http.client.HTTPException as error:
        if isinstance(error, OSError):
            raise
        raise OSError(
            errno.EIO, "its answer is not HTTP that can be read, or has a header of over 64 kB"
        ) from None


def _follow_redirects(url: str) -> http.client.HTTPResponse:
    """Return the first response that is not a redirect."""
    for _ in range(_MOST_REDIRECTS + 1):
        response = _request_with_retries(url)
        if response.status not in _REDIRECTS or "Location" not in response.headers:
            return response
        response.close()
        url = _resolve_redirect(url, response.headers["Location"])
    raise OSError(errno.EIO, f"the server redirects more than {_MOST_REDIRECTS} times")


def _resolve_redirect(url: str, location: str) -> str:
    """Return the address that a redirect leads to. A user and a password go along only to the same server."""
    # The library decodes headers as Latin-1, and this restores the bytes that the server sent.
    location = location.encode("latin-1").decode(errors="surrogateescape")
    old = urlsplit(url)
    new = urlsplit(urljoin(url, location))
    if not is_web(new.geturl()) or not new.hostname:
        raise OSError(errno.EIO, "the server redirects to something which is no web address")
    old_host = old.netloc.rpartition("@")[2]
    if new.scheme == old.scheme and new.netloc.lower() == old_host.lower():
        new = new._replace(netloc=old.netloc)
    return new.geturl()


def _request_with_retries(url: str) -> http.client.HTTPResponse:
    """Return the server's response. A dropped connection or a temporary failure is tried again, after a wait."""
    attempt = 1
    while True:
        wait = BACKOFF_SECONDS * 2 ** (attempt - 1)
        try:
            response = _request(url)
        except ConnectionResetError:
            if attempt == _MOST_ATTEMPTS:
                raise
        else:
            if response.status not in _TEMPORARY_FAILURES:
                return response
            response.close()
            failure = _describe_status(response)
            wait = max(wait, _parse_retry_after(response.headers.get("Retry-After", "")))
            if wait > _LONGEST_WAIT_SECONDS:
                raise OSError(
                    errno.EIO, f"{failure}, and asks for a wait of over {_LONGEST_WAIT_SECONDS} seconds"
                )
            if attempt == _MOST_ATTEMPTS:
                raise OSError(errno.EIO, f"{failure}, {_MOST_ATTEMPTS} times")
        time.sleep(wait)
        attempt += 1


def _request(url: str) -> http.client.HTTPResponse:
    """Send one GET, through the environment's proxy if it has one, and return the response whatever its status."""
    request = urllib.request.Request(_escape_address(url), headers={"Accept-Encoding": "gzip"})
    parts = urlsplit(url)
    if parts.username is not None:
        credentials = f"{parts.username}:{parts.password or ''}".encode(errors="surrogateescape")
        request.add_header(
            "Authorization", "Basic " + base64.b64encode(unquote_to_bytes(credentials)).decode()
        )
    # An opener with only these handlers follows no redirect, and raises for no status.
    opener = urllib.request.OpenerDirector()
    opener.add_handler(urllib.request.ProxyHandler())
    opener.add_handler(urllib.request.HTTPHandler())
    opener.add_handler(urllib.request.HTTPSHandler())
    opener.add_handler(urllib.request.UnknownHandler())
    try:
        response: http.client.HTTPResponse = opener.open(request, timeout=_STALLED_SECONDS)
    except urllib.error.URLError as error:
        cause = error.reason
        raise cause if isinstance(cause, OSError) else OSError(errno.EIO, cause) from None
    return response


def _escape_address(url: str) -> str:
    """Return the address without its credentials, and with only the characters escaped that a URL can't hold.

    Escapes that are there stay as they are, because a signature may cover them.
    """
    parts = urlsplit(url)
    host = parts.netloc.rpartition("@")[2].encode("idna").decode()
    target = f"{parts.path}?{parts.query}" if parts.query else parts.path
    target = re.sub("%(?![0-9A-Fa-f]{2})", "%25", target)
    target = quote(target, safe="%/?:@!$&'()*+,;=[]~", errors="surrogateescape")
    return f"{parts.scheme}://{host}{target}"


def _parse_retry_after(header: str) -> float:
    """Return the seconds to wait that a Retry-After header gives, as a number or as a date, or else 0."""
    if header.strip().isdecimal():
        return float(header)
    try:
        return email.utils.parsedate_to_datetime(header).timestamp() - time.time()
    except ValueError:
        return 0


def _describe_status(response: http.client.HTTPResponse) -> str:
    return f"the server answered {response.status} {response.reason}"[:100]


def _decode_body(response: http.client.HTTPResponse, name: str) -> Iterator[bytes]:
    """Return the blocks of a response's body, with its Content-Encoding undone."""
    coding = response.headers.get("Content-Encoding", "").strip().lower().removeprefix("x-")
    if coding in ("gzip", "zstd"):
        return decompress_blocks(_read_body(response), coding, name)
    if coding in ("br", "deflate", "compress") or "," in coding:
        raise OSError(errno.EIO, f"the server sent it encoded as {coding[:40]}, though gzip was asked for")
    return _read_body(response)


def _read_body(response: http.client.HTTPResponse) -> Iterator[bytes]:
    while block := response.read1(_BLOCK_BYTES):
        yield block
    # The library counts down the bytes that Content-Length promised, but does not report a shortfall.
    if response.length:
        raise http.client.IncompleteRead(b"")
