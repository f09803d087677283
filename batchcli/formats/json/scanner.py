"""Parses a block of JSON records into columns, with Python's own parser, since only that keeps every value exact."""

import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import field
from typing import Any, TypeAlias

import numpy as np

from batchcli.core import compute as pc
from batchcli.core import text
from batchcli.core.arrays import Mask
from batchcli.core.cell_kinds import LONG_FLOAT
from batchcli.core.messages import quoted
from batchcli.core.record import record
from batchcli.formats.fast.json_blocks import KernelJsonParser
from batchcli.formats.json.shapes import JsonBlock, LongFloat, Shape
from batchcli.formats.reader import DEEPEST_NESTING, check_width
from batchcli.formats.text.encodings import find_undecodable
from batchcli.formats.text.records import LINES, Fault, Records
from batchcli.formats.text.rejects import set_aside
from batchcli.formats.text.scanning import Extent

_Object: TypeAlias = dict[str, Any]

TOO_DEEP = f"the record nests deeper than the limit of {DEEPEST_NESTING}"
# A block with more than this many cells for each value keeps just the values.
_SPARSE_RATIO = 16
_LONG_FLOAT = re.compile(f"-?{LONG_FLOAT}")
# What the plain parser would change or let pass: half a surrogate pair, and a number too large or long for a float.
_NEEDS_CARE = rf"\\u[dD][89a-fA-F]|[0-9][eE][+-]?[0-9]{{3}}|[0-9]{{300}}|{LONG_FLOAT}"


def _build_object(pairs: list[tuple[str, Any]]) -> _Object:
    """Return the pairs as a dict, and refuse a repeated key, one of whose values would be lost."""
    result = dict(pairs)
    if len(result) < len(pairs):
        repeated, _ = Counter(key for key, _ in pairs).most_common(1)[0]
        raise ValueError(f"the key {quoted(repeated)} appears twice in one object")
    return result


def _parse_float(digits: str) -> float:
    """Parse a number, refusing one that would become infinity or zero. One that is rounded keeps its digits."""
    value = float(digits)
    if math.isinf(value) or (not value and re.match(r"[-0.]*[1-9]", digits)):
        raise ValueError(f"the number {quoted(digits)} is beyond the range of a float")
    if _LONG_FLOAT.fullmatch(digits) and repr(value) != digits:
        long_float = LongFloat(value)
        long_float.digits = digits
        return long_float
    return value


_decode = json.JSONDecoder(object_pairs_hook=_build_object).decode
_decode_with_care = json.JSONDecoder(object_pairs_hook=_build_object, parse_float=_parse_float).decode


def _parse_object(document: str, needs_care: bool, may_be_deep: bool) -> _Object:
    """Parse one record. The two flags turn on checks that are too slow to make on every record."""
    parsed = _decode_with_care(document) if needs_care else _decode(document)
    if not isinstance(parsed, dict):
        raise ValueError(f"a record must be a JSON object, not {quoted(document.strip())}")
    if may_be_deep and _is_too_deep(parsed):
        raise RecursionError
    if needs_care:
        # This raises UnicodeEncodeError for half a surrogate pair.
        json.dumps(parsed, ensure_ascii=False).encode()
    return parsed


def _is_too_deep(parsed: _Object) -> bool:
    level: list[Any] = [parsed]
    for _ in range(DEEPEST_NESTING + 1):
        children = (outer.values() if type(outer) is dict else outer for outer in level)
        level = [value for values in children for value in values if type(value) in (dict, list)]
        if not level:
            return False
    return True


def parse_record(document: str) -> _Object:
    """Parse one JSON object by the same rules as a file's records. Raises ValueError if it breaks them."""
    may_be_deep = document.count("[") + document.count("{") > DEEPEST_NESTING
    try:
        return _parse_object(document, True, may_be_deep)
    except RecursionError:
        raise ValueError(TOO_DEEP) from None


