"""What one JSON object holds under each key, found in one pass that keeps none of it."""

import json
import re
from dataclasses import dataclass, field

from batchcli.formats.json.cursor import Cursor
from batchcli.formats.reader import MOST_COLUMNS

_NUMBERED = re.compile(rb'"(?:0|-?[1-9][0-9]*)"')
DEFAULT_INDEX = re.compile(rb'\{\s*"index"\s*:\s*([0-9]+)\s*,')


@dataclass
class Part:
    """A value, and what is common to its items."""

    key: bytes  # as it is written
    offset: int
    line: int
    kind: str  # its first character
    count: int = 0
    item_kinds: set[str] = field(default_factory=set)
    is_numbered: bool = True  # whether its keys are all whole numbers
    counts_up: bool = True  # whether its keys, its items or their "index" run 0, 1, 2...
    inner: list["Part"] = field(default_factory=list)  # of the outermost one, up to the limit of columns
    has_numbered_items: bool = True

    @property
    def name(self) -> str:
        name: str = json.loads(self.key.decode(errors="replace"), strict=False)
        return name

    @property
    def holds_rows(self) -> bool:
        return self.kind == "[" and bool(self.item_kinds & {"{", "["})


def outline(cursor: Cursor, path: list[str], key: bytes = b"", depth: int = 1) -> Part:
    """It goes one level down, and further along a `path` of keys."""
    kind = cursor.peek()
    part = Part(key, cursor.offset, cursor.line, kind)
    if part.kind not in ("[", "{"):
        cursor.value()
        return part
    for own_key in cursor.items():
        part.item_kinds.add(cursor.peek())
        if depth and part.kind == "{":
            is_on_path = bool(path[1:]) and Part(own_key, 0, 0, "").name == path[0]
            item = outline(cursor, path[1:] if is_on_path else [], own_key, int(is_on_path))
            part.has_numbered_items &= item.is_numbered
            if len(part.inner) <= MOST_COLUMNS:
                part.inner.append(item)
            number = own_key[1:-1]
        else:
            value = cursor.value()
            found = DEFAULT_INDEX.match(value)
            number = own_key[1:-1] if own_key else found[1] if found else value
        part.is_numbered = part.is_numbered and bool(_NUMBERED.fullmatch(own_key))
        part.counts_up = part.counts_up and number == b"%d" % part.count
        part.count += 1
    return part
