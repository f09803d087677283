"""Lays columns out as one NumPy array of numbers, with no value changed on the way."""

import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import types

from batchcli.core import text
from batchcli.core.arrays import Ints, Mask, bounds_of
from batchcli.core.arrow_types import (
    convert_and_find_changed,
    is_number,
    is_text,
    is_vector,
    list_parts,
    numpy_type,
    reorder_items,
    tensor_order,
    working_type,
)
from batchcli.core.cell_kinds import Kind
from batchcli.core.column import Column, common_window
from batchcli.core.errors import OutputError
from batchcli.core.messages import flag, quoted
from batchcli.core.record import record

_CACHE_LINE_BYTES = 64
_WAY_OUT = f"leave it out with {flag('--exclude')}, or use {flag('--format parquet')}"


@record
class Slots:
    """What a column needs from the array: so many places in each row, and perhaps a NaN for its nulls."""

    width: int = 1
    has_nulls: bool = False


@record
class ChunkNeeds:
    """What one chunk of a column holds. A value that is not a list has the width 1."""

    widths: list[int]
    has_null_rows: bool
    has_null_items: bool


def item_type(type: pa.DataType) -> pa.DataType:
    """Return the working type of a column's values, or of their items if they are lists or tensors."""
    type = working_type(getattr(type, "storage_type", type))
    return type.value_type if is_vector(type) else type


def _unwrap(array: pa.Array) -> pa.Array:
    """Return what an extension array stores. The items of a tensor come in row-major order."""
    if isinstance(array.type, pa.FixedShapeTensorType):
        return reorder_items(array.storage, tensor_order(array.type).ravel())
    return array.storage if isinstance(array.type, pa.BaseExtensionType) else array


def check_numeric(column: Column) -> None:
    """Refuse a column that an array of numbers can't hold exactly."""
    if types.is_decimal(item_type(column.type)):
        raise OutputError(
            f"column {quoted(column.name)} is {column.type}, which npz would round; allow that with {flag('--dtype')}"
        )
    if is_text(item_type(column.type)):
        raise OutputError(
            f"column {quoted(column.name)} has text, but its npz array holds numbers; "
            f"code it with {flag('--categories COL=onehot')}, {_WAY_OUT}"
        )
    if not is_number(item_type(column.type)):
        type = item_type(column.type) if column.window else column.type
        raise OutputError(
            f"column {quoted(column.name)} is {type}, but its npz array holds numbers; {_WAY_OUT}"
        )


def needs_measuring(column: Column) -> bool:
    """Whether only a pass over a column can tell its width, or whether it has nulls that need a float array."""
    if types.is_floating(item_type(column.type) if column.window else column.type):
        return False
    if column.is_complete and (column.window or not is_vector(column.type)):
        return False
    # The scan of a text file has seen any nulls.
    if column.stats and column.stats.cells and not column.stats.kinds & (Kind.EMPTY | Kind.MISSING):
        return False
    # A transform's word that there are no nulls is trusted. A file's own word may be wrong.
    return not column.steps or column.field.nullable


def slots_needed(arrays: list[pa.Array]) -> list[ChunkNeeds]:
    """Return what each column of one chunk holds, for `measure`."""
    return list(map(_find_needs, arrays))


def _find_needs(values: pa.Array) -> ChunkNeeds:
    array = _unwrap(values)
    if not is_vector(array.type):
        return ChunkNeeds([1], bool(array.null_count), False)
    bounds, items = list_parts(array.drop_null())
    return ChunkNeeds(np.unique(np.diff(bounds)).tolist(), bool(array.null_count), bool(items.null_count))


def measure(
    names: Sequence[str], chunks: Iterable[list[ChunkNeeds]], padded: Collection[str]
) -> dict[str, Slots]:
    """Return what each column needs over all its chunks. Refuse lists of different lengths, unless `padded`."""
    widths: dict[str, set[int]] = {name: set() for name in names}
    names_with_nulls = set()
    for chunk in chunks:
        for name, needs in zip(widths, chunk, strict=True):
            widths[name].update(needs.widths)
            if needs.has_null_items or (needs.has_null_rows and name not in padded):
                names_with_nulls.add(name)
            if len(widths[name]) > 1 and name not in padded:
                raise OutputError(
                    f"column {quoted(name)} has lists of different lengths, but npz needs one; use {flag('--pad')}, "
                    f"or {flag('--format parquet')}"
                )
    return {
        name: Slots(max(seen_widths, default=1), name in names_with_nulls)
        for name, seen_widths in widths.items()
    }


def _choose_dtype(item_types: Sequence[pa.DataType], has_nulls: bool) -> np.dtype[Any]:
    """Return the NumPy type that all these types promote to. With nulls it is a float, so that they can be NaN."""
    dtypes = {numpy_type(type) for type in item_types if not types.is_null(type)}
    if not dtypes:
        dtypes.add(np.dtype(np.float64))
    elif has_nulls:
        dtypes.add(np.dtype(np.float32))
    return np.result_type(*dtypes)


