"""Gives shards back the columns that only the names of their folders hold."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from batchcli.core import text
from batchcli.core.chunk import Cells, Chunk
from batchcli.core.plan import Batches
from batchcli.formats.shard import Replayer, ShardContents, ShardDecoder, Shards
from batchcli.formats.text.from_text import from_cells
from batchcli.shards.manifest import Manifest, ShardRecord


def without_partitions(manifest: Manifest) -> Manifest:
    """What the shards themselves hold."""
    gone = manifest.in_folder_names
    return replace(
        manifest,
        schema=[it for it in manifest.schema if it.name not in gone],
        features=[it for it in manifest.features if it not in gone],
        labels=[it for it in manifest.labels if it not in gone],
    )


class PartitionedDecoder(ShardDecoder):
    """What is stored ends with those columns, which `added` makes."""

    def __init__(self, manifest: Manifest, inner: ShardDecoder) -> None:
        super().__init__(manifest, inner.name, inner.tuning)
        self._inner, self._keys = inner, manifest.partition_columns
        self._added = [it for it in self.schema if it.name in manifest.in_folder_names]

    def added(self, shards: Sequence[ShardRecord]) -> list[pa.Array]:
        each_row = pa.array(np.repeat(np.arange(len(shards)), [it.rows for it in shards]))

        def column(field: pa.Field) -> pa.Array:
            at = self._keys.index(field.name)
            values = [(it.partition or [])[at] for it in shards]
            return from_cells(pa.array(values, text.TEXT), field.type).take(each_row)

        return list(map(column, self._added))

    def contents(self, data: bytes) -> ShardContents:
        return self._inner.contents(data)

    def pieces(self, shards: Shards) -> list[list[pa.Array]]:
        return self._inner.pieces(shards)

    def stored(self, shards: Shards) -> list[pa.Array]:
        return self._inner.stored(shards)

    def values(self, stored: Sequence[pa.Array], positions: Sequence[int]) -> list[pa.Array]:
        own, added = self._parted(stored)
        names = [self.schema[at].name for at in positions]
        inner = [self._inner.schema.get_field_index(it) for it in names if it not in added]
        values = iter(self._inner.values(own, inner) if inner else ())
        return [added[it] if it in added else next(values) for it in names]

    def replayer(self, copies_json: bool, index: int | None) -> Replayer:
        name = None if index is None else self.schema[index].name
        inner = self._inner.replayer(copies_json, name and self._inner.schema.get_field_index(name))

        def replayed(stored: list[pa.Array], batches: Batches) -> Chunk:
            own, added = self._parted(stored)
            chunk = inner(own, batches)
            columns = iter(chunk.columns)
            cells = [
                Cells(added[it.name], it.type) if it.name in added else next(columns) for it in self.schema
            ]
            return replace(chunk, columns=cells)

        return replayed

    def _parted(self, stored: Sequence[pa.Array]) -> tuple[list[pa.Array], dict[str, pa.Array]]:
        count = len(stored) - len(self._added)
        return list(stored[:count]), {
            it.name: own for it, own in zip(self._added, stored[count:], strict=True)
        }
