"""Shares --memory-limit out.

The interpreter and its libraries take a fixed part, and the tasks in flight take `work`. What must stay for
the whole run, such as the plan, is held. The `room` that is left keeps rows: all of them, or a part at a time.
"""

import sys
import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from batchcli.core.errors import OptionError
from batchcli.core.messages import flag, format_bytes
from batchcli.core.tuning import Tuning

BASELINE = 120 << 20
# Less than `Tuning.expansion`: one long value, or a whole shard, has fewer offsets to pay for.
RECORD_COPIES, SHARD_COPIES = 8, 3
_ORDINARY_WIDTH = 1000
_WORK_SHARE = 0.2
_LEAST_WORK, _LEAST_ROOM = 24 << 20, 24 << 20
_WORK_PER_THREAD = range(12 << 20, 256 << 20)


class Budget:
    def __init__(self, limit: int, tuning: Tuning, threads: int = 1) -> None:
        self.limit, self.tuning = limit, tuning
        share = max(int((limit - BASELINE) * _WORK_SHARE), _LEAST_WORK)
        self.threads = max(1, min(threads, share // _WORK_PER_THREAD.start))
        self.work = min(share, self.threads * _WORK_PER_THREAD.stop)
        self.chunk_bytes = self.work // self.threads // tuning.expansion
        self._held = 0
        self._largest: dict[str, int] = {}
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
        return self.limit - BASELINE - self.work - self._held

    @property
    def kept_room(self) -> int:
        return int(self.room * self.tuning.kept_share)

    @property
    def kept_bytes(self) -> int:
        return self._kept_bytes

    @property
    def longest_record(self) -> int:
        return min((self.work + self.room // 2) // RECORD_COPIES, self.tuning.longest_record)

    @property
    def largest_whole(self) -> int:
        """A shard beyond this would be at work alone, so it is better made in parts."""
        return min(self.work // (SHARD_COPIES + 1), self.tuning.whole_bytes)

    def fits(self, size: int) -> bool:
        return size + _LEAST_ROOM <= self.room

    def require(self, size: int, what: str, other_way: str = "", later: int = 0) -> None:
        """Refuses what can't fit beside all that is held. It makes room, but does not set it aside.

        The limit that a refusal names has room for `later` too.
        """
        if not self.fits(size):
            raise OptionError(
                f"{what} can't fit in {flag('--memory-limit', format_bytes(self.limit))}; "
                f"{format_bytes(self.limit_for(size + later))} would do{other_way and ', or '}{other_way}"
            )
        if self._kept_bytes > (self.room - size) * self.tuning.kept_share:
            self.forget()

    def hold(self, size: int, what: str, other_way: str = "", later: int = 0) -> None:
        self.require(size, what, other_way, later)
        with self._lock:
            self._held += size

    def hold_once(self, purpose: str, size: int, what: str, other_way: str = "", later: int = 0) -> None:
        """For what each input needs in its turn: only the largest counts."""
        if size > (earlier := self._largest.get(purpose, 0)):
            self.hold(size - earlier, what, other_way, later)
            self._largest[purpose] = size

    def hold_columns(self, purpose: str, width: int, each: int, what: str, later: int = 0) -> None:
        """For what a column takes however few its rows. `work` has room for an ordinary table's."""
        width = max(width - _ORDINARY_WIDTH, 0)
        self.hold_once(f"columns {purpose}", width * each, what, later=width * later)

    @contextmanager
    def lending(self, purpose: str, size: int) -> Iterator[None]:
        """Part of what is held for this purpose is room for a while."""
        size = min(size, self._largest.get(purpose, 0))
        with self._lock:
            self._held -= size
        try:
            yield
        finally:
            with self._lock:
                self._held += size

    def limit_for(self, size: int) -> int:
        """With a margin, since later steps hold a little too."""
        room = (self._held + size + _LEAST_ROOM) * 1.05
        return BASELINE + int(max(room / (1 - _WORK_SHARE), room + _LEAST_WORK))

    def keep(self, key: Hashable, value: object, size: int) -> None:
        """Saves reading it again. Once one does not fit, all go: the rows will need their room."""
        with self._lock:
            if self._is_keeping:
                self._kept[key] = value, size
                self._kept_bytes += size
        if self._kept_bytes > self.kept_room:
            self.forget()

    def kept(self, key: Hashable) -> Any:
        with self._lock:
            if self._is_keeping:
                return self._kept.get(key, (None, 0))[0]
            value, size = self._kept.pop(key, (None, 0))
            self._kept_bytes -= size
            return value

    def begin_last_pass(self) -> None:
        """From now on, what was kept is handed out once, and its memory goes to the encoded rows."""
        self._is_keeping = False

    def forget(self) -> None:
        with self._lock:
            had_some = bool(self._kept)
            self._kept, self._kept_bytes, self._is_keeping = {}, 0, False
        if had_some:
            release_freed_memory()


def release_freed_memory() -> None:
    """Arrow and NumPy have separate allocators, and neither can use what the other has freed but kept."""
    pa.default_memory_pool().release_unused()
    if sys.platform == "linux":
        import ctypes

        getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
