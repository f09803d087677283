"""The facts about a shard folder. Its shards are read only for labels and row numbers."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import pyarrow as pa

from batchcli.commands.inspect.command import remake_command
from batchcli.commands.inspect.facts import (
    ColumnFacts,
    EpochFacts,
    FolderFacts,
    RankFacts,
    SizeFacts,
    SplitFacts,
    TokenFacts,
)
from batchcli.commands.inspect.labels import Piece, Sample, class_mix
from batchcli.commands.replay import Folder, Wanted
from batchcli.core.arrays import Ints, positions_within
from batchcli.core.arrow_types import is_list, list_parts
from batchcli.core.column_finder import ColumnFinder
from batchcli.core.context import Context
from batchcli.core.messages import flag, flag_of
from batchcli.core.plan import ORDER_VERSION, Plan
from batchcli.plan.options import OrderOptions
from batchcli.read.shards.replay import ShardSequence, batch_sizes, in_turn, map_pieces
from batchcli.samples import joins_rows
from batchcli.shards.manifest import ShardRecord

Key = TypeVar("Key")


@dataclass(frozen=True)
class FirstEpoch:
    """What the picture shows: the batches in the order of `cat`."""

    sizes: Ints
    split_starts: dict[str, int]


def inspect_folder(
    folder: Folder, labels: Sequence[str], context: Context
) -> tuple[FolderFacts, Sample, FirstEpoch]:
    """`labels` names the columns whose class mix is wanted, if not the folder's own labels."""
    manifest, schema, shards = folder.manifest, folder.reader.schema, folder.shards
    if folder.call.unknown or manifest.order_version > ORDER_VERSION:
        lacking = ", ".join(map(flag_of, folder.call.unknown[:5])) or "its order_version"
        context.note(
            f"{folder.root}: a newer batchcli wrote it, and this one can't remake it without {lacking}"
        )
    fields = [
        schema.field(it) for it in ColumnFinder(schema.names).all(flag("--label"), labels) or manifest.labels
    ]
    sequences = folder.sequences(Wanted())
    first = [sequence for sequence in sequences if sequence.epoch == sequences[0].epoch]
    rows = _Rows(folder, sequences, [schema.get_field_index(it.name) for it in fields], context)
    pictured = sum(sequence.rows for sequence in first)
    with folder.reader.decoding():
        mixes, sample = class_mix(
            context.tuning, fields, rows.pieces, pictured, folder.splits, manifest.label_classes
        )
    sizes = Counter(batch_sizes(shards).tolist())
    by_split, by_rank = _totals(shards, lambda it: it.split), _totals(shards, lambda it: it.rank)
    facts = FolderFacts(
        path=folder.path,
        command=remake_command(folder.call),
        format=manifest.options["format"],
        compression=manifest.options["compression"],
        shards=len(shards),
        bytes=sum(it.bytes for it in shards),
        rows=sum(it.rows for it in shards),
        batches=sizes.total(),
        source_rows=manifest.source_rows,
        rejected_rows=manifest.rejected_rows,
        has_indices=folder.index_position is not None,
        columns=_columns(folder),
        splits=[SplitFacts(name, *by_split.get(name, (0, 0))) for name in folder.splits],
        ranks=[RankFacts(rank, *it) for rank, it in by_rank.items() if rank is not None],
        epochs=[
            _epoch(folder, epoch, *it, rows.seen.get(epoch))
            for epoch, it in _totals(shards, lambda it: it.epoch).items()
        ],
        batch_sizes=[SizeFacts(*it) for it in sorted(sizes.items())],
        labels=mixes,
        duplicate_rows=manifest.duplicate_rows,
        sources=manifest.sources,
        tokens=_tokens(shards, folder.call.order.max_tokens),
        fitted=manifest.fitted,
    )
    return facts, sample, _first_epoch(first)


def _tokens(shards: Sequence[ShardRecord], most: int | None) -> TokenFacts | None:
    counts = [it for shard in shards for it in shard.batch_tokens or ()]
    if not (most and counts):
        return None
    return TokenFacts(sum(counts), most, sum(min(it, most) for it in counts) / (most * len(counts)))


