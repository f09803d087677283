"""`cat`: a shard folder as the JSON lines that `split` would have streamed."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from batchcli.commands.replay import Folder, Wanted
from batchcli.core import text
from batchcli.core.arrays import Ints, bounds_of, positions_within
from batchcli.core.arrow_types import list_parts
from batchcli.core.changes import Changes
from batchcli.core.chunk import Cells, Chunk, Column
from batchcli.core.context import Context
from batchcli.core.errors import OutputError
from batchcli.core.layout import Layout
from batchcli.core.messages import Reporter
from batchcli.core.plan import Batches, Plan
from batchcli.formats.delimited.replay import DelimitedChunks, JsonlChunks
from batchcli.formats.output_options import OutputOptions
from batchcli.read.shards.replay import map_pieces
from batchcli.write.lines import BatchLines


def replayed_lines(
    folder: Folder,
    wanted: Wanted,
    orient: str,
    non_finite: str | None,
    context: Context,
    reporter: Reporter,
) -> Iterator[memoryview]:
    """The lines, many at a time. Without `non_finite`, the rule is the one that the shards were written with."""
    runs = folder.runs(wanted)
    with folder.reader.decoding():
        packer = _Packer(
            folder, OutputOptions(orient=orient, non_finite=non_finite or folder.call.output.non_finite)
        )
    changes = Changes()
    for _, (lines, found) in map_pieces(folder.reader, runs, packer.pack, context, reporter):
        yield lines
        changes.add(found)
    changes.report(reporter)


class _Packer:
    def __init__(self, folder: Folder, options: OutputOptions) -> None:
        manifest, written = folder.manifest, folder.call.output
        self._reader, self._index, self._format = folder.reader, folder.index_position, written.format
        place = {field.name: at for at, field in enumerate(manifest.schema)}
        self._layout = Layout(
            [Column(field) for field in manifest.schema],
            [place[name] for name in manifest.features],
            [place[name] for name in manifest.labels],
            lengths={place[name]: place[own] for name, own in manifest.lengths.items()},
        )
        # The shards' lists are padded already.
        self._lines = BatchLines(self._layout, options, None)
        copies_json = written.non_finite != "string" or options.non_finite == "string"
        self._text: DelimitedChunks | JsonlChunks | None = None
        if written.format in ("csv", "tsv"):
            self._text = DelimitedChunks(self._reader, copies_json)
        elif written.format == "jsonl" and copies_json:
            self._text = JsonlChunks(self._reader, self._index)

    def pack(self, plan: Plan, stored: list[pa.Array]) -> tuple[memoryview, Changes]:
        try:
            return self._pack(plan, stored)
        except OutputError as error:
            if self._index is not None:
                raise
            # Without source row numbers, a refused value is placed by its batch, which halving finds.
            if (half := len(plan.batches) // 2) > 0:
                middle = plan.batches.bounds[half]
                self.pack(plan.between(0, half), [it[:middle] for it in stored])
                self.pack(plan.between(half, len(plan.batches)), [it[middle:] for it in stored])
            ranks = plan.rank_of_each
            place = f"split {plan.split}, " * bool(plan.split) + f"epoch {plan.epoch}, "
            place += "" if ranks is None else f"rank {ranks[0]}, "
            raise OutputError(f"{place}batch {plan.numbers[0]}, {error}") from None

    def _pack(self, plan: Plan, stored: list[pa.Array]) -> tuple[memoryview, Changes]:
        changes = Changes()
        with self._reader.decoding():
            chunk = (self._text and self._text.chunk(stored[0])) or self._typed(plan.batches, stored)
            row_ids = self._numbers(chunk, stored)
            rows = [it.cast(text.TEXT) for it in self._lines.render(chunk, row_ids, changes)]
            return self._lines.pack(plan, rows, row_ids, changes, self._index is not None), changes

    def _typed(self, batches: Batches, stored: list[pa.Array]) -> Chunk:
        columns = self._layout.columns
        arrays = self._reader.values(stored, range(len(columns)))
        # An npz shard is one array, so its batches were padded to one width.
        for at, own in self._layout.lengths.items() if self._format == "npz" else ():
            arrays[at] = _narrowed(arrays[at], arrays[own].to_numpy(), batches)
        return Chunk(
            len(batches.rows), [Cells(it, column.type) for it, column in zip(arrays, columns, strict=True)]
        )

    def _numbers(self, chunk: Chunk, stored: list[pa.Array]) -> Ints:
        if self._index is None:
            return np.arange(chunk.rows)
        if self._format == "npz":
            column = stored[self._index]
        else:
            (column,) = replace(chunk, columns=[chunk.columns[self._index]]).values()
        row_ids: Ints = column.to_numpy()
        return row_ids


def _narrowed(lists: pa.Array, lengths: Ints, batches: Batches) -> pa.Array:
    """Lists cut back to the longest of their own batch."""
    starts, items = list_parts(lists)
    widths = np.repeat(np.maximum.reduceat(lengths, batches.bounds[:-1]), batches.sizes)
    kept = items.take(pa.array(np.repeat(starts[:-1], widths) + positions_within(widths)))
    return pa.LargeListArray.from_arrays(pa.array(bounds_of(widths)), kept)
