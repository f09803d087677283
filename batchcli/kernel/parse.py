"""Parses delimited records, or JSON objects, into columns of known types."""

import ctypes
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple, Self

import numpy as np

from batchcli.kernel.abi import PADDING, Allocate, Bytes, Dialect, Ints, Literals, Texts, allocate, compiled
from batchcli.kernel.library import call, run, word

_FIELDS, _COUNTS = 15, slice(5, None)


class Type(IntEnum):
    NULLS = 0
    BOOLEANS = 1
    INTEGERS = 2
    FLOATS = 3
    STRINGS = 4
    LISTS = 5
    STRUCTS = 6


class Field(NamedTuple):
    type: Type
    cell: int = 0  # its source, in a delimited record
    key: bytes = b""  # or in a JSON object. It needs no escape
    children: "Sequence[Field]" = ()


class Parsed(NamedTuple):
    """A column's buffers."""

    length: int
    validity: Bytes | None  # a bit for each value
    values: Ints  # 64 bits for each value, 0 under a null; for strings and lists, offsets
    text: Bytes
    children: "list[Parsed]"
    is_ever_absent: bool
    has_integers: bool  # as JSON wrote them, whatever its type


def _walk(fields: Sequence[Field]) -> Iterator[tuple[Field, int]]:
    """Each with the number of its descendants, which follow it."""
    for field in fields:
        descendants = list(_walk(field.children)) if field.children else []
        yield field, len(descendants)
        yield from descendants


class Builders:
    """Columns that grow in C's memory, which is freed on exit."""

    def __init__(self, fields: Sequence[Field], allocate: Allocate = allocate) -> None:
        self._fields, self._allocate, flat = fields, allocate, list(_walk(fields))
        self._keys = Literals(it.key for it, _ in flat)
        self.structs = np.zeros((len(flat), _FIELDS), np.int64)
        self.structs[:, : _COUNTS.start] = [
            (it.type, below, it.cell, *self._keys.spans[it.key]) for it, below in flat
        ]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        run("free_columns", self.structs, len(self.structs))

    def finish(self) -> list[Parsed]:
        states = iter(self.structs[:, _COUNTS].tolist())
        return [self._finish(it, states) for it in self._fields]

    def _finish(self, field: Field, states: Iterator[list[int]]) -> Parsed:
        wholes, absent, count, nulls, _, nulls_at, values_at, text_at, text_size, _ = next(states)
        validity = np.packbits(self._copy(nulls_at, count) == 0, bitorder="little") if nulls else None
        has_offsets = field.type in (Type.STRINGS, Type.LISTS)
        values = self._copy(values_at, 8 * count, before=8 * has_offsets).view(np.int64)
        text = self._copy(text_at, text_size, after=PADDING) if field.type == Type.STRINGS else _NO_TEXT
        return Parsed(
            count,
            validity,
            values,
            text,
            [self._finish(it, states) for it in field.children],
            absent > 0,
            wholes > 0,
        )

    def _copy(self, address: int, size: int, before: int = 0, after: int = 0) -> Bytes:
        data = self._allocate(before + size + after)
        data[:before] = 0
        if size:
            ctypes.memmove(word(data) + before, address, size)
        return data


_NO_TEXT = allocate(0)


def parse_delimited(
    records: Texts, dialect: Dialect, fields: Sequence[Field], allocate: Allocate = allocate
) -> list[Parsed] | None:
    """Strings, or numbers from surveyed cells that are all of a known form. An empty cell is null."""
    assert all(0 <= it.cell < dialect.width for it in fields)
    held = compiled(dialect)
    with Builders(fields, allocate) as columns:
        is_declined = (
            call("parse_delimited", records.struct, held.struct, columns.structs, len(fields)) is None
        )
        return None if is_declined else columns.finish()


def parse_json(records: Texts, fields: Sequence[Field], allocate: Allocate = allocate) -> list[Parsed] | None:
    """Each record is an object with some of these keys. An object inside it must have all of its own."""
    with Builders([Field(Type.STRUCTS, children=fields)], allocate) as columns:
        is_declined = call("parse_json", records.struct, columns.structs) is None
        return None if is_declined else columns.finish()[0].children
