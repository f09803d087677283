"""Reads shards back: checked against their manifest, and with its types."""

import hashlib
import io
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import pyarrow as pa

from batchcli.core import text
from batchcli.core.arrow_types import (
    is_text,
    recast,
    reordered,
    tensor_order,
    working_type,
)
from batchcli.core.cells.decoder import TextDecoder
from batchcli.core.cells.kinds import NO_KIND, Notation, classify
from batchcli.core.chunk import chunk_bytes
from batchcli.core.errors import InputError
from batchcli.core.messages import reason
from batchcli.core.urls import is_url, joined, shown
from batchcli.formats.delimited.formulas import is_escapable, unescape
from batchcli.formats.delimited.parse import parse_cells
from batchcli.formats.fast.own_records import from_records
from batchcli.formats.npy import read_npz
from batchcli.formats.text.from_text import from_cells
from batchcli.formats.text.records import Records
from batchcli.formats.text.shards import DIALECTS, UNREADABLE, shard_lines, shard_table
from batchcli.runtime.storage import files
from batchcli.runtime.storage.origin import reading
from batchcli.shards.manifest import ShardRecord, load_manifest, shard_place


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
        if self._format in DIALECTS:
            return [self.values(self.stored(shards), range(len(self.schema)))]
        return [piece[: len(self.schema)] for shard in shards for piece in self._pieces(shard)]

    def stored(self, shards: Sequence[ShardRecord]) -> list[pa.Array]:
        """The shards' rows, decoded only so far that they can be sliced and reordered.

        Text shards give one array of lines. Others give their columns, and npz its row numbers after them.
        """
        if self._format in DIALECTS:
            contents = list(map(self.checked_bytes, shards))
            with self.decoding():
                return [shard_lines(contents, [it.rows for it in shards], self.manifest, self._name)]
        pieces = [piece for shard in shards for piece in self._pieces(shard)]
        types = [*map(working_type, self.schema.types), pa.int64()]
        with self.decoding():
            return [
                text.combined([recast(it, type) for it in arrays])
                for arrays, type in zip(zip(*pieces, strict=True), types, strict=False)
            ]

    def values(self, stored: Sequence[pa.Array], positions: Sequence[int]) -> list[pa.Array]:
        """Some columns of what `stored` gave, in their working types."""
        if self._format not in DIALECTS:
            return [stored[at] for at in positions]
        with self.decoding():
            if self._format == "jsonl":
                return from_records(stored[0], self.schema, positions)
            records = Records(stored[0], np.zeros(len(stored[0]), np.int64))
            cells = parse_cells(records, DIALECTS[self._format], len(self.schema))
            return [self.cell_values(cells[at], self.schema[at]) for at in positions]

    def cell_values(self, cells: pa.Array, field: pa.Field) -> pa.Array:
        """One column of a CSV or TSV shard, in its working type."""
        type = working_type(field.type)
        if self.manifest.options.get("escape_formulas") and is_escapable(type):
            cells = unescape(cells)
        if field.name in self.manifest.as_typed and not is_text(type):
            kinds = NO_KIND | int(np.bitwise_or.reduce(classify(cells, Notation())))
            return TextDecoder(kinds, Notation()).values(cells, type)
        return from_cells(cells, type)

    @contextmanager
    def decoding(self) -> Iterator[None]:
        """Around work on shards. Where their checksums are right, a library's error is the manifest's fault."""
        try:
            yield
        except InputError:
            raise
        except (*UNREADABLE, TypeError, IndexError, AttributeError, RecursionError) as error:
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

    def _pieces(self, shard: ShardRecord) -> list[list[pa.Array]]:
        data = self.checked_bytes(shard)
        with self.decoding():
            if self._format == "npz":
                pieces = [self._from_npz(data)]
            else:
                table = shard_table(data, self._format).select(self.schema.names)
                pieces = [batch.columns for batch in table.to_batches()]
            if sum(len(piece[0]) for piece in pieces) != shard.rows:
                raise ValueError(f"{shard.path} has other rows than it lists")
            return pieces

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
        return [*(arrays[name] for name in self.schema.names), pa.array(stored["indices"])]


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
