"""The facts about a shard folder. Its shards are read only for labels and row numbers."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import pyarrow as pa

from batchcli.commands.cat import BatchChoice, StoredFolder, first_row_ids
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
from batchcli.core.arrays import Ints
from batchcli.core.arrow_types import is_list, list_parts
from batchcli.core.column import Column
from batchcli.core.column_finder import ColumnFinder
from batchcli.core.context import Context
from batchcli.core.messages import flag, flag_of
from batchcli.core.passes import each_chunk
from batchcli.core.plan import ORDER_VERSION
from batchcli.plan.options import OrderOptions
from batchcli.read.replay import ReplayedRows, ShardSequence, batch_sizes
from batchcli.samples import joins_rows
from batchcli.shards.manifest import ShardRecord

Key = TypeVar("Key")


@dataclass(frozen=True)
class FirstEpoch:
    """What the picture shows: the batches in the order of `cat`."""

    sizes: Ints
    split_starts: dict[str, int]


def inspect_folder(
    folder: StoredFolder, labels: Sequence[str], context: Context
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
    sequences = folder.choose(BatchChoice())
    first = [sequence for sequence in sequences if sequence.epoch == sequences[0].epoch]
    rows = _Rows(folder, sequences, [Column(field) for field in fields], context)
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
        has_indices=folder.id_column is not None,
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
    sizes = [sequence.batches_in_turn().sizes for sequence in sequences]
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


def _columns(folder: StoredFolder) -> list[ColumnFacts]:
    manifest = folder.manifest
    roles = dict.fromkeys(manifest.lengths.values(), "lengths") | dict.fromkeys(manifest.labels, "label")
    roles[folder.call.output.index_column or ""] = "index"
    return [ColumnFacts(it.name, str(it.type), roles.get(it.name, "feature")) for it in manifest.schema]


def _epoch(
    folder: StoredFolder, epoch: int, rows: int, batches: int, seen: tuple[int, int] | None
) -> EpochFacts:
    if seen is None and (_may_repeat(folder.call.order) or joins_rows(folder.call.order, folder.call.output)):
        return EpochFacts(epoch, rows, batches, None, None)
    count, distinct = seen or (rows, rows)
    return EpochFacts(epoch, rows, batches, count - distinct, folder.manifest.source_rows - distinct)


class _Rows:
    """Reads the labels and the row numbers, and counts each epoch's different rows on the way."""

    def __init__(
        self, folder: StoredFolder, sequences: Sequence[ShardSequence], labels: list[Column], context: Context
    ) -> None:
        self._folder = folder
        self._id_column = folder.id_column
        self._columns = [*labels, self._id_column] if self._id_column else labels
        self._sequences = sequences if self._columns else []
        self._context = context
        self._is_seen = np.zeros(0, np.bool_)  # for each source row, whether the present epoch has had it
        self.seen: dict[
            int, tuple[int, int]
        ] = {}  # for each epoch, its source rows and how many of them differ

    def pieces(self) -> Iterator[Piece]:
        """Yield all rows in the order of `cat`. Those of the first epoch have a place in the picture."""
        self.seen = {}
        self._context.begin("reading", sum(sequence.rows for sequence in self._sequences), "rows")
        batches_before = 0
        for sequence in self._sequences:
            batches = sequence.batches_in_turn()
            split = self._folder.splits.index(sequence.split) if sequence.split else 0
            source = ReplayedRows(self._folder.reader, [sequence])
            for start, arrays in each_chunk(
                source, self._columns, lambda start, chunk: (start, chunk.values()), self._context
            ):
                rows = np.arange(start, start + len(arrays[0]))
                places = None
                if sequence.epoch == self._sequences[0].epoch:
                    batch = batches.batch_of(rows)
                    places = (
                        batches_before + batch + (rows - batches.bounds[batch] + 0.5) / batches.sizes[batch]
                    )
                row_ids = self._count_ids(sequence.epoch, arrays.pop()) if self._id_column else None
                yield Piece(arrays, places, split, row_ids)
                self._context.advance(len(rows))
            batches_before += len(batches.sizes)

    def _count_ids(self, epoch: int, column: pa.Array) -> Ints:
        """Count these row numbers towards their epoch, and return the first number of each sample."""
        row_ids = (list_parts(column)[1] if is_list(column.type) else column).to_numpy()
        if epoch not in self.seen:
            manifest = self._folder.manifest
            self._is_seen = np.zeros(manifest.source_rows + manifest.rejected_rows, np.bool_)
        new = np.sort(row_ids[~self._is_seen[row_ids]])
        self._is_seen[new] = True
        new_count = len(new) - int(np.count_nonzero(new[1:] == new[:-1]))
        total, distinct = self.seen.get(epoch, (0, 0))
        self.seen[epoch] = total + len(row_ids), distinct + new_count
        return first_row_ids(column)


def _may_repeat(order: OrderOptions) -> bool:
    pads = order.world_size and order.uneven_rule == "pad"
    return bool(
        pads or order.with_replacement or order.num_samples or order.mix or order.sampler_name == "balanced"
    )
