"""Reads and writes NumPy's archives. The archives that batchcli writes load with `allow_pickle=False`."""

import io
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from batchcli.core import compute as pc
from batchcli.core import prices, text
from batchcli.core.arrays import Ints
from batchcli.core.arrow_types import (
    is_text,
    is_vector,
    recast,
    reorder_items,
    tensor_order,
    working_type,
)
from batchcli.core.chunk import Chunk
from batchcli.core.column import Column, common_window
from batchcli.core.column_finder import ColumnFinder
from batchcli.core.context import Context
from batchcli.core.errors import InputError, OutputError
from batchcli.core.messages import flag, listed, quoted
from batchcli.core.notes import Change, Changes
from batchcli.core.passes import source_bytes
from batchcli.core.table import Table
from batchcli.formats.input_options import InputOptions
from batchcli.formats.npy import NumpyFile, StoredArray, read_array_header, reporting_damage
from batchcli.formats.output_options import OutputOptions
from batchcli.formats.shard import (
    AppendingWriter,
    FileWriter,
    ShardDecoder,
    ShardEncoder,
    StoredRows,
)
from batchcli.formats.typed.matrix import Matrix, Slots, check_numeric, measure, needs_measuring, slots_needed
from batchcli.runtime.storage.compression import zip_members
from batchcli.runtime.storage.files import Payload
from batchcli.runtime.storage.origin import Origin

# The headers of four arrays, and of the zip archive around them.
_ARCHIVE_BYTES = 1300
_INDEX_BYTES = 8


def open_npz(format: str, origin: Origin, options: InputOptions, context: Context) -> NumpyFile:
    """Open an archive as a table. Each array gives a column, or with two dimensions, the columns NAME_0, NAME_1, ..."""
    feature_names = []
    with reporting_damage(origin), origin.open() as file, zipfile.ZipFile(file) as archive:
        arrays = _list_arrays(archive, origin.name, options.sheet)
        if _is_own_shard(arrays):
            # A shard names its features, and its row numbers are not data.
            feature_names = list(map(str, _read_whole(archive, arrays.pop("columns"))))
            del arrays["indices"]
    if len({array.shape[:1] for array in arrays.values()}) != 1:
        shapes = ", ".join(f"{quoted(key)} {array.shape}" for key, array in list(arrays.items())[:8])
        raise InputError(
            f"{origin.name}: its arrays differ in length ({shapes}); choose some with {flag('--sheet A,B')}"
        )
    names: list[str] = []
    for key, array in arrays.items():
        names += (
            feature_names if feature_names and key == "features" else _name_columns(key, array, origin.name)
        )
    table = NumpyFile(format, origin, list(arrays.values()), names, options)
    if table.is_read_whole:
        context.budget.reserve(prices.fortran_arrays(origin.name, source_bytes(table)))
    return table


def _is_own_shard(arrays: dict[str, StoredArray]) -> bool:
    """Whether an archive has the arrays that `NpzEncoder` writes."""
    if arrays.keys() - {"labels", "lengths"} != {"features", "indices", "columns"}:
        return False
    return arrays["features"].shape[1:] == arrays["columns"].shape


def _name_columns(key: str, array: StoredArray, file_name: str) -> list[str]:
    count = len(array.column_types(file_name))
    if array.dtype.names:
        return list(array.dtype.names)
    return [f"{key}_{index}" for index in range(count)] if len(array.shape) == 2 else [key]


def _list_arrays(
    archive: zipfile.ZipFile, file_name: str, wanted: str | None = None
) -> dict[str, StoredArray]:
    """Read the header of each array in an archive, or of each that the value of --sheet names."""
    members = {name.removesuffix(".npy"): archive.getinfo(name) for name in zip_members(archive)}
    keys = ColumnFinder(list(members), "array").all(flag("--sheet"), [wanted]) if wanted else members
    arrays = {}
    for key in keys:
        member = members[key]
        with archive.open(member) as file:
            arrays[key] = read_array_header(file, member.filename, member.file_size, file_name)
    return arrays


def _read_whole(archive: zipfile.ZipFile, array: StoredArray) -> NDArray[Any]:
    with archive.open(array.member or "") as file:
        whole: NDArray[Any] = np.lib.format.read_array(file, allow_pickle=False)
    return whole


