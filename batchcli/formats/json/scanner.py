"""Parses a block of JSON records into columns. Only Python's own parser keeps every value exact."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import field
from typing import Any

import numpy as np

from batchcli.core import compute as pc
from batchcli.core import text
from batchcli.core.cell_kinds import LONG_FLOAT
from batchcli.core.messages import quoted
from batchcli.core.record import record
from batchcli.formats.fast.json_blocks import JsonParser
from batchcli.formats.json.block import SURROGATE_OR_HUGE, JsonBlock
from batchcli.formats.json.shapes import LongFloat, Shape
from batchcli.formats.reader import DEEPEST_NESTING, check_width
from batchcli.formats.text.dialect import LINES
from batchcli.formats.text.extents import Extent
from batchcli.formats.text.records import Fault, Records
from batchcli.formats.text.rejects import set_aside
from batchcli.formats.text.validation import undecodable

TOO_DEEP = f"the record nests deeper than the limit of {DEEPEST_NESTING}"
# Cells for each value, above which a block keeps just the values.
_SPARSE = 16
_LONG_FLOAT = re.compile(f"-?{LONG_FLOAT}")


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        seen = set[str]()
        repeated = next(key for key, _ in pairs if key in seen or seen.add(key))  # type: ignore[func-returns-value]
        raise ValueError(f"the key {quoted(repeated)} appears twice in one object")
    return record


def _finite(digits: str) -> float:
    value = float(digits)
    if math.isinf(value) or (not value and re.match(r"[-0.]*[1-9]", digits)):
        raise ValueError(f"the number {quoted(digits)} is beyond the range of a float")
    if _LONG_FLOAT.fullmatch(digits) and repr(value) != digits:
        long_float = LongFloat(value)
        long_float.digits = digits
        return long_float
    return value


_DECODE = json.JSONDecoder(object_pairs_hook=_unique_keys).decode
_DECODE_WITH_CARE = json.JSONDecoder(object_pairs_hook=_unique_keys, parse_float=_finite).decode


def _is_too_deep(record: dict[str, Any]) -> bool:
    level: list[Any] = [record]
    for _ in range(DEEPEST_NESTING + 1):
        level = [
            it
            for outer in level
            for it in (outer.values() if type(outer) is dict else outer)
            if type(it) in (dict, list)
        ]
        if not level:
            return False
    return True


def _members(value: Any) -> int:
    if type(value) is list:
        return _members(value[0]) if value else 0
    return len(value) + sum(map(_members, value.values())) if type(value) is dict else 0


def _parse(document: str, needs_care: bool, may_be_deep: bool) -> dict[str, Any]:
    record = (_DECODE_WITH_CARE if needs_care else _DECODE)(document)
    if not isinstance(record, dict):
        raise ValueError(f"a record must be a JSON object, not {quoted(document.strip())}")
    if may_be_deep and _is_too_deep(record):
        raise RecursionError
    if needs_care:
        json.dumps(record, ensure_ascii=False).encode()
    return record


def parse_record(document: str) -> dict[str, Any]:
    """One, by the rules of a file's. Raises ValueError."""
    try:
        may_be_deep = document.count("[") + document.count("{") > DEEPEST_NESTING
        return _parse(document, True, may_be_deep)
    except RecursionError:
        raise ValueError(TOO_DEEP) from None


def _fault(error: Exception, line: int) -> Fault:
    if isinstance(error, json.JSONDecodeError):
        document = error.doc.rstrip()
        line += document.count("\n", 0, error.pos)
        return Fault(
            line,
            f"not valid JSON: {error.msg.removesuffix(' at')} at character {min(error.pos, len(document)) + 1}",
        )
    if isinstance(error, UnicodeEncodeError):
        return Fault(line, "a string holds half of a surrogate pair, which is no character")
    return Fault(line, TOO_DEEP if isinstance(error, RecursionError) else str(error).split(";")[0])


@record
class JsonScanner:
    file: str
    encoding: str
    parser: JsonParser | None = None  # tried first
    final: Mapping[str, Shape] = field(default_factory=dict)  # with them, arrays get the whole file's types
    counted_keys: Callable[[int], None] | None = None  # hears of a block's, before they get arrays

    def scan(self, raw: Records) -> JsonBlock:
        is_row = ~raw.blank(LINES)
        if self.parser and (block := self.parser.block(raw.select(is_row), raw)):
            return block

        faults = undecodable(raw, self.encoding)
        is_row[list(faults)] = False
        records = raw.select(is_row)
        needs_care = text.as_mask(pc.match_substring_regex(records.text, f"{SURROGATE_OR_HUGE}|{LONG_FLOAT}"))
        may_be_deep = (
            np.add(*(pc.count_substring(records.text, it).to_numpy() for it in "[{")) > DEEPEST_NESTING
        )
        parsed = []
        for at, *details in zip(
            np.flatnonzero(is_row).tolist(),
            records.text.to_pylist(),
            needs_care.tolist(),
            may_be_deep.tolist(),
            strict=True,
        ):
            try:
                parsed.append(_parse(*details))
            except (ValueError, RecursionError) as error:
                faults[at], is_row[at] = _fault(error, int(raw.lines[at])), False

        keys = dict.fromkeys(key for layout in dict.fromkeys(map(tuple, parsed)) for key in layout)
        check_width(self.file, len(keys))
        if self.counted_keys:
            # Those of an object that is the same in each record become columns too.
            self.counted_keys(max(len(keys), _members(parsed[0]) if parsed else 0))
        shapes, arrays, holders = {}, {}, defaultdict[str, list[int]](list)
        if len(keys) * len(parsed) > _SPARSE * (sum(map(len, parsed)) + len(parsed)):
            for at, own in enumerate(parsed):
                for key in own:
                    holders[key].append(at)
        for key in keys:
            values = [parsed[at][key] for at in holders[key]] if holders else [it.get(key) for it in parsed]
            shapes[key] = self.final.get(key) or Shape.of(values)
            arrays[key] = shapes[key].build(values)
        absent = frozenset(keys).difference(set(keys).intersection(*parsed))
        rejected = set_aside(self.file, self.encoding, raw, faults, is_row)
        places = {key: np.array(it, np.int64) for key, it in holders.items()}
        return JsonBlock(Extent.of(raw, len(parsed)), shapes, arrays, absent, rejected, places)
