"""Parses delimited records, or JSON objects, into columns of known types."""

import ctypes
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple, Self

import numpy as np

from batchcli.kernel.abi import (
    PADDING,
    Allocate,
    Bytes,
    Ints,
    KernelDialect,
    Literals,
    Texts,
    allocate,
    compile_dialect,
)
from batchcli.kernel.library import call, run, word

# A column's C struct has 15 fields. The first five describe the column, and the C code fills in the others.
_STRUCT_FIELDS = 15
_DESCRIPTION_FIELDS = 5


class Type(IntEnum):
    """The types of column that the kernel can build."""

    NULLS = 0
    BOOLEANS = 1
    INTEGERS = 2
    FLOATS = 3
    STRINGS = 4
    LISTS = 5
    STRUCTS = 6


class Field(NamedTuple):
    """One column to build, and where a record has its value."""

    type: Type
    cell: int = 0  # the position of its cell in a delimited record
    key: bytes = b""  # its key in a JSON object, which must need no escape
    children: "Sequence[Field]" = ()


class Parsed(NamedTuple):
    """The buffers of a parsed column, in Arrow's layout."""

    length: int
    validity: Bytes | None  # a bit for each value
    values: Ints  # 64 bits for each value, 0 under a null; for strings and lists, offsets
    text: Bytes
    children: "list[Parsed]"
    is_ever_absent: bool  # whether some JSON object lacks the key
    has_integers: bool  # whether JSON wrote some value as an integer, whatever the column's type


def _walk(fields: Sequence[Field]) -> Iterator[tuple[Field, int]]:
    """Yield the fields depth first, each with the number of its descendants."""
    for field in fields:
        descendants = list(_walk(field.children)) if field.children else []
        yield field, len(descendants)
        yield from descendants


class Builders:
    """Columns that the C code fills in memory of its own, which is freed at the end of the `with` block."""

    def __init__(self, fields: Sequence[Field], allocate: Allocate = allocate) -> None:
        self._fields = fields
        self._allocate = allocate
        flat = list(_walk(fields))
        self._keys = Literals(field.key for field, _ in flat)
        self.structs = np.zeros((len(flat), _STRUCT_FIELDS), np.int64)
        self.structs[:, :_DESCRIPTION_FIELDS] = [
            (field.type, descendants, field.cell, *self._keys.spans[field.key]) for field, descendants in flat
        ]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        run("free_columns", self.structs, len(self.structs))

    def finish(self) -> list[Parsed]:
        """Copy the columns out of the C code's memory."""
        states = iter(self.structs[:, _DESCRIPTION_FIELDS:].tolist())
        return [self._copy_column(field, states) for field in self._fields]

    def _copy_column(self, field: Field, states: Iterator[list[int]]) -> Parsed:
        """Copy a column and its children. `states` gives what the C code filled in for each, depth first."""
        state = next(states)
        integer_count, absent_count, length, null_count = state[:4]
        nulls_address, values_address, text_address, text_size = state[5:9]
        validity = None
        if null_count:
            is_valid = self._copy_bytes(nulls_address, length) == 0
            validity = np.packbits(is_valid, bitorder="little")
        # Arrow's offsets start with a 0, which the C code does not store.
        leading_bytes = 8 if field.type in (Type.STRINGS, Type.LISTS) else 0
        values = self._copy_bytes(values_address, 8 * length, before=leading_bytes).view(np.int64)
        text = _NO_TEXT
        if field.type == Type.STRINGS:
            text = self._copy_bytes(text_address, text_size, after=PADDING)
        children = [self._copy_column(child, states) for child in field.children]
        return Parsed(
            length,
            validity,
            values,
            text,
            children,
            is_ever_absent=absent_count > 0,
            has_integers=integer_count > 0,
        )

    def _copy_bytes(self, address: int, size: int, before: int = 0, after: int = 0) -> Bytes:
        """Copy bytes into a new buffer, with `before` zeros in front of them and `after` spare bytes behind."""
        data = self._allocate(before + size + after)
        data[:before] = 0
        if size:
            ctypes.memmove(word(data) + before, address, size)
        return data


_NO_TEXT = allocate(0)


def parse_delimited(
    records: Texts, dialect: KernelDialect, fields: Sequence[Field], allocate: Allocate = allocate
) -> list[Parsed] | None:
    """Parse cells into columns of strings or numbers, or return None to decline. An empty cell becomes null.

    The cells of a number column must all have a form that `survey` has recognised.
    """
    assert all(0 <= field.cell < dialect.width for field in fields)
    compiled = compile_dialect(dialect)
    with Builders(fields, allocate) as columns:
        if call("parse_delimited", records.struct, compiled.struct, columns.structs, len(fields)) is None:
            return None
        return columns.finish()


def parse_json(records: Texts, fields: Sequence[Field], allocate: Allocate = allocate) -> list[Parsed] | None:
    """Parse JSON objects into one column for each field, or return None to decline.

    A record may lack some of the keys, but an object nested in it must have all of its own.
    """
    with Builders([Field(Type.STRUCTS, children=fields)], allocate) as columns:
        if call("parse_json", records.struct, columns.structs) is None:
            return None
        return columns.finish()[0].children
