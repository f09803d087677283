"""Values as text that does not depend on their column's type, which another format or a later row can change."""

import json

import pyarrow as pa
from pyarrow import types

from batchcli.core import compute as pc
from batchcli.core import text
from batchcli.core.cells.kinds import INFINITY, SPACES, Notation
from batchcli.core.values.iso import read_instants
from batchcli.core.values.json_cells import JsonCells
from batchcli.core.values.scalars import as_categories, scalar_text, unwrapped

_INTEGER = r"[+-]?[0-9]+(?:\.0*)?"
_FLOAT = r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[+-]?[0-9]{1,3})?"
_DECODE = json.JSONDecoder(
    parse_float=lambda digits: int(number) if (number := float(digits)).is_integer() else number,
    object_pairs_hook=lambda pairs: {key: it for key, it in pairs if it is not None},
).decode
_ENCODE = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), sort_keys=True).encode


def category_text(values: pa.Array) -> pa.Array:
    """For values that do not nest. 3.0 is 3, and a missing value is null."""
    values = as_categories(unwrapped(values))
    written = scalar_text(values)
    if types.is_floating(values.type) or types.is_decimal(values.type):
        return text.rewrite(written, r"-?[0-9]+\.[0-9]*0", r"\.?0+$", "")
    return written


def canonical_text(values: pa.Array) -> pa.Array:
    """Looser still, and never null. `--split-order hash` goes by it, so a change here would move rows."""
    values = unwrapped(values)
    written = JsonCells("string").nullable(values) if types.is_nested(values.type) else category_text(values)
    written = pc.ascii_lower(text.filled(written, ""))
    if types.is_integer(values.type) or types.is_floating(values.type) or types.is_boolean(values.type):
        return written
    distinct = pc.dictionary_encode(pc.utf8_trim(written, SPACES))
    return _as_if_typed(_as_sorted_json(distinct.dictionary)).take(distinct.indices)


def _as_sorted_json(cells: pa.Array) -> pa.Array:
    """Other rows decide the order of an object's keys, which it has, and whether its integers are floats."""
    # Lists of integers, the longest that there are, need nothing.
    is_json = text.matches(cells, r'(?s)[\[{"].*[\]}"]') & ~text.matches(cells, r"[-0-9,\[\]]*")
    if not is_json.any():
        return cells
    respelled = pa.array(map(_respelled, cells.filter(pa.array(is_json)).to_pylist()), cells.type)
    return pc.replace_with_mask(cells, pa.array(is_json), respelled)


def _respelled(cell: str) -> str:
    try:
        value = _DECODE(cell)
        return (value.strip(SPACES) if isinstance(value, str) else _ENCODE(value)).encode().decode()
    except (ValueError, RecursionError):
        return cell


def _as_if_typed(cells: pa.Array) -> pa.Array:
    cells = text.filled(text.nulled(cells, Notation().is_missing(cells)), "")
    cells = text.rewrite(cells, INFINITY, r"^\+?(-?).*", r"\1infinity")
    is_float = text.matches(cells, _FLOAT) & ~text.matches(cells, _INTEGER)
    floats = category_text(text.nulled(cells, ~is_float).cast(pa.float64()))
    cells = text.rewrite(cells, _INTEGER, r"^\+?(-?)0*([0-9]+).*", r"\1\2")
    cells = text.rewrite(cells, "-0", "-", "")
    cells = text.rewrite(cells, r"..:..:..\.[0-9]*0", r"\.?0+$", "")
    return pc.coalesce(pc.ascii_lower(floats), read_instants(cells, "us")[0].cast(text.TEXT), cells)
