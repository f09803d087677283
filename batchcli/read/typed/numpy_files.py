"""Reads .npy and .npz. No pickle is ever loaded."""

import math
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from batchcli.errors import InputError, OptionError
from batchcli.options.checks import items
from batchcli.options.input import InputOptions
from batchcli.read.compression import DAMAGE, zip_members
from batchcli.read.origin import Origin
from batchcli.read.part import check_width
from batchcli.read.selection import ColumnFinder
from batchcli.read.typed.columnar import ArrowTable
from batchcli.report import counted, quoted, reason


def open_npy(origin: Origin, options: InputOptions) -> ArrowTable:
    with _reading(origin), origin.open() as file:
        array = _read_array(file, origin.size, origin.name)  # type: ignore[arg-type]
    columns = _columns(array, origin.name)
    names = items(options.names) or list(array.dtype.names or [""] * len(columns))
    if len(names) != len(columns):
        raise OptionError(
            f"--names gives {counted(len(names), 'name')}, but {origin.name} has {counted(len(columns), 'column')}"
        )
    return ArrowTable(origin.name, "npy", pa.table(columns, names), options)


def open_npz(origin: Origin, options: InputOptions) -> ArrowTable:
    """Each array gives a column, or with two dimensions, the columns NAME_0, NAME_1, ..."""
    with _reading(origin), origin.open() as file:
        arrays = read_npz(file, origin.name, options.sheet)
    # One of our own shards names its features, and its row numbers are not data.
    feature_names = []
    if (
        arrays.keys() - {"labels", "lengths"} == {"features", "indices", "columns"}
        and arrays["features"].shape[1:] == arrays["columns"].shape
    ):
        feature_names = list(map(str, arrays.pop("columns")))
        del arrays["indices"]
    if len({it.shape[:1] for it in arrays.values()}) != 1:
        shapes = ", ".join(f"{quoted(name)} {array.shape}" for name, array in list(arrays.items())[:8])
        raise InputError(
            f"{origin.name}: its arrays differ in length ({shapes}); choose some with --sheet A,B"
        )
    names, columns = list[str](), list[pa.Array]()
    for name, array in arrays.items():
        found = _columns(array, origin.name)
        numbered = [f"{name}_{nth}" for nth in range(len(found))] if array.ndim == 2 else [name]
        names += feature_names if feature_names and name == "features" else array.dtype.names or numbered
        columns += found
    return ArrowTable(origin.name, "npz", pa.table(columns, names), options)


def read_npz(file: Any, name: str, wanted: str | None = None) -> dict[str, NDArray[Any]]:
    with zipfile.ZipFile(file) as archive:
        members = {it.removesuffix(".npy"): archive.getinfo(it) for it in zip_members(archive)}
        arrays = {}
        for key in ColumnFinder(list(members), "array").all("--sheet", [wanted]) if wanted else members:
            with archive.open(members[key]) as member:
                arrays[key] = _read_array(member, members[key].file_size, name)
    return arrays


@contextmanager
def _reading(origin: Origin) -> Iterator[None]:
    try:
        yield
    except OptionError:
        raise
    except (*DAMAGE, ValueError, RuntimeError) as error:
        raise InputError(
            f"{origin.name}: the NumPy file is cut short or damaged ({reason(error)})"
        ) from error


def _read_array(file: IO[bytes], size: int, name: str) -> NDArray[Any]:
    version = np.lib.format.read_magic(file)
    read_header = (
        np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
    )
    shape, _, dtype = read_header(file)
    if dtype.hasobject:
        raise InputError(
            f"{name}: it holds pickled Python objects, which batchcli never loads; save numbers or text"
        )
    # Before any memory is set aside for what the header claims.
    if math.prod(shape) * dtype.itemsize > size:
        raise ValueError(f"it is too small for an array of shape {shape}")
    file.seek(0)
    array: NDArray[Any] = np.lib.format.read_array(file, allow_pickle=False)
    if file.read(1):
        raise InputError(f"{name}: more data follows its first array; save each array to a file of its own")
    return array


def _columns(array: NDArray[Any], name: str) -> list[pa.Array]:
    if not array.ndim or not all(array.shape[1:]):
        raise InputError(f"{name}: an array of shape {array.shape} is not a table")
    if array.dtype.names:
        return [_column(array[field], name) for field in array.dtype.names]
    if array.ndim != 2:
        return [_column(array, name)]
    check_width(name, array.shape[1])
    return [_column(column, name) for column in array.T]


def _column(array: NDArray[Any], name: str) -> pa.Array:
    """Further dimensions nest as lists."""
    flat = np.ascontiguousarray(array, array.dtype.newbyteorder("=")).ravel()
    try:
        # Arrow would cut NumPy's text short at a NUL.
        column = (
            pa.array(flat.tolist(), {"U": pa.string(), "S": pa.binary()}[flat.dtype.kind])
            if flat.dtype.kind in "US"
            else pa.array(flat)
        )
    except (pa.ArrowException, UnicodeError) as error:
        raise InputError(
            f"{name}: a table can't hold this array of {array.dtype} ({reason(error)})"
        ) from error
    column = (
        column.cast(pa.large_string()).combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    )
    for size in array.shape[:0:-1]:
        column = pa.FixedSizeListArray.from_arrays(column, size)
    return column
