"""Reads one of our own shard folders as a table: whole, checked, and with its manifest's types."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import pyarrow as pa

from batchcli.executors import Workers
from batchcli.options.input import InputOptions
from batchcli.read.inputs import level_prefix
from batchcli.read.part import Note
from batchcli.read.shards.reader import ShardReader
from batchcli.read.typed.columnar import ColumnarFile
from batchcli.report import Reporter, counted, listed


class ShardFolderInput(ColumnarFile):
    def __init__(self, folder: str, path: str, options: InputOptions) -> None:
        """`path` is the folder itself, or one of its splits, epochs or ranks."""
        self._reader = ShardReader(folder)
        whole, prefix = self._reader.manifest, level_prefix(folder, path)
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
        for columns in self._workers.map(self._reader.read, self._reader.groups(self._manifest.shards)):
            for arrays in columns:
                yield pa.RecordBatch.from_arrays([arrays[at] for at in positions], names)
