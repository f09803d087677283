"""--pad: fills lists up to their batch's longest. That is known only after gathering, so rendering waits till then."""

import re
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pyarrow as pa

from batchcli.core import text
from batchcli.core.arrays import Ints, bounds_of, positions_within
from batchcli.core.arrow_types import is_list, list_parts, recast, working_type
from batchcli.core.changes import Changes
from batchcli.core.chunk import Cells, Chunk, Column
from batchcli.core.errors import OptionError, OutputError
from batchcli.core.layout import Encoder, Layout
from batchcli.core.messages import Reporter, listed, quoted
from batchcli.core.values.dtypes import cast
from batchcli.read.selection import ColumnFinder


class Padding:
    """Its `layout` has one more column for each padded one, with the lengths before padding."""

    @classmethod
    def of(cls, layout: Layout, values: tuple[str, ...], reporter: Reporter) -> "Padding | None":
        padding = cls(layout, values) if values else None
        if padding and not padding.fillers:
            reporter.note("--pad has no effect: no column holds lists of varying length")
        return padding if padding and padding.fillers else None

    def __init__(self, layout: Layout, values: tuple[str, ...]) -> None:
        names, self._types = layout.names(), [column.type for column in layout.columns]
        lists = [at for at, type in enumerate(self._types) if is_list(type)]
        finder, general, named = ColumnFinder(names), None, {}
        for value in values:
            column, equals, own = value.partition("=")
            if column and equals:
                named[names.index(finder.one("--pad", column))] = own
            elif general is None:
                general = value
            else:
                raise OptionError("--pad takes one value for all lists, and COL=VALUE for single columns")
        if others := [names[at] for at in named if at not in lists]:
            raise OptionError(f"--pad: {listed(others)} is not a column of lists")
        chosen = {at: named.get(at, general) for at in lists}
        self.fillers = {
            at: _filler(value, layout.columns[at]) for at, value in chosen.items() if value is not None
        }

        length_names = (
            ["lengths"] if len(self.fillers) == 1 else [f"lengths_{names[at]}" for at in self.fillers]
        )
        # A name that is taken, as in shards that were padded before, gets underscores until it is free.
        length_names = [
            next(it + "_" * n for n in range(len(names) + 1) if it + "_" * n not in names)
            for it in length_names
        ]
        columns = [
            replace(column, field=column.field.with_type(pa.list_(column.type.value_type)))
            if at in self.fillers
            else column
            for at, column in enumerate(layout.columns)
        ]
        columns += (Column(pa.field(name, pa.int64())) for name in length_names)
        self.layout = replace(
            layout,
            columns=columns,
            lengths={at: len(names) + nth for nth, at in enumerate(self.fillers)},
            null_padded=[at for at, it in self.fillers.items() if it.null_count],
        )

    def render(self, chunk: Chunk, row_ids: Ints, changes: Changes) -> list[pa.Array]:
        values = chunk.values()
        return [pa.StructArray.from_arrays(values, list(map(str, range(len(values)))))]

    def rendered(
        self, encoded: pa.Array, bounds: Ints, encoder: Encoder, row_ids: Ints, changes: Changes
    ) -> list[pa.Array]:
        """What gathering would have given, had the rows been padded from the start."""
        arrays = encoded.flatten()
        for at, filler in self.fillers.items():
            arrays[at], lengths = _padded(arrays[at], bounds, filler)
            arrays.append(pa.array(lengths))
        cells = [
            Cells(recast(array, working_type(it.type)), it.type)
            for array, it in zip(arrays, self.layout.columns, strict=True)
        ]
        rows = encoder.render(Chunk(len(encoded), cells), row_ids, changes)
        return [it.cast(text.TEXT) if it.type == text.VIEW else it for it in rows]


def _filler(value: str, column: Column) -> pa.Array:
    item = working_type(column.type).value_type
    if value == "null":
        return pa.nulls(1, item)
    with suppress(pa.ArrowException, UnicodeError, OutputError):
        filler = pa.array([value], text.TEXT)
        if pa.types.is_integer(item) or pa.types.is_floating(item):
            # Held to the rules of --dtype.
            number = filler.cast(pa.int64() if re.fullmatch("-?[0-9]+", value) else pa.float64())
            return cast(number, item, column.name, np.zeros(1, np.int64))
        if not pa.types.is_nested(item):
            return filler.cast(item)
    raise OptionError(
        f"--pad: {quoted(value)} is not a value of {column.type.value_type}, which column {quoted(column.name)} holds; "
        "give that column its own as COL=VALUE, or use null"
    )


def _padded(lists: pa.Array, bounds: Ints, filler: pa.Array) -> tuple[pa.Array, Ints]:
    """A missing list counts as an empty one."""
    starts, items = list_parts(lists)
    lengths = np.where(text.as_mask(lists.is_valid()), np.diff(starts), 0)
    widths = np.repeat(np.maximum.reduceat(lengths, bounds[:-1]), np.diff(bounds))
    places = positions_within(widths)
    sources = np.where(
        places < np.repeat(lengths, widths), np.repeat(starts[:-1], widths) + places, len(items)
    )
    padded = pa.concat_arrays([items, filler]).take(pa.array(sources))
    return pa.LargeListArray.from_arrays(pa.array(bounds_of(widths)), padded), lengths
