"""Batches as JSON lines."""

from collections.abc import Iterator, Sequence

import pyarrow as pa

from batchcli import text
from batchcli.options.output import OutputOptions
from batchcli.plan.plan import Plan
from batchcli.read.chunk import Chunk
from batchcli.write.changes import Changes
from batchcli.write.json_cells import JsonCells, json_strings
from batchcli.write.layout import Layout
from batchcli.write.padding import Padding
from batchcli.write.row_text import Joined, RowText

# What opens a list of rows, what stands between two, and what closes it.
_PUNCTUATION = {"flat": ("[", ",", "]"), "values": ("[[", "],[", "]]"), "records": ("[{", "},{", "}]")}


class _Member:
    """The `features`, `labels` or `lengths` of a line."""

    def __init__(self, key: str, names: Sequence[str], positions: Sequence[int], shape: str) -> None:
        self._key, self._shape = key, shape
        self._keys = [f"{name}:" for name in json_strings(names)]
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
    def __init__(self, layout: Layout, options: OutputOptions, padding: Padding | None) -> None:
        self._padding, self._refuses_non_finite = padding, options.non_finite == "error"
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
        self.line_bytes = len(self._columns) + 100
        carried = [it for member in self._members for it in member.carried]
        self._text = RowText(layout.names(), carried, JsonCells(options.non_finite))

    def render(self, chunk: Chunk, numbers: text.Ints, changes: Changes) -> list[pa.Array]:
        if not self._padding:
            return self._text.render(chunk, numbers, changes)
        if self._refuses_non_finite:
            # Before any line is written, not when the batch is.
            for name, cells in zip(self._text.names, chunk.cells(), strict=False):
                self._text.style.audit(name, cells, numbers, changes)
        return self._padding.render(chunk, numbers, changes)

    def pack(
        self, plan: Plan, rows: list[pa.Array], numbers: text.Ints, changes: Changes, has_indices: bool = True
    ) -> memoryview:
        """The lines of all of a plan's batches."""
        bounds = plan.batches.bounds
        if self._padding:
            rows = self._padding.rendered(rows[0], bounds, self._text, numbers, changes)
        carried = iter(rows)
        lines = text.concat(
            "{" if plan.split is None else f'{{"split":{json_strings([plan.split])[0]},',
            f'"epoch":{plan.epoch}',
            *_numbers("rank", plan.rank_of_each),
            *_numbers("batch", plan.numbers),
            *_numbers("size", plan.batches.sizes),
            *_numbers("tokens", plan.tokens),
            *(_indices(numbers, bounds) if has_indices else ()),
            self._columns,
            *(part for member in self._members for part in member.parts(carried, bounds)),
            "}\n",
        )
        return text.bytes_of(lines).data


def _numbers(key: str, values: text.Ints | None) -> list[pa.Array | str]:
    return [] if values is None else [f',"{key}":', text.from_numpy(values)]


def _indices(numbers: text.Ints, bounds: text.Ints) -> list[pa.Array | str]:
    return [',"indices":[', text.join_groups(text.from_numpy(numbers).cast(text.TEXT), bounds, ","), "]"]
