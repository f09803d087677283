"""Reads shards back: checked against their manifest, and with its types."""

import hashlib
import io
import os
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from batchcli import text
from batchcli.errors import InputError
from batchcli.manifest import ShardRecord, load_manifest, shard_place
from batchcli.read.arrow_types import (
    is_text,
    recast,
    reordered,
    tensor_order,
    working_type,
)
from batchcli.read.cells.kinds import NO_KIND, Notation, classify
from batchcli.read.cells.spelling import Spelling
from batchcli.read.chunk import chunk_bytes
from batchcli.read.delimited.parse import parse_cells
from batchcli.read.delimited.records import Records
from batchcli.read.origin import reading
from batchcli.read.shards.contents import DIALECTS, UNREADABLE, shard_contents, shard_table
from batchcli.read.shards.formulas import is_escapable, unescape
from batchcli.read.shards.from_text import from_cells, from_json, parse_json
from batchcli.read.typed.numpy_files import read_npz
from batchcli.report import reason
from batchcli.storage import files
from batchcli.urls import is_url, joined, shown


class ShardReader:
    def __init__(self, folder: str) -> None:
        self._name, self._folder = shown(folder), files.absolute(folder)
        self.manifest = load_manifest(folder)
        self.schema = pa.schema(self.manifest.schema)
        self._format = self.manifest.options["format"]

    def groups(self, shards: Iterable[ShardRecord]) -> Iterator[list[ShardRecord]]:
        """Small shards are decoded together."""
        group, size = list[ShardRecord](), 0
        for shard in shards:
            group.append(shard)
            if (size := size + shard.bytes) >= chunk_bytes(len(self.schema)):
                yield group
                group, size = [], 0
        if group:
            yield group

    def read(self, shards: Sequence[ShardRecord]) -> list[list[pa.Array]]:
        """The shards' rows in order, in pieces. Each piece has an array for each column of `schema`."""
        contents = list(map(self.checked_bytes, shards))
        try:
            if self._format in DIALECTS:
                lines = text.combined([shard_contents(it, self.manifest).rows for it in contents]).view(
                    text.TEXT
                )
                lines.validate(full=True)
                return [self._from_jsonl(lines) if self._format == "jsonl" else self._from_delimited(lines)]
            if self._format == "npz":
                return list(map(self._from_npz, contents))
            return [
                batch.columns
                for it in contents
                for batch in shard_table(it, self._format).select(self.schema.names).to_batches()
            ]
        except (*UNREADABLE, TypeError, IndexError) as error:
            raise InputError(
                f"{self._name}: its shards do not match its manifest's schema ({reason(error)})"
            ) from error

    def checked_bytes(self, shard: ShardRecord) -> bytes:
        place, path = shard_place(self._folder, shard), joined(self._name, shard.path)
        with reading(path):
            # One byte more shows a longer file, and a local one may be a pipe or a device.
            is_readable = is_url(place) or os.stat(place).st_size == shard.bytes > 0
            data = files.read(place, 0, shard.bytes + 1) if is_readable else b""
        if hashlib.sha256(data).hexdigest() != shard.sha256:
            raise InputError(f"{path}: the shard differs from what the manifest lists; see 'batchcli verify'")
        return data

    def _from_delimited(self, lines: pa.Array) -> list[pa.Array]:
        records = Records(lines, np.zeros(len(lines), np.int64))
        arrays = []
        for cells, field in zip(
            parse_cells(records, DIALECTS[self._format], len(self.schema)), self.schema, strict=True
        ):
            type = working_type(field.type)
            if self.manifest.options.get("escape_formulas") and is_escapable(type):
                cells = unescape(cells)
            if field.name in self.manifest.as_typed and not is_text(type):
                kinds = NO_KIND | int(np.bitwise_or.reduce(classify(cells, Notation())))
                arrays.append(Spelling(kinds, Notation()).values(cells, type))
            else:
                arrays.append(from_cells(cells, type))
        return arrays

    def _from_jsonl(self, lines: pa.Array) -> list[pa.Array]:
        records = list(map(parse_json, lines.to_pylist()))
        return [
            from_json([it[field.name] for it in records], working_type(field.type)) for field in self.schema
        ]

    def _from_npz(self, data: bytes) -> list[pa.Array]:
        stored, arrays = read_npz(io.BytesIO(data), self._name), {}
        widths, count = dict(self.manifest.widths), len(stored["indices"])
        for nth, (name, own_lengths) in enumerate(self.manifest.lengths.items()):
            lengths = stored["lengths"].reshape(count, -1)[:, nth]
            widths[name], arrays[own_lengths] = int(lengths.max()), pa.array(lengths)
        for key, names in (("features", self.manifest.features), ("labels", self.manifest.labels)):
            start = 0
            for name in names:
                type, width = self.schema.field(name).type, widths.get(name)
                block = stored[key].reshape(count, stored[key].size // count)[
                    :, start : start + (1 if width is None else width)
                ]
                arrays[name] = _from_matrix(block, type, width)
                start += block.shape[1]
        return [arrays[name] for name in self.schema.names]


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
        values = reordered(values, np.argsort(tensor_order(type).ravel()))
    return (
        pa.ExtensionArray.from_storage(type, recast(values, type.storage_type))
        if isinstance(type, pa.BaseExtensionType)
        else values
    )
