"""How many bytes each row of an Arrow array takes, since a few long rows can outweigh all the others."""

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
from pyarrow import types

from batchcli.core import compute as pc
from batchcli.core import text
from batchcli.core.arrays import Ints

_OFFSET_BYTES = 8
# What an array takes besides its values.
ARRAY_BYTES = 1000


def total_row_bytes(arrays: Iterable[pa.Array]) -> Ints | int:
    """One number, where all rows take the same."""
    total: Ints | int = 1
    for array in arrays:
        total = total + _row_bytes(array)
    return total


def _row_bytes(array: pa.Array) -> Ints | int:
    type = array.type
    if isinstance(type, pa.BaseExtensionType):
        return _row_bytes(array.storage)
    if types.is_dictionary(type):
        sizes = _row_bytes(array.dictionary)
        return sizes if isinstance(sizes, int) else np.append(sizes, 0)[_filled(array.indices, len(sizes))]
    if types.is_run_end_encoded(type):
        return int(np.max(_row_bytes(array.values), initial=0))
    if types.is_struct(type):
        return total_row_bytes(array.flatten())
    if types.is_nested(type):
        return _list_bytes(array)
    if types.is_string_view(type) or types.is_binary_view(type):
        return text.view_lengths(array) + _OFFSET_BYTES
    if type in (pa.string(), pa.binary(), pa.large_string(), pa.large_binary()):
        return _filled(pc.binary_length(array), 0) + _OFFSET_BYTES
    return 0 if types.is_null(type) else -(-int(type.bit_width) // 8)


def _list_bytes(array: pa.Array) -> Ints | int:
    if types.is_map(array.type):
        array = array.view(pa.list_(array.type.field(0)))
    counts, items = _filled(pc.list_value_length(array), 0), _row_bytes(array.flatten())
    if isinstance(items, int):
        return counts * max(items, 1) + _OFFSET_BYTES
    running: Ints = np.append(0, np.cumsum(items))[np.append(0, np.cumsum(counts))]
    return np.diff(running) + _OFFSET_BYTES


def _filled(numbers: pa.Array, stand_in: int) -> Ints:
    wide = numbers.cast(pa.int64())
    filled: Ints = (wide.fill_null(stand_in) if wide.null_count else wide).to_numpy()
    return filled


def held_bytes(arrays: Sequence[pa.Array]) -> int:
    """What they keep alive. A buffer that several share counts once."""
    return int(pa.table(list(arrays), [""] * len(arrays)).get_total_buffer_size()) if arrays else 0
