"""Files behind URLs, through fsspec. Every failure is an OSError that holds no credentials."""

import errno
import io
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

from batchcli.core.errors import BatchcliError, OptionError
from batchcli.core.messages import missing_extra, reason
from batchcli.core.paths import display_path, is_web, without_credentials
from batchcli.runtime.storage import web

HEAD_BYTES = 256 << 10
_LONGEST_READ_AHEAD = 8 << 20
# These stores have no folders, and asking for one would make a bucket.
_OBJECT_STORES = {"s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "adl", "oss"}
_VERSION_KEYS = ("ETag", "etag", "generation", "mtime", "LastModified", "last_modified", "created")
_SECRET_SETTING = re.compile("(?:AWS|AZURE|GOOGLE|FSSPEC|HF)_.*(?:KEY|SECRET|TOKEN|PASSWORD).*")


@dataclass(frozen=True)
class Status:
    """What a store says about one object."""

    size: int
    version: str  # changes when the content does


def _to_status(info: dict[str, Any]) -> Status | None:
    """Return the status in one of fsspec's entries, or None if the entry is a folder."""
    if info["type"] == "directory":
        return None
    version = next((info[key] for key in _VERSION_KEYS if key in info), "")
    return Status(info["size"], str(version))


def _scheme(url: str) -> str:
    return url.split("://")[0].split("::")[-1].lower()


@contextmanager
def _open_store(url: str) -> Iterator[tuple[Any, str]]:
    """Yield fsspec's file system for a URL, and the path within it. A failure in the block becomes an OSError."""
    try:
        yield _find_file_system(url)
    except (BatchcliError, MemoryError):
        raise
    except Exception as error:
        # Each back end has errors of its own. They are not chained, since they may quote the URL.
        raise _to_os_error(error, url) from None


def _find_file_system(url: str) -> tuple[Any, str]:
    """Return fsspec's file system for a URL and the path within it, or say which package is missing."""
    scheme = _scheme(url)
    purpose = f"a {scheme}:// URL"
    try:
        import fsspec
    except ImportError:
        raise OptionError(missing_extra(purpose, "fsspec", "remote")) from None
    try:
        fsspec.get_filesystem_class(scheme)
    except ImportError as error:
        if scheme.startswith("s3"):
            raise OptionError(missing_extra(purpose, "s3fs", "remote")) from None
        raise OptionError(f"{purpose}: {reason(error)}") from None
    except ValueError:
        raise OptionError(f"{display_path(url)}: fsspec knows no such kind of URL") from None
    if scheme.startswith("s3") and display_path(url) != url:
        raise OptionError(
            f"{display_path(url)}: S3 takes credentials from the environment or ~/.aws, not from the URL"
        )
    settings = {"use_listings_cache": False} if scheme in _OBJECT_STORES else {}
    system, path = fsspec.core.url_to_fs(url, **settings)
    return system, path


def _to_os_error(error: Exception, url: str) -> OSError:
    """Return a back end's error as an OSError that shows no credentials."""
    if type(error).__name__ == "ClientPayloadError":
        return OSError(errno.EIO, "the download broke off")
    if isinstance(error, UnicodeEncodeError):
        # Its message would show part of a password.
        return OSError(errno.EIO, "its address, user or password has a character that can't be sent")
    if isinstance(error, FileNotFoundError):
        cause = "no such bucket" if "bucket does not" in str(error) else "no such object"
        return FileNotFoundError(errno.ENOENT, cause)
    if isinstance(error, FileExistsError):
        return FileExistsError(errno.EEXIST, "it exists")
    is_unsupported = getattr(error, "errno", None) == errno.ENOSYS or isinstance(error, NotImplementedError)
    cause = _hide_secrets(str(error), url) or type(error).__name__
    return OSError(errno.ENOSYS if is_unsupported else errno.EIO, cause)


def _hide_secrets(message: str, url: str) -> str:
    """Remove from a message the URL's credentials, and the values of the environment's keys and tokens."""
    shown_url = display_path(url)
    message = without_credentials(message.replace(url, shown_url))
    secrets = {value for name, value in os.environ.items() if _SECRET_SETTING.fullmatch(name)}
    secrets |= {part for part in re.split("[/:@?&=]", url) if part not in shown_url}
    secrets |= {unquote(secret) for secret in secrets}
    for secret in secrets:
        if len(secret) > 3:
            message = message.replace(secret, "***")
    return message


def status(url: str) -> Status | None:
    """Return an object's size and version, or None if the URL names a folder or nothing."""
    with suppress(FileNotFoundError), _open_store(url) as (system, path):
        return _to_status(system.info(path))
    return None


def list_files(url: str) -> dict[str, Status]:
    """Return the status of every file under a folder, by its path within that folder."""
    files = {}
    with suppress(FileNotFoundError), _open_store(url) as (system, path):
        folder = path.rstrip("/")
        for name, info in system.find(folder, detail=True).items():
            file_status = _to_status(info)
            # Web consoles make an empty object, whose name ends in a slash, to stand for a folder.
            if file_status and name.startswith(f"{folder}/") and not name.endswith("/"):
                files[name.removeprefix(f"{folder}/")] = file_status
    return files


def list_folders(url: str) -> list[str]:
    """Return the names of the folders directly inside a folder."""
    with suppress(FileNotFoundError), _open_store(url) as (system, path):
        folders = [entry["name"] for entry in system.ls(path, detail=True) if entry["type"] == "directory"]
        return [folder.rstrip("/").rpartition("/")[2] for folder in folders]
    return []


def glob(pattern: str) -> dict[str, Status | None]:
    """Return the status of each match of a pattern, by its URL. A folder's status is None."""
    with suppress(FileNotFoundError), _open_store(pattern) as (system, path):
        # fsspec returns paths, so each gets the pattern's own start back, up to its last folder without a wildcard.
        fixed_folder = re.split(r"[*?[]", path)[0].rpartition("/")[0]
        fixed_url = pattern.rstrip("/").removesuffix(path.removeprefix(fixed_folder))
        matches = system.glob(path, detail=True)
        return {
            fixed_url + name.removeprefix(fixed_folder): _to_status(info) for name, info in matches.items()
        }
    return {}


def read(url: str, start: int | None = None, stop: int | None = None) -> bytes:
    """Return an object's bytes from `start` up to `stop`."""
    if not is_web(url):
        with _open_store(url) as (system, path):
            return bytes(system.cat_file(path, start=start, end=stop))
    # A web server need not serve ranges.
    data = bytearray()
    with closing(web.download(url)) as blocks:
        for block in blocks:
            data += block
            if stop is not None and len(data) >= stop:
                break
    return bytes(data[start:stop])


def write(url: str, data: bytes, only_if_new: bool = False) -> None:
    """Write a whole object. With `only_if_new`, raise FileExistsError if there is one."""
    with _open_store(url) as (system, path):
        _make_parent(url, system, path)
        system.pipe_file(path, data, mode="create" if only_if_new else "overwrite")


def write_pieces(url: str, pieces: Iterator[Any]) -> None:
    """Upload an object piece by piece. If `pieces` raises, the upload is discarded and the error passes through."""
    with _open_store(url) as (system, path):
        _make_parent(url, system, path)
        file = system.open(path, "wb", block_size=_LONGEST_READ_AHEAD)
    try:
        for piece in pieces:
            with _open_store(url):
                file.write(piece)
        with _open_store(url):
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
    """Remove the objects with these names from a folder."""
    if names:
        with suppress(FileNotFoundError), _open_store(folder) as (system, path):
            system.rm([f"{path.rstrip('/')}/{name}" for name in names])


def remove_tree(folder: str) -> None:
    with suppress(FileNotFoundError), _open_store(folder) as (system, path):
        system.rm(path, recursive=True)


@lru_cache(maxsize=16)
def _read_head(url: str, known: Status) -> bytes:
    """Return an object's first bytes. They are cached, because detecting a format opens the file many times."""
    return read(url, 0, min(known.size, HEAD_BYTES))


class RemoteFile(io.BufferedIOBase):
    """A seekable file that fetches ranges of an object. The longer it is read in order, the further it reads ahead."""

    def __init__(self, url: str, known: Status, reads_ahead: bool = True) -> None:
        self._url = url
        self._status = known
        self._reads_ahead = reads_ahead
        self._position = 0
        self._buffer = b""
        self._buffer_start = 0

    @property
    def _buffer_stop(self) -> int:
        return self._buffer_start + len(self._buffer)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        bases = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._status.size}
        self._position = max(0, bases[whence] + offset)
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        stop = self._status.size
        if size is not None and size >= 0:
            stop = min(self._position + size, stop)
        pieces = []
        while self._position < stop:
            if not self._buffer_start <= self._position < self._buffer_stop:
                self._fill_buffer(stop)
            piece = self._buffer[self._position - self._buffer_start : stop - self._buffer_start]
            pieces.append(piece)
            self._position += len(piece)
        return b"".join(pieces)

    read1 = read

    def _fill_buffer(self, stop: int) -> None:
        """Fetch the bytes from the current position up to `stop` at least."""
        if stop <= HEAD_BYTES:
            self._buffer = _read_head(self._url, self._status)
            self._buffer_start = 0
        else:
            if self._reads_ahead and self._position == self._buffer_stop:
                ahead = min(2 * len(self._buffer), _LONGEST_READ_AHEAD)
                stop = max(stop, self._position + ahead)
            self._buffer = read(self._url, self._position, min(stop, self._status.size))
            self._buffer_start = self._position
        if self._buffer_stop <= self._position:
            raise OSError(errno.EIO, "it has become shorter")
