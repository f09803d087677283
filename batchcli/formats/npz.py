"""NumPy archives. As shards, they load with `allow_pickle=False`."""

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
from batchcli.core import text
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
from batchcli.core.column import Column
from batchcli.core.column_finder import ColumnFinder
from batchcli.core.context import Context
from batchcli.core.errors import InputError, OutputError
from batchcli.core.messages import flag, listed, quoted
from batchcli.core.notes import Change, Changes
from batchcli.core.passes import source_bytes
from batchcli.core.table import Table
from batchcli.formats.input_options import InputOptions
from batchcli.formats.npy import NumpyFile, StoredArray, read_array_header, reading_arrays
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
    """Each array gives a column, or with two dimensions, the columns NAME_0, NAME_1, ..."""
    feature_names = []
    with reading_arrays(origin), origin.open() as file, zipfile.ZipFile(file) as archive:
        arrays = _members(archive, origin.name, options.sheet)
        # One of our own shards names its features, and its row numbers are not data.
        if (
            arrays.keys() - {"labels", "lengths"} == {"features", "indices", "columns"}
            and arrays["features"].shape[1:] == arrays["columns"].shape
        ):
            feature_names = list(map(str, _read_whole(archive, arrays.pop("columns"))))
            del arrays["indices"]
    if len({it.shape[:1] for it in arrays.values()}) != 1:
        shapes = ", ".join(f"{quoted(name)} {array.shape}" for name, array in list(arrays.items())[:8])
        raise InputError(
            f"{origin.name}: its arrays differ in length ({shapes}); choose some with {flag('--sheet A,B')}"
        )
    names = list[str]()
    for name, array in arrays.items():
        count = len(array.no_columns(origin.name))
        numbered = [f"{name}_{nth}" for nth in range(count)] if len(array.shape) == 2 else [name]
        names += feature_names if feature_names and name == "features" else array.dtype.names or numbered
    table = NumpyFile(format, origin, list(arrays.values()), names, options)
    if table.is_read_whole:
        what = f"{origin.name}, whose arrays are in Fortran order and must be read whole,"
        context.budget.hold_once(
            "array", 3 * source_bytes(table), what, "save them with np.ascontiguousarray"
        )
    return table


def _read_whole(archive: zipfile.ZipFile, array: StoredArray) -> NDArray[Any]:
    with archive.open(array.member or "") as member:
        whole: NDArray[Any] = np.lib.format.read_array(member, allow_pickle=False)
    return whole


def _members(archive: zipfile.ZipFile, name: str, wanted: str | None = None) -> dict[str, StoredArray]:
    members = {it.removesuffix(".npy"): archive.getinfo(it) for it in zip_members(archive)}
    arrays = {}
    for key in ColumnFinder(list(members), "array").all(flag("--sheet"), [wanted]) if wanted else members:
        with archive.open(members[key]) as member:
            arrays[key] = read_array_header(member, members[key].filename, members[key].file_size, name)
    return arrays


