"""Wires the layers together: scan, plan, render, gather, pack, sink."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from itertools import chain, islice
from typing import Any, BinaryIO, TypeVar

import numpy as np
import pyarrow as pa

from batchcli.errors import OptionError
from batchcli.executors import Workers, threads
from batchcli.gather.memory import MemoryStore
from batchcli.gather.store import Block, Store
from batchcli.manifest import Manifest, ShardRecord
from batchcli.options import InputOptions, OrderOptions, OutputOptions, RunOptions
from batchcli.plan.schedule import Plan, plans, settle_order
from batchcli.plan.streams import ORDER_VERSION
from batchcli.read.chunk import Cells, Chunk, Column
from batchcli.read.rejects import check_rejects_path, write_rejects
from batchcli.read.table import Files, Table, scan
from batchcli.report import Reporter, counted, quoted
from batchcli.text import Ints
from batchcli.write.batch_lines import BatchLines
from batchcli.write.changes import Changes
from batchcli.write.folder import ShardFolder
from batchcli.write.formats import settle_output, shard_format
from batchcli.write.layout import Layout, Payload, Renderer
from batchcli.write.shards import ShardPacker
from batchcli.write.stdout import widen_pipe, write_all

MANY_SHARDS = 10_000

Result = TypeVar("Result")


@dataclass
class Totals:
    """What a run emits."""

    rows: int = 0
    batches: int = 0
    shards: int | None = None  # None for JSON lines


class Job:
    """A scanned input with its options settled. It can be run once."""

    def __init__(
        self, table: Table, order: OrderOptions, output: OutputOptions, workers: Workers, reporter: Reporter
    ) -> None:
        self.table = table
        self.output = settle_output(output, table.format, reporter)
        self.layout = _layout(table, self.output.index_column)
        self.order = settle_order(order, reporter)
        self.totals = Totals(shards=None if output.output is None else 0)
        self._workers = workers
        self._reporter = reporter
        if not table.rows:
            reporter.note("the input has no rows, so there are no batches")

    def lines(self) -> Iterator[memoryview]:
        """The JSON lines, many at a time."""
        packer = BatchLines(self.layout, self.output)
        return self._packed(packer, packer.pack)

    def shards(self, sink: Callable[[ShardRecord, Payload], None]) -> Manifest:
        """Hands each shard to `sink`, on a worker, and returns the manifest of them all."""
        format = shard_format(self.layout, self.output, self._read_values)
        packer = ShardPacker(format, self.output.batches_per_shard, self.order.epochs)

        def pack(plan: Plan, rows: list[pa.Array], numbers: Ints) -> list[ShardRecord]:
            records = []
            for record, payload in packer.pack(plan, rows, numbers):
                sink(record, payload)
                records.append(record)
            return records

        inputs = self.table.fingerprints(self._workers)
        shards = [record for records in self._packed(format, pack) for record in records]
        return Manifest(
            order_version=ORDER_VERSION,
            options=self._recorded_options(),
            inputs=inputs,
            source_rows=self.table.rows,
            schema=[column.field for column in self.layout.columns],
            features=self.layout.names(self.layout.features),
            labels=self.layout.names(self.layout.labels),
            as_typed=[
                it.name
                for it in self.layout.columns
                if it.name in self.table.spelled and self.output.format in ("csv", "tsv")
            ],
            widths=getattr(format, "widths", {}),
            rejected_rows=len(self.table.rejected),
            shards=shards,
        )

    def rehearse(self) -> None:
        """Renders and plans, which raises what a real run would, but packs nothing."""
        if self.output.output is None:
            renderer: Renderer = BatchLines(self.layout, self.output)
        else:
            renderer = shard_format(self.layout, self.output, self._read_values)
        self._render(renderer, lambda start, carried: None)
        for _ in self._counted(plans(self.table.rows, self.order, self._reporter)):
            pass

    def _recorded_options(self) -> dict[str, Any]:
        options = asdict(self.table.options) | asdict(self.order) | asdict(self.output)
        del options["output"]
        return options | {"rejects": options["rejects"] is not None}

    def _read_values(self, columns: Sequence[Column]) -> Iterator[list[pa.Array]]:
        return self._workers.map(Chunk.values, self.table.chunks(columns))

    def _packed(
        self, renderer: Renderer, pack: Callable[[Plan, list[pa.Array], Ints], Result]
    ) -> Iterator[Result]:
        def task(block: Block) -> tuple[int, Result]:
            rows = block.plan.batches.rows
            return len(rows), pack(block.plan, block.fetch(), self.table.numbers_of(rows))

        later = plans(self.table.rows, self.order, self._reporter)
        first = self._workers.start(lambda: list(islice(later, 1)))
        store: Store = MemoryStore(self.table.rows)
        self._render(renderer, store.put)
        store.seal()
        together = self.output.batches_per_shard
        blocks = (
            block for plan in self._counted(chain(first(), later)) for block in store.blocks(plan, together)
        )
        for rows, result in self._workers.map(task, blocks):
            yield result
            self._reporter.advance(rows)

    def _render(self, renderer: Renderer, put: Callable[[int, list[pa.Array]], None]) -> None:
        def task(numbered: tuple[int, Chunk]) -> tuple[int, Changes]:
            start, chunk = numbered
            numbers = self.table.numbers_of(np.arange(start, start + chunk.rows, dtype=np.int64))
            if self.output.index_column:
                chunk = replace(chunk, columns=[Cells(pa.array(numbers), pa.int64()), *chunk.columns])
            found = Changes()
            put(start, renderer.render(chunk, numbers, found))
            return chunk.rows, found

        changes = Changes()
        self._reporter.begin("encoding", self.table.rows, "rows")
        for rows, found in self._workers.map(task, self.table.placed_chunks()):
            changes.add(found)
            self._reporter.advance(rows)
        self.table.check_unchanged()
        for note in changes.notes():
            self._reporter.note(note)

    def _counted(self, plans: Iterable[Plan]) -> Iterator[Plan]:
        epochs = self.order.epochs or 1
        for plan in plans:
            shards = -(-len(plan.batches) // self.output.batches_per_shard)
            if plan.epoch == 0:
                self._reporter.begin("writing", len(plan.batches.rows) * epochs, "rows")
                if self.totals.shards is not None and shards * epochs > MANY_SHARDS:
                    self._reporter.note(
                        f"warning: this makes {counted(shards * epochs, 'shard')}, and so many files are slow to "
                        "write and read; a larger -b or --batches-per-shard makes fewer"
                    )
            self.totals.rows += len(plan.batches.rows)
            self.totals.batches += len(plan.batches)
            if self.totals.shards is not None:
                self.totals.shards += shards
            yield plan


def _layout(table: Table, index_column: str | None) -> Layout:
    columns = list(table.columns)
    if index_column in table.selection.columns:
        raise OptionError(
            f"--index-column: there is already a column {quoted(index_column)}; choose another name"
        )
    if index_column:
        columns.insert(0, Column(pa.field(index_column, pa.int64())))
    position_of = {column.name: at for at, column in enumerate(columns)}
    features, labels = (
        [position_of[name] for name in it] for it in (table.selection.features, table.selection.labels)
    )
    return Layout(columns, features, labels, table.metadata)


def run_split(
    source: InputOptions,
    order: OrderOptions,
    output: OutputOptions,
    run: RunOptions,
    reporter: Reporter,
    stdout: BinaryIO | None,
) -> Totals:
    with ExitStack() as cleanup:
        files = Files.of(source, reporter)
        if source.rejects is not None:
            check_rejects_path(source.rejects, files.paths, output.output)
        folder = None if output.output is None else ShardFolder(output.output, run.overwrite, files.paths)
        if folder and run.dry_run:
            folder.check()
        elif folder:
            cleanup.enter_context(folder.staged(reporter))
        # After the folder, so that the workers have stopped by the time it is cleaned up.
        workers = cleanup.enter_context(threads(run.num_workers))
        job = Job(scan(files, source, workers, reporter, cleanup), order, output, workers, reporter)
        if source.rejects is not None:
            write_rejects(source.rejects, job.table.rejected, run.dry_run, reporter)
        if run.dry_run:
            job.rehearse()
        elif folder:
            folder.commit(job.shards(lambda record, payload: folder.write(record.path, payload)))
        elif stdout:
            widen_pipe(stdout)
            for lines in job.lines():
                write_all(stdout, lines)
        return job.totals
