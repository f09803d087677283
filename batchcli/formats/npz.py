"""NumPy shards, which load with `allow_pickle=False`."""

import io
import zipfile
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from batchcli.core import text
from batchcli.core.arrays import Ints
from batchcli.core.arrow_types import is_text, working_type
from batchcli.core.changes import Changes
from batchcli.core.chunk import Chunk, Column
from batchcli.core.errors import OutputError
from batchcli.core.layout import Layout, Payload, Summarise
from batchcli.core.messages import listed, quoted
from batchcli.core.values.dtypes import is_vector
from batchcli.formats.output_options import OutputOptions
from batchcli.formats.typed.matrix import Matrix, Slots, check_numeric, measure, needs_measuring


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
        self._slots = measure(unsure, summarise, padded) if unsure else {}
        self._slots |= {name: Slots(has_nulls=True) for name in layout.names(layout.null_padded)}
        self.widths = {
            it.name: self._slots[it.name].width
            for it in unsure
            if is_vector(it.type) and it.name not in padded
        }
        self._columns = features, None if text_labels else labels
        self._unpadded = self._matrices({})
        self._check_dtype(options.dtypes()[0], features)

    def _matrices(self, widths: dict[str, int]) -> tuple[Matrix, Matrix | None]:
        slots = self._slots | {name: replace(self._slots[name], width=it) for name, it in widths.items()}
        features, labels = self._columns
        return Matrix(features, slots), None if labels is None else Matrix(labels, slots)

    def _matrices_for(self, lengths: list[pa.Array]) -> tuple[Matrix, Matrix | None]:
        padded = self._layout.names(list(self._layout.lengths))
        widths = {name: pc.max(it).as_py() for name, it in zip(padded, lengths, strict=True)}
        return self._matrices(widths) if widths else self._unpadded

    def _check_dtype(self, wanted: str | None, features: list[Column]) -> None:
        gaps = [it.name for it in features if self._slots.get(it.name, Slots()).has_nulls]
        if wanted and "int" in wanted and gaps:
            raise OutputError(
                f"an npz array of {wanted} can't hold the missing values of {listed(gaps)}; use a float --dtype"
            )

    def render(self, chunk: Chunk, row_ids: Ints, changes: Changes) -> list[pa.Array]:
        """The features, then the labels, then any lengths."""
        values = chunk.values()
        lengths = [values[at] for at in self._layout.lengths.values()]
        feature_matrix, label_matrix = self._matrices_for(lengths)
        features = feature_matrix.render([values[at] for at in self._layout.features], row_ids)
        labels = [values[at] for at in self._layout.labels]
        if label_matrix:
            return [features, label_matrix.render(labels, row_ids), *lengths]
        for name, words in zip(self._layout.names(self._layout.labels), labels, strict=True):
            lost = text.as_mask(pc.ends_with(words, "\0").fill_null(True))
            if lost.any():
                raise OutputError(
                    f"column {quoted(name)}, row {row_ids[lost.argmax()]}: a NumPy text array can't hold a missing "
                    "label, or one that ends in NUL; use --format parquet"
                )
        return [features, *labels, *lengths]

    def encode(self, rows: list[pa.Array], row_ids: Ints) -> Payload:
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
