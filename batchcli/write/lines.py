"""Batches as JSON lines."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import count

import numpy as np
import orjson
import pyarrow as pa

from batchcli.core import text
from batchcli.core.arrays import Ints
from batchcli.core.chunk import Chunk
from batchcli.core.context import Context
from batchcli.core.encoded import Encoder, Rows, Unit
from batchcli.core.json_cells import JsonCells, json_strings
from batchcli.core.notes import Changes
from batchcli.core.plan import Plan
from batchcli.core.table import Collation, Layout
from batchcli.core.tuning import Tuning
from batchcli.formats.fast.row_text import row_text
from batchcli.formats.output_options import OutputOptions
from batchcli.formats.text.row_text import Group, Joined, Piece
from batchcli.write.collating import Collating
from batchcli.write.sink import Job, Sink

# What opens a list of rows, what stands between two, and what closes it.
_PUNCTUATION = {"flat": ("[", ",", "]"), "values": ("[[", "],[", "]]"), "records": ("[{", "},{", "}]")}


class _Member:
    """The `features`, `labels` or `lengths` of a line."""

    def __init__(self, key: str, names: Sequence[str], positions: Sequence[int], shape: str) -> None:
        self._key, self._shape = key, shape
        self._keys = [f"{name}:" for name in json_strings(names)]
        if shape == "columns":
            self.joined = [Joined([at]) for at in positions]
        else:
            self.joined = [Joined(positions, self._keys if shape == "records" else None)]

    def pieces(self, outputs: Iterator[int]) -> Iterator[Piece]:
        if self._shape != "columns":
            opening, between, closing = _PUNCTUATION[self._shape]
            yield from (f',"{self._key}":{opening}', Group(next(outputs), between), closing)
            return
        yield f',"{self._key}":{{'
        for nth, key in enumerate(self._keys):
            yield from (f",{key}[" if nth else f"{key}[", Group(next(outputs), ","), "]")
        yield "}"


class BatchLines:
    def __init__(
        self,
        layout: Layout,
        options: OutputOptions,
        collation: Collation | None,
        tuning: Tuning,
    ) -> None:
        self._layout = layout
        if layout.joins_rows:
            tuning = replace(tuning, fast_paths=False)
        self._members = [_Member("features", layout.names(layout.features), layout.features, options.orient)]
        if layout.labels:
            shape = "flat" if len(layout.labels) == 1 else options.orient
            self._members.append(_Member("labels", layout.names(layout.labels), layout.labels, shape))
        if layout.lengths:
            shape = "flat" if len(layout.lengths) == 1 else "columns"
            self._members.append(
                _Member("lengths", layout.names(list(layout.lengths)), list(layout.lengths.values()), shape)
            )
        names = ",".join(json_strings(layout.names(layout.features)))
        self._columns = f',"columns":[{names}]' if options.orient == "values" else ""
        outputs = [it for member in self._members for it in member.joined]
        self._text = row_text(
            layout.names(), outputs, JsonCells(options.non_finite), ",", tuning, stays_here=True
        )
        self._collating = Collating(self._text, collation)
        self.may_refuse, self.has_indices = self._text.may_refuse, True
        self.unit = Unit(1, False, len(self._columns) + 100, self._collating.pads)

    @property
    def encoder(self) -> Encoder:
        return self

    def encode(self, chunk: Chunk, row_ids: Ints, changes: Changes) -> list[pa.Array]:
        if self._collating.collation and self.may_refuse:
            # Before any line is written, not when the batch is.
            for name, cells in zip(self._text.names, chunk.cells(), strict=False):
                self._text.style.audit(name, cells, row_ids, changes)
        return self._collating.encode(chunk, row_ids, changes)

    def assemble(self, plan: Plan, rows: list[pa.Array], row_ids: Ints, changes: Changes) -> memoryview:
        bounds = plan.batches.bounds
        rows = self._collating.finish(Rows(rows, row_ids), bounds, changes).arrays
        own_bounds = self._layout.sample_bounds(bounds)
        return self.lines(
            plan, rows, own_bounds, Group(row_ids, ",", None if own_bounds is bounds else bounds)
        )

    def lines(self, plan: Plan, rows: list[pa.Array], bounds: Ints, indices: Group) -> memoryview:
        """For collated rows."""
        pieces: list[Piece] = [
            "{" if plan.split is None else f'{{"split":{json_strings([plan.split])[0]},',
            f'"epoch":{plan.epoch}',
            *_numbers("rank", plan.rank_of_each),
            *_numbers("batch", plan.numbers),
            *_numbers("size", np.diff(bounds)),
            *_numbers("tokens", plan.tokens),
            *self._body(indices),
        ]
        return self._text.batches(pieces, rows, bounds)

    def _body(self, indices: Group) -> list[Piece]:
        outputs = count()
        return [
            *((',"indices":[', indices, "]") if self.has_indices else ()),
            self._columns,
            *(it for member in self._members for it in member.pieces(outputs)),
            "}\n",
        ]

    def row_bytes(self, chunk: Chunk, row_ids: Ints) -> Ints:
        """What each row adds to a line, with the punctuation between it and another."""
        groups = [it for it in self._body(Group(row_ids, ",")) if isinstance(it, Group)]
        rows, bounds = self.encode(chunk, row_ids, Changes()), np.arange(chunk.rows + 1)
        written = np.frombuffer(
            self._text.batches([*groups, "\n"], [it.cast(text.TEXT) for it in rows], bounds), np.uint8
        )
        sizes: Ints = (
            np.diff(text.true_positions(written == ord("\n")), prepend=-1)
            - 1
            + sum(len(it.between) for it in groups)
        )
        return sizes

    def overhead(self, head: dict[str, object]) -> int:
        """The rest of a line that starts with these keys."""
        return len(orjson.dumps(head)) - len("}") + self._fixed_bytes

    @cached_property
    def _fixed_bytes(self) -> int:
        body = self._body(Group(np.empty(0, np.int64), ","))
        return sum(len(it.encode()) for it in body if isinstance(it, str)) - sum(
            len(it.between) for it in body if isinstance(it, Group)
        )


class LinesSink(Sink[memoryview, memoryview]):
    """Yields the lines, many at a time."""

    def open(self, job: Job, context: Context) -> BatchLines:
        self.job = job
        return BatchLines(job.table.layout, job.output, job.table.collation, context.tuning)

    def write(self, outputs: Iterator[memoryview]) -> Iterator[memoryview]:
        return outputs


def _numbers(key: str, values: Ints | None) -> list[Piece]:
    return [] if values is None else [f',"{key}":', values]
