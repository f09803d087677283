"""Keeps different numbers apart where a column of floats would make them one.

A reader marks the columns whose text has more digits than a float holds. Nearly all of those stay floats, as one of
0.33333333333333333333 does. Only a column in which two different numbers round to the same float becomes decimal.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from decimal import Decimal
from functools import partial
from typing import TypeVar

import numpy as np
import pyarrow as pa

from batchcli.core import compute as pc
from batchcli.core import prices, text
from batchcli.core.arrays import Floats
from batchcli.core.chunk import Chunk
from batchcli.core.column import Column
from batchcli.core.context import Context
from batchcli.core.messages import flag, quoted
from batchcli.core.passes import each_chunk
from batchcli.formats.reader import Reader

_DECIMAL128_DIGITS = 38
_DECIMAL256_DIGITS = 76
_NUMERAL = r"-?0*(?P<whole>[0-9]*)\.?(?P<fraction>[0-9]*)(?:[eE]\+?(?P<exponent>-?[0-9]+))?"

Summary = TypeVar("Summary")


def keep_numbers_apart(table: Reader, context: Context) -> list[Column]:
    """Return the table's columns, with an exact type for each in which two numbers would become one float."""
    if not table.rows:
        return table.columns
    columns = {column.name: column for column in table.columns}
    suspects = [
        column
        for column in table.columns
        if column.has_long_floats and column.type == pa.float64() and not column.refusal
    ]
    column_bytes = prices.long_numbers("", table.rows).size
    group_size = max(context.budget.room // 2 // column_bytes, 1)
    for start in range(0, len(suspects), group_size):
        group = suspects[start : start + group_size]
        context.budget.check(prices.long_numbers(group[0].name, table.rows, len(group)))
        for column, pair in _find_collisions(table, group, context):
            columns[column.name] = _make_exact(table, column, pair, context)
    return list(columns.values())


def _find_collisions(
    table: Reader, columns: Sequence[Column], context: Context
) -> Iterator[tuple[Column, tuple[str, str]]]:
    """Yield each column that has two different numbers with one float, and the first such pair."""
    chunks = each_chunk(table, columns, lambda start, chunk: chunk.values(), context)
    repeated_floats = [_find_repeated(pieces) for pieces in zip(*chunks, strict=True)]
    columns_with_repeats = [
        column for column, values in zip(columns, repeated_floats, strict=True) if len(values)
    ]
    if not columns_with_repeats:
        return
    selectors = [partial(_select_spellings, values) for values in repeated_floats if len(values)]
    spellings = zip(*_summarise_numerals(table, columns_with_repeats, selectors, context), strict=True)
    for column, pieces in zip(columns_with_repeats, spellings, strict=True):
        if pair := _find_colliding_pair(pc.unique(text.combine(pieces))):
            yield column, pair


def _find_colliding_pair(numerals: pa.Array) -> tuple[str, str] | None:
    """Return the first two of these distinct numerals that are different numbers but the same float."""
    with_several_spellings = _find_repeated([numerals.cast(pa.float64())])
    first_spelling: dict[float, str] = {}
    for numeral in _select_spellings(with_several_spellings, numerals).to_pylist():
        earlier = first_spelling.setdefault(float(numeral), numeral)
        if Decimal(earlier) != Decimal(numeral):
            return earlier, numeral
    return None


def _find_repeated(pieces: Sequence[pa.Array]) -> Floats:
    """Return the floats that occur more than once in these pieces of a column, in ascending order."""
    values = np.sort(np.concatenate([piece.drop_null().to_numpy() for piece in pieces]))
    return np.unique(values[1:][values[1:] == values[:-1]])


def _select_spellings(sorted_values: Floats, numerals: pa.Array) -> pa.Array:
    """Return the distinct numerals whose float is one of these values."""
    floats = numerals.cast(pa.float64()).to_numpy()
    is_among = sorted_values.searchsorted(floats, "right") > sorted_values.searchsorted(floats, "left")
    return pc.unique(numerals.filter(text.from_numpy(is_among)))


def _summarise_numerals(
    table: Reader,
    columns: Sequence[Column],
    summarisers: Sequence[Callable[[pa.Array], Summary]],
    context: Context,
) -> Iterator[list[Summary]]:
    """Yield a summary of each column for each chunk, made from the text of its numbers in JSON's syntax."""

    def summarise_chunk(start: int, chunk: Chunk) -> list[Summary]:
        summaries = []
        for summarise, cells in zip(summarisers, chunk.cells(), strict=True):
            numerals = cells.decoder.numerals(cells.array, pa.float64()) if cells.decoder else cells.array
            summaries.append(summarise(numerals.drop_null()))
        return summaries

    as_text = [replace(column, field=column.field.with_type(pa.string())) for column in columns]
    return each_chunk(table, as_text, summarise_chunk, context)


def _count_digits(numerals: pa.Array) -> tuple[int, int]:
    """Return the most digits that any number needs before the point, and the most after it."""
    parts = pc.extract_regex(numerals, f"^{_NUMERAL}$")
    if parts.null_count:
        # No decimal holds an infinity.
        return _DECIMAL256_DIGITS + 1, 0
    written_exponents = text.rewrite(parts.field("exponent"), "", "^$", "0")
    exponents = written_exponents.cast(pa.float64()).to_numpy()
    before = text.byte_lengths(parts.field("whole")) + exponents
    after = text.byte_lengths(parts.field("fraction")) - exponents
    return int(before.max(initial=0)), int(after.max(initial=0))


def _make_exact(table: Reader, column: Column, pair: tuple[str, str], context: Context) -> Column:
    """Return the column as a decimal that holds all its numbers, or as text. `pair` is the example for its note."""
    digit_counts = [counts for (counts,) in _summarise_numerals(table, [column], [_count_digits], context)]
    whole_digits, scale = map(max, zip(*digit_counts, strict=True))
    # The widest precision leaves room for the later rows of a stream.
    if whole_digits + scale <= _DECIMAL128_DIGITS:
        exact_type = pa.decimal128(_DECIMAL128_DIGITS, scale)
    elif whole_digits + scale <= _DECIMAL256_DIGITS:
        exact_type = pa.decimal256(_DECIMAL256_DIGITS, scale)
    else:
        exact_type = pa.string()
    note = (
        f"{table.name}: {quoted(pair[0])} and {quoted(pair[1])} would be the same float, so column "
        f"{quoted(column.name)} is {'text' if exact_type == pa.string() else 'decimal'}; "
        f"{flag('--types COL=float')} rounds them"
    )
    return replace(column, field=column.field.with_type(exact_type), note=note, is_respelled=False)
