"""Reads one of our own shard folders as a table: whole, checked, and with its manifest's types."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import pyarrow as pa

from batchcli.core.context import Context
from batchcli.core.messages import counted, listed
from batchcli.core.paths import display_path, join_path
from batchcli.core.tuning import Tuning
from batchcli.formats.input_options import InputOptions
from batchcli.formats.reader import Note
from batchcli.formats.typed.reader import Placed, TypedReader, in_sequence
from batchcli.formats.typed.schema_metadata import hub_metadata
from batchcli.read.shards.reader import ShardReader
from batchcli.shards.manifest import Manifest, level_prefix

_SHARD_EXPANSION = 8


class ShardFolderInput(TypedReader):
    def __init__(self, folder: str, path: str, options: InputOptions, tuning: Tuning) -> None:
        """`path` is the folder itself, or one of its splits, epochs or ranks."""
        self._reader = ShardReader(folder, tuning)
        self._prefix = level_prefix(folder, path)
        whole = self._reader.manifest
        self._manifest = replace(
            whole, shards=[shard for shard in whole.shards if shard.path.startswith(self._prefix)]
        )
        schema = pa.schema(whole.schema, hub_metadata(_label_features(whole) | whole.hub_features))
        super().__init__(display_path(path), schema, self._manifest.rows, options)
        self.format = self._manifest.options["format"]
        self._warn_of_several_parts()

    def scan(self, context: Context) -> None:
        largest = max((shard.bytes for shard in self._manifest.shards), default=0)
        if largest > context.budget.chunk_bytes:
            context.budget.require(
                _SHARD_EXPANSION * largest, f"{self.name}: its largest shard, which is read whole,"
            )
        super().scan(context)

    def _warn_of_several_parts(self) -> None:
        """Warn of several splits or epochs. They are not refused, because a stored folder must open whole."""
        shards = self._manifest.shards
        splits = dict.fromkeys(shard.split for shard in shards)
        epochs = {shard.epoch for shard in shards}
        if len(splits) > 1:
            problem = f"the splits {listed(splits)} are read as one table"
        elif len(epochs) > 1:
            problem = f"it holds {counted(len(epochs), 'epoch')}, so its rows repeat"
        else:
            return
        first_part = shards[0].path.removeprefix(self._prefix).partition("/")[0]
        self.notes.append(Note(f"{problem}; {join_path(self.name, first_part)} names one", is_warning=True))

    def block_sizes(self) -> Iterator[tuple[int, int]]:
        return ((shard.rows, shard.bytes) for shard in self._manifest.shards)

    def batches(self, positions: Sequence[int], span: range, context: Context) -> Iterator[Placed]:
        shards, names = self._manifest.shards, [self.schema[at].name for at in positions]
        starts = [0, *accumulate(shard.rows for shard in shards)]
        first, stop = bisect_right(starts, span.start) - 1, bisect_left(starts, span.stop)
        groups = context.map(
            self._reader.read,
            self._reader.groups(shards[first:stop]),
            lambda group: sum(it.bytes for it in group),
            context.budget.room // (2 * _SHARD_EXPANSION),
        )
        pieces = ([arrays[at] for at in positions] for group in groups for arrays in group)
        return in_sequence((pa.RecordBatch.from_arrays(it, names) for it in pieces), starts[first])


def _label_features(manifest: Manifest) -> dict[str, Any]:
    """Describe coded labels as a `ClassLabel`, so that folders which code them differently are matched by name."""
    features: dict[str, Any] = {}
    for field in manifest.schema:
        if field.name in manifest.label_classes:
            feature = {"names": list(map(str, manifest.label_classes[field.name])), "_type": "ClassLabel"}
            features[field.name] = feature if pa.types.is_integer(field.type) else [feature]
    return features
