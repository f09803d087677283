"""Batches as JSON lines."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from batchcli import text
from batchcli.options import OutputOptions
from batchcli.plan.schedule import Plan
from batchcli.read.chunk import Chunk
from batchcli.write.changes import Changes
from batchcli.write.json_cells import JsonCells, json_strings
from batchcli.write.layout import Layout
from batchcli.write.row_text import Joined, RowText

# What opens a list of rows, what stands between two, and what closes it.
_PUNCTUATION = {"flat": ("[", ",", "]"), "values": ("[[", "],[", "]]"), "records": ("[{", "},{", "}]")}


class _Member:
    """The `features` or the `labels` of a line."""

    def __init__(self, key: str, layout: Layout, positions: Sequence[int], shape: str) -> None:
        self._key, self._shape = key, shape
        self._keys = [f"{name}:" for name in json_strings(layout.names(positions))]
        if shape == "columns":
            self.carried = [Joined([at]) for at in positions]
        else:
            self.carried = [Joined(positions, self._keys if shape == "records" else None)]

    def parts(self, carried: Iterator[pa.Array], bounds: text.Ints) -> Iterator[pa.Array | str]:
        if self._shape != "columns":
            opening, between, closing = _PUNCTUATION[self._shape]
            yield from (
                f',"{self._key}":{opening}',
                text.join_groups(next(carried), bounds, between),
                closing,
            )
            return
        yield f',"{self._key}":{{'
        for nth, key in enumerate(self._keys):
            yield from (f",{key}[" if nth else f"{key}[", text.join_groups(next(carried), bounds, ","), "]")
        yield "}"


class BatchLines:
    def __init__(self, layout: Layout, options: OutputOptions) -> None:
        self._members = [_Member("features", layout, layout.features, options.orient)]
        if layout.labels:
            shape = "flat" if len(layout.labels) == 1 else options.orient
            self._members.append(_Member("labels", layout, layout.labels, shape))
        names = ",".join(json_strings(layout.names(layout.features)))
        self._columns = f',"columns":[{names}]' if options.orient == "values" else ""
        carried = [it for member in self._members for it in member.carried]
        self._text = RowText(layout.names(), carried, JsonCells(options.non_finite))

    def render(self, chunk: Chunk, numbers: text.Ints, changes: Changes) -> list[pa.Array]:
        return self._text.render(chunk, numbers, changes)

    def pack(self, plan: Plan, rows: list[pa.Array], numbers: text.Ints) -> memoryview:
        """The lines of all of a plan's batches."""
        bounds, carried = plan.batches.bounds, iter(rows)
        lines = text.concat(
            f'{{"epoch":{plan.epoch},"batch":',
            pa.array(plan.first_batch + np.arange(len(plan.batches))),
            ',"size":',
            pa.array(plan.batches.sizes),
            ',"indices":[',
            text.join_groups(pa.array(numbers).cast(text.TEXT), bounds, ","),
            "]" + self._columns,
            *(part for member in self._members for part in member.parts(carried, bounds)),
            "}\n",
        )
        return text.bytes_of(lines).data
