"""Reads one of our own shard folders as a table: whole, checked, and with its manifest's types."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

import pyarrow as pa

from batchcli.executors import Workers
from batchcli.options.input import InputOptions
from batchcli.read.inputs import level_prefix
from batchcli.read.part import Note
from batchcli.read.shards.reader import ShardReader
from batchcli.read.typed.columnar import ColumnarFile, Placed, in_sequence
from batchcli.report import Reporter, counted, listed
from batchcli.urls import shown

_SHARD_EXPANSION = 8


class ShardFolderInput(ColumnarFile):
    def __init__(self, folder: str, path: str, options: InputOptions) -> None:
        """`path` is the folder itself, or one of its splits, epochs or ranks."""
        self._reader = ShardReader(folder)
        whole, prefix = self._reader.manifest, level_prefix(folder, path)
        self._manifest = replace(whole, shards=[it for it in whole.shards if it.path.startswith(prefix)])
        super().__init__(shown(path), pa.schema(self._manifest.schema), self._manifest.rows, options)
        self.format = self._manifest.options["format"]

    def scan(self, workers: Workers, reporter: Reporter) -> None:
        largest = max((shard.bytes for shard in self._manifest.shards), default=0)
        if largest > workers.budget.chunk_bytes:
            workers.budget.require(
                _SHARD_EXPANSION * largest, f"{self.name}: its largest shard, which is read whole,"
            )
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

    def stretches(self) -> Iterator[tuple[int, int]]:
        return ((shard.rows, shard.bytes) for shard in self._manifest.shards)

    def batches(self, positions: Sequence[int], span: range, workers: Workers) -> Iterator[Placed]:
        shards, names = self._manifest.shards, [self.schema[at].name for at in positions]
        starts = [0, *accumulate(shard.rows for shard in shards)]
        first, stop = bisect_right(starts, span.start) - 1, bisect_left(starts, span.stop)
        groups = workers.map(
            self._reader.read,
            self._reader.groups(shards[first:stop]),
            lambda group: sum(it.bytes for it in group),
            workers.budget.room // (2 * _SHARD_EXPANSION),
        )
        pieces = ([arrays[at] for at in positions] for group in groups for arrays in group)
        return in_sequence((pa.RecordBatch.from_arrays(it, names) for it in pieces), starts[first])
