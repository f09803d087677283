"""Walks through JSON text of any size, one value at a time."""

import json
import re
from collections.abc import Callable, Iterator

from batchcli.core.budget import Budget
from batchcli.core.errors import InputError
from batchcli.formats.json.scanner import TOO_DEEP
from batchcli.formats.text import chunker

# Only the ends of the values are wanted here.
_SKIP_VALUE = json.JSONDecoder(object_pairs_hook=len, parse_float=len, parse_int=len).raw_decode
_SPACE = re.compile(r"[ \t\r\n]*")


class Cursor:
    def __init__(
        self, read: Callable[[int], bytes], name: str, block_size: int, budget: Budget | None, line: int = 1
    ) -> None:
        self._read, self._name, self._block_size, self._budget = read, name, block_size, budget
        self._text, self._at, self._dropped, self.line = "", 0, 0, line

    @property
    def offset(self) -> int:
        return self._dropped + self._at

    def items(self) -> Iterator[bytes]:
        """Steps through the array or object that comes next. At each step, the caller must take one value.

        In an object it gives the key, as it is written.
        """
        is_array = self.take("[")
        if not is_array and not self.take("{"):
            raise self.error("expecting an array or an object")
        end, has_more = "]" if is_array else "}", True
        if self.take(end):
            return
        while has_more:
            key = b""
            if not is_array and not (self.peek() == '"' and (key := self.value()) and self.take(":")):
                raise self.error("not valid JSON: expecting a key and ':'")
            self.peek()
            yield key
            has_more = self.take(",")
        if not self.take(end):
            cut_short = f"the JSON {'array' if is_array else 'object'} is cut short"
            raise self.error(f"not valid JSON: expecting ',' or '{end}'" if self.peek() else cut_short)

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
                # A number may have been cut after its point or its e+.
                if end + 2 < len(self._text) or not self._read_more():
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
        if block := self._read(min(max(self._block_size, held), longest + 1 - held)):
            self._dropped += self._at
            self._text, self._at = self._text[self._at :] + block.decode("latin-1"), 0
        return bool(block)
