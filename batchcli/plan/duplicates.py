"""--dedupe and --dedupe-by: find equal rows by 128 bits of a hash of their values, and with --near, similar ones."""

from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partial

import numpy as np
import pyarrow as pa
from pyarrow import types
from xxhash import xxh3_128_digest

from batchcli.core import compute as pc
from batchcli.core import text
from batchcli.core.arrays import Bytes, Ints, Mask
from batchcli.core.arrow_types import is_bytes, is_text, list_parts
from batchcli.core.canonical import comparable_json, has_free_key_order
from batchcli.core.column import Column, find_saved_indexes
from batchcli.core.context import Context
from batchcli.core.messages import counted, flag, listed, quoted
from batchcli.core.passes import row_ids_at
from batchcli.core.table import Table
from batchcli.core.value_text import as_categories, unwrap_values
from batchcli.plan.key_columns import add_groups
from batchcli.plan.keys import Keys
from batchcli.plan.rng import Words, stable_argsort


def drop_duplicates(table: Table, rows: Ints | None, is_timed: bool, context: Context) -> Ints | None:
    """Return the rows that equal no earlier one. `rows` gives the order of all rows, if it is not the table's.

    With `is_timed`, rows at other times or in other series differ, even where those columns are no features.
    """
    saved_indexes = find_saved_indexes(table.features_and_labels)
    content = [column for column in table.features_and_labels if column.name not in saved_indexes]
    if is_timed:
        timed_columns = [*content, *table.keys["time"], *table.keys.get("series", ())]
        content = list({column.name: column for column in timed_columns}.values())
    key_columns = table.keys.get("dedupe_by") or table.identity
    digests, has_no_value = read_digests(table, key_columns or content, context)
    if rows is not None:
        digests = digests[:, rows]
        has_no_value = has_no_value[rows]
    is_repeat = _find_repeats(digests)
    if key_columns:
        # Two people without an email address are not the same person.
        is_repeat &= ~has_no_value
    option = flag("--dedupe-by" if "dedupe_by" in table.keys else "--dedupe")
    where = f" in {listed(key.name for key in key_columns)}" if key_columns else ""
    if saved_indexes and not key_columns:
        where = f", apart from the saved row numbers in {listed(saved_indexes)}"
    context.note(f"{option} leaves out {counted(int(is_repeat.sum()), 'row')} equal to an earlier one{where}")
    if not is_repeat.any():
        return rows
    return np.flatnonzero(~is_repeat) if rows is None else rows[~is_repeat]


def drop_similar(table: Table, rows: Ints | None, threshold: Fraction, context: Context) -> Ints:
    """Return the rows whose text is similar to that of no earlier row. `rows` is as for `drop_duplicates`."""
    from batchcli.similarity.near import index_texts

    (column,) = table.keys["near"]
    order = np.arange(table.rows) if rows is None else rows
    with index_texts([(table.source, column)], threshold, context) as search:
        is_repeat = search.find_earlier(order).rows[order] >= 0
    context.note(
        f"{flag('--near')} leaves out {counted(int(is_repeat.sum()), 'row')} "
        f"whose {quoted(column.name)} is similar to an earlier one"
    )
    return order[~is_repeat]


def group_similar(table: Table, rows: Ints | None, keys: Keys, threshold: Fraction, context: Context) -> Keys:
    """Return the keys of these rows, with the rows that a chain of similar texts links in one group."""
    from batchcli.similarity.near import index_texts

    (column,) = table.keys["near"]
    order = np.arange(table.rows) if rows is None else rows
    with index_texts([(table.source, column)], threshold, context) as search:
        roots = search.find_groups(order)[order]
    sizes = np.bincount(roots)
    shared = sizes[sizes > 1]
    summary = f"{flag('--near')} keeps {counted(int(shared.sum()), 'row')} with a similar one in their split"
    if len(shared):
        summary += f", in {counted(len(shared), 'group')} of up to {int(shared.max()):,}"
    context.note(summary)
    row_ids = table.row_ids
    return add_groups(keys, roots, lambda root: f"of row {row_ids_at(row_ids, np.array([root]))[0]}")


def read_digests(
    table: Table,
    columns: Sequence[Column],
    context: Context,
    convert: Callable[[list[pa.Array]], list[pa.Array]] = list,
) -> tuple[Words, Mask]:
    """Return the two halves of each row's digest, and whether all of its values in these columns are missing.

    `convert` may put each chunk's values into another form first.
    """
    digests = np.empty((2, table.rows), np.uint64)
    has_no_value = np.empty(table.rows, np.bool_)
    start = 0
    context.begin("comparing rows", table.rows, "rows")
    for chunk_digests, chunk_has_no_value in table.summarise(
        columns, partial(_digest_chunk, convert), context
    ):
        stop = start + len(chunk_digests)
        digests[:, start:stop] = chunk_digests.T
        has_no_value[start:stop] = chunk_has_no_value
        context.advance(stop - start)
        start = stop
    return digests, has_no_value


