"""Cuts sequences of shards into tasks of a few megabytes, with the ranks taking turns batch by batch."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import TypeVar

import numpy as np
import pyarrow as pa

from batchcli.core.arrays import Ints, bounds_of, positions_within
from batchcli.core.budget import SHARD_COPIES, Budget
from batchcli.core.context import Context
from batchcli.core.plan import Batches, Plan
from batchcli.read.shards.reader import ShardReader
from batchcli.shards.manifest import ShardRecord


@dataclass(frozen=True)
class ShardSequence:
    """The shards of one split in one epoch, from batch `start` on."""

    epoch: int
    split: str | None
    shards: Sequence[ShardRecord]
    start: int

    @property
    def rows(self) -> int:
        return sum(it.rows - it.batch_bounds[max(self.start - it.first_batch, 0)] for it in self.shards)


Result = TypeVar("Result")
# It is given some batches, and their rows in order, as `ShardReader.stored` gives them.
Task = Callable[[Plan, list[pa.Array]], Result]

# Up to so many chunks, a task reads its own shards. Larger ones are not read ahead by every task in flight.
_CHUNKS_IN_A_TASK = 4
# What a cell is taken to need once it is decoded, however well its shard is compressed.
_CELL_BYTES = 4


def map_pieces(
    reader: ShardReader,
    sequences: Sequence[ShardSequence],
    task: Task[Result],
    context: Context,
) -> Iterator[tuple[Plan, Result]]:
    """Each piece's batches and the task's result, in order. No task sees a row before its shard is checked."""
    context.begin("reading", sum(sequence.rows for sequence in sequences), "rows")
    pieces = (piece for sequence in sequences for piece in _pieces(reader, sequence, task, context.budget))
    for plan, result in context.map(lambda piece: piece(), pieces):
        yield plan, result
        context.advance(len(plan.batches.rows))


def _pieces(
    reader: ShardReader, sequence: ShardSequence, task: Task[Result], budget: Budget
) -> Iterator[Callable[[], tuple[Plan, Result]]]:
    ranks, width = len({it.rank for it in sequence.shards}), len(reader.schema)
    chunk_size = budget.tuning.chunk_size(width)

    def whole(shards: Sequence[ShardRecord]) -> tuple[Plan, Result]:
        stored = reader.stored(shards)
        return part(_plan(sequence, shards, ranks), stored)

    def part(plan: Plan, stored: list[pa.Array]) -> tuple[Plan, Result]:
        rows = plan.batches.rows
        if ranks == 1:
            return plan, task(plan, [it.slice(rows[0], len(rows)) for it in stored])
        return plan, task(plan, [it.take(pa.array(rows)) for it in stored])

    for shards, size in _windows(sequence.shards, width, chunk_size):
        chunks = size // chunk_size
        if chunks <= _CHUNKS_IN_A_TASK:
            yield partial(whole, shards)
            continue
        budget.require(SHARD_COPIES * size, f"{shards[0].path}, which is checked whole,")
        stored, plan = reader.stored(shards), _plan(sequence, shards, ranks)
        yield from (partial(part, it, stored) for it in plan.cut(max(1, len(plan.batches) // chunks)))
        del stored


def _windows(
    shards: Iterable[ShardRecord], width: int, chunk_size: int
) -> Iterator[tuple[list[ShardRecord], int]]:
    """Shards that are read together, and their size. Those that share a batch number are never parted."""
    window, size, stop = list[ShardRecord](), 0, 0
    for shard in sorted(shards, key=lambda it: it.first_batch):
        if size >= chunk_size and shard.first_batch >= stop:
            yield window, size
            window, size = [], 0
        window.append(shard)
        size += max(shard.bytes, shard.rows * width * _CELL_BYTES)
        stop = max(stop, shard.stop_batch)
    yield window, size


def _plan(sequence: ShardSequence, shards: Sequence[ShardRecord], ranks: int) -> Plan:
    """A window's batches. Its rows are positions among the window's own."""
    bounds = bounds_of(batch_sizes(shards))
    tokens = None
    if shards[0].batch_tokens is not None:
        tokens = np.fromiter(chain.from_iterable(it.batch_tokens or () for it in shards), np.int64)
    first, stop = shards[0].first_batch, max(it.stop_batch for it in shards)
    batches = Batches(np.arange(bounds[-1]), bounds)
    plan = Plan(batches, sequence.epoch, stop, first, sequence.split, shards[0].rank, tokens=tokens)
    if ranks > 1:
        turns = in_turn(shards)
        tokens = None if tokens is None else tokens[turns]
        plan = replace(
            plan, batches=batches.take(turns), first=first * ranks, rank=None, ranks=ranks, tokens=tokens
        )
    return plan.from_batch(sequence.start)


def batch_sizes(shards: Sequence[ShardRecord]) -> Ints:
    bounds: Ints = np.fromiter(chain.from_iterable(it.batch_bounds for it in shards), np.int64)
    steps = bounds[1:] - bounds[:-1]
    # The bounds of each shard rise from 0, so a step down lies between two shards.
    return steps[steps > 0]


def in_turn(shards: Sequence[ShardRecord]) -> Ints:
    """The order in which the batches of one sequence's shards are streamed."""
    counts = np.array([len(it.batch_bounds) - 1 for it in shards])
    numbers = np.repeat([it.first_batch for it in shards], counts) + positions_within(counts)
    return np.lexsort((np.repeat([it.rank or 0 for it in shards], counts), numbers))