def _first_epoch(sequences: Sequence[ShardSequence]) -> FirstEpoch:
    sizes = [batch_sizes(sequence.shards)[in_turn(sequence.shards)] for sequence in sequences]
    starts = np.cumsum([0, *map(len, sizes)]).tolist()
    return FirstEpoch(
        np.concatenate([np.zeros(0, np.int64), *sizes]),
        {sequence.split: start for sequence, start in zip(sequences, starts, strict=False) if sequence.split},
    )


def _totals(shards: Sequence[ShardRecord], key: Callable[[ShardRecord], Key]) -> dict[Key, tuple[int, int]]:
    """Rows and batches."""
    totals = defaultdict[Key, tuple[int, int]](lambda: (0, 0))
    for shard in shards:
        rows, batches = totals[key(shard)]
        totals[key(shard)] = rows + shard.rows, batches + shard.batches
    return dict(totals)


def _columns(folder: Folder) -> list[ColumnFacts]:
    manifest = folder.manifest
    roles = dict.fromkeys(manifest.lengths.values(), "lengths") | dict.fromkeys(manifest.labels, "label")
    roles[folder.call.output.index_column or ""] = "index"
    return [ColumnFacts(it.name, str(it.type), roles.get(it.name, "feature")) for it in manifest.schema]


def _epoch(folder: Folder, epoch: int, rows: int, batches: int, seen: tuple[int, int] | None) -> EpochFacts:
    if seen is None and (_may_repeat(folder.call.order) or joins_rows(folder.call.output)):
        return EpochFacts(epoch, rows, batches, None, None)
    count, distinct = seen or (rows, rows)
    return EpochFacts(epoch, rows, batches, count - distinct, folder.manifest.source_rows - distinct)


class _Rows:
    """Reads the labels and the row numbers, and counts each epoch's different rows on the way."""

    def __init__(
        self, folder: Folder, sequences: Sequence[ShardSequence], labels: list[int], context: Context
    ) -> None:
        self._folder, self._sequences, self._context = folder, sequences, context
        self._labels, self._index = labels, folder.index_position
        self.seen: dict[int, tuple[int, int]] = {}  # source rows, and different ones

    def pieces(self) -> Iterator[Piece]:
        folder, positions = self._folder, self._labels + ([] if self._index is None else [self._index])

        def read(plan: Plan, stored: list[pa.Array]) -> list[pa.Array]:
            return folder.reader.decoder.values(stored, positions)

        sequences = self._sequences if positions else []
        self.seen, seen, batches_before = {}, np.zeros(0, np.bool_), 0
        for plan, arrays in map_pieces(folder.reader, sequences, read, self._context):
            places, row_ids, sizes = None, None, plan.batches.sizes
            if plan.epoch == sequences[0].epoch:
                batch = np.repeat(
                    np.arange(batches_before, batches_before := batches_before + len(sizes)), sizes
                )
                places = batch + (positions_within(sizes) + 0.5) / np.repeat(sizes, sizes)
            if self._index is not None:
                column = arrays.pop()
                bounds, items = list_parts(column) if is_list(column.type) else (None, column)
                row_ids = items.to_numpy()
                if plan.epoch not in self.seen:
                    seen = np.zeros(folder.manifest.source_rows + folder.manifest.rejected_rows, np.bool_)
                new = np.sort(row_ids[~seen[row_ids]])
                seen[new] = True
                count = len(new) - int(np.count_nonzero(new[1:] == new[:-1]))
                total, distinct = self.seen.get(plan.epoch, (0, 0))
                self.seen[plan.epoch] = total + len(row_ids), distinct + count
                row_ids = row_ids if bounds is None else row_ids[bounds[:-1]]
            yield Piece(arrays, places, folder.splits.index(plan.split) if plan.split else 0, row_ids)


def _may_repeat(order: OrderOptions) -> bool:
    pads = order.world_size and order.uneven_rule == "pad"
    return bool(
        pads or order.with_replacement or order.num_samples or order.mix or order.sampler_name == "balanced"
    )
