"""Files behind URLs, through fsspec. Every failure is an OSError that holds no credentials."""

import errno
import io
import os
import re
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from importlib.util import find_spec
from typing import Any
from urllib.parse import unquote

from batchcli.core.errors import BatchcliError, OptionError
from batchcli.core.messages import missing_extra, reason
from batchcli.core.paths import display_path, is_web, without_credentials
from batchcli.runtime.storage import web
from batchcli.runtime.storage.compression import decompressed_blocks

# What fsspec, botocore and their connections take.
LIBRARY_BYTES = 100 << 20
HEAD_BYTES = 256 << 10
_LONGEST_READ_AHEAD = 8 << 20
# Making a folder there would make a bucket.
_OBJECT_STORES = {"s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "adl", "oss"}
_VERSION_KEYS = ("ETag", "etag", "generation", "mtime", "LastModified", "last_modified", "created")
_SECRET_SETTING = re.compile("(?:AWS|AZURE|GOOGLE|FSSPEC|HF)_.*(?:KEY|SECRET|TOKEN|PASSWORD).*")
_STALLED_SECONDS = 60


@dataclass(frozen=True)
class Status:
    size: int
    version: str  # changes when the content does


class _NotThere(OSError):
    pass


def _status(info: dict[str, Any]) -> Status:
    return Status(info["size"], str(next((info[key] for key in _VERSION_KEYS if key in info), "")))


def _scheme(url: str) -> str:
    return url.split("://")[0].split("::")[-1].lower()


@contextmanager
def _reaching(url: str) -> Iterator[tuple[Any, str]]:
    try:
        yield _file_system(url)
    except (BatchcliError, MemoryError):
        raise
    except Exception as error:
        # Each back end has errors of its own. They are not chained, since they may quote the URL.
        raise _as_os_error(error, url) from None


def _file_system(url: str) -> tuple[Any, str]:
    purpose = f"a {_scheme(url)}:// URL"
    try:
        import fsspec
    except ImportError:
        raise OptionError(missing_extra(purpose, "fsspec", "remote")) from None
    try:
        fsspec.get_filesystem_class(_scheme(url))
    except ImportError as error:
        package = "aiohttp" if is_web(url) else "s3fs" if _scheme(url).startswith("s3") else None
        hint = missing_extra(purpose, package, "remote") if package else f"{purpose}: {reason(error)}"
        raise OptionError(hint) from None
    except ValueError:
        raise OptionError(f"{display_path(url)}: fsspec knows no such kind of URL") from None
    if _scheme(url).startswith("s3") and display_path(url) != url:
        raise OptionError(
            f"{display_path(url)}: S3 takes credentials from the environment or ~/.aws, not from the URL"
        )
    settings: dict[str, Any] = {"use_listings_cache": False} if _scheme(url) in _OBJECT_STORES else {}
    if is_web(url):
        import aiohttp

        if not find_spec("urllib3"):
            raise OptionError(missing_extra(purpose, "urllib3", "remote"))
        # The default gives up on any download after five minutes.
        timeout = aiohttp.ClientTimeout(sock_connect=_STALLED_SECONDS, sock_read=_STALLED_SECONDS)
        client = {"timeout": timeout, "trust_env": True, "requote_redirect_url": False}
        client |= dict.fromkeys(("max_line_size", "max_field_size"), web.LONGEST_HEADER)
        return fsspec.filesystem("http", client_kwargs=client, encoded=True), str(web.as_sent(url))
    system, path = fsspec.core.url_to_fs(url, **settings)
    return system, path


def _as_os_error(error: Exception, url: str) -> OSError:
    if hasattr(error.__cause__, "code") and hasattr(error, "status"):
        # aiohttp gives its own failure to parse the status 400.
        return OSError(errno.EIO, "its answer is not HTTP that can be read, or has a header of over 64 kB")
    if status := getattr(error, "status", None):
        return OSError(errno.EIO, f"the server answered {status} {getattr(error, 'message', '')}"[:100])
    if type(error).__name__ == "ClientPayloadError":
        return OSError(errno.EIO, "the download broke off")
    if isinstance(error, UnicodeEncodeError):
        # Its message would show part of a password.
        return OSError(errno.EIO, "its address, user or password has a character that can't be sent")
    if isinstance(error, _NotThere):
        return FileNotFoundError(errno.ENOENT, str(error))
    if isinstance(error, FileNotFoundError):
        return FileNotFoundError(
            errno.ENOENT, "no such bucket" if "bucket does not" in str(error) else "no such object"
        )
    if isinstance(error, FileExistsError):
        return FileExistsError(errno.EEXIST, "it exists")
    cause = without_credentials(str(error).replace(url, display_path(url)))
    secrets = [value for name, value in os.environ.items() if _SECRET_SETTING.fullmatch(name)]
    secrets += (it for it in re.split("[/:@?&=]", url) if it not in display_path(url))
    for secret in {form for it in secrets for form in (it, unquote(it)) if len(form) > 3}:
        cause = cause.replace(secret, "***")
    is_unsupported = getattr(error, "errno", None) == errno.ENOSYS or isinstance(error, NotImplementedError)
    return OSError(errno.ENOSYS if is_unsupported else errno.EIO, cause or type(error).__name__)


def status(url: str) -> Status | None:
    """None for a folder, or for nothing."""
    with suppress(FileNotFoundError), _reaching(url) as (system, path):
        info = system.info(path)
        return None if info["type"] == "directory" else _status(info)
    return None


def listing(url: str) -> dict[str, Status]:
    """Every file under a folder, by its relative path."""
    with suppress(FileNotFoundError), _reaching(url) as (system, path):
        prefix = path.rstrip("/") + "/"
        found = system.find(path.rstrip("/"), detail=True)
        # Consoles make an empty object to stand for a folder.
        return {
            name.removeprefix(prefix): _status(info)
            for name, info in found.items()
            if name.startswith(prefix) and not name.endswith("/") and info["type"] != "directory"
        }
    return {}


def folders(url: str) -> list[str]:
    with suppress(FileNotFoundError), _reaching(url) as (system, path):
        entries = system.ls(path, detail=True)
        return [it["name"].rstrip("/").rpartition("/")[2] for it in entries if it["type"] == "directory"]
    return []


def matches(pattern: str) -> dict[str, Status | None]:
    """By URL. A folder has no status."""
    with suppress(FileNotFoundError), _reaching(pattern) as (system, path):
        fixed = re.split(r"[*?[]", path)[0].rpartition("/")[0]
        start = pattern.rstrip("/").removesuffix(path.removeprefix(fixed))
        return {
            start + name.removeprefix(fixed): None if info["type"] == "directory" else _status(info)
            for name, info in system.glob(path, detail=True).items()
        }
    return {}


def read(url: str, start: int | None = None, stop: int | None = None) -> bytes:
    if is_web(url):
        data = bytearray()
        with closing(download(url)) as blocks:
            while (stop is None or len(data) < stop) and (block := next(blocks, None)) is not None:
                data += block
        return bytes(data[start:stop])
    with _reaching(url) as (system, path):
        return bytes(system.cat_file(path, start=start, end=stop))


def download(url: str) -> Generator[bytes, None, None]:
    """In one request, since a web server need not serve ranges."""
    with _reaching(url) as (system, _):
        from fsspec.asyn import sync

        session = sync(system.loop, system.set_session)

        async def request(address: Any) -> Any:
            # aiohttp's own decoder takes half of a gzip stream for all of it.
            headers = {"Accept-Encoding": "gzip"}
            return await session.get(address, headers=headers, auto_decompress=False, allow_redirects=False)

        def close(response: Any) -> None:
            system.loop.call_soon_threadsafe(response.close)

        response = web.answered(url, partial(sync, system.loop, request), close)
        try:
            # The body of a 202 or a 206 is not the file.
            if response.status not in (200, 203):
                kind = _NotThere if response.status in (404, 410) else OSError
                raise kind(f"the server answered {response.status} {response.reason or ''}"[:100])
            coding = response.headers.get("Content-Encoding", "").strip().lower().removeprefix("x-")
            blocks = iter(lambda: sync(system.loop, response.content.read, 1 << 20), b"")
            if coding in ("gzip", "zstd"):
                blocks = decompressed_blocks(blocks, coding, display_path(url))
            elif coding in ("br", "deflate", "compress") or "," in coding:
                raise OSError(f"the server sent it encoded as {coding[:40]}, though gzip was asked for")
            yield from blocks
        finally:
            close(response)


def write(url: str, data: bytes, only_if_new: bool = False) -> None:
    with _reaching(url) as (system, path):
        _make_parent(url, system, path)
        system.pipe_file(path, data, mode="create" if only_if_new else "overwrite")


def write_pieces(url: str, pieces: Iterator[Any]) -> None:
    """Without holding them all. A failure of `pieces` itself passes through."""
    with _reaching(url) as (system, path):
        _make_parent(url, system, path)
        file = system.open(path, "wb", block_size=_LONGEST_READ_AHEAD)
    try:
        for piece in pieces:
            with _reaching(url):
                file.write(piece)
        with _reaching(url):
            file.close()
    except BaseException:
        with suppress(Exception):
            file.discard()
            file.closed = True
        raise


def _make_parent(url: str, system: Any, path: str) -> None:
    if _scheme(url) not in _OBJECT_STORES:
        system.makedirs(path.rpartition("/")[0], exist_ok=True)


def remove(folder: str, names: Sequence[str]) -> None:
    if names:
        with suppress(FileNotFoundError), _reaching(folder) as (system, path):
            system.rm([f"{path.rstrip('/')}/{name}" for name in names])


def remove_tree(folder: str) -> None:
    with suppress(FileNotFoundError), _reaching(folder) as (system, path):
        system.rm(path, recursive=True)


@lru_cache(maxsize=16)
def _head(url: str, known: Status) -> bytes:
    """Detection opens a file many times."""
    return read(url, 0, min(known.size, HEAD_BYTES))


class RemoteFile(io.BufferedIOBase):
    """Reads by ranges. The longer it is read in order, the further it reads ahead."""

    def __init__(self, url: str, known: Status, reads_ahead: bool = True) -> None:
        self._url, self._known, self._reads_ahead = url, known, reads_ahead
        self._at, self._start, self._buffer = 0, 0, b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = max(0, offset + (0, self._at, self._known.size)[whence])
        return self._at

    def read(self, size: int | None = -1) -> bytes:
        stop = self._known.size if size is None or size < 0 else min(self._at + size, self._known.size)
        pieces = []
        while self._at < stop:
            if not self._start <= self._at < self._start + len(self._buffer):
                self._fetch(stop)
            pieces.append(self._buffer[self._at - self._start : stop - self._start])
            self._at += len(pieces[-1])
        return b"".join(pieces)

    read1 = read

    def _fetch(self, stop: int) -> None:
        if stop <= HEAD_BYTES:
            self._start, self._buffer = 0, _head(self._url, self._known)
        else:
            if self._reads_ahead and self._at == self._start + len(self._buffer):
                stop = max(stop, self._at + min(2 * len(self._buffer), _LONGEST_READ_AHEAD))
            self._start, self._buffer = self._at, read(self._url, self._at, min(stop, self._known.size))
        if self._start + len(self._buffer) <= self._at:
            raise OSError(errno.EIO, "it has become shorter")
