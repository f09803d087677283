"""Walks through JSON text of any size one value at a time, to cut it into records or to outline it."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from batchcli.core import text
from batchcli.core.budget import Budget
from batchcli.core.errors import InputError
from batchcli.formats.json.scanner import TOO_DEEP
from batchcli.formats.reader import MOST_COLUMNS
from batchcli.formats.text.chunker import longest_record, record_too_long
from batchcli.formats.text.records import Records

# The line on which a record starts, and its text.
RawRecord: TypeAlias = tuple[int, bytes]

# Only where a value ends is wanted of this decoder, so it builds as little as it can.
_skip_value = json.JSONDecoder(object_pairs_hook=len, parse_float=len, parse_int=len).raw_decode
_SPACE = re.compile(r"[ \t\r\n]*")
_INTEGER_KEY = re.compile(rb'"(?:0|-?[1-9][0-9]*)"')
# The start of a record to which pandas has added its row number.
DEFAULT_INDEX = re.compile(rb'\{\s*"index"\s*:\s*([0-9]+)\s*,')


class JsonCursor:
    """A position in JSON text, which is read in blocks as it is needed."""

    def __init__(
        self, read: Callable[[int], bytes], name: str, block_size: int, budget: Budget | None, line: int = 1
    ) -> None:
        self.line = line
        self._read = read
        self._name = name
        self._block_size = block_size
        self._budget = budget
        self._text = ""
        self._position = 0  # in `_text`
        self._dropped_bytes = 0  # before `_text`

    @property
    def offset(self) -> int:
        return self._dropped_bytes + self._position

    def peek(self) -> str:
        """Move past any spaces, and return the next character without taking it. At the end, return ""."""
        while True:
            self._advance(_SPACE.match(self._text, self._position).end())  # type: ignore[union-attr]
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def take(self, mark: str) -> bool:
        """Move past the next character if it is `mark`, and return whether it was."""
        if self.peek() != mark:
            return False
        self._position += 1
        return True

    def take_value(self) -> bytes:
        """Move past the value that starts here, and return it as it is written."""
        while True:
            start = self._position
            try:
                _, end = _skip_value(self._text, start)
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

    def items(self) -> Iterator[bytes]:
        """Step through the array or object that comes next. At each step, the caller must take one value.

        In an object, each step yields the key as it is written, with its quotes. In an array, it yields b"".
        """
        is_array = self.take("[")
        if not is_array and not self.take("{"):
            raise self.error("expecting an array or an object")
        closing = "]" if is_array else "}"
        if self.take(closing):
            return
        while True:
            key = b"" if is_array else self._take_key()
            self.peek()
            yield key
            if not self.take(","):
                break
        if self.take(closing):
            return
        if self.peek():
            raise self.error(f"not valid JSON: expecting ',' or '{closing}'")
        raise self.error(f"the JSON {'array' if is_array else 'object'} is cut short")

    def _take_key(self) -> bytes:
        if self.peek() == '"':
            key = self.take_value()
            if self.take(":"):
                return key
        raise self.error("not valid JSON: expecting a key and ':'")

    def require_end(self) -> None:
        """Refuse any text after the array that has just been read."""
        if self.peek():
            raise self.error("not valid JSON: more follows the array")

    def error(self, cause: str) -> InputError:
        return InputError(f"{self._name}, line {self.line}: {cause}")

    def _advance(self, position: int) -> None:
        self.line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        """Read another block, and drop the text that has been passed. Return false at the end of the input."""
        held = len(self._text) - self._position
        longest = longest_record(self._budget)
        if held > longest:
            raise record_too_long(self._name, self.line, self._budget)
        block = self._read(min(max(self._block_size, held), longest + 1 - held))
        if not block:
            return False
        # Latin-1 keeps one character for each byte, and JSON's syntax is all ASCII.
        self._text = self._text[self._position :] + block.decode("latin-1")
        self._dropped_bytes += self._position
        self._position = 0
        return True


def read_top_level_records(cursor: JsonCursor) -> Iterator[RawRecord]:
    """Yield the items of a JSON array, or else each of a series of values, which may span lines."""
    if cursor.peek() == "[":
        for _ in cursor.items():
            yield cursor.line, cursor.take_value()
        cursor.require_end()
    else:
        while cursor.peek():
            yield cursor.line, cursor.take_value()


def group_into_blocks(records: Iterable[RawRecord], block_size: int) -> Iterator[Records]:
    lines: list[int] = []
    texts: list[bytes] = []
    size = 0
    for line, written in records:
        lines.append(line)
        texts.append(written + b"\n")
        size += len(written)
        if size >= block_size:
            yield _make_block(lines, texts)
            lines = []
            texts = []
            size = 0
    if lines:
        yield _make_block(lines, texts)


def _make_block(lines: list[int], texts: list[bytes]) -> Records:
    offsets = np.cumsum([0, *map(len, texts)], dtype=np.int64)
    return Records(text.from_offsets(b"".join(texts), offsets), np.array(lines, np.int64))


@dataclass
class Outline:
    """Where a JSON value is, and what its items have in common. The items of an object are its members' values."""

    key: bytes  # under which the value stands, as it is written
    offset: int
    line: int
    kind: str  # the value's first character
    count: int = 0  # the number of items
    item_kinds: set[str] = field(default_factory=set)  # the first characters of the items
    has_integer_keys: bool = True
    items_have_integer_keys: bool = True
    counts_up: bool = True  # whether the keys, the items, or the items' "index" run 0, 1, 2, ...
    members: list["Outline"] = field(
        default_factory=list
    )  # if they were outlined, up to the limit of columns

    @property
    def name(self) -> str:
        return _decode_key(self.key)

    @property
    def may_hold_rows(self) -> bool:
        """Whether the value is a list with objects or lists in it."""
        return self.kind == "[" and bool(self.item_kinds & {"{", "["})


def _decode_key(key: bytes) -> str:
    name: str = json.loads(key.decode(errors="replace"), strict=False)
    return name


def make_outline(cursor: JsonCursor, path: list[str], key: bytes = b"", with_members: bool = True) -> Outline:
    """Move past the next value and return its outline, without keeping any of its text.

    The members of an object get outlines of their own, and so do those of each object along a `path` of keys.
    """
    kind = cursor.peek()
    outline = Outline(key, cursor.offset, cursor.line, kind)
    if kind not in ("[", "{"):
        cursor.take_value()
        return outline
    for item_key in cursor.items():
        outline.item_kinds.add(cursor.peek())
        number = item_key[1:-1]
        if with_members and kind == "{":
            is_on_path = len(path) > 1 and _decode_key(item_key) == path[0]
            member = make_outline(cursor, path[1:] if is_on_path else [], item_key, is_on_path)
            outline.items_have_integer_keys &= member.has_integer_keys
            if len(outline.members) <= MOST_COLUMNS:
                outline.members.append(member)
        else:
            value = cursor.take_value()
            if kind == "[":
                index = DEFAULT_INDEX.match(value)
                number = index[1] if index else value
        if outline.has_integer_keys and not _INTEGER_KEY.fullmatch(item_key):
            outline.has_integer_keys = False
        if outline.counts_up and number != b"%d" % outline.count:
            outline.counts_up = False
        outline.count += 1
    return outline
