"""Writers for files whose parts are bytes already, as those of text are."""

from collections import deque
from concurrent.futures import Future

from batchcli.core.context import Context
from batchcli.formats.shard import FileWriter
from batchcli.runtime.storage.compression import compress
from batchcli.runtime.storage.files import Payload


class Appending(FileWriter):
    def __init__(self, header: bytes) -> None:
        self._header = header

    def add(self, part: Payload) -> Payload:
        header, self._header = self._header, b""
        return [header, *part]

    def flush(self) -> Payload:
        return []

    def close(self) -> Payload:
        return self.add([])


class Compressing(FileWriter):
    """Each segment is compressed by itself, so that threads can share the work. Every codec allows such a series."""

    def __init__(self, header: bytes, codec: str, segment_bytes: int, context: Context | None) -> None:
        self._codec, self._segment_bytes = codec, segment_bytes
        self._plain, self._has_begun = bytearray(header), False
        self._executor = context.executor if context else None
        self._ahead = min(context.threads, context.budget.work // (2 * segment_bytes)) if context else 0
        self._at_work: deque[Future[bytes]] = deque()

    def add(self, part: Payload) -> Payload:
        done: list[bytes] = []
        for piece in (memoryview(it) for it in part):
            while len(self._plain) + len(piece) > self._segment_bytes:
                room = max(self._segment_bytes - len(self._plain), 0)
                self._plain += piece[:room]
                done += self._end_segment(self._ahead)
                piece = piece[room:]
            self._plain += piece
        return done

    def flush(self) -> Payload:
        return self._end_segment(0) if self._plain else []

    def close(self) -> Payload:
        return self.flush() if self._has_begun else self._end_segment(0)

    def _end_segment(self, ahead: int) -> list[bytes]:
        plain, self._plain, self._has_begun = self._plain, bytearray(), True
        if not self._executor:
            return [compress(plain, self._codec)]
        self._at_work.append(self._executor.submit(compress, plain, self._codec))
        return [self._at_work.popleft().result() for _ in range(len(self._at_work) - ahead)]