class Matrix:
    """The layout of some columns in one array of numbers. A list takes a place for each of its items.

    If all the columns are windows of one length, each row of the array is a matrix, with a row for each step in time.

    The array's type is the narrowest that NumPy promotes all the columns to, and a float if any has nulls.
    """

    def __init__(self, columns: Sequence[Column], slots: dict[str, Slots]) -> None:
        column_slots = [slots.get(column.name, Slots()) for column in columns]
        self._columns = columns
        self._steps = common_window(column.window for column in columns)
        # How many places each column takes in a row or, if all are windows, in one step in time.
        self._widths = [
            1 if self._steps else column.window or slots_of_column.width
            for column, slots_of_column in zip(columns, column_slots, strict=True)
        ]
        item_types = [item_type(column.type) for column in columns]
        self.dtype = _choose_dtype(
            item_types, has_nulls=any(slots_of_column.has_nulls for slots_of_column in column_slots)
        )
        has_one_number = [
            bool(self._steps) or type == working_type(column.type)
            for column, type in zip(columns, item_types, strict=True)
        ]
        # Whether there is just one column, with one number for each row or step.
        self.is_flat = has_one_number == [True]
        # A name for each place in a row.
        self.names: list[str] = []
        for column, has_one_place, width in zip(columns, has_one_number, self._widths, strict=True):
            if has_one_place:
                self.names.append(column.name)
            else:
                self.names += (f"{column.name}[{index}]" for index in range(width))
        self.row_shape = (self._steps, len(self.names)) if self._steps else (len(self.names),)

    @property
    def row_bytes(self) -> int:
        return math.prod(self.row_shape) * self.dtype.itemsize

    def encode(self, arrays: Sequence[pa.Array], row_ids: Ints) -> pa.Array:
        """Return one value for each row, which holds that row's bytes in the array."""
        count = len(row_ids)
        if self._steps:
            arrays = [list_parts(array)[1] for array in arrays]
            row_ids = np.repeat(row_ids, self._steps)
        # In Fortran order, each column's cells lie together while they are filled in. Short rows need no such help.
        is_short = len(self.names) * self.dtype.itemsize <= _CACHE_LINE_BYTES
        matrix = np.empty((len(row_ids), len(self.names)), self.dtype, order="C" if is_short else "F")
        start = 0
        for column, array, width in zip(self._columns, map(_unwrap, arrays), self._widths, strict=True):
            if self._surely_holds(array):
                matrix[:, start] = array.to_numpy(zero_copy_only=False)
            else:
                self._check_room(array, column, width, row_ids)
                self._fill(matrix[:, start : start + width], array, column, row_ids)
            start += width
        return text.from_matrix(np.ascontiguousarray(matrix).view(np.uint8).reshape(count, self.row_bytes))

    def _surely_holds(self, array: pa.Array) -> bool:
        """Whether a column is single numbers, none of them missing, that the array's type holds as they are."""
        if array.null_count:
            return False
        # Any type that int8 is promoted to holds all its values.
        if array.type in (pa.from_numpy_dtype(self.dtype), pa.int8()):
            return True
        if not (types.is_integer(array.type) and self.dtype == np.float64):
            return False
        integers = array.to_numpy()
        return max(-int(integers.min(initial=0)), int(integers.max(initial=0))) <= 2**53

    def _fill(self, target: NDArray[Any], array: pa.Array, column: Column, row_ids: Ints) -> None:
        """Write a column into its places in the matrix, with NaN for its nulls."""
        width = target.shape[1]
        present_rows: Mask | slice = slice(None)
        if array.null_count:
            target[:] = np.nan
            present_rows = text.as_mask(array.is_valid())
        items = array.drop_null()
        if is_vector(array.type):
            _, items = list_parts(items)
        if len(items):
            values = self._convert_exactly(items, column, np.repeat(row_ids[present_rows], width))
            target[present_rows] = values.reshape(-1, width)

    def _check_room(self, array: pa.Array, column: Column, width: int, row_ids: Ints) -> None:
        """Refuse a row that needs more of the array than was measured, as the later rows of a stream may."""
        is_missing = text.as_mask(array.is_null())
        if is_vector(array.type):
            bounds, items = list_parts(array)
            is_other_width = ~is_missing & (np.diff(bounds) != width)
            if is_other_width.any():
                raise OutputError(
                    f"column {quoted(column.name)}, row {row_ids[is_other_width.argmax()]}: its list does not have "
                    f"the length of those in the stream's first rows, {width}, and npz needs one length",
                    f"use {flag('--pad')}, or {flag('--format parquet')}",
                )
            if items.null_count:
                null_items_before = bounds_of(text.as_mask(items.is_null()).astype(np.int64))[bounds]
                is_missing = is_missing | (null_items_before[1:] > null_items_before[:-1])
        if self.dtype.kind != "f" and is_missing.any():
            raise OutputError(
                f"column {quoted(column.name)}, row {row_ids[is_missing.argmax()]}: a value is missing, but the "
                f"stream's first rows made the npz array {self.dtype}, which has no NaN",
                f"pass {flag('--dtype', f'{column.name}=float64')} or {flag('--fill VALUE')}",
            )

    def to_numpy(self, rows: pa.Array) -> NDArray[Any]:
        """Return encoded rows as an array, with `row_shape` for each."""
        return text.as_matrix(rows).ravel().view(self.dtype).reshape(len(rows), *self.row_shape)

    def _convert_exactly(self, items: pa.Array, column: Column, row_ids: Ints) -> NDArray[Any]:
        """Convert numbers to the array's type, with NaN for nulls. Refuse a number that would be rounded."""
        is_valid = text.as_mask(items.is_valid())
        original = items.drop_null().to_numpy(zero_copy_only=False)
        converted, is_changed = convert_and_find_changed(original, self.dtype)
        if is_changed.any():
            first = is_changed.argmax()
            raise OutputError(
                f"column {quoted(column.name)}, row {row_ids[is_valid][first]}: {original[first]} would be rounded in "
                f"an array of {self.dtype}",
                _WAY_OUT,
            )
        if is_valid.all():
            return converted
        with_nans = np.full(len(items), np.nan, self.dtype)
        with_nans[is_valid] = converted
        return with_nans
