"""Cuts gathered rows into shards, and names them."""

import hashlib
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from batchcli.core.arrays import Ints
from batchcli.core.changes import Changes
from batchcli.core.layout import Payload, ShardFormat
from batchcli.core.plan import Plan
from batchcli.core.record import record
from batchcli.plan.options import OrderOptions
from batchcli.shards.manifest import ShardRecord
from batchcli.transform.pad import Padding


@record
class ShardPacker:
    format: ShardFormat
    batches_per_shard: int
    order: OrderOptions
    padding: Padding | None

    def pack(
        self, plan: Plan, rows: list[pa.Array], row_ids: Ints, changes: Changes
    ) -> Iterator[tuple[ShardRecord, Payload]]:
        start = 0
        for shard in plan.cut(self.batches_per_shard):
            stop = start + len(shard.batches.rows)
            own_rows, own_numbers = [column[start:stop] for column in rows], row_ids[start:stop]
            if self.padding:
                # An npz shard is one array, so its batches share one width.
                bounds = shard.batches.bounds[[0, -1] if self.format.extension == ".npz" else np.s_[:]]
                own_rows = self.padding.rendered(own_rows[0], bounds, self.format, own_numbers, changes)
            payload = self.format.encode(own_rows, own_numbers)
            digest = hashlib.sha256()
            for piece in payload:
                digest.update(piece)
            record = ShardRecord(
                path=self._path(shard),
                rows=stop - start,
                bytes=sum(map(len, payload)),
                sha256=digest.hexdigest(),
                split=shard.split,
                epoch=shard.epoch,
                rank=shard.rank,
                first_batch=shard.first,
                batch_bounds=shard.batches.bounds.tolist(),
                batch_tokens=None if shard.tokens is None else shard.tokens.tolist(),
            )
            yield record, payload
            start = stop

    def _path(self, shard: Plan) -> str:
        order, levels = self.order, [] if shard.split is None else [shard.split]
        if order.epochs is not None or order.start_epoch is not None:
            levels.append(_numbered("epoch", shard.epoch, order.epoch_range.stop, 3))
        if shard.rank is not None:
            levels.append(_numbered("rank", shard.rank, order.world_size or 1, 3))
        levels.append(_numbered("batch", shard.first, shard.total_batches, 6))
        return "/".join(levels) + self.format.extension


def _numbered(word: str, number: int, count: int, least_digits: int) -> str:
    """All `count` names have one length, so they sort as text in the order of their numbers."""
    return f"{word}-{number:0{max(least_digits, len(str(count - 1)))}d}"