class NpzEncoder(ShardEncoder):
    extension = ".npz"
    may_refuse = is_one_array = True

    def __init__(self, table: Table, options: OutputOptions, context: Context) -> None:
        self._layout = layout = table.layout
        self._coded_labels = set(table.label_classes)
        self._method = zipfile.ZIP_DEFLATED if options.compression == "deflate" else zipfile.ZIP_STORED
        features, labels = ([layout.columns[at] for at in it] for it in (layout.features, layout.labels))
        text_labels = all(is_text(working_type(column.type)) for column in labels)
        numeric = features if text_labels else features + labels
        for column in numeric:
            check_numeric(column)
        # Every shard gets the same array type, so it is decided over the whole input.
        unsure = list(filter(needs_measuring, numeric))
        padded = layout.names(list(layout.lengths))
        # Padding adds no nulls but its own, and its widths are each shard's.
        unpadded = {it.name: it for it in table.columns}
        unsure = [column for column in unsure if column.name in unpadded]
        summaries = (
            table.summarise([unpadded[it.name] for it in unsure], slots_needed, context) if unsure else ()
        )
        self._slots = {name: Slots() for name in padded} | measure(
            [it.name for it in unsure], summaries, padded
        )
        self._slots |= {name: Slots(has_nulls=True) for name in layout.names(layout.null_padded)}
        self.widths = {
            it.name: self._slots[it.name].width
            for it in unsure
            if is_vector(it.type) and it.name not in padded
        }
        self.widths |= {
            layout.columns[position].name: width for position, width in layout.least_widths.items()
        }
        self._columns = features, None if text_labels else labels
        self._unpadded = self._matrices({})
        self._check_dtype(options.dtypes()[0], features)
        self._longest_label = 1
        if table.byte_cap and labels and text_labels:
            self._longest_label = max(table.summarise(labels, _longest_text, context), default=1)

    def _matrices(self, widths: dict[str, int]) -> tuple[Matrix, Matrix | None]:
        slots = self._slots | {name: replace(self._slots[name], width=it) for name, it in widths.items()}
        features, labels = self._columns
        return Matrix(features, slots), None if labels is None else Matrix(labels, slots)

    def _matrices_for(self, lengths: list[pa.Array]) -> tuple[Matrix, Matrix | None]:
        padded = self._layout.names(list(self._layout.lengths))
        widths = {
            name: max(pc.max(values).as_py(), self.widths.get(name, 0))
            for name, values in zip(padded, lengths, strict=True)
        }
        return self._matrices(widths) if widths else self._unpadded

    def _check_dtype(self, wanted: str | None, features: list[Column]) -> None:
        gaps = [it.name for it in features if self._slots.get(it.name, Slots()).has_nulls]
        if wanted and "int" in wanted and gaps:
            raise OutputError(
                f"an npz array of {wanted} can't hold the missing values of {listed(gaps)}; "
                f"use a float {flag('--dtype')}"
            )

    def encode(self, chunk: Chunk, row_ids: Ints, changes: Changes) -> list[pa.Array]:
        """The features, then the labels, then any lengths."""
        values = chunk.values()
        self._count_missing(values, changes)
        lengths = [values[at] for at in self._layout.lengths.values()]
        feature_matrix, label_matrix = self._matrices_for(lengths)
        features = feature_matrix.encode([values[at] for at in self._layout.features], row_ids)
        labels = [values[at] for at in self._layout.labels]
        if label_matrix:
            return [features, label_matrix.encode(labels, row_ids), *lengths]
        for name, words in zip(self._layout.names(self._layout.labels), labels, strict=True):
            lost = text.as_mask(pc.ends_with(words, "\0").fill_null(True))
            if lost.any():
                raise OutputError(
                    f"column {quoted(name)}, row {row_ids[lost.argmax()]}: a NumPy text array can't hold a missing "
                    f"label, or one that ends in NUL; use {flag('--format parquet')}"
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
        growth = cap // 1000 if self._method == zipfile.ZIP_DEFLATED else 0
        return _ARCHIVE_BYTES + names.nbytes + growth

    def writer(self, context: Context | None = None) -> FileWriter:
        return AppendingWriter(b"")

    def part(self, rows: list[pa.Array], row_ids: Ints) -> Payload:
        """The whole file."""
        first_length = len(rows) - len(self._layout.lengths)
        feature_matrix, label_matrix = self._matrices_for(rows[first_length:])
        members = {"features": feature_matrix.gathered(rows[0])}
        if label_matrix:
            labels = label_matrix.gathered(rows[1])
            members["labels"] = labels[:, 0] if label_matrix.is_flat else labels
        elif self._layout.labels:
            members["labels"] = _side_by_side(rows[1:first_length]).astype(np.str_)
        members |= {"indices": row_ids, "columns": np.array(feature_matrix.names, np.str_)}
        if self._layout.lengths:
            members["lengths"] = _side_by_side(rows[first_length:])
        sink = _Uncopied()
        with zipfile.ZipFile(sink, "w") as archive:
            for name, array in members.items():
                # Without a date and with one system's mark, the bytes are the same anywhere.
                entry = zipfile.ZipInfo(f"{name}.npy")
                entry.create_system, entry.compress_type = 3, self._method
                with archive.open(entry, "w", force_zip64=True) as member:
                    array = np.ascontiguousarray(array)
                    np.lib.format.write_array_header_1_0(
                        member, np.lib.format.header_data_from_array_1_0(array)
                    )
                    member.write(array.ravel().view(np.uint8).data)
        return list(sink.pieces.values())


class _Uncopied(io.RawIOBase):
    """A file that keeps what it is given. zipfile goes back only to write a header again, at its old size."""

    def __init__(self) -> None:
        self.pieces: dict[int, bytes | memoryview] = {}
        self._position = 0

    def write(self, data: Any) -> int:
        self.pieces[self._position] = data
        self._position += len(data)
        return len(data)

    def seek(self, position: int, whence: int = io.SEEK_SET) -> int:
        self._position = position + (self._position if whence == io.SEEK_CUR else 0)
        return self._position


def _longest_text(columns: list[pa.Array]) -> int:
    return max(pc.max(pc.utf8_length(column)).as_py() or 1 for column in columns)


def _side_by_side(columns: list[pa.Array]) -> NDArray[Any]:
    """Flat with one column."""
    stacked = np.stack([it.to_numpy(zero_copy_only=False) for it in columns], axis=1)
    return stacked[:, 0] if len(columns) == 1 else stacked


class NpzDecoder(ShardDecoder):
    """Its stored rows are the columns of the schema, and then the rows' numbers in the source."""

    has_row_ids = True

    def read_heading(self, file: io.BufferedIOBase) -> object:
        with zipfile.ZipFile(file) as archive:
            arrays = _members(archive, self.name)
            names = _read_whole(archive, arrays.pop("columns")).tolist()
        return names, [(key, array.dtype, array.shape) for key, array in arrays.items()]

    def read_pieces(self, file: io.BufferedIOBase, piece_bytes: int) -> Iterator[StoredRows]:
        with zipfile.ZipFile(file) as archive, ExitStack() as cleanup:
            arrays = _members(archive, self.name)
            del arrays["columns"]
            widths = self._find_widths(archive, arrays)
            members = {
                key: cleanup.enter_context(archive.open(array.member or "")) for key, array in arrays.items()
            }
            count = arrays["indices"].shape[0]
            step = max(piece_bytes // sum(array.row_bytes for array in arrays.values()), 1)
            for start in range(0, count, step):
                stop = min(start + step, count)
                yield self._to_columns(
                    {key: arrays[key].read(members[key], start, stop) for key in arrays}, widths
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
        count = len(arrays["indices"])
        columns = {}
        for position, name in enumerate(self.manifest.lengths.values()):
            columns[name] = pa.array(arrays["lengths"].reshape(count, -1)[:, position])
        for key, names in (("features", self.manifest.features), ("labels", self.manifest.labels)):
            start = 0
            for name in names:
                matrix = arrays[key].reshape(count, arrays[key].size // count)
                stop = start + widths.get(name, 1)
                columns[name] = _from_matrix(
                    matrix[:, start:stop], self.schema.field(name).type, widths.get(name)
                )
                start = stop
        return [*(columns[name] for name in self.schema.names), pa.array(arrays["indices"])]


def _from_matrix(block: np.ndarray, type: pa.DataType, width: int | None) -> pa.Array:
    """NaN was null, wherever the type has no NaN of its own."""
    stored = working_type(getattr(type, "storage_type", type))
    item = stored.value_type if width is not None else stored
    values = pa.array(
        block.ravel().tolist() if block.dtype.kind == "U" else block.ravel(),
        from_pandas=not pa.types.is_floating(item),
    )
    values = pa.nulls(len(values)) if pa.types.is_null(item) else values.cast(item)
    if width is not None:
        values = recast(
            pa.LargeListArray.from_arrays(pa.array(np.arange(len(block) + 1) * width), values), stored
        )
    if isinstance(type, pa.FixedShapeTensorType):
        values = reorder_items(values, np.argsort(tensor_order(type).ravel()))
    return (
        pa.ExtensionArray.from_storage(type, recast(values, type.storage_type))
        if isinstance(type, pa.BaseExtensionType)
        else values
    )