def _describe_error(error: Exception, line: int) -> Fault:
    """Return the fault for an error from parsing the record that starts on `line`."""
    if isinstance(error, json.JSONDecodeError):
        document = error.doc.rstrip()
        character = min(error.pos, len(document)) + 1
        cause = f"not valid JSON: {error.msg.removesuffix(' at')} at character {character}"
        return Fault(line + document.count("\n", 0, error.pos), cause)
    if isinstance(error, UnicodeEncodeError):
        return Fault(line, "a string holds half of a surrogate pair, which is no character")
    if isinstance(error, RecursionError):
        return Fault(line, TOO_DEEP)
    return Fault(line, str(error).split(";")[0])


def _count_members(value: Any) -> int:
    """Count the keys in a value at any depth, taking the first item of a list for all its items."""
    if type(value) is list:
        return _count_members(value[0]) if value else 0
    if type(value) is dict:
        return len(value) + sum(map(_count_members, value.values()))
    return 0


def _find_sparse_rows(objects: list[_Object], key_count: int) -> dict[str, list[int]]:
    """Return the rows that have each key, if most cells would be null. Otherwise return nothing."""
    rows: defaultdict[str, list[int]] = defaultdict(list)
    if key_count * len(objects) > _SPARSE_RATIO * (sum(map(len, objects)) + len(objects)):
        for row, own in enumerate(objects):
            for key in own:
                rows[key].append(row)
    return rows


@record
class JsonScanner:
    """Parses the blocks of one JSON input, on any thread."""

    file: str
    encoding: str
    kernel: KernelJsonParser | None = None  # the fast path, which is tried first
    final_shapes: Mapping[str, Shape] = field(
        default_factory=dict
    )  # if given, arrays get the whole file's types
    on_key_count: Callable[[int], None] | None = (
        None  # is told a block's number of keys, before they get arrays
    )

    def scan(self, block: Records) -> JsonBlock:
        is_row = ~block.are_blank(LINES)
        if self.kernel:
            parsed = self.kernel.parse(block.select(is_row), block)
            if parsed:
                return parsed

        faults = find_undecodable(block, self.encoding)
        is_row[list(faults)] = False
        objects = _parse_objects(block, is_row, faults)
        is_row[list(faults)] = False
        # Most records have the same keys in the same order, so each such order is looked at once.
        key_orders = dict.fromkeys(map(tuple, objects))
        keys = dict.fromkeys(key for order in key_orders for key in order)
        check_width(self.file, len(keys))
        if self.on_key_count:
            # The keys of a nested object get arrays too.
            self.on_key_count(max(len(keys), _count_members(objects[0]) if objects else 0))

        sparse_rows = _find_sparse_rows(objects, len(keys))
        shapes = {}
        arrays = {}
        for key in keys:
            if sparse_rows:
                values = [objects[row][key] for row in sparse_rows[key]]
            else:
                values = [own.get(key) for own in objects]
            shapes[key] = self.final_shapes.get(key) or Shape.of(values)
            arrays[key] = shapes[key].build_array(values)
        return JsonBlock(
            extent=Extent.of(block, len(objects)),
            shapes=shapes,
            arrays=arrays,
            absent_keys=frozenset(keys) - set(keys).intersection(*key_orders),
            rejected=set_aside(self.file, self.encoding, block, faults, is_row),
            sparse_rows={key: np.array(rows, np.int64) for key, rows in sparse_rows.items()},
        )


def _parse_objects(block: Records, is_row: Mask, faults: dict[int, Fault]) -> list[_Object]:
    """Parse the records that `is_row` marks. Return the good ones, and add the others to `faults`."""
    documents = block.select(is_row).text
    needs_care = text.as_mask(pc.match_substring_regex(documents, _NEEDS_CARE))
    bracket_counts = (
        pc.count_substring(documents, "[").to_numpy() + pc.count_substring(documents, "{").to_numpy()
    )
    may_be_deep = bracket_counts > DEEPEST_NESTING
    positions = np.flatnonzero(is_row).tolist()
    objects = []
    for position, document, is_delicate, is_deep in zip(
        positions, documents.to_pylist(), needs_care.tolist(), may_be_deep.tolist(), strict=True
    ):
        try:
            objects.append(_parse_object(document, is_delicate, is_deep))
        except (ValueError, RecursionError) as error:
            faults[position] = _describe_error(error, int(block.lines[position]))
    return objects
