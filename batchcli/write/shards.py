"""Cuts gathered rows into shards, and names them."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa

from batchcli.manifest import ShardRecord
from batchcli.plan.schedule import Plan
from batchcli.text import Ints
from batchcli.write.layout import Payload, ShardFormat


@dataclass(frozen=True)
class ShardPacker:
    format: ShardFormat
    batches_per_shard: int
    epochs: int | None  # None where there is no folder level for epochs

    def pack(self, plan: Plan, rows: list[pa.Array], numbers: Ints) -> Iterator[tuple[ShardRecord, Payload]]:
        start = 0
        for shard in plan.cut(self.batches_per_shard):
            stop = start + len(shard.batches.rows)
            payload = self.format.encode([column[start:stop] for column in rows], numbers[start:stop])
            digest = hashlib.sha256()
            for piece in payload:
                digest.update(piece)
            record = ShardRecord(
                path=self._path(shard),
                rows=stop - start,
                bytes=sum(map(len, payload)),
                sha256=digest.hexdigest(),
                epoch=shard.epoch,
                first_batch=shard.first_batch,
                batch_bounds=shard.batches.bounds.tolist(),
            )
            yield record, payload
            start = stop

    def _path(self, shard: Plan) -> str:
        levels = [] if self.epochs is None else [_numbered("epoch", shard.epoch, self.epochs, 3)]
        levels.append(_numbered("batch", shard.first_batch, shard.total_batches, 6))
        return "/".join(levels) + self.format.extension


def _numbered(word: str, number: int, count: int, least_digits: int) -> str:
    """All `count` names have one length, so they sort as text in the order of their numbers."""
    return f"{word}-{number:0{max(least_digits, len(str(count - 1)))}d}"