class NpzEncoder(ShardEncoder):
    """Writes the arrays `features`, `labels`, `indices`, `columns` and `lengths`.

    The encoded rows are the features, then the labels, then the lengths of any padded columns. Labels are one
    matrix if they are numbers, and an array for each column if they are text.
    """

    extension = ".npz"
    may_refuse = True
    is_one_array = True

    def __init__(self, table: Table, options: OutputOptions, context: Context) -> None:
        layout = table.layout
        self._layout = layout
        self._coded_labels = set(table.label_classes)
        self._zip_method = zipfile.ZIP_DEFLATED if options.compression == "deflate" else zipfile.ZIP_STORED
        self._padded_names = layout.names(list(layout.lengths))
        self._features = [layout.columns[position] for position in layout.features]
        labels = [layout.columns[position] for position in layout.labels]
        are_labels_text = all(is_text(working_type(column.type)) for column in labels)
        self._numeric_labels = [] if are_labels_text else labels
        self._measure_columns(self._features + self._numeric_labels, table, context)
        self._unpadded = self._make_matrices({})
        self._check_dtype(options.dtypes()[0])
        self._longest_label = 1
        if table.byte_cap and labels and are_labels_text:
            self._longest_label = max(table.summarise(labels, _longest_text, context), default=1)

    def _measure_columns(self, columns: list[Column], table: Table, context: Context) -> None:
        """Find each column's width and nulls over the whole input, so that every file gets the same array type."""
        layout = self._layout
        for column in columns:
            check_numeric(column)
        # The columns are measured before padding, which adds no nulls but its own, and has a width for each file.
        before_padding = {column.name: column for column in table.columns}
        columns_to_measure = [
            column for column in columns if needs_measuring(column) and column.name in before_padding
        ]
        names = [column.name for column in columns_to_measure]
        chunk_needs = (
            table.summarise([before_padding[name] for name in names], slots_needed, context) if names else ()
        )
        self._slots = {name: Slots() for name in self._padded_names}
        self._slots |= measure(names, chunk_needs, self._padded_names)
        self._slots |= {name: Slots(has_nulls=True) for name in layout.names(layout.null_padded)}
        self.widths = {
            column.name: self._slots[column.name].width
            for column in columns_to_measure
            if is_vector(column.type) and column.name not in self._padded_names
        }
        self.widths |= {
            layout.columns[position].name: width for position, width in layout.least_widths.items()
        }

    def _make_matrices(self, padded_widths: dict[str, int]) -> tuple[Matrix, Matrix | None]:
        """Return the layout of the features, and that of the labels if they are numbers."""
        slots = self._slots | {
            name: replace(self._slots[name], width=width) for name, width in padded_widths.items()
        }
        labels = Matrix(self._numeric_labels, slots) if self._numeric_labels else None
        return Matrix(self._features, slots), labels

    def _matrices_for(self, lengths: list[pa.Array]) -> tuple[Matrix, Matrix | None]:
        """Return the layouts for rows whose padded columns have these lengths."""
        if not lengths:
            return self._unpadded
        widths = {
            name: max(pc.max(column_lengths).as_py(), self.widths.get(name, 0))
            for name, column_lengths in zip(self._padded_names, lengths, strict=True)
        }
        return self._make_matrices(widths)

    def _check_dtype(self, dtype: str | None) -> None:
        """Refuse an integer --dtype for features that have missing values."""
        if not dtype or "int" not in dtype:
            return
        with_nulls = [
            column.name for column in self._features if self._slots.get(column.name, Slots()).has_nulls
        ]
        if with_nulls:
            raise OutputError(
                f"an npz array of {dtype} can't hold the missing values of {listed(with_nulls)}; "
                f"use a float {flag('--dtype')}"
            )

    def encode(self, chunk: Chunk, row_ids: Ints, changes: Changes) -> list[pa.Array]:
        """Return the rows of the feature matrix, then those of the label matrix or the text labels, then the
        lengths.
        """
        values = chunk.values()
        self._count_missing(values, changes)
        lengths = [values[position] for position in self._layout.lengths.values()]
        feature_matrix, label_matrix = self._matrices_for(lengths)
        features = feature_matrix.encode([values[position] for position in self._layout.features], row_ids)
        labels = [values[position] for position in self._layout.labels]
        if label_matrix:
            return [features, label_matrix.encode(labels, row_ids), *lengths]
        for name, texts in zip(self._layout.names(self._layout.labels), labels, strict=True):
            would_be_lost = text.as_mask(pc.ends_with(texts, "\0").fill_null(True))
            if would_be_lost.any():
                raise OutputError(
                    f"column {quoted(name)}, row {row_ids[would_be_lost.argmax()]}: a NumPy text array can't hold a "
                    f"missing label, or one that ends in NUL; use {flag('--format parquet')}"
                )
        return [features, *labels, *lengths]

    def _count_missing(self, values: list[pa.Array], changes: Changes) -> None:
        """Count the nulls that become NaN. Those among coded labels were counted when they were coded."""
        for column, array in zip(self._layout.columns, values, strict=True):
            if array.null_count and column.name not in self._coded_labels:
                changes.count(Change.MISSING_NUMBER, column.name, array.null_count)

    def most_row_bytes(self, rows: list[pa.Array]) -> Ints:
        feature_matrix, label_matrix = self._unpadded
        size = _INDEX_BYTES + feature_matrix.row_bytes
        if label_matrix:
            size += label_matrix.row_bytes
        else:
            # NumPy pads each text to the longest, in UTF-32.
            size += 4 * self._longest_label * len(self._layout.labels)
        return np.full(len(rows[0]), size, np.int64)

    def most_overhead(self, cap: int) -> int:
        names = np.array(self._unpadded[0].names, np.str_)
        # Deflate stores what it can't shrink in blocks, each with a header.
        growth = cap // 1000 if self._zip_method == zipfile.ZIP_DEFLATED else 0
        return _ARCHIVE_BYTES + names.nbytes + growth

    def writer(self, context: Context | None = None) -> FileWriter:
        return AppendingWriter(b"")

    def part(self, rows: list[pa.Array], row_ids: Ints) -> Payload:
        """Return the whole file for these rows."""
        labels_end = len(rows) - len(self._layout.lengths)
        labels = rows[1:labels_end]
        lengths = rows[labels_end:]
        feature_matrix, label_matrix = self._matrices_for(lengths)
        arrays = {"features": feature_matrix.to_numpy(rows[0])}
        if label_matrix:
            numbers = label_matrix.to_numpy(labels[0])
            arrays["labels"] = numbers[..., 0] if label_matrix.is_flat else numbers
        elif labels:
            arrays["labels"] = _stack_columns(labels).astype(np.str_)
        arrays["indices"] = row_ids
        arrays["columns"] = np.array(feature_matrix.names, np.str_)
        if lengths:
            arrays["lengths"] = _stack_columns(lengths)
        return _write_archive(arrays, self._zip_method)


