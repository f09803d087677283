"""Whole-array operations on Arrow text, and conversions between Arrow's buffers and NumPy that copy nothing."""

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
    """Return a large, uninitialised buffer from Arrow's pool, whose huge pages are far cheaper to touch than
    NumPy's.
    """
    return np.frombuffer(pa.allocate_buffer(size), np.uint8)


def literal(value: str | None) -> pa.Scalar:
    """Return a text scalar of the type that all text has here."""
    return pa.scalar(value, TEXT)


def from_numpy(values: NDArray[Any]) -> pa.Array:
    """Convert numbers or booleans to Arrow. Unlike `pa.array`, this does not import `numpy.ma`, which is slow."""
    data = (
        np.packbits(values, bitorder="little") if values.dtype == np.bool_ else np.ascontiguousarray(values)
    )
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, pa.py_buffer(data)])


def concat(*parts: pa.Array | str, separator: str = "") -> pa.Array:
    """Join the parts row by row, as SQL's || does. A null in any part makes the row null."""
    arrays = [literal(part) if isinstance(part, str) else part.cast(TEXT) for part in parts]
    return pc.binary_join_element_wise(*arrays, literal(separator))


def join_groups(values: pa.Array, bounds: Ints, separator: str) -> pa.Array:
    """Return one text for each group `values[bounds[i]:bounds[i + 1]]`. The values must hold no null."""
    return pc.binary_join(pa.LargeListArray.from_arrays(from_numpy(bounds), values), literal(separator))


def join_all(values: pa.Array, separator: str) -> memoryview:
    """Return the bytes of all the values, with the separator between them."""
    return bytes_of(join_groups(values, np.array([0, len(values)], np.int64), separator)).data


def as_mask(flags: pa.Array) -> Mask:
    """Convert an Arrow array of booleans to NumPy, with null as false."""
    if flags.null_count:
        flags = flags.fill_null(False)
    mask: Mask = flags.to_numpy(zero_copy_only=False)
    return mask


def true_positions(mask: Mask) -> Ints:
    """Return `np.flatnonzero(mask)`, but faster where few values are true."""
    if not mask.any():
        return np.empty(0, np.int64)
    is_dense = np.count_nonzero(mask[:4096]) > 64
    if is_dense:
        return np.flatnonzero(mask)
    packed = np.packbits(mask, bitorder="little")
    nonzero_bytes = np.flatnonzero(packed != 0)
    set_bits = np.flatnonzero(np.unpackbits(packed[nonzero_bytes], bitorder="little").view(np.bool_))
    positions: Ints = (nonzero_bytes[set_bits >> 3] << 3) | (set_bits & 7)
    return positions


def matches(values: pa.Array, pattern: str) -> Mask:
    """Return which values match an RE2 pattern from end to end. A null does not match."""
    return as_mask(pc.match_substring_regex(values, f"^(?:{pattern})$"))


def rewrite(values: pa.Array, whole: str, part: str, replacement: str) -> pa.Array:
    """In each value that matches the pattern `whole`, replace the first match of the pattern `part`.

    Matching is far cheaper than replacing, so only the values that need it are touched.
    """
    is_match = pa.array(matches(values, whole))
    if not is_match.true_count:
        return values
    rewritten = pc.replace_substring_regex(values.filter(is_match), part, replacement, max_replacements=1)
    return pc.replace_with_mask(values, is_match, rewritten)


def set_null(values: pa.Array, mask: Mask) -> pa.Array:
    """Return the texts with a null wherever the mask is true."""
    return pc.if_else(from_numpy(mask), literal(None), values) if mask.any() else values


def fill_null(values: pa.Array, replacement: str) -> pa.Array:
    return values.fill_null(literal(replacement)) if values.null_count else values


def choose(choices: Sequence[str], picks: Mask | Ints) -> pa.Array:
    """Return `choices[pick]` for each pick."""
    return pa.array(choices, TEXT).take(from_numpy(picks.astype(np.int64)))


def byte_lengths(values: pa.Array) -> Ints:
    """Return the length in bytes of each text."""
    return np.diff(offsets_of(values))


def from_offsets(data: Bytes | bytes, offsets: Ints) -> pa.Array:
    """View `data` as an array of text, cut at `offsets`, without copying or validating it."""
    return pa.Array.from_buffers(TEXT, len(offsets) - 1, [None, pa.py_buffer(offsets), pa.py_buffer(data)])


