"""Writes rows, or batches of rows, as JSON or CSV text by following a template."""

from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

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
from batchcli.kernel.library import call, word

_ONE_CELL = KernelDialect(",")
_STEP_FIELDS = 10


class ValueSource(IntEnum):
    """Where a step of the template takes its value from, and how it writes that value."""

    NOTHING = 0
    CELLS = 1  # the bytes of neighbouring cells, delimiters and all
    CELL_TEXT = 2
    CELL_NUMERAL = 3  # a number, with the digits that the cell has
    CELL_FLOAT_NUMERAL = 4  # the same, and .0 after a whole number
    CELL_BOOLEAN = 5
    CELL_INTEGER = 6  # parsed, and written in the shortest form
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
    """The buffers of a column that a step writes. Text must be padded."""

    source: ValueSource
    values: NDArray[Any] | None
    offsets: Ints | None = None
    validity: Bytes | None = None
    first_bit: int = 0  # the offset into the validity bits, and into boolean values
    items: "Values | None" = None


class Cut(NamedTuple):
    """The cells of a delimited record, from `first` to `last`, that a step writes."""

    source: ValueSource
    first: int
    last: int


class Step(NamedTuple):
    """One step of a template: a literal text, and then a value if there is one."""

    before: bytes
    value: Values | Cut | None = None


class Part(NamedTuple):
    """A part of a template. Its steps run for each row with `between` in between, or once if that is None."""

    steps: Sequence[Step]
    between: bytes | None = None


class Style(NamedTuple):
    """The delimiter, and the words for special values, each of at most 16 bytes."""

    delimiter: str  # empty for JSON
    null: bytes
    not_a_number: bytes
    infinity: bytes
    minus_infinity: bytes


class Output(NamedTuple):
    """The rendered texts, which lie end to end in `data`."""

    data: Bytes  # followed by padding and unused room
    offsets: Ints
    is_notable: list[bool]  # for each step: whether it met a non-finite float or an empty string


def render(
    parts: Sequence[Part],
    style: Style,
    batches: Ints | int,
    likely_size: int,
    allocate: Allocate = allocate,
    records: Texts | None = None,
    dialect: KernelDialect | None = None,
) -> Output | None:
    """Render one text for each batch, or return None to decline, as for a record of the wrong width.

    `batches` holds the batches' row bounds, or the number of rows if each row is a batch. The output starts with
    `likely_size` bytes and grows as needed. Steps that cut cells read them from `records`.
    """
    template = _Template(parts, style)
    compiled_dialect = compile_dialect(dialect or _ONE_CELL)
    if isinstance(batches, int):
        bounds = None
        batch_count = batches
        most_rows = 1
    else:
        bounds = batches
        batch_count = len(batches) - 1
        most_rows = int(np.diff(bounds).max(initial=0))
    records_struct = None if records is None else records.struct
    fixed_arguments = (
        records_struct,
        compiled_dialect.struct,
        template.style,
        template.parts,
        len(parts),
        template.steps,
        bounds,
    )

    offsets = np.zeros(batch_count + 1, np.int64)
    data = allocate(likely_size + 3 * PADDING)
    done: int | None = 0
    while True:
        # The C code stops at the first batch that does not fit, and returns how many are done.
        done = call("render", *fixed_arguments, done, batch_count, most_rows, data, len(data), offsets)
        if done is None:
            return None
        if done == batch_count:
            return Output(data, offsets, template.notable_steps())
        used_bytes = int(offsets[done])
        larger_data = allocate(_next_size(len(data), used_bytes, done, batch_count))
        larger_data[:used_bytes] = data[:used_bytes]
        data = larger_data


def _next_size(size: int, used: int, done: int, count: int) -> int:
    """Return the size for a full output buffer to grow to, given that `done` of `count` batches took `used` bytes."""
    estimate = min(used * count // done, 4 * size) if done else 2 * size
    return max(estimate + estimate // 32, size + size // 8)


class _Template:
    """A template's parts, steps and style as arrays of int64, laid out like the structs of those names in render.c."""

    def __init__(self, parts: Sequence[Part], style: Style) -> None:
        special_words = [style.null, style.not_a_number, style.infinity, style.minus_infinity]
        separators = [part.between or b"" for part in parts]
        prefixes = [step.before for part in parts for step in part.steps]
        # The structs point into this buffer of texts, so it must live as long as they do.
        self._literals = Literals([*special_words, *separators, *prefixes])
        self.parts, self.steps, self._last_struct_of_step = _pack_parts(parts, self._literals)
        self.style = _pack_style(style.delimiter, special_words, self._literals)

    def notable_steps(self) -> list[bool]:
        """Return, for each step, whether it has met a non-finite float or an empty string."""
        is_notable: list[bool] = (self.steps[self._last_struct_of_step, -1] > 0).tolist()
        return is_notable


def _pack_parts(parts: Sequence[Part], literals: Literals) -> tuple[Ints, Ints, list[int]]:
    """Return the C structs of the parts, those of all their steps, and the index of each step's last struct.

    A step that writes a list has a struct for each level of nesting. The kernel counts notable values in the last.
    """
    part_structs = []
    step_structs: list[tuple[int, ...]] = []
    last_struct_of_step = []
    for part in parts:
        first_struct = len(step_structs)
        for step in part.steps:
            step_structs += _step_structs(literals.spans[step.before], step.value)
            last_struct_of_step.append(len(step_structs) - 1)
        struct_count = len(step_structs) - first_struct
        runs_once = part.between is None
        part_structs.append((struct_count, runs_once, *literals.spans[part.between or b""]))
    step_array = np.array(step_structs, np.int64).reshape(-1, _STEP_FIELDS)
    return np.array(part_structs, np.int64), step_array, last_struct_of_step


def _pack_style(delimiter: str, special_words: Sequence[bytes], literals: Literals) -> Ints:
    """Return the C struct of a style: the delimiter's code, or 0 for JSON, and each word's address and size."""
    fields = [ord(delimiter or "\0")]
    for special_word in special_words:
        fields += literals.spans[special_word]
    return np.array(fields, np.int64)


def _step_structs(before: tuple[int, int], value: Values | Cut | None) -> Iterator[tuple[int, ...]]:
    """Yield the C struct of a step, and those of a list's items. `before` is the span of the step's literal text."""
    if not isinstance(value, Values):
        cut = value or Cut(ValueSource.NOTHING, 0, 0)
        yield (*before, *cut, 0, 0, 0, 0, 0)
        return
    buffers = word(value.values), word(value.offsets), word(value.validity)
    yield (*before, value.source, 0, 0, *buffers, value.first_bit, 0)
    if value.items:
        yield from _step_structs(before, value.items)