def _longest_text(columns: list[pa.Array]) -> int:
    return max(pc.max(pc.utf8_length(column)).as_py() or 1 for column in columns)


def _stack_columns(columns: list[pa.Array]) -> NDArray[Any]:
    """Return several columns as a matrix, or a single column as a flat array."""
    stacked = np.stack([column.to_numpy(zero_copy_only=False) for column in columns], axis=1)
    return stacked[:, 0] if len(columns) == 1 else stacked


def _write_archive(arrays: dict[str, NDArray[Any]], zip_method: int) -> Payload:
    sink = _NoCopySink()
    with zipfile.ZipFile(sink, "w") as archive:
        for key, array in arrays.items():
            # With no date, and with Unix as its system, the entry has the same bytes anywhere.
            entry = zipfile.ZipInfo(f"{key}.npy")
            entry.create_system = 3
            entry.compress_type = zip_method
            array = np.ascontiguousarray(array)
            with archive.open(entry, "w", force_zip64=True) as file:
                np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(array))
                file.write(array.ravel().view(np.uint8).data)
    return list(sink.pieces.values())


class _NoCopySink(io.RawIOBase):
    """A file that keeps the buffers that it is given. zipfile seeks back only to rewrite a header, at its old size."""

    def __init__(self) -> None:
        self.pieces: dict[int, bytes | memoryview] = {}  # by offset
        self._position = 0

    def write(self, data: Any) -> int:
        self.pieces[self._position] = data
        self._position += len(data)
        return len(data)

    def seek(self, position: int, whence: int = io.SEEK_SET) -> int:
        self._position = position + (self._position if whence == io.SEEK_CUR else 0)
        return self._position


