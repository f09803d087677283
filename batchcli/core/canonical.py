"""Values as text that does not depend on their column's type, which another format or a later row can change."""

import decimal
import json
from decimal import Decimal

import pyarrow as pa
from pyarrow import types

from batchcli.core import compute as pc
from batchcli.core import text
from batchcli.core.arrow_types import JSON, inner_types, is_json
from batchcli.core.cell_kinds import INFINITY, SPACES, Notation
from batchcli.core.dates import read_instants
from batchcli.core.json_cells import JsonCells
from batchcli.core.value_text import as_categories, scalar_text, unwrap_values

_INTEGER = r"[+-]?[0-9]+(?:\.0*)?"
_FLOAT = r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[+-]?[0-9]{1,3})?"
_EVERY_DIGIT = decimal.Context(decimal.MAX_PREC, Emin=decimal.MIN_EMIN, Emax=decimal.MAX_EMAX)


def _parse_number(digits: str) -> int | float:
    number = float(digits)
    return int(number) if number.is_integer() else number


def _drop_null_members(members: list[tuple[str, object]]) -> dict[str, object]:
    return {key: value for key, value in members if value is not None}


_DECODE = json.JSONDecoder(parse_float=_parse_number, object_pairs_hook=_drop_null_members).decode
_ENCODE = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), sort_keys=True).encode


def category_text(values: pa.Array) -> pa.Array:
    """Return the name of each class or category, for values that do not nest. 3.0 is 3, and a missing value is null."""
    values = as_categories(unwrap_values(values))
    written = scalar_text(values)
    if types.is_floating(values.type) or types.is_decimal(values.type):
        return text.rewrite(written, r"-?[0-9]+\.[0-9]*0", r"\.?0+$", "")
    return written


def comparable_json(values: pa.Array) -> pa.Array:
    """Return JSON text that is equal just where the values are, whatever the order of an object's keys.

    As in a column of structs, 1 equals 1.0, and a member that is null equals an absent one.
    """
    if is_json(values.type):
        written = values.storage
    else:
        written = JsonCells("string").nullable(values)
        if not has_free_key_order(values.type):
            return written
    distinct = pc.dictionary_encode(written)
    documents = distinct.dictionary.to_pylist()
    normalised = [_normalise(document, values.type) for document in documents]
    return pa.array(normalised, text.TEXT).take(distinct.indices)


def has_free_key_order(type: pa.DataType) -> bool:
    """Whether two equal values of the type can list their keys in different orders."""
    return is_json(type) or types.is_map(type) or any(map(has_free_key_order, inner_types(type)))


def _normalise(document: str, type: pa.DataType) -> str:
    """Rewrite one JSON document with sorted keys and one spelling for each number. Invalid JSON stays as it is."""
    try:
        return _write_sorted(json.loads(document, parse_float=Decimal, parse_int=Decimal), type)
    except (ValueError, ArithmeticError, RecursionError):
        return document


def _write_sorted(value: object, type: pa.DataType) -> str:
    """Write a parsed JSON value. Its Arrow type tells the pairs of a map, which are sorted, from a list."""
    if isinstance(value, Decimal):
        return str(value.normalize(_EVERY_DIGIT)) if value else "0"
    if isinstance(value, dict):
        member_types = {field.name: field.type for field in type} if types.is_struct(type) else {}
        members = [
            f"{json.dumps(key)}:{_write_sorted(member, member_types.get(key, JSON))}"
            for key, member in value.items()
            if member is not None
        ]
        return "{" + ",".join(sorted(members)) + "}"
    if not isinstance(value, list):
        return json.dumps(value)
    if types.is_map(type):
        items = sorted(
            f"[{_write_sorted(key, type.key_type)},{_write_sorted(item, type.item_type)}]"
            for key, item in value
        )
    else:
        items = [_write_sorted(item, getattr(type, "value_type", JSON)) for item in value]
    return "[" + ",".join(items) + "]"


def canonical_text(values: pa.Array) -> pa.Array:
    """Return the text that `--split-order hash` hashes for each value, as docs/holdouts.md describes it.

    A missing value is empty text. Any change here would move rows between splits.
    """
    values = unwrap_values(values)
    written = JsonCells("string").nullable(values) if types.is_nested(values.type) else category_text(values)
    written = pc.ascii_lower(text.fill_null(written, ""))
    if types.is_integer(values.type) or types.is_floating(values.type) or types.is_boolean(values.type):
        return written
    distinct = pc.dictionary_encode(pc.utf8_trim(written, SPACES))
    return _as_if_typed(as_sorted_json(distinct.dictionary)).take(distinct.indices)


def with_decimal_points(cells: pa.Array) -> pa.Array:
    """Return text in which each cell that is a number with a decimal comma has a point instead."""
    number = _FLOAT.replace(r"\.", ",")
    return text.rewrite(cells, f"(?i)[{SPACES}]*{number}[{SPACES}]*", ",", ".")


def as_sorted_json(cells: pa.Array) -> pa.Array:
    """Respell the cells that hold JSON, since other rows decide an object's keys and whether its 1 is 1.0."""
    # Lists of integers, the longest that there are, need nothing.
    is_document = text.matches(cells, r'(?s)[\[{"].*[\]}"]') & ~text.matches(cells, r"[-0-9,\[\]]*")
    if not is_document.any():
        return cells
    respelled = pa.array(map(_respell_document, cells.filter(pa.array(is_document)).to_pylist()), cells.type)
    return pc.replace_with_mask(cells, pa.array(is_document), respelled)


def _respell_document(cell: str) -> str:
    """Rewrite JSON with sorted keys, no null member and no spaces. A string loses its quotes; other text stays."""
    try:
        value = _DECODE(cell)
        return (value.strip(SPACES) if isinstance(value, str) else _ENCODE(value)).encode().decode()
    except (ValueError, RecursionError):
        return cell


def _as_if_typed(cells: pa.Array) -> pa.Array:
    """Respell text that reads as a missing value, a number or a time, as a column of that type would be written."""
    cells = text.fill_null(text.set_null(cells, Notation().is_missing(cells)), "")
    cells = text.rewrite(cells, INFINITY, r"^\+?(-?).*", r"\1infinity")
    is_float = text.matches(cells, _FLOAT) & ~text.matches(cells, _INTEGER)
    floats = category_text(text.set_null(cells, ~is_float).cast(pa.float64()))
    cells = text.rewrite(cells, _INTEGER, r"^\+?(-?)0*([0-9]+).*", r"\1\2")
    cells = text.rewrite(cells, "-0", "-", "")
    cells = text.rewrite(cells, r"..:..:..\.[0-9]*0", r"\.?0+$", "")
    return pc.coalesce(pc.ascii_lower(floats), read_instants(cells, "us")[0].cast(text.TEXT), cells)
