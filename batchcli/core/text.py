"""Whole-array operations on text, and the bridges between Arrow's buffers and NumPy."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from batchcli.core import compute as pc
from batchcli.core.arrays import Bytes, Ints, Mask

# 64-bit offsets, so that no column overflows at 2 GiB.
TEXT = pa.large_string()
# Text that stays where it was read: moving a value moves only a 16-byte view of it.
VIEW = pa.string_view()
_LONGEST_INLINE = 12
_VIEW_RECORD = np.dtype("V16")


def allocate(size: int) -> Bytes:
    """For large buffers. Arrow's pool has huge pages, which cost a fifth as much to touch as NumPy's small ones."""
    return np.frombuffer(pa.allocate_buffer(size), np.uint8)


def literal(value: str | None) -> pa.Scalar:
    return pa.scalar(value, TEXT)


def from_numpy(values: NDArray[Any]) -> pa.Array:
    """`pa.array` for numbers and flags. That one imports `numpy.ma`, which a short run notices."""
    data = (
        np.packbits(values, bitorder="little") if values.dtype == np.bool_ else np.ascontiguousarray(values)
    )
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, pa.py_buffer(data)])


def concat(*parts: pa.Array | str, separator: str = "") -> pa.Array:
    """Joins the parts row by row. A null in any part makes the row null."""
    arrays = [literal(part) if isinstance(part, str) else part.cast(TEXT) for part in parts]
    return pc.binary_join_element_wise(*arrays, literal(separator))


def join_groups(values: pa.Array, bounds: Ints, separator: str) -> pa.Array:
    """Joins `values[bounds[i]:bounds[i + 1]]` for each i. The values hold no null."""
    return pc.binary_join(pa.LargeListArray.from_arrays(from_numpy(bounds), values), literal(separator))


def join_all(values: pa.Array, separator: str) -> memoryview:
    return bytes_of(join_groups(values, np.array([0, len(values)], np.int64), separator)).data


def as_mask(flags: pa.Array) -> Mask:
    """A boolean array in NumPy, with null as false."""
    if flags.null_count:
        flags = flags.fill_null(False)
    mask: Mask = flags.to_numpy(zero_copy_only=False)
    return mask


def where(flags: Mask) -> Ints:
    """`np.flatnonzero`, which is quicker on packed bits if few are set."""
    if not flags.any():
        return np.empty(0, np.int64)
    if np.count_nonzero(flags[:4096]) > 64:
        return np.flatnonzero(flags)
    packed = np.packbits(flags, bitorder="little")
    filled = np.flatnonzero(packed != 0)
    inside = np.flatnonzero(np.unpackbits(packed[filled], bitorder="little").view(np.bool_))
    positions: Ints = filled[inside >> 3] << 3 | inside & 7
    return positions


def matches(values: pa.Array, pattern: str) -> Mask:
    """Which values match an RE2 pattern from end to end."""
    return as_mask(pc.match_substring_regex(values, f"^(?:{pattern})$"))


def rewrite(values: pa.Array, whole: str, part: str, replacement: str) -> pa.Array:
    """Replaces the pattern `part` in the values that match `whole`. Matching is far cheaper than replacing."""
    found = pa.array(matches(values, whole))
    if not found.true_count:
        return values
    changed = pc.replace_substring_regex(values.filter(found), part, replacement, max_replacements=1)
    return pc.replace_with_mask(values, found, changed)


def nulled(values: pa.Array, where: Mask) -> pa.Array:
    return pc.if_else(from_numpy(where), literal(None), values) if where.any() else values


def filled(values: pa.Array, stand_in: str) -> pa.Array:
    return values.fill_null(literal(stand_in)) if values.null_count else values


def chosen(choices: Sequence[str], picks: Mask | Ints) -> pa.Array:
    return pa.array(choices, TEXT).take(from_numpy(picks.astype(np.int64)))


def lengths(values: pa.Array) -> Ints:
    return np.diff(offsets_of(values))


def from_offsets(data: Bytes | bytes, offsets: Ints) -> pa.Array:
    """Views `data` as text cut at `offsets`, without copying or validating it."""
    return pa.Array.from_buffers(TEXT, len(offsets) - 1, [None, pa.py_buffer(offsets), pa.py_buffer(data)])


def from_matrix(rows: Bytes) -> pa.Array:
    """A matrix of bytes as one fixed-size value a row."""
    return pa.Array.from_buffers(pa.binary(rows.shape[1]), len(rows), [None, pa.py_buffer(rows.ravel())])


def as_matrix(values: pa.Array) -> Bytes:
    count, width = len(values), values.type.byte_width
    flat = np.frombuffer(values.buffers()[1] or b"", np.uint8, count * width, values.offset * width)
    return flat.reshape(count, width)


def offsets_of(values: pa.Array) -> Ints:
    """Where each value of a large text, binary or list array starts, and the last ends."""
    if not len(values):
        return np.zeros(1, np.int64)
    return np.frombuffer(values.buffers()[1], np.int64, len(values) + 1, values.offset * 8)


def bytes_of(values: pa.Array) -> Bytes:
    """All the values' bytes, end to end, without a copy."""
    offsets = offsets_of(values)
    return np.frombuffer(values.buffers()[2] or b"", np.uint8)[offsets[0] : offsets[-1]]


def view_lengths(values: pa.Array) -> Ints:
    return views_of(values).view(np.int32)[::4].astype(np.int64)


def viewed(arrays: Sequence[pa.Array], which: Sequence[bool]) -> list[pa.Array]:
    return [array.cast(VIEW) if wanted else array for array, wanted in zip(arrays, which, strict=True)]


def take_views(values: pa.Array, positions: Ints) -> pa.Array:
    """`take` for views without nulls, for which Arrow has no kernel."""
    return _with_views(values, views_of(values).take(positions))


def taken(values: pa.Array, positions: Ints) -> pa.Array:
    return take_views(values, positions) if values.type == VIEW else values.take(from_numpy(positions))


class ViewCollector:
    """Many arrays of views as one. Each is placed by the thread that made it, unlike in `concat_arrays`."""

    def __init__(self, count: int) -> None:
        self._views = np.empty((count, 4), np.int32)
        self._buffers: list[pa.Buffer] = []
        self._lock = threading.Lock()

    def put(self, start: int, values: pa.Array) -> None:
        with self._lock:
            first_buffer = len(self._buffers)
            self._buffers += values.buffers()[2:]
        placed = self._views[start : start + len(values)]
        placed[:] = views_of(values).view(np.int32).reshape(-1, 4)
        placed[:, 2] += np.int32(first_buffer) * (placed[:, 0] > _LONGEST_INLINE)

    def whole(self) -> pa.Array:
        return pa.Array.from_buffers(
            VIEW, len(self._views), [None, pa.py_buffer(self._views), *self._buffers]
        )


def combined(arrays: Sequence[pa.Array]) -> pa.Array:
    return arrays[0] if len(arrays) == 1 else pa.concat_arrays(arrays)


def views_of(values: pa.Array) -> NDArray[Any]:
    return np.frombuffer(values.buffers()[1] or b"", _VIEW_RECORD, len(values), values.offset * 16)


def _with_views(values: pa.Array, views: NDArray[Any]) -> pa.Array:
    buffers = [None, pa.py_buffer(views.view(np.uint8)), *values.buffers()[2:]]
    return pa.Array.from_buffers(VIEW, len(views), buffers)


def check_utf8(values: pa.Array) -> None:
    """As one value, which is checked far faster than many."""
    data = bytes_of(values)
    from_offsets(data, np.array([0, len(data)], np.int64)).validate(full=True)
