"""Cuts a JSON array, or a series of objects that span lines, into its records."""

from collections.abc import Iterable, Iterator
from typing import TypeAlias

import numpy as np

from batchcli.core import text
from batchcli.formats.json.cursor import Cursor
from batchcli.formats.text.records import Records

# A record's text, after the line on which it starts.
Value: TypeAlias = tuple[int, bytes]


def top_values(cursor: Cursor) -> Iterator[Value]:
    if cursor.peek() != "[":
        while cursor.peek():
            yield cursor.line, cursor.value()
        return
    for _ in cursor.items():
        yield cursor.line, cursor.value()
    if cursor.peek():
        raise cursor.error("not valid JSON: more follows the array")


def in_blocks(found: Iterable[Value], block_size: int) -> Iterator[Records]:
    lines, values, size = list[int](), list[bytes](), 0
    for line, value in found:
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
