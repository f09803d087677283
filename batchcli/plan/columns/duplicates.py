"""--dedupe: finds equal rows by 128 bits of a hash of their values."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from pyarrow import types
from xxhash import xxh3_128_digest

from batchcli.core import compute as pc
from batchcli.core import text
from batchcli.core.arrays import Bytes, Ints, Mask
from batchcli.core.arrow_types import is_bytes, is_text, list_parts
from batchcli.core.canonical import comparable_json, has_free_key_order
from batchcli.core.column import Column
from batchcli.core.context import Context
from batchcli.core.messages import counted, flag, listed
from batchcli.core.table import Table
from batchcli.core.value_text import as_categories, unwrap_values
from batchcli.plan.rng import Words, stable_argsort


def first_rows(table: Table, rows: Ints | None, context: Context) -> Ints | None:
    """Return the rows that equal no earlier one. `rows` gives the order of all rows, if it is not the table's."""
    keys = table.keys.get("dedupe_by")
    digests, has_no_value = _read_digests(table, keys or table.features_and_labels, context)
    if rows is not None:
        digests = digests[:, rows]
        has_no_value = has_no_value[rows]
    is_repeat = _find_repeats(digests)
    if keys:
        # Two people without an email address are not the same person.
        is_repeat &= ~has_no_value
    option = flag("--dedupe-by" if keys else "--dedupe")
    where = f" in {listed(key.name for key in keys)}" if keys else ""
    context.note(f"{option} leaves out {counted(int(is_repeat.sum()), 'row')} equal to an earlier one{where}")
    if not is_repeat.any():
        return rows
    return np.flatnonzero(~is_repeat) if rows is None else rows[~is_repeat]


def _read_digests(table: Table, columns: Sequence[Column], context: Context) -> tuple[Words, Mask]:
    """Return the two halves of each row's digest, and whether all of its values in these columns are missing."""
    digests = np.empty((2, table.rows), np.uint64)
    has_no_value = np.empty(table.rows, np.bool_)
    start = 0
    context.begin("finding duplicates", table.rows, "rows")
    for chunk_digests, chunk_has_no_value in table.summarise(columns, _digest_chunk, context):
        stop = start + len(chunk_digests)
        digests[:, start:stop] = chunk_digests.T
        has_no_value[start:stop] = chunk_has_no_value
        context.advance(stop - start)
        start = stop
    return digests, has_no_value


def _find_repeats(digests: Words) -> Mask:
    """Return which digests equal an earlier one. The second halves are sorted only if two first halves collide."""
    order = stable_argsort(digests[0])
    equals_previous = np.diff(digests[0][order]) == 0
    later, earlier = order[1:][equals_previous], order[:-1][equals_previous]
    if (digests[1][later] != digests[1][earlier]).any():
        order = np.lexsort(digests[::-1])
        equals_previous &= np.diff(digests[1][order]) == 0
    is_repeat = np.zeros(len(order), np.bool_)
    is_repeat[order[1:][equals_previous]] = True
    return is_repeat


def _digest_chunk(arrays: list[pa.Array]) -> tuple[Words, Mask]:
    arrays = [comparable_json(array) if has_free_key_order(array.type) else array for array in arrays]
    count = len(arrays[0])
    rows = _row_bytes(arrays, count).view(pa.large_binary()).to_pylist()
    digests = np.frombuffer(b"".join(map(xxh3_128_digest, rows)), np.uint64).reshape(-1, 2)
    has_no_value = np.ones(count, np.bool_)
    for array in arrays:
        has_no_value &= text.as_mask(as_categories(unwrap_values(array)).is_null())
        if not has_no_value.any():
            break
    return digests, has_no_value


def _row_bytes(arrays: Sequence[pa.Array], count: int) -> pa.Array:
    """Equal just where the values are. Cells of a fixed size come first, and hold the sizes of the others."""
    fixed, varying = [np.zeros((count, 1), np.uint8)], []
    for array in map(unwrap_values, arrays):
        if types.is_nested(array.type):
            varying.append(_nested_bytes(array))
            fixed.append(
                _as_bytes(np.where(text.as_mask(array.is_null()), -1, text.byte_lengths(varying[-1])))
            )
        elif is_text(array.type) or is_bytes(array.type):
            varying.append(text.fill_null(array.cast(pa.large_binary()).view(text.TEXT), ""))
            fixed.append(_as_bytes(text.byte_lengths(varying[-1])))
        elif not types.is_null(array.type):
            fixed += _fixed_bytes(array)
    rows = np.empty(count, [(str(at), f"V{it.shape[1]}") for at, it in enumerate(fixed)])
    for at, cells in enumerate(fixed):
        rows[str(at)] = cells.view(rows.dtype[at])[:, 0]
    heads = text.from_offsets(rows.view(np.uint8), np.arange(count + 1) * rows.itemsize)
    return text.concat(heads, *varying) if varying else heads


def _nested_bytes(array: pa.Array) -> pa.Array:
    if types.is_struct(array.type):
        inner = _row_bytes(array.flatten(), len(array))
    else:
        bounds, items = list_parts(array)
        each = _row_bytes([items], len(items))
        offsets = text.offsets_of(each)
        inner = text.from_offsets(text.bytes_of(each), offsets[bounds] - offsets[0])
    return text.fill_null(text.set_null(inner, text.as_mask(array.is_null())), "")


def _fixed_bytes(array: pa.Array) -> list[Bytes]:
    if types.is_floating(array.type):
        # As for any key, NaN is missing, and -0.0 is 0.0.
        floats = array.to_numpy(zero_copy_only=False) + 0
        floats[np.isnan(floats)] = np.nan
        return [_as_bytes(floats)]
    cells = text.as_matrix(pc.cast(array, pa.uint8()) if types.is_boolean(array.type) else array)
    is_null = _as_bytes(text.as_mask(array.is_null()))
    if not cells.shape[1]:
        return [is_null]
    return [np.where(is_null, np.uint8(0), cells) if array.null_count else cells, is_null]


def _as_bytes(values: np.ndarray) -> Bytes:
    return values.view(np.uint8).reshape(len(values), values.itemsize)
