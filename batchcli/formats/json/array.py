"""Cuts a JSON array, or a series of objects that span lines, into its records."""

import io
import json
import re
from collections.abc import Iterator

import numpy as np

from batchcli.core import text
from batchcli.core.budget import Budget
from batchcli.core.errors import InputError
from batchcli.formats.json.scanner import TOO_DEEP
from batchcli.formats.text import chunker
from batchcli.formats.text.records import Records

# Only the ends of the values are wanted here.
_SKIP_VALUE = json.JSONDecoder(object_pairs_hook=len, parse_float=len, parse_int=len).raw_decode
_SPACE = re.compile(r"[ \t\r\n]*")


class _Cursor:
    def __init__(self, stream: io.BufferedIOBase, name: str, block_size: int, budget: Budget | None) -> None:
        self._stream, self._name, self._block_size, self._budget = stream, name, block_size, budget
        self._text, self._at, self.line = "", 0, 1

    def peek(self) -> str:
        """The next character that is not a space, or nothing at the end."""
        while True:
            self._advance(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def take(self, mark: str) -> bool:
        found = self.peek() == mark
        self._at += found
        return found

    def value(self) -> bytes:
        while True:
            try:
                start, (_, end) = self._at, _SKIP_VALUE(self._text, self._at)
            except RecursionError:
                raise self.error(TOO_DEEP) from None
            except json.JSONDecodeError as error:
                may_be_cut = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if not (may_be_cut and self._read_more()):
                    self._advance(error.pos)
                    raise self.error(f"not valid JSON: {error.msg.removesuffix(' at')}") from None
            else:
                if end < len(self._text) or not self._read_more():
                    self._advance(end)
                    return self._text[start:end].encode("latin-1")

    def error(self, cause: str) -> InputError:
        return InputError(f"{self._name}, line {self.line}: {cause}")

    def _advance(self, position: int) -> None:
        self.line += self._text.count("\n", self._at, position)
        self._at = position

    def _read_more(self) -> bool:
        held = len(self._text) - self._at
        if held > (longest := chunker.longest_record(self._budget)):
            raise chunker.too_long(self._name, self.line, self._budget)
        # Latin-1 keeps one character a byte, and JSON's syntax is all ASCII.
        if block := self._stream.read(min(max(self._block_size, held), longest + 1 - held)):
            self._text, self._at = self._text[self._at :] + block.decode("latin-1"), 0
        return bool(block)


def _values(cursor: _Cursor) -> Iterator[tuple[int, bytes]]:
    if not cursor.take("["):
        while cursor.peek():
            yield cursor.line, cursor.value()
        return
    has_more = not cursor.take("]")
    while has_more:
        cursor.peek()
        yield cursor.line, cursor.value()
        has_more = cursor.take(",")
        if not has_more and not cursor.take("]"):
            raise cursor.error(
                "not valid JSON: expecting ',' or ']'" if cursor.peek() else "the JSON array is cut short"
            )
    if cursor.peek():
        raise cursor.error("not valid JSON: more follows the array")


def read_json_records(
    stream: io.BufferedIOBase, name: str, block_size: int, budget: Budget | None = None
) -> Iterator[Records]:
    lines, values, size = list[int](), list[bytes](), 0
    for line, value in _values(_Cursor(stream, name, block_size, budget)):
        lines.append(line)
        values.append(value + b"\n")
        if (size := size + len(value)) >= block_size:
            yield _records(lines, values)
            lines, values, size = [], [], 0
    if lines:
        yield _records(lines, values)


def _records(lines: list[int], values: list[bytes]) -> Records:
    offsets = np.cumsum([0, *map(len, values)], dtype=np.int64)
    return Records(text.from_offsets(b"".join(values), offsets), np.array(lines, np.int64))
