"""Reads shards back: checked against their manifest, and with its types."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import pyarrow as pa

from batchcli.core.errors import InputError, IntegrityError
from batchcli.core.messages import reason
from batchcli.core.paths import display_path, is_url, join_path
from batchcli.core.tuning import Tuning
from batchcli.formats import FORMATS
from batchcli.formats.shard import UNREADABLE, ShardDecoder
from batchcli.read.shards.partitioned import PartitionedDecoder, without_partitions
from batchcli.runtime.storage import files
from batchcli.runtime.storage.origin import reading
from batchcli.shards.manifest import MANIFEST_NAME, ShardRecord, load_manifest, shard_place


class ShardReader:
    def __init__(self, folder: str, tuning: Tuning) -> None:
        self._name, self._folder, self._tuning = display_path(folder), files.absolute(folder), tuning
        self.manifest = load_manifest(folder)
        format, codec = (self.manifest.options.get(it) for it in ("format", "compression"))
        if not isinstance(format, str) or format not in FORMATS or codec not in FORMATS[format].codecs:
            path = join_path(self._name, MANIFEST_NAME)
            raise IntegrityError(f"{path}: the manifest is damaged: its format or compression is unknown")
        self.decoder: ShardDecoder = FORMATS[format].load("decoder")(
            without_partitions(self.manifest), self._name, tuning
        )
        if self.manifest.in_folder_names:
            self.decoder = PartitionedDecoder(self.manifest, self.decoder)
        self.schema = self.decoder.schema

    def groups(self, shards: Iterable[ShardRecord]) -> Iterator[list[ShardRecord]]:
        """Small shards are decoded together."""
        group, size = list[ShardRecord](), 0
        for shard in shards:
            group.append(shard)
            if (size := size + shard.bytes) >= self._tuning.chunk_size(len(self.schema)):
                yield group
                group, size = [], 0
        if group:
            yield group

    def read(self, shards: Sequence[ShardRecord]) -> list[list[pa.Array]]:
        """The shards' rows in order, in pieces. Each piece has an array for each column of `schema`."""
        with self.decoding():
            if self.manifest.in_folder_names:
                return [self.decoder.values(self.stored(shards), range(len(self.schema)))]
            return [piece[: len(self.schema)] for piece in self.decoder.pieces(map(self._checked, shards))]

    def stored(self, shards: Sequence[ShardRecord]) -> list[pa.Array]:
        with self.decoding():
            stored = self.decoder.stored(map(self._checked, shards))
            return (
                stored + self.decoder.added(shards)
                if isinstance(self.decoder, PartitionedDecoder)
                else stored
            )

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

    def _checked(self, shard: ShardRecord) -> tuple[bytes, int]:
        place, path = shard_place(self._folder, shard), join_path(self._name, shard.path)
        with reading(path):
            # One byte more shows a longer file, and a local one may be a pipe or a device.
            is_readable = is_url(place) or os.stat(place).st_size == shard.bytes > 0
            data = files.read(place, 0, shard.bytes + 1) if is_readable else b""
        if hashlib.sha256(data).hexdigest() != shard.sha256:
            raise InputError(f"{path}: the shard differs from what the manifest lists; see 'batchcli verify'")
        return data, shard.rows
