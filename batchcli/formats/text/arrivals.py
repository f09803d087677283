"""A text input's bytes as they arrive: decompressed, in UTF-8, and cut into whole records."""

import codecs
from collections.abc import Iterator
from itertools import chain

import numpy as np

from batchcli.core.budget import Budget
from batchcli.core.messages import flag
from batchcli.formats.text.chunker import longest_record, too_long, whole_records
from batchcli.formats.text.dialect import Dialect
from batchcli.formats.text.encodings import UTF8, transcoded
from batchcli.formats.text.records import CR, LF, Records
from batchcli.runtime.storage.compression import decompress_blocks

_HEAD_COPIES = 8


class Arrivals:
    """What has been looked at can be looked at again. Nothing here waits for more than it is asked for."""

    def __init__(self, blocks: Iterator[bytes], name: str, budget: Budget) -> None:
        self._blocks, self.name, self._budget = blocks, name, budget
        self._seen = bytearray()
        self.has_ended = False

    def _wait(self) -> None:
        block = next(self._blocks, b"")
        self._seen += block
        self.has_ended = not block

    def first_bytes(self, count: int) -> bytes:
        """Fewer, if a line ends before."""
        while len(self._seen) < count and LF not in self._seen and not self.has_ended:
            self._wait()
        return bytes(self._seen[:count])

    def first_lines(self, count: int) -> tuple[bytes, bool]:
        """Also whether they are the whole input."""
        found, searched = 0, 0
        while True:
            data = np.frombuffer(self._seen[searched:], np.uint8)
            is_end = data == LF
            is_end[:-1] |= (data[:-1] == CR) & (data[1:] != LF)
            ends = np.flatnonzero(is_end)
            if found + len(ends) >= count:
                return bytes(self._seen[: searched + ends[count - found - 1] + 1]), False
            if self.has_ended:
                return bytes(self._seen), True
            found, searched = found + len(ends), searched + (int(ends[-1]) + 1 if len(ends) else 0)
            if len(self._seen) - searched > longest_record(self._budget):
                raise too_long(self.name, found + 1, self._budget)
            size, what = _HEAD_COPIES * len(self._seen), f"{self.name}: its first {count:,} lines"
            self._budget.require(
                size,
                what,
                f"lower {flag('-b')} or {flag('--buffer-size')}",
                later=size * count // (found + 1),
            )
            self._wait()

    def blocks(self) -> Iterator[bytes]:
        """From the start. Nothing else may follow this."""
        seen, self._seen = bytes(self._seen), bytearray()
        step = min(1 << 20, self._budget.chunk_bytes)
        return (it[at : at + step] for it in chain([seen], self._blocks) for at in range(0, len(it), step))

    def decompressed(self, codec: str) -> "Arrivals":
        return Arrivals(decompress_blocks(self.blocks(), codec, self.name), self.name, self._budget)

    def convert_from(self, encoding: str) -> None:
        """To UTF-8, without a byte order mark."""
        if encoding != UTF8:
            self._blocks, self.has_ended = transcoded(self.blocks(), encoding), False
        if self.first_bytes(3) == codecs.BOM_UTF8:
            del self._seen[:3]

    def records(self, dialect: Dialect, width: int | None, offset: int, line: int) -> Iterator[Records]:
        del self._seen[:offset]
        pending = np.empty(0, np.uint8)
        for block in chain(self.blocks(), [b""]):
            last_end = b"\n" if not block and len(pending) and pending[-1] != LF else b""
            pending = np.append(pending, np.frombuffer(block + last_end, np.uint8))
            while len(pending) and (not block or LF in block or CR in block):
                records, lines = whole_records(pending, dialect, line, not block, width)
                if not len(records):
                    break
                yield records
                pending, line = pending[records.size :], line + lines
            if len(pending) > longest_record(self._budget):
                raise too_long(self.name, line, self._budget)
