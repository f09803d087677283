"""Carries a row's fixed-width cells side by side, so that gathering it costs one random access."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from batchcli.core import text
from batchcli.kernel.library import is_available
from batchcli.kernel.take import move_cells


def is_packable(type: pa.DataType) -> bool:
    if pa.types.is_boolean(type) or pa.types.is_null(type):
        return False
    return bool(pa.types.is_primitive(type) or pa.types.is_fixed_size_binary(type))


class PackedRows:
    """A row is its cells' bytes, grouped by width, then one validity bit for each cell."""

    def __init__(self, types: Sequence[pa.DataType]) -> None:
        self._types = types
        self._groups: dict[str, list[int]] = {}
        for nth in sorted(range(len(types)), key=lambda nth: -types[nth].byte_width):
            # As integers, which NumPy copies fastest. Only their bytes matter.
            width = types[nth].byte_width
            self._groups.setdefault(f"u{width}" if width in (1, 2, 4, 8) else f"V{width}", []).append(nth)
        cells = [(name, name, (len(group),)) for name, group in self._groups.items()]
        self._dtype = np.dtype([*cells, ("valid", "u1", (-(-len(types) // 8),))], align=True)

    def pack(self, arrays: Sequence[pa.Array]) -> pa.Array:
        count = len(arrays[0])
        rows = np.empty(count, self._dtype)
        flags = np.full((*self._dtype["valid"].shape, count), 0xFF, np.uint8)
        moves = []
        for name, group in self._groups.items():
            for nth, cells in zip(group, rows[name].T, strict=True):
                array = arrays[nth]
                values = np.frombuffer(array.buffers()[1], name, count, array.offset * array.type.byte_width)
                if array.null_count:
                    nulls = text.as_mask(array.is_null())
                    flags[nth // 8] ^= nulls.view(np.uint8) << nth % 8
                    # What lies under a null is arbitrary, and Arrow files would show it.
                    values = np.where(nulls, np.zeros(1, name), values)
                moves.append((values, cells))
        _move([*moves, *zip(flags, rows["valid"].T, strict=True)])
        return text.from_matrix(rows.view(np.uint8).reshape(count, -1))

    def unpack(self, packed: pa.Array) -> list[pa.Array]:
        rows = text.as_matrix(packed).ravel().view(self._dtype)
        flags = _transposed(rows["valid"])
        always_valid = np.bitwise_and.reduce(flags, axis=1).tolist()
        arrays = {}
        for name, group in self._groups.items():
            for nth, values in zip(group, _transposed(rows[name]).view(np.uint8), strict=True):
                bit, validity = 1 << nth % 8, None
                if not always_valid[nth // 8] & bit:
                    validity = pa.py_buffer(np.packbits(flags[nth // 8] & bit, bitorder="little"))
                arrays[nth] = pa.Array.from_buffers(
                    self._types[nth], len(rows), [validity, pa.py_buffer(values)]
                )
        return [arrays[nth] for nth in range(len(arrays))]


def _transposed(cells: NDArray[Any]) -> NDArray[Any]:
    columns = np.empty(cells.shape[::-1], cells.dtype)
    _move(list(zip(cells.T, columns, strict=True)))
    return columns


def _move(moves: Sequence[tuple[NDArray[Any], NDArray[Any]]]) -> None:
    if is_available():
        move_cells(moves)
    else:
        for source, target in moves:
            target[:] = source
