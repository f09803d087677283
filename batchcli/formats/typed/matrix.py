"""Columns as one NumPy array of numbers, with no value changed on the way."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import types

from batchcli.core import text
from batchcli.core.arrays import Ints, bounds_of
from batchcli.core.arrow_types import (
    convert_and_find_changed,
    is_number,
    is_vector,
    list_parts,
    numpy_type,
    reorder_items,
    tensor_order,
    working_type,
)
from batchcli.core.cell_kinds import Kind
from batchcli.core.column import Column
from batchcli.core.errors import OutputError
from batchcli.core.messages import flag, quoted
from batchcli.core.record import record

_WAY_OUT = f"leave it out with {flag('--exclude')}, or use {flag('--format parquet')}"


# A column's widths, and whether it has null rows, and null items.
_Needs = tuple[list[int], bool, bool]


@record
class Slots:
    """What a column needs from the array: so many places a row, and perhaps a NaN."""

    width: int = 1
    has_nulls: bool = False


def item_type(type: pa.DataType) -> pa.DataType:
    type = working_type(getattr(type, "storage_type", type))
    return type.value_type if is_vector(type) else type


def _stored(array: pa.Array) -> pa.Array:
    if isinstance(array.type, pa.FixedShapeTensorType):
        return reorder_items(array.storage, tensor_order(array.type).ravel())
    return array.storage if isinstance(array.type, pa.BaseExtensionType) else array


def check_numeric(column: Column) -> None:
    if types.is_decimal(item_type(column.type)):
        raise OutputError(
            f"column {quoted(column.name)} is {column.type}, which npz would round; allow that with {flag('--dtype')}"
        )
    if not is_number(item_type(column.type)):
        raise OutputError(
            f"column {quoted(column.name)} is {column.type}, but its npz array holds numbers; {_WAY_OUT}"
        )


def needs_measuring(column: Column) -> bool:
    """Floats have a NaN for their nulls already, and the scan of a text file has seen any."""
    is_known_whole = (
        column.stats and column.stats.cells and not column.stats.kinds & (Kind.EMPTY | Kind.MISSING)
    )
    # A file's own word for it may be wrong.
    is_required = column.steps and not column.field.nullable
    return not (types.is_floating(column.type) or is_known_whole or is_required)


def measure(
    names: Sequence[str], chunks: Iterable[list[_Needs]], padded: Collection[str]
) -> dict[str, Slots]:
    widths: dict[str, set[int]] = {name: set() for name in names}
    nullable = set()
    for summaries in chunks:
        for name, (own_widths, has_null_rows, has_null_items) in zip(widths, summaries, strict=True):
            widths[name].update(own_widths)
            if has_null_items or (has_null_rows and name not in padded):
                nullable.add(name)
            if len(widths[name]) > 1 and name not in padded:
                raise OutputError(
                    f"column {quoted(name)} has lists of different lengths, but npz needs one; use {flag('--pad')}, "
                    f"or {flag('--format parquet')}"
                )
    return {name: Slots(max(found, default=1), name in nullable) for name, found in widths.items()}


def slots_needed(arrays: list[pa.Array]) -> list[_Needs]:
    """Of one chunk, for `measure`."""
    return list(map(_needs, arrays))


def _needs(values: pa.Array) -> _Needs:
    array = _stored(values)
    if not is_vector(array.type):
        return [1], bool(array.null_count), False
    bounds, items = list_parts(array.drop_null())
    return np.unique(np.diff(bounds)).tolist(), bool(array.null_count), bool(items.null_count)


class Matrix:
    """The array type is the narrowest that NumPy promotes all the columns to, and a float if any has nulls."""

    def __init__(self, columns: Sequence[Column], slots: dict[str, Slots]) -> None:
        self._columns = columns
        self._widths = [slots.get(column.name, Slots()).width for column in columns]
        item_types = [item_type(column.type) for column in columns]
        dtypes = {numpy_type(it) for it in item_types if not types.is_null(it)}
        if not dtypes or any(slots.get(column.name, Slots()).has_nulls for column in columns):
            dtypes.add(np.dtype(np.float32 if dtypes else np.float64))
        self.dtype = np.result_type(*dtypes)
        self.is_flat = len(columns) == 1 and item_types[0] == working_type(columns[0].type)
        self.names = [
            column.name if item == working_type(column.type) else f"{column.name}[{nth}]"
            for column, item, width in zip(columns, item_types, self._widths, strict=True)
            for nth in range(width)
        ]

    @property
    def row_bytes(self) -> int:
        return len(self.names) * self.dtype.itemsize

    def encode(self, arrays: Sequence[pa.Array], row_ids: Ints) -> pa.Array:
        """One value a row: its bytes in the array."""
        # Column by column, which keeps each one's cells together until all are there.
        matrix = np.empty((len(row_ids), len(self.names)), self.dtype, order="F")
        start, own_type = 0, pa.from_numpy_dtype(self.dtype)
        for column, array, width in zip(self._columns, map(_stored, arrays), self._widths, strict=True):
            # Any type that int8 is promoted to holds all its values.
            if array.type in (own_type, pa.int8()) and not array.null_count:
                matrix[:, start], start = array.to_numpy(zero_copy_only=False), start + 1
                continue
            self._check_room(array, column, width, row_ids)
            present = text.as_mask(array.is_valid()) if array.null_count else slice(None)
            items = list_parts(array.drop_null())[1] if is_vector(array.type) else array.drop_null()
            if array.null_count:
                matrix[:, start : start + width] = np.nan
            if len(items):
                values = self._exactly(items, column, np.repeat(row_ids[present], width))
                matrix[present, start : start + width] = values.reshape(-1, width)
            start += width
        return text.from_matrix(np.ascontiguousarray(matrix).view(np.uint8))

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

    def gathered(self, rows: pa.Array) -> NDArray[Any]:
        return text.as_matrix(rows).ravel().view(self.dtype).reshape(len(rows), len(self.names))

    def _exactly(self, items: pa.Array, column: Column, row_ids: Ints) -> NDArray[Any]:
        valid = text.as_mask(items.is_valid())
        original = items.drop_null().to_numpy(zero_copy_only=False)
        converted, changed = convert_and_find_changed(original, self.dtype)
        if changed.any():
            at = changed.argmax()
            raise OutputError(
                f"column {quoted(column.name)}, row {row_ids[valid][at]}: {original[at]} would be rounded in "
                f"an array of {self.dtype}",
                _WAY_OUT,
            )
        if valid.all():
            return converted
        with_gaps = np.full(len(items), np.nan, self.dtype)
        with_gaps[valid] = converted
        return with_gaps
