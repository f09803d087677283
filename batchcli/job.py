"""One run over a scanned input: plan, render, gather and pack."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cache, partial
from itertools import chain
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from batchcli.executors import Workers
from batchcli.gather.memory import MemoryStore
from batchcli.gather.store import Block, Store
from batchcli.key_columns import read_keys
from batchcli.manifest import Manifest, ShardRecord
from batchcli.options.order import OrderOptions
from batchcli.options.output import OutputOptions
from batchcli.plan.plan import Plan
from batchcli.plan.schedule import schedule, settle_order
from batchcli.plan.streams import ORDER_VERSION
from batchcli.read.chunk import Chunk
from batchcli.read.table import Table
from batchcli.report import Reporter, counted
from batchcli.text import Ints, Mask
from batchcli.write.batch_lines import BatchLines
from batchcli.write.changes import Changes
from batchcli.write.collation import Collation
from batchcli.write.formats import settle_output, shard_format
from batchcli.write.layout import Payload, Renderer
from batchcli.write.padding import Padding
from batchcli.write.shards import ShardPacker

MANY_SHARDS = 10_000

Result = TypeVar("Result")
Pack = Callable[[Plan, list[pa.Array], Ints, Changes], Result]


@dataclass
class Totals:
    rows: int = 0
    batches: int = 0
    shards: int = 0


class Job:
    """It can be run once."""

    def __init__(
        self, table: Table, order: OrderOptions, output: OutputOptions, workers: Workers, reporter: Reporter
    ) -> None:
        self.table, self._workers, self._reporter = table, workers, reporter
        self.output = settle_output(output, table.format, reporter)
        self.order = settle_order(order, reporter)
        self._keys = read_keys(table, self.order, workers, reporter)
        self._collation = Collation(table, self.output, workers, reporter)
        self._padding = Padding.of(self._collation.layout, self.output.pad, reporter)
        self.layout = (self._padding or self._collation).layout
        self.totals: dict[str | None, Totals] = {}  # of what is emitted, by split
        if not table.rows:
            reporter.note("the input has no rows, so there are no batches")

    def lines(self, dry_run: bool = False) -> Iterator[memoryview]:
        """The JSON lines, many at a time."""
        packer = BatchLines(self.layout, self.output, self._padding)
        return self._packed(packer, packer.pack, dry_run)

    def shards(self, sink: Callable[[ShardRecord, Payload], None], dry_run: bool = False) -> Manifest:
        """Hands each shard to `sink`, on a worker, and returns the manifest of them all."""
        format = shard_format(self.layout, self.output, self._collation.read_values)
        packer = ShardPacker(format, self.output.batches_per_shard, self.order, self._padding)

        def pack(plan: Plan, rows: list[pa.Array], numbers: Ints, changes: Changes) -> list[ShardRecord]:
            records = []
            for record, payload in packer.pack(plan, rows, numbers, changes):
                sink(record, payload)
                records.append(record)
            return records

        inputs = [] if dry_run else self.table.fingerprints(self._workers)
        shards = [
            record for records in self._packed(self._padding or format, pack, dry_run) for record in records
        ]
        layout, is_text = self.layout, self.output.format in ("csv", "tsv") and not self._padding
        return Manifest(
            order_version=ORDER_VERSION,
            options=self._recorded_options(),
            inputs=inputs,
            source_rows=self.table.rows,
            schema=[column.field for column in layout.columns],
            features=layout.names(layout.features),
            labels=layout.names(layout.labels),
            label_classes=self._collation.classes,
            lengths=dict(
                zip(
                    layout.names(list(layout.lengths)),
                    layout.names(list(layout.lengths.values())),
                    strict=True,
                )
            ),
            as_typed=[it.name for it in layout.columns if is_text and (it.evidence or it.is_partly_text)],
            widths=getattr(format, "widths", {}),
            rejected_rows=len(self.table.rejected),
            shards=shards,
        )

    def _recorded_options(self) -> dict[str, Any]:
        options = asdict(self.table.options) | asdict(self.order) | asdict(self.output)
        del options["output"]
        return options | {"rejects": options["rejects"] is not None}

    def _packed(self, renderer: Renderer, pack: Pack[Result], dry_run: bool) -> Iterator[Result]:
        """A dry run renders and plans, which raises what a real run would, but packs nothing."""

        def task(block: Block) -> tuple[int, Result, Changes]:
            rows, found = block.plan.batches.rows, Changes()
            return len(rows), pack(block.plan, block.fetch(), self.table.numbers_of(rows), found), found

        later = schedule(self._keys, self.order, self._reporter)
        # A plain order has nothing to say or to refuse, so it can be planned while the rows are rendered.
        first = (
            self._workers.start(partial(next, later)) if self.order.is_plain else cache(partial(next, later))
        )
        wanted = None if self.order.is_plain else self._wanted(first())
        store: Store = MemoryStore(self.table.rows, wanted)
        self._render(renderer, wanted, None if dry_run else store)
        plans_in_order = self._counted(chain([first()], later))
        together = self.output.batches_per_shard
        blocks = (block for plan in plans_in_order if not dry_run for block in store.blocks(plan, together))
        changes = Changes()
        for rows, result, found in self._workers.map(task, blocks):
            yield result
            changes.add(found)
            self._reporter.advance(rows)
        changes.report(self._reporter)

    def _wanted(self, first_epoch: Sequence[Plan]) -> Mask | None:
        """The rows that need rendering, where that is not all."""
        if len(self.order.epoch_range) > 1:
            return None
        wanted = np.zeros(self.table.rows, np.bool_)
        for plan in first_epoch:
            wanted[plan.batches.rows] = True
        return None if wanted.all() else wanted

    def _render(self, renderer: Renderer, wanted: Mask | None, store: Store | None) -> None:
        def task(placed: tuple[int, Chunk]) -> tuple[int, Changes]:
            start, whole = placed
            chunk, positions, found = whole, np.arange(start, start + whole.rows, dtype=np.int64), Changes()
            if wanted is not None and not (kept := wanted[positions]).all():
                chunk, positions = whole.select(kept), positions[kept]
            if chunk.rows:
                numbers = self.table.numbers_of(positions)
                carried = renderer.render(self._collation.apply(chunk, numbers), numbers, found)
                if store:
                    store.put(int(positions[0]), carried)
            return whole.rows, found

        changes = Changes()
        self._reporter.begin("encoding", self.table.rows, "rows")
        for rows, found in self._workers.map(task, self.table.placed_chunks()):
            changes.add(found)
            self._reporter.advance(rows)
        self.table.check_unchanged()
        changes.report(self._reporter)
        if store:
            store.seal()

    def _counted(self, epochs: Iterator[list[Plan]]) -> Iterator[Plan]:
        together, epoch_count = self.output.batches_per_shard, len(self.order.epoch_range)
        for nth, plans in enumerate(epochs):
            if self.output.output is not None:
                plans = [it for plan in plans for it in plan.by_rank()]
            if nth == 0:
                shards = epoch_count * sum(plan.pieces(together) for plan in plans)
                if self.output.output is not None and shards > MANY_SHARDS:
                    self._reporter.note(
                        f"warning: this makes {counted(shards, 'shard')}, and so many files are slow to write and "
                        "read; a larger -b or --batches-per-shard makes fewer"
                    )
                self._reporter.begin(
                    "writing", epoch_count * sum(len(it.batches.rows) for it in plans), "rows"
                )
            for plan in plans:
                totals = self.totals.setdefault(plan.split, Totals())
                totals.rows += len(plan.batches.rows)
                totals.batches += len(plan.batches)
                totals.shards += plan.pieces(together)
                yield plan
