"""Puts the values of two tables' columns into one form, so that a value equals itself whatever format it came from."""

import unicodedata
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np
import pyarrow as pa
from pyarrow import types

from batchcli.core import compute as pc
from batchcli.core import text
from batchcli.core.arrow_types import (
    is_bytes,
    is_json,
    is_list,
    is_text,
    list_parts,
    numpy_type,
    with_items,
    working_type,
)
from batchcli.core.canonical import as_sorted_json, canonical_text, comparable_json, with_decimal_points
from batchcli.core.cell_kinds import GROUPED, NO_KIND, SEPARATED, Kind
from batchcli.core.column import Column
from batchcli.core.context import Context
from batchcli.core.dates import DateSpelling, read_instants
from batchcli.core.messages import quoted
from batchcli.core.table import Table
from batchcli.core.value_text import unwrap_values

Conversion: TypeAlias = Callable[[pa.Array], pa.Array]
# A column, with its table and that table's name.
Side: TypeAlias = tuple[Column, Table, str]

_SAMPLED_ROWS = 100


def choose_conversions(first: Side, second: Side, context: Context) -> tuple[Conversion, Conversion]:
    """Return, for each of two columns, the function that gives its values in their common form."""
    both_types = [_plain_type(column) for column, _, _ in (first, second)]
    conversion: Conversion
    if all(map(_is_whole, both_types)):
        # No type of number holds both every int64 and every uint64.
        conversion = _as_digits if both_types.count(pa.uint64()) == 1 else _as_integers
    elif all(_is_whole(type) or types.is_floating(type) for type in both_types):
        conversion = partial(_as_floats, _find_narrowest_float(both_types))
    elif all(map(is_bytes, both_types)):
        conversion = unwrap_values
    elif all(map(types.is_nested, both_types)):
        conversion = partial(_as_json, _find_narrowest_float(both_types))
    elif all(map(is_text, both_types)) and not _are_dates_spelled_apart(first, second, context):
        has_floats = any(_kinds_of(column) & Kind.FLOAT for column, _, _ in (first, second))
        conversion = partial(_as_plain_text, has_floats)
    else:
        has_dates = all(is_text(type) or types.is_temporal(type) for type in both_types)
        return _choose_respelling(first, has_dates, context), _choose_respelling(second, has_dates, context)
    return conversion, conversion


def _plain_type(column: Column) -> pa.DataType:
    return unwrap_values(pa.nulls(0, working_type(column.type))).type


def _is_whole(type: pa.DataType) -> bool:
    return bool(types.is_integer(type) or types.is_boolean(type))


def _kinds_of(column: Column) -> Kind:
    """Return the kinds of cell that the scan of a text file has found in a column."""
    return column.stats.kinds if column.stats else NO_KIND


def _find_narrowest_float(pair: Sequence[pa.DataType]) -> type:
    """Return the narrowest NumPy float among these types, or among the items of these lists."""
    floats = [pa.float64()]
    for item_type in pair:
        while is_list(item_type):
            item_type = item_type.value_type
        if types.is_floating(item_type):
            floats.append(item_type)
    return numpy_type(min(floats, key=lambda own: own.bit_width)).type


def _as_digits(values: pa.Array) -> pa.Array:
    values = unwrap_values(values)
    return (_as_integers(values) if types.is_boolean(values.type) else values).cast(text.TEXT)


def _as_integers(values: pa.Array) -> pa.Array:
    return unwrap_values(values).cast(pa.int64(), safe=False)


def _as_floats(narrowest: type, values: pa.Array) -> pa.Array:
    """Return numbers as float64, with fractions rounded as the narrower of the two columns has rounded them."""
    numbers = unwrap_values(values).cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    if narrowest is not np.float64:
        with np.errstate(over="ignore", invalid="ignore"):
            numbers = np.where(numbers % 1 == 0, numbers, numbers.astype(narrowest))
    return text.from_numpy(numbers)


def _as_composed_text(values: pa.Array) -> pa.Array:
    """Return texts with their accents composed."""
    values = unwrap_values(values).cast(text.TEXT)
    if text.bytes_of(values).max(initial=0) < 0x80:
        return values
    has_accents = pc.invert(pc.string_is_ascii(values)).fill_null(False)
    composed = [unicodedata.normalize("NFC", value) for value in values.filter(has_accents).to_pylist()]
    return pc.replace_with_mask(values, has_accents, pa.array(composed, text.TEXT))


