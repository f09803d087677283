"""Batches as JSON lines."""

from collections.abc import Iterator, Sequence

import pyarrow as pa

from batchcli.core import text
from batchcli.core.arrays import Ints
from batchcli.core.changes import Changes
from batchcli.core.chunk import Chunk
from batchcli.core.layout import Layout
from batchcli.core.plan import Plan
from batchcli.core.values.json_cells import JsonCells, json_strings
from batchcli.formats.output_options import OutputOptions
from batchcli.formats.text.row_text import Joined, RowText
from batchcli.transform.pad import Padding

# What opens a list of rows, what stands between two, and what closes it.
_PUNCTUATION = {"flat": ("[", ",", "]"), "values": ("[[", "],[", "]]"), "records": ("[{", "},{", "}]")}


class _Member:
    """The `features`, `labels` or `lengths` of a line."""

    def __init__(self, key: str, names: Sequence[str], positions: Sequence[int], shape: str) -> None:
        self._key, self._shape = key, shape
        self._keys = [f"{name}:" for name in json_strings(names)]
        if shape == "columns":
            self.encoded = [Joined([at]) for at in positions]
        else:
            self.encoded = [Joined(positions, self._keys if shape == "records" else None)]

    def parts(self, encoded: Iterator[pa.Array], bounds: Ints) -> Iterator[pa.Array | str]:
        if self._shape != "columns":
            opening, between, closing = _PUNCTUATION[self._shape]
            yield from (
                f',"{self._key}":{opening}',
                text.join_groups(next(encoded), bounds, between),
                closing,
            )
            return
        yield f',"{self._key}":{{'
        for nth, key in enumerate(self._keys):
            yield from (f",{key}[" if nth else f"{key}[", text.join_groups(next(encoded), bounds, ","), "]")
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
        encoded = [it for member in self._members for it in member.encoded]
        self._text = RowText(layout.names(), encoded, JsonCells(options.non_finite))

    def render(self, chunk: Chunk, row_ids: Ints, changes: Changes) -> list[pa.Array]:
        if not self._padding:
            return self._text.render(chunk, row_ids, changes)
        if self._refuses_non_finite:
            # Before any line is written, not when the batch is.
            for name, cells in zip(self._text.names, chunk.cells(), strict=False):
                self._text.style.audit(name, cells, row_ids, changes)
        return self._padding.render(chunk, row_ids, changes)

    def pack(
        self, plan: Plan, rows: list[pa.Array], row_ids: Ints, changes: Changes, has_indices: bool = True
    ) -> memoryview:
        """The lines of all of a plan's batches."""
        bounds = plan.batches.bounds
        if self._padding:
            rows = self._padding.rendered(rows[0], bounds, self._text, row_ids, changes)
        encoded = iter(rows)
        lines = text.concat(
            "{" if plan.split is None else f'{{"split":{json_strings([plan.split])[0]},',
            f'"epoch":{plan.epoch}',
            *_numbers("rank", plan.rank_of_each),
            *_numbers("batch", plan.numbers),
            *_numbers("size", plan.batches.sizes),
            *_numbers("tokens", plan.tokens),
            *(_indices(row_ids, bounds) if has_indices else ()),
            self._columns,
            *(part for member in self._members for part in member.parts(encoded, bounds)),
            "}\n",
        )
        return text.bytes_of(lines).data


def _numbers(key: str, values: Ints | None) -> list[pa.Array | str]:
    return [] if values is None else [f',"{key}":', text.from_numpy(values)]


def _indices(row_ids: Ints, bounds: Ints) -> list[pa.Array | str]:
    return [',"indices":[', text.join_groups(text.from_numpy(row_ids).cast(text.TEXT), bounds, ","), "]"]