def from_matrix(rows: Bytes) -> pa.Array:
    """View a matrix of bytes as an Arrow array with one fixed-size binary value for each row."""
    return pa.Array.from_buffers(pa.binary(rows.shape[1]), len(rows), [None, pa.py_buffer(rows.ravel())])


def as_matrix(values: pa.Array) -> Bytes:
    """View an array of fixed-size values as a matrix with a row of bytes for each."""
    count, width = len(values), values.type.byte_width
    flat = np.frombuffer(values.buffers()[1] or b"", np.uint8, count * width, values.offset * width)
    return flat.reshape(count, width)


def offsets_of(values: pa.Array) -> Ints:
    """Return where each value of a large text, binary or list array starts, and where the last one ends."""
    if not len(values):
        return np.zeros(1, np.int64)
    return np.frombuffer(values.buffers()[1], np.int64, len(values) + 1, values.offset * 8)


def bytes_of(values: pa.Array) -> Bytes:
    """Return the bytes of all the values, end to end, without copying them."""
    offsets = offsets_of(values)
    return np.frombuffer(values.buffers()[2] or b"", np.uint8)[offsets[0] : offsets[-1]]


def view_lengths(values: pa.Array) -> Ints:
    """Return the length in bytes of each value of a `VIEW` array."""
    return views_of(values).view(np.int32)[::4].astype(np.int64)


def cast_to_views(arrays: Sequence[pa.Array], is_view: Sequence[bool]) -> list[pa.Array]:
    """Return the arrays, with each one for which `is_view` is true cast to `VIEW`."""
    return [array.cast(VIEW) if wanted else array for array, wanted in zip(arrays, is_view, strict=True)]


def take_views(values: pa.Array, positions: Ints) -> pa.Array:
    """Return the values of a `VIEW` array at these positions, for which Arrow has no kernel. None may be null."""
    return _with_views(values, views_of(values).take(positions))


def take_rows(values: pa.Array, positions: Ints) -> pa.Array:
    """Return the values at these positions, from an array of any type that rows are kept in."""
    return take_views(values, positions) if values.type == VIEW else values.take(from_numpy(positions))


class ViewCollector:
    """Builds one `VIEW` array from pieces, each of which is copied in by the thread that made it."""

    def __init__(self, count: int) -> None:
        self._views = np.empty((count, 4), np.int32)
        self._buffers: list[pa.Buffer] = []
        self._lock = threading.Lock()

    def put(self, start: int, values: pa.Array) -> None:
        """Place a piece at this position."""
        with self._lock:
            first_buffer = len(self._buffers)
            self._buffers += values.buffers()[2:]
        placed = self._views[start : start + len(values)]
        placed[:] = views_of(values).view(np.int32).reshape(-1, 4)
        # A view is a length, a prefix, a buffer's number and an offset, unless the text is short enough to be inline.
        is_in_a_buffer = placed[:, 0] > _LONGEST_INLINE
        placed[:, 2] += np.int32(first_buffer) * is_in_a_buffer

    def whole(self) -> pa.Array:
        """Return the array, once every piece has been put in."""
        return pa.Array.from_buffers(
            VIEW, len(self._views), [None, pa.py_buffer(self._views), *self._buffers]
        )


def combine(arrays: Sequence[pa.Array]) -> pa.Array:
    """Concatenate arrays. A single one is returned without a copy."""
    return arrays[0] if len(arrays) == 1 else pa.concat_arrays(arrays)


def views_of(values: pa.Array) -> NDArray[Any]:
    """Return the 16-byte views of a `VIEW` array as NumPy records."""
    return np.frombuffer(values.buffers()[1] or b"", _VIEW_RECORD, len(values), values.offset * 16)


def _with_views(values: pa.Array, views: NDArray[Any]) -> pa.Array:
    buffers = [None, pa.py_buffer(views.view(np.uint8)), *values.buffers()[2:]]
    return pa.Array.from_buffers(VIEW, len(views), buffers)


def check_utf8(values: pa.Array) -> None:
    """Raise `ArrowInvalid` unless the bytes are UTF-8. They are checked as one value, which is far faster."""
    data = bytes_of(values)
    from_offsets(data, np.array([0, len(data)], np.int64)).validate(full=True)