class NpzDecoder(ShardDecoder):
    """Reads npz shards back. The stored rows are the schema's columns, and then the rows' numbers in the source."""

    has_row_ids = True

    def read_heading(self, file: io.BufferedIOBase) -> object:
        with zipfile.ZipFile(file) as archive:
            arrays = _list_arrays(archive, self.name)
            names = _read_whole(archive, arrays.pop("columns")).tolist()
        return names, [(key, array.dtype, array.shape) for key, array in arrays.items()]

    def read_pieces(self, file: io.BufferedIOBase, piece_bytes: int) -> Iterator[StoredRows]:
        """Yield the shard's rows, about `piece_bytes` at a time, reading all its arrays side by side."""
        with zipfile.ZipFile(file) as archive, ExitStack() as cleanup:
            arrays = _list_arrays(archive, self.name)
            del arrays["columns"]
            widths = self._find_widths(archive, arrays)
            open_members = {
                key: cleanup.enter_context(archive.open(array.member or "")) for key, array in arrays.items()
            }
            row_count = arrays["indices"].shape[0]
            rows_at_once = max(piece_bytes // sum(array.row_bytes for array in arrays.values()), 1)
            for start in range(0, row_count, rows_at_once):
                stop = min(start + rows_at_once, row_count)
                yield self._to_columns(
                    {key: arrays[key].read(open_members[key], start, stop) for key in arrays}, widths
                )

    def _find_widths(self, archive: zipfile.ZipFile, arrays: dict[str, StoredArray]) -> dict[str, int]:
        """Return how many places each list column takes. A padded one is as wide as the shard's longest list."""
        widths = dict(self.manifest.widths)
        if self.manifest.lengths:
            longest = (
                _read_whole(archive, arrays["lengths"]).reshape(-1, len(self.manifest.lengths)).max(axis=0)
            )
            for name, length in zip(self.manifest.lengths, longest.tolist(), strict=True):
                widths[name] = max(length, widths.get(name, 0))
        return widths

    def _to_columns(self, arrays: dict[str, NDArray[Any]], widths: dict[str, int]) -> StoredRows:
        """Cut the matrices of features and labels back into the schema's columns, followed by the rows' numbers."""
        row_count = len(arrays["indices"])
        columns = {}
        for position, name in enumerate(self.manifest.lengths.values()):
            columns[name] = pa.array(arrays["lengths"].reshape(row_count, -1)[:, position])
        for key, names in (("features", self.manifest.features), ("labels", self.manifest.labels)):
            start = 0
            window_steps = common_window(map(self.manifest.window_of, names))
            for position, name in enumerate(names):
                type = self.schema.field(name).type
                if window_steps:
                    by_step = arrays[key].reshape(row_count, window_steps, len(names))
                    columns[name] = _from_matrix(by_step[:, :, position], type, window_steps)
                    continue
                matrix = arrays[key].reshape(row_count, arrays[key].size // row_count)
                width = self.manifest.window_of(name) or widths.get(name)
                stop = start + (1 if width is None else width)
                columns[name] = _from_matrix(matrix[:, start:stop], type, width)
                start = stop
        return [*(columns[name] for name in self.schema.names), pa.array(arrays["indices"])]


def _from_matrix(block: np.ndarray, type: pa.DataType, width: int | None) -> pa.Array:
    """Turn the part of a matrix that holds one column into an Arrow array.

    `width` is None unless its values are lists.
    """
    storage_type = working_type(getattr(type, "storage_type", type))
    item_type = storage_type if width is None else storage_type.value_type
    flat = block.ravel().tolist() if block.dtype.kind == "U" else block.ravel()
    # Where the type has no NaN of its own, NaN stands for null.
    values = pa.array(flat, from_pandas=not pa.types.is_floating(item_type))
    values = pa.nulls(len(values)) if pa.types.is_null(item_type) else values.cast(item_type)
    if width is not None:
        bounds = pa.array(np.arange(len(block) + 1) * width)
        values = recast(pa.LargeListArray.from_arrays(bounds, values), storage_type)
    if isinstance(type, pa.FixedShapeTensorType):
        # The matrix has each tensor in row-major order, so undo the type's permutation of its axes.
        values = reorder_items(values, np.argsort(tensor_order(type).ravel()))
    if isinstance(type, pa.BaseExtensionType):
        return pa.ExtensionArray.from_storage(type, recast(values, type.storage_type))
    return values
