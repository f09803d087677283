"""`cat`: a shard folder as the JSON lines that `split` would have streamed. Its manifest is the plan."""

from collections.abc import Generator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from batchcli.commands.replay import Folder, Wanted
from batchcli.core import text
from batchcli.core.arrays import Ints
from batchcli.core.arrow_types import is_list, list_parts
from batchcli.core.chunk import Chunk
from batchcli.core.column import Column
from batchcli.core.errors import OutputError
from batchcli.core.notes import Changes, Reporter
from batchcli.core.plan import Plan
from batchcli.core.table import Layout
from batchcli.core.tuning import Tuning
from batchcli.formats.output_options import OutputOptions
from batchcli.formats.text.row_text import Group
from batchcli.read.shards.replay import map_pieces
from batchcli.runtime.lending import lend
from batchcli.runtime.options import RunOptions
from batchcli.samples import joins_rows
from batchcli.write.lines import BatchLines


def cat_folder(
    path: str, wanted: Wanted, shape: dict[str, Any], run: RunOptions, reporter: Reporter
) -> Generator[memoryview, None, None]:
    """The lines, many at a time. `shape` has the Output options that are given."""
    with lend(run, reporter) as context:
        folder, changes = Folder.at(path, context.tuning), Changes()
        sequences = folder.sequences(wanted)
        with folder.reader.decoding():
            options = OutputOptions(**{"non_finite": folder.call.output.non_finite, **shape})
            replay = _Replay(folder, options, context.tuning)
        for _, (lines, found) in map_pieces(folder.reader, sequences, replay.lines, context):
            yield lines
            changes.add(found)
        changes.report(context)


class _Replay:
    def __init__(self, folder: Folder, options: OutputOptions, tuning: Tuning) -> None:
        manifest, self._reader, self._index = folder.manifest, folder.reader, folder.index_position
        place = {field.name: at for at, field in enumerate(manifest.schema)}
        layout = Layout(
            [Column(field) for field in manifest.schema],
            [place[name] for name in manifest.features],
            [place[name] for name in manifest.labels],
            lengths={place[name]: place[own] for name, own in manifest.lengths.items()},
            joins_rows=joins_rows(folder.call.output),
        )
        # The shards' lists are padded already.
        self._lines = BatchLines(layout, options, None, tuning)
        self._lines.has_indices = self._index is not None
        copies_json = folder.call.output.non_finite != "string" or options.non_finite == "string"
        self._is_joined = layout.joins_rows
        self._chunk = self._reader.decoder.replayer(copies_json, None if self._is_joined else self._index)

    def lines(self, plan: Plan, stored: list[pa.Array]) -> tuple[memoryview, Changes]:
        changes = Changes()
        try:
            with self._reader.decoding():
                chunk = self._chunk(stored, plan.batches)
                row_ids, indices = self._row_ids(chunk, stored)
                rows = [it.cast(text.TEXT) for it in self._lines.encode(chunk, row_ids, changes)]
                return self._lines.lines(plan, rows, plan.batches.bounds, indices), changes
        except OutputError as error:
            if self._index is not None:
                raise
            # Without row ids, a refused value is placed by its batch, which halving finds.
            if (half := len(plan.batches) // 2) > 0:
                middle = plan.batches.bounds[half]
                self.lines(plan.between(0, half), [it[:middle] for it in stored])
                self.lines(plan.between(half, len(plan.batches)), [it[middle:] for it in stored])
            ranks = plan.rank_of_each
            levels = {"split": plan.split, "epoch": plan.epoch, "rank": None if ranks is None else ranks[0]}
            place = "".join(f"{level} {it}, " for level, it in levels.items() if it is not None)
            raise OutputError(f"{place}batch {plan.numbers[0]}, {error.marked}") from None

    def _row_ids(self, chunk: Chunk, stored: list[pa.Array]) -> tuple[Ints, Group]:
        """One for each row, and those that the lines show."""
        if self._index is None:
            column = text.from_numpy(np.arange(chunk.rows))
        elif self._reader.decoder.has_row_ids or self._is_joined:
            (column,) = self._reader.decoder.values(stored, [self._index])
        else:
            (column,) = replace(chunk, columns=[chunk.columns[self._index]]).values()
        if not is_list(column.type):
            return column.to_numpy(), Group(column.to_numpy(), ",")
        bounds, items = list_parts(column)
        return items.to_numpy()[bounds[:-1]], Group(items.to_numpy(), ",", bounds)