def _as_plain_text(has_floats: bool, values: pa.Array) -> pa.Array:
    """Return text as it is compared with other text. A string in a column of mixed JSON values loses its quotes.

    With `has_floats`, a stray word may be all that keeps the column from being numbers, so 1.0 becomes 1.
    Other spellings stay apart, since 1.1 and 1.10, or 7 and 007, may be two codes.
    """
    cells = unwrap_values(values).cast(text.TEXT)
    if is_json(values.type):
        cells = as_sorted_json(cells)
    if has_floats:
        cells = text.rewrite(cells, r"-?[0-9]+\.0", r"\.0$", "")
    return _as_composed_text(cells)


def _as_json(narrowest: type, values: pa.Array) -> pa.Array:
    """Return lists or objects as JSON with sorted keys, in which 1.0 is 1."""
    values = unwrap_values(values)
    if narrowest is not np.float64:
        values = _round_items(narrowest, values)
    written = text.fill_null(comparable_json(values), "")
    return _as_composed_text(as_sorted_json(written))


def _round_items(narrowest: type, values: pa.Array) -> pa.Array:
    """Apply `_as_floats` to the floats in lists of any depth."""
    if is_list(values.type):
        return with_items(values, _round_items(narrowest, list_parts(values)[1]))
    return _as_floats(narrowest, values) if types.is_floating(values.type) else values


def _as_canonical_text(spelling: DateSpelling | None, values: pa.Array) -> pa.Array:
    """Return values of any type as text that does not depend on that type. `spelling` is that of dates in text."""
    values = unwrap_values(values)
    if spelling is not None:
        values = pc.coalesce(spelling.to_iso(values.cast(text.TEXT)), values.cast(text.TEXT))
    return _as_composed_text(canonical_text(values))


def _as_numerals(has_decimal_commas: bool, values: pa.Array) -> pa.Array:
    """Return `_as_canonical_text` of a column that is text although it has numbers with commas."""
    cells = unwrap_values(values).cast(text.TEXT)
    cells = with_decimal_points(cells) if has_decimal_commas else text.rewrite(cells, GROUPED, ",", "")
    return _as_canonical_text(None, cells)


def _choose_respelling(side: Side, has_dates: bool, context: Context) -> Conversion:
    """Return the function that writes a column's values as standard text, to compare them with another type."""
    column, _, name = side
    if not is_text(_plain_type(column)):
        return partial(_as_canonical_text, None)
    if not has_dates:
        kinds = _kinds_of(column)
        if kinds & SEPARATED:
            return partial(_as_numerals, bool(kinds & Kind.FOREIGN))
        return partial(_as_canonical_text, None)
    spelling = _find_spelling(side, context)
    spelling.check(f"{name}: column {quoted(column.name)}")
    return partial(_as_canonical_text, spelling)


def _find_spelling(side: Side, context: Context) -> DateSpelling:
    """Return how the dates in a column of text are written."""
    column, table, _ = side
    format = table.provenance.date_formats.get(column.name, "")
    spelling = DateSpelling(format)
    for chunk_spelling in table.summarise([column], partial(_spelling_of_chunk, format), context):
        spelling |= chunk_spelling
    return spelling


def _spelling_of_chunk(format: str, arrays: list[pa.Array]) -> DateSpelling:
    return DateSpelling.of(pc.unique(unwrap_values(arrays[0]).cast(text.TEXT)).drop_null(), format)


def _are_dates_spelled_apart(first: Side, second: Side, context: Context) -> bool:
    """Whether two columns of text both start mostly with dates, and write them in different ways."""
    styles = []
    for column, table, _ in (first, second):
        chunks = table.source.chunks([column], range(min(table.rows, _SAMPLED_ROWS)), context)
        cells = [unwrap_values(lazy.load().values()[0]).cast(text.TEXT).drop_null() for lazy in chunks]
        if not sum(map(len, cells)):
            return False
        sample = text.combine(cells)
        spelling = DateSpelling.of(sample, table.provenance.date_formats.get(column.name, ""))
        dates = sample.filter(read_instants(spelling.to_iso(sample), "us")[0].is_valid())
        if 2 * len(dates) <= len(sample):
            return False
        # With every digit as 0, 2024-01-31 has the pattern 0000-00-00.
        digit_patterns = set(pc.replace_substring_regex(dates, "[0-9]", "0").to_pylist())
        styles.append((digit_patterns, spelling.format, bool(spelling.day_first), bool(spelling.month_first)))
    (first_patterns, first_format, *first_order), (second_patterns, second_format, *second_order) = styles
    # An order is [day first, month first], so one column's is the other's reversed if they disagree.
    are_orders_opposed = first_order == second_order[::-1] and any(first_order)
    return first_patterns.isdisjoint(second_patterns) or first_format != second_format or are_orders_opposed
