"""NumPy shards, which load with `allow_pickle=False`."""

import io
import zipfile
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from batchcli import text
from batchcli.errors import OutputError
from batchcli.options import OutputOptions
from batchcli.read.arrow_types import is_text, working_type
from batchcli.read.chunk import Chunk
from batchcli.report import quoted
from batchcli.write.changes import Changes
from batchcli.write.layout import Layout, Payload, ReadValues
from batchcli.write.matrix import Matrix, check_numeric, is_vector, measure, needs_measuring


class NpzShards:
    extension = ".npz"

    def __init__(self, layout: Layout, options: OutputOptions, read_values: ReadValues) -> None:
        self._layout = layout
        self._method = zipfile.ZIP_DEFLATED if options.compression == "deflate" else zipfile.ZIP_STORED
        features, labels = ([layout.columns[at] for at in it] for it in (layout.features, layout.labels))
        text_labels = all(is_text(working_type(column.type)) for column in labels)
        numeric = features if text_labels else features + labels
        for column in numeric:
            check_numeric(column)
        # Every shard gets the same array type, so it is decided over the whole input.
        unsure = list(filter(needs_measuring, numeric))
        extents = measure(unsure, read_values(unsure)) if unsure else {}
        self.widths = {it.name: extents[it.name].width for it in unsure if is_vector(it.type)}
        self._features = Matrix(features, extents)
        self._labels = None if text_labels else Matrix(labels, extents)

    def render(self, chunk: Chunk, numbers: text.Ints, changes: Changes) -> list[pa.Array]:
        values = chunk.values()
        features = self._features.render([values[at] for at in self._layout.features], numbers)
        labels = [values[at] for at in self._layout.labels]
        if self._labels:
            return [features, self._labels.render(labels, numbers)]
        for name, words in zip(self._layout.names(self._layout.labels), labels, strict=True):
            lost = text.as_mask(pc.ends_with(words, "\0").fill_null(True))
            if lost.any():
                raise OutputError(
                    f"column {quoted(name)}, row {numbers[lost.argmax()]}: a NumPy text array can't hold a missing "
                    "label, or one that ends in NUL; use --format parquet"
                )
        return [features, *labels]

    def encode(self, rows: list[pa.Array], numbers: text.Ints) -> Payload:
        members = {"features": self._features.gathered(rows[0])}
        if self._layout.labels:
            members["labels"] = self._gathered_labels(rows[1:])
        members |= {"indices": numbers, "columns": np.array(self._features.names, np.str_)}
        sink = io.BytesIO()
        with zipfile.ZipFile(sink, "w") as archive:
            for name, array in members.items():
                # Without a date and with one system's mark, the bytes are the same anywhere.
                entry = zipfile.ZipInfo(f"{name}.npy")
                entry.create_system, entry.compress_type = 3, self._method
                with archive.open(entry, "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array, allow_pickle=False)
        return [sink.getbuffer()]

    def _gathered_labels(self, rows: list[pa.Array]) -> NDArray[Any]:
        if self._labels:
            numbers = self._labels.gathered(rows[0])
            return numbers[:, 0] if self._labels.is_flat else numbers
        words = np.stack([it.to_numpy(zero_copy_only=False) for it in rows], axis=1).astype(np.str_)
        return words[:, 0] if len(rows) == 1 else words
