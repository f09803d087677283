"""Reads one of our own shard folders as a table: whole, checked, and with its manifest's types."""

import hashlib
import io
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from batchcli import text
from batchcli.errors import InputError
from batchcli.executors import Workers
from batchcli.manifest import ShardRecord, load_manifest, shard_file
from batchcli.options.input import InputOptions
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
from batchcli.read.inputs import level_prefix
from batchcli.read.origin import reading
from batchcli.read.part import Note
from batchcli.read.shards.contents import DIALECTS, UNREADABLE, shard_contents, shard_table
from batchcli.read.shards.formulas import is_escapable, unescape
from batchcli.read.shards.from_text import from_cells, from_json, parse_json
from batchcli.read.typed.columnar import ColumnarFile
from batchcli.read.typed.numpy_files import read_npz
from batchcli.report import Reporter, counted, listed, reason


class ShardFolderInput(ColumnarFile):
    def __init__(self, folder: str, path: str, options: InputOptions) -> None:
        """`path` is the folder itself, or one of its splits, epochs or ranks."""
        self._folder = Path(folder)
        whole, prefix = load_manifest(self._folder), level_prefix(folder, path)
        self._manifest = replace(whole, shards=[it for it in whole.shards if it.path.startswith(prefix)])
        super().__init__(path, pa.schema(self._manifest.schema), self._manifest.rows, options)
        self.format = self._manifest.options["format"]
        self._workers = Workers()

    def scan(self, workers: Workers, reporter: Reporter) -> None:
        self._workers = workers
        if (epochs := len({shard.epoch for shard in self._manifest.shards})) > 1:
            self.notes.append(
                Note(
                    f"it holds {counted(epochs, 'epoch')}, so its rows repeat; name one epoch's folder to avoid that"
                )
            )
        if len(splits := dict.fromkeys(shard.split for shard in self._manifest.shards)) > 1:
            self.notes.append(
                Note(
                    f"the splits {listed(splits)} are read as one table; name one split's folder to avoid that"
                )
            )
        super().scan(workers, reporter)

    def batches(self, positions: Sequence[int]) -> Iterator[pa.RecordBatch]:
        names = [self.schema[at].name for at in positions]
        for columns in self._workers.map(self._read, self._groups()):
            for arrays in columns:
                yield pa.RecordBatch.from_arrays([arrays[at] for at in positions], names)

    def _groups(self) -> Iterator[list[ShardRecord]]:
        """Small shards are decoded together."""
        group, size = list[ShardRecord](), 0
        for shard in self._manifest.shards:
            group.append(shard)
            if (size := size + shard.bytes) >= chunk_bytes(len(self.schema)):
                yield group
                group, size = [], 0
        if group:
            yield group

    def _read(self, shards: list[ShardRecord]) -> list[list[pa.Array]]:
        contents = list(map(self._checked_bytes, shards))
        try:
            if self.format in DIALECTS:
                lines = text.combined([shard_contents(it, self._manifest).rows for it in contents]).view(
                    text.TEXT
                )
                lines.validate(full=True)
                return [self._from_jsonl(lines) if self.format == "jsonl" else self._from_delimited(lines)]
            if self.format == "npz":
                return list(map(self._from_npz, contents))
            return [
                batch.columns
                for it in contents
                for batch in shard_table(it, self.format).select(self.schema.names).to_batches()
            ]
        except (*UNREADABLE, TypeError, IndexError) as error:
            raise InputError(
                f"{self.name}: its shards do not match its manifest's schema ({reason(error)})"
            ) from error

    def _checked_bytes(self, shard: ShardRecord) -> bytes:
        path = shard_file(self._folder, shard)
        with reading(str(path)):
            data = path.read_bytes() if path.stat().st_size == shard.bytes else b""
        if hashlib.sha256(data).hexdigest() != shard.sha256:
            raise InputError(f"{path}: the shard differs from what the manifest lists; see 'batchcli verify'")
        return data

    def _from_delimited(self, lines: pa.Array) -> list[pa.Array]:
        records = Records(lines, np.zeros(len(lines), np.int64))
        arrays = []
        for cells, field in zip(
            parse_cells(records, DIALECTS[self.format], len(self.schema)), self.schema, strict=True
        ):
            type = working_type(field.type)
            if self._manifest.options.get("escape_formulas") and is_escapable(type):
                cells = unescape(cells)
            if field.name in self._manifest.as_typed and not is_text(type):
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
        stored, arrays = read_npz(io.BytesIO(data), self.name), {}
        widths, count = dict(self._manifest.widths), len(stored["indices"])
        for nth, (name, own_lengths) in enumerate(self._manifest.lengths.items()):
            lengths = stored["lengths"].reshape(count, -1)[:, nth]
            widths[name], arrays[own_lengths] = int(lengths.max()), pa.array(lengths)
        for key, names in (("features", self._manifest.features), ("labels", self._manifest.labels)):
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
