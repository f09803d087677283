"""Divides --memory-limit among the parts of a run.

The interpreter and its libraries take a fixed baseline, and the tasks in flight take `work`. What must stay for the
whole run, such as the plan, is reserved at its price (see `prices.py`). The `room` that is left holds rows: all of
them, or a part at a time.
"""

import sys
import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from batchcli.core.errors import OptionError
from batchcli.core.messages import flag, format_bytes
from batchcli.core.prices import BASELINE, RECORD_COPIES, SHARD_COPIES, Price
from batchcli.core.tuning import Tuning

_WORK_SHARE = 0.2
_LEAST_WORK = 24 << 20
_LEAST_ROOM = 24 << 20
_LEAST_WORK_PER_THREAD = 12 << 20
_MOST_WORK_PER_THREAD = 256 << 20
# A limit that a refusal names has this margin, because later steps reserve a little too.
_MARGIN = 1.05


class Budget:
    """Keeps the account of one run's memory, and caches parsed blocks in the room that is free."""

    def __init__(self, limit: int, tuning: Tuning, threads: int = 1) -> None:
        self.limit = limit
        self.tuning = tuning
        share = max(int((limit - BASELINE) * _WORK_SHARE), _LEAST_WORK)
        self.threads = max(1, min(threads, share // _LEAST_WORK_PER_THREAD))
        self.work = min(share, self.threads * _MOST_WORK_PER_THREAD)
        # The most bytes of input that one task may take on.
        self.chunk_bytes = self.work // self.threads // tuning.expansion
        self._reserved = 0
        self._reserved_by_account: dict[str, int] = {}
        # Each cached value with its size.
        self._kept: dict[Hashable, tuple[Any, int]] = {}
        self._kept_bytes = 0
        self._is_keeping = True
        self._lock = threading.Lock()
        if not self.fits(0):
            raise OptionError(
                f"no run can fit in {flag('--memory-limit', format_bytes(limit))}",
                f"{format_bytes(self.limit_for(0))} would do for a small one",
            )

    @property
    def room(self) -> int:
        """The bytes that are free to hold rows."""
        return self.limit - BASELINE - self.work - self._reserved

    @property
    def kept_room(self) -> int:
        """The part of the room that cached blocks, or rows kept in memory, may fill."""
        return int(self.room * self.tuning.kept_share)

    @property
    def kept_bytes(self) -> int:
        """The bytes that the cached blocks take now."""
        return self._kept_bytes

    @property
    def longest_record(self) -> int:
        """The size of the longest record of a text file that can be parsed within the limit."""
        return min((self.work + self.room // 2) // RECORD_COPIES, self.tuning.longest_record)

    @property
    def largest_whole(self) -> int:
        """The size of the largest shard to make in one piece. A larger one would leave no room for other tasks."""
        return min(self.work // (SHARD_COPIES + 1), self.tuning.whole_bytes)

    def fits(self, size: int) -> bool:
        """Whether so many bytes could be reserved and still leave some room for rows."""
        return size + _LEAST_ROOM <= self.room

    def check(self, price: Price) -> None:
        """Refuse a passing need that can't fit beside all that is reserved. Cached blocks make way for it."""
        self._check_size(price.size, price)

    def reserve(self, price: Price) -> None:
        """Set memory aside for the rest of the run, or refuse with a limit that would do."""
        added_bytes = price.size
        if price.account is not None:
            added_bytes -= self._reserved_by_account.get(price.account, 0)
            if added_bytes <= 0:
                return
        self._check_size(added_bytes, price)
        with self._lock:
            self._reserved += added_bytes
            if price.account is not None:
                self._reserved_by_account[price.account] = price.size

    def _check_size(self, size: int, price: Price) -> None:
        """Make room for `size` more bytes, or raise the refusal that `price` words."""
        if not self.fits(size):
            enough = format_bytes(self.limit_for(size + price.later))
            other_way = f", or {price.way_out}" if price.way_out else ""
            raise OptionError(
                f"{price.what} can't fit in {flag('--memory-limit', format_bytes(self.limit))}; "
                f"{enough} would do{other_way}"
            )
        if self._kept_bytes > (self.room - size) * self.tuning.kept_share:
            self.forget()

    @contextmanager
    def release_temporarily(self, account: str, size: int) -> Iterator[None]:
        """Count up to `size` bytes of an account's reservation as free room during the block."""
        size = min(size, self._reserved_by_account.get(account, 0))
        with self._lock:
            self._reserved -= size
        try:
            yield
        finally:
            with self._lock:
                self._reserved += size

    def limit_for(self, size: int) -> int:
        """Return a memory limit under which `size` more bytes could be reserved."""
        room = (self._reserved + size + _LEAST_ROOM) * _MARGIN
        return BASELINE + int(max(room / (1 - _WORK_SHARE), room + _LEAST_WORK))

    def keep(self, key: Hashable, value: object, size: int) -> None:
        """Cache a block so that it need not be read again. When one does not fit, caching ends and all are dropped."""
        with self._lock:
            if self._is_keeping:
                self._kept[key] = value, size
                self._kept_bytes += size
        if self._kept_bytes > self.kept_room:
            self.forget()

    def kept(self, key: Hashable) -> Any:
        """Return a cached block, or None. During the last pass, the block also leaves the cache."""
        with self._lock:
            if self._is_keeping:
                return self._kept.get(key, (None, 0))[0]
            value, size = self._kept.pop(key, (None, 0))
            self._kept_bytes -= size
            return value

    def begin_last_pass(self) -> None:
        """Hand out each cached block only once from now on, so that its memory can go to the encoded rows."""
        self._is_keeping = False

    def forget(self) -> None:
        """Drop the cached blocks, and cache no more."""
        with self._lock:
            had_blocks = bool(self._kept)
            self._kept = {}
            self._kept_bytes = 0
            self._is_keeping = False
        if had_blocks:
            release_freed_memory()


def release_freed_memory() -> None:
    """Return freed memory to the system. Arrow and NumPy have separate allocators, and can't use each other's."""
    pa.default_memory_pool().release_unused()
    if sys.platform == "linux":
        import ctypes

        # Only glibc has this function.
        if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            malloc_trim(0)
