"""--types COL=json: lists and objects from their text, under the rules of a JSON file."""

import re
from collections.abc import Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from batchcli.core import text
from batchcli.core.arrays import Ints
from batchcli.core.column import Column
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
    for found in table.summarise(columns, partial(_find_shapes, names), context):
        shapes = [known | new for known, new in zip(shapes, found, strict=True)]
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
