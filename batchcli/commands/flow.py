"""One run over a scanned input: plan, render, gather and pack."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cache, cached_property, partial
from itertools import chain, groupby, pairwise
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from batchcli.core.arrays import Ints, Mask
from batchcli.core.budget import Budget
from batchcli.core.changes import Changes
from batchcli.core.context import Context
from batchcli.core.layout import Encoder, Payload
from batchcli.core.messages import Reporter, counted
from batchcli.core.plan import Plan
from batchcli.core.urls import shown
from batchcli.formats.output_options import OutputOptions
from batchcli.gather.assembly import Pack, Packing
from batchcli.gather.blocks import Cutting
from batchcli.gather.encoding import Encoding
from batchcli.gather.gathering import Gathering
from batchcli.plan.cost import balanced_draws, manifest_bytes, plan_bytes
from batchcli.plan.key_columns import read_keys
from batchcli.plan.options import OrderOptions
from batchcli.plan.rng import ORDER_VERSION
from batchcli.plan.schedule import schedule, settle_order
from batchcli.read.scan import Table
from batchcli.runtime.storage.origin import fingerprints
from batchcli.runtime.storage.scratch import Scratch
from batchcli.shards.manifest import InputRecord, Manifest, ShardRecord
from batchcli.transform.collation import Collation
from batchcli.transform.pad import Padding
from batchcli.write.formats import settle_output, shard_format
from batchcli.write.lines import BatchLines
from batchcli.write.shards import ShardPacker

MANY_SHARDS = 10_000
_KEY_BYTES, _PAGE_BYTES = 64, 64 << 20
_FEWER = "a larger -b or --batches-per-shard makes fewer"

Result = TypeVar("Result")
Sink = Callable[[ShardRecord, Payload], None]


@dataclass
class Totals:
    rows: int = 0
    batches: int = 0
    shards: int = 0


class Job:
    """It can be run once."""

    def __init__(
        self,
        table: Table,
        order: OrderOptions,
        output: OutputOptions,
        context: Context,
        scratch: Scratch,
        reporter: Reporter,
        totals: dict[str | None, Totals],
    ) -> None:
        self.table, self._context, self._scratch, self._reporter = table, context, scratch, reporter
        self.output = settle_output(output, table.format, reporter)
        self.order = settle_order(order, reporter)
        hold_plan(table.rows, self.order, context.budget)
        self._keys = read_keys(table, self.order, context, reporter)
        if self.order.sampler == "balanced" and self._keys.classes and table.rows:
            hold_plan(table.rows, self.order, context.budget, balanced_draws(self._keys.classes, self.order))
        self._collation = Collation(table, self.output, context, reporter)
        self._padding = Padding.of(self._collation.layout, self.output.pad, reporter)
        self.layout = (self._padding or self._collation).layout
        self.totals = totals
        self._finished: set[tuple[str | None, int, int | None, int]] = set()
        if not table.rows:
            reporter.note("the input has no rows, so there are no batches")

    def lines(self, dry_run: bool = False) -> Iterator[memoryview]:
        """The JSON lines, many at a time."""
        packer = BatchLines(self.layout, self.output, self._padding)
        return self._packed(
            packer, packer.pack, Cutting(1, False, packer.line_bytes, bool(self._padding)), dry_run
        )

    @cached_property
    def inputs(self) -> list[InputRecord]:
        return fingerprints(self.table.origins, self._context)

    def shards(
        self,
        sink: Sink,
        dry_run: bool = False,
        finished: Sequence[ShardRecord] = (),
        written: Callable[[list[ShardRecord]], None] | None = None,
    ) -> Manifest:
        """Hands each shard but the `finished` to `sink`, on a worker, and returns the manifest of them all."""
        format = shard_format(self.layout, self.output, self._collation.summarise)
        packer = ShardPacker(format, self.output.batches_per_shard, self.order, self._padding)
        cutting = Cutting(self.output.batches_per_shard, True, is_padded=bool(self._padding))
        if self.order.is_plain:
            # Its plan comes only once the rows have taken their room.
            batches = len(self.order.epoch_range) * -(-self.table.rows // (self.order.row_cap or 1))
            self._hold_manifest(batches, -(-batches // self.output.batches_per_shard))
        inputs, shards = [] if dry_run else self.inputs, list(finished)
        self._finished = {(it.split, it.epoch, it.rank, it.first_batch) for it in finished}
        for records in self._packed(
            self._padding or format, partial(_pack_into, packer, sink), cutting, dry_run
        ):
            shards += records
            if written:
                written(records)
        splits = [None, *self.order.split_names]
        shards.sort(key=lambda it: (it.epoch, splits.index(it.split), it.rank or 0, it.first_batch))
        layout, is_text = self.layout, self.output.format in ("csv", "tsv") and not self._padding
        return Manifest(
            order_version=ORDER_VERSION,
            options=self.recorded_options,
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
            as_typed=[it.name for it in layout.columns if is_text and (it.stats or it.is_partly_text)],
            widths=getattr(format, "widths", {}),
            rejected_rows=len(self.table.rejected),
            shards=shards,
        )

    @property
    def recorded_options(self) -> dict[str, Any]:
        source = self.table.options
        options = asdict(source) | asdict(self.order) | asdict(self.output)
        for name in ("output", "stream", "buffer_size"):
            del options[name]
        return options | {
            "inputs": tuple(map(shown, source.inputs)),
            "labels_file": source.labels_file and shown(source.labels_file),
            "rejects": source.rejects is not None,
        }

    def _packed(
        self, encoder: Encoder, pack: Pack[Result], cutting: Cutting, dry_run: bool
    ) -> Iterator[Result]:
        """A dry run renders and plans, which raises what a real run would, but packs nothing."""
        table, later = self.table, map(self._still_to_do, schedule(self._keys, self.order, self._reporter))
        encoding = Encoding(table.source, table.columns, table.row_ids, self._collation.steps, encoder)
        packing = Packing(pack, cutting, table.row_ids)
        gathering = Gathering(table, encoding, packing, self._context, self._scratch, self._reporter)
        # A plain order has nothing to say or to refuse, so it can be planned while the rows are rendered.
        is_plain = self.order.is_plain and not self._finished
        first = [self._context.start(partial(next, later)) if is_plain else cache(partial(next, later))]
        wanted = None if is_plain else self._wanted(first[0]())

        def epochs() -> Iterator[list[Plan]]:
            yield self._announced(first.pop()())
            yield from later

        if dry_run:
            gathering.check(wanted)
            deque(epochs(), maxlen=0)
            return
        changes, done, epoch = Changes(), 0, None
        may_refuse = (
            bool(self.output.dtype) or self.output.non_finite == "error" or self.output.format == "npz"
        )
        for packed in gathering.packed(wanted, epochs, may_refuse, len(self.order.epoch_range) > 1):
            yield packed.result
            changes.add(packed.changes)
            # Beyond memory, each epoch's spilling comes between.
            if epoch != (epoch := packed.epoch):
                self._reporter.begin("writing", self._rows_to_write, "rows")
                self._reporter.advance(done)
            self._reporter.advance(packed.rows)
            done += packed.rows
        changes.report(self._reporter)

    def _wanted(self, first_epoch: Sequence[Plan]) -> Mask | None:
        """The rows that need rendering, where that is not all."""
        if len(self.order.epoch_range) > 1:
            return None
        wanted = np.zeros(self.table.rows, np.bool_)
        for plan in first_epoch:
            wanted[plan.batches.rows] = True
        return None if wanted.all() else wanted

    def _still_to_do(self, epoch: list[Plan]) -> list[Plan]:
        """It also adds the epoch to the totals."""
        together, plans = self.output.batches_per_shard, list[Plan]()
        for plan in (
            epoch if self.output.output is None else chain.from_iterable(it.by_rank() for it in epoch)
        ):
            totals = self.totals.setdefault(plan.split, Totals())
            totals.rows += len(plan.batches.rows)
            totals.batches += len(plan.batches)
            totals.shards += plan.pieces(together)
            plans += self._unfinished(plan) if self._finished and len(plan.batches) else [plan]
        return plans

    def _unfinished(self, plan: Plan) -> Iterator[Plan]:
        shards = pairwise(plan.edges(self.output.batches_per_shard).tolist())
        for is_finished, group in groupby(
            shards, lambda it: (plan.split, plan.epoch, plan.rank, plan.first + it[0]) in self._finished
        ):
            if not is_finished and (own := list(group)):
                yield plan.between(own[0][0], own[-1][1])

    def _hold_manifest(self, batches: int, shards: int) -> None:
        what = f"the list of {counted(shards, 'shard')}"
        self._context.budget.hold_once("manifest", manifest_bytes(batches, shards), what, _FEWER)

    def _announced(self, first_epoch: list[Plan]) -> list[Plan]:
        epoch_count = len(self.order.epoch_range)
        rows, batches, shards = (
            epoch_count * sum(getattr(it, name) for it in self.totals.values())
            for name in ("rows", "batches", "shards")
        )
        self._rows_to_write = rows
        if self.output.output is not None:
            if shards > MANY_SHARDS:
                self._reporter.note(
                    f"warning: this makes {counted(shards, 'shard')}, and so many files are slow to write "
                    f"and read; {_FEWER}"
                )
            self._hold_manifest(batches, shards)
        return first_epoch


def hold_plan(rows: int, order: OrderOptions, budget: Budget, draws: int | None = None) -> None:
    size = plan_bytes(rows, order, draws)
    # A refusal names a limit that also has room for what is known only later.
    later = _KEY_BYTES * rows * bool(order.keys or order.sampler in ("balanced", "stratified")) + _PAGE_BYTES
    later += size * (order.sampler == "balanced" and not draws)
    budget.hold_once("plan", size, f"the plan for {counted(rows, 'row')}", later=later)


def _pack_into(
    packer: ShardPacker, sink: Sink, plan: Plan, rows: list[pa.Array], row_ids: Ints, changes: Changes
) -> list[ShardRecord]:
    records = []
    for record, payload in packer.pack(plan, rows, row_ids, changes):
        sink(record, payload)
        records.append(record)
    return records
