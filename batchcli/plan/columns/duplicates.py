"""--dedupe: finds equal rows by 128 bits of a hash of their values."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from pyarrow import types
from xxhash import xxh3_128_digest

from batchcli.core import compute as pc
from batchcli.core import text
from batchcli.core.arrays import Bytes, Ints
from batchcli.core.arrow_types import is_bytes, is_text, list_parts
from batchcli.core.context import Context
from batchcli.core.messages import counted, flag, listed
from batchcli.core.table import Table
from batchcli.core.values.scalars import unwrapped
from batchcli.plan.rng import Words, stable_argsort


def first_rows(table: Table, context: Context) -> Ints | None:
    """The rows that equal no earlier one. None if that is all of them."""
    named = table.keys.get("dedupe_by")
    digests, done = np.empty((2, table.rows), np.uint64), 0
    context.begin("finding duplicates", table.rows, "rows")
    for own in table.summarise(named or table.columns, _digests, context):
        digests[:, done : (done := done + len(own))] = own.T
        context.advance(len(own))
    order = stable_argsort(digests[0])
    follows = np.diff(digests[0][order]) == 0
    if (digests[1][order[1:][follows]] != digests[1][order[:-1][follows]]).any():
        order = np.lexsort(digests[::-1])
        follows &= np.diff(digests[1][order]) == 0
    is_first = np.ones(table.rows, np.bool_)
    is_first[order[1:][follows]] = False
    option = flag("--dedupe-by" if named else "--dedupe")
    alike = f" in {listed(it.name for it in named)}" if named else ""
    context.note(f"{option} leaves out {counted(int(follows.sum()), 'row')} equal to an earlier one{alike}")
    return np.flatnonzero(is_first) if follows.any() else None


def _digests(arrays: list[pa.Array]) -> Words:
    rows = _row_bytes(arrays, len(arrays[0])).view(pa.large_binary()).to_pylist()
    return np.frombuffer(b"".join(map(xxh3_128_digest, rows)), np.uint64).reshape(-1, 2)


def _row_bytes(arrays: Sequence[pa.Array], count: int) -> pa.Array:
    """Equal just where the values are. Cells of a fixed size come first, and hold the sizes of the others."""
    fixed, varying = [np.zeros((count, 1), np.uint8)], []
    for array in map(unwrapped, arrays):
        if types.is_nested(array.type):
            varying.append(_nested_bytes(array))
            fixed.append(_as_bytes(np.where(text.as_mask(array.is_null()), -1, text.lengths(varying[-1]))))
        elif is_text(array.type) or is_bytes(array.type):
            varying.append(text.filled(array.cast(pa.large_binary()).view(text.TEXT), ""))
            fixed.append(_as_bytes(text.lengths(varying[-1])))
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
    return text.filled(text.nulled(inner, text.as_mask(array.is_null())), "")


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