def find_first_equals(digests: Words, others: Words) -> Ints:
    """Return the position among `others` of the first digest that equals each of `digests`, or -1 if none does."""
    matches = np.full(digests.shape[1], -1)
    if not others.shape[1]:
        return matches
    # Digests are looked up by their first halves. Searches in ascending order stay within the processor's cache.
    order = stable_argsort(digests[0])
    other_order = stable_argsort(others[0])
    places = np.searchsorted(others[0][other_order], digests[0][order])
    matches[order] = other_order.take(places, mode="clip")
    for half, other_half in zip(digests, others, strict=True):
        matches[half != other_half[matches]] = -1
    return matches


def _find_repeats(digests: Words) -> Mask:
    """Return which digests equal an earlier one. The second halves are sorted only if two first halves collide."""
    order = stable_argsort(digests[0])
    equals_previous = np.diff(digests[0][order]) == 0
    later = order[1:][equals_previous]
    earlier = order[:-1][equals_previous]
    if (digests[1][later] != digests[1][earlier]).any():
        order = np.lexsort(digests[::-1])
        equals_previous &= np.diff(digests[1][order]) == 0
    is_repeat = np.zeros(len(order), np.bool_)
    is_repeat[order[1:][equals_previous]] = True
    return is_repeat


def _digest_chunk(
    convert: Callable[[list[pa.Array]], list[pa.Array]], arrays: list[pa.Array]
) -> tuple[Words, Mask]:
    """Return a 128-bit digest of each row after `convert`, and a mask of the rows in which every value is missing."""
    arrays = [
        comparable_json(array) if has_free_key_order(array.type) else array for array in convert(arrays)
    ]
    count = len(arrays[0])
    rows = _serialise_rows(arrays, count).view(pa.large_binary()).to_pylist()
    digests = np.frombuffer(b"".join(map(xxh3_128_digest, rows)), np.uint64).reshape(-1, 2)
    has_no_value = np.ones(count, np.bool_)
    for array in arrays:
        has_no_value &= text.as_mask(as_categories(unwrap_values(array)).is_null())
        if not has_no_value.any():
            break
    return digests, has_no_value


def _serialise_rows(arrays: Sequence[pa.Array], count: int) -> pa.Array:
    """Return bytes for each row that are equal exactly where the rows' values are.

    The cells of a fixed size come first, along with the sizes of the other cells, which follow.
    """
    # One constant byte gives each row a record, even if no column adds to it.
    fixed_parts = [np.zeros((count, 1), np.uint8)]
    varying_parts = []
    for array in map(unwrap_values, arrays):
        if types.is_nested(array.type):
            cells = _serialise_nested(array)
            varying_parts.append(cells)
            fixed_parts.append(
                _view_bytes(np.where(text.as_mask(array.is_null()), -1, text.byte_lengths(cells)))
            )
        elif is_text(array.type) or is_bytes(array.type):
            cells = text.fill_null(array.cast(pa.large_binary()).view(text.TEXT), "")
            varying_parts.append(cells)
            fixed_parts.append(_view_bytes(text.byte_lengths(cells)))
        elif not types.is_null(array.type):
            fixed_parts += _serialise_fixed(array)
    # Copying into the fields of a structured array is faster than stacking byte matrices.
    records = np.empty(
        count, [(str(field), f"V{matrix.shape[1]}") for field, matrix in enumerate(fixed_parts)]
    )
    for field, matrix in enumerate(fixed_parts):
        records[str(field)] = matrix.view(records.dtype[field])[:, 0]
    heads = text.from_offsets(records.view(np.uint8), np.arange(count + 1) * records.itemsize)
    return text.concat(heads, *varying_parts) if varying_parts else heads


def _serialise_nested(array: pa.Array) -> pa.Array:
    """Return the bytes of each struct or list. A missing one has none."""
    if types.is_struct(array.type):
        cells = _serialise_rows(array.flatten(), len(array))
    else:
        bounds, items = list_parts(array)
        item_bytes = _serialise_rows([items], len(items))
        offsets = text.offsets_of(item_bytes)
        cells = text.from_offsets(text.bytes_of(item_bytes), offsets[bounds] - offsets[0])
    return text.fill_null(text.set_null(cells, text.as_mask(array.is_null())), "")


def _serialise_fixed(array: pa.Array) -> list[Bytes]:
    """Return byte matrices with a row for each cell of a fixed-width type: its value, and whether it is missing."""
    if types.is_floating(array.type):
        # As for any key, NaN is missing, and adding 0 turns -0.0 into 0.0.
        floats = array.to_numpy(zero_copy_only=False) + 0
        floats[np.isnan(floats)] = np.nan
        return [_view_bytes(floats)]
    cells = text.as_matrix(pc.cast(array, pa.uint8()) if types.is_boolean(array.type) else array)
    is_null = _view_bytes(text.as_mask(array.is_null()))
    if not cells.shape[1]:
        return [is_null]
    return [np.where(is_null, np.uint8(0), cells) if array.null_count else cells, is_null]


def _view_bytes(values: np.ndarray) -> Bytes:
    """Return a matrix with a row of bytes for each value."""
    return values.view(np.uint8).reshape(len(values), values.itemsize)
