"""NumPy shards, which load with `allow_pickle=False`."""

import io
import zipfile
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from batchcli import text
from batchcli.errors import OutputError
from batchcli.options.output import OutputOptions
from batchcli.read.arrow_types import is_text, working_type
from batchcli.read.chunk import Chunk, Column
from batchcli.report import listed, quoted
from batchcli.write.changes import Changes
from batchcli.write.dtypes import is_vector
from batchcli.write.layout import Layout, Payload, Summarise
from batchcli.write.matrix import Extent, Matrix, check_numeric, measure, needs_measuring


class NpzShards:
    extension = ".npz"

    def __init__(self, layout: Layout, options: OutputOptions, summarise: Summarise) -> None:
        self._layout = layout
        self._method = zipfile.ZIP_DEFLATED if options.compression == "deflate" else zipfile.ZIP_STORED
        features, labels = ([layout.columns[at] for at in it] for it in (layout.features, layout.labels))
        text_labels = all(is_text(working_type(column.type)) for column in labels)
        numeric = features if text_labels else features + labels
        for column in numeric:
            check_numeric(column)
        # Every shard gets the same array type, so it is decided over the whole input.
        unsure = list(filter(needs_measuring, numeric))
        padded = layout.names(list(layout.lengths))
        self._extents = measure(unsure, summarise, padded) if unsure else {}
        self._extents |= {name: Extent(has_nulls=True) for name in layout.names(layout.null_padded)}
        self.widths = {
            it.name: self._extents[it.name].width
            for it in unsure
            if is_vector(it.type) and it.name not in padded
        }
        self._columns = features, None if text_labels else labels
        self._unpadded = self._matrices({})
        self._check_dtype(options.dtypes()[0], features)

    def _matrices(self, widths: dict[str, int]) -> tuple[Matrix, Matrix | None]:
        extents = self._extents | {
            name: replace(self._extents[name], width=it) for name, it in widths.items()
        }
        features, labels = self._columns
        return Matrix(features, extents), None if labels is None else Matrix(labels, extents)

    def _matrices_for(self, lengths: list[pa.Array]) -> tuple[Matrix, Matrix | None]:
        padded = self._layout.names(list(self._layout.lengths))
        widths = {name: pc.max(it).as_py() for name, it in zip(padded, lengths, strict=True)}
        return self._matrices(widths) if widths else self._unpadded

    def _check_dtype(self, wanted: str | None, features: list[Column]) -> None:
        gaps = [it.name for it in features if self._extents.get(it.name, Extent()).has_nulls]
        if wanted and "int" in wanted and gaps:
            raise OutputError(
                f"an npz array of {wanted} can't hold the missing values of {listed(gaps)}; use a float --dtype"
            )

    def render(self, chunk: Chunk, numbers: text.Ints, changes: Changes) -> list[pa.Array]:
        """The features, then the labels, then any lengths."""
        values = chunk.values()
        lengths = [values[at] for at in self._layout.lengths.values()]
        feature_matrix, label_matrix = self._matrices_for(lengths)
        features = feature_matrix.render([values[at] for at in self._layout.features], numbers)
        labels = [values[at] for at in self._layout.labels]
        if label_matrix:
            return [features, label_matrix.render(labels, numbers), *lengths]
        for name, words in zip(self._layout.names(self._layout.labels), labels, strict=True):
            lost = text.as_mask(pc.ends_with(words, "\0").fill_null(True))
            if lost.any():
                raise OutputError(
                    f"column {quoted(name)}, row {numbers[lost.argmax()]}: a NumPy text array can't hold a missing "
                    "label, or one that ends in NUL; use --format parquet"
                )
        return [features, *labels, *lengths]

    def encode(self, rows: list[pa.Array], numbers: text.Ints) -> Payload:
        first_length = len(rows) - len(self._layout.lengths)
        feature_matrix, label_matrix = self._matrices_for(rows[first_length:])
        members = {"features": feature_matrix.gathered(rows[0])}
        if label_matrix:
            labels = label_matrix.gathered(rows[1])
            members["labels"] = labels[:, 0] if label_matrix.is_flat else labels
        elif self._layout.labels:
            members["labels"] = _side_by_side(rows[1:first_length]).astype(np.str_)
        members |= {"indices": numbers, "columns": np.array(feature_matrix.names, np.str_)}
        if self._layout.lengths:
            members["lengths"] = _side_by_side(rows[first_length:])
        sink = io.BytesIO()
        with zipfile.ZipFile(sink, "w") as archive:
            for name, array in members.items():
                # Without a date and with one system's mark, the bytes are the same anywhere.
                entry = zipfile.ZipInfo(f"{name}.npy")
                entry.create_system, entry.compress_type = 3, self._method
                with archive.open(entry, "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array, allow_pickle=False)
        return [sink.getvalue()]


def _side_by_side(columns: list[pa.Array]) -> NDArray[Any]:
    """Flat with one column."""
    stacked = np.stack([it.to_numpy(zero_copy_only=False) for it in columns], axis=1)
    return stacked[:, 0] if len(columns) == 1 else stacked
