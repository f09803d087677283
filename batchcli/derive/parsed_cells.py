"""Lists and objects from the text of a cell: --types COL=json, under the rules of a JSON file, and --list-sep."""

import re
from collections.abc import Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from batchcli.core import compute as pc
from batchcli.core import text
from batchcli.core.arrays import Ints, bounds_of
from batchcli.core.arrow_types import list_parts
from batchcli.core.column import Column
from batchcli.core.column_finder import ColumnFinder
from batchcli.core.context import Context
from batchcli.core.errors import InputError
from batchcli.core.messages import flag, quoted
from batchcli.core.table import Table
from batchcli.derive.derivation import Derivation
from batchcli.formats.input_options import InputOptions
from batchcli.formats.json.scanner import JsonScanner
from batchcli.formats.json.shapes import JsonBlock, Shape
from batchcli.formats.output_options import OutputOptions
from batchcli.formats.text.encodings import UTF8
from batchcli.formats.text.records import Records
from batchcli.plan.options import OrderOptions

# Each cell is parsed as the only member of a record, under this key.
_KEY = ""


def parse_json(
    table: Table, source: InputOptions, order: OrderOptions, output: OutputOptions, context: Context
) -> Derivation | None:
    """Find the type that holds all values of each JSON column. The reader has checked that each cell is JSON."""
    columns = [column for column in table.columns if column.written_as == "json"]
    if not columns:
        return None
    names = [column.name for column in columns]
    shapes = [Shape() for _ in columns]
    for chunk_shapes in table.summarise(columns, partial(_find_shapes, names), context):
        shapes = [known | new for known, new in zip(shapes, chunk_shapes, strict=True)]
    outputs = [
        Column(pa.field(name, shape.column_type), is_forced=True)
        for name, shape in zip(names, shapes, strict=True)
    ]
    return Derivation(columns, outputs, partial(_parse_columns, names, shapes, table.is_stream))


def _find_shapes(names: Sequence[str], arrays: list[pa.Array]) -> list[Shape]:
    return [
        _scan(cells, name, {}).shapes.get(_KEY, Shape()) for name, cells in zip(names, arrays, strict=True)
    ]


def _parse_columns(
    names: Sequence[str], shapes: Sequence[Shape], is_stream: bool, arrays: list[pa.Array], row_ids: Ints
) -> list[pa.Array]:
    parsed = []
    for name, shape, cells in zip(names, shapes, arrays, strict=True):
        if is_stream:
            _check_fits(cells, name, shape)
        parsed.append(_scan(cells, name, {_KEY: shape}).arrays[_KEY])
    return parsed


def _check_fits(cells: pa.Array, name: str, shape: Shape) -> None:
    """Refuse later rows of a stream that need another type than its first rows did."""
    (later,) = _find_shapes([name], [cells])
    if (shape | later).column_type != shape.column_type:
        raise InputError(
            f"column {quoted(name)}: a value does not fit {shape.column_type}, which the stream's first rows made it",
            f"raise {flag('-b')} to see more rows first",
        )


def _scan(cells: pa.Array, name: str, final_shapes: dict[str, Shape]) -> JsonBlock:
    place = f"column {quoted(name)}"
    lines = text.concat(f'{{"{_KEY}":', text.fill_null(cells, "null"), "}\n")
    block = JsonScanner(place, UTF8, final_shapes=final_shapes).scan(Records(lines, np.arange(len(cells))))
    if block.rejected:
        fault = block.rejected[0].fault
        cause = re.sub(" at character .*", "", fault.cause)
        raise InputError(f"{place}: {quoted(cells[fault.line].as_py())}: {cause}")
    return block


def parse_lists(
    table: Table, source: InputOptions, order: OrderOptions, output: OutputOptions, context: Context
) -> Derivation | None:
    """Turn each column of --list-sep into lists of text."""
    by_name = {column.name: column for column in table.columns}
    finder = ColumnFinder(list(by_name), unnumbered=table.unnumbered)
    separators = {
        finder.one(flag("--list-sep"), column): separator
        for column, separator in source.list_separators()
        if finder.has(column) or column not in source.optional_columns
    }
    if not separators:
        return None
    outputs = [Column(pa.field(name, pa.list_(pa.string())), is_forced=True) for name in separators]
    return Derivation(
        [by_name[name] for name in separators], outputs, partial(_split_cells, [*separators.values()])
    )


def _split_cells(separators: Sequence[str], arrays: list[pa.Array], row_ids: Ints) -> list[pa.Array]:
    """Return each cell's items without the spaces around them. An empty item is none, and a missing cell has none."""
    lists = []
    for separator, cells in zip(separators, arrays, strict=True):
        bounds, items = list_parts(pc.split_pattern(text.fill_null(cells.cast(text.TEXT), ""), separator))
        items = pc.utf8_trim_whitespace(items)
        is_item = text.byte_lengths(items) > 0
        offsets = bounds_of(is_item.astype(np.int64))[bounds]
        lists.append(pa.LargeListArray.from_arrays(text.from_numpy(offsets), items.filter(pa.array(is_item))))
    return lists
