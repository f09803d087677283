"""Finds the records of delimited text, checks them, and counts the forms of their cells."""

from collections.abc import Mapping
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from batchcli.kernel.abi import Bytes, Ints, KernelDialect, Literals, Texts, compile_dialect
from batchcli.kernel.library import call
from batchcli.kernel.parse import Builders, Field, Parsed, Type

_USUAL_RECORD_BYTES = 64


class Form(IntEnum):
    """What a cell's text looks like, from which its column's type is inferred."""

    EMPTY = 0
    NATURAL = 1  # up to 15 digits
    NEGATIVE = 2
    ZEROS = 3  # 007
    FLOAT = 4  # in JSON's syntax, with at most two digits of exponent
    LONG_FLOAT = 5  # with more digits than a float holds
    BOOLEAN = 6
    MISSING = 7
    WORD = 8  # surely no number
    OTHER = 9


class Words:
    """The lower-case words that have a form other than WORD, such as true and nan. The commonest should come first."""

    def __init__(self, forms: Mapping[str, Form]) -> None:
        self._texts = Literals(text.encode() for text in forms)
        self.structs = np.array(
            [(*self._texts.spans[text.encode()], form) for text, form in forms.items()], np.int64
        )


class Tally(NamedTuple):
    """How many cells of each form the columns have.

    A cell with spaces around it counts as its form plus `len(Form)`.
    """

    counts: Ints  # by column and form
    is_altered: NDArray[np.bool_]  # by column: whether some cell's content is less than its bytes
    # Samples, in the order of the rows: every OTHER cell, and each column's first cell of any form.
    rows: Ints
    columns: Ints
    forms: Ints
    cells: Parsed


def find_records(data: Bytes, dialect: KernelDialect) -> tuple[Ints, Ints] | None:
    """Return the byte offsets and the line numbers at which the whole records start, and those after the last.

    It returns None for a lone carriage return, or a quote that does not open a cell, close one or double another.
    """
    compiled = compile_dialect(dialect)
    room = len(data) // _USUAL_RECORD_BYTES
    while True:
        offsets = np.empty(room + 1, np.int64)
        lines = np.empty(room + 1, np.int64)
        count = call("find_records", data, len(data), compiled.struct, offsets[1:], lines[1:], room)
        if count is None:
            return None
        if count <= room:
            offsets[0] = 0
            lines[0] = 0
            return offsets[: count + 1].copy(), lines[: count + 1]
        room = count


def is_utf8(data: Bytes) -> bool:
    return bool(call("is_utf8", data, len(data)))


def survey(
    records: Texts, dialect: KernelDialect, is_surveyed: NDArray[np.bool_], words: Words
) -> Tally | None:
    """Count the forms of the cells in the columns that `is_surveyed` marks. The records' quotes must be regular.

    It returns None if a record has the wrong number of cells, or no value at all.
    """
    assert len(is_surveyed) == dialect.width
    compiled = compile_dialect(dialect)
    # The last count of each column is that of its altered cells.
    counts = np.zeros((dialect.width, 2 * len(Form) + 1), np.int64)
    with Builders([Field(Type.INTEGERS)] * 3 + [Field(Type.STRINGS)]) as samples:
        arguments = is_surveyed, words.structs, len(words.structs), counts, samples.structs
        if call("survey", records.struct, compiled.struct, *arguments) is None:
            return None
        rows, columns, forms, cells = samples.finish()
    return Tally(counts[:, :-1], counts[:, -1] > 0, rows.values, columns.values, forms.values, cells)
