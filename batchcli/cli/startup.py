"""Settings for the command's own process, which a library must not impose on its host."""

import gc
import os
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from types import ModuleType

from batchcli.runtime.options import RunOptions

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_READ_AHEAD_BYTES = 256 << 20
_TIGHT_BYTES = 350_000_000
_added: list[str] = []


class _NoPandas:
    """pyarrow imports pandas just to ask whether its arguments are pandas objects, which doubles start-up."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> None:
        if name == "pandas":
            raise ModuleNotFoundError("pandas is not needed", name=name)


def prepare_process() -> None:
    # NumPy's BLAS starts a thread for each core on import, and nothing here uses it.
    _set_default("OPENBLAS_NUM_THREADS", "1")
    sys.meta_path.insert(0, _NoPandas())
    # Imports make many objects and no garbage; the default threshold would sweep them again and again.
    gc.set_threshold(200_000)
    _keep_freed_memory()


def fit_allocator(run: RunOptions) -> None:
    """Before Arrow is imported. Its allocator keeps up to 50 MB that has been freed, for speed."""
    if not run.find_bad_values() and run.limit() < _TIGHT_BYTES:
        _set_default("MIMALLOC_PURGE_DELAY", "0")


def _set_default(name: str, value: str) -> None:
    if name not in os.environ:
        os.environ[name] = value
        _added.append(name)


def restore_environment() -> None:
    """Once NumPy and Arrow have been imported, so that the user's commands inherit nothing of ours."""
    while _added:
        del os.environ[_added.pop()]


def _keep_freed_memory() -> None:
    """By default, glibc hands each task's arrays back to the system, and the next task pays to fault them in."""
    if sys.platform == "linux":
        import ctypes

        if set_option := getattr(ctypes.CDLL(None), "mallopt", None):
            set_option(_M_TRIM_THRESHOLD, 24 << 20)
            set_option(_M_MMAP_THRESHOLD, 16 << 20)


def read_ahead(path: str) -> None:
    """Brings the start of an input from the disk into the system's cache, while the libraries are imported."""

    def read() -> None:
        with suppress(OSError), open(path, "rb") as file, open(os.devnull, "wb") as nowhere:
            os.sendfile(nowhere.fileno(), file.fileno(), 0, _READ_AHEAD_BYTES)

    if sys.platform == "linux" and path != "-" and os.path.isfile(path):
        threading.Thread(target=read, daemon=True).start()
