"""Writes rows, or batches of rows, as JSON or CSV, by a template."""

from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from batchcli.kernel.abi import PADDING, Allocate, Bytes, Dialect, Ints, Literals, Texts, allocate, compiled
from batchcli.kernel.library import call, word

_ONE_CELL = Dialect(",")


class Source(IntEnum):
    NOTHING = 0
    CELLS = 1  # the bytes of neighbouring cells, delimiters and all
    CELL_TEXT = 2
    CELL_NUMERAL = 3  # with its own digits
    CELL_FLOAT_NUMERAL = 4  # the same, and .0 after a whole number
    CELL_BOOLEAN = 5
    CELL_INTEGER = 6  # as its value is written
    CELL_FLOAT = 7
    BOOLEAN = 8  # a bit each
    SIGNED = 9  # 64 bits each
    UNSIGNED = 10
    SINGLE = 11
    DOUBLE = 12
    TEXT = 13
    ENCODED = 14  # text that is copied as it is
    LIST = 15


class Values(NamedTuple):
    """A column's buffers. Text is padded."""

    source: Source
    values: NDArray[Any] | None
    offsets: Ints | None = None
    validity: Bytes | None = None
    first_bit: int = 0  # of the validity, and of booleans
    items: "Values | None" = None


class Cut(NamedTuple):
    """Some of a record's cells."""

    source: Source
    first: int
    last: int


class Step(NamedTuple):
    before: bytes
    value: Values | Cut | None = None


class Part(NamedTuple):
    """Steps for each row of a batch, with text between two rows. With None there, they run once for the batch."""

    steps: Sequence[Step]
    between: bytes | None = None


class Style(NamedTuple):
    """The words are of at most 16 bytes."""

    delimiter: str  # none for JSON
    null: bytes
    not_a_number: bytes
    infinity: bytes
    minus_infinity: bytes


class Output(NamedTuple):
    data: Bytes  # with padding, and whatever room was left
    offsets: Ints
    is_notable: list[bool]  # for each step: whether it met a non-finite float or an empty string


def render(
    parts: Sequence[Part],
    style: Style,
    batches: Ints | int,
    likely_size: int,
    allocate: Allocate = allocate,
    records: Texts | None = None,
    dialect: Dialect | None = None,
) -> Output | None:
    """One text for each batch. `batches` are their bounds, or the number of rows if each is a batch.

    It declines a record that has another width than the dialect's.
    """
    steps = [step for part in parts for step in part.steps]
    literals = Literals([b"", *style[1:], *(it.between or b"" for it in parts), *(it.before for it in steps)])
    spans = literals.spans
    own = [list(_step_structs(spans[it.before], it.value)) for it in steps]
    step_structs = np.array([it for structs in own for it in structs], np.int64).reshape(-1, 10)
    stops = np.cumsum([0, *map(len, own)])
    counts = np.diff(stops[np.cumsum([0, *(len(it.steps) for it in parts)])]).tolist()
    part_structs = np.array(
        [
            (count, it.between is None, *spans[it.between or b""])
            for count, it in zip(counts, parts, strict=True)
        ],
        np.int64,
    )
    style_struct = np.array(
        [ord(style.delimiter or "\0"), *(n for it in style[1:] for n in spans[it])], np.int64
    )
    bounds, count = (None, batches) if isinstance(batches, int) else (batches, len(batches) - 1)
    most_rows = 1 if bounds is None else int(np.diff(bounds).max(initial=0))

    held, offsets, data = (
        compiled(dialect or _ONE_CELL),
        np.zeros(count + 1, np.int64),
        allocate(likely_size + 3 * PADDING),
    )
    template = held.struct, style_struct, part_structs, len(parts), step_structs, bounds
    source, done = None if records is None else records.struct, 0
    while (
        reached := call("render", source, *template, done, count, most_rows, data, len(data), offsets)
    ) != count:
        if reached is None:
            return None
        done, used = reached, int(offsets[reached])
        # The batches so far tell what the others will take, within reason.
        wanted = min(used * count // done, 4 * len(data)) if done else 2 * len(data)
        data, earlier = allocate(max(wanted + wanted // 32, len(data) + len(data) // 8)), data
        data[:used] = earlier[:used]
    return Output(data, offsets, (step_structs[stops[1:] - 1, -1] > 0).tolist())


def _step_structs(before: tuple[int, int], value: Values | Cut | None) -> Iterator[tuple[int, ...]]:
    if not isinstance(value, Values):
        yield (*before, *(value or (Source.NOTHING, 0, 0)), 0, 0, 0, 0, 0)
        return
    buffers = word(value.values), word(value.offsets), word(value.validity)
    yield (*before, value.source, 0, 0, *buffers, value.first_bit, 0)
    if value.items:
        yield from _step_structs(before, value.items)
